"""timm's `Mixup` and `FastCollateMixup`."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.utils.data import default_collate

from dali_mix.core import checks
from dali_mix.methods.mixing import CutMix, MixUp, Mode
from dali_mix.methods.one_of import OneOf
from dali_mix.methods.schedules import Probability
from dali_mix.timm.current import CurrentAugment

_MODES: dict[str, Mode] = {"batch": "batch", "pair": "pair", "elem": "sample"}


def mix_method(mixup: Any, p: Probability) -> OneOf:
    """What the attributes of a `Mixup`, ours or timm's, describe."""
    checks.one_of("mode", mixup.mode, _MODES)
    mode, minmax = _MODES[mixup.mode], mixup.cutmix_minmax
    prob = checks.probability("prob", mixup.mix_prob)
    switch = checks.probability("switch_prob", mixup.switch_prob)
    mixes: list[MixUp | CutMix] = []
    if checks.number("mixup_alpha", mixup.mixup_alpha, 0):
        mixes.append(MixUp(mixup.mixup_alpha, mode=mode))
    if checks.number("cutmix_alpha", mixup.cutmix_alpha, 0):
        minmax = None if minmax is None else checks.interval("cutmix_minmax", minmax, 0, 1)
        mixes.append(CutMix(mixup.cutmix_alpha, minmax, mixup.correct_lam, mode=mode))
    if not mixes and prob:
        raise ValueError(
            "expected mixup_alpha or cutmix_alpha above 0, or cutmix_minmax, got none of them"
        )
    weights = (1 - switch, switch) if len(mixes) == 2 else None
    return OneOf(*mixes or [MixUp()], weights=weights, p=p)


@dataclass(frozen=True)
class LiveChance:
    """A `p` that follows a `Mixup`'s `mixup_enabled`."""

    mixup: Any

    def __call__(self, epoch: int) -> float:
        return float(self.mixup.mix_prob) if self.mixup.mixup_enabled else 0.0


class Mixup:
    """`images, targets = mixup(images, labels)` on normalised floats, with timm's arguments.

    Unlike in timm, the partner is a random sample, the batch size may be odd, and the input is not
    overwritten. An input that needs a gradient is an error. Set `mixup_enabled = False` to stop
    mixing; targets are then only smoothed.
    """

    def __init__(
        self,
        mixup_alpha: float = 1.0,
        cutmix_alpha: float = 0.0,
        cutmix_minmax: Sequence[float] | None = None,
        prob: float = 1.0,
        switch_prob: float = 0.5,
        mode: str = "batch",
        correct_lam: bool = True,
        label_smoothing: float = 0.1,
        num_classes: int = 1000,
        multi_label: bool = False,
    ) -> None:
        self.mixup_alpha, self.cutmix_minmax = mixup_alpha, cutmix_minmax
        self.cutmix_alpha = cutmix_alpha if cutmix_minmax is None else 1.0
        self.mix_prob, self.switch_prob = prob, switch_prob
        self.mode, self.correct_lam = mode, correct_lam
        self.label_smoothing = checks.probability("label_smoothing", label_smoothing)
        self.num_classes = checks.integer("num_classes", num_classes, 1)
        self.multi_label = multi_label
        # Shared, so that the switch reaches a DataLoader's persistent workers.
        with torch.inference_mode(False):
            self._enabled = torch.tensor(True, device="cpu").share_memory_()
        self._augment = CurrentAugment()
        mix_method(self, 1)

    @property
    def mixup_enabled(self) -> bool:
        return bool(self._enabled)

    @mixup_enabled.setter
    def mixup_enabled(self, enabled: bool) -> None:
        self._enabled.fill_(bool(enabled))

    def _arguments(self) -> dict[str, Any]:
        return {
            "method": mix_method(self, LiveChance(self)(epoch=0)),
            "num_classes": self.num_classes,
            "label_smoothing": self.label_smoothing,
            "multi_label": self.multi_label,
        }

    def _labels(self, target: torch.Tensor) -> torch.Tensor:
        """timm also takes class numbers as a column, or as floats."""
        numbers = target.shape[1:] in ((), (1,)) and not self.multi_label
        return target.flatten().long() if numbers else target

    def __call__(self, x: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return self._augment.for_floats(x, **self._arguments())(x, self._labels(target))


class FastCollateMixup(Mixup):
    """A `collate_fn` that turns uint8 (C, H, W) samples into a mixed uint8 batch and its targets.

    `create_loader` does not call it, but mixes by its settings on the loader's device.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # timm's own loader passes `mixup_enabled` on only to an instance of timm's class, and
        # `isinstance` reads this where the type itself does not match.
        reader = cast(Any, inspect.currentframe()).f_back.f_globals
        in_timm = reader.get("__name__") == "timm.data.loader"
        return reader["FastCollateMixup"] if in_timm else type(self)

    def __call__(self, batch: Any, _: object = None) -> tuple[torch.Tensor, Any]:
        images = default_collate([sample[0] for sample in batch])
        checks.one_of("the samples' dtype", getattr(images, "dtype", type(images)), [torch.uint8])
        labels = self._labels(default_collate([torch.as_tensor(sample[1]) for sample in batch]))
        in_grey_levels = self._augment.get(mean=0, std=1 / 255, **self._arguments())
        mixed, targets = in_grey_levels(images, labels)
        return mixed.round_().byte(), targets
