"""What a loader needs of a data set."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np

from dali_mix.core import checks
from dali_mix.core.fingerprint import Fingerprint
from dali_mix.core.samples import Field, Samples
from dali_mix.core.shard_layout import ShardLayout
from dali_mix.data.classes import Classes, Numbered, number_classes
from dali_mix.data.encoding import encode_labels, expand_labels
from dali_mix.data.fields import FieldColumn, FieldTypes, as_columns, as_values, type_of
from dali_mix.data.prefetch import Prefetcher
from dali_mix.data.versions import Version

Encoded = str | bytes
"""An image file's path, or its content."""
_SAMPLES_IN_IDENTITY = 4


@runtime_checkable
class Dataset(Protocol):
    """Any map-style data set: an object with `__len__` and `__getitem__`.

    A sample is `(image, label)` or a dict; see `MapDataset` for other layouts. A `classes` list of
    names is optional. Without one, every sample is read once at the start to find the classes.

    An `OSError` marks the sample as a bad file, unless it is an outage (see `StorageError`). Any
    other exception ends the run. An `IterableDataset` has no index, and is refused.

    - A torchvision `ImageFolder` is read as its list of paths. One with a transform is refused.
    - A `Subset` or `ConcatDataset` is read through its parts. Joined parts are matched by class
      name: the first part's classes, then those that later parts add. They keep the fields that
      all of them have.

    A loader's state carries the data set's fingerprint, which moving the data does not change. It
    is made from the length, the labels, the relative paths and a few samples' content. Your own
    data set gives only its length and those samples.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> tuple[str | os.PathLike[str] | bytes, Any]:
        """An image's path or encoded bytes, and its label. Several threads may call this."""


class BaseDataset(ABC):
    """A data set that serves a whole batch in one call. The built-in ones derive from it."""

    classes: list[str]
    class_to_idx: dict[str, int]
    labels: np.ndarray
    """Class numbers of shape (N,), float32 rows of shape (N, K), or each sample's class numbers
    padded with -1 to shape (N, M). For regression, float32 values of shape (N,) or (N, D)."""
    value_shape: tuple[int, ...] | None = None
    """For regression, the shape of one sample's values: () or (D,)."""
    fields: Mapping[str, FieldColumn] = {}
    """The user's fields, where the data set holds them itself."""
    notes: Sequence[str] = ()
    """What was read: the columns or extensions chosen, and what was passed over."""
    numbered = False
    """Whether the classes have no names of their own."""
    holds_labels = True
    """False where labels come with the images, so that `labels` must read every sample."""
    has_urls = False
    """Whether `versions` asks a server, so that a loader asks only once for each sample."""
    reads_rows = False
    """Whether `fetch` must read a sample for its label or fields, even if its image is cached."""
    wraps_user_data = False
    """Whether images come from a user's own data set, which may give another at each read."""
    has_class_masks = False
    """Whether `fetch` gives `Samples.masks`."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def regression(self) -> bool:
        """Whether the targets are values. There are then no classes."""
        return self.value_shape is not None

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        indices = np.array([range(len(self))[index]])
        sample = self.fetch(indices, np.array([True]))
        (image,), (label,) = sample.images, sample.labels
        if isinstance(image, OSError):
            raise image
        return image, label if label.ndim else label.item()

    @abstractmethod
    def images(self, indices: np.ndarray) -> Sequence[Any]:
        """The samples' `Loadable` images. Raises `BadSamples` for those it cannot give."""

    def labels_of(self, indices: np.ndarray) -> np.ndarray:
        """int64 (B,) or float32 (B, K); for regression, float32 (B,) or (B, D)."""
        labels = self.labels[indices]
        return labels if self.regression else expand_labels(labels, len(self.classes))

    @property
    def field_names(self) -> list[str]:
        """The fields that `fetch` can give."""
        return ["index", "path", *self.fields]

    def check_fields(self, names: Collection[str]) -> None:
        """Refuses unknown and faulty fields, and prepares the others for `fetch`."""
        known = self.field_names
        for name in names:
            checks.one_of("each field", name, known)

    def field_type(self, name: str) -> np.dtype:
        """For a user's field that was checked: the dtype of one sample's entry, with its shape."""
        return type_of(self.fields[name])

    def fields_of(self, indices: np.ndarray, names: Sequence[str]) -> dict[str, Field]:
        self.check_fields(names)
        return {name: self._field(name, indices) for name in names}

    def _field(self, name: str, indices: np.ndarray) -> Field:
        if name == "index":
            return indices.astype(np.int64)
        return self.paths_of(indices) if name == "path" else self.fields[name][indices]

    def paths_of(self, indices: np.ndarray) -> list[str]:
        """Each sample's path, or else the best name that it has."""
        return list(map(self.describe, indices.tolist()))

    def fetch(self, indices: np.ndarray, wanted: np.ndarray, fields: Sequence[str] = ()) -> Samples:
        """The images of the `wanted` samples (the others are cached), and all else of all."""
        images, labels = self.images(indices[wanted]), self.labels_of(indices)
        return Samples(indices, images, labels, self.fields_of(indices, fields))

    def versions(self, indices: np.ndarray) -> Sequence[Version | None]:
        """For a shared cache. None where only an image's content can tell whether it changed."""
        return [None] * len(indices)

    def mask_versions(self, indices: np.ndarray) -> Sequence[Version | None]:
        """Likewise for class masks."""
        return [None] * len(indices)

    @property
    def origin(self) -> str:
        """Where the images come from, with no secret in it. A shared cache has a store for each."""
        return type(self).__name__

    def prefetcher(self) -> Prefetcher | None:
        """A new one for each loader, where the data set wants to hear of the coming steps."""
        return None

    def changeable_parts(self) -> Mapping[str, object]:
        """What a program might change between epochs, so that earlier reads are out of date."""
        fields = self.fields if isinstance(self.fields, dict) else None
        return {"labels": vars(self).get("labels"), "fields": fields}

    def split(self, fraction: float, seed: int = 0) -> tuple["BaseDataset", "BaseDataset"]:
        """A stratified split: the rest, and a random `fraction` that is held out.

        Each class gives its share to within one sample. A sample with several classes counts for
        its rarest. Both parts keep the order, the classes and the fields.
        """
        from dali_mix.data.adapt import split  # which builds on this class

        return split(self, fraction, seed)

    def shard_layout(self) -> ShardLayout | None:
        """Where samples come a shard at a time, so that the order must keep to a few."""
        return None

    def download_ahead(self, indices: np.ndarray, in_use: int) -> None:  # noqa: B027
        """Hears of a sample of each shard that comes next. The first `in_use` are being read."""

    def check_sizes(self, indices: np.ndarray, sizes: np.ndarray) -> None:  # noqa: B027
        """Raise `BadSamples` where an upright image's size contradicts its annotation."""

    def describe(self, index: int) -> str:
        """Where a user finds the sample."""
        return f"sample {index}"

    def identity(self) -> Sequence[Any]:
        """Buffers and `Probe`s that tell this data set from another, wherever its folder lies."""
        return [np.ascontiguousarray(self.labels)]

    def probe_indices(self, count: int = _SAMPLES_IN_IDENTITY) -> list[int]:
        """A few evenly spread samples. By default, those whose content goes into the identity."""
        return sorted({(2 * n + 1) * len(self) // (2 * count) for n in range(count)})

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint.of(len(self), self.identity())

    def set_classes(self, classes: Classes) -> None:
        """From names in order, or from a `class_to_idx` whose numbers may repeat or have gaps."""
        self.numbered = isinstance(classes, Numbered)
        self.class_to_idx = number_classes(classes)
        names = {number: name for name, number in reversed(self.class_to_idx.items())}
        self.classes = [names.get(n, str(n)) for n in range(max(names, default=-1) + 1)]

    def set_targets(self, count: int, labels: Any, classes: Classes | None, values: Any) -> None:
        """From a user's labels and classes, or regression values."""
        if values is None:
            self.labels, found = encode_labels(labels, count, classes)
            self.set_classes(found)
        else:
            check_regression(labels, classes)
            self.set_values(as_values(values, count))

    def set_values(self, values: np.ndarray) -> None:
        self.labels, self.value_shape = values, values.shape[1:]
        self.set_classes([])

    def set_fields(self, fields: Any, types: FieldTypes | None = None) -> None:
        self.fields = as_columns(fields, len(self), types)


def check_regression(label: object, classes: object, labeled: bool = True) -> None:
    if label is not None or classes is not None or not labeled:
        raise ValueError(
            "expected values= without labels, classes or labeled=False, since the values are the "
            "targets; fields= carries anything else"
        )
