"""Makes this process one with a GPU.

    with simulated_gpu(seed=0) as gpu:
        images, targets = next(iter(dm.Loader("imagenet/train", 32)))  # on cuda:0
        assert gpu.waits() == 0  # this thread has not waited for the device

- Kernels, copies and torch ops are queued. With seed 0 they run only when a thread waits for them.
  Other seeds also run some early, and interleave the streams. The threads' order is not seeded.
- Kernels take the GPU's code paths, on blocks of 8 CPU threads. Each pointer, in a table too, must
  lie in live device or pinned memory.
- Device memory starts as 0xFF bytes. Once freed, it is poisoned when its own stream, and each one
  given to `record_stream`, has reached that point.
- Pinned memory is poisoned when freed, or after torch's copies of it. A kernel does not keep it.
- DALI's CPU operators stand in for "mixed" ones. A DLPack view of an output is an error.
- Tensors report cuda:0, refuse NumPy and do not mix with CPU tensors. Random ops draw when they
  run, so they do not follow `torch.manual_seed`.

Work that touches poisoned memory raises `GpuFault`.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from dali_mix.decode import trial
from dali_mix.engine import workers
from dali_mix.render import backends
from tests.simulated_gpu.backend import SimulatedBackend
from tests.simulated_gpu.dali import SimulatedDali
from tests.simulated_gpu.device import Gpu
from tests.simulated_gpu.tensors import CudaArguments, GpuTensor

_ANSWERS = {
    "is_available": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_capability": (9, 0),
    "is_current_stream_capturing": False,
}


@contextmanager
def simulated_gpu(seed=0):
    """In here cuda:0 is the simulated GPU. Raises `GpuFault` at the end, if not before."""
    gpu, pools = Gpu(seed), []

    def new_pool(*arguments, **options):
        pools.append(ThreadPoolExecutor(*arguments, **options))
        return pools[-1]

    with pytest.MonkeyPatch.context() as patch:
        for name, answer in _ANSWERS.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        patch.setattr(torch.cuda, "synchronize", lambda *_: gpu.synchronize())
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)  # optimisers ask
        patch.setattr(GpuTensor, "gpu", gpu)
        patch.setattr(backends, "CudaBackend", SimulatedBackend)
        patch.setattr(trial, "once_per_machine", lambda *_: {})  # its process would have no GPU
        patch.setattr(workers, "ThreadPoolExecutor", new_pool)
        SimulatedDali(gpu, patch)
        trial.usable_features.cache_clear()
        try:
            with CudaArguments():
                yield gpu
        finally:
            trial.usable_features.cache_clear()
            for pool in pools:  # or a batch in the making would meet the real CUDA
                pool.shutdown(cancel_futures=True)
        gpu.synchronize()
