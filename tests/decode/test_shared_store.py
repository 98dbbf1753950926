import errno
import fcntl
import gc
import io
import os
import shutil
import subprocess
import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

import dali_mix as dm
from dali_mix.core.private_files import memory_file
from dali_mix.data import parallel, versions
from dali_mix.decode import record_log, shared_store, store_folder
from dali_mix.decode.read import Reader
from tests.data.image_files import bad_files
from tests.support import RAW, assert_same_batches, numbers_in, small_loader, write_numbered


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(store_folder, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def read(monkeypatch):
    """The indices of all the images that have been read."""
    indices, real = [], Reader.read
    monkeypatch.setattr(
        Reader, "read", lambda self, some, *a: indices.extend(some) or real(self, some, *a)
    )
    return indices


def run(data, epochs=1, batch_size=6, **options):
    with small_loader(data, batch_size, **{"cache": "disk"} | options) as loader:
        return [batch for _ in range(epochs) for batch in loader]


def levels(data, **options):
    return [n for images, _ in run(data, train=False, **options) for n in numbers_in(images)]


def only_store(folder):
    (store,) = store_folder.stores_in(folder)
    return store


def flat(level, kind="BMP"):
    """In BMP, every level takes as many bytes."""
    Image.new("RGB", (12, 10), (level,) * 3).save(file := io.BytesIO(), kind)
    return file.getvalue()


def overwrite(path, content):
    """As `cp -p` does it: in place, with the old date."""
    if not path.exists() or path.read_bytes() != content:
        path.write_bytes(content)
        os.utime(path, (0, 0))


@pytest.mark.parametrize("budget", [None, 200_000, 0])
def test_pixels_give_the_batches_of_no_cache_now_and_in_later_runs(photo_folder, read, budget):
    options = {"augment": [dm.MixUp()], "repeats": 2, "crop": dm.RandomCrop(48, 8, "reflect")}
    expected = run(photo_folder, 2, cache=None, **options)
    for _ in range(2):
        read.clear()
        with small_loader(photo_folder, 6, cache=dm.Cache("disk", budget), **options) as loader:
            assert_same_batches([*loader, *loader], expected)
            assert loader.stats()["cache_bytes"] <= (10**7 if budget is None else budget)
    assert bool(read) == (budget is not None)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("form", [{"short_side": 60}, {"quality": 70, "short_side": 90}], ids=str)
def test_a_batch_does_not_depend_on_what_is_cached(photo_folder, read, form, channels):
    options = {"channels": channels, "crop": dm.RandomResizedCrop(24)}
    expected = run(photo_folder, 2, cache=dm.Cache("disk", 0, **form), **options)
    for budget in (20_000, None, None):
        read.clear()
        actual = run(photo_folder, 2, cache=dm.Cache("disk", budget, **form), **options)
        assert_same_batches(actual, expected)
    assert not read


@pytest.mark.parametrize("where", ["disk", "ram"])
def test_a_quality_gives_what_pillows_jpegs_give(photo_folder, tmp_path, where):
    for path in shutil.copytree(photo_folder, tmp_path / "again").glob("*/*"):
        Image.open(path).convert("RGB").save(path, quality=40)
    expected = run(tmp_path / "again", 2, cache=None)
    assert_same_batches(run(photo_folder, 2, cache=dm.Cache(where, quality=40)), expected)


def test_an_image_too_wide_for_jpeg_is_kept_too(tmp_path):
    Image.new("RGB", (66_000, 2), (9,) * 3).save(tmp_path / "wide.png")
    data = dm.ImageList([tmp_path / "wide.png"], [0])
    assert [levels(data, cache=dm.Cache("disk", quality=90)) for _ in range(2)] == [[9], [9]]


def as_files(root, contents):
    for number, content in enumerate(contents):
        overwrite(root / f"{number}.bmp", content)
    return [root / f"{number}.bmp" for number in range(len(contents))]


def as_shard(root, contents):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for number, content in enumerate(contents):
            member = tarfile.TarInfo(f"../../{number}.bmp")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    overwrite(path := root / "shard.tar", file.getvalue())
    return dm.TarShards(path, labeled=False)


def as_list(root, contents):
    return dm.ImageList(as_files(root, contents))


def as_rows(images):
    return [(image, 0) for image in images]


KINDS = {
    "list": as_list,
    "shard": as_shard,
    "paths": lambda root, contents: as_rows(as_files(root, contents)),
    "bytes": lambda root, contents: as_rows(contents),
    "pillow": lambda root, contents: as_rows(Image.open(io.BytesIO(c)) for c in contents),
    "joined": lambda root, contents: ConcatDataset(
        [Subset(as_list(root, contents), [0, 1]), dm.MapDataset(contents[2:], labeled=False)]
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_data_is_decoded_once_and_never_stale(tmp_path, kind, monkeypatch, folder):
    monkeypatch.setattr("dali_mix.data.tar_index.cache_folder", lambda: tmp_path / "index")
    stored, append = [], record_log.RecordLog.append
    monkeypatch.setattr(
        record_log.RecordLog, "append", lambda *a: stored.extend(a[1]) or append(*a)
    )
    for numbers, new in (([1, 2, 3, 4], 4), ([1, 2, 3, 4], 0), ([1, 50, 3, 60], 2)):
        stored.clear()
        assert levels(KINDS[kind](tmp_path, list(map(flat, numbers)))) == numbers
        assert len(stored) == (4 if new and kind == "shard" else new)
    assert sorted(os.listdir(only_store(folder).path)) == ["about.json", "images", "index"]


def test_equal_images_in_one_batch_are_all_kept(read):
    run(as_rows([Image.new("RGB", (12, 10))] * 6), 2)
    assert len(read) == 6


def test_a_class_has_one_store_whether_its_file_is_run_or_imported(folder):
    for module in ("train", "__main__", "__mp_main__"):
        run(type("Photos", (list,), {"__module__": module})(as_rows(map(flat, range(6)))))
    assert only_store(folder).images == 6


def test_a_users_images_are_read_once_in_a_run(read):
    run(as_rows(map(flat, range(6))), 3)
    assert sorted(read) == list(range(6))


@pytest.mark.parametrize("quality", [None, 90])
def test_a_data_set_that_the_program_changes_is_read_again(quality, read):
    rows = as_rows(map(flat, range(3)))
    with small_loader(rows, 3, train=False, cache=dm.Cache("disk", quality=quality)) as loader:
        assert [numbers_in(images) for images, _ in loader] == [[0, 1, 2]]
        rows[1] = flat(77), 0
        assert [numbers_in(images) for images, _ in [*loader, *loader]] == [[0, 77, 2]] * 2
        assert loader.stats()["cached_images"] == 2
    assert read == [0, 1, 2, 0, 1, 2, 1]


def test_a_users_boxes_and_masks_are_not_given_stale_images():
    target = {"boxes": [[1, 1, 5, 5]], "labels": [1]}
    options = {"train": False, "cache": "disk", "device": "cpu", **RAW}
    for level in (5, 5, 6):
        boxes = Subset(dm.MapDetection([(flat(level), target)] * 2), [1])
        ((images, _),) = dm.DetectionLoader(boxes, 1, size=8, **options)
        assert numbers_in(images) == [level]
        masks = [(flat(level), np.ones((10, 12), np.uint8))]
        ((images, _),) = dm.SegmentationLoader(masks, 1, crop=dm.Resize(8), **options)
        assert numbers_in(images) == [level]


def test_a_stored_image_is_checked_against_a_changed_mask(tmp_path):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
        Image.new("L", (12, 10), 1).save(tmp_path / name / "0.png")
    data = dm.SegmentationFolder(tmp_path / "images", tmp_path / "masks")
    loader = dm.SegmentationLoader(data, 1, crop=dm.Resize(8), cache="disk", device="cpu")
    list(loader)
    Image.new("L", (12, 11), 1).save(tmp_path / "masks/0.png")
    with pytest.raises(dm.BadImageError, match="12×11"):
        list(loader)


@pytest.mark.parametrize("quality", [None, 90])
def test_a_file_that_changes_or_goes_during_a_run_is_noticed(tmp_path, quality, caplog):
    data = as_list(tmp_path, list(map(flat, range(3))))
    with small_loader(data, 3, train=False, cache=dm.Cache("disk", quality=quality)) as loader:
        for level in (1, 77, 88):
            overwrite(tmp_path / "1.bmp", flat(level))
            assert [numbers_in(images) for images, _ in loader] == [[0, level, 2]]
        assert caplog.text.count("1.bmp has changed") == 1
        (tmp_path / "2.bmp").unlink()
        with pytest.raises(dm.BadImageError, match=r"2\.bmp"):
            list(loader)


def test_a_file_that_changes_just_after_it_is_read_is_not_kept_as_the_new_one(tmp_path):
    data, real = as_list(tmp_path, [flat(1)]), Reader.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Reader, "read", lambda *a: (real(*a), overwrite(tmp_path / "0.bmp", flat(2)))[0]
        )
        assert levels(data) == [1]
    assert levels(data) == [2]


def test_a_coarse_clock_does_not_vouch_for_a_new_file(monkeypatch):
    status = os.stat_result([0] * 10, {"st_ctime_ns": 5 * 10**9})
    for now, vouched in ((5.5, False), (8, True)):
        monkeypatch.setattr(versions.time, "time_ns", lambda now=now: now * 1e9)
        assert bool(versions.file_stamp(status)) == vouched


def test_threads_find_the_same_versions(numbered_folder, monkeypatch):
    paths = [*map(str, numbered_folder.glob("*/*")), "missing"]
    expected = versions.file_versions(paths)
    monkeypatch.setattr(parallel.Latency, "calls_for_threads", lambda self: True)
    assert versions.file_versions(paths) == expected
    assert [bool(version) for version in expected] == [True] * 37 + [False]


def test_no_setting_is_served_anothers_pixels(tmp_path, rng):
    Image.fromarray(rng.integers(256, size=(30, 40, 4), dtype=np.uint8)).save(tmp_path / "a.png")
    Image.fromarray(rng.integers(4000, size=(30, 40), dtype=np.uint16)).save(tmp_path / "b.png")
    data = dm.ImageList([tmp_path / "a.png", tmp_path / "b.png"])
    changes = [{}, {"channels": 1}, {"value_range": (0, 8000)}, {"background": None}]
    forms = [{"short_side": 10}, {"quality": 20}, {"quality": 80}]
    for change, form in [*((each, {}) for each in changes), *(({}, each) for each in forms)]:
        options = {"train": False, "value_range": (0, 4000)} | change
        actual = run(data, cache=dm.Cache("disk", **form), **options)
        assert_same_batches(actual, run(data, cache=dm.Cache("ram", 0, **form), **options))


def test_another_format_or_decoder_is_not_read(numbered_folder, read, monkeypatch):
    levels(numbered_folder)
    monkeypatch.setattr(shared_store, "_library_versions", lambda: "newer")
    levels(numbered_folder)
    monkeypatch.setattr(store_folder, "FORMAT", 2)
    levels(numbered_folder)
    assert len(read) == 3 * 37


def test_splits_and_a_grown_folder_use_what_is_there(tmp_path, read):
    levels(write_numbered(tmp_path / "data", 8))
    (tmp_path / "data/000/added.png").write_bytes(flat(99, "PNG"))
    read.clear()
    assert levels(Subset(dm.ImageFolder(tmp_path / "data"), [5, 0, 2])) == [4, 99, 1]
    assert read == [1]


def test_the_space_of_outdated_images_is_given_back(photo_folder, tmp_path, folder, read):
    data = shutil.copytree(photo_folder, tmp_path / "data")
    expected = run(data)
    size = only_store(folder).bytes
    for path in data.glob("*/*"):
        path.touch()
    for _ in range(3):
        read.clear()
        assert_same_batches(run(data, cache=dm.Cache("disk", 1.1 * size)), expected)
    assert not read
    assert only_store(folder).bytes < 1.3 * size


@pytest.mark.parametrize("quality", [None, 90])
def test_bad_files_are_skipped_and_never_kept(tmp_path, quality, folder):
    files = sorted(write_numbered(tmp_path / "data", 8).glob("*/*"))
    files[2].write_bytes(bad_files()["scrambled.png"][0])
    files[5].write_bytes(b"")
    for _ in range(2):
        found = levels(tmp_path / "data", on_error="skip", cache=dm.Cache("disk", quality=quality))
        assert found == [0, 1, 3, 4, 6, 7]
    assert only_store(folder).images == 6


@pytest.mark.parametrize("seed", range(12))
def test_damaged_files_give_no_wrong_pixel_and_are_repaired(numbered_folder, folder, read, seed):
    rng = np.random.default_rng(seed)
    expected = run(numbered_folder, train=False, crop=dm.Resize(12))
    path = only_store(folder).path / ("images", "index", "about.json")[seed % 3]
    content = np.frombuffer(path.read_bytes(), np.uint8).copy()
    if seed % 2:
        content[rng.integers(len(content), size=30)] = rng.integers(256, size=30)
    path.write_bytes(content[: None if seed % 2 else rng.integers(len(content))].tobytes())
    for _ in range(2):
        read.clear()
        assert_same_batches(run(numbered_folder, train=False, crop=dm.Resize(12)), expected)
    assert not read
    assert only_store(folder).about["format"] == record_log.FORMAT


@pytest.mark.parametrize("room", [0, 150, 2300, 2800, 6000])
def test_a_run_goes_on_when_the_disk_is_full(numbered_folder, caplog, room, read):
    left, pwrite = [room], os.pwrite

    def filling(descriptor, content, offset):
        if not left[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        left[0] -= (count := pwrite(descriptor, content[: left[0]], offset))
        return count

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "pwrite", filling)
        patch.setattr(os, "pwritev", lambda file, parts, at: filling(file, b"".join(parts), at))
        assert levels(numbered_folder, epochs=2, num_threads=1) == [*range(37)] * 2
    assert caplog.text.count("No space left on device") == 1
    for _ in range(2):
        read.clear()
        assert levels(numbered_folder) == [*range(37)]
    assert not read


def test_writes_that_are_cut_short_anywhere_are_continued(numbered_folder, monkeypatch, rng, read):
    def short(descriptor, parts, offset):
        return os.pwrite(descriptor, b"".join(parts)[: rng.integers(1, 400)], offset)

    monkeypatch.setattr(os, "pwritev", short)
    monkeypatch.setattr(record_log, "_MAX_PARTS", 3)
    assert levels(numbered_folder) == levels(numbered_folder) == [*range(37)]
    assert len(read) == 37


def test_reads_are_begun_early_only_once_an_image_is_out_of_memory(monkeypatch):
    files = record_log.LogFiles(memory_file("images"), memory_file("index"))
    files.images.write(bytes(10_000))
    files.images.truncate(1 << 23)  # the rest is a hole, which has no pages
    log, hints = record_log.RecordLog(files, 0), []
    monkeypatch.setattr(os, "posix_fadvise", lambda _, offset, *rest: hints.append(offset))
    for offsets in ([16, 5000], [32, 1 << 22], [48, 5000]):
        log.read_soon_if_cold(np.array(offsets), np.array([4000, 5000]))
    assert hints == [32, 1 << 22, 48, 5000]


@pytest.mark.parametrize("room", [-1, 100])
def test_a_default_cache_leaves_room_on_the_disk(
    numbered_folder, folder, monkeypatch, caplog, room
):
    usage = shutil.disk_usage(numbered_folder)._replace(total=10**9, free=10**8 + room)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert levels(numbered_folder) == [*range(37)]
    assert "nearly full" in caplog.text
    assert only_store(folder).images == 0


@pytest.mark.parametrize("budget", [None, 1e9, 1e15])
def test_a_file_system_may_be_larger_than_the_address_space(
    numbered_folder, folder, monkeypatch, budget
):
    usage = shutil.disk_usage(numbered_folder)._replace(total=1 << 51, free=1 << 50)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert levels(numbered_folder, cache=dm.Cache("disk", budget)) == [*range(37)]
    assert only_store(folder).images == 37


def test_a_budget_past_the_free_space_ends_in_a_warning(photo_folder, monkeypatch, caplog):
    usage, pwritev = shutil.disk_usage(photo_folder)._replace(free=4096), os.pwritev

    def filling(descriptor, parts, offset):
        if offset + sum(map(len, parts)) > usage.free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwritev(descriptor, parts, offset)

    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(os, "pwritev", filling)
    assert_same_batches(
        run(photo_folder, cache=dm.Cache("disk", 1e9)), run(photo_folder, cache=None)
    )
    assert caplog.text.count("No space left on device") == 1


def test_a_stopped_job_does_not_stop_another(numbered_folder, folder, monkeypatch, caplog):
    monkeypatch.setattr(record_log, "_LOCK_SECONDS", 0.01)
    levels(Subset(dm.ImageFolder(numbered_folder), [0]))
    with (only_store(folder).path / "index").open() as index:
        fcntl.flock(index, fcntl.LOCK_EX)
        assert levels(numbered_folder) == [*range(37)]
    assert "keeps it locked" in caplog.text


def test_a_loader_outlives_the_clearing_of_its_store(numbered_folder, folder):
    with small_loader(numbered_folder, 6, cache="disk") as loader:
        next(iter(loader))
        shutil.rmtree(folder)
        for images, targets in [*loader, *loader]:
            assert numbers_in(images) == targets.tolist()


def test_a_store_is_private_and_follows_no_link(numbered_folder, folder, tmp_path):
    levels(numbered_folder)
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*"))} == {0}
    store = only_store(folder).path
    store.chmod(0o777)
    levels(numbered_folder)
    assert store.stat().st_mode & 0o077 == 0
    (victim := tmp_path / "victim").write_text("mine")
    (store / "images").unlink()
    (store / "images").symlink_to(victim)
    with pytest.raises(OSError, match="cannot keep a cache in"):
        levels(numbered_folder)
    assert victim.read_text() == "mine"


def memory_files():
    gc.collect()
    found = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if "memfd:dali_mix" in os.readlink(link):
                found.add(link.stat().st_ino)
    return found


def test_ranks_keep_one_copy_in_memory_until_the_last_one_closes(tmp_path, read):
    data, before = write_numbered(tmp_path / "data", 24), memory_files()
    ranks = [small_loader(data, 3, cache="ram", rank=n, world_size=4) for n in range(4)]
    for _ in range(3):
        for images, targets in (batch for loader in ranks for batch in loader):
            assert numbers_in(images) == targets.tolist()
    assert sorted(read) == list(range(24))
    assert {loader.stats()["cache_bytes"] for loader in ranks} == {24 * 368}
    for loader in ranks:
        assert len(memory_files() - before) == 2
        loader.close()
    assert not memory_files() - before


def test_ranks_with_other_data_under_one_name_get_their_own():
    options = {"cache": "ram", "rank": 0, "world_size": 2, "train": False}
    loaders = [small_loader(as_rows([flat(level)] * 2), 1, **options) for level in (5, 6)]
    assert [numbers_in(images) for each in loaders for images, _ in each] == [[5], [6]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"where": "gpu", "quality": 90}, "quality="),
        ({"where": "ram", "folder": "x"}, "folder="),
        ({"where": "disk", "folder": ""}, "a path"),
        ({"where": "disk", "quality": 0.9}, "quality"),
        ({"where": "disk", "quality": 101}, "quality"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        dm.Cache(**settings)


def test_jobs_that_run_at_once_or_are_killed_share_one_sound_store(numbered_folder, folder):
    command = [sys.executable, "-m", "tests.decode.store_jobs", numbered_folder, folder]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=300)
