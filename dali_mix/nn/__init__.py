"""The methods that live in the model or the training step, and losses for mixed targets."""

from dali_mix.nn.losses import JSDLoss, MixedCrossEntropy, mixed_accuracy

__all__ = ["JSDLoss", "MixedCrossEntropy", "mixed_accuracy"]
