"""Damaged copies of test images, in the manner of CIFAR-10-C. AugMix has none of these ops."""

import io
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter

SEVERITIES = 5


def gaussian_noise(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    return image + rng.normal(0, 30 * strength, image.shape)


def impulse_noise(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    hit = rng.random(image.shape) < 0.08 * strength
    return np.where(hit, 255 * rng.integers(2, size=image.shape), image)


def gaussian_blur(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    return np.asarray(Image.fromarray(image).filter(ImageFilter.GaussianBlur(0.3 + 1.2 * strength)))


def motion_blur(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    return np.asarray(Image.fromarray(image).filter(ImageFilter.BoxBlur((4 * strength, 0))))


def jpeg(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=round(60 - 50 * strength))
    return np.asarray(Image.open(file))


def pixelation(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    picture = Image.fromarray(image)
    width, height = (round(side * (1 - 0.6 * strength)) for side in picture.size)
    small = picture.resize((width, height), Image.Resampling.BOX)
    return np.asarray(small.resize(picture.size, Image.Resampling.NEAREST))


def low_contrast(image: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    return image + 0.8 * strength * (image.mean(axis=(0, 1)) - image)


CORRUPTIONS: tuple[Callable[[np.ndarray, float, Generator], np.ndarray], ...] = (
    gaussian_noise,
    impulse_noise,
    gaussian_blur,
    motion_blur,
    jpeg,
    pixelation,
    low_contrast,
)


def corrupt(images: np.ndarray) -> np.ndarray:
    """Each image with one corruption at one severity, which are drawn alike in every call."""
    rng, corrupted = np.random.default_rng(0), np.empty_like(images)
    for index, image in enumerate(images):
        corruption = CORRUPTIONS[rng.integers(len(CORRUPTIONS))]
        strength = int(rng.integers(1, SEVERITIES + 1)) / SEVERITIES
        corrupted[index] = np.rint(corruption(image, strength, rng)).clip(0, 255)
    return corrupted
