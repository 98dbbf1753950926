"""ResNet-9, which is wide enough to memorise a few thousand images."""

import torch
from torch import nn

LOGIT_SCALE = 0.125


class _Residual(nn.Sequential):
    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return maps + super().forward(maps)


class _ScaledLogits(nn.Sequential):
    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = super().forward(maps)
        return logits.float() * LOGIT_SCALE


def _layer(inputs: int, outputs: int, pool: bool = False) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def _block(width: int) -> nn.Module:
    return _Residual(_layer(width, width), _layer(width, width))


def resnet9(classes: int, width: int) -> nn.Module:
    """For 32×32 images, with `width` to 8 · `width` channels."""
    network = _ScaledLogits(
        _layer(3, width, pool=True),  # one layer earlier than usual, which saves time
        _layer(width, 2 * width),
        _block(2 * width),
        _layer(2 * width, 4 * width, pool=True),
        _layer(4 * width, 8 * width, pool=True),
        _block(8 * width),
        nn.MaxPool2d(4),
        nn.Flatten(),
        nn.Linear(8 * width, classes, bias=False),
    )
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
