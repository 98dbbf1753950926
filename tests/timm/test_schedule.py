import pickle
import shutil

import pytest
import timm.data
import torch

from dali_mix.timm import FastCollateMixup, create_loader
from tests.support import assert_same_batches, numbers_in

SIZES = {"input_size_choices": [8, (10, 12), (3, 16, 16)], "batch_size_choices": [6, 4, 2]}
PROGRESSIVE = {"batch_choice_schedule": "progressive", "batch_schedule_epochs": 3}


def scheduled(folder, create=create_loader, **arguments):
    levels = {"mean": (0, 0, 0), "std": (1 / 255,) * 3, "device": "cpu", "num_workers": 0}
    arguments = SIZES | levels | {"color_jitter": None, "sampler_seed": 0} | arguments
    return create(timm.data.ImageDataset(str(folder)), (3, 16, 16), 4, True, **arguments)


def shapes(batches):
    return [images.shape for images, _ in batches]


def labels_of(batches):
    return torch.cat([labels for _, labels in batches]).tolist()


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"batch_size_choices": None, "batch_choice_seed": 5},
        {"batch_choice_weights": [3, 0, 1], "num_batches": 20},
        PROGRESSIVE,
        PROGRESSIVE | {"batch_schedule_spread": 0, "batch_schedule_random_mix": 0.5},
    ],
)
def test_the_schedule_is_timms(numbered_folder, arguments):
    ours = scheduled(numbered_folder, **arguments)
    theirs = scheduled(numbered_folder, timm.data.create_loader, **arguments)
    assert ours.batch_sampler.average_batch_size == theirs.batch_sampler.average_batch_size
    assert ours.batch_sampler.batch_sizes == theirs.batch_sampler.batch_sizes
    for epoch in 2, 0, 1:
        ours.batch_sampler.set_epoch(epoch)
        theirs.batch_sampler.set_epoch(epoch)
        batches = list(ours)
        assert shapes(batches) == shapes(theirs)
        assert len(batches) == len(ours) == len(ours.batch_sampler) == len(theirs)
        labels = labels_of(batches)
        assert [number for images, _ in batches for number in numbers_in(images)] == labels
        assert len(set(labels[:37])) == len(labels[:37])


def test_ranks_share_timms_shapes_and_split_the_samples(numbered_folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.distributed, "get_world_size", lambda: 2)
        patch.setattr(torch.distributed, "get_rank", lambda: 1)
        theirs = shapes(scheduled(numbered_folder, timm.data.create_loader, distributed=True))
    monkeypatch.setenv("WORLD_SIZE", "2")
    seen = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        batches = list(scheduled(numbered_folder, distributed=True))
        assert shapes(batches) == theirs
        seen += labels_of(batches)
    assert len(set(seen)) == len(seen) == 36


def test_every_epoch_and_pass_has_its_own_order(numbered_folder):
    loader = scheduled(numbered_folder, num_batches=40)
    first, second = labels_of(loader), labels_of(loader)
    assert sorted(first[:37]) == sorted(first[37:74]) == list(range(37))
    assert first[37:74] != first[:37] != second[:37]


@pytest.mark.parametrize("taken", [3, 12])
def test_a_state_resumes_inside_an_epoch(numbered_folder, taken):
    arguments = PROGRESSIVE | {"num_batches": 12, "re_prob": 0.5, "re_mode": "pixel"}
    loader, resumed = (scheduled(numbered_folder, **arguments) for _ in range(2))
    loader.batch_sampler.set_epoch(1)
    batches = iter(loader)
    for _ in range(taken):
        next(batches)
    resumed.loader.load_state_dict(loader.loader.state_dict())
    resumed.batch_sampler.set_epoch(1)
    assert_same_batches(resumed, batches)
    assert_same_batches(pickle.loads(pickle.dumps(resumed)), loader)


@pytest.mark.parametrize("cache", [None, "ram"])
def test_mixing_repeats_and_bad_files_keep_the_shapes(numbered_folder, tmp_path, device, cache):
    root = shutil.copytree(numbered_folder, tmp_path / "copy")
    (root / "003" / "image.png").write_bytes(b"")
    mixup = FastCollateMixup(1.0, 1.0, label_smoothing=0, num_classes=37)
    options = {"num_aug_repeats": 2, "collate_fn": mixup, "device": device, "cache": cache}
    loader = scheduled(root, num_batches=60, **options)
    batches = list(loader)
    assert shapes(batches) == shapes(scheduled(numbered_folder, num_batches=60))
    assert len(loader.loader.skipped) == 1
    for images, targets in batches:
        levels = targets.cpu() @ torch.arange(37.0)
        torch.testing.assert_close(images.mean((1, 2, 3)).cpu(), levels)
    assert torch.cat([targets for _, targets in batches]).amax(1).mean() < 0.95


def test_repeats_share_a_batch(numbered_folder):
    for _, labels in scheduled(numbered_folder, num_aug_repeats=2):
        assert set(labels.unique(return_counts=True)[1].tolist()) == {2}


def test_other_sizes_cannot_overrule_the_schedule(numbered_folder):
    for change in {"size": 8}, {"sizes": [8, 12]}:
        with pytest.raises(ValueError, match="which the schedule sets"):
            scheduled(numbered_folder).loader.update(**change)
    with pytest.raises(ValueError, match="input_size_choices or sizes"):
        scheduled(numbered_folder, sizes=[8, 12])
