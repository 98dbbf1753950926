"""A batch's class masks, and the way from predictions back to the original images."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F

from dali_mix.core.placements import Placements
from dali_mix.core.polygons import CORNERS, bounds, clipped, project, rectangles
from dali_mix.core.samples import Samples
from dali_mix.methods.scene import Scene
from dali_mix.render.backends import Backend
from dali_mix.render.masks import TIE_BREAK, Shapes, paint
from dali_mix.render.renderer import MakeTargets

_NO_MASK = np.zeros((0, 0), np.uint8)


@dataclass(frozen=True)
class MaskTargets:
    """Makes int64 (B, H, W) masks from what shows where in a scene."""

    ignore_index: int

    def __call__(
        self, backend: Backend, samples: Samples, repeats: np.ndarray | None, scene: Scene
    ) -> torch.Tensor:
        assert samples.masks is not None
        assert scene.size
        table, masks = _with_cut_mix(scene), [*samples.masks, _NO_MASK]
        shapes = Shapes.of_ids(backend, [masks[n] for n in table.samples], table, scene.size)
        return paint(backend, shapes, table.rows, len(scene), torch.int64, self.ignore_index)


def _with_cut_mix(scene: Scene) -> Placements:
    """The scene's placements. Each mixed box gets an empty sample -1, and then the partner's."""
    table = scene.placements
    if not scene.mixing:
        return table
    mixes, rows = scene.mixing.rows, np.arange(len(scene))
    if (mixes["weight"] != 1).any():
        raise ValueError("expected a mix that masks can follow, got one that blends pixels")
    own = rows % len(mixes)  # all views of a sample share its mix
    edges = mixes["box"][own][:, [1, 0, 3, 2]].astype(np.float64)
    unmoved = np.tile(np.eye(3), (len(rows), 1, 1))
    blank = Placements(rows, np.full_like(rows, -1), unmoved, edges[:, CORNERS], np.ones(len(rows)))
    pasted = table.of(mixes["partner"][own] + rows - own)
    corners, ends = edges[pasted.rows, :2], edges[pasted.rows, 2:]
    outlines = clipped(pasted.outlines - corners[:, None], (ends - corners).clip(0))
    return table.under(blank)[0].under(replace(pasted, outlines=outlines + corners[:, None]))[0]


def _original_size(
    backend: Backend, samples: Samples, repeats: np.ndarray | None, scene: Scene
) -> torch.Tensor:
    assert samples.stated_sizes is not None
    sizes = samples.stated_sizes
    return backend.upload([sizes if scene.shown is None else sizes[scene.shown]])[0]


def _to_original(
    backend: Backend, samples: Samples, repeats: np.ndarray | None, scene: Scene
) -> torch.Tensor:
    return backend.upload([np.linalg.inv(scene.transforms)])[0]


def _original_mask(
    backend: Backend, samples: Samples, repeats: np.ndarray | None, scene: Scene
) -> list[torch.Tensor]:
    assert samples.masks is not None
    masks = [mask.long() for mask in backend.upload(samples.masks)]
    return masks if scene.shown is None else [masks[n] for n in scene.shown]


FIELDS: dict[str, MakeTargets] = {
    "original_size": _original_size,
    "to_original": _to_original,
    "original_mask": _original_mask,
}


def restore(
    prediction: torch.Tensor, matrix: np.ndarray, size: tuple[int, int], shape: tuple[int, int]
) -> torch.Tensor:
    """(h, w) ids or (C, h, w) scores for an image of `shape`, at its original `size`.

    `matrix` takes the image's (x, y, 1) to the original's.
    """
    forward = np.diag([1 / shape[1], 1 / shape[0], 1]) @ np.linalg.inv(matrix)
    corners = project(forward[None], rectangles(np.array([size])))
    if np.abs(corners - 0.5).max() > 0.5 + 1e-4:
        raise ValueError(
            "expected predictions for whole images, got some for a crop; evaluate without crop="
        )
    y, x = (torch.arange(n, dtype=torch.float64, device=prediction.device) + 0.5 for n in size)
    u, v, w = (a * x + (b * y[:, None] + c) for a, b, c in forward.tolist())
    u, v, (height, width) = u / w, v / w, prediction.shape[-2:]
    if prediction.ndim == 2:
        rows = (v * height + TIE_BREAK).long().clamp(0, height - 1)
        return prediction[rows, (u * width + TIE_BREAK).long().clamp(0, width - 1)]
    # Scores for the padding must not leak into the image's border.
    inwards = np.array([0.5 / width, 0.5 / height, -0.5 / width, -0.5 / height])
    left, top, right, bottom = (bounds(corners)[0] + inwards).tolist()
    grid = torch.stack([u.clamp(left, right), v.clamp(top, bottom)], dim=-1) * 2 - 1
    scores = prediction[None].float()
    return F.grid_sample(scores, grid[None].float(), "bilinear", "border", align_corners=False)[0]
