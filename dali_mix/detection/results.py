"""A detector's predictions, back in the original images' frames, as COCO's result entries."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F

from dali_mix.core import checks
from dali_mix.core.masks import OWNER_SHIFT, RunLengths
from dali_mix.core.polygons import project
from dali_mix.detection import rle
from dali_mix.detection.data import DetectionDataset
from dali_mix.detection.keypoints import swap_sides
from dali_mix.detection.targets import Target, to_original

IoUType = Literal["bbox", "segm", "keypoints"]
_KEYS = {"bbox": "boxes", "segm": "masks", "keypoints": "keypoints"}
_PIXELS_AT_ONCE = 2**24


def _matrix(target: Target) -> np.ndarray:
    """(3, 3). A target has the last row only after a `Perspective`."""
    return np.vstack([target["to_original"].numpy(force=True), (0, 0, 1)])[:3]


def _boxes(boxes: torch.Tensor, target: Target) -> list[Any]:
    boxes = to_original(boxes, target)
    boxes[:, 2:] -= boxes[:, :2]
    return boxes.tolist()


def _keypoints(keypoints: torch.Tensor, target: Target, data: DetectionDataset) -> list[Any]:
    if keypoints.ndim != 3 or keypoints.shape[2] not in (2, 3):
        raise ValueError(f"expected keypoints of shape (N, K, 3), got {tuple(keypoints.shape)}")
    points, matrix = np.ones((*keypoints.shape[:2], 3)), _matrix(target)
    points[..., : keypoints.shape[2]] = keypoints.cpu().double().numpy()
    points[..., :2] = project(matrix[None], points[..., :2])
    if np.linalg.det(matrix) < 0:  # the model saw a mirror image
        points = swap_sides(points, data.flip_pairs or [])
    return list(points.reshape(len(points), 3 * points.shape[1]).tolist())


def _stride(masks: torch.Tensor, size: tuple[int, int]) -> int:
    """How many of the batch's pixels each of the masks' covers."""
    if masks.ndim == 3 and min(masks.shape[1:]):
        stride = max(round(size[0] / masks.shape[1]), 1)
        if masks.shape[1:] == (-(-size[0] // stride), -(-size[1] // stride)):
            return stride
    raise ValueError(
        f"expected masks of shape (N, H, W) or (N, 1, H, W) that cover the batch's images of "
        f"{size}, at that size or a whole fraction of it, got {tuple(masks.shape)}"
    )


def _masks(masks: torch.Tensor, target: Target, size: tuple[int, int]) -> Iterator[dict[str, Any]]:
    """Each pixel of the original takes the bilinear value under its centre, if above one half."""
    if not len(masks):
        return
    masks = masks.squeeze(1) if masks.ndim == 4 else masks
    across, down = _stride(masks, size) * np.array(masks.shape[:0:-1])
    if masks.dtype != torch.bool and not 0 <= masks.min() <= masks.max() <= 1:
        raise ValueError(
            f"expected masks from 0 to 1, such as probabilities, got values from {masks.min():g} "
            f"to {masks.max():g}"
        )
    height, width = target["original_size"].tolist()
    to_grid = np.array([[2 / across, 0, -1], [0, 2 / down, -1], [0, 0, 1]])
    to_grid = to_grid @ np.linalg.inv(_matrix(target))
    per_x, per_y, origin = torch.tensor(to_grid.T, dtype=torch.float32, device=masks.device)
    x, y = (torch.arange(side, device=masks.device) + 0.5 for side in (width, height))
    grid = x[:, None, None] * per_x + (y[:, None] * per_y + origin)  # by columns, as COCO counts
    grid = grid[..., :2] / grid[..., 2:]
    in_view = (grid.abs() <= 1).all(-1)
    for some in masks.split(max(_PIXELS_AT_ONCE // max(height * width, masks[0].numel()), 1)):
        values = F.grid_sample(
            some[:, None].float(), grid.expand(len(some), -1, -1, -1), "bilinear", "border", False
        )
        inside = F.pad(((values[:, 0] > 0.5) & in_view).flatten(1), (1, 0))
        owners, places = (inside[:, 1:] != inside[:, :-1]).nonzero().cpu().numpy().T
        sizes = np.full((len(some), 2), (height, width))
        for counts in rle.compress(RunLengths.from_changes(owners << OWNER_SHIFT | places, sizes)):
            yield {"size": [height, width], "counts": counts}


def coco_results(
    data: DetectionDataset,
    find_size: Callable[[], tuple[int, int]],
    predictions: Iterable[Target],
    targets: Iterable[Target] | Target,
    iou_type: IoUType | None,
) -> list[dict[str, Any]]:
    """See `DetectionLoader.coco_results`. Only masks need the size of the batch's images."""
    checks.one_of("iou_type", iou_type, (None, *_KEYS))
    if isinstance(targets, dict):
        rows = zip(*targets.values(), strict=True)
        targets = [dict(zip(targets, row, strict=True)) for row in rows]
    categories, wanted = data.label_to_category, [_KEYS[iou_type]] if iou_type else _KEYS.values()
    entries: list[dict[str, Any]] = []
    for prediction, target in zip(predictions, targets, strict=True):
        found = {key: prediction[key].detach() for key in wanted if key in prediction}
        if not found:
            raise ValueError(f"expected {' or '.join(wanted)} in predictions, got {[*prediction]}")
        columns: dict[str, Iterable[Any]] = {}
        if "boxes" in found:
            columns["bbox"] = _boxes(found["boxes"], target)
        if "masks" in found:
            columns["segmentation"] = _masks(found["masks"], target, find_size())
        if "keypoints" in found:
            columns["keypoints"] = _keypoints(found["keypoints"], target, data)
        columns["score"] = prediction["scores"].tolist()
        image = data.listed_id(int(target["image_id"]))
        entries += (
            {"image_id": image, "category_id": categories[label]}
            | dict(zip(columns, row, strict=True))
            for label, *row in zip(prediction["labels"].tolist(), *columns.values(), strict=True)
            if label in categories
        )
    return entries
