"""The DALI graphs that decode: a region of each image, resized and flipped if asked."""

from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from dali_mix.decode.graph import Graph, GraphError
from dali_mix.decode.read import Files, Reader
from dali_mix.decode.settings import Decoder
from dali_mix.errors import BadSamples
from dali_mix.render.backends import Backend
from dali_mix.render.backends.base import Borrowed
from dali_mix.render.copy import copy
from dali_mix.render.images import Images, byte_counts, empty_batch
from dali_mix.tables import Filter

CHANNELS = 3
_MAX_SINGLE_FALLBACKS = 2  # each costs a decode of the batch, so after them Pillow takes it all
_COLUMNS_WORTH_A_COPY = 128
"""DALI's CPU decoder copies each row that is not whole, just after libjpeg has written it past the
processor's cache. That takes longer than decoding this many more pixels."""


def define_graph(
    settings: Decoder,
    gpu: bool,
    resizes: bool,
    fn: Any,
    types: Any,
    channels: int = CHANNELS,
) -> tuple[Any]:
    contents = fn.external_source(name="contents", no_copy=True)
    region = fn.external_source(name="corners"), fn.external_source(name="extents")
    in_pixels = {"axes": [0, 1], "normalized_anchor": False, "normalized_shape": False}
    options = settings.operator_options(gpu) | {
        "output_type": types.GRAY if channels == 1 else types.RGB
    }
    if settings.regions:
        images = fn.decoders.image_slice(contents, *region, **in_pixels, **options)
    else:
        images = fn.slice(fn.decoders.image(contents, **options), *region, **in_pixels)
    if resizes:
        filters = fn.external_source(name="filters")  # ours are numbered as DALI's are
        images = fn.resize(
            images,
            size=fn.external_source(name="sizes"),
            roi_start=fn.external_source(name="starts"),
            roi_end=fn.external_source(name="ends"),
            interp_type=fn.reinterpret(filters, dtype=types.DALIDataType.INTERP_TYPE),
            antialias=True,
        )
    return (images,)


def _blank_batch(count: int, resizes: bool) -> dict[str, Any]:
    """Inputs of `define_graph` that cost next to nothing.

    nvImageCodec applies `hardware_share` to the length of a decoder's first batch, and gives the
    JPEG engines at most that many images of any later one. So the first must be a full one.
    """
    file = np.frombuffer(bytearray(b"P6\n16 16\n255\n" + bytes(16 * 16 * 3)), np.uint8)
    corners, extents = np.zeros((count, 2), np.int32), np.full((count, 2), 16, np.int32)
    inputs = {"contents": [file] * count, "corners": corners, "extents": extents}
    if resizes:
        starts, ends = corners.astype(np.float32), extents.astype(np.float32)
        filters = np.full(count, Filter.BILINEAR, np.int32)
        inputs |= {"starts": starts, "ends": ends, "sizes": ends, "filters": filters}
    return inputs


def _confirmed(
    suspects: BadSamples, graph: Graph, files: Files, inputs: dict[str, np.ndarray]
) -> BadSamples:
    """Retry each file alone in DALI, so that its result does not depend on its batch."""
    if len(suspects.reasons) == 1:
        return suspects
    reasons = {}
    for place, index in enumerate(files.indices.tolist()):
        if index in suspects.reasons:
            own = {name: values[place : place + 1] for name, values in inputs.items()}
            try:
                graph.run(contents=[files.contents[place]], **own)
            except GraphError:
                reasons[index] = suspects.reasons[index]
    return BadSamples(reasons) if reasons else suspects


class Decoding:
    """One worker's decoder. Files that DALI fails on go to Pillow."""

    def __init__(
        self,
        reader: Reader,
        settings: Decoder,
        batch_size: int,
        threads: int,
        backend: Backend,
        channels: int = CHANNELS,
    ) -> None:
        self._reader, self._backend, self._channels = reader, backend, channels
        define = partial(define_graph, settings, backend.gpu, channels=channels)

        def graph(resizes: bool) -> Graph:
            uses_engines = backend.gpu and settings.hardware_share
            blank = _blank_batch(batch_size, resizes) if uses_engines else None
            return Graph(partial(define, resizes), batch_size, threads, backend.device, blank)

        self._cropping, self._resizing = graph(False), graph(True)
        self.in_use: list[object] = []
        """Buffers that work in flight may still read. Clear it once that work has run."""

    def regions(self, files: Files, boxes: np.ndarray) -> Images:
        """The (top, left, bottom, right) part of each image, left in DALI's buffers."""
        return self._images(self._run(self._cropping, files, boxes), boxes[:, 2:] - boxes[:, :2])

    def around(self, files: Files, boxes: np.ndarray) -> tuple[Images, np.ndarray]:
        """Regions that hold the boxes, and their corners in the whole images."""
        if not self._backend.gpu:
            widths, boxes = files.sizes[:, 1], boxes.copy()
            nearly_whole = widths - boxes[:, 3] + boxes[:, 1] <= _COLUMNS_WORTH_A_COPY
            boxes[nearly_whole, 1], boxes[nearly_whole, 3] = 0, widths[nearly_whole]
        return self.regions(files, boxes), boxes[:, :2]

    def windows(self, files: Files, windows: np.ndarray, size: tuple[int, int]) -> torch.Tensor:
        """A channels-last batch of `windows` that lie inside their images."""
        starts, sizes = windows["origin"].copy(), np.full((len(windows), 2), size, np.float32)
        ends = starts + windows["scale"] * sizes
        flipped = windows["flip"] != 0  # DALI mirrors a region whose start lies past its end
        starts[flipped, 1], ends[flipped, 1] = ends[flipped, 1], starts[flipped, 1]
        inputs = {
            "starts": starts,
            "ends": ends,
            "sizes": sizes,
            "filters": windows["filter"].copy(),
        }
        batch = self._run(self._resizing, files, windows["box"], **inputs)
        shape = [len(windows), *size, self._channels]
        if batch.is_dense_tensor() and (tensor := batch.as_tensor()).shape() == shape:
            # By address: dropping a DLPack view would make DALI synchronise the whole device.
            memory = Borrowed(tensor.data_ptr(), shape, np.dtype(np.uint8), batch)
            return self._backend.borrow(memory).permute(0, 3, 1, 2)
        result = empty_batch(self._backend, len(windows), self._channels, size)
        copy(self._backend, self._images(batch, sizes.astype(np.int64)), Images.of(result))
        return result

    def _images(self, batch: Any, sizes: np.ndarray) -> Images:
        count = len(sizes)
        shapes = np.fromiter(chain.from_iterable(batch.shape()), np.int64, 3 * count).reshape(-1, 3)
        if (shapes[:, :2] != sizes).any() or (shapes[:, 2] != self._channels).any():
            raise GraphError("DALI decoded an image to another size than the one asked for")
        addresses = np.array([batch[place].data_ptr() for place in range(count)])
        return Images(addresses, byte_counts(sizes, self._channels), sizes, self._channels, batch)

    def _run(self, graph: Graph, files: Files, boxes: np.ndarray, **inputs: np.ndarray) -> Any:
        inputs["corners"] = boxes[:, :2].astype(np.int32, order="C")
        inputs["extents"] = (boxes[:, 2:] - boxes[:, :2]).astype(np.int32, order="C")
        files = self._reader.unpack(files)
        for attempt in range(_MAX_SINGLE_FALLBACKS + 2):
            self.in_use.append(files)
            try:
                (batch,) = graph.run(contents=files.contents, **inputs)
                break
            except GraphError as error:
                if attempt > _MAX_SINGLE_FALLBACKS:
                    raise GraphError(
                        f"DALI fails even on images that Pillow has decoded for it, so no file is "
                        f"at fault. Memory may have run out; else run `dali-mix doctor`. "
                        f"DALI said: {error}"
                    ) from None
                every = attempt == _MAX_SINGLE_FALLBACKS
                try:
                    files = self._reader.decode_with_pillow(files, error, every)
                except BadSamples as suspects:
                    raise _confirmed(suspects, graph, files, inputs) from None
        self.in_use.append(batch)
        return batch
