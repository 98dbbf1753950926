"""The paper's reward: the validation accuracy of a small model trained with the policy."""

import os
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dali_mix.core import checks
from dali_mix.data.array import ImageArray
from dali_mix.data.folder import ImageFolder
from dali_mix.loader import Loader
from dali_mix.methods.auto_augment import AutoAugment
from dali_mix.methods.crops import CenterCrop, RandomCrop
from dali_mix.methods.policy import Policy
from dali_mix.order.machine import find_device
from dali_mix.trainer import evaluate, find_splits, fit, hold_out, small_network

_HELD_OUT = 0.2
_BATCH_SIZE = 64


class ChildModel:
    """A reward: trains a small network from scratch with a policy, and gives its accuracy.

    The network has four convolutions, and trains with padded crops and flips. A fifth of each class
    is held out for validation. The images are decoded once. Every child starts from the same
    weights and sees the same order and crops, which reduces the noise between rewards.

    Args:
        folder: class folders. If it holds train/, only that is used, so that val/ and test/
            stay unseen.
        size: the side of the images' centre squares, as the child sees them.
        epochs: of each child.
        train_size, val_size: the most images to use; the paper trains on 4,000.
        flip: the chance of a horizontal flip; 0 suits digits and text.
        device: by default the GPU, if there is one.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        size: int = 32,
        epochs: int = 10,
        train_size: int = 4000,
        val_size: int = 2000,
        flip: float = 0.5,
        seed: int = 0,
        device: torch.device | str | int | None = None,
    ) -> None:
        self.folder = find_splits(folder)[0]
        self._images = ImageFolder(self.folder)
        self.settings: dict[str, Any] = {
            "data": self._images.fingerprint.digest,
            "size": checks.integer("size", size, 16, 512),
            "epochs": checks.integer("epochs", epochs, 1),
            "train_size": checks.integer("train_size", train_size, 2),
            "val_size": checks.integer("val_size", val_size, 1),
            "flip": checks.probability("flip", flip),
            "seed": checks.integer("seed", seed, 0, 2**64 - 1),
        }
        """All that the rewards depend on."""
        checks.integer(f"the number of classes in {folder}", len(set(self._images.labels)), 2)
        kept, held = hold_out(self._images.labels, _HELD_OUT, seed)
        self._indices = kept[:train_size], held[:val_size]
        self._options: dict[str, Any] = {
            "device": find_device(device),
            "seed": seed,
            "rank": 0,
            "world_size": 1,
        }

    def _decode(self, indices: np.ndarray) -> ImageArray:
        crop = CenterCrop(self.settings["size"], crop_pct=1.0)
        grey_levels: dict[str, Any] = {"mean": 0, "std": 1 / 255, "channels_last": True}
        with Loader(
            self._images,
            _BATCH_SIZE,
            train=False,
            crop=crop,
            sampler=indices.tolist(),
            **grey_levels | self._options,
        ) as loader:
            pixels = torch.cat([images.round().byte().cpu() for images, _ in loader])
        return ImageArray(pixels.permute(0, 2, 3, 1), self._images.labels[indices], loader.classes)

    @cached_property
    def _decoded(self) -> list[ImageArray]:
        return [self._decode(indices) for indices in self._indices]

    def __call__(self, policy: Policy | None) -> float:
        """The accuracy from 0 to 1. `None` gives the baseline, with only crops and flips."""
        train_images, val_images = self._decoded
        size = self.settings["size"]
        model = small_network(len(self._images.classes), seed=self.settings["seed"])
        with (
            Loader(
                train_images,
                min(_BATCH_SIZE, len(train_images)),
                crop=RandomCrop(size, padding=size // 8),
                flip=self.settings["flip"],
                augment=[AutoAugment(policy)] if policy else [],
                channels_last=True,
                **self._options,
            ) as train,
            train.for_eval(val_images) as val,
            # Without this, cuDNN may give one policy two rewards.
            torch.backends.cudnn.flags(enabled=True, deterministic=True),
        ):
            fit(model.to(train.device), train, self.settings["epochs"], progress=False)
            return evaluate(model, val)
