"""A loader in the place of a `DataLoader` that `accelerator.prepare` has wrapped."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import send_to_device

from dali_mix.data.base import BaseDataset
from dali_mix.engine.base_loader import BaseLoader
from dali_mix.hf import checkpoints
from dali_mix.hf.checks import check_accelerator
from dali_mix.hf.steps import adapted_steps
from dali_mix.order.padding import PaddedShard
from dali_mix.order.sampler import SamplerOrder
from dali_mix.order.steps import Order


class _ActiveEpoch(DataLoaderStateMixin):
    """Tells `gather_for_metrics` and `accumulate` of the last batch, and of its real rows."""

    def __init__(self, remainder: int) -> None:
        self.gradient_state = GradientState()
        self.begin()
        self.remainder = remainder


class _Skippable:
    """The batch sampler of the `DataLoader` from `skip_first_batches`.

    That `DataLoader` passes over some of the sampler's entries, and collates the others. The
    entries are empty, so it reads nothing. The epoch starts at the first one that is collated.
    """

    def __init__(self, prepared: "PreparedLoader") -> None:
        self._prepared, self.set_epoch = prepared, prepared.set_epoch

    def __len__(self) -> int:
        return len(self._prepared)

    def __iter__(self) -> Iterator[list[int]]:
        batches = None

        def collate(number: int) -> Any:
            nonlocal batches
            batches = batches or self._prepared._batches(first=number)
            return next(batches)

        try:
            for number in range(len(self)):
                self._prepared._collate = partial(collate, number)
                yield []
            if batches:
                next(batches, None)  # which completes the epoch
            elif not (loader := self._prepared.loader)._progress.reached.finished:
                loader.set_epoch(loader.epoch + 1)
        finally:
            self._prepared._collate = None  # a cycle would keep the loader's threads alive
            if batches:
                batches.close()


class PreparedLoader:
    """What `prepare` returns. It yields the batches of its `loader`, on the accelerator's device.

    It has the `dataset`, `batch_size`, `total_batch_size`, `total_dataset_length` and `set_epoch`
    of accelerate's own loaders, and the loader's `state_dict` and `load_state_dict`.
    """

    # `skip_first_batches` copies these into its DataLoader.
    sampler = prefetch_factor = None

    def __init__(self, accelerator: Accelerator, loader: BaseLoader) -> None:
        check_accelerator(accelerator, loader)
        self.loader, self.dataset, self.device = loader, loader.dataset, accelerator.device
        self._even_batches = accelerator.even_batches
        self._collate: Callable[[], Any] | None = None
        self.generator = torch.Generator()  # or that DataLoader would draw from the global one

    @property
    def batch_size(self) -> int:
        return self.loader.batch_size

    @property
    def total_batch_size(self) -> int:
        return self.batch_size * self.loader.world_size

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)

    @property
    def batch_sampler(self) -> _Skippable:
        """Only for `skip_first_batches`."""
        return _Skippable(self)

    def collate_fn(self, nothing: list[Any]) -> Any:
        assert self._collate
        return self._collate()

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)

    def _shard(self) -> PaddedShard:
        """Gathering joins the ranks' batches end to end, so each holds consecutive samples."""
        return PaddedShard(len(self.dataset), self.loader._find_ranks(), self.batch_size)

    def _order(self) -> Order:
        loader, ranks = self.loader, self.loader._find_ranks()
        if loader.train or (ranks.world_size == 1 and _is_read_in_order(self.dataset)):
            return loader._order()
        size = len(self.dataset)
        indices = self._shard() if ranks.world_size > 1 else range(size)
        return SamplerOrder(size, loader._batching, ranks, indices, train=False)

    def __len__(self) -> int:
        return self._order().step_count()

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def _batches(self, first: int | None = None) -> Generator[Any, None, None]:
        loader, moves = self.loader, self.loader.device != self.device
        position = None if first is None else first * loader._batching.images * loader.world_size
        steps_of = partial(adapted_steps, position, self._even_batches)
        batches = cast(Generator, loader._batches(self._order, steps_of))
        active = _ActiveEpoch(0 if loader.train else len(self.dataset) % self.total_batch_size)
        try:
            with closing(batches):
                for batch in batches:
                    active.end_of_dataloader = last = loader._progress.reached.finished
                    yield self._finish(send_to_device(batch, self.device) if moves else batch, last)
                    del batch
        finally:
            active.end()

    def _finish(self, batch: Any, last: bool) -> Any:
        return batch


def _is_read_in_order(data: BaseDataset) -> bool:
    """Remote data is read shard by shard, from which a subset's order may differ."""
    layout = data.shard_layout()
    return layout is None or layout.members is None or bool((np.diff(layout.members) > 0).all())


def prepare(accelerator: Accelerator, loader: BaseLoader) -> PreparedLoader:
    """`accelerator.prepare` for a dali_mix loader.

    - `gather_for_metrics` gives each evaluation sample once, in order. On several ranks the last
      batch is padded, and it drops the padding. Each step's samples are dealt out to all ranks, so
      every machine downloads every remote shard of the evaluation set.
    - `skip_first_batches` counts from the start of the epoch, and loads no skipped batch. Call
      `set_epoch` on the prepared loader, not on that result.
    - `save_state` and `load_state` keep each training loader's seed and epoch, as JSON. With
      `use_stateful_dataloader=True` they keep its position too.
    - In training with `drop_last=False`, a rank whose last batch is one short repeats a sample,
      unless `even_batches=False`.

    It refuses a `rank` or `world_size` that is not accelerate's, tensor or context parallelism, and
    `split_batches`. In evaluation it also refuses `shuffle`, `drop_last`, a `sampler`,
    `on_error="skip"` and `even_batches=False`; for these, use the plain loader and its `gather`.
    """
    prepared = PreparedLoader(accelerator, loader)
    if loader.train:
        checkpoints.register(accelerator, loader)
    return prepared
