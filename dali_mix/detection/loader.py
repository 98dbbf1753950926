"""`DetectionLoader`: from images with boxes to batches that a torchvision detector takes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, Unpack, cast

import torch

from dali_mix.core import checks
from dali_mix.core.output_format import Format, PerChannel
from dali_mix.detection.auto_augment import DetectionAutoAugment
from dali_mix.detection.copy_paste import CopyPaste
from dali_mix.detection.data import DetectionDataset, as_detection
from dali_mix.detection.instance_masks import MaskFormat
from dali_mix.detection.keypoint_targets import unknown_pairs_error
from dali_mix.detection.results import IoUType, coco_results
from dali_mix.detection.targets import BoxTargets, Target
from dali_mix.engine.base_loader import BaseLoader
from dali_mix.engine.options import LoaderOptions
from dali_mix.methods.color import VerticalFlip
from dali_mix.methods.crops import MAX_SIDE
from dali_mix.methods.filters import Interpolation, check_interpolation
from dali_mix.methods.one_of import leaves
from dali_mix.methods.planner import Methods, Planner, as_list
from dali_mix.methods.view import Fit, ViewPlan
from dali_mix.render.renderer import Renderer


@dataclass(frozen=True)
class _Detection:
    """`DetectionLoader`'s own arguments."""

    size: int | tuple[int, int]
    pad: bool | Literal["center"]
    flip: float
    augment: Methods | None
    interpolation: Interpolation
    min_box_size: float
    mean: PerChannel
    std: PerChannel
    dtype: torch.dtype
    channels_last: bool
    targets: Literal["list", "padded"]
    mask_format: MaskFormat
    train: bool
    fill: float | Sequence[float]
    min_visibility: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", checks.integer_pair("size", self.size, 1, MAX_SIDE))
        object.__setattr__(self, "augment", tuple(as_list(self.augment)))
        checks.one_of("pad", self.pad, (False, True, "center"))
        checks.probability("min_visibility", self.min_visibility)
        checks.probability("flip", self.flip)
        check_interpolation(self.interpolation)
        checks.number("min_box_size", self.min_box_size, 0)
        checks.one_of("targets", self.targets, ("list", "padded"))
        checks.one_of("mask_format", self.mask_format, ("binary", "ids"))

    def _check_methods(self, data: DetectionDataset) -> None:
        has_keypoints = data.box_keypoints is not None
        lacks_pairs = has_keypoints and data.flip_pairs is None
        if self.flip and lacks_pairs:
            raise unknown_pairs_error(data, f"flip={self.flip}")
        for method in leaves(as_list(self.augment)):
            if isinstance(method, VerticalFlip) and method.p and lacks_pairs:
                raise unknown_pairs_error(data, "VerticalFlip")
            if isinstance(method, CopyPaste) and not data.has_masks:
                raise ValueError(
                    "expected data with masks for CopyPaste, as from "
                    "dm.CocoDetection(images, file, masks=True), got only boxes"
                )
            moving = method.moves_parts if isinstance(method, DetectionAutoAugment) else []
            if moving and (data.has_masks or has_keypoints):
                raise ValueError(
                    f"expected a policy that {'masks' if data.has_masks else 'keypoints'} can "
                    f"follow, got one whose {moving[0]} moves the pixels inside boxes"
                )

    def renderer(self, data: DetectionDataset) -> Renderer:
        self._check_methods(data)
        fit = Fit(
            cast(tuple[int, int], self.size), self.pad, self.interpolation, checks.fill(self.fill)
        )
        form = Format(self.mean, self.std, self.dtype, self.channels_last)
        view = ViewPlan(fit, self.flip, Planner(self.augment, boxes=True), form)
        # Evaluation is scored against the annotated boxes, and every one of them.
        padded, tightens = self.targets == "padded", self.train or bool(self.augment)
        targets = BoxTargets(
            data, self.min_box_size, padded, self.mask_format, tightens, self.min_visibility
        )
        return Renderer([view], targets)

    def updated(self, data: DetectionDataset, **changes: Any) -> Self:
        return replace(self, **changes)


class DetectionLoader(BaseLoader[DetectionDataset, tuple[Any, ...]]):
    """Yields `(images, targets)` on this rank's device, as torchvision's detectors take them.

    `images` has shape (B, C, H, W). `targets` has a dict for each image, with N ≥ 0 objects:

    | key | shape and type | meaning |
    |---|---|---|
    | `boxes` | (N, 4) float32 | x1, y1, x2, y2 in output pixels; never empty or inverted |
    | `labels` | (N,) int64 | from 1; 0 is the background |
    | `weights` | (N,) float32 | 1, or the box's share of a `DetectionMixUp` |
    | `iscrowd` or `difficult` | (N,) bool | for COCO and VOC respectively |
    | `box_ids` | (N,) int64 | COCO's annotation id, or else the box's index in the annotations |
    | `masks` | see `mask_format` | where the data has masks |
    | `keypoints` | (N, K, 3) float32 | x, y and visibility, where the data has keypoints |
    | `image_id` | () int64 | COCO's id, or else the image's index in the annotations |
    | `original_size` | (2,) int64 | the upright file's height and width |
    | `content_size` | (2,) int64 | the height and width without the padding of `pad=True` |
    | `to_original` | (2, 3) float32 | maps an output (x, y, 1) to the original's (x, y) |

    With a `Perspective`, `to_original` is (3, 3). In a mosaic it is for the image of `image_id`.

    **Augmentations.** After a rotation, a box bounds the part of the original box that is still in
    view, so it does not grow with each further one. Methods that boxes cannot follow are refused,
    such as `MixUp`, `CutMix`, `SamplePairing` and `AugMix`. Erasing spares the padding of
    `pad=True`. While `mean` is 0, its fills stay in an image's range: "mean" is ImageNet's mean
    colour, "color" is drawn around it, and "gaussian" becomes uniform noise.

    **Masks.** Each pixel takes the value under its centre in the original mask, after one sampling
    however many steps there are. In training, and after any method, each box is the tightest around
    its mask, `min_box_size` applies to that box, and an object with no pixel left is dropped. Plain
    evaluation keeps every annotated box as it is, since predictions are scored against those.

    **Keypoints.** As for boxes, the top-left pixel spans 0 to 1. A point keeps its annotated
    visibility of 1 or 2, and is (0, 0, 0) if it is unlabelled, out of view or pasted over. An image
    that ends up mirrored, by a horizontal or a vertical flip but not by both, has its points
    swapped by the data set's `flip_pairs`. A flip with unknown pairs is a `ValueError`.

    `for_eval` keeps the size, the padding, the output format and the label of each class name.

    Args:
        data: a `DetectionDataset`, your own data set as for `MapDetection`, or a `Subset` or
            `ConcatDataset` of them.
        batch_size: samples in each batch of each rank.
        train: evaluation has no flip or shuffle, and keeps the last batch.
        size: the images' side, or their (height, width).
        pad: keep each image's aspect ratio and pad it, instead of stretching it: True on the right
            or below, and "center" on both sides, as a letterbox.
        fill: the padding's grey level or colour, in 0..255.
        flip: the chance of a horizontal flip; 0.5 in training.
        augment: methods, applied in order to the images at their own sizes, before the flip and
            the resize. Erasing methods work after those, and must come last.
        interpolation: of the resize, which is antialiased.
        min_box_size: drop boxes with a side below this many output pixels.
        min_visibility: drop boxes with less than this fraction of their area in view.
        mean, std: in 0..1 units. By default the images stay in 0..1.
        dtype: float32, float16 or bfloat16.
        targets: a "list" of dicts, or one dict of "padded" tensors with a row for each image, as
            long as the batch's longest. There `counts` gives the number of boxes, and the padding
            has the label -1, the weight 0 and an empty mask.
        mask_format: "binary" gives uint8 `masks` of shape (N, H, W), and refuses a batch whose
            masks pass 4 GiB. "ids" gives one int32 (H, W) map for any number of objects, in which
            object n is n + 1, the rest is 0, and smaller boxes lie on top.
        options: see `BaseLoader`.
    """

    _UPDATABLE = ("size", "augment", "flip")

    def __init__(
        self,
        data: DetectionDataset,
        batch_size: int = 32,
        *,
        train: bool = True,
        size: int | tuple[int, int] = 512,
        pad: bool | Literal["center"] = False,
        fill: float | Sequence[float] = 0,
        flip: float | None = None,
        augment: Methods | None = None,
        interpolation: Interpolation = "bilinear",
        min_box_size: float = 0.0,
        min_visibility: float = 0.0,
        mean: PerChannel = 0.0,
        std: PerChannel = 1.0,
        dtype: torch.dtype = torch.float32,
        channels_last: bool = False,
        targets: Literal["list", "padded"] = "list",
        mask_format: MaskFormat = "binary",
        **options: Unpack[LoaderOptions],
    ) -> None:
        flip, form = 0.5 * train if flip is None else flip, (mean, std, dtype, channels_last)
        settings = _Detection(
            size,
            pad,
            flip,
            augment,
            interpolation,
            min_box_size,
            *form,
            targets,
            mask_format,
            train,
            fill,
            min_visibility,
        )
        super().__init__(as_detection(data), batch_size, train, settings, **options)

    @property
    def size(self) -> tuple[int, int]:
        return cast(tuple[int, int], self._settings.size)

    def _evaluation_loader(self, data: DetectionDataset, **arguments: Any) -> "DetectionLoader":
        kept = {
            name: getattr(self._settings, name)
            for name in ("size", "pad", "fill", "targets", "mask_format")
        }
        if self._settings.interpolation != "random":
            kept["interpolation"] = self._settings.interpolation
        data = as_detection(data).renumbered(self.class_to_idx)
        return DetectionLoader(data, train=False, **kept | arguments)

    def coco_results(
        self,
        predictions: Iterable[Target],
        targets: Iterable[Target] | Target,
        iou_type: IoUType | None = None,
    ) -> list[dict[str, Any]]:
        """A detector's predictions for a batch, as COCO result entries in the original's pixels.

        Each prediction has `labels` and `scores`, and any of `boxes` (N, 4), `keypoints` (N, K, 3)
        or (N, K, 2), and `masks` (N, H, W) or (N, 1, H, W). A flip's left and right keypoints are
        swapped back. Masks hold values from 0 to 1, at the images' size or a whole fraction of it,
        and need a loader of one size. They become compressed RLE of the pixels whose bilinear value
        is above 0.5. A label without a category, such as the background's, is left out.

        `iou_type` keeps one kind: "bbox", "segm" or "keypoints". Pass the one that `COCOeval` gets,
        since it takes an entry's area, for the AP of small and large objects, from any box in it.
        """
        return coco_results(self.dataset, self._only_size, predictions, targets, iou_type)
