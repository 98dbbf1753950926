import os
import signal
import subprocess
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.data import Store
from benchmarks.declare import Case, Contender, Setup
from benchmarks.process import ContenderFailed, ContenderProcess
from benchmarks.runner import Pace, run_case

SETUP = Setup("cpu", 1, 8)


def run(tmp_path, builds, turns=2, pace=None):
    contenders = [Contender(name, "peer", build, name == "gpu") for name, build in builds.items()]
    case = Case("case", SETUP, contenders, None, turns)
    record = run_case(case, Store(None, tmp_path), pace or Pace())
    return {each["name"]: each for each in record["contenders"]}


def steady(setup):
    return lambda: setup.images


def wait_for_state(pid, states):
    """Signals arrive soon, but not at once."""
    for _ in range(6000):
        try:
            state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except OSError:
            state = "X"
        if state in states:
            break
        time.sleep(0.01)
    return state


def test_contenders_take_turns_back_and_forth_after_a_warm_up(tmp_path):
    def logging(name):
        def epoch():
            with open(tmp_path / "log", "a") as log:
                return log.write(name)

        return lambda setup: epoch

    records = run(tmp_path, {name: logging(name) for name in "ab"}, turns=3)
    assert (tmp_path / "log").read_text() == "ab" + "ba" + "ab" + "ba"
    assert [len(record["turns"]) for record in records.values()] == [3, 3]


def test_a_slow_contender_stops_after_two_turns(tmp_path):
    pace = Pace(turns=5, least_seconds=0, enough_seconds=0)
    assert len(run(tmp_path, {"a": steady}, None, pace)["a"]["turns"]) == 2


def test_a_failure_costs_only_its_own_result(tmp_path):
    records = run(
        tmp_path,
        {
            "raises": lambda setup: 1 / 0,
            "dies": lambda setup: lambda: os.kill(os.getpid(), signal.SIGKILL),
            "gpu": steady,
            "fine": steady,
        },
    )
    assert {name: (r["status"], r.get("reason")) for name, r in records.items()} == {
        "raises": ("failed", "ZeroDivisionError: division by zero"),
        "dies": ("failed", "its process ended with code -9"),
        "gpu": ("not measured", "needs a GPU"),
        "fine": ("measured", None),
    }
    assert all(turn["images/s"] > 0 for turn in records["fine"]["turns"])


def test_a_hang_is_given_up_on():
    hanging = Contender("a", "peer", lambda setup: threading.Event().wait)
    with (
        closing(ContenderProcess(hanging, SETUP)) as process,
        pytest.raises(ContenderFailed, match="took more than"),
    ):
        process.turn(0, timeout=0)


def test_workers_keep_to_the_cores_freeze_between_turns_and_end_with_the_case():
    def build(setup):
        worker = subprocess.Popen(["sleep", "600"])
        return lambda: {"pid": worker.pid}

    with closing(ContenderProcess(Contender("a", "peer", build), SETUP)) as process:
        pid = process.turn(0, timeout=60)["pid"]
        assert len(os.sched_getaffinity(pid)) == 1
        assert wait_for_state(pid, "T") == "T"
    assert wait_for_state(pid, "ZX") in "ZX"
