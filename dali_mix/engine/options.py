"""The arguments that all loaders share, and their checks."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, ClassVar, Literal, Protocol, Self, TypedDict

import torch

from dali_mix.core import checks
from dali_mix.data.base import BaseDataset
from dali_mix.decode.cache import Cache
from dali_mix.decode.settings import Decoder
from dali_mix.methods.crops import MAX_SIDE
from dali_mix.render.renderer import Renderer

Sizes = Iterable[int | tuple[int, int]]


class Preset(Protocol):
    """A frozen dataclass of the settings that make a kind of loader what it is."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def renderer(self, data: Any) -> Renderer:
        """Raises unless the settings are sound."""

    def updated(self, data: Any, **changes: Any) -> Self: ...


class LoaderOptions(TypedDict, total=False):
    """The keyword arguments of `BaseLoader`, which every loader passes on."""

    fields: Sequence[str] | None
    channels: Literal[1, 3] | None
    value_range: tuple[float, float] | None
    background: int | tuple[int, int, int] | None
    shuffle: bool | None
    drop_last: bool | None
    sampler: Iterable[int] | None
    repeats: int
    sizes: Sizes | None
    seed: int | None
    device: torch.device | str | int | None
    num_threads: int | None
    decoder: Decoder | None
    cache: Literal["gpu", "ram", "disk"] | Cache | None
    on_error: Literal["raise", "skip"]
    rank: int | None
    world_size: int | None


def checked_sizes(sizes: Sizes | None, renderer: Renderer) -> tuple[tuple[int, int], ...]:
    if sizes is None:
        return ()
    if not isinstance(sizes, Iterable) or not (listed := list(islice(sizes, MAX_SIDE + 1))):
        raise ValueError(f"expected sizes to be a list, such as [480, 512, 544], got {sizes!r}")
    checks.integer("the number of sizes", len(listed), 1, MAX_SIDE)
    if len(shapes := {view.resize.shape for view in renderer.views}) > 1:
        raise ValueError(f"expected views of one size with sizes=, got {sorted(shapes)}")
    return tuple(checks.integer_pair("each of sizes", size, 1, MAX_SIDE) for size in listed)


def checked_fields(
    names: Sequence[str] | None, data: BaseDataset, drawn: Sequence[str]
) -> tuple[str, ...] | None:
    if names is None:
        return None
    if isinstance(names, str | Mapping) or not isinstance(names, Iterable):
        raise ValueError(
            f'expected a loader\'s fields to be a list of names, such as ["index"] (columns go to '
            f"the data set), got {names!r:.80}"
        )
    names = tuple(names)
    for name in names:
        checks.one_of("each field", name, [*data.field_names, *drawn])
    data.check_fields([name for name in names if name not in drawn])
    return tuple(dict.fromkeys(names))
