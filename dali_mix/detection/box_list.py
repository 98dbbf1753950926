"""Images given by their paths, with arrays of boxes, masks and keypoints."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dali_mix.data.fields import FieldTypes, entries_of
from dali_mix.data.image_list import ImageList
from dali_mix.data.paths import FilePath
from dali_mix.detection.data import DetectionDataset
from dali_mix.detection.user_targets import UserTargets


class BoxList(DetectionDataset):
    """Image files and their objects. Each argument has an entry for each image.

    Args:
        paths: absolute, or relative to `root`.
        boxes: (N, 4): x1, y1, x2, y2 in the upright image's pixels. N may be 0.
        labels: for each box a class name, an index into `classes`, or else a label from 1.
        classes: names in order. Their labels count from 1, unless the first is "background".
        masks: (N, H, W), or for each box an (H, W) array, a list of polygons or COCO's RLE. Only
            the RLE of arrays is kept, so a generator keeps memory small.
        keypoints: (N, K, 3): x, y and COCO's visibility. With (N, K, 2), all are visible.
        flip_pairs: the keypoints that change places in a flip, such as `[(1, 2), (3, 4)]`.
        sizes: each image's (height, width). By default the files' headers are read.
        fields, field_types: as for `ImageList`.
    """

    flag = "iscrowd"

    def __init__(
        self,
        paths: Iterable[FilePath],
        boxes: Any,
        labels: Any,
        classes: Sequence[str] | None = None,
        *,
        masks: Iterable[Any] | None = None,
        keypoints: Any = None,
        flip_pairs: Iterable[Sequence[int]] | None = None,
        root: FilePath = ".",
        sizes: Any = None,
        fields: Mapping[str, Any] | None = None,
        field_types: FieldTypes | None = None,
    ) -> None:
        if (images := ImageList(paths, root=root)).has_urls:
            raise ValueError(f"expected local files, got URLs such as {images.describe(0)}")
        files = images.paths
        count, given = len(files), UserTargets(lambda index: f"{files[index]} (image {index})")
        columns = {"boxes": boxes, "labels": labels, "keypoints": keypoints}
        listed = {k: entries_of(v, count, k) for k, v in columns.items() if v is not None}
        # Masks are encoded as they come, so a generator need never hold more than one image's.
        remaining, missing = iter(() if masks is None else masks), object()
        for index in range(count):
            target = {name: column[index] for name, column in listed.items()}
            if masks is not None:
                target["masks"] = next(remaining, missing)
                if target["masks"] is missing:
                    raise ValueError(f"expected {count} masks, one for each image, got {index}")
            given.add(target)
        if next(remaining, missing) is not missing:
            raise ValueError(f"expected {count} masks, one for each image, got more")

        stated = np.zeros((count, 2), np.int64) if sizes is None else np.array(sizes)
        if stated.shape != (count, 2) or stated.dtype.kind not in "iu" or stated.min() < 0:
            raise ValueError(
                f"expected sizes to be {count} pairs of a height and a width, got {sizes!r:.80}"
            )
        self.image_ids = np.arange(count)
        names, class_to_idx, objects = given.finish(classes)
        super().__init__(
            "the list", files, stated.astype(np.int64), names, objects, True, class_to_idx
        )
        self._set_flip_pairs(flip_pairs)
        self.set_fields(fields, field_types)
