import numpy as np
import pytest
from PIL import Image, JpegImagePlugin

import dali_mix as dm
from benchmarks.data import Store, class_numbers, decoded_bytes


def test_generated_images_have_imagenets_statistics(tmp_path):
    store = Store(None, tmp_path, generated=50)
    facts = store.describe()
    assert facts["mean KB"] == pytest.approx(110, rel=0.1)
    assert facts["mean megapixels"] == pytest.approx(0.2, abs=0.02)
    samplings = []
    for path in store.originals:
        with Image.open(path) as image:
            samplings.append(JpegImagePlugin.get_sampling(image))
    assert np.bincount(np.add(samplings, 1)) / 50 == pytest.approx([0.02, 0.75, 0, 0.21], abs=0.03)


@pytest.mark.parametrize("inside", ["", "a class/deeper"])
def test_flat_and_nested_folders_are_replicated_and_left_alone(tmp_path, inside):
    source = tmp_path / "fötö s"
    (source / inside).mkdir(parents=True)
    for name in ("a.JPEG", "b.jpg", "._a.JPEG", "c.png"):
        Image.new("RGB", (10, 20)).save(source / inside / name)
    before = sorted(source.rglob("*"))
    store = Store(source, tmp_path / "scratch")
    folder = store.class_folders(store.originals, 130)

    assert len(dm.ImageFolder(folder, class_numbers(1000))) == 130
    assert {path.resolve().name for path in folder.glob("*/*")} == {"a.JPEG", "b.jpg"}
    assert decoded_bytes(folder) == 130 * 10 * 20 * 3
    assert sorted(source.rglob("*")) == before


def test_rescaled_files_have_the_areas_asked_for(photo_folder, tmp_path):
    paths = Store(photo_folder, tmp_path).rescaled([0.004, 0.1], 2)
    areas = [np.prod(Image.open(path).size) / 1e6 for path in paths]
    assert areas == pytest.approx([0.004, 0.1], rel=0.03)


@pytest.mark.parametrize(("name", "cause"), [("gone", "is none"), ("", "got none")])
def test_a_missing_or_empty_folder_is_named(tmp_path, name, cause):
    with pytest.raises(ValueError, match=cause):
        Store(tmp_path / name, tmp_path / "scratch").describe()
