"""One rank of a torchrun job. Starting one is slow, so it makes every check in turn."""

import itertools
import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dali_mix as dm
from tests.engine.runs import RECIPE, array_loader, labels_in
from tests.support import assert_same_batches, numbers_in, small_loader

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def train_on(batches):
    """The labels, with the collective at each step that makes DDP hang on unequal steps."""
    labels = []
    for batch in batches:
        dist.all_reduce(torch.zeros(1))
        labels += labels_in([batch])
    return labels


def assert_disjoint(labels, total):
    seen = list(itertools.chain(*gathered(labels)))
    assert len(seen) == len(set(seen)) == total, seen


def files(folder, batch_size=4, **options):
    return small_loader(folder, batch_size, **{"seed": None, "device": None} | options)


@check
def ranks_with_different_torch_seeds_get_disjoint_shards(folder, rank, world_size):
    for loader, total in [(files(folder, 6), 36), (files(folder, 5, drop_last=False), 37)]:
        epochs = [train_on(loader) for _ in range(2)]
        assert epochs[0] != epochs[1]
        for labels in epochs:
            assert_disjoint(labels, total)
        assert gathered(loader.state_dict()) == [loader.state_dict()] * world_size


@check
def the_seed_is_the_one_that_rank_0_would_take_alone(folder, rank, world_size):
    torch.manual_seed(rank)
    shared = array_loader(24, seed=None).seed
    torch.manual_seed(0)
    assert shared == array_loader(24, seed=None, rank=0, world_size=1).seed
    torch.manual_seed(rank)


@check
def evaluation_gives_each_sample_once(folder, rank, world_size):
    val = files(folder).for_eval(folder)
    assert_disjoint([number for images, _ in val for number in numbers_in(images)], 37)
    for size in (1, 2):
        few = array_loader(size, train=False, seed=None)
        assert len(few) == len(list(few)) == (rank < size)
        assert_disjoint(labels_in(few), size)


@check
def one_rank_may_evaluate_or_train_alone(folder, rank, world_size):
    if rank == world_size - 1:
        assert labels_in(files(folder, train=False)) == list(range(rank, 37, world_size))
        assert len(labels_in(files(folder, rank=0, world_size=1))) == 36
    if rank == 0:
        next(iter(array_loader(24, 3, seed=None)))
    assert_disjoint(train_on(array_loader(24, seed=None)), 24)


@check
def a_stray_look_on_one_rank_is_an_error_on_all_until_set_epoch(folder, rank, world_size):
    for looker, size, batches in [(0, 24, 1), (1, 240, 8), (1, 4 * world_size, 1)]:
        loader = array_loader(size, seed=None)
        if rank == looker:
            list(itertools.islice(loader, batches))
        dist.barrier()
        with pytest.raises(RuntimeError, match=f"disagree.*rank {looker} has epoch 1 .*set_epoch"):
            train_on(loader)
        loader.set_epoch(0)
        assert_disjoint(train_on(loader), size)


@check
def training_is_checked_before_its_second_batch(folder, rank, world_size):
    train_on(itertools.islice(array_loader(240), 2))
    with pytest.raises(RuntimeError, match="the ranks disagree"):
        train_on(itertools.islice(array_loader(240, seed=rank), 2))


@check
def short_epochs_without_a_collective_are_checked_too(folder, rank, world_size):
    def train(loader, lengths):
        for length in lengths:
            list(itertools.islice(loader, length))

    for lengths in [3] * 3, [2, 3, 4, 5] * 3:
        train(array_loader(240), lengths)
        with pytest.raises(RuntimeError, match="the ranks disagree"):
            train(array_loader(240, seed=rank), lengths)
    loader = array_loader(240)
    if rank == 0:
        list(itertools.islice(loader, 2))
    with pytest.raises(RuntimeError, match="the ranks disagree"):
        train(loader, [4] * 3)


@check
def gather_gives_every_rank_all_rows_in_order(folder, rank, world_size):
    padded = torch.utils.data.DistributedSampler(range(37))
    for options in {}, {"shuffle": True}, {"sampler": padded}:
        val = files(folder, train=False, fields=["path"], **options)
        batches = list(val)
        images = val.gather(torch.cat([images for images, *_ in batches]))
        assert numbers_in(images) == list(range(37))
        paths = val.gather([path for *_, fields in batches for path in fields["path"]])
        assert paths == [str(path) for path in sorted(folder.glob("*/*"))]
    few = array_loader(1, train=False)
    outputs = [labels for _, labels in few]
    assert few.gather(torch.cat(outputs) if outputs else []).tolist() == [0]


@check
def one_ranks_wrong_rows_are_an_error_on_all(folder, rank, world_size):
    val = files(folder, train=False)
    count = len(labels_in(val))
    with pytest.raises(ValueError, match=r"a row for each of .* \(on rank 1\)"):
        val.gather(torch.zeros(count - (rank == 1)))
    with pytest.raises(ValueError, match="one kind of rows on all ranks"):
        val.gather(torch.zeros(count, 2 + rank))


@check
def other_disagreements_are_errors_too(folder, rank, world_size):
    resumed_alone = array_loader(120)
    if rank == 0:
        resumed_alone.load_state_dict(resumed_alone.state_dict() | {"position": 12})
    sampled = array_loader(24, sampler=torch.utils.data.DistributedSampler(range(24)))
    sampled.set_epoch(rank)
    for loader, cause in [
        (array_loader(24, seed=rank), f"seed {rank}"),
        (array_loader(24 + rank, seed=None), f"of {24 + rank} samples"),
        (resumed_alone, "position 12"),
        (sampled, f"epoch {rank} from position 0 of a sampler"),
    ]:
        with pytest.raises(RuntimeError, match=f"the ranks disagree.*{cause}"):
            train_on(loader)


@check
def draws_and_noise_differ_between_ranks(folder, rank, world_size):
    black = dm.ImageArray(torch.zeros(64, 8, 8, 3, dtype=torch.uint8), [0] * 64)
    images, _ = next(iter(files(black, 16, augment=dm.RandomErasing(p=1))))
    mine, theirs = images.cpu(), gathered(images.cpu())[rank - 1]
    both = (mine != 0) & (theirs != 0)
    assert not torch.equal(mine != 0, theirs != 0)
    assert both.any()
    assert (mine != theirs)[both].all()


@check
def skipping_bad_files_keeps_ranks_in_step(folder, rank, world_size):
    loader, seen = files(folder.with_name("spoilt"), 6, on_error="skip"), []
    for images, labels in loader:
        dist.barrier()
        assert numbers_in(images) == labels.tolist()
        seen += labels.tolist()
    assert len(seen) == 36 // world_size
    assert_disjoint(set(seen), 33)
    assert_disjoint(loader.skipped, 3)
    assert_disjoint(labels_in(loader.for_eval(folder.with_name("spoilt"), on_error="skip")), 33)


@check
def rank_0s_state_resumes_every_rank(folder, rank, world_size):
    for make_sampler in (
        lambda: None,
        lambda: torch.utils.data.DistributedSampler(range(36)),
        lambda: torch.utils.data.WeightedRandomSampler([1] * 36, 12),
    ):
        first, second = (
            array_loader(36, seed=None, augment=RECIPE, sampler=make_sampler()) for _ in range(2)
        )
        batches = iter(first)
        next(batches)
        second.load_state_dict(gathered(first.state_dict())[0])
        assert_same_batches([*second, *second], [*batches, *first])


@check
def a_rank_that_waits_in_vain_says_for_what(folder, rank, world_size):
    """Last, since it leaves the ranks' counts of epochs unequal."""
    store = dist.distributed_c10d._get_default_store()
    if rank == 1:
        store.set_timeout(timedelta(milliseconds=50))
        with pytest.raises(RuntimeError, match=r"rank 0 to share.*pass rank=0, world_size=1"):
            list(array_loader(24, 7, seed=None))
        with pytest.raises(RuntimeError, match="timeout, for the other ranks to start this epoch"):
            list(array_loader(24))


def main(folder):
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.manual_seed(rank)
    early = files(folder, 6, num_threads=None)
    assert (early.rank, len(early)) == (rank, 6 // world_size)
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    assert_disjoint(train_on(early), 36)
    assert early.device.type == ("cuda" if torch.cuda.is_available() else "cpu")

    for function in CHECKS:
        function(folder, rank, world_size)
        dist.barrier()
        if rank == 0:
            print("passed", function.__name__, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
