"""A batch's keypoints. They go through their object's placement once, after all the geometry."""

import numpy as np

from dali_mix.core.boxes import Boxes
from dali_mix.core.polygons import contains, project
from dali_mix.core.ragged import places_of
from dali_mix.detection.data import DetectionDataset
from dali_mix.detection.keypoints import swap_sides
from dali_mix.methods.scene import Scene
from dali_mix.methods.stages import Paste
from dali_mix.render.masks import TIE_BREAK


def unknown_pairs_error(data: DetectionDataset, flip: str) -> ValueError:
    return ValueError(
        f"expected to know which keypoints of {data.source} change places in a flip, got {flip} "
        f"and no such pairs. Give the data set flip_pairs=[(1, 2), ...], or flip_pairs=[] if no "
        f"keypoint has a side, or train with flip=0 and no other flip"
    )


def keypoints_of(data: DetectionDataset, scene: Scene, boxes: Boxes) -> np.ndarray:
    """(N, K, 3) float32 for some of the scene's boxes. A point that does not show is all zeros."""
    assert data.box_keypoints is not None
    assert boxes.placements is not None
    points, table = data.box_keypoints[boxes.entries], scene.placements[boxes.placements]
    if (mirrored := table.mirrored).any():
        if data.flip_pairs is None:
            raise unknown_pairs_error(data, "a method that mirrors images")
        points[mirrored] = swap_sides(points[mirrored], data.flip_pairs)
    with np.errstate(all="ignore"):  # a point outside its image may lie on the horizon
        places = project(table.matrices, points[..., :2].astype(np.float64))
        shows = (points[..., 2] > 0) & contains(table.outlines, places)
    if scene.paste and boxes.covers is not None:
        owners, numbers = (shows & (boxes.covers >= 0)[:, None]).nonzero()
        shows[owners, numbers] = ~_pasted_over(
            scene.paste, boxes.covers[owners], places[owners, numbers]
        )
    points[..., :2] = places.clip(0)
    points[~shows] = 0
    return points


def _pasted_over(paste: Paste, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Whether a pasted object covers the pixel under each (x, y) point of these images."""
    masks = paste.masks
    assert masks is not None
    objects, which = places_of(paste.boxes.samples, rows)
    centres = np.floor(points[which, None]) + 0.5
    heights, widths = masks.sizes[objects].T
    x, y = project(paste.placements.inverses[objects], centres)[:, 0].T + TIE_BREAK
    pixels = x.clip(0, widths - 1).astype(int) * heights + y.clip(0, heights - 1).astype(int)
    # With all masks end to end, one search finds the run of every pixel.
    firsts = np.cumsum(masks.sizes.prod(axis=1)) - masks.sizes.prod(axis=1)
    ends = masks.ends + np.repeat(firsts, np.diff(masks.offsets))
    passed = ends.searchsorted(pixels + firsts[objects], "right") - masks.offsets[objects]
    hits = (passed % 2 == 1) & contains(paste.placements.outlines[objects], centres)[:, 0]
    return np.bincount(which[hits], minlength=len(points)) > 0
