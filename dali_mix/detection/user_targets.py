"""Objects that a user's program gives, image by image, as lists, arrays or tensors."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from dali_mix.core.masks import RunLengths
from dali_mix.core.ragged import slots
from dali_mix.data.classes import MAX_CLASSES, number_classes
from dali_mix.data.fields import plain
from dali_mix.detection.objects import BACKGROUND, Objects, class_name
from dali_mix.detection.stored_masks import MaskBuilder


def _array(value: Any) -> np.ndarray:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)


def _numbers(what: str, value: Any) -> np.ndarray:
    try:
        return _array(value if hasattr(value, "shape") else plain(value)).astype(np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"expected a regular array of {what}, got {value!r:.80}") from None


def _edges(boxes: Any) -> np.ndarray:
    # torchvision's BoundingBoxes know their format.
    if (form := getattr(getattr(boxes, "format", None), "name", "XYXY")) != "XYXY":
        raise ValueError(f"expected boxes in the format XYXY, got {form}")
    edges = _numbers("boxes", boxes)
    if edges.size and edges.shape[1:] != (4,):
        raise ValueError(f"expected boxes of shape (N, 4), got {edges.shape}")
    return edges.reshape(-1, 4)


def _for_each_box(what: str, value: Any, count: int) -> Any:
    sized = isinstance(value, list | tuple) or bool(getattr(value, "shape", ()))
    if not sized or len(value) != count:
        got = len(value) if sized else f"{value!r:.80}"
        raise ValueError(f"expected {count} {what}, one for each box, got {got}")
    return value


def _points(keypoints: Any) -> np.ndarray:
    points = _numbers("keypoints", keypoints)
    if points.ndim != 3 or points.shape[2] not in (2, 3) or not points.shape[1]:
        raise ValueError(f"expected keypoints of shape (N, K, 3) or (N, K, 2), got {points.shape}")
    return points if points.shape[2] == 3 else np.dstack([points, np.full(points.shape[:2], 2)])


def _add_mask(builder: MaskBuilder, mask: Any) -> None:
    if isinstance(mask, Mapping) and {"counts", "size"} <= set(mask):
        builder.add_counts(mask["counts"], plain(mask["size"]))
    elif isinstance(mask, list | tuple):
        rings = [_numbers("a polygon's coordinates", ring) for ring in mask]
        if any(ring.ndim != 1 and ring.shape[1:] != (2,) for ring in rings):
            raise ValueError(f"expected a list of polygons for each box, got {mask!r:.80}")
        if rings and all(np.isin(ring, (0, 1)).all() for ring in rings):
            raise ValueError("expected a mask's pixels in an array or a tensor, got lists")
        builder.add_rings([ring.ravel().tolist() for ring in rings])
    else:
        pixels = _array(mask)
        if pixels.ndim != 2 or pixels.dtype.kind not in "biuf" or not pixels.size:
            raise ValueError(
                f"expected each mask to be an (H, W) array, a list of polygons or COCO's run "
                f"lengths, got {pixels.shape or mask!r:.80}"
            )
        if pixels.dtype != bool and len(inside := pixels[pixels != 0]) and np.ptp(inside):
            raise ValueError(
                f"expected a mask with one value inside and 0 outside, got values from "
                f"{inside.min()} to {inside.max()}"
            )
        builder.add_encoded(RunLengths.from_dense(pixels[None]))


class UserTargets:
    """Gathers targets with torchvision's keys: boxes, labels, masks, keypoints and iscrowd."""

    def __init__(self, describe_image: Callable[[int], str]) -> None:
        self._describe_image = describe_image
        self._edges: list[np.ndarray] = []
        self._labels: list[Any] = []
        self._flags: list[Any] = []
        self._points: list[np.ndarray] = []
        self._masks = MaskBuilder()
        self._keys: set[str] | None = None
        self._keys_seen: set[str] = set()

    def add(self, target: Mapping[str, Any]) -> None:
        try:
            self._edges.append(self._read(target))
        except ValueError as error:
            raise ValueError(f"{error} in {self._describe_image(len(self._edges))}") from None

    def _read(self, target: Mapping[str, Any]) -> np.ndarray:
        edges = _edges(target.get("boxes"))
        count, keys = len(edges), {"masks", "keypoints"} & set(target)
        self._labels += plain(_for_each_box("labels", target.get("labels"), count))
        self._flags += plain(_for_each_box("iscrowd", target.get("iscrowd", [0] * count), count))
        self._keys_seen |= keys
        for key in keys:
            _for_each_box(key, () if target[key] is None else target[key], count)
        if not count:
            return edges
        if self._keys not in (None, keys):
            raise ValueError(f"expected {sorted(self._keys or ())} as before, got {sorted(keys)}")
        self._keys = keys
        for mask in target.get("masks", ()):
            _add_mask(self._masks, mask)
        if "keypoints" in keys:
            self._points.append(_points(target["keypoints"]))
            if (first := self._points[0].shape[1]) != (last := self._points[-1].shape[1]):
                raise ValueError(f"expected {first} keypoints for each box as before, got {last}")
        return edges

    def finish(
        self, classes: Sequence[str] | None
    ) -> tuple[list[str], dict[str, int] | None, Objects]:
        """The class names, their labels where the user chose them, and all the objects."""
        owners = np.repeat(np.arange(len(self._edges)), list(map(len, self._edges)))

        def describe(place: int) -> str:
            return f"box {slots(owners)[place]} of {self._describe_image(int(owners[place]))}"

        names, class_to_idx, places = _classes(self._labels, classes, describe)
        keys = self._keys_seen if self._keys is None else self._keys
        objects = Objects(
            owners,
            np.concatenate(self._edges),
            places,
            np.array(self._flags, bool),
            {},
            describe,
            masks=self._masks.build(describe) if "masks" in keys else None,
            keypoints=np.concatenate(self._points) if self._points else None,
        )
        return names, class_to_idx, objects


def _classes(
    labels: list[Any], classes: Any, describe: Callable[[int], str]
) -> tuple[list[str], dict[str, int] | None, np.ndarray]:
    """The names, their labels unless those count from 1, and each box's place among the names."""
    class_to_idx, known = None, dict[Any, int]()
    if classes is not None:
        numbers = {class_name(name): number for name, number in number_classes(classes).items()}
        names = list(numbers)
        known = {key: place for place, pair in enumerate(numbers.items()) for key in pair}
        expected = f"one of the classes {names[:6]}, or its number among them"
        if isinstance(classes, Mapping) and 0 not in known:
            class_to_idx = numbers
        elif 0 in known and names[known[0]].strip("_").lower() == "background":
            names[known[0]] = BACKGROUND
            class_to_idx = dict(zip(names, numbers.values(), strict=True))
    elif labels and isinstance(labels[0], str):
        names = sorted({class_name(label) for label in labels if isinstance(label, str)} - {""})
        known, expected = {name: place for place, name in enumerate(names)}, "a name, as the first"
    else:
        whole = {int(n) for n in labels if isinstance(n, int | float) and 0 < n < MAX_CLASSES}
        class_to_idx = {str(label): label for label in range(1, max(whole, default=0) + 1)}
        names = list(class_to_idx)
        known = {label: label - 1 for label in whole}
        expected = "an integer from 1, as 0 is the background (with classes=, they count from 0)"
    keys = (
        class_name(n) if isinstance(n, str) else n if isinstance(n, Real) else None for n in labels
    )
    places = np.fromiter((known.get(key, -1) for key in keys), np.int64, len(labels))
    if (places < 0).any():
        first = int(places.argmin())
        raise ValueError(
            f"expected each label to be {expected}, got {labels[first]!r:.80} in {describe(first)}"
        )
    return names, class_to_idx, places
