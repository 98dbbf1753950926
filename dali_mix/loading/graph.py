"""A DALI pipeline that runs one fed batch at a time."""

import ctypes
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

# By default DALI leaves buffers under 32 MB to malloc, where each thread's heap comes to keep the
# largest that it has seen. DALI's own pool is shared by all threads.
os.environ.setdefault("DALI_MALLOC_POOL_THRESHOLD", "1M")

_alive: weakref.WeakSet[Any] = weakref.WeakSet()
_building = threading.Lock()


def _keep_inherited() -> None:
    """A forked child has no DALI threads, and would hang if it stopped a parent's pipeline."""
    global _building
    _building = threading.Lock()
    for pipeline in _alive:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline))  # a list would be freed at exit
        pipeline._pipes.discard(weakref.ref(pipeline))  # the ones that DALI stops at exit


os.register_at_fork(after_in_child=_keep_inherited)


class Graph:
    def __init__(
        self,
        define: Callable[[Any, Any], tuple[Any, ...]],
        batch_size: int,
        threads: int,
        device: torch.device | None = None,
    ) -> None:
        """`define(fn, types)` gives the outputs; its external sources are fed by name."""
        self._define, self._batch_size, self._threads = define, batch_size, threads
        self._gpu = device.index if device and device.type == "cuda" else None
        self._pipeline: Any = None

    def _build(self) -> Any:
        from nvidia.dali import Pipeline, fn, types  # slow to import, and `Augment` needs none

        with _building:
            if self._gpu is not None:  # it asks for cuFFT and NPP, which these graphs do not use
                warnings.filterwarnings("ignore", r"nvidia-dali-cuda\d+ is no longer shipped")
            pipeline = Pipeline(self._batch_size, self._threads, self._gpu, prefetch_queue_depth=1)
            _alive.add(pipeline)
            with pipeline:
                pipeline.set_outputs(*self._define(fn, types))
            pipeline.build()
        return pipeline

    def run(self, **inputs: Any) -> tuple[Any, ...]:
        """The outputs. On a GPU they are ready in the order of torch's current stream."""
        # A failed pipeline may not be run again, so it is put back only on success.
        pipeline, self._pipeline = self._pipeline or self._build(), None
        stream = None if self._gpu is None else torch.cuda.current_stream(self._gpu)
        try:
            outputs = pipeline.run(stream, **inputs)
        except RuntimeError as error:
            raise GraphError(str(error)) from None
        self._pipeline = pipeline
        return tuple(outputs)


class GraphError(RuntimeError):
    """DALI failed on a batch."""


def to_torch(batch: Any) -> torch.Tensor:
    """A DALI batch of equal shapes as a tensor: in place, where its samples lie side by side."""
    if batch.is_dense_tensor():
        return torch.from_dlpack(batch.as_tensor())
    return torch.stack([torch.from_dlpack(sample) for sample in batch])
