"""A batch's targets: on their way to the device, and the way back to the original image."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from dali_mix.core.polygons import areas, project
from dali_mix.core.ragged import slots
from dali_mix.core.samples import Samples
from dali_mix.detection.data import DetectionDataset
from dali_mix.detection.instance_masks import InstanceMasks, MaskFormat
from dali_mix.detection.keypoint_targets import keypoints_of
from dali_mix.methods.scene import Scene
from dali_mix.render.backends import Backend

Target = dict[str, torch.Tensor]
Columns = dict[str, np.ndarray]
PADDING_LABEL = -1


@dataclass(frozen=True)
class BoxTargets:
    """Makes a batch's targets from the boxes that its scene has left."""

    data: DetectionDataset
    min_box_size: float
    padded: bool
    mask_format: MaskFormat = "binary"
    tightens: bool = False
    """Whether boxes are fitted to their masks."""
    min_visibility: float = 0

    def __call__(
        self, backend: Backend, samples: Samples, repeats: np.ndarray | None, scene: Scene
    ) -> list[Target] | Target:
        indices = samples.indices if repeats is None else samples.indices[repeats]
        data, masks = self.data, None
        if data.has_masks:
            masks = InstanceMasks(backend, data, scene)
            if self.tightens:
                masks.tighten()
        edges = (masks or scene).boxes.edges.astype(np.float32)
        sides = np.minimum(edges[:, 2] - edges[:, 0], edges[:, 3] - edges[:, 1])
        kept = (sides > 0) & (sides >= self.min_box_size)
        if self.min_visibility:
            kept &= _visibilities(data, scene) >= self.min_visibility - 1e-9
        boxes = scene.boxes[kept]
        per_box = {
            "boxes": edges.compress(kept, 0),
            "labels": data.box_labels[boxes.entries].astype(np.int64),
            "weights": boxes.weights.astype(np.float32),
            "box_ids": data.box_ids[boxes.entries],
            data.flag: data.box_flags[boxes.entries],
        }
        if data.box_keypoints is not None:
            per_box["keypoints"] = keypoints_of(data, scene, boxes)
        rows = 3 if scene.has_perspective else 2
        per_image = {
            "image_id": data.image_ids[indices],
            "original_size": data.sizes[indices],
            "content_size": scene.content_sizes,
            "to_original": np.linalg.inv(scene.transforms)[:, :rows].astype(np.float32),
        }
        planes, as_ids = None, self.mask_format == "ids"
        if masks:
            planes = masks.ids(kept) if as_ids else masks.binary(kept, self.padded)
        if self.padded:
            target = as_padded(backend, per_box, per_image, boxes.samples, len(scene))
            return target if planes is None else target | {"masks": planes}
        targets = as_dicts(backend, per_box, per_image, boxes.samples, len(scene))
        if planes is not None:
            counts = [len(target["labels"]) for target in targets]
            parts = planes.unbind() if as_ids else planes.unsafe_split_with_sizes(counts)
            for target, part in zip(targets, parts, strict=True):
                target["masks"] = part
        return targets


def _visibilities(data: DetectionDataset, scene: Scene) -> np.ndarray:
    """The share of each original box that is still in view."""
    boxes, table = scene.boxes, scene.placements
    x1, y1, x2, y2 = data.box_edges.take(boxes.entries, 0).T.astype(np.float64)
    if boxes.outlines is None:  # every map so far has only scaled and shifted
        (widths, heights), maps = boxes.sides.T, table.matrices
        zooms = maps[:, 0, 0] * maps[:, 1, 1] / maps[:, 2, 2] ** 2
        seen = widths * heights / zooms[boxes.placements]
    else:
        seen = areas(project(table.inverses[boxes.placements], boxes.outlines))
    return np.asarray(np.abs(seen) / ((x2 - x1) * (y2 - y1)))


def _upload(backend: Backend, columns: Columns) -> Target:
    return dict(zip(columns, backend.upload(list(columns.values())), strict=True))


def as_dicts(
    backend: Backend, per_box: Columns, per_image: Columns, samples: np.ndarray, count: int
) -> list[Target]:
    """A dict for each of `count` images. `samples` says whose each box is."""
    counts = np.bincount(samples, minlength=count).tolist()
    tensors = _upload(backend, per_box | per_image)
    columns = [
        tensor.unsafe_split_with_sizes(counts) if name in per_box else tensor.unbind()
        for name, tensor in tensors.items()
    ]
    return [dict(zip(tensors, row, strict=True)) for row in zip(*columns, strict=True)]


def as_padded(
    backend: Backend, per_box: Columns, per_image: Columns, samples: np.ndarray, count: int
) -> Target:
    """One dict whose tensors have a row for each image."""
    counts, places = np.bincount(samples, minlength=count), slots(samples)
    padded = {}
    for name, column in per_box.items():
        shape = (count, max(int(counts.max()), 1), *column.shape[1:])
        padded[name] = np.full(shape, PADDING_LABEL if name == "labels" else 0, column.dtype)
        padded[name][samples, places] = column
    return _upload(backend, padded | {"counts": counts} | per_image)


def to_original(boxes: torch.Tensor, target: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """(x1, y1, x2, y2) boxes in a batch's pixels, as float32 boxes clipped to the original image.

    Pass (N, 4) boxes with one image's target, or (B, N, 4) boxes with padded targets.
    """
    matrix = target["to_original"].to(boxes.device)[..., None, :, :]
    limits = target["original_size"].to(boxes.device).flip(-1)[..., None, :]
    # Term by term, since autocast would round a matrix product to half precision.
    x1, y1, x2, y2 = boxes.float()[..., None].unbind(-2)
    mapped = [matrix[..., 0] * x + matrix[..., 1] * y for x in (x1, x2) for y in (y1, y2)]
    corners = torch.stack(mapped) + matrix[..., 2]
    if corners.shape[-1] == 3:  # after a Perspective
        corners = corners[..., :2] / corners[..., 2:]
    ends = corners.amin(0), corners.amax(0)
    return torch.cat([end.clamp(min=0).minimum(limits) for end in ends], -1)
