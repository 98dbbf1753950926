import inspect
import pickle

import numpy as np
import pytest
import timm.data
import torch
from torch.utils.data import DataLoader

from dali_mix.timm import FastCollateMixup, Mixup
from tests.optional import stats


def flat_images(count, dtype=torch.float32):
    """Each image's level is its label, so a result's mean must match its target."""
    labels = torch.arange(count)
    return labels.view(-1, 1, 1, 1).expand(-1, 3, 9, 12).to(dtype).contiguous(), labels


def test_arguments_and_defaults_are_timms():
    ours, theirs = (inspect.signature(kind).parameters for kind in (Mixup, timm.data.Mixup))
    assert [(p.name, p.default) for p in ours.values()] == [
        (p.name, p.default) for p in theirs.values()
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"mixup_alpha": 0.8, "cutmix_alpha": 1.0, "switch_prob": 0.2, "prob": 0.7},
        {"mixup_alpha": 0.0, "cutmix_alpha": 0.5, "mode": "pair", "correct_lam": False},
        {"mixup_alpha": 0.2, "cutmix_minmax": [0.2, 0.8], "mode": "elem", "label_smoothing": 0.3},
    ],
)
def test_targets_and_pixels_are_distributed_as_timms(arguments):
    torch.manual_seed(0)
    np.random.seed(0)
    outcomes = []
    for kind in Mixup, timm.data.Mixup:
        mixup = kind(num_classes=5, **arguments)
        batches = [mixup(*flat_images(2)) for _ in range(400)]
        outcomes.append(np.array([[y[0, 0], y[0, 4], x[0].mean(), x[0].std()] for x, y in batches]))
    p_values = stats.ks_2samp(*np.round(outcomes, 4), method="asymp").pvalue
    assert p_values.min() > 1e-3


@pytest.mark.parametrize("mode", ["batch", "pair", "elem"])
@pytest.mark.parametrize("count", [1, 5, 6])
def test_pixels_match_targets_in_any_batch(mode, count, device):
    mixup = Mixup(1.0, 1.0, mode=mode, label_smoothing=0, num_classes=count)
    images, labels = (part.to(device) for part in flat_images(count))
    for _ in range(4):
        mixed, targets = mixup(images, labels)
        torch.testing.assert_close(mixed.mean((1, 2, 3)), targets @ labels.float())
    assert torch.equal(images.cpu(), flat_images(count)[0])


def test_the_dtype_and_layout_are_kept(device):
    images, labels = flat_images(4, torch.bfloat16)
    mixed, _ = Mixup()(images.to(device, memory_format=torch.channels_last), labels[:, None])
    assert mixed.dtype == torch.bfloat16
    assert mixed.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(("attribute", "value"), [("mixup_enabled", False), ("mix_prob", 0)])
def test_switched_off_it_only_smooths(multi_label, attribute, value):
    images, labels = flat_images(4)
    labels = torch.ones(4, 4).tril() if multi_label else labels
    ours, theirs = (
        kind(num_classes=4, multi_label=multi_label) for kind in (Mixup, timm.data.Mixup)
    )
    assert not torch.equal(ours(images, labels)[0], images)
    for mixup in ours, theirs:
        setattr(mixup, attribute, value)
    torch.testing.assert_close(ours(images, labels), theirs(images.clone(), labels))


@pytest.mark.parametrize("as_array", [False, True])
def test_collate_gives_rounded_uint8(as_array):
    levels = torch.tensor([0, 100, 255])
    images = [torch.full((3, 4, 4), level, dtype=torch.uint8) for level in levels]
    samples = [(image.numpy() if as_array else image, n) for n, image in enumerate(images)]
    mixed, targets = FastCollateMixup(mode="elem", label_smoothing=0, num_classes=3)(samples)
    assert (mixed.dtype, mixed.shape) == (torch.uint8, (3, 3, 4, 4))
    assert (mixed[:, 0, 0, 0] - targets @ levels.float()).abs().max() < 0.501


def test_the_switch_of_timms_own_loader_reaches_the_collate_fn():
    collate = FastCollateMixup(label_smoothing=0, num_classes=8)
    samples = list(zip(*flat_images(8, torch.uint8), strict=True))
    plain = DataLoader(samples, 4, collate_fn=collate)
    loader = timm.data.loader.PrefetchLoader(plain, device=torch.device("cpu"))
    assert loader.mixup_enabled
    loader.mixup_enabled = False
    assert torch.equal(torch.cat([targets for _, targets in loader]), torch.eye(8))
    assert type(pickle.loads(pickle.dumps(collate))) is FastCollateMixup


def test_workers_draw_differently_and_see_the_switch():
    torch.manual_seed(0)
    collate = FastCollateMixup(label_smoothing=0, num_classes=8)
    samples = list(zip(*flat_images(8, torch.uint8), strict=True))
    loader = DataLoader(samples, 2, collate_fn=collate, num_workers=2, persistent_workers=True)
    assert len({targets.max().item() for _ in range(2) for _, targets in loader}) == 8
    collate.mixup_enabled = False
    assert torch.equal(torch.cat([targets for _, targets in loader]), torch.eye(8))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "half"}, "mode to be one of 'batch', 'pair', 'elem', got 'half'"),
        ({"mixup_alpha": 0}, "mixup_alpha or cutmix_alpha above 0"),
        ({"cutmix_alpha": -1}, "cutmix_alpha"),
        ({"cutmix_minmax": [0.5]}, "cutmix_minmax"),
        ({"switch_prob": 2}, "switch_prob"),
        ({"num_classes": 0}, "num_classes"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        FastCollateMixup(**arguments)


def test_bad_batches_are_refused():
    images, labels = flat_images(4)
    with pytest.raises(ValueError, match=r"dtype .* got torch\.uint8"):
        Mixup()(images.byte(), labels)
    with pytest.raises(ValueError, match="requires_grad"):
        Mixup()(images.clone().requires_grad_(), labels)
    with pytest.raises(ValueError, match="labels from 0 to 2"):
        Mixup(num_classes=3)(images, labels)
    with pytest.raises(ValueError, match=r"torch\.uint8, got torch\.float32"):
        FastCollateMixup()(list(zip(images, labels, strict=True)))
