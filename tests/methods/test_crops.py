import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import dali_mix as dm
from tests.methods.sampling import assert_rate, assert_same_distribution, seed_peers


@pytest.mark.parametrize("size", [(375, 500), (20, 400), (300, 30), (7, 5)])
def test_random_resized_crop_follows_torchvision(rng, size):
    seed_peers()
    peer, image = v2.RandomResizedCrop(224), torch.empty(3, *size)
    theirs = [[*peer.make_params([image]).values()] for _ in range(1500)]
    boxes = dm.RandomResizedCrop().draw(rng, np.full((6000, 2), size))["box"]
    assert_same_distribution(np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]), theirs)


@pytest.mark.parametrize(
    "crop",
    [dm.RandomResizedCrop((24, 40)), dm.CenterCrop((24, 40), 0.875), dm.Resize((24, 40))],
    ids=str,
)
def test_windows_lie_inside_images_of_any_size(rng, crop):
    sizes = np.rint(np.exp(rng.uniform(0, 9, (5000, 2)))).astype(int)
    windows = crop.draw(rng, sizes)
    starts, ends = windows["box"][:, :2], windows["box"][:, 2:]
    assert ((starts >= 0) & (starts < ends) & (ends <= sizes)).all()
    assert (windows["origin"] + windows["scale"] * crop.shape <= ends - starts + 0.01).all()


def test_random_crop_reaches_every_offset_of_the_padded_image(rng):
    boxes = dm.RandomCrop((32, 30), padding=4).draw(rng, np.full((2000, 2), 32))["box"]
    assert set(boxes[:, 0]) == set(range(-4, 5))
    assert set(boxes[:, 1]) == set(range(-4, 7))
    assert (boxes[:, 2:] - boxes[:, :2] == (32, 30)).all()


@pytest.mark.parametrize("padding", [(2, 0), (1, 0, 3, 2)])
def test_padding_has_torchvisions_order(rng, padding):
    left, top, right, bottom = v2.RandomCrop(8, padding).make_params([torch.empty(3, 8, 8)])[
        "padding"
    ]
    boxes = dm.RandomCrop(8, padding).draw(rng, np.full((200, 2), 8))["box"]
    assert set(boxes[:, 0]) == set(range(-top, bottom + 1))
    assert set(boxes[:, 1]) == set(range(-left, right + 1))


def test_random_crop_keeps_all_of_an_image_that_is_too_small(rng):
    boxes = dm.RandomCrop(8).draw(rng, np.full((200, 2), 5))["box"]
    assert set(boxes[:, :2].ravel()) == {-3, -2, -1, 0}


def test_flips_and_random_filters_have_their_rates(rng):
    windows = dm.Resize(interpolation="random").draw(rng, np.full((4000, 2), 9), flip=0.3)
    assert_rate(windows["flip"], 0.3)
    assert_rate(windows["filter"] == dm.tables.Filter.BICUBIC, 0.5)


@pytest.mark.parametrize(
    ("crop", "crop_pct", "expected"),
    [
        (
            dm.RandomResizedCrop(96, interpolation="bicubic"),
            None,
            dm.CenterCrop(96, 0.875, interpolation="bicubic"),
        ),
        (dm.RandomResizedCrop(96), 0.95, dm.CenterCrop(96, 0.95)),
        (dm.RandomCrop(32, padding=4), None, dm.Resize(32)),
        (dm.Resize((256, 128)), None, dm.Resize((256, 128))),
        (dm.CenterCrop(64, 1.0), None, dm.CenterCrop(64, 1.0)),
    ],
)
def test_each_crop_has_its_evaluation_crop(crop, crop_pct, expected):
    assert crop.for_eval(crop_pct) == expected
