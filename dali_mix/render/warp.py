"""Paints a `Warp`'s layers. Upright rectangles go to the gather kernel, whose filter separates."""

from functools import cache

import numpy as np

from dali_mix.core.kernel_source import Kernel, struct
from dali_mix.core.polygons import areas, bounds, project
from dali_mix.core.ragged import slots
from dali_mix.methods.layers import FLAT, Layers, Warp
from dali_mix.methods.windows import scalings, union_of_boxes
from dali_mix.render.backends import Backend
from dali_mix.render.gather import gather_into
from dali_mix.render.images import Images
from dali_mix.render.masks import TIE_BREAK
from dali_mix.tables import WINDOW, Filter

_PATCH = struct("warp.cu", "Patch")
_GPU_BAND_ROWS = 8
_NUDGE = np.array([1.3e-7, 0.7e-7])
"""Takes outlines off the pixels' centres, so that rounding gives no pixel to two layers or none."""
_RADII = np.array([[{"NEAREST": 0, "BILINEAR": 1, "BICUBIC": 2}[each.name]] for each in Filter])
_NEAREST = int(Filter.NEAREST)  # NumPy is slow to compare with an enum


@cache
def warp_kernel(channels: int) -> Kernel:
    return Kernel("warp", defines=(("CHANNELS", channels),))


def _around(points: np.ndarray) -> np.ndarray:
    """(top, left, bottom, right) of each row of (x, y) points."""
    return bounds(points[..., ::-1])


def _stretches(inverses: np.ndarray, outlines: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """At least as many source rows and columns as any pixel in each outline spans."""
    if np.count_nonzero(inverses[:, 2, :2]):
        depths = np.abs(outlines @ inverses[:, 2, :2, None] + inverses[:, None, 2, 2:])
        slopes = inverses[:, None, :2, :2] - seen[..., None] * inverses[:, None, None, 2, :2]
        spans = np.linalg.norm(slopes, axis=3).max(axis=1) / depths.min(axis=1)
    else:
        squares = np.square(inverses[:, :2, :2])
        spans = np.sqrt(squares[..., 0] + squares[..., 1])
    return np.maximum(spans[:, ::-1], 1)


def _needless_fills(layers: Layers, covers: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Fills that the images hide, or that lie on a full background of their own colour."""
    rows, flat = layers.rows, layers.samples == FLAT
    whole, lowest = sizes[:, 0] * sizes[:, 1] - 1e-8, rows.searchsorted(rows)
    hidden = np.bincount(rows, covers * ~flat, len(sizes)) > whole
    recolors = flat & (layers.fills != layers.fills.take(lowest, 0)).any(axis=1)
    one_color = np.bincount(rows, recolors, len(sizes)) == 0
    on_background = (flat & (covers > whole[rows]))[lowest] & (lowest != np.arange(len(rows)))
    return np.asarray(flat & (hidden[rows] | (one_color[rows] & on_background)))


class Painting:
    """The work of painting the (top, left, bottom, right) `parts` of a warp's results."""

    def __init__(self, warp: Warp, parts: np.ndarray) -> None:
        self.sizes, self._source_sizes = parts[:, 2:] - parts[:, :2], warp.sizes
        layers = warp.layers
        if np.count_nonzero(self.sizes != warp.result_sizes):
            layers = layers.mapped(scalings(1, -parts[:, 1::-1]), self.sizes)
        outlines = layers.outlines - _NUDGE
        extents, covers = _around(outlines), np.abs(areas(outlines))
        limits = np.concatenate((self.sizes, self.sizes), 1).take(layers.rows, 0)
        pixels = np.minimum(np.maximum(np.ceil(extents - 0.5).astype(np.int64), 0), limits)
        shows = (pixels[:, 2] > pixels[:, 0]) & (pixels[:, 3] > pixels[:, 1]) & (covers > 0)
        (kept,) = (shows & ~_needless_fills(layers, covers, self.sizes)).nonzero()
        self._layers = layers = layers[kept]
        self._outlines, self._areas = outlines.take(kept, 0), pixels.take(kept, 0)

        inverses = layers.inverses
        affine = (inverses[:, 2, 0] == 0) & (inverses[:, 2, 1] == 0)
        inverses /= np.where(affine, inverses[:, 2, 2], 1)[:, None, None]
        if np.count_nonzero(nearest := layers.filters == _NEAREST):  # ties fall as in the masks
            inverses[nearest, :2] += TIE_BREAK * inverses[nearest, 2:]
        seen = project(inverses, layers.outlines)
        reach = _RADII.take(layers.filters, 0) * _stretches(inverses, layers.outlines, seen) + 1
        low, high, sampled = layers.bounds[:, :2], layers.bounds[:, 2:], _around(seen)
        starts = np.minimum(np.maximum(np.floor(sampled[:, :2] - reach), low), high - 1)
        ends = np.minimum(np.maximum(np.ceil(sampled[:, 2:] + reach), starts + 1), high)
        self._inverses, self._boxes = inverses, np.concatenate((starts, ends), 1).astype(np.int64)
        boxlike = covers > (extents[:, 2] - extents[:, 0]) * (extents[:, 3] - extents[:, 1]) - 1e-6
        unturned = np.maximum(np.abs(inverses[:, 0, 1]), np.abs(inverses[:, 1, 0])) < 1e-12
        self._upright = boxlike[kept] & affine & unturned & (inverses[:, 1, 1] > 0)

    @property
    def needed(self) -> np.ndarray:
        """The box of each source that shows, with the filter's reach."""
        samples = self._layers.samples
        used = samples != FLAT
        return union_of_boxes(self._source_sizes, self._boxes.compress(used, 0), samples[used])

    def paint_fills(self, backend: Backend, results: Images) -> None:
        """Comes before `paint_images`."""
        layers = self._layers
        (flat,) = (layers.samples == FLAT).nonzero()
        depths = slots(layers.rows[flat])
        for depth in range(depths.max(initial=-1) + 1):
            which = flat[depths == depth]
            patches = np.zeros(len(which), _PATCH)
            patches["fill"] = layers.fills.take(which, 0)
            self._launch(backend, which, patches, results)

    def paint_images(
        self,
        backend: Backend,
        images: Images,
        corners: np.ndarray,
        results: Images,
        samples: np.ndarray | slice = slice(None),
    ) -> None:
        """Paint the layers that show `samples`, of which `images` hold the parts at `corners`."""
        places = np.full(len(self._source_sizes) + 1, -1)  # the last is for FLAT
        places[:-1][samples] = np.arange(len(images))
        places = places[self._layers.samples]
        if len(which := ((places >= 0) & self._upright).nonzero()[0]):
            sources, area = places[which], self._areas.take(which, 0)
            windows = self._windows(which, area, corners.take(sources, 0))
            own = results[self._layers.rows[which]]
            gather_into(backend, images[sources], windows, own, areas=area)
        if len(which := ((places >= 0) & ~self._upright).nonzero()[0]):
            own, boxes = images[places[which]], self._boxes[which]
            starts, sizes = boxes[:, :2] - corners[places[which]], boxes[:, 2:] - boxes[:, :2]
            if (starts < 0).any() or (starts + sizes > own.sizes).any():
                raise RuntimeError("a warp would read outside its image; a fault in dali_mix")
            # From the box's own corner, so that rounding does not depend on how much was decoded.
            patches, widths = np.zeros(len(which), _PATCH), own.sizes[:, 1]
            skipped = (starts[:, 0] * widths + starts[:, 1]) * own.channels
            patches["source"], patches["source_width"] = own.addresses() + skipped, widths
            matrices = scalings(1, -boxes[:, 1::-1]) @ self._inverses[which]
            patches["matrix"], patches["size"] = matrices.reshape(-1, 9), sizes
            patches["filter"] = self._layers.filters[which]
            self._launch(backend, which, patches, results)

    def _windows(self, which: np.ndarray, area: np.ndarray, corners: np.ndarray) -> np.ndarray:
        """On the parts of their sources that start at `corners`."""
        inverses, boxes = self._inverses.take(which, 0), self._boxes.take(which, 0)
        scales, shifts = inverses.diagonal(0, 1, 2)[:, 1::-1], inverses[:, 1::-1, 2]
        windows = np.zeros(len(which), WINDOW)
        origins = np.minimum(area[:, :2] * scales, area[:, 2:] * scales) + shifts - boxes[:, :2]
        windows["box"] = boxes - np.concatenate((corners, corners), 1)
        windows["origin"] = origins.round(9)
        windows["scale"], windows["flip"] = np.abs(scales), scales[:, 1] < 0
        windows["filter"] = self._layers.filters[which]
        return windows

    def _launch(
        self, backend: Backend, which: np.ndarray, patches: np.ndarray, results: Images
    ) -> None:
        own, area = results[self._layers.rows[which]], self._areas.take(which, 0)
        patches["result"], patches["result_width"] = own.addresses(), own.sizes[:, 1]
        patches["area"], sides = area, area[:, 2:] - area[:, :2]
        bands = 1 if backend.simd else -(-int(sides[:, 0].max()) // _GPU_BAND_ROWS)
        backend.launch(
            warp_kernel(results.channels),
            len(patches) * bands,
            int(sides[:, 0] @ sides[:, 1]) * results.channels,
            patches=patches,
            outlines=self._outlines.take(which, 0),
            corners=self._outlines.shape[1],
            bands=bands,
        )


def run_warp(
    backend: Backend, painting: Painting, images: Images, corners: np.ndarray, results: Images
) -> None:
    painting.paint_fills(backend, results)
    painting.paint_images(backend, images, corners, results)
