"""What a detection loader needs of a data set: all its boxes, in a few flat arrays."""

import copy
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from dali_mix.core.boxes import Boxes
from dali_mix.core.masks import RunLengths
from dali_mix.core.ragged import runs
from dali_mix.core.samples import Samples
from dali_mix.data.adapt import checked_picks, indexes_like
from dali_mix.data.base import BaseDataset
from dali_mix.data.classes import UNLABELED
from dali_mix.data.paths import FileDataset, Paths
from dali_mix.data.splits import stratified_split
from dali_mix.data.stated_sizes import check_stated_sizes
from dali_mix.data.urls import check_local
from dali_mix.detection.image_size import read_sizes
from dali_mix.detection.keypoints import FlipPairs, checked_keypoints, checked_pairs
from dali_mix.detection.objects import (
    BACKGROUND,
    BoxCounts,
    Objects,
    class_name,
    fit_to_images,
    rarest_classes,
)
from dali_mix.detection.stored_masks import StoredMasks

_log = logging.getLogger("dali_mix")


def check_folder(what: str, folder: str | os.PathLike[str]) -> str:
    check_local(folder)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"expected a folder of {what}, but {os.fspath(folder)} is not one")
    return os.fspath(folder)


class DetectionDataset(FileDataset):
    """The base of all data sets with boxes. `data[i]` is a path and a dict of arrays.

    `classes[0]` is the background, `class_to_idx` maps names to labels, and `counts` says how many
    boxes were kept, clipped and dropped. Coordinates are those of the upright image, after its EXIF
    orientation. `fields` have an entry for each image, or are a function of its path.

    | input | result |
    |---|---|
    | a box that overhangs its image, or has no area in it | clipped or dropped, and logged |
    | a box with CVAT's `rotation` | the upright box around it |
    | a missing or zero image size | read from the image's file when the data set is made |
    | a malformed entry, a negative side, or the wrong units | `ValueError` that names the entry |
    | a missing image, or one not of its stated size | `BadImageError` when its batch is loaded |

    **Masks** are kept as the polygons or RLE that they came as, and are filled for each batch. A
    polygon covers the same pixels as in pycocotools. Each box that is kept needs a mask of its
    image's size. One mask's edges may span 2²⁴ columns of pixels in all.

    **Keypoints** are x, y and COCO's visibility: 0 is unlabelled, 1 hidden and 2 visible. In COCO
    files, objects with fewer keypoints than others are padded with unlabelled ones. `flip_pairs`
    lists the keypoints that change places in a flip, and `[]` says that there are none.

    **Joining.** The parts of a `ConcatDataset` are matched by class name. All or none of them must
    have masks, and they must have the same keypoints. Images keep their `image_id` unless two parts
    have one in common: then it is the index in the joined set. `coco_results` refuses joined COCO
    files whose image ids clash or whose category ids differ.
    """

    flag: str
    """The targets' key that marks crowds or difficult objects."""
    image_ids: np.ndarray
    box_ids: np.ndarray
    """Each box's annotation id, or else its place among all the boxes of its annotations."""
    box_keypoints: np.ndarray | None = None
    """(E, K, 3) float32: x, y and visibility. A point that is not labelled is all zeros."""
    flip_pairs: FlipPairs | None = None
    """The keypoints that change places in a flip, or None where that is unknown."""
    _masks: StoredMasks | None = None
    has_files = True
    """Whether each image is the file at its entry of `paths`."""
    category_ids: Mapping[str, int] = {}
    """The annotations' own id for each class name, where they have ids."""
    _other_ids: Sequence[int | str] | None = None
    """The annotations' own id for each of `image_ids`, where the two differ."""
    _ids_conflict = False
    """Whether it comes from joined annotations whose image or category ids do not fit together."""

    def __init__(
        self,
        source: str,
        paths: Paths,
        sizes: np.ndarray,
        names: Sequence[str],
        objects: Objects,
        keep_flagged: bool,
        class_to_idx: Mapping[str, int] | None,
    ) -> None:
        """A 0 in `sizes`, the images' heights and widths, is filled in from the image's file."""
        self.source, self.paths, self.sizes = source, paths, sizes
        self.labels = np.full(len(paths), UNLABELED, np.int8)
        self._fill_sizes()
        inside, kept, self._image_counts = fit_to_images(objects, sizes, keep_flagged)
        if self.counts.clipped or self.counts.empty:
            message = "%s: clipped %d boxes to their images, and dropped %d empty ones"
            _log.warning(message, source, self.counts.clipped, self.counts.empty)
        self._note(len(objects.rotations), "rotated boxes became the upright boxes around them")

        order = np.flatnonzero(kept)[np.argsort(objects.images[kept], kind="stable")]
        self.box_edges, self.box_flags = inside[order], objects.flags[order]
        self._offsets = objects.images[order].searchsorted(np.arange(len(paths) + 1))
        self._names, self._strata = list(names), rarest_classes(objects, len(paths), len(names))
        self._box_names: np.ndarray = objects.classes[order].astype(np.min_scalar_type(len(names)))
        if class_to_idx is None:
            named = [name for name in names if name != BACKGROUND]
            class_to_idx = {name: label for label, name in enumerate(named, 1)}
        self._set_labels(class_to_idx)
        self.box_ids = order if objects.ids is None else objects.ids[order]

        def describe(entry: int) -> str:
            return objects.describe(int(order[entry]))

        if objects.masks is not None:
            self._masks = objects.masks[order]
            self._masks.check(sizes[objects.images[order]], describe)
        if objects.keypoints is not None:
            self.box_keypoints = checked_keypoints(objects.keypoints[order], describe)

    def _set_flip_pairs(self, pairs: Iterable[Sequence[int]] | None) -> None:
        if self.box_keypoints is not None:
            count = self.box_keypoints.shape[1]
            if pairs is not None or count == 1:
                self.flip_pairs = checked_pairs(() if pairs is None else pairs, count)
        elif pairs is not None:
            raise ValueError("expected flip_pairs only for data with keypoints, got none of those")

    def _set_image_ids(self, own_ids: Sequence[int | str]) -> None:
        numbered = all(isinstance(id_, int) and abs(id_) < 2**63 for id_ in own_ids)
        self.image_ids = np.array(own_ids if numbered else range(len(own_ids)), np.int64)
        self._other_ids = None if numbered else own_ids

    def _note(self, count: int, what: str) -> None:
        if count:
            self.notes = [*self.notes, f"{count:,} {what}"]

    def _fill_sizes(self) -> None:
        unknown = np.flatnonzero((self.sizes == 0).any(axis=1))
        if len(unknown):
            found = read_sizes(self.paths.names(unknown, self.paths.root))
            self.sizes[unknown] = np.where(self.sizes[unknown], self.sizes[unknown], found)
        self._note(len(unknown), "images have no stated size, so it was read from their files")

    def _set_labels(self, class_to_idx: Mapping[str, int]) -> None:
        named = {class_name(name): label for name, label in class_to_idx.items()}
        self.set_classes({BACKGROUND: 0} | named)
        labels = np.array([self.class_to_idx.get(name, 0) for name in self._names], np.int32)
        self.box_labels = labels[self._box_names]
        if not self.box_labels.all():
            first = int(self.box_labels.argmin())
            image = int(self._offsets.searchsorted(first, "right")) - 1
            raise ValueError(
                f"expected each box to be of a known class with a label above 0, which is the "
                f"background's (the classes start {self.classes[:6]}), got "
                f"{self._names[self._box_names[first]]!r} in {self.describe(image)}"
            )

    @property
    def counts(self) -> BoxCounts:
        return BoxCounts(*self._image_counts.sum(axis=0).tolist())

    @property
    def has_masks(self) -> bool:
        return self._masks is not None

    def masks_of(self, entries: np.ndarray) -> RunLengths:
        """The masks of some boxes, each at the size of its image."""
        if self._masks is None:
            raise ValueError(f"expected data with masks, got none in {self.source}")
        sizes = self.sizes[self._offsets.searchsorted(entries, "right") - 1]
        return self._masks[entries].run_lengths(sizes)

    @property
    def boxes_per_image(self) -> np.ndarray:
        return np.diff(self._offsets)

    @property
    def label_to_category(self) -> dict[int, int]:
        """The id by which the annotations know each label."""
        labels = self.class_to_idx
        ids = reversed(list((self.category_ids or labels).items()))
        return dict(sorted({labels[name]: id_ for name, id_ in ids if labels.get(name)}.items()))

    def listed_id(self, image_id: int) -> int | str:
        """The id by which the annotations know a target's `image_id`."""
        return self._other_ids[image_id] if self._other_ids else image_id

    def renumbered(self, class_to_idx: Mapping[str, int]) -> Self:
        """The same data with other labels for its class names."""
        other = copy.copy(self)
        vars(other).pop("fingerprint", None)
        other._set_labels(class_to_idx)
        return other

    def split(
        self, fraction: float, seed: int = 0
    ) -> tuple["DetectionDataset", "DetectionDataset"]:
        """The rest, and a random `fraction` of the images that is held out.

        Each image counts as of its rarest class, so that rare classes are on both sides. The same
        images are held out with or without `crowds` and `difficult`.
        """
        whole = as_detection(self)
        rest, held_out = stratified_split(self._strata, fraction, seed)
        return _select([whole], rest), _select([whole], held_out)

    def __getitem__(self, index: int) -> tuple[Any, dict[str, Any]]:
        index = range(len(self))[index]
        own = slice(*self._offsets[index : index + 2])
        target = {
            "boxes": self.box_edges[own].copy(),
            "labels": self.box_labels[own].astype(np.int64),
            self.flag: self.box_flags[own].copy(),
            "image_id": int(self.image_ids[index]),
        }
        if self.box_keypoints is not None:
            target["keypoints"] = self.box_keypoints[own].copy()
        if self.has_masks:
            masks = self.masks_of(np.arange(own.start, own.stop))
            target["masks"] = dense = np.empty((len(masks), *self.sizes[index]), np.uint8)
            for number in range(len(masks)):
                dense[number] = masks.dense(number)
        return self.images(np.array([index]))[0], target

    def fetch(self, indices: np.ndarray, wanted: np.ndarray, fields: Sequence[str] = ()) -> Samples:
        samples = super().fetch(indices, wanted, fields)
        return replace(samples, boxes=self.boxes_of(indices), stated_sizes=self.sizes[indices])

    def boxes_of(self, indices: np.ndarray) -> Boxes:
        starts = self._offsets[indices]
        entries, samples = runs(starts, self._offsets[indices + 1] - starts)
        edges = self.box_edges[entries].astype(np.float64)
        return Boxes(samples, edges, entries, np.ones(len(entries)))

    def check_sizes(self, indices: np.ndarray, sizes: np.ndarray) -> None:
        check_stated_sizes(indices, self.sizes[indices], sizes, "its annotation states", "boxes")

    def identity(self) -> Sequence[Any]:
        return [self.paths.text, self._offsets, self.box_edges, self.box_labels]


def _select(parts: Sequence[DetectionDataset], picks: np.ndarray | None) -> DetectionDataset:
    from dali_mix.detection.selection import DetectionSelection  # which builds on the class above

    return DetectionSelection(parts, picks)


def as_detection(data: Any) -> DetectionDataset:
    """A detection data set as it is, a user's own, or a `Subset` or `ConcatDataset` of them."""
    from dali_mix.detection.map_style import MapDetection  # which builds on the class above

    if isinstance(data, DetectionDataset):
        if indexes_like(data, DetectionDataset):
            return data
        raise ValueError(
            f"expected a detection data set whose boxes are its own, got a {type(data).__name__} "
            f"with a __getitem__ that the loader would not call; pass dm.MapDetection(data, "
            f"data.class_to_idx) to load its items"
        )
    if indexes_like(data, Subset):
        whole = as_detection(data.dataset)
        return _select([whole], checked_picks(data.indices, len(whole)))
    if indexes_like(data, ConcatDataset) and len(data):
        return _select([as_detection(part) for part in data.datasets if len(part)], None)
    if isinstance(data, str | os.PathLike | BaseDataset):
        raise ValueError(
            f"expected data to be a dm.CocoDetection, dm.VOCDetection, dm.YoloDetection or "
            f"dm.BoxList, or a data set of images and targets, got {data!r:.200}"
        )
    return MapDetection(data)
