import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils import data

from dali_mix.order.cursor import Cursor
from dali_mix.order.ranks import Ranks
from dali_mix.order.sampler import SamplerOrder, likely_steps
from dali_mix.order.steps import Batching
from tests.engine.runs import array_loader, labels_in


def distributed(rank=1, world_size=2):
    return data.DistributedSampler(range(24), world_size, rank)


def order_at(epoch):
    sampler = distributed()
    sampler.set_epoch(epoch)
    return list(sampler)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: [5, 5, 0, 23, 7, 1],
        lambda: np.arange(24, dtype=np.uint8)[::-2],
        lambda: torch.arange(3, 20),
        lambda: data.SequentialSampler(range(24)),
        lambda: data.RandomSampler(range(24), generator=torch.Generator().manual_seed(3)),
        distributed,
    ],
)
def test_batches_are_a_dataloaders_and_are_not_sharded_again(make, drop_last):
    loader = array_loader(24, 5, sampler=make(), drop_last=drop_last, rank=1, world_size=2)
    reference = data.DataLoader(range(24), 5, sampler=make(), drop_last=drop_last)
    assert [labels.tolist() for _, labels in loader] == [batch.tolist() for batch in reference]
    assert len(loader) == len(reference)


def test_a_weighted_sampler_keeps_its_weights_and_draws_anew_each_epoch():
    sampler = data.WeightedRandomSampler([0, 1, 3], 2000)
    loader = array_loader(3, 500, sampler=sampler)
    first = labels_in(loader)
    assert np.bincount(first) / 2000 == pytest.approx([0, 0.25, 0.75], abs=0.03)
    assert labels_in(loader) != first
    assert loader.sampler is sampler


def test_the_sampler_is_given_the_epoch():
    loader = array_loader(24, sampler=distributed())
    assert [labels_in(loader) for _ in range(3)] == [order_at(epoch) for epoch in range(3)]
    loader.set_epoch(9)
    assert labels_in(loader) == order_at(9)


def test_an_epoch_given_to_the_sampler_is_followed():
    sampler = distributed()
    loader = array_loader(24, sampler=sampler)
    for epoch in (5, 6, 2):
        sampler.set_epoch(epoch)
        assert labels_in(loader) == order_at(epoch)
    sampler.set_epoch(20)
    loader.set_epoch(7)
    assert labels_in(loader) == order_at(7)


def test_ranks_draw_differently_from_a_sampler_that_does_not_shard():
    sampler = data.RandomSampler(range(24))
    first, second = (array_loader(24, sampler=sampler, rank=r, world_size=2) for r in range(2))
    assert labels_in(first) != labels_in(second)


class ShardOfOneDraw:
    """Counts on all ranks having the same torch seed, as wrappers around samplers do."""

    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        return iter(torch.randperm(24)[self.rank :: 2].tolist())


def test_a_sampler_that_shards_one_draw_stays_disjoint():
    loaders = [array_loader(24, sampler=ShardOfOneDraw(r), rank=r, world_size=2) for r in range(2)]
    assert sorted(labels_in(itertools.chain(*loaders))) == list(range(24))


class Endless:
    def __iter__(self):
        while True:
            yield (random.randrange(24) + np.random.randint(24) + int(torch.randint(24, ()))) % 24


def test_an_endless_sampler_neither_follows_nor_disturbs_the_global_generators():
    def run(seed, sampler):
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)
        taken = labels_in(itertools.islice(array_loader(24, sampler=sampler), 5))
        return taken, (random.random(), np.random.rand(), torch.rand(()).item())

    taken, after = run(1, Endless())
    assert taken == run(2, Endless())[0]
    assert after == run(1, range(24))[1]
    with pytest.raises(TypeError, match="its sampler has none"):
        len(array_loader(24, sampler=Endless()))


@pytest.mark.parametrize("batch_size", [241, 5000])
def test_long_samplers_resume_with_the_same_indices_and_spares(batch_size):
    size = 4 * 4096 + 1
    sampler = data.RandomSampler(range(size))
    order = SamplerOrder(size, Batching(batch_size, 1, False), Ranks(1, 3), sampler, train=True)
    steps = list(order.steps(0, Cursor()))
    assert sorted(np.concatenate([step.indices for step in steps])) == list(range(size))
    for step in steps:
        resumed = next(order.steps(0, step.start))
        np.testing.assert_array_equal(resumed.indices, step.indices)
        spares = [each.spares(np.random.default_rng(0), 9) for each in (step, resumed)]
        np.testing.assert_array_equal(*spares)
        assert len(set(spares[0])) > 1


def test_repeats_use_all_of_a_samplers_indices():
    loader = array_loader(24, 6, sampler=range(10), repeats=3)
    assert sorted(labels_in(loader)) == sorted([*range(10)] * 3)


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ([0, 1, 2, 24], "indices from 0 to 23, got 24"),
        ([0, 1, 2, -1], "indices from 0 to 23, got -1"),
        ([0.5] * 4, "one index at a time, got 0.5"),
        (data.BatchSampler(range(24), 5, False), r"one index at a time, got \[0, 1"),
        ([0, 1], "at least one batch in an epoch, got a sampler of 2 indices"),
    ],
)
def test_bad_samplers_are_named(sampler, message):
    with pytest.raises(ValueError, match=message):
        list(array_loader(24, sampler=sampler))


def test_a_used_up_iterator_is_not_taken_for_an_empty_epoch():
    loader = array_loader(24, sampler=iter(range(8)))
    assert labels_in(loader) == list(range(8))
    with pytest.raises(ValueError, match="used up"):
        list(loader)


def test_a_sampler_keeps_the_epoch_that_it_had_before_the_loader():
    sampler = data.DistributedSampler(range(24), 1, 0)
    for epoch in (5, 6):
        sampler.set_epoch(epoch)
        expected = list(sampler)
        assert labels_in(array_loader(24, sampler=sampler)) == expected
    assert array_loader(24, sampler=sampler).epoch == 0  # that 6 is another loader's


class Rotating:
    start = 0

    def set_epoch(self, epoch):
        self.start = epoch

    def __iter__(self):
        return iter(np.roll(np.arange(24), -self.start))


def test_an_epoch_is_followed_whatever_name_the_sampler_keeps_it_under():
    loader = array_loader(24, sampler=Rotating())
    loader.sampler.set_epoch(5)
    assert [labels_in(loader)[0] for _ in range(2)] == [5, 6]
    copied = pickle.loads(pickle.dumps(loader))
    copied.sampler.set_epoch(epoch=2)
    assert (labels_in(copied)[0], labels_in(loader)[0]) == (2, 7)


def test_a_samplers_epoch_can_go_into_a_checkpoint(tmp_path):
    loader = array_loader(24, sampler=distributed())
    list(loader), list(loader)
    torch.save({"epoch": loader.sampler.epoch}, tmp_path / "checkpoint.pt")
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True) == {"epoch": 1}


def test_reading_ahead_leaves_the_samplers_epoch_alone():
    loader = array_loader(24, sampler=distributed())
    steps = likely_steps(loader._order(), 0, Cursor(3))
    assert np.concatenate([step.indices for step in steps]).tolist() == order_at(3)
    assert (loader.sampler.epoch, labels_in(loader)) == (0, order_at(0))
