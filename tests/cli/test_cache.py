import pytest
from PIL import Image

import dali_mix as dm
from dali_mix.cli import main
from dali_mix.decode.read import Reader
from tests.data.shard_sets import write_tars
from tests.support import numbers_in, small_loader, write_numbered


@pytest.fixture
def cache(tmp_path, capsys):
    def run(*arguments):
        status = main(["cache", *map(str, arguments), "--folder", str(tmp_path / "cache")])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("form", [{}, {"short_side": 8, "quality": 95}], ids=str)
def test_a_loader_finds_what_was_filled(cache, numbered_folder, tmp_path, monkeypatch, form):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in form.items()]
    status, out, _ = cache(numbered_folder, "--device=cpu", *flags)
    assert (status, out.split(" images")[0]) == (0, "37 of 37")
    monkeypatch.delattr(Reader, "read")
    settings = dm.Cache("disk", folder=tmp_path / "cache", **form)
    for images, targets in small_loader(numbered_folder, cache=settings):
        assert numbers_in(images) == targets.tolist()


def test_images_with_masks_are_filled(cache, tmp_path, monkeypatch):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
        Image.new("L", (12, 10), 200).save(tmp_path / name / "0.png")
    options = "--classes", "sky", "--ignore-index=200", "--device=cpu"
    assert cache(tmp_path, *options)[0] == 0
    monkeypatch.delattr(Reader, "read")
    data = dm.SegmentationFolder(tmp_path / "images", tmp_path / "masks")
    settings = dm.Cache("disk", folder=tmp_path / "cache")
    assert len(list(dm.SegmentationLoader(data, 1, size=8, cache=settings, device="cpu"))) == 1


def test_stores_are_listed_and_cleared_and_nothing_else(cache, numbered_folder, tmp_path):
    assert "No images are cached" in cache()[2]
    cache(numbered_folder)
    cache(numbered_folder, "--channels=1")
    (tmp_path / "cache/images-mine").mkdir()
    (tmp_path / "cache" / f"images-{'a' * 32}").symlink_to(numbered_folder)
    first, second = cache()[1].splitlines()
    assert f"37 images  {numbered_folder}" in first
    assert cache("--clear", "nonsense")[0] == cache("--clear", "--quality=9")[0] == 1
    assert cache(numbered_folder, "--clear")[0] == 1
    assert cache("--clear", first.split()[0])[0] == 0
    assert cache()[1].splitlines() == [second]
    cache("--clear")
    assert len(list((tmp_path / "cache").iterdir())) == 2
    assert len(list(numbered_folder.glob("*/*"))) == 37


def test_images_that_are_left_out_are_counted(cache, tmp_path):
    (write_numbered(tmp_path / "data", 8) / "003/image.png").write_bytes(b"")
    status, out, err = cache(tmp_path / "data", "--budget", 5 * 368)
    assert (status, out.split(" images")[0]) == (1, "5 of 8")
    assert "1 cannot be loaded" in err
    assert "2 found no room" in err


def test_downloaded_shards_are_listed_and_cleared(cache, http_server, tmp_path, monkeypatch):
    monkeypatch.setenv("DALI_MIX_CACHE", str(tmp_path / "cache"))
    write_tars(http_server.root)
    url = f"{http_server.url}/train-{{00..07}}.tar"
    dm.TarShards(url)  # which downloads the shards to count their samples
    name, megabytes, _ = cache()[1].split(maxsplit=2)
    assert (name, float(megabytes) > 0) == ("shards", True)
    assert cache("--clear", "shards")[1].startswith("removed shards")
    assert "No images are cached" in cache()[2]
