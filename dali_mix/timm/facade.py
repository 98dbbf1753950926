"""A `Loader` with the attributes and batch forms that timm's scripts rely on."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from dali_mix.order.ranks import find_ranks
from dali_mix.timm.preset import TimmPreset

_SHARDING_MODULES = ("accelerate.accelerator", ".trainer.connectors.data_connector")


class BatchSchedule:
    """What scripts read of a `ScheduledBatchSampler`. Its `set_epoch` is the loader's."""

    def __init__(self, batch_sampler: Any, set_epoch: Callable[[int], None]) -> None:
        self.batch_sizes: tuple[int, ...] = batch_sampler.batch_sizes
        self.average_batch_size: float = batch_sampler.average_batch_size
        self.choice_weights_for_epoch = batch_sampler.choice_weights_for_epoch
        self.set_epoch, self._length = set_epoch, len(batch_sampler)

    def __len__(self) -> int:
        return self._length


class TimmLoader:
    """What `create_loader` returns. Its `loader` is the `Loader` that does the work."""

    def __init__(
        self, loader: TimmPreset, dataset: Any, mixup: Any, splits: int, joined: bool
    ) -> None:
        self.loader, self.dataset, self.sampler = loader, dataset, loader.sampler
        order = loader.scheduled
        self.batch_size = None if order else loader.batch_size
        self.batch_sampler = BatchSchedule(order.batch_sampler, loader.set_epoch) if order else None
        self._mixup, self._splits, self._joined = mixup, splits, joined

    @property
    def device(self) -> torch.device:
        return self.loader.device

    @property
    def mixup_enabled(self) -> bool:
        """Whether batches are mixed. Within an epoch, a change takes hold a few batches later."""
        return bool(self._mixup and self._mixup.mixup_enabled)

    @mixup_enabled.setter
    def mixup_enabled(self, enabled: bool) -> None:
        if self._mixup:
            self._mixup.mixup_enabled = enabled
        elif enabled:
            raise ValueError(
                "expected a loader with collate_fn=FastCollateMixup(...) to enable mixing on, "
                "got one without"
            )

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return ((*self._in_timms_form(*batch[:2]), *batch[2:]) for batch in self.loader)

    def _in_timms_form(self, images: torch.Tensor, targets: Any) -> tuple[Any, Any]:
        if self._splits == 1:
            return images, targets
        if self._joined:
            return images, torch.cat([targets] * self._splits)
        return list(images.chunk(self._splits)), targets


class UnshardedLoader(TimmLoader):
    """Where timm gives a plain `DataLoader`, which accelerate and Lightning would shard."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # They pass over what is no DataLoader, and `isinstance` reads this to find that out.
        reader = cast(Any, inspect.currentframe()).f_back.f_globals.get("__name__", "")
        if reader.endswith(_SHARDING_MODULES) and find_ranks().world_size > 1:
            raise ValueError(
                "expected create_loader(distributed=True) on several ranks, got False. accelerate "
                "and Lightning shard only a DataLoader, so every rank would train on all samples."
            )
        return type(self)
