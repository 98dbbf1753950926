"""The pixel-op kernel against Pillow."""

from itertools import permutations

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from torchvision.transforms.v2 import functional as tv

from dali_mix.methods.base import side_by_side
from dali_mix.methods.ops import KINDS, MAX_BLUR_RADIUS, build_ops, new_ops
from dali_mix.render.backends import backend_for
from dali_mix.render.images import Images, empty_batch
from dali_mix.render.pixel_ops import run_ops
from dali_mix.tables import OpCode
from tests.support import assert_equals_pillow, photograph, to_pixels

FILL = (10, 128, 250)
FILTERS = {"nearest": Image.NEAREST, "bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC}
FACTORS = (0, 0.01, 0.1, 0.73, 1, 1.37, 1.9, 1.99)
COLOUR_OPS = {
    "Identity": (lambda image, _: image, [0]),
    "Invert": (lambda image, _: ImageOps.invert(image), [0]),
    "AutoContrast": (lambda image, _: ImageOps.autocontrast(image), [0]),
    "Equalize": (lambda image, _: ImageOps.equalize(image), [0]),
    "Solarize": (ImageOps.solarize, [0, 1, 127.5, 128, 255, 256]),
    "SolarizeAdd": (
        lambda image, add: image.point(lambda v: min(255, v + add) if v < 128 else v),
        [0, 33, 110, 200],
    ),
    "Posterize": (
        lambda image, bits: ImageOps.posterize(image, bits) if bits else image.point(lambda _: 0),
        [0, 1, 4, 7, 8],
    ),
    "Brightness": (lambda image, f: ImageEnhance.Brightness(image).enhance(f), FACTORS),
    "Color": (lambda image, f: ImageEnhance.Color(image).enhance(f), FACTORS),
    "Contrast": (lambda image, f: ImageEnhance.Contrast(image).enhance(f), FACTORS),
    "Sharpness": (lambda image, f: ImageEnhance.Sharpness(image).enhance(f), FACTORS),
}
GEOMETRIC_OPS = {
    "ShearX": (lambda k: (1, k, 0, 0, 1, 0), [-0.99, -0.3, 0, 0.137, 0.3]),
    "ShearY": (lambda k: (1, 0, 0, k, 1, 0), [-0.3, 0, 0.271, 0.99]),
    "TranslateX": (lambda t: (1, 0, t, 0, 1, 0), [-250, -7, 0, 0.5, 3.3, 250]),
    "TranslateY": (lambda t: (1, 0, 0, 0, 1, t), [-250, -2.75, 0, 11, 250]),
    "Rotate": (None, [-135, -30, 0, 7.3, 30, 135]),
}


def awkward_images():
    rng = np.random.default_rng(3)
    colour = [
        photograph(rng, 37, 53),
        rng.integers(256, size=(31, 29, 3), dtype=np.uint8),
        np.full((20, 20, 3), (200, 7, 128), np.uint8),
        photograph(rng, 300, 1),
        photograph(rng, 1, 17),
        photograph(rng, 2, 3),
        photograph(rng, 1, 1),
    ]
    return [*colour, colour[0][..., :1].copy()]


def as_pillow(pixels):
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def run(backend, pixels, ops, planar=False):
    """One (H, W, C) result for each row of ops, from one image or from one for each row."""
    batch = torch.from_numpy(np.broadcast_to(pixels, (len(ops), *pixels.shape[-3:])).copy())
    batch = batch.to(backend.device).permute(0, 3, 1, 2)
    results = empty_batch(backend, len(ops), batch.shape[1], batch.shape[2:])
    run_ops(backend, Images.of(batch.contiguous() if planar else batch), ops, Images.of(results))
    return to_pixels(results)


def named(name, arguments, pixels, interpolation="nearest"):
    arguments = np.array(arguments, float)[:, None]
    kinds, rng = np.full(arguments.shape, KINDS[name]), np.random.default_rng(0)
    return build_ops(rng, kinds, arguments, *pixels.shape[:2], interpolation, FILL)


def check_colour_op(backend, name, pixels):
    reference, arguments = COLOUR_OPS[name]
    for argument, actual in zip(
        arguments, run(backend, pixels, named(name, arguments, pixels)), strict=True
    ):
        expected = np.asarray(reference(as_pillow(pixels), argument)).reshape(pixels.shape)
        assert_equals_pillow(actual, expected, f"{name}({argument}) on {pixels.shape}")


def check_geometric_op(backend, name, interpolation, pixels):
    matrix, arguments = GEOMETRIC_OPS[name]
    image = as_pillow(pixels)
    options = {"resample": FILTERS[interpolation], "fillcolor": FILL[: pixels.shape[2]]}
    results = run(backend, pixels, named(name, arguments, pixels, interpolation))
    for argument, actual in zip(arguments, results, strict=True):
        if matrix:
            expected = image.transform(image.size, Image.AFFINE, matrix(argument), **options)
        else:
            expected = image.rotate(argument, **options)
        error = np.abs(actual - np.asarray(expected).reshape(pixels.shape))
        assert error.max() <= (interpolation != "nearest"), f"{name}({argument}) on {pixels.shape}"


@pytest.mark.parametrize("name", COLOUR_OPS)
def test_colour_ops_equal_pillow_bit_for_bit(backend, name):
    for pixels in awkward_images():
        check_colour_op(backend, name, pixels)


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("name", GEOMETRIC_OPS)
def test_geometric_ops_are_within_one_level_of_pillow(backend, name, interpolation):
    for pixels in awkward_images():
        check_geometric_op(backend, name, interpolation, pixels)


def test_every_op_on_real_photographs(device, real_data):
    backend = backend_for(device)
    for path in sorted(real_data("imagenet-sample").glob("*.JPEG"))[::16]:
        pixels = np.asarray(Image.open(path).convert("RGB").resize((224, 224)))
        for name in COLOUR_OPS:
            check_colour_op(backend, name, pixels)
        for name in GEOMETRIC_OPS:
            for interpolation in FILTERS:
                check_geometric_op(backend, name, interpolation, pixels)


@pytest.mark.parametrize("factor", [-0.5, -0.1, 0.03, 0.5])
def test_hue_equals_torchvision_on_pillow(device, rng, factor):
    pixels = rng.integers(256, size=(512, 512, 3), dtype=np.uint8)
    pixels[0] = pixels[0, :, :1]
    (actual,) = run(backend_for(device), pixels, new_ops((1, 1), OpCode.HUE, factor * 255))
    np.testing.assert_array_equal(actual, tv.adjust_hue(Image.fromarray(pixels), factor))


def test_hue_equals_pillows_for_every_colour(device):
    pixels = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[..., :3].copy()
    (actual,) = run(backend_for(device), pixels, new_ops((1, 1), OpCode.HUE, 0.15 * 255))
    assert np.array_equal(actual, tv.adjust_hue(Image.fromarray(pixels), 0.15))


@pytest.mark.parametrize(("size", "sigma"), [(1, 1), (3, 0.1), (5, 2), (23, 0.7), (23, 2)])
@pytest.mark.parametrize("channels", [1, 3])
def test_blur_is_within_one_level_of_torchvision(backend, rng, size, sigma, channels):
    pixels = rng.integers(256, size=(19, 41, channels), dtype=np.uint8)
    ops = new_ops((1, 1), OpCode.BLUR, sigma)
    ops["option"] = size // 2
    expected = tv.gaussian_blur(torch.from_numpy(pixels).permute(2, 0, 1), size, sigma)
    assert np.abs(run(backend, pixels, ops) - to_pixels(expected[None])).max() <= 1


def test_blur_wider_than_the_image_keeps_a_flat_image_flat(backend):
    ops = new_ops((1, 1), OpCode.BLUR, 9)
    ops["option"] = 40
    assert (run(backend, np.full((2, 1, 3), 255, np.uint8), ops) == 255).all()


@pytest.mark.parametrize("planar", [False, True])
def test_a_chain_equals_its_ops_one_after_another(backend, rng, planar):
    pixels = photograph(rng, 33, 27)
    names = list(COLOUR_OPS)
    chains = [
        [(name, rng.choice(COLOUR_OPS[name][1]).item()) for name in rng.choice(names, 4)]
        for _ in range(20)
    ]
    ops = np.concatenate(
        [side_by_side([named(name, [value], pixels) for name, value in chain]) for chain in chains]
    )
    for chain, actual in zip(chains, run(backend, pixels, ops, planar), strict=True):
        expected = pixels.copy()
        for name, value in chain:
            (expected,) = run(backend, expected, named(name, [value], pixels))
            expected = expected.astype(np.uint8)
        np.testing.assert_array_equal(actual, expected, str(chain))


def test_an_op_with_a_box_treats_it_as_the_whole_image(backend, rng):
    pixels = photograph(rng, 40, 40)
    for name in "Equalize", "Sharpness", "Contrast":
        ops = named(name, [1.9], pixels)
        ops["box"] = (5, -3, 30, 22)
        expected = pixels.copy()
        expected[5:30, :22] = COLOUR_OPS[name][0](Image.fromarray(pixels[5:30, :22]), 1.9)
        assert_equals_pillow(run(backend, pixels, ops)[0], expected)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ["Brightness", "Color", "Contrast"])
def test_blends_equal_pillow_at_every_width_and_stay_in_their_box(device, rng, name, channels):
    backend, factors = backend_for(device), [0, 1e-9, 0.5, 0.73, 1.37, 300, 1e6]
    for width in range(1, 71):
        pixels = rng.integers(256, size=(5, width, channels), dtype=np.uint8)
        check_colour_op(backend, name, pixels)
        framed = np.pad(pixels, ((1, 1), (3, 9), (0, 0)), "wrap")
        ops = named(name, factors, framed)
        ops["box"] = (1, 3, 6, 3 + width)
        for factor, actual in zip(factors, run(backend, framed, ops), strict=True):
            changed, expected = COLOUR_OPS[name][0](as_pillow(pixels), factor), framed.copy()
            expected[1:6, 3:-9] = np.reshape(changed, pixels.shape)
            assert_equals_pillow(actual, expected, f"factor {factor}, width {width}")


def test_hue_and_permutations_are_right_at_every_width_and_stay_in_their_box(device, rng):
    backend, orders = backend_for(device), list(permutations(range(3)))
    ops = new_ops((7, 1), OpCode.PERMUTE)
    ops["fill"][:6, 0], ops[6] = orders, new_ops((1,), OpCode.HUE, 0.2 * 255)
    for width in range(1, 71):
        pixels = rng.integers(256, size=(4, width + 12, 3), dtype=np.uint8)
        ops["box"], inside = (1, 3, 3, 3 + width), pixels[1:3, 3:-9]
        expected = np.repeat(pixels[None], len(ops), axis=0)
        expected[:6, 1:3, 3:-9] = [inside[..., order] for order in orders]
        expected[6, 1:3, 3:-9] = tv.adjust_hue(Image.fromarray(inside), 0.2)
        np.testing.assert_array_equal(run(backend, pixels, ops), expected, f"width {width}")


@pytest.mark.parametrize("planar", [False, True])
def test_sample_pairing_blends_with_the_partners_untouched_pixels(backend, rng, planar):
    pixels = np.stack([photograph(rng, 9, 14), photograph(rng, 9, 14)])
    ops = new_ops((2, 2), [OpCode.INVERT, OpCode.PAIR], 0.3)
    ops["option"][:, 1] = (1, 0)
    for actual, own, other in zip(
        run(backend, pixels, ops, planar), pixels, pixels[::-1], strict=True
    ):
        expected = Image.blend(Image.fromarray(255 - own), Image.fromarray(other), 0.3)
        assert_equals_pillow(actual, expected)


def test_patch_shuffle_permutes_whole_pixels_uniformly_within_patches(backend, rng):
    numbers = np.arange(7 * 9, dtype=np.uint8).reshape(7, 9)
    ops = new_ops((200, 1), OpCode.PATCH_SHUFFLE)
    ops["option"], ops["key"] = 2, rng.bit_generator.random_raw((200, 1))
    results = run(backend, numbers[..., None] + np.array([0, 100, 150], np.uint8), ops)
    assert (results - results[..., :1] == (0, 100, 150)).all()
    moved = results[..., 0]
    assert (moved // 9 // 2 == numbers // 9 // 2).all()
    assert (moved % 9 // 2 == numbers % 9 // 2).all()
    assert (np.sort(moved.reshape(200, -1)) == numbers.ravel()).all()
    patches = moved[:, :6, :8].reshape(200, 3, 2, 4, 2).transpose(0, 1, 3, 2, 4).reshape(-1, 4)
    _, counts = np.unique(patches.argsort(), axis=0, return_counts=True)
    assert len(counts) == 24
    assert counts.min() > 65


def test_noise_is_the_same_on_every_backend(backend, rng):
    pixels = photograph(rng, 45, 61)
    ops = new_ops((3, 1), OpCode.NOISE, 40)
    ops["key"] = rng.bit_generator.random_raw((3, 1))
    on_cpu = run(backend_for(torch.device("cpu")), pixels, ops)
    assert (on_cpu != pixels).mean() > 0.9
    np.testing.assert_array_equal(run(backend, pixels, ops), on_cpu)


def test_a_blur_stops_at_the_largest_radius(backend, rng):
    ops = new_ops((2, 1), OpCode.BLUR, 1000)
    ops["option"][:, 0] = MAX_BLUR_RADIUS, 2**31 - 1
    np.testing.assert_array_equal(*run(backend, photograph(rng, 5, 300), ops))
