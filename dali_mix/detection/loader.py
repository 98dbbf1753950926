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

    def _check_masks_follow(self, data: DetectionDataset) -> None:
        for method in leaves(as_list(self.augment)):
            if isinstance(method, CopyPaste) and not data.has_masks:
                raise ValueError(
                    "expected data with masks for CopyPaste, as from "
                    "dm.CocoDetection(images, file, masks=True), got only boxes"
                )
            if isinstance(method, DetectionAutoAugment) and data.has_masks and method.moves_parts:
                raise ValueError(
                    f"expected a policy that keeps masks true, got {method.policy!r:.40}, whose "
                    f"{method.moves_parts[0]} moves the pixels inside boxes"
                )

    def _check_keypoints_follow(self, data: DetectionDataset) -> None:
        if self.flip and data.flip_pairs is None:
            raise unknown_pairs_error(data, f"flip={self.flip}")
        for method in leaves(as_list(self.augment)):
            if isinstance(method, VerticalFlip) and method.p and data.flip_pairs is None:
                raise unknown_pairs_error(data, "VerticalFlip")
            if isinstance(method, DetectionAutoAugment) and method.moves_parts:
                raise ValueError(
                    f"expected a policy that keeps keypoints true, got {method.policy!r:.40}, "
                    f"whose {method.moves_parts[0]} moves the pixels inside boxes"
                )

    def renderer(self, data: DetectionDataset) -> Renderer:
        self._check_masks_follow(data)
        if data.box_keypoints is not None:
            self._check_keypoints_follow(data)
        fit = Fit(
            cast(tuple[int, int], self.size), self.pad, self.interpolation, checks.fill(self.fill)
        )
        form = Format(self.mean, self.std, self.dtype, self.channels_last)
        view = ViewPlan(fit, self.flip, Planner(self.augment, boxes=True), form)
        # Evaluation is scored against the annotated boxes, and every one of them.
        padded, tightens = self.targets == "padded", self.train or bool(self.augment)
        targets = BoxTargets(
            data,
            self.min_box_size,
            padded,
            self.mask_format,
            tightens,
            self.min_visibility,
        )
        return Renderer([view], targets)

    def updated(self, data: DetectionDataset, **changes: Any) -> Self:
        return replace(self, **changes)


class DetectionLoader(BaseLoader[DetectionDataset, tuple[Any, ...]]):
    """Yields `(images, targets)` on this rank's device, as torchvision's detectors take them.

    `images` has shape (B, C, H, W). Each target is a dict with `boxes` (x1, y1, x2, y2 in output
    pixels), `labels`, `weights`, `box_ids`, `iscrowd` or `difficult`, `image_id`,
    `original_size`, `content_size`, and the matrix that the function `to_original` uses. Where the
    data has them, it also has `masks` and (N, K, 3) `keypoints`.

    Args:
        data: a detection data set, such as `CocoDetection`, or your own as for `MapDetection`.
        batch_size: samples in each batch of each rank.
        train: evaluation has no flip or shuffle, and keeps the last batch.
        size: the images' side, or their (height, width).
        pad: keep each image's shape and pad it, instead of stretching it: True on the right or
            below, and "center" on both sides, as a letterbox.
        fill: the padding's grey level or colour, in 0..255.
        flip: the chance of a horizontal flip; 0.5 in training.
        augment: methods, applied in order to the images at their own sizes. Masks come last.
        interpolation: of the resize, which is antialiased.
        min_box_size: drop boxes with a side below this many output pixels.
        min_visibility: drop boxes of whose area less than this share is in view.
        mean, std: in 0..1 units. By default the images stay in 0..1.
        dtype: float32, float16 or bfloat16.
        targets: a "list" of dicts, or one dict of "padded" tensors with a row for each image.
            There `counts` gives the number of boxes, and the padding has the label -1.
        mask_format: for data with masks, "binary" gives uint8 `masks` of shape (N, H, W). "ids"
            gives one int32 (H, W) map, in which object n is n + 1.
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
        """A detector's predictions for a batch, as COCO result entries.

        Each has `labels` and `scores`, and `boxes`, `masks` or `keypoints`, which go back to the
        original image's frame. `iou_type` keeps one of the three: "bbox", "segm" or "keypoints".
        A label for which the annotations have no category, such as the background's, cannot be
        scored and is left out.
        """
        return coco_results(self.dataset, self._only_size, predictions, targets, iou_type)
