import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import dali_mix as dm
from dali_mix.data import paths
from tests.support import numbers_in, small_loader

PATHS, LABELS = ["cat/1.jpg", "dog/a b.JPG", "é/猫.png"], ["cat", "big dog", "café"]


def table(separator=",", header=("path", "label"), end="\n"):
    rows = [header, *zip(PATHS, LABELS, strict=True)]
    return "".join(separator.join(row) + end for row in rows if row)


@pytest.fixture
def read(tmp_path):
    for name in [*PATHS, "dog/x,y.jpg", "dog/bare"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def read(content, **options):
        (tmp_path / "list.csv").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return dm.ImageList.from_csv(tmp_path / "list.csv", **options)

    return read


SAME_TABLE = {
    "clean": table(),
    "semicolons": table(";"),
    "tabs": table("\t"),
    "bars": table("|"),
    "spaces around cells": table(" , "),
    "quoted": '"' + table('","', end='"\n"')[:-1],
    "CRLF": table(end="\r\n"),
    "CR": table(end="\r"),
    "no last newline": table()[:-1],
    "UTF-8 mark": table().encode("utf-8-sig"),
    "UTF-16": table("\t", end="\r\n").encode("utf-16"),
    "empty rows": "\n" + table(end="\n,\n\n"),
    "empty last column": table(end=",\n"),
    "title": "Pets, spring; final\n\n" + table(),
    "title and no header": "Pets\n" + table(header=()),
    "Excel's hint": "sep=;\n" + table(";"),
    "comments": "# made by a script\n" + table() + "# the end\n",
    "letter case": table(header=("File Name", "LABEL")),
    "other names": table(";", header=("Datei", "Klasse")),
    "no header": table(header=()),
    "two files joined": table().replace("dog/", "path,label\ndog/"),
    "backslashes": table().replace("/", "\\"),
    "label first": "".join(f"{label},{path}\n" for path, label in zip(PATHS, LABELS, strict=True)),
    "pandas' index": ",path,kind\n" + "".join(f"{n},{PATHS[n]},{LABELS[n]}\n" for n in range(3)),
    "more columns": "#,class,notes,image\n"
    + "".join(f'{n},{LABELS[n]},"a;\nb",{PATHS[n]}\n' for n in range(3)),
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_a_list_as_people_save_it(tmp_path, read, form):
    data = read(SAME_TABLE[form])
    assert [data[n][0] for n in range(len(data))] == [str(tmp_path / path) for path in PATHS]
    assert (data.classes, data.labels.tolist()) == (["big dog", "café", "cat"], [2, 0, 1])


@pytest.mark.parametrize(
    ("content", "options", "labels"),
    [
        ("cat/1.jpg 10\ndog/a b.JPG  2\n", {}, [10, 2]),
        ('cat/1.jpg,3.0\n"dog/x,y.jpg",1E+01\ndog/bare,007\n', {}, [3, 10, 7]),
        ("cat/1.jpg,10\ndog/bare,2\n", {"classes": ["1", "10", "2"]}, [1, 2]),
        ("cat/1.jpg,1\ndog/bare,0\n", {"classes": ["x", "y"]}, [1, 0]),
        ("cat/1.jpg,a\ndog/bare,A\n", {"classes": ["a", "A"]}, [0, 1]),
        ("cat/1.jpg\ndog/a b.JPG\n", {"labeled": False}, [-1, -1]),
        ("path\ncat/1.jpg\n", {"labeled": False}, [-1]),
        ("cat/1.jpg,x,4\n", {"label": 2}, [4]),
        ("a,b,c,d\nmask.png,cat/1.jpg,3,4\n", {"path": "B", "label": "d"}, [4]),
        ("path,tags\ncat/1.jpg,b a\ndog/bare,\n", {"label_separator": " "}, [[1, 1], [0, 0]]),
        ("path;x;y\ncat/1.jpg;0,25;0,75\n", {"label": ["y", "x"]}, [[0.75, 0.25]]),
        ("path,x,y\ncat/1.jpg,TRUE,0\n", {"label": ["x", "y"]}, [[1, 0]]),
        ("cat/1.jpg,é\n".encode("cp1252"), {"encoding": "cp1252", "classes": ["a", "é"]}, [1]),
    ],
)
def test_columns_and_kinds_of_label(read, content, options, labels):
    data = read(content, **options)
    assert data.labels_of(np.arange(len(data))).tolist() == labels


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "expected rows with an image's path"),
        ("path,label\n", "expected rows with an image's path"),
        ("path\ncat/1.jpg\n", "one label column"),
        ("id,path\n7,cat/1.jpg\n", "one label column"),
        ("path,x,y\ncat/1.jpg,1,2\n", r"one label column.*\['path', 'x', 'y'\]"),
        ("a,b,label\ncat/1.jpg,mask.png,1\n", "one column of paths"),
        ("path,label\nno extension,cat\ncat/1.jpg,cat\n", "image's path in line 2"),
        (table() + "cat/1.jpg,\n", "label in line 5, got an empty cell"),
        (table() + "dog/x,y.jpg,dog\n", "2 cells in line 5, got 3"),
        (table() + "Total,3\n", "image's path in line 5"),
        (table() + "cat/1.jpg,NA\n", "'NA' in line 5"),
        (table() + "cat/1.jpg,Cat\n", "one spelling.* 'cat' in line 2 and 'Cat' in line 5"),
        ('path,label,note\ncat/1.jpg,a,"5 inch\ncat/1.jpg,b,\n', "closing quote"),
        ("cat/1.jpg,1\ncat/1.jpg,#DIV/0!\n", "all names or all numbers.* line 2"),
        ("cat/1.jpg,0.5\n", "class number.* '0.5' in line 1"),
        ("cat/1.jpg;1.000\n", "class number.* '1.000' in line 1"),
        ("cat/1.jpg,-1\ndog/bare,1\n", "class number.* '-1' in line 1"),
        ("cat/1.jpg,café\n".encode("cp1252"), "encoding= names another"),
    ],
)
def test_a_list_in_doubt_is_refused_with_the_cause(read, content, message):
    with pytest.raises(ValueError, match=rf"list\.csv: .*{message}"):
        read(content)


def test_a_wrong_root_is_found_at_once(tmp_path, read):
    with pytest.raises(FileNotFoundError, match="root= says where"):
        read(table(), root=tmp_path / "cat")


def test_a_list_loads_and_pickles(numbered_folder):
    names = [Path(f"{number:03}/image.png") for number in (5, 30, 2)]
    data = pickle.loads(pickle.dumps(dm.ImageList(names, [5, 30, 2], root=numbered_folder)))
    ((images, labels),) = small_loader(data, train=False)
    assert numbers_in(images) == labels.tolist() == [5, 30, 2]


@pytest.mark.parametrize(
    ("given", "message"),
    [("a.csv", "from_csv"), ([], "at least one"), ([None], "got None"), (["a\0"], "position 0")],
)
def test_bad_paths_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        dm.ImageList(given)


def test_paths_come_back_whatever_folder_they_share(monkeypatch, rng):
    monkeypatch.setattr(paths, "_CHUNK", 2)
    folders = ["/d/a/", "/d/a/b/", "/d/ab/", "/d//", "/e/", "", "a/", "a/b/", "./a/"]
    for _ in range(300):
        names = [f"{rng.choice(folders[: rng.integers(1, 10)])}{n}.jpg" for n in range(7)]
        data = dm.ImageList(iter(names), root="/r")
        assert [Path(data[n][0]) for n in range(7)] == [Path("/r", name) for name in names]


def test_the_fingerprint_of_absolute_paths_survives_a_move():
    here, there, other = (
        dm.ImageList([os.path.join(root, path) for path in names], LABELS).fingerprint
        for root, names in (("/here", PATHS), ("/over/there", PATHS), ("/here", PATHS[::-1]))
    )
    assert here == there != other


def test_the_index_is_small_even_with_long_folders_and_many_labels():
    count, folder = 20_000, "/long" * 30
    tracemalloc.start()
    try:
        data = dm.ImageList(
            (f"{folder}/n{n % 999:08}/n{n % 999:08}_{n}.JPEG" for n in range(count)),
            ((n % 2000, 7, 8)[: n % 4] for n in range(count)),
        )
        used = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert used / len(data) < 150


@pytest.fixture
def rows(tmp_path, read):
    """Reads a list of the images a/1.jpg to a/6.jpg, and gives each one's number and label."""
    for name in [*(f"a/{n}.jpg" for n in range(1, 7)), "a/my photo 7.jpg", "a/8.jpg", "a/8.png"]:
        (tmp_path / "a").mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def rows(content, **options):
        data = read(content, **options)
        assert all(os.path.isfile(path) for path, _ in data)
        return [(int(path[-5]), np.array(label).tolist()) for path, label in data]

    return rows


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("n class_id family path\n1 3 9 a/1.jpg\n2 0 9 a/my photo 7.jpg\n", {}),
        ("5 a/1.jpg 3 9\n6 a/my photo 7.jpg 0 9\n", {"label": 2}),
        ("3 a/1.jpg\n0   a/my photo 7.jpg\n", {}),
        ('"path" "label"\n"1" "a/1.jpg" 3\n"2" "a/my photo 7.jpg" 0\n', {}),
        ("2\nyoung kind\na/1.jpg -1 3\na/my photo 7.jpg 1 0\n", {"label": "kind"}),
        ("a/1.jpg barn owl\na/my photo 7.jpg wren\n", {"classes": ["wren", "b", "c", "barn owl"]}),
        ("id,breed\na/1,3\na/my photo 7,0\n", {}),
        ("a/1\t3\na/my photo 7\t0\n", {}),
        ("/a/1.jpg,3\n/a/my photo 7.jpg,0\n", {}),
        ("D:\\work\\a\\1.jpg,3\nD:\\work\\a\\my photo 7.jpg,0\n", {}),
        ("/home/nobody/a/1.jpg,3\n/home/nobody/a/my photo 7.jpg,0\n", {}),
        ("thumbnail,image,label\na/2.jpg,a/1,3\na/2.jpg,a/my photo 7,0\n", {}),
        ("0,1\na/1.jpg,3\na/my photo 7.jpg,0\n", {}),
        ("a/1.jpg,3,train\na/2.jpg,1,val\na/my photo 7.jpg,0,Train\n", {"split": "train"}),
        ("a/1.jpg,3,train\na/my photo 7.jpg,0,val\n", {"split": ["train", "val"]}),
        ("a/1.jpg,3,train\na/my photo 7.jpg,0,val\n", {"fields": {"split": 2}}),
    ],
)
def test_every_way_to_write_two_samples(rows, content, options):
    assert rows(content, **options) == [(1, 3), (7, 0)]


def test_ids_are_told_from_labels_that_are_ids_too(tmp_path, rows):
    for content in (",id,label\n1,2,3\n2,4,1\n", "2.jpg 3\n4.jpg 1\n", "id,kind\n2,3\n4,1\n"):
        assert rows(content, root=tmp_path / "a") == [(2, 3), (4, 1)]
    with pytest.raises(ValueError, match="one column of paths"):
        rows("2,3\n4,1\n", root=tmp_path / "a")


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["0", "1", "0 1", "1 0"], [[0], [1], [0, 1], [1, 0]]),
        (["1 0 1", "0 0 1"], [[1, 0, 1], [0, 0, 1]]),
        (["0.25 0.75", "1 0"], [[0.25, 0.75], [1, 0]]),
        (["7 2", "", "2"], [[7, 2], [], [2]]),
        (["b a", "c"], [["b", "a"], ["c"]]),
    ],
)
def test_label_lists_in_cells_mean_what_they_do_in_python(read, cells, labels):
    everyone = np.arange(len(cells))
    expected = dm.ImageList(["1.jpg"] * len(cells), labels).labels_of(everyone).tolist()
    for texts, separator in ((cells, " "), (labels, None)):
        data = read("".join(f"cat/1.jpg\t{text}\n" for text in texts), label_separator=separator)
        assert data.labels_of(everyone).tolist() == expected


SIX = range(1, 7)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("x.jgp,a\na/1.jpg,b\n", {}, r"path in line 1, got \['x.jgp'"),
        ("x.jgp\na/1.jpg\n", {"labeled": False}, "path in line 1"),
        ("lost,b\na/1.jpg,b\n", {}, "path in line 1"),
        ("x.jgp,a\npath,label\na/1.jpg,b\n", {}, "path in line 1"),
        ("gone,a\na/1,b\n", {}, "path in line 1"),
        ("id,label\na/1,2\nTotal,2\n", {}, "path in line 3"),
        ("id,label\na/1,2\na/8,2\n", {}, r"one file.*8\.jpg.*8\.png"),
        ("id,label\n1,2\n", {}, "root= says where"),
        ('id,label,note\na/1,2,"x\na/2,2,\n', {}, "closing quote"),
        ("a/1.jpg barn owl\na/2.jpg wren\n", {}, "2 cells in line 1.*label_separator"),
        ("a/1.jpg,1 5\na/2.jpg,3 4\n", {}, "label_separator="),
        ("".join(f"{n} a/{n}.jpg\n" for n in SIX), {}, "all differ.*label=0"),
        ("file,note\n" + "".join(f"a/{n}.jpg,x{n}\n" for n in SIX), {}, "all differ.*'note'"),
        ("path,x\na/1.jpg,1\n", {"label": "path"}, "other than the paths"),
        ("image,mask\na/1.jpg,a/2.jpg\n", {}, "one label column"),
        ("image,preview,label\ngone,a/1.jpg,1\n", {}, "one column of paths"),
        ("id,mask,label\na/1,a/2.jpg,1\n", {}, "one column of paths"),
        ("a/1.jpg,train\na/2.jpg,test\n", {}, "are splits"),
        ("a/1.jpg,1,train\n" * 300 + "a/2.jpg,1,valid\n", {}, "one split.*split="),
        ("a/1.jpg,1,train\n", {"split": "val"}, "one of 'train', got 'val'"),
        ("a/1.jpg,1\n", {"split": "val"}, "one column of splits"),
        ("path;x\na/1.jpg;1.200\n", {"values": "x"}, "thousands mark.* line 2"),
        ("path,x\na/1.jpg,1\n", {"fields": ["y"]}, r"'y' for fields=, got \['path', 'x'\]"),
        ('path\ttext\na/1.jpg\t"Hi" there\n', {"fields": ["text"]}, "quotes.* line 2"),
    ],
)
def test_nothing_is_dropped_or_guessed_in_silence(rows, content, options, message):
    with pytest.raises(ValueError, match=message):
        rows(content, **options)


def test_a_named_column_may_have_a_class_for_each_row(rows):
    body, expected = "".join(f"a/{n}.jpg,{n}\n" for n in SIX), [(n, n) for n in SIX]
    assert rows(body, label=1) == rows("path,label\n" + body) == expected


def test_both_encodings_of_an_accent_are_one_class(read):
    data = read("cat/1.jpg,caf\u00e9\ncat/1.jpg,cafe\u0301\n")
    assert (data.classes, data.labels.tolist()) == (["café"], [0, 0])


@pytest.mark.parametrize(
    ("name", "cells", "kind", "expected"),
    [
        ("caption", ["2019", "7"], None, ["2019", "7"]),
        ("x", ["2019", "", "A cat"], None, ["2019", "", "A cat"]),
        ("x", ["007", "120"], None, ["007", "120"]),
        ("x", ["2019", "7"], str, ["2019", "7"]),
        ("x", ["2019", "7"], None, [2019, 7]),
        ("x", ["0,5", "1,250"], None, [0.5, 1.25]),
        ("x", ["007", "1"], int, [7, 1]),
    ],
)
def test_a_column_is_text_or_numbers_as_a_whole(read, name, cells, kind, expected):
    content = f"path;{name}\n" + "".join(f"cat/1.jpg;{cell}\n" for cell in cells)
    data = read(content, fields=[name], field_types={name: kind})
    assert list(data.fields_of(np.arange(len(cells)), [name])[name]) == expected


def test_the_notes_account_for_every_row_and_column(read):
    content = (
        "Pets\nfile,kind,id,split\n# old\ncat/1,a,1,train\nfile,kind,id,split\ncat/1,a,2,val\n"
    )
    assert read(content, split="train").notes == [
        "images from 'file'",
        "labels from 'kind'",
        "the split from 'split'",
        "not read: 'id'",
        "taken for titles: 'Pets'",
        "line 2 is the header",
        "left out 1 comments",
        "left out 1 repeated headers",
        "left out 1 rows of other splits",
        "1 paths were completed or moved to below the root",
    ]


@pytest.mark.parametrize("listed", ["cat/1", "/cat/1.jpg", "C:\\pets\\cat\\1.jpg"])
def test_paths_in_python_are_found_as_in_a_file(tmp_path, read, listed):
    assert dm.ImageList([listed], root=tmp_path)[0][0] == str(tmp_path / "cat/1.jpg")


@pytest.mark.parametrize(
    ("paths", "labels", "advice"),
    [
        ({"a.jpg", "b.jpg"}, [0, 1], "sorted"),
        ({"a.jpg": 0, "b.jpg": 1}, None, "its values as the labels"),
        (np.array([["a.jpg", "cat"]]), None, "its columns"),
    ],
)
def test_paths_that_would_lose_their_labels_are_refused(paths, labels, advice):
    with pytest.raises(ValueError, match=advice):
        dm.ImageList(paths, labels)


def test_a_dicts_keys_and_values_stay_paired():
    labels = {"b.jpg": 1, "a.jpg": 0}
    data = dm.ImageList(labels.keys(), labels.values(), root="/photos")
    assert [data[0], data[1]] == [("/photos/b.jpg", 1), ("/photos/a.jpg", 0)]


@pytest.mark.parametrize(
    "labels",
    [
        [np.array(["a", "b"]), np.array(["b"])],
        [list(np.array(["a", "b"])), []],
        [list(np.array([0, 5])), list(np.array([2]))],
        [list(np.array([0.25, 0.75])), list(np.array([1.0, 0.0]))],
        [[True, False], [True, True]],
        [list(np.array([True, False])), list(np.array([True, True]))],
        [["men's", "a\xa0b"], ['5" nail']],
    ],
    ids=str,
)
def test_lists_as_pandas_saves_them_mean_what_they_did(read, labels):
    cells = [str(label).replace('"', '""') for label in labels]
    data = read(f'path,label\n{PATHS[0]},"{cells[0]}"\n{PATHS[1]},"{cells[1]}"\n')
    expected = dm.ImageList(PATHS[:2], labels)
    assert (data.classes, data.labels.tolist()) == (expected.classes, expected.labels.tolist())


def test_label_columns_are_matched_with_the_classes_by_name(read):
    content, columns = "path,cat,dog\ncat/1.jpg,1,0\n", ["cat", "dog"]
    assert read(content, label=columns, classes=["dog", "cat"]).labels.tolist() == [[0, 1]]
    data = read(content, label=columns, classes=["dog", "owl", "cat"])
    assert (data.classes, data.labels.tolist()) == (["dog", "owl", "cat"], [[0, 0, 1]])
    assert read(content, label=columns, classes=["Katze", "Hund"]).labels.tolist() == [[1, 0]]


@pytest.mark.parametrize("other", ["dev", "holdout", "val"])
def test_held_out_rows_never_join_the_training_rows(read, other):
    content = f"path,label,source,split\ncat/1.jpg,a,train,train\ncat/1.jpg,b,train,{other}\n"
    with pytest.raises(ValueError, match="rows of one split"):
        read(content)
    assert read(content, split=other).classes == ["b"]


@pytest.mark.parametrize(
    ("column", "cells"),
    [("is_valid", (False, True)), ("is_training_image", (1, 0)), ("partition", (0, 2))],
)
def test_splits_that_are_flags_or_numbers_are_not_joined(read, column, cells):
    content = "path,label,{}\ncat/1.jpg,a,{}\ncat/1.jpg,b,{}\n".format(column, *cells)
    with pytest.raises(ValueError, match=f"rows of one split.*{column}"):
        read(content)
    assert read(content, split=cells[0]).classes == ["a"]
    assert read(content, split=list(cells)).classes == ["a", "b"]


def test_a_split_keeps_its_rows_however_they_spell_it(read):
    cells = ["train", "Train.", "\uff54rain", "0"]
    content = "path,label,split\n" + "".join(f"cat/1.jpg,a,{cell}\n" for cell in cells)
    assert (len(read(content, split="train")), len(read(content, split=0))) == (3, 1)


@pytest.mark.parametrize("header", ["label,id\n", ""])
def test_a_row_with_an_id_may_start_with_a_hash(read, header):
    data = read(f"{header}#ff0000,cat/1\n# cat/1\nred,cat/1\n#00ff00,cat/1\n")
    assert data.classes == ["#00ff00", "#ff0000", "red"]


def test_only_a_names_last_word_makes_a_field_text(read):
    names = ["texture", "caption_length", "context", "ocrText", "captions", "filename"]
    data = read(f"path,label,{','.join(names)}\ncat/1.jpg,a{',7' * 6}\n", fields=names)
    fields = data.fields_of(np.array([0]), names)
    assert [field[0] for field in fields.values()] == [7, 7, 7, "7", "7", "7"]
