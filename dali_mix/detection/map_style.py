"""A user's own data set of images and torchvision's target dicts."""

import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dali_mix.data.encoded import Loadable, as_encoded
from dali_mix.data.fields import FieldTypes, plain
from dali_mix.data.map_rows import check_map_style, each_sample
from dali_mix.data.parallel import scan
from dali_mix.data.paths import Paths
from dali_mix.data.versions import Version
from dali_mix.detection.data import DetectionDataset
from dali_mix.detection.image_size import size_of
from dali_mix.detection.user_targets import UserTargets


def _checksum(target: Mapping[str, Any]) -> int:
    return zlib.crc32(repr(plain(target["boxes"])).encode())


class MapDetection(DetectionDataset):
    """A map-style data set whose items are an image and a dict, as in torchvision's tutorial.

    The dict has `boxes` and `labels`, and may have `masks` and `keypoints`, all as for `BoxList`,
    and `iscrowd` and `image_id`. The targets are read once, at the start, so the data set must
    have no random transforms; boxes that change later are an error. A loader wraps such data sets
    by itself; use this class for its arguments.

    Args:
        data: its images are paths or encoded bytes. PIL images and uint8 arrays work, slowly.
        classes, flip_pairs, fields, field_types: as for `BoxList`.
        crowds: keep the boxes marked in `iscrowd`.
    """

    flag = "iscrowd"

    def __init__(
        self,
        data: Any,
        classes: Sequence[str] | None = None,
        *,
        flip_pairs: Iterable[Sequence[int]] | None = None,
        crowds: bool = False,
        fields: Mapping[str, Any] | None = None,
        field_types: FieldTypes | None = None,
    ) -> None:
        check_map_style(data)
        self._data, self._checksums, count = data, list[int](), len(data)
        given, names, ids = UserTargets(lambda index: f"sample {index}"), [], []
        sizes, self._is_file = np.zeros((count, 2), np.int64), np.zeros(count, bool)
        annotations = scan(self._read_annotation, range(count), "Reading the boxes", count)
        for index, (path, size, target) in enumerate(annotations):
            given.add(target)
            self._checksums.append(_checksum(target))
            self._is_file[index] = path is not None
            names.append(path or "")
            sizes[index] = size
            ids.append(plain(target.get("image_id", index)))

        ids = [id_[0] if isinstance(id_, list) and len(id_) == 1 else id_ for id_ in ids]
        self._set_image_ids([id_ if isinstance(id_, int) else str(id_) for id_ in ids])
        class_names, class_to_idx, objects = given.finish(classes)
        paths, source = Paths.below_common_folder("/", names), type(data).__name__
        self.has_files = bool(self._is_file.all())
        self.wraps_user_data = not self.has_files
        super().__init__(source, paths, sizes, class_names, objects, crowds, class_to_idx)
        if isinstance(data, DetectionDataset):  # results need the ids of its annotations
            self._other_ids = self._other_ids or data._other_ids
            self.category_ids = data.category_ids if self.classes == data.classes else {}
        self._set_flip_pairs(flip_pairs)
        self.set_fields(fields, field_types)

    def _item(self, index: int) -> tuple[Loadable, Mapping[str, Any]]:
        item = self._data[index]
        is_pair = isinstance(item, tuple | list) and len(item) == 2
        if not (is_pair and isinstance(item[1], Mapping) and {"boxes", "labels"} <= set(item[1])):
            raise ValueError(
                f"expected data with boxes, such as a dm.CocoDetection, dm.YoloDetection or "
                f"dm.BoxList, or items that are an image and a dict of boxes and labels, "
                f"got {item!r:.200} as sample {index}"
            )
        return as_encoded(item[0]), item[1]

    def _read_annotation(self, index: int) -> tuple[str | None, Any, Mapping[str, Any]]:
        image, target = self._item(index)
        return os.path.abspath(image) if isinstance(image, str) else None, size_of(image), target

    def _image(self, index: int) -> Loadable:
        if self._is_file[index]:
            return self.paths[index]
        image, target = self._item(index)
        if _checksum(target) != self._checksums[index]:
            raise ValueError(
                "expected a sample's boxes to stay the same, got others than at the start; remove "
                "the data set's random transforms, since the loader does that work"
            )
        return image

    def images(self, indices: np.ndarray) -> Sequence[Any]:
        if self.has_files:
            return super().images(indices)
        return each_sample(indices.tolist(), indices.tolist(), self._image)

    def versions(self, indices: np.ndarray) -> Sequence[Version | None]:
        return super().versions(indices) if self.has_files else [None] * len(indices)

    @property
    def origin(self) -> str:
        return super().origin if self.has_files else self.source

    def changeable_parts(self) -> Mapping[str, object]:
        return super().changeable_parts() if self.has_files else {"data": self._data}

    def paths_of(self, indices: np.ndarray) -> list[str]:
        return list(map(self.describe, indices.tolist()))

    def describe(self, index: int) -> str:
        return self.paths[index] if self._is_file[index] else f"sample {index}"
