"""One training run. Runs of one seed share their initial weights, optimiser and steps."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import timm.loss
import timm.utils
import torch
from torch import nn

import dali_mix as dm
from benchmarks.accuracy import with_timm
from benchmarks.accuracy.data import MEAN, PADDING, SIZE, STD, Data
from benchmarks.accuracy.network import resnet9
from dali_mix.trainer import evaluate

METHODS: dict[str, list[Any]] = {
    "none": [],
    "RandomErasing": [dm.RandomErasing()],
    "Cutout": [dm.Cutout()],
    "GridMask": [dm.GridMask()],
    "MixUp": [dm.MixUp()],
    "CutMix": [dm.CutMix()],
    "RandAugment": [dm.RandAugment()],
    "AugMix": [dm.AugMix(jsd=True)],
    "MixMatch": [],
}
"""The slowest come last."""
RUNS = [
    (method, library)
    for method in METHODS
    for library in ("dali_mix", "timm")
    if library == "dali_mix" or method in with_timm.METHODS
]
PEAK_RATE, WARM_UP, WEIGHT_DECAY = 0.2, 0.2, 5e-4
# The paper reaches 75 only after 16,000 steps, when the guessed labels are far better.
UNLABELED_WEIGHT = 25
HIDDEN_SHARE = 0.3
EVALUATION_BATCH_SIZE = 500

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Sizes(NamedTuple):
    steps: int = 1200
    batch_size: int = 100
    width: int = 64


def our_loader(
    data: dm.ImageArray, method: str, batch_size: int, seed: int, views: int = 1
) -> dm.Loader:
    return dm.Loader(
        data,
        batch_size,
        crop=dm.RandomCrop(SIZE, PADDING),
        augment=METHODS[method],
        views=views,
        mean=MEAN,
        std=STD,
        channels_last=True,
        seed=seed,
        num_threads=2,
    )


def _endless(loader: dm.Loader) -> Iterator[tuple[Any, ...]]:
    return chain.from_iterable(repeat(loader))


def _autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def _supervised_loss(model: nn.Module, method: str, library: str) -> Loss:
    ours = library == "dali_mix"
    criterion: nn.Module = dm.nn.MixedCrossEntropy() if ours else nn.CrossEntropyLoss()
    if method == "AugMix":
        criterion = dm.nn.JSDLoss() if ours else timm.loss.JsdCrossEntropy(smoothing=0)
    return lambda images, targets: criterion(model(images), targets)


def _mixmatch_loss(model: nn.Module, unlabeled: dm.Loader, steps: int) -> Loss:
    mixmatch = dm.nn.MixMatch(model, weight=UNLABELED_WEIGHT, ramp_steps=steps)
    batches = _endless(unlabeled)
    return lambda images, targets: mixmatch(images, targets, next(batches)[0]).total


def _train(model: nn.Module, batches: Iterable[tuple[Any, ...]], loss: Loss, steps: int) -> None:
    optimizer = torch.optim.SGD(
        model.parameters(), momentum=0.9, weight_decay=WEIGHT_DECAY, nesterov=True, fused=True
    )
    for step, (images, targets) in enumerate(batches):
        done = (step + 0.5) / steps
        rate = PEAK_RATE * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
        optimizer.param_groups[0]["lr"] = rate
        with _autocast(images.device):
            value = loss(images, targets)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()


def run(method: str, library: str, data: Data, seed: int, sizes: Sizes) -> dict[str, float]:
    """The accuracies after the last step. "train" is on the training images, unaugmented."""
    steps, batch_size, width = sizes
    with ExitStack() as stack:
        ours = stack.enter_context(our_loader(data.train, method, batch_size, seed))
        timm.utils.random_seed(seed)
        model = resnet9(len(ours.classes), width).to(ours.device)
        if method == "MixMatch":
            unlabeled = our_loader(data.unlabeled, method, batch_size, seed, views=2)
            loss = _mixmatch_loss(model, stack.enter_context(unlabeled), steps)
        else:
            loss = _supervised_loss(model, method, library)
        batches: Iterable[tuple[Any, ...]] = islice(_endless(ours), steps)
        if library == "timm":
            batches = with_timm.batches(data.train, method, batch_size, steps, ours.device)
        _train(model, batches, loss, steps)

        def accuracy(images: dm.ImageArray, *augment: dm.RandomErasing) -> float:
            test = ours.for_eval(images, batch_size=EVALUATION_BATCH_SIZE, augment=augment, seed=0)
            with test, _autocast(ours.device):
                return round(evaluate(model, test), 5)

        box = dm.RandomErasing(1.0, "random", (HIDDEN_SHARE, HIDDEN_SHARE), attempts=100)
        return {
            "train": accuracy(data.train),
            "test": accuracy(data.test),
            "corrupted": accuracy(data.corrupted),
            "occluded": accuracy(data.test, box),
        }
