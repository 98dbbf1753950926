"""A contender in its own process group, which is frozen between its turns.

So its threads and workers neither slow another contender nor prefetch while the clock stands, and
a crash or a hang costs only its own result.
"""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.declare import Contender, Epoch, Setup
from benchmarks.figures import CORES_BUSY, GPU_MEMORY, HOST_MEMORY, RATE
from benchmarks.machine import first_cores, resident_bytes

_POLL_SECONDS = 0.5


class ContenderFailed(RuntimeError):
    pass


def _timed(epoch: Epoch, gpu: bool, least_seconds: float) -> dict[str, float]:
    images, start = 0, time.perf_counter()
    while True:
        result = epoch()
        if gpu:
            torch.cuda.synchronize()
        if isinstance(result, Mapping):
            return dict(result)
        images += result
        if (elapsed := time.perf_counter() - start) >= least_seconds:
            return {RATE: images / elapsed}


def _serve(pipe: Connection, contender: Contender, setup: Setup) -> None:
    try:
        os.sched_setaffinity(0, first_cores(setup.cores))
        torch.set_num_threads(setup.cores)
        torch.manual_seed(0)
        epoch, gpu_bytes = None, 0
        while True:
            least_seconds = pipe.recv()
            # The others are frozen, so what the GPU loses during a turn is this contender's.
            free = torch.cuda.mem_get_info()[0] if setup.gpu else 0
            epoch = epoch or contender.build(setup)
            figures = _timed(epoch, setup.gpu, least_seconds)
            figures[HOST_MEMORY] = resident_bytes() / 1e6
            if setup.gpu:
                gpu_bytes += free - torch.cuda.mem_get_info()[0]
                figures[GPU_MEMORY] = gpu_bytes / 1e6
            pipe.send(figures)
    except Exception as error:
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {error}")


def _members(group: int) -> dict[int, list[str]]:
    """The fields of /proc/PID/stat, from the state on, of each living process in the group."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # the process has ended since
            if os.getpgid(pid := int(path.name)) == group:
                found[pid] = (path / "stat").read_text().rpartition(")")[2].split()
    return {pid: fields for pid, fields in found.items() if fields[0] not in "ZX"}


def _cpu_seconds(group: int) -> float:
    ticks = sum(int(field) for fields in _members(group).values() for field in fields[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


class ContenderProcess:
    def __init__(self, contender: Contender, setup: Setup) -> None:
        context = multiprocessing.get_context("fork")
        self._scratch = tempfile.TemporaryDirectory()
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._start, args=(theirs, contender, setup))
        self._process.start()
        theirs.close()
        self._group = self._process.pid or 0
        os.setpgid(self._group, self._group)
        self._signal(signal.SIGSTOP)
        self._closed = False

    def _start(self, pipe: Connection, contender: Contender, setup: Setup) -> None:
        self._pipe.close()  # so that the runner's death ends the wait for a turn
        tempfile.tempdir = self._scratch.name  # killed workers leave their sockets behind
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        multiprocessing.set_start_method("fork", force=True)  # for the peers' DataLoaders
        _serve(pipe, contender, setup)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._group, number)

    def turn(self, least_seconds: float, timeout: float) -> dict[str, float]:
        """The figures of as many whole epochs as fill `least_seconds`. The first turn builds."""
        cpu_before, start = _cpu_seconds(self._group), time.perf_counter()
        try:
            self._pipe.send(least_seconds)
            self._signal(signal.SIGCONT)
            # A dead contender's workers may hold the pipe open.
            while not self._pipe.poll(_POLL_SECONDS):
                if not self._process.is_alive():
                    raise EOFError
                if time.perf_counter() - start > timeout:
                    raise ContenderFailed(f"a turn took more than {timeout:g} s")
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise ContenderFailed(f"its process ended with code {self._process.exitcode}") from None
        self._signal(signal.SIGSTOP)
        seconds = time.perf_counter() - start
        if isinstance(answer, str):
            raise ContenderFailed(answer)
        return answer | {CORES_BUSY: (_cpu_seconds(self._group) - cpu_before) / seconds}

    def close(self) -> None:
        if not self._closed:
            self._closed, pids = True, list(_members(self._group))
            self._signal(signal.SIGKILL)
            self._process.join()
            # Until the last worker has gone, the GPU memory is not given back.
            while _members(self._group):
                time.sleep(0.01)
            self._pipe.close()
            self._scratch.cleanup()
            for pid in pids:  # LitData's workers cannot remove their shared memory when killed
                for path in Path("/dev/shm").glob(f"ldshm_{pid}_*"):
                    path.unlink(missing_ok=True)
