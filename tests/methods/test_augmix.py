import numpy as np
import pytest
import torch

import dali_mix as dm
from dali_mix.methods.base import Batch
from dali_mix.tables import OpCode
from tests.methods.sampling import assert_rate, assert_same_distribution
from tests.support import RAW, photograph


def test_weights_are_a_beta_share_of_a_dirichlet(rng):
    weights = dm.AugMix(alpha=0.7).draw(rng, Batch(3000, 32, 32)).weights
    share = rng.beta(0.7, 0.7, (3000, 1))
    np.testing.assert_allclose(weights.sum(axis=1), 1)
    assert_same_distribution(
        weights, np.hstack([1 - share, share * rng.dirichlet([0.7] * 3, 3000)])
    )


def test_each_chain_draws_its_own_depth(rng):
    ops = dm.AugMix().draw(rng, Batch(2000, 32, 32)).ops
    depths = (ops["code"] != OpCode.SKIP).sum(axis=1).reshape(3, 2000)
    for depth in 1, 2, 3:
        assert_rate(depths == depth, 1 / 3)
    assert_rate(depths[0] == depths[1], 1 / 3)
    assert_rate(ops["code"][:, 0] == OpCode.AFFINE, 5 / 9)


def test_severity_is_the_top_of_a_range_and_not_a_constant(rng):
    ops = dm.AugMix(severity=3, all_ops=True).draw(rng, Batch(3000, 32, 32)).ops
    strengths = rng.uniform(0.1, 3, 3000) / 10
    assert_same_distribution(
        ops["value"][ops["code"] == OpCode.SOLARIZE], 256 - np.trunc(256 * strengths)
    )
    assert_same_distribution(ops["value"][ops["code"] == OpCode.COLOR], 0.1 + 1.8 * strengths)
    assert set(ops["value"][ops["code"] == OpCode.POSTERIZE]) == {3, 4}


@pytest.fixture
def images(rng, device):
    return (
        torch.from_numpy(np.stack([photograph(rng, 20, 24) for _ in range(5)]))
        .permute(0, 3, 1, 2)
        .to(device)
    )


def test_jsd_gives_clean_views_first_and_b_targets(images):
    augment = dm.Augment([dm.AugMix(jsd=True), dm.Cutout(fill=255)], seed=0, **RAW)
    result, targets = augment(images, torch.arange(5))
    clean, first, second = result.split(5)
    assert targets.tolist() == list(range(5))
    torch.testing.assert_close(clean, images.float())
    assert (first != second).flatten(1).any(dim=1).all()
    assert (result[5:] == 255).flatten(1).any(dim=1).all()
    assert (first != first.round()).any()


def test_all_splits_of_a_sample_share_its_mix(images):
    augment = dm.Augment([dm.Splits(2), dm.Grayscale(0), dm.CutMix(mode="sample")], 5, seed=0)
    result, targets = augment(images, torch.arange(5))
    assert targets.shape == (5, 5)
    assert torch.equal(result[:5], result[5:])


def test_p_of_0_changes_nothing(images):
    torch.testing.assert_close(
        dm.Augment(dm.AugMix(p=0), **RAW)(images, torch.arange(5))[0], images.float()
    )
