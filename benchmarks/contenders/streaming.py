"""Loaders of remote shards: ours, WebDataset and LitData.

Each reads an endless stream of shards that it has never seen, and a turn takes the next batches.
The peers decode and crop in `DataLoader` workers, with the other suites' transforms.
"""

import io
import json
import os
import shutil
import tarfile
import tempfile
import urllib.request
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.io import ImageReadMode, decode_image

import dali_mix as dm
from benchmarks.contenders import ours, with_albumentations, with_torchvision
from benchmarks.contenders.common import Batches, TimmFinish, core_changes, finished
from benchmarks.data import Store, class_numbers
from benchmarks.declare import Settings, Setup
from benchmarks.slow_server import serve

LATENCY = 0.05
_DISTINCT_SHARDS, _STREAMED_SHARDS, _SHARDS_ON_DISK = 16, 4096, 64

Sample = tuple[bytes, int]


def write_tar(path: Path, samples: Iterable[Sample]) -> None:
    with tarfile.open(path, "w") as archive:
        for number, (image, label) in enumerate(samples):
            for extension, content in (("jpg", image), ("cls", b"%d" % label)):
                member = tarfile.TarInfo(f"{number:08}.{extension}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def publish_counts(folder: Path, shards: int, count: int) -> None:
    (folder / "sizes.json").write_text(json.dumps({f"{n:06}.tar": count for n in range(shards)}))


def _write_chunks(folder: Path, shards: list[list[Sample]]) -> None:
    """LitData's own form of the same shards."""
    from litdata.streaming.writer import BinaryWriter

    writer = BinaryWriter(str(folder), chunk_size=len(shards[0]))
    for number, sample in enumerate(sample for shard in shards for sample in shard):
        writer[number] = sample
    writer.done()
    writer.merge()
    index = json.loads((folder / "index.json").read_text())
    chunks = sorted(index["chunks"], key=lambda chunk: chunk["filename"])
    index["chunks"] = [
        chunks[n % len(chunks)] | {"filename": f"chunk-0-{n}.bin"} for n in range(_STREAMED_SHARDS)
    ]
    (folder / "index.json").write_text(json.dumps(index))


def shard_files(store: Store, setup: Setup) -> Path:
    def fill(folder: Path) -> None:
        count, photos = max(setup.images // _DISTINCT_SHARDS, 1), store.originals
        shards = [
            [(photos[n % len(photos)].read_bytes(), n % setup.classes) for n in numbers]
            for numbers in np.arange(_DISTINCT_SHARDS * count).reshape(-1, count).tolist()
        ]
        for number, samples in enumerate(shards):
            write_tar(folder / f"{number:06}.tar", samples)
        publish_counts(folder, _STREAMED_SHARDS, count)
        if find_spec("litdata"):
            os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
            _write_chunks(folder, shards)

    return store.made_once(f"remote-{setup.images}", fill)


def _disk_bytes(setup: Setup) -> int:
    return _SHARDS_ON_DISK * max(path.stat().st_size for path in setup.folder.glob("*.tar"))


def _in_turns(batches: Iterable[Any], setup: Setup) -> Batches:
    endless = iter(batches)
    return lambda: islice(endless, setup.steps)


def local(setup: Setup) -> Batches:
    """With as long an epoch."""
    shards = sorted(setup.folder.glob("*.tar"))
    data = dm.TarShards(shards * (_STREAMED_SHARDS // len(shards)), class_numbers(setup.classes))
    return _in_turns(ours.make_loader(data, setup), setup)


def remote(setup: Setup) -> Batches:
    data = dm.TarShards(
        f"{serve(setup.folder, LATENCY)}/{{000000..{_STREAMED_SHARDS - 1:06}}}.tar",
        class_numbers(setup.classes),
        download_folder=tempfile.mkdtemp(),
        max_download_bytes=_disk_bytes(setup),
    )
    return _in_turns(ours.make_loader(data, setup), setup)


def _transform(setup: Setup, library: str) -> Callable[[bytes], torch.Tensor]:
    if library == "albumentations":
        (_, cv2), crop = with_albumentations.libraries(), with_albumentations._transform(setup)
        return lambda jpeg: crop(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB))
    crop = with_torchvision._transform(setup)
    if library == "pillow":
        return lambda jpeg: crop(Image.open(io.BytesIO(jpeg)).convert("RGB"))
    return lambda jpeg: crop(
        decode_image(torch.frombuffer(bytearray(jpeg), dtype=torch.uint8), ImageReadMode.RGB)
    )


def _from_workers(loader_type: Any, dataset: Any, setup: Setup, workers: int | None) -> Batches:
    loader = loader_type(
        dataset,
        batch_size=setup.batch_size,
        num_workers=workers or setup.cores,
        pin_memory=setup.gpu,
    )
    return finished(_in_turns(loader, setup), TimmFinish(setup))


def webdataset(
    setup: Setup, library: str = "torchvision", workers: int | None = None, threads: int = 1
) -> Batches:
    import webdataset as wds

    torch.set_num_threads(threads)
    url, transform = serve(setup.folder, LATENCY), _transform(setup, library)
    dataset = (
        wds.WebDataset(f"{url}/{{000000..{_STREAMED_SHARDS - 1:06}}}.tar", shardshuffle=100)
        .shuffle(1000)
        .to_tuple("jpg", "cls")
        .map_tuple(transform, int)
    )
    return _from_workers(torch.utils.data.DataLoader, dataset, setup, workers)


def litdata(
    setup: Setup, library: str = "torchvision", workers: int | None = None, threads: int = 1
) -> Batches:
    """It has no HTTP client, and gets one through its own registry.

    Its cache keeps the default limit, since it stalls once one as small as ours is full.
    """
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming.downloader import Downloader, register_downloader
    from litdata.streaming.resolver import Dir

    class HttpDownloader(Downloader):
        def download_file(self, remote_filepath: str, local_filepath: str) -> None:
            if not os.path.exists(local_filepath):
                folder = os.path.dirname(local_filepath)
                with (
                    urllib.request.urlopen(remote_filepath) as answer,
                    tempfile.NamedTemporaryFile(dir=folder, delete=False) as file,
                ):
                    shutil.copyfileobj(answer, file, 1 << 20)
                os.replace(file.name, local_filepath)

    torch.set_num_threads(threads)
    register_downloader("http://", HttpDownloader, overwrite=True)
    transform = _transform(setup, library)
    dataset = StreamingDataset(
        Dir(url=serve(setup.folder, LATENCY)),
        cache_dir=tempfile.mkdtemp(),
        shuffle=True,
        transform=lambda sample: (transform(sample[0]), sample[1]),
    )
    return _from_workers(StreamingDataLoader, dataset, setup, workers)


def changes(setup: Setup) -> list[Settings]:
    """More workers than cores hide the latency."""
    library = {"library": "albumentations" if find_spec("albumentations") else "pillow"}
    more_workers = {"workers": 2 * setup.cores}
    return [library, more_workers, *core_changes(setup)]
