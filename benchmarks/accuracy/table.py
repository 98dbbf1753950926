"""Prints a results file as the table of docs/accuracy.md."""

import argparse
import json
import statistics
from pathlib import Path

from benchmarks.accuracy.runs import RUNS

COLUMNS = ("train", "test", "corrupted", "occluded")


def _spread(values: list[float]) -> str:
    deviation = f" ± {100 * statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{100 * statistics.mean(values):.1f}{deviation}"


def table(runs: dict[str, dict[str, dict[str, float]]]) -> str:
    """Markdown, with each accuracy as the seeds' mean and standard deviation in percent."""
    rows = [["method", "library", "seeds", *COLUMNS]]
    rows.append(["---"] * len(rows[0]))
    for method, library in RUNS:
        if seeds := runs.get(f"{method}/{library}"):
            cells = [_spread([result[column] for result in seeds.values()]) for column in COLUMNS]
            rows.append([method, library, str(len(seeds)), *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy.table", description=__doc__)
    parser.add_argument("results", type=Path)
    print(table(json.loads(parser.parse_args().results.read_bytes())["runs"]))
