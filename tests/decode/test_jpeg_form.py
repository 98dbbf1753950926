import io

import numpy as np
import pytest
from PIL import Image

from dali_mix.decode.jpeg_form import cut_to, encode
from dali_mix.decode.read import Files


def part(pixels, box):
    top, left, bottom, right = box
    return pixels[top:bottom, left:right]


@pytest.mark.parametrize("cuttable_share", [1, 0.5, 0])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_cut_file_has_the_pixels_of_a_plain_jpeg(rng, channels, cuttable_share):
    stored_bytes = cut_bytes = 0
    for count in range(1, 25):
        sizes, quality = rng.integers(1, 70, (count, 2)), int(rng.integers(1, 101))
        images = [rng.integers(256, size=(*size, channels), dtype=np.uint8) for size in sizes]
        spans = [[rng.choice(side + 1, 2, replace=False) for side in size] for size in sizes]
        boxes = np.sort(spans).transpose(0, 2, 1).reshape(-1, 4)
        stored = [encode([each], quality, rng.random() < cuttable_share, 1)[0] for each in images]
        whole = Files(np.arange(count), stored, sizes, np.zeros(count, bool))
        files, within = cut_to(whole, boxes)
        for place, (image, cut) in enumerate(zip(images, files.contents, strict=True)):
            plain = io.BytesIO()
            Image.fromarray(image if channels == 3 else image[..., 0]).save(
                plain, "JPEG", quality=quality
            )
            decoded = np.asarray(Image.open(io.BytesIO(cut)))
            assert decoded.shape[:2] == tuple(files.sizes[place])
            np.testing.assert_array_equal(
                part(decoded, within[place]),
                part(np.asarray(Image.open(plain)), boxes[place]),
            )
            stored_bytes, cut_bytes = stored_bytes + len(stored[place]), cut_bytes + len(cut)
    assert (cut_bytes < 0.9 * stored_bytes) == bool(cuttable_share)
