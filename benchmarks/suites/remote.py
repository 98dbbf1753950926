"""Shards behind a slow server, and one rank of a very large job."""

import io
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

import dali_mix as dm
from benchmarks.contenders import ours, streaming
from benchmarks.contenders.common import loading
from benchmarks.data import Store, class_numbers
from benchmarks.declare import Case, Contender, Epoch, Setup, Suite, Target, against, against_peers
from benchmarks.figures import OURS
from benchmarks.machine import resident_bytes
from benchmarks.slow_server import serve

_REMOTE, _LARGE = "shards behind 50 ms", "100,000 shards on 512 ranks"
_LOCAL = f"{OURS}, local shards"
FIRST, RESUME, MEMORY = "s to start an epoch", "s to resume", "MB once loaded"
_SHARDS, _RANKS, _RANKS_ON_A_MACHINE = 100_000, 512, 8


def _thumbnails(store: Store, setup: Setup) -> Path:
    """One shard, which the server gives under every name."""

    def fill(folder: Path) -> None:
        jpeg = io.BytesIO()
        with Image.open(store.originals[0]) as photo:
            photo.convert("RGB").resize((32, 32)).save(jpeg, "JPEG")
        samples = ((jpeg.getvalue(), n % setup.classes) for n in range(setup.images))
        streaming.write_tar(folder / "0.tar", samples)
        streaming.publish_counts(folder, _SHARDS, setup.images)

    return store.made_once(f"thumbnails-{setup.images}", fill)


def _one_rank(setup: Setup) -> Epoch:
    """Each time is from the data set's constructor, with an empty download folder."""
    os.environ["LOCAL_WORLD_SIZE"] = str(_RANKS_ON_A_MACHINE)
    url, classes = serve(setup.folder, streaming.LATENCY), class_numbers(setup.classes)

    def start(shards: int, world_size: int, state: Any = None) -> tuple[float, float, Any]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            began, pattern = time.perf_counter(), f"{url}/{{000000..{shards - 1:06}}}.tar"
            data = dm.TarShards(pattern, classes, download_folder=folder)
            with ours.make_loader(
                data, setup, rank=world_size // 3, world_size=world_size
            ) as loader:
                if state:
                    loader.load_state_dict(state)
                next(iter(loader))
                return time.perf_counter() - began, resident_bytes(), loader.state_dict()

    _, before, _ = start(1, 1)  # loads the libraries and fills the decoders' pools

    def measure() -> dict[str, float]:
        first, fresh, state = start(_SHARDS, _RANKS)
        # Half-way through the epoch, and on another number of machines.
        halfway = {"position": state["samples"] // 2, "stages": [[0, 48, 16]]}
        again, resumed, _ = start(_SHARDS, _RANKS, state | halfway)
        return {FIRST: first, RESUME: again, MEMORY: (max(fresh, resumed) - before) / 1e6}

    return measure


def cases(base: Setup) -> Iterator[Case]:
    contenders = [
        Contender(OURS, "ours", loading(streaming.remote), package="aiohttp"),
        Contender(_LOCAL, "reference", loading(streaming.local)),
        *(
            Contender(name, "peer", loading(source), streaming.changes, package=name.lower())
            for name, source in (
                ("WebDataset", streaming.webdataset),
                ("LitData", streaming.litdata),
            )
        ),
    ]
    # With seven turns, the median is from the time when the download folders are full.
    yield Case(_REMOTE, base, contenders, streaming.shard_files, turns=7)
    one_rank = [Contender(OURS, "ours", _one_rank, package="aiohttp")]
    yield Case(_LARGE, replace(base, images=10_000), one_rank, _thumbnails, turns=1)


TARGETS = [
    Target("remote shards, against local ones", against(_REMOTE, _LOCAL), 0.9, device=None),
    Target("remote shards, against WebDataset and LitData", against_peers(_REMOTE), 2, device=None),
    *(
        Target(
            f"{what}, {_LARGE}",
            lambda figures, unit=unit: figures.median(_LARGE, OURS, unit),
            at_most=most,
            device=None,
            unit=shown,
        )
        for what, unit, most, shown in (
            ("the first batch", FIRST, 10, " s"),
            ("the first batch of a resumed loader", RESUME, 10, " s"),
            ("a rank's index and order", MEMORY, 500, " MB"),
        )
    ),
]

SUITE = Suite("remote", "shards behind 50 ms, and 100,000 of them on 512 ranks", cases, TARGETS)
