import pytest
import torch
from PIL import Image

import dali_mix as dm
from dali_mix.methods.planner import Planner
from tests.detection.painted import small_loader, write_painted
from tests.engine.runs import array_loader
from tests.support import RAW, assert_same_batches


@pytest.fixture
def images(rng, device):
    return torch.from_numpy(rng.integers(256, size=(40, 3, 6, 6), dtype="u1")).to(device)


def augmented(images, *methods):
    return dm.Augment(methods, seed=0, **RAW)(images, torch.arange(len(images)))[0].round()


def test_it_runs_in_its_place_among_the_pixel_ops(images):
    halve = dm.Apply(lambda batch: batch // 2)
    result = augmented(images, dm.Invert(p=1), halve, dm.Invert(p=1), halve)
    assert torch.equal(result, (255 - (255 - images) // 2) // 2)


@pytest.mark.parametrize("function", [torch.Tensor.zero_, lambda batch: batch.transpose(2, 3)])
def test_the_callers_images_are_never_changed(images, function):
    before = images.clone()
    assert torch.equal(augmented(images, dm.Apply(function)), function(before.clone()))
    assert torch.equal(images, before)


def test_p_is_drawn_for_each_sample(images):
    result = augmented(images, dm.Apply(torch.bitwise_not, p=0.5))
    changed = (result != images).flatten(1).any(dim=1)
    assert 10 < changed.sum() < 30
    assert torch.equal(result[changed], ~images[changed])


def test_in_a_loader_it_leaves_the_data_alone(device):
    loader = array_loader(
        8, augment=dm.Apply(torch.Tensor.bitwise_not_), device=device, train=False
    )
    expected = array_loader(8, augment=dm.Invert(p=1), device=device, train=False)
    for _ in range(2):
        assert_same_batches(loader, expected)


@pytest.mark.parametrize(
    ("function", "got"),
    [
        (torch.Tensor.float, "a torch.float32 tensor"),
        (lambda batch: batch[..., 1:], r"shape \(40, 3, 6, 5\)"),
        (lambda batch: None, "a NoneType"),
    ],
)
def test_a_wrong_result_is_named(images, function, got):
    with pytest.raises(ValueError, match=f"Apply's function to return a torch.uint8 .*got .*{got}"):
        augmented(images, dm.Apply(function))


@pytest.mark.parametrize("before", [[], [dm.Mosaic(), dm.Rotate()], [dm.DetectionMixUp()]], ids=len)
def test_a_function_that_moves_nothing_works_with_boxes(tmp_path, before):
    data, invert = write_painted(tmp_path, 4), dm.Apply(torch.bitwise_not, moves_pixels=False)
    (images, targets), (plain, plain_targets) = (
        next(iter(small_loader(data, augment=augment, flip=0)))
        for augment in ([*before, invert], before)
    )
    assert torch.equal(images.round(), 255 - plain.round())
    torch.testing.assert_close(targets, plain_targets)


def test_a_function_that_moves_nothing_works_with_class_masks(tmp_path, rng):
    for folder, shape in ("images", (9, 9, 3)), ("masks", (9, 9)):
        (tmp_path / folder).mkdir()
        Image.fromarray(rng.integers(9, size=shape, dtype="u1")).save(tmp_path / folder / "a.png")
    data = dm.SegmentationFolder(tmp_path / "images", tmp_path / "masks")
    (images, masks), (plain, plain_masks) = (
        next(iter(dm.SegmentationLoader(data, 1, size=16, augment=augment, flip=0, **RAW)))
        for augment in (dm.Apply(torch.bitwise_not, moves_pixels=False), None)
    )
    assert torch.equal(images.round(), 255 - plain.round())
    assert torch.equal(masks, plain_masks)


def test_with_boxes_it_must_move_nothing_and_follow_the_geometry():
    still = dm.Apply(torch.bitwise_not, moves_pixels=False)
    with pytest.raises(ValueError, match="moves_pixels=False"):
        Planner(dm.Apply(torch.fliplr), boxes=True)
    with pytest.raises(ValueError, match="Rotate before Apply"):
        Planner([still, dm.Rotate()], boxes=True)
    with pytest.raises(ValueError, match="DetectionMixUp after CopyPaste"):
        Planner([still, dm.DetectionMixUp(), dm.CopyPaste()], boxes=True)
