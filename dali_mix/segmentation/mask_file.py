"""A mask's pixels as class ids: never scaled, blended, or taken for colours unless asked."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor

from dali_mix.core import checks
from dali_mix.core.ragged import equal_runs
from dali_mix.data.pixels import turn_of
from dali_mix.decode.pillow import load_unconverted, raw_mode_of
from dali_mix.errors import BadImageError, reason_for

_MAX_ID = 2**31 - 1
# Pillow stretches grey levels of fewer than 8 bits to 0..255, by these factors.
_STRETCHES = {"L;2": 85, "L;4": 17}
_LOSSY = ("JPEG", "MPO")


def _id(name: str, value: Any) -> int:
    return checks.integer(name, value, -_MAX_ID, _MAX_ID)


def _is_color(key: Any) -> bool:
    return isinstance(key, tuple | str)


def _packed_color(key: Any) -> int:
    levels = ImageColor.getrgb(key) if isinstance(key, str) else key
    if len(levels) != 3:
        raise ValueError(f"expected each colour in mapping to be red, green and blue, got {key!r}")
    red, green, blue = (checks.integer(f"each level of {key!r}", n, 0, 255) for n in levels)
    return red | green << 8 | blue << 16


def _packed(colors: np.ndarray) -> np.ndarray:
    red, green, blue = (colors[..., channel].astype(np.int32) for channel in range(3))
    return np.asarray(red | green << 8 | blue << 16)


def _narrow(ids: np.ndarray) -> np.ndarray:
    """As uint8 where that holds them, or else as int32."""
    if ids.dtype == np.uint8:
        return ids
    if ids.dtype.kind not in "biuf" or (ids.dtype.kind == "f" and (np.floor(ids) != ids).any()):
        raise ValueError(f"expected whole numbers as class ids, got other {ids.dtype} values")
    low, high = ids.min(), ids.max()
    if float(low) < -_MAX_ID or float(high) > _MAX_ID:
        raise ValueError(f"expected class ids that fit in int32, got some from {low} to {high}")
    return ids.astype(np.uint8 if low >= 0 and high <= 255 else np.int32)


class MaskReader:
    """Raises OSError for a damaged mask, and ValueError for one whose ids are ambiguous."""

    def __init__(self, mapping: Mapping[Any, int] | None, default: int | None) -> None:
        if not (mapping is None or (isinstance(mapping, Mapping) and mapping)):
            raise ValueError(
                f"expected mapping to be a dict from ids or colours to class ids, "
                f"got {mapping!r:.80}"
            )
        if mapping is None and default is not None:
            raise ValueError("expected default= only with mapping=, for what that does not list")
        mapping, self._default = mapping or {}, default
        self.maps, self._by_color = bool(mapping), any(map(_is_color, mapping))
        if self._by_color and not all(map(_is_color, mapping)):
            raise ValueError("expected mapping to have either ids or colours as keys, got both")
        read_key = _packed_color if self._by_color else lambda key: _id("each key of mapping", key)
        pairs = sorted((read_key(k), _id(f"mapping[{k!r}]", v)) for k, v in mapping.items())
        self._keys = np.array([key for key, _ in pairs], np.int64)
        if len(set(self._keys)) < len(pairs):
            raise ValueError("expected each colour once in mapping, got one in two spellings")
        self._ids = _narrow(np.array([*(id_ for _, id_ in pairs), _id("default", default or 0)]))
        self.identity = self._keys.tobytes() + self._ids.tobytes()

    def __call__(self, mask: Any) -> np.ndarray:
        """(H, W) uint8 or int32, from a path, a file's content, a PIL image or an array."""
        try:
            return self._read(mask)
        except OSError as error:
            raise BadImageError(f"its mask cannot be read: {reason_for(error)}") from None

    def _read(self, mask: Any) -> np.ndarray:
        if isinstance(mask, str | os.PathLike):
            mask = Path(mask).read_bytes()
        if isinstance(mask, bytes):
            return self._from_image(*load_unconverted(mask))
        if isinstance(mask, Image.Image):
            return self._from_image(mask, raw_mode_of(mask))
        return self._from_array(np.asarray(mask.cpu() if isinstance(mask, torch.Tensor) else mask))

    def _from_image(self, image: Image.Image, raw_mode: str) -> np.ndarray:
        if image.format in _LOSSY:
            raise ValueError("expected a lossless mask such as a PNG, got a JPEG, which alters ids")
        if getattr(image, "n_frames", 1) > 1:
            raise BadImageError("it has several pages or frames")
        if (turn := turn_of(image)) is not None:
            image = image.transpose(turn)
        if self._by_color and image.mode == "P":
            palette, colors = np.zeros(256 * 3, np.uint8), image.getpalette() or []
            palette[: len(colors)] = colors
            return self._mapped(np.asarray(image), _packed(palette.reshape(256, 3)))
        if self._by_color and image.mode in ("1", "L"):
            return self._from_array(np.asarray(image.convert("RGB")))
        if image.mode == "1":
            return self._from_array(np.asarray(image.convert("L")) & 1)
        if len(image.getbands()) > 1 and (
            image.mode not in ("RGB", "RGBA", "LA") or "16" in raw_mode
        ):
            raise ValueError(
                f"expected a palette, grey or 8-bit RGB mask, got {raw_mode or image.mode}"
            )
        pixels, stretch = np.asarray(image), _STRETCHES.get(raw_mode[:3])
        return self._from_array(pixels // stretch if stretch else pixels)

    def _from_array(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.ndim == 3 and pixels.shape[0] == 1 and pixels.shape[2] > 4:
            pixels = pixels[0]
        if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] < 5)):
            raise ValueError(f"expected a mask of shape (H, W) or (H, W, 3), got {pixels.shape}")
        if pixels.ndim == 3 and pixels.shape[2] in (2, 4):
            pixels, alpha = pixels[..., :-1], pixels[..., -1]
            if np.ptp(alpha) and (pixels[alpha != alpha.max()].any() or not pixels.any()):
                raise ValueError("expected a mask's classes in its values, got some in its alpha")
        if self._by_color:
            if pixels.shape[2:] != (3,) or _narrow(pixels).dtype != np.uint8:
                raise ValueError("expected a mask of 8-bit colours, as in mapping, got one of ids")
            return self._mapped(_packed(pixels))
        if pixels.ndim == 3:
            if (colored := pixels[..., 1:] != pixels[..., :1]).any():
                color = tuple(pixels[colored.any(axis=2)][0].tolist())
                raise ValueError(
                    f"expected a mask of class ids, got colours such as {color}; give each "
                    f"colour's class, as in mapping={{(0, 0, 0): 0, {color}: 1}}"
                )
            pixels = pixels[..., 0]
        pixels = np.ascontiguousarray(_narrow(pixels))
        if not self.maps:
            return pixels
        return self._mapped(pixels, np.arange(256) if pixels.dtype == np.uint8 else None)

    def _mapped(self, pixels: np.ndarray, palette: np.ndarray | None = None) -> np.ndarray:
        """With a `palette`, the pixels are places in it."""
        # Masks are mostly long runs of one value, so each run is looked up once.
        values, lengths = equal_runs(pixels)
        values = values if palette is None else palette[values]
        places = self._keys.searchsorted(values)
        unlisted = self._keys.take(places, mode="clip") != values
        if self._default is None and unlisted.any():
            value = int(values[unlisted.argmax()])
            found = tuple(value.to_bytes(3, "little")) if self._by_color else value
            raise ValueError(
                f"expected a mask with only values that mapping lists, got {found}; "
                f"default= gives all others one id"
            )
        places[unlisted] = len(self._keys)
        return self._ids[places].repeat(lengths).reshape(pixels.shape)
