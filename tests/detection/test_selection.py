import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, random_split

import dali_mix as dm
from dali_mix.detection.data import as_detection
from tests.detection.painted import small_loader, write_painted
from tests.detection.test_voc import an_object, xml


def coco(folder, names, ids, categories, crowd=(), **options):
    """Image n has one box, of the class `names[n]`, whose left edge is at n % 20."""
    folder.mkdir(exist_ok=True)
    content = {"images": [], "annotations": []}
    for n, (name, id_) in enumerate(zip(names, ids, strict=True)):
        Image.new("RGB", (30, 20)).save(folder / f"{n}.png")
        content["images"].append({"id": id_, "file_name": f"{n}.png", "width": 30, "height": 20})
        box = {"image_id": id_, "category_id": categories[name], "bbox": [n % 20, 0, 5, 5]}
        content["annotations"].append(box | {"iscrowd": n in crowd})
    content["categories"] = [{"id": id_, "name": name} for name, id_ in categories.items()]
    (folder / "boxes.json").write_text(json.dumps(content))
    return dm.CocoDetection(folder, folder / "boxes.json", **options)


def voc(folder, names, more="", **options):
    folder.mkdir()
    for n, name in enumerate(names):
        Image.new("RGB", (30, 20)).save(folder / f"{n}.png")
        (folder / f"{n}.xml").write_text(xml(an_object(name, n + 1, 1, n + 5, 5, more=more)))
    return dm.VOCDetection(folder, **options)


def evaluation(data):
    return small_loader(data, train=False, size=(20, 30))


def seen(data):
    """The class, left edge and image id of each box."""
    loader = evaluation(data)
    return [
        (loader.classes[label], box[0], int(target["image_id"]))
        for _, targets in loader
        for target in targets
        for label, box in zip(target["labels"], target["boxes"].tolist(), strict=True)
    ]


def results(loader):
    return [
        (entry["image_id"], entry["category_id"])
        for _, targets in loader
        for entry in loader.coco_results([t | {"scores": t["weights"]} for t in targets], targets)
    ]


def test_a_subset_keeps_boxes_ids_and_names(tmp_path):
    data = coco(tmp_path, "abca", [7, 8, 9, 10], {"a": 5, "b": 6, "c": 20}, crowd=[3])
    subset = Subset(Subset(data, [3, 2, 1, 0]), [1, -1, 1, 0])
    assert seen(subset) == [("c", 2, 9), ("a", 0, 7), ("c", 2, 9)]
    assert results(small_loader(data).for_eval(subset)) == [(9, 20), (7, 5), (9, 20)]
    picked = pickle.loads(pickle.dumps(as_detection(subset)))
    assert picked.counts == (3, 0, 0, 1)
    assert [picked.describe(1), picked[1][0]] == [data.describe(0), data[0][0]]
    assert picked.fingerprint != as_detection(Subset(data, [2, 0, 2, 1])).fingerprint
    assert picked.fingerprint != picked.renumbered(data.category_ids).fingerprint


def test_joined_sets_match_classes_by_name_and_tell_their_images_apart(tmp_path):
    first, second = voc(tmp_path / "1", ["dog", "owl"]), voc(tmp_path / "2", ["owl", "cat"])
    joined = ConcatDataset([first, second])
    assert seen(joined) == [("dog", 0, 0), ("owl", 1, 1), ("owl", 0, 2), ("cat", 1, 3)]
    assert results(evaluation(joined)) == [(0, 1), (1, 2), (2, 2), (3, 3)]
    assert seen(Subset(joined, [3])) == [("cat", 1, 3)]


@pytest.mark.parametrize("ids", [[3, 4], ["x", "y"]])
def test_joined_coco_files_keep_their_ids(tmp_path, ids):
    first = coco(tmp_path / "1", "ab", [1, 2], {"a": 5, "b": 9})
    second = coco(tmp_path / "2", "cb", ids, {"b": 9, "c": 2})
    expected = [(1, 5), (2, 9), (ids[0], 2), (ids[1], 9)]
    assert results(evaluation(ConcatDataset([first, second]))) == expected
    assert results(evaluation(Subset(ConcatDataset([first, second]), [3, 0]))) == [
        expected[3],
        expected[0],
    ]


@pytest.mark.parametrize(("ids", "category"), [([2], 5), ([3], 6)])
def test_files_whose_ids_clash_train_together_but_give_no_results(tmp_path, ids, category):
    first = coco(tmp_path / "1", "aa", [1, 2], {"a": 5})
    joined = ConcatDataset([first, coco(tmp_path / "2", "a", ids, {"a": category})])
    assert len({image_id for *_, image_id in seen(joined)}) == 3
    other = coco(tmp_path / "3", "a", [9], {"a": category})
    for data in joined, Subset(joined, [2]), ConcatDataset([joined, other]):
        with pytest.raises(ValueError, match="evaluate each on its own"):
            results(evaluation(data))


def test_formats_join_unless_their_flags_differ(tmp_path):
    hard = voc(tmp_path / "1", ["a"], "<difficult>1</difficult>", difficult=True)
    plain = coco(tmp_path / "2", "a", [1], {"a": 1})
    ((_, targets),) = evaluation(ConcatDataset([plain, hard]))
    assert [target["difficult"].item() for target in targets] == [False, True]
    with pytest.raises(ValueError, match="crowds and difficult"):
        as_detection(
            ConcatDataset([hard, coco(tmp_path / "3", "a", [1], {"a": 1}, crowd=[0], crowds=True)])
        )


def test_a_split_shares_out_each_class_whatever_boxes_are_kept(tmp_path):
    arguments = tmp_path, "a" * 32 + "b" * 4 + "c" * 4, range(100, 140), {"a": 1, "b": 4, "c": 9}
    data = coco(*arguments, crowd=range(20), crowds=True)
    train, held_out = data.split(0.25, seed=3)
    assert np.bincount(held_out.box_labels).tolist() == [0, 8, 1, 1]
    assert sorted([*train.image_ids, *held_out.image_ids]) == list(range(100, 140))
    val = small_loader(train).for_eval(held_out)
    assert set(results(val)) < set(results(evaluation(data)))
    without_crowds = coco(*arguments, crowd=range(20)).split(0.25, seed=3)[1]
    assert without_crowds.image_ids.tolist() == held_out.image_ids.tolist()
    assert data.split(0.25, seed=4)[1].image_ids.tolist() != held_out.image_ids.tolist()
    assert [len(part) for part in train.split(0.1)] == [27, 3]


def test_random_split_works_and_other_data_is_refused(tmp_path):
    data = voc(tmp_path / "1", "abcd")
    parts = random_split(data, [3, 1], torch.Generator().manual_seed(0))
    assert sorted(seen(parts[0]) + seen(parts[1])) == seen(data)
    for other in str(tmp_path), ConcatDataset([data, dm.ImageFolder(tmp_path)]):
        with pytest.raises(ValueError, match="or a data set of images and targets"):
            small_loader(other)
    with pytest.raises(ValueError, match="indices below 4"):
        small_loader(Subset(data, [4]))


def test_a_subclass_with_items_of_its_own_is_not_passed_over(tmp_path):
    class FirstBoxOnly(dm.CocoDetection):
        def __getitem__(self, index):
            path, target = super().__getitem__(index)
            return path, {name: target[name][:1] for name in ("boxes", "labels")}

    write_painted(tmp_path, 4)
    data = FirstBoxOnly(tmp_path, tmp_path / "instances.json")
    with pytest.raises(ValueError, match=r"dm.MapDetection\(data, data.class_to_idx\)"):
        small_loader(data)
    with pytest.raises(ValueError, match="FirstBoxOnly with a __getitem__"):
        data.split(0.5)
    ((_, targets),) = small_loader(dm.MapDetection(data, data.class_to_idx), train=False)
    assert [t["labels"].tolist() for t in targets] == [
        data[n][1]["labels"].tolist() for n in range(4)
    ]


@pytest.mark.parametrize("ids", [[7, 3], ["x", "y"]])
def test_a_wrapped_data_set_keeps_its_annotations_ids(tmp_path, ids):
    data = coco(tmp_path, "ab", ids, {"a": 5, "b": 9})
    wrapped = dm.MapDetection(data, data.class_to_idx)
    assert results(evaluation(wrapped)) == [(ids[0], 5), (ids[1], 9)]
