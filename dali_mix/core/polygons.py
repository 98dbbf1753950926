"""Convex outlines, as (N, K, 2) arrays of (x, y). Shorter ones repeat their last point."""

import numpy as np

CORNERS = np.array([[0, 1], [2, 1], [2, 3], [0, 3]])
"""Indexes (x1, y1, x2, y2) to give the four corners in order."""
_UNIT_SQUARE = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])
_AFFINE_ROW = np.array([0.0, 0, 1])


def rectangles(sizes: np.ndarray) -> np.ndarray:
    """The outline of an image of each (height, width)."""
    return np.asarray(sizes[:, None, ::-1] * _UNIT_SQUARE)


def bounds(points: np.ndarray) -> np.ndarray:
    """(N, 4): x1, y1, x2, y2 around each row of points."""
    by_point = points.swapaxes(0, 1).copy()  # NumPy is slow along a short inner axis
    return np.concatenate([by_point.min(axis=0), by_point.max(axis=0)], axis=1)


def project(matrices: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(N, K, 2) points, each row through its own 3×3 map of (x, y, 1)."""
    moved = points @ matrices[:, :2, :2].swapaxes(1, 2) + matrices[:, None, :2, 2]
    if np.count_nonzero(matrices[:, 2] != _AFFINE_ROW):
        moved /= points @ matrices[:, 2, :2, None] + matrices[:, None, 2, 2:]
    return np.asarray(moved)


def clipped(points: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """The part of each outline between 0 and its (x, y) limits."""
    if not _are_upright_rectangles(points):  # for those, the last line is enough
        for axis in (0, 1):
            points = _cut(points, points[..., axis])
            points = _cut(points, limits[:, axis, None] - points[..., axis])
    return np.asarray(np.minimum(np.maximum(points, 0), limits[:, None]))


def _are_upright_rectangles(points: np.ndarray) -> bool:
    if points.shape[1] != 4:
        return False
    steps = (points - following(points)).ravel()
    return not np.count_nonzero(steps[::2] * steps[1::2])


def areas(points: np.ndarray) -> np.ndarray:
    """Positive where the points run clockwise on the screen, as those of `rectangles` do."""
    x, y = np.subtract(points.T[:, 1:], points.T[:, :1], order="C")
    return np.asarray((x[:-1] * y[1:] - x[1:] * y[:-1]).sum(axis=0) / 2)


def following(values: np.ndarray) -> np.ndarray:
    """For each point of each outline, the next one's value. Quicker than `np.roll`."""
    return np.concatenate((values[:, 1:], values[:, :1]), 1)


def contains(outlines: np.ndarray, points: np.ndarray, margin: float = 1e-4) -> np.ndarray:
    """(N, M): whether each of an outline's M points lies in it, or within `margin` of its sides."""
    sides = (following(outlines) - outlines)[:, None]
    offsets, turns = points[:, :, None] - outlines[:, None], np.sign(areas(outlines))
    depths = sides[..., 0] * offsets[..., 1] - sides[..., 1] * offsets[..., 0]
    lengths = np.linalg.norm(sides, axis=-1)
    inside = (depths * turns[:, None, None] >= -margin * lengths) | (lengths < 1e-9)
    return np.asarray(inside.all(axis=2) & (turns != 0)[:, None])


def widened(points: np.ndarray, count: int) -> np.ndarray:
    """The same outlines with `count` points each."""
    if points.shape[1] == count:
        return points
    return points[:, np.minimum(np.arange(count), points.shape[1] - 1)]


def _cut(points: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """The part of each convex outline where a linear depth is not negative (Sutherland-Hodgman).

    One that is cut away whole becomes a point.
    """
    inside = depths >= 0
    if inside.all():
        return points
    next_depths = following(depths)
    crosses = inside != (next_depths >= 0)
    shares = depths / np.where(crosses, depths - next_depths, 1)
    crossings = points + shares[..., None] * (following(points) - points)
    candidates = np.stack([points, crossings], axis=2).reshape(len(points), -1, 2)
    kept = np.stack([inside, crosses], axis=2).reshape(len(points), -1)
    counts = kept.sum(axis=1, keepdims=True).clip(1)
    rows, places = np.arange(len(points))[:, None], np.minimum(np.arange(counts.max()), counts - 1)
    return np.asarray(candidates[rows, np.argsort(~kept, axis=1, kind="stable")[rows, places]])
