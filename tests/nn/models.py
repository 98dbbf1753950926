"""A tiny classifier with a batch norm, and one training step of each module of dm.nn."""

from collections import OrderedDict

import torch
from torch import nn

import dali_mix as dm

CLASSES = 5


def classifier(*extra):
    torch.manual_seed(0)
    return nn.Sequential(
        OrderedDict(
            first=nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), *extra),
            second=nn.Sequential(nn.Conv2d(4, 4, 3), nn.Tanh()),
            head=nn.Sequential(nn.Flatten(), nn.Linear(4 * 4 * 2, CLASSES)),
        )
    )


def batch(count=6, seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(count, 3, 8, 6, generator=generator)
    return images.to(device), torch.randint(CLASSES, (count,), generator=generator).to(device)


class Step(nn.Module):
    """Gives a loss from `batch()`. `wrap` is applied to the user's network, inside the method."""

    NAMES = ("DropBlock", "JSDLoss", "ManifoldMixup", "MixMatch", "MixedCrossEntropy")

    def __init__(self, name, wrap=lambda model: model):
        super().__init__()
        self.name = name
        extra = [dm.nn.DropBlock(dm.Ramp(0.4, 2), 2)] * (name == "DropBlock")
        self.model = wrap(classifier(*extra))
        dm.nn.set_epoch(self, 1)
        if name == "ManifoldMixup":
            self.model = dm.nn.ManifoldMixup(self.model, ["input", "first", "second"])
        elif name == "MixMatch":
            self.model = dm.nn.MixMatch(self.model, ramp_steps=2)
        self.loss = dm.nn.JSDLoss() if name == "JSDLoss" else dm.nn.MixedCrossEntropy(0.1)

    def forward(self, images, labels):
        if self.name == "ManifoldMixup":
            return self.loss(*self.model(images, labels))
        if self.name == "MixMatch":
            return self.model(images[:2], labels[:2], images[2:]).total
        if self.name == "JSDLoss":
            return self.loss(self.model(images), labels[:2])
        logits, pair = self.model(images), (labels, labels.flip(0), 0.3)
        return self.loss(logits, pair) + dm.nn.mixed_accuracy(logits, pair)


def gradients(module):
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters()])
