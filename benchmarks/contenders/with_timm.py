"""timm's loader, with its uint8 collation and its prefetcher."""

from types import ModuleType
from typing import Any

import timm.data
import torch

from benchmarks.contenders.common import Batches, finished, mixup_arguments
from benchmarks.declare import Setup
from benchmarks.recipes import CROP_PCT, ERASING, RECIPES

_POLICIES = {"rand": "rand-m9-mstd0.5-inc1", "auto": "original", "augmix": "augmix-m3-w3"}


def from_files(
    setup: Setup,
    workers: int | None = None,
    threads: int = 1,
    mix_in_workers: bool = False,
    library: ModuleType = timm.data,
) -> Batches:
    """`threads` are torch's, in the main process. `library` may be our adapter."""
    torch.set_num_threads(threads)
    recipe = RECIPES[setup.recipe]
    dataset: Any = timm.data.ImageDataset(str(setup.folder))
    if recipe.views > 1:
        dataset = library.AugMixDataset(dataset, num_splits=recipe.views)
    mixing = mixup_arguments(setup)
    collate = library.FastCollateMixup(**mixing) if recipe.mixes and mix_in_workers else None
    loader = library.create_loader(
        dataset,
        (3, setup.size, setup.size),
        setup.batch_size,
        is_training=recipe.train,
        re_prob=ERASING if recipe.mask else 0.0,
        re_mode="pixel",
        color_jitter=None,
        auto_augment=_POLICIES.get(recipe.ops or ""),
        num_aug_splits=recipe.views if recipe.views > 1 else 0,
        interpolation=recipe.interpolation,
        crop_pct=CROP_PCT,
        num_workers=workers or setup.cores,
        collate_fn=collate,
        pin_memory=setup.gpu,
        img_dtype=setup.dtype,
        device=torch.device(setup.device),
        use_multi_epochs_loader=True,
    )
    if recipe.mixes and not mix_in_workers:
        return finished(loader.__iter__, library.Mixup(**mixing))
    return loader.__iter__
