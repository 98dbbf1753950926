"""Gives a batch's pixels from files and from the cache, a piece of the batch at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dali_mix.core.samples import Samples
from dali_mix.data.base import BaseDataset
from dali_mix.decode.decoding import Decoding
from dali_mix.decode.image_store import ImageStore
from dali_mix.decode.jpeg_form import cut_to, encode
from dali_mix.decode.pieces import PieceLimit
from dali_mix.decode.read import Files, Reader
from dali_mix.decode.settings import Decoder
from dali_mix.decode.shared_store import SharedStore
from dali_mix.decode.source import Source, WholeImages
from dali_mix.errors import BadSamples
from dali_mix.methods.windows import whole, windows_over
from dali_mix.render.backends import Backend
from dali_mix.render.gather import gather_into
from dali_mix.render.images import Images, byte_counts
from dali_mix.render.resampling import ALL, Opened, Places
from dali_mix.render.transfer import to_host
from dali_mix.tables import Filter


class FileSource(Source):
    """Reads and decodes encoded images, unless the cache has them."""

    def __init__(
        self,
        backend: Backend,
        data: BaseDataset,
        store: ImageStore | None,
        settings: Decoder,
        reader: Reader,
        batch_size: int,
        channels: int,
    ) -> None:
        super().__init__(backend, data)
        self.store, self.settings, self.channels, self._reader = store, settings, channels, reader
        threads = settings.pipeline_threads()
        self.limit = PieceLimit.of(backend.device, threads)
        self.decoding = Decoding(reader, settings, batch_size, threads, backend, channels)

    def open(self, indices: np.ndarray, fields: Sequence[str]) -> tuple[Samples, Opened]:
        store, files = self.store, None
        sizes, samples = self.supply.take(indices, fields)
        fresh = sizes[:, 0] == 0
        if store and samples.stated_sizes is not None:
            store.check_sizes(indices[~fresh])
        if fresh.any():
            files = self._reader.read(indices[fresh], samples.images)
            self.data.check_sizes(files.indices, files.sizes)
            if store:
                sizes[fresh] = store.settings.shrunk(files.sizes)
                if (kept := store.recognize(files)).any():
                    fresh = fresh.copy()
                    fresh[fresh.nonzero()[0][kept]] = False
                    files = None if kept.all() else files.at(np.flatnonzero(~kept))
            else:
                sizes = files.sizes
        if isinstance(store, SharedStore) and store.settings.quality:
            jpegs = self._as_jpegs(store, indices, sizes, fresh, files)
            everyone = np.ones(len(indices), bool)
            return samples, _OpenedJpegs(self, None, indices, sizes, everyone, jpegs)
        if store and not files and not store.across_bus and samples.boxes is None:
            return samples, WholeImages(self.backend, store.whole(indices))
        return samples, _OpenedFiles(self, store, indices, sizes, fresh, files)

    def _as_jpegs(
        self,
        store: SharedStore,
        indices: np.ndarray,
        sizes: np.ndarray,
        fresh: np.ndarray,
        files: Files | None,
    ) -> Files:
        """Fresh images are encoded too, kept or not, so that no batch depends on what is kept."""
        contents, bad = store.contents(indices), dict[int, str]()
        for piece in self.limit.split(byte_counts(files.sizes, self.channels)) if files else ():
            assert files
            places = fresh.nonzero()[0][piece]
            try:
                with self.stopwatch("decode"):
                    jpegs = self._encode_and_keep(store, files.at(piece), sizes[places])
            except BadSamples as failure:
                bad |= failure.reasons
                continue
            finally:
                self.settle()
            for place, jpeg in zip(places.tolist(), jpegs, strict=True):
                contents[place] = jpeg
        if bad:
            raise BadSamples(dict(sorted(bad.items())))
        return Files(indices, contents, sizes, np.zeros(len(indices), bool))

    def _encode_and_keep(
        self, store: SharedStore, files: Files, sizes: np.ndarray
    ) -> list[np.ndarray]:
        assert store.settings.quality
        pixels = to_host(self.backend, self.shrunk(files, whole(files.sizes), sizes))
        cuttable = not self.backend.gpu  # there the host's time counts, and not the decoder's
        jpegs = encode(pixels, store.settings.quality, cuttable, self.settings.pipeline_threads())
        store.put_contents(files.indices, jpegs, sizes, files.sizes)
        return jpegs

    def shrunk(self, files: Files, boxes: np.ndarray, sizes: np.ndarray) -> Images:
        """Each image's box or, where `sizes` is not its own, the whole of it at that size."""
        images = self.decoding.regions(files, boxes)
        if not (large := (sizes != files.sizes).any(axis=1)).any():
            return images
        small = Images.empty(self.backend, sizes[large], self.channels)
        windows = windows_over(boxes[large, :2], files.sizes[large], small.sizes)
        windows["filter"] = Filter.BICUBIC
        gather_into(self.backend, images[large], windows, small)
        return images.updated(large, small)

    def settle(self) -> None:
        super().settle()
        self.decoding.in_use.clear()


class _OpenedFiles(Opened):
    takes_boxes = True

    def __init__(
        self,
        source: FileSource,
        store: ImageStore | None,
        indices: np.ndarray,
        sizes: np.ndarray,
        fresh: np.ndarray,
        files: Files | None,
    ) -> None:
        """`files` are those of the `fresh` images. The `store` has the others' pixels."""
        self._store = store
        self.backend, self.channels, self.sizes = source.backend, source.channels, sizes
        self._source, self._indices, self._fresh, self._files = source, indices, fresh, files

    @property
    def resize(self) -> Any:
        by_dali = self._source.settings.resize == "dali" and not self._store
        return self._resize if by_dali else None

    def _resize(self, places: Places, windows: np.ndarray, size: tuple[int, int]) -> torch.Tensor:
        return self._source.decoding.windows(self._files_at(places), windows, size)

    def _files_at(self, places: Places) -> Files:
        assert self._files
        if isinstance(places, slice):
            return self._files
        return self._files.at((self._fresh.cumsum() - 1)[places[self._fresh[places]]])

    def split(self, boxes: np.ndarray, order: np.ndarray | None) -> Sequence[Places]:
        source, files, fresh = self._source, self._files, self._fresh
        lengths = byte_counts(boxes[:, 2:] - boxes[:, :2], self.channels)
        # Cached images are copied only to cross the bus, or for a blend.
        if order is None and not (self._store and self._store.across_bus):
            lengths *= fresh
        if files:
            in_full = files.compact | bool(self._store or not source.settings.regions)
            if in_full.any():
                full = byte_counts(files.sizes, self.channels)
                lengths[fresh] = np.where(in_full, full, lengths[fresh])
        pieces = source.limit.split(lengths, order)
        return pieces if len(pieces) > 1 else [ALL]

    def decode(self, places: Places, boxes: np.ndarray) -> tuple[Images, np.ndarray]:
        store, boxes = self._store, boxes[places]
        if not store:
            return self._source.decoding.around(self._files_at(places), boxes)
        indices, fresh = self._indices[places], self._fresh[places]
        if not fresh.any():
            return store.get(indices, boxes)
        images, corners = Images.missing(len(boxes), self.channels), np.zeros_like(boxes[:, :2])
        if not fresh.all():
            kept, corners[~fresh] = store.get(indices[~fresh], boxes[~fresh])
            images = images.updated(~fresh, kept)
        decoded, corners[fresh] = self._decode_and_keep(store, self._files_at(places), boxes[fresh])
        return images.updated(fresh, decoded), corners

    def _decode_and_keep(
        self, store: ImageStore, files: Files, boxes: np.ndarray
    ) -> tuple[Images, np.ndarray]:
        sizes = store.settings.shrunk(files.sizes)
        kept, large = store.reserve(files.indices, sizes), (sizes != files.sizes).any(axis=1)
        boxes = np.where((kept | large)[:, None], whole(files.sizes), boxes)
        images = self._source.shrunk(files, boxes, sizes)
        if kept.any():
            store.put(files.indices[kept], images[kept], files.sizes[kept])
        return images, boxes[:, :2]

    def release(self) -> None:
        self._source.settle()


class _OpenedJpegs(_OpenedFiles):
    """Files that the cache has encoded."""

    def decode(self, places: Places, boxes: np.ndarray) -> tuple[Images, np.ndarray]:
        if self.backend.gpu:
            return super().decode(places, boxes)
        files, within = cut_to(self._files_at(places), boxes := boxes[places])
        images, corners = self._source.decoding.around(files, within)
        return images, corners + boxes[:, :2] - within[:, :2]
