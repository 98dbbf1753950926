"""Training and evaluation of a classifier, on one device."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import nn
from tqdm.auto import tqdm

from dali_mix.core import checks
from dali_mix.nn.losses import MixedCrossEntropy, mixed_accuracy

_WARM_UP = 0.2
_WEIGHT_DECAY = 0.05


class Batches(Protocol):
    """A loader: each `iter()` gives an epoch of `(images, targets)` on the model's device."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[tuple[Any, ...]]: ...


def fit(
    model: nn.Module,
    batches: Batches,
    epochs: int,
    *,
    loss: Callable[..., torch.Tensor] | None = None,
    learning_rate: float = 0.01,
    autocast: bool = False,
    progress: bool = True,
) -> list[float]:
    """Train with AdamW, at a rate that rises and then falls linearly. Returns each epoch's loss.

    `loss(images, targets)` runs the model; the default is `MixedCrossEntropy` of its output.
    It also gets a loader's `fields`, if any. `autocast` runs it in bfloat16.
    """
    steps = checks.integer("epochs", epochs, 1) * len(batches)
    checks.integer("the number of batches", len(batches), 1)
    device = next(model.parameters()).device
    cross_entropy = MixedCrossEntropy()
    loss = loss or (lambda images, targets, *_: cross_entropy(model(images), targets))
    optimizer = torch.optim.AdamW(
        model.parameters(), learning_rate, weight_decay=_WEIGHT_DECAY, fused=True
    )

    def rate(step: int) -> float:
        done = (step + 0.5) / steps
        return min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    model.train()
    history = []
    with tqdm(total=steps, desc="training", unit="step", disable=not progress) as bar:
        for epoch in range(epochs):
            total = torch.zeros((), device=device)
            for batch in batches:
                with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                    value = loss(*batch)
                optimizer.zero_grad()
                value.backward()
                optimizer.step()
                schedule.step()
                total += value.detach()
                bar.update()
            history.append(float(total) / len(batches))
            bar.set_postfix_str(f"epoch {epoch + 1}/{epochs}, loss {history[-1]:.3f}")
    return history


@torch.no_grad()
def evaluate(model: nn.Module, batches: Iterable[tuple[Any, ...]]) -> float:
    """Top-1 accuracy, from 0 to 1. The model is left in evaluation mode."""
    model.eval()
    hits, samples = [], 0
    for images, targets, *_ in batches:
        hits.append(mixed_accuracy(model(images), targets) * len(images))
        samples += len(images)
    checks.integer("the number of samples to evaluate", samples, 1)
    return int(torch.stack(hits).round().long().sum()) / samples
