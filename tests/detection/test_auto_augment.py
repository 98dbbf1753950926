import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import dali_mix as dm
from dali_mix.detection.auto_augment import POLICIES
from dali_mix.methods.magnitudes import MAPS
from dali_mix.methods.policy import find_policy
from tests.detection.painted import bounds, scene_of, small_loader, write_coco
from tests.support import photograph, to_pixels

SIZE, BOX, GREY = (80, 100), (20, 16, 70, 60), (128, 128, 128)


def only(op, magnitude, p=1.0):
    return dm.DetectionAutoAugment(dm.Policy([[(op, p, magnitude)]], "detection"))


def affine(*matrix):
    return lambda image: image.transform(image.size, Image.AFFINE, matrix, fillcolor=GREY)


def with_pillow(op, level, sign, farthest):
    shear, shift = sign * 0.3 * level, sign * farthest * level
    return {
        "Rotate": lambda image: image.rotate(sign * 30 * level, fillcolor=GREY),
        "ShearX": affine(1, shear, 0, 0, 1, 0),
        "ShearY": affine(1, 0, 0, shear, 1, 0),
        "TranslateX": affine(1, 0, shift, 0, 1, 0),
        "TranslateY": affine(1, 0, 0, 0, 1, shift),
        "Flip": ImageOps.mirror,
        "Equalize": ImageOps.equalize,
        "AutoContrast": ImageOps.autocontrast,
        "Solarize": lambda image: ImageOps.solarize(image, int(256 * level)),
        "SolarizeAdd": lambda image: image.point(lambda v: v + int(110 * level) * (v < 128)),
        "Posterize": lambda image: ImageOps.posterize(image, int(4 * level)),
    }.get(op, lambda image: getattr(ImageEnhance, op)(image).enhance(0.1 + 1.8 * level))


@pytest.fixture(scope="module")
def same_photo(tmp_path_factory):
    picture = photograph(np.random.default_rng(0), *SIZE) // 2 * 2 + 1  # never the fill's 128
    files = write_coco(tmp_path_factory.mktemp("same"), [picture], [[(1, *BOX)]])
    return dm.CocoDetection(*files), picture


def results(data, method, device="cpu"):
    options = {"size": SIZE, "augment": method, "sampler": [0] * 24, "device": device}
    ((images, targets),) = small_loader(data, 24, train=False, **options)
    return zip(to_pixels(images), targets, strict=True)


@pytest.mark.parametrize("name", [n for n in MAPS["detection"].scales if "Cutout" not in n])
def test_each_op_matches_pillow(same_photo, device, name):
    (data, picture), (op, _, suffix) = same_photo, name.partition("_")
    magnitude, in_boxes = 1 if "Translate" in op else 7, suffix == "Only_BBoxes"
    area, outcomes = BOX if in_boxes else (0, 0, *SIZE[::-1]), [picture] * in_boxes
    for sign in (1, -1):
        image, change = (
            Image.fromarray(picture),
            with_pillow(op, magnitude / 10, sign, 120 if in_boxes else 250),
        )
        image.paste(change(image.crop(area)), area)
        outcomes.append(np.asarray(image))
    seen = set()
    for pixels, target in results(data, only(name, magnitude), device):
        seen.add([np.array_equal(pixels, outcome) for outcome in outcomes].index(True))
        assert (target["boxes"].tolist() == [list(BOX)]) == (suffix != "BBox")
    assert len(seen) == in_boxes + 1 + MAPS["detection"].scales[name].signed


@pytest.mark.parametrize(
    ("name", "sides", "limits"),
    [
        ("Cutout", (40, 40), (0, 0, 100, 80)),
        ("Cutout_Only_BBoxes", (20, 20), BOX),
        ("BBox_Cutout", (6, 6), (17, 13, 73, 63)),
    ],
)
def test_cutouts_have_their_size_and_place(same_photo, name, sides, limits):
    holes = [bounds((pixels == 128).all(-1)) for pixels, _ in results(same_photo[0], only(name, 2))]
    holes = np.array([hole for hole in holes if hole is not None])
    assert tuple((holes[:, 2:] - holes[:, :2]).max(axis=0)) == sides
    assert ((holes[:, :2] >= limits[:2]) & (holes[:, 2:] <= limits[2:])).all()


def test_box_only_ops_draw_a_third_of_p_for_each_box(rng):
    scene = scene_of(4000, SIZE, [BOX, (0, 0, 9, 9)])
    only("Flip_Only_BBoxes", 0, p=0.9).draw(rng, scene)
    counts = np.count_nonzero(scene.stages[0].ops["code"], axis=1)
    np.testing.assert_allclose(np.bincount(counts) / 4000, [0.49, 0.42, 0.09], atol=0.025)


def test_an_object_pushed_out_of_view_loses_its_box(rng):
    scene = scene_of(50, (400, 400), [(10, 10, 100, 50), (300, 60, 380, 90)])
    only("TranslateX_BBox", 10).draw(rng, scene)
    assert scene.boxes.samples.tolist() == list(range(50))
    assert set(map(tuple, scene.boxes.edges.tolist())) == {(260, 10, 350, 50), (50, 60, 130, 90)}


def test_a_box_turned_there_and_back_does_not_swell(rng):
    scene = scene_of(40, (400, 400), [(150, 170, 260, 220)])
    for _ in range(2):
        only("Rotate_BBox", 10).draw(rng, scene)
    back = np.isclose(scene.transforms[:, 0, 0], 1)
    assert back.any()
    np.testing.assert_allclose(scene.boxes.edges[back] - (150, 170, 260, 220), 0, atol=1e-6)


def test_the_policies_have_their_published_shapes():
    v0, v1, v2, v3 = (find_policy(name, POLICIES).sub_policies for name in POLICIES)
    assert [len(policy) for policy in (v0, v1, v2, v3)] == [5, 20, 15, 15]
    assert v1[:5] == v0
    assert v0[4] == (("Rotate_BBox", 0.6, 10), ("Color", 1.0, 6))
    assert {len(steps) for steps in v2} == {2, 3}


def test_a_policy_file_serves_detection_and_classification_refuses_it(tmp_path, rng):
    find_policy("v1", POLICIES).save(tmp_path / "policy.json")
    assert dm.DetectionAutoAugment(tmp_path / "policy.json")._arrays.names[0] == "Brightness"
    with pytest.raises(ValueError, match=r"needs boxes: use dm\.DetectionAutoAugment"):
        dm.AutoAugment(tmp_path / "policy.json")


def test_a_classification_policy_moves_boxes_too(rng):
    scene = scene_of(2, (331, 331), [(150, 0, 170, 9)])
    dm.DetectionAutoAugment(dm.Policy([[("TranslateX", 1, 9)]])).draw(rng, scene)
    assert set(scene.boxes.edges[:, 0].tolist()) <= {0, 300}
    with pytest.raises(ValueError, match="SamplePairing"):
        dm.DetectionAutoAugment(dm.Policy([[("SamplePairing", 1, 5)]]))
