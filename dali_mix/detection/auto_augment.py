"""AutoAugment for detection (Zoph et al., 2020)."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dali_mix.detection import policy_tables
from dali_mix.methods.base import as_table, integers_below
from dali_mix.methods.filters import Interpolation
from dali_mix.methods.magnitudes import MAPS, Scales
from dali_mix.methods.ops import KINDS, affine_matrices, build_ops, fixed_point, new_ops
from dali_mix.methods.policy import Policy, PolicyArrays, find_policy
from dali_mix.methods.scene import BoxMethod, Scene
from dali_mix.tables import Filter, OpCode

POLICIES = {
    name: (getattr(policy_tables, name.upper()), "detection") for name in ("v0", "v1", "v2", "v3")
}
_NOTHING, _FLIP = KINDS["Identity"], -1
_ON_THE_IMAGE, _IN_EACH_BOX, _IN_ONE_BOX = range(3)
_SHARE_OF_P_FOR_EACH_BOX = 1 / 3


def _meaning(name: str) -> tuple[int, int]:
    """An op's kind, and where it applies."""
    if name == "BBox_Cutout":
        return KINDS["Cutout"], _IN_ONE_BOX
    if name == "SamplePairing":
        raise ValueError(
            "expected ops that boxes can follow, got SamplePairing; use DetectionMixUp"
        )
    op, _, suffix = name.partition("_")
    kind = _FLIP if op == "Flip" else KINDS[op]
    return kind, _IN_EACH_BOX if suffix == "Only_BBoxes" else _ON_THE_IMAGE


@dataclass(frozen=True)
class DetectionAutoAugment(BoxMethod):
    """Applies one sub-policy of a learned policy to each image, at the image's own size.

    `policy` is "v0", "v1", "v2" or "v3", the path of a policy file, or such as
    `dm.Policy([[("Rotate_BBox", 0.6, 10), ("Equalize_Only_BBoxes", 0.9)]], "detection")`.
    `interpolation` and `fill` default to those of the policy's magnitude map, which for "detection"
    are "nearest" and 128. That map has magnitudes from 0 to 10, and these ops:

    - `AutoContrast`, `Brightness`, `Color`, `Contrast`, `Equalize`, `Posterize`, `Sharpness`,
      `Solarize`, `SolarizeAdd` and `Cutout` are as in the "tpu" map.
    - `Rotate_BBox`, `ShearX_BBox`, `ShearY_BBox`, `TranslateX_BBox` and `TranslateY_BBox` move the
      image and its boxes by up to ±30°, ±0.3 and ±250 pixels.
    - Those five, `Flip`, `Solarize`, `Equalize` and `Cutout`, ending in `_Only_BBoxes`, work inside
      each box with a third of the op's p. Shifts reach ±120 pixels, and holes 100. The ones that
      move pixels are refused with masks or keypoints.
    - `BBox_Cutout` cuts a hole of up to 0.75 of one box's sides.

    Three things differ from the authors' code. An object pushed out of view loses its box, where
    theirs keeps a strip at the border. Boxes do not grow with each further rotation. `Contrast`
    pivots on the mean, as Pillow's does.
    """

    policy: str | os.PathLike[str] | Policy = "v0"
    interpolation: Interpolation | None = field(default=None, kw_only=True)
    fill: float | Sequence[float] | None = field(default=None, kw_only=True)
    _arrays: PolicyArrays = field(init=False, repr=False, compare=False)
    _scales: Scales = field(init=False, repr=False, compare=False)
    _meanings: np.ndarray = field(init=False, repr=False, compare=False)
    _looks: tuple[Interpolation, Sequence[float]] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        policy = find_policy(self.policy, POLICIES)
        arrays, magnitudes = policy.arrays(), MAPS[policy.magnitudes]
        self._keep(
            _arrays=arrays,
            _scales=Scales(magnitudes, arrays.names),
            _meanings=np.array([_meaning(name) for name in arrays.names]),
            _looks=magnitudes.interpolation_and_fill(self.interpolation, self.fill),
        )

    @property
    def moves_parts(self) -> list[str]:
        """The policy's ops that move pixels inside boxes, which masks cannot follow."""
        moving = "Flip", "Rotate", "Shear", "Translate"
        return [n for n in self._arrays.names if n.startswith(moving) and "_Only_" in n]

    def draw(self, rng: np.random.Generator, scene: Scene) -> None:
        _, ops, chances, levels = self._arrays.draw(rng, len(scene))
        applies = self.applies(rng, len(scene), scene.epoch)
        heights, widths = scene.sizes.T
        for step in range(ops.shape[1]):
            chosen, chance = ops[:, step], chances[:, step] * applies
            kinds, places = self._meanings[chosen].T
            arguments = self._scales.arguments(rng, chosen, levels[:, step], heights, widths)
            active = rng.random(len(scene)) < chance
            if (in_boxes := chance * (places == _IN_EACH_BOX)).any():
                self._in_each_box(rng, scene, kinds, arguments, in_boxes)
            if (in_one := active & (places == _IN_ONE_BOX)).any():
                self._in_one_box(rng, scene, arguments, in_one)
            if (on_image := active & (places == _ON_THE_IMAGE)).any():
                self._on_the_image(rng, scene, np.where(on_image, kinds, _NOTHING), arguments)

    def _on_the_image(
        self, rng: np.random.Generator, scene: Scene, kinds: np.ndarray, arguments: np.ndarray
    ) -> None:
        heights, widths = scene.sizes.T
        ops = build_ops(rng, kinds, arguments, heights, widths, *self._looks)
        scene.change(ops.reshape(-1, 1))
        if (ops["code"] == OpCode.AFFINE).any():
            scene.warp(affine_matrices(kinds, arguments, heights, widths))

    def _in_each_box(
        self,
        rng: np.random.Generator,
        scene: Scene,
        kinds: np.ndarray,
        arguments: np.ndarray,
        chances: np.ndarray,
    ) -> None:
        boxes = scene.boxes
        boxes = boxes[rng.random(len(boxes)) < chances[boxes.samples] * _SHARE_OF_P_FOR_EACH_BOX]
        boxes = boxes[np.lexsort((rng.random(len(boxes)), boxes.samples))]  # overlaps compound
        patches, kinds, arguments = boxes.pixels(), kinds[boxes.samples], arguments[boxes.samples]
        heights, widths = (patches[:, 2:] - patches[:, :2]).T
        flips = kinds == _FLIP
        kinds = np.where(flips, _NOTHING, kinds)
        ops = build_ops(rng, kinds, arguments, heights, widths, *self._looks)
        mirrors = np.array([-1, 0, 0, 0, 1, 0]) + np.outer(widths[flips], (0, 0, 1, 0, 0, 0))
        ops["code"][flips] = OpCode.AFFINE
        ops["matrix"][flips] = fixed_point(mirrors, np.array([Filter.NEAREST]))
        # An op's box is either all of its patch or a hole in it.
        ops["box"] = np.minimum(
            ops["box"].clip(0) + np.tile(patches[:, :2], 2), np.tile(patches[:, 2:], 2)
        )
        scene.change(as_table(ops, boxes.samples, len(scene)))

    def _in_one_box(
        self, rng: np.random.Generator, scene: Scene, shares: np.ndarray, active: np.ndarray
    ) -> None:
        counts = np.bincount(scene.boxes.samples, minlength=len(scene))
        samples = np.flatnonzero(active & (counts > 0))
        chosen = scene.boxes.samples.searchsorted(samples) + integers_below(rng, counts[samples])
        patches = scene.boxes[chosen].pixels()
        sides = patches[:, 2:] - patches[:, :2]
        centres = patches[:, :2] + integers_below(rng, sides)
        halves = (shares[samples, None] * sides / 2).astype(np.int64)
        holes = new_ops(samples.shape, OpCode.PAINT)
        holes["box"], holes["fill"] = (
            np.hstack([centres - halves, centres + halves]),
            self._looks[1],
        )
        scene.change(as_table(holes, samples, len(scene)))
