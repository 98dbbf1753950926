"""The results as Markdown."""

import re
from collections.abc import Iterable, Sequence
from statistics import median

from benchmarks.figures import (
    CORES_BUSY,
    GPU_MEMORY,
    HOST_MEMORY,
    OURS,
    RATE,
    Record,
    series,
    settings_text,
)

_DEVICES = {"cpu": "CPU", "cuda": "GPU"}
_VERDICTS = {True: "met", False: "MISSED", None: ""}
_WITHOUT_SPREAD = (CORES_BUSY, HOST_MEMORY, GPU_MEMORY)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def _text(value: object) -> str:
    """Stays plain text on one line of a table, whatever a folder's name or an error holds."""
    return re.sub(r"([\\`*\[\]<>|&])", r"\\\1", " ".join(str(value).split()))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_text, line))} |" for line in lines)


def machine_line(hardware: Record, device: str) -> str:
    cpu = f"{hardware['cores']} cores of {hardware['cpu']}"
    return f"{hardware['gpu']['name']} and {cpu}" if device == "cuda" else f"{cpu}, without a GPU"


def _pairs(values: Record) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _target_row(target: Record) -> list[str]:
    bounds = {"≥": target["at_least"], "≤": target["at_most"]}
    unit, value = target["unit"], target["value"]
    asked = [f"{sign} {round(at, 2):,.10g}{unit}" for sign, at in bounds.items() if at is not None]
    return [
        target["what"],
        _DEVICES[target["device"]],
        " ".join(asked),
        "" if value is None else number(value) + unit,
        "not measured" if value is None else _VERDICTS[target["met"]],
        target["note"],
    ]


def targets_table(targets: Iterable[Record]) -> str:
    header = ["target", "on", "asked", "measured", "verdict", "note"]
    return _table(header, map(_target_row, targets))


def _cell(contender: Record, unit: str) -> str:
    if not (values := series(contender, unit)):
        return ""
    if unit in _WITHOUT_SPREAD or min(values) == max(values):
        return number(median(values))
    return f"{number(median(values))} ({number(min(values))} to {number(max(values))})"


def _setup_line(setup: Record) -> str:
    if not setup["recipe"]:
        return f"{setup['images']:,} samples, {setup['cores']} cores."
    return (
        f"Recipe: {setup['recipe']}. Epochs of {setup['images']:,} images in batches of "
        f"{setup['batch_size']:,} at {setup['size']}×{setup['size']}, {setup['dtype']}, "
        f"{setup['cores']} cores."
    ) + f" Model: {setup['model']}." * bool(setup["model"])


def case_section(case: Record) -> str:
    setup, contenders = case["setup"], case["contenders"]
    found = dict.fromkeys(unit for each in contenders for turn in each["turns"] for unit in turn)
    units = [unit for unit in found if unit not in _WITHOUT_SPREAD] or [RATE]
    units += [unit for unit in _WITHOUT_SPREAD if unit in found]
    own = next((series(each, units[0]) for each in contenders if each["name"] == OURS), [])
    compared = bool(own) and len(contenders) > 1
    rows = []
    for each in contenders:
        cells = [_cell(each, unit) for unit in units]
        ratio = ""
        if each["status"] != "measured":
            cells[0] = f"{each['status']}: {each['reason'][:200]}"
        elif compared and each["name"] != OURS:
            ratio = f"{median(own) / median(series(each, units[0])):.2f}×"
        name = ", ".join(filter(None, [each["name"], settings_text(each["settings"])]))
        rows.append([name, *cells, str(len(each["turns"])), *[ratio] * compared])
    header = ["contender", *units, "turns", *[f"{OURS} ÷ this"] * compared]
    title = f"### {case['name']}, on the {_DEVICES[setup['device']]}"
    return "\n\n".join([title, _setup_line(setup), _table(header, rows)])


def markdown(results: Record) -> str:
    hardware = dict(results["hardware"])
    gpu = hardware.pop("gpu")
    facts = {
        "Host": _pairs(hardware),
        "GPU": _pairs(gpu) if gpu else "none",
        "Files": _pairs(results["data"]),
        "Versions": _pairs(results["versions"]),
    }
    parts = [
        "# Benchmark report",
        *["A `--quick` run: its figures only show that the code runs."] * results["quick"],
        "\n".join(f"- {name}: {_text(fact)}" for name, fact in facts.items()),
        "## Targets",
        targets_table(results["targets"]),
        "## Cases",
        "Each figure is the median of the timed turns, with the lowest and highest in brackets. "
        "Settings after a name were chosen in trials before those turns. "
        f'"{CORES_BUSY}" is the CPU time of a contender and its workers over the time of a turn. '
        f'"{HOST_MEMORY}" is its main process\'s resident memory, and "{GPU_MEMORY}" is what the '
        "device lost during its turns, without its CUDA context.",
        *map(case_section, results["cases"]),
    ]
    return "\n\n".join(parts) + "\n"
