"""`Iterator`: augmented batches from a user's own DALI pipeline."""

import math
from collections import abc
from enum import Enum
from typing import Any, Literal

import torch

from dali_mix.augment import Augment
from dali_mix.core import checks
from dali_mix.dali.borrowing import BorrowingPipeline
from dali_mix.dali.outputs import Layout, augment_outputs, check_layout
from dali_mix.methods.planner import Methods
from dali_mix.order.cursor import Cursor
from dali_mix.render.labels import Targets


class Iterator:
    """Takes the place of `DALIGenericIterator`, and yields `(images, targets)`.

    It gives the batches of an `Augment` with the same seed that is told each epoch. Images come
    out as (B, C, H, W) on their device, and the caller owns each batch. Each `iter()` starts the
    next whole epoch. DALI cannot skip, so after a `break` the rest of the epoch is first decoded
    and dropped; a pipeline of unknown length, which may never end, goes on from where it was left.
    To resume, save `state_dict()` beside `checkpoints()`.

    The kernels read DALI's output in place, on torch's current stream; under `exec_dynamic=False`
    it is first copied on a side stream. At most three outputs are held, so a loop that gets further
    ahead of its stream waits. It never synchronises the device, and so leaves the CUDA graphs of
    `torch.compile(mode="reduce-overhead")` alone. A pipeline's threads cannot be paused, so a
    manual capture needs `capture_error_mode="thread_local"`.

    Args:
        pipeline: a DALI pipeline with two outputs, each on either device: HWC or CHW images of one
            size, and class numbers (also of shape (B, 1)) or label rows. If it normalises the
            images, pass `normalized=True`; pixel ops need uint8.
        augment: pixel ops first, then masks and at most one mix in either order.
        num_classes: needed to mix or smooth class numbers.
        reader_name: the `name` of the pipeline's reader, which gives the epoch's length.
        size: the samples in an epoch, where there is no reader. With neither, an epoch lasts
            until the pipeline's source ends.
        last_batch_policy: "fill", "drop" or "partial", or DALI's `LastBatchPolicy`. It needs
            `reader_name` or `size`. For evaluation, "partial" with a reader that has
            `pad_last_batch=True` gives each sample once over all shards.
        last_batch_padded: with `size`, whether the source pads its last batch.
        auto_reset: whether `next()` goes on to the next epoch after `StopIteration`.
        layout: "HWC" or "CHW", needed only where the images' shape fits both.
        options: the keyword arguments of `Augment`, such as `seed` and `dtype`.
    """

    def __init__(
        self,
        pipeline: Any,
        augment: Methods | None = None,
        num_classes: int | None = None,
        *,
        reader_name: str | None = None,
        size: int | None = None,
        last_batch_policy: Literal["fill", "drop", "partial"] | Enum = "fill",
        last_batch_padded: bool = False,
        auto_reset: bool = True,
        layout: Layout = None,
        **options: Any,
    ) -> None:
        from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

        self._augment = Augment(augment, num_classes, **options)
        self._cursor = Cursor()  # its position counts batches
        self._augment.set_epoch(0)
        self._layout, self._auto_reset = check_layout(layout), auto_reset
        policies = {policy.name.lower(): policy for policy in LastBatchPolicy}
        if not isinstance(last_batch_policy, LastBatchPolicy):
            checks.one_of("last_batch_policy", last_batch_policy, policies)
        policy = policies.get(last_batch_policy, last_batch_policy)
        size = None if size == -1 else size  # as DALI writes it
        if size is not None:
            checks.integer("size", size, 1)
        if reader_name and (size or last_batch_padded):
            raise ValueError("expected reader_name, or else size and last_batch_padded, got both")
        self._sized = bool(reader_name or size)
        if not self._sized and policy != LastBatchPolicy.FILL:
            raise ValueError(f"expected reader_name or size with {policy}, got neither")

        pipeline = _built(pipeline)
        reader = _reader(pipeline, reader_name) if reader_name else None
        self._trimmed_reader = reader if policy == LastBatchPolicy.PARTIAL else None
        self._may_run_dry = bool(size) and not pipeline.is_restored_from_checkpoint
        self._pipeline = BorrowingPipeline(pipeline)
        self._batches = DALIGenericIterator(
            self._pipeline,
            ["samples"],
            size=size or -1,
            reader_name=reader_name,
            auto_reset=True,
            last_batch_padded=last_batch_padded,
            last_batch_policy=policy,
            prepare_first_batch=False,
        )
        self.batch_size: int = pipeline.max_batch_size
        self._passes = 0
        if self._sized and not len(self._batches):
            raise ValueError(
                f"expected at least one batch in an epoch, got {self._batches.size} samples with "
                f"a batch size of {self.batch_size} and {policy}"
            )

    @property
    def epoch(self) -> int:
        """The epoch in progress or, between epochs, the next one."""
        return self._cursor.epoch + self._cursor.finished

    def __len__(self) -> int:
        """The batches in this epoch. It needs `reader_name` or `size`."""
        if not self._sized:
            raise TypeError("expected reader_name or size, which len() needs, got neither")
        if not (reader := self._trimmed_reader):
            return len(self._batches)
        # DALI counts the largest shard, and ends a smaller one with a batch that may be empty.
        samples, shards = reader["epoch_size"], reader["number_of_shards"]
        shard = (reader["shard_id"] + (0 if reader["stick_to_shard"] else self._passes)) % shards
        own = samples * (shard + 1) // shards - samples * shard // shards
        return math.ceil(own / self.batch_size)

    def __bool__(self) -> bool:
        return True  # or `if iterator:` would ask for a length that may be unknown

    def __iter__(self) -> abc.Iterator[tuple[torch.Tensor, Targets]]:
        self.reset()
        return iter(self.__next__, None)

    def __next__(self) -> tuple[torch.Tensor, Targets]:
        if self._cursor.finished or not (outputs := self._take()):
            raise StopIteration
        images, labels = outputs
        try:
            return augment_outputs(self._augment, images, labels, self._layout)
        finally:
            self._pipeline.hold(outputs)

    def _take(self) -> list[torch.Tensor] | None:
        """DALI's next images and labels, or None at the end of an epoch."""
        while batch := next(self._batches, None):
            self._cursor = self._cursor._replace(position=self._cursor.position + 1)
            if count := len(batch[0]["samples"]):
                return self._pipeline.take(count)
        taken = self._cursor.position
        if self._may_run_dry and taken < self._batches.size // self.batch_size:
            raise ValueError(
                f"expected the pipeline to give size={self._batches.size} samples in each epoch, "
                f"got {taken} batches of {self.batch_size} in epoch {self.epoch}"
            )
        self._passes += 1
        ended = self._cursor._replace(finished=True)
        self._move_to(ended.next_epoch() if self._auto_reset else ended)
        return None

    def _move_to(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._augment.set_epoch(self.epoch)

    def reset(self) -> None:
        """End the epoch in progress, if there is one. `iter()` does this too."""
        while self._sized and self._cursor.position and not self._cursor.finished:
            self._take()
        if self._cursor.position or self._cursor.finished:
            self._move_to(self._cursor.next_epoch())

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next one, for schedules and draws. The reader keeps its own order."""
        checks.integer("epoch", epoch, 0)
        self.reset()
        self._move_to(Cursor(int(epoch)))

    def state_dict(self) -> dict[str, Any]:
        """Where the draws stand. Where the pipeline stands is in `checkpoints()`."""
        return self._augment.state_dict()

    def load_state_dict(self, state: abc.Mapping[str, Any]) -> None:
        """Go on with the same draws."""
        self._augment.load_state_dict(state)
        position = 0 if self._cursor.finished else self._cursor.position
        self._cursor = Cursor(max(state["epoch"], 0), position)
        # A state from an epoch's last batch: a new pipeline has no rest of that epoch to give.
        is_new = not (position or self._pipeline.is_restored_from_checkpoint)
        if is_new and self._sized and state["step"] >= len(self):
            self._move_to(self._cursor.next_epoch())

    def checkpoints(self) -> list[Any]:
        """DALI's checkpoint, in a list, of a pipeline made with `enable_checkpointing=True`."""
        return self._batches.checkpoints()


def _built(pipeline: Any) -> Any:
    from nvidia.dali import Pipeline

    if isinstance(pipeline, list) and len(pipeline) == 1:
        (pipeline,) = pipeline
    if not isinstance(pipeline, Pipeline):
        raise ValueError(
            f"expected one DALI pipeline, as a call of a @pipeline_def function gives (make an "
            f"Iterator for each), got a {type(pipeline).__name__}"
        )
    pipeline.build()
    if (outputs := len(pipeline.output_ndim())) != 2:
        raise ValueError(f"expected a pipeline with 2 outputs, images and labels, got {outputs}")
    return pipeline


def _reader(pipeline: Any, name: str) -> dict[str, Any]:
    readers = pipeline.reader_meta()
    if name not in readers:
        raise ValueError(
            f"expected reader_name to be the name= of one of the pipeline's readers, "
            f"{list(readers)}, got {name!r}"
        )
    return readers[name]
