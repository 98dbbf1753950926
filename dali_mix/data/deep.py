"""Images with more than 8 bits, a sign or floats: their true values, and those as 0..255."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import ExifTags, Image

_MAX_16_BITS = 65535
_LOW_BITS = 14  # sensors write 10, 12 or 14 bits into 16, and seldom say so
_SIGNED, _WHITE_IS_ZERO, _PLANAR = 2, 0, 2  # values of TIFF tags
_JPEG2000_START, _JPEG2000_DEPTH_AT = b"\xff\x4f\xff\x51", 42
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_COLOR_RAW_MODES = {  # "R" is the first of separate planes
    f"{bands};16{order}" for bands in ("RGB", "RGBA", "RGBX", "R") for order in "BLN"
}
_GREY_ALPHA_RAW_MODE = "LA;16B"
_HEIF_DEPTH = re.compile(rb"pixi\0{4}[\1-\4]([\1-\x10])")  # after the version and channel count


class UnknownRange(ValueError):
    """Nothing in an image says which of its values are black and white."""


@dataclass(frozen=True)
class DeepImage:
    """Pixel values as their source holds them."""

    values: np.ndarray
    """(H, W, 1) or (H, W, 3)."""
    maximum: int | None
    """The top of the range from 0 that the source declares."""
    alpha: np.ndarray | None = None
    """uint8 (H, W)."""
    inverted: bool = False
    """Whether low values are white."""

    @classmethod
    def of_array(cls, values: np.ndarray, transparent: Any = None) -> Self:
        """From (H, W, C). An even C ends in alpha, and needs uint16."""
        if values.dtype.kind != "u" or values.itemsize != 2:
            return cls(values, None)
        if values.shape[2] % 2 == 0:
            return cls(values[..., :-1], _MAX_16_BITS, _levels(values[..., -1], 0, _MAX_16_BITS))
        if transparent is None:
            return cls(values, _MAX_16_BITS)
        return cls(values, _MAX_16_BITS, (values != transparent).any(axis=2) * np.uint8(255))

    @property
    def size(self) -> tuple[int, int]:
        """(width, height), as in Pillow."""
        return self.values.shape[1], self.values.shape[0]

    def to_8_bits(self, value_range: tuple[float, float] | None) -> Image.Image:
        levels = _levels(self.values, *(value_range or self._evident_range()))
        levels = 255 - levels if self.inverted else levels
        image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
        if self.alpha is not None:
            image.putalpha(Image.fromarray(self.alpha))
        return image

    def _evident_range(self) -> tuple[float, float]:
        values = self.values
        if self.maximum is None:
            low, high = (end.reduce(values, axis=None) for end in (np.fmin, np.fmax))
            raise UnknownRange(
                f"its {values.dtype.name} values, here from {low:g} to {high:g}, have no evident "
                f"range. Pass value_range=(low, high): the values that stand for black and white. "
                f"If a transform of your data set made them, remove it: the loader does that work"
            )
        # 8-bit levels that were scaled up show their range, however dark they are.
        if self.maximum == _MAX_16_BITS and _is_dark(high := values.max()) and (values % 257).any():
            raise UnknownRange(
                f"it uses only the low {int(high).bit_length()} of its 16 bits, and would be dark. "
                f"Pass the data's range, such as value_range=(0, 4095) for 12 bits, or "
                f"value_range=(0, {_MAX_16_BITS}) if it is meant to be dark"
            )
        return 0, self.maximum


def _is_dark(highest: int) -> bool:
    return highest < 1 << _LOW_BITS


def _levels(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Values past the range are clipped, and NaN counts as `low`."""
    scaled: np.ndarray = values.astype(np.float32 if values.itemsize <= 2 else np.float64)
    np.fmin(np.fmax(scaled, low, out=scaled), high, out=scaled)
    scaled -= low
    scaled *= 255 / (high - low)
    return np.rint(scaled, out=scaled).astype(np.uint8)


def _tiff_tag(image: Image.Image, tag: int) -> Any:
    value = getattr(image, "tag_v2", {}).get(tag)
    return value[0] if isinstance(value, tuple) else value


def deep_image(image: Image.Image) -> DeepImage | None:
    """The values of a loaded image, unless they are 8-bit levels already."""
    bits = _tiff_tag(image, ExifTags.Base.BitsPerSample)
    signed = _tiff_tag(image, ExifTags.Base.SampleFormat) == _SIGNED
    if not (image.mode.startswith(("I", "F")) or (image.mode == "L" and signed)):
        return None
    values = np.asarray(image)[..., None]
    # Pillow's modes have no signed bytes and no unsigned 32 bits.
    if image.mode == "L":
        values = values.view(np.int8)
    elif image.mode == "I" and bits == 32 and not signed:
        values = values.view(np.uint32)
    elif image.mode == "I" and image.format == "PPM":  # which Pillow has scaled to 16 bits
        values = values.astype(np.uint16)
    deep = DeepImage.of_array(values, image.info.get("transparency"))
    inverted = _tiff_tag(image, ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    maximum = (1 << bits) - 1 if bits and deep.maximum else deep.maximum
    return DeepImage(values, maximum, deep.alpha, inverted)


def _decoder_arguments(tile: Any) -> tuple[Any, ...]:
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)


def _change_raw_modes(image: Any, change: Callable[[str], str]) -> None:
    tiles = [(tile, _decoder_arguments(tile)) for tile in image.tile]
    image.tile = [tile._replace(args=(change(own[0]), *own[1:])) for tile, own in tiles]


def correct_raw_modes(image: Any) -> None:
    """Before a TIFF is loaded. Pillow 11 unpacks two kinds of deep values as noise."""
    if image.format != "TIFF" or not image.tile:
        return
    if image.tile[0].codec_name == "libtiff":  # which gives the machine's byte order
        _change_raw_modes(image, lambda mode: re.sub(r"(?<=;16|;32)B(?=[SF]$)", "N", mode))
    elif _tiff_tag(image, ExifTags.Base.BitsPerSample) == 16:
        depth = ";16B" if image.tag_v2.prefix == b"MM" else ";16L"
        _change_raw_modes(image, lambda mode: mode + depth * (mode in ("R", "G", "B", "A")))


def check_takes_value_range(content: bytes) -> None:
    """The decoders of AVIF and HEIC scale deep values before we see them."""
    if content[4:8] == b"ftyp" and (depth := _HEIF_DEPTH.search(content)) and ord(depth[1]) > 8:
        raise UnknownRange(
            f"Pillow scales its {ord(depth[1])} bits itself, so value_range cannot be applied. "
            f"Leave value_range out, or convert the file to a 16-bit PNG or TIFF"
        )


def loading_alters_values(image: Image.Image) -> bool:
    """Whether an image is not loaded yet, and has deep values that Pillow would cut or scale."""
    if not (tiles := getattr(image, "tile", None)):
        return False
    arguments = _decoder_arguments(tiles[0])
    if image.format == "PPM":
        return tiles[0].codec_name != "raw" and len(arguments) == 2 and arguments[1] > 255
    if image.format == "JPEG2000":
        return True  # or may have: in colour, only the codestream gives the depth
    deep = arguments[0] in (*_COLOR_RAW_MODES, _GREY_ALPHA_RAW_MODE)
    return deep and image.format in ("PNG", "TIFF")


def deep_file(
    content: bytes,
    open_image: Callable[[], Any],
    load: Callable[[Any], Image.Image],
    exact: bool,
) -> tuple[Image.Image, DeepImage | None]:
    """For a file of which `loading_alters_values`: its image, and its true values.

    Unless they must be `exact`, the values are None where Pillow's high bytes will do.
    """
    image = open_image()
    tile = image.tile[0]
    if image.format == "PPM":
        return image, _netpbm(content, image)
    if image.format == "JPEG2000":
        return image, _jpeg2000(content, load(image))

    def unpacked(image: Any, raw_mode: Callable[[str], str]) -> np.ndarray:
        _change_raw_modes(image, raw_mode)
        return np.asarray(load(image))

    if _decoder_arguments(tile)[0] == _GREY_ALPHA_RAW_MODE:  # its four bytes fit one 8-bit pixel
        return image, DeepImage.of_array(unpacked(image, lambda _: "RGBA").view(">u2"))
    high, transparent = np.asarray(load(image)), image.info.get("transparency")
    if not exact and transparent is None and not _is_dark(int(high[..., :3].max()) << 8):
        return image, None
    if tile.codec_name != "raw" and _tiff_tag(image, ExifTags.Base.PlanarConfiguration) == _PLANAR:
        raise UnknownRange(
            "Pillow reads only the high bytes of its compressed 16-bit planes, so value_range "
            "cannot be applied. Save it uncompressed, or with interleaved channels"
        )
    # Pillow keeps the high byte of each value: in the other byte order, that is the low one.
    low = unpacked(open_image(), lambda raw_mode: raw_mode[:-1] + _OTHER_ORDER[raw_mode[-1]])
    return image, DeepImage.of_array(high.astype(np.uint16) << 8 | low, transparent)


def _netpbm(content: bytes, image: Any) -> DeepImage:
    (tile,) = image.tile
    shape = image.height, image.width, len(image.getbands())
    count = int(np.prod(shape))
    values: np.ndarray
    if tile.codec_name == "ppm_plain":
        values = np.array(list(map(int, content[tile.offset :].split()[:count])), np.uint16)
    else:
        values = np.frombuffer(
            content, ">u2", min(count, (len(content) - tile.offset) // 2), tile.offset
        )
    if len(values) < count:
        raise OSError("image file is truncated")
    return DeepImage(values.reshape(shape), tile.args[1])


def _jpeg2000(content: bytes, image: Image.Image) -> DeepImage | None:
    depth = content[content.index(_JPEG2000_START) + _JPEG2000_DEPTH_AT]
    signed, bits = depth >> 7, (depth & 127) + 1
    if image.mode != "I;16":
        if bits > 8:
            raise OSError(
                f"Pillow cuts this JPEG 2000's {bits} bits to 8, and turns white into black as it "
                f"does so. Convert it to a 16-bit PNG or TIFF"
            )
        return None
    # Pillow has made the values positive, and shifted them to the top of 16 bits.
    loaded = np.asarray(image)[..., None]
    values = loaded >> 16 - bits if bits <= 16 else loaded.astype(np.int64) << bits - 16
    if signed:
        return DeepImage(values.astype(np.int32) - (1 << bits - 1), None)
    return DeepImage(values, (1 << bits) - 1)
