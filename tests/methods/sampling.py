"""Seeded statistics that the tests of draws share."""

import random

import numpy as np
import torch

import dali_mix as dm
from tests.optional import stats

SIGNIFICANCE = 1e-4


def seed_peers():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def assert_same_distribution(ours, theirs):
    """Column by column, where there are several."""
    ours, theirs = (np.asarray(x, float).reshape(len(x), -1) for x in (ours, theirs))
    for column, (left, right) in enumerate(zip(ours.T, theirs.T, strict=True)):
        assert stats.ks_2samp(left, right, method="asymp").pvalue > SIGNIFICANCE, f"column {column}"


def assert_rate(outcomes, chance):
    outcomes = np.asarray(outcomes)
    assert stats.binomtest(int(outcomes.sum()), outcomes.size, chance).pvalue > SIGNIFICANCE


def on_ones(method, count, height, width, channels=1, device="cpu", **options):
    """What a mask leaves of normalised images that are 1 everywhere."""
    augment = dm.Augment([method], normalized=True, seed=0, **options)
    images = torch.ones(count, channels, height, width, device=device)
    return augment(images, torch.zeros(count, dtype=torch.long))[0].cpu().numpy()


def bounds(marks):
    """(top, left, height, width) of the marked pixels of each (H, W) image that has any."""
    marks = marks[marks.any(axis=(1, 2))]
    rows, columns = marks.any(axis=2), marks.any(axis=1)
    return np.stack([rows.argmax(1), columns.argmax(1), rows.sum(1), columns.sum(1)], axis=1)
