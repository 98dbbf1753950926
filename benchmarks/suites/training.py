"""A model trained through the loader on 4 cores, beside the same model on synthetic data."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import timm
import torch

from benchmarks.contenders import lineup, ours, with_dali
from benchmarks.contenders.common import Batches, Source, consume
from benchmarks.declare import Case, Contender, Epoch, Figure, Setup, Suite, Target
from benchmarks.figures import OURS

_MODELS = {"ResNet-50": "resnet50", "DeiT-Tiny": "deit_tiny_patch16_224"}
_SYNTHETIC, _DECODING = "synthetic data", "decoding for training"


def _training_step(name: str, setup: Setup) -> Callable[[torch.Tensor, torch.Tensor], None]:
    torch.backends.cudnn.benchmark = True
    sized = {"img_size": setup.size} if name.startswith("deit") else {}
    model = timm.create_model(name, num_classes=setup.classes, **sized)
    model = model.to(setup.device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(images: torch.Tensor, targets: torch.Tensor) -> None:
        # On a CPU without bfloat16 instructions, a step would take minutes.
        with torch.autocast(setup.device, torch.bfloat16, enabled=setup.gpu):
            loss = torch.nn.functional.cross_entropy(model(images), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def _synthetic(setup: Setup) -> Batches:
    count, device = setup.batch_size, setup.device
    images = torch.randn(count, setup.size, setup.size, 3, dtype=setup.dtype, device=device)
    targets = torch.rand(count, setup.classes, device=device).softmax(1)
    return ([(images.permute(0, 3, 1, 2), targets)] * setup.steps).__iter__


def _training(model: str, source: Source, setup: Setup) -> Epoch:
    return consume(source(setup), setup, _training_step(model, setup))


def cases(base: Setup) -> Iterator[Case]:
    setup = replace(base, recipe="full", cores=min(base.cores, 4), channels_last=True)
    if base.gpu:
        setup = replace(setup, dtype=torch.bfloat16, images=48 * setup.batch_size)
    yield Case(_DECODING, setup, lineup.ceilings(setup))
    if not base.gpu:  # only to keep this code in use
        setup = replace(setup, batch_size=8, images=16, size=64)
    for title, model in _MODELS.items():
        contenders = [
            Contender(OURS, "ours", partial(_training, model, ours.from_files)),
            Contender(lineup.DALI.name, "peer", partial(_training, model, with_dali.from_files)),
            Contender(_SYNTHETIC, "reference", partial(_training, model, _synthetic)),
        ]
        yield Case(f"training {title}", setup, contenders)


def _share_of_limit(case: str) -> Figure:
    return lambda figures: (
        figures.median(case, OURS)
        / min(figures.median(case, _SYNTHETIC), figures.fastest(_DECODING, "ceiling"))
    )


TARGETS = [
    Target(
        f"training {title} on 4 cores, against the lower of synthetic data and the ceiling",
        _share_of_limit(f"training {title}"),
        0.95,
    )
    for title in _MODELS
]

SUITE = Suite("training", "ResNet-50 and DeiT-Tiny on 4 cores", cases, TARGETS, default=True)
