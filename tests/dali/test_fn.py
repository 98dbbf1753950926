import numpy as np
import pytest
import torch
from nvidia.dali import fn, pipeline_def
from nvidia.dali.plugin.pytorch import DALIGenericIterator

import dali_mix as dm
from tests.pipelines import CLASSES, EXECUTORS, RECIPE, augmented, fed_pipeline, random_batches
from tests.support import assert_same_batches


def with_node(batches, methods, device=None, executor="dynamic", **options):
    def node(images, labels):
        images, targets = dm.fn.augment(images, labels, methods, CLASSES, seed=3, **options)
        return (images, *targets) if isinstance(targets, tuple) else (images, targets)

    return fed_pipeline(batches, device, node, **EXECUTORS[executor])


def outputs_of(pipeline, count=2):
    iterator = DALIGenericIterator(pipeline, [str(number) for number in range(count)])
    return [tuple(batch.values()) for (batch,) in iterator]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    ("methods", "options"),
    [(RECIPE, {"label_smoothing": 0.1}), ([dm.GridMask()], {"dtype": torch.float16})],
)
def test_equals_augment(rng, device, executor, methods, options):
    batches = random_batches(rng, 5)
    expected = augmented(batches, device, dm.Augment(methods, CLASSES, seed=3, **options))
    actual = outputs_of(with_node(batches, methods, device, executor, **options))
    assert_same_batches(actual, expected)


def test_inputs_on_the_cpu_may_also_go_to_the_gpu(rng, device):
    def nodes(images, labels):
        also = [node.gpu() if device.type == "cuda" else node for node in (images, labels)]
        return *dm.fn.augment(images, labels, RECIPE, CLASSES, seed=3), *also

    batches = random_batches(rng)

    @pipeline_def(batch_size=5, num_threads=1, device_id=device.index)
    def define():
        return nodes(*fn.external_source(batches, num_outputs=2))

    pipeline = define()
    actual = [[torch.tensor(output.as_array()) for output in pipeline.run()[:2]]]
    expected = augmented(batches[:1], "cpu", dm.Augment(RECIPE, CLASSES, seed=3))
    assert_same_batches(actual, expected)


def test_channels_last_gives_hwc_and_takes_chw(rng, device):
    batches = random_batches(rng)
    planar = [(images.transpose(0, 3, 1, 2).copy(), labels) for images, labels in batches]
    pipeline = with_node(planar, RECIPE, device, channels_last=True)
    actual = [(images.permute(0, 3, 1, 2), rows) for images, rows in outputs_of(pipeline)]
    assert_same_batches(actual, augmented(batches, device, dm.Augment(RECIPE, CLASSES, seed=3)))


@pytest.mark.parametrize("mode", ["batch", "sample"])
def test_pairs_have_a_weight_for_each_sample(rng, device, mode):
    batches, mix = random_batches(rng), dm.CutMix(mode=mode)
    expected = augmented(batches, device, dm.Augment(mix, seed=3, targets="pair"))
    assert_same_batches(
        outputs_of(with_node(batches, mix, device, targets="pair"), 4),
        [(images, y_a, y_b, lam.expand(5)) for images, (y_a, y_b, lam) in expected],
    )


@pytest.mark.parametrize("channels_last", [False, True])
def test_dali_operators_can_follow(rng, channels_last):
    def then(images, labels):
        images, targets = dm.fn.augment(images, labels, channels_last=channels_last)
        return fn.flip(images), targets  # it finds the width by the layout

    batches = random_batches(rng, 1)
    ((images, _),) = outputs_of(fed_pipeline(batches, then=then))
    ((expected, _),) = augmented(batches, "cpu", dm.Augment())
    assert torch.equal(images.permute(0, 3, 1, 2) if channels_last else images, expected.flip(3))


def test_schedules_count_steps(rng):
    batches, mixup = random_batches(rng, 6), dm.MixUp(p=dm.Cycle(on=1, off=1))
    augment, expected = dm.Augment(mixup, CLASSES, seed=3), []
    for number in range(3):
        augment.set_epoch(5 + number)
        expected += augmented(batches[2 * number : 2 * number + 2], "cpu", augment)
    pipeline = with_node(batches, mixup, steps_per_epoch=2, first_epoch=5)
    assert_same_batches(outputs_of(pipeline), expected)


def test_works_in_a_pipeline_with_conditionals(rng):
    batches = random_batches(rng)

    @pipeline_def(batch_size=5, num_threads=1, device_id=None, enable_conditionals=True)
    def define():
        images, labels = fn.external_source(batches, num_outputs=2)
        if labels[0] < 0:
            images = fn.copy(images)
        return dm.fn.augment(images, labels, [dm.CutMix(), dm.Cutout()], CLASSES, seed=3)

    augment = dm.Augment([dm.CutMix(), dm.Cutout()], CLASSES, seed=3)
    assert_same_batches(outputs_of(define()), augmented(batches, "cpu", augment))


def test_a_branch_may_be_empty(rng):
    batches = random_batches(rng)

    @pipeline_def(batch_size=5, num_threads=1, device_id=None, enable_conditionals=True)
    def define():
        images, labels = fn.external_source(batches, num_outputs=2)
        if labels[0] < 0:
            images, targets = dm.fn.augment(images, labels, [dm.Cutout()])
        else:
            images, targets = dm.fn.augment(images, labels)
        return images, targets

    assert_same_batches(outputs_of(define()), augmented(batches, "cpu", dm.Augment()))


@pytest.mark.parametrize(
    ("methods", "options", "message"),
    [
        ([], {"dtype": torch.bfloat16}, "float32 or float16"),
        ([dm.AugMix(jsd=True)], {}, "one image for each label"),
        ([dm.MixUp(p=dm.Until(3))], {}, "expected steps_per_epoch"),
        ([], {"steps_per_epoch": 0}, "steps_per_epoch to be an integer"),
        ([dm.MixUp(), dm.RandAugment()], {}, "pixel ops first"),
    ],
)
def test_bad_arguments_fail_when_the_graph_is_defined(rng, methods, options, message):
    with pytest.raises(ValueError, match=message):
        with_node(random_batches(rng), methods, **options)


def test_tensors_are_sent_to_augment():
    with pytest.raises(ValueError, match=r"dm\.Augment takes tensors"):
        dm.fn.augment(torch.zeros(2, 3, 8, 8), torch.zeros(2))


def test_bad_batches_fail_when_they_are_taken(rng):
    ((images, labels),) = random_batches(rng, 1)
    with pytest.raises(RuntimeError, match="labels from 0 to 6, got 7"):
        outputs_of(with_node([(images, np.full_like(labels, 7))], RECIPE))
    ragged = [*images[:4], images[4, :9]]
    with pytest.raises(RuntimeError, match=r"one shape .* \(9, 18, 3\) and \(13, 18, 3\)"):
        outputs_of(with_node([(ragged, labels)], RECIPE))
