"""Paints, measures and pastes masks that lie anywhere in a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
import torch

from dali_mix.core.boxes import pixels_touched
from dali_mix.core.kernel_source import Kernel, enum, struct
from dali_mix.core.masks import MAX_MASK_PIXELS, RunLengths
from dali_mix.core.placements import Placements
from dali_mix.core.polygons import CORNERS, areas, bounds, following, project
from dali_mix.methods.stages import Paste
from dali_mix.methods.windows import scalings
from dali_mix.render.backends import Backend
from dali_mix.render.backends.base import host_tensor
from dali_mix.render.images import Images, empty_batch

Source, Action = enum("masks.cu", "Source"), enum("masks.cu", "Action")
_SHAPE = struct("masks.cu", "Shape")
_RESULTS = {torch.uint8: "u8", torch.int32: "int", torch.int64: "i64"}
TIE_BREAK = 1 / 4096
"""A pixel's centre on the line between two source pixels takes the second, despite rounding."""
_TIE_SHIFT = scalings(1, np.full((1, 2), TIE_BREAK))
_TINY = 1e-6
_GPU_BAND_ROWS = 64
_CPU_BAND_BYTES = 1 << 19  # so that a band stays in the cache between its shapes
_MAX_MEASURED_BANDS = 1 << 14


@cache
def masks_kernel(source: Any, action: Any, dtype: torch.dtype, channels: int = 1) -> Kernel:
    defines = ("SOURCE", source.name), ("ACTION", action.name), ("RESULT", _RESULTS[dtype])
    return Kernel("masks", 128, (*defines, ("CHANNELS", channels)))


@dataclass(frozen=True)
class Shapes:
    """Masks on the device, and where each of them shows in a plane of `size`."""

    table: np.ndarray
    borders: np.ndarray
    """(N, K, 3): a shape shows where no ax + by + c is negative."""
    kind: Any
    source: torch.Tensor
    size: tuple[int, int]

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, which: np.ndarray) -> Self:
        table, borders = self.table[which], self.borders[which]
        return type(self)(table, borders, self.kind, self.source, self.size)

    @classmethod
    def of_runs(
        cls,
        backend: Backend,
        masks: RunLengths,
        which: np.ndarray,
        placements: Placements,
        size: tuple[int, int],
    ) -> Self:
        """`masks[which]`, each at its entry of `placements`."""
        (table, borders), maps = _placed(placements, size), placements.matrices
        table["size"], table["start"] = masks.sizes.take(which, 0), masks.offsets[which]
        table["length"], table["value"] = masks.offsets[which + 1] - table["start"], 1
        corners = masks.bounds().take(which, 0).astype(np.float64).take(CORNERS, 1)
        bounded: slice | np.ndarray = slice(None)
        if np.count_nonzero(maps[:, 2, :2]):  # leave out the masks that a horizon crosses
            depths = corners @ maps[:, 2, :2, None] + maps[:, None, 2, 2:]
            bounded = np.abs(np.sign(depths).sum(axis=(1, 2))) == 4
        boxes = _pixels_around(project(maps[bounded], corners[bounded]), size)
        table["box"][bounded] = _overlap(table["box"][bounded], boxes)
        return cls(table, borders, Source.RUN_ENDS, _on_device(backend, masks.ends), size)

    @classmethod
    def of_paste(cls, backend: Backend, paste: Paste, size: tuple[int, int]) -> Self:
        assert paste.masks is not None
        return cls.of_runs(
            backend, paste.masks, np.arange(len(paste.boxes)), paste.placements, size
        )

    @classmethod
    def of_ids(
        cls,
        backend: Backend,
        masks: Sequence[np.ndarray],
        placements: Placements,
        size: tuple[int, int],
    ) -> Self:
        """2-D arrays of class ids, one for each placement. An empty one shows the background."""
        # Only the part in view is copied and uploaded.
        visible = bounds(placements.visible).clip(0, MAX_MASK_PIXELS)
        starts = np.floor(visible[:, :2]).astype(np.int64)
        ends = np.ceil(visible[:, 2:]).astype(np.int64) + 1
        spans = zip(masks, starts.tolist(), ends.tolist(), strict=True)
        parts = [mask[top:bottom, left:right] for mask, (left, top), (right, bottom) in spans]
        matrices = placements.matrices @ scalings(1, starts)
        table, borders = _placed(placements.with_columns(matrices=matrices), size)
        lengths = np.array([part.size for part in parts], np.int64)
        table["size"] = np.maximum(np.array([part.shape for part in parts]).reshape(-1, 2), 1)
        table["start"], table["length"] = lengths.cumsum() - lengths, lengths > 0
        narrow = all(part.dtype == np.uint8 for part in parts)
        ids = np.empty(lengths.sum(), np.uint8 if narrow else np.int32)
        for part, start in zip(parts, table["start"].tolist(), strict=True):
            ids[start : start + part.size].reshape(part.shape)[:] = part
        kind = Source.BYTE_IDS if narrow else Source.INT_IDS
        return cls(table, borders, kind, _on_device(backend, ids), size)


def _on_device(backend: Backend, source: np.ndarray) -> torch.Tensor:
    contents = np.ascontiguousarray(source).view(np.uint8)
    return backend.upload([contents])[0] if backend.gpu else host_tensor(contents)


def _placed(placements: Placements, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The `table` and the `borders` of shapes that lie there."""
    table, outlines = np.zeros(len(placements), _SHAPE), placements.outlines
    signed_areas = areas(outlines)
    table["to_source"], table["cover"] = (_TIE_SHIFT @ placements.inverses).reshape(-1, 9), -1
    table["box"] = _pixels_around(outlines, size)
    table["box"][np.abs(signed_areas) < _TINY] = 0
    steps = (following(outlines) - outlines) * np.sign(signed_areas)[:, None, None]
    steps[np.abs(steps) < _TINY] = 0  # a side that short has no direction to speak of
    borders = np.empty((*steps.shape[:2], 3), np.float32)
    borders[..., 0], borders[..., 1] = -steps[..., 1], steps[..., 0]
    borders[..., 2] = steps[..., 1] * outlines[..., 0] - steps[..., 0] * outlines[..., 1]
    return table, borders


def _pixels_around(points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """(top, left, bottom, right) around each row of (x, y) points, within the plane."""
    return np.asarray(np.minimum(np.maximum(pixels_touched(bounds(points)), 0), (*size, *size)))


def _overlap(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.concatenate((np.maximum(boxes, others)[:, :2], np.minimum(boxes, others)[:, 2:]), 1)


def _bands(backend: Backend, size: tuple[int, int], bytes_per_pixel: int) -> int:
    rows = _CPU_BAND_BYTES // (size[1] * bytes_per_pixel) + 1 if backend.simd else _GPU_BAND_ROWS
    return -(-size[0] // rows)


def _launch(
    backend: Backend,
    kernel: Kernel,
    shapes: Shapes,
    planes: np.ndarray,
    bands: int,
    result: torch.Tensor,
    covers: torch.Tensor | None = None,
    images: torch.Tensor | None = None,
    background: int = 0,
) -> None:
    """`planes` are the rising numbers of the shapes' planes, or of the rows of `result`."""
    table, (height, width), count = shapes.table, shapes.size, len(result)
    if not count:
        return
    lengths = table["length"] * (
        1 if shapes.kind is Source.RUN_ENDS else table["size"].prod(axis=1)
    )
    room = len(shapes.source) // (1 if shapes.kind is Source.BYTE_IDS else 4)
    hiding = 0 if covers is None else len(covers)
    if (table["start"] + lengths > room).any() or (table["cover"] >= hiding).any():
        raise RuntimeError("a mask would be read outside its buffer; this is a fault in dali_mix")
    backend.launch(
        kernel,
        count * bands,
        count * height * width,
        shapes=table,
        firsts=planes.searchsorted(np.arange(count + 1)).astype(np.int32),
        borders=shapes.borders,
        source=shapes.source,
        covers=covers,
        images=images,
        result=result,
        background=background,
        sides=shapes.borders.shape[1],
        height=height,
        width=width,
        bands=bands,
    )


def paint(
    backend: Backend,
    shapes: Shapes,
    planes: np.ndarray,
    count: int,
    dtype: torch.dtype,
    background: int = 0,
    covers: torch.Tensor | None = None,
) -> torch.Tensor:
    """`count` planes of `background`, with each shape painted in turn on the one that it names."""
    result = backend.empty((count, *shapes.size), dtype)
    kernel = masks_kernel(shapes.kind, Action.PAINT, dtype)
    bands = _bands(backend, shapes.size, dtype.itemsize)
    _launch(backend, kernel, shapes, planes, bands, result, covers, background=background)
    return result


def measure(backend: Backend, shapes: Shapes, covers: torch.Tensor | None = None) -> np.ndarray:
    """(x1, y1, x2, y2) around what shows of each shape, or zeros. This thread waits for them."""
    if not len(shapes):
        return np.zeros((0, 4), np.int32)
    bands = _bands(backend, shapes.size, 1)
    bands = 1 if backend.simd else min(bands, _MAX_MEASURED_BANDS // len(shapes) + 1)
    result = backend.empty((len(shapes), bands, 4), torch.int32)
    kernel = masks_kernel(shapes.kind, Action.MEASURE, torch.uint8)
    _launch(backend, kernel, shapes, np.arange(len(shapes)), bands, result, covers)
    parts = backend.download(result)
    ends = parts[..., 2:].max(axis=1)
    return np.hstack([np.minimum(parts[..., :2].min(axis=1), ends), ends])


def paste(
    backend: Backend, shapes: Shapes, rows: np.ndarray, partners: np.ndarray, images: torch.Tensor
) -> torch.Tensor:
    """A channels-last uint8 batch, in which each shape's row shows its partner's pixels there."""
    count, channels, height, width = images.shape
    sources, shapes = Images.of(images), shapes[np.arange(len(shapes))]
    sources[partners].addresses()
    assert shapes.size == (height, width)
    assert not sources.planar
    shapes.table["value"] = partners
    result = empty_batch(backend, count, channels, shapes.size)
    kernel = masks_kernel(shapes.kind, Action.PASTE, torch.uint8, channels)
    bands = _bands(backend, shapes.size, channels)
    _launch(backend, kernel, shapes, rows, bands, result, images=images)
    return result
