import os
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dali_mix as dm
from dali_mix.cli import main
from tests.data.shard_sets import cache, downloads, image, write_parquet  # noqa: F401
from tests.support import assert_same_batches, numbers_in, small_loader


def test_files_that_hugging_face_wrote_give_its_own_batches(tmp_path, device):
    datasets = pytest.importorskip("datasets")
    columns = {
        "img": [{"bytes": image(n), "path": None} for n in range(150)],
        "fine": [n % 3 for n in range(150)],
        "caption": [f"no. {n}" for n in range(150)],
        "vector": [[n, 0.5] for n in range(150)],
    }
    whole = datasets.Dataset.from_dict(columns).cast_column("img", datasets.Image())
    whole = whole.cast_column("fine", datasets.ClassLabel(names=["z", "y", "x", "unused"]))
    for n in range(2):
        whole.shard(2, n).to_parquet(tmp_path / f"train-{n}.parquet")
    fields = ["caption", "vector"]
    sets = dm.ParquetShards(tmp_path, fields=fields), dm.MapDataset(whole, fields=fields)
    assert sets[0].classes == ["z", "y", "x", "unused"]
    ours, theirs = (list(small_loader(d, 50, device=device, fields=fields)) for d in sets)
    assert_same_batches([batch[:2] for batch in ours], [batch[:2] for batch in theirs])
    assert ours[1][2]["caption"] == theirs[1][2]["caption"]
    assert ours[1][2]["vector"].tolist() == theirs[1][2]["vector"].tolist()
    assert sets[0].paths_of(np.array([76])) == [f"{tmp_path}/train-1.parquet/row 1"]


@pytest.mark.parametrize("names", [None, list("abcdefgh")])
@pytest.mark.parametrize("ranges", [True, False])
def test_remote_files_are_counted_by_their_footers_and_fetched_once(http_server, names, ranges):
    http_server.ranges = ranges
    for n in range(6):
        write_parquet(http_server.root / f"train-{n}.parquet", range(5 * n, 5 * n + 5), names)
    data = dm.ParquetShards(f"{http_server.url}/train-*.parquet", window=2)
    assert (len(data), data.classes, downloads(http_server)) == (30, names or list("012345"), [])
    numbers = []
    for images, labels in small_loader(data, 5):
        assert [number // 5 for number in numbers_in(images)] == labels.tolist()
        numbers += numbers_in(images)
    assert sorted(numbers) == list(range(30))
    assert len(downloads(http_server)) == 6


def test_an_index_spares_the_footers_of_all_but_one(http_server):
    for n in range(4):
        write_parquet(http_server.root / f"{n}.parquet", [n], label=["dog" if n else "cat"])
    assert main(["index", str(http_server.root), "--parquet"]) == 0
    data = dm.ParquetShards(http_server.url)
    assert len({r.path for r in http_server.requests if r.path.endswith(".parquet")}) == 1
    assert (data.classes, data.labels.tolist()) == (["cat", "dog"], [0, 1, 1, 1])


def test_a_long_footer_plain_bytes_an_empty_shard_and_values(tmp_path):
    images = pa.array([image(n % 2) for n in range(300)])
    table = pa.table({"jpg": images, "a": range(300), "b": [0.5] * 300})
    pq.write_table(table[:0], tmp_path / "0.parquet")
    pq.write_table(table, tmp_path / "1.parquet", row_group_size=1)
    pq.write_table(table, tmp_path / "2.parquet")  # which stores each distinct image once
    data = dm.ParquetShards(tmp_path, values=["a", "b"])
    assert (len(data), data.value_shape) == (600, (2,))
    for index in (299, 599):
        assert (data[index][0], data[index][1].tolist()) == (image(1), [299, 0.5])


@pytest.mark.parametrize(
    ("labels", "names", "expected"),
    [
        ([-1, -1], ["a", "b"], [-1, -1]),
        ([[0], [0, 1]], ["a", "b", "c"], [[1, 0, 0], [1, 1, 0]]),
        ([["b"], ["a", "b"]], None, [[0, 1], [1, 1]]),
    ],
)
def test_hidden_labels_and_lists_of_labels(tmp_path, labels, names, expected):
    for n, label in enumerate(labels):
        write_parquet(tmp_path / f"{n}.parquet", [n], names, label=[label])
    assert dm.ParquetShards(tmp_path).labels_of(np.arange(2)).tolist() == expected


def test_a_class_label_that_is_null_throughout_means_no_labels(tmp_path):
    write_parquet(tmp_path / "a.parquet", range(4), ["a", "b"], label=pa.nulls(4, pa.int64()))
    data = dm.ParquetShards(tmp_path)
    assert (data.classes, data[3]) == ([], (image(3), -1))


def test_empty_shards_need_no_columns(tmp_path):
    pq.write_table(pa.Table.from_pylist([]), tmp_path / "a.parquet")
    write_parquet(tmp_path / "b.parquet", [7])
    pq.write_table(pa.table({"image": [], "label": []}), tmp_path / "c.parquet")
    data = dm.ParquetShards(tmp_path)
    assert (len(data), data[0]) == (1, (image(7), 1))


def test_a_missing_column_is_named_where_the_counts_are_known(tmp_path):
    write_parquet(tmp_path / "a.parquet", [0], caption=["a"])
    write_parquet(tmp_path / "b.parquet", [1])
    assert len(dm.ParquetShards(tmp_path)) == 2
    with pytest.raises(ValueError, match=r"column 'caption' in .*b\.parquet"):
        dm.ParquetShards(tmp_path, fields=["caption"])[1]


def test_a_row_without_an_image_is_a_bad_sample(tmp_path):
    write_parquet(
        tmp_path / "a.parquet", range(3), image=[{"bytes": image(0)}, None, {"bytes": image(2)}]
    )
    loader = small_loader(dm.ParquetShards(tmp_path), train=False, on_error="skip")
    assert [numbers_in(images) for images, _ in loader] == [[0, 2]]
    assert loader.skipped == [f"row 1 in {tmp_path}/a.parquet"]


@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (lambda path: path.write_bytes(b""), "a whole Parquet file, got .*b.parquet"),
        (lambda path: path.write_bytes(b"version https://git-lfs"), "a whole Parquet file"),
        (lambda path: write_parquet(path, [0], ["y", "x"]), "same classes in every shard"),
        (lambda path: write_parquet(path, [0], ["x", "y"], label=[2]), "from 0 to 1, got 2"),
        (lambda path: pq.write_table(pa.table({"label": [0]}), path), "column 'image' in"),
        (lambda path: write_parquet(path, [0], image=["a.jpg"]), "b.parquet, got string"),
        (
            lambda path: write_parquet(
                path, [0, 1], ["x", "y"], image=[{"bytes": b"1"}, {"path": "/etc/a.jpg"}]
            ),
            "only the path '/etc/a.jpg'",
        ),
    ],
)
def test_a_faulty_shard_is_named(tmp_path, write, complaint):
    write_parquet(tmp_path / "a.parquet", [0], ["x", "y"])
    write(tmp_path / "b.parquet")
    with pytest.raises(ValueError, match=complaint):
        dm.ParquetShards(tmp_path)[1]


def test_doubtful_columns_and_a_missing_pyarrow_are_named(tmp_path, monkeypatch):
    pq.write_table(pa.table({"image": ["a.jpg"], "label": [0]}), tmp_path / "paths.parquet")
    with pytest.raises(ValueError, match=r"encoded images .* got string"):
        dm.ParquetShards(tmp_path / "paths.parquet")
    pq.write_table(pa.table({"image": [image(0)], "a": [0], "b": [0]}), tmp_path / "two.parquet")
    with pytest.raises(ValueError, match=r"dm.ParquetShards\(shards, label="):
        dm.ParquetShards(tmp_path / "two.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"dali_mix\[parquet\]"):
        dm.ParquetShards(tmp_path)


def test_a_rewritten_file_is_never_served_from_its_old_copy(tmp_path):
    write_parquet(tmp_path / "a.parquet", [1])
    os.utime(tmp_path / "a.parquet", (0, 0))  # both writes may fall in one tick of the clock
    assert dm.ParquetShards(tmp_path)[0][0] == image(1)
    write_parquet(tmp_path / "a.parquet", [2])
    assert dm.ParquetShards(tmp_path)[0][0] == image(2)


def test_an_images_url_is_shown_without_its_signature(tmp_path):
    path = "https://host.invalid/a.png"
    row = {"bytes": image(0), "path": f"{path}?sig=hush"}
    write_parquet(tmp_path / "a.parquet", [0], image=[row])
    assert dm.ParquetShards(tmp_path).paths_of(np.array([0])) == [f"{tmp_path}/a.parquet/{path}"]


def test_the_check_command_reads_parquet_at_urls(http_server, capsys):
    write_parquet(http_server.root / "a.parquet", range(7))
    assert main(["check", f"{http_server.url}/*.parquet"]) == 0
    assert "Read 7 images from Parquet shards" in "".join(capsys.readouterr())
