import numpy as np
import pytest
from PIL import Image

import dali_mix as dm
from tests.detection.painted import small_loader

CONFIG = "train: images/train\nval: images/val\nnames: [cat, dog]\n"
POSES = CONFIG + "kpt_shape: [3, 3]\nflip_idx: [0, 2, 1]\n"
LABELS = "0 0.5 0.5 0.5 0.25\n1 0.25 0.25 0.5 0.5\n"
BOXES = [[20, 15, 60, 25], [0, 0, 40, 20]]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        Image.new("RGB", (80, 40), "red").save(path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.fixture
def yolo(tmp_path):
    """Two training images, of which the second has no label file."""

    def make(config=CONFIG, labels=LABELS, layout="{kind}/{split}", **options):
        for split, name in ("train", "a"), ("train", "b"), ("val", "c"):
            write(
                tmp_path / "set" / layout.format(kind="images", split=split) / f"{name}.jpg", None
            )
            if name != "b":
                folder = tmp_path / "set" / layout.format(kind="labels", split=split)
                write(folder / f"{name}.txt", labels)
        return dm.YoloDetection(write(tmp_path / "set" / "data.yaml", config), **options)

    return make


def test_boxes_and_an_image_without_labels(yolo):
    data = yolo(fields={"name": lambda path: path[-5:]})
    assert data.classes == ["__background__", "cat", "dog"]
    assert data.label_to_category == {1: 0, 2: 1}
    assert data.notes == ["1 images have no label file, and so no objects"]
    loader = small_loader(data, 2, train=False, size=(40, 80), fields=["name"])
    _, (first, second), fields = next(iter(loader))
    assert (first["boxes"].tolist(), first["labels"].tolist()) == (BOXES, [1, 2])
    assert second["boxes"].shape == (0, 4)
    assert fields == {"name": ["a.jpg", "b.jpg"]}
    results = loader.coco_results([first | {"scores": first["weights"]}], [first])
    assert [(r["image_id"], r["category_id"]) for r in results] == [("a", 0), ("a", 1)]


@pytest.mark.parametrize(
    ("paths", "layout"),
    [
        ("path: .\ntrain: images/train", "{kind}/{split}"),
        ("path: ../set\ntrain: [images/train/]\ntest:", "{kind}/{split}"),
        ("path: ../datasets/set\ntrain: images\\train", "{kind}/{split}"),
        ("path: {root}/set/data\ntrain: images/train", "data/{kind}/{split}"),
        ("train: ../train/images", "{split}/{kind}"),
        ("train: /content/images/set/train/images", "{split}/{kind}"),
        ("train: C:\\Users\\me\\images\\train", "{kind}/{split}"),
        ("train: train", "{split}"),
        ("train: lists/from_root.txt", "{kind}/{split}"),
        ("train: here.txt", "{kind}/{split}"),
        ("path: .\ntrain: cvat.txt", "{kind}/{split}"),
        ("path: .\ntrain: cvat.txt", "data/{kind}/{split}"),
    ],
)
def test_the_usual_layouts(yolo, tmp_path, paths, layout):
    write(tmp_path / "set/lists/from_root.txt", "images/train/a.jpg\r\nimages/train/b.jpg\r\n\r\n")
    write(tmp_path / "set/here.txt", "./images/train/a.jpg\n/gone/images/train/b.jpg")
    write(tmp_path / "set/cvat.txt", "data/images/train/a.jpg\ndata/images/train/b.jpg\n")
    data = yolo(f"{paths.format(root=tmp_path)}\nnc: 2", layout=layout)
    assert data.box_edges.tolist() == BOXES
    assert data.boxes_per_image.tolist() == [2, 0]
    assert data.sizes.tolist() == [[40, 80]] * 2


def test_splits_and_roots(yolo, tmp_path):
    assert yolo(split="valid").paths[0].endswith("val/c.jpg")
    assert len(yolo("train: [images/train, images/val]\nnc: 2")) == 3
    assert len(dm.YoloDetection(tmp_path / "set")) == 3
    assert len(dm.YoloDetection(write(tmp_path / "x.yml", CONFIG), root=tmp_path / "set")) == 2
    write(tmp_path / "set/images/test/d.jpg", None)
    assert not len(yolo(CONFIG + "test: images/test", split="test").box_edges)
    with pytest.raises(ValueError, match=r"expected label files, got none for 1 images.*d\.jpg"):
        yolo("train: images/test\nnc: 2")


@pytest.mark.parametrize(
    "names", ["[no, 007]", "\n  1: 007\n  0: no", "{'0': 'no', '1': '007'}", "\n- no\n- 007 # bond"]
)
def test_names_stay_as_they_are_written(yolo, names):
    assert yolo(f"train: images/train\nnc: 2\nnames: {names}").classes[1:] == ["no", "007"]


def test_nothing_in_the_file_is_run(yolo, tmp_path):
    mark = tmp_path / "ran"
    data = yolo(
        f"{CONFIG}download: |\n  open('{mark}', 'w')\n"
        f"other: !!python/object/apply:builtins.open ['{mark}', 'w']\n"
    )
    assert len(data) == 2
    assert not mark.exists()


@pytest.mark.parametrize(
    "labels",
    [
        LABELS.replace("\n", "\r\n").encode("utf-8-sig"),
        LABELS.encode("utf-16"),
        "\n" + LABELS.replace(" ", "\t").replace("\n", " \n\n"),
        "0.0 .5 5e-1 0.5 0.25\n1 0.25 0.25 0.5 0.5\n1 0.25 0.25 0.5 0.5",
        "0 .25 .375 .75 .375 .75 .625\n1 0.25 0.25 0.5 0.5",
    ],
)
def test_label_files_as_they_are_saved(yolo, labels):
    assert yolo(CONFIG.encode("utf-16"), labels).box_edges.tolist() == BOXES


def test_sizes_are_those_of_the_upright_image(yolo, tmp_path):
    yolo()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 80)).save(tmp_path / "set/images/train/a.jpg", exif=exif)
    assert dm.YoloDetection(tmp_path / "set").box_edges.tolist() == BOXES


def test_polygons(yolo):
    labels = "1 0.25 0.25 0.75 0.25 0.75 0.5 0.25 0.5"
    assert not yolo(labels=labels).has_masks
    target, expected = yolo(labels=labels, masks=True)[0][1], np.zeros((1, 40, 80))
    expected[0, 10:20, 20:60] = 1
    np.testing.assert_array_equal(target["masks"], expected)
    assert target["boxes"].tolist() == [[20, 10, 60, 20]]
    with pytest.raises(ValueError, match=r"a mask for each box, got none in line 2 of .*a\.txt"):
        yolo(labels=f"{labels}\n{LABELS}", masks=True)


def test_poses(yolo):
    labels = "0 .5 .5 1 1  .5 .5 2  .25 .75 1  9 9 0"
    data = yolo(POSES, labels, keypoints=True)
    assert data.box_keypoints.tolist() == [[[40, 20, 2], [20, 30, 1], [0, 0, 0]]]
    assert data.flip_pairs == [(1, 2)]
    assert yolo(POSES, labels).box_keypoints is None
    flat = yolo(CONFIG + "kpt_shape: [3, 2]", "0 .5 .5 1 1  .5 .5  -1 -1  0 0", keypoints=True)
    assert flat.box_keypoints.tolist() == [[[40, 20, 2], [0, 0, 0], [0, 0, 0]]]
    assert flat.flip_pairs is None
    with pytest.raises(ValueError, match=r"swap keypoints in pairs, got '1' on line 5"):
        yolo(POSES.replace("0, 2, 1", "1, 2, 0"), labels, keypoints=True)
    with pytest.raises(ValueError, match=r"normalized coordinates.* 40 on line 1"):
        yolo(POSES, labels.replace(".25", "40"), keypoints=True)
    with pytest.raises(ValueError, match=r"3×3 of keypoints.* got 4 after the class on line 1"):
        yolo(POSES)
    with pytest.raises(ValueError, match="expected kpt_shape"):
        yolo(keypoints=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 0.5 0.5 0.1 0.1", "a class from 0 to 1"),
        ("0.5 0.5 0.1 0.1 1", "a class from 0 to 1"),
        ("cat 0.5 0.5 0.1 0.1", "a class number"),
        ("0 0,5 0,5 0,1 0,1", "decimal points"),
        ("0 40 20 10 10", "normalized coordinates"),
        ("0 0.5 nan 0.1 0.1", "normalized coordinates"),
        ("0 0.5 0.5 -0.1 0.1", "no negative side"),
        ("0 0.5 0.5 0.1 0.1 0.93", "no confidence"),
        ("0 0.5 0.5 0.1", "got 3 after the class"),
        ("0 .5 .5 1 1 .1 .1 2 .2 .2 2", "kpt_shape"),
    ],
)
def test_a_bad_line_is_named(yolo, line, message):
    with pytest.raises(ValueError, match=message) as error:
        yolo(labels=f"{LABELS}\n{line}")
    error.match(r"line 4 of .*train/a\.txt")


def test_corners_in_place_of_centres_are_refused(yolo):
    with pytest.raises(ValueError, match="look like two corners"):
        yolo(labels="".join(f"0 0.1 0.2 0.{n} 0.9\n" for n in range(50, 80)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", "keys such as train and names"),
        ("train: [", "not valid YAML"),
        ("train: images/train", "expected names or nc"),
        ("val: images/val\nnc: 2", "the split 'train'"),
        ("nc: 2\ntrain: pictures", "got 'pictures' on line 2"),
        (CONFIG + "nc: 3", "nc to be 2, the number of names, got '3' on line 4"),
        (CONFIG + "train: images/val", "different keys in the file, got 'train' on line 4"),
        ("train: images/train\nnames:\n  0:cat\n  1:dog", "with the space"),
        ("train: images/train\nnames:\n  1: cat\n  2: dog", "from 0 to 1, got '2' on line 4"),
        ("train: images/train\nnames:\n  0: cat\n  0: dog", "different keys in names"),
        ("train: images/train\nnames: &a [cat, *a]", "each of the names to be a text"),
    ],
)
def test_a_bad_yaml_file_is_named(yolo, config, message):
    with pytest.raises(ValueError, match=message) as error:
        yolo(config)
    error.match(r"data\.yaml")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("set/labels/train/b.jpg.txt", LABELS, r"in b\.txt, got .*b\.jpg\.txt"),
        ("set/labels/train/B.txt", LABELS, r"in b\.txt, got .*B\.txt"),
        ("set/images/train/a.png", None, r"one image for .*a\.txt"),
        ("images/train/z.jpg", None, "lead to one place"),
    ],
)
def test_files_in_doubt_are_refused(yolo, tmp_path, file, content, message):
    write(tmp_path / file, content)
    with pytest.raises(ValueError, match=message):
        yolo("train: ../images/train\nnc: 2")


def test_a_stray_label_file_is_reported_and_a_bad_image_is_the_loaders(yolo, tmp_path, caplog):
    write(tmp_path / "set/labels/train/gone.txt", LABELS)
    write(tmp_path / "set/labels/train/bad.txt", LABELS)
    write(tmp_path / "set/images/train/bad.jpg", "not an image")
    data = yolo()
    assert "1 label files have no image" in caplog.text
    with pytest.raises(dm.BadImageError, match=r"bad\.jpg \(of .*bad\.txt\)"):
        list(small_loader(data, 3, train=False))


def test_a_whole_folder_without_labels_is_reported(yolo, tmp_path, caplog):
    write(tmp_path / "set/images/more/d.jpg", None)
    assert len(yolo("train: [images/train, images/more]\nnc: 2")) == 3
    assert "1 folders of images have no label file at all" in caplog.text
