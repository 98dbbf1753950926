import random

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image

from dali_mix.timm import create_loader, crops
from tests.optional import stats
from tests.support import RAW

LEVELS = {"mean": (RAW["mean"],) * 3, "std": (RAW["std"],) * 3, "num_workers": 0}


def differences(folder, device, **arguments):
    """Between our images and timm's, in grey levels."""
    ours, theirs = (
        next(iter(create(timm.data.ImageDataset(str(folder)), batch_size=48, **LEVELS | arguments)))
        for create in (
            lambda *data, **rest: create_loader(*data, device=device, **rest),
            lambda *data, **rest: timm.data.create_loader(*data, device="cpu", **rest),
        )
    )
    assert torch.equal(ours[1].cpu(), theirs[1])
    assert ours[0].shape == theirs[0].shape
    return (ours[0].cpu() - theirs[0]).abs()


@pytest.mark.parametrize(
    "arguments",
    [
        {"input_size": 32},
        {"input_size": (3, 48, 48), "crop_pct": 0.95, "interpolation": "bicubic"},
        {"input_size": (3, 32, 48), "crop_pct": 1.0},
        {"input_size": (40, 24), "crop_mode": "squash", "interpolation": "bicubic"},
        {"input_size": 32, "crop_border_pixels": 7},
    ],
)
def test_evaluation_images_are_timms(photo_folder, arguments, device):
    found = differences(photo_folder, device, **arguments)
    assert found.mean() < 0.5
    assert found.max() < (2.5 if device.type == "cpu" else 6)


@pytest.mark.parametrize(
    "arguments",
    [
        {"crop_mode": "border", "crop_pct": 1.0, "mean": (0.2, 0.4, 0.6)},
        {"crop_mode": "border"},
        {"crop_pct": 1.15},
    ],
)
def test_padded_images_are_timms_but_for_the_seam(photo_folder, arguments, device):
    found = differences(photo_folder, device, input_size=48, **arguments)
    assert found.mean() < 2
    assert (found > 2.5).float().mean() < 6 / 48  # up to 3 pixels on each side


def test_imagenet_photographs_are_timms(imagenet_folder):
    arguments = {"input_size": (3, 224, 224), "crop_pct": 0.95, "interpolation": "bicubic"}
    assert differences(imagenet_folder, "cpu", **arguments).mean() < 0.5


@pytest.mark.parametrize("size", [32, (3, 32, 32)])
def test_no_aug_images_are_timms(photo_folder, size):
    data = timm.data.ImageDataset(str(photo_folder))
    arguments = {"is_training": True, "no_aug": True, "re_prob": 1, "interpolation": "random"}
    loader = create_loader(data, size, 24, device="cpu", shuffle=False, **LEVELS, **arguments)
    data.transform = timm.data.create_transform(size, use_prefetcher=True, **arguments)
    expected = torch.stack([data[index][0] for index in range(24)])
    assert (next(iter(loader))[0] - expected).abs().max() < 2.5


@pytest.mark.parametrize("mode", ["rrc", "rkrc", "rkrr"])
def test_training_crops_are_distributed_as_timms(mode, tmp_path):
    """Red shows a pixel's row and green its column, so a crop's corners tell where it lay."""
    rows, columns = np.mgrid[:60, :80].astype(np.uint8)
    image = Image.fromarray(np.dstack([rows * 4, columns * 3, rows * 0]))
    image.save(tmp_path / "ramps.png")
    arguments = {"train_crop_mode": mode, "scale": (0.4, 1.3 if "k" in mode else 1), "hflip": 0}
    arguments |= {"is_training": True, "color_jitter": None}
    samples = [(tmp_path / "ramps.png", 0)] * 500
    loader = create_loader(samples, 48, 500, device="cpu", sampler_seed=0, **LEVELS, **arguments)
    transform = timm.data.create_transform(48, use_prefetcher=True, **arguments)
    random.seed(0)
    sides = next(iter(loader))[0], torch.stack([transform(image) for _ in samples]).float()
    ours, theirs = (side[:, :2, ::47, ::47].flatten(1).numpy() for side in sides)
    blurred = np.random.default_rng(0).normal(0, 4, ours.shape)  # hides a pixel's shift
    assert stats.ks_2samp(ours + blurred, theirs + blurred, method="asymp").pvalue.min() > 1e-3


def test_a_trim_larger_than_the_image_is_an_error(rng):
    crop = crops.eval_crop(8, None, None, 10, "bilinear", (0, 0, 0))
    with pytest.raises(ValueError, match="crop_border_pixels = 20 pixels a side, got one with 20"):
        crop.draw(rng, np.array([[50, 20]]))
