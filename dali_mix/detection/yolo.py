"""YOLO's layout, as Ultralytics and Roboflow write it: pairs images with label files."""

import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from dali_mix.core.files import read_lines
from dali_mix.data.classes import number_classes
from dali_mix.data.fields import FieldTypes
from dali_mix.data.folder import find_images
from dali_mix.data.formats import has_image_extension
from dali_mix.data.paths import FilePath, Paths
from dali_mix.data.resolve import PathResolver
from dali_mix.data.urls import check_local
from dali_mix.detection.data import DetectionDataset
from dali_mix.detection.image_size import read_sizes
from dali_mix.detection.yolo_config import YoloConfig, find_config
from dali_mix.detection.yolo_labels import YoloLabels

_log = logging.getLogger("dali_mix")


def _listed_images(file: str, root: str) -> Iterator[str]:
    """Paths start at the list's own folder or, if its first is not there, at the root.

    CVAT puts "data/" before each path, but exports no such folder.
    """
    lines = [(n, line.strip()) for n, line in enumerate(read_lines(file), 1) if line.strip()]
    resolvers = [PathResolver(os.path.dirname(file)), PathResolver(root)]
    if not any(os.path.isdir(os.path.join(r.root, "data/images")) for r in resolvers):
        lines = [(n, line[5:] if line.startswith("data/images/") else line) for n, line in lines]
    for number, line in lines:
        try:
            if len(resolvers) > 1:
                resolvers = [next((r for r in resolvers if r.exists(r(line))), resolvers[0])]
            if not has_image_extension(path := resolvers[0](line)):
                raise ValueError(f"expected the path of an image, got {line!r:.200}")
        except ValueError as error:
            raise ValueError(f"{error} on line {number} of {file}") from None
        yield os.path.normpath(os.path.join(resolvers[0].root, path))


def images_in(root: str, sources: Sequence[str]) -> list[str]:
    """From what `YoloConfig.sources` gives."""
    images = []
    for source in sources:
        if os.path.isdir(source):
            found = [os.path.join(source, name) for name in find_images(source)]
        else:
            found = list(_listed_images(source, root))
        if not found:
            raise ValueError(f"expected images, got none in {source}")
        images += found
    return images


def _label_folder(folder: str) -> str:
    """With `labels` for the last `images`. Where there is no such folder, the images' own."""
    parts = folder.split("/")
    places = [place for place, part in enumerate(parts) if part.lower() == "images"]
    for name in ("labels", "Labels") if places else ():
        if os.path.isdir(found := "/".join([*parts[: places[-1]], name, *parts[places[-1] + 1 :]])):
            return found
    return folder


def _stem(name: str) -> str:
    return unicodedata.normalize("NFC", name.rpartition(".")[0])


def _rough_stem(name: str) -> str:
    """The same for names that were probably meant to match: cat.jpg, Cat.txt and cat.jpg.txt."""
    while name.lower().endswith(".txt") or has_image_extension(name):
        name = _stem(name)
    return name.strip().casefold()


def _label_files(images: Sequence[str]) -> tuple[list[str | None], list[str]]:
    """Each image's label file, and the other files in the same folders."""
    by_folder = defaultdict(list)
    for place, image in enumerate(images):
        folder, _, name = image.rpartition("/")
        by_folder[folder].append((place, name))
    files: list[str | None] = [None] * len(images)
    unmatched = []
    for folder, members in by_folder.items():
        labels = _label_folder(folder)
        names = sorted(os.listdir(labels)) if os.path.isdir(labels) else []
        texts = [name for name in names if name.lower().endswith(".txt") and name[:2] != "._"]
        by_stem, owners = {_stem(name): name for name in texts}, dict[str, str]()
        for place, name in members:
            if text := by_stem.get(_stem(name)):
                files[place] = f"{labels}/{text}"
                if (other := owners.setdefault(text, name)) != name:
                    raise ValueError(
                        f"expected one image for {files[place]}, got {other} and {name} in {folder}"
                    )
        unused = [name for name in texts if name not in owners and name != "classes.txt"]
        unmatched += [f"{labels}/{name}" for name in unused]
        near = {_rough_stem(name): name for name in unused}
        for place, name in members:
            if not files[place] and (text := near.get(_rough_stem(name))):
                raise ValueError(
                    f"expected the labels of {images[place]} in {_stem(name)}.txt, "
                    f"got {labels}/{text}"
                )
    return files, unmatched


class YoloDetection(DetectionDataset):
    """One split of a YOLO data set. An image without a label file has no objects.

    YOLO's class 0 gets the label 1, after the background. A target's `image_id` is the image's
    index in the split. `coco_results` gives YOLO's class as the category, and the file's stem as
    the image's id: a number if all stems are, and the index if two are the same. Every image's
    header is read at the start, for its size.

    **The YAML file** has `names` (a list or a numbered dict), `nc` or both, and for poses
    `kpt_shape` and `flip_idx`. Each split is a folder of images, a text file that lists them, or a
    list of either; `valid` and `validation` stand for `val`. The root is `path`, relative to the
    file's folder or else the working folder; if that is absent or does not exist, it is the file's
    folder. Roboflow's `../train/images`, CVAT's listed `data/images/...` and paths from another
    machine are found below the root. Other keys are ignored. A repeated key, an `nc` that
    contradicts `names`, or a path that leads to two places is a `ValueError` that names the line.

    **An image's labels** are in the .txt file of its stem, in the folder that has `labels` in place
    of the last `images`, or else beside the image. Each line has a class and then, normalized:

    - a box's centre, width and height;
    - or 3 or more x, y pairs of a polygon or an oriented box;
    - or, with `kpt_shape`, a box and each keypoint's x, y and visibility. Without a visibility, a
      negative or (0, 0) point is unlabelled.

    An unknown class, a confidence column, or a coordinate more than half a side outside the image
    is a `ValueError` that names the file and the line. It is also one to have no label file at all
    (except in `test`), one named like `a.jpg.txt`, or one for two images. A whole folder without
    label files is logged. Label files without an image, and repeated lines, are left out and
    counted in `notes`.

    Args:
        file: the YAML file, or a folder with a data.yaml. Its `download` entry is never run.
        split: a key of that file.
        masks: read the polygons as masks. Without it, they give their boxes.
        keypoints: read the poses, whose shape is the file's `kpt_shape`.
        flip_pairs: the keypoints that change places in a flip, in place of the file's `flip_idx`.
        root: where the file's paths start, in place of its `path`.
        class_to_idx: fixes the label of each class name.
        fields, field_types: as for `ImageFolder`.
    """

    flag = "iscrowd"

    def __init__(
        self,
        file: FilePath,
        split: str = "train",
        *,
        masks: bool = False,
        keypoints: bool = False,
        flip_pairs: Iterable[Sequence[int]] | None = None,
        root: FilePath | None = None,
        class_to_idx: Mapping[str, int] | None = None,
        fields: Mapping[str, Any] | None = None,
        field_types: FieldTypes | None = None,
    ) -> None:
        check_local(file)
        path = find_config(file) if os.path.isdir(file) else os.fspath(file)
        if path is None:
            raise FileNotFoundError(f"expected a data.yaml, got none in {os.fspath(file)}")
        config = YoloConfig(path)
        if keypoints and not config.keypoint_shape:
            raise ValueError(f"expected kpt_shape in {path}, as keypoints are asked for, got none")
        base, sources = config.sources(split, root)
        self.notes = config.notes
        images = images_in(base, sources)
        self._label_paths, unmatched = _label_files(images)
        self._check_pairing(images, unmatched if all(map(os.path.isdir, sources)) else [], split)
        for note in self.notes:
            _log.warning("%s: %s", path, note)
        self._note(self._label_paths.count(None), "images have no label file, and so no objects")

        labels, sizes = YoloLabels(self._label_paths, config), np.array(read_sizes(images))
        self._note(labels.repeats, "lines repeat an earlier one of their file, and are left out")
        self._note(0 if masks else int(labels.is_polygon.sum()), "polygons give only their boxes")
        self.category_ids = number_classes(config.names)
        self.image_ids, self._other_ids = np.arange(len(images)), _ids_for_results(images)
        super().__init__(
            path,
            Paths.below_common_folder("/", images),
            sizes,
            list(self.category_ids),
            labels.objects(sizes, masks, keypoints),
            True,
            class_to_idx,
        )
        self.flip_pairs = config.flip_pairs() if keypoints and flip_pairs is None else None
        self._set_flip_pairs(flip_pairs)
        self.set_fields(fields, field_types)

    def _check_pairing(self, images: Sequence[str], unmatched: Sequence[str], split: str) -> None:
        # A test set's labels are often withheld.
        if not any(self._label_paths) and (unmatched or split != "test"):
            folder, name = os.path.split(images[0])
            raise ValueError(
                f"expected label files, got none for {len(images):,} images such as {images[0]}; "
                f'its {_stem(name)}.txt belongs in a folder with "labels" in place of "images" in '
                f"{folder}, or beside it" + (f" (there is a {unmatched[0]})" if unmatched else "")
            )
        folders = list(map(os.path.dirname, images))
        labeled = set(compress(folders, self._label_paths))
        if labeled and (unpaired := sorted(set(folders) - labeled)):
            self._note(
                len(unpaired), f"folders of images have no label file at all, such as {unpaired[0]}"
            )
        if unmatched:
            self._note(len(unmatched), f"label files have no image, such as {unmatched[0]}")

    def describe(self, index: int) -> str:
        labels = self._label_paths[index]
        return f"{self.paths[index]} (of {labels})" if labels else self.paths[index]


def _ids_for_results(images: Sequence[str]) -> Sequence[int | str] | None:
    """The files' stems, as numbers if they all are, so that COCO's own images keep their ids."""
    stems = [_stem(os.path.basename(image)) for image in images]
    ids: Sequence[int | str] = list(map(int, stems)) if all(map(str.isdecimal, stems)) else stems
    return ids if len(set(ids)) == len(ids) else None
