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


def reason_for(error: Exception) -> str:
    """Why an image failed, without its path, which the message around it gives."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def printable(text: str) -> str:
    """With escapes for what would break a line, steer a terminal or fail to encode."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
