import inspect
import shutil
import subprocess
import sys

import pytest
import timm.data
import timm.loss
import torch
from timm.data.distributed_sampler import OrderedDistributedSampler

import dali_mix as dm
from dali_mix.timm import AugMixDataset, FastCollateMixup, create_loader
from tests.support import assert_same_batches, numbers_in

LEVELS = {"mean": (0, 0, 0), "std": (1 / 255,) * 3, "device": "cpu", "num_threads": 2}


@pytest.fixture
def data(numbered_folder):
    return timm.data.ImageDataset(str(numbered_folder))


def training(data, batch_size=6, **arguments):
    defaults = {"is_training": True, "color_jitter": None, "sampler_seed": 0, **LEVELS}
    return create_loader(data, (3, 16, 16), batch_size, **defaults | arguments)


def erased(images):
    """Of flat images, which have a box of noise."""
    return (images.flatten(1).std(1) > 0.01).tolist()


def test_arguments_and_defaults_are_timms():
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(create).parameters.values()]
        for create in (create_loader, timm.data.create_loader)
    )
    assert ours[:-1] == [(name, None if name == "device" else value) for name, value in theirs]


def test_it_imports_without_timm():
    code = "import sys; sys.modules.update(timm=None, torchvision=None); import dali_mix.timm"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_attributes_that_scripts_use(data, device):
    workers = {"num_workers": 8, "pin_memory": True, "use_multi_epochs_loader": True}
    loader = training(data, device=device, img_dtype=torch.bfloat16, **workers)
    assert (loader.dataset, loader.batch_sampler, loader.device) == (data, None, device)
    assert (len(loader), loader.mixup_enabled) == (37 // 6, False)
    first, second = list(loader), list(loader)
    images, labels = first[0]
    assert (images.dtype, images.device, labels.dtype) == (torch.bfloat16, device, torch.int64)
    assert numbers_in(images) == labels.tolist() != second[0][1].tolist()
    loader.sampler.set_epoch(0)
    assert_same_batches(loader, first)
    with pytest.raises(ValueError, match="FastCollateMixup"):
        loader.mixup_enabled = True


@pytest.mark.parametrize("kind", [FastCollateMixup, timm.data.FastCollateMixup])
def test_mixing_follows_the_collate_fn_and_its_switch(data, kind):
    loader = training(data, 5, collate_fn=kind(1.0, 1.0, label_smoothing=0, num_classes=50))
    images, targets = map(torch.cat, zip(*loader, strict=True))
    torch.testing.assert_close(images.mean((1, 2, 3)), targets @ torch.arange(50.0))
    assert loader.mixup_enabled
    assert targets.amax(1).mean() < 0.9
    loader.mixup_enabled = False
    assert all(targets.amax(1).eq(1).all() and targets.shape == (5, 50) for _, targets in loader)


@pytest.mark.parametrize("wrapper", [AugMixDataset, timm.data.AugMixDataset])
@pytest.mark.parametrize("re_split", [False, True])
def test_splits_come_in_the_form_of_timms_loss(data, wrapper, re_split):
    erasing = {"re_prob": 1.0, "re_mode": "pixel", "re_split": re_split}
    images, labels = next(iter(training(wrapper(data, 3), num_aug_splits=3, **erasing)))
    assert images.flatten(1).median(1).values.tolist() == labels.tolist() == labels[:6].tolist() * 3
    assert erased(images) == [not re_split] * 6 + [True] * 12
    assert timm.loss.JsdCrossEntropy(3)(torch.zeros(18, 37), labels).isfinite()


def test_without_the_prefetcher_splits_are_a_list_whose_first_is_clean(data):
    arguments = {"num_aug_splits": 2, "auto_augment": "augmix-m9", "use_prefetcher": False}
    (clean, augmented), labels = next(iter(training(AugMixDataset(data), **arguments)))
    assert torch.equal(clean, labels.view(6, 1, 1, 1).expand_as(clean).float())
    assert not torch.equal(clean, augmented)


def test_re_split_alone_spares_half_the_batch(data):
    images, _ = next(iter(training(data, re_prob=1.0, re_mode="pixel", re_split=True)))
    assert erased(images) == [False] * 3 + [True] * 3


def test_repeats_leave_the_epochs_length_alone(data):
    loader = training(data, num_aug_repeats=3.0)
    assert [labels.unique(return_counts=True)[1].tolist() for _, labels in loader] == [[3, 3]] * 6


@pytest.mark.parametrize(
    ("arguments", "methods"),
    [
        ({"color_jitter": 0.4}, [dm.ColorJitter(0.4, 0.4, 0.4)]),
        (
            {"color_jitter": (0.1, 0.2, 0.3, 0.1), "color_jitter_prob": 0.5, "vflip": 0.3},
            [dm.VerticalFlip(0.3), dm.ColorJitter(0.1, 0.2, 0.3, 0.1, p=0.5)],
        ),
        (
            {"grayscale_prob": 0.4, "gaussian_blur_prob": 0.6, "re_prob": 0.5, "re_count": 2},
            [
                dm.Grayscale(0.4),
                dm.GaussianBlur(23, p=0.6),
                dm.RandomErasing(0.5, "mean", count=(1, 2)),
            ],
        ),
        (
            {"auto_augment": "rand-m9-mstd0.5-inc1", "color_jitter": 0.4},
            [dm.RandAugment(interpolation="bicubic", fill=(51, 102, 153))],
        ),
    ],
)
def test_arguments_become_our_methods(photo_folder, arguments, methods):
    shared = {"mean": (0.2, 0.4, 0.6), "std": (1, 1, 1), "device": "cpu"}
    geometry = {"scale": (0.5, 0.9), "ratio": (0.5, 1.0), "interpolation": "bicubic"}
    crop = dm.RandomResizedCrop(16, **geometry)
    assert_same_batches(
        training(photo_folder, 24, hflip=0.2, **shared, **geometry, **arguments),
        dm.Loader(photo_folder, 24, crop=crop, flip=0.2, augment=methods, seed=0, **shared),
    )


def test_three_augment_keeps_the_colour_jitter(photo_folder):
    plain, jittered = (
        next(iter(training(photo_folder, auto_augment="3a", color_jitter=jitter)))[0]
        for jitter in (None, 0.4)
    )
    assert not torch.equal(plain, jittered)


@pytest.mark.parametrize("world_size", [2, 4, 40])
def test_evaluation_is_padded_as_timms(data, world_size, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    for rank in 0, world_size - 1:
        monkeypatch.setenv("RANK", str(rank))
        loader = create_loader(data, 8, 9, distributed=True, **LEVELS)
        theirs = OrderedDistributedSampler(data, world_size, rank)
        assert torch.cat([labels for _, labels in loader]).tolist() == list(theirs)
        assert len(loader) == -(-len(theirs) // 9)
        assert loader.sampler.num_valid_samples == theirs.num_valid_samples


def test_training_is_sharded_only_if_distributed(data, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    seen = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        seen += [
            label for _, labels in training(data, distributed=True) for label in labels.tolist()
        ]
    assert len(set(seen)) == len(seen) == 36
    assert len(training(data)) == 6


@pytest.mark.parametrize("options", [{}, {"input_size_choices": [8, 12], "drop_last": False}])
def test_a_distributed_loader_follows_ranks_that_come_later(data, monkeypatch, options):
    loaders = [training(data, distributed=True, **options) for _ in range(2)]
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, loader in enumerate(loaders):
        monkeypatch.setenv("RANK", str(rank))
        expected = training(data, distributed=True, **options)
        torch.testing.assert_close(list(loader), list(expected))


def test_a_bad_file_is_passed_over_as_in_timm(numbered_folder, tmp_path, caplog):
    root = shutil.copytree(numbered_folder, tmp_path / "copy")
    (root / "003" / "image.png").write_bytes(b"")
    images, labels = next(iter(training(timm.data.ImageDataset(str(root)), 37)))
    assert numbers_in(images) == labels.tolist()
    assert 3 not in labels
    assert "003/image.png" in caplog.text


@pytest.fixture
def damaged(numbered_folder, tmp_path):
    """The first sample is bad, as are a run that crosses a batch's end and the last."""
    root = shutil.copytree(numbered_folder, tmp_path / "damaged")
    for number in 0, 8, 9, 10, 36:
        file = root / f"{number:03}" / "image.png"
        file.write_bytes(file.read_bytes()[: 5 * number % 45])
    return str(root)


@pytest.mark.parametrize(("rank", "world_size"), [(0, 1), (0, 2), (1, 2), (3, 4)])
@pytest.mark.parametrize("cache", [None, "ram"])
def test_evaluation_keeps_timms_positions(damaged, rank, world_size, cache, monkeypatch):
    arguments = {"mean": (0, 0, 0), "std": (1 / 255,) * 3, "device": "cpu", "distributed": True}
    with monkeypatch.context() as patch:
        patch.setattr(torch.distributed, "get_world_size", lambda: world_size)
        patch.setattr(torch.distributed, "get_rank", lambda: rank)
        data = timm.data.ImageDataset(damaged)
        theirs = list(timm.data.create_loader(data, 8, 9, num_workers=0, **arguments))
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    monkeypatch.setenv("RANK", str(rank))
    ours = create_loader(timm.data.ImageDataset(damaged), 8, 9, cache=cache, **arguments)
    for _ in range(2):
        torch.testing.assert_close(list(ours), theirs)


def test_gather_has_a_row_for_a_bad_file(damaged):
    loader = create_loader(timm.data.ImageDataset(damaged), 8, 9, **LEVELS)
    labels = torch.cat([labels for _, labels in loader])
    assert torch.equal(loader.loader.gather(labels), labels)
    assert len(loader.loader.skipped) == 5


def test_fields_and_values_pass_through(numbered_folder):
    values = torch.arange(37.0)[:, None] * torch.tensor([1, -2])
    data = dm.ImageList(sorted(numbered_folder.glob("*/*")), values=values)
    images, targets, fields = next(iter(training(data, fields=["index"])))
    assert numbers_in(images) == fields["index"].tolist()
    assert torch.equal(targets, values[fields["index"]])


def test_splits_of_grey_files(numbered_folder):
    data = AugMixDataset(timm.data.ImageDataset(str(numbered_folder), input_img_mode="L"))
    arguments = {"num_aug_splits": 2, "mean": [0], "std": [1 / 255], "device": "cpu"}
    images, labels = next(iter(create_loader(data, (1, 8, 8), 6, True, **arguments)))
    assert images.shape == (12, 1, 8, 8)
    assert numbers_in(images[:6]) == labels[:6].tolist()
    assert not torch.equal(images[:6], images[6:])


@pytest.mark.parametrize(
    "arguments",
    [
        {"tf_preprocessing": True},
        {"input_size_choices": [8, 16], "is_training": False},
        {"input_size_choices": []},
        {"input_size_choices": [8, 0]},
        {"input_size_choices": [(1, 8, 8)]},
        {"input_size_choices": [8], "sampler": [0, 1]},
        {"batch_size_choices": [4], "input_size_choices": [8, 16]},
        {"batch_size_choices": [4, 0], "input_size_choices": [8, 16]},
        {"batch_choice_weights": [1.0], "input_size_choices": [8, 16]},
        {"batch_size_choices": [4]},
        {"batch_choice_weights": [1.0]},
        {"batch_choice_schedule": "progressive"},
        {"batch_schedule_epochs": 3},
        {"num_batches": 3},
        {"collate_fn": list},
        {"num_aug_repeats": 1.5},
        {"num_aug_splits": 3},
        {"train_crop_mode": "other"},
        {"interpolation": "lanczos"},
        {"color_jitter": (0.1, 0.2)},
        {"hflip": 2},
        {"auto_augment": "rand-x1"},
        {"re_mode": "other", "re_prob": 0.5},
        {"grayscale_prob": 0.5, "auto_augment": "augmix"},
        {"crop_mode": "other", "is_training": False},
        {"crop_border_pixels": 2, "crop_mode": "border", "is_training": False},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_what_cannot_be_honoured_is_named(data, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        training(data, **arguments)


def test_other_mistakes_are_named(data):
    with pytest.raises(ValueError, match=r"vflip=0\.5"):
        training(AugMixDataset(data), num_aug_splits=2, vflip=0.5)
    with pytest.raises(ValueError, match=r"num_classes, for 37 classes.* got 10"):
        training(data, collate_fn=FastCollateMixup(num_classes=10))
    with pytest.raises(ValueError, match="channels in input_size"):
        create_loader(data, (4, 8, 8), 2)
    with pytest.raises(TypeError, match="re_probability"):
        training(data, re_probability=0.5)
