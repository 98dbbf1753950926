"""Reads a Hugging Face data set's Arrow columns directly, so that it decodes nothing."""

import sys
from typing import Any

import numpy as np

from dali_mix.data.classes import Classes, number_classes
from dali_mix.data.encoded import Loadable, as_encoded
from dali_mix.data.encoding import encode_labels
from dali_mix.data.fields import Where, at_position
from dali_mix.data.map_rows import each_sample
from dali_mix.data.parallel import read_each
from dali_mix.data.rows import Column, RowLayout, Wanted


def is_hugging_face(data: object) -> bool:
    # A user's own module may be called `datasets`, too.
    module = sys.modules.get("datasets.arrow_dataset")
    return module is not None and isinstance(data, module.Dataset)


def _class_names(feature: Any) -> list[str] | None:
    return getattr(getattr(feature, "feature", feature), "names", None)


class ArrowColumns:
    """The images of a Hugging Face `Dataset` a batch at a time, and its other columns whole."""

    def __init__(self, data: Any, wanted: Wanted) -> None:
        if data.format["type"] == "custom":
            raise ValueError(
                "expected a data set without a transform, since the loader crops and augments; "
                "got one with a transform. Pass data.with_format(None)."
            )
        self._data, features = data.with_format("arrow"), data.features
        images = [name for name, kind in features.items() if type(kind).__name__ == "Image"]
        labels = [name for name, kind in features.items() if _class_names(kind)]
        self.layout = RowLayout(list(features), wanted, {"image": images, "label": labels})
        self._images = self._data.select_columns([self.layout.image])
        self._is_image_feature = self.layout.image in images

    def images(self, indices: list[int]) -> list[Loadable]:
        (cells,) = read_each(self._cells, [indices], (id(self), "batches"))
        return each_sample(indices, cells, self._encoded, id(self))

    def image_at(self, index: int) -> Any:
        return self._cells([index])[0]

    def _cells(self, indices: list[int]) -> list[Any]:
        return self._images[indices].column(0).to_pylist() if indices else []

    def names(self, indices: list[int]) -> list[Any]:
        """The image cells, without copying the content of an `Image` column."""
        if indices and self._is_image_feature:
            return list(self._images[indices].flatten().column(1).to_pylist())
        return self._cells(indices)

    def _encoded(self, image: Any) -> Loadable:
        encoded = as_encoded(image)
        if self._is_image_feature and isinstance(encoded, str) and "://" in encoded:
            opener = sys.modules["datasets.utils.file_utils"].xopen  # as in zip://1.jpg::all.zip
            with opener(encoded, "rb") as file:
                return bytes(file.read())
        return encoded

    def _arrow(self, name: Column) -> Any:
        return self._data.select_columns([name])[:].column(0)

    def column(self, name: Column) -> Any:
        column = self._arrow(name)
        if column.null_count or hasattr(column.type, "storage_type"):
            return column.to_pylist()
        return column.to_numpy()

    def labels(self, classes: Classes | None) -> tuple[np.ndarray, Classes]:
        label, count = self.layout.label, len(self._data)
        if label is None:
            return encode_labels(None, count, None)
        feature, labels = self._data.features[label], self._arrow(label).to_pylist()
        if not (names := _class_names(feature)):
            return encode_labels(labels, count, classes)
        if hasattr(feature, "feature"):
            labels = [listed or [] for listed in labels]
        return encode_class_labels(labels, label, names, classes)


def encode_class_labels(
    labels: list[Any],
    column: Column | None,
    names: list[str],
    classes: Classes | None,
    where: Where = at_position,
) -> tuple[np.ndarray, Classes]:
    """Of a `ClassLabel` column with these `names`."""
    classes = names if classes is None else classes
    own, given = number_classes(names), number_classes(classes)
    if moved := [name for name in own if given.get(name, own[name]) != own[name]]:
        raise ValueError(
            f"expected classes= to keep the numbers of the column {column!r}, where "
            f"{moved[0]!r} is {own[moved[0]]}; a loader's class_to_idx= renumbers by name"
        )
    return encode_labels(labels, len(labels), classes, as_rows=False, where=where)
