"""Made-up JPEGs that cost about as much to decode as ImageNet's.

ImageNet's training files average 110 KB and 0.20 megapixels. About three quarters have 4:4:4
chroma, a fifth 4:2:0, and one in fifty is grey.
"""

from pathlib import Path

import numpy as np
from PIL import Image

_SIZES = (  # (width, height)
    *[(500, 375)] * 9,
    *[(500, 333)] * 4,
    *[(375, 500)] * 2,
    (333, 500),
    (500, 400),
    (200, 150),
    (320, 240),
    (400, 300),
    (640, 480),
    (800, 600),
    (500, 500),
    (900, 600),
)
_FULL_CHROMA, _HALF_CHROMA = 0, 2
_DETAIL = {64: 40, 16: 20, 4: 12, 2: 7, 1: 3.5}  # grey levels of noise, by its grain in pixels


def _texture(rng: np.random.Generator, size: tuple[int, int]) -> np.ndarray:
    """Noise whose power falls with frequency, as a photograph's does, with less of it in colour."""
    brightness = np.zeros(size[::-1], np.float32)
    for grain, strength in _DETAIL.items():
        noise = rng.standard_normal((size[1] // grain + 1, size[0] // grain + 1), np.float32)
        brightness += strength * np.asarray(Image.fromarray(noise).resize(size))
    colour = rng.integers(96, 160, (size[1] // 12, size[0] // 12, 3), np.uint8)
    pixels = np.asarray(Image.fromarray(colour).resize(size)) + brightness[..., None]
    return pixels.clip(0, 255).astype(np.uint8)


def imagenet_like(folder: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for number in range(count):
        image = Image.fromarray(_texture(rng, _SIZES[number % len(_SIZES)]))
        if number % 50 == 49:
            image = image.convert("L")
        quality, chroma = (85, _HALF_CHROMA) if number % 9 in (3, 7) else (96, _FULL_CHROMA)
        image.save(folder / f"{number}.jpg", quality=quality, subsampling=chroma)
