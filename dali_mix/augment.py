"""`Augment`: the fused kernels for batches from any loader."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info

from dali_mix.core import checks, seeding
from dali_mix.core.output_format import IMAGENET_MEAN, IMAGENET_STD, Format, PerChannel
from dali_mix.core.state import check_seal, seal
from dali_mix.methods.base import Batch
from dali_mix.methods.planner import Methods, Planner
from dali_mix.order.ranks import find_ranks
from dali_mix.render.backends import Backend, backend_for
from dali_mix.render.finish import INPUT_TYPES
from dali_mix.render.finishing import finish_scene
from dali_mix.render.label_checks import LabelChecker, check_form
from dali_mix.render.labels import LabelTargets, TargetForm, Targets

_UNSET = -1


class Augment:
    """Augments, normalises and mixes a batch: `images, targets = augment(images, labels)`.

    `images` has shape (B, C, H, W) with 1 or 3 channels, is contiguous or channels-last, and
    lies on either device. It is never changed, and no gradient flows back to it. uint8 input is
    normalised. Float input needs `normalized=True` (used as it is) or `False` (values in 0..1),
    and takes only masks and mixes.
    `labels` are class numbers of shape (B,), or soft or multi-label rows of shape (B, K).

    On a GPU the work goes to the current stream. Labels on the host are checked at once. Labels on
    a GPU are checked without waiting for it: the error comes at a later call, `set_epoch` or
    `state_dict`, and the target rows that a bad class number touched are NaN.

    It also serves as a `DataLoader`'s `collate_fn`, or inside one, in forked and spawned workers.
    Draws differ between ranks, workers, epochs and calls. A method with a schedule needs
    `set_epoch`.

    Args:
        methods: pixel ops first, then masks and at most one mix in either order.
        num_classes: needed to mix or smooth class numbers.
        mean, std: in 0..1 units. For 1 channel the default is the average of ImageNet's.
        dtype: float32, float16 or bfloat16.
        targets: "auto" gives float32 (B, K) rows where labels are mixed, smoothed or rows
            already, and otherwise int64 (B,). "pair" gives `(y_a, y_b, lam)`.
        seed: fixes every draw; in a `DataLoader`'s worker, together with that worker's seed, so
            fix torch's seed too. By default it is taken from torch's generator.
    """

    def __init__(
        self,
        methods: Methods | None = None,
        num_classes: int | None = None,
        *,
        normalized: bool | None = None,
        mean: PerChannel = IMAGENET_MEAN,
        std: PerChannel = IMAGENET_STD,
        dtype: torch.dtype = torch.float32,
        channels_last: bool = False,
        label_smoothing: float = 0.0,
        multi_label: bool = False,
        targets: TargetForm = "auto",
        seed: int | None = None,
    ) -> None:
        checks.one_of("normalized", normalized, (None, True, False))
        self.form, self.planner = Format(mean, std, dtype, channels_last), Planner(methods)
        mix = self.planner.mix
        self.targets = LabelTargets(num_classes, mix, label_smoothing, multi_label, targets)
        self.normalized = normalized
        seed = seeding.check_seed(seed)
        self.seed = seeding.seed_from_torch() if seed is None else seed
        self._labels = LabelChecker(num_classes, multi_label)
        self._backends: dict[torch.device, Backend] = {}
        self._step = 0
        with torch.inference_mode(False):
            self._epoch = torch.tensor(_UNSET, device="cpu")
        if self.planner.scheduled:
            self._epoch.share_memory_()  # so that set_epoch reaches persistent workers

    def __call__(self, images: Any, labels: Any = None) -> tuple[torch.Tensor, Targets]:
        if labels is None:
            images, labels = _collate(images)
        images = self._checked(images)
        labels = check_form(_as_tensor(labels), len(images), self.targets.classes)
        self._labels.check(self._backend(labels.device), labels)
        epoch = int(self._epoch)
        if epoch == _UNSET and self.planner.scheduled:
            raise ValueError(
                "expected set_epoch() before the first batch, since a method's p is a schedule "
                "over epochs, got no such call"
            )

        # Each worker has its own copy of this object, so its seed must set it apart.
        worker = get_worker_info()
        place = (find_ranks().rank, max(epoch, 0), self._step, *([worker.seed] if worker else []))
        rng, backend = seeding.generator(self.seed, "augment", *place), self._backend(images.device)
        count, _, height, width = images.shape
        scene = self.planner.draw(rng, Batch(count, height, width, max(epoch, 0)))
        labels = labels.numpy() if labels.is_cpu else labels.to(images.device)
        targets = self.targets.mixed(backend, labels, scene.mixing)
        finished = finish_scene(backend, images, scene, self.form, bool(self.normalized))
        self._step += 1
        return finished, targets

    def _backend(self, device: torch.device) -> Backend:
        if device not in self._backends:
            self._backends[device] = backend_for(device)
        return self._backends[device]

    def _checked(self, images: object) -> torch.Tensor:
        if not isinstance(images, torch.Tensor):
            raise ValueError(f"expected images to be a torch tensor, got {type(images).__name__}")
        if images.ndim != 4 or images.shape[1] not in (1, 3) or images.numel() == 0:
            last = images.ndim == 4 and images.shape[3] in (1, 3)
            raise ValueError(
                f"expected images of shape (B, C, H, W) with C = 1 or 3 and no empty axis, got "
                f"{tuple(images.shape)}{'; permute(0, 3, 1, 2) costs nothing' if last else ''}"
            )
        checks.one_of("the images' dtype", images.dtype, INPUT_TYPES)
        if images.dtype == torch.uint8:
            if self.normalized:
                raise ValueError("expected float images with normalized=True, got torch.uint8")
        elif self.planner.needs_uint8:
            raise ValueError(
                f"expected torch.uint8 images, which Splits and pixel ops need (masks and mixes "
                f"also take floats), got {images.dtype}"
            )
        elif self.normalized is None:
            raise ValueError(
                f"expected torch.uint8 images, got {images.dtype}; for floats pass "
                f"normalized=True if they are normalised, or normalized=False if they are in 0..1"
            )
        if images.is_contiguous(memory_format=torch.channels_last):
            return images
        return images.contiguous()

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch for schedules. A new epoch also starts its own sequence of draws."""
        self._labels.check_arrived(wait=True)
        if checks.integer("epoch", epoch, 0) != int(self._epoch):
            self._epoch.fill_(epoch)
            self._step = 0

    def state_dict(self) -> dict[str, Any]:
        """Plain data from which `load_state_dict` goes on with the same draws."""
        self._labels.check_arrived(wait=True)
        return seal("dali_mix.Augment", seed=self.seed, epoch=int(self._epoch), step=self._step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_seal(state, "dali_mix.Augment", ("seed", "epoch", "step"))
        seed, step = (checks.integer(name, state[name], 0) for name in ("seed", "step"))
        self._epoch.fill_(checks.integer("epoch", state["epoch"], _UNSET))
        self.seed, self._step = seed, step


def _as_tensor(labels: Any) -> torch.Tensor:
    return labels if isinstance(labels, torch.Tensor) else torch.as_tensor(labels, device="cpu")


def _collate(samples: object) -> tuple[Any, Any]:
    first = samples[0] if isinstance(samples, list) and samples else None
    if not (isinstance(samples, list) and isinstance(first, tuple | list) and len(first) == 2):
        raise ValueError(
            f"expected (images, labels), or a list of (image, label) samples as a collate_fn "
            f"gets, got only a {type(samples).__name__}"
        )
    images, labels = default_collate([(image, _as_tensor(label)) for image, label in samples])
    return images, labels
