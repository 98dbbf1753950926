"""Fill the disk cache for a data set, list what is stored, or clear it."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from dali_mix.cli.data_options import DataSource, add_data_arguments, pixel_arguments
from dali_mix.data.array import ImageArray
from dali_mix.data.base import BaseDataset
from dali_mix.data.shard_folder import ShardFolder
from dali_mix.decode.cache import Cache
from dali_mix.decode.settings import Decoder
from dali_mix.decode.store_folder import StoreInfo, stores_folder, stores_in
from dali_mix.detection import DetectionDataset, DetectionLoader
from dali_mix.engine.base_loader import BaseLoader
from dali_mix.errors import printable
from dali_mix.loader import Loader
from dali_mix.methods.crops import CenterCrop
from dali_mix.segmentation.data import SegmentationDataset
from dali_mix.segmentation.loader import SegmentationLoader

_ABOUT = """\
With DATA it fills the cache, and the exit status is 1 unless every image is then
cached. A loader finds that store if it has the same settings and kind of device.

Without DATA it lists each store's id, size, images, source and settings, and the
downloaded shards under the id "shards"."""
_BATCH_SIZE = 64
_SETTINGS = ("short_side", "quality", "budget", "channels", "value_range", "background", "device")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser, required=False)
    parser.epilog = _ABOUT
    parser.add_argument("--folder", help="default: $DALI_MIX_CACHE, or ~/.cache/dali_mix")
    parser.add_argument(
        "--clear", nargs="*", metavar="ID", help="remove the stores with these ids, or else all"
    )
    add = parser.add_argument_group("filling; give the same values as the loader gets").add_argument
    add("--short-side", type=int, metavar="PIXELS", help="shrink larger images to this")
    add("--quality", type=int, help="keep JPEGs of this quality, in place of pixels")
    add("--budget", type=float, metavar="BYTES", help="the most to take, such as 200e9")
    add("--channels", type=int, choices=(1, 3))
    add("--device", help="where to decode; default: the GPU, if there is one")
    add("--eval", action="store_true", help="decode as a GPU's evaluation loader does")
    add("--threads", type=int, help="default: one for each core")


def _id(store: StoreInfo) -> str:
    return store.path.name.removeprefix("images-")[:8]


def _line(store: StoreInfo) -> str:
    about = dict(store.about)
    data, version = about.pop("data", "unknown data"), about.pop("format", "unknown")
    count = f"format {version}" if store.images is None else f"{store.images:,} images"
    settings = ", ".join(f"{name}={value}" for name, value in about.items() if value is not None)
    return printable(f"{_id(store)}  {store.bytes / 1e6:10,.1f} MB  {count}  {data}  {settings}")


def _loader(data: BaseDataset, options: dict[str, Any]) -> BaseLoader[Any, Any]:
    if isinstance(data, ImageArray):
        raise ValueError("expected data with images to decode, got an ImageArray")
    if isinstance(data, DetectionDataset):
        return DetectionLoader(data, _BATCH_SIZE, size=8, **options)
    if isinstance(data, SegmentationDataset):
        ignored = data.ignore_index
        return SegmentationLoader(data, _BATCH_SIZE, size=8, ignore_index=ignored, **options)
    return Loader(data, _BATCH_SIZE, crop=CenterCrop(8), **options)


def _fill(arguments: argparse.Namespace) -> int:
    settings = arguments.budget, arguments.short_side, arguments.folder, arguments.quality
    options: dict[str, Any] = {
        "train": False,
        "cache": Cache("disk", *settings),
        "decoder": Decoder(smooth_chroma=arguments.eval),
        "channels": arguments.channels,
        "device": arguments.device,
        "num_threads": arguments.threads,
        "on_error": "skip",
        "rank": 0,
        "world_size": 1,
        **pixel_arguments(arguments),
    }
    data = DataSource(arguments).open()
    loader = _loader(data, options)
    with loader, tqdm(total=len(data), unit="image", desc="Caching") as progress:
        for images, _ in loader:
            progress.update(len(images))
        stats, bad = loader.stats(), len(loader.skipped)
    count, size = stats["cached_images"], stats["cache_bytes"] / 1e6
    print(f"{count:,} of {len(data):,} images are cached; their store takes {size:,.1f} MB")
    if bad:
        print(f"{bad:,} cannot be loaded; `dali-mix check` says why", file=sys.stderr)
    if lacking := len(data) - count - bad:
        print(f"{lacking:,} found no room, or changed meanwhile", file=sys.stderr)
    return int(count < len(data))


def _stored(folder: str | None) -> dict[str, tuple[str, Callable[[], None]]]:
    """By id: a line about it, and what removes it."""
    found = {_id(store): (_line(store), store.remove) for store in stores_in(stores_folder(folder))}
    if used := (shards := ShardFolder(folder, None)).used_bytes():
        found["shards"] = f"shards    {used / 1e6:10,.1f} MB  downloaded", shards.clear
    return found


def run(arguments: argparse.Namespace) -> int:
    if arguments.data:
        if arguments.clear is not None:
            raise ValueError("expected DATA to fill the cache or --clear, got both")
        return _fill(arguments)
    if given := [name for name in _SETTINGS if getattr(arguments, name) is not None]:
        raise ValueError(f"expected DATA with --{given[0].replace('_', '-')}, got none")
    stored = _stored(arguments.folder)
    if unknown := set(arguments.clear or ()) - set(stored):
        raise ValueError(f"expected ids that `dali-mix cache` lists, got {printable(min(unknown))}")
    for line, remove in map(stored.__getitem__, dict.fromkeys(arguments.clear or stored)):
        if arguments.clear is not None:
            remove()
        print(line if arguments.clear is None else f"removed {line}")
    if not stored:
        folder = printable(str(stores_folder(arguments.folder)))
        print(f"No images are cached in {folder}", file=sys.stderr)
    return 0
