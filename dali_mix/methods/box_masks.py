"""The masks of classification, on resized images with boxes and padding."""

import numpy as np

from dali_mix.core.output_format import IMAGENET_MEAN, IMAGENET_STD
from dali_mix.methods.base import MaskMethod, as_table, side_by_side
from dali_mix.methods.erasing import RandomErasing, RectangleMethod
from dali_mix.methods.scene import Scene
from dali_mix.methods.windows import whole
from dali_mix.tables import Fill


def _within(
    rng: np.random.Generator,
    method: RectangleMethod,
    scene: Scene,
    samples: np.ndarray,
    areas: np.ndarray,
) -> np.ndarray:
    """The method's masks for (top, left, bottom, right) `areas` of the `samples`."""
    active = method.applies(rng, len(samples), scene.epoch)
    samples, areas = samples[active], areas[active]
    masks = method.rows_within(rng, areas[:, 2:] - areas[:, :2])
    masks["box"] += np.tile(areas[:, None, :2], 2)
    return as_table(masks.ravel(), samples.repeat(masks.shape[1]), len(scene))


def keep_in_range(masks: np.ndarray) -> None:
    """Give fills that are meant for normalised images their counterparts in 0..255."""
    fills, colors = masks["fill"], masks["color"]
    flat = fills == Fill.NORMALISED_COLOR
    colors[flat] = 255 * (IMAGENET_MEAN + colors[flat] * IMAGENET_STD).clip(0, 1)
    fills[flat] = Fill.RAW_COLOR
    fills[fills == Fill.GAUSSIAN_NOISE] = Fill.RAW_NOISE


def draw_masks(rng: np.random.Generator, method: MaskMethod, scene: Scene) -> np.ndarray:
    """A `MASK` table for a scene with boxes that is resized already."""
    if isinstance(method, RectangleMethod):
        region, tables = method.region if isinstance(method, RandomErasing) else "image", []
        if region != "object":
            tables.append(_within(rng, method, scene, np.arange(len(scene)), whole(scene.sizes)))
        if region != "image":
            tables.append(_within(rng, method, scene, scene.boxes.samples, scene.boxes.pixels()))
        masks = side_by_side(tables)
    else:
        masks = method.draw(rng, scene.batch())
    masks["box"] = np.minimum(masks["box"], np.tile(scene.sizes[:, None], 2))  # spare the padding
    return masks
