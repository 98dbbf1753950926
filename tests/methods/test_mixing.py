import numpy as np
import pytest
import torch
from timm.data.mixup import rand_bbox, rand_bbox_minmax
from torchvision.transforms import v2

import dali_mix as dm
from dali_mix.methods.base import Batch
from dali_mix.methods.one_of import resolve
from tests.methods.sampling import SIGNIFICANCE, assert_rate, assert_same_distribution, seed_peers
from tests.optional import stats

MODES = ("batch", "pair", "sample")


def draw(method, rng, count=4000, size=(31, 48), sources=None):
    return resolve(method).draw(rng, Batch(count, *size, sources=sources))


def mix_flat_images(method, count, device, calls=1, **options):
    """Sample i has the value i and the label i."""
    augment = dm.Augment([method], count, normalized=True, seed=0, **options)
    labels = torch.arange(count, device=device)
    images = labels.float().view(-1, 1, 1, 1).expand(-1, 1, 17, 23)
    return [augment(images, labels) for _ in range(calls)]


@pytest.mark.parametrize("alpha", [0.2, 1, 4])
def test_mixup_draws_from_beta(rng, alpha):
    weights = draw(dm.MixUp(alpha, mode="sample"), rng).label_weights
    assert_same_distribution(
        weights, stats.beta(alpha, alpha).rvs(4000, random_state=1).astype("f")
    )


@pytest.mark.parametrize("minmax", [None, (0.2, 0.8)])
def test_cutmix_boxes_follow_timm(rng, minmax):
    seed_peers()
    shape = (3, 31, 48)
    theirs = [
        rand_bbox_minmax(shape, minmax) if minmax else rand_bbox(shape, np.random.beta(0.7, 0.7))
        for _ in range(4000)
    ]
    top, bottom, left, right = np.array(theirs).T
    ours = draw(dm.CutMix(0.7, minmax, mode="sample"), rng)
    assert_same_distribution(ours.rows["box"], np.stack([top, left, bottom, right], axis=1))
    assert_same_distribution(
        ours.label_weights, np.float32(1 - (bottom - top) * (right - left) / (31 * 48))
    )


def test_cutmix_weights_follow_torchvision(rng):
    seed_peers()
    peer, image = v2.CutMix(num_classes=2), torch.empty(2, 1, 224, 224)
    theirs = [peer.make_params([image])["lam_adjusted"] for _ in range(1500)]
    assert_same_distribution(
        draw(dm.CutMix(mode="sample"), rng, size=(224, 224)).label_weights, theirs
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("count", [1, 2, 3, 7, 16])
@pytest.mark.parametrize("minmax", [None, (0.1, 0.9)])
def test_each_labels_weight_is_its_counted_share_of_pixels(device, mode, count, minmax):
    for images, targets in mix_flat_images(dm.CutMix(minmax=minmax, mode=mode), count, device, 8):
        shares = [
            torch.bincount(image.long().ravel(), minlength=count) / (17 * 23) for image in images
        ]
        torch.testing.assert_close(targets, torch.stack(shares))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("count", [1, 2, 5])
def test_mixup_blends_pixels_and_labels_alike(device, mode, count):
    for images, targets in mix_flat_images(dm.MixUp(mode=mode), count, device, 5):
        torch.testing.assert_close(
            images[:, 0, 3, 4], targets @ torch.arange(count, device=device).float()
        )
        assert (targets > 0).sum(dim=1).tolist() == [min(count, 2)] * count


def test_uncorrected_cutmix_keeps_the_drawn_lambda(rng):
    weights = draw(dm.CutMix(correct_lam=False, mode="sample"), rng).label_weights
    assert stats.kstest(weights, "uniform").pvalue > SIGNIFICANCE


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("count", [2, 3, 8, 9])
def test_partners_are_other_samples_and_all_equally_likely(rng, mode, count):
    partners = np.array([draw(dm.MixUp(mode=mode), rng, count).rows["partner"] for _ in range(300)])
    assert (partners != np.arange(count)).all()
    assert_rate(partners[:, 0] == 1, 1 / (count - 1))


def test_modes_share_draws_as_they_say(rng):
    assert len(set(draw(dm.MixUp(), rng, 10).label_weights)) == 1
    assert len(set(draw(dm.MixUp(mode="sample"), rng, 10).label_weights)) == 10
    rows = draw(dm.CutMix(mode="pair"), rng, 10).rows
    assert (rows["partner"][rows["partner"]] == np.arange(10)).all()
    assert (rows["box"][rows["partner"]] == rows["box"]).all()
    assert len(np.unique(rows["box"], axis=0)) == 5


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("count", [6, 7, 8, 16, 31])
def test_crops_of_one_image_are_never_partners(rng, mode, count):
    sources = np.arange(count) % -(-count // 3)
    for _ in range(20):
        mixing = draw(dm.MixUp(mode=mode), rng, count, sources=sources)
        mixed = mixing.label_weights < 1
        assert (sources[mixing.rows["partner"]] != sources)[mixed].all()
        assert mixed.sum() >= count - (mode == "pair" and count % 2)


def test_p_and_weights_give_their_rates(rng):
    method = dm.OneOf(
        dm.MixUp(mode="sample", p=0.5),
        dm.CutMix(minmax=(0.2, 0.5), mode="sample"),
        weights=[3, 1],
        p=0.8,
    )
    rows = draw(method, rng).rows
    assert_rate(rows["weight"] < 1, 0.8 * 0.75 * 0.5)
    assert_rate(rows["box"].any(axis=1), 0.8 * 0.25)
    per_batch = dm.OneOf(dm.MixUp(), dm.CutMix(minmax=(0.2, 0.5)), p=0.6)
    batches = np.array([draw(per_batch, rng, 4).rows["weight"] < 1 for _ in range(1000)])
    assert (batches == batches[:, :1]).all()
    assert_rate(batches[:, 0], 0.3)


def test_sample_pairing_averages_pixels_and_keeps_the_label(device):
    ((images, targets),) = mix_flat_images(dm.SamplePairing(), 6, device)
    assert targets.tolist() == list(range(6))
    partners = 2 * images[:, 0, 0, 0] - targets
    assert sorted(partners.tolist()) == list(range(6))
    assert (partners != targets).all()


@pytest.mark.parametrize("mode", MODES)
def test_pair_targets_say_the_same_as_rows(device, mode):
    method = dm.OneOf(dm.MixUp(mode=mode), dm.CutMix(mode=mode))
    for (_, rows), (_, (first, second, lam)) in zip(
        mix_flat_images(method, 5, device, 4),
        mix_flat_images(method, 5, device, 4, targets="pair"),
        strict=True,
    ):
        assert lam.shape == (() if mode == "batch" else (5,))
        assert (first.dtype, second.dtype, lam.dtype) == (torch.int64, torch.int64, torch.float32)
        eye, lam = torch.eye(5, device=device), lam.view(-1, 1)
        torch.testing.assert_close(lam * eye[first] + (1 - lam) * eye[second], rows)


def test_a_mask_before_the_mix_travels_with_its_image(device):
    images, labels = torch.ones(2, 1, 16, 16, device=device), torch.arange(2)
    early, late = (
        dm.Augment(methods, 2, normalized=True, seed=0)(images, labels)[0].unique().tolist()
        for methods in ([dm.Cutout(), dm.SamplePairing()], [dm.SamplePairing(), dm.Cutout()])
    )
    assert 0.5 in early
    assert late == [0, 1]
