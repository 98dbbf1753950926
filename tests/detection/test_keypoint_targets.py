"""After any chain of methods, each keypoint that shows lies on its dot."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

import dali_mix as dm
from dali_mix.core.boxes import Boxes
from dali_mix.core.masks import RunLengths
from dali_mix.core.placements import Placements
from dali_mix.core.polygons import rectangles
from dali_mix.detection.keypoint_targets import _pasted_over
from dali_mix.methods.base import PixelMethod
from dali_mix.methods.ops import fixed_point, new_ops
from dali_mix.methods.stages import Paste
from dali_mix.render.masks import Shapes, paint
from dali_mix.tables import Filter, OpCode
from tests.detection.painted import small_loader
from tests.detection.test_painted_boxes import GEOMETRY
from tests.support import to_pixels

PLACES = np.array([[0.5, 0.25], [0.75, 0.7], [0.25, 0.7], [0, 0]])
"""Within the box: a nose, a left and a right hand, and a point that is not labelled."""
FLAGS, PAIRS, DOT = [2, 2, 1, 0], [(1, 2)], 7


def write_figures(root, count=8, **options):
    """A figure in each image. A dot's colour is (255, its number, the image's label)."""
    rng, boxes, points, masks = np.random.default_rng(0), [], [], []
    for number in range(count):
        pixels = np.full((*rng.integers(90, 130, 2), 3), 40, np.uint8)
        sides = rng.integers(56, 80, 2)
        corner = rng.integers(pixels.shape[1::-1] - sides)
        (left, top), (right, bottom) = corner, corner + sides
        pixels[top:bottom, left:right] = (100, 9, number + 1)
        own = np.rint(corner + PLACES * sides).astype(int)
        for kind, (x, y) in enumerate(own[:3]):
            pixels[y - DOT : y + DOT, x - DOT : x + DOT] = (255, kind, number + 1)
        Image.fromarray(pixels).save(root / f"{number}.png", compress_level=1)
        boxes.append([[left, top, right, bottom]])
        points.append(np.column_stack([own, FLAGS])[None])
        masks.append(pixels[None, ..., 0] > 40)
    paths, labels = [root / f"{n}.png" for n in range(count)], [[n + 1] for n in range(count)]
    return dm.BoxList(paths, boxes, labels, keypoints=points, masks=masks, **options)


@pytest.fixture(scope="module")
def figures(tmp_path_factory):
    return write_figures(tmp_path_factory.mktemp("figures"), flip_pairs=PAIRS)


@pytest.fixture(scope="module")
def unpaired(tmp_path_factory):
    return write_figures(tmp_path_factory.mktemp("unpaired"), 4)


@pytest.mark.parametrize("seed", range(18))
def test_keypoints_lie_on_their_dots_after_any_chain(figures, device, seed):
    rng = np.random.default_rng(seed)
    chain = [GEOMETRY[n] for n in rng.integers(len(GEOMETRY), size=rng.integers(4))]
    if seed % 2:
        chain.insert(rng.integers(len(chain) + 1), dm.Mosaic(p=0.8))
    chain += [dm.CopyPaste()] * (seed % 4 == 0)
    options = {"size": (150, 170), "pad": (False, True, "center")[seed % 3], "seed": seed}
    seen = missed = 0
    for images, targets in small_loader(
        figures, 8, augment=chain, interpolation="nearest", device=device, **options
    ):
        for pixels, target in zip(to_pixels(images), targets, strict=True):
            for label, own in zip(target["labels"].tolist(), target["keypoints"].cpu().numpy()):  # noqa: B905
                assert not own[own[:, 2] == 0].any()
                assert own[3, 2] == 0
                for number in np.flatnonzero(own[:, 2]):
                    x, y = np.minimum(own[number, :2].astype(int), (169, 149))
                    red, kind, owner = pixels[y, x]
                    if (red, owner) != (255, label):  # within half a pixel of an edge
                        missed += 1
                        continue
                    assert (kind == 0) == (number == 0)
                    assert own[number, 2] == FLAGS[kind]
                    seen += 1
                if own[:3, 2].all():  # however it is turned or mirrored, left stays left
                    (a, b), (c, d) = own[1:3, :2] - own[0, :2]
                    assert a * d > b * c
    assert seen >= 6
    assert missed <= 1


def test_keypoints_out_of_view_are_zeros_and_the_others_equal_torchvisions(figures):
    turn = dm.Affine((25, 25), scale=(2.5, 2.5))
    ((_, targets),) = small_loader(figures, 8, size=100, augment=turn, train=False)
    hidden = 0
    for number, target in enumerate(targets):
        size, points = figures.sizes[number].tolist(), figures[number][1]["keypoints"][:, :3, :2]
        moved = F.affine(tv_tensors.KeyPoints(points, canvas_size=size), 25, [0, 0], 2.5, [0, 0])
        expected = F.resize(moved, [100, 100]).as_subclass(torch.Tensor)
        shows = ((expected >= 0) & (expected <= 100)).all(-1)
        found = target["keypoints"][:, :3]
        assert torch.equal(found[..., 2] > 0, shows)
        torch.testing.assert_close(found[..., :2], expected * shows[..., None], atol=1e-3, rtol=0)
        hidden += int((~shows).sum())
    assert 0 < hidden < 24


def test_two_flips_are_a_turn_and_padded_targets_have_keypoints(figures):
    options = {"size": 100, "train": False, "targets": "padded"}
    ((_, plain),) = small_loader(figures, 8, **options)
    ((_, turned),) = small_loader(figures, 8, flip=1, augment=dm.VerticalFlip(p=1), **options)
    assert turned["keypoints"].shape == (8, 1, 4, 3)
    before, after = plain["keypoints"][:, :, :3], turned["keypoints"][:, :, :3]
    torch.testing.assert_close(after[..., :2], 100 - before[..., :2])


@dataclass(frozen=True)
class Mirror(PixelMethod):
    def rows(self, rng, batch):
        ops = new_ops((batch.count, 1), OpCode.AFFINE)
        matrix = np.array([[-1, 0, batch.width, 0, 1, 0]])
        ops["matrix"][:, 0] = fixed_point(matrix, np.array([Filter.NEAREST]))
        return ops


def test_a_flip_of_unknown_pairs_is_an_error(unpaired):
    for options in {}, {"flip": 0, "augment": dm.OneOf(dm.Rotate(), dm.VerticalFlip())}:
        with pytest.raises(ValueError, match=r"which keypoints .* flip_pairs="):
            small_loader(unpaired, **options)
    with pytest.raises(ValueError, match="a method that mirrors"):
        list(small_loader(unpaired, flip=0, augment=Mirror()))
    assert len(list(small_loader(unpaired, flip=0, augment=dm.Rot90()))) == 1


def test_ops_inside_boxes_are_refused(unpaired):
    paths, targets = zip(*(unpaired[n] for n in range(4)), strict=True)
    boxes, labels, points = ([t[key] for t in targets] for key in ("boxes", "labels", "keypoints"))
    data = dm.BoxList(paths, boxes, labels, keypoints=points, flip_pairs=[])
    with pytest.raises(ValueError, match="keypoints can follow"):
        small_loader(data, augment=dm.DetectionAutoAugment("v0"))


@pytest.mark.parametrize(("side", "size"), [(60, 50), (140, 30), (90, 35)])
def test_a_point_is_covered_just_where_the_paste_is_painted(backend, rng, side, size):
    """At these scales, many pixels' centres fall on the lines between the mask's pixels."""
    row, weights, scale = np.zeros(1, np.int64), np.ones(1), size / side
    mirrored = np.array([[[-scale, 0, size], [0, scale, 0], [0, 0, 1]]])
    placements = Placements(row, row, mirrored, rectangles(np.array([[size, size]])), weights)
    masks = RunLengths.from_dense(rng.integers(2, size=(1, side, side)))
    paste = Paste(Boxes(row, np.zeros((1, 4)), row, weights), placements, row, masks)
    painted = paint(backend, Shapes.of_paste(backend, paste, (size, size)), row, 1, torch.uint8)
    points = np.indices((size, size))[::-1].reshape(2, -1).T
    covered = _pasted_over(paste, row.repeat(len(points)), points)
    assert covered.tolist() == painted.flatten().bool().tolist()
