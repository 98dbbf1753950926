import gc
import itertools
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from nvidia.dali import fn, pipeline_def
from nvidia.dali.plugin.pytorch import LastBatchPolicy

import dali_mix as dm
from tests.pipelines import CLASSES, EXECUTORS, RECIPE, augmented, fed_pipeline, random_batches
from tests.support import RAW, assert_same_batches, numbers_in

pytestmark = pytest.mark.filterwarnings("ignore:Please set `reader_name`")


def reading(folder, batch_size=5, pipeline=None, **reader):
    @pipeline_def(batch_size=batch_size, num_threads=1, device_id=None, **pipeline or {})
    def define():
        files, labels = fn.readers.file(file_root=str(folder), name="files", **reader)
        return fn.decoders.image(files), labels

    return define()


def numbers(batches):
    return [number for images, _ in batches for number in numbers_in(images)]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    "options",
    [{"label_smoothing": 0.1}, {"targets": "pair", "dtype": torch.bfloat16, "channels_last": True}],
)
def test_equals_augment_in_each_epoch(rng, device, executor, options):
    batches = random_batches(rng)
    pipeline = fed_pipeline(batches, device, **EXECUTORS[executor])
    iterator = dm.Iterator(pipeline, RECIPE, CLASSES, seed=3, **options)
    augment = dm.Augment(RECIPE, CLASSES, seed=3, **options)
    kept = [list(iterator) for _ in range(3)]
    for epoch, actual in enumerate(kept):
        augment.set_epoch(epoch)
        assert_same_batches(actual, augmented(batches, device, augment))


@pytest.mark.parametrize("channels", [1, 3])
def test_takes_chw_images_and_labels_on_either_device(rng, device, channels):
    def transposed(images, labels):
        return fn.transpose(images, perm=[2, 0, 1]), labels.gpu() if device.index == 0 else labels

    batches = random_batches(rng, shape=(4, 9, 11, channels))
    iterator = dm.Iterator([fed_pipeline(batches, device, transposed)], RECIPE, CLASSES, seed=0)
    assert_same_batches(iterator, augmented(batches, device, dm.Augment(RECIPE, CLASSES, seed=0)))


def test_takes_images_that_dali_has_normalised(rng):
    def normalised(images, labels):
        images = fn.reshape(images, layout="HWC")
        return fn.crop_mirror_normalize(images, mean=100.0, std=50.0), labels

    batches = random_batches(rng, 1)
    ((images, targets),) = dm.Iterator(fed_pipeline(batches, then=normalised), normalized=True)
    expected = (torch.tensor(batches[0][0]).permute(0, 3, 1, 2) - 100.0) / 50
    torch.testing.assert_close(images, expected)
    torch.testing.assert_close(targets, torch.tensor(batches[0][1][:, 0]).long())


@pytest.mark.parametrize("classes", [1, 4])
def test_takes_multi_label_rows(rng, classes):
    ((images, _),) = random_batches(rng, 1)
    rows = rng.integers(2, size=(len(images), classes), dtype=np.int32)
    iterator = dm.Iterator(fed_pipeline([(images, rows)]), num_classes=classes, multi_label=True)
    assert next(iterator)[1].tolist() == rows.tolist()


def test_reads_dalis_buffer_in_place(rng, device, monkeypatch):
    pipeline = fed_pipeline(random_batches(rng), device)
    shared, read = [], []
    share, call = pipeline.share_outputs, dm.Augment.__call__
    pipeline.share_outputs = lambda: shared.append(share()) or shared[-1]
    monkeypatch.setattr(
        dm.Augment, "__call__", lambda self, x, y: read.append(x.data_ptr()) or call(self, x, y)
    )
    next(dm.Iterator(pipeline))
    del pipeline.share_outputs
    assert read == [shared[0][0][0].data_ptr()]


@pytest.mark.gpu
@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_busy_stream_on_the_last_device_gets_the_same_bytes(rng, executor):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    batches = random_batches(rng, 20, (32, 64, 64, 3))
    expected = augmented(batches, device, dm.Augment(RECIPE, CLASSES, seed=0))
    pipeline = fed_pipeline(batches, device, **EXECUTORS[executor])
    actual = []
    with torch.cuda.stream(torch.cuda.Stream(device)):
        for batch in dm.Iterator(pipeline, RECIPE, CLASSES, seed=0):
            actual.append(batch)
            torch.cuda._sleep(20_000_000)
    torch.cuda.synchronize(device)
    assert_same_batches(actual, expected)


@pytest.mark.parametrize("policy", ["fill", "drop", "partial", LastBatchPolicy.PARTIAL])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(("batch_size", "shards"), [(5, 1), (37, 1), (6, 3), (9, 2)])
def test_len_counts_the_batches(numbered_folder, policy, padded, batch_size, shards):
    pipeline = reading(numbered_folder, batch_size, pad_last_batch=padded, num_shards=shards)
    iterator = dm.Iterator(pipeline, reader_name="files", last_batch_policy=policy)
    for _ in range(4):
        promised = len(iterator)
        sizes = [len(images) for images, _ in iterator]
        assert len(sizes) == promised
        assert set(sizes[:-1] if policy not in ("fill", "drop") else sizes) <= {batch_size}


def test_partial_shards_give_each_sample_once(numbered_folder):
    ranks = [
        dm.Iterator(
            reading(numbered_folder, 6, pad_last_batch=True, num_shards=3, shard_id=rank),
            reader_name="files",
            last_batch_policy="partial",
            **RAW,
        )
        for rank in range(3)
    ]
    for _ in range(3):
        assert sorted(numbers(itertools.chain(*ranks))) == list(range(37))


@pytest.mark.parametrize("taken", [1, 7, 8])
@pytest.mark.parametrize(("policy", "count"), [("partial", 37), ("drop", 35)])
def test_a_whole_epoch_follows_a_break(numbered_folder, taken, policy, count):
    pipeline = reading(numbered_folder, pad_last_batch=True)
    iterator = dm.Iterator(pipeline, reader_name="files", last_batch_policy=policy, **RAW)
    list(itertools.islice(iterator, taken))
    assert numbers(iterator) == list(range(count))
    assert iterator.epoch == 2


def test_an_epoch_begun_by_next_goes_on_in_a_loop(numbered_folder):
    batches = iter(dm.Iterator(reading(numbered_folder), reader_name="files", **RAW))
    next(batches)
    assert numbers(batches)[0] == 5


def test_size_sets_the_length_of_a_fed_pipeline(rng):
    pipeline = fed_pipeline(random_batches(rng))
    iterator = dm.Iterator(pipeline, size=13, last_batch_policy="partial", last_batch_padded=True)
    assert len(iterator) == 3
    for _ in range(2):
        assert [len(images) for images, _ in iterator] == [5, 5, 3]


def test_an_endless_pipeline_goes_on_after_a_break(rng):
    batches = random_batches(rng)
    iterator = dm.Iterator(fed_pipeline(batches, cycle="quiet"))
    for epoch in range(4):
        assert next(iter(iterator))[1].tolist() == batches[epoch % 3][1][:, 0].tolist()
        assert iterator.epoch == epoch
    assert iterator
    with pytest.raises(TypeError, match="reader_name or size"):
        len(iterator)


@pytest.mark.parametrize("auto_reset", [False, True])
def test_next_after_the_end(rng, auto_reset):
    iterator = dm.Iterator(fed_pipeline(random_batches(rng, 2)), auto_reset=auto_reset)
    given = [next(iterator, None) is not None for _ in range(4)]
    assert given == [True, True, False, auto_reset]
    iterator.reset()
    assert next(iterator, None) is not None


def test_schedules_follow_the_epochs(rng):
    def mixes():
        return any((targets.amax(1) < 1).any() for _, targets in iterator)

    mixup = dm.MixUp(p=dm.Cycle(on=1, off=1))
    iterator = dm.Iterator(fed_pipeline(random_batches(rng)), mixup, CLASSES, seed=0)
    assert [mixes(), mixes(), mixes()] == [True, False, True]
    iterator.set_epoch(10)
    assert mixes()


def test_resumes_with_dalis_checkpoint(numbered_folder):
    def make(seed, **checkpoint):
        settings = {"enable_checkpointing": True, "seed": 1, **checkpoint}
        pipeline = reading(numbered_folder, 10, settings, random_shuffle=True, pad_last_batch=True)
        return dm.Iterator(pipeline, RECIPE, 37, reader_name="files", seed=seed)

    first = make(0)
    list(first)
    batches = iter(first)
    next(batches)
    second = make(1, checkpoint=first.checkpoints()[0])
    second.load_state_dict(first.state_dict())
    assert_same_batches([*second, *second], [*batches, *first])


def test_a_state_from_the_last_batch_goes_on_with_the_next_epoch(numbered_folder):
    first, second = (
        dm.Iterator(reading(numbered_folder, pad_last_batch=True), RECIPE, 37, reader_name="files")
        for _ in range(2)
    )
    list(itertools.islice(first, len(first)))  # as Lightning does
    second.load_state_dict(first.state_dict())
    assert second.epoch == 1
    assert_same_batches(list(second), list(first))


def test_needs_no_cycle_collection(rng):
    gc.disable()
    try:
        iterator = dm.Iterator(fed_pipeline(random_batches(rng)))
        next(iter(iterator))
        reference = weakref.ref(iterator)
        del iterator
        assert reference() is None
    finally:
        gc.enable()


def test_a_shape_that_fits_both_layouts_needs_one_named(rng):
    batches = random_batches(rng, 1, (2, 3, 8, 3))
    with pytest.raises(ValueError, match="may be either"):
        next(dm.Iterator(fed_pipeline(batches)))
    assert next(dm.Iterator(fed_pipeline(batches), layout="HWC"))[0].shape == (2, 3, 3, 8)
    assert next(dm.Iterator(fed_pipeline(batches), layout="CHW"))[0].shape == (2, 3, 8, 3)


@pytest.mark.parametrize(
    ("then", "options", "message"),
    [
        (lambda x, y: (x, y, y), {}, "2 outputs, images and labels, got 3"),
        (lambda x, y: (y, x), {}, r"followed by labels, got samples of shape \(1,\)"),
        (lambda x, y: (x, y + 7), {"num_classes": 7}, "labels from 0 to 6"),
        (lambda x, y: (x / 255, y), {}, "normalized=True"),
        (None, {"layout": "CHW"}, "expected CHW images"),
        (None, {"layout": "NHWC"}, "layout to be one of"),
        (None, {"reader_name": "Reader"}, r"readers, \[\], got 'Reader'"),
        (None, {"reader_name": "Reader", "size": 5}, "got both"),
        (None, {"last_batch_policy": "drop"}, "reader_name or size"),
        (None, {"last_batch_policy": "pad"}, "'fill', 'drop', 'partial', got 'pad'"),
        (None, {"size": 4, "last_batch_policy": "drop"}, "at least one batch"),
        (None, {"size": 100}, "size=100 samples in each epoch, got 3 batches of 5"),
    ],
)
def test_bad_input(rng, then, options, message):
    pipeline = fed_pipeline(random_batches(rng), then=then or (lambda *outputs: outputs))
    with pytest.raises(ValueError, match=message):
        list(dm.Iterator(pipeline, **options))


def test_images_of_mixed_sizes_are_refused(photo_folder):
    with pytest.raises(ValueError, match="share one shape"):
        next(dm.Iterator(reading(photo_folder), reader_name="files"))


def test_several_pipelines_are_refused(rng):
    with pytest.raises(ValueError, match="one DALI pipeline"):
        dm.Iterator([fed_pipeline(random_batches(rng)) for _ in range(2)])


def test_dali_is_imported_only_when_used():
    code = (
        "import sys, dali_mix.dali.fn, dali_mix.dali.iterator; print('nvidia.dali' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
