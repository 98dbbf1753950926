"""`SegmentationLoader`: from images with class masks to batches that a network trains on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, Unpack, cast

import torch

from dali_mix.core import checks
from dali_mix.core.output_format import IMAGENET_MEAN, IMAGENET_STD, Format, PerChannel
from dali_mix.detection import CopyPaste, DetectionAutoAugment, DetectionMixUp, IoUCrop
from dali_mix.engine.base_loader import BaseLoader
from dali_mix.engine.options import LoaderOptions
from dali_mix.methods.augmix import AugMix
from dali_mix.methods.base import Effect, Method
from dali_mix.methods.crops import MAX_SIDE, Crop, Letterbox, Resize
from dali_mix.methods.erasing import RandomErasing
from dali_mix.methods.mixing import MixUp, SamplePairing
from dali_mix.methods.one_of import leaves
from dali_mix.methods.planner import Methods, Planner, as_list
from dali_mix.methods.scene import BoxMethod
from dali_mix.methods.view import MAX_COUNT, Fit, ViewPlan
from dali_mix.render.renderer import Renderer
from dali_mix.segmentation.adapt import as_segmentation
from dali_mix.segmentation.data import SegmentationDataset
from dali_mix.segmentation.targets import FIELDS, MaskTargets, restore

DEFAULT_SIZE = 512
_BLENDS = MixUp, SamplePairing, AugMix, DetectionMixUp
_NEED_OBJECTS = IoUCrop, DetectionAutoAugment, CopyPaste


def _check_masks_follow(method: object) -> None:
    if isinstance(method, RandomErasing):
        method.check_needs_no_boxes()
    if isinstance(method, _NEED_OBJECTS):
        raise ValueError(f"expected methods that need no boxes, got {type(method).__name__}")
    if isinstance(method, _BLENDS) or not isinstance(method, Method) or method.effect is None:
        raise ValueError(
            f"expected augment to list instances of methods that masks can follow: those that "
            f"change colours, move pixels or erase, and CutMix (a crop goes in crop=); "
            f"got {method!r}"
        )


@dataclass(frozen=True)
class _Segmentation:
    """`SegmentationLoader`'s own arguments."""

    crop: Crop | None
    size: int | tuple[int, int] | None
    flip: float
    augment: Methods | None
    views: int
    ignore_index: int
    mean: PerChannel
    std: PerChannel
    dtype: torch.dtype
    channels_last: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "augment", tuple(as_list(self.augment)))
        if self.crop is not None and not isinstance(self.crop, Crop):
            raise ValueError(f"expected crop to be such as dm.RandomCrop(512), got {self.crop!r}")
        checks.probability("flip", self.flip)
        checks.integer("views", self.views, 1, MAX_COUNT)
        checks.integer("ignore_index", self.ignore_index, -(2**31), 2**31 - 1)
        for method in leaves(as_list(self.augment)):
            _check_masks_follow(method)
            if self.crop and isinstance(method, BoxMethod) and method.effect is not Effect.COLOR:
                raise ValueError(
                    f"expected size= in place of crop= for {type(method).__name__}, which works "
                    f"on whole images"
                )

    @property
    def resize(self) -> Crop | Fit:
        if self.crop:
            return self.crop if self.size is None else replace(self.crop, size=self.size)
        size = DEFAULT_SIZE if self.size is None else self.size
        return Fit(checks.integer_pair("size", size, 1, MAX_SIDE), True, "bilinear")

    def renderer(self, data: SegmentationDataset) -> Renderer:
        form = Format(self.mean, self.std, self.dtype, self.channels_last)
        planner = Planner(self.augment, class_masks=True, fits=self.crop is None)
        view = ViewPlan(self.resize, self.flip, planner, form, self.views)
        return Renderer([view], MaskTargets(self.ignore_index), own_fields=FIELDS)

    def updated(self, data: SegmentationDataset, **changes: Any) -> Self:
        if changes.get("crop"):
            changes.setdefault("size", None)
        elif "crop" in changes:
            changes.setdefault("size", self.resize.shape)
        return replace(self, **changes)


class SegmentationLoader(BaseLoader[SegmentationDataset, tuple[Any, ...]]):
    """Yields `(images, masks)` on this rank's device: (B, C, H, W), and int64 (B, H, W).

    Each mask pixel has the id under its centre in the original mask, as with torch's
    "nearest-exact", after one sampling however many steps there are. Wherever the image shows
    padding or a fill, mirrored borders included, it is `ignore_index`. The geometric ops of
    `RandAugment` and similar policies resample the image once each, and each may round its edges to
    the next pixel.

    `Mosaic` and `Expand` work on whole images, so they need `size` and no crop. Methods that blend
    images (`MixUp`, `SamplePairing`, `DetectionMixUp`, `AugMix`) or need boxes are refused.
    `for_eval` fits each whole image into the training size, but keeps a `Resize` or a `Letterbox`.

    Masks are decoded on all of the loader's threads. With a cache, each process also keeps up to
    1 GiB of them in RAM, run-length encoded and outside the cache's budget, and rereads the rest.

    Beside the usual `fields`, it has these:

    | field | type | meaning |
    |---|---|---|
    | `original_mask` | a list of (h, w) int64 | each whole mask, on the batch's device |
    | `original_size` | (B, 2) int64 | its height and width |
    | `to_original` | (B, 3, 3) float64 | maps an output (x, y, 1) to the original's |

    Args:
        data: a `SegmentationFolder`, your own data set as for `MapSegmentation`, or a `Subset` or
            `ConcatDataset` of them.
        batch_size: samples in each batch of each rank.
        train: evaluation has no flip or shuffle, and keeps the last batch.
        crop: such as `RandomCrop(512)`. By default each whole image is resized to fit `size`, and
            padded on the right or below.
        size: the images' side, or their (height, width); 512 by default, or the crop's.
        flip: the chance of a horizontal flip; 0.5 in training.
        augment: geometry and pixel ops first, then erasing and at most one `CutMix`.
        views: independent draws of each sample, view after view, each with its own mask.
        ignore_index: the mask's value wherever the image shows padding.
        mean, std: in 0..1 units.
        dtype: float32, float16 or bfloat16.
        options: see `BaseLoader`.
    """

    _UPDATABLE = ("crop", "size", "augment", "flip")

    def __init__(
        self,
        data: Any,
        batch_size: int = 16,
        *,
        train: bool = True,
        crop: Crop | None = None,
        size: int | tuple[int, int] | None = None,
        flip: float | None = None,
        augment: Methods | None = None,
        views: int = 1,
        ignore_index: int = 255,
        mean: PerChannel = IMAGENET_MEAN,
        std: PerChannel = IMAGENET_STD,
        dtype: torch.dtype = torch.float32,
        channels_last: bool = False,
        **options: Unpack[LoaderOptions],
    ) -> None:
        flip, form = 0.5 * train if flip is None else flip, (mean, std, dtype, channels_last)
        settings = _Segmentation(crop, size, flip, augment, views, ignore_index, *form)
        dataset = as_segmentation(data, ignore_index)
        super().__init__(dataset, batch_size, train, settings, **options)
        if self._work.cache:
            dataset.check_masks_repeat()

    @property
    def size(self) -> tuple[int, int]:
        return self._job.renderer.views[0].resize.shape

    @property
    def ignore_index(self) -> int:
        return cast(int, self._settings.ignore_index)

    def _evaluation_loader(self, data: Any, **arguments: Any) -> "SegmentationLoader":
        kept: dict[str, Any] = {"ignore_index": self.ignore_index}
        if "crop" not in arguments:
            crop = self._settings.crop
            kept |= {
                "size": self.size,
                "crop": crop.for_eval() if isinstance(crop, Letterbox | Resize) else None,
            }
        loader = SegmentationLoader(data, train=False, **kept | arguments)
        if self.classes and loader.classes and loader.classes != self.classes:
            raise ValueError(
                f"expected the classes of training, {self.classes[:8]}, got {loader.classes[:8]}; "
                f"mapping= changes a data set's ids"
            )
        return loader

    def to_original(
        self, predictions: Iterable[torch.Tensor], fields: Mapping[str, Any]
    ) -> list[torch.Tensor]:
        """Each image's prediction without the padding, at the size of its original.

        (B, h, w) class ids are resized by nearest neighbour. (B, C, h, w) scores are resized
        bilinearly, to float32. They may have any resolution, such as a quarter of the images'.
        `fields` are the batch's, and must hold "original_size" and "to_original". A flip is undone.
        A crop that left part of an image out is refused, as are `sizes` that vary. The call waits
        for the GPU, to read the sizes.
        """
        if not (isinstance(fields, Mapping) and {"original_size", "to_original"} <= fields.keys()):
            raise ValueError(
                'expected the fields of a loader with fields=["original_size", "to_original"], '
                f"got {list(fields) if isinstance(fields, Mapping) else type(fields).__name__}"
            )
        sizes, matrices = fields["original_size"].tolist(), fields["to_original"].cpu().numpy()
        rows = list(predictions)
        if len(rows) != len(sizes) or any(row.ndim not in (2, 3) for row in rows):
            raise ValueError(
                f"expected predictions of shape ({len(sizes)}, h, w) or ({len(sizes)}, C, h, w), "
                f"got {(len(rows), *rows[0].shape) if rows else 'none'}"
            )
        shape = self._only_size()
        return [restore(*own, shape) for own in zip(rows, matrices, sizes, strict=True)]
