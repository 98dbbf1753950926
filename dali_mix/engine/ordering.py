"""Chooses the order that suits a loader's data, and describes it for ranks to compare."""

from collections.abc import Iterable

from dali_mix.data.base import BaseDataset
from dali_mix.order.cursor import Cursor
from dali_mix.order.machine import ranks_sharing_shards
from dali_mix.order.ranks import Ranks, has_process_group
from dali_mix.order.sampler import SamplerOrder
from dali_mix.order.steps import Batching, Order, ShardedOrder
from dali_mix.order.windows import WindowedOrder


def order_for(
    data: BaseDataset,
    batching: Batching,
    ranks: Ranks,
    sampler: Iterable[int] | None,
    shuffle: bool,
    train: bool,
) -> Order:
    order: ShardedOrder | SamplerOrder
    if sampler is not None:
        order = SamplerOrder(len(data), batching, ranks, sampler, train)
    elif layout := data.shard_layout():
        # Ranks do not compare their settings in evaluation, so there each has its own lane.
        sharing = ranks_sharing_shards(ranks.world_size) if train else 1
        shards = layout, sharing, data.download_ahead
        order = WindowedOrder(len(data), batching, ranks, shuffle, train, *shards)
    else:
        order = ShardedOrder(len(data), batching, ranks, shuffle, train)
    order.check_not_empty()
    return order


def describe_epoch(
    data: BaseDataset,
    batching: Batching,
    ranks: Ranks,
    sampler: Iterable[int] | None,
    shuffle_seed: int | None,
    cursor: Cursor,
) -> str | None:
    """What all ranks must have in common for a training epoch, if anything."""
    if not has_process_group(ranks):
        return None
    where = f"epoch {cursor.epoch} from position {cursor.position}"
    if sampler is not None:
        return f"{where} of a sampler" if hasattr(sampler, "set_epoch") else None
    order = "no shuffle" if shuffle_seed is None else f"seed {shuffle_seed}"
    if layout := data.shard_layout():
        sharing = ranks_sharing_shards(ranks.world_size)
        order += f", {layout.window} shards at a time for {sharing} rank(s) on a machine"
    identity = f"data set {data.fingerprint.words} of {len(data)} samples"
    return f"{where}, {order}, {batching} and {identity}"
