"""Draws docs/batch.jpg and docs/gallery/ from the code in the docs: python scripts/gallery.py

It needs scikit-image, which ships the photographs.
"""

import json
import re
import tempfile
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import dali_mix as dm
from dali_mix.cli.expressions import parse
from dali_mix.cli.sheet import Tile, boxed_tiles, captions_of, draw_sheet, to_pictures
from dali_mix.core.output_format import IMAGENET_MEAN, IMAGENET_STD
from dali_mix.methods.crops import Crop

PAGE = Path(__file__).parents[1] / "docs" / "gallery.md"
README = PAGE.parents[1] / "README.md"
SIZE, SHRINK, COUNT = 128, 2, 6
README_SIZE, README_SEED = 160, 4
BATCH: dict[str, Any] = {"repeats": 2, "shuffle": False, "flip": 0, "device": "cpu", "seed": 4}
# Model-labelled, as (x, y, width, height) in scikit-image's photographs.
BOXES = {
    "cat": [("eye", (134, 84, 74, 62)), ("eye", (292, 106, 54, 54)), ("nose", (230, 220, 66, 48))],
    "coffee": [("cup", (172, 18, 238, 290)), ("spoon", (326, 66, 98, 260))],
    "rocket": [("rocket", (304, 124, 36, 286))],
}


def pictures_on_page() -> dict[str, str]:
    """Each picture's file, and the code that it shows."""
    found = re.findall(r"(?m)^`(.+)`\n\n!\[.*\]\((.+)\)$", PAGE.read_text(encoding="utf-8"))
    return {file: code for code, file in found}


def ellipse_in(box: list[float]) -> list[float]:
    angles = np.linspace(0, 2 * np.pi, 32)
    shares = (1 + np.stack([np.cos(angles), np.sin(angles)], axis=1)) / 2
    return list((box[:2] + shares * box[2:]).ravel().tolist())


def write_photographs(root: Path) -> None:
    """A class folder for each photograph, and boxes.json."""
    from skimage import data

    names = sorted({name for boxes in BOXES.values() for name, _ in boxes})
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, (photograph, boxes) in enumerate(BOXES.items()):
        picture = Image.fromarray(getattr(data, photograph)()).reduce(SHRINK)
        (root / photograph).mkdir()
        picture.save(root / (file := f"{photograph}/image.png"))
        size = {"width": picture.width, "height": picture.height}
        images.append({"id": number, "file_name": file, **size})
        for name, box in boxes:
            ids = {"id": len(annotations), "image_id": number, "category_id": names.index(name)}
            bbox = [side / SHRINK for side in box]
            annotations.append({"bbox": bbox, "segmentation": [ellipse_in(bbox)], **ids})
    categories = [{"id": number, "name": name} for number, name in enumerate(names)]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (root / "boxes.json").write_text(json.dumps(coco))


def classification_tiles(root: Path, items: list[Any]) -> list[Tile]:
    whole = dm.CenterCrop(SIZE, crop_pct=1)
    crop, methods = (items[0], items[1:]) if isinstance(items[0], Crop) else (whole, items)
    with dm.Loader(root, COUNT, crop=crop, augment=methods, targets="pair", **BATCH) as loader:
        images, pairs = next(iter(loader))
    pictures = to_pictures(images, IMAGENET_MEAN, IMAGENET_STD)
    if (pairs[0] == pairs[1]).all():
        return [Tile(picture) for picture in pictures]
    return list(map(Tile, pictures, cycle(captions_of(pairs, loader.dataset))))


def detection_tiles(root: Path, methods: list[Any]) -> list[Tile]:
    data = dm.CocoDetection(root, root / "boxes.json", masks=dm.CopyPaste() in methods)
    with dm.DetectionLoader(
        data, COUNT, size=2 * SIZE, augment=methods, mask_format="ids", **BATCH
    ) as loader:
        images, targets = next(iter(loader))
    return boxed_tiles(to_pictures(images, mean=0, std=1), targets, data.classes)


def readme_tiles(root: Path) -> list[Tile]:
    """A training batch with the README's methods, of three crops of each of four photographs."""
    from skimage import data

    for name in "astronaut", *BOXES:
        (root / name).mkdir()
        Image.fromarray(getattr(data, name)()).save(root / name / "image.png")
    code = re.findall(r"(?s)augment=(\[.*?\])", README.read_text(encoding="utf-8"))[0]
    options: dict[str, Any] = {
        "crop": dm.RandomResizedCrop(README_SIZE),
        "repeats": 3,
        "shuffle": False,
        "seed": README_SEED,
    }
    with dm.Loader(
        root, 2 * COUNT, augment=parse(code), targets="pair", device="cpu", **options
    ) as loader:
        images, pairs = next(iter(loader))
    captions = ([" + ".join(lines)] for lines in captions_of(pairs, loader.dataset))
    return list(map(Tile, to_pictures(images, IMAGENET_MEAN, IMAGENET_STD), captions))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        sheet = draw_sheet(readme_tiles(Path(folder)), COUNT)
    sheet.save(PAGE.parent / "batch.jpg", quality=72, optimize=True)
    (PAGE.parent / "gallery").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        write_photographs(Path(folder))
        for file, code in pictures_on_page().items():
            make = detection_tiles if "/boxes-" in file else classification_tiles
            tiles = make(Path(folder), parse(code))
            columns = COUNT * SIZE // tiles[0].picture.width
            draw_sheet(tiles, columns).save(PAGE.parent / file, quality=80, method=6)


if __name__ == "__main__":
    main()
