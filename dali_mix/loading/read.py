"""Reads files and their upright sizes in DALI's threads, and finds the ones that need care."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dali_mix.data.base import Encoded
from dali_mix.errors import BadImageError, BadSamples
from dali_mix.loading.graph import Graph, GraphError
from dali_mix.loading.pillow import JPEG_END, MOST_PIXELS, PNG_END, read_carefully

_JPEG_START, _PNG_START = b"\xff\xd8\xff", b"\x89PNG"


@dataclass(frozen=True)
class Files:
    """Images that DALI can decode."""

    indices: np.ndarray
    contents: Any
    """A DALI batch, or a list of uint8 arrays."""
    sizes: np.ndarray


def _define(from_paths: bool, fn: Any, types: Any) -> tuple[Any, ...]:
    contents = fn.external_source(name="images", no_copy=not from_paths)
    if from_paths:
        # A mapped file that shrinks kills the process, and mapping is slow on network drives.
        paths = contents[: fn.external_source(name="lengths")]
        contents = fn.io.file.read(paths, dont_use_mmap=True)
    shapes = fn.peek_image_shape(contents, image_type=types.ANY_DATA)
    ends = fn.cat(contents[: len(_PNG_START)], contents[-len(PNG_END) :])
    return (shapes, ends, contents) if from_paths else (shapes, ends)


def _framed_by(ends: np.ndarray, start: bytes, end: bytes) -> np.ndarray:
    marks = np.concatenate([ends[:, : len(start)], ends[:, -len(end) :]], axis=1)
    return np.asarray((marks == np.frombuffer(start + end, np.uint8)).all(axis=1))


class Reader:
    def __init__(self, batch_size: int, threads: int) -> None:
        self._threads = threads
        self._from_paths = Graph(partial(_define, True), batch_size, threads)
        self._from_bytes = Graph(partial(_define, False), batch_size, threads)

    def read(self, indices: np.ndarray, images: Sequence[Encoded]) -> Files:
        """Raises `BadSamples` for the images that cannot be loaded."""
        try:
            shapes, ends, contents = self._peek(images)
        except GraphError:
            return self._with_pillow(indices, images, decode=False)
        # A cut file lacks its end marker, and a region may well decode without what is missing.
        # CMYK is left to Pillow too, since GPU decoders do not all convert it alike.
        jpeg = _framed_by(ends, _JPEG_START, JPEG_END) & (shapes[:, 2] <= 3)
        pixels = shapes[:, 0] * shapes[:, 1].astype(np.float64)
        sound = (
            (jpeg | _framed_by(ends, _PNG_START, PNG_END)) & (pixels > 0) & (pixels <= MOST_PIXELS)
        )
        sizes = shapes[:, :2].copy()
        if len(doubtful := np.flatnonzero(~sound)):
            contents = [np.asarray(content) for content in contents]
            suspects = [contents[place].tobytes() for place in doubtful]
            mended = self._with_pillow(indices[doubtful], suspects, decode=False)
            sizes[doubtful] = mended.sizes
            for place, content in zip(doubtful, mended.contents, strict=True):
                contents[place] = content
        return Files(indices, contents, sizes)

    def decode_with_pillow(self, files: Files) -> Files:
        """After DALI's decoder failed: find the bad images, and leave it nothing to fail on."""
        images = [np.asarray(content).tobytes() for content in files.contents]
        decoded = self._with_pillow(files.indices, images, decode=True)
        if (changed := (decoded.sizes != files.sizes).any(axis=1)).any():
            reason = "its header gives two different sizes"
            raise BadSamples(dict.fromkeys(files.indices[changed].tolist(), reason))
        return decoded

    def _peek(self, images: Sequence[Any]) -> tuple[np.ndarray, np.ndarray, Any]:
        kinds = set(map(type, images))
        if kinds == {str}:
            paths = np.array([path.encode("utf-8", "surrogateescape") for path in images])
            shapes, ends, contents = self._from_paths.run(
                images=paths.view(np.uint8).reshape(len(paths), -1),
                lengths=np.strings.str_len(paths),
            )
        elif kinds == {bytes}:
            contents = [np.frombuffer(image, np.uint8) for image in images]
            shapes, ends = self._from_bytes.run(images=contents)
        else:
            raise GraphError("a graph takes paths or bytes, not both")
        if not ends.is_dense_tensor() and len(set(ends.shape())) > 1:
            raise GraphError("a file is shorter than its markers")
        return shapes.as_array(), ends.as_array(), contents

    def _with_pillow(self, indices: np.ndarray, images: Sequence[Encoded], decode: bool) -> Files:
        def attempt(image: Encoded) -> tuple[bytes, int, int] | str:
            try:
                return read_carefully(image, decode)
            except BadImageError as error:
                return str(error)

        with ThreadPoolExecutor(self._threads) as pool:
            results = list(pool.map(attempt, images))
        if bad := {int(indices[i]): why for i, why in enumerate(results) if isinstance(why, str)}:
            raise BadSamples(bad)
        good = [result for result in results if not isinstance(result, str)]
        contents = [np.frombuffer(content, np.uint8) for content, _, _ in good]
        return Files(indices, contents, np.array([size for _, *size in good]))
