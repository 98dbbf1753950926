"""Runs a chain of pixel ops on each image."""

import numpy as np

from dali_mix.apply.images import Images
from dali_mix.runtime import Backend
from dali_mix.runtime.source import Kernel, struct

_CHAIN = struct("pixel_ops.cu", "Chain")


def run_ops(backend: Backend, images: Images, ops: np.ndarray, results: Images) -> None:
    """Write each image, after its row of `ops`, to its result.

    Take `results` from `Images.empty` or `empty_batch`, which leave room to read past the end.
    """
    spares = Images.empty(backend, images.sizes, images.channels)
    chains = np.empty(len(images), _CHAIN)
    chains["source"], chains["size"] = images.addresses, images.sizes
    chains["result"], chains["spare"] = results.addresses, spares.addresses
    backend.launch(
        Kernel("pixel_ops", block=512, defines=(("CHANNELS", images.channels),)),
        len(chains),
        int(images.bytes.sum()) * (ops.shape[1] + 1),
        chains=chains,
        ops=ops,
        depth=ops.shape[1],
        planar=images.planar,
    )
