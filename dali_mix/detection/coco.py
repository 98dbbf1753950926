"""COCO's JSON format (Lin et al., 2014)."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from dali_mix.data.paths import Paths
from dali_mix.detection.data import DetectionDataset, Objects, check_folder, class_name

Id = int | str
_Side = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


# Fields that are not named here, the outlines above all, are passed over without being built.
class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: Annotated[str, msgspec.Meta(min_length=1)]
    height: _Side
    width: _Side


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    iscrowd: Annotated[float, msgspec.Meta(ge=0, le=1)] | bool | None = False
    id: Any = None


class _Category(msgspec.Struct, gc=False):
    id: int
    name: str | int


class _File(msgspec.Struct):
    images: Annotated[list[_Image], msgspec.Meta(min_length=1)]
    categories: list[_Category]
    annotations: list[_Annotation] = []


def _read(path: str) -> _File:
    content, text = Path(path).read_bytes(), ""
    try:
        text, content = content.decode(json.detect_encoding(content)), b""
        return msgspec.json.decode(text, type=_File, strict=False)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        reason = str(error)
    # These files are one long line, so the place of a syntax error is of little use by itself.
    if place := re.search(r"\(byte (\d+)\)$", reason):
        excerpt = text.encode()[max(int(place[1]) - 100, 0) : int(place[1]) + 20]
        reason += f", near {excerpt.decode(errors='ignore')!r}"
    raise ValueError(f"{path} is not a valid COCO annotation file: {reason}")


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


def _objects(path: str, content: _File) -> Objects:
    listed = content.annotations

    def describe(place: int) -> str:
        return f"annotations[{place}] (id {listed[place].id!r}) of {path}"

    def find(field: str, ids: list[Id], name: str) -> np.ndarray:
        places = _places(path, name, getattr(content, name))
        found = [places.get(id_, -1) for id_ in ids]
        for place in np.flatnonzero(np.array(found) < 0).tolist():
            found[place] = places.get(str(ids[place]), -1)
            if found[place] < 0:
                raise ValueError(
                    f"expected {field} to be the id of one of the file's {name}, "
                    f"got {ids[place]!r} in {describe(place)}"
                )
        return np.array(found, np.int64)

    numbers = chain.from_iterable([entry.bbox for entry in listed])
    edges = np.fromiter(numbers, np.float64, 4 * len(listed)).reshape(-1, 4)
    edges[:, 2:] += edges[:, :2]
    return Objects(
        find("image_id", [entry.image_id for entry in listed], "images"),
        edges,
        find("category_id", [entry.category_id for entry in listed], "categories"),
        np.array([entry.iscrowd for entry in listed], bool),
        describe,
    )


class CocoDetection(DetectionDataset):
    """The images below `root` that a COCO `annotations` file lists, with or without boxes.

    Labels count from 1 in the order of the category ids. `category_ids` maps class names to
    those ids, and `label_to_category` maps labels to them. Where image ids are not integers, a
    target's `image_id` is the image's place in the file.

    Args:
        crowds: keep the boxes around crowds, which targets mark in `iscrowd`.
        class_to_idx: fixes the label of each class name.
    """

    flag = "iscrowd"

    def __init__(
        self,
        root: str | os.PathLike[str],
        annotations: str | os.PathLike[str],
        *,
        crowds: bool = False,
        class_to_idx: Mapping[str, int] | None = None,
    ) -> None:
        root, path = check_folder("images", root), os.fspath(annotations)
        content = _read(path)
        images, objects = content.images, _objects(path, content)

        listed = sorted((category.id, class_name(category.name)) for category in content.categories)
        uses = Counter(name for _, name in listed)
        self.category_ids = {
            name if uses[name] == 1 else f"{name} ({id_})": id_ for id_, name in listed
        }
        by_id = np.argsort(np.argsort([category.id for category in content.categories]))

        own_ids = [image.id for image in images]
        numbered = all(isinstance(id_, int) and abs(id_) < 2**63 for id_ in own_ids)
        self.image_ids = np.array(own_ids if numbered else range(len(images)), np.int64)
        self._other_ids = None if numbered else own_ids
        super().__init__(
            path,
            Paths(root, (image.file_name.replace("\\", "/") for image in images)),
            np.array([(image.height, image.width) for image in images]),
            list(self.category_ids),
            objects._replace(classes=by_id[objects.classes]),
            crowds,
            class_to_idx,
        )

    @property
    def label_to_category(self) -> dict[int, int]:
        labels, ids = self.class_to_idx, reversed(self.category_ids.items())
        return dict(sorted({labels[name]: id_ for name, id_ in ids if labels.get(name)}.items()))

    def listed_id(self, image_id: int) -> Id:
        return self._other_ids[image_id] if self._other_ids else image_id

    def describe(self, index: int) -> str:
        own_id = self.listed_id(int(self.image_ids[index]))
        return f"{self.paths[index]} (image {own_id!r} of {self.source})"
