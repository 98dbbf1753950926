"""COCO's JSON format (Lin et al., 2014), as COCO, LVIS and annotation tools write it."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat, starmap
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec
import numpy as np

from dali_mix.data.fields import FieldTypes
from dali_mix.data.paths import Paths
from dali_mix.data.resolve import PathResolver
from dali_mix.data.urls import check_local
from dali_mix.detection.coco_shapes import read_keypoints, read_masks
from dali_mix.detection.data import DetectionDataset, check_folder
from dali_mix.detection.keypoints import FlipPairs, pairs_by_name
from dali_mix.detection.objects import Objects, class_name

Id = int | str
_Side = Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None
_Truth = Annotated[float, msgspec.Meta(ge=0, le=1)] | bool | None
_NULL = msgspec.Raw(b"null")


# Fields that are not named here, the outlines above all, are passed over without being built.
class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    coco_url: str | None = None
    height: _Side = None
    width: _Side = None


class _Attributes(msgspec.Struct, gc=False):
    """CVAT's. It writes `occluded` for every shape."""

    rotation: float | None = None
    occluded: Any = None


class _Box(msgspec.Struct, gc=False, array_like=True, forbid_unknown_fields=True):
    """Unlike a million tuples, these do not keep the garbage collector busy."""

    x: float
    y: float
    width: float
    height: float


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: _Box
    iscrowd: _Truth = False
    ignore: _Truth = False
    attributes: _Attributes | list[Any] | str | None = None
    id: Any = None


class _ShapedAnnotation(_Annotation, gc=False):
    segmentation: msgspec.Raw = _NULL
    keypoints: msgspec.Raw = _NULL


class _Category(msgspec.Struct, gc=False):
    id: int
    name: str | int
    supercategory: Any = None
    keypoints: Any = None

    @property
    def keypoint_names(self) -> list[str]:
        return list(map(str, self.keypoints)) if isinstance(self.keypoints, list) else []


class _File(msgspec.Struct):
    images: Annotated[list[_Image], msgspec.Meta(min_length=1)]
    categories: list[_Category]
    annotations: Sequence[_Annotation] | None = None


class _ShapedFile(_File):
    annotations: Sequence[_ShapedAnnotation] | None = None


def _read[Schema](path: str, schema: type[Schema]) -> Schema:
    content, text = Path(path).read_bytes(), ""
    try:
        text, content = content.decode(json.detect_encoding(content)), b""
        return msgspec.json.decode(text, type=schema, strict=False)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        reason = str(error)
    # These files are one long line, so the place of a syntax error is of little use by itself.
    if place := re.search(r"\(byte (\d+)\)$", reason):
        excerpt = text.encode()[max(int(place[1]) - 100, 0) : int(place[1]) + 20]
        reason += f", near {excerpt.decode(errors='ignore')!r}"
    if reason.endswith("length 4"):  # msgspec does not say where an array is too long
        reason += " in each bbox: x, y, width and height"
    raise ValueError(f"{path} is not a valid COCO annotation file: {reason}")


def _entries(path: str, section: str) -> Any:
    """A second look at the file, for what is too rarely needed to be kept from the first."""
    schema = msgspec.defstruct("Section", [(section, list[msgspec.Raw])])
    return getattr(_read(path, schema), section)


def _refuse_misnamed_annotations(path: str) -> None:
    """A file may have no annotations, as a test set's has none, but not under another key."""
    for key, value in _read(path, dict[str, msgspec.Raw]).items():
        if b'"bbox"' in bytes(value):
            raise ValueError(f"expected the boxes of {path} in `annotations`, got some in {key!r}")


def _category_ids(categories: Sequence[_Category]) -> dict[str, int]:
    """By name, in the order of the ids. Categories that share a name become `name (id)`."""
    rows = sorted((c.id, class_name(c.name), class_name(c.supercategory)) for c in categories)
    uses = Counter(name for _, name, _ in rows)
    # Roboflow adds a category for the whole project, which may be named as one of its members.
    groups = Counter(name for _, name, parent in rows if parent == "none")
    ids: dict[str, int] = {}
    for id_, name, parent in rows:
        member = name == parent and uses[name] == 2 and groups[name] == 1
        unique = name if uses[name] == 1 or member else f"{name} ({id_})"
        ids[unique if unique not in ids else f"{unique} ({id_})"] = id_
    return ids


def _paths(root: str, path: str, images: Sequence[_Image]) -> tuple[Paths, int]:
    """The images' files, and how many of them are not where the annotations say."""
    resolve, first = PathResolver(root), images[0]
    # LVIS 0.5 has the file names of COCO 2014 and the URLs of COCO 2017.
    name, url = first.file_name or "", first.coco_url or ""
    outdated = name.startswith("COCO_") and "2017/" in url and not resolve.exists(name)

    def file_of(place: int, image: _Image) -> str:
        try:
            if image.file_name and not (outdated and image.coco_url):
                return resolve(image.file_name)
            if image.coco_url:
                return resolve(urlsplit(image.coco_url).path)
            raise ValueError("expected a file_name or a coco_url, got neither")
        except ValueError as error:
            raise ValueError(f"{error}, in images[{place}] of {path}") from None

    return Paths(root, starmap(file_of, enumerate(images))), resolve.changed


def _places(path: str, name: str, entries: Sequence[_Image | _Category]) -> dict[Id, int]:
    """Each id's place in its list. 7 and "7" are the same id."""
    places: dict[Id, int] = {}
    for place, entry in enumerate(entries):
        if (first := places.setdefault(str(entry.id), place)) != place:
            raise ValueError(
                f"expected different ids, got {entry.id!r} in both {name}[{first}] and "
                f"{name}[{place}] of {path}"
            )
    return places | {entry.id: place for place, entry in enumerate(entries)}


def _annotation_ids(listed: Sequence[_Annotation]) -> np.ndarray | None:
    """None unless they are all numbers, as 7 and "7" are."""
    try:
        return np.fromiter(map(attrgetter("id"), listed), np.int64, len(listed))
    except (TypeError, ValueError, OverflowError):
        return None


def _is_cvat_mask(entry: _Annotation) -> bool:
    """CVAT sets `iscrowd` to say that a shape is stored as RLE, as all of its brush's are."""
    own = entry.attributes
    return type(own) is _Attributes and own.occluded is not None and not entry.ignore


def _flip_pairs(categories: Sequence[_Category], posed: np.ndarray) -> FlipPairs | None:
    """Known where the names give the same pairs in all of the `posed` categories."""
    found = [pairs_by_name(categories[place].keypoint_names) for place in np.unique(posed)]
    return found[0] if found and found.count(found[0]) == len(found) else None


def _with_shapes(
    path: str, content: _File, objects: Objects, masks: bool, keypoints: bool
) -> Objects:
    listed, describe = content.annotations or [], objects.describe
    if masks:
        outlines = list(map(attrgetter("segmentation"), listed))
        objects = objects._replace(masks=read_masks(outlines, describe))
    if keypoints:
        poses = list(map(attrgetter("keypoints"), listed))
        counts = [len(category.keypoint_names) for category in content.categories]
        points = read_keypoints(poses, objects.classes, counts, describe)
        if not points.shape[1] or (listed and not points.any()):
            raise ValueError(f"expected keypoints, as they are asked for, got none in {path}")
        objects = objects._replace(keypoints=points)
    return objects


def _objects(path: str, content: _File) -> Objects:
    if content.annotations is None:
        _refuse_misnamed_annotations(path)
    listed = content.annotations or []

    def describe(place: int) -> str:
        own_id = msgspec.json.decode(_entries(path, "annotations")[place]).get("id")
        return f"annotations[{place}] (id {own_id!r}) of {path}"

    def find(field: str, name: str) -> np.ndarray:
        places, ids = _places(path, name, getattr(content, name)), map(attrgetter(field), listed)
        found = np.fromiter(map(places.get, ids, repeat(-1)), np.int64, len(listed))
        for place in np.flatnonzero(found < 0).tolist():
            id_ = getattr(listed[place], field)
            found[place] = places.get(str(id_), -1)
            if found[place] < 0:
                raise ValueError(
                    f"expected {field} to be the id of one of the file's {name}, "
                    f"got {id_!r} in {describe(place)}"
                )
        return found

    numbers = chain.from_iterable(map(msgspec.structs.astuple, map(attrgetter("bbox"), listed)))
    edges = np.fromiter(numbers, np.float64, 4 * len(listed)).reshape(-1, 4)
    edges[:, 2:] += edges[:, :2]
    return Objects(
        find("image_id", "images"),
        edges,
        find("category_id", "categories"),
        np.array([entry.iscrowd or entry.ignore for entry in listed], bool),
        {
            place: entry.attributes.rotation
            for place, entry in enumerate(listed)
            if type(entry.attributes) is _Attributes and entry.attributes.rotation
        },
        describe,
        _annotation_ids(listed),
    )


class CocoDetection(DetectionDataset):
    """The images below `root` that a COCO `annotations` file lists, with or without boxes.

    Labels count from 1 in the order of the category ids. `category_ids` maps class names to
    those ids, and `label_to_category` maps labels to them. Where image ids are not integers, a
    target's `image_id` is the image's index in the file. A repeated or unknown image or category id
    is a `ValueError`. Categories that share a name become `name (id)`. Roboflow's grouping category
    keeps its label, and leaves the plain name to the class of that name.

    An image is found by `file_name`, or else by the end of `coco_url`, as in LVIS. A name with a
    leading slash, or from the annotating machine, is matched by its end to one file below `root`.

    CVAT sets `iscrowd` on every mask that it exports. So an annotation with CVAT's `occluded`
    among its `attributes` is a crowd only if it is marked `ignore`. `DetectionDataset` has the
    rules that all formats share.

    Args:
        masks: read each box's `segmentation`: polygons, or compressed or plain RLE.
        keypoints: read each box's `keypoints`.
        flip_pairs: the keypoints that change places in a flip. By default they are found from
            names such as left_eye and right_eye.
        crowds: keep crowds and boxes marked `ignore`. Targets mark both in `iscrowd`.
        class_to_idx: fixes the label of each class name.
        fields, field_types: as for `ImageFolder`.
    """

    flag = "iscrowd"

    def __init__(
        self,
        root: str | os.PathLike[str],
        annotations: str | os.PathLike[str],
        *,
        masks: bool = False,
        keypoints: bool = False,
        flip_pairs: Iterable[Sequence[int]] | None = None,
        crowds: bool = False,
        class_to_idx: Mapping[str, int] | None = None,
        fields: Mapping[str, Any] | None = None,
        field_types: FieldTypes | None = None,
    ) -> None:
        check_local(annotations)
        root, path = check_folder("images", root), os.fspath(annotations)
        content = _read(path, _ShapedFile if masks or keypoints else _File)
        images, objects = content.images, _objects(path, content)
        objects = _with_shapes(path, content, objects, masks, keypoints)
        if objects.keypoints is not None:
            posed = objects.classes[objects.keypoints.any(axis=(1, 2))]
            self.flip_pairs = _flip_pairs(content.categories, posed)
        listed = content.annotations or []
        brushed = [n for n in np.flatnonzero(objects.flags).tolist() if _is_cvat_mask(listed[n])]
        objects.flags[brushed] = False
        self._note(len(brushed), "masks that CVAT marked iscrowd are read as single objects")
        content.annotations = listed = []  # most of the memory
        self.category_ids = _category_ids(content.categories)
        by_id = np.argsort(np.argsort([category.id for category in content.categories]))

        self._set_image_ids([image.id for image in images])
        paths, moved = _paths(root, path, images)
        self._note(moved, f"listed paths were matched to files below {root}")
        super().__init__(
            path,
            paths,
            np.array([(image.height or 0, image.width or 0) for image in images]),
            list(self.category_ids),
            objects._replace(classes=by_id[objects.classes]),
            crowds,
            class_to_idx,
        )
        self._set_flip_pairs(flip_pairs)
        self.set_fields(fields, field_types)

    def describe(self, index: int) -> str:
        own_id = self.listed_id(int(self.image_ids[index]))
        return f"{self.paths[index]} (image {own_id!r} of {self.source})"
