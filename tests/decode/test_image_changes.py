"""A cached image is only ever served with a target that was read with the same image."""

import time

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import Subset

import dali_mix as dm
from dali_mix.decode import known_masks, known_targets
from tests.decode.test_shared_store import flat
from tests.support import RAW, decoded_shares, numbers_in, small_loader

COUNT = 6
FORMS = {
    "bytes": flat,
    "pillow": lambda level: Image.new("RGB", (12, 10), (level,) * 3),
    "deep": lambda level: np.full((10, 12), 257 * level, np.uint16),
}


class Shifting:
    """Each image's grey level is its target, and both follow `shift()`."""

    classes = tuple(map(str, range(200)))

    def __init__(self, target=int, image=flat, shift=None, seconds=0):
        self.epoch, self.target, self.image, self.seconds = 0, target, image, seconds
        self.shift = shift or (lambda: self.epoch)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        time.sleep(self.seconds)
        level = (index + 10 * self.shift()) % 200
        return self.image(level), self.target(level)


def mask_of(level):
    return np.full((10, 12), level, np.uint8)


@pytest.fixture(params=["ram", "shared ram", "jpeg", "disk"])
def options(request, tmp_path):
    cache = {"jpeg": dm.Cache("ram", quality=100), "disk": dm.Cache("disk", folder=tmp_path)}
    return {"cache": cache.get(request.param, "ram"), "train": False, "device": "cpu"} | (
        {"rank": 0, "world_size": 2} if request.param == "shared ram" else {}
    )


def pairs(loader):
    """Each image's level, with its label or its mask's id."""
    return [
        pair
        for images, targets in loader
        for pair in zip(
            numbers_in(images), targets.view(len(images), -1)[:, 0].tolist(), strict=True
        )
    ]


def loader_of(data, options):
    if data.target is int:
        return small_loader(data, 3, **options)
    return dm.SegmentationLoader(data, 3, crop=dm.Resize(8), **RAW, **options)


@pytest.mark.parametrize(("target", "form"), [(int, "bytes"), (mask_of, "pillow"), (int, "deep")])
def test_a_transform_that_is_seeded_by_the_epoch_is_followed(options, target, form, caplog):
    data = Shifting(target, FORMS[form])
    with loader_of(data, options) as loader:
        first = pairs(loader)
        for data.epoch in (1, 1, 2, 0):
            assert pairs(loader) == [(level + 10 * data.epoch,) * 2 for level, _ in first]
    assert caplog.text.count("another image for sample") == 1


@pytest.mark.parametrize("target", [int, mask_of])
@pytest.mark.parametrize("room", [1, 1 << 20])
def test_a_change_that_no_attribute_shows_parts_no_pair(options, target, room, monkeypatch):
    monkeypatch.setattr(known_masks, "MAX_BYTES", room)
    monkeypatch.setattr(known_targets, "_MAX_BYTES", room)
    epoch = 0
    with loader_of(Shifting(target, shift=lambda: epoch), options) as loader:
        for epoch in range(3):  # noqa: B007
            assert all(level == target for level, target in pairs(loader))


@pytest.mark.parametrize("seconds", [0, 0.005])
def test_a_random_transform_parts_no_pair_when_samples_are_drawn_twice(seconds):
    draws = iter(range(10**6))
    data = Shifting(shift=draws.__next__, seconds=seconds)
    with small_loader(data, 3, cache="ram", sampler=[0, 1, 0, 1, 0, 2, 2, 1, 3] * 4) as loader:
        for _ in range(3):
            assert all(level == label for level, label in pairs(loader))


def test_a_list_that_is_shuffled_in_place_keeps_its_pairs(options):
    rows = [(flat(level), level) for level in range(COUNT)]
    with small_loader(Subset(rows, range(COUNT)), 3, **options) as loader:
        first = pairs(loader)
        rows.reverse()
        assert pairs(loader) == [(COUNT - 1 - level,) * 2 for level, _ in first]


def test_new_labels_alone_cost_no_decoding(monkeypatch):
    data = Shifting(shift=lambda: 0, target=lambda level: level + data.epoch)
    with small_loader(data, 3, cache="ram", train=False) as loader:
        list(loader)
        decoded, data.epoch = decoded_shares(monkeypatch), 1
        assert pairs(loader) == [(level, level + 1) for level in range(COUNT)]
    assert not decoded


def test_boxes_that_move_are_refused_as_without_a_cache(options):
    data = Shifting(lambda level: {"boxes": [[1, 1, 5 + level // 10, 5]], "labels": [1]})
    with dm.DetectionLoader(Subset(data, range(COUNT)), 3, size=8, **options) as loader:
        list(loader)
        data.epoch = 1
        with pytest.raises(ValueError, match="boxes to stay the same"):
            list(loader)
