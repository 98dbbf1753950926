"""Runs a job's processes on this machine's loopback interface."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
_HUNG_SECONDS = 600


def python(*arguments, gpu=False, status=0):
    """The job's output. It fails the test if it hangs, or ends with another status."""
    variables = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if not gpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as job:
        try:
            output, _ = job.communicate(timeout=_HUNG_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGTERM)  # which torchrun passes on to its ranks
    assert job.returncode == status, output
    return output


def torchrun(ranks, *arguments, **options):
    meeting = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    launcher = ("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting)
    return python(*launcher, *arguments, **options)
