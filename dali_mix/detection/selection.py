"""Images picked from detection data sets: what a split, `Subset` or `ConcatDataset` becomes."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from dali_mix.core.ragged import runs
from dali_mix.core.samples import Field
from dali_mix.data.paths import Paths
from dali_mix.data.selection import Selection, joint_classes
from dali_mix.data.versions import Version
from dali_mix.detection.data import DetectionDataset
from dali_mix.detection.keypoints import FlipPairs
from dali_mix.detection.stored_masks import StoredMasks


def _joint_flag(parts: Sequence[DetectionDataset]) -> str:
    flags = {part.flag for part in parts if part.box_flags.any()}
    if len(flags) > 1:
        raise ValueError(
            "expected data sets whose boxes are marked alike, got both crowds and difficult "
            "objects; leave out crowds=True or difficult=True"
        )
    return flags.pop() if flags else parts[0].flag


def _all_have(what: str, parts: Sequence[DetectionDataset], found: Sequence[bool]) -> bool:
    """Parts without boxes are ignored, so that background images can join any data."""
    lacking = [p for p, has in zip(parts, found, strict=True) if not has and len(p.box_ids)]
    if lacking and any(found):
        raise ValueError(
            f"expected {what} in all joined data sets or in none, got some in "
            f"{parts[found.index(True)].source} and none in {lacking[0].source}"
        )
    return any(found)


def _joint_flip_pairs(parts: Sequence[DetectionDataset]) -> FlipPairs | None:
    kinds = [(p.box_keypoints.shape[1], p.flip_pairs) for p in parts if p.box_keypoints is not None]
    for kind in kinds:
        if kind != kinds[0]:
            raise ValueError(
                f"expected joined data sets with the same number of keypoints and the same "
                f"flip_pairs, got {kinds[0]} and {kind}"
            )
    return kinds[0][1]


def _categories_agree(parts: Sequence[DetectionDataset]) -> bool:
    """Whether all parts have category ids, with one for each name and one name for each."""
    pairs = {pair for part in parts for pair in part.category_ids.items()}
    one_to_one = len(pairs) == len(dict(pairs)) == len({id_ for _, id_ in pairs})
    return one_to_one and all(part.category_ids for part in parts)


class DetectionSelection(DetectionDataset):
    """The images at `picks` (by default all) of the parts, laid end to end, with their boxes.

    Classes are matched by name. Images keep their `image_id`, unless two parts have one in
    common: then it is the image's place among all of the parts'.
    """

    def __init__(self, parts: Sequence[DetectionDataset], picks: np.ndarray | None) -> None:
        def joined(name: str) -> np.ndarray:
            return np.concatenate([getattr(part, name) for part in parts])

        self._parts, self._samples = parts, Selection(parts, picks, joint_classes(parts))
        picks = np.arange(len(self._samples)) if picks is None else picks
        self.source = ", ".join(dict.fromkeys(part.source for part in parts))
        self.has_files = all(part.has_files for part in parts)
        self.wraps_user_data = self._samples.wraps_user_data
        self.flag = _joint_flag(parts)
        self.category_ids = {k: v for part in parts for k, v in part.category_ids.items()}
        self.notes = [note for part in parts for note in part.notes]
        owners = [part for part in parts for _ in range(len(part))]
        places = np.concatenate([np.arange(len(part)) for part in parts])
        self.paths = Paths("/", (owners[pick].paths[places[pick]] for pick in picks.tolist()))
        self.labels, self.sizes = joined("labels")[picks], joined("sizes")[picks]
        self._image_counts = joined("_image_counts")[picks]
        firsts = np.cumsum([0, *(part._strata.max() + 1 for part in parts[:-1])])
        self._strata = (joined("_strata") + firsts.repeat(list(map(len, parts))))[picks]
        ids, clash = self._joint_ids()
        self.image_ids = ids[picks]
        self._ids_conflict = clash or not _categories_agree(parts)
        self._ids_conflict |= any(part._ids_conflict for part in parts)

        lengths = np.concatenate([part.boxes_per_image for part in parts])
        boxes, _ = runs((lengths.cumsum() - lengths)[picks], lengths[picks])
        self._offsets = np.concatenate([[0], lengths[picks].cumsum()])
        self.box_edges, self.box_flags = joined("box_edges")[boxes], joined("box_flags")[boxes]
        self.box_ids = joined("box_ids")[boxes]
        if _all_have("masks", parts, [part.has_masks for part in parts]):
            self._masks = StoredMasks.join([p._masks for p in parts if p._masks])[boxes]
        points = [part.box_keypoints for part in parts]
        if _all_have("keypoints", parts, [own is not None for own in points]):
            self.flip_pairs = _joint_flip_pairs(parts)
            self.box_keypoints = np.concatenate([own for own in points if own is not None])[boxes]
        known = self._samples.class_to_idx
        self._names, box_names = [], []
        for part in parts:
            box_names.append(part._box_names.astype(np.int32) + len(self._names))
            # Where a part gives several names one label, the joint classes may have only one.
            merged = {name: part.classes[label] for name, label in part.class_to_idx.items()}
            self._names += [n if n in known else merged.get(n, n) for n in part._names]
        self._box_names = np.concatenate(box_names)[boxes]
        self._set_labels(known)

    def _joint_ids(self) -> tuple[np.ndarray, bool]:
        """All the parts' image ids, and whether those of their annotations clash."""
        parts = self._parts
        self._other_ids = parts[0]._other_ids
        if len(parts) == 1:
            return parts[0].image_ids, False
        ids = np.concatenate([part.image_ids for part in parts])
        listed = [list(map(part.listed_id, part.image_ids.tolist())) for part in parts]
        flat = list(chain.from_iterable(listed))
        clash = len(set(flat)) < sum(len(set(own)) for own in listed)
        same = not clash and flat == ids.tolist()
        self._other_ids = None if same or clash else flat
        return ids if same else np.arange(len(ids)), clash

    @property
    def label_to_category(self) -> dict[int, int]:
        if self.category_ids and self._ids_conflict:
            raise ValueError(
                f"expected data sets with different image ids and the same category ids, "
                f"so that results can be scored together, got {self.source}; "
                f"evaluate each on its own"
            )
        return super().label_to_category

    @property
    def field_names(self) -> list[str]:
        return self._samples.field_names

    def images(self, indices: np.ndarray) -> Sequence[Any]:
        return super().images(indices) if self.has_files else self._samples.images(indices)

    def check_fields(self, names: Collection[str]) -> None:
        self._samples.check_fields(names)

    def field_type(self, name: str) -> np.dtype:
        return self._samples.field_type(name)

    def fields_of(self, indices: np.ndarray, names: Sequence[str]) -> dict[str, Field]:
        return self._samples.fields_of(indices, names)

    def describe(self, index: int) -> str:
        return self._samples.describe(index)

    def versions(self, indices: np.ndarray) -> Sequence[Version | None]:
        return self._samples.versions(indices)

    def changeable_parts(self) -> Mapping[str, object]:
        return self._samples.changeable_parts()

    @property
    def origin(self) -> str:
        return self._samples.origin

    def identity(self) -> Sequence[Any]:
        return [self._samples.fingerprint.digest.encode(), self.box_labels]
