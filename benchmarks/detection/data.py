"""COCO annotation files with made-up boxes, as many and as large as COCO's."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.data import Store
from benchmarks.declare import Setup

ANNOTATIONS = "instances.json"
COCO_IMAGES, _COCO_BOXES, _COCO_MEGAPIXELS, _CLASSES = 118_287, 860_001, 0.28, 80
_DISTINCT_PHOTOS = 128


def _write_annotations(folder: Path, sizes: Sequence[tuple[int, int]]) -> None:
    """For images of these widths and heights, each with a box or more. There are no outlines."""
    rng, count = np.random.default_rng(0), len(sizes) * _COCO_BOXES // COCO_IMAGES
    crowding = rng.standard_exponential(len(sizes))
    more = rng.choice(len(sizes), count - len(sizes), p=crowding / crowding.sum())
    owners = np.concatenate([np.arange(len(sizes)), more])
    room = np.array(sizes)[owners] - 1
    shares = np.exp(rng.uniform(np.log(0.02), 0, (count, 1)) + rng.normal(0, 0.3, (count, 2)))
    sides = room * shares.clip(max=1)
    boxes = np.hstack([(room - sides) * rng.random((count, 2)), sides]).round(2).tolist()
    content = {
        "images": [
            {"id": number, "file_name": f"{number:012}.jpg", "width": width, "height": height}
            for number, (width, height) in enumerate(sizes)
        ],
        "annotations": [
            {
                "id": number,
                "image_id": owner,
                "category_id": number % _CLASSES + 1,
                "bbox": box,
                "area": round(box[2] * box[3], 2),
                "iscrowd": 0,
            }
            for number, (owner, box) in enumerate(zip(owners.tolist(), boxes, strict=True))
        ],
        "categories": [{"id": n, "name": f"class {n}"} for n in range(1, _CLASSES + 1)],
    }
    (folder / ANNOTATIONS).write_text(json.dumps(content))


def photos_with_boxes(store: Store, setup: Setup) -> Path:
    photos = store.rescaled([_COCO_MEGAPIXELS], min(_DISTINCT_PHOTOS, setup.images))

    def fill(folder: Path) -> None:
        sizes = []
        for number in range(setup.images):
            link = folder / f"{number:012}.jpg"
            link.symlink_to(photos[number % len(photos)])
            with Image.open(link) as image:
                sizes.append(image.size)
        _write_annotations(folder, sizes)

    return store.made_once(f"boxes-{setup.images}", fill)


def annotations_alone(store: Store, setup: Setup) -> Path:
    sizes = [(640, 480)] * setup.images
    return store.made_once(f"annotations-{setup.images}", lambda f: _write_annotations(f, sizes))
