"""How long the training loop waited for data, and on which stage."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

STAGES = ("read", "decode", "augment", "device")


class Stopwatch:
    """Times the stages of one batch. A stage inside another is not counted twice."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = dict.fromkeys(STAGES, 0.0)
        self._running: str | None = None

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        outer, self._running, start = self._running, stage, time.perf_counter()
        try:
            yield
        finally:
            elapsed = time.perf_counter() - start
            self._running = outer
            self.seconds[stage] += elapsed
            if outer:
                self.seconds[outer] -= elapsed


class Stats:
    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()
        self._waited: dict[str, float] = dict.fromkeys(STAGES, 0.0)
        self._worked: dict[str, float] = dict.fromkeys(STAGES, 0.0)
        self._outside = 0.0

    def add_batch(self, samples: int, waited: float, worked: dict[str, float]) -> None:
        """The wait is shared among the stages as the batch's own time was."""
        self._totals.update(batches=1, samples=samples)
        whole = sum(worked.values())
        for stage, seconds in worked.items():
            self._worked[stage] += seconds
            self._waited[stage] += waited * seconds / whole

    def add_training(self, seconds: float) -> None:
        self._outside += seconds

    def report(self) -> dict[str, Any]:
        waited = sum(self._waited.values())
        return {
            "batches": self._totals["batches"],
            "samples": self._totals["samples"],
            "wait_seconds": waited,
            "wait_share": waited / (waited + self._outside) if waited else 0.0,
            "wait_by_stage": dict(self._waited),
            "work_by_stage": dict(self._worked),
        }
