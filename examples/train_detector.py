"""Trains a small torchvision SSD, with each box counting as much as MixUp left of its object.

    python examples/train_detector.py                 # on generated shapes
    python examples/train_detector.py coco/train2017 coco/annotations/instances_train2017.json \
        --val coco/val2017 coco/annotations/instances_val2017.json --size 300 --batch-size 32

It needs torchvision and, to score, pycocotools.
"""

import argparse
import json
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD
from torchvision.ops import Conv2dNormActivation

import dali_mix as dm


class WeightedSSD(SSD):
    """torchvision's detectors ignore `weights`. This one weights each matched anchor's loss."""

    def compute_loss(
        self,
        targets: list[dict[str, Tensor]],
        head_outputs: dict[str, Tensor],
        anchors: list[Tensor],
        matched_idxs: list[Tensor],
    ) -> dict[str, Tensor]:
        logits, offsets = head_outputs["cls_logits"], head_outputs["bbox_regression"]
        labels = torch.zeros_like(logits[..., 0], dtype=torch.int64)
        weights, wanted = torch.zeros_like(logits[..., 0]), torch.zeros_like(offsets)
        for n, (target, matches) in enumerate(zip(targets, matched_idxs, strict=True)):
            hits = (matches >= 0).nonzero()[:, 0]
            boxes = matches[hits]
            labels[n, hits], weights[n, hits] = target["labels"][boxes], target["weights"][boxes]
            wanted[n, hits] = self.box_coder.encode_single(target["boxes"][boxes], anchors[n][hits])

        objects = labels > 0
        box_errors = F.smooth_l1_loss(offsets, wanted, reduction="none").sum(-1)
        class_errors = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        # Of the background, only the hardest anchors count.
        ranks = class_errors.masked_fill(objects, -1).argsort(1, descending=True).argsort(1)
        hard = ~objects & (ranks < self.neg_to_pos_ratio * objects.sum(1, keepdim=True))
        count = objects.sum().clamp(min=1)
        return {
            "bbox_regression": (weights * box_errors).sum() / count,
            "classification": ((weights + hard) * class_errors).sum() / count,
        }


class Backbone(nn.Module):
    """Features at strides of 8, 16 and 32."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(Conv2dNormActivation(a, b, stride=2), Conv2dNormActivation(b, b))
            for a, b in pairwise((3, 16, 32, 48, 64, 64))
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = [images]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return {str(level): maps for level, maps in enumerate(features[-3:])}


def small_detector(classes: int, size: int) -> WeightedSSD:
    anchors = DefaultBoxGenerator([[2]] * 3, min_ratio=0.12, max_ratio=0.6)
    return WeightedSSD(Backbone(), anchors, (size, size), classes)


def train(model: nn.Module, loader: dm.DetectionLoader, epochs: int) -> list[float]:
    """Each epoch's mean loss."""
    optimizer = torch.optim.AdamW(model.to(loader.device).train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, epochs * len(loader))
    history = []
    for epoch in range(epochs):
        total = torch.zeros((), device=loader.device)
        for images, targets in loader:
            loss = sum(model(images, targets).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.detach()
        history.append(float(total) / len(loader))
        print(f"epoch {epoch}: loss {history[-1]:.3f}")
    return history


@torch.no_grad()
def score(model: nn.Module, loader: dm.DetectionLoader, annotations: Path) -> None:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    model.eval()
    results = []
    for images, targets in loader:
        results += loader.coco_results(model(images), targets)
    if not results:
        print("no objects were detected")
        return
    truth = COCO(annotations)
    scorer = COCOeval(truth, truth.loadRes(results), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()


def write_shapes(folder: Path, count: int, seed: int) -> tuple[Path, Path]:
    """Bright rectangles and ellipses on dark noise, in COCO's format."""
    rng, kinds = np.random.default_rng(seed), ("rectangle", "ellipse")
    content: dict[str, list[dict[str, Any]]] = {"images": [], "annotations": []}
    content["categories"] = [{"id": n, "name": kind} for n, kind in enumerate(kinds)]
    folder.mkdir()
    for number in range(count):
        image = Image.fromarray(rng.integers(90, size=(120, 160, 3), dtype=np.uint8))
        for left in (0, 80):
            kind, (w, h) = int(rng.integers(2)), rng.integers(30, 76, 2).tolist()
            x, y = left + int(rng.integers(80 - w)), int(rng.integers(120 - h))
            draw = getattr(ImageDraw.Draw(image), kinds[kind])
            draw((x, y, x + w - 1, y + h - 1), fill=tuple(rng.integers(120, 256, 3).tolist()))
            entry = {"id": len(content["annotations"]) + 1, "image_id": number, "category_id": kind}
            content["annotations"].append(
                entry | {"bbox": [x, y, w, h], "area": w * h, "iscrowd": 0}
            )
        name = f"{number}.jpg"
        image.save(folder / name)
        content["images"].append({"id": number, "file_name": name, "width": 160, "height": 120})
    (folder / "instances.json").write_text(json.dumps(content))
    return folder, folder / "instances.json"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images", nargs="?", type=Path)
    parser.add_argument("annotations", nargs="?", type=Path)
    parser.add_argument("--val", nargs=2, type=Path, metavar=("IMAGES", "ANNOTATIONS"))
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--batch-size", type=int, default=16)
    options = parser.parse_args(argv)
    if options.images and not options.annotations:
        parser.error("a folder of images needs its annotation file")

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        if not options.images:
            options.images, options.annotations = write_shapes(Path(scratch, "train"), 256, seed=0)
            options.val = write_shapes(Path(scratch, "val"), 64, seed=1)
        data = dm.CocoDetection(options.images, options.annotations)
        augment = [dm.DetectionMixUp(p=0.5), dm.PhotometricDistort(), dm.Expand(), dm.IoUCrop()]
        batch_size = min(options.batch_size, len(data))
        loader = dm.DetectionLoader(data, batch_size, size=options.size, augment=augment)
        val = loader.for_eval(dm.CocoDetection(*options.val)) if options.val else None
        model = small_detector(len(data.classes), options.size)
        train(model, loader, options.epochs)
        if val is not None:
            score(model, val, options.val[1])


if __name__ == "__main__":
    main()
