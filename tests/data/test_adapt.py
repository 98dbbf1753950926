"""Other people's data sets. In each, an image's level is the number that its class is named by."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import dali_mix as dm
from dali_mix.data.adapt import as_dataset
from tests.support import numbers_in, small_loader

NAMES = [f"{number:03}" for number in range(37)]
SOME = [30, 4, 17, 9, 21]


class Pairs:
    def __init__(self, folder, convert=str, label=int, classes=NAMES):
        self.folder, self.convert, self.label, self.reads = folder, convert, label, 0
        if classes:
            self.classes = classes

    def __len__(self):
        return len(SOME)

    def __getitem__(self, index):
        self.reads += 1
        name = NAMES[SOME[index]]
        return self.convert(self.folder / name / "image.png"), self.label(name)


def pixels(path):
    return np.array(Image.open(path))


def listed(folder, numbers):
    names = [NAMES[number] for number in numbers]
    return dm.ImageList([folder / name / "image.png" for name in names], names)


def array(numbers):
    images = np.array(numbers, np.uint8)[:, None, None, None].repeat(3, 3).repeat(9, 1).repeat(9, 2)
    return dm.ImageArray(images, [NAMES[number] for number in numbers])


KINDS = {
    "paths": Pairs,
    "Path objects": lambda folder: Pairs(folder, Path),
    "bytes, no classes": lambda folder: Pairs(folder, Path.read_bytes, classes=None),
    "names, no classes": lambda folder: Pairs(folder, label=str, classes=None),
    "own class order": lambda folder: Pairs(folder, label=str, classes=NAMES[::-1]),
    "encoded tensors": lambda folder: Pairs(
        folder, lambda p: torch.tensor(np.fromfile(p, np.uint8))
    ),
    "PIL": lambda folder: Pairs(folder, Image.open),
    "arrays": lambda folder: Pairs(folder, pixels),
    "tensors": lambda folder: TensorDataset(
        torch.from_numpy(array(SOME).pixels).permute(0, 3, 1, 2), torch.tensor(SOME)
    ),
    "dicts": lambda folder: [{"id": 0, "Label": y, "img": x} for x, y in Pairs(folder)],
    "named columns": lambda folder: dm.MapDataset(
        [(y, 0, x) for x, y in Pairs(folder)], image=2, label=0
    ),
    "list": lambda folder: listed(folder, SOME),
    "array": lambda folder: array(SOME),
    "subset": lambda folder: Subset(dm.ImageFolder(folder), torch.tensor(SOME)),
    "subset of a subset": lambda folder: Subset(
        Subset(array(SOME[::-1]), range(5)), range(-1, -6, -1)
    ),
    "subset of torchvision": lambda folder: Subset(torchvision.datasets.ImageFolder(folder), SOME),
    "joined lists": lambda folder: ConcatDataset(
        [listed(folder, SOME[:2]), listed(folder, SOME[2:])]
    ),
    "joined arrays": lambda folder: ConcatDataset([array(SOME[:2]), array(SOME[2:])]),
    "joined kinds": lambda folder: ConcatDataset(
        [array(SOME[:1]), Subset(Pairs(folder), [1, 2]), listed(folder, SOME[3:])]
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_trains_with_its_own_labels_and_is_tied_in_evaluation(numbered_folder, kind):
    data = KINDS[kind](numbered_folder)
    ((images, labels),) = loader = small_loader(data, 5)
    assert numbers_in(images) == [int(loader.classes[label]) for label in labels]
    assert sorted(numbers_in(images)) == sorted(SOME)
    assert loader.dataset.labels[0] == labels[numbers_in(images).index(SOME[0])]
    assert as_dataset(data).fingerprint == loader.dataset.fingerprint

    ((images, labels),) = val = small_loader(numbered_folder, 5).for_eval(data)
    assert (numbers_in(images), labels.tolist(), val.classes) == (SOME, SOME, NAMES)


def test_a_data_set_with_classes_is_not_read_at_the_start(numbered_folder):
    with_classes, without = Pairs(numbered_folder), Pairs(numbered_folder, classes=None)
    small_loader(with_classes, augment=[dm.MixUp()]).for_eval(without)
    assert with_classes.reads == without.reads == 0


def test_cached_images_keep_their_labels(numbered_folder):
    data = KINDS["joined kinds"](numbered_folder)
    loader = small_loader(
        data, 2, class_to_idx=dict(zip(NAMES, range(37), strict=True)), cache="ram"
    )
    for images, labels in [*loader, *loader, *loader]:
        assert numbers_in(images) == labels.tolist()


def test_a_part_of_an_array_is_still_an_array():
    assert isinstance(as_dataset(Subset(array(SOME), [3, 1])), dm.ImageArray)


def test_a_subclass_that_changes_its_samples_is_obeyed(numbered_folder):
    class Parity(Subset):
        def __getitem__(self, index):
            path, label = super().__getitem__(index)
            return path, label % 2

        __getitems__ = None

    data = as_dataset(Parity(dm.ImageFolder(numbered_folder), SOME))
    assert data.labels.tolist() == [number % 2 for number in SOME]


def test_torchvisions_folder_is_read_without_pillow(numbered_folder, monkeypatch):
    data = torchvision.datasets.ImageFolder(numbered_folder, target_transform=lambda y: y // 2)
    monkeypatch.setattr(Image, "open", None)
    ((images, labels),) = small_loader(data, 37)
    assert [number // 2 for number in numbers_in(images)] == labels.tolist()


def test_joining_labels_with_gaps_adds_no_class():
    part = dm.ImageList(["1.jpg"], ["b"], classes={"a": 0, "b": 3})
    assert as_dataset(ConcatDataset([part, part])).classes == part.classes


def test_a_multi_label_loader_evaluates_unlabelled_images(numbered_folder):
    paths = sorted(numbered_folder.glob("*/*"))[:2]
    train = small_loader(dm.ImageList(paths, [["a"], ["a", "b"]]), 2, multi_label=True)
    ((images, labels),) = train.for_eval(dm.ImageList(paths))
    assert (len(images), labels.tolist()) == (2, [-1, -1])


def test_joining_single_and_multiple_labels_gives_rows():
    parts = [dm.ImageList(["1.jpg"], ["b"]), dm.ImageList(["2.jpg"], [["a", "b"]])]
    data = as_dataset(ConcatDataset(parts))
    assert (data.classes, data.labels_of(np.arange(2)).tolist()) == (["b", "a"], [[1, 0], [1, 1]])


@pytest.mark.parametrize("classes", [NAMES, None])
def test_a_sample_that_cannot_be_read_is_named_or_skipped(numbered_folder, classes):
    def read(path):
        return (path.with_name("gone.png") if "017" in path.parts else path).read_bytes()

    data = Subset(Pairs(numbered_folder, read, classes=classes), [4, 3, 2])
    with pytest.raises(dm.BadImageError, match=r"sample 2: No such file.*gone\.png"):
        list(small_loader(data, train=False))
    ((images, labels),) = small_loader(data, train=False, on_error="skip")
    assert numbers_in(images) == labels.tolist() == [21, 9]


def test_a_fault_in_the_data_sets_code_is_never_skipped(numbered_folder):
    with pytest.raises(ZeroDivisionError, match="in sample 0"):
        list(small_loader(Pairs(numbered_folder, lambda _: 1 / 0), train=False, on_error="skip"))


def test_fingerprints_tell_map_style_data_apart(numbered_folder):
    pairs = list(Pairs(numbered_folder))
    others = [pairs, pairs[::-1], [(x, 0) for x, _ in pairs], [(pairs[0][0], y) for _, y in pairs]]
    others += [Subset(pairs, [0, 1]), Subset(pairs, [1, 0])]
    assert len({as_dataset(data).fingerprint for data in others}) == len(others)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda f: 5, "__len__ and __getitem__, got int"),
        (lambda f: iter(Pairs(f)), "__len__ and __getitem__"),
        (lambda f: [], "got an empty list"),
        (lambda f: {"train": Pairs(f)}, r"pick one of \['train'\]"),
        (lambda f: np.zeros((4, 8, 8), np.uint8), "dm.ImageArray"),
        (lambda f: ["1.jpg"], r"\(image, label\) or a dict, got '1.jpg'"),
        (lambda f: [{"image": b"", "x": 0}], r"one label column.*\['image', 'x'\]"),
        (lambda f: [(7, 0)], "path or encoded bytes, got 7"),
        (lambda f: Pairs(f, classes=NAMES[:30]), "labels from 0 to 29, got 30"),
        (lambda f: Pairs(f, label=lambda _: -1), "labels from 0 to 36, got -1"),
        (lambda f: Pairs(f, label=lambda _: [0.5, 0.5]), "rows of 37 values, got one of 2"),
        (lambda f: Pairs(f, lambda p: pixels(p) / 255), "float64 values.*value_range=.*remove"),
        (lambda f: torchvision.datasets.ImageFolder(f, abs), "without a transform"),
        (lambda f: Subset(Pairs(f), [5]), "indices below 5, got 5"),
        (lambda f: Subset(Pairs(f), []), "list of indices"),
    ],
)
def test_what_is_no_data_set_is_refused(numbered_folder, make, message):
    with pytest.raises(ValueError, match=message):
        list(small_loader(make(numbered_folder), train=False))


def test_a_third_item_is_named_or_refused():
    rows = [(b"x", 40 + n, n % 2) for n in range(4)]
    with pytest.raises(ValueError, match=r"3 item\(s\).*label="):
        as_dataset(rows)
    named, carried = dm.MapDataset(rows, label=2), dm.MapDataset(rows, fields={"age": 1})
    assert named.labels.tolist() == carried.labels.tolist() == [0, 1, 0, 1]
    assert "not read: 1" in named.notes
    with pytest.raises(ValueError, match="in every sample"):
        as_dataset([(b"x", 0), (b"x", 40, 1)])


def test_classes_that_are_a_count_name_none(tmp_path):
    assert as_dataset(Pairs(tmp_path, classes=31)).classes == list(map(str, range(31)))
