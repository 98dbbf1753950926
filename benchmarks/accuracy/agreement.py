"""A pretrained model's predictions through our evaluation loader and through timm's."""

import argparse
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import timm
import timm.data
import torch

import dali_mix as dm

MODEL = "resnet18.a1_in1k"


class _Files:
    """A timm reader of the same files in the same order."""

    def __init__(self, photos: dm.ImageFolder) -> None:
        self.photos = photos

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> tuple[str, int]:
        return self.photos[index]


@torch.no_grad()
def compare_predictions(folder: Path, name: str = MODEL) -> dict[str, Any]:
    """Both loaders use the model's own size, `crop_pct` and interpolation."""
    model = timm.create_model(name, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    photos = dm.ImageFolder(folder, labeled=False)
    crop = dm.CenterCrop(
        config["input_size"][1:], config["crop_pct"], interpolation=config["interpolation"]
    )
    ours = dm.Loader(photos, 16, train=False, crop=crop, mean=config["mean"], std=config["std"])

    theirs = timm.data.create_loader(
        timm.data.ImageDataset(str(folder), reader=_Files(photos)),
        batch_size=16,
        use_prefetcher=False,
        num_workers=0,
        persistent_workers=False,
        **config,
    )
    model.to(ours.device)
    with ours:
        first, second = (
            torch.cat([model(images.to(ours.device)).softmax(dim=1) for images, _ in loader])
            for loader in (ours, theirs)
        )
    return {
        "model": name,
        "crop_pct": config["crop_pct"],
        "interpolation": config["interpolation"],
        "images": len(photos),
        "same_top_class": int((first.argmax(dim=1) == second.argmax(dim=1)).sum()),
        "largest_probability_difference": round(float((first - second).abs().max()), 4),
        "device": torch.cuda.get_device_name() if ours.device.type == "cuda" else "cpu",
        "versions": {package: version(package) for package in ("timm", "torch")},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy.agreement", description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of ImageNet photographs")
    print(json.dumps(compare_predictions(parser.parse_args().photos), indent=1))
