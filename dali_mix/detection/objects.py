"""Boxes as annotation files give them, and how they become upright boxes inside their images."""

import unicodedata
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from dali_mix.detection.stored_masks import StoredMasks

BACKGROUND = "__background__"
_ROUNDING = 1e-3  # x + width may pass the image's edge by this much without being counted


class BoxCounts(NamedTuple):
    """What became of the boxes in the annotations."""

    kept: int
    clipped: int
    """Kept, but cut to the image."""
    empty: int
    """Dropped, for having no area inside the image."""
    left_out: int
    """Crowds, ignored regions or difficult objects that were not asked for."""


class Objects(NamedTuple):
    """Boxes as a file gives them."""

    images: np.ndarray
    edges: np.ndarray
    classes: np.ndarray
    """Places in the list of class names."""
    flags: np.ndarray
    rotations: Mapping[int, float]
    """For each box that is rotated about its centre, the angle in degrees."""
    describe: Callable[[int], str]
    """Where a user finds a box."""
    ids: np.ndarray | None = None
    """By default, each box's place here."""
    masks: StoredMasks | None = None
    keypoints: np.ndarray | None = None
    """(N, K, 3): x, y and visibility."""


def class_name(text: object) -> str:
    """One spelling for names that look alike, which would otherwise be two classes."""
    return unicodedata.normalize("NFC", str(text).replace("\N{NO-BREAK SPACE}", " ").strip())


def _upright_edges(objects: Objects) -> np.ndarray:
    """With each rotated box replaced by the upright one around it."""
    edges = objects.edges
    valid = np.isfinite(edges).all(axis=1) & (edges[:, 2:] >= edges[:, :2]).all(axis=1)
    if not valid.all():
        first = int(valid.argmin())
        raise ValueError(
            f"expected finite boxes with no negative side, got the corners "
            f"{edges[first].tolist()} in {objects.describe(first)}"
        )
    # A centre and a side, each a share of the image, add up to 2 at most.
    if len(edges) and edges.max() <= 2 and (edges % 1).any():
        raise ValueError(
            f"expected boxes in pixels, but all look normalized to the range 0 to 1, "
            f"such as {objects.describe(0)}"
        )
    if not objects.rotations:
        return edges
    rotated, degrees = list(objects.rotations), np.array(list(objects.rotations.values()))
    if not (finite := np.isfinite(degrees)).all():
        raise ValueError(
            f"expected a finite rotation, got {degrees[finite.argmin()]} in "
            f"{objects.describe(rotated[finite.argmin()])}"
        )
    angles, (low, high) = np.radians(degrees)[:, None], np.hsplit(edges[rotated], 2)
    sides = (high - low) * np.abs(np.cos(angles)) + (high - low)[:, ::-1] * np.abs(np.sin(angles))
    edges = edges.copy()
    edges[rotated] = np.hstack([low + high - sides, low + high + sides]) / 2
    return edges


def fit_to_images(
    objects: Objects, sizes: np.ndarray, keep_flagged: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All boxes upright and clipped, which of them are kept, and each image's `BoxCounts`."""
    edges = _upright_edges(objects)
    limits = np.where(sizes > 0, sizes, np.inf)  # an image of unknown size fails when it is loaded
    inside = edges.clip(0, limits[:, [1, 0, 1, 0]][objects.images]).astype(np.float32)
    wanted = ~objects.flags | keep_flagged
    kept = wanted & (inside[:, 2:] > inside[:, :2]).all(axis=1)
    clipped = kept & (np.abs(inside - edges) > _ROUNDING).any(axis=1)
    outcomes = kept, clipped, wanted & ~kept, ~wanted
    counts = np.stack([np.bincount(objects.images[f], minlength=len(sizes)) for f in outcomes], 1)
    return inside, kept, counts.astype(np.int32)


def rarest_classes(objects: Objects, images: int, classes: int) -> np.ndarray:
    """For each image, the lowest rank by frequency among its classes, or `classes` if it has none.

    Boxes that are left out count too, so that keeping them does not change a split.
    """
    ranks = np.bincount(objects.classes, minlength=classes).argsort(kind="stable").argsort()
    rarest = np.full(images, classes)
    np.minimum.at(rarest, objects.images, ranks[objects.classes])
    return rarest.astype(np.int32)
