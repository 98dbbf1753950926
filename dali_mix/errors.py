"""The error for images that cannot be loaded."""

from collections.abc import Mapping


class BadImageError(OSError, ValueError):
    """An image is empty, cut short, too large, unreadable, gone, or not an image at all."""


class BadSamples(Exception):
    """Tells the loader which samples failed, so that it can name or replace them."""

    def __init__(self, reasons: Mapping[int, str]) -> None:
        super().__init__(reasons)
        self.reasons = dict(reasons)
        """By index in the data set."""
