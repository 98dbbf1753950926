"""The settings of a cache of decoded images."""

import os
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from dali_mix.core import checks
from dali_mix.order.machine import memory_share, ranks_on_machine
from dali_mix.render.backends import Backend, GpuBackend

_DEFAULT_SHARE = 0.25
_GPU_HEADROOM = 0.15


@dataclass(frozen=True)
class Cache:
    """Settings for a loader's `cache=`; "gpu", "ram" and "disk" are short for `Cache(where)`.

    A batch is the same whether or not its images were cached yet. Without `short_side` and
    `quality`, the pixels are those of no cache on the CPU; a GPU then uses another resizer, which
    the tests hold to 1 grey level on average. An `ImageArray` needs no cache, and is kept on the
    GPU if it fits the budget, unless `where` is "ram" or "disk".

    **Changed images.** "gpu" and "ram" keep an image for the loader's life. An image from the disk
    or from another rank is first compared with its source:

    | data | an image is the same while | a disk cache checks |
    |---|---|---|
    | folders, lists, local tar shards | its file keeps its path, inode, size and times | each use |
    | Parquet, remote shards | its shard keeps its place, size and version, such as an ETag | once |
    | your own data set, Hugging Face, URLs without a version | its content does | one read |

    An image that changes during a run is decoded each time, and the next run stores it again.
    Another version of DALI or Pillow outdates all images. Their space is freed when a run opens a
    store that nobody else has open. Images of removed files stay until the store is cleared.

    **Your own data set** is not called for a cached sample: up to 512 MiB of labels and fields are
    kept in memory. It is read again when its attributes change between epochs, as with
    `data.epoch = 3`. A sample that then has another image bypasses the cache, with a warning.
    After a change elsewhere, such as in a database, call `loader.close()`. PIL images and arrays
    are stored by their place in the data set, so another split stores them again.

    **In memory**, ranks share a memfd, which takes no room in `/dev/shm` and ends with the last of
    them. They find it through `/proc`, so they need one user and one container. `top` shows all of
    it for each rank; `Pss` in `/proc/PID/smaps_rollup` is a rank's share. On a GPU it is
    page-locked, if the driver allows, so that the host copies no crop.

    **On disk** there is a store for each source (the folder, or the class of your data set) and
    each combination of `channels`, `value_range`, `background`, `short_side`, `quality` and
    decoder: the CPU's, or a GPU's in training or in evaluation. It is a folder `images-<hash>` with
    mode 700, which holds `about.json` (the settings and the format's version, 1), `images`, and an
    `index` with 64 bytes and an XXH3 checksum for each image. It holds no labels. Stores of another
    format are never read, but can be listed and cleared. A folder that cannot be written is an
    `OSError`. If a job is suspended while it writes, the others wait 10 s, warn, and go on without
    storing. A store may be cleared during a run, and its space is free once that ends. One run adds
    at most 8 TiB.

    Args:
        where: "gpu" for each rank's own GPU, "ram" for one copy that a machine's ranks share, or
            "disk" for one that other jobs and later runs share too.
        budget: the most bytes to take, for all who share the cache. Nothing is evicted. The
            default is a quarter of the GPU's memory, a quarter of the host's (within a container's
            limit), or the disk. A default cache also stops growing when under 15% of the GPU is
            free, or under both 10% and 16 GiB of the disk.
        short_side: shrink larger images to this, cached or not, so that more of them fit.
        folder: where a disk cache lies. By default `$DALI_MIX_CACHE`, or `~/.cache/dali_mix`.
        quality: keep 4:2:0 JPEGs of this quality, from 1 to 100, in place of pixels. It changes
            every image, cached or not. For "disk" and "ram". For a CPU they have restart markers,
            so that only a crop's blocks are decoded, which makes them up to a tenth larger.
    """

    where: Literal["gpu", "ram", "disk"] = "gpu"
    budget: int | None = None
    short_side: int | None = None
    folder: str | os.PathLike[str] | None = None
    quality: int | None = None

    def __post_init__(self) -> None:
        checks.one_of("cache", self.where, ("gpu", "ram", "disk"))
        if self.budget is not None:
            checks.number("budget", self.budget, 0)
        if self.short_side is not None:
            object.__setattr__(self, "short_side", checks.integer("short_side", self.short_side, 1))
        if self.quality is not None:
            object.__setattr__(self, "quality", checks.integer("quality", self.quality, 1, 100))
            if self.where == "gpu":
                raise ValueError('expected quality= with a "disk" or "ram" cache, got "gpu"')
        if self.folder is not None:
            if not isinstance(self.folder, str | os.PathLike) or not os.fspath(self.folder):
                raise ValueError(f"expected folder to be a path, got {self.folder!r}")
            if self.where != "disk":
                raise ValueError(f'expected folder= with a "disk" cache, got "{self.where}"')

    def is_shared(self, world_size: int) -> bool:
        """Whether the images are kept where other processes can find them."""
        return self.where == "disk" or (
            self.where == "ram" and (world_size > 1 or bool(self.quality))
        )

    def check_device(self, device: torch.device) -> None:
        if self.where == "gpu" and device.type != "cuda":
            raise ValueError(
                f'expected a CUDA device with cache="gpu", got {device}; use cache="ram"'
            )

    def bytes_allowed(self, backend: Backend) -> int:
        if self.budget is not None:
            return int(self.budget)
        whole = memory_share() * ranks_on_machine()
        if self.where == "gpu" and isinstance(backend, GpuBackend):
            _, whole = backend.free_and_total_memory()
        return int(whole * _DEFAULT_SHARE)

    def has_room(self, backend: Backend, size: int) -> bool:
        """Whether taking `size` more bytes leaves the model its memory."""
        if self.where == "ram" or self.budget is not None or not isinstance(backend, GpuBackend):
            return True
        free, total = backend.free_and_total_memory()
        return free - size >= total * _GPU_HEADROOM

    def shrunk(self, sizes: np.ndarray) -> np.ndarray:
        if self.short_side is None:
            return sizes
        short = sizes.min(axis=1, keepdims=True)
        return np.where(short > self.short_side, sizes * self.short_side // short, sizes)
