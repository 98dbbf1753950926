"""Keypoints as annotations give them, and which of them change places in a flip."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

FlipPairs = list[tuple[int, int]]
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")
_OPPOSITES = {"left": "right", "right": "left", "l": "r", "r": "l"}


def pairs_by_name(names: Sequence[str]) -> FlipPairs | None:
    """From names such as left_eye, RightEye or eye_l. None unless they tell of both sides."""
    words = [tuple(word.lower() for word in _WORDS.findall(name)) for name in names]
    places = {own: place for place, own in enumerate(words)}
    mirrored = [places.get(tuple(_OPPOSITES.get(word, word) for word in own)) for own in words]
    if None in mirrored or len(places) < len(names):
        return None
    return [(one, other) for one, other in enumerate(mirrored) if other and one < other] or None


def swap_sides(points: np.ndarray, pairs: FlipPairs) -> np.ndarray:
    """(N, K, 3) keypoints, with the two of each pair exchanged, as in a mirror image."""
    order, places = np.arange(points.shape[1]), np.array(pairs, int).reshape(-1, 2)
    order[places] = places[:, ::-1]
    return points[:, order]


def checked_pairs(pairs: Any, count: int) -> FlipPairs:
    try:
        places = np.array(list(pairs))
    except (TypeError, ValueError):
        places = np.zeros(1)
    valid = places.shape[1:] == (2,) and places.dtype.kind in "iu"
    if places.size and not (valid and len(set(places.flat) & set(range(count))) == places.size):
        raise ValueError(
            f"expected flip_pairs to be pairs of different keypoints, numbered from 0 to "
            f"{count - 1}, got {pairs!r:.200}"
        )
    return sorted((min(pair), max(pair)) for pair in places.tolist())


def checked_keypoints(points: np.ndarray, describe: Callable[[int], str]) -> np.ndarray:
    """(N, K, 3) float32, with zeros for each point that is not labelled."""
    unlabeled = points[..., 2] == 0
    valid = unlabeled | (np.abs(points[..., :2]) < 2**31).all(-1) & np.isin(points[..., 2], (1, 2))
    if not valid.all():
        box, point = np.unravel_index(valid.argmin(), valid.shape)
        raise ValueError(
            f"expected each keypoint to be a finite x and y, and a visibility of 0, 1 or 2, "
            f"got {points[box, point].tolist()} in {describe(int(box))}"
        )
    points = np.where(unlabeled[..., None], 0, points).astype(np.float32, copy=False)
    places = points[..., :2]
    if places.size and places.max() <= 1 and (places % 1).any():
        raise ValueError(
            f"expected keypoints in pixels, but all look normalized to the range 0 to 1, "
            f"such as {describe(int(unlabeled.all(axis=1).argmin()))}"
        )
    return points
