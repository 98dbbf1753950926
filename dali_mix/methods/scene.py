"""All that is random about a view of a batch, as NumPy tables. No pixel is touched here."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from dali_mix.core.arrays import same_sizes
from dali_mix.core.boxes import Boxes
from dali_mix.methods.augmix import Chains
from dali_mix.methods.base import Batch, Effect, Method, side_by_side
from dali_mix.methods.filters import Interpolation, draw_filters
from dali_mix.methods.layers import Warp
from dali_mix.methods.mixing import Mixing
from dali_mix.methods.stages import Call, Change, Paste, Reframe, Stage
from dali_mix.methods.tracker import Tracker
from dali_mix.methods.windows import scalings, whole, window_matrices


def _entering(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The maps into (top, left, bottom, right) frames, and their sizes."""
    return scalings(1, -frames[:, 1::-1]), frames[:, 2:] - frames[:, :2]


class Scene(Tracker):
    """For each image of a view: which source it shows, and all that is done to it on the way.

    Methods draw into it in this order, and the renderer follows the same order:

    1. `stages` work on the source images at their own sizes;
    2. `windows` resample the results to one `size`, unless the last stage has done so;
    3. `edits` and then `chains` change the uint8 batch;
    4. `masks` and `mixing` belong to the finishing pass.
    """

    # Defaults that most scenes keep, and that so cost them nothing.
    final_size: tuple[int, int] | None = None
    """The size that the images will get after their stages."""
    interpolation: Interpolation = "bilinear"
    fill: Sequence[float] = (0, 0, 0)
    """These two are the loader's, for methods that have none of their own."""
    has_perspective = False

    def __init__(
        self,
        sizes: np.ndarray,
        boxes: Boxes | None = None,
        epoch: int = 0,
        sources: np.ndarray | None = None,
        shown: np.ndarray | None = None,
        views: int = 1,
        tracks: bool = False,
    ) -> None:
        """There are `views` images of each sample, view after view.

        `sources` says which image each sample is cut from, where some may share one.
        """
        super().__init__(sizes, boxes, shown, tracks)
        self.epoch, self.views, self._sources = epoch, views, sources
        self.choices: dict[object, np.ndarray] = {}
        """The member that each sample took, for each `OneOf` of several kinds."""
        self.stages: list[Stage] = []
        self.windows: np.ndarray | None = None
        self.size: tuple[int, int] | None = None
        """Of the batch, once it has one. `sizes` are smaller where images are padded."""
        self.splits = 1
        """How many times each image appears; all but the first split get the edits and chains."""
        self.edits: list[np.ndarray | Call | Paste | Warp] = []
        self.paste: Paste | None = None
        """The one among the edits, if any."""
        self.late_partners: tuple[np.ndarray, ...] = ()
        """Of each edit that combines images."""
        self.chains: Chains | None = None
        self.masks: np.ndarray | None = None
        self.masks_before_mix = 0
        self.mixing: Mixing | None = None
        """For each sample. Its views and splits share its mix, and so its target."""
        self.partners: np.ndarray | None = None
        """Where a stage blends two images: each one's partner."""
        self._blend: tuple[np.ndarray, np.ndarray] | None = None
        """Where a stage or an edit does: each one's partner, and its own share."""

    @classmethod
    def of(cls, batch: Batch) -> Self:
        """For images that form a batch already."""
        size = batch.height, batch.width
        scene = cls(same_sizes(batch.count, *size), None, batch.epoch, batch.sources)
        scene.size = size
        return scene

    def batch(self) -> Batch:
        """The samples. Until they have one size, it has the largest height and width."""
        height, width = self.size or self.sizes.max(axis=0).tolist()
        return Batch(len(self) // self.views, height, width, self.epoch, self._sources)

    def edited(self) -> Batch:
        """The images that pixel ops work on."""
        return self.batch().times(self.views * max(self.splits - 1, 1))

    def pairings(self) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's partner, which is itself where it is unmixed, and its target's share."""
        own = np.arange(len(self) // self.views)
        if self.mixing:
            rows, lams = self.mixing
            boxes = rows["box"]
            mixed = (rows["weight"] != 1) | (lams != 1) | (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
            return np.where(mixed, rows["partner"], own), lams
        if self._blend is None:
            return own, np.ones(len(own), np.float32)
        return self._blend[0], self._blend[1].astype(np.float32)

    @property
    def content_sizes(self) -> np.ndarray:
        """`sizes`, grown where a resized image shows a partner's pixels in its padding."""
        sizes = self.sizes
        for partners in self.late_partners:
            sizes = np.maximum(sizes, sizes[partners])
        return sizes

    def blend(self, partners: np.ndarray, lams: np.ndarray) -> None:
        """Join each image's objects with its partner's, which get the weight 1 − λ."""
        self._blend, self.partners = (partners, lams), None if self.size else partners
        shares = np.stack([lams, 1 - lams], axis=1).ravel()
        rows = np.stack([np.arange(len(self)), partners], axis=1).ravel()
        (used,) = shares.nonzero()
        boxes, table = self.objects_of(rows[used])
        own, placed = used[boxes.samples], used[table.rows]
        self.boxes = replace(boxes, samples=own // 2, weights=boxes.weights * shares[own])
        self.placements = replace(table, rows=placed // 2, weights=table.weights * shares[placed])

    def show(self, windows: np.ndarray, size: tuple[int, int]) -> None:
        """Resample each image's window to `size`, in place of any window that it had."""
        if self.windows is None:
            self.uncropped_sizes = self.sizes
            if self.tracks:
                self._uncropped = self.boxes, self.transforms, self.placements
        self.windows, self.size, sizes = windows, size, same_sizes(len(self), *size)
        if self.tracks:
            self.boxes, self.transforms, self.placements = self._uncropped
            self.move(window_matrices(windows, size), sizes)
        self.sizes = sizes

    def compose_windows(self) -> None:
        """Turn the windows into a warp, which further steps can join and whose edges are sharp."""
        windows, self.windows = self.windows, None
        assert windows is not None
        assert self.size
        warp = Warp.unmoved(self.uncropped_sizes, windows["filter"], windows["box"])
        warp = warp.moved(window_matrices(windows, self.size), self.sizes)
        self.stages.append(warp.over(windows["fill"]))

    def _take_warp(self, rng: np.random.Generator) -> tuple[Warp, list[Any]]:
        """Remove the run of geometric steps that is still open, and say where it belongs."""
        steps: list[Any] = self.stages
        sizes, frames = self.sizes, list[Reframe]()
        if self.size:
            unedited = not self.edits and self.splits == 1
            if unedited and self.windows is not None and not self.windows["reflects"].any():
                self.compose_windows()
            if not (unedited and self.stages):
                steps, sizes = self.edits, same_sizes(self.edited().count, *self.size)
        if steps and isinstance(steps[-1], Warp):
            return steps.pop(), steps
        while steps and isinstance(steps[-1], Reframe):
            frames.insert(0, steps.pop())
        filters = draw_filters(rng, self.interpolation, len(sizes))
        if not frames:
            return Warp.unmoved(sizes, filters, None), steps
        warp = Warp.unmoved(frames[0].sizes, filters, frames[0].frames)
        for stage in frames:
            warp = warp.moved(*_entering(stage.frames)).over(stage.fill)
        return warp, steps

    def transform(
        self,
        rng: np.random.Generator,
        matrices: np.ndarray,
        sizes: np.ndarray,
        fill: float | Sequence[float] | None = None,
        active: np.ndarray | None = None,
        interpolation: Interpolation | None = None,
    ) -> None:
        """Take pixels and objects through maps into images of new sizes.

        The `active` images show `fill` where they have no pixels, and get the `interpolation`.
        """
        warp, steps = self._take_warp(rng)
        warp = warp.moved(matrices, sizes, clip=not self.overhangs)
        if fill is not None:
            warp = warp.over(fill, active)
        if interpolation is not None and active is not None:
            warp = warp.filtered(draw_filters(rng, interpolation, len(sizes)), active)
        steps.append(warp)
        if self.tracks:
            self.move(matrices, sizes)

    def clip(self, rng: np.random.Generator) -> None:
        """Cut off what `overhangs`."""
        self.overhangs = False
        self.transform(rng, scalings(1, np.zeros_like(self.sizes)), self.sizes)

    def tile(
        self,
        rng: np.random.Generator,
        rows: np.ndarray,
        members: np.ndarray,
        matrices: np.ndarray,
        sizes: np.ndarray,
        fill: float | Sequence[float],
    ) -> None:
        """Make new images of `sizes`: image `members[n]` lies in `rows[n]`, by `matrices[n]`.

        `rows` ascend, each row's first member is its own image, and members do not overlap.
        """
        warp, steps = self._take_warp(rng)
        layers = warp.layers.of(members).mapped(matrices, sizes[rows])
        steps.append(Warp(warp.sizes, replace(layers, rows=rows[layers.rows]), sizes).over(fill))
        boxes, table = self.objects_of(members)
        boxes, table = boxes.mapped(matrices, sizes[rows]), table.mapped(matrices, sizes[rows])
        self.boxes = replace(boxes, samples=rows[boxes.samples])[boxes.sides.min(axis=1) > 0]
        self.placements, self.sizes = replace(table, rows=rows[table.rows]), sizes
        self.transforms = matrices[rows.searchsorted(np.arange(len(sizes)))] @ self.transforms

    def crop(self, frames: np.ndarray) -> None:
        """Keep a part that lies inside each image."""
        if warp := self.open_warp:
            self.stages[-1] = warp.moved(*_entering(frames))
        else:
            last = self.take_frames()
            self.stages.append(replace(last, frames=frames + np.tile(last.frames[:, :2], 2)))
        self.move(*_entering(frames))

    def pad(self, frames: np.ndarray, fill: Sequence[float]) -> None:
        """Put each image on a canvas that holds all of it."""
        if warp := self.open_warp:
            self.stages[-1] = warp.moved(*_entering(frames)).over(fill)
        else:
            self.stages.append(Reframe(self.sizes, frames, fill))
        self.move(*_entering(frames))

    @property
    def open_warp(self) -> Warp | None:
        """The last stage, if it is a warp."""
        return last if self.stages and isinstance(last := self.stages[-1], Warp) else None

    def take_frames(self) -> Reframe:
        """Remove the last stage if it reframes, so that the caller can make it part of its own."""
        if self.stages and isinstance(last := self.stages[-1], Reframe):
            self.stages.pop()
            return last
        return Reframe(self.sizes, whole(self.sizes))

    def change(self, ops: np.ndarray) -> None:
        """Run a (count, depth) table of ops. The caller sees to any boxes that they move."""
        if self.size:
            if self.edits and isinstance(earlier := self.edits[-1], np.ndarray):
                self.edits[-1] = side_by_side([earlier, ops])
            else:
                self.edits.append(ops)
        elif not ops["code"].any():
            return
        elif self.stages and isinstance(last := self.stages[-1], Change):
            self.stages[-1] = replace(last, ops=side_by_side([last.ops, ops]))
        else:
            self.stages.append(Change(self.sizes, ops))


class SceneMethod(Method, ABC):
    """A method that draws into the scene by itself."""

    after_resize: ClassVar[Literal["never", "may", "always"]] = "never"
    """Whether it works on the resized batch. One that only changes colours may, too."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, scene: Scene) -> None:
        """Draw for each sample, and tell the scene."""


class BoxMethod(SceneMethod):
    """A method that works on images at their own sizes, and sees to their boxes."""

    effect = Effect.GEOMETRY
    overhangs: ClassVar[bool] = False
    """Whether it leaves the scene's `overhangs` set."""
