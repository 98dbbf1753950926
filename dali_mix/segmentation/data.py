"""Images that each have a mask of class ids."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress
from typing import Any

import numpy as np

from dali_mix.core.fingerprint import Probe
from dali_mix.core.samples import Samples
from dali_mix.data.base import BaseDataset
from dali_mix.data.classes import UNLABELED, Classes
from dali_mix.data.encoded import Loadable
from dali_mix.data.fields import FieldTypes
from dali_mix.data.parallel import decode_each
from dali_mix.data.paths import FileDataset, FilePath, Paths, start_of
from dali_mix.data.stated_sizes import check_stated_sizes
from dali_mix.data.versions import Version, file_versions
from dali_mix.detection.data import check_folder
from dali_mix.errors import AmbiguousSamples, BadSamples, reason_for
from dali_mix.segmentation.mask_file import MaskReader
from dali_mix.segmentation.pairing import pair_files

_PROBED_MASKS = 16


class SegmentationDataset(BaseDataset):
    """`data[i]` is an image's path and its (H, W) array of class ids."""

    has_class_masks = True
    ignore_index = 255
    """The one id that a mask may hold beside those of `classes`. A loader sets its own."""

    def _set_up(self, count: int, classes: Classes | None) -> None:
        self.labels = np.full(count, UNLABELED, np.int8)
        self.set_classes([] if classes is None else classes)
        # Of the masks read so far, to compare with their images once those are open.
        self._mask_sizes = np.zeros((count, 2), np.int32)

    @abstractmethod
    def read_sample(self, index: int) -> tuple[Loadable, np.ndarray]:
        """Raises OSError for a damaged sample, and ValueError for a mask with ambiguous ids."""

    def _check_ids(self, mask: np.ndarray) -> None:
        count = len(self.classes)
        if count and (mask.max() >= count or (mask.dtype != np.uint8 and mask.min() < 0)):
            unknown = ((mask >= count) | (mask < 0)) & (mask != self.ignore_index)
            if unknown.any():
                raise ValueError(
                    f"expected a mask with the ids of the {count} classes, from 0, or the "
                    f"ignore_index {self.ignore_index}, got {mask[unknown][0]}; mapping= "
                    f"changes ids"
                )

    def read_samples(self, indices: np.ndarray) -> list[tuple[Loadable, np.ndarray]]:
        """Each image with its mask, whose ids are checked."""
        bad, ambiguous = {}, {}

        def read(index: int) -> tuple[Loadable, np.ndarray]:
            try:
                image, mask = self.read_sample(index)
                self._check_ids(mask)
                self._mask_sizes[index] = mask.shape
                return image, mask
            except OSError as error:
                bad[index] = reason_for(error)
            except ValueError as error:
                ambiguous[index] = str(error)
            return b"", np.zeros(0)

        samples = decode_each(read, indices.tolist(), "masks", lambda pair: pair[1].nbytes)
        if ambiguous:
            raise AmbiguousSamples(dict(sorted(ambiguous.items())))
        if bad:
            raise BadSamples(dict(sorted(bad.items())))
        return samples

    def fetch(self, indices: np.ndarray, wanted: np.ndarray, fields: Sequence[str] = ()) -> Samples:
        pairs = self.read_samples(indices)
        return Samples(
            indices,
            [image for image, _ in compress(pairs, wanted)],
            self.labels_of(indices),
            self.fields_of(indices, fields),
            stated_sizes=self._mask_sizes[indices].astype(np.int64),
            masks=[mask for _, mask in pairs],
        )

    def __getitem__(self, index: int) -> tuple[Loadable, np.ndarray]:
        return self.read_sample(range(len(self))[index])

    def check_sizes(self, indices: np.ndarray, sizes: np.ndarray) -> None:
        self.read_samples(indices[self._mask_sizes[indices, 0] == 0])
        check_stated_sizes(indices, self._mask_sizes[indices], sizes, "its mask has", "a mask")

    def _probe(self, maps: bool) -> None:
        """Checks a few masks at the start, so that a wrong format fails before training.

        Blank masks show nothing, so it reads on until one is not.
        """
        spread, binary = self.probe_indices(_PROBED_MASKS), None
        for turn, index in enumerate(chain(spread, range(len(self)))):
            if binary is not None and turn >= len(spread):
                break
            try:
                _, mask = self.read_sample(index)
            except OSError:  # the loader names it, or skips it
                continue
            except ValueError as error:
                raise ValueError(f"{self.describe(index)}: {error}") from None
            if maps or len(self.classes) > 255 or ((mask != 0) & (mask != 255)).any():
                return
            binary = index if mask.any() else binary
        if binary is not None:
            raise ValueError(
                f"expected masks of class ids, got only 0 and 255, as in {self.describe(binary)}, "
                f"and 255 usually marks pixels to ignore; if it is the foreground, pass "
                f"mapping={{0: 0, 255: 1}}"
            )

    def check_masks_repeat(self) -> None:
        """A cache would repeat the first draw of a random transform in every epoch."""
        for index in self.probe_indices(_PROBED_MASKS):
            try:
                first, second = (self.read_sample(index)[1] for _ in range(2))
            except (OSError, ValueError):  # the loader names it
                continue
            if not np.array_equal(first, second):
                raise ValueError(
                    f"expected masks that stay the same with cache=, got two different ones for "
                    f"{self.describe(index)}; remove the data set's random transforms, since the "
                    f"loader does that work"
                )

    def split(
        self, fraction: float, seed: int = 0
    ) -> tuple["SegmentationDataset", "SegmentationDataset"]:
        """The rest, and a random `fraction` of the images that is held out."""
        from dali_mix.segmentation.adapt import split  # which builds on this class

        return split(self, fraction, seed)


class SegmentationFolder(SegmentationDataset, FileDataset):
    """The images at any depth below a folder, each with the mask of the same relative name.

    Extensions may differ. A mask's values are its class ids: a palette image's indices, or a grey
    image's levels, of 1 to 32 bits. An RGB mask counts as grey if its channels are equal.

    An image without a mask, or two images or masks of one name, is a `ValueError`. So are masks of
    only 0 and 255 without a `mapping`, whose objects would all be ignored. A mask without an image
    is left out, and counted in `notes`.

    Masks are checked as they are loaded, and up to the first that is not blank when the data set is
    made. Colours without a `mapping`, a value that it lacks, an unknown class, classes in the alpha
    channel and JPEG masks are errors that name the mask, even with `on_error="skip"`. A damaged
    mask, or one of another size than its upright image, is a `BadImageError`, which can be skipped.

    `split(fraction)` holds out a random part. The parts of a `ConcatDataset` need the same classes.

    Args:
        classes: the names of the ids from 0. With them, any other id but the loader's
            `ignore_index` is an error.
        mapping: a class id for each id in the files, or for each colour: (r, g, b) or "#rrggbb".
            Colours also apply to palette masks.
        default: the id of all that `mapping` does not list, which is otherwise an error.
        suffixes: what the names of images and of masks end in, before the extension. With them,
            both may lie in one folder.
        split: the names to use, or a text file with one on each line. By default, all images.
        fields, field_types: as for `ImageFolder`.
    """

    def __init__(
        self,
        images: FilePath,
        masks: FilePath,
        classes: Classes | None = None,
        *,
        mapping: Mapping[Any, int] | None = None,
        default: int | None = None,
        suffixes: tuple[str, str] = ("", ""),
        split: FilePath | Iterable[str] | None = None,
        fields: Mapping[str, Any] | None = None,
        field_types: FieldTypes | None = None,
    ) -> None:
        folders = check_folder("images", images), check_folder("masks", masks)
        self._reader = MaskReader(mapping, default)
        image_names, mask_names, self.notes = pair_files(*folders, suffixes, split)
        self.paths, self.mask_paths = Paths(images, image_names), Paths(masks, mask_names)
        self._set_up(len(self.paths), classes)
        self.set_fields(fields, field_types)
        self._probe(self._reader.maps)

    def mask_versions(self, indices: np.ndarray) -> Sequence[Version | None]:
        return file_versions(self.mask_paths.names(indices, self.mask_paths.root))

    def read_sample(self, index: int) -> tuple[Loadable, np.ndarray]:
        return self.paths[index], self._reader(self.mask_paths[index])

    def describe(self, index: int) -> str:
        return f"{self.paths[index]} (with the mask {self.mask_paths[index]})"

    def identity(self) -> Sequence[Any]:
        starts = [Probe([start_of(self.mask_paths[index])]) for index in self.probe_indices()]
        return [*super().identity(), self.mask_paths.text, self._reader.identity, *starts]
