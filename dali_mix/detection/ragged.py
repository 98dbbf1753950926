"""Lists of different lengths, one for each sample, kept in one flat array."""

import numpy as np

from dali_mix.methods.base import as_bytes


def runs(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places in each run of a flat array, and the number of the run that each came from."""
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return np.arange(len(owners)) + (starts - np.cumsum(lengths) + lengths)[owners], owners


def slots(owners: np.ndarray) -> np.ndarray:
    """Each entry's place among those of its owner. `owners` is sorted."""
    return np.arange(len(owners)) - owners.searchsorted(owners)


def as_table(entries: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """Records as a table with a row for each of `count` owners, padded with zeros."""
    places = slots(owners)
    table = np.zeros((count, int(places.max(initial=0)) + 1), entries.dtype)
    size = entries.dtype.itemsize
    as_bytes(table).reshape(count, -1, size)[owners, places] = as_bytes(entries).reshape(-1, size)
    return table
