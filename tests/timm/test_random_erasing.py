import inspect
import random

import numpy as np
import pytest
import torch
from timm.data.random_erasing import RandomErasing as Reference

from dali_mix.timm import RandomErasing
from tests.optional import stats


def test_arguments_and_defaults_are_timms():
    ours, theirs = (inspect.signature(kind).parameters for kind in (RandomErasing, Reference))
    assert [(p.name, p.default) for p in ours.values()] == [
        (p.name, p.default) for p in theirs.values()
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"probability": 0.9, "mode": "rand", "min_aspect": 0.5, "max_aspect": 0.9},
        {"probability": 1.0, "mode": "PIXEL", "max_count": 3, "min_area": 0.1, "max_area": 0.5},
    ],
)
def test_boxes_and_fills_are_distributed_as_timms(arguments):
    torch.manual_seed(0)
    random.seed(0)
    outcomes = []
    for kind in RandomErasing, Reference:
        images = kind(**arguments)(torch.full((1500, 3, 16, 24), 9.0))
        erased = images[:, 0] != 9
        columns = [erased.sum((1, 2)), erased.any(1).sum(1), erased.any(2).sum(1)]
        outcomes.append(np.stack([*columns, images.amin((1, 2, 3))], axis=1))
    assert stats.ks_2samp(*outcomes, method="asymp").pvalue.min() > 1e-3


def test_the_first_split_of_a_batch_is_spared_but_not_a_single_image(device):
    erase = RandomErasing(1.0, max_area=0.1, num_splits=3)
    batch = torch.ones(7, 3, 16, 16, device=device)
    image = torch.ones(1, 16, 32, device=device, dtype=torch.float16)[..., ::2]
    assert erase(batch) is batch
    assert erase(image) is image
    assert (batch == 0).flatten(1).any(1).tolist() == [False] * 2 + [True] * 5
    assert (image == 0).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "noise"}, "one of 'const', 'rand', 'pixel', got 'noise'"),
        ({"probability": 2}, "probability"),
        ({"min_area": 0.5}, "min_area"),
        ({"min_aspect": 0}, "min_aspect"),
        ({"min_count": 3, "max_count": 2}, "count"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        RandomErasing(**arguments)
