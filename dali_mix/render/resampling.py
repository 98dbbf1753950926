"""From opened images to each scene's uint8 batch, a piece of the batch at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from dali_mix.errors import BadSamples
from dali_mix.methods.layers import Warp
from dali_mix.methods.scene import Scene
from dali_mix.methods.stages import Change
from dali_mix.methods.windows import needed_boxes, overhangs, seen_from
from dali_mix.render.backends import Backend
from dali_mix.render.copy import copy
from dali_mix.render.gather import gather_into
from dali_mix.render.images import Images, empty_batch
from dali_mix.render.pixel_ops import run_ops
from dali_mix.render.stages import empty_canvases, needed_parts, run_stage
from dali_mix.tables import WINDOW

type Places = np.ndarray | slice
"""Ascending places among a batch's opened images."""
ALL = slice(None)


class Opened(ABC):
    """A batch's images, whose sizes are known and whose pixels may not be decoded yet."""

    backend: Backend
    channels: int
    sizes: np.ndarray
    takes_boxes = False
    """False where whole images are at hand, so that knowing the needed boxes saves nothing."""

    @property
    def resize(self) -> Callable[[Places, np.ndarray, tuple[int, int]], torch.Tensor] | None:
        """Gives a channels-last batch of one window inside each image, if the decoder can."""
        return None

    def split(self, boxes: Any, order: np.ndarray | None) -> Sequence[Places]:
        """Pieces of bounded size. Neighbours in `order` stay together."""
        return [ALL]

    @abstractmethod
    def decode(self, places: Places, boxes: Any) -> tuple[Images, np.ndarray | None]:
        """Read-only images that hold these images' boxes, and their corners in the whole ones."""

    def release(self) -> None:  # noqa: B027
        """Wait for the work on what was decoded, and free it."""


class _Output:
    """A scene's uint8 batch, while the pieces fill it.

    Each piece goes through the stages up to the `_meeting`: a warp whose results are there for the
    whole batch, so that each piece paints its own layers and no image is decoded twice. The stages
    after it wait for the last piece. Without one, each piece goes all the way.
    """

    _meeting: int | None = None

    def __init__(self, scene: Scene, opened: Opened) -> None:
        assert scene.size
        self.scene, self.size, self._opened = scene, scene.size, opened
        self.windows: Any = scene.windows
        self.parts: list[np.ndarray] = []
        self.partners = scene.partners
        """Of blends that come before the meeting."""
        if scene.stages:
            self.parts, self._paintings = needed_parts(scene.stages, self.windows)
            self._meeting = _meeting_of(scene)
        if self._meeting is not None:
            early = scene.stages[: self._meeting]
            if not any(isinstance(stage, Change) and stage.pairs for stage in early):
                self.partners = None

    def allocate(self) -> torch.Tensor:
        backend, channels = self._opened.backend, self._opened.channels
        batch = empty_batch(backend, len(self.scene), channels, self.size)
        self.results = Images.of(batch)
        if self._meeting is not None:
            self._canvases = self._start_painting(self._meeting)
        return batch

    def _is_final(self, stage: int) -> bool:
        """Whether the stage works in the batch itself: the last warp, or colours after it."""
        later = self.scene.stages[stage + 1 :]
        return self.windows is None and not any(isinstance(each, Warp) for each in later)

    def _start_painting(self, stage: int) -> Images:
        backend, painting, canvases = self._opened.backend, self._paintings[stage], self.results
        if not self._is_final(stage):
            canvases = empty_canvases(backend, painting.sizes, canvases.channels)
        painting.paint_fills(backend, canvases)
        return canvases

    @property
    def shown(self) -> np.ndarray:
        return np.arange(len(self.scene)) if self.scene.shown is None else self.scene.shown

    @property
    def source_windows(self) -> np.ndarray:
        """Windows whose boxes are what each image needs of its source."""
        if not self.parts:
            return np.asarray(self.windows)
        windows = np.zeros(len(self.scene), WINDOW)
        windows["box"] = self.parts[0]
        return windows

    @property
    def is_plain_resize(self) -> bool:
        scene = self.scene
        return (
            scene.shown is None
            and not scene.stages
            and bool((scene.sizes == self.size).all())
            and not overhangs(self.windows["box"], self._opened.sizes).any()
        )

    def rows_of(self, piece: Places) -> Places:
        """The rows of the batch that show the piece's images."""
        if isinstance(piece, slice) or self.scene.shown is None:
            return piece
        return np.flatnonzero(np.isin(self.scene.shown, piece))

    def with_partners(self, rows: Places) -> Places:
        if isinstance(rows, slice) or self.partners is None:
            return rows
        return np.union1d(rows, self.partners[rows])

    def write(self, piece: Places, decoded: Places, images: Images, corners: Any) -> None:
        """Fill the piece's rows. `images` are those at `decoded`: the piece and its partners."""
        scene, backend = self.scene, self._opened.backend
        rows = self.rows_of(piece)
        members = self.with_partners(rows)
        if scene.shown is not None:
            places = _within(decoded, scene.shown[members])
            images, corners = images[places], None if corners is None else corners[places]
        if scene.stages:
            corners = np.zeros_like(images.sizes) if corners is None else corners
            for stage, parts in zip(scene.stages[: self._meeting], self.parts[1:], strict=False):
                own = stage if isinstance(members, slice) else stage.at(members)
                images, corners = run_stage(backend, own, images, corners, parts[members])
            if members is not rows:
                places = _within(members, rows)
                images, corners = images[places], corners[places]
        if self._meeting is None:
            self._gather(rows, images, corners)
        else:
            painting = self._paintings[self._meeting]
            painting.paint_images(backend, images, corners, self._canvases, rows)

    def _gather(self, rows: Places, images: Images, corners: Any) -> None:
        windows = self.windows[rows] if corners is None else seen_from(corners, self.windows[rows])
        results = self.results if rows is ALL else self.results[rows]
        gather_into(self._opened.backend, images, windows, results, self.scene.sizes[rows])

    def finish(self) -> None:
        """Run the stages after the meeting."""
        if self._meeting is None:
            return
        backend, first = self._opened.backend, self._meeting + 1
        images, corners = self._canvases, self.parts[first][:, :2]
        for number, stage in enumerate(self.scene.stages[first:], first):
            parts = self.parts[number + 1]
            if isinstance(stage, Warp):
                sources, images = images, self._start_painting(number)
                self._paintings[number].paint_images(backend, sources, corners, images)
                corners = parts[:, :2]
            elif isinstance(stage, Change) and self._is_final(number):
                run_ops(backend, images, stage.ops, self.results)
            else:
                images, corners = run_stage(backend, stage, images, corners, parts)
        if self.windows is not None:
            self._gather(ALL, images, corners)


def _meeting_of(scene: Scene) -> int | None:
    """The first warp that combines images, or else the one that gives the batch its size."""
    warps = {n: stage for n, stage in enumerate(scene.stages) if isinstance(stage, Warp)}
    last = max(warps) if scene.windows is None else None
    return next((number for number, warp in warps.items() if warp.combines), last)


def _within(places: Places, some: Any) -> Any:
    """Where `some` of the `places` stand among them."""
    return some if isinstance(places, slice) else places.searchsorted(some)


def _needed(opened: Opened, outputs: Sequence[_Output]) -> np.ndarray:
    if len(outputs) == 1:
        return needed_boxes(opened.sizes, outputs[0].source_windows, outputs[0].scene.shown)
    windows = np.concatenate([output.source_windows for output in outputs])
    return needed_boxes(opened.sizes, windows, np.concatenate([o.shown for o in outputs]))


def _along_partners(output: _Output) -> np.ndarray | None:
    """The images in an order that puts each beside its partner, so that few are decoded twice."""
    if output.partners is None:
        return None
    partners = output.partners.tolist()
    rows: dict[int, None] = {}
    for row in range(len(partners)):
        while row not in rows:
            rows[row] = None
            row = partners[row]
    return np.array(list(dict.fromkeys(output.shown[list(rows)].tolist())))


def resample(opened: Opened, scenes: Sequence[Scene]) -> list[torch.Tensor]:
    """Each scene's images after its stages and windows, as a channels-last uint8 batch."""
    outputs = [_Output(scene, opened) for scene in scenes]
    first = outputs[0]
    resize = opened.resize if opened.resize and len(scenes) == 1 and first.is_plain_resize else None
    boxes = first.windows["box"] if resize else None
    if opened.takes_boxes and not resize:
        boxes = _needed(opened, outputs)
    pieces = opened.split(boxes, _along_partners(first))
    if resize and len(pieces) == 1:
        return [resize(ALL, first.windows, first.size)]

    def write(piece: Places) -> None:
        if resize:
            resized = resize(piece, first.windows[piece], first.size)
            copy(opened.backend, Images.of(resized), first.results[piece])
            return
        decoded = piece
        if first.partners is not None and piece is not ALL:
            decoded = np.unique(first.shown[first.with_partners(first.rows_of(piece))])
        images, corners = opened.decode(decoded, boxes)
        for output in outputs:
            output.write(piece, decoded, images, corners)

    batches = [output.allocate() for output in outputs]
    bad: dict[int, str] = {}
    for number, piece in enumerate(pieces):
        if number:
            opened.release()
        try:
            write(piece)
        except BadSamples as failure:  # each new attempt at the batch decodes all of it again
            bad |= failure.reasons
    if bad:
        raise BadSamples(dict(sorted(bad.items())))
    for output in outputs:
        output.finish()
    return batches
