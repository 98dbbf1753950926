"""Ranks as threads around one store, which holds what a killed job left in it."""

import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from dali_mix.engine import ordering
from dali_mix.order import agreement
from dali_mix.order.cursor import Cursor
from dali_mix.order.ranks import Ranks
from tests.support import small_loader


@pytest.fixture
def store(monkeypatch):
    store = dist.HashStore()
    store.set_timeout(timedelta(minutes=1))
    monkeypatch.setattr(agreement, "_store", lambda: store)
    monkeypatch.setattr(agreement, "_checks_made", itertools.repeat(0))
    return store


def compare(store, descriptions):
    """Each rank's error. Rank 0 is there first, and has looked around before the others come."""
    with ThreadPoolExecutor(len(descriptions)) as pool:
        jobs, keys = [], store.num_keys()
        for rank, description in enumerate(descriptions):
            ranks = Ranks(rank, len(descriptions))
            jobs.append(pool.submit(agreement.check_agreement, ranks, description))
            while store.num_keys() == keys and not jobs[0].done():
                pass
        return [job.exception() for job in jobs]


def test_what_killed_ranks_left_behind_is_no_disagreement(store):
    assert compare(store, ["epoch 0"] * 3) == [None] * 3
    assert compare(store, ["epoch 7"] * 3) == [None] * 3


def test_a_disagreement_among_restarted_ranks_is_still_found(store):
    compare(store, ["epoch 0"] * 3)
    errors = compare(store, ["epoch 7", "epoch 7", "epoch 8"])
    assert all("rank 2 has epoch 8" in str(error) for error in errors)


def test_a_restarted_rank_does_not_take_the_seed_from_before(store, monkeypatch):
    def seed_after_restart(rank):
        monkeypatch.setattr(agreement, "_seeds_offered", Counter())
        agreement._take_seed.cache_clear()
        return agreement.Seed(None, "kind").get(Ranks(rank, 2), shuffles=True)

    monkeypatch.setattr(agreement, "has_process_group", lambda ranks: True)
    assert seed_after_restart(0) == seed_after_restart(1)
    store.set_timeout(timedelta(milliseconds=10))
    with pytest.raises(RuntimeError, match="for rank 0 to share"):
        seed_after_restart(1)
    assert seed_after_restart(0) == seed_after_restart(1)


def test_a_long_wait_is_reported_once_before_it_times_out(store, monkeypatch, caplog):
    store.set_timeout(timedelta(milliseconds=300))
    monkeypatch.setattr(agreement, "_SECONDS_BEFORE_WARNING", 0)
    with pytest.raises(RuntimeError, match=r"waited 0\.3 s"):
        agreement.check_agreement(Ranks(0, 2), "epoch 0")
    assert caplog.text.count("still waiting for the other ranks") == 1


@pytest.mark.parametrize("difference", ["order", "unreadable file"])
def test_ranks_notice_other_samples_but_not_a_failed_read(
    store, monkeypatch, numbered_folder, difference
):
    monkeypatch.setattr(ordering, "has_process_group", lambda ranks: True)
    pairs = [(path, 0) for path in sorted(numbered_folder.glob("*/*"))[:4]]
    others = pairs[::-1] if difference == "order" else [(numbered_folder / "gone", 0), *pairs[1:]]
    descriptions = [small_loader(data)._describe(0, Cursor()) for data in (pairs, others)]
    errors = compare(store, descriptions)
    assert ["ranks disagree" in str(error) for error in errors] == [difference == "order"] * 2
