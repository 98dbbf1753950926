"""Trains a ResNet-9 with each method and seed, and prints the table of docs/accuracy.md.

Each run is saved as it ends, and the same command resumes.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
import traceback
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from importlib.metadata import version
from pathlib import Path
from typing import Any

import dali_mix as dm
from benchmarks.accuracy import worker
from benchmarks.accuracy.data import split
from benchmarks.accuracy.runs import METHODS, RUNS, Sizes
from benchmarks.accuracy.table import table
from dali_mix.core.files import write_atomically
from dali_mix.trainer import require_splits

FILE_VERSION = 2


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add, sizes = parser.add_argument, Sizes()
    add("--data", type=Path, required=True, help="32×32 images in train/, and test/ or val/")
    add("--output", type=Path, default=Path("reports", "accuracy.json"))
    add("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    add("--seeds", type=int, default=3)
    add("--images", type=int, default=1000, help="labelled training images")
    add("--steps", type=int, default=sizes.steps, help="of each run")
    add("--batch-size", type=int, default=sizes.batch_size, help="even, as timm's Mixup needs")
    add("--width", type=int, default=sizes.width, help="the first layer's channels")
    add("--workers", type=int, default=1, help="runs at a time, each in its own process")
    add("--seconds", type=float, default=float("inf"), help="no run starts after this time")
    return parser.parse_args(argv)


def _load(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    if not path.exists():
        return {"version": FILE_VERSION, "settings": settings, "runs": {}}
    results: dict[str, Any] = json.loads(path.read_bytes())
    if (results.get("version"), results.get("settings")) != (FILE_VERSION, settings):
        raise SystemExit(
            f"expected {path} to hold runs with {settings}, got {results.get('settings')}; "
            f"choose another --output"
        )
    return results


def _save_as_they_end(
    runs: dict[Future[Any], tuple[str, int]], results: dict[str, Any], path: Path
) -> int:
    """Returns how many runs failed. A failure does not stop the others."""
    failures = 0
    for future in as_completed(runs):
        name, seed = runs[future]
        if error := future.exception():
            failures += 1
            print(f"{name}, seed {seed} failed:", file=sys.stderr)
            traceback.print_exception(error)
        elif result := future.result():
            results["runs"].setdefault(name, {})[str(seed)] = result
            write_atomically(path, (json.dumps(results, indent=1, sort_keys=True) + "\n").encode())
            print(f"{name}, seed {seed}:", *(f"{k} {v}" for k, v in result.items()), flush=True)
    return failures


def main(argv: list[str] | None = None) -> None:
    arguments = _parse(argv)
    deadline = time.time() + arguments.seconds
    sizes = Sizes(arguments.steps, arguments.batch_size, arguments.width)
    train_folder, test_folder = require_splits(arguments.data)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(prefix="dali_mix-") as scratch:
        pool = ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn"))
        try:
            # The workers import and start CUDA while this process decodes.
            devices = [pool.submit(worker.start) for _ in range(arguments.workers)]
            train = dm.ImageFolder(train_folder)
            test = dm.ImageFolder(test_folder, class_to_idx=train.class_to_idx)
            data, data_file = split(train, test, arguments.images), Path(scratch, "data.npz")
            data.save(data_file)
            settings = sizes._asdict() | {
                "data": [train.fingerprint.digest, test.fingerprint.digest],
                "images": {name: len(images) for name, images in data._asdict().items()},
                "device": devices[0].result(),
                "versions": {name: version(name) for name in ("timm", "torch", "torchvision")},
            }
            results, runs = _load(arguments.output, settings), {}
            for seed in range(arguments.seeds):
                for method, library in reversed(RUNS):  # the slowest first
                    name = f"{method}/{library}"
                    done = results["runs"].get(name, {})
                    if method in arguments.methods and str(seed) not in done:
                        task = deadline, method, library, data_file, seed, sizes
                        runs[pool.submit(worker.run_before, *task)] = name, seed
            failures = _save_as_they_end(runs, results, arguments.output)
        finally:
            pool.shutdown(cancel_futures=True)
    print(table(results["runs"]))
    if failures:
        raise SystemExit(f"{failures} runs failed")


if __name__ == "__main__":
    main()
