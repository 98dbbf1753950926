"""The `Loader` behind `create_loader`, where timm's rules differ from ours."""

from dataclasses import replace
from functools import partial
from typing import Any

from dali_mix.data.base import BaseDataset
from dali_mix.engine import skipping
from dali_mix.loader import Loader
from dali_mix.order.cursor import Cursor
from dali_mix.order.steps import Order
from dali_mix.timm.schedule import Schedule, ScheduledOrder


class TimmPreset(Loader):
    """Evaluation keeps its positions at a bad file, and training may follow a schedule of sizes."""

    def __init__(
        self, data: BaseDataset, batch_size: int, schedule: Schedule | None, **arguments: Any
    ) -> None:
        super().__init__(data, batch_size, **arguments)
        if not self.train:
            self._job = replace(self._job, without=partial(skipping.take_next, len(data)))
        if schedule and self._sampler is not None:
            raise ValueError("expected input_size_choices or a sampler, got both")
        if schedule and self._job.sizes:
            raise ValueError("expected input_size_choices or sizes, got both")
        self.scheduled = self._scheduled_order(schedule) if schedule else None

    def _scheduled_order(self, schedule: Schedule) -> ScheduledOrder:
        size, ranks = len(self.dataset), self._find_ranks()
        return ScheduledOrder(schedule, size, self._batching, ranks, self.shuffle)

    def _order(self) -> Order:
        if self.scheduled and self.scheduled.ranks != self._find_ranks():
            self.scheduled = self._scheduled_order(self.scheduled.schedule)
        return self.scheduled or super()._order()

    def _describe(self, seed: int, cursor: Cursor) -> str | None:
        common = super()._describe(seed, cursor)
        return f"{self.scheduled.schedule}, {common}" if common and self.scheduled else common

    def update(self, *, batch_size: int | None = None, **changes: Any) -> None:
        if self.scheduled and (batch_size is not None or changes.keys() & {"size", "sizes"}):
            raise ValueError("expected no update of sizes or batch_size, which the schedule sets")
        super().update(batch_size=batch_size, **changes)
