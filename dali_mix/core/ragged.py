"""Lists of different lengths, one for each sample, kept in one flat array."""

import numpy as np


def runs(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places in each run of a flat array, and the number of the run that each came from."""
    owners = np.arange(len(lengths)).repeat(lengths)
    return np.arange(len(owners)) + (starts - lengths.cumsum() + lengths)[owners], owners


def places_of(owners: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places in the sorted `owners` of each of `wanted`, and which of `wanted` each is for."""
    starts = owners.searchsorted(wanted)
    return runs(starts, owners.searchsorted(wanted, "right") - starts)


def slots(owners: np.ndarray) -> np.ndarray:
    """Each entry's place among those of its owner. `owners` is sorted."""
    return np.arange(len(owners)) - owners.searchsorted(owners)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each run starts, and then where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths.cumsum()
    return offsets


def equal_runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value and the length of each run of equal entries, row after row."""
    flat = values.ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    return flat[starts], np.diff(starts, append=len(flat))
