"""Images with one Pascal VOC XML file each: finds the files and pairs them with images."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dali_mix.core.files import read_lines
from dali_mix.data.fields import FieldTypes
from dali_mix.data.folder import find_images, walk
from dali_mix.data.paths import Paths
from dali_mix.detection.data import DetectionDataset, check_folder
from dali_mix.detection.objects import Objects
from dali_mix.detection.voc_file import VOCFile, read_voc_file

_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|test|testing)(?![a-z])")
_log = logging.getLogger("dali_mix")


def _stem(path: str) -> str:
    return path.rpartition(".")[0]


def find_xml_files(folder: str) -> list[str]:
    """At any depth, relative to `folder`."""
    return [
        os.path.join(parent, name)
        for parent, _ in sorted(walk(folder, "", ()))
        for name in sorted(os.listdir(os.path.join(folder, parent)))
        if name.lower().endswith(".xml") and not name.startswith("._")
    ]


def _refuse_splits(folder: str, files: Sequence[str]) -> None:
    parents = sorted({os.path.dirname(name) for name in files})
    splits = {tuple(_HELD_OUT.findall(parent.lower())): parent or "." for parent in parents}
    if len(splits) > 1:
        raise ValueError(
            f"expected the XML files of one split, got some in each of {list(splits.values())} "
            f"below {folder}; pass one of those folders, or list the files to use in split="
        )


def _listed_files(folder: str, files: Sequence[str], split: Path) -> list[str]:
    by_path, by_name, listed = {_stem(name): name for name in files}, defaultdict(list), []
    for name in files:
        by_name[_stem(os.path.basename(name))].append(name)
    for number, line in enumerate(map(str.strip, read_lines(str(split))), 1):
        path = line if line in by_path else line.replace("\\", "/")
        found = [by_path[path]] if path in by_path else by_name.get(line, [])
        if line and len(found) != 1:
            raise ValueError(
                f"expected each line of {split} to name one XML file in {folder}, without its "
                f"extension, got {line!r} on line {number}, which names {found or 'none'}"
            )
        listed += found if line else []
    return listed


class _ImageFinder:
    """Finds an XML file's image: in the same subfolder, or else in one that has no XML files."""

    def __init__(self, root: str, folder: str, xml_files: Sequence[str]) -> None:
        self._root, self._folder = root, os.path.abspath(folder)
        self._annotated = {name.rpartition("/")[0] for name in xml_files}
        self.images = find_images(root)
        # By name, with and without the extension, and then by subfolder.
        self._beside: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._elsewhere: dict[str, list[str]] = defaultdict(list)
        for image in self.images:
            parent, _, name = image.rpartition("/")
            for key in name, _stem(name):
                self._beside[parent, key].append(image)
                if parent not in self._annotated:
                    self._elsewhere[key].append(image)

    def __call__(self, xml: str, file: VOCFile) -> str:
        """The image, or else where it is missing."""
        parent, _, stem = _stem(xml).rpartition("/")
        named = file.image or f"{stem}.jpg"
        by_stem, by_name = (self._beside.get((parent, key), []) for key in (stem, named))
        if not by_stem and not by_name:
            by_stem, by_name = (self._in_other_folders(xml, file, key) for key in (stem, named))
        for found in by_stem, by_name:
            if len(found) == 1:
                return found[0]
        if found := by_stem or by_name:
            raise ValueError(
                f"expected {os.path.join(self._folder, xml)} to have one image in {self._root}, "
                f"got {found[:4]}; correct its filename, or pass the images' own folder as root"
            )
        return os.path.join(parent, named)

    def _in_other_folders(self, xml: str, file: VOCFile, name: str) -> list[str]:
        """Of images with this name, those in folders that the XML file lies in or names."""
        found = self._elsewhere.get(name, [])
        known = {"JPEGImages", "images", *f"{self._folder}/{xml}/{file.folders}".split("/")}
        return [image for image in found if known.issuperset(image.split("/")[:-1])] or found


def _objects(
    folder: str, names: Sequence[str], files: Sequence[VOCFile]
) -> tuple[list[str], Objects]:
    """The class names, and the boxes of all the files."""
    objects = [found for file in files for found in file.objects]
    owners = np.repeat(np.arange(len(files)), [len(file.objects) for file in files])
    places = {name: place for place, name in enumerate(sorted({found.name for found in objects}))}

    def describe(place: int) -> str:
        number = place - owners.searchsorted(owners[place]) + 1
        return f"object {number} of {os.path.join(folder, names[owners[place]])}"

    return list(places), Objects(
        owners,
        np.array([found.edges for found in objects]).reshape(-1, 4),
        np.array([places[found.name] for found in objects], np.int64),
        np.array([found.difficult for found in objects], bool),
        {place: found.rotation for place, found in enumerate(objects) if found.rotation},
        describe,
    )


class VOCDetection(DetectionDataset):
    """Images with one Pascal VOC XML file each, in subfolders too.

    `root` is a folder such as VOC2012, with JPEGImages and Annotations in it, or the folder of
    images. Labels count from 1 in the order of the class names. A target's `image_id` is an index
    into `names`, the XML files' relative paths without the extension. The files count pixels from 1
    and include the last, and may have any encoding that they declare.

    An XML file belongs to the image of the same stem or, failing that, to its `filename`. That is
    sought in the same subfolder of the images, and then in those that have no XML files. An image
    without an XML file is left out and logged; a file without objects gives a sample without boxes.

    These raise `ValueError`: a name that fits two images, two XML files for one image, XML that
    declares entities, and XML files in both train and test folders without a `split`.
    `DetectionDataset` has the rules that all formats share.

    Args:
        annotations: the folder of XML files, where it is neither `root` nor its Annotations.
        split: a list in ImageSets/Main, such as "trainval", or the path of such a .txt file. By
            default every XML file is used.
        difficult: keep objects marked `difficult` or `ignore`. Targets mark both in `difficult`.
        class_to_idx: fixes the label of each class name.
        fields, field_types: as for `ImageFolder`.
    """

    flag = "difficult"

    def __init__(
        self,
        root: str | os.PathLike[str],
        annotations: str | os.PathLike[str] | None = None,
        *,
        split: str | os.PathLike[str] | None = None,
        difficult: bool = False,
        class_to_idx: Mapping[str, int] | None = None,
        fields: Mapping[str, Any] | None = None,
        field_types: FieldTypes | None = None,
    ) -> None:
        top = Path(check_folder("images", root))
        images, usual = (
            top / n if (top / n).is_dir() else top for n in ("JPEGImages", "Annotations")
        )
        folder = check_folder("XML files (a list of images goes in split=)", annotations or usual)
        self._files = every = find_xml_files(folder)
        if split is None:
            _refuse_splits(folder, every)
        else:
            if Path(split).suffix.lower() != ".txt":
                split = top / "ImageSets" / "Main" / f"{split}.txt"
            self._files = _listed_files(folder, every, Path(split))
            self._note(len(every) - len(set(self._files)), f"XML files are not in {split}")
        if not self._files:
            raise ValueError(f"expected XML annotation files, got none in {split or folder}")
        self.names = list(map(_stem, self._files))
        self.image_ids = np.arange(len(self.names))
        files = [read_voc_file(os.path.join(folder, name)) for name in self._files]

        finder = _ImageFinder(str(images), folder, every)
        used = list(map(finder, self._files, files))
        self._check_pairing(finder.images, used, folder, whole=split is None)
        sizes = np.array([file.size for file in files])
        names, objects = _objects(folder, self._files, files)
        super().__init__(
            folder, Paths(images, used), sizes, names, objects, difficult, class_to_idx
        )
        self.set_fields(fields, field_types)

    def _check_pairing(self, images: list[str], used: list[str], folder: str, whole: bool) -> None:
        """Refuses an image with two XML files, and tells of those with none."""
        owners: dict[str, str | None] = dict.fromkeys(images)
        for xml, image in zip(self._files, used, strict=True):
            if (other := owners.get(image)) not in (None, xml):
                raise ValueError(
                    f"expected one XML file for each image, but {other} and {xml} in {folder} "
                    f"both lead to {image}; remove one, or list the files to use in split="
                )
            if image in owners:
                owners[image] = xml
        if whole and (unpaired := [image for image, xml in owners.items() if xml is None]):
            self._note(
                len(unpaired), f"images have no XML file and are left out, such as {unpaired[0]}"
            )
            _log.warning("%s: %s", folder, self.notes[-1])

    def describe(self, index: int) -> str:
        return f"{self.paths[index]} (of {os.path.join(self.source, self._files[index])})"
