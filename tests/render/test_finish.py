"""The finishing and target kernels against NumPy, given the same drawn parameters."""

import itertools

import numpy as np
import pytest
import torch

import dali_mix as dm
from dali_mix.core.output_format import Format
from dali_mix.methods.base import Batch
from dali_mix.methods.planner import Planner
from dali_mix.render.finish import finish
from dali_mix.render.finishing import finish_scene
from dali_mix.render.targets import target_rows
from tests.render.reference import finished

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
SIZES = [(1, 1, 1), (1, 9, 13), (2, 5, 1), (3, 1, 67), (5, 32, 32), (4, 17, 100), (7, 101, 80)]
RECIPES = [
    [],
    [dm.MixUp(), dm.RandomErasing(1, count=(1, 3))],
    [
        dm.RandomErasing(1, "random"),
        dm.Cutout(holes=2, fill=(9, 99, 255)),
        dm.CutMix(mode="sample"),
    ],
    [
        dm.GridMask(),
        dm.OneOf(dm.MixUp(mode="pair"), dm.CutMix(minmax=(0.2, 0.9), mode="pair")),
        dm.HideAndSeek(sizes=(3, 7)),
        dm.RandomErasing(1, "color"),
    ],
    [dm.SamplePairing(p=0.7), dm.GridMask(mode=0, period=(4, 9))],
]
# Each build takes a second, so these cover every pair of choices rather than every combination.
BUILDS = [
    (torch.uint8, False, 3, torch.float32, False),
    (torch.uint8, True, 3, torch.float16, True),
    (torch.uint8, False, 3, torch.bfloat16, True),
    (torch.uint8, False, 1, torch.float32, False),
    (torch.float32, True, 3, torch.float32, False),
    (torch.float16, False, 3, torch.float16, False),
    (torch.bfloat16, True, 3, torch.float32, True),
    (torch.float32, False, 1, torch.bfloat16, True),
]


def check_build(backend, rng, source, planar, channels, dtype, channels_last):
    mean, std = ((0.4, 0.5, 0.6), (0.2, 0.3, 0.25)) if channels == 3 else (0.3, 0.4)
    form = Format(mean, std, dtype, channels_last)
    for (count, height, width), methods in itertools.product(SIZES, RECIPES):
        images = torch.from_numpy(
            rng.integers(256, size=(count, height, width, channels), dtype=np.uint8)
        )
        images = (images if source == torch.uint8 else (images / 255).to(source)).permute(
            0, 3, 1, 2
        )
        images = images.contiguous() if planar else images
        plan = Planner(methods).draw(rng, Batch(count, height, width))
        actual = finish_scene(backend, images.to(backend.device), plan, form)

        unit = images.double().numpy() / (255 if source == torch.uint8 else 1)
        expected = torch.from_numpy(finished(unit, plan, form.mean, form.std))
        assert actual.dtype == dtype
        layout = torch.channels_last if channels_last else torch.contiguous_format
        assert actual.is_contiguous(memory_format=layout)
        tolerance = torch.finfo(dtype).eps / 2
        torch.testing.assert_close(
            actual.cpu().double(), expected, rtol=tolerance, atol=1e-3 if actual.is_cuda else 5e-5
        )


@pytest.mark.parametrize("build", BUILDS, ids=str)
def test_finish_equals_numpy(backend, rng, build):
    check_build(backend, rng, *build)


@pytest.mark.gpu
@pytest.mark.parametrize("source", [torch.uint8, *FLOATS], ids=str)
def test_every_build_on_a_gpu(rng, source):
    backend = dm.render.backends.backend_for(torch.device("cuda", 0))
    for build in itertools.product((False, True), (1, 3), FLOATS, (False, True)):
        check_build(backend, rng, source, *build)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_casts_equal_torch_for_every_16_bit_value_and_between_them(device, rng, dtype):
    backend = dm.render.backends.backend_for(device)
    narrow = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, 1, 256, 256)
    wide = torch.from_numpy(rng.integers(-(2**31), 2**31, narrow.shape, np.int32)).view(
        torch.float32
    )
    ties = (narrow.float().view(torch.int32) + (2**12 if dtype == torch.float16 else 2**15)).view(
        torch.float32
    )
    for images, result in (narrow, torch.float32), (wide, dtype), (ties, dtype):
        actual = finish(backend, images.to(device), Format(dtype=result), normalized=True)
        flushed = 1e-37  # CuPy's builds flush subnormal floats
        torch.testing.assert_close(
            actual.cpu(), images.to(result), rtol=0, atol=flushed, equal_nan=True
        )


@pytest.mark.parametrize("width", [256, 250])
@pytest.mark.parametrize(
    "form", [Format(0, 1), Format(0, 1, torch.bfloat16, True)], ids=["planar", "last"]
)
def test_batches_larger_than_a_cpus_cache(device, rng, width, form):
    images = torch.from_numpy(rng.integers(256, size=(48, 256, width, 3), dtype=np.uint8))
    images = images.to(device).permute(0, 3, 1, 2)
    actual = finish(dm.render.backends.backend_for(device, threads=2), images, form)
    torch.testing.assert_close(actual, (images / 255).to(form.dtype))


def test_input_at_any_address(backend, rng):
    memory = torch.from_numpy(rng.integers(256, size=200, dtype=np.uint8)).to(backend.device)
    for offset in range(5):
        images = memory[offset : offset + 192].view(2, 4, 8, 3).permute(0, 3, 1, 2)
        torch.testing.assert_close(finish(backend, images, Format(0, 1)), images / 255)


@pytest.mark.parametrize("splits", [1, 3])
def test_augmix_is_a_float_blend_of_its_chains(backend, rng, splits):
    from tests.render.test_pixel_ops import run

    pixels = rng.integers(256, size=(3, 12, 21, 3), dtype=np.uint8)
    methods = [dm.VerticalFlip(1), dm.AugMix(jsd=splits == 3)]
    plan = Planner(methods).draw(rng, Batch(3, 12, 21))
    images = torch.from_numpy(pixels).to(backend.device).permute(0, 3, 1, 2).contiguous()
    actual = finish_scene(backend, images, plan, Format(0, 1 / 255)).permute(0, 2, 3, 1).cpu()

    views = np.concatenate([pixels[:, ::-1]] * max(splits - 1, 1))
    chains = run(backend, np.concatenate([views] * 3), plan.chains.ops).reshape(3, *views.shape)
    blend = np.einsum("bl,lbhwc->bhwc", plan.chains.weights, np.concatenate([views[None], chains]))
    expected = np.concatenate([pixels, blend]) if splits == 3 else blend
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(("count", "classes"), [(1, 1), (7, 3), (4, 1000)])
def test_target_rows_equal_numpy(backend, rng, count, classes, soft, multi_label):
    numbers = rng.integers(classes, size=count)
    rows = (
        rng.dirichlet([1] * classes, count).astype(np.float32) if soft else np.eye(classes)[numbers]
    )
    partners, weights = rng.permutation(count), rng.random(count)
    actual = target_rows(
        backend, rows if soft else numbers, classes, partners, weights, 0.1, multi_label
    )
    smooth = 0.9 * rows + 0.1 / (2 if multi_label else classes)
    expected = weights[:, None] * smooth + (1 - weights[:, None]) * smooth[partners]
    np.testing.assert_allclose(actual.cpu(), expected, atol=1e-6)


def test_a_label_out_of_range_poisons_its_rows_and_no_others(backend):
    labels = torch.tensor([0, -1, 2**40, 1, 2], device=backend.device)
    rows = target_rows(backend, labels, 3, np.array([1, 0, 2, 4, 3]), np.full(5, 0.5), 0, False)
    assert rows[:3].isnan().all()
    assert rows[3:].tolist() == [[0, 0.5, 0.5]] * 2
