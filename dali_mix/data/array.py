"""Images that are decoded already and all of one size, such as CIFAR."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dali_mix.data.base import BaseDataset
from dali_mix.data.fields import FieldTypes

_SAMPLES_IN_IDENTITY = 64


class ImageArray(BaseDataset):
    """uint8 images of shape (N, H, W), (N, H, W, C) or (N, C, H, W), with 1 or 3 channels.

    The other arguments are as for `ImageList`. A loader keeps the array on its GPU if it fits in
    the cache's budget.
    """

    def __init__(
        self,
        images: Any,
        labels: Any = None,
        classes: Sequence[str] | Mapping[str, int] | None = None,
        *,
        values: Any = None,
        fields: Mapping[str, Any] | None = None,
        field_types: FieldTypes | None = None,
    ) -> None:
        pixels = np.asarray(images)
        shape = pixels.shape
        if pixels.ndim == 3:
            pixels = pixels[..., None]
        elif pixels.ndim == 4 and shape[3] not in (1, 3):
            pixels = pixels.transpose(0, 2, 3, 1)
        if pixels.dtype != np.uint8 or pixels.shape[3:] not in ((1,), (3,)) or not pixels.size:
            raise ValueError(
                f"expected uint8 images of shape (N, H, W), (N, H, W, C) or (N, C, H, W) with "
                f"C = 1 or 3, got {pixels.dtype} of shape {shape}"
            )
        self.pixels = np.ascontiguousarray(pixels)
        """(N, H, W, C)."""
        self.set_targets(len(pixels), labels, classes, values)
        self.set_fields(fields, field_types)
        self.origins: np.ndarray | None = None
        """For a part of another array, each image's place in that one."""

    def images(self, indices: np.ndarray) -> Any:
        return self.pixels[indices]

    def paths_of(self, indices: np.ndarray) -> list[str]:
        origins = indices if self.origins is None else self.origins[indices]
        return [f"sample {origin}" for origin in origins.tolist()]

    def describe(self, index: int) -> str:
        return self.paths_of(np.array([index]))[0]

    def identity(self) -> Sequence[Any]:
        some = self.pixels[:: -(-len(self) // _SAMPLES_IN_IDENTITY)]
        return [np.ascontiguousarray(some), *super().identity()]
