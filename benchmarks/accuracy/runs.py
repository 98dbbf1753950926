"""One training run of the small network on 32×32 images, for each recipe that is compared."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timm.data
import timm.utils
import torch
from torchvision.datasets import ImageFolder

import dali_mix as dm
from dali_mix.trainer import evaluate, fit, small_network

SIZE, BATCH_SIZE = 32, 128
SCALE = (0.5, 1.0)
OCCLUSIONS = (0.1, 0.2, 0.3, 0.4, 0.5)
METHODS: dict[str, list[Any]] = {
    "none": [],
    "RandomErasing": [dm.RandomErasing()],
    "Cutout": [dm.Cutout()],
    "GridMask": [dm.GridMask()],
    "MixUp": [dm.MixUp()],
    "CutMix": [dm.CutMix()],
    "AugMix": [dm.AugMix()],
}
LOADERS = ("dali_mix", "timm")
RECIPES = (*LOADERS, *METHODS)


class TimmBatches:
    """timm's loader, with its `Mixup` after it in training."""

    def __init__(self, folder: Path, device: torch.device, train: bool) -> None:
        dataset = ImageFolder(folder)
        self.loader = timm.data.create_loader(
            dataset,
            (3, SIZE, SIZE),
            BATCH_SIZE,
            is_training=train,
            scale=SCALE,
            auto_augment="rand-m9-mstd0.5-inc1",
            re_prob=0.25,
            re_mode="pixel",
            interpolation="bilinear",
            crop_pct=1.0,
            use_prefetcher=False,
            num_workers=0,
            persistent_workers=False,
        )
        mixup = timm.data.Mixup(0.8, 1.0, label_smoothing=0.1, num_classes=len(dataset.classes))
        self.mixup, self.device = mixup if train else None, device

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for images, labels in self.loader:
            images = images.to(self.device, memory_format=torch.channels_last)
            labels = labels.to(self.device)
            yield self.mixup(images, labels) if self.mixup else (images, labels)


def _our_loader(recipe: str, folder: Path, seed: int) -> dm.Loader:
    settings: dict[str, Any]
    if recipe in METHODS:
        settings = {"crop": dm.RandomCrop(SIZE, 4), "augment": METHODS[recipe], "cache": "ram"}
    else:
        mean_colour = [round(255 * value) for value in timm.data.IMAGENET_DEFAULT_MEAN]
        settings = {
            "crop": dm.RandomResizedCrop(SIZE, SCALE),
            "augment": [
                dm.RandAugment(interpolation="bilinear", fill=mean_colour),
                dm.RandomErasing(p=0.25),
                dm.OneOf(dm.MixUp(0.8), dm.CutMix(1.0)),
            ],
            "label_smoothing": 0.1,
        }
    threads = torch.get_num_threads()
    return dm.Loader(
        folder, BATCH_SIZE, channels_last=True, seed=seed, num_threads=threads, **settings
    )


def run(
    recipe: str, train_folder: Path, test_folder: Path, seed: int, epochs: int, autocast: bool
) -> dict[str, Any]:
    """The accuracy after training and, for a single method, also under each occlusion."""
    with _our_loader(recipe, train_folder, seed) as ours:
        model = small_network(len(ours.classes), seed=seed).to(ours.device)
        if recipe == "timm":
            timm.utils.random_seed(seed)
            fit(model, TimmBatches(train_folder, ours.device, True), epochs, autocast=autocast)
            return {"accuracy": evaluate(model, TimmBatches(test_folder, ours.device, False))}

        fit(model, ours, epochs, autocast=autocast)

        def accuracy(*augment: dm.RandomErasing) -> float:
            with ours.for_eval(test_folder, crop=dm.Resize(SIZE), augment=augment, seed=0) as test:
                return evaluate(model, test)

        result: dict[str, Any] = {"accuracy": accuracy()}
        if recipe in METHODS:
            result["occluded"] = {
                str(area): accuracy(dm.RandomErasing(1.0, "random", (area, area), attempts=100))
                for area in OCCLUSIONS
            }
        return result
