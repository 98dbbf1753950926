"""One XML file of Pascal VOC's format (Everingham et al., 2010)."""

import json
import re
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from dali_mix.core import checks
from dali_mix.detection.objects import class_name

_TRUTHS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*\sencoding\s*=\s*["']([\w.-]+)""")
_EDGES = ("xmin", "ymin", "xmax", "ymax")


class VOCObject(NamedTuple):
    name: str
    edges: list[float]
    difficult: bool
    rotation: float


class VOCFile(NamedTuple):
    image: str
    """Its `filename`, without any folder."""
    folders: str
    """Its `folder`, `path` and `filename`, joined by slashes."""
    size: list[int]
    """The height and width, with 0 for what it does not state."""
    objects: list[VOCObject]


def _text(parent: Element, tag: str, where: str) -> str:
    found = parent.findall(tag)
    if len(found) > 1 and len({(element.text or "").strip() for element in found}) > 1:
        raise ValueError(f"expected one {tag} in {where}, got {len(found)} that differ")
    return (found[0].text or "").strip() if found else ""


def _number(text: str, name: str, where: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"expected {name} of {where} to be a number, got {text!r}") from None


def _truth(element: Element, tag: str, where: str) -> bool:
    text = _text(element, tag, where).lower()
    if text not in _TRUTHS:
        checks.one_of(f"{tag} of {where}", text, _TRUTHS)
    return _TRUTHS[text]


def _rotation(element: Element, where: str) -> float:
    """CVAT keeps a box's angle among its attributes."""
    for attribute in element.iter("attribute"):
        if _text(attribute, "name", where) == "rotation":
            return _number(_text(attribute, "value", where) or "0", "rotation", where)
    return 0


def _object(element: Element, where: str) -> VOCObject:
    if not (name := class_name(_text(element, "name", where))):
        raise ValueError(f"expected {where} to have a name, got none")
    if len(boxes := element.findall("bndbox")) != 1:
        raise ValueError(f"expected {where} to have one bndbox, got {len(boxes)}")
    left, top, right, bottom = (_number(_text(boxes[0], e, where), e, where) for e in _EDGES)
    difficult = _truth(element, "difficult", where) | _truth(element, "ignore", where)
    # VOC counts pixels from 1, and includes the last.
    return VOCObject(name, [left - 1, top - 1, right, bottom], difficult, _rotation(element, where))


def _side(root: Element, side: str) -> int:
    size, name = root.find("size"), f"size/{side}"
    text = "" if size is None else _text(size, side, "size")
    return int(checks.number(name, _number(text or "0", name, "the image"), 0, 2**31))


def _parse(content: bytes) -> Element:
    # Expat itself knows no encoding of several bytes but Unicode's.
    declared = _DECLARED_ENCODING.match(content)
    text = content.decode(declared[1].decode() if declared else json.detect_encoding(content))
    if "<!ENTITY" in text:  # they can read other files, or expand to gigabytes
        raise ValueError("expected XML that declares no entities, got some")
    root = ElementTree.fromstring(text)
    for element in root.iter():  # tools differ: <Difficult>, or a namespace
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def read_voc_file(path: str) -> VOCFile:
    try:
        root = _parse(Path(path).read_bytes())
        checks.one_of("the outermost element", root.tag, ("annotation",))
        objects = [_object(o, f"object {n}") for n, o in enumerate(root.iter("object"), 1)]
        of_parts = sum(len(part.findall("bndbox")) for part in root.iter("part"))
        if extra := len(list(root.iter("bndbox"))) - len(objects) - of_parts:
            raise ValueError(f"expected each bndbox inside an object or a part, got {extra} not")
        image = _text(root, "filename", "the file").replace("\\", "/")
        folders = (root.findtext(tag, "").strip() for tag in ("folder", "path"))
        return VOCFile(
            image.rpartition("/")[2],
            "/".join([*folders, image]).replace("\\", "/"),
            [_side(root, "height"), _side(root, "width")],
            objects,
        )
    except (ValueError, LookupError, ElementTree.ParseError) as error:
        raise ValueError(f"{path} is not a valid VOC annotation file: {error}") from None
