"""A DALI pipeline that runs one fed batch at a time."""

import re
from collections.abc import Callable
from typing import Any

import torch

from dali_mix.core import process
from dali_mix.core.turns import out_of_turn
from dali_mix.render.backends import backend_for

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate|cannot allocate|bad_alloc|insufficient memory"
    r"|allocator.failure|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY",
    re.IGNORECASE,
)


class GraphError(RuntimeError):
    """DALI failed on a batch."""


def _length(inputs: dict[str, Any]) -> int:
    return len(next(iter(inputs.values())))


class Graph:
    """A DALI pipeline that is built when it is first run, and again if a batch outgrows it."""

    def __init__(
        self,
        define: Callable[[Any, Any], tuple[Any, ...]],
        batch_size: int,
        threads: int,
        device: torch.device | None = None,
        full_batch: dict[str, Any] | None = None,
    ) -> None:
        """`define(fn, types)` gives the outputs; its external sources are fed by name.

        With the inputs of a `full_batch`, a pipeline runs those first if its first batch is short.
        """
        self._define, self._batch_size, self._threads = define, batch_size, threads
        self._backend = backend_for(device or torch.device("cpu"))
        self._full_batch = full_batch
        self._pipeline: Any = None

    def _build(self) -> Any:
        from nvidia.dali import Pipeline, fn, types  # slow to import, and `Augment` needs none

        gpu = self._backend.device.index if self._backend.gpu else None
        pipeline = Pipeline(self._batch_size, self._threads, gpu, prefetch_queue_depth=1)
        with process.building(pipeline):
            with pipeline:
                pipeline.set_outputs(*self._define(fn, types))
            pipeline.build()
        return pipeline

    def run(self, **inputs: Any) -> tuple[Any, ...]:
        """The outputs. On a GPU they are ready in the order of the current stream."""
        if (count := _length(inputs)) > self._batch_size:
            self._batch_size, self._pipeline = max(count, 2 * self._batch_size), None
        if self._full_batch and not self._pipeline and count < _length(self._full_batch):
            self.run(**self._full_batch)
        # A failed pipeline may not be run again, so it is put back only on success.
        pipeline, self._pipeline = self._pipeline or self._build(), None
        try:
            outputs = out_of_turn(pipeline.run, self._backend.current_stream(), **inputs)
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
                raise self._out_of_memory(error) from None
            raise GraphError(str(error)) from None
        self._pipeline = pipeline
        return tuple(outputs)

    def _out_of_memory(self, error: Exception) -> Exception:
        # Torch's own error on a GPU, which tools that search for a batch size look for.
        return (torch.OutOfMemoryError if self._backend.gpu else MemoryError)(
            f"DALI is out of memory on {self._backend.device}; no file is at fault. Lower the "
            f"batch size or the cache's budget, or pass decoder=dm.Decoder(threads=4). "
            f"DALI said: {error}"
        )
