"""What several contenders share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, Mixup
from timm.data.loader import MultiEpochsDataLoader
from timm.data.random_erasing import RandomErasing

from benchmarks.declare import Epoch, Setup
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


def consume(batches: Batches, setup: Setup, step: Callable[..., object] | None = None) -> Epoch:
    def epoch() -> int:
        taken = 0
        for images, targets in batches():
            if not taken:
                check_batch(images, targets, setup)
            if step:
                step(images, targets)
            taken += 1
        if taken != setup.steps:
            raise ValueError(f"expected an epoch of {setup.steps} batches, got {taken}")
        return taken * setup.batch_size

    return epoch


def loading(source: Source, changes: Any = None, /, **tuning: Any) -> Callable[[Setup], Epoch]:
    """A contender's `build` that only takes the batches. `changes` apply to its setup."""

    def build(setup: Setup) -> Epoch:
        setup = replace(setup, **changes or {})
        return consume(source(setup, **tuning), setup)

    return build


def endless_loader(
    dataset: Any, setup: Setup, workers: int | None = None, **options: Any
) -> torch.utils.data.DataLoader:
    """A `DataLoader` whose workers run on into the next epoch, so short epochs cost it nothing."""
    defaults = {"shuffle": True, "drop_last": True, "pin_memory": setup.gpu}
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

    def __init__(self, setup: Setup) -> None:
        self._setup, self._recipe = setup, RECIPES[setup.recipe]
        self._mean, self._std = (
            torch.tensor(values, dtype=setup.dtype, device=setup.device).view(1, 3, 1, 1)
            for values in (MEAN, STD)
        )
        self._erase = RandomErasing(ERASING, mode="pixel")
        self._mix = Mixup(**mixup_arguments(setup)) if self._recipe.mixes else None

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


def decoded(setup: Setup, count: int) -> tuple[np.ndarray, np.ndarray]:
    """`count` photographs of the setup's size, as (N, H, W, 3) uint8, and labels."""
    distinct = []
    for path in sorted(setup.folder.glob("*/*"))[:_DISTINCT_DECODED]:
        with Image.open(path) as image:
            distinct.append(np.asarray(ImageOps.fit(image.convert("RGB"), (setup.size,) * 2)))
    return np.stack(list(islice(cycle(distinct), count))), np.arange(count) % setup.classes
