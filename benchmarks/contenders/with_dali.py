"""Plain DALI: its own reader, decoder and `auto_aug`, then timm's erasing and mixing.

DALI has no AugMix, so that is built from its ops.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from nvidia.dali import fn, math, pipeline_def, types
from nvidia.dali.auto_aug import auto_augment, rand_augment
from nvidia.dali.tensors import TensorGPU

from benchmarks.contenders.common import MEAN, STD, Batch, Batches, TimmFinish, decoded, finished
from benchmarks.contenders.ours import CACHE_SLACK
from benchmarks.data import decoded_bytes
from benchmarks.declare import Epoch, Settings, Setup
from benchmarks.recipes import AUGMIX_VIEWS, AUGMIX_WIDTH, CROP_PCT, PADDING, RECIPES
from dali_mix.decode.trial import regions_work

_FILTERS = {"bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC}
_NOT_IN_AUGMIX = ["brightness", "contrast", "color", "sharpness", "identity"]
LARGEST_IN_IMAGENET = (6430, 5980)


@dataclass(frozen=True)
class Tuning:
    hardware_share: float = 0.75
    threads_per_core: float = 1
    prefetch: int = 2
    pipelines: int = 1
    preallocate: tuple[int, int] = (0, 0)
    cache: bool = False


def changes(setup: Setup) -> list[Settings]:
    if not setup.gpu:
        return [{"pipelines": 2}]
    shares = [{"hardware_share": share} for share in (0.55, 0.9)]
    return [{"pipelines": 2}, *shares, {"preallocate": LARGEST_IN_IMAGENET}]


def _borrowed(tensor: Any) -> torch.Tensor:
    # Not DLPack on a GPU, where DALI synchronises the device whenever such a view is dropped.
    if isinstance(tensor, TensorGPU):
        return torch.as_tensor(tensor, device="cuda")
    return torch.from_dlpack(tensor)


def to_torch(batch: Any) -> torch.Tensor:
    """An output of `run(stream)`, for use on that stream: in place, if its samples are adjacent."""
    if batch.is_dense_tensor():
        return _borrowed(batch.as_tensor())
    return torch.stack([_borrowed(sample) for sample in batch])


def decodes_regions(setup: Setup) -> bool:
    return not setup.gpu or regions_work(torch.device("cuda", 0))


def read_and_decode(setup: Setup, tuning: Tuning) -> tuple[Any, Any]:
    """In training without a cache, only the random crop's region is decoded."""
    train = RECIPES[setup.recipe].train
    files, labels = fn.readers.file(
        file_root=str(setup.folder),
        shuffle_after_epoch=train,
        skip_cached_images=tuning.cache,
        prefetch_queue_depth=tuning.prefetch,
        name="reader",
    )
    options: dict[str, Any] = {"device": "cpu"}
    if setup.gpu:
        options = {
            "device": "mixed",
            "hw_decoder_load": tuning.hardware_share,
            "preallocate_height_hint": tuning.preallocate[0],
            "preallocate_width_hint": tuning.preallocate[1],
            "affine": False,
        }
    if tuning.cache:
        megabytes = int(decoded_bytes(setup.folder) * CACHE_SLACK) // 2**20 + 1
        options |= {"cache_size": megabytes, "cache_type": "threshold", "cache_threshold": 0}
    whole = tuning.cache or not train or not decodes_regions(setup)
    return (fn.decoders.image if whole else fn.decoders.image_random_crop)(files, **options), labels


def cropped(setup: Setup, tuning: Tuning, flip: bool = False) -> tuple[Any, Any]:
    recipe = RECIPES[setup.recipe]
    images, labels = read_and_decode(setup, tuning)
    size, sampling = [setup.size] * 2, _FILTERS[recipe.interpolation]
    if not recipe.train:
        images = fn.resize(images, resize_shorter=int(setup.size / CROP_PCT), interp_type=sampling)
    elif tuning.cache or not decodes_regions(setup):
        images = fn.random_resized_crop(images, size=size, interp_type=sampling)
    else:
        images = fn.resize(images, size=size, interp_type=sampling)
    if flip:
        images = fn.flip(images, horizontal=fn.random.coin_flip())
    return images, labels.gpu() if setup.gpu else labels


def _chance(probability: float) -> Any:
    return fn.random.coin_flip(probability=probability, dtype=types.BOOL)


def _random_op(images: Any, magnitude: int, excluded: list[str] | None = None) -> Any:
    return rand_augment.rand_augment(images, n=1, m=magnitude, excluded=excluded)


def with_ops(images: Any, setup: Setup) -> Any:
    ops = RECIPES[setup.recipe].ops
    if ops == "auto":
        images = auto_augment.auto_augment_image_net(images)
    elif ops == "rand":
        for _ in range(2):
            if _chance(0.5):  # timm's form; DALI's own always applies both ops
                images = _random_op(images, 27)
    return images


def _augmix_view(images: Any) -> Any:
    """DALI has no AugMix, so this is one from its ops."""
    shares = [-math.log(fn.random.uniform(range=(1e-6, 1))) for _ in range(AUGMIX_WIDTH)]
    kept = fn.random.uniform(range=(0, 1))
    scale = (1 - kept) / sum(shares[1:], shares[0])
    view = images * kept
    for share in shares:
        chain = _random_op(images, 9, _NOT_IN_AUGMIX)
        if _chance(2 / 3):
            chain = _random_op(chain, 9, _NOT_IN_AUGMIX)
            if _chance(1 / 2):
                chain = _random_op(chain, 9, _NOT_IN_AUGMIX)
        view = view + chain * (share * scale)
    return view


def normalised(images: Any, setup: Setup, mirror: Any = 0) -> Any:
    return fn.crop_mirror_normalize(
        images,
        crop=[setup.size] * 2,
        mirror=mirror,
        mean=MEAN,
        std=STD,
        dtype=types.FLOAT,
        output_layout="HWC" if setup.channels_last else "CHW",
    )


def _whole_recipe(setup: Setup, tuning: Tuning) -> tuple[Any, ...]:
    recipe = RECIPES[setup.recipe]
    images, labels = cropped(setup, tuning)
    mirror = fn.random.coin_flip() if recipe.train else 0
    views = [with_ops(images, setup)]
    if recipe.ops == "augmix":
        views += [_augmix_view(images) for _ in range(AUGMIX_VIEWS - 1)]
    return (*[normalised(view, setup, mirror) for view in views], labels)


def make_pipelines(graph: Callable[[], Any], setup: Setup, tuning: Tuning) -> list[Any]:
    @pipeline_def(
        batch_size=setup.batch_size,
        num_threads=max(1, round(setup.cores * tuning.threads_per_core / tuning.pipelines)),
        device_id=0 if setup.gpu else None,
        prefetch_queue_depth=tuning.prefetch,
        enable_conditionals=setup.recipe in RECIPES and bool(RECIPES[setup.recipe].ops),
    )
    def define() -> Any:
        return graph()

    with warnings.catch_warnings(record=True):  # auto_aug uses DALI's own deprecated names
        return [define(seed=number) for number in range(tuning.pipelines)]


def outputs(graph: Callable[[], Any], setup: Setup, tuning: Tuning) -> Callable[[], Iterator[Any]]:
    """An epoch of the graph's outputs. The pipelines run on into the next one."""
    pipelines = make_pipelines(graph, setup, tuning)

    def epoch() -> Iterator[Any]:
        stream = torch.cuda.current_stream() if setup.gpu else None
        for step in range(setup.steps):
            yield pipelines[step % len(pipelines)].run(stream)

    return epoch


def batches_of(graph: Callable[[], Any], setup: Setup, tuning: Tuning) -> Batches:
    """Views and labels as torch tensors, without the copy that `DALIGenericIterator` makes."""
    run = outputs(graph, setup, tuning)

    def epoch() -> Iterator[Batch]:
        for *views, labels in run():
            tensors = [to_torch(view) for view in views]
            images = torch.cat(tensors) if len(views) > 1 else tensors[0]
            if views[0].layout() == "HWC":
                images = images.permute(0, 3, 1, 2)
            if images.is_floating_point():
                images = images.to(setup.dtype)
            targets = to_torch(labels)
            yield images, targets if targets.is_floating_point() else targets.flatten().long()

    return epoch


def from_files(setup: Setup, **options: Any) -> Batches:
    tuning = Tuning(**options)
    batches = batches_of(partial(_whole_recipe, setup, tuning), setup, tuning)
    return finished(batches, TimmFinish(setup))


def from_array(setup: Setup, **options: Any) -> Batches:
    """The padded crop and flip. Python picks each batch's rows, and DALI uploads them."""
    pixels, labels = decoded(setup, setup.images)

    def shuffled() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        order = np.random.permutation(setup.images)[: setup.steps * setup.batch_size]
        for rows in order.reshape(setup.steps, -1):
            yield pixels[rows], labels[rows, None]

    def graph() -> tuple[Any, Any]:
        device = "gpu" if setup.gpu else "cpu"
        images, rows = fn.external_source(shuffled, 2, cycle=True, layout=["HWC"], device=device)
        shifts = list(range(-PADDING, PADDING + 1))
        corner = fn.random.uniform(values=shifts, shape=[2], dtype=types.INT32)
        images = fn.slice(
            images, start=corner, shape=[setup.size] * 2, axes=[0, 1], out_of_bounds_policy="pad"
        )
        return normalised(images, setup, fn.random.coin_flip()), rows

    return finished(batches_of(graph, setup, Tuning(**options)), TimmFinish(setup))


def decoding_alone(setup: Setup, **options: Any) -> Epoch:
    tuning = Tuning(**options)
    run = outputs(lambda: read_and_decode(setup, tuning)[0], setup, tuning)
    return lambda: sum(len(images) for (images,) in run())
