"""What several contenders share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, FastCollateMixup, Mixup
from timm.data.loader import MultiEpochsDataLoader
from timm.data.random_erasing import RandomErasing

from benchmarks.contenders.models import training_step
from benchmarks.declare import Epoch, Settings, Setup
from benchmarks.recipes import ERASING, RECIPES, SMOOTHING

MEAN = [255 * value for value in IMAGENET_DEFAULT_MEAN]
STD = [255 * value for value in IMAGENET_DEFAULT_STD]
_DISTINCT_DECODED = 64

Batch = tuple[torch.Tensor, Any]
Batches = Callable[[], Iterable[Batch]]
"""Gives one epoch's batches."""
Source = Callable[..., Batches]
"""Makes a loader from a `Setup` and its own tuning."""


def check_batch(images: torch.Tensor, targets: torch.Tensor, setup: Setup) -> None:
    """Refuse a contender that does another job than the one asked of all."""
    recipe = RECIPES[setup.recipe]
    shape = (setup.batch_size * recipe.views, 3, setup.size, setup.size)
    rows = (setup.classes,) if recipe.mixes else ()
    expected = shape, setup.dtype, setup.device, rows, setup.device
    actual = (
        tuple(images.shape),
        images.dtype,
        images.device.type,
        tuple(targets.shape[1:]),
        targets.device.type,
    )
    if actual != expected:
        raise ValueError(f"expected images and targets like {expected}, got {actual}")


def consume(batches: Batches, setup: Setup, check: Callable[..., None] = check_batch) -> Epoch:
    step = training_step(setup) if setup.model else None

    def epoch() -> int:
        taken = 0
        for images, targets in batches():
            if not taken:
                check(images, targets, setup)
            if step:
                step(images, targets)
            taken += 1
        if taken != setup.steps:
            raise ValueError(f"expected an epoch of {setup.steps} batches, got {taken}")
        return taken * setup.batch_size

    return epoch


def loading(source: Source, differences: Any = None, /, **options: Any) -> Callable[..., Epoch]:
    """A contender's `build` that takes the batches. `differences` apply to its setup."""

    def build(setup: Setup, **settings: Any) -> Epoch:
        setup = replace(setup, **differences or {})
        return consume(source(setup, **options, **settings), setup)

    return build


def endless_loader(
    dataset: Any, setup: Setup, workers: int | None = None, **options: Any
) -> torch.utils.data.DataLoader:
    """A `DataLoader` whose workers run on into the next epoch, so short epochs cost it nothing."""
    defaults: dict[str, Any] = {"shuffle": True, "drop_last": True, "pin_memory": setup.gpu}
    defaults["multiprocessing_context"] = "fork"  # the data sets hold closures
    return MultiEpochsDataLoader(
        dataset, setup.batch_size, num_workers=workers or setup.cores, **defaults | options
    )


def mixup_arguments(setup: Setup) -> dict[str, Any]:
    recipe = RECIPES[setup.recipe]
    return {
        "mixup_alpha": recipe.mixup,
        "cutmix_alpha": recipe.cutmix,
        "label_smoothing": SMOOTHING,
        "num_classes": setup.classes,
    }


class TimmFinish:
    """timm's way to finish a batch on its device: normalise, erase and mix, in place."""

    def __init__(self, setup: Setup, mixed: bool = False) -> None:
        self._setup, self._recipe = setup, RECIPES[setup.recipe]
        self._mean, self._std = (
            torch.tensor(values, dtype=setup.dtype, device=setup.device).view(1, 3, 1, 1)
            for values in (MEAN, STD)
        )
        self._erase = RandomErasing(ERASING, mode="pixel")
        self._mix = Mixup(**mixup_arguments(setup)) if self._recipe.mixes and not mixed else None

    def __call__(self, images: torch.Tensor, labels: torch.Tensor) -> Batch:
        """uint8 images are normalised; float ones have been."""
        images = images.to(self._setup.device, non_blocking=True)
        labels = labels.to(self._setup.device, non_blocking=True)
        if images.dtype == torch.uint8:
            images = images.to(self._setup.dtype).sub_(self._mean).div_(self._std)
        if self._recipe.mask == "erasing":
            images = self._erase(images)
        elif self._recipe.mask == "cutout":
            _cut_out(images)
        return self._mix(images, labels) if self._mix else (images, labels)


def _cut_out(images: torch.Tensor) -> None:
    count, side = len(images), images.shape[2]
    centres = torch.randint(side, (2, count, 1), device=images.device)
    offsets = torch.arange(side, device=images.device) - centres
    rows, columns = (offsets >= -(side // 4)) & (offsets < side // 4)
    images.masked_fill_(rows[:, None, :, None] & columns[:, None, None, :], 0)


def finished(batches: Batches, finish: Callable[..., Batch]) -> Batches:
    def epoch() -> Iterator[Batch]:
        for images, labels in batches():
            yield finish(images, labels)

    return epoch


def _collate(samples: list[tuple[torch.Tensor, int]]) -> Batch:
    images, labels = torch.utils.data.default_collate(samples)
    return images.transpose(0, 1).flatten(0, 1) if images.ndim == 5 else images, labels


def worker_batches(
    dataset: Any, setup: Setup, workers: int | None = None, mix: bool = False
) -> Batches:
    """uint8 batches on the host, from a data set of (C, H, W) or (views, C, H, W) tensors."""
    mixup = FastCollateMixup(**mixup_arguments(setup))

    def collate_mixed(samples: list[tuple[torch.Tensor, int]]) -> Batch:
        return mixup([(image.contiguous().numpy(), label) for image, label in samples])

    collate, train = collate_mixed if mix else _collate, RECIPES[setup.recipe].train
    return endless_loader(dataset, setup, workers, collate_fn=collate, shuffle=train).__iter__


def from_workers(
    dataset: Any,
    setup: Setup,
    workers: int | None = None,
    threads: int = 1,
    mix_in_workers: bool = False,
) -> Batches:
    """Finished batches from such a data set. `threads` are torch's, in the main process."""
    torch.set_num_threads(threads)
    batches = worker_batches(dataset, setup, workers, mix_in_workers)
    return finished(batches, TimmFinish(setup, mix_in_workers))


def core_changes(setup: Setup) -> list[Settings]:
    """Other ways to share the cores between workers and the main process, if there are many."""
    if setup.cores <= 2:
        return []
    return [
        {"workers": setup.cores - max(setup.cores // 8, 1)}
        if setup.gpu
        else {"threads": setup.cores // 2}
    ]


def worker_changes(setup: Setup) -> list[Settings]:
    """On a CPU, mixing uint8 in the workers may beat mixing floats in the main process."""
    mixes = RECIPES[setup.recipe].mixes and not setup.gpu
    return [*[{"mix_in_workers": True}] * mixes, *core_changes(setup)]


class ArrayDataset(torch.utils.data.Dataset):
    """The setup's images, decoded already. `transform` gets (H, W, 3) arrays."""

    def __init__(self, setup: Setup, transform: Callable[[np.ndarray], torch.Tensor]) -> None:
        self._images, self._labels = decoded(setup, setup.images)
        self._transform = transform

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self._transform(self._images[index]), int(self._labels[index])


def decoded(setup: Setup, count: int) -> tuple[np.ndarray, np.ndarray]:
    """`count` photographs of the setup's size, as (N, H, W, 3) uint8, and labels."""
    distinct = []
    for path in sorted(setup.folder.glob("*/*"))[:_DISTINCT_DECODED]:
        with Image.open(path) as image:
            distinct.append(np.asarray(ImageOps.fit(image.convert("RGB"), (setup.size,) * 2)))
    return np.stack(list(islice(cycle(distinct), count))), np.arange(count) % setup.classes
