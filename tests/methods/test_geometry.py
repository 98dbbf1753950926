"""Geometry against torchvision v2 with the same parameters, and how its steps compose."""

import colorsys

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import dali_mix as dm
from dali_mix.core.polygons import project, rectangles
from dali_mix.methods.base import Batch
from dali_mix.methods.planner import Planner
from dali_mix.methods.scene import Scene
from dali_mix.render import finishing
from dali_mix.render.images import Images
from dali_mix.render.warp import Painting
from tests.detection.painted import scene_of
from tests.support import RAW, photograph, to_pixels

HEIGHT, WIDTH = SIZE = 60, 84
FILL = [9, 200, 30]
BOX = [30.0, 20, 50, 36]
MODES = {"nearest": F.InterpolationMode.NEAREST, "bilinear": F.InterpolationMode.BILINEAR}


def exactly(*values):
    return tuple(value for value in values for _ in range(2))


def warped(backend, method, images, seed=0):
    """A (B, C, H, W) uint8 batch after the methods, on the backend."""
    scene = Planner(method).draw(np.random.default_rng(seed), Batch(len(images), *images.shape[2:]))
    (warp,) = scene.edits
    return finishing._after_warp(backend, images.to(backend.device), warp).cpu()


def picture(channels=3, size=SIZE):
    pixels = photograph(np.random.default_rng(3), *size)[..., :channels]
    return torch.from_numpy(pixels.copy()).permute(2, 0, 1)[None]


def scene_after(method, count=1):
    scene = scene_of(count, SIZE, BOX)
    scene.final_size = SIZE
    method.draw(np.random.default_rng(0), scene)
    return scene


def as_affine(method, **parameters):
    def theirs(item, **looks):
        x, y = SHIFTS[method.translate]
        return F.affine(item, translate=[x, y], center=method.center, **parameters, **looks)

    return method, theirs


def as_perspective(method):
    starts = rectangles(np.array([SIZE]) - 1)
    ends = project(scene_after(method).transforms, starts).round().astype(int)
    points = starts[0].astype(int).tolist(), ends[0].tolist()
    return method, lambda item, **looks: F.perspective(item, *points, **looks)


def shift_of(translate):
    moved = scene_after(dm.Affine(0, translate)).transforms[0, :2, 2]
    return moved.tolist()


SHIFTS = {None: (0, 0), (0.2, 0.1): shift_of((0.2, 0.1))}


def cases(**looks):
    rotations = [{}, {"center": [20.0, 35.0]}]
    return [
        *(
            (dm.Rotate(exactly(25), **o, **looks), lambda i, o=o, **k: F.rotate(i, 25, **o, **k))
            for o in rotations
        ),
        as_affine(
            dm.Affine(exactly(-17), (0.2, 0.1), exactly(1.3), exactly(8, -5), **looks),
            angle=-17,
            scale=1.3,
            shear=[8, -5],
        ),
        as_affine(
            dm.Affine(0, None, exactly(1.45), center=(10, 50), **looks),
            angle=0,
            scale=1.45,
            shear=[0, 0],
        ),
        as_perspective(dm.Perspective(0.3, p=1, **looks)),
    ]


@pytest.mark.parametrize("case", range(5))
@pytest.mark.parametrize("interpolation", MODES)
@pytest.mark.parametrize("channels", [1, 3])
def test_pixels_equal_torchvisions(backend, case, interpolation, channels):
    method, theirs = cases(interpolation=interpolation, fill=FILL)[case]
    images, looks = picture(channels), {"interpolation": MODES[interpolation]}
    expected = theirs(images, fill=FILL[:channels], **looks)
    errors = (warped(backend, method, images).int() - expected).abs()
    if interpolation == "nearest":
        assert (errors > 0).float().mean() < 0.002  # ties
        return
    # torchvision blends the fill into the edge, and does not antialias where a map shrinks.
    cover = theirs(torch.ones(images.shape), **looks)
    assert not errors[cover == 0].any()
    if isinstance(method, dm.Perspective):
        assert errors[cover > 0.9999].float().mean() < 1.5
    else:
        assert errors[cover > 0.9999].max() <= 1


@pytest.mark.parametrize("case", range(5))
def test_boxes_equal_torchvisions(case):
    method, theirs = cases()[case]
    box = tv_tensors.BoundingBoxes([BOX], format="XYXY", canvas_size=SIZE)
    np.testing.assert_allclose(scene_after(method).boxes.edges, theirs(box), atol=1e-3)


@pytest.mark.parametrize("degrees", [25, -100, 90, 180])
def test_an_expanded_turn_has_torchvisions_size_and_boxes(degrees):
    scene = scene_after(dm.Rotate(exactly(degrees), expand=True))
    box = tv_tensors.BoundingBoxes([BOX], format="XYXY", canvas_size=SIZE)
    assert scene.sizes[0].tolist() == list(F.rotate(picture(), degrees, expand=True).shape[2:])
    np.testing.assert_allclose(scene.boxes.edges, F.rotate(box, degrees, expand=True), atol=1)


def test_the_draws_have_torchvisions_distributions():
    torch.manual_seed(0)
    arguments = 30, (0.1, 0.2), (0.5, 1.5), (-10, 5, 0, 8)
    pairs = [
        (dm.Affine(*arguments), v2.RandomAffine(*arguments)),
        (dm.Perspective(0.6, 1), v2.RandomPerspective(0.6, 1)),
    ]
    box = tv_tensors.BoundingBoxes([BOX], format="XYXY", canvas_size=SIZE)
    for ours, theirs in pairs:
        expected = torch.cat([theirs(box) for _ in range(250)]).numpy()
        found = scene_after(ours, 3000).boxes.edges
        assert stats.ks_2samp(found, expected).pvalue.min() > 1e-3


@pytest.mark.parametrize("turns", range(4))
def test_quarter_turns_are_exact(backend, turns):
    images = picture(size=(33, 33))
    for interpolation in "bilinear", "bicubic":
        methods = [dm.Rot90(turns), dm.Rotate(0, interpolation)]
        assert torch.equal(warped(backend, methods, images), images.rot90(turns, (2, 3)))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("turns", [0, 1, 2])
def test_shrinking_is_antialiased_as_by_pillow(backend, interpolation, turns):
    pixels = np.random.default_rng(0).integers(64, 192, (96, 96, 3), dtype=np.uint8)
    methods = [dm.Affine(0, scale=exactly(0.25), interpolation=interpolation), dm.Rot90(turns)]
    found = to_pixels(warped(backend, methods, torch.from_numpy(pixels).permute(2, 0, 1)[None]))
    small = Image.fromarray(pixels).resize((24, 24), Image.Resampling[interpolation.upper()])
    assert np.abs(found[0] - np.pad(np.rot90(small, turns), [(36, 36)] * 2 + [(0, 0)])).max() <= 1


def test_a_run_is_resampled_once_and_each_step_keeps_its_fill(backend):
    images = picture()
    there_and_back = [dm.Rotate(exactly(33), fill=255), dm.Rotate(exactly(-33), fill=FILL)]
    (found,), (original,) = to_pixels(warped(backend, there_and_back, images)), to_pixels(images)
    same, lost = (found == original).all(-1), (found == FILL).all(-1)
    assert (same | lost).all()
    assert same[15:-15, 20:-20].all()
    assert lost[[0, 0, -1, -1], [0, -1, 0, -1]].all()

    nested = [dm.Affine(scale=exactly(0.5), fill=level) for level in (70, 140)]
    (found,) = to_pixels(warped(backend, nested, images))
    assert found[HEIGHT // 2, [20, 21, 30], 0].tolist() == [140, 70, 70]

    nested = [dm.Affine(scale=exactly(0.5), fill=level) for level in (140, 70, 140)]
    (found,) = to_pixels(warped(backend, nested, images))
    middle = found[HEIGHT // 2, : found.shape[1] // 2, 0]
    assert middle[np.diff(middle, prepend=0) != 0][:3].tolist() == [140, 70, 140]


@pytest.mark.parametrize("scale", [1e-3, 0.02, 1e3])
def test_extreme_maps_keep_a_flat_image_flat(backend, scale):
    images = torch.full((16, 3, 90, 70), 77, dtype=torch.uint8)
    methods = [
        dm.Perspective(1, 1, fill=77),
        dm.Affine(180, None, exactly(scale), 89, "random", 77),
    ]
    assert (warped(backend, methods, images) == 77).all()


def test_a_batch_of_one_size_fits_a_turn_into_it():
    augment = dm.Augment(dm.Rot90(1, fill=5), **RAW)
    images, _ = augment(torch.full((1, 1, 10, 20), 99, dtype=torch.uint8), [0])
    assert images[0, 0].round().unique(dim=0).tolist() == [[5] * 7 + [99] * 5 + [5] * 8]


def test_scale_jitter_resizes_the_whole_image_before_a_crop():
    sizes, rng = np.full((500, 2), (300, 400)), np.random.default_rng(0)
    scene = Scene(sizes, tracks=True)
    scene.show(dm.RandomCrop(200).draw(rng, sizes), (200, 200))
    Planner([dm.VerticalFlip(p=0), dm.ScaleJitter((0.5, 2))]).draw_edits(rng, scene)
    scales, seen = scene.placements.matrices[:, 0, 0], scene.placements.visible
    assert stats.kstest(scales, "uniform", (0.5, 1.5)).pvalue > 1e-3
    expected = np.minimum(200 / scales[:, None], (400, 300))
    np.testing.assert_allclose(np.ptp(seen, axis=1), expected, atol=1e-3)


def test_scale_jitter_of_a_detection_image_is_relative_to_the_fit():
    scene = scene_of(300, (100, 200), [0, 0, 200, 100])
    scene.final_size = (400, 400)
    dm.ScaleJitter((0.1, 2)).draw(np.random.default_rng(0), scene)
    scales = scene.transforms[:, 0, 0]
    assert stats.kstest(scales / 2, "uniform", (0.1, 1.9)).pvalue > 1e-3
    assert (scene.sizes == 400).all()
    np.testing.assert_allclose(scene.boxes.sides[:, 0], np.minimum(200 * scales, 400))


def test_a_warp_is_not_launched_on_too_small_an_image(backend):
    (warp,) = Planner(dm.Rotate(exactly(9))).draw(np.random.default_rng(0), Batch(1, 9, 9)).edits
    small, results = (Images.empty(backend, np.array([[n, n]]), 3) for n in (5, 9))
    painting = Painting(warp, np.array([[0, 0, 9, 9]]))
    with pytest.raises(RuntimeError, match="outside its image"):
        painting.paint_images(backend, small, np.zeros((1, 2), int), results)


def test_hsv_jitter_equals_the_float_formula(backend):
    images = torch.from_numpy(
        np.random.default_rng(0).integers(256, size=(6, 3, 9, 11), dtype="u1")
    )
    images[:, :, 0, :3] = torch.tensor([0, 128, 255], dtype=torch.uint8)
    ops = dm.HSVJitter(0.5, 0.9, 0.6).draw(np.random.default_rng(1), Batch(6, 9, 11))
    found = finishing._after_ops(backend, Images.of(images.to(backend.device)), ops)
    gains = ops["matrix"][:, 0, :3] / 2**32
    for before, after, (hue, s_gain, v_gain) in zip(*map(to_pixels, (images, found)), gains):  # noqa: B905
        for pixel, result in zip(before.reshape(-1, 3), after.reshape(-1, 3), strict=True):
            h, s, v = colorsys.rgb_to_hsv(*pixel.astype(float))
            expected = colorsys.hsv_to_rgb((h + hue) % 1, min(s * s_gain, 1), min(v * v_gain, 255))
            assert np.abs(result - expected).max() < 0.501
