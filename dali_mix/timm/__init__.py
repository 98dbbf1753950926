"""timm's data API over dali_mix: import these names from here instead of from `timm.data`."""

from dali_mix.timm.datasets import AugMixDataset
from dali_mix.timm.loader import create_loader
from dali_mix.timm.mixup import FastCollateMixup, Mixup
from dali_mix.timm.random_erasing import RandomErasing

__all__ = ["AugMixDataset", "FastCollateMixup", "Mixup", "RandomErasing", "create_loader"]
