"""A batch's instance masks: from run lengths at the sources' sizes to tensors at the output's."""

from typing import Literal

import numpy as np
import torch

from dali_mix.core.boxes import Boxes
from dali_mix.core.ragged import slots
from dali_mix.detection.data import DetectionDataset
from dali_mix.methods.scene import Scene
from dali_mix.render.backends import Backend
from dali_mix.render.masks import Shapes, measure, paint

MaskFormat = Literal["binary", "ids"]
MAX_MASK_BYTES = 1 << 32


class InstanceMasks:
    """The masks of a scene's `boxes`, less what was pasted over them."""

    def __init__(self, backend: Backend, data: DetectionDataset, scene: Scene) -> None:
        assert scene.size
        self._backend, self._count, self._covers = backend, len(scene), None
        self.boxes = boxes = scene.boxes
        assert boxes.placements is not None
        paste = scene.paste
        pasted = paste.boxes.entries if paste else boxes.entries[:0]
        entries, places = np.unique(np.concatenate([boxes.entries, pasted]), return_inverse=True)
        masks = data.masks_of(entries)
        placements = scene.placements[boxes.placements]
        self._shapes = Shapes.of_runs(backend, masks, places[: len(boxes)], placements, scene.size)
        if paste:
            paste.masks = masks[places[len(boxes) :]]
            shapes = Shapes.of_paste(backend, paste, scene.size)
            self._covers = paint(backend, shapes, paste.boxes.samples, len(scene), torch.uint8)
            self._shapes.table["cover"] = boxes.covers

    def tighten(self) -> None:
        """Fit each box to its mask. One whose mask has no pixel left becomes empty."""
        edges = measure(self._backend, self._shapes, self._covers)
        self.boxes = self.boxes.with_columns(edges=edges.astype(np.float64), outlines=None)

    def binary(self, kept: np.ndarray, padded: bool) -> torch.Tensor:
        """(N, H, W) uint8, or (B, the most of an image, H, W)."""
        samples, (height, width) = self.boxes.samples[kept], self._shapes.size
        planes, count = np.arange(len(samples)), len(samples)
        if padded:
            most = int(np.bincount(samples).max(initial=1))
            planes, count = samples * most + slots(samples), self._count * most
        if count * height * width > MAX_MASK_BYTES:
            raise ValueError(
                f"expected a batch's masks to take at most {MAX_MASK_BYTES >> 30} GiB, got "
                f'{count:,} of {width}×{height} pixels; mask_format="ids" gives one map for each '
                f"image, however many objects it has"
            )
        shapes = self._shapes[kept]
        masks = paint(self._backend, shapes, planes, count, torch.uint8, covers=self._covers)
        return masks.view(self._count, -1, height, width) if padded else masks

    def ids(self, kept: np.ndarray) -> torch.Tensor:
        """(B, H, W) int32: 0, or 1 + the object's place in its image. Smaller boxes lie on top."""
        boxes: Boxes = self.boxes[kept]
        order = np.lexsort((-boxes.sides.prod(axis=1), boxes.samples))
        shapes = self._shapes[kept][order]
        shapes.table["value"] = slots(boxes.samples)[order] + 1
        return paint(
            self._backend, shapes, boxes.samples, self._count, torch.int32, covers=self._covers
        )
