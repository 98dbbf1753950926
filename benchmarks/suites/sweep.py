"""Each peer's settings and ours, changed one at a time.

A peer or ceiling that is faster here takes the usual one's place in the targets. Our own targets
are always judged at the defaults.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import dali_mix as dm
from benchmarks.contenders import lineup, ours, with_dali, with_timm, with_torchvision
from benchmarks.contenders.common import Source, loading
from benchmarks.contenders.lineup import DALI, LOADER, TIMM, TORCHVISION, tuned_name
from benchmarks.declare import Case, Contender, Setup, Suite
from benchmarks.figures import OURS

_TURNS = 2
_SHARES = [0.0, 0.4, 0.65, 0.9, 1.0]
_LARGEST_IN_IMAGENET = (6430, 5980)


def _settings(**choices: list[Any]) -> list[dict[str, Any]]:
    return [{name: value} for name, values in choices.items() for value in values]


def _peers(usual: Contender, source: Source, settings: list[dict[str, Any]]) -> list[Contender]:
    return [
        Contender(tuned_name(usual.name, tuning), "peer", loading(source, **tuning))
        for tuning in settings
    ]


def _decoders(gpu: bool) -> list[Contender]:
    settings = _settings(pipelines=[1, 3], prefetch=[1, 6], resize=["kernel" if gpu else "dali"])
    if gpu:
        settings += _settings(
            hardware_share=_SHARES, preallocate=[_LARGEST_IN_IMAGENET], regions=[False]
        )
    return [
        Contender(tuned_name(OURS, t), "variant", loading(ours.from_files, decoder=dm.Decoder(**t)))
        for t in settings
    ]


def cases(base: Setup) -> Iterator[Case]:
    def sweep(name: str, contenders: list[Contender], recipe: str = "mix") -> Case:
        setup = replace(base, recipe=recipe)
        return Case(f"{recipe}, sweep of {name}", setup, contenders, turns=_TURNS, extends=recipe)

    dali = _settings(threads_per_core=[0.5 if base.gpu else 2], prefetch=[4], pipelines=[2])
    workers = _settings(workers=[base.cores + max(base.cores // 2, 1)], threads=[base.cores])
    if base.gpu:
        dali += _settings(hardware_share=_SHARES[1:], preallocate=[_LARGEST_IN_IMAGENET])
        workers = _settings(workers=[max(base.cores - 2, 1)])
        ceilings = [lineup.ceiling(pipelines=n, hardware_share=s) for n in (1, 4) for s in _SHARES]
    else:
        ceilings = [lineup.ceiling(threads_per_core=2), lineup.ceiling(prefetch=4)]

    yield sweep("dm.Decoder", [LOADER, *_decoders(base.gpu)])
    yield sweep("decoding alone", ceilings)
    yield sweep("DALI", _peers(DALI, with_dali.from_files, dali))
    yield sweep("timm", _peers(TIMM, with_timm.from_files, [*workers, {"mix_in_workers": True}]))
    torchvision, pillow = with_torchvision.from_files, [{"pillow": True}] if base.gpu else []
    yield sweep("torchvision", _peers(TORCHVISION, torchvision, workers + pillow))
    full = _peers(DALI, with_dali.from_files, _settings(pipelines=[2, 4] if base.gpu else [2]))
    full += _peers(TORCHVISION, torchvision, _settings(pillow_ops=[False]))
    yield sweep("the peers", full, "full")


SUITE = Suite("sweep", "the peers' tuning, and dm.Decoder's", cases)
