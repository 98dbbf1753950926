"""The same recipes without dali_mix: torchvision's crop and flip, and timm's methods."""

import gc
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import Mixup, auto_augment
from timm.data.random_erasing import RandomErasing
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms

import dali_mix as dm
from benchmarks.accuracy.data import MEAN, PADDING, SIZE, STD

METHODS = ("none", "RandomErasing", "MixUp", "CutMix", "RandAugment", "AugMix")
_NUM_WORKERS, _AUGMIX_NUM_WORKERS = 3, 8


def _paper_augmix() -> auto_augment.AugMixAugment:
    """timm's own list adds colour ops, which overlap the corruptions, and shifts further."""
    names = ["AutoContrast", "Equalize", "PosterizeIncreasing", "SolarizeIncreasing", "Rotate"]
    names += ["ShearX", "ShearY", "TranslateXRel", "TranslateYRel"]
    settings = {
        "magnitude_std": math.inf,
        "translate_pct": 1 / 3,
        "img_mean": (0, 0, 0),
        "interpolation": Image.Resampling.BILINEAR,
    }
    return auto_augment.AugMixAugment(auto_augment.augmix_ops(3, settings, names))


class Recipe:
    """Makes a batch on the CPU from the indices of its images, as a `collate_fn`."""

    def __init__(self, data: dm.ImageArray, method: str) -> None:
        self.images = [Image.fromarray(pixels) for pixels in data.pixels]
        self.labels, self.method = torch.tensor(data.labels).long(), method
        self.crop = transforms.Compose(
            [transforms.RandomCrop(SIZE, PADDING), transforms.RandomHorizontalFlip()]
        )
        self.normalize = transforms.Normalize(MEAN, STD, inplace=True)
        self.rand_augment = auto_augment.rand_augment_transform("rand-m9-mstd0.5-inc1", {})
        self.augmix = _paper_augmix()
        self.erase = RandomErasing(0.5, mode="pixel", device="cpu")
        alphas = (1.0, 0.0) if method == "MixUp" else (0.0, 1.0)
        self.mix = Mixup(*alphas, label_smoothing=0.0, num_classes=len(data.classes))

    def __call__(self, indices: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        crops = [self.crop(self.images[index]) for index in indices]
        if self.method == "RandAugment":
            crops = [self.rand_augment(crop) for crop in crops]
        elif self.method == "AugMix":
            crops += [self.augmix(crop) for crop in 2 * crops]
        pixels = torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2).contiguous()
        images, labels = self.normalize(pixels / 255), self.labels[indices]
        if self.method == "RandomErasing":
            images = self.erase(images)
        elif self.method in ("MixUp", "CutMix"):
            images, labels = self.mix(images, labels)
        return images, labels


def batches(
    data: dm.ImageArray, method: str, batch_size: int, steps: int, device: torch.device
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Shuffled epochs, one after another. The draws follow torch's seed."""
    indices: Any = range(len(data))
    workers = _AUGMIX_NUM_WORKERS if method == "AugMix" else _NUM_WORKERS
    loader = DataLoader(
        indices,
        batch_size,
        sampler=RandomSampler(indices, num_samples=steps * batch_size),
        collate_fn=Recipe(data, method),
        num_workers=min(workers, len(os.sched_getaffinity(0))),
        multiprocessing_context="fork",
        pin_memory=device.type == "cuda",
    )
    gc.collect()  # a forked worker would crash on freeing an earlier run's CUDA objects
    for images, targets in loader:
        images = images.to(device, non_blocking=True).contiguous(memory_format=torch.channels_last)
        yield images, targets.to(device, non_blocking=True)
