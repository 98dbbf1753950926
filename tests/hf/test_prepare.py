import copy
import pickle
import runpy
import sys
import weakref

import accelerate
import pytest
import torch
import transformers
from accelerate.utils import DataLoaderConfiguration

import dali_mix as dm
from dali_mix import hf
from dali_mix.timm import create_loader
from tests.data.shard_sets import write_tars
from tests.detection.painted import write_painted
from tests.distributed.launch import python
from tests.hf.tiny import (
    MIX,
    arguments,
    data_set,
    evaluation_loader,
    make_accelerator,
    training_loader,
    vit,
)
from tests.simulated_gpu.machine import simulated_gpu
from tests.simulated_gpu.tensors import CUDA
from tests.support import assert_same_batches, numbers_in, small_loader


def test_importing_dali_mix_imports_neither_library():
    code = "import sys, dali_mix; print({'accelerate', 'transformers'} & sys.modules.keys())"
    assert python("-c", code).splitlines()[-1] == "set()"


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "dali_mix.hf.prepared")
    monkeypatch.setitem(sys.modules, "accelerate", None)
    with pytest.raises(ImportError, match=r'needs accelerate: pip install "dali_mix\[hf\]"'):
        runpy.run_path(hf.__file__)


@pytest.mark.parametrize(
    "use",
    [
        lambda accelerator, loader: accelerator.prepare(loader),
        lambda accelerator, loader: accelerator.prepare(vit(), loader),
        lambda accelerator, loader: accelerator.prepare_data_loader(loader),
        lambda accelerator, loader: accelerate.skip_first_batches(loader, 1),
    ],
)
def test_accelerate_refuses_a_plain_loader(use):
    with pytest.raises(TypeError, match=r"dali_mix\.hf\.prepare"):
        use(make_accelerator(), evaluation_loader(data_set(8)))


@pytest.mark.parametrize("method", ["train", "evaluate"])
def test_transformers_trainer_refuses_a_plain_loader(method, tmp_path):
    loaders = training_loader(8), evaluation_loader(data_set(8))
    with pytest.raises(TypeError, match=r"dali_mix\.hf\.Trainer"):
        getattr(transformers.Trainer(vit(), arguments(tmp_path), None, *loaders), method)()


def test_a_loader_is_still_of_its_class_for_everyone_else():
    loader = training_loader(8)
    assert loader.__class__ is dm.Loader
    assert not isinstance(loader, torch.utils.data.DataLoader)
    assert type(copy.copy(loader)) is type(pickle.loads(pickle.dumps(loader))) is dm.Loader


def test_a_prepared_loader_passes_through_accelerator_prepare():
    accelerator = make_accelerator()
    prepared = hf.prepare(accelerator, training_loader(8))
    assert accelerator.prepare(vit(), prepared)[1] is prepared


@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {"drop_last": True}, {"sampler": [1]}, {"on_error": "skip"}]
)
def test_an_evaluation_that_would_shift_rows_is_refused(options):
    with pytest.raises(ValueError, match=f"got (a )?{next(iter(options))}"):
        hf.prepare(make_accelerator(), evaluation_loader(data_set(8), **options))


def test_other_objects_and_split_batches_are_refused():
    with pytest.raises(TypeError, match="got a DataLoader"):
        hf.prepare(make_accelerator(), torch.utils.data.DataLoader([1]))
    splitting = make_accelerator(dataloader_config=DataLoaderConfiguration(split_batches=True))
    with pytest.raises(ValueError, match="split_batches"):
        hf.prepare(splitting, training_loader(8))


def test_leaving_a_loop_leaves_accelerate_outside_any_loader():
    accelerator = make_accelerator()
    prepared = hf.prepare(accelerator, evaluation_loader(data_set(3)))
    for batches in prepared, accelerator.skip_first_batches(prepared):
        for _ in batches:
            assert accelerator.gradient_state.end_of_dataloader
            break
        assert len(accelerator.gather_for_metrics(torch.zeros(9))) == 9


def test_a_dropped_loader_is_freed_at_once():
    prepared = hf.prepare(make_accelerator(), evaluation_loader(data_set(8)))
    assert len(list(accelerate.skip_first_batches(prepared, 1))) == 1
    loader = weakref.ref(prepared.loader)
    del prepared
    assert loader() is None


@pytest.mark.parametrize(
    "options", [{"repeats": 2}, {"sampler": torch.utils.data.RandomSampler(range(17))}]
)
def test_skipping_follows_repeats_and_samplers_and_leaves_torchs_generator_alone(options):
    unbroken = training_loader(17, drop_last=False, **options)
    prepared = hf.prepare(make_accelerator(), training_loader(17, drop_last=False, **options))
    unbroken.set_epoch(3)
    prepared.set_epoch(3)
    before = torch.get_rng_state()
    assert_same_batches(accelerate.skip_first_batches(prepared, 2), list(unbroken)[2:])
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("stateful", "first"), [(False, 0), (True, 2)])
def test_only_a_stateful_accelerator_restores_the_position(stateful, first, tmp_path):
    def start(seeds):
        config = DataLoaderConfiguration(use_stateful_dataloader=stateful)
        accelerator = make_accelerator(dataloader_config=config)
        return accelerator, *(hf.prepare(accelerator, training_loader(16, seed=n)) for n in seeds)

    accelerator, prepared, _ = start([1, 2])
    epoch = iter(prepared)
    batches = [next(epoch), next(epoch)]
    accelerator.save_state(tmp_path)
    batches += epoch
    accelerator, prepared, other = start([0, 0])
    accelerator.load_state(tmp_path)
    assert_same_batches(prepared, batches[first:])
    assert other.loader.seed == 2
    accelerator.load_state(tmp_path)
    assert_same_batches(accelerator.skip_first_batches(prepared, 2), batches[2:])


def test_remote_shards_are_skipped_and_evaluated_as_local_ones(http_server, tmp_path, monkeypatch):
    monkeypatch.setenv("DALI_MIX_CACHE", str(tmp_path / "cache"))
    write_tars(http_server.root, 4)
    data = dm.TarShards(f"{http_server.url}/train-{{00..03}}.tar", window=2)
    accelerator = make_accelerator()
    rest = accelerator.skip_first_batches(hf.prepare(accelerator, training_loader(data)), 3)
    assert_same_batches(rest, list(training_loader(data))[3:])
    for picks in [1, 7, 19], [19, 1, 7]:
        val = small_loader(torch.utils.data.Subset(data, picks), 2, train=False)
        batches = hf.prepare(accelerator, val)
        assert [number for images, _ in batches for number in numbers_in(images)] == picks


def test_a_detection_loader_keeps_its_batches(tmp_path):
    data = write_painted(tmp_path)
    plain, loader = (dm.DetectionLoader(data, 2, size=16, seed=0, device="cpu") for _ in range(2))
    assert_same_batches(hf.prepare(make_accelerator(), loader), plain)


def test_batches_come_from_the_simulated_gpu_to_the_accelerators_device():
    accelerator, expected = make_accelerator(), list(training_loader(12, augment=MIX))
    with simulated_gpu(), training_loader(12, augment=MIX, device=CUDA) as loader:
        batches = list(accelerator.skip_first_batches(hf.prepare(accelerator, loader), 1))
    torch.testing.assert_close(batches, expected[1:])


def test_timms_loader_is_not_left_for_accelerate_to_shard(monkeypatch):
    accelerator = make_accelerator()
    loader = create_loader(data_set(8), 8, 4, is_training=True, use_prefetcher=False)
    assert accelerator.prepare(loader) is loader
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(ValueError, match="distributed=True"):
        accelerator.prepare(loader)
