"""How a data set that downloads by itself hears which samples a loader will ask for."""

from typing import Protocol

import numpy as np


class Prefetcher(Protocol):
    """One loader's. It may be called on the training thread, so it must not wait or raise."""

    @property
    def samples_ahead(self) -> int:
        """How many of this rank's samples before their turn it wants to hear of them."""

    def announce(self, indices: np.ndarray) -> None:
        """One step's samples, without the cached ones, in the order of the steps.

        Near an epoch's end, the next epoch's steps follow.
        """

    def cancel(self) -> None:
        """What was announced may never be asked for: the loop broke off, or the loader closed.

        More may be announced afterwards. A finalizer may call this, on any thread.
        """

    def close(self) -> None:
        """After `cancel`, once the loader has closed. A finalizer may call this too."""
