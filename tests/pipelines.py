"""Small DALI pipelines of the kind that users bring."""

import numpy as np
import torch
from nvidia.dali import fn, pipeline_def

import dali_mix as dm

CLASSES = 7
RECIPE = [
    dm.RandAugment(),
    dm.OneOf(dm.MixUp(), dm.CutMix()),
    dm.RandomErasing(p=0.7),
]
EXECUTORS = {
    "dynamic": {},
    "legacy": {"exec_dynamic": False},
    "synchronous": {"exec_dynamic": False, "exec_async": False, "exec_pipelined": False},
}


def random_batches(rng, count=3, shape=(5, 13, 18, 3)):
    """HWC images, and labels as DALI's readers give them."""
    return [
        (
            rng.integers(256, size=shape, dtype=np.uint8),
            rng.integers(CLASSES, size=(shape[0], 1), dtype=np.int32),
        )
        for _ in range(count)
    ]


def fed_pipeline(batches, device=None, then=lambda *outputs: outputs, cycle="raise", **options):
    """Gives `batches` each epoch, images on `device` and labels on the CPU, through `then`."""
    gpu = device.index if device else None

    @pipeline_def(batch_size=len(batches[0][0]), num_threads=1, device_id=gpu, **options)
    def define():
        images, labels = fn.external_source(batches, num_outputs=2, cycle=cycle)
        return then(images if gpu is None else images.gpu(), labels)

    return define()


def augmented(batches, device, augment):
    """What `augment` makes of HWC batches."""
    return [
        augment(torch.tensor(images, device=device).permute(0, 3, 1, 2), labels[:, 0])
        for images, labels in batches
    ]
