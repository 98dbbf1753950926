"""Write a sheet of augmented images with their mixed labels, boxes, masks or keypoints.

The sheet is one training batch, with small images magnified. Under each image are its classes and
their weights before smoothing, its blended regression values, or its mask's classes with their
shares. Masks are shaded and outlined, and ignored pixels stay plain. Each keypoint has its own
colour, and is a ring if it is hidden. The labels are also printed, since small boxes go unnamed
and the sheet's font has only Latin letters.

A recipe with several views gives each sample a row. `--size` is then the largest view's, and
`--crop` and `--augment` do not apply.
"""

import argparse
import inspect
import io
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

import dali_mix as dm
from dali_mix import recipes
from dali_mix.cli.data_options import DataSource, add_data_arguments, pixel_arguments
from dali_mix.cli.expressions import parse
from dali_mix.cli.sheet import Tile, boxed_tiles, captions_of, draw_sheet, masked_tiles, to_pictures
from dali_mix.core import checks
from dali_mix.core.files import write_atomically
from dali_mix.core.output_format import IMAGENET_MEAN, IMAGENET_STD
from dali_mix.data.base import BaseDataset
from dali_mix.detection import DetectionDataset, DetectionLoader
from dali_mix.engine.base_loader import BaseLoader
from dali_mix.engine.options import LoaderOptions
from dali_mix.errors import printable
from dali_mix.methods.crops import Crop
from dali_mix.segmentation.data import SegmentationDataset

# Mixes are drawn for each sample, so that one sheet shows many.
CLASSIFICATION = (
    "RandAugment, OneOf(MixUp(0.8, mode='sample'), CutMix(mode='sample')), RandomErasing(p=0.25)"
)
DETECTION = "PhotometricDistort, Expand, IoUCrop"
SEGMENTATION = "ColorJitter, CutMix(mode='sample', p=0.5)"
_DETECTION_SIZE = 300
_COUNT, _COUNT_WITH_VIEWS = 16, 4
_MAX_IMAGES, _MAX_PIXELS = 1024, 2**26
_SIGNATURE = "dali-mix preview"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_data_arguments(parser)
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("preview.png"),
        metavar="FILE",
        help="a PNG outside the data; it replaces only an earlier sheet (default: %(default)s)",
    )
    add(
        "--augment",
        nargs="*",
        action="extend",
        metavar="METHOD",
        help=f"methods as in Python, which are parsed and never run; none for the crop alone "
        f"(default: {CLASSIFICATION}; with boxes: {DETECTION}; with class masks: {SEGMENTATION})",
    )
    add("--recipe", metavar="NAME", help=f"start from one of {', '.join(recipes.names())}")
    add("--crop", help="such as 'RandomCrop(32, padding=4)' (default: RandomResizedCrop)")
    add(
        "--size",
        type=int,
        help=f"each image's side (default: 224; with boxes or masks: {_DETECTION_SIZE})",
    )
    add("--count", type=int, help=f"samples (default: {_COUNT}; with views: {_COUNT_WITH_VIEWS})")
    add("--seed", type=int, default=0, help="another gives other images (default: %(default)s)")
    add("--epoch", type=int, default=0, help="for schedules (default: %(default)s)")
    add("--device", help="cpu or cuda:N (default: a GPU if there is one)")


def _is_sheet(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            return picture.info.get("Software") == _SIGNATURE
    except OSError:
        return False


def _check_output(output: Path, data: Sequence[str]) -> None:
    if output.suffix.lower() != ".png":
        raise ValueError(f"expected --output to end in .png, got {output}")
    for folder in data:
        if output.resolve().is_relative_to(Path(folder).resolve()):
            raise ValueError(
                f"expected --output to lie outside {folder}, where it would join the data, "
                f"got {output}"
            )
    if not output.parent.is_dir():
        raise FileNotFoundError(f"expected a folder for --output, but {output.parent} is not one")
    if output.exists() and not (output.is_file() and _is_sheet(output)):
        raise ValueError(
            f"expected --output to be new or an earlier sheet, but {output} is neither"
        )


def _methods(texts: Sequence[str] | None, default: Sequence[Any]) -> list[Any]:
    return list(default) if texts is None else [item for text in texts for item in parse(text)]


def _batch_size(count: int, samples: int, size: Sequence[int], views: int = 1) -> int:
    count = min(checks.integer("--count", count, 1, _MAX_IMAGES), samples)
    if count * views * math.prod(size) > _MAX_PIXELS:
        raise ValueError(
            f"expected a sheet of at most {_MAX_PIXELS:,} pixels, "
            f"got {count * views} images of {size[0]}×{size[1]}"
        )
    return count


def _first_batch(loader: BaseLoader[Any, Any], epoch: int) -> tuple[Any, Any]:
    with loader:
        loader.set_epoch(epoch)
        return next(iter(loader))


def _loader_options(arguments: argparse.Namespace) -> dict[str, Any]:
    one_batch = dm.Decoder(pipelines=1, prefetch=1)
    options = {"seed": arguments.seed, "device": arguments.device, "decoder": one_batch}
    return options | pixel_arguments(arguments)


def _one_view(arguments: argparse.Namespace, recipe: dict[str, Any]) -> dict[str, Any]:
    crop = recipe.get("crop", dm.RandomResizedCrop())
    if arguments.crop:
        crop, *more = parse(arguments.crop) or [None]
        if more or not isinstance(crop, Crop):
            raise ValueError(f"expected --crop to be such as 'Resize(224)', got {arguments.crop!r}")
    return {
        "crop": crop if arguments.size is None else replace(crop, size=arguments.size),
        "augment": _methods(arguments.augment, recipe.get("augment", parse(CLASSIFICATION))),
    }


def _sized_views(arguments: argparse.Namespace, recipe: dict[str, Any]) -> list[Any]:
    """Each with a crop of its own. `--size` is the largest's, and the others keep their ratio."""
    if arguments.crop or arguments.augment is not None:
        raise ValueError(
            f"expected no --crop or --augment with {arguments.recipe}, whose views have their own"
        )
    views = [replace(view, crop=view.crop or recipe["crop"]) for view in recipe["views"]]
    if arguments.size is None:
        return views
    scale = checks.integer("--size", arguments.size, 1) / max(max(v.crop.shape) for v in views)
    return [
        replace(view, crop=replace(view.crop, size=math.ceil(scale * max(view.crop.shape))))
        for view in views
    ]


def _labeled_tiles(data: BaseDataset, arguments: argparse.Namespace) -> tuple[list[Tile], int]:
    """The tiles, and how many views each sample has. Its views are side by side."""
    settings: dict[str, Any] = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    settings |= _recipe_for(dm.Loader, "whole images", arguments.recipe)
    if "views" in settings:
        settings["views"] = _sized_views(arguments, settings)
        settings.pop("crop", None)
        shapes = [view.crop.shape for view in settings["views"] for _ in range(view.count)]
    else:
        settings |= _one_view(arguments, settings)
        shapes = [settings["crop"].shape]
    usual = _COUNT if len(shapes) == 1 else _COUNT_WITH_VIEWS
    wanted = usual if arguments.count is None else arguments.count
    count = _batch_size(wanted, len(data), max(shapes), len(shapes))
    settings["repeats"] = min(settings.get("repeats", 1), count)
    settings |= {"label_smoothing": 0, "targets": "pair"}  # captions show the mix alone
    settings["multi_label"] = data.labels.ndim == 2 and not data.regression
    loader = dm.Loader(data, count, **settings, **_loader_options(arguments))
    images, pairs = _first_batch(loader, arguments.epoch)
    pictures = [
        picture
        for batch in (images if isinstance(images, list) else [images])
        for picture in to_pictures(batch, settings["mean"], settings["std"])
    ]
    captions = captions_of(pairs, data)
    if len(shapes) == 1:  # further splits of a batch repeat its captions
        return [Tile(picture, captions[n % count]) for n, picture in enumerate(pictures)], 1
    return [
        Tile(picture, () if view else captions[sample])
        for sample in range(count)
        for view, picture in enumerate(pictures[sample::count])
    ], len(shapes)


def _recipe_for(loader: type, what: str, name: str | None) -> dict[str, Any]:
    recipe = dict(recipes.get(name)) if name else {}
    if unknown := recipe.keys() - {
        *inspect.signature(loader).parameters,
        *LoaderOptions.__annotations__,
    }:
        raise ValueError(f"expected a recipe for {what}, got {name}, which sets {min(unknown)}")
    return recipe


def _count(arguments: argparse.Namespace, data: BaseDataset, size: Any) -> int:
    count = _COUNT if arguments.count is None else arguments.count
    return _batch_size(count, len(data), checks.integer_pair("--size", size, 1))


def _detection_tiles(data: DetectionDataset, arguments: argparse.Namespace) -> list[Tile]:
    if arguments.crop:
        raise ValueError("expected --augment and --size for boxes, got --crop")
    settings: dict[str, Any] = {"size": _DETECTION_SIZE, "augment": parse(DETECTION)}
    settings |= _recipe_for(DetectionLoader, "boxes", arguments.recipe)
    settings |= {} if arguments.size is None else {"size": arguments.size}
    settings |= {"mean": 0, "std": 1, "targets": "list", "mask_format": "ids"}
    settings["augment"] = _methods(arguments.augment, settings["augment"])
    count = _count(arguments, data, settings["size"])
    loader = DetectionLoader(data, count, **settings, **_loader_options(arguments))
    images, targets = _first_batch(loader, arguments.epoch)
    return boxed_tiles(to_pictures(images, mean=0, std=1), targets, data.classes)


def _segmentation_tiles(data: SegmentationDataset, arguments: argparse.Namespace) -> list[Tile]:
    settings: dict[str, Any] = {
        "crop": dm.RandomResizedCrop(_DETECTION_SIZE),
        "augment": parse(SEGMENTATION),
    }
    settings |= _recipe_for(dm.SegmentationLoader, "masks", arguments.recipe)
    settings |= _one_view(arguments, settings)
    settings |= {"mean": IMAGENET_MEAN, "std": IMAGENET_STD, "ignore_index": data.ignore_index}
    count = _count(arguments, data, settings["crop"].shape)
    loader = dm.SegmentationLoader(data, count, **settings, **_loader_options(arguments))
    images, masks = _first_batch(loader, arguments.epoch)
    pictures = to_pictures(images, IMAGENET_MEAN, IMAGENET_STD)
    return masked_tiles(pictures, masks, data.classes, data.ignore_index)


def run(arguments: argparse.Namespace) -> int:
    masks = [arguments.masks] if isinstance(arguments.masks, str) else []
    _check_output(arguments.output, [*arguments.data, *masks])
    data = DataSource(arguments).open()
    if isinstance(data, DetectionDataset):
        tiles, views = _detection_tiles(data, arguments), 1
    elif isinstance(data, SegmentationDataset):
        tiles, views = _segmentation_tiles(data, arguments), 1
    else:
        tiles, views = _labeled_tiles(data, arguments)
    signature = PngImagePlugin.PngInfo()
    signature.add_text("Software", _SIGNATURE)
    draw_sheet(tiles, views if views > 1 else None).save(
        content := io.BytesIO(), "PNG", pnginfo=signature
    )
    write_atomically(arguments.output, content.getvalue())
    # The sheet's font has only Latin letters, and its captions may be cut short.
    for number, tile in enumerate(tiles, 1):
        if labels := [*tile.caption, *(box.text for box in tile.boxes)]:
            print(f"{number:3}  {printable(', '.join(labels))}")
    print(f"Wrote {len(tiles)} images to {printable(str(arguments.output))}")
    return 0
