"""AutoAugment's policy search (Cubuk et al., 2019), for classification and detection."""

from dali_mix.search.child import ChildModel
from dali_mix.search.runner import Result, Trial, run
from dali_mix.search.space import Space

__all__ = ["ChildModel", "Result", "Space", "Trial", "run"]
