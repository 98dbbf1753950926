import numpy as np
import pytest
import timm
import timm.data
import torch
import torchvision
from torchvision.transforms import v2

import dali_mix as dm
from dali_mix import recipes
from dali_mix.timm import create_loader
from tests.support import assert_same_batches, photograph


@pytest.fixture(scope="module")
def small_images():
    rng = np.random.default_rng(0)
    return dm.ImageArray(np.stack([photograph(rng, 32, 32) for _ in range(8)]), np.arange(8) % 3)


@pytest.mark.parametrize(
    ("name", "images", "size", "targets"),
    [
        ("deit", 8, 224, (8, 3)),
        ("rsb-a1", 8, 224, (8, 3)),
        ("rsb-a2", 8, 224, (8, 3)),
        ("rsb-a3", 8, 160, (8, 3)),
        ("torchvision-v2", 8, 176, (8, 3)),
        ("cutout-cifar10", 8, 32, (8,)),
        ("cutout-cifar100", 8, 32, (8,)),
        ("cutmix-cifar", 8, 32, (8, 3)),
        ("augmix-cifar", 24, 32, (8,)),
    ],
)
def test_each_recipe_trains(small_images, name, images, size, targets):
    recipe = recipes.get(name)
    ((batch, labels),) = dm.Loader(small_images, 8, device="cpu", **recipe)
    assert (batch.shape, labels.shape) == ((images, 3, size, size), targets)
    assert name in recipes.names()
    assert recipe.source


def timms_evaluation(model):
    config = timm.get_pretrained_cfg(model).to_dict()
    test_size = model.endswith("a3_in1k")  # the others' is the later 288, not the paper's 224
    return timm.data.create_transform(
        **timm.data.resolve_data_config(pretrained_cfg=config, use_test_size=test_size)
    )


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("deit", lambda: timm.data.create_transform(224, interpolation="bicubic")),
        ("rsb-a1", lambda: timms_evaluation("resnet50.a1_in1k")),
        ("rsb-a2", lambda: timms_evaluation("resnet50.a2_in1k")),
        ("rsb-a3", lambda: timms_evaluation("resnet50.a3_in1k")),
        ("torchvision-v2", torchvision.models.ResNet50_Weights.IMAGENET1K_V2.transforms),
    ],
)
def test_for_eval_is_the_published_evaluation(photo_folder, name, published):
    loader = dm.Loader(photo_folder, 4, device="cpu", **recipes.get(name)).for_eval(photo_folder)
    reference = torchvision.datasets.ImageFolder(photo_folder, published())
    expected = torch.stack([reference[index][0] for index in range(4)])
    torch.testing.assert_close(next(iter(loader))[0], expected, atol=2.5 / 255 / 0.224, rtol=0)


def test_cifar_is_evaluated_whole(small_images):
    train = dm.Loader(small_images, 8, device="cpu", **recipes.get("augmix-cifar"))
    ((images, _),) = train.for_eval(small_images)
    pixels = torch.from_numpy(small_images.pixels).permute(0, 3, 1, 2) / 255
    torch.testing.assert_close(images, v2.Normalize([0.5] * 3, [0.5] * 3)(pixels))


def test_rsb_a2_is_what_timms_flags_give(photo_folder):
    flags = {
        "auto_augment": "rand-m7-mstd0.5-inc1",
        "interpolation": "random",
        "num_aug_repeats": 3,
    }
    mixup = timm.data.FastCollateMixup(0.1, 1.0, label_smoothing=0, num_classes=3)
    shared = {"seed": 0, "device": "cpu"}
    assert_same_batches(
        dm.Loader(photo_folder, 12, **recipes.get("rsb-a2", **shared)),
        create_loader(photo_folder, 224, 12, True, collate_fn=mixup, **flags, **shared),
    )


def test_changes_touch_only_the_copy():
    changed = recipes.get("RSB_A3", repeats=2)
    changed["augment"].clear()
    fresh = recipes.get("rsb-a3")
    assert (changed["repeats"], fresh["repeats"], len(fresh["augment"])) == (2, 1, 2)
    assert fresh["crop"].for_eval(1.0) == dm.CenterCrop(224, 1.0, interpolation="bicubic")


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"one of 'deit', 'rsb-a1', .* got 'vit'"):
        recipes.get("vit")
