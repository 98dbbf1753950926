"""A user's own torch function, among the pixel ops."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from dali_mix.core import checks
from dali_mix.methods.base import Effect
from dali_mix.methods.scene import Scene, SceneMethod
from dali_mix.methods.stages import Call


@dataclass(frozen=True)
class Apply(SceneMethod):
    """Runs `function` on the uint8 batch, among the pixel ops.

    It gets a (N, C, H, W) tensor on the loader's device, of the images that drew `p`, and returns
    one of the same shape and dtype. It may change its input. A loader calls it from several
    threads, so random draws from torch's global generator do not follow the loader's seed.

    Boxes, masks and keypoints cannot follow a function. With them, pass `moves_pixels=False` to
    state that it leaves every object in its place. It then gets the resized and padded images, so
    list it after the methods that move pixels.
    """

    function: Callable[[torch.Tensor], torch.Tensor]
    moves_pixels: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.function):
            raise ValueError(f"expected function to be callable, got {self.function!r}")
        checks.one_of("moves_pixels", self.moves_pixels, (True, False))
        if not self.moves_pixels:
            self._keep(after_resize="always")

    @property
    def effect(self) -> Effect | None:
        return None if self.moves_pixels else Effect.COLOR

    def draw(self, rng: np.random.Generator, scene: Scene) -> None:
        active = self.applies(rng, scene.edited().count, scene.epoch)
        scene.edits.append(Call(self.function, np.flatnonzero(active)))
