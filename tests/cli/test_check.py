import json
import os
import re
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dali_mix as dm
from dali_mix.cli import main
from dali_mix.data import tar_index
from tests.data.image_files import bad_files, good_files, picture, saved
from tests.data.shard_sets import write_parquet
from tests.detection.test_voc import an_object, xml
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
    errors = [line for line in lines if ": warning: " not in line]
    assert [line.split(": ")[0] for line in errors] == sorted(loader.skipped)
    assert sorted(loader.skipped) == sorted(map(str, (tmp_path / "bad").iterdir()))
    assert f"{len(bad) + 1} of {len(loader.dataset)} images" in messages
    assert "100%" in messages
    assert sorted(tmp_path.rglob("*")) == before


def test_a_folder_of_parquet_files_is_read_as_shards(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("DALI_MIX_CACHE", str(tmp_path / ".cache"))
    write_parquet(tmp_path / "train-0.parquet", range(7))
    status, lines, messages = check(capsys, tmp_path)
    assert (status, lines) == (0, [])
    assert "Read 7 images from Parquet shards" in messages


def test_a_file_that_libjpeg_only_warns_about_is_named_and_passes(tmp_path, capsys):
    (tmp_path / "a.jpg").write_bytes(good_files()["stray_bytes.jpg"])
    (tmp_path / "b.jpg").write_bytes(saved(picture()))
    status, (line,), _ = check(capsys, tmp_path)
    assert (status, line.startswith(f"{tmp_path}/a.jpg: warning: Corrupt JPEG")) == (0, True)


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


@pytest.fixture
def pets(tmp_path, monkeypatch):
    """Two cats and a dog, as class folders, a list and a shard."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tar_index, "cache_folder", lambda: tmp_path / "cache")
    rows = ["file,kind,home,weight"]
    with tarfile.open("pets.tar", "w") as archive:
        for n, (kind, size) in enumerate([("cat", (30, 20)), ("cat", (50, 10)), ("dog", (40, 60))]):
            Path("pets", kind).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", size).save(f"pets/{kind}/{n}.png")
            archive.add(f"pets/{kind}/{n}.png", f"{n}.png")
            Path("kind").write_text(kind)
            archive.add("kind", f"{n}.kind")
            rows.append(f"{kind}/{n}.png,{kind},{'in' if n else 'out'},{n + 0.5}")
    Path("pets.csv").write_text("\n".join(rows))


@pytest.mark.usefixtures("pets")
@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("pets", "2 classes, with their images: cat (2), dog (1)"),
        ("pets --classes owl dog cat", "owl (0), dog (1), cat (2)"),
        ("pets --unlabeled", "No labels"),
        ("pets.csv --root pets --label home", "in (2), out (1)"),
        ("pets.csv --root pets --path 0 --label 1", "cat (2), dog (1)"),
        ("pets.csv --root pets --values weight --fields home", "from 0.5 to 2.5, mean 1.5"),
        ("pets.tar --label kind", "cat (2), dog (1)"),
        ("pe*.tar --unlabeled", "from tar shards"),
    ],
)
def test_it_says_what_was_read(capsys, arguments, said):
    status, lines, messages = check(capsys, *arguments.split())
    assert (status, lines) == (0, [])
    assert "Read 3 images" in messages
    assert said in messages
    assert "widths 30 to 50 (median 40), heights 10 to 60 (median 20)" in messages


@pytest.mark.usefixtures("pets")
def test_labels_that_would_stop_a_run_do_not_hide_bad_images(capsys):
    Path("pets/dog/2.png").write_bytes(b"")
    status, lines, _ = check(capsys, "pets.csv", "--root", "pets")
    assert status == 1
    assert "--label" in lines[0]
    assert lines[1].endswith("dog/2.png: it is empty")

    Path("gaps.csv").write_text("file,label\ncat/0.png,cat\ncat/1.png,\n")
    status, (line,), messages = check(capsys, "gaps.csv", "--root", "pets")
    assert (status, "line 3" in line) == (1, True)
    assert "0 of 2 images" in messages


@pytest.mark.usefixtures("pets")
@pytest.mark.parametrize("arguments", ["pets --root .", "pets.csv --crowds", "pets.tar --path 0"])
def test_an_option_of_another_kind_of_data_is_an_error(capsys, arguments):
    status, lines, messages = check(capsys, *arguments.split())
    assert (status, lines) == (1, [])
    assert f"got {arguments.split()[1]}" in messages


@pytest.mark.parametrize(
    "arguments", [".", "boxes.json", ". --annotations boxes.json", ". --split list.txt"]
)
def test_annotations_are_checked_against_their_images(tmp_path, monkeypatch, capsys, arguments):
    monkeypatch.chdir(tmp_path)
    content = {"images": [], "annotations": [], "categories": [{"id": 4, "name": "cat"}]}
    for name, width in {"a": 30, "b": 31, "gone": 30}.items():
        Path(f"{name}.xml").write_text(
            xml(an_object("cat", 1, 1, 5, 5), image=f"{name}.png", width=width)
        )
        content["images"].append(
            {"id": name, "file_name": f"{name}.png", "width": width, "height": 20}
        )
        content["annotations"].append({"image_id": name, "category_id": 4, "bbox": [0, 0, 5, 5]})
    for name in "a", "b", "other":
        Image.new("RGB", (30, 20)).save(f"{name}.png")
    Path("boxes.json").write_text(json.dumps(content))
    Path("list.txt").write_text("a\nb\ngone\n")

    status, (resized, gone), messages = check(capsys, *arguments.split())
    assert status == 1
    assert re.search(r"b\.png.*31×20.*has 30×20", resized)
    assert "gone.png" in gone
    assert "with their boxes: cat (3)" in messages
    assert ("such as other.png" in messages) != ("--split" in arguments)
    assert "--root" not in messages
    Path("empty").mkdir()
    assert "--root names it" in check(capsys, "boxes.json", "--root", "empty")[2]


def test_of_many_classes_it_shows_the_largest_and_the_smallest(tmp_path, capsys):
    Image.new("RGB", (3, 2)).save(tmp_path / "a.png")
    (tmp_path / "list.csv").write_text("file,label\na.png,7\na.png,7\na.png,499\n")
    messages = check(capsys, tmp_path / "list.csv")[2]
    assert "500 classes, of which 498 have no images" in messages
    assert "most images: 7 (2), 499 (1)" in messages
    assert "all 3×2" in messages


def test_deep_images_need_their_range(tmp_path, capsys):
    Image.fromarray(np.linspace(-500, 900, 64, dtype=np.float32).reshape(8, 8)).save(
        tmp_path / "a.tif"
    )
    status, (line,), _ = check(capsys, tmp_path)
    assert (status, "--value-range" in line) == (1, True)
    assert check(capsys, tmp_path, "--value-range", -500, 900)[:2] == (0, [])


IN_PYTHON = """
import numpy as np
from torch.utils.data import Subset
import dali_mix as dm

pairs = [("pets/cat/0.png", "cat"), ("pets/gone.png", "cat"), ("pets/dog/2.png", "dog")]
grey = dm.ImageArray(np.zeros((3, 4, 5), np.uint8), ["a", "b", "a"])

def dogs():
    return Subset(dm.ImageFolder("pets"), [2])

def boxes():
    return Subset(dm.VOCDetection("pets/cat"), [0])
"""


@pytest.mark.usefixtures("pets")
@pytest.mark.parametrize(
    ("name", "status", "said"),
    [
        ("pairs", 1, "1 of 3 images cannot"),
        ("grey", 0, "all 5×4"),
        ("dogs", 0, "cat (0), dog (1)"),
        ("boxes", 0, "with their boxes: owl (1)"),
        ("cats", 1, "has no attribute 'cats'"),
    ],
)
def test_it_takes_a_data_set_from_python(capsys, monkeypatch, name, status, said):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path(f"my_{name}.py").write_text(IN_PYTHON)
    Path("pets/cat/0.xml").write_text(xml(an_object("owl", 1, 1, 5, 5), image="0.png", width=30))
    found, _, messages = check(capsys, f"my_{name}:{name}")
    assert (found, said in messages) == (status, True)
    if status == 0:
        assert main(["preview", f"my_{name}:{name}", "--size", "32"]) == 0


@pytest.mark.usefixtures("pets")
def test_a_field_that_would_stop_a_run_is_found(capsys):
    status, _, messages = check(capsys, "pets.csv", "--root=pets", "--label=kind", "--fields=age")
    assert (status, "0 of 3 images" in messages) == (1, True)


@pytest.mark.usefixtures("pets")
@pytest.mark.parametrize("more", [[], ["--unlabeled"]])
def test_a_list_without_labels_keeps_to_its_split(capsys, more):
    image = next(Path("pets/cat").iterdir())
    Path("bare.csv").write_text(f"file,split\nmissing.jpg,train\n{image},test\n")
    status, lines, messages = check(capsys, "bare.csv", "--split", "test", *more)
    assert (status, lines) == (0, [])
    assert "Read 1 images" in messages
