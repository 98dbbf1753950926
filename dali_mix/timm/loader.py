"""timm's `create_loader`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from dali_mix.core import checks
from dali_mix.core.output_format import IMAGENET_MEAN, IMAGENET_STD
from dali_mix.methods.augmix import AugMix, Splits
from dali_mix.methods.base import Method
from dali_mix.methods.color import ColorJitter, GaussianBlur, Grayscale, VerticalFlip
from dali_mix.methods.filters import Interpolation
from dali_mix.order.padding import PaddedShard
from dali_mix.order.ranks import Ranks, find_ranks
from dali_mix.timm import crops
from dali_mix.timm.configs import from_config
from dali_mix.timm.datasets import (
    convert,
    has_label_rows,
    is_stock,
    with_class_count,
    without_splits,
)
from dali_mix.timm.facade import TimmLoader, UnshardedLoader
from dali_mix.timm.mixup import LiveChance, mix_method
from dali_mix.timm.preset import TimmPreset
from dali_mix.timm.random_erasing import RandomErasing
from dali_mix.timm.schedule import Schedule

_BLUR_KERNEL_SIZE = 23


def create_loader(
    dataset: Any,
    input_size: int | Sequence[int],
    batch_size: int,
    is_training: bool = False,
    no_aug: bool = False,
    re_prob: float = 0.0,
    re_mode: str = "const",
    re_count: int = 1,
    re_split: bool = False,
    train_crop_mode: str | None = None,
    scale: Sequence[float] | None = None,
    ratio: Sequence[float] | None = None,
    hflip: float = 0.5,
    vflip: float = 0.0,
    color_jitter: float | Sequence[Any] | None = 0.4,
    color_jitter_prob: float | None = None,
    grayscale_prob: float | None = 0.0,
    gaussian_blur_prob: float | None = 0.0,
    auto_augment: str | None = None,
    num_aug_repeats: float = 0,
    num_aug_splits: int = 0,
    interpolation: Interpolation = "bilinear",
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    num_workers: int = 1,
    distributed: bool = False,
    crop_pct: float | None = None,
    crop_mode: str | None = None,
    crop_border_pixels: int | None = None,
    collate_fn: Callable[..., Any] | None = None,
    pin_memory: bool = False,
    fp16: bool = False,
    img_dtype: torch.dtype | None = torch.float32,
    device: torch.device | str | None = None,
    use_prefetcher: bool = True,
    use_multi_epochs_loader: bool = False,
    persistent_workers: bool = True,
    worker_seeding: Any = "all",
    tf_preprocessing: bool = False,
    input_size_choices: Sequence[Any] | None = None,
    batch_size_choices: Sequence[int] | None = None,
    batch_choice_weights: Sequence[float] | None = None,
    batch_choice_seed: int = 0,
    batch_choice_schedule: str = "constant",
    batch_schedule_epochs: int | None = None,
    batch_schedule_spread: float = 0.65,
    batch_schedule_random_mix: float = 0.1,
    num_batches: int | None = None,
    sampler_seed: int | None = None,
    **options: Any,
) -> TimmLoader:
    """A loader with the arguments and defaults of timm 1.1's `create_loader`.

    `options`, such as `cache` or `num_threads`, go to the `Loader` that does the work. That is the
    result's `loader`, and has its `state_dict`. `device` is by default this rank's GPU, or the CPU
    on a machine without one. `num_workers`, `pin_memory`, `persistent_workers`,
    `use_multi_epochs_loader` and `worker_seeding` have no effect. It supports:

    - timm's folder, tar and `hfds/` data sets, with class maps and `target_transform`;
      torchvision's; and anything that `Loader` takes. `dataset.transform` is not used or changed.
    - The `auto_augment` policies `rand` (with `m`, `n`, `p`, `mstd`, `mmax`, `inc`, `tweights`,
      `t3a`, `t3aw`), `augmix` (with `m` up to 10, `w`, `d`, `a`, `b`, `mstd`), `v0`, `v0r`,
      `original` and `originalr` (with `mstd`), and `3a`.
    - The crops `rrc`, `rkrc`, `rkrr`, `center`, `squash` and `border`, with nearest, bilinear,
      bicubic or random interpolation, and 1 or 3 channels.
    - Scheduled input sizes, from `input_size_choices`. timm's `ScheduledBatchSampler` draws the
      schedule, so a `batch_choice_seed` gives the same shapes and `len()` as in timm, on every
      rank. Each pass that `num_batches` needs is shuffled anew. The result's `batch_sampler` has
      `set_epoch`, `batch_sizes`, `average_batch_size`, `choice_weights_for_epoch` and a length,
      but cannot be iterated.

    These are errors: iterable data sets; `additional_features`; `tf_preprocessing`; a schedule's
    arguments in evaluation or without `input_size_choices`; a `collate_fn` other than
    `FastCollateMixup`, and its `half` mode; a fractional `num_aug_repeats`; `num_aug_splits` with
    `vflip`; `augmix` with `grayscale_prob` or `gaussian_blur_prob`; `crop_border_pixels` with a
    crop that pads; and an unknown or repeated token in `auto_augment`.

    Unlike in timm:

    - The draws have the same distributions, but come from `sampler_seed` or torch's generator.
    - The mix partner is a random sample. Mixes and AugMix are not rounded to uint8.
    - `num_aug_repeats` works on one rank too. Copies share a batch, and never mix with each other.
    - With `use_prefetcher=False`, batches are on `device` in `img_dtype`, and `re_split` holds.
    - `distributed` training leaves out the remainder, and pads only with scheduled sizes.
    - Lightning and accelerate cannot shard the result of `use_prefetcher=False`, so training on
      several ranks under them needs `distributed=True`, and is an error without it.
    - In training, a random sample replaces a bad file.
    - Images are turned upright by their EXIF orientation.
    - The blur in `3a` sets is a true Gaussian, not Pillow's approximation.
    - Crops are padded before they are resized, so the seam is soft over a few pixels.

    As in timm, and unlike in `Loader`:

    - `distributed` evaluation is padded, and `sampler.num_valid_samples` counts the real samples.
    - In evaluation, the next sample replaces a bad file, so predictions keep their positions.
    - With an `AugMixDataset`, the targets are repeated for each split.
    - Transparent pixels show their stored colour.
    """
    _refuse("since dali_mix.timm does not support it", tf_preprocessing=tf_preprocessing or None)
    if collate_fn is not None and not is_stock(collate_fn, "FastCollateMixup", "__call__"):
        raise ValueError(
            f"expected collate_fn to be a FastCollateMixup or None, got {collate_fn!r}"
        )
    mixup: Any = collate_fn
    channels, size = _channels_and_size(input_size, mean)
    schedule = None
    if input_size_choices is not None and is_training:
        schedule = Schedule.checked(
            input_size_choices,
            batch_size_choices,
            batch_size,
            channels,
            choice_weights=batch_choice_weights,
            seed=batch_choice_seed,
            num_batches=num_batches,
            choice_schedule=batch_choice_schedule,
            schedule_epochs=batch_schedule_epochs,
            schedule_spread=batch_schedule_spread,
            schedule_random_mix=batch_schedule_random_mix,
        )
        size, batch_size = schedule.sizes[-1], max(schedule.batch_sizes)
    else:
        constant = batch_choice_schedule == "constant"
        _refuse(
            "since a schedule needs input_size_choices and is_training=True",
            input_size_choices=input_size_choices,
            batch_size_choices=batch_size_choices,
            batch_choice_weights=batch_choice_weights,
            batch_choice_schedule=None if constant else batch_choice_schedule,
            batch_schedule_epochs=batch_schedule_epochs,
            num_batches=num_batches,
        )
    if channels == 1:
        mean, std = [float(np.mean(mean))], [float(np.mean(std))]
    fill = [min(255, round(255 * level)) for level in checks.per_channel("mean", mean, 0, 1)]
    augments = is_training and not no_aug
    plain, splits = without_splits(dataset, num_aug_splits)
    data = convert(plain, channels)

    methods: list[Method | Splits] = []
    if augments and vflip:
        methods.append(VerticalFlip(p=checks.probability("vflip", vflip)))
    if splits > 1:
        if methods or not augments:  # pixel ops never reach the clean split
            raise ValueError(
                "expected num_aug_splits only with is_training=True, and without no_aug or vflip, "
                f"got is_training={is_training}, no_aug={no_aug} and vflip={vflip}"
            )
        methods.append(Splits(splits, mask_clean=True))

    if augments:
        crop = crops.train_crop(size, train_crop_mode, scale, ratio, interpolation)
        policy = from_config(auto_augment, interpolation, fill) if auto_augment else None
        jitters = not auto_augment or "3a" in auto_augment
        methods += _pixel_methods(
            policy,
            color_jitter if jitters else None,
            color_jitter_prob,
            grayscale_prob,
            gaussian_blur_prob,
        )
    elif is_training:
        crop = crops.no_aug_crop(size, interpolation)
    else:
        crop = crops.eval_crop(size, crop_pct, crop_mode, crop_border_pixels, interpolation, fill)

    if mixup:
        data = with_class_count(data, mixup.num_classes)
        methods.append(mix_method(mixup, LiveChance(mixup)))
    if augments and re_prob:
        spared = max(splits, 2) if re_split else 0
        erasing = RandomErasing(re_prob, mode=re_mode, max_count=re_count, num_splits=spared)
        methods.append(erasing.method())

    ranks = find_ranks() if distributed else Ranks(0, 1)
    padded = ranks.world_size > 1 and not is_training
    arguments: dict[str, Any] = {
        "train": is_training,
        "crop": crop,
        "flip": checks.probability("hflip", hflip) if augments else 0,
        "augment": methods,
        "mean": mean,
        "std": std,
        "dtype": torch.float16 if fp16 else img_dtype or torch.float32,
        "label_smoothing": mixup.label_smoothing if mixup else 0,
        "multi_label": mixup.multi_label if mixup else has_label_rows(data),
        "sampler": PaddedShard(len(data), ranks) if padded else None,
        "repeats": _repeats(num_aug_repeats, batch_size) if is_training else 1,
        "seed": sampler_seed,
        "device": device,
        "channels": channels,
        "background": None,
        "on_error": "skip",
        # Lightning makes the process group only after its loaders are built.
        **({} if distributed else ranks._asdict()),
    }
    loader = TimmPreset(data, batch_size, schedule, **arguments | options)
    left_to_frameworks = is_training and not (distributed or use_prefetcher or "rank" in options)
    facade = UnshardedLoader if left_to_frameworks else TimmLoader
    return facade(loader, dataset, mixup, splits, use_prefetcher)


def _refuse(reason: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"expected {name} at its default, {reason}, got {value!r}")


def _channels_and_size(input_size: Any, mean: Sequence[float]) -> tuple[int, crops.Size]:
    with_channels = np.shape(input_size) == (3,)
    channels = input_size[0] if with_channels else np.size(mean)
    checks.one_of("the number of channels in input_size", channels, (1, 3))
    size = checks.integer_pair("input_size", input_size[1:] if with_channels else input_size, 1)
    return channels, size if np.ndim(input_size) else size[0]


def _repeats(repeats: float, batch_size: int) -> int:
    whole = int(repeats) if isinstance(repeats, float) and repeats.is_integer() else repeats
    return (
        checks.integer("num_aug_repeats", whole, 0, checks.integer("batch_size", batch_size)) or 1
    )


def _pixel_methods(
    policy: Method | None,
    jitter: Any,
    jitter_prob: float | None,
    grayscale_prob: float | None,
    blur_prob: float | None,
) -> list[Method]:
    methods: list[Method] = []
    if jitter:
        ranges = jitter if isinstance(jitter, list | tuple) else [jitter] * 3
        checks.one_of("the length of color_jitter", len(ranges), (3, 4))
        p = 1 if jitter_prob is None else checks.probability("color_jitter_prob", jitter_prob)
        methods.append(ColorJitter(*ranges, p=p))
    if grayscale_prob:
        methods.append(Grayscale(p=checks.probability("grayscale_prob", grayscale_prob)))
    if blur_prob:
        p = checks.probability("gaussian_blur_prob", blur_prob)
        methods.append(GaussianBlur(_BLUR_KERNEL_SIZE, p=p))
    if isinstance(policy, AugMix) and methods:
        raise ValueError(
            f"expected no grayscale_prob or gaussian_blur_prob with an augmix policy, after whose "
            f"blend no pixel op can run, got {grayscale_prob} and {blur_prob}"
        )
    return [policy, *methods] if policy else methods
