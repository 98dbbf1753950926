import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import dali_mix as dm
from dali_mix.decode import decoding as decode
from dali_mix.decode.image_store import PrivateStore
from dali_mix.methods.windows import windows_over
from dali_mix.render.copy import copy
from dali_mix.render.gather import gather_into
from dali_mix.render.images import Images, empty_batch
from tests.data.image_files import bad_files
from tests.support import assert_same_batches, numbers_in, small_loader, write_numbered

CROPS = [dm.RandomResizedCrop(24), dm.RandomCrop(48, 8, "reflect"), dm.CenterCrop(24, 0.875)]


@pytest.fixture(
    params=[
        ("cpu", "ram"),
        *(pytest.param(("cuda", where), marks=pytest.mark.gpu) for where in ("ram", "gpu")),
    ],
    ids="-".join,
)
def place(request):
    return request.param


@pytest.fixture
def decoded(monkeypatch):
    """The indices of all the images that have been decoded."""
    indices, run = [], decode.Decoding._run
    monkeypatch.setattr(
        decode.Decoding,
        "_run",
        lambda self, graph, files, *a, **k: (
            indices.extend(files.indices) or run(self, graph, files, *a, **k)
        ),
    )
    return indices


def epochs(loader, count=3):
    return [batch for _ in range(count) for batch in loader]


@pytest.mark.parametrize("budget", [None, 200_000, 0])
@pytest.mark.parametrize("crop", CROPS, ids=str)
def test_a_cache_gives_the_batches_of_a_loader_without_one(photo_folder, place, crop, budget):
    device, where = place
    options = {"crop": crop, "device": device, "augment": [dm.MixUp()], "repeats": 2}
    cached = small_loader(photo_folder, 6, cache=dm.Cache(where, budget), **options)
    actual, expected = epochs(cached), epochs(small_loader(photo_folder, 6, **options))
    if device == "cpu":
        assert_same_batches(actual, expected)
    for (images, _), (plain, _) in zip(actual, expected, strict=True):
        assert (images - plain).abs().mean() < 1
    assert cached.stats()["cache_bytes"] <= (10**7 if budget is None else budget)


def test_a_warp_does_not_depend_on_how_much_of_its_image_was_decoded(tmp_path, rng):
    for number in range(8):
        noise = rng.integers(256, size=(300, 600, 3), dtype=np.uint8)
        Image.fromarray(noise).save(tmp_path / f"{number}.jpg")
    data = dm.ImageFolder(tmp_path, labeled=False)
    options = {"crop": dm.RandomResizedCrop(96, (0.05, 0.2)), "augment": [dm.Perspective(p=1)]}
    cached, plain = (small_loader(data, cache=cache, **options) for cache in ("ram", None))
    assert_same_batches(list(cached), list(plain))


def test_what_fits_is_read_and_decoded_once_and_cropped_afresh(
    photo_folder, tmp_path, place, decoded
):
    shutil.copytree(photo_folder, tmp_path / "data")
    loader = small_loader(tmp_path / "data", 24, device=place[0], cache=place[1], shuffle=False)
    ((first, _),) = loader
    shutil.rmtree(tmp_path / "data")
    ((second, _),) = loader
    assert sorted(decoded) == list(range(24))
    assert (first != second).flatten(1).any(dim=1).all()


def test_what_does_not_fit_is_decoded_each_time(numbered_folder, decoded):
    loader = small_loader(numbered_folder, 37, cache=dm.Cache("ram", 10 * 368))
    for images, targets in epochs(loader):
        assert numbers_in(images) == targets.tolist()
    assert len(decoded) == 37 + 2 * 27


def test_repeats_decode_each_image_once(numbered_folder, decoded):
    batches = list(small_loader(numbered_folder, 12, repeats=3))
    assert (len(batches), len(decoded)) == (3, 12)


def test_short_side_shrinks_images_whether_they_are_kept_or_not(photo_folder, place):
    device, where = place
    options = {"crop": dm.Resize(16), "device": device}
    kept, unkept = (
        small_loader(photo_folder, cache=dm.Cache(where, budget, short_side=40), **options)
        for budget in (None, 0)
    )
    batches = epochs(kept)
    for others, tolerance in (
        (epochs(unkept), 0.5),
        (epochs(small_loader(photo_folder, **options)), 1.5),
    ):
        for (images, _), (other, _) in zip(batches, others, strict=True):
            assert (images - other).abs().mean() < tolerance
    assert 24 * 40 * 40 * 3 <= kept.stats()["cache_bytes"] < 24 * 40 * 80 * 3


def test_ranks_with_a_cache_still_get_a_fresh_global_shuffle(numbered_folder):
    loader = small_loader(numbered_folder, 18, cache="ram", rank=1, world_size=2)
    seen = [numbers_in(images) for images, _ in epochs(loader, 6)]
    assert len(set().union(*seen)) > 30


def test_a_gpu_cache_needs_a_gpu(photo_folder):
    with pytest.raises(ValueError, match='cache="ram"'):
        list(small_loader(photo_folder, cache="gpu"))


def test_only_the_rows_of_a_box_cross_the_bus(backend, rng):
    store = PrivateStore(dm.Cache("ram", 2**20), 3, backend, 3)
    batch = torch.from_numpy(rng.integers(256, size=(3, 50, 21, 3), dtype=np.uint8))
    batch = batch.to(backend.device).permute(0, 3, 1, 2)
    indices = np.array([2, 0, 1])
    assert store.reserve(indices, Images.of(batch).sizes).all()
    store.across_bus = True
    store.put(indices, Images.of(batch), Images.of(batch).sizes)
    boxes = np.array([[top, 3, top + 9, 12] for top in (0, 17, 41)])
    images, corners = store.get(indices, boxes)
    assert images.sizes.tolist() == [[9, 21], [10, 21], [18, 21]]
    windows = windows_over(boxes[:, :2] - corners, np.full((3, 2), 9), (9, 9))
    expected = [
        image[:, top : top + 9, 3:12] for image, top in zip(batch, boxes[:, 0], strict=True)
    ]
    results = empty_batch(backend, 3, 3, (9, 9))
    gather_into(backend, images, windows, Images.of(results))
    assert torch.equal(results, torch.stack(expected))


@pytest.mark.parametrize("side", [4, 90])
def test_a_bad_file_may_be_replaced_by_one_of_any_size(tmp_path, place, side):
    bad = sorted(write_numbered(tmp_path, 8).glob("*/*"))[2]
    bad.write_bytes(bad_files()["scrambled.png"][0])  # its header is sound, so it gets a slot
    loader = small_loader(
        tmp_path, 8, train=False, device=place[0], cache=place[1], on_error="skip"
    )
    assert [numbers_in(images) for images, _ in loader] == [[0, 1, 3, 4, 5, 6, 7]]
    Image.new("RGB", (side, side), (200,) * 3).save(bad)
    for images, _ in epochs(loader):
        assert images.flatten(1).unique(dim=1).flatten().round().tolist() == [
            0,
            1,
            200,
            *range(3, 8),
        ]


def test_no_kernel_gets_an_address_whose_buffer_is_too_short(backend):
    small, large = (Images.empty(backend, np.full((2, 2), side), 3) for side in (8, 9))
    with pytest.raises(RuntimeError, match="243 \\+ 0 bytes would overrun its buffer of 208"):
        copy(backend, large, small)
