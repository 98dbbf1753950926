import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import dali_mix as dm
from tests.detection.painted import CATEGORIES, PAINTS, bounds, ids_in, small_loader, write_coco
from tests.support import to_pixels


@pytest.fixture
def edited(tmp_path):
    """Two images of 30×20 with a box each, loaded after `edit` has changed the JSON."""
    pictures = [np.zeros((20, 30, 3), np.uint8)] * 2
    root, path = write_coco(tmp_path, pictures, [[(1, 2, 3, 10, 12)], [(3, 5, 5, 25, 15)]])
    content = json.loads(path.read_text())

    def load(edit=lambda content: None, encoding="utf-8", **options):
        edit(content)
        path.write_text(json.dumps(content, ensure_ascii=False), encoding)
        return dm.CocoDetection(root, path, **options)

    return load


def setting(name, place, /, **values):
    return lambda content: content[name][place].update(values)


@pytest.mark.parametrize("crowds", [False, True])
def test_boxes_are_those_of_pycocotools(coco_sample, crowds):
    from pycocotools.coco import COCO

    data, coco = dm.CocoDetection(*coco_sample, crowds=crowds), COCO(coco_sample[1])
    assert data.counts == (88 + crowds, 0, 0, 1 - crowds)
    assert data.image_ids.tolist() == list(coco.imgs)
    for path, target in data:
        listed = [a for a in coco.imgToAnns[target["image_id"]] if crowds or not a["iscrowd"]]
        expected = [(x, y, x + w, y + h) for x, y, w, h in (a["bbox"] for a in listed)]
        np.testing.assert_allclose(target["boxes"], np.reshape(expected, (-1, 4)), atol=1e-4)
        ids = [data.label_to_category[label] for label in target["labels"]]
        assert ids == [a["category_id"] for a in listed]
        assert [data.classes[n] for n in target["labels"]] == [coco.cats[n]["name"] for n in ids]
        assert target["iscrowd"].tolist() == [a["iscrowd"] for a in listed]
        assert path.endswith(coco.imgs[target["image_id"]]["file_name"])


@pytest.mark.parametrize("pad", [False, True])
def test_ground_truth_mapped_back_scores_an_ap_of_1(coco_sample, pad):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    data, coco = dm.CocoDetection(*coco_sample), COCO(coco_sample[1])
    train = small_loader(data.renumbered(data.category_ids), size=(96, 128), pad=pad)
    val, results = train.for_eval(data), []
    for _, targets in val:
        results += val.coco_results([t | {"scores": t["weights"]} for t in targets], targets)
    scorer = COCOeval(coco, coco.loadRes(results), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    assert scorer.stats[0] == pytest.approx(1)


def test_the_id_map_is_exposed_and_0_is_the_background(edited):
    data = edited(lambda content: content.update(categories=CATEGORIES[::-1]))
    assert data.classes == ["__background__", "paint 1", "paint 2", "paint 3", "paint 4"]
    assert data.label_to_category == {1: 10, 2: 20, 3: 30, 4: 40}
    own_ids = data.renumbered(data.category_ids)
    assert (data[1][1]["labels"], own_ids[1][1]["labels"]) == (3, 30)
    assert own_ids.fingerprint != data.fingerprint


def test_categories_that_share_a_name_stay_apart(edited):
    data = edited(setting("categories", 2, name="paint 1"))
    assert [data.classes[data[n][1]["labels"][0]] for n in (0, 1)] == [
        "paint 1 (10)",
        "paint 1 (30)",
    ]


def test_evaluation_takes_the_training_labels(edited):
    train = small_loader(edited(), 2)
    fewer = edited(lambda content: content.update(categories=content["categories"][::2]))
    assert fewer[1][1]["labels"] == 2
    ((_, targets),) = train.for_eval(fewer)
    assert [target["labels"].tolist() for target in targets] == [[1], [3]]
    with pytest.raises(ValueError, match=r"known class.*got 'yak' in .*101\.png"):
        train.for_eval(edited(setting("categories", 1, name="yak")))


def test_overhanging_boxes_are_clipped_and_empty_ones_dropped_aloud(edited, caplog):
    boxes = [-4, 10, 50, 30], [5, 5, 0, 4], [30, 0, 5, 5], [0.1, 0.2, 29.9, 19.8]
    more = [{"image_id": 100, "category_id": 10, "bbox": box} for box in boxes]
    data = edited(lambda content: content["annotations"].extend(more))
    np.testing.assert_allclose(data[0][1]["boxes"][1:], [[0, 10, 30, 20], [0.1, 0.2, 30, 20]])
    assert data.counts._asdict() == {"kept": 4, "clipped": 1, "empty": 2, "left_out": 0}
    assert "clipped 1 boxes to their images, and dropped 2 empty" in caplog.text


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (setting("annotations", 1, bbox=[1, 2, 3]), r"annotations\[1\]\.bbox"),
        (setting("annotations", 1, bbox=[1, 2, "wide", 4]), r"annotations\[1\]\.bbox\[2\]"),
        (setting("annotations", 1, bbox=[1, 2, "nan", 4]), r"finite.*annotations\[1\]"),
        (setting("annotations", 1, bbox=[1, 2, float("nan"), 4]), r'"id": 1, "bbox": \[1, 2, NaN'),
        (setting("annotations", 1, bbox=[9, 9, -3, 4]), r"negative.*annotations\[1\] \(id 1\)"),
        (setting("annotations", 1, category_id=7), r"category_id.*got 7 in annotations\[1\]"),
        (setting("annotations", 0, image_id=7), r"image_id.*got 7 in annotations\[0\]"),
        (lambda content: content["annotations"][1].pop("bbox"), r"`bbox`.*annotations\[1\]"),
        (setting("images", 1, id=100), r"100 in both images\[0\] and images\[1\]"),
        (setting("images", 1, width=-1), r"images\[1\]\.width"),
        (setting("categories", 1, id=10), r"categories\[0\] and categories\[1\]"),
        (setting("categories", 0, name="__background__"), r"above 0.*100\.png"),
        (lambda content: content.pop("images"), "`images`"),
        (lambda content: content.update(boxes=content.pop("annotations")), "some in 'boxes'"),
        (setting("images", 1, file_name=""), r"file_name or a coco_url.*images\[1\]"),
        (setting("annotations", 1, bbox=[1, 2, 3, 4, 0.5]), "length 4.*bbox"),
        (setting("annotations", 1, attributes={"rotation": "nan"}), r"rotation.*annotations\[1\]"),
        (lambda c: [a.update(bbox=[0.6, 0.5, 0.7, 0.2]) for a in c["annotations"]], "in pixels"),
    ],
)
def test_a_malformed_file_is_named_with_its_entry(edited, edit, message):
    with pytest.raises(ValueError, match=message) as error:
        edited(edit)
    assert "instances.json" in str(error.value)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (setting("images", 1, file_name="gone.png"), r"gone\.png \(image 101 of .*instances\.json"),
        (setting("images", 1, width=31), r"101\.png \(image 101 of .*31×20.*has 30×20"),
    ],
)
@pytest.mark.parametrize("cache", [None, dm.Cache("ram", short_side=4)])
def test_a_missing_or_misdescribed_image_is_named_or_skipped(edited, edit, message, cache):
    data = edited(edit)
    with pytest.raises(dm.BadImageError, match=message):
        list(small_loader(data, train=False, cache=cache))
    skipping = small_loader(data, train=False, on_error="skip", cache=cache)
    assert ids_in(skipping) == ids_in(skipping) == [100]


def test_a_stored_image_is_checked_against_a_changed_annotation(edited, tmp_path):
    cache = dm.Cache("disk", short_side=4, folder=tmp_path / "cache")
    assert ids_in(small_loader(edited(lambda _: None), train=False, cache=cache)) == [100, 101]
    with pytest.raises(dm.BadImageError, match=r"31×20.*has 30×20"):
        list(small_loader(edited(setting("images", 1, width=31)), train=False, cache=cache))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_load_as_other_tools_write_them(edited, encoding):
    def edit(content):
        content["annotations"][0].update(image_id="100", bbox=["2", 3.0, 8, "9"], iscrowd=None)
        content["annotations"][1].update(category_id=30.0, iscrowd=0.0)
        content["images"][0].update(width=30.0, file_name=".\\100.png")
        content["categories"][0].update(name=" cafe\u0301 ")
        content["categories"][1].update(name=7)

    ((_, expected),) = small_loader(edited(), train=False)
    data = edited(edit, encoding)
    torch.testing.assert_close(next(iter(small_loader(data, train=False)))[1], expected)
    assert data.classes[1:3] == ["café", "7"]


def test_image_ids_may_be_text(edited):
    def edit(content):
        content["images"][1]["id"] = content["annotations"][1]["image_id"] = "frame_b"

    data = pickle.loads(pickle.dumps(edited(edit)))
    loader = small_loader(data, train=False, targets="padded")
    ((_, rows),) = loader
    found = [
        {"boxes": b, "labels": n, "scores": n}
        for b, n in zip(rows["boxes"], rows["labels"], strict=True)
    ]
    results = loader.coco_results(found, rows)
    assert [entry["image_id"] for entry in results] == [100, "frame_b"]


@pytest.mark.parametrize("targets", ["list", "padded"])
def test_a_file_without_annotations_loads(edited, targets):
    data = edited(lambda content: content.pop("annotations"))
    chain = [dm.DetectionMixUp(), dm.DetectionAutoAugment("v2"), dm.IoUCrop()]
    loader = small_loader(
        data, 2, augment=[*chain, dm.RandomErasing(region="both")], targets=targets
    )
    for _, batch in (next(iter(loader)) for _ in range(10)):
        if targets == "list":
            assert [target["boxes"].shape for target in batch] == [(0, 4)] * 2
        else:
            assert batch["counts"].tolist() == [0, 0]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_are_in_the_upright_frame(tmp_path, device, orientation):
    upright = np.zeros((48, 80, 3), np.uint8)
    upright[8:32, 16:40] = PAINTS[1]
    image = {"id": 100, "file_name": "turned.jpg", "height": 48, "width": 80}
    files = write_coco(tmp_path, [upright], [[(1, 16, 8, 40, 32)]], images=[image])
    undo = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}.get(orientation)
    stored, exif = Image.fromarray(upright), Image.Exif()
    exif[0x0112] = orientation
    stored = stored if undo is None else stored.transpose(Image.Transpose(undo))
    stored.save(tmp_path / "turned.jpg", exif=exif, quality=98, subsampling=0)
    crop = dm.IoUCrop(thresholds=[0])
    ((images, (target,)),) = small_loader(dm.CocoDetection(*files), 1, augment=crop, device=device)
    found = bounds(to_pixels(images)[0, ..., 0] > 127)
    np.testing.assert_allclose(target["boxes"][0].cpu(), found, atol=1)

    if orientation > 4:
        files = write_coco(tmp_path, [upright], [[]], images=[image | {"height": 80, "width": 48}])
        with pytest.raises(dm.BadImageError, match="EXIF"):
            list(small_loader(dm.CocoDetection(*files), 1))


@pytest.mark.parametrize("degrees", [0, 17.5, 90, 135, 180, 271, -30])
def test_a_rotated_box_becomes_the_upright_one_around_it(edited, degrees):
    data = edited(setting("annotations", 0, bbox=[10, 8, 12, 4], attributes={"rotation": degrees}))
    turn = np.exp(1j * np.radians(degrees))
    corners = 16 + 10j + np.array([6 + 2j, 6 - 2j, -6 + 2j, -6 - 2j]) * turn
    points = np.stack([corners.real, corners.imag])
    np.testing.assert_allclose(data[0][1]["boxes"], [[*points.min(1), *points.max(1)]], atol=1e-5)
    assert data[1][1]["boxes"].tolist() == [[5, 5, 25, 15]]


@pytest.mark.parametrize("attributes", [{"occluded": False}, {"rotation": None}, [], "", None])
def test_other_attributes_change_nothing(edited, attributes):
    plain = edited().fingerprint
    assert edited(setting("annotations", 0, attributes=attributes)).fingerprint == plain


@pytest.mark.parametrize("ignore", [1, True, "1"])
def test_a_box_marked_ignore_counts_as_a_crowd(edited, ignore):
    data = edited(setting("annotations", 0, ignore=ignore, iscrowd=0))
    assert (len(data[0][1]["boxes"]), data.counts.left_out) == (0, 1)
    assert edited(crowds=True).box_flags.tolist() == [True, False]


def test_a_mask_that_cvat_exports_is_an_object_and_no_crowd(edited):
    def brush(content):
        for entry in content["annotations"]:
            entry["segmentation"] = {"counts": [45, 5, 550], "size": [20, 30]}
            entry.update(iscrowd=1, attributes={"occluded": False})

    for options in {}, {"masks": True}, {"crowds": True}:
        data = edited(brush, **options)
        assert data.box_flags.tolist() == [False, False]
        assert data.notes == ["2 masks that CVAT marked iscrowd are read as single objects"]
    assert edited(setting("annotations", 0, ignore=1)).counts.left_out == 1
    assert edited(setting("annotations", 1, attributes={"size": "big"})).counts.left_out == 2


def test_a_grouping_category_leaves_its_namesake_the_name_and_the_label(edited):
    plain = edited().fingerprint

    def edit(content):
        content["categories"][1].update(name="paint 3", supercategory="none")
        for place in 0, 2, 3:
            content["categories"][place].update(supercategory="paint 3")

    data = edited(edit)
    assert data.classes[1:] == ["paint 1", "paint 3 (20)", "paint 3", "paint 4"]
    assert data.fingerprint == plain


@pytest.mark.parametrize(
    "entry",
    [
        {"file_name": "/101.png"},
        {"file_name": "/data/upload/7/101.png"},
        {"file_name": "D:\\labelling\\101.png"},
        {"file_name": "../../media/101.png"},
        {"file_name": "101"},
        {"file_name": None, "coco_url": "http://photos.invalid/val2017/101.png"},
    ],
)
def test_paths_from_elsewhere_lead_to_their_file(edited, entry):
    expected = edited()[1][0]
    data = edited(setting("images", 1, **entry))
    assert data[1][0] == expected
    assert data.notes[0].startswith("1 listed paths")


@pytest.mark.parametrize("old_names", [False, True])
def test_lvis_takes_images_from_both_of_cocos_folders(tmp_path, old_names):
    files = [tmp_path / folder / "7.png" for folder in ("train2017", "val2017")]
    images = []
    for id_, file in enumerate(files):
        file.parent.mkdir()
        Image.new("RGB", (30, 20)).save(file)
        url = f"http://photos.invalid/{file.parent.name}/7.png"
        old = {"file_name": "COCO_val2014_7.png"} if old_names else {}
        images.append({"id": id_, "coco_url": url, "neg_category_ids": [1], **old})
    (tmp_path / "lvis.json").write_text(json.dumps({"images": images, "categories": CATEGORIES}))
    data = dm.CocoDetection(tmp_path, tmp_path / "lvis.json")
    assert [path for path, _ in data] == list(map(str, files))


@pytest.mark.parametrize("stated", [{}, {"width": 0, "height": 0}, {"width": None, "height": 20}])
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_missing_size_is_the_upright_images(tmp_path, stated, name, orientation):
    image = {"id": 100, "file_name": name, **stated}
    files = write_coco(
        tmp_path, [np.zeros((1, 1, 3), np.uint8)], [[(1, 2, 3, 99, 9)]], images=[image]
    )
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (30, 20) if orientation == 1 else (20, 30)).save(tmp_path / name, exif=exif)
    ((_, (target,)),) = small_loader(dm.CocoDetection(*files), train=False, size=(20, 30))
    assert target["original_size"].tolist() == [20, 30]
    assert target["boxes"].tolist() == [[2, 3, 30, 9]]


def test_a_bad_file_of_unknown_size_fails_only_when_it_is_loaded(edited):
    data = edited(setting("images", 1, file_name="gone.png", width=0, height=0))
    assert data.counts == (2, 0, 0, 0)
    assert ids_in(small_loader(data, train=False, on_error="skip")) == [100]
