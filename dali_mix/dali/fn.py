"""dali_mix as a node inside a user's own DALI graph."""

import itertools
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from dali_mix.augment import Augment
from dali_mix.core import checks
from dali_mix.dali.outputs import Layout, augment_outputs, check_layout
from dali_mix.methods.planner import Methods
from dali_mix.render.backends import backend_for

__all__ = ["augment"]


def augment(
    images: Any,
    labels: Any,
    methods: Methods | None = None,
    num_classes: int | None = None,
    *,
    steps_per_epoch: int | None = None,
    first_epoch: int = 0,
    layout: Layout = None,
    **options: Any,
) -> tuple[Any, Any]:
    """Augments, normalises and mixes inside a pipeline definition, and returns two nodes.

    They are the images, CHW or with `channels_last=True` HWC, and the targets, both on the
    device of `images`. With `targets="pair"` the second is three nodes, `(y_a, y_b, lam)`, and
    `lam` has a value for each sample. It gives the same batches as `Iterator`, which is faster, so
    use it only where other DALI operators must follow.

    It is a Python operator on DALI's stream. So each batch is copied in and out, DALI's thread
    holds the GIL, the pipeline cannot be serialised, and an error in a batch arrives as DALI's
    `RuntimeError`. It sees whole batches, so samples that pad a last batch can be mix partners.
    bfloat16, `Splits` and `AugMix(jsd=True)` need `Iterator`.

    Args:
        images: a node of HWC or CHW images of one size.
        labels: a node of class numbers, or of soft or multi-label rows.
        methods: pixel ops first, then masks and at most one mix in either order.
        num_classes: needed to mix or smooth class numbers.
        steps_per_epoch: the batches that the pipeline makes in an epoch, with a dropped last one.
            Schedules need it, because the graph runs ahead of the loop and counts epochs itself.
        first_epoch: the epoch of the first batch, for a resumed run. DALI's checkpoints do not hold
            the node's place in its draws.
        layout: "HWC" or "CHW", needed only where the images' shape fits both.
        options: the keyword arguments of `Augment`.
    """
    from nvidia.dali.pipeline import do_not_convert

    # With enable_conditionals, DALI would rewrite the source of every function called from here.
    return do_not_convert(_add_node)(
        images, labels, methods, num_classes, steps_per_epoch, first_epoch, layout, options
    )


def _add_node(
    images: Any,
    labels: Any,
    methods: Methods | None,
    num_classes: int | None,
    steps_per_epoch: int | None,
    first_epoch: int,
    layout: Layout,
    options: dict[str, Any],
) -> tuple[Any, Any]:
    from nvidia.dali import fn
    from nvidia.dali.data_node import DataNode

    for name, node in {"images": images, "labels": labels}.items():
        if not isinstance(node, DataNode):
            raise ValueError(
                f"expected {name} to be a node of a DALI graph (dm.Augment takes tensors), "
                f"got a {type(node).__name__}"
            )
    augment = Augment(methods, num_classes, **options)
    step = _Step(augment, steps_per_epoch, first_epoch, layout)
    if labels.device != images.device:  # an operator's inputs share one device
        labels = labels.gpu() if images.device == "gpu" else labels.cpu()
    if images.device == "cpu":
        # DALI pins a node that also feeds a GPU operator, and torch refuses a pinned capsule.
        images, labels = fn.copy(images), fn.copy(labels)
    finished, *targets = fn.dl_tensor_python_function(
        images,
        labels,
        function=step,
        num_outputs=step.outputs,
        output_layouts=["HWC" if augment.form.channels_last else "CHW"],
        device=images.device,
        batch_processing=True,
        synchronize_stream=False,
    )
    return finished, tuple(targets) if len(targets) > 1 else targets[0]


class _Step:
    """What DALI calls for each batch, in its own thread, with a DLPack capsule for each sample."""

    def __init__(
        self,
        augment: Augment,
        steps_per_epoch: int | None,
        first_epoch: int,
        layout: Layout,
    ) -> None:
        if augment.form.dtype == torch.bfloat16:
            raise ValueError(
                "expected dtype to be float32 or float16 inside a DALI graph, got bfloat16, "
                "which dm.Iterator can give"
            )
        if augment.planner.splits and augment.planner.splits.count > 1:
            raise ValueError(
                "expected one image for each label inside a DALI graph, got Splits or "
                "AugMix(jsd=True), which dm.Iterator can apply"
            )
        if steps_per_epoch is not None:
            checks.integer("steps_per_epoch", steps_per_epoch, 1)
        elif augment.planner.scheduled:
            raise ValueError(
                "expected steps_per_epoch, since a method's p is a schedule over epochs, got None"
            )
        self.outputs = 4 if augment.targets.form == "pair" else 2
        self._augment, self._layout = augment, check_layout(layout)
        self._first_epoch = checks.integer("first_epoch", first_epoch, 0)
        self._steps_per_epoch, self._steps = steps_per_epoch, itertools.count()
        augment.set_epoch(first_epoch)

    def __call__(self, images: list[Any], labels: list[Any]) -> tuple[list[Any], ...]:
        from nvidia.dali.ops import PythonFunction

        step = next(self._steps)
        if self._steps_per_epoch and step % self._steps_per_epoch == 0:
            self._augment.set_epoch(self._first_epoch + step // self._steps_per_epoch)
        if not images:  # a branch of a conditional that no sample took
            return ([],) * self.outputs
        # These capsules own no memory, so dropping them does not make DALI synchronise the device.
        images, labels = list(map(from_dlpack, images)), list(map(from_dlpack, labels))
        # DALI fills the inputs and copies the outputs on its stream, so nothing need wait.
        with backend_for(images[0].device).external_stream(PythonFunction.current_stream().ptr):
            finished, targets = augment_outputs(
                self._augment, _stack("images", images), _stack("labels", labels), self._layout
            )
        if self._augment.form.channels_last:
            finished = finished.permute(0, 2, 3, 1)
        if isinstance(targets, tuple):
            batches = [finished, *targets[:2], targets[2].expand(len(finished))]
        else:
            batches = [finished, targets]
        return tuple([to_dlpack(sample) for sample in batch.unbind()] for batch in batches)


def _stack(name: str, samples: list[torch.Tensor]) -> torch.Tensor:
    if len(shapes := {sample.shape for sample in samples}) > 1:
        first, second, *_ = sorted(map(tuple, shapes))
        raise ValueError(
            f"expected {name} of one shape (resize or crop first), got {first} and {second}"
        )
    return torch.stack(samples)
