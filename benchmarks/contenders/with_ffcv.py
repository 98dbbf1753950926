"""FFCV's crop and flip alone: uint8 batches, neither normalised nor mixed."""

import os
import tempfile
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import torch
from torchvision.datasets import ImageFolder

from benchmarks.contenders.common import consume
from benchmarks.declare import Epoch, Setup

_EPOCHS_IN_A_PASS = 100
"""FFCV allocates its buffers anew for each pass. In a short one, their page faults would count."""


def _check(images: torch.Tensor, labels: torch.Tensor, setup: Setup) -> None:
    expected = (setup.batch_size, setup.size, setup.size, 3), setup.device
    if (actual := (tuple(images.shape), images.device.type)) != expected:
        raise ValueError(f"expected images like {expected}, got {actual}")


def cropping(setup: Setup, quality: int | None) -> Epoch:
    """From a file of its own, which holds JPEGs of that `quality`, or pixels."""
    from ffcv import DatasetWriter, Loader, fields, transforms
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import OrderOption

    file = str(Path(tempfile.mkdtemp(), "images.beton"))
    form = {"write_mode": "jpg", "jpeg_quality": quality} if quality else {"write_mode": "raw"}
    columns = {"image": fields.RGBImageField(**form), "label": fields.IntField()}
    writer = DatasetWriter(file, columns, page_size=1 << 26, num_workers=setup.cores)
    writer.from_indexed_dataset(ImageFolder(setup.folder))
    os.sync()  # or the kernel would write the file during someone's turn
    images = [
        RandomResizedCropRGBImageDecoder((setup.size, setup.size)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        *[transforms.ToDevice(torch.device("cuda", 0), non_blocking=True)] * setup.gpu,
    ]
    pipelines = {"image": images, "label": [IntDecoder(), transforms.ToTensor()]}
    loader = Loader(
        file,
        setup.batch_size,
        setup.cores,
        order=OrderOption.RANDOM,
        indices=np.tile(np.arange(setup.images), _EPOCHS_IN_A_PASS),
        pipelines=pipelines,
    )
    batches = chain.from_iterable(repeat(loader))
    return consume(lambda: islice(batches, setup.steps), setup, _check)
