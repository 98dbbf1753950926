import numpy as np
import pytest
import torch

import dali_mix as dm
from dali_mix.search import Space
from dali_mix.search.strategies import STRATEGIES
from tests.optional import stats


def test_the_default_is_the_papers_space():
    assert Space().options == [16, 11, 10] * 10


def test_choices_become_steps():
    space = Space(["Invert", "Rotate"], sub_policies=2, steps=1)
    expected = dm.Policy([[("Rotate", 0.3, 9)], [("Invert", 1.0)]])
    assert space.policy([1, 3, 9, 0, 10, 4]) == expected


def test_detection_has_six_levels():
    space = Space.detection(ops=["Rotate_BBox"], sub_policies=1, steps=1)
    steps = [space.policy([0, level, level]).sub_policies[0][0] for level in range(6)]
    assert [step[1:] for step in steps] == [(n / 5, 2 * n) for n in range(6)]


def test_every_op_runs_at_both_ends():
    space, images = Space(steps=1, sub_policies=16), torch.full((64, 3, 9, 7), 90).byte()
    for level in (0, 9):
        policy = space.policy([choice for op in range(16) for choice in (op, 10, level)])
        output, _ = dm.Augment([dm.AutoAugment(policy)], seed=0)(images, torch.arange(64))
        assert len(output.flatten(1).unique(dim=0)) > 1


@pytest.mark.parametrize("name", STRATEGIES)
def test_proposals_are_uniform_until_rewards_differ(name, rng):
    strategy = STRATEGIES[name]([16, 3, 10], seed=0)
    strategy.learn(strategy.propose(rng, 4), np.full(4, 0.1))
    for column, options in zip(strategy.propose(rng, 1000).T, [16, 3, 10], strict=True):
        assert len(counts := np.bincount(column)) == options
        assert stats.chisquare(counts).pvalue > 0.001


def test_the_controller_learns_a_choice_that_depends_on_an_earlier_one(rng):
    strategy, rounds = STRATEGIES["ppo"]([4, 4], seed=0), []
    for _ in range(25):
        choices = strategy.propose(rng, 64)
        rewards = (choices[:, 0] == choices[:, 1]) / (1 + np.bincount(choices[:, 0])[choices[:, 0]])
        strategy.learn(choices, rewards)  # a rare first choice pays more, so no one pair will do
        rounds.append(choices)
    late = np.concatenate(rounds[-3:])
    assert np.mean(late[:, 0] == late[:, 1]) > 0.8
    assert np.bincount(late[:, 0]).max() < 0.6 * len(late)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ops": ["Blur"]}, "'Brightness'.* got 'Blur'"),
        ({"ops": []}, "one or more"),
        ({"magnitudes": "mine"}, "'torchvision'"),
        ({"magnitude_levels": 1}, "magnitude_levels"),
    ],
)
def test_bad_spaces(arguments, message):
    with pytest.raises(ValueError, match=message):
        Space(**arguments)
