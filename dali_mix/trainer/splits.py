"""Training and validation splits."""

import os
from pathlib import Path

import numpy as np

from dali_mix.data.splits import shuffled_by_class


def find_splits(folder: str | os.PathLike[str]) -> tuple[Path, Path | None]:
    """`folder`'s train/ and its val/ or test/, or else the folder itself and None."""
    found = {path.name.lower(): path for path in Path(folder).glob("*") if path.is_dir()}
    if "train" not in found:
        return Path(folder), None
    held_out = [found.pop(name) for name in ("val", "valid", "validation", "test") if name in found]
    if not held_out and any(name[0] not in "._" for name in found.keys() - {"train"}):
        if any(path.is_dir() and path.name[0] not in "._" for path in found["train"].iterdir()):
            raise ValueError(
                f"expected val/ or test/ beside {found['train']}, got other folders, which may or "
                f"may not be classes: pass {found['train']} itself if it holds the classes"
            )
        return Path(folder), None  # "train" is a class, as among vehicles
    return found["train"], held_out[0] if held_out else None


def require_splits(folder: str | os.PathLike[str]) -> tuple[Path, Path]:
    """`folder`'s train/ and its val/ or test/, which must both exist."""
    train, held_out = find_splits(folder)
    if held_out is None:
        raise ValueError(f"expected train/ and val/ or test/ in {folder}")
    return train, held_out


def hold_out(labels: np.ndarray, share: float, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The indices that are kept, and those of a random `share` of each class.

    A class of two or more samples is on both sides. Both lists interleave the classes, so that
    any prefix of either is stratified too.
    """
    order, places, counts = shuffled_by_class(labels, seed)
    held = places < np.minimum(np.maximum(np.rint(counts * share), 1), counts - 1).repeat(counts)
    if not held.any():
        raise ValueError("expected a class of 2 or more images to hold some out from, got none")
    in_turns = np.argsort((places + 0.5) / counts.repeat(counts), kind="stable")
    order, held = order[in_turns], held[in_turns]
    return order[~held], order[held]
