import pytest
from PIL import Image

import dali_mix as dm
from tests.detection.painted import small_loader


def an_object(name, *edges, more=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), edges, strict=False)
    box = "".join(f"<{tag}>{edge}</{tag}>" for tag, edge in tags)
    return f"<object><name>{name}</name>{more}<bndbox>{box}</bndbox></object>"


def xml(*objects, image="old name.jpg", width=30):
    size = f"<size><width>{width}</width><height>20</height></size>"
    return f"<annotation><filename>{image}</filename>{size}{''.join(objects)}</annotation>"


@pytest.fixture
def root(tmp_path):
    hand = an_object("hand", 7, 7, 8, 8).replace("object>", "part>")
    files = {
        "a": xml(an_object("person", 1, 1, 30, 20, more=hand), an_object("cat", 5, 6, 5, 10.5)),
        "b": xml(an_object("dog", 3, 3, 9, 9, more="<difficult>1</difficult>")),
        "c": xml(),
    }
    for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (tmp_path / folder).mkdir(parents=True)
    for stem, text in files.items():
        (tmp_path / "Annotations" / f"{stem}.xml").write_text(text)
        Image.new("RGB", (30, 20)).save(tmp_path / "JPEGImages" / f"{stem}.jpg")
    return tmp_path


def test_pixels_count_from_1_and_parts_are_not_objects(root):
    data = dm.VOCDetection(root)
    assert data.classes == ["__background__", "cat", "dog", "person"]
    ((_, targets),) = small_loader(data, train=False, size=(20, 30))
    assert [t["boxes"].tolist() for t in targets] == [[[0, 0, 30, 20], [4, 5, 5, 10.5]], [], []]
    assert targets[0]["labels"].tolist() == [3, 1]
    assert [data.names[target["image_id"]] for target in targets] == ["a", "b", "c"]
    assert data.counts == (2, 0, 0, 1)


def test_difficult_objects_are_an_option(root):
    ((_, targets),) = small_loader(dm.VOCDetection(root, difficult=True), train=False)
    assert [target["difficult"].tolist() for target in targets] == [[False, False], [True], []]


def test_a_split_lists_its_files(root):
    listed = root / "ImageSets" / "Main" / "val.txt"
    listed.write_bytes(b"\xef\xbb\xbfc \r\n\r\na\r\n")
    assert dm.VOCDetection(root, split="val").names == ["c", "a"]
    assert dm.VOCDetection(root / "JPEGImages", root / "Annotations", split=listed).names == [
        "c",
        "a",
    ]
    listed.write_text("c\na\n", "utf-16")  # as PowerShell's > writes it
    assert dm.VOCDetection(root, split="val").names == ["c", "a"]
    listed.write_text("a\nb -1\n")
    with pytest.raises(ValueError, match=r"val\.txt.*'b -1' on line 2"):
        dm.VOCDetection(root, split="val")
    with pytest.raises(FileNotFoundError, match="split="):
        dm.VOCDetection(root, "val")


def test_images_may_lie_beside_their_files_under_another_name(tmp_path):
    text = xml(an_object("\n café ", 2, 2, 9, 9), image="C:\\photos\\shot.PNG")
    (tmp_path / "1.XML").write_text(text, "utf-16")
    (tmp_path / "._1.xml").write_bytes(b"\0\5")
    Image.new("RGB", (30, 20)).save(tmp_path / "shot.PNG")
    data = dm.VOCDetection(tmp_path)
    assert (len(data), data[0][0], data.classes[1]) == (1, str(tmp_path / "shot.PNG"), "café")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (xml(an_object("cat", 1, 1, 5, 5), an_object("cat", 1, 1, 5)), "ymax of object 2"),
        (xml(an_object("cat", 1, "1,5", 5, 5)), "ymin of object 1 to be a number, got '1,5'"),
        (xml(an_object("cat", 1, 1, 5, 5), an_object("cat", 9, 1, 5, 5)), "negative.*object 2"),
        (xml(an_object("cat", 1, 1, "inf", 5)), "finite.*object 1"),
        (xml(an_object("", 1, 1, 5, 5)), "object 1 to have a name"),
        (
            xml(an_object("cat", 1, 1, 5, 5, more="<difficult>2</difficult>")),
            "difficult of object 1",
        ),
        (xml(an_object("yak", 1, 1, 5, 5)), "known class.*'yak'"),
        (xml(width=-1), "size/width"),
        (xml(an_object("cat", 1, 1, 5, 5, more="<bndbox/>")), "one bndbox, got 2"),
        (xml(an_object("cat", 1, 1, 5, 5, more="<name>person</name>")), "one name in object 1"),
        (xml(an_object("cat", 1, 1, 5, 5).replace("object", "item")), "bndbox inside an object"),
        ('<?xml version="1.0" encoding="runes"?>' + xml(), "unknown encoding"),
        (xml()[:-5], "line 1, column"),
        ("<html/>", "'annotation', got 'html'"),
    ],
)
def test_a_malformed_file_is_named_with_its_entry(root, text, message):
    (root / "Annotations" / "b.xml").write_text(text)
    with pytest.raises(ValueError, match=message) as error:
        dm.VOCDetection(root, class_to_idx={"cat": 1, "person": 2})
    assert "b.xml" in str(error.value)


@pytest.mark.parametrize("external", [False, True])
def test_entities_are_not_expanded(root, external):
    (root / "name.txt").write_text("cat")
    value = f'SYSTEM "{root / "name.txt"}"' if external else '"cat"'
    text = f"<!DOCTYPE annotation [<!ENTITY e {value}>]>" + xml(an_object("&e;", 1, 1, 5, 5))
    (root / "Annotations" / "b.xml").write_text(text)
    with pytest.raises(ValueError, match=r"b\.xml.*no entities"):
        dm.VOCDetection(root)


def test_a_missing_image_is_named_with_its_file(root):
    (root / "JPEGImages" / "b.jpg").unlink()
    with pytest.raises(dm.BadImageError, match=r"old name\.jpg \(of .*b\.xml\)"):
        list(small_loader(dm.VOCDetection(root), train=False))


def tree(root, files):
    """Writes an image for each name that is not an XML file's, and the XML files' text."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text) if text else Image.new("RGB", (30, 20)).save(root / name)
    return root


def pairs(data, root):
    return {
        name: path.removeprefix(f"{root}/")
        for name, (path, _) in zip(data.names, data, strict=True)
    }


@pytest.mark.parametrize(
    "expected",
    [
        {"a": "a.jpg", "mon/b": "mon/b.png", "tue/b": "tue/b.jpg"},
        {"mon/a": "a.jpg", "tue/b": "b.jpg"},
        {"a": "mon/a.jpg", "b": "tue/b.jpg"},
        {"a.jpg": "a.jpg", "a.png": "a.png"},
        {"2007/Annotations/a": "2007/JPEGImages/a.jpg", "2012/xml/a": "2012/images/a.jpg"},
    ],
)
def test_files_in_subfolders_find_their_images(tmp_path, expected):
    labels = tree(tmp_path / "labels", {f"{name}.xml": xml() for name in expected})
    photos = tree(tmp_path / "photos", dict.fromkeys(expected.values()))
    assert pairs(dm.VOCDetection(photos, labels), photos) == expected


def test_namesakes_are_told_apart_by_the_file_or_refused(tmp_path):
    images = dict.fromkeys(["mon/a.jpg", "tue/a.jpg", "b.jpg", "b.png"])
    tree(tmp_path, images | {"a.xml": xml(image="D:\\tue\\a.jpg"), "b.xml": xml(image="b.png")})
    assert pairs(dm.VOCDetection(tmp_path), tmp_path) == {"a": "tue/a.jpg", "b": "b.png"}
    for name in "ba":
        tree(tmp_path, {f"{name}.xml": xml()})
        with pytest.raises(ValueError, match=rf"{name}\.xml to have one image"):
            dm.VOCDetection(tmp_path)


def test_no_image_stands_in_for_a_missing_one(tmp_path):
    tree(tmp_path, {"mon/a.xml": xml(image="a.jpg"), "tue/b.xml": xml(), "tue/a.jpg": None})
    assert dm.VOCDetection(tmp_path)[0][0] == str(tmp_path / "mon/a.jpg")


@pytest.mark.parametrize("folders", [("train", "valid"), (".", "Testing"), ("a_val/x", "a_test/x")])
def test_splits_are_not_joined_unless_listed(tmp_path, folders):
    for folder in folders:
        tree(tmp_path / folder, {"a.xml": xml(), "a.jpg": None})
    with pytest.raises(ValueError, match=r"one split.*split="):
        dm.VOCDetection(tmp_path)
    (tmp_path / "list.txt").write_text(f"{folders[1]}/a\n")
    data = dm.VOCDetection(tmp_path, split=tmp_path / "list.txt")
    assert pairs(data, tmp_path) == {f"{folders[1]}/a": f"{folders[1]}/a.jpg"}
    assert data.notes[0].startswith("1 XML files are not in")


def test_each_image_has_one_file_or_is_reported(root, caplog):
    (root / "Annotations/c.xml").unlink()
    assert len(dm.VOCDetection(root)) == 2
    assert "1 images have no XML file and are left out, such as c.jpg" in caplog.text
    tree(root, {"Annotations/backup/a.xml": xml(image="a.jpg")})
    tree(root, {"Annotations/a copy.xml": xml(image="a.jpg")})
    with pytest.raises(ValueError, match=r"a copy\.xml and a\.xml .* both lead to a\.jpg"):
        dm.VOCDetection(root)


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("GB2312", "箱"), ("Shift_JIS", "猫"), ("EUC-KR", "개"), ("cp1251", "кот"), ("UTF-16", "é")],
)
def test_a_file_is_read_in_its_declared_encoding(root, encoding, name):
    text = f"<?xml version='1.0' encoding='{encoding}'?>" + xml(an_object(name, 1, 1, 5, 5))
    (root / "Annotations/c.xml").write_text(text, encoding)
    data = dm.VOCDetection(root)
    assert data.classes[data[2][1]["labels"].item()] == name


def test_files_load_as_other_tools_write_them(root):
    turn = "<attribute><name>rotation</name><value>90.0</value></attribute>"
    objects = (
        an_object("cat", 11, 9, 22, 12, more=f"<attributes>{turn}</attributes>"),
        an_object("cat", 1, 1, 5, 5, more="<Difficult>1</Difficult>"),
        an_object("cat", 1, 1, 5, 5, more="<ignore>true</ignore>"),
    )
    text = f'<annotation xmlns="urn:boxes"><objects>{"".join(objects)}</objects></annotation>'
    data = dm.VOCDetection(
        tree(root, {"Annotations/b.xml": text, "Annotations/c.xml": xml(width=0)})
    )
    assert data[1][1]["boxes"].tolist() == [[14, 4, 18, 16]]
    assert data.counts.left_out == 2
    assert data.sizes.tolist() == [[20, 30]] * 3
