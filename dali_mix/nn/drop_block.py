"""DropBlock (Ghiasi et al., 2018)."""

import torch
from torch import nn
from torch.nn import functional

from dali_mix.core import checks
from dali_mix.methods.schedules import Probability, check_probability, probability_at
from dali_mix.nn.targets import describe


class DropBlock(nn.Module):
    """In training, zeroes squares of each channel of (B, C, H, W) maps, and rescales the rest.

    Maps need not be square. It adds nothing to a model's `state_dict`. A batch that is dropped
    whole gives zeros, where the authors' code divides by zero.

    Args:
        p: the share to drop if no blocks overlapped. The paper has `dm.Ramp(0.1, epochs)` in
            ResNet's fourth stage, and a quarter of that in the third. Training with a schedule
            before any `dm.nn.set_epoch` is an error.
        block_size: the side of a square, odd or even. It shrinks to fit a smaller map.
    """

    rate: torch.Tensor

    def __init__(self, p: Probability = 0.1, block_size: int = 7) -> None:
        super().__init__()
        check_probability(p)
        self.p, self.block_size = p, checks.integer("block_size", block_size, 1)
        self._epoch_is_set = False
        # A tensor, so that a compiled model follows the schedule without recompiling.
        self.register_buffer("rate", torch.zeros(()), persistent=False)

    def set_epoch(self, epoch: float) -> None:
        """Move the schedule to `epoch`, which may have a fraction."""
        checks.number("epoch", epoch, 0)
        self.rate.fill_(probability_at(self.p, epoch))  # type: ignore[arg-type]
        self._epoch_is_set = True

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        if maps.ndim != 4 or not maps.is_floating_point():
            raise ValueError(f"expected float maps of shape (B, C, H, W), got {describe(maps)}")
        if not self.training or self.p == 0 or maps.numel() == 0:
            return maps
        if callable(self.p) and not self._epoch_is_set:
            raise ValueError(
                "expected dm.nn.set_epoch(model, epoch) before training, since DropBlock's p is "
                "a schedule over epochs, got no such call"
            )
        count, channels, height, width = maps.shape
        side = min(self.block_size, height, width)
        rows, columns = height - side + 1, width - side + 1
        rate = self.rate.float() if callable(self.p) else self.p
        gamma = rate * (height * width / (side * side * rows * columns))

        # Channels come last, where pooling is fastest. A square is a run down, then one across.
        noise = torch.rand(count, rows, columns, channels, dtype=torch.float32, device=maps.device)
        dropped = functional.pad((noise < gamma).permute(0, 3, 1, 2), [side - 1] * 4).to(maps.dtype)
        for run in ((side, 1), (1, side)):
            dropped = functional.max_pool2d(dropped, run, stride=1)
        kept = dropped == 0
        return maps * kept * (kept.numel() / kept.sum().clamp(min=1))

    def extra_repr(self) -> str:
        return f"p={self.p}, block_size={self.block_size}"


def set_epoch(model: nn.Module, epoch: float) -> None:
    """Move every `DropBlock` in `model` to `epoch`; `epoch + step / steps` ramps step by step."""
    for module in model.modules():
        if isinstance(module, DropBlock):
            module.set_epoch(epoch)
