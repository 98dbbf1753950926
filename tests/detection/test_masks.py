import numpy as np
import pytest
import torch

import dali_mix as dm
from dali_mix.core.output_format import IMAGENET_MEAN, IMAGENET_STD
from dali_mix.methods.box_masks import draw_masks
from tests.detection.painted import scene_of, small_loader

MASKS = [
    dm.GridMask(),
    dm.Cutout(),
    dm.HideAndSeek(),
    dm.RandomErasing(p=1),
    dm.RandomErasing(p=1, fill="color", region="both"),
    dm.OneOf(dm.GridMask(), dm.Cutout()),
]


def without_and_with(data, mask, **options):
    options = {"train": False, "size": 64, "pad": True, "std": 1} | options
    return [next(iter(small_loader(data, 12, augment=m, **options))) for m in ([], mask)]


@pytest.mark.parametrize("mask", MASKS)
def test_masks_spare_boxes_and_padding_and_stay_in_range(painted, device, mask):
    (plain, expected), (images, targets) = without_and_with(painted, mask, device=device)
    torch.testing.assert_close(targets, expected)
    assert (images != plain).float().mean() > 0.03
    assert 0 <= images.min() <= images.max() <= 1
    for image, target in zip(images, targets, strict=True):
        height, width = target["content_size"].tolist()
        assert not image[:, height:].any()
        assert not image[:, :, width:].any()


@pytest.mark.parametrize("normalised", [False, True])
def test_a_hole_has_the_mean_colour(painted, normalised):
    form = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD} if normalised else {}
    (plain, _), (images, _) = without_and_with(painted, dm.Cutout(), **form)
    holes = images.permute(0, 2, 3, 1)[(images != plain).any(dim=1)]
    expected = torch.zeros(3) if normalised else torch.tensor(IMAGENET_MEAN)
    torch.testing.assert_close(holes, expected.expand_as(holes))


@pytest.mark.parametrize("region", ["image", "object", "both"])
def test_erasing_goes_where_region_says(painted, region):
    erasing = dm.RandomErasing(p=1, fill=7, area=(0.1, 0.2), region=region)
    (plain, _), (images, targets) = without_and_with(painted, erasing)
    outside, shares = (images != plain).any(dim=1), []
    for erased, target in zip(outside, targets, strict=True):
        edges = torch.cat([target["boxes"][:, :2].floor(), target["boxes"][:, 2:].ceil()], 1)
        patches = [erased[y1:y2, x1:x2] for x1, y1, x2, y2 in edges.long().tolist()]
        shares += [float(patch.float().mean()) for patch in patches]
        for patch in patches:
            patch.fill_(False)
    assert outside.any() == (region != "object")
    assert (min(shares) > 0.06) == (region != "image")


def test_each_object_draws_p_for_itself(rng):
    scene = scene_of(4000, (99, 99), [(0, 0, 40, 40), (50, 50, 99, 99)])
    scene.size = 99, 99
    masks = draw_masks(rng, dm.RandomErasing(region="object"), scene)
    counts = masks["box"].any(axis=2).sum(axis=1)
    np.testing.assert_allclose(np.bincount(counts) / 4000, [0.25, 0.5, 0.25], atol=0.025)


@pytest.mark.parametrize("region", ["object", "both"])
def test_classification_refuses_to_erase_objects(region):
    images = torch.zeros(2, 3, 8, 8, dtype=torch.uint8)
    with pytest.raises(ValueError, match="needs boxes"):
        dm.Augment(dm.RandomErasing(region=region))(images, [0, 1])
