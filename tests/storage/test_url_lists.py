"""`ImageList` with URLs, against the same files on disk."""

import logging
import pickle
import shutil
import traceback
from functools import partial

import pytest

import dali_mix as dm
from dali_mix.cli import main
from tests.engine.runs import labels_in
from tests.support import assert_same_batches, small_loader

SECRET = "".join(["s3cr", "3t"])  # tracebacks quote source lines


@pytest.fixture
def served(http_server, photo_folder):
    """The photographs' relative names, and their labels."""
    shutil.copytree(photo_folder, http_server.root, dirs_exist_ok=True)
    names = sorted(str(path.relative_to(photo_folder)) for path in photo_folder.glob("*/*"))
    return names, [name[0] for name in names]


def rows_of(paths, labels, separator=","):
    return "".join(f"{path}{separator}{label}\n" for path, label in zip(paths, labels, strict=True))


def test_urls_give_the_batches_of_local_files(http_server, s3_bucket, served, photo_folder):
    names, labels = served
    local = small_loader(dm.ImageList(names, labels, root=photo_folder))
    state, expected = local.state_dict(), list(local)
    on_s3 = [s3_bucket.put(name, (photo_folder / name).read_bytes()) for name in names]
    choices = zip(names, on_s3, strict=True)
    mixed = [
        [name, f"{http_server.url}/{name}", url][n % 3] for n, (name, url) in enumerate(choices)
    ]
    by_scheme = {"s3": s3_bucket.options}
    for data in (
        dm.ImageList(names, labels, root=http_server.url),
        dm.ImageList(map(s3_bucket.signed, names), labels),
        pickle.loads(pickle.dumps(dm.ImageList(on_s3, labels, storage_options=s3_bucket.options))),
    ):
        loader = small_loader(data, seed=1)
        loader.load_state_dict(state)
        assert_same_batches(loader, expected)
    data = dm.ImageList(mixed, labels, root=photo_folder, storage_options=by_scheme)
    assert_same_batches(small_loader(data), expected)


@pytest.mark.parametrize("separator", [",", "\t", " "])
@pytest.mark.parametrize("form", ["{name}", "/{name}", "{url}/{name}", "{url}/{name}?sig=1"])
def test_list_files_at_urls(http_server, served, photo_folder, form, separator):
    names, labels = served
    cells = [form.format(url=http_server.url, name=name) for name in names]
    (http_server.root / "list.csv").write_text(rows_of(cells, labels, separator))
    data = dm.ImageList.from_csv(f"{http_server.url}/list.csv")
    assert [data.describe(n) for n in range(24)] == [f"{http_server.url}/{name}" for name in names]
    assert data[23] == ((photo_folder / names[23]).read_bytes(), 2)


def test_odd_names_and_urls_without_an_extension(http_server, tmp_path):
    names = ["a #1?%20ü.jpg", "42"]
    for name in names:
        (http_server.root / name).write_text(name)
    assert dm.ImageList(names, root=http_server.url)[0][0].decode() == names[0]
    (tmp_path / "list.csv").write_text(f"url,label\n{http_server.url}/42,cat\n")
    assert dm.ImageList.from_csv(tmp_path / "list.csv")[0] == (b"42", 0)
    with pytest.raises(FileNotFoundError, match="found none"):
        dm.ImageList.from_csv(write(tmp_path, "gone.jpg,cat\n"), root=http_server.url)


def write(folder, text):
    (folder / "other.csv").write_text(text)
    return folder / "other.csv"


def test_skip_passes_over_missing_objects_but_not_over_an_outage(http_server, served):
    names, _ = served
    data = dm.ImageList(names, range(24), root=http_server.url)
    (http_server.root / names[5]).unlink()
    http_server.fail(503, 2, names[9])
    with small_loader(data, train=False, crop=dm.Resize(8), on_error="skip") as loader:
        assert labels_in(loader) == [n for n in range(24) if n != 5]
    http_server.fail(503, path=names[9])
    seen = []
    with pytest.raises(dm.StorageError, match=f"{names[9]}: HTTP 503"):
        seen.extend(loader)
    assert labels_in(seen) == [0, 1, 2, 3, 4, 6, 7]
    assert loader.skipped == [f"{http_server.url}/{names[5]}"]


def test_a_signature_shows_nowhere(http_server, served, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    (names, labels), http_server.token = served, SECRET
    signed = [f"{http_server.url}/{name}?sig={SECRET}" for name in names]
    (http_server.root / names[0]).write_text("no image")
    (http_server.root / "list.csv").write_text(rows_of(signed, labels))
    data = dm.ImageList.from_csv(f"{http_server.url}/list.csv?sig={SECRET}")
    cache = dm.Cache("disk", folder=tmp_path / "cache")
    with small_loader(data, fields=["path"], on_error="skip", cache=cache) as loader:
        shown = [[fields for *_, fields in loader], loader.skipped, loader.state_dict(), data.notes]
    faulty = write(tmp_path, rows_of(signed, labels) + f"{signed[0]},a,b,c\n")
    for fail in (lambda: list(small_loader(data)), lambda: dm.ImageList.from_csv(faulty)):
        with pytest.raises(ValueError, match=names[0]) as caught:
            fail()
        shown += [*traceback.format_exception(caught.value), caught.value.__context__]
    stored = [(file, file.read_bytes()) for file in cache.folder.rglob("*") if file.is_file()]
    assert stored
    assert SECRET not in f"{shown} {stored} {caplog.text}"


def test_a_disk_cache_asks_once_in_a_run_and_notices_a_change(http_server, served, tmp_path):
    (names, labels), cache = served, dm.Cache("disk", folder=tmp_path)

    def run(**options):
        data = dm.ImageList(names, labels, root=http_server.url)
        with small_loader(data, **options) as loader:
            http_server.requests.clear()
            batches = list(loader) + list(loader)
        whole = [request.path for request in http_server.requests if "Range" not in request.headers]
        return batches, sorted(whole), len(http_server.requests)

    assert run(cache=cache)[1:] == (names, 2 * len(names))
    shutil.copy(http_server.root / names[0], http_server.root / names[1])
    batches, fetched, requests = run(cache=cache)
    assert (fetched, requests) == ([names[1]], len(names) + 1)
    assert_same_batches(batches, run(cache="ram")[0])


@pytest.mark.parametrize(
    "kind", [small_loader, dm.ImageFolder, dm.VOCDetection, dm.YoloDetection, "COCO", "masks"]
)
def test_a_url_for_local_data_is_refused_without_its_secret(tmp_path, kind):
    url = f"http://me:{SECRET}@127.0.0.1/data?sig={SECRET}"
    pairs = {"COCO": dm.CocoDetection, "masks": dm.SegmentationFolder}
    opener = partial(pairs[kind], tmp_path) if kind in pairs else kind
    with pytest.raises(FileNotFoundError, match=r"the URL http://127.0.0.1/data; .*TarShards"):
        opener(url)


def test_a_bare_list_of_urls_is_refused_without_their_secrets():
    with pytest.raises(ValueError, match=r"got 'http://127.0.0.1/a.jpg';"):
        small_loader([f"http://me:{SECRET}@127.0.0.1/a.jpg?sig={SECRET}"] * 4)


def test_the_command_line_refuses_coco_at_a_url_without_its_secret(capsys):
    assert main(["check", f"http://me:{SECRET}@127.0.0.1/a.json"]) == 1
    assert "the URL http://127.0.0.1/a.json;" in capsys.readouterr().err
