"""Opens the data that a command line names, for `check` and `preview`."""

import argparse
import importlib
import inspect
import os
import re
import sys
from collections.abc import Mapping, Sized
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from dali_mix.data.adapt import as_dataset
from dali_mix.data.base import BaseDataset
from dali_mix.data.folder import ImageFolder, find_images, is_clutter, list_folder
from dali_mix.data.image_list import ImageList
from dali_mix.data.parquet import ParquetShards
from dali_mix.data.tar import TarShards
from dali_mix.data.urls import is_url, public_name
from dali_mix.detection import CocoDetection, VOCDetection, YoloDetection
from dali_mix.detection.data import DetectionDataset, as_detection
from dali_mix.detection.yolo import images_in
from dali_mix.detection.yolo_config import YoloConfig, find_config
from dali_mix.errors import NoLabelsError
from dali_mix.segmentation.adapt import as_segmentation
from dali_mix.segmentation.data import SegmentationDataset, SegmentationFolder

_SHARD = re.compile(r"\.(tar(\.\w+)?|tgz)$|[*{]", re.IGNORECASE)
_PYTHON_OBJECT = re.compile(r"[\w.]+:[\w.]+")
_ROBOFLOW_FILE = "_annotations.coco.json"
_KINDS_OF_DATA = """\
`DATA` is read as a loader would read it, and its path tells its kind:

- `ImageFolder`: a folder of class folders, or a flat one.
- `ImageList.from_csv`: a list file, or the URL of a `.csv`, `.tsv` or `.txt` file.
- `ParquetShards`: `.parquet` files, a pattern of them, or a folder with them and no images.
- `TarShards`: likewise for tar files, and any other URL.
- `CocoDetection`: a `.json` file, or a folder with `--annotations FILE` or with Roboflow's
  `_annotations.coco.json`.
- `YoloDetection`: a `.yaml` file, or a folder with `data.yaml` and `labels`.
- `VOCDetection`: a folder with `JPEGImages` and `Annotations`, with XML files beside their images,
  or with `--annotations FOLDER`.
- `SegmentationFolder`: a folder with `--masks FOLDER`, or one that holds `images` and `masks`.
- `MODULE:NAME`, such as `my_data:train`: any data set in Python, or a function that returns one.
  The module is imported from the current folder, which runs its code. Wrap your own images and
  masks in `dm.MapSegmentation`.

Each option is the argument of that name of the data set or the loader; one that the data set lacks
is an error. A column that is a number is a position, from 0.
"""


def _column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _pair(text: str) -> tuple[int, int]:
    first, second = text.split(",")
    return int(first), int(second)


def _mapping_entry(text: str) -> tuple[Any, int]:
    key, id_ = text.split("=")
    if "," in key:
        return tuple(map(int, key.split(","))), int(id_)
    return int(key) if key.lstrip("-").isdecimal() else key, int(id_)


_SWITCH = {"action": "store_const", "const": True}
_COLUMNS = {"nargs": "+", "type": _column, "metavar": "COLUMN"}
# Each is the data sets' argument of the same name.
_OPTIONS: dict[str, dict[str, Any]] = {
    "root": {"help": "where the paths of a list, COCO or YOLO file start (default: its folder)"},
    "path": {"type": _column, "metavar": "COLUMN", "help": "a list's paths, by name or position"},
    "label": {**_COLUMNS, "help": "a list's labels, or their extension in shards"},
    "label_separator": {"metavar": "TEXT", "help": "between the classes of a multi-label cell"},
    "values": {**_COLUMNS, "help": "regression targets, in place of labels"},
    "fields": {**_COLUMNS, "help": "further columns to read"},
    "encoding": {"help": "of a list file"},
    "image": {"metavar": "EXTENSION", "help": "where a shard's samples have several images"},
    "dotted_keys": {
        "action": argparse.BooleanOptionalAction,
        "help": "whether a shard's keys run to the last dot of a name",
    },
    "classes": {"nargs": "+", "metavar": "NAME", "help": "the classes, in order"},
    "annotations": {"metavar": "PATH", "help": "a COCO JSON file, or a folder of VOC XML files"},
    "split": {"help": "YOLO's or a list file's, such as val; or the path of a list of images"},
    "masks": {
        "nargs": "?",
        "const": True,
        "metavar": "FOLDER",
        "help": "read COCO's or YOLO's masks; with a folder, the images' masks of class ids",
    },
    "keypoints": {**_SWITCH, "help": "read COCO's or YOLO's keypoints"},
    "flip_pairs": {"nargs": "*", "type": _pair, "metavar": "A,B", "help": "keypoints that swap"},
    "mapping": {
        "nargs": "+",
        "type": _mapping_entry,
        "metavar": "VALUE=ID",
        "help": "the class id of each value or colour in masks, such as 255=1 or 128,0,0=2",
    },
    "default": {"type": int, "metavar": "ID", "help": "of what --mapping does not list"},
    "suffixes": {"nargs": 2, "metavar": ("IMAGE", "MASK"), "help": "what their names end in"},
    "crowds": {**_SWITCH, "help": "keep COCO's crowds"},
    "difficult": {**_SWITCH, "help": "keep VOC's difficult objects"},
}
_OF_IMAGES = {"root", "path", "encoding", "image", "dotted_keys", "split"}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_data_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "data",
        nargs="+" if required else "*",
        metavar="DATA",
        help="a folder, a list file, a COCO or YOLO file, shards, or MODULE:NAME in Python",
    )
    parser.set_defaults(reword=with_flags)
    add = parser.add_argument_group("reading the data", _KINDS_OF_DATA).add_argument
    for name, settings in _OPTIONS.items():
        add(_flag(name), **settings)
    add("--ignore-index", type=int, default=255, metavar="ID", help="in masks (default: 255)")
    add("--unlabeled", action="store_true", help="read the images alone, despite their labels")
    add("--value-range", nargs=2, type=float, metavar=("LOW", "HIGH"), help="of deep images")
    add(
        "--background",
        nargs="+",
        metavar="LEVEL",
        help="behind transparent pixels: a grey level, R G B, or none (default: 255)",
    )


def pixel_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    """The loaders' `value_range` and `background`, where they are given."""
    given: dict[str, Any] = {}
    if arguments.value_range:
        given["value_range"] = tuple(arguments.value_range)
    if texts := arguments.background:
        levels = tuple(int(text) if text.isdecimal() else text for text in texts)
        given["background"] = None if levels in (("none",), ("None",)) else levels
    return given


def with_flags(message: str) -> str:
    """The library's advice, with the options that stand for the arguments that it names."""
    flags = {f"{name}=": _flag(name) for name in (*_OPTIONS, "value_range", "background")}
    flags |= {"flip_pairs": "--flip-pairs", "ignore_index": "--ignore-index"}
    flags |= {"labeled=False": "--unlabeled", "class_to_idx": "--classes"}
    named = {flag: 0 for argument, flag in flags.items() if re.search(rf"\b{argument}", message)}
    return f"{message} (on the command line: {', '.join(named)})" if named else message


def _is_voc(folder: Path) -> bool:
    if (folder / "JPEGImages").is_dir() and (folder / "Annotations").is_dir():
        return True
    stems = {name[:-4] for name in os.listdir(folder) if name.lower().endswith(".xml")}
    return bool(stems) and any(Path(name).stem in stems for name in list_folder(str(folder))[1])


def _holds_shards(folder: Path, suffix: str) -> bool:
    """Class folders often lie beside the archive that they came from, and then they count."""
    names = (name for name in os.listdir(folder) if not is_clutter(name))
    return any(name.lower().endswith(suffix) for name in names) and not find_images(str(folder))


def _yolo_config(folder: Path) -> str | None:
    has_labels = (folder / "labels").is_dir() or any(folder.glob("*/labels"))
    return find_config(folder) if has_labels else None


def _innermost(data: Any) -> Any:
    if isinstance(data, Subset):
        return _innermost(data.dataset)
    return _innermost(data.datasets[0]) if isinstance(data, ConcatDataset) else data


def _gives_boxes(data: Any) -> bool:
    """Whether a user's own data set has targets like torchvision's."""
    if isinstance(data, BaseDataset):
        return isinstance(data, DetectionDataset)
    try:
        _, target = data[0]
    except Exception:  # its own kind of data set says what is wrong
        return False
    return isinstance(target, Mapping) and "boxes" in target


def _from_python(name: str) -> BaseDataset:
    """The data set that `module:name` is, or that it returns."""
    sys.path.insert(0, os.getcwd())
    module, _, attribute = name.partition(":")
    found = importlib.import_module(module)
    try:
        data = attrgetter(attribute)(found)
    except AttributeError as error:
        raise ValueError(f"expected a data set at {name}, but {error}") from None
    is_factory = inspect.isclass(data) or (callable(data) and not isinstance(data, Sized))
    data = data() if is_factory else data
    if isinstance(_innermost(data), SegmentationDataset):
        return as_segmentation(data)
    return as_detection(data) if _gives_boxes(_innermost(data)) else as_dataset(data)


def _reader(data: list[str], options: dict[str, Any]) -> tuple[str, partial[Any]]:
    """What kind of data it is, and what opens it. Takes the options that it uses."""
    path = Path(data[0])
    if len(data) == 1 and _PYTHON_OBJECT.fullmatch(data[0]) and not path.exists():
        return "a data set in Python", partial(_from_python, data[0])
    if path.suffix.lower() == ".json" and len(data) == 1:
        return "a COCO file", partial(CocoDetection, options.pop("root", path.parent), data[0])
    if all(public_name(name).lower().endswith(".parquet") for name in data):
        return "Parquet shards", partial(ParquetShards, data)
    if is_url(data[0]):
        if len(data) == 1 and public_name(data[0]).lower().endswith((".csv", ".tsv", ".txt")):
            return "a list file", partial(ImageList.from_csv, data[0])
        return "tar shards", partial(TarShards, data)
    if path.suffix.lower() in (".yaml", ".yml") and len(data) == 1:
        return "YOLO files", partial(YoloDetection, path)
    if len(data) > 1 or (
        not path.is_dir() and _SHARD.search(path.name if path.exists() else data[0])
    ):
        return "tar shards", partial(TarShards, data)
    if path.is_file():
        return "a list file", partial(ImageList.from_csv, path)
    if not path.is_dir():
        raise FileNotFoundError(f"expected a folder or a file of data, but {path} does not exist")
    if isinstance(options.get("masks"), str):
        return "folders of images and masks", partial(
            SegmentationFolder, path, options.pop("masks")
        )
    annotations = options.pop("annotations", None)
    if annotations is None and (config := _yolo_config(path)):
        return "YOLO files", partial(YoloDetection, config)
    if annotations is None and (path / "images").is_dir() and (path / "masks").is_dir():
        options.pop("masks", None)
        reader = partial(SegmentationFolder, path / "images", path / "masks")
        return "folders of images and masks", reader
    if annotations is None and (path / _ROBOFLOW_FILE).is_file():
        annotations = path / _ROBOFLOW_FILE
    if annotations and not os.path.isdir(annotations):
        if Path(annotations).suffix.lower() == ".xml":
            raise ValueError(f"expected --annotations to be a folder of XML, got {annotations}")
        return "a COCO file", partial(CocoDetection, path, annotations)
    if annotations or "split" in options or _is_voc(path):
        return "VOC files", partial(VOCDetection, path, annotations)
    if _holds_shards(path, ".tar"):
        return "tar shards", partial(TarShards, path)
    if _holds_shards(path, ".parquet"):
        return "Parquet shards", partial(ParquetShards, path)
    return "a folder of images", partial(ImageFolder, path)


class DataSource:
    """The data that a command line names. Options that do not fit its kind are an error."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        options = {n: value for n in _OPTIONS if (value := getattr(arguments, n)) is not None}
        for name in options.keys() & {"label", "values"}:
            options[name] = options[name][0] if len(options[name]) == 1 else options[name]
        if "mapping" in options:
            entries, options["mapping"] = options["mapping"], dict(options["mapping"])
            if len(entries) > len(options["mapping"]):
                raise ValueError(f"expected each value once in --mapping, got {entries}")
        self.kind, self._reader = _reader(arguments.data, options)
        if isinstance(options.get("masks"), str):
            raise ValueError(f"expected --masks without a folder for {self.kind}")
        self._ignore_index = arguments.ignore_index
        self._options, self._unlabeled = options, arguments.unlabeled
        self._has_boxes = self._reader.func in (CocoDetection, VOCDetection, YoloDetection)
        known = inspect.signature(self._reader).parameters
        if "classes" in options and "class_to_idx" in known and "classes" not in known:
            first = int(self._has_boxes)  # after the background
            options["class_to_idx"] = {c: n for n, c in enumerate(options.pop("classes"), first)}
        if unknown := [name for name in options if name not in known]:
            raise ValueError(f"expected options for {self.kind}, got {_flag(unknown[0])}")

    def open(self) -> BaseDataset:
        """As a loader would get it. Data that has no labels at all needs no `--unlabeled`."""
        if not self._unlabeled:
            try:
                data = self._reader(**self._options)
                has_masks = isinstance(data, SegmentationDataset)
                return as_segmentation(data, self._ignore_index) if has_masks else data
            except NoLabelsError:
                if self._options.keys() - _OF_IMAGES:
                    raise
        return self.open_images()

    def open_images(self) -> BaseDataset:
        """Without labels, boxes or masks."""
        if self._reader.func is _from_python:
            raise ValueError(f"expected options for {self.kind}, got --unlabeled")
        if self._reader.func is YoloDetection:
            config = YoloConfig(os.fspath(self._reader.args[0]))
            split, root = self._options.get("split", "train"), self._options.get("root")
            return ImageList(images_in(*config.sources(split, root)))
        if self._has_boxes or self._reader.func is SegmentationFolder:
            folder = Path(self._reader.args[0])
            of_voc = folder / "JPEGImages"
            return ImageFolder(of_voc if of_voc.is_dir() else folder, labeled=False)
        options = {name: self._options[name] for name in self._options.keys() & _OF_IMAGES}
        return self._reader(labeled=False, **options)
