"""YOLO's label files: a line for each object, with coordinates normalized by the image size."""

from array import array
from collections.abc import Sequence

import numpy as np

from dali_mix.core.files import read_lines
from dali_mix.core.ragged import offsets_of
from dali_mix.detection.objects import Objects
from dali_mix.detection.polygons import Polygons, in_steps
from dali_mix.detection.stored_masks import StoredMasks
from dali_mix.detection.yolo_config import YoloConfig

_BOX, _TRIANGLE = 4, 6
_OVERHANG = 0.5  # of a side. Beyond it, the numbers are plainly pixels or percentages.
_MIN_BOXES_TO_CHECK = 20


class YoloLabels:
    """The objects in some label files. None stands for an image without one."""

    def __init__(self, files: Sequence[str | None], config: YoloConfig) -> None:
        self._files, self._config = files, config
        self.repeats = 0
        """How many lines were left out for repeating an earlier one of their file."""
        classes, numbers, rows = array("d"), array("d"), array("q")
        for image, file in enumerate(files):
            seen = set()
            for line_number, line in enumerate(read_lines(file) if file else (), 1):
                try:
                    row = tuple(map(float, line.split()))
                except ValueError:
                    raise ValueError(
                        f"expected a class number and coordinates between spaces, with decimal "
                        f"points, got {line!r:.100} on line {line_number} of {file}"
                    ) from None
                if row in seen:
                    self.repeats += 1
                elif row:
                    seen.add(row)
                    classes.append(row[0])
                    numbers.extend(row[1:])
                    rows.extend((image, line_number, len(row) - 1))
        self._images, self._lines, self._lengths = np.array(rows).reshape(-1, 3).T
        self._classes, self._numbers = np.array(classes), np.frombuffer(numbers)
        self._starts = offsets_of(self._lengths)[:-1]
        self._check_rows()
        self.is_polygon = (self._lengths > _BOX) & (config.keypoint_shape is None)

    def describe(self, row: int) -> str:
        return f"line {self._lines[row]} of {self._files[self._images[row]]}"

    def _check_rows(self) -> None:
        lengths, count = self._lengths, len(self._config.names)
        if shape := self._config.keypoint_shape:
            valid = lengths == _BOX + shape[0] * shape[1]
            expected = f"4 numbers of a box and {shape[0]}×{shape[1]} of keypoints (kpt_shape)"
        else:
            valid = (lengths == _BOX) | (lengths >= _TRIANGLE) & (lengths % 2 == 0)
            expected = (
                "4 numbers of a box or x, y pairs of a polygon, with no confidence (keypoints "
                "need kpt_shape)"
            )
        if not valid.all():
            row = int(valid.argmin())
            raise ValueError(
                f"expected a class and {expected}, got {lengths[row]} after the class on "
                f"{self.describe(row)}"
            )
        if not (known := np.isin(self._classes, np.arange(count))).all():
            row = int(known.argmin())
            raise ValueError(
                f"expected a class from 0 to {count - 1}, as {self._config.path} has {count}, "
                f"got {self._classes[row]:g} on {self.describe(row)}"
            )

    def _check_normalized(self, normalized: np.ndarray, rows: np.ndarray) -> None:
        """`rows` has the row of each entry along the first axis."""
        if not (valid := np.abs(normalized - 0.5) <= 0.5 + _OVERHANG).all():
            first = np.unravel_index(valid.argmin(), valid.shape)
            hint = "; keypoints need kpt_shape" if normalized[first] == 2 else ""
            raise ValueError(
                f"expected normalized coordinates, from 0 to 1, "
                f"got {normalized[first]:g} on {self.describe(rows[first[0]])}{hint}"
            )

    def _boxes(self, rows: np.ndarray) -> np.ndarray:
        normalized = self._numbers[self._starts[rows, None] + np.arange(_BOX)]
        self._check_normalized(normalized, rows)
        centres, sides = normalized[:, :2], normalized[:, 2:]
        edges = np.hstack([centres - sides / 2, centres + sides / 2])
        overhang = (np.abs(edges - 0.5) > 0.51).any(axis=1)
        if len(rows) >= _MIN_BOXES_TO_CHECK and (sides > centres).all() and overhang.mean() > 0.5:
            raise ValueError(
                f"expected each box as its centre, width and height, but all look like two "
                f"corners, such as {self.describe(rows[overhang.argmax()])}"
            )
        return edges

    def _keypoints(self, shape: tuple[int, int], scales: np.ndarray) -> np.ndarray:
        points = self._numbers.reshape(-1, _BOX + shape[0] * shape[1])[:, _BOX:].reshape(-1, *shape)
        if shape[1] == 2:  # such files mark a missing point with zeros or negative numbers
            missing = (points < 0).any(axis=2) | (points == 0).all(axis=2)
            points = np.dstack([points, np.where(missing, 0, 2)])
        normalized = np.where(points[..., 2:] == 0, 0, points[..., :2])
        self._check_normalized(normalized, np.arange(len(points)))
        return np.dstack([normalized * scales[:, None], points[..., 2]])

    def objects(self, sizes: np.ndarray, masks: bool, keypoints: bool) -> Objects:
        """In pixels, on images of these (height, width)."""
        scales, edges = sizes[self._images, ::-1], np.empty((len(self._images), 4))
        boxes, polygons = np.flatnonzero(~self.is_polygon), np.flatnonzero(self.is_polygon)
        edges[boxes] = self._boxes(boxes)

        corners = self._lengths[polygons] // 2
        vertices = self._numbers[self.is_polygon.repeat(self._lengths)].reshape(-1, 2)
        owners, offsets = polygons.repeat(corners), offsets_of(corners)
        self._check_normalized(vertices, owners)
        edges[polygons, :2] = np.minimum.reduceat(vertices, offsets[:-1])
        edges[polygons, 2:] = np.maximum.reduceat(vertices, offsets[:-1])
        stored, shape = None, self._config.keypoint_shape
        if masks:
            vertices *= scales[owners]
            rings = Polygons(in_steps(vertices), offsets, offsets_of(self.is_polygon))
            stored = StoredMasks([rings], np.arange(len(rings)))
        return Objects(
            self._images,
            edges * np.tile(scales, 2),
            self._classes.astype(np.int64),
            np.zeros(len(edges), bool),
            {},
            self.describe,
            masks=stored,
            keypoints=self._keypoints(shape, scales) if shape and keypoints else None,
        )
