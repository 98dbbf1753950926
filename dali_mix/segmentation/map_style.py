"""A user's own data set of images and masks."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dali_mix.core.fingerprint import Probe
from dali_mix.data.classes import Classes
from dali_mix.data.encoded import Loadable, as_encoded
from dali_mix.data.fields import FieldTypes
from dali_mix.data.map_rows import check_map_style, each_sample
from dali_mix.data.paths import start_of
from dali_mix.segmentation.data import SegmentationDataset
from dali_mix.segmentation.mask_file import MaskReader


class MapSegmentation(SegmentationDataset):
    """A map-style data set whose items are an image and its mask.

    Each is a path, a file's bytes, a PIL image, an array or a tensor. A loader wraps such data sets
    by itself; use this class for its arguments.

    Args:
        image, mask: their keys or positions in an item.
        classes, mapping, default: as for `SegmentationFolder`.
        fields, field_types: as for `ImageList`.
    """

    wraps_user_data = True

    def __init__(
        self,
        data: Any,
        classes: Classes | None = None,
        *,
        image: int | str = 0,
        mask: int | str = 1,
        mapping: Mapping[Any, int] | None = None,
        default: int | None = None,
        fields: Mapping[str, Any] | None = None,
        field_types: FieldTypes | None = None,
    ) -> None:
        check_map_style(data)
        self._data, self._keys, self._reader = data, (image, mask), MaskReader(mapping, default)
        self._set_up(len(data), classes)
        self.set_fields(fields, field_types)
        self._probe(self._reader.maps)

    def _item(self, index: int) -> tuple[Any, Any]:
        item = self._data[index]
        places = range(len(item)) if isinstance(item, tuple | list) else ()
        if not all(key in (item if isinstance(item, Mapping) else places) for key in self._keys):
            raise ValueError(
                f"expected an image at {self._keys[0]!r} and a mask at {self._keys[1]!r}, got "
                f"{item!r:.200}; image= and mask= of dm.MapSegmentation name others"
            )
        return item[self._keys[0]], item[self._keys[1]]

    def read_sample(self, index: int) -> tuple[Loadable, np.ndarray]:
        image, mask = self._item(index)
        return as_encoded(image), self._reader(mask)

    def images(self, indices: np.ndarray) -> Sequence[Any]:
        numbers = indices.tolist()
        return each_sample(numbers, numbers, lambda index: as_encoded(self._item(index)[0]))

    @property
    def origin(self) -> str:
        return type(self._data).__name__

    def changeable_parts(self) -> Mapping[str, object]:
        return {"data": self._data}

    def identity(self) -> Sequence[Any]:
        return [self._reader.identity, *map(self._probe_of, self.probe_indices())]

    def _probe_of(self, index: int) -> Probe:
        try:
            parts = self._item(index)
        except OSError:
            return Probe()
        # Not decoded pixels, which may have passed through a random transform.
        paths = [os.fspath(part) for part in parts if isinstance(part, str | os.PathLike)]
        return Probe([*map(start_of, paths), *(part for part in parts if isinstance(part, bytes))])
