"""The images that train, the ones that MixMatch sees without labels, and the ones that test."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import dali_mix as dm
from benchmarks.accuracy.corruptions import corrupt
from dali_mix.trainer import hold_out

SIZE, PADDING = 32, 4
MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)


class Data(NamedTuple):
    train: dm.ImageArray
    unlabeled: dm.ImageArray
    test: dm.ImageArray
    corrupted: dm.ImageArray

    def save(self, path: Path) -> None:
        labels = self.train.labels, self.test.labels
        np.savez(path, *(part.pixels for part in self), *labels, self.train.classes)

    @staticmethod
    def load(path: Path) -> "Data":
        with np.load(path) as file:
            train, unlabeled, test, corrupted, train_labels, test_labels, classes = file.values()
        return Data(
            dm.ImageArray(train, train_labels, classes.tolist()),
            dm.ImageArray(unlabeled),
            dm.ImageArray(test, test_labels, classes.tolist()),
            dm.ImageArray(corrupted, test_labels, classes.tolist()),
        )


def _decode(folder: dm.ImageFolder) -> np.ndarray:
    paths = folder.paths_of(np.arange(len(folder)))
    pixels = np.stack([np.asarray(Image.open(path).convert("RGB")) for path in paths])
    if pixels.shape[1:3] != (SIZE, SIZE):
        raise ValueError(f"expected images of {SIZE}×{SIZE} pixels, got {pixels.shape[1:3]}")
    return pixels


def split(train: dm.ImageFolder, test: dm.ImageFolder, labeled: int) -> Data:
    """Half of `train` joins the test set. Of the other half, `labeled` images keep their labels."""
    kept, held = hold_out(train.labels, 0.5)
    if not 1 <= labeled <= len(kept):
        raise ValueError(f"expected 1 to {len(kept)} training images, got {labeled}")
    pixels = _decode(train)
    test_pixels = np.concatenate([_decode(test), pixels[held]])
    test_labels = np.concatenate([test.labels, train.labels[held]])
    return Data(
        dm.ImageArray(pixels[kept[:labeled]], train.labels[kept[:labeled]], train.classes),
        dm.ImageArray(pixels[kept]),
        dm.ImageArray(test_pixels, test_labels, train.classes),
        dm.ImageArray(corrupt(test_pixels), test_labels, train.classes),
    )
