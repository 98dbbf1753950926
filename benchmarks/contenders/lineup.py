"""The loaders that several suites enter, at their usual settings."""

from functools import partial
from typing import Any

from benchmarks.contenders import ours, with_dali, with_timm, with_torchvision
from benchmarks.contenders.common import loading
from benchmarks.declare import Contender, Setup
from benchmarks.figures import OURS

LOADER = Contender(OURS, "ours", loading(ours.from_files))
DALI = Contender("DALI + timm's mixing", "peer", loading(with_dali.from_files))
TIMM = Contender("timm", "peer", loading(with_timm.from_files))
TORCHVISION = Contender("torchvision", "peer", loading(with_torchvision.from_files))
TORCHVISION_PILLOW = Contender(
    "torchvision on Pillow", "peer", loading(with_torchvision.from_files, pillow=True)
)
DECODE_JPEG = Contender(
    "torchvision decode_jpeg", "peer", loading(with_torchvision.decoding_on_device)
)
PEERS = [DALI, TIMM, TORCHVISION]

_PLAIN = {"recipe": "plain"}
LOADER_PLAIN = Contender(f"{OURS}, no augmentation", "reference", loading(ours.from_files, _PLAIN))
DALI_PLAIN = Contender("DALI, no augmentation", "reference", loading(with_dali.from_files, _PLAIN))


def tuned_name(name: str, tuning: dict[str, Any]) -> str:
    return ", ".join([name, *(f"{key}={value}" for key, value in tuning.items())])


def ceiling(**tuning: Any) -> Contender:
    build = partial(with_dali.decoding_alone, **tuning)
    return Contender(tuned_name("DALI decoding alone", tuning), "ceiling", build)


def ceilings(setup: Setup) -> list[Contender]:
    """The settings most likely to be the best; the sweep tries more."""
    if not setup.gpu:
        return [ceiling(), ceiling(pipelines=2)]
    return [ceiling(), *(ceiling(pipelines=2, hardware_share=share) for share in (0.55, 0.9))]
