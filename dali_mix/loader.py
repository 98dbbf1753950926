"""`Loader`: from image files to augmented, mixed batches on the GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, Unpack, cast

import torch

from dali_mix.core import checks
from dali_mix.core.output_format import IMAGENET_MEAN, IMAGENET_STD, Format, PerChannel
from dali_mix.data.adapt import Data, as_dataset
from dali_mix.data.base import BaseDataset
from dali_mix.detection.data import DetectionDataset
from dali_mix.engine.base_loader import BaseLoader
from dali_mix.engine.options import LoaderOptions
from dali_mix.methods.crops import EVALUATION_CROP_PCT, CenterCrop, Crop, RandomResizedCrop
from dali_mix.methods.planner import Methods, Planner, as_list
from dali_mix.methods.view import MAX_COUNT, View, ViewPlan
from dali_mix.render.labels import LabelTargets, TargetForm
from dali_mix.render.renderer import Renderer
from dali_mix.segmentation.data import SegmentationDataset


@dataclass(frozen=True)
class _Classification:
    """`Loader`'s own arguments. None stands for one that was not given."""

    train: bool
    crop: Crop | None
    flip: float | None
    augment: Methods | None
    views: int | Sequence[View]
    mean: PerChannel
    std: PerChannel
    dtype: torch.dtype
    channels_last: bool
    label_smoothing: float
    multi_label: bool
    targets: TargetForm
    had_rows: bool = False

    def __post_init__(self) -> None:
        # Copies, so that a later change to the caller's lists does not slip in with an update.
        object.__setattr__(self, "augment", tuple(as_list(self.augment)))
        if isinstance(self.views, Sequence):
            object.__setattr__(self, "views", tuple(self.views))

    @property
    def shared_crop(self) -> Crop:
        default = RandomResizedCrop() if self.train else CenterCrop(224, EVALUATION_CROP_PCT)
        return self.crop or default

    def _listed_views(self) -> Sequence[View]:
        if not isinstance(self.views, Sequence | View):
            return [View(count=checks.integer("views", self.views, 1, MAX_COUNT))]
        views = self.views
        if isinstance(views, View) or not views or not all(isinstance(v, View) for v in views):
            raise ValueError(f"expected views to be a number or a list of dm.View, got {views!r}")
        for name in "crop", "augment":
            if getattr(self, name) and all(getattr(view, name) is not None for view in views):
                raise ValueError(
                    f"expected a View without its own {name} to use the loader's, got none: "
                    f"change the views instead"
                )
        return views

    def plans(self) -> list[ViewPlan]:
        flip = 0.5 * self.train if self.flip is None else self.flip
        form = {name: getattr(self, name) for name in vars(Format())}
        shared = View(self.shared_crop, self.augment, flip=flip, **form)
        return [_plan(view.over(shared)) for view in self._listed_views()]

    def renderer(self, data: BaseDataset) -> Renderer:
        plans = self.plans()
        if len(plans) > 1 and any(plan.planner.mix for plan in plans):
            raise ValueError(
                "expected no mix with several Views, whose one target cannot follow them all; "
                "a single View with a count shares its mix"
            )
        targets = LabelTargets(
            len(data.classes) or None,
            plans[0].planner.mix,
            self.label_smoothing,
            self.multi_label and (self.train or bool(data.classes)),
            self.targets,
            data.regression,
            self.had_rows,
        )
        if targets.needs_rows and not data.classes:
            raise ValueError(
                "expected a data set with classes to mix or smooth labels, got none; "
                'targets="pair" mixes unlabelled images'
            )
        return Renderer(plans, targets, lists_views=isinstance(self.views, Sequence))

    def updated(self, data: BaseDataset, **changes: Any) -> Self:
        size, targets = changes.pop("size", None), self.renderer(data).targets
        assert isinstance(targets, LabelTargets)
        new = replace(self, had_rows=targets.needs_rows, **changes)
        if size is None:
            return new
        new.plans()  # so that a wrong crop is named before it is resized
        if all(view.crop or view.size for view in new._listed_views()):
            raise ValueError(
                "expected a View without its own crop or size to take the new size, got none: "
                "change the views instead"
            )
        return replace(new, crop=replace(new.shared_crop, size=size))


def _plan(view: View) -> ViewPlan:
    assert view.crop
    form = Format(**{name: getattr(view, name) for name in vars(Format())})
    crop = view.crop if view.size is None else replace(view.crop, size=view.size)
    flip = checks.probability("flip", view.flip)
    return ViewPlan(crop, flip, Planner(view.augment), form, view.count)


class Loader(BaseLoader[BaseDataset, tuple[Any, ...]]):
    """Yields `(images, targets)` on this rank's device. The caller owns each batch.

    With `fields=`, it yields `(images, targets, fields)`.

    Args:
        data: a folder with a subfolder for each class, or a data set.
        batch_size: samples in each batch of each rank.
        train: evaluation has no flip or shuffle, and keeps the last batch.
        crop: `RandomResizedCrop(224)` in training, and `CenterCrop(224, 0.875)` in evaluation.
        flip: the chance of a horizontal flip; 0.5 in training.
        augment: pixel ops first, then masks and at most one mix in either order.
        views: independent crops and augmentations of each sample, from one decode. For a number,
            a batch has views · B images, view after view, and B targets. For a list of `View`s,
            `images` is a list with a tensor for each. A flat folder counts as unlabelled.
        class_to_idx: fixes the class numbers.
        mean, std: in 0..1 units. For 1 channel the default is the average of ImageNet's.
        dtype: float32, float16 or bfloat16.
        multi_label: label rows need not sum to 1, and smoothing pulls them toward ½.
        targets: "auto" gives float32 (B, K) rows where labels are mixed, smoothed or rows
            already, and otherwise int64 (B,). "pair" gives `(y_a, y_b, lam)`. A data set with
            `values=` gives those, as float32 (B,) or (B, D), blended by a mix. In a pair, `lam` is
            a scalar tensor for a mix with `mode="batch"`, and otherwise (B,). `SamplePairing`
            leaves labels unmixed. With `views`, `AugMix(jsd=True)` or `Splits` there are still B
            targets.
        options: see `BaseLoader`.
    """

    _UPDATABLE = ("crop", "size", "augment", "flip", "views")

    def __init__(
        self,
        data: Data,
        batch_size: int = 256,
        *,
        train: bool = True,
        crop: Crop | None = None,
        flip: float | None = None,
        augment: Methods | None = None,
        views: int | Sequence[View] = 1,
        class_to_idx: Mapping[str, int] | None = None,
        mean: PerChannel = IMAGENET_MEAN,
        std: PerChannel = IMAGENET_STD,
        dtype: torch.dtype = torch.float32,
        channels_last: bool = False,
        label_smoothing: float = 0.0,
        multi_label: bool = False,
        targets: TargetForm = "auto",
        **options: Unpack[LoaderOptions],
    ) -> None:
        form = mean, std, dtype, channels_last
        settings = _Classification(
            train, crop, flip, augment, views, *form, label_smoothing, multi_label, targets
        )
        settings.plans()  # before the data is listed, which may take long
        if isinstance(data, DetectionDataset):
            raise ValueError("expected labels for whole images, got boxes; use dm.DetectionLoader")
        if isinstance(data, SegmentationDataset):
            raise ValueError(
                "expected labels for whole images, got masks; use dm.SegmentationLoader"
            )
        dataset = as_dataset(data, class_to_idx, flat_is_unlabeled=views != 1)
        super().__init__(dataset, batch_size, train, settings, **options)

    @property
    def crop(self) -> Crop:
        """Of the first view."""
        return cast(Crop, self._job.renderer.views[0].resize)

    def _evaluation_loader(
        self, data: Data, crop_pct: float | None = None, **arguments: Any
    ) -> "Loader":
        kept: dict[str, Any] = {
            "class_to_idx": self.class_to_idx or None,
            "multi_label": self._settings.multi_label,
        }
        views = arguments.get("views")
        if not isinstance(views, Sequence) or any(getattr(v, "crop", 0) is None for v in views):
            kept["crop"] = self.crop.for_eval(crop_pct)
        if not self.classes:
            data = as_dataset(data, arguments.get("class_to_idx"), flat_is_unlabeled=True)
        return Loader(data, train=False, **kept | arguments)
