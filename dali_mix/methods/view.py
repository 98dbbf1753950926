"""Views: the ways in which a loader shows each of its samples."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, Self

import numpy as np
import torch

from dali_mix.core import checks
from dali_mix.core.arrays import has_repeats
from dali_mix.core.output_format import Format, PerChannel
from dali_mix.core.samples import Samples
from dali_mix.methods.box_masks import keep_in_range
from dali_mix.methods.crops import Crop, Letterbox
from dali_mix.methods.filters import Interpolation, draw_filters
from dali_mix.methods.layers import Warp
from dali_mix.methods.planner import Methods, Planner
from dali_mix.methods.scene import Scene
from dali_mix.methods.stages import Change, Stage
from dali_mix.methods.windows import fitted_sizes, mirror, scalings, windows_over

MAX_COUNT = 64


@dataclass(frozen=True)
class View:
    """One way to show each sample, for `Loader(views=[...])`. What is left as None is the loader's.

    All views of a sample come from one decode, with independent draws. A mix needs a single view,
    whose `count` draws share it. `for_eval` follows the first view. The loader's `crop=` and
    `update(size=)` change only the views that have no crop of their own.

    Args:
        crop: such as `RandomResizedCrop(96)`.
        augment: pixel ops first, then masks.
        count: how many times it is drawn. Its tensor has count · B images, one draw after another.
        size: replaces the crop's size.
        flip: the chance of a horizontal flip.
        mean, std, dtype, channels_last: this view's output format.
    """

    crop: Crop | None = None
    augment: Methods | None = None
    count: int = 1
    _: KW_ONLY
    size: int | tuple[int, int] | None = None
    flip: float | None = None
    mean: PerChannel | None = None
    std: PerChannel | None = None
    dtype: torch.dtype | None = None
    channels_last: bool | None = None

    def __post_init__(self) -> None:
        if self.crop is not None and not isinstance(self.crop, Crop):
            raise ValueError(
                f"expected crop to be such as dm.RandomResizedCrop(224), got {self.crop!r}"
            )
        checks.integer("count", self.count, 1, MAX_COUNT)

    def over(self, defaults: "View") -> Self:
        """This view, with what it leaves out taken from `defaults`."""
        unset = [name for name, value in vars(self).items() if value is None]
        return replace(self, **{name: getattr(defaults, name) for name in unset})


@dataclass(frozen=True)
class Fit:
    """Resizes whole images, after their methods: stretched to `size`, or padded to it."""

    size: tuple[int, int]
    pad: bool | Literal["center"]
    interpolation: Interpolation
    fill: Sequence[float] = (0, 0, 0)

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    def draw(self, rng: np.random.Generator, scene: Scene, flip: float) -> None:
        """Crop, pad, resize and flip in one pass. The objects go with the pixels."""
        before, frames = scene.sizes, np.full_like(scene.sizes, self.size)
        sizes = fitted_sizes(before, self.size) if self.pad else frames
        flips = rng.random(len(scene)) < flip
        matrices = mirror(scalings((sizes / before)[:, ::-1], 0 * sizes), flips, sizes[:, 1])
        colors = _take_colors(scene) if (before == frames).all() else []
        if self.pad == "center":
            matrices[:, :2, 2] += ((frames - sizes) // 2)[:, ::-1]
            scene.transform(rng, matrices, frames, self.fill)
        elif scene.open_warp or (self.pad and any(self.fill)):
            scene.transform(rng, matrices, frames, self.fill if self.pad else None)
            scene.sizes = sizes
        else:
            last = scene.take_frames()
            scene.windows = windows = windows_over(last.frames[:, :2], before, sizes)
            windows["fill"], windows["flip"] = last.fill, flips
            windows["filter"] = draw_filters(rng, self.interpolation, len(scene))
            scene.move(matrices, sizes)
        scene.stages += colors
        scene.size = self.size


def _take_colors(scene: Scene) -> list[Stage]:
    """Remove a last stage that a flip may go before, so that the flip joins the warp there."""
    match scene.stages:
        case [*_, Warp(), Change() as last] if last.ignores_flips:
            return [scene.stages.pop()]
    return []


@dataclass(frozen=True)
class ViewPlan:
    """A view with all of its settings known and checked. It draws a `Scene` for each batch."""

    resize: Crop | Fit
    """A crop comes before the methods, and a fit after those that change pixels."""
    flip: float
    planner: Planner
    form: Format
    count: int = 1

    def draw(
        self,
        rng: np.random.Generator,
        samples: Samples,
        sizes: np.ndarray,
        repeats: np.ndarray | None,
        epoch: int,
    ) -> Scene:
        """`sizes` are the opened images'. Row i of the batch is sample `repeats[i]`, if given."""
        scene = self._empty_scene(samples, sizes, repeats, epoch)
        scene.interpolation = self.resize.interpolation
        if isinstance(self.resize, Crop):
            scene.show(self.resize.draw(rng, scene.sizes, self.flip), self.resize.shape)
        else:
            scene.final_size, scene.fill = self.resize.size, self.resize.fill
            self.planner.draw_edits(rng, scene)
            self.resize.draw(rng, scene, self.flip)
        self.planner.draw_edits(rng, scene)
        if type(self.resize) is Letterbox and scene.windows is not None:
            scene.compose_windows()
        self.planner.draw_masks_and_mix(rng, scene)
        if scene.has_boxes and scene.masks is not None and not np.any(self.form.mean):
            keep_in_range(scene.masks)
        return scene

    def _empty_scene(
        self, samples: Samples, sizes: np.ndarray, repeats: np.ndarray | None, epoch: int
    ) -> Scene:
        sources, shown = samples.indices if repeats is None else samples.indices[repeats], repeats
        if self.count > 1:
            shown = np.tile(np.arange(len(sizes)) if repeats is None else repeats, self.count)
        sizes = sizes if shown is None else sizes.take(shown, axis=0)
        if samples.stated_sizes is None:
            shared = self.planner.methods and has_repeats(sources)
            return Scene(sizes, None, epoch, sources if shared else None, shown, self.count)
        boxes, stated = samples.boxes, samples.stated_sizes
        if shown is not None:
            boxes, stated = None if boxes is None else boxes.of(shown), stated[shown]
        scene = Scene(stated, boxes, epoch, sources, shown, self.count, tracks=True)
        if (sizes != stated).any():  # the cache has shrunk them
            scene.move(scalings((sizes / stated)[:, ::-1], np.zeros_like(sizes)), sizes)
        return scene
