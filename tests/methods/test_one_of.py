"""`OneOf` with methods of different kinds."""

import pickle

import numpy as np
import pytest
import torch

import dali_mix as dm
from dali_mix.methods.base import Batch
from dali_mix.methods.planner import Planner
from tests.detection.painted import scene_of
from tests.support import RAW, small_loader

COUNT = 1200
IMAGE = torch.arange(10, 74, dtype=torch.uint8).view(1, 1, 8, 8)
TURN, INVERT, HALVE = dm.Rot90(2), dm.Invert(p=1), dm.Apply(lambda images: images // 2)


def results(methods, count=COUNT):
    augment = dm.Augment(methods, count, seed=0, **RAW)
    images, targets = augment(IMAGE.repeat(count, 1, 1, 1), torch.arange(count))
    return images.round(), targets


def equal(images, expected):
    return (images == expected).flatten(1).all(1)


def assert_shares(groups, shares):
    assert (sum(group.int() for group in groups) == 1).all()
    np.testing.assert_allclose([group.float().mean() for group in groups], shares, atol=0.05)


def test_each_sample_gets_one_member_by_its_weight_and_p():
    inner = dm.OneOf(HALVE, dm.Rot90(1, p=0.5))
    images, _ = results(dm.OneOf(TURN, INVERT, inner, weights=[1, 3, 4], p=0.8))
    outcomes = IMAGE.flip(2, 3), 255 - IMAGE, IMAGE // 2, IMAGE.rot90(1, (2, 3)), IMAGE
    assert_shares([equal(images, each) for each in outcomes], [0.1, 0.3, 0.2, 0.1, 0.3])


def test_pixel_ops_masks_and_mixes_may_share_a_choice():
    mixes = dm.MixUp(100, mode="sample"), dm.MixUp(200, mode="sample")
    images, targets = results(dm.OneOf(mixes[0], dm.Cutout(2, fill=255), TURN, mixes[1]))
    mixed = targets.amax(1) < 1
    erased, turned = (images == 255).flatten(1).any(1), equal(images, IMAGE.flip(2, 3))
    assert_shares([mixed, erased, turned], [0.5, 0.25, 0.25])


@pytest.mark.parametrize("mode", ["batch", "pair", "sample"])
def test_a_pair_of_targets_follows_the_samples_that_chose_the_mix(mode):
    levels = torch.arange(64)
    choice = dm.OneOf(dm.MixUp(100, mode=mode), TURN)
    augment = dm.Augment(choice, targets="pair", seed=0, **RAW)
    images, (own, other, lam) = augment(levels.byte().view(-1, 1, 1, 1), levels)
    assert 16 < ((images.flatten() - levels).abs() > 0.1).sum() < 48
    torch.testing.assert_close(lam * own + (1 - lam) * other, images.flatten())


def test_aug_mix_is_a_member_too():
    images, _ = results(dm.OneOf(dm.AugMix(), INVERT, weights=[3, 1]))
    assert equal(images, 255 - IMAGE).float().mean() == pytest.approx(0.25, abs=0.05)
    assert equal(images, IMAGE).float().mean() < 0.2


def test_one_that_is_listed_twice_chooses_twice():
    choice = pickle.loads(pickle.dumps(dm.OneOf(TURN, INVERT)))
    images, _ = results([choice, choice])
    assert_shares([equal(images, IMAGE), equal(images, 255 - IMAGE.flip(2, 3))], [0.5, 0.5])


def test_each_split_chooses_for_itself():
    images, _ = results([dm.OneOf(TURN, INVERT), dm.Splits(3)], 200)
    clean, first, second = images.chunk(3)
    assert equal(clean, IMAGE).all()
    assert equal(first, second).float().mean() == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize(("views", "splits"), [(2, []), (1, [dm.Splits(3)]), (2, [dm.Splits(3)])])
def test_views_and_splits_choose_for_themselves_beside_a_mask(views, splits):
    data = dm.ImageArray(IMAGE.repeat(400, 1, 1, 1), torch.arange(400))
    methods = [dm.OneOf(INVERT, dm.Cutout(2, fill=0)), *splits]
    loader = small_loader(data, 400, crop=dm.Resize(8), flip=0, augment=methods, views=views)
    images = next(iter(loader))[0].round()[400 * views * len(splits) :]
    inverted, erased = equal(images, 255 - IMAGE), (images == 0).flatten(1).any(1)
    assert_shares([inverted, erased], [0.5, 0.5])
    assert images[erased].max() == IMAGE.max()
    first, second = inverted.view(-1, 400)[-2:]
    assert (first == second).float().mean() == pytest.approx(0.5, abs=0.1)


def test_detection_methods_and_erasing_in_boxes():
    scene, rng = scene_of(COUNT, (40, 40), [10, 10, 30, 30]), np.random.default_rng(0)
    scene.final_size = (64, 64)
    members = dm.RandomErasing(p=1, region="object"), dm.Expand((2, 2), p=1), dm.Mosaic()
    planner = Planner(dm.OneOf(*members, dm.DetectionMixUp()), boxes=True)
    planner.draw_edits(rng, scene)
    planner.draw_masks_and_mix(rng, scene)
    tiled = np.bincount(scene.placements.rows[scene.placements.weights == 1], minlength=COUNT) == 4
    blended, erased = scene.pairings()[1] < 1, scene.masks["box"].any(axis=(1, 2))
    expanded = (scene.transforms[:, :2, 2].any(axis=1) | (scene.sizes[:, 0] > 64)) & ~tiled
    groups = erased, expanded & ~blended, tiled, blended
    assert_shares([torch.from_numpy(group) for group in groups], [0.25] * 4)


def test_a_member_that_the_loader_does_not_take_is_refused():
    with pytest.raises(ValueError, match="classification methods"):
        dm.Augment(dm.OneOf(TURN, dm.Expand()))
    with pytest.raises(ValueError, match="keep boxes true"):
        Planner(dm.OneOf(dm.Expand(), dm.MixUp()), boxes=True)
    with pytest.raises(ValueError, match="pixel ops first"):
        dm.Augment([dm.OneOf(TURN, dm.Cutout()), INVERT])


def drawn_with_boxes(method, count, rng):
    scene, planner = scene_of(count, (40, 40), [10, 10, 30, 30]), Planner(method, boxes=True)
    scene.final_size = (64, 64)
    planner.draw_edits(rng, scene)
    planner.draw_masks_and_mix(rng, scene)
    return scene


def test_blends_of_one_class_keep_their_weights_and_never_blend_twice(rng):
    inner = dm.OneOf(dm.DetectionMixUp(lam=0.75), INVERT)
    choice = dm.OneOf(dm.DetectionMixUp(lam=0.25), inner, weights=[1, 4])
    scenes = [drawn_with_boxes(choice, 4, rng) for _ in range(500)]
    lams = torch.from_numpy(np.concatenate([scene.pairings()[1] for scene in scenes]))
    assert_shares([lams == 0.25, lams == 0.75, lams == 1], [0.2, 0.4, 0.4])
    assert max(np.bincount(scene.boxes.samples).max() for scene in scenes) == 2


def test_two_mosaics_never_tile_twice(rng):
    scene = drawn_with_boxes(dm.OneOf(dm.Mosaic((0.5, 0.5)), dm.Mosaic((0.4, 0.6))), 16, rng)
    assert np.bincount(scene.placements.rows).tolist() == [4] * 16


def test_two_aug_mixes_may_share_a_choice(rng):
    planner = Planner(dm.OneOf(dm.AugMix(width=1), dm.AugMix(width=2)))
    weights = [planner.draw(rng, Batch(4, 8, 8)).chains.weights for _ in range(20)]
    assert {each.shape[1] for each in weights} == {2, 3}
    assert all((each[:, 0] < 1).all() for each in weights)


def test_erasing_in_boxes_among_masks_alone(rng):
    choice = dm.OneOf(dm.RandomErasing(p=1, region="object"), dm.Cutout(2**20))
    boxes = torch.from_numpy(drawn_with_boxes(choice, COUNT, rng).masks["box"].copy())
    in_object = ((boxes[:, 0] >= 10) & (boxes[:, 0] <= 30)).all(1)
    assert_shares([in_object, boxes[:, 1].any(1)], [0.5, 0.5])
    with pytest.raises(ValueError, match="needs boxes"):
        dm.Augment(choice)
