"""Times dali_mix beside its peers, and writes JSON, a Markdown report and a chart.

The folder is only read: each set is made of links to a fixed random choice of its JPEGs, which
repeat if they are too few. Generated images match ImageNet's mean file size, mean area and chroma
sampling.

Each run is saved as run-*.json after each round of turns. The report merges all runs in the output
folder, and a case's latest result stands. Runs from other hardware or other files are refused.
Without a GPU, the GPU's targets read "not measured", and their cases run on the CPU where they can.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

# Asking whether there is a GPU, as imports may, must not start CUDA before the forks.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

from benchmarks import machine, report, results
from benchmarks.chart import chart
from benchmarks.data import Store
from benchmarks.declare import Case, Suite, base_setup
from benchmarks.figures import Record
from benchmarks.runner import Pace, run_case
from benchmarks.suites import all_suites
from dali_mix.core import checks
from dali_mix.core.files import write_atomically


def _parser(suites: dict[str, Suite]) -> argparse.ArgumentParser:
    listed = (f"  {s.name + '*' * s.default:14}{s.about}" for s in suites.values())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["suites (* runs by default):", *listed]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("folder", nargs="?", type=Path, help="JPEGs at any depth (default: generated images)")
    add("-s", "--suites", metavar="A,B", default="default", help='names, "default" or "all"')
    add("--case", action="append", help="only this case of those suites; may be repeated")
    add("--contender", action="append", help="only this contender in them; may be repeated")
    add("-o", "--output", type=Path, default=Path("reports"), help="(default: reports)")
    add(
        "--device",
        choices=["cuda", "cpu"],
        help="only its cases (default: the GPU's, if any, and a few on the CPU)",
    )
    add("--cores", type=int, help="(default: all)")
    add("--turns", type=int, help="timed turns for each contender (default: mostly 3)")
    add("--quick", action="store_true", help="a few tiny batches, to see that everything runs")
    add("--report-only", action="store_true", help="only merge the runs in the output folder")
    return parser


def _shrunk(case: Case) -> Case:
    untuned = [replace(each, changes=lambda setup: ()) for each in case.contenders]
    return replace(case, setup=case.setup.shrunk(), contenders=untuned, turns=1)


def _choose(suites: dict[str, Suite], options: argparse.Namespace, hardware: Record) -> list[Case]:
    names = {name.strip() for name in options.suites.split(",")}
    for name in names:
        checks.one_of("each suite", name, (*suites, "default", "all"))
    devices = ("cuda", "cpu") if hardware["gpu"] else ("cpu",)
    device = options.device or devices[0]
    checks.one_of("--device, on this machine,", device, devices)
    cores = hardware["cores"] if options.cores is None else options.cores
    base = base_setup(device, checks.integer("--cores", cores, 1, hardware["cores"]))
    cases = {
        (case.name, case.setup.device): case
        for suite in suites.values()
        if names & {suite.name, "all"} or (suite.default and "default" in names)
        for case in suite.cases(base)
        if options.device in (None, case.setup.device)
    }
    for name in options.case or ():
        checks.one_of("--case", name, tuple(dict.fromkeys(known for known, _ in cases)))
    chosen = [case for case in cases.values() if not options.case or case.name in options.case]
    if options.contender:
        known = tuple(dict.fromkeys(each.name for case in chosen for each in case.contenders))
        for name in options.contender:
            checks.one_of("--contender", name, known)
        left_out = [name for name in known if name not in options.contender]
        chosen = [replace(case, left_out=left_out) for case in chosen]
    if options.quick:
        return [_shrunk(case) for case in chosen]
    if options.turns is not None:
        turns = checks.integer("--turns", options.turns, 1)
        return [replace(case, turns=max(turns, case.turns or 0)) for case in chosen]
    return chosen


def _measure(suites: dict[str, Suite], options: argparse.Namespace) -> Record:
    hardware = machine.hardware()
    cases = _choose(suites, options, hardware)
    with tempfile.TemporaryDirectory(prefix="dali-mix-benchmark-") as scratch:
        store = Store(options.folder, Path(scratch), generated=8 if options.quick else 240)
        run = results.new_run(hardware, machine.versions(), store.describe(), options.quick)
        results.check_comparable([*results.load_runs(options.output), run])
        options.output.mkdir(parents=True, exist_ok=True)
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        path = options.output / f"run-{stamp}-{os.getpid()}.json"
        results.save(path, run)

        def save_with(record: Record) -> None:
            results.save(path, run | {"cases": [*run["cases"], record]})

        for number, case in enumerate(cases, 1):
            print(f"[{number}/{len(cases)}] {case.name}", flush=True)
            run["cases"].append(record := run_case(case, store, Pace(), save_with))
            print(f"took {record['seconds']:.0f} s\n\n{report.case_section(record)}\n", flush=True)
    return run


def _write_report(suites: dict[str, Suite], folder: Path) -> None:
    if not (runs := results.load_runs(folder)):
        raise ValueError(f"expected run-*.json files in {folder}, got none")
    merged = results.merge(runs, (target for each in suites.values() for target in each.targets))
    results.save(folder / "results.json", merged)
    write_atomically(folder / "report.md", report.markdown(merged).encode())
    if measured := [target for target in merged["targets"] if target["value"] is not None]:
        print(report.targets_table(measured), end="\n\n")
    if not find_spec("matplotlib"):
        print("The chart needs matplotlib; draw it later with --report-only.")
    elif png := chart(merged):
        write_atomically(folder / "chart.png", png)
    print(f"Wrote {folder / 'report.md'}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if a contender failed. A missed target is a result, and no failure."""
    suites = all_suites()
    parser = _parser(suites)
    options = parser.parse_args(arguments)
    try:
        cases = [] if options.report_only else _measure(suites, options)["cases"]
        _write_report(suites, options.output)
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\nStopped. The finished rounds are saved; see --report-only.\n")
    return int(any(each["status"] == "failed" for case in cases for each in case["contenders"]))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the contenders are ended
    sys.exit(main())
