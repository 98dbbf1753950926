"""The JPEGs of a cache with a `quality`, and cutting one down to a crop without decoding it.

A CPU's decoder must read all the blocks before and beside a crop. With a restart marker after each
block (JPEG's "MCU"), the crop's blocks make a file of their own, which decodes in 3/4 of the time.
Such a file is followed by 32-bit numbers: where each block starts, where the last one ends, where
the image's height stands, and a block's side in pixels. Any other is followed by two zeros.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from PIL import Image

from dali_mix.core.private_files import memory_file
from dali_mix.decode.read import Files

_MAX_JPEG_SIDE = 65_500
_FRAME, _SCAN, _END = 0xC0, 0xDA, 0xD9
_RESTARTS = bytes(range(0xD0, 0xD8))  # they must come in this order
_NUMBER = np.dtype("<u4")


def _block_table(content: bytes, side: int) -> np.ndarray:
    start, segments = 2, {}
    while _SCAN not in segments:
        segments[content[start + 1]] = start
        start += 2 + int.from_bytes(content[start + 2 : start + 4])
    scan = np.frombuffer(content, np.uint8, offset=start)
    ends = np.flatnonzero((scan[:-1] == 0xFF) & (scan[1:] != 0)) + start + 2
    return np.concatenate([[start], ends, [segments[_FRAME] + 5, side]]).astype(_NUMBER)


def _encode(quality: int, cuttable: bool, pixels: np.ndarray) -> np.ndarray:
    grey, fits = pixels.shape[2] == 1, max(pixels.shape) <= _MAX_JPEG_SIDE
    image = Image.fromarray(pixels[..., 0] if grey else pixels)
    # Pillow lets go of the GIL only while it encodes into a real file.
    with memory_file("dali_mix-jpeg") as file:
        if fits:  # it samples chroma 4:2:0
            image.save(file, "JPEG", quality=quality, restart_marker_blocks=int(cuttable))
        else:
            image.save(file, "TIFF")
        file.seek(0)
        content = file.read()
    table = np.zeros(2, _NUMBER)
    if cuttable and fits:
        table = _block_table(content, 8 if grey else 16)
    return np.frombuffer(content + table.tobytes(), np.uint8)


def encode(
    images: Sequence[np.ndarray], quality: int, cuttable: bool, threads: int
) -> list[np.ndarray]:
    """What is stored for each (H, W, C) image."""
    with ThreadPoolExecutor(threads, "dali_mix") as pool:
        return list(pool.map(partial(_encode, quality, cuttable), images))


def _cut(stored: np.ndarray, size: list[int], box: list[int]) -> tuple[np.ndarray, list[int]]:
    """A file that holds the box, and the part of the image that it shows."""
    (height, width), (top, left, bottom, right) = size, box
    height_at, side = stored[-8:].view(_NUMBER).tolist()
    if not side:
        return stored, [0, 0, height, width]
    rows, columns = -(-height // side), -(-width // side)
    # Chroma is smoothed across a pixel's neighbours, unless an image is very narrow.
    top, left = max(top - 1, 0) // side, max(min(left - 1, width - side), 0) // side
    bottom, right = min(bottom // side + 1, rows), min(right // side + 1, columns)
    table = stored[-4 * (rows * columns + 3) : -8].view(_NUMBER)
    starts = table[:-1].reshape(rows, columns)[top:bottom, left:right]
    ends = table[1:].reshape(rows, columns)[top:bottom, left:right]
    source, header = stored.data, int(table[0])
    runs = map(slice, starts[:, 0].tolist(), ends[:, -1].tolist())
    joined = bytearray().join([source[:header], *map(source.__getitem__, runs)])
    shown = [top * side, left * side, min(bottom * side, height), min(right * side, width)]
    new_size = (shown[2] - shown[0]) << 16 | (shown[3] - shown[1])
    joined[height_at : height_at + 4] = new_size.to_bytes(4)
    file = np.frombuffer(joined, np.uint8)
    codes = (ends - starts).cumsum(dtype=np.intp)
    file[header - 1 :][codes] = np.frombuffer(
        _RESTARTS * (len(codes) // 8 + 1), np.uint8, len(codes)
    )
    joined[-1] = _END
    return file, shown


def cut_to(files: Files, boxes: np.ndarray) -> tuple[Files, np.ndarray]:
    """Smaller files that hold the same pixels in their boxes, and those boxes within them."""
    cuts = map(_cut, files.contents, files.sizes.tolist(), boxes.tolist())
    contents, parts = zip(*cuts, strict=True)
    corners, ends = np.hsplit(np.array(parts), 2)
    smaller = Files(files.indices, list(contents), ends - corners, files.compact)
    return smaller, boxes - np.tile(corners, 2)
