"""A GPU cuts images into bands, a block to each. The results are those of one block to an image."""

import numpy as np
import pytest
import torch

from dali_mix.methods.base import side_by_side
from dali_mix.methods.ops import fixed_point, new_ops
from dali_mix.methods.windows import windows_over
from dali_mix.render.backends import backend_for
from dali_mix.render.copy import copy
from dali_mix.render.gather import gather_into
from dali_mix.render.images import Images
from dali_mix.render.pixel_ops import run_ops
from dali_mix.tables import Filter, OpCode
from tests.support import EmulatedBackend, photograph

CPU = backend_for(torch.device("cpu"))
SIZES = np.array([(150, 131), (7, 5), (3, 4200), (2300, 4), (97, 86)])


class Counting(EmulatedBackend):
    """Notes each launch's blocks, and neither allocates nor runs anything."""

    def __init__(self):
        super().__init__()
        self.blocks = []

    def empty(self, shape, dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def launch(self, kernel, blocks, values, /, **arguments):
        self.blocks.append(blocks)


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    on_gpu = request.param == "cuda"
    return backend_for(torch.device("cuda", 0)) if on_gpu else EmulatedBackend()


def batch_of(backend, pictures):
    """Each picture in an allocation of its own, where a sanitizer sees an overrun."""
    images = Images.missing(len(pictures), pictures[0].shape[2])
    for place, picture in enumerate(pictures):
        tensor = torch.from_numpy(picture.copy()).to(backend.device)[None].permute(0, 3, 1, 2)
        images = images.updated(np.array([place]), Images.of(tensor))
    return images


def bytes_in(backend, images):
    pictures = [np.zeros((*size, images.channels), np.uint8) for size in images.sizes]
    tensors = [torch.from_numpy(picture).to(backend.device) for picture in pictures]
    for place, tensor in enumerate(tensors):
        copy(backend, images[place : place + 1], Images.of(tensor[None].permute(0, 3, 1, 2)))
    return np.concatenate([tensor.cpu().numpy().ravel() for tensor in tensors])


def after_ops(backend, pictures, ops):
    images = batch_of(backend, pictures)
    results = Images.empty(backend, images.sizes, images.channels)
    run_ops(backend, images, ops, results)
    return bytes_in(backend, results)


def resized(backend, pictures, windows, sizes):
    images = batch_of(backend, pictures)
    results = Images.empty(backend, sizes, images.channels)
    gather_into(backend, images, windows, results)
    return bytes_in(backend, results)


def pictures_of(rng, channels):
    return [photograph(rng, *size)[..., :channels] for size in SIZES]


def random_ops(rng, codes):
    """A row for each of SIZES. Half the ops have a box, which may overhang."""
    ops = new_ops(codes.shape, codes, rng.uniform(0.3, 1.9, codes.shape))
    ops["value"][np.isin(codes, (OpCode.SOLARIZE, OpCode.HUE, OpCode.NOISE))] *= 60
    ops["value"][codes == OpCode.POSTERIZE] += 5
    ops["key"] = rng.bit_generator.random_raw(codes.shape)
    ops["fill"] = rng.integers(3, size=(*codes.shape, 3))
    ops["option"] = rng.integers(3, size=codes.shape) + 4 * (codes >= OpCode.BLUR)
    matrices = rng.normal((1, 0, 0, 0, 1, 0), (0.1, 0.01, 1, 0.01, 0.1, 1), (codes.size, 6))
    ops["matrix"] = fixed_point(matrices, ops["option"].ravel()).reshape(*codes.shape, 6)
    shares = rng.uniform((-0.1, -0.1, 0.5, 0.5), (0.5, 0.5, 1.1, 1.1), (*codes.shape, 4))
    boxed = (rng.random(codes.shape) < 0.5) | (codes == OpCode.PAINT)
    ops["box"][boxed] = (shares * np.tile(SIZES, 2)[:, None])[boxed]
    return ops


def assert_same_on_cpu(gpu, pictures, ops):
    if gpu.device.type == "cuda":  # its expf is not the C library's
        ops["code"][ops["code"] == OpCode.BLUR] = OpCode.SHARPNESS
    np.testing.assert_array_equal(after_ops(gpu, pictures, ops), after_ops(CPU, pictures, ops))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("code", OpCode, ids=lambda code: code.name)
def test_each_op_in_bands_equals_the_cpus(gpu, rng, code, channels):
    ops = random_ops(rng, np.full((len(SIZES), 3), code))
    assert_same_on_cpu(gpu, pictures_of(rng, channels), ops)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("option", [Filter.BILINEAR, Filter.BICUBIC])
def test_shifted_rows_equal_the_cpus(gpu, rng, option, channels):
    """The CPU has a path of its own for rows that are neither turned nor scaled."""
    shifts = [
        (0, 2.3, 1, 0),
        (0, 0, 1, -1.7),
        (0.2, -3, 1, 0),
        (-0.01, 1.5, 0.9, 0.3),
        (0, 1, 1, 2),
    ]
    matrices = np.array([(1, slope, x, 0, scale, y) for slope, x, scale, y in shifts])
    ops = new_ops((len(SIZES), 1), OpCode.AFFINE)
    ops["option"] = option
    for turn in range(len(SIZES)):
        ops["matrix"][:, 0] = fixed_point(np.roll(matrices, turn, axis=0), ops["option"][:, 0])
        assert_same_on_cpu(gpu, pictures_of(rng, channels), ops)


@pytest.mark.parametrize("depth", [0, 2, 5, 9, 60])
def test_random_chains_in_bands_equal_the_cpus(gpu, rng, depth):
    for _ in range(4 if depth < 60 else 1):
        ops = random_ops(rng, rng.integers(len(OpCode), size=(len(SIZES), depth)))
        assert_same_on_cpu(gpu, pictures_of(rng, 3), ops)


def test_planar_sources_in_bands(gpu, rng):
    batch = torch.from_numpy(rng.integers(256, size=(2, 3, 120, 110), dtype=np.uint8))
    ops = new_ops((2, 2), [OpCode.EQUALIZE, OpCode.PAIR], 0.4)
    ops["option"][:, 1] = (1, 0)
    images = Images.of(batch.to(gpu.device))
    results = Images.empty(gpu, images.sizes, 3)
    run_ops(gpu, images, ops, results)
    expected = after_ops(CPU, batch.permute(0, 2, 3, 1).numpy(), ops)
    np.testing.assert_array_equal(bytes_in(gpu, results), expected)


@pytest.mark.parametrize("channels", [1, 3])
def test_uneven_results_in_bands_equal_the_cpus(gpu, rng, channels):
    pictures, sizes = pictures_of(rng, channels), np.array([(90, 70), (1, 1), (2, 600), (300, 3)])
    windows = windows_over(np.full((4, 2), -1), SIZES[:4], sizes)
    windows["filter"], windows["flip"] = (2, 1, 0, 1), (0, 1, 1, 0)
    np.testing.assert_array_equal(*(resized(b, pictures[:4], windows, sizes) for b in (gpu, CPU)))


@pytest.mark.parametrize("channels", [1, 3])
def test_each_width_of_filter_equals_the_cpus(gpu, rng, channels):
    """The CPU's paths depend on the number of taps, and on how far apart their pixels lie."""
    sizes = np.array([(3, width) for width in range(36, 140, 5)])
    pictures = [photograph(rng, 5, 131)[..., :channels]] * len(sizes)
    windows = windows_over(0 * sizes, np.full_like(sizes, (5, 131)), sizes)
    windows["filter"], windows["flip"] = Filter.BICUBIC, rng.integers(2, size=len(sizes))
    np.testing.assert_array_equal(*(resized(each, pictures, windows, sizes) for each in (gpu, CPU)))


@pytest.mark.parametrize(
    "sizes",
    [[(224, 224)] * 16, [(224, 224)] * 64, [(3000, 4000)], [(3000, 4000), *[(200, 300)] * 7]],
    ids=["16", "64", "12 megapixels", "uneven"],
)
def test_small_batches_and_large_images_get_a_block_for_each_multiprocessor(sizes):
    backend, sizes = Counting(), np.array(sizes)
    images = Images.empty(backend, sizes, 3)
    ops = [new_ops((len(sizes), 1), code, 1) for code in (OpCode.EQUALIZE, OpCode.INVERT)]
    run_ops(backend, images, side_by_side(ops), images)
    gather_into(backend, images, windows_over(0 * sizes, sizes, sizes), images)
    assert len(backend.blocks) == 3
    assert min(backend.blocks) >= 132  # an H100's


def test_a_full_batch_takes_one_launch():
    backend = Counting()
    images = Images.empty(backend, np.full((256, 2), 224), 3)
    run_ops(backend, images, new_ops((256, 4), OpCode.EQUALIZE), images)
    assert backend.blocks == [256]
