"""The interface that all loaders share: epochs, ranks, resuming, updates and evaluation."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, Never, Self, cast

import torch

from dali_mix.core import checks
from dali_mix.data.base import BaseDataset
from dali_mix.data.pixels import PixelOptions
from dali_mix.decode.cache import Cache
from dali_mix.decode.settings import Decoder
from dali_mix.engine import lightning
from dali_mix.engine.epoch import Run, run_epoch
from dali_mix.engine.gathering import gather
from dali_mix.engine.job import Job
from dali_mix.engine.misuse import NotADataLoader, refuse_accelerate
from dali_mix.engine.options import LoaderOptions, Preset, Sizes, checked_fields, checked_sizes
from dali_mix.engine.ordering import describe_epoch, order_for
from dali_mix.engine.skipping import SkippedImages, leave_out, refill
from dali_mix.engine.stats import Stats
from dali_mix.engine.workers import Place, Work, Workers
from dali_mix.order.agreement import EpochCheck, Seed
from dali_mix.order.cursor import Cursor, Progress, from_state, to_state
from dali_mix.order.machine import check_device, core_share, find_device
from dali_mix.order.ranks import Ranks, find_ranks, given_ranks
from dali_mix.order.sampler import SamplerEpoch, likely_steps
from dali_mix.order.steps import Batching, Order, Step
from dali_mix.render.backends import backend_for


class BaseLoader[DatasetType: BaseDataset, BatchType](NotADataLoader, ABC):
    """The arguments and methods that all loaders share.

    Args:
        fields: names of per-sample values, which each batch then has in a third item, a dict.
            "index" is the sample's index in the loader's data set, "path" its file or best name,
            "partner" the place in the batch that it is mixed with (or its own), and "lam" its own
            share of its target. Any other name is a field of the data set, unmixed. Numbers are
            tensors on the batch's device, and text is a list of str. There is one entry for each
            target, also with several views.
        channels: 1 for grey, within 1 level of Pillow's `convert("L")`, or 3 for RGB. Files give 3
            by default, and an `ImageArray` its own.
        value_range: the (low, high) values of deep, signed and float images that become 0 and 255.
        background: the grey level or RGB colour behind transparent pixels. None drops alpha.
        shuffle: a fresh global permutation each epoch. On in training, unless there is a sampler.
        drop_last: leave out a last, smaller batch. On in training.
        sampler: gives this rank's indices, as in a `DataLoader`; it is not sharded again.
        repeats: crops of each image in a batch, from one decode (DeiT's repeated augmentation).
            Copies stay on one rank, and are never each other's mix partners. Where it does not
            divide the batch size, some images appear fewer times. An epoch keeps its steps, but
            with a sampler or `shuffle=False` it uses every index, and is that many times as long.
        sizes: each batch has a random one of these sides or (height, width) pairs, in place of the
            usual size. It is the same on every rank, whatever their seeds, and after resuming.
            All views must have one size. `for_eval` keeps the usual size.
        seed: fixes the order and every draw. By default it is taken from torch's generator, on
            rank 0.
        device: by default this rank's GPU, or the CPU on a machine without one.
        num_threads: by default the job's cores, within its cgroup or Slurm limit, divided among
            the machine's ranks.
        decoder: a `Decoder`, to tune decoding.
        cache: "gpu", "ram", "disk" or a `Cache`, to keep decoded images.
        on_error: "raise", or "skip" to replace bad files in training and leave them out of
            evaluation.
        rank, world_size: by default those of torch.distributed, as it stands at each epoch.
    """

    _UPDATABLE: ClassVar[tuple[str, ...]]
    """The preset's settings that `update` takes."""

    def __init__(
        self,
        dataset: DatasetType,
        batch_size: int,
        train: bool,
        settings: Preset,
        /,
        *,
        fields: Sequence[str] | None = None,
        channels: Literal[1, 3] | None = None,
        value_range: tuple[float, float] | None = None,
        background: int | tuple[int, int, int] | None = 255,
        shuffle: bool | None = None,
        drop_last: bool | None = None,
        sampler: Iterable[int] | None = None,
        repeats: int = 1,
        sizes: Sizes | None = None,
        seed: int | None = None,
        device: torch.device | str | int | None = None,
        num_threads: int | None = None,
        decoder: Decoder | None = None,
        cache: Literal["gpu", "ram", "disk"] | Cache | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        rank: int | None = None,
        world_size: int | None = None,
        **unknown: Never,
    ) -> None:
        for name in unknown:
            hint = "; threads do the work, so use num_threads" if name == "num_workers" else ""
            raise TypeError(f"{type(self).__name__} got an unexpected argument {name!r}{hint}")
        self._shuffle = (train and sampler is None) if shuffle is None else shuffle
        if self._shuffle and sampler is not None:
            raise ValueError("expected shuffle=True or a sampler, got both")
        if not train and repeats != 1:
            raise ValueError(f"expected repeats=1 in evaluation, got {repeats!r}")
        if sampler is not None and not isinstance(sampler, Iterable):
            raise ValueError(f"expected sampler to be an iterable of indices, got {sampler!r}")
        checks.one_of("on_error", on_error, ("raise", "skip"))
        checks.one_of("channels", channels, (1, 3, None))
        if num_threads is not None:
            checks.integer("num_threads", num_threads, 1, 1024)
        self._batching = Batching.checked(
            batch_size, repeats, train if drop_last is None else drop_last
        )
        self._sampler, self._ranks = sampler, given_ranks(rank, world_size)
        self._device, self._num_threads = check_device(device), num_threads
        cache = cache if cache is None or isinstance(cache, Cache) else Cache(cache)
        pixels = PixelOptions(value_range, background)
        self._work = Work(dataset, train, decoder or Decoder(), cache, channels, pixels)
        renderer = settings.renderer(dataset)
        renderer = replace(renderer, fields=checked_fields(fields, dataset, renderer.scene_fields))
        self._settings: Any = settings
        without = refill if train else leave_out
        self._job = Job(renderer, on_error == "skip", without, checked_sizes(sizes, renderer))
        self._workers: Workers | None = None
        self._run, self._sampler_epoch = Run(SkippedImages(dataset)), SamplerEpoch(sampler)
        self._progress = Progress.at(max(self._sampler_epoch.take() or 0, 0))
        # The data's size is left out, so that ranks with different files get as far as an error.
        kind = f"batch_size {self.batch_size}" if sampler is None else "sampler"
        self._seed = Seed(seed, kind if train or self.shuffle else None)
        self._seed.offer(self._find_ranks())

    def __setattr__(self, name: str, value: object) -> None:
        settings = getattr(vars(self).get("_settings"), "__dataclass_fields__", ())
        is_property = isinstance(getattr(type(self), name, None), property)
        if is_property or (
            settings and name in (*settings, *self._UPDATABLE, *LoaderOptions.__annotations__)
        ):
            raise AttributeError(
                f"a loader's {name} is read-only. loader.update(...) changes "
                f"{', '.join(self._UPDATABLE)} and batch_size, and set_epoch the epoch"
            )
        super().__setattr__(name, value)

    @property
    def dataset(self) -> DatasetType:
        return cast(DatasetType, self._work.data)

    @property
    def train(self) -> bool:
        return self._work.train

    @property
    def batch_size(self) -> int:
        return self._batching.batch_size

    @property
    def drop_last(self) -> bool:
        return self._batching.drop_last

    @property
    def shuffle(self) -> bool:
        return self._shuffle

    @property
    def classes(self) -> list[str]:
        return self.dataset.classes

    @property
    def class_to_idx(self) -> dict[str, int]:
        return self.dataset.class_to_idx

    @property
    def device(self) -> torch.device:
        """Where batches arrive. Without `device=`, it is the first of these that holds:

        1. The GPU given to `torch.cuda.set_device`, unless that is GPU 0, which is the default.
        2. The `device_id` given to `init_process_group`.
        3. GPU 0, if the process has tensors there and none on the GPU of its local rank.
        4. The GPU of its local rank, modulo the visible GPUs.

        The local rank and the number of ranks on the machine come from the first launcher below
        that has set them. One whose rank or world size is not the process group's is passed over.
        Without one, as under `mp.spawn`, they are the rank, and the visible GPUs up to the world
        size. The tests set Slurm's and MPI's variables, and do not run those launchers.

        | Launcher | Local rank | Ranks on the machine |
        |---|---|---|
        | torchrun, Lightning | `LOCAL_RANK` | `LOCAL_WORLD_SIZE` |
        | Open MPI | `OMPI_COMM_WORLD_LOCAL_RANK` | `OMPI_COMM_WORLD_LOCAL_SIZE` |
        | MVAPICH | `MV2_COMM_WORLD_LOCAL_RANK` | `MV2_COMM_WORLD_LOCAL_SIZE` |
        | MPICH, Intel MPI | `MPI_LOCALRANKID` | `MPI_LOCALNRANKS` |
        | `srun` | `SLURM_LOCALID` | the tasks in `SLURM_GTIDS` |
        """
        return find_device(self._device)

    @property
    def rank(self) -> int:
        """As given, or the default process group's or, before that exists, `RANK`.

        In each training epoch the group's ranks compare their epoch, position, seed, batch settings
        and data set, and raise a `RuntimeError` if they differ. With a sampler they compare only
        the epoch and position, and only if it has `set_epoch`. Loaders whose `rank` or `world_size`
        is not the group's are not compared. A rank that waits for the others logs a warning after
        30 s, and raises at the group's timeout.

        The comparison comes after the loop's first collective, or else before the ninth or last
        batch. So one rank may look at a few batches alone, if all then call `set_epoch`.
        Epochs that are always left sooner are compared before the second batch: after two of equal
        length, or else in every eighth epoch.
        """
        return self._find_ranks().rank

    @property
    def world_size(self) -> int:
        """As given, or the default process group's or, before that exists, `WORLD_SIZE`.

        A training epoch leaves out fewer than `batch_size × world_size` samples. With
        `drop_last=False` it leaves out fewer than `world_size`, and some ranks' last batch may be
        one smaller. Evaluation leaves out nothing, and ranks may differ by one step.

        With remote shards, a machine's consecutive ranks share their shards in training. Their
        number (see `device`; 1 without a launcher or GPUs) must be the same on every machine. Under
        torchrun, machines of different sizes fall back to 1.
        """
        return self._find_ranks().world_size

    @property
    def epoch(self) -> int:
        """The epoch in progress or, between epochs, the next one."""
        return self._progress.epoch

    @property
    def skipped(self) -> list[str]:
        """The bad files that this rank has met under `on_error="skip"`."""
        return [self.dataset.describe(index) for index in self._run.skipped.reasons]

    @property
    def seed(self) -> int:
        return self._seed.get(self._find_ranks(), self.shuffle)

    @property
    def sampler(self) -> Any:
        """The sampler given or else a stand-in, so that `loader.sampler.set_epoch` works.

        A sampler's `set_epoch` names the loader's next epoch. Before the loader is built, that
        works if the sampler keeps it as `epoch`, as `DistributedSampler` does.

        While a sampler draws, the global generators of torch, NumPy and `random` are set from the
        seed, epoch and rank, and then put back. Three kinds of sampler differ:

        - One with a `rank` or `num_replicas` attribute shards by itself, so all ranks draw alike.
        - One with its own `generator` follows that generator's seed and the epoch, so seed it
          differently on each rank, as for a `DataLoader`.
        - One with other random state resumes exactly only if its `set_epoch` resets that state.
        """
        return self._stand_in_sampler() if self._sampler is None else self._sampler

    @property
    def batch_sampler(self) -> Any:
        """Only for Lightning, which gives the epoch to `batch_sampler.sampler.set_epoch`."""
        refuse_accelerate()
        return SimpleNamespace(sampler=self._stand_in_sampler())

    def _stand_in_sampler(self) -> SimpleNamespace:
        return SimpleNamespace(set_epoch=partial(lightning.set_epoch, self))

    def _only_size(self) -> tuple[int, int]:
        """Of every batch. Predicted masks may be smaller, so their own shape does not tell."""
        sizes = sorted(set(self._job.sizes)) or [self._job.renderer.views[0].resize.shape]
        if len(sizes) > 1:
            raise ValueError(
                f"expected batches of one size to map masks back, got sizes={sizes!s:.80}; "
                f"evaluate at each in turn, with update(size=...)"
            )
        return sizes[0]

    def _find_ranks(self) -> Ranks:
        return self._ranks or find_ranks()

    def _order(self) -> Order:
        return order_for(
            self.dataset,
            self._batching,
            self._find_ranks(),
            self._sampler,
            self.shuffle,
            self.train,
        )

    def __len__(self) -> int:
        """This rank's batches in a whole epoch. A training epoch of none is an error."""
        return self._order().step_count()

    def _running_workers(self) -> Workers:
        # The share of cores and memory changes once a process group brings other ranks.
        world_size = max(find_ranks().world_size, self.world_size)
        place = Place(self.device, os.getpid(), world_size)
        if not self._workers or self._workers.place != place:
            self._workers = None
            if self._work.cache:
                self._work.cache.check_device(place.device)
            threads = self._num_threads or core_share()
            self._workers = Workers(self._work, place, threads, self._batching.images)
        return self._workers

    def _describe(self, seed: int, cursor: Cursor) -> str | None:
        """What all ranks must have in common for this epoch, if anything."""
        if not self.train:
            return None
        ranks, shuffle_seed = self._find_ranks(), seed if self.shuffle else None
        return describe_epoch(
            self.dataset, self._batching, ranks, self._sampler, shuffle_seed, cursor
        )

    def __iter__(self) -> Iterator[BatchType]:
        """The next whole epoch, also after a `break`, or the rest of a loaded state's epoch.

        An iterator takes its epoch at its first batch, so two live iterators give two epochs.
        """
        return self._batches(self._order, lambda order, seed, cursor: order.steps(seed, cursor))

    def _batches(
        self,
        find_order: Callable[[], Order],
        steps_of: Callable[[Order, int, Cursor], Iterator[Step]],
    ) -> Iterator[BatchType]:
        """An adapter may put its own order, or its own steps of it, in place of the loader's."""
        asked, run = time.perf_counter(), self._run
        run.check_not_paused()
        order, seed, workers = find_order(), self.seed, self._running_workers()
        if (told := self._sampler_epoch.take()) is not None:
            self.set_epoch(told)
        cursor = self._progress.upcoming
        steps = steps_of(order, seed, cursor)
        self._sampler_epoch.take()
        check = EpochCheck(order.ranks, self._describe(seed, cursor), cursor.epoch, run.unchecked)
        following = partial(likely_steps, order, seed, cursor.next_epoch())
        yield from run_epoch(
            run, self._progress, steps, following, workers, self._job, check, self.train, asked
        )

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next one. Optional: without it, each `iter()` moves on by one.

        After `load_state_dict`, the saved epoch keeps its position, and any other starts whole. So
        call it in a loop that cuts every epoch short on purpose.
        """
        self._progress = self._progress.at_epoch(checks.integer("epoch", epoch, 0))
        self._sampler_epoch.take()

    def state_dict(self) -> dict[str, Any]:
        """A few plain values from which a run resumes. Every rank's are the same in training.

        A batch counts once the loop has taken it. The loader's arguments are not stored. JSON can
        hold the values, which in version 1 are:

        | Key | Value |
        |---|---|
        | `kind`, `version` | `"dali_mix.Loader"` and `1`; any other is refused |
        | `seed` | the run's seed, which replaces the loader's own |
        | `epoch`, `position` | the epoch from 0, and the samples of it that all ranks have taken |
        | `finished` | whether the epoch's last batch was taken |
        | `samples`, `fingerprint` | the data set's length, and a checksum that identifies it |
        | `outline` | optional: that checksum without the few samples whose content it covers |
        | `glimpses` | optional: the checksum of each of those samples |
        | `stages` | for remote shards: each `[position, machines, window]` that the epoch has had |
        """
        data = self.dataset
        return to_state(self.seed, self._progress.reached, len(data), data.fingerprint)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on after the last batch that was taken, under any batch size or rank count.

        A state from within epoch `e`, or after a `break`, gives the rest of `e`. One from its last
        batch, or after its loop, gives all of `e + 1`; the former gives nothing after
        `set_epoch(e)`. One `next(iter(loader))` after loading loses no batch.

        With another batch size, rank count or `window`, the epoch goes on with the samples not yet
        seen, under new draws. With a sampler, that holds for a new rank count only if it deals out
        one order in turn, as `DistributedSampler` does; fewer than `world_size` samples may then
        come twice.

        A state from another data set is refused. Adding, renaming or relabelling a file makes it
        another, and so does copying remote shards to a local disk, which changes their order.
        Moving the folder does not, nor does a listed file that can no longer be read.
        """
        self._seed.given, cursor = from_state(state, len(self.dataset), self.dataset.fingerprint)
        self._progress = Progress.resumed(cursor)
        self._sampler_epoch.take()

    def update(self, *, batch_size: int | None = None, **changes: Any) -> None:
        """Change `batch_size`, `size`, `sizes`, `augment`, `flip`, or a `Loader`'s `crop`, `views`.

        It holds from the next epoch on, and keeps the epoch's number, the order and the cache. A
        state does not store it. Class indices may become soft targets, but never the reverse. A
        new `size` ends `sizes`.
        """
        for name in changes:
            allowed = *self._UPDATABLE, "batch_size", "sizes"
            checks.one_of("each argument of update", name, allowed)
        sizes = changes.pop("sizes", None if "size" in changes else self._job.sizes or None)
        old, settings = self._batching, self._settings.updated(self.dataset, **changes)
        batching = (
            old if batch_size is None else Batching.checked(batch_size, old.repeats, old.drop_last)
        )
        renderer = replace(settings.renderer(self.dataset), fields=self._job.renderer.fields)
        self._job = replace(self._job, renderer=renderer, sizes=checked_sizes(sizes, renderer))
        self._settings, self._batching = settings, batching

    def for_eval(self, data: Any, **changes: Any) -> Self:
        """An evaluation loader with this one's classes, size, pixel options, format and fields.

        A `Loader`'s centre-crops at `crop_pct=` (0.875 by default), or takes the whole image after
        `RandomCrop` or `Resize`, and follows the first of several views. Its pixels are within 1
        level of torchvision's on average. Other `changes` are arguments of the loader. It inherits
        no cache, which would double the budget, and no `on_error`, which would shift predictions.
        """
        rank, world_size = self._ranks or (None, None)
        kept = {
            "batch_size": self.batch_size,
            "fields": self._job.renderer.fields,
            "channels": self._work.channels,
            **vars(self._work.pixels),
            **vars(self._job.renderer.views[0].form),
            "seed": self._seed.given,
            "device": self._device,
            "num_threads": self._num_threads,
            "decoder": self._work.decoder,
            "rank": rank,
            "world_size": world_size,
        }
        return cast(Self, self._evaluation_loader(data, **kept | changes))

    @abstractmethod
    def _evaluation_loader(
        self, data: Any, **arguments: Any
    ) -> "BaseLoader[DatasetType, BatchType]":
        """Adds what only the preset knows."""

    def gather(self, rows: Any) -> Any:
        """Every rank's `rows` for the latest evaluation epoch, in the data set's order.

        After a whole epoch, every rank passes a tensor, an array or a list with a row for each
        sample that it got (`[]` for none), and gets the whole, of the same kind. A tensor stays on
        its device, and tensors inside a list come to the CPU. A sample that a sampler repeats has
        one row. Skipped and dropped samples have none, so gather the field "index" too. A wrong
        row count on any rank is a `ValueError` on all.
        """
        if self.train:
            raise ValueError("expected gather() on an evaluation loader, got it with train=True")
        return gather(rows, self._run.delivered, self._find_ranks(), backend_for(self.device))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A context without CUDA calls by the loader, for capturing a CUDA graph by hand.

        It finishes the batches under way, and starts none until it ends.
        """
        if self._workers:
            self._workers.drain()
        before, self._run.paused = self._run.paused, True
        try:
            yield
        finally:
            self._run.paused = before

    def stats(self, reset: bool = False) -> dict[str, Any]:
        """How long the training loop has waited for data, in seconds, and on which stage.

        | Key | Meaning, since the last reset |
        |---|---|
        | `batches`, `samples` | taken by the loop |
        | `wait_seconds` | the loop's wait for batches, with the first one's start-up |
        | `wait_share` | that time as a share of the loop's |
        | `work_by_stage` | the workers' seconds in each stage |
        | `wait_by_stage` | `wait_seconds`, divided as each awaited batch's own work was |
        | `cache_bytes` | what the cache holds now |
        | `cached_images` | the samples that this loader has put or found there |

        The stages are "read", "decode" (with cropping and resizing), "augment", and "device"
        (a worker waiting for the GPU). The times are the host's, so for a loop that runs ahead of
        its GPU `wait_share` is an upper bound on the time lost.
        """
        store = self._workers.store if self._workers else None
        report = self._run.stats.report() | {"cache_bytes": store.bytes_used if store else 0}
        report["cached_images"] = store.count if store else 0
        if reset:
            self._run.stats = Stats()
        return report

    def close(self) -> None:
        """Stop the threads and free the buffers and the cache. A later epoch starts them anew.

        Leaving a `with` block or dropping the loader does the same. DALI keeps its memory pools.
        After a `break`, an exception or Ctrl-C, only the batches under way are finished. A loader
        can be pickled, without its threads and cache, and may live beside `DataLoader` workers.
        """
        workers, self._workers = self._workers, None
        if workers:
            workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_workers": None}
