"""The methods that live in the model or the training step, and losses for mixed targets."""

from dali_mix.nn.drop_block import DropBlock, set_epoch
from dali_mix.nn.losses import JSDLoss, MixedCrossEntropy, mixed_accuracy
from dali_mix.nn.manifold_mixup import ManifoldMixup
from dali_mix.nn.mix_match import MixMatch, MixMatchLosses

__all__ = [
    "DropBlock",
    "JSDLoss",
    "ManifoldMixup",
    "MixMatch",
    "MixMatchLosses",
    "MixedCrossEntropy",
    "mixed_accuracy",
    "set_epoch",
]
