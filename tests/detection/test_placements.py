"""A scene's placements say which source pixel each pixel of the batch shows."""

import numpy as np
import pytest
import torch

import dali_mix as dm
from dali_mix.core.output_format import Format
from dali_mix.core.polygons import contains, project
from dali_mix.core.samples import Samples
from dali_mix.decode.source import WholeImages
from dali_mix.methods.planner import Planner
from dali_mix.methods.view import Fit, ViewPlan
from dali_mix.render.backends import backend_for
from dali_mix.render.finishing import finish_scene
from dali_mix.render.images import Images
from dali_mix.render.resampling import resample
from tests.detection.painted import scene_of
from tests.support import RAW, to_pixels

COUNT, SIZE = 6, (40, 56)
NEAREST = {"interpolation": "nearest"}
FIT, PADDED = (Fit((50, 44), pad, "nearest") for pad in (False, True))


def drawn(resize, methods, seed=0):
    """A scene, and its pixels, of sources that hold their own x, y and number plus 1."""
    number, y, x = np.mgrid[:COUNT, : SIZE[0], : SIZE[1]]
    sources = torch.from_numpy(np.stack([x, y, number + 1], -1).astype(np.uint8))
    boxes = scene_of(COUNT, SIZE, [10, 8, 40, 30]).boxes if isinstance(resize, Fit) else None
    sizes, rows = np.full((COUNT, 2), SIZE), np.arange(COUNT)
    samples = Samples(rows, [], rows, boxes=boxes, stated_sizes=sizes)
    plan = ViewPlan(resize, 0.5, Planner(methods, boxes is not None), Format(**RAW))
    scene = plan.draw(np.random.default_rng(seed), samples, sizes, None, 0)
    backend = backend_for(torch.device("cpu"))
    (batch,) = resample(WholeImages(backend, Images.of(sources.permute(0, 3, 1, 2))), [scene])
    return scene, to_pixels(finish_scene(backend, batch, scene, plan.form))


CASES = [
    (FIT, []),
    (PADDED, [dm.Expand((1, 2), fill=0), dm.IoUCrop(), dm.VerticalFlip(), dm.Expand(fill=0)]),
    (dm.RandomResizedCrop(32, **NEAREST), [dm.VerticalFlip()]),
    (dm.RandomCrop(48, padding=4, **NEAREST), []),
    (dm.CenterCrop(24, 0.8, **NEAREST), []),
    (dm.Letterbox(48, **NEAREST), [dm.Rot90(), dm.VerticalFlip()]),
    (dm.RandomCrop(32, **NEAREST), [dm.Rotate(40), dm.ScaleJitter((0.5, 2))]),
    (dm.RandomCrop(40, **NEAREST), [dm.Invert(p=0), dm.Perspective(p=1), dm.Affine(20, shear=9)]),
    (FIT, [dm.Mosaic(fill=0, p=0.7), dm.Affine(20, scale=(0.4, 1)), dm.Perspective()]),
    (PADDED, [dm.Expand((1, 2), fill=0), dm.Rotate(50, expand=True), dm.IoUCrop()]),
    (Fit((50, 44), "center", "nearest"), [dm.Rot90(), dm.ScaleJitter(p=0.5)]),
]


@pytest.mark.parametrize(("resize", "methods"), CASES)
def test_placements_say_what_each_pixel_shows(resize, methods):
    scene, pixels = drawn(resize, methods)
    table, expected = scene.placements, np.zeros(pixels.shape)
    y, x = np.mgrid[: scene.size[0], : scene.size[1]] + 0.5
    centres = np.broadcast_to(np.stack([x, y], -1).reshape(-1, 2), (len(table), x.size, 2))
    inside, points = contains(table.outlines, centres), project(table.inverses, centres)
    for row, sample, shows, own in zip(table.rows, table.samples, inside, points, strict=True):
        values = np.column_stack([own - 0.5, np.full(len(own), sample + 1)])
        expected[row].reshape(-1, 3)[shows] = values[shows]
    assert (np.abs(pixels - expected).max(axis=-1) > 0.501).mean() < 0.003  # ties at the edges
    assert inside.any()


def test_each_box_knows_its_placement_after_a_blend():
    scene, _ = drawn(FIT, [dm.Expand(), dm.DetectionMixUp(p=0.7), dm.IoUCrop()])
    boxes, own = scene.boxes, scene.placements[scene.boxes.placements]
    assert len(scene.placements) > COUNT
    assert (own.rows == boxes.samples).all()
    assert (own.samples == boxes.entries).all()
    assert (own.weights == boxes.weights).all()
    assert contains(own.outlines, boxes.shapes.mean(axis=1, keepdims=True)).all()
