"""Class masks follow their pixels, and predictions find their way back."""

import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import dali_mix as dm
from dali_mix.decode import known_masks
from dali_mix.decode.fetching import Fetcher, Read
from tests.detection.blobs import paint_in, settled
from tests.support import RAW

NEAREST = {"interpolation": "nearest"}
BACK = ["original_size", "to_original", "original_mask"]
EXACT = {
    "crop": {"crop": dm.RandomCrop(96)},
    "resized crop": {"crop": dm.RandomResizedCrop(64, **NEAREST)},
    "centre crop": {"crop": dm.CenterCrop(64, 0.9, **NEAREST)},
    "upside down": {"crop": dm.RandomCrop(96), "augment": dm.VerticalFlip()},
    "jittered crop": {"crop": dm.RandomCrop(64, **NEAREST), "augment": dm.ScaleJitter((0.5, 2))},
    "turned crop": {
        "crop": dm.RandomCrop(64, **NEAREST),
        "augment": [dm.Rotate(), dm.ScaleJitter((0.5, 2)), dm.Perspective(), dm.CutMix()],
    },
    "letterbox crop": {"crop": dm.Letterbox(64, **NEAREST), "augment": dm.Rot90()},
    "cut mix": {"crop": dm.RandomCrop(96, padding=8), "augment": dm.CutMix(mode="sample")},
    "views": {"crop": dm.RandomCrop(64), "augment": dm.CutMix(), "views": 2, "repeats": 2},
    "cache": {"crop": dm.RandomCrop(64), "cache": "ram"},
}


def loader_of(data, batch_size=4, **options):
    defaults = {"seed": 0, "num_threads": 2, "device": "cpu"}
    return dm.SegmentationLoader(data, batch_size, **defaults | RAW | options)


def pairs(data, **options):
    with loader_of(data, **options) as loader:
        for images, masks in [*loader, *loader]:
            assert (masks.dtype, masks.shape) == (torch.int64, images[:, 0].shape)
            yield from zip(images, masks.numpy(), strict=True)


@pytest.mark.parametrize("case", EXACT)
def test_each_mask_equals_its_paint_and_padding_is_ignored(blobs, case):
    found = list(pairs(blobs[1], ignore_index=-100, **EXACT[case]))
    paints, masks = [paint_in(image, -100) for image, _ in found], [mask for _, mask in found]
    assert (np.array(masks) > 0).mean() > 0.1
    assert np.not_equal(paints, masks).mean() <= (0.001 if " crop" in case else 0)


@pytest.mark.parametrize(
    "options",
    [
        {"size": 100},
        {"size": 200, "augment": [dm.Mosaic(), dm.Rotate()]},
        {"crop": dm.RandomCrop(128), "augment": dm.ScaleJitter((1, 2))},
        {"size": (90, 150), "augment": dm.Expand((1, 2))},
    ],
)
def test_filtered_images_agree_away_from_edges(blobs, options):
    found = list(pairs(blobs[1], **options))
    assert any((mask == 255).any() for _, mask in found)
    for image, mask in found:
        assert np.array_equal(paint_in(image, 255)[settled(mask)], mask[settled(mask)])


def test_masks_follow_a_policys_warps(blobs):
    policy = dm.Policy([[("Rotate", 1, 8), ("ShearX", 1, 8)]])
    augment = dm.AutoAugment(policy, interpolation="nearest")
    for image, mask in pairs(blobs[1], crop=dm.RandomCrop(96), augment=augment):
        assert (paint_in(image, 255) != mask)[settled(mask)].mean() < 0.001


def test_a_mirrored_border_is_padding_too(blobs):
    crop = dm.RandomCrop(130, padding_mode="reflect")
    ((image, mask), *_) = pairs(blobs[1], crop=crop, shuffle=False)
    assert (paint_in(image, 255) != 255).all()
    assert (mask != 255).sum() == blobs[0].sizes[0].prod()


def test_colours_and_erasing_leave_the_masks_alone(blobs):
    augment = [dm.PhotometricDistort(), dm.ColorJitter(), dm.Cutout(8)]
    plain, changed = (list(pairs(blobs[1], size=48, flip=0, augment=a)) for a in (None, augment))
    for (image, mask), (other_image, other_mask) in zip(plain, changed, strict=True):
        assert np.array_equal(mask, other_mask)
        assert not torch.equal(image, other_image)


@pytest.mark.parametrize("crop", [dm.RandomCrop(250), dm.Resize((200, 250))])
def test_evaluation_maps_ids_and_scores_back(blobs, crop):
    with loader_of(blobs[1], 5, crop=crop).for_eval(blobs[1], fields=["index", *BACK]) as loader:
        batches = list(loader)
    assert sum(len(masks) for _, masks, _ in batches) == 12
    for _, masks, fields in batches:
        scores = F.avg_pool2d(F.one_hot(masks.clamp(max=49), 50).permute(0, 3, 1, 2).float(), 2)
        ids, blended = loader.to_original(masks, fields), loader.to_original(scores, fields)
        for place, index in enumerate(fields["index"].tolist()):
            truth = torch.from_numpy(blobs[1][index][1].astype(np.int64))
            assert torch.equal(fields["original_mask"][place], truth)
            assert torch.equal(ids[place], truth)
            assert (blended[place].argmax(0) == truth).float().mean() > 0.985


def test_the_recipe_scales_the_short_side(blobs):
    lone, recipe = torch.utils.data.Subset(blobs[1], [0] * 100), dm.recipes.get("ade20k", size=32)
    with loader_of(lone, 100, fields=["to_original"], **recipe) as loader:
        steps = next(iter(loader))[2]["to_original"][:, 1, 1].numpy()
    factors = blobs[0].sizes[0].min() / steps / 32
    assert np.quantile(factors, [0, 0.5, 1]) == pytest.approx([0.5, 1.25, 2], abs=0.15)


def test_a_flip_is_undone(blobs):
    with loader_of(blobs[1], size=256, flip=1, train=False, fields=BACK) as loader:
        _, masks, fields = next(iter(loader))
    assert all(map(torch.equal, loader.to_original(masks, fields), fields["original_mask"]))


def test_what_cannot_be_mapped_back_is_refused(blobs):
    with loader_of(blobs[1], crop=dm.CenterCrop(32), train=False, fields=BACK) as loader:
        _, masks, fields = next(iter(loader))
    with pytest.raises(ValueError, match="whole images, got some for a crop"):
        loader.to_original(masks, fields)
    with pytest.raises(ValueError, match=r'fields=\["original_size", "to_original"\]'):
        loader.to_original(masks, {})
    with pytest.raises(ValueError, match=r"got \(3, 32, 32\)"):
        loader.to_original(masks[1:], fields)


@pytest.mark.parametrize(("room", "read_again"), [(1 << 30, 0), (1, 11)])
def test_a_cache_spares_the_masks_that_it_has_room_for(blobs, monkeypatch, room, read_again):
    monkeypatch.setattr(known_masks, "MAX_BYTES", room)
    options = {"batch_size": 12, "size": 40, "fields": ["path"]}
    with (
        loader_of(blobs[1], **options) as plain,
        loader_of(blobs[1], cache="ram", **options) as kept,
    ):
        expected = [*plain, *plain][1]
        list(kept)
        monkeypatch.setattr(blobs[1], "read_sample", read := Mock(wraps=blobs[1].read_sample))
        ((_, masks, fields),) = kept
    assert torch.equal(masks, expected[1])
    assert (fields, read.call_count) == (expected[2], read_again)


def test_several_threads_decode_the_same_masks_and_name_a_bad_one(blobs, tmp_path):
    with loader_of(blobs[1], size=40) as few, loader_of(blobs[1], size=40, num_threads=8) as many:
        torch.testing.assert_close(list(few), list(many), rtol=0, atol=0)
    root = shutil.copytree(Path(blobs[1].paths[0]).parents[1], tmp_path / "copy")
    (root / "masks" / "07.png").write_bytes(b"\x89PNG")
    data = dm.SegmentationFolder(root / "images", root / "masks")
    with pytest.raises(dm.BadImageError, match=r"masks/07\.png"):
        list(loader_of(data, size=40, num_threads=8))
    with loader_of(data, size=40, num_threads=8, train=False, on_error="skip") as loader:
        assert sum(len(masks) for _, masks in loader) == 11


def test_a_run_resumes_and_takes_updates(blobs):
    first, second = (loader_of(blobs[1], **EXACT["cut mix"]) for _ in range(2))
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(list(second), list(batches), rtol=0, atol=0)
    second.update(size=40)
    assert next(iter(second))[1].shape == (4, 40, 40)
    second.update(crop=dm.RandomCrop(24))
    assert next(iter(second))[1].shape == (4, 24, 24)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": dm.MixUp()}, "masks can follow"),
        ({"augment": dm.OneOf(dm.CutMix(), dm.MixUp())}, "masks can follow"),
        ({"augment": dm.AugMix()}, "masks can follow"),
        ({"augment": dm.Apply(torch.fliplr)}, "masks can follow"),
        ({"augment": [dm.RandomCrop(8)]}, "a crop goes in crop="),
        ({"augment": dm.IoUCrop()}, "need no boxes"),
        ({"augment": dm.Expand(), "crop": dm.RandomCrop(8)}, "size= in place of crop="),
        ({"crop": 512}, "crop to be such as"),
        ({"ignore_index": 0.5}, "ignore_index"),
        ({"fields": ["original"]}, "original_mask"),
    ],
)
def test_bad_arguments_are_named(blobs, options, message):
    with pytest.raises(ValueError, match=message):
        loader_of(blobs[1], **options)


def test_each_view_gets_its_own_mosaic(blobs):
    found = list(pairs(blobs[1], size=160, views=2, augment=dm.Mosaic()))
    assert len(found) == 48
    assert not np.array_equal(found[0][1], found[4][1])
    for image, mask in found:
        assert np.array_equal(paint_in(image, 255)[settled(mask)], mask[settled(mask)])


def test_evaluation_keeps_a_letterbox(blobs):
    crop = dm.Letterbox(256, fill=114)
    with loader_of(blobs[1], crop=crop).for_eval(blobs[1], fields=BACK) as loader:
        images, masks, fields = next(iter(loader))
    assert images[:, 0][masks == 255].round().unique().tolist() == [114]
    assert all(map(torch.equal, loader.to_original(masks, fields), fields["original_mask"]))


def test_predictions_go_back_from_the_size_that_the_batch_has(blobs):
    with loader_of(blobs[1], sizes=[256], train=False, fields=BACK) as loader:
        _, masks, fields = next(iter(loader))
    assert all(map(torch.equal, loader.to_original(masks, fields), fields["original_mask"]))
    loader.update(sizes=[256, 512])
    with pytest.raises(ValueError, match="one size to map masks back"):
        loader.to_original(masks, fields)


class Flipping:
    """Mirrors a sample at every other read."""

    def __init__(self, folder):
        self.folder, self.reads = folder, np.zeros(len(folder), int)

    def __len__(self):
        return len(self.folder)

    def __getitem__(self, index):
        path, mask = self.folder[index]
        self.reads[index] += 1
        step = (1, -1)[self.reads[index] % 2]
        return np.array(Image.open(path))[:, ::step].copy(), mask[:, ::step]


def test_a_cache_is_refused_for_masks_that_move_at_random(blobs):
    with pytest.raises(ValueError, match="random transforms"):
        loader_of(Flipping(blobs[1]), cache="ram")


def test_an_image_that_was_read_ahead_gets_no_mask_from_a_later_read(blobs):
    read = Read(Fetcher(dm.MapSegmentation(Flipping(blobs[1])), None), np.array([0, 1]), ())
    read.run()
    samples = read.fetch(np.array([0, 2]), np.ones(2, bool), ())  # as after a skip
    for image, mask in zip(samples.images, samples.masks, strict=True):
        assert np.array_equal(np.asarray(image.image)[..., 0], mask)
