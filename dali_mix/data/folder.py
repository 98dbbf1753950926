"""A folder with a subfolder of images for each class."""

import errno
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dali_mix.data.base import check_regression
from dali_mix.data.fields import FieldTypes
from dali_mix.data.formats import USUAL_EXTENSIONS, has_image_extension
from dali_mix.data.parallel import scan
from dali_mix.data.paths import FileDataset, Paths
from dali_mix.data.rows import listing, simplified
from dali_mix.data.split_names import splits_in, words_in
from dali_mix.data.urls import check_local
from dali_mix.errors import NoLabelsError

_log = logging.getLogger("dali_mix")
_CONTAINERS = {
    *("image", "images", "img", "imgs", "jpegimages", "jpg", "photos", "pictures", "pics"),
    *("data", "dataset", "masks", "annotations", "labels"),
}
_FEW_FOLDERS = 4
Others = Counter[str]
"""How many files of each kind are not images."""


def _is_clutter_folder(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_clutter(path: str) -> bool:
    """Whether a file's relative path marks it as something that another program left."""
    *folders, name = (part for part in f"_/{path}".split("/") if part not in (".", ".."))
    return name.startswith("._") or name == ".DS_Store" or any(map(_is_clutter_folder, folders))


def _kind_of(entry: os.DirEntry[str]) -> str:
    if entry.is_symlink() and not os.path.exists(entry):
        return "broken links"
    _, dot, extension = entry.name.rpartition(".")
    return f".{extension.lower()}" if dot else "without an extension"


def list_folder(folder: str, others: Others | None = None) -> tuple[list[str], list[str]]:
    """The sorted names of the subfolders and the images, without what other programs leave."""
    folders, images = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            try:
                is_folder = entry.is_dir()
            except OSError as error:
                if error.errno != errno.ELOOP:  # a link to itself
                    raise
                is_folder = False
            if is_folder:
                if not _is_clutter_folder(name):
                    folders.append(name)
                elif others is not None and name != "__MACOSX":
                    others["hidden folders"] += 1
            elif (name.endswith(USUAL_EXTENSIONS) and name[0] != ".") or (
                has_image_extension(name) and not name.startswith("._")
            ):  # most files, without a call
                images.append(name)
            elif others is not None and not name.startswith("."):
                others[_kind_of(entry)] += 1
    return sorted(folders), sorted(images)


def walk(
    root: str, folder: str, above: tuple[str, ...], others: Others | None = None
) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its images, a level at a time, so that a slow drive lists many at once.

    `above` has the real paths of the folder's parents, if it is not the root.
    """

    def visit(place: tuple[str, tuple[str, ...]]) -> tuple[str, list[str], list[str], Others]:
        (name, parents), own = place, Others()
        real = os.path.join(parents[-1], os.path.basename(name)) if parents else root
        if not parents or os.path.islink(real):  # `realpath` would look at every parent again
            real = os.path.realpath(real)
        # A link to a parent would never end.
        return real, *(([], []) if real in parents else list_folder(real, own)), own

    level = [(folder, above)]
    while level:
        places, level = level, []
        few = len(places) <= _FEW_FOLDERS
        visits = map(visit, places) if few else scan(visit, places, "Listing", len(places))
        for (name, parents), (real, folders, images, own) in zip(places, visits, strict=True):
            if real not in parents:
                yield name, images
            level += [(os.path.join(name, each), (*parents, real)) for each in folders]
            if own and others is not None:
                others += own


def _joined(folders: Iterable[tuple[str, list[str]]]) -> str:
    """The images' paths in torchvision's order, each after a NUL. One text takes little memory."""
    found = sorted(folder for folder in folders if folder[1])
    return "".join(("\0" + os.path.join(name, "")).join(["", *images]) for name, images in found)


def find_images(root: str, others: Others | None = None) -> list[str]:
    """The images at any depth below `root`, relative to it, in torchvision's order."""
    return _joined(walk(root, "", (), others)).split("\0")[1:]


def _check_are_classes(root: str, folders: list[str]) -> None:
    """Of the subfolders that hold images. `bullet_train` among many others is a class."""
    splits = {name: found for name in folders if (found := splits_in(name))}
    bare = {found for name, found in splits.items() if len(words_in(name)) == 1}
    mostly_splits = len(set(splits.values())) > 1 and 2 * len(splits) >= len(folders)
    advice = "or class_to_idx if they really are the classes"
    if len(bare) > 1 or mostly_splits:
        raise ValueError(
            f"expected a subfolder for each class, got the splits {list(splits)} in {root}; "
            f"pass one of them, {advice}"
        )
    containers = [
        name
        for name in folders
        if simplified(name) in _CONTAINERS or (name in splits and len(words_in(name)) == 1)
    ]
    if len(folders) > 1 and containers != folders:
        return
    inner, images = list_folder(os.path.join(root, folders[0]))
    if containers or (inner and not images):
        raise (ValueError if inner else NoLabelsError)(
            f"expected a subfolder for each class, got only {folders} in {root}; pass the folder "
            f"that holds the classes, labeled=False if there are none, {advice}"
        )


class ImageFolder(FileDataset):
    """The images at any depth below each subfolder of `root`, with the subfolder as their class.

    Classes and samples are in torchvision's order, and extensions may have any letter case. `._*`
    files, `__MACOSX` and folders that start with a dot are neither samples nor classes.

    Subfolders that are evidently not classes are an error: splits (`train` and `val`, `Training`
    and `Testing`, `seg_train` and `seg_test`), nothing but `images` or the like, or one folder
    that only wraps others. Pass `class_to_idx` if they really are the classes.

    Args:
        class_to_idx: the class numbers, so that a folder that lacks some classes keeps the
            others' labels.
        labeled: with False, every image below `root` is a sample, with the label -1.
        values: regression targets for every image below `root`: a function of the image's path,
            or an entry for each sample.
        fields, field_types: as for `ImageList`. A field may also be a function of the path.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        class_to_idx: Mapping[str, int] | None = None,
        *,
        labeled: bool = True,
        values: Any = None,
        fields: Mapping[str, Any] | None = None,
        field_types: FieldTypes | None = None,
    ) -> None:
        check_local(root)
        self.root = os.fspath(root)
        if not os.path.exists(root):
            raise FileNotFoundError(f"expected a folder of images, but {self.root} does not exist")
        if not os.path.isdir(root):
            raise ValueError(
                f"expected a folder of images, but {self.root} is a file; a list file needs "
                f"dm.ImageList.from_csv, and a shard dm.TarShards"
            )
        if values is not None:
            check_regression(None, class_to_idx, labeled)
        self.paths, others = Paths(root), Others()
        self.notes: list[str] = []
        if by_class := labeled and values is None:
            self._list_classes(class_to_idx, others)
        else:
            self.paths.extend(find_images(self.root, others))
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in others.most_common(8))
        if not len(self.paths):
            raise ValueError(
                f"expected images such as {os.path.join(root, 'cat', '1.jpg')}, "
                f"got a folder with none: {self.root}{f' (it has {kinds})' if others else ''}"
            )
        if others:
            self.notes.append(f"left out {others.total():,} that are not images: {kinds}")
        if not by_class:
            self.set_targets(len(self.paths), None, None, self._for_each_path(values))
        self.set_fields(fields, field_types)

    def _list_classes(self, class_to_idx: Mapping[str, int] | None, others: Others) -> None:
        folders, loose = list_folder(self.root, others)
        self.set_classes(folders if class_to_idx is None else class_to_idx)
        numbers, counts, above = [], [], (os.path.realpath(self.root),)

        def list_class(folder: str) -> tuple[str, Others]:
            return _joined(walk(self.root, folder, above, own := Others())), own

        listed = scan(list_class, folders, "Listing the classes", len(folders))
        for folder, (text, own) in zip(folders, listed, strict=True):
            names = text.split("\0")[1:]
            others += own
            if names and folder not in self.class_to_idx:
                raise ValueError(
                    f"expected each subfolder of {self.root} to be one of the "
                    f"{len(self.class_to_idx)} known classes, such as {self.classes[:5]}, "
                    f"got {folder!r}"
                )
            self.paths.extend(names)
            numbers.append(self.class_to_idx.get(folder, 0))
            counts.append(len(names))
        self.labels = np.repeat(np.array(numbers, np.int32), counts)
        if loose and not len(self.paths):
            example = os.path.join(self.root, "cat", loose[0])
            raise NoLabelsError(
                f"expected a subfolder for each class, as in {example}, got a flat folder of "
                f"{len(loose)} images; if they have no labels, use "
                f"dm.ImageFolder(folder, labeled=False)"
            )
        filled = [folder for folder, count in zip(folders, counts, strict=True) if count]
        if filled and class_to_idx is None:
            _check_are_classes(self.root, filled)
        if empty := sorted(set(folders) - set(filled)):
            self.notes.append(f"subfolders without images: {listing(empty)}")
        if loose:
            self.notes.append(f"left out {len(loose):,} images that lie outside any class")
            _log.warning(
                "left out %d images that lie in %s, outside any class", len(loose), self.root
            )
