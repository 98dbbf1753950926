"""What gives a batch its samples and pixels, and the simplest such source: a decoded array."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from dali_mix.core.samples import Samples
from dali_mix.core.stopwatch import Stopwatch
from dali_mix.data.base import BaseDataset
from dali_mix.decode.fetching import Fetcher, Supply
from dali_mix.render.backends import Backend
from dali_mix.render.backends.base import host_tensor
from dali_mix.render.images import Images
from dali_mix.render.resampling import Opened, Places


class Source(ABC):
    """One worker's way to a data set. It raises `BadSamples` for bad images."""

    def __init__(self, backend: Backend, data: BaseDataset) -> None:
        self.backend, self.data = backend, data
        self.stopwatch = Stopwatch()
        self.supply: Supply = Fetcher(data, None)
        """What gives the samples. The workers set it for each step."""

    @abstractmethod
    def open(self, indices: np.ndarray, fields: Sequence[str]) -> tuple[Samples, Opened]: ...

    def settle(self) -> None:
        """Let this thread alone sleep until its stream's work is done, and free what that read."""
        if self.backend.gpu:
            done = self.backend.record()
            with self.stopwatch("device"):
                done.synchronize()


class WholeImages(Opened):
    """Images that lie on the device already."""

    def __init__(self, backend: Backend, images: Images) -> None:
        self.backend, self.channels, self.sizes = backend, images.channels, images.sizes
        self._images = images

    def decode(self, places: Places, boxes: Any) -> tuple[Images, None]:
        return self._images, None


class ArraySource(Source):
    def __init__(
        self, backend: Backend, data: BaseDataset, pixels: np.ndarray, resident: torch.Tensor | None
    ) -> None:
        """`resident` is all of the (N, H, W, C) `pixels` on a GPU."""
        super().__init__(backend, data)
        at_hand = resident if backend.gpu else host_tensor(pixels)
        self._pixels = pixels
        self._at_hand = None if at_hand is None else at_hand.permute(0, 3, 1, 2)

    def open(self, indices: np.ndarray, fields: Sequence[str]) -> tuple[Samples, Opened]:
        if self._at_hand is None:
            (uploaded,) = self.backend.upload([self._pixels[indices]])
            images = Images.of(uploaded.permute(0, 3, 1, 2))
        else:
            images = Images.of(self._at_hand, indices)
        samples = self.data.fetch(indices, np.zeros(len(indices), bool), fields)
        return samples, WholeImages(self.backend, images)


def with_channels(pixels: np.ndarray, channels: int | None) -> np.ndarray:
    """(N, H, W, C) images as grey or as RGB."""
    if channels in (None, pixels.shape[3]):
        return pixels
    if channels == 3:
        return pixels.repeat(3, axis=3)
    grey = np.empty((*pixels.shape[:3], 1), np.uint8)
    for image, result in zip(pixels, grey, strict=True):
        result[..., 0] = Image.fromarray(image).convert("L")
    return grey
