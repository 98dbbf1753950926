"""What the classification and detection loaders share: epochs, ranks, resuming and bad files."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, Generic, Literal, Self, TypedDict, TypeVar

import torch

from dali_mix import checks, seeding
from dali_mix.data.base import BaseDataset
from dali_mix.loading.cache import Cache
from dali_mix.loading.decoder import Decoder
from dali_mix.loading.machine import core_share, find_device
from dali_mix.loading.order import Batching, ShardedOrder, Step
from dali_mix.loading.progress import Progress
from dali_mix.loading.ranks import Ranks, SharedSeed, can_confer, check_agreement, find_ranks
from dali_mix.loading.sampler import SamplerOrder
from dali_mix.loading.skipping import SkippedImages
from dali_mix.loading.stats import Stats
from dali_mix.loading.workers import Task, Work, Workers
from dali_mix.state import check_seal, seal

BatchType = TypeVar("BatchType")
_STATE_KIND = "dali_mix.Loader"


class LoaderOptions(TypedDict, total=False):
    """The keyword arguments of `BaseLoader`, which every loader passes on."""

    shuffle: bool | None
    drop_last: bool | None
    sampler: Iterable[int] | None
    repeats: int
    seed: int | None
    device: torch.device | str | int | None
    num_threads: int | None
    decoder: Decoder | None
    cache: Literal["gpu", "ram"] | Cache | None
    on_error: Literal["raise", "skip"]
    rank: int | None
    world_size: int | None


class BaseLoader(Generic[BatchType]):
    """The arguments and methods that `Loader` and `DetectionLoader` share.

    Args:
        shuffle: a fresh global permutation each epoch. On in training, unless there is a sampler.
        drop_last: leave out a last, smaller batch. On in training.
        sampler: gives this rank's indices, as in a `DataLoader`; it is not sharded again.
        repeats: crops of each image in a batch, from one decode (DeiT's repeated augmentation).
        seed: fixes the order and every draw. By default it is taken from torch's generator, on
            rank 0.
        device: by default this rank's GPU, or the CPU on a machine without one.
        num_threads: by default this rank's share of the cores.
        decoder: a `Decoder`, to tune decoding.
        cache: "gpu", "ram" or a `Cache`, to keep decoded images.
        on_error: "raise", or "skip" to replace bad files in training and leave them out of
            evaluation.
        rank, world_size: by default those of torch.distributed, as it stands at each epoch.
    """

    def __init__(
        self,
        dataset: BaseDataset,
        task: Task,
        batch_size: int,
        train: bool,
        *,
        shuffle: bool | None = None,
        drop_last: bool | None = None,
        sampler: Iterable[int] | None = None,
        repeats: int = 1,
        seed: int | None = None,
        device: torch.device | str | int | None = None,
        num_threads: int | None = None,
        decoder: Decoder | None = None,
        cache: Literal["gpu", "ram"] | Cache | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.dataset, self.train, self.sampler = dataset, train, sampler
        self.batch_size = checks.integer("batch_size", batch_size, 1)
        self.drop_last = train if drop_last is None else drop_last
        self.shuffle = (train and sampler is None) if shuffle is None else shuffle
        if self.shuffle and sampler is not None:
            raise ValueError("expected shuffle=True or a sampler, got both")
        checks.integer(
            "repeats" if train else "repeats, in evaluation,",
            repeats,
            1,
            batch_size if train else 1,
        )
        checks.one_of("on_error", on_error, ("raise", "skip"))
        if num_threads is not None:
            checks.integer("num_threads", num_threads, 1, 1024)
        if (rank is None) != (world_size is None):
            raise ValueError(
                f"expected both rank and world_size or neither, got {rank} and {world_size}"
            )
        self._ranks = None
        if world_size is not None:
            checks.integer("world_size", world_size, 1)
            self._ranks = Ranks(checks.integer("rank", rank, 0, world_size - 1), int(world_size))
        if device is not None and torch.device(device) != torch.device("cuda"):
            find_device(device)
        self._device, self._num_threads = device, num_threads
        self._batching = Batching(self.batch_size, repeats, self.drop_last)
        self._work = Work(
            dataset,
            task,
            self._batching.images,
            train,
            on_error == "skip",
            decoder or Decoder(),
            cache if cache is None or isinstance(cache, Cache) else Cache(cache),
        )
        self._workers: Workers | None = None
        self._progress, self._stats, self._skipped = Progress(), Stats(), SkippedImages(dataset)

        self._fixed_seed = seeding.check_seed(seed)
        self._own_seed = seeding.seed_from_torch() if seed is None else 0
        self._shared_seed: SharedSeed | None = None
        self._offer_seed()

    @property
    def classes(self) -> list[str]:
        return self.dataset.classes

    @property
    def class_to_idx(self) -> dict[str, int]:
        return self.dataset.class_to_idx

    @property
    def device(self) -> torch.device:
        return find_device(self._device)

    @property
    def rank(self) -> int:
        return self._find_ranks().rank

    @property
    def world_size(self) -> int:
        return self._find_ranks().world_size

    @property
    def epoch(self) -> int:
        """The epoch in progress or, between epochs, the next one."""
        return self._progress.epoch

    @property
    def skipped(self) -> list[str]:
        """The bad files that this rank has met under `on_error="skip"`."""
        return [self.dataset.describe(index) for index in self._skipped.reasons]

    @property
    def seed(self) -> int:
        if self._fixed_seed is not None:
            return self._fixed_seed
        self._offer_seed()
        if self._shared_seed:
            return self._shared_seed.get()
        if self.shuffle and self.world_size > 1:
            raise ValueError(
                f"expected a seed, or a process group of {self.world_size} ranks to share one "
                f"through, got neither: the ranks would shuffle differently and overlap"
            )
        return self._own_seed

    def _find_ranks(self) -> Ranks:
        return self._ranks or find_ranks()

    def _offer_seed(self) -> None:
        unshared = self.shuffle and self._fixed_seed is None and not self._shared_seed
        if unshared and can_confer(self._find_ranks()):
            self._shared_seed = SharedSeed(self._own_seed, f"{len(self.dataset)}/{self.batch_size}")

    def _order(self) -> ShardedOrder | SamplerOrder:
        size, ranks = len(self.dataset), self._find_ranks()
        order: ShardedOrder | SamplerOrder
        if self.sampler is None:
            order = ShardedOrder(size, self._batching, ranks, self.shuffle, self.train)
            available = f"{size} samples on {ranks.world_size} rank(s)"
        elif hasattr(self.sampler, "__len__"):
            order = SamplerOrder(size, self._batching, ranks, self.sampler)
            available = f"a sampler of {len(self.sampler)} indices"  # type: ignore[arg-type]
        else:
            return SamplerOrder(size, self._batching, ranks, self.sampler)
        if self.train and not order.step_count():
            raise ValueError(
                f"expected at least one batch in an epoch, got {available} with "
                f"batch_size={self.batch_size} and drop_last={self.drop_last}"
            )
        return order

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        return self._order().step_count()

    def _running_workers(self) -> Workers:
        device, workers = self.device, self._workers
        if not workers or (workers.device, workers.process) != (device, os.getpid()):
            if self._work.cache:
                self._work.cache.check_device(device)
            workers = self._workers = Workers(self._work, device, self._num_threads or core_share())
        return workers

    def _confer(self, ranks: Ranks, first: Step) -> None:
        if self.sampler is None:
            settings = f"batch_size {self.batch_size}, repeats {self._batching.repeats}"
            data = f"data set {self.dataset.fingerprint} of {len(self.dataset)} samples"
            order = f"seed {first.seed}" if self.shuffle else "no shuffle"
            where = f"epoch {first.epoch} from position {first.position}"
            check_agreement(ranks, f"{where}, {order}, {settings} and {data}")
        elif hasattr(self.sampler, "set_epoch"):
            check_agreement(ranks, f"epoch {first.epoch} of a sampler")

    def __iter__(self) -> Iterator[BatchType]:
        """The next whole epoch or, after `load_state_dict`, the rest of the saved one."""
        asked = time.perf_counter()
        order, seed, workers = self._order(), self.seed, self._running_workers()
        progress = self._progress = self._progress.begun()
        self._skipped.start_epoch()
        # Ranks confer after the first batch, so that a look at one batch on one rank never waits.
        confer = self.train and can_confer(order.ranks)
        with closing(workers.prepare(order.steps(seed, progress.epoch, progress.position))) as work:
            for step, prepared in work:
                self._skipped.add(step, prepared.bad)
                progress.took(step)
                if prepared.batch is None:
                    continue
                given = time.perf_counter()
                self._stats.add_batch(prepared.samples, given - asked, prepared.seconds)
                yield prepared.batch
                del prepared
                asked = time.perf_counter()
                self._stats.add_training(asked - given)
                if confer:
                    self._confer(order.ranks, step)
                    confer = False
        progress.end()

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next one. Optional: without it, each `iter()` moves on by one."""
        self._progress = self._progress.at_epoch(checks.integer("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """A few plain values from which a run resumes. Every rank's are the same in training."""
        return seal(
            _STATE_KIND,
            seed=self.seed,
            epoch=self._progress.epoch,
            position=self._progress.position,
            finished=self._progress.finished,
            samples=len(self.dataset),
            fingerprint=self.dataset.fingerprint,
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on after the last batch that was taken, under any batch size or rank count."""
        numbers = ("seed", "epoch", "position")
        check_seal(state, _STATE_KIND, (*numbers, "finished", "samples", "fingerprint"))
        if state["fingerprint"] != self.dataset.fingerprint:
            raise ValueError(
                f"expected a state from this data set ({len(self.dataset)} samples, fingerprint "
                f"{self.dataset.fingerprint}), got one from another ({state['samples']} samples, "
                f"fingerprint {state['fingerprint']}). To go on with changed data, call "
                f"set_epoch({state['epoch']}) instead."
            )
        self._fixed_seed, epoch, position = [checks.integer(key, state[key], 0) for key in numbers]
        self._progress = Progress.restored(epoch, position, bool(state["finished"]))

    def stats(self, reset: bool = False) -> dict[str, Any]:
        """How long the training loop has waited for data, in seconds, and on which stage.

        The stages are "read", "decode" (with cropping and resizing), "augment", and "device"
        (a worker waiting for the GPU). `wait_share` is the waiting part of the loop's time.
        """
        store = self._workers.store if self._workers else None
        report = self._stats.report() | {"cache_bytes": store.bytes_used if store else 0}
        if reset:
            self._stats = Stats()
        return report

    def close(self) -> None:
        """Stop the threads and free the buffers and the cache. A later epoch starts them anew."""
        workers, self._workers = self._workers, None
        if workers:
            workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_workers": None}

    def _options_for_eval(self) -> LoaderOptions:
        """What an evaluation loader takes over. It has no cache, so the budget is not doubled."""
        rank, world_size = self._ranks or (None, None)
        return {
            "seed": self._own_seed if self._fixed_seed is None else self._fixed_seed,
            "device": self._device,
            "num_threads": self._num_threads,
            "decoder": self._work.decoder,
            "on_error": "skip" if self._work.skip else "raise",
            "rank": rank,
            "world_size": world_size,
        }
