"""The mix recipe with one thing changed at a time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.contenders.lineup import DALI, LOADER, LOADER_PLAIN, PEERS, TORCHVISION
from benchmarks.data import Store
from benchmarks.declare import Case, Setup, Suite, base_setup
from benchmarks.suites.batches import finishing_cases

_TURNS = 2


def _rescaled(megapixels: float, distinct: int, store: Store, setup: Setup) -> Path:
    files = store.rescaled([megapixels], min(distinct, setup.images // 4))
    return store.class_folders(files, setup.images)


def cases(base: Setup) -> Iterator[Case]:
    shapes = {
        "batch 32": replace(base, batch_size=32, images=base.images // 2),
        "batch 1,024": replace(base, batch_size=1024, images=1024 * max(base.cores, 4)),
        "size 32": replace(base, size=32),
        "size 384": replace(base, size=384, images=base.images // 2),
    }
    for name, setup in shapes.items():
        rivals = [LOADER_PLAIN, DALI] if base.gpu else [DALI]
        yield Case(f"mix, {name}", setup, [LOADER, *rivals, TORCHVISION], turns=_TURNS)
        if base.gpu:
            yield from finishing_cases(setup, f", {name}")
    small, large = partial(_rescaled, 0.004, 240), partial(_rescaled, 12, 8)
    yield Case("mix, small files", replace(base, size=64), [LOADER, *PEERS], small)
    few = replace(base, batch_size=32 if base.gpu else 8, images=base.images // 40)
    few = replace(few, images=few.batch_size * max(few.steps, 2 * base.cores))
    yield Case("mix, 12-megapixel files", few, [LOADER, *PEERS], large, turns=_TURNS)
    half = base.batch_size // 2  # which the peers' memory still allows
    many = replace(base, batch_size=half, images=half * max(base.cores, 4))
    rivals = [LOADER, DALI, TORCHVISION]
    yield Case("mix, 12-megapixel files, larger batches", many, rivals, large, turns=_TURNS)
    if base.cores > 4:
        four = replace(base, cores=4, images=base_setup(base.device, 4).images // 2)
        yield Case("mix, 4 cores", four, [LOADER, *PEERS], turns=_TURNS)


SUITE = Suite("axes", "other batch sizes, output sizes, file sizes and 4 cores", cases)
