import os
import tarfile

import pytest

import dali_mix as dm
from dali_mix.cli import main
from dali_mix.data import tar_index
from tests.data.image_files import bad_files, good_files, picture, saved
from tests.support import small_loader

pytestmark = pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")


def check(capsys, *arguments):
    status = main(["check", *map(str, arguments), "--threads", "2"])
    output = capsys.readouterr()
    return status, output.out.splitlines(), output.err


def test_it_lists_just_the_files_that_the_loader_skips(tmp_path, capsys):
    bad = {name: content for name, (content, _) in bad_files().items()}
    for folder, files in (("good", good_files()), ("bad", bad)):
        (tmp_path / folder).mkdir()
        for name, content in files.items():
            (tmp_path / folder / name).write_bytes(content)
    (tmp_path / "bad/link.jpg").symlink_to("nowhere")
    before = sorted(tmp_path.rglob("*"))

    status, lines, messages = check(capsys, tmp_path)
    loader = small_loader(tmp_path, 128, train=False, on_error="skip")
    list(loader)
    assert status == 1
    assert [line.split(": ")[0] for line in lines] == sorted(loader.skipped)
    assert sorted(loader.skipped) == sorted(map(str, (tmp_path / "bad").iterdir()))
    assert f"{len(bad) + 1} of {len(loader.dataset)} images" in messages
    assert "100%" in messages
    assert sorted(tmp_path.rglob("*")) == before


def test_a_clean_folder_passes(photo_folder, capsys):
    status, lines, messages = check(capsys, photo_folder / "a")
    assert (status, lines) == (0, [])
    assert f"0 of {len(dm.ImageFolder(photo_folder)) // 3} images" in messages


def test_each_name_is_one_harmless_line(tmp_path, capsys):
    for name in ("a\nb", "c\x1b[2J", "d\u202e", os.fsdecode(b"e\xff"), "f 猫"):
        (tmp_path / f"{name}.jpg").touch()
    shown = [r"a\nb", r"c\x1b[2J", r"d\u202e", r"e\udcff", "f 猫"]
    assert check(capsys, tmp_path)[1] == [f"{tmp_path}/{name}.jpg: it is empty" for name in shown]


def test_lists_and_shards_can_be_checked(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tar_index, "cache_folder", lambda: tmp_path / "cache")
    (tmp_path / "a.jpg").write_bytes(saved(picture()))
    (tmp_path / "b.jpg").touch()
    (tmp_path / "more").mkdir()
    (tmp_path / "more/list.csv").write_text("a.jpg,1\nb.jpg,2\n")
    with tarfile.open(tmp_path / "more/0.tar", "w") as archive:
        for name in ("a.jpg", "b.jpg"):
            archive.add(tmp_path / name, name)
    listed = check(capsys, tmp_path / "more/list.csv", "--root", tmp_path)[1]
    assert listed == [f"{tmp_path}/b.jpg: it is empty"]
    for shards in ("more", "more/0.tar"):
        assert check(capsys, tmp_path / shards)[1] == [
            f"b.jpg in {tmp_path}/more/0.tar: it is empty"
        ]


@pytest.mark.parametrize(("name", "message"), [("missing", "does not exist"), (".", "with none")])
def test_nothing_to_check_is_an_error(tmp_path, capsys, name, message):
    status, _, messages = check(capsys, tmp_path / name)
    assert status == 1
    assert message in messages
