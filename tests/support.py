"""Images and loaders that many tests share."""

import numpy as np
import PIL
import torch
from PIL import Image

import dali_mix as dm
from dali_mix.decode.decoding import Decoding
from dali_mix.render.backends.host import HostBackend, entry_point

RAW = {"mean": 0, "std": 1 / 255}
"""Output in grey levels."""
# scripts/gpu-check runs with whatever Pillow a GPU image has.
OLD_PILLOW = tuple(map(int, PIL.__version__.split(".")[:2])) < (13, 1)
"""Whether Pillow truncates the blends and the AutoContrast that our ops, like 13.1's, round."""


class EmulatedBackend(HostBackend):
    """Runs a GPU's code paths on the CPU, with blocks of real threads."""

    simd = False

    def __init__(self):
        super().__init__(threads=1)

    def entry(self, kernel):
        before = ("platform_emulated.h", "platform_host.h")
        return entry_point(kernel.name, kernel.source(8, before, ("emulated_launch.h",)))


def photograph(rng, height, width):
    """Smooth shapes with some grain, as (H, W, 3) uint8."""
    coarse = Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8))
    smooth = np.asarray(coarse.resize((int(width), int(height)), Image.BICUBIC))
    return (smooth * 0.8 + 20 + rng.normal(0, 6, smooth.shape)).clip(0, 255).astype(np.uint8)


def write_numbered(root, count):
    """Flat images whose level is their index, each in its own class of that number."""
    for number in range(count):
        (root / f"{number:03}").mkdir(parents=True)
        Image.new("RGB", (12, 10), (number,) * 3).save(root / f"{number:03}" / "image.png")
    return root


def numbers_in(images):
    """The index of each unmixed image from `write_numbered`, loaded with `RAW`."""
    return images[:, 0, 0, 0].round().long().tolist()


def small_loader(data, batch_size=4, **options):
    defaults = {"crop": dm.RandomResizedCrop(8), "seed": 0, "num_threads": 2, "device": "cpu"}
    return dm.Loader(data, batch_size, **defaults | RAW | options)


def decoded_shares(monkeypatch):
    """A list that gets, for each image decoded from now on, the share of it that was asked for."""
    shares, regions = [], Decoding.regions

    def noted(self, files, boxes):
        shares.extend((boxes[:, 2:] - boxes[:, :2]).prod(axis=1) / files.sizes.prod(axis=1))
        return regions(self, files, boxes)

    monkeypatch.setattr(Decoding, "regions", noted)
    return shares


def to_pixels(images):
    """A (B, C, H, W) tensor in grey levels, as a (B, H, W, C) integer array."""
    return images.permute(0, 2, 3, 1).float().round().long().cpu().numpy()


def assert_equals_pillow(actual, expected, message=""):
    """Bit for bit, or within one level of a Pillow before 13.1."""
    actual, expected = np.asarray(actual, int), np.asarray(expected, int)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=int(OLD_PILLOW), err_msg=message)


def assert_same_batches(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0)
