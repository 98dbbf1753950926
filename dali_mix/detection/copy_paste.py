"""Simple Copy-Paste (Ghiasi et al., 2021)."""

from dataclasses import dataclass, replace

import numpy as np

from dali_mix.core import checks
from dali_mix.core.ragged import slots
from dali_mix.methods.base import Effect, integers_below
from dali_mix.methods.partners import draw_partners
from dali_mix.methods.scene import BoxMethod, Scene
from dali_mix.methods.stages import Paste


@dataclass(frozen=True)
class CopyPaste(BoxMethod):
    """Pastes some objects of another image of the batch over each image, by their masks.

    Of the partner's n objects, a uniform number from 1 to n, and at most `max_objects`, is pasted
    with hard edges. The image's own masks lose what is covered, their boxes shrink to the rest,
    covered keypoints turn invisible, and hidden objects are dropped. A batch of one has no partner.

    It works on the resized and flipped images, where each object keeps its place, even in the other
    image's padding. So it comes after all geometry, `Mosaic` included, and before `DetectionMixUp`.
    Colour ops and erasing may follow it too.
    """

    effect = Effect.COMBINE
    after_resize = "always"
    max_objects: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("max_objects", self.max_objects, 1)

    def draw(self, rng: np.random.Generator, scene: Scene) -> None:
        count, rows = len(scene), np.arange(len(scene))
        partners = draw_partners(rng, scene.batch())
        active = self.applies(rng, count, scene.epoch) & (partners != rows)
        offered, table = scene.objects_of(partners)
        most = np.minimum(np.bincount(offered.samples, minlength=count), self.max_objects)
        numbers = (1 + integers_below(rng, most)) * active
        shuffled = np.lexsort((rng.random(len(offered)), offered.samples))
        pasted = offered[np.sort(shuffled[slots(offered.samples) < numbers[offered.samples]])]
        if not len(pasted):
            return
        own, receives = scene.boxes, np.isin(rows, pasted.samples)
        assert own.placements is not None
        assert pasted.placements is not None
        scene.paste = Paste(pasted, table[pasted.placements], partners)
        scene.edits.append(scene.paste)
        scene.late_partners += (np.where(receives, partners, rows),)

        known = len(scene.placements)
        scene.placements, places = scene.placements.under(table)
        covers = np.where(receives[own.samples], own.samples, -1)
        below = replace(own, placements=places[own.placements], covers=covers)
        uncovered = np.full(len(pasted), -1)
        above = replace(pasted, placements=places[known + pasted.placements], covers=uncovered)
        scene.boxes = below.joined(above)
