"""The careful, slow way to read an image: for formats that DALI lacks, and files in doubt."""

import io
import threading
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from dali_mix.errors import BadImageError

MOST_PIXELS = 2**28
"""Above the 200 megapixels of the largest phone and medium-format sensors."""
JPEG_END, PNG_END = b"\xff\xd9", b"IEND\xaeB`\x82"

# Video, scientific containers that Pillow only names, and PostScript, which is a program.
_NOT_STILL_IMAGES = {"BUFR", "EPS", "FLI", "GRIB", "HDF5", "MPEG", "WMF"}
_NEED_A_PLUGIN = {".heic", ".heif", ".jxl"}  # listed, so that they fail aloud without one
_ORIENTATION_TAG, _SIDEWAYS = 0x0112, (5, 6, 7, 8)
_opening = threading.Lock()


def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _NOT_STILL_IMAGES]


@cache
def image_extensions() -> frozenset[str]:
    formats = {*_formats(), "MPO"}
    known = {suffix for suffix, name in Image.registered_extensions().items() if name in formats}
    return frozenset(known | _NEED_A_PLUGIN)


def _open(stream: io.BytesIO) -> Image.Image:
    # Pillow's own limit refuses real photographs, and can only be set for the whole process.
    with _opening:
        theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MOST_PIXELS
        try:
            image = Image.open(stream, formats=_formats())
        except Image.DecompressionBombError:
            raise ValueError(
                f"its header claims far more than the limit of {MOST_PIXELS:,} pixels"
            ) from None
        finally:
            Image.MAX_IMAGE_PIXELS = theirs
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(
            f"its header claims {image.width}×{image.height} pixels, "
            f"past the limit of {MOST_PIXELS:,} pixels"
        )
    return image


def as_ppm(image: Image.Image) -> tuple[bytes, int, int]:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip
        image = Image.fromarray((np.asarray(image) / 257 + 0.5).clip(0, 255).astype(np.uint8))
    image.info.pop("transparency", None)
    header = f"P6\n{image.width} {image.height}\n255\n".encode()
    return header + image.convert("RGB").tobytes(), image.height, image.width


def read_carefully(image: str | bytes, decode: bool = False) -> tuple[bytes, int, int]:
    """Bytes that DALI decodes to the upright image, and its height and width.

    A whole JPEG is returned as it is, unless `decode` is set. Raises `BadImageError` with the
    reason.
    """
    try:
        content = Path(image).read_bytes() if isinstance(image, str) else image
        if not content:
            raise ValueError("it is empty")
        stream = io.BytesIO(content)
        opened = _open(stream)
        plain_jpeg = opened.format in ("JPEG", "MPO") and opened.mode in ("L", "RGB")
        # The stream now stands past the header, whose thumbnail has an end marker of its own.
        if decode or not plain_jpeg or content.find(JPEG_END, stream.tell()) < 0:
            return as_ppm(opened)
        if opened.getexif().get(_ORIENTATION_TAG) in _SIDEWAYS:
            return content, opened.width, opened.height
        return content, opened.height, opened.width
    except UnidentifiedImageError:
        raise BadImageError("it is not an image in a format that Pillow opens") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        raise BadImageError(getattr(error, "strerror", None) or str(error)) from None
