"""Losses and accuracy for hard, soft and `(y_a, y_b, lam)` targets."""

import math
from typing import Literal

import torch
from torch import nn
from torch.nn import functional

from dali_mix.core import checks
from dali_mix.nn.targets import AnyTargets, as_rows, at_least_float32, check_logits

_MIN_MIXTURE = 1e-7


def _cross_entropy(logits: torch.Tensor, targets: AnyTargets, smoothing: float) -> torch.Tensor:
    rows = as_rows(targets, *check_logits(logits))
    if smoothing:
        rows = (1 - smoothing) * rows + smoothing / rows.shape[1]
    logs = functional.log_softmax(at_least_float32(logits), dim=1)
    # A class that is masked out with -inf must not turn its weight of 0 into NaN.
    return -(rows * logs.clamp(min=torch.finfo(logs.dtype).min)).sum(dim=1)


class MixedCrossEntropy(nn.Module):
    """Cross-entropy of (B, K) logits with class numbers, (B, K) rows or `(y_a, y_b, lam)`.

    `lam` is a number or has shape (B,). The loss is computed in float32 or better. There is no
    `ignore_index`. Targets that do not fit the logits raise a `ValueError`; on a GPU or in compiled
    code, a class number out of range fails torch's own index check instead.

    Args:
        smoothing: the share of each target that is spread over all classes. Leave it at 0 if
            the loader smooths.
        reduction: "mean", "sum" or "none", over the samples.
    """

    def __init__(
        self, smoothing: float = 0.0, reduction: Literal["mean", "sum", "none"] = "mean"
    ) -> None:
        super().__init__()
        checks.one_of("reduction", reduction, ("mean", "sum", "none"))
        self.smoothing, self.reduction = checks.probability("smoothing", smoothing), reduction

    def forward(self, logits: torch.Tensor, targets: AnyTargets) -> torch.Tensor:
        losses = _cross_entropy(logits, targets, self.smoothing)
        if self.reduction == "none":
            return losses
        return losses.mean() if self.reduction == "mean" else losses.sum()


class JSDLoss(nn.Module):
    """AugMix's loss: the clean view's cross-entropy, plus the views' Jensen-Shannon divergence.

    `logits` has 3B rows, the clean views first, as from `AugMix(jsd=True)`. There are B targets,
    in any form that `MixedCrossEntropy` takes.

    Args:
        weight: the factor on the divergence.
        smoothing: label smoothing of the cross-entropy. The authors' code has none, and timm's
            `JsdCrossEntropy` has 0.1.
        splits: the number of views, for `Splits(count)`.
    """

    def __init__(self, weight: float = 12.0, smoothing: float = 0.0, *, splits: int = 3) -> None:
        super().__init__()
        self.weight = checks.number("weight", weight, 0)
        self.smoothing = checks.probability("smoothing", smoothing)
        self.splits = checks.integer("splits", splits, 2)

    def forward(self, logits: torch.Tensor, targets: AnyTargets) -> torch.Tensor:
        rows, _ = check_logits(logits)
        if rows % self.splits:
            raise ValueError(f"expected logits for {self.splits} views of B samples, got {rows}")
        views = at_least_float32(logits).unflatten(0, (self.splits, -1))
        # Logarithms keep the gradient finite where a probability underflows to 0.
        logs = functional.log_softmax(views, dim=2).clamp(min=torch.finfo(views.dtype).min)
        mixture = (logs.logsumexp(dim=0) - math.log(self.splits)).clamp(math.log(_MIN_MIXTURE))
        divergence = (logs.exp() * (logs - mixture)).sum(dim=2).mean()
        return _cross_entropy(views[0], targets, self.smoothing).mean() + self.weight * divergence


def mixed_accuracy(
    logits: torch.Tensor, targets: AnyTargets, mode: Literal["argmax", "weighted"] = "argmax"
) -> torch.Tensor:
    """Top-1 accuracy from 0 to 1, as a scalar on the logits' device.

    With "argmax" a prediction is right if no class weighs more in the target. With "weighted"
    it earns its class's weight: `lam` for `y_a`, and 1 − `lam` for `y_b`.
    """
    checks.one_of("mode", mode, ("argmax", "weighted"))
    rows = as_rows(targets, *check_logits(logits)).detach()
    earned = rows.gather(1, logits.argmax(dim=1, keepdim=True))[:, 0]
    return (earned if mode == "weighted" else (earned == rows.amax(dim=1)).float()).mean()
