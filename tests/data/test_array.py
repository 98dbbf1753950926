import numpy as np
import pytest
import torch

import dali_mix as dm


def test_every_layout_gives_the_same_pixels(rng):
    color = rng.integers(256, size=(4, 5, 6, 3), dtype=np.uint8)
    grey = color[..., :1]
    for pixels in (color, grey):
        planar = torch.from_numpy(pixels).permute(0, 3, 1, 2)
        for given in (pixels, planar, list(pixels)):
            np.testing.assert_array_equal(dm.ImageArray(given).pixels, pixels)
    np.testing.assert_array_equal(dm.ImageArray(grey[..., 0]).pixels, grey)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 4, 4, 3), "float32"), ((2, 16), "uint8"), ((2, 4, 4, 2), "uint8"), ((0, 4, 4), "uint8")],
)
def test_other_arrays_are_refused(shape, dtype):
    with pytest.raises(ValueError, match=f"expected uint8 images.* got {dtype} of shape"):
        dm.ImageArray(np.zeros(shape, dtype))


def test_the_fingerprint_follows_the_pixels(rng):
    pixels = rng.integers(256, size=(4, 5, 6), dtype=np.uint8)
    assert dm.ImageArray(pixels).fingerprint == dm.ImageArray(pixels.copy()).fingerprint
    assert dm.ImageArray(pixels).fingerprint != dm.ImageArray(~pixels).fingerprint
