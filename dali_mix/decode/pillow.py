"""The careful, slow way to read an image: for formats that DALI lacks, and files in doubt."""

import io
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext

import numpy as np
from PIL import Image, UnidentifiedImageError

from dali_mix.core import process
from dali_mix.data.deep import (
    UnknownRange,
    check_takes_value_range,
    correct_raw_modes,
    deep_file,
    loading_alters_values,
)
from dali_mix.data.formats import still_formats
from dali_mix.data.pixels import PixelOptions, Pixels, turn_of
from dali_mix.errors import BadImageError, reason_for

MAX_PIXELS = 2**28
"""Above the 200 megapixels of the largest phone and medium-format sensors."""
JPEG_START = b"\xff\xd8"
Size = tuple[int, int]
"""An upright (height, width)."""
_SMALL_PIXELS = 2**16  # a batch of these fits in one piece, and opening one twice would show
_HUGE_PIXELS = 2**24
_MAX_SIDE = 2**24  # Pillow counts a row's bits in an int, and reports an overflow as MemoryError
_DECODER_BYTES_PER_PIXEL = 12
# By kind: the first byte, each side's bits, the bits from width to height, and what to add to each.
_WEBP_SIZE_FIELDS = {b" ": (26, 14, 16, 0), b"L": (21, 14, 14, 1), b"X": (24, 24, 24, 1)}


@contextmanager
def _our_pixel_limit() -> Iterator[None]:
    try:
        with process.pillow_pixel_limit(MAX_PIXELS):
            yield
    except Image.DecompressionBombError:
        raise ValueError(
            f"its header claims far more than the limit of {MAX_PIXELS:,} pixels"
        ) from None


@contextmanager
def _blaming_the_file(content: bytes) -> Iterator[None]:
    if not content:
        raise BadImageError("it is empty")
    try:
        yield
    except UnidentifiedImageError:
        raise BadImageError("it is not an image in a format that Pillow opens") from None
    except UnknownRange:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        raise BadImageError(reason_for(error)) from None


@contextmanager
def _needing_memory_for(pixels: int) -> Iterator[None]:
    """Codecs report a failed allocation as broken data. This raises MemoryError if it was one."""
    try:
        yield
    except Exception:
        if pixels <= MAX_PIXELS:
            np.empty(pixels * _DECODER_BYTES_PER_PIXEL, np.uint8)
        raise


def _webp_pixels(content: bytes) -> int:
    """Zero for other formats. libwebp alone takes its memory when a file is opened."""
    if content[8:15] != b"WEBPVP8":
        return 0
    start, bits, stride, bias = _WEBP_SIZE_FIELDS.get(content[15:16], (0, 0, 0, 0))
    fields, mask = int.from_bytes(content[start : start + 6], "little"), (1 << bits) - 1
    return ((fields & mask) + bias) * ((fields >> stride & mask) + bias)


def _open(content: bytes) -> Image.Image:
    formats = still_formats()
    with _needing_memory_for(_webp_pixels(content)), _our_pixel_limit():
        image = Image.open(io.BytesIO(content), formats=formats)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(
            f"its header claims {image.width}×{image.height} pixels, "
            f"past the limit of {MAX_PIXELS:,} pixels"
        )
    if max(image.size) > _MAX_SIDE:
        raise ValueError(
            f"its header claims {image.width}×{image.height} pixels, "
            f"past the limit of {_MAX_SIDE:,} for a side"
        )
    correct_raw_modes(image)
    return image


def _load(image: Image.Image) -> Image.Image:
    pixels = image.width * image.height
    if image.format == "TIFF":
        process.silence_libtiff()
    with process.pillow_pixel_limit(MAX_PIXELS) as theirs:
        their_limit = theirs or MAX_PIXELS
    # Some formats check the limit again as they decode.
    with _needing_memory_for(pixels), _our_pixel_limit() if pixels > their_limit else nullcontext():
        image.load()
    return image


def _decode(content: bytes, image: Image.Image, options: PixelOptions) -> tuple[bytes, Size]:
    if exact := options.value_range is not None:
        check_takes_value_range(content)
    if loading_alters_values(image):
        image, deep = deep_file(content, lambda: _open(content), _load, exact)
        pixels = Pixels(deep or image, turn_of(image))
    else:
        pixels = Pixels.of(_load(image))
    return pixels.packed(options), pixels.size


def decode_carefully(content: bytes, options: PixelOptions) -> tuple[bytes, Size]:
    """`Pixels.packed` and the size. Raises `BadImageError` with the reason, or `UnknownRange`."""
    with _blaming_the_file(content):
        return _decode(content, _open(content), options)


def decode_if_small(
    content: bytes, options: PixelOptions, suspect: bool, one_huge_image: threading.Lock
) -> tuple[bytes | None, Size]:
    """As `decode_carefully`, but of a large image it gives only the size.

    A `suspect` one is tried at once, before the rest of its batch is decoded in vain. Threads that
    share `one_huge_image` take turns at huge ones.
    """
    with _blaming_the_file(content):
        image = _open(content)
        pixels = image.width * image.height
        # A JPEG stays as it is, for `survey` to hear what libjpeg says of it.
        if pixels <= _SMALL_PIXELS and not content.startswith(JPEG_START):
            return _decode(content, image, options)
        with one_huge_image if pixels > _HUGE_PIXELS else nullcontext(), closing(image):
            return None, _upright_size(_load(image) if suspect else image)


def raw_mode_of(image: Image.Image) -> str:
    """Pillow's name for how a file stores its pixels, which it forgets once they are loaded."""
    arguments = next((tile.args for tile in getattr(image, "tile", ())), "")
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def load_unconverted(content: bytes) -> tuple[Image.Image, str]:
    """The image, and its `raw_mode_of`. Raises `BadImageError`."""
    with _blaming_the_file(content):
        image = _open(content)
        raw_mode = raw_mode_of(image)
        return _load(image), raw_mode


def upright_size(content: bytes) -> Size:
    """Of any image, with as little decoding as its format allows. Raises `BadImageError`."""
    with _blaming_the_file(content):
        return _upright_size(_open(content))


def _upright_size(image: Image.Image) -> Size:
    if image.format == "PNG":  # whose orientation may follow its pixels
        _load(image)
    return Pixels(image, turn_of(image)).size
