import json
import os
import pickle
import shutil
import threading
import time

import numpy as np
import pytest
import torch

import dali_mix as dm
from dali_mix.cli import main
from dali_mix.data.shard_loads import ShardLoads
from dali_mix.data.shard_stream import StreamedShards
from dali_mix.errors import ObjectChangedError, StorageError
from tests.data.shard_sets import (
    cache,  # noqa: F401
    downloads,
    image,
    samples,
    write_parquet,
    write_tar,
    write_tars,
)
from tests.support import assert_same_batches, numbers_in, small_loader

CLASSES = list("abcdefgh")


@pytest.fixture
def url(http_server):
    write_tars(http_server.root)
    return f"{http_server.url}/train-{{00..07}}.tar"


@pytest.fixture
def indexed(url, http_server):
    assert main(["index", str(http_server.root)]) == 0
    return url


def seen(batches):
    numbers = []
    for images, labels, *_ in batches:
        assert [number // 5 for number in numbers_in(images)] == labels.tolist()
        numbers += numbers_in(images)
    return numbers


@pytest.mark.parametrize("ranges", [True, False])
def test_an_epoch_has_each_sample_with_its_label_and_fields(url, http_server, device, ranges):
    http_server.ranges = ranges
    data = dm.TarShards(url, fields={"caption": "txt", "w": "json:w"}, window=3)
    assert isinstance(data, dm.TarShards)
    assert (len(data), len(data.classes)) == (40, 8)
    batches = list(small_loader(data, 8, device=device, fields=["index", "path", "caption", "w"]))
    assert sorted(numbers := seen(batches)) == list(range(40)) != numbers
    for images, _, fields in batches:
        numbers = numbers_in(images)
        assert fields["index"].tolist() == numbers
        assert fields["w"].tolist() == [n + 0.5 for n in numbers]
        assert fields["caption"] == [f"no. {n}" for n in numbers]
        assert fields["path"] == [f"{http_server.url}/train-0{n // 5}.tar/{n}.png" for n in numbers]
    assert len(downloads(http_server)) == 8


@pytest.mark.parametrize(
    "options", [{}, {"values": ["json:w", "cls"]}, {"labeled": False}, {"classes": CLASSES}]
)
def test_evaluation_equals_that_of_the_local_files(url, http_server, options):
    remote, local = (dm.TarShards(place, **options) for place in (url, http_server.root))
    assert (remote.classes, remote.notes) == (local.classes, local.notes)
    np.testing.assert_array_equal(remote.labels, local.labels)
    assert remote[-1][0] == local[-1][0]
    assert_same_batches(*(list(small_loader(d, 16, train=False)) for d in (remote, local)))


@pytest.mark.parametrize(
    "label",
    [lambda n: "cat" if n < 5 else "dog", lambda n: [n, n + 1][: 1 + n // 5], lambda n: n * 3],
)
def test_each_shards_labels_are_read_as_they_would_be_among_all(http_server, label):
    for n in range(2):
        write_tar(http_server.root / f"{n}.tar", samples(range(5 * n, 5 * n + 5), label))
    remote, local = dm.TarShards(f"{http_server.url}/*.tar"), dm.TarShards(http_server.root)
    assert remote.class_to_idx == local.class_to_idx
    picks = np.array([7, 0, 3])
    np.testing.assert_array_equal(remote.labels_of(picks), local.labels_of(picks))


def test_every_way_to_name_the_shards_gives_one_data_set(url, http_server, s3_bucket):
    for path in http_server.root.iterdir():
        s3_bucket.put(f"set/{path.name}", path.read_bytes())
    signed = [s3_bucket.signed(f"set/train-0{n}.tar") for n in range(8)]
    sets = [dm.TarShards(each) for each in (url, http_server.url, f"{http_server.url}/t*", signed)]
    for name in ("set", "set/*.tar"):
        sets.append(dm.TarShards(f"{s3_bucket.url}/{name}", storage_options=s3_bucket.options))
    assert len({data.fingerprint for data in sets}) == 1
    assert sorted(seen(small_loader(sets[-1], 20))) == list(range(40))


def test_a_survey_is_kept_until_its_shard_changes(url, http_server, tmp_path):
    dm.TarShards(url)
    http_server.requests.clear()
    write_tar(http_server.root / "train-07.tar", samples(range(35, 47)))
    data = dm.TarShards(url, download_folder=tmp_path / "empty")
    assert (len(data), len(data.classes), downloads(http_server)) == (47, 10, ["train-07.tar"])


def test_with_an_index_training_starts_on_one_window(indexed, http_server):
    data = dm.TarShards(indexed, window=2)
    assert (len(data), len(data.classes), len(http_server.requests)) == (40, 8, 1)
    assert len(seen([next(iter(small_loader(data, 1, decoder=dm.Decoder(prefetch=1))))])) == 1
    assert 1 <= len(downloads(http_server)) <= 3  # two steps plan the window and one shard more


@pytest.mark.parametrize("name", ["_info.json", "sizes.json"])
def test_published_counts_spare_the_survey_and_are_checked(url, http_server, name):
    sizes = {f"train-0{n}.tar": 5 + (n == 7) for n in range(8)}
    split = {"filenames": list(sizes), "shard_lengths": list(sizes.values())}
    about = sizes if name == "sizes.json" else {"splits": {"train": split}}
    (http_server.root / name).write_text(json.dumps(about), "utf-8-sig")
    data = dm.TarShards(url, CLASSES)
    assert (len(data), downloads(http_server)) == (41, [])
    assert data[12][1] == 2
    with pytest.raises(ValueError, match=f"6 samples in .*train-07.tar, as {name} says, got 5"):
        list(small_loader(data, 20, on_error="skip"))


def test_write_index_refuses_http_before_it_downloads(indexed, http_server):
    with pytest.raises(ValueError, match="--output"):
        dm.TarShards(indexed).write_index()
    assert downloads(http_server) == []


@pytest.mark.parametrize(("stated", "scanned"), [(0, 4), (3, 1), (4, 0)])
def test_img2dataset_states_each_shards_count(http_server, stated, scanned):
    for n in range(4):
        write_tar(http_server.root / f"0000{n}.tar", samples(range(5 * n, 5 * n + 5)))
    for n in range(stated):
        stats = {"count": 7, "successes": 5, "failed_to_download": 2, "failed_to_resize": 0}
        (http_server.root / f"0000{n}_stats.json").write_text(json.dumps(stats))
    data = dm.TarShards(f"{http_server.url}/{{00000..00003}}.tar", CLASSES)
    assert (len(data), len(downloads(http_server))) == (20, scanned)
    assert stated or sum("_stats" in request.path for request in http_server.requests) == 1
    assert sorted(seen(small_loader(data, 5))) == list(range(20))


@pytest.mark.parametrize("counts", ["index", "sizes.json"])
def test_captioned_shards_without_labels_start_from_their_counts(http_server, counts):
    for n in range(4):
        members = samples(range(5 * n, 5 * n + 5))
        kept = {name: content for name, content in members.items() if n == 3 or ".cls" not in name}
        write_tar(http_server.root / f"{n}.tar", kept)
    if counts == "index":
        assert main(["index", str(http_server.root), "--unlabeled"]) == 0
    else:
        (http_server.root / counts).write_text(json.dumps({f"{n}.tar": 5 for n in range(4)}))
    data = dm.TarShards(f"{http_server.url}/*.tar", fields={"caption": "txt"})
    assert (len(data), data.classes, downloads(http_server)) == (20, [], ["0.tar"])
    assert data.fields_of(np.array([7]), ["caption"]) == {"caption": ["no. 7"]}
    with pytest.raises(ValueError, match=r"label field in '0\.json'"):
        data[19]  # its shard alone has labels


@pytest.mark.parametrize(
    ("text", "complaint"),
    [('{"kind": "dali_mix.index", "version": 2, "sets": 1}', "newer"), ('{"kind"', "damaged")],
)
def test_an_index_that_cannot_be_read_is_named(url, http_server, text, complaint):
    (http_server.root / "dali_mix_index.json").write_text(text)
    with pytest.raises(ValueError, match=complaint):
        dm.TarShards(url)


def test_machines_fetch_their_share_and_a_machines_ranks_fetch_it_once(
    indexed, http_server, tmp_path, monkeypatch
):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    numbers = []
    for rank in range(4):
        data = dm.TarShards(indexed, download_folder=tmp_path / f"machine{rank // 2}")
        numbers += seen(small_loader(data, 5, rank=rank, world_size=4, train=False))
    assert sorted(numbers) == list(range(40))
    assert len(downloads(http_server)) == 8


def test_a_samplers_shards_are_downloaded_before_their_batch(indexed, http_server):
    loader = small_loader(dm.TarShards(indexed), 1, sampler=[*range(5, 25), 0], train=False)
    batches = iter(loader)
    assert seen([next(batches)]) == [5]
    deadline = time.monotonic() + 60
    while not any("00.tar" in request.path for request in http_server.requests):
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_an_outage_does_not_stop_a_checkpoint(indexed, http_server):
    loader = small_loader(dm.TarShards(indexed))
    http_server.fail(503)
    state = loader.state_dict() | {"epoch": 3}
    http_server.recover()
    (resumed := small_loader(dm.TarShards(indexed))).load_state_dict(state)
    assert resumed.epoch == 3


def test_a_state_resumes_exactly_and_on_another_number_of_machines(indexed):
    def loaders(world_size, state=None):
        for rank in range(world_size):
            data = dm.TarShards(indexed, window=2)
            loader = small_loader(data, 2, rank=rank, world_size=world_size, drop_last=False)
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)))
            yield loader

    numbers = []
    for loader in loaders(2):
        batches = iter(loader)
        numbers += seen(next(batches) for _ in range(4))
        state = loader.state_dict()
    assert_same_batches(list(list(loaders(2, state))[1]), list(batches))
    numbers += [number for loader in loaders(3, state) for number in seen(loader)]
    assert sorted(numbers) == list(range(40))


def test_a_split_keeps_to_its_shards_and_gather_restores_the_order(url):
    train, held_out = dm.TarShards(url, window=1).split(0.2)
    loader = small_loader(train, 4)
    batches = list(loader)
    assert all(len(set(labels.tolist())) == 1 for _, labels in batches)
    val = small_loader(held_out, 3, train=False, shuffle=True)
    rows = val.gather(torch.tensor(numbers := seen(val))).tolist()
    assert rows == sorted(numbers) != numbers
    assert sorted(rows + seen(batches)) == list(range(40))


def test_the_folder_stays_within_its_limit_and_a_window_must_fit(indexed, http_server, cache):  # noqa: F811
    shutil.rmtree(cache)
    limit = 5 * (http_server.root / "train-00.tar").stat().st_size
    numbers = []
    for batch in small_loader(dm.TarShards(indexed, window=2, max_download_bytes=limit), 2):
        numbers += seen([batch])
        assert sum(_size(path) for path in cache.glob("shards-*/*")) <= limit + 20
    assert sorted(numbers) == list(range(40))
    with pytest.raises(OSError, match=r"8 shards .* max_download_bytes=.*window="):
        list(small_loader(dm.TarShards(indexed, max_download_bytes=limit), on_error="skip"))


def _size(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def test_faults_are_retried_and_an_outage_is_not_skipped(indexed, http_server, tmp_path):
    for number, fault in enumerate([503, 429, "cut", "drop"]):
        http_server.fail(fault, 2, f"0{number}.tar")
    assert sorted(seen(small_loader(dm.TarShards(indexed), 20))) == list(range(40))
    loader = small_loader(dm.TarShards(indexed, download_folder=tmp_path), 20, on_error="skip")
    http_server.fail(503, path="03.tar")
    with pytest.raises(StorageError, match=r"train-03\.tar: HTTP 503"):
        list(loader)
    http_server.recover()
    assert (len(seen(loader)), loader.skipped) == (40, [])
    (http_server.root / "train-03.tar").unlink()
    with pytest.raises(FileNotFoundError, match=r"train-03\.tar"):
        list(small_loader(dm.TarShards(indexed), 20, on_error="skip"))


def test_a_batch_does_not_inherit_the_failure_of_an_earlier_download(monkeypatch):
    loads, begun, joined, loaded = ShardLoads(), threading.Event(), threading.Event(), []

    def failing(shard):
        begun.set()
        joined.wait()
        raise StorageError("an outage")

    loads.plan([3], failing)
    begun.wait()
    start_threads = loads._start_threads
    monkeypatch.setattr(loads, "_start_threads", lambda: (joined.set(), start_threads()))
    loads.now([3], loaded.append)
    assert loaded == [3]
    with pytest.raises(StorageError):
        loads.now([3], failing)


@pytest.mark.parametrize("sampler", [None, range(40)])
def test_a_cache_asks_for_no_version_on_the_training_thread(indexed, monkeypatch, sampler):
    data, threads, versions = dm.TarShards(indexed), set(), StreamedShards.versions

    def noted(*arguments):
        threads.add(threading.current_thread())
        return versions(*arguments)

    monkeypatch.setattr(StreamedShards, "versions", noted)
    with small_loader(data, 5, cache="disk", sampler=sampler) as loader:
        assert sorted(seen(loader)) == list(range(40))
    assert threads
    assert threading.current_thread() not in threads


def test_a_bad_image_is_named_or_replaced(url, http_server):
    write_tar(http_server.root / "train-01.tar", samples(range(5, 10)) | {"7.png": b"no image"})
    with pytest.raises(dm.BadImageError, match=r"7\.png in http.*train-01\.tar"):
        list(small_loader(dm.TarShards(url), 20))
    numbers = seen(small_loader(dm.TarShards(url), 20, on_error="skip"))
    assert (len(numbers), set(numbers)) == (40, set(range(40)) - {7})


def test_a_changed_shard_is_noticed(indexed, http_server, cache):  # noqa: F811
    data, shard = dm.TarShards(indexed), http_server.root / "train-00.tar"
    state, before = small_loader(data).state_dict(), data[0]
    write_tar(shard, samples([4, 3, 2, 1, 0]))
    assert data[0] == before != dm.TarShards(indexed)[0]
    with pytest.raises(ValueError, match="from another"):
        small_loader(dm.TarShards(indexed)).load_state_dict(state)
    shutil.rmtree(cache)
    with pytest.raises(ObjectChangedError, match=r"train-00\.tar"):
        list(small_loader(data, on_error="skip"))
    write_tar(shard, samples(range(5), lambda _: 8))
    with pytest.raises(ValueError, match="labels of 8 classes"):
        dm.TarShards(indexed)[0]
    write_tar(shard, samples(range(30)))
    with pytest.raises(ValueError, match=r"bytes in .*`dali-mix index`"):
        dm.TarShards(indexed)[0]


def test_without_versions_ranks_share_a_copy_and_a_later_data_set_does_not(http_server, cache):  # noqa: F811
    http_server.etags, shard = False, http_server.root / "a.tar"
    write_tar(shard, samples(range(20)))
    assert main(["index", str(shard)]) == 0
    shutil.rmtree(cache)
    ranks = [dm.TarShards(f"{http_server.url}/a.tar") for _ in range(2)]
    assert [data[19] for data in ranks] == [(image(19), 3)] * 2
    assert downloads(http_server) == ["a.tar"]
    write_tar(shard, samples(range(20)) | {"19.png": image(77), "19.cls": b"0"})
    assert dm.TarShards(f"{http_server.url}/a.tar")[19] == (image(77), 0)
    (http_server.root / "dali_mix_index.json").unlink()
    for label in (5, 6):
        write_tar(shard, samples(range(20)) | {"19.cls": b"%d" % label})
        assert len(dm.TarShards(f"{http_server.url}/a.tar").classes) == label + 1


def test_close_does_not_wait_for_a_download(indexed, http_server):
    http_server.fail("stall", path="01.tar")
    with small_loader(dm.TarShards(indexed), 5, train=False) as loader:
        batches = iter(loader)
        assert seen([next(batches)]) == list(range(5))
        deadline = time.monotonic() + 60
        while not any("01.tar" in request.path for request in http_server.requests):
            assert time.monotonic() < deadline
            time.sleep(0.005)
    # Waiting would have lasted until the request timed out and was repeated.
    assert sum("01.tar" in request.path for request in http_server.requests) == 1
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)


@pytest.mark.parametrize("as_part", [False, True])
def test_downloads_end_with_the_last_loader(indexed, http_server, tmp_path, as_part):
    data, others = dm.TarShards(indexed), set(threading.enumerate())
    data._files.size(1)  # so that it is the download that stalls
    http_server.fail("stall", path="01.tar")
    given = torch.utils.data.Subset(data, range(30)) if as_part else data
    first, last = (small_loader(given, 5, train=False) for _ in range(2))
    for loader in (first, last):
        assert seen([next(iter(loader))]) == list(range(5))
    first.close()
    while "train-01.tar" not in downloads(http_server):
        time.sleep(0.005)
    assert list(tmp_path.rglob("*.partial"))
    last.close()
    threads = [t for t in set(threading.enumerate()) - others if t.name == "dali_mix_shards"]
    for thread in threads:
        thread.join(10)
        assert not thread.is_alive()
    assert not list(tmp_path.rglob("*.partial"))
    http_server.recover()
    assert seen(last) == list(range(len(given)))


def test_a_faulty_pattern_is_named_without_its_signature(http_server):
    with pytest.raises(ValueError, match=r"braces in pairs.*/\{0\.\.3\.tar$") as caught:
        dm.TarShards(f"{http_server.url}/{{0..3.tar?sig=hush")
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    "form", ["pipe:curl {}/a.tar -H 'Authorization:Bearer hush'", "simplecache::{}/a.tar?sig=hush"]
)
def test_a_command_or_a_chain_is_refused_without_its_secret(http_server, form):
    with pytest.raises(ValueError, match="plain URL") as caught:
        dm.TarShards(form.format(http_server.url))
    assert "hush" not in str(caught.value)


def test_the_index_command_asks_for_an_output_before_it_downloads(url, http_server, capsys):
    assert main(["index", url]) == 1
    assert "--output" in capsys.readouterr().err
    assert downloads(http_server) == []


def test_files_are_private_and_show_no_secret_and_no_members_name(http_server, cache, tmp_path):  # noqa: F811
    escape = f"../../../../../../..{tmp_path}/escaped"
    members = {f"{escape}{name}": content for name, content in samples(range(4)).items()}
    write_tar(http_server.root / "a.tar", members)
    http_server.token = "hush"
    data = dm.TarShards(f"{http_server.url}/a.tar?token=hush")
    loader = small_loader(data, fields=["path"])
    assert "hush" not in repr([list(loader), loader.state_dict(), data.describe(0), data.shards])
    assert os.listdir(tmp_path) == ["cache"]
    for folder in ("surveys", f"shards-{os.getuid()}"):
        assert not (cache / folder).stat().st_mode & 0o077
        for path in (cache / folder).iterdir():
            assert b"hush" not in path.name.encode() + path.read_bytes()


def test_a_copy_in_another_process_starts_its_own_threads(url):
    data = dm.TarShards(url)
    assert data[3] == pickle.loads(pickle.dumps(data))[3]


def test_the_index_command_keeps_other_splits_and_writes_to_a_bucket(
    url, http_server, s3_bucket, tmp_path
):
    write_tars(http_server.root, 2, "val")
    for pattern in ("train-*", "val-*", "val-*"):
        assert main(["index", f"{http_server.root}/{pattern}"]) == 0
    sets = json.loads((http_server.root / "dali_mix_index.json").read_text())["sets"]
    assert [len(each["shards"]) for each in sets] == [8, 2]
    assert len(dm.TarShards(f"{http_server.url}/val-*").classes) == 2
    assert main(["index", url, "--output", str(tmp_path / "index.json")]) == 0
    s3_bucket.put("a.tar", (http_server.root / "val-01.tar").read_bytes())
    assert main(["index", s3_bucket.url]) == 0
    written = s3_bucket.client.get_object(Bucket=s3_bucket.name, Key="dali_mix_index.json")
    assert json.load(written["Body"])["sets"][0]["shards"]["a.tar"][0] == 5


def test_cached_images_need_no_shard_and_a_new_version_is_not_served_from_the_cache(
    url,
    http_server,
    cache,  # noqa: F811
):
    first = list(small_loader(dm.TarShards(url), 20, cache="disk"))
    size = (http_server.root / "train-00.tar").stat().st_size
    for path in cache.glob("shards-*/*"):
        if path.stat().st_size == size:
            path.unlink()
    http_server.requests.clear()
    assert_same_batches(list(small_loader(dm.TarShards(url), 20, cache="disk")), first)
    assert downloads(http_server) == []
    write_tar(http_server.root / "train-00.tar", samples(range(45, 50)))
    assert sorted(seen(small_loader(dm.TarShards(url), 20, cache="disk")))[-1] == 49


@pytest.mark.parametrize("kind", [dm.TarShards, dm.ParquetShards])
def test_a_later_run_with_a_full_cache_needs_no_evicted_shard(http_server, rng, kind):
    for n in range(8):
        numbers, padding = range(5 * n, 5 * n + 5), rng.bytes(20_000)
        write_tar(http_server.root / f"{n}.tar", samples(numbers) | {"README": 5 * padding})
        images = [image(number) + padding for number in numbers]
        write_parquet(http_server.root / f"{n}.parquet", numbers, image=images)

    def run():
        http_server.requests.clear()
        data = kind(http_server.url, window=1, max_download_bytes=500_000)
        with small_loader(data, 5, cache="disk") as loader:
            return list(loader)

    first = run()
    assert_same_batches(run(), first)
    assert downloads(http_server) == []


def test_labels_of_cached_images_stay_at_hand(url, http_server, cache, monkeypatch):  # noqa: F811
    monkeypatch.setattr("dali_mix.data.shard_stream._SAMPLES_IN_MEMORY", 0)
    loader = small_loader(dm.TarShards(url, window=1), 5, cache="ram")
    for _ in range(3):
        list(loader)
    for path in cache.glob("shards-*/" + "?" * 32):
        path.unlink()
    http_server.requests.clear()
    assert sorted(seen(loader)) == list(range(40))
    assert downloads(http_server) == []
