"""Checks a list of methods, and draws them into a scene."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from dali_mix.methods.augmix import AugMix, Splits
from dali_mix.methods.base import (
    Batch,
    Effect,
    MaskMethod,
    Method,
    PixelMethod,
    as_bytes,
    side_by_side,
)
from dali_mix.methods.box_masks import draw_masks
from dali_mix.methods.color import VerticalFlip
from dali_mix.methods.erasing import RandomErasing
from dali_mix.methods.geometry import ScaleJitter, UpsideDown, WarpMethod
from dali_mix.methods.mixing import MixMethod
from dali_mix.methods.one_of import Branch, branches, leaves
from dali_mix.methods.scene import BoxMethod, Scene, SceneMethod

Methods = Sequence[Method | Splits] | Method
_ORDER = (
    "pixel ops first (AugMix last among them), then masks and at most one mix in either order "
    "(OneOf chooses among mixes)"
)
_ORDER_WITH_BOXES = (
    "masks to come last, since they are drawn on the resized image, and each way to combine "
    "images at most once"
)
_BOXES_FOLLOW = (Effect.COLOR, Effect.GEOMETRY, Effect.ERASE)


def as_list(methods: Methods | None) -> list[Method | Splits]:
    return list(methods) if isinstance(methods, Sequence) else [methods] if methods else []


def _check_targets_follow(method: object, listed: object, boxes: bool) -> None:
    if not boxes:
        if isinstance(method, RandomErasing):
            method.check_needs_no_boxes()
        if isinstance(method, BoxMethod) or not isinstance(method, Method | Splits):
            raise ValueError(
                f"expected augment to list instances of dali_mix's classification methods, such "
                f"as dm.MixUp() (a crop goes in crop=), got {listed!r}"
            )
    elif not isinstance(method, BoxMethod) and not (
        isinstance(method, Method) and method.effect in _BOXES_FOLLOW
    ):
        raise ValueError(
            f"expected augment to list instances of methods that keep boxes true: those that "
            f"change colours, move pixels or erase, Mosaic, DetectionMixUp, CopyPaste, and "
            f"Apply with moves_pixels=False; got {listed!r}"
        )


def _after_resize(method: object) -> str:
    return getattr(method, "after_resize", "never")


def _stays_in_place(method: Method) -> bool:
    return method.effect is Effect.COLOR or _after_resize(method) != "never"


def _before_fit(edits: Sequence[Method]) -> int:
    """How many edits work on images at their own sizes: up to one that needs the resized batch."""
    late = [(place, edit) for place, edit in enumerate(edits) if _after_resize(edit) == "always"]
    for place, edit in late:
        blends = [earlier for earlier in edits[:place] if _after_resize(earlier) == "may"]
        if blends and edit.effect is Effect.COMBINE:
            raise ValueError(
                f"expected {type(blends[0]).__name__} after {type(edit).__name__}, which would "
                f"paste parts of blended objects without their labels, got it before"
            )
        if moving := [later for later in edits[place:] if not _stays_in_place(later)]:
            raise ValueError(
                f"expected {type(moving[0]).__name__} before {type(edit).__name__}, which "
                f"works on the resized images, got it after"
            )
    return late[0][0] if late else len(edits)


def _phase(branch: Branch) -> int:
    """Sorts the members of a `OneOf` into an order that a list may have."""
    late = ("never", "always", "may").index(_after_resize(branch.method))
    kinds = AugMix, MaskMethod, MixMethod
    return next((n for n, kind in enumerate(kinds, 3) if isinstance(branch.method, kind)), late)


def _chosen(rng: np.random.Generator, scene: Scene, branch: Branch) -> np.ndarray:
    """Whether each sample, or each edited image, took the branch."""
    count = (scene.batch() if branch.path[0][0].per_sample else scene.edited()).count
    chosen = np.ones(count, bool)
    for choice, member in branch.path:
        if choice not in scene.choices:
            scene.choices[choice] = choice.draw(rng, count, scene.epoch)
        chosen &= scene.choices[choice] == member
    return chosen


def _for_chosen(rng: np.random.Generator, scene: Scene, branch: Branch) -> Any:
    """The branch's method, applying only to the samples that chose it.

    Among rivals, the first sample that chose one decides for all, which keeps their weights.
    """
    if not branch.path:
        return branch.method
    candidates = branch, *branch.rivals
    votes = np.array([_chosen(rng, scene, each) for each in candidates])
    chosen = votes.any(axis=0)
    return candidates[votes[:, chosen.argmax()].argmax()].method.only(chosen)


def _clear_others(
    rng: np.random.Generator, scene: Scene, branch: Branch, table: np.ndarray
) -> np.ndarray:
    if branch.path:
        # Counted from the end, since masks begin with rows for a clean split, which edits lack.
        rows = np.arange(-len(table), 0)
        as_bytes(table)[~_chosen(rng, scene, branch).take(rows, mode="wrap")] = 0
    return table


class Planner:
    """A checked list of methods, sorted into the phases of a `Scene`."""

    def __init__(
        self,
        methods: Methods | None,
        boxes: bool = False,
        class_masks: bool = False,
        fits: bool = False,
    ) -> None:
        """With `class_masks`, the caller has checked that they can follow the methods.

        With `boxes` or `fits`, images are resized after their edits, and else before.
        """
        self.methods = as_list(methods)
        self._edits: list[Branch] = []
        self._augmix: Branch | None = None
        self._masks: list[Branch] = []
        self._mix: Branch | None = None
        self._masks_before_mix = 0
        self.splits: Splits | None = None
        for listed in self.methods:
            own = branches(listed) if isinstance(listed, Method) else [Branch(cast(Any, listed))]
            for branch in sorted(own, key=_phase):
                if not class_masks:
                    _check_targets_follow(branch.method, listed, boxes)
                if not self._add(branch):
                    names = ", ".join(type(each).__name__ for each in self.methods)
                    order = _ORDER_WITH_BOXES if boxes else _ORDER
                    raise ValueError(f"expected {order}, got {names}")
        if any(isinstance(m, AugMix) and m.jsd for m in leaves(self.methods)) and not self.splits:
            self.splits = Splits(3)
        if any(_warps(method) for method in leaves(self.methods)):
            self._edits = [_as_warp(branch) for branch in self._edits]
        early = _before_fit([branch.method for branch in self._edits]) if boxes or fits else 0
        self._before_resize, self._after_resize = self._edits[:early], self._edits[early:]
        self._after_crop = self._after_resize
        if not self.splits:  # a jitter is part of the crop, which the clean split shares
            self._after_crop = sorted(self._after_crop, key=_follows_crop)
        self.scheduled = any(isinstance(m, Method) and m.scheduled for m in self.methods)
        self.needs_uint8 = bool(self._edits or self._augmix or self.splits)

    @property
    def mix(self) -> MixMethod | None:
        return cast(MixMethod, self._mix.method) if self._mix else None

    def _add(self, branch: Branch) -> bool:
        """Whether the method may come here in the list."""
        method: Method | Splits = branch.method
        edits_open = not (self._augmix or self._masks or self._mix)
        if isinstance(method, BoxMethod) and method.effect is Effect.COMBINE:
            edits_open &= not any(isinstance(edit.method, type(method)) for edit in self._edits)
        if isinstance(method, PixelMethod | SceneMethod) and edits_open:
            self._edits.append(branch)
        elif isinstance(method, AugMix) and edits_open:
            self._augmix = branch
        elif isinstance(method, MaskMethod):
            self._masks.append(branch)
        elif isinstance(method, MixMethod) and not self._mix:
            self._mix, self._masks_before_mix = branch, len(self._masks)
        elif isinstance(method, Splits) and not self.splits:
            self.splits = method
        else:
            return False
        return True

    def draw(self, rng: np.random.Generator, batch: Batch) -> Scene:
        """A scene for images that form a batch already."""
        scene = Scene.of(batch)
        self.draw_edits(rng, scene)
        self.draw_masks_and_mix(rng, scene)
        return scene

    def draw_edits(self, rng: np.random.Generator, scene: Scene) -> None:
        """Those that come before the resize or, once the scene has a size, the others."""
        scene.splits = self.splits.count if self.splits else 1
        edits = self._after_resize if scene.windows is None else self._after_crop
        edits = edits if scene.size else self._before_resize
        for number, branch in enumerate(edits):
            method: Any = branch.method
            uncut = scene.open_warp if scene.overhangs else None
            if uncut and not _passes_overhang_on(branch, edits[number + 1 :]):
                scene.overhangs = False  # so the warp cuts it off itself, if it applies at all
            if isinstance(method, SceneMethod):
                _for_chosen(rng, scene, branch).draw(rng, scene)
            else:
                if scene.size:
                    ops = method.draw(rng, scene.edited())
                else:
                    ops = method.draw_for_sizes(rng, scene.edited(), scene.sizes)
                scene.change(_clear_others(rng, scene, branch, ops))
                if scene.tracks:
                    scene.follow(ops)
            left_over = scene.overhangs or (uncut and scene.open_warp is uncut)
            if left_over and not _passes_overhang_on(branch, edits[number + 1 :]):
                scene.clip(rng)
        if self._augmix and scene.size:
            scene.chains = _for_chosen(rng, scene, self._augmix).draw(rng, scene.edited())

    def draw_masks_and_mix(self, rng: np.random.Generator, scene: Scene) -> None:
        samples = scene.batch()
        if self._masks:
            images, tables = samples.times(scene.views * scene.splits), []
            for branch in self._masks:
                mask = cast(MaskMethod, branch.method)
                rows = draw_masks(rng, mask, scene) if scene.has_boxes else mask.draw(rng, images)
                tables.append(_clear_others(rng, scene, branch, rows))
            scene.masks = side_by_side(tables)
            scene.masks_before_mix = sum(t.shape[1] for t in tables[: self._masks_before_mix])
            if self.splits and not self.splits.mask_clean:
                as_bytes(scene.masks)[: len(scene)] = 0
        if self._mix:
            scene.mixing = rows, lams = cast(MixMethod, self._mix.method).draw(rng, samples)
            if self._mix.path:
                (others,) = (~_chosen(rng, scene, self._mix)).nonzero()
                rows["partner"][others] = others  # a pair of targets may have one λ for all
                rows["weight"][others], rows["box"][others], lams[others] = 1, 0, 1


def _follows_crop(branch: Branch) -> bool:
    return not isinstance(branch.method, ScaleJitter)


def _warps(method: object) -> bool:
    return isinstance(method, WarpMethod) or getattr(method, "overhangs", False)


def _as_warp(branch: Branch) -> Branch:
    method = branch.method
    return Branch(UpsideDown(p=method.p), branch.path) if type(method) is VerticalFlip else branch


def _passes_overhang_on(branch: Branch, later: Sequence[Branch]) -> bool:
    """What lies around a mosaic is for the one method, or `OneOf`, that is listed next."""
    if not later:
        return False
    group = [each for each in later if each is later[0] or _in_one_choice(each, later[0])]
    passes = getattr(branch.method, "overhangs", False) or _in_one_choice(branch, later[0])
    return passes and all(getattr(each.method, "sees_overhang", False) for each in group)


def _in_one_choice(first: Branch, second: Branch) -> bool:
    return bool(first.path and second.path and first.path[0][0] is second.path[0][0])
