"""The careful, slow way to read an image: for formats that DALI lacks, and files in doubt."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from dali_mix.errors import BadImageError, reason_for

MOST_PIXELS = 2**28
"""Above the 200 megapixels of the largest phone and medium-format sensors."""

# Video, scientific containers that Pillow only names, and PostScript, which is a program.
_NOT_STILL_IMAGES = {"BUFR", "EPS", "FLI", "GRIB", "HDF5", "MPEG", "WMF"}
_NEED_A_PLUGIN = {".heic", ".heif", ".jxl"}  # listed, so that they fail aloud without one
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = {turn for orientation, turn in _TURNS.items() if orientation >= 5}
# Their pixels take far more memory than their files, and their headers give the final size.
_COMPACT = {"AVIF", "HEIF", "WEBP"}
_limit_lock = threading.Lock()
os.register_at_fork(
    before=_limit_lock.acquire,
    after_in_parent=_limit_lock.release,
    after_in_child=_limit_lock.release,
)


def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _NOT_STILL_IMAGES]


@cache
def _extensions(registered: int) -> frozenset[str]:
    """Made anew once a plugin has been `registered`."""
    formats = {*_formats(), "MPO"}
    known = {suffix for suffix, name in Image.registered_extensions().items() if name in formats}
    return frozenset(known | _NEED_A_PLUGIN)


def has_image_extension(name: str) -> bool:
    if name.endswith((".jpg", ".JPEG", ".png")):  # spares most listings the import of every plugin
        return True
    Image.init()
    return name[name.rfind(".") :].lower() in _extensions(len(Image.EXTENSION))


@contextmanager
def _our_pixel_limit() -> Iterator[None]:
    # Pillow's own limit refuses real photographs, and can only be set for the whole process.
    with _limit_lock:
        theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MOST_PIXELS
        try:
            yield
        except Image.DecompressionBombError:
            raise ValueError(
                f"its header claims far more than the limit of {MOST_PIXELS:,} pixels"
            ) from None
        finally:
            Image.MAX_IMAGE_PIXELS = theirs


def _open(content: bytes, formats: list[str]) -> Image.Image:
    with _our_pixel_limit():
        image = Image.open(io.BytesIO(content), formats=formats)
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(
            f"its header claims {image.width}×{image.height} pixels, "
            f"past the limit of {MOST_PIXELS:,} pixels"
        )
    return image


def _load(content: bytes) -> Image.Image:
    image = _open(content, _formats())
    with _limit_lock:
        their_limit = Image.MAX_IMAGE_PIXELS or MOST_PIXELS
    # Some formats check the limit again as they decode.
    with _our_pixel_limit() if image.width * image.height > their_limit else nullcontext():
        image.load()
    return image


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata does not make the pixels bad
        return None


def size_if_compact(content: memoryview) -> tuple[int, int] | None:
    """The upright (height, width) of a WebP, AVIF or HEIC image, without decoding it."""
    if content[:4] != b"RIFF" and content[4:8] != b"ftyp":
        return None
    try:
        image = _open(content.tobytes(), [name for name in _formats() if name in _COMPACT])
    except Exception:  # `decode_carefully` gives the reason
        return None
    return image.size if _turn(image) in _SIDEWAYS else (image.height, image.width)


def as_ppm(image: Image.Image) -> tuple[bytes, int, int]:
    """The upright image in a form that costs DALI next to nothing, and its height and width."""
    image.load()
    deep = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
    if (turn := _turn(image)) is not None:
        image = image.transpose(turn)
    if deep:  # which Pillow would clip
        levels = np.asarray(image).astype(np.uint32)
        image = Image.fromarray(((levels + 128) // 257).astype(np.uint8))
    if image.mode == "P" and "transparency" in image.info:  # Pillow warns of the direct way
        image = image.convert("RGBA")
    pixels = (image if image.mode == "RGB" else image.convert("RGB")).tobytes()
    return f"P6\n{image.width} {image.height}\n255\n".encode() + pixels, image.height, image.width


def decode_carefully(content: bytes) -> tuple[bytes, int, int]:
    """As `as_ppm`, from a file's content. Raises `BadImageError` with the reason."""
    if not content:
        raise BadImageError("it is empty")
    try:
        return as_ppm(_load(content))
    except UnidentifiedImageError:
        raise BadImageError("it is not an image in a format that Pillow opens") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        raise BadImageError(reason_for(error)) from None
