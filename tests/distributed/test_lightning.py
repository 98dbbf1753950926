import itertools

import pytest
import torch

from dali_mix.timm import create_loader
from tests.distributed import lightning_job
from tests.distributed.launch import python
from tests.distributed.lightning_job import EPOCHS, Recorder, fit, noted, trainer_for
from tests.engine.runs import array_loader, numbered_array

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def plain_loop(loader, limit=None):
    return [
        (epoch, labels.tolist(), images.sum().item())
        for epoch in range(EPOCHS)
        for images, labels in itertools.islice(loader, limit)
    ]


SAVING = {
    "each step": ({"every_n_train_steps": 1}, True),
    "each step, with no validation": ({"every_n_train_steps": 1}, False),
    "each epoch": ({"save_on_train_epoch_end": True}, True),
    "each epoch, with no validation": ({"save_on_train_epoch_end": True}, False),
    "after validation": ({"save_on_train_epoch_end": False}, True),
}


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize(("saving", "validate"), SAVING.values(), ids=SAVING)
def test_fit_resumes_from_every_checkpoint(tmp_path, saving, validate, limit):
    options = {"validate": validate, "limit_train_batches": limit}
    expected = plain_loop(array_loader(14), limit)
    assert fit(tmp_path, array_loader(14), saving=saving, **options).seen == expected
    checkpoints = {int(path.stem.removeprefix("step=")): path for path in tmp_path.glob("*.ckpt")}
    assert len(checkpoints) >= EPOCHS
    for step in sorted(checkpoints)[:-1]:
        resumed = fit(tmp_path / "resumed", array_loader(14), checkpoints[step], **options)
        assert resumed.seen == expected[step:], step


@pytest.mark.parametrize("step", [4, 6])
def test_fit_resumes_with_a_sampler_and_max_steps(tmp_path, step):
    def build():
        return array_loader(14, sampler=torch.utils.data.RandomSampler(range(14)))

    options = {"max_epochs": -1, "max_steps": 9}
    expected = plain_loop(build())
    assert fit(tmp_path, build(), saving={"every_n_train_steps": 2}, **options).seen == expected
    assert fit(tmp_path, build(), tmp_path / f"step={step}.ckpt", **options).seen == expected[step:]


@pytest.mark.parametrize("saving", [{"every_n_train_steps": 2}, {"every_n_epochs": 1}])
def test_an_unseeded_fit_that_estimates_its_steps_resumes_exactly(tmp_path, saving):
    class Scheduled(Recorder):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 9
            return super().configure_optimizers()

    unbroken = fit(tmp_path, array_loader(14, seed=None), saving=saving, validate=False).seen
    for step in (2, 4, 6) if "every_n_train_steps" in saving else (3, 6):
        model, checkpoint = Scheduled(tmp_path), tmp_path / f"step={step}.ckpt"
        trainer = trainer_for(tmp_path, limit_val_batches=0)
        trainer.fit(model, array_loader(14, seed=None), ckpt_path=checkpoint)
        assert model.seen == unbroken[step:], step


class Unsized:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return (int(torch.randint(14, ())) for _ in itertools.islice(itertools.count(), self.count))


class Pairs(Recorder):
    def training_step(self, batch):
        return super().training_step([torch.cat(parts) for parts in zip(*batch, strict=True)])

    def configure_optimizers(self):
        assert not self.estimates or self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


@pytest.mark.parametrize("estimates", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lambda: [array_loader(14, sampler=Unsized(None))],
        lambda: [array_loader(14, sampler=Unsized(12))],
        lambda: [array_loader(8), array_loader(20)],
        lambda: [array_loader(8), array_loader(14, sampler=Unsized(None))],
    ],
    ids=["endless", "unsized", "cycled", "cycled beside endless"],
)
def test_unsized_and_cycled_loaders_repeat_no_batch(tmp_path, build, estimates):
    def run(checkpoint=None, saving=None):
        model = Pairs(tmp_path)
        model.estimates = estimates
        trainer = trainer_for(tmp_path, saving, max_steps=7, limit_val_batches=0)
        trainer.fit(model, build(), ckpt_path=checkpoint)
        return model.seen

    unbroken = run(saving={"every_n_train_steps": 1})
    assert len({tuple(labels[:4]) for _, labels, _ in unbroken}) == 7
    for step in 2, 3, 5, 6:
        assert run(tmp_path / f"step={step}.ckpt") == unbroken[step:], step


def test_loaders_that_are_rebuilt_each_epoch_do_not_replay_epoch_0(tmp_path):
    class Reloading(Recorder):
        def train_dataloader(self):
            return array_loader(14)

    model = Reloading(tmp_path)
    trainer_for(tmp_path, reload_dataloaders_every_n_epochs=1, limit_val_batches=0).fit(model)
    assert model.seen == plain_loop(array_loader(14))


def test_timms_loader_is_not_left_for_lightning_to_shard(tmp_path, monkeypatch):
    def train(**options):
        arguments = {"is_training": True, "use_prefetcher": False, "sampler_seed": 0} | options
        return fit(tmp_path, create_loader(numbered_array(8), 8, 4, **arguments), max_epochs=1).seen

    assert len(train()) == 2
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    assert len(train(distributed=True)) == 1
    with pytest.raises(ValueError, match="distributed=True"):
        train()


def test_validate_gives_each_sample_once_each_time(tmp_path):
    model, val = Recorder(tmp_path), array_loader(9, train=False)
    for _ in range(2):
        trainer_for(tmp_path).validate(model, val, verbose=False)
        assert model.evaluated == list(range(9))


def test_two_ranks_fit_validate_and_resume(tmp_path):
    python(lightning_job.__file__, tmp_path)

    for name, epoch in itertools.product(("spawned", "unseeded"), range(EPOCHS)):
        steps = itertools.chain(*noted(tmp_path / name, "fit", "seen"))
        seen = [label for when, labels, _ in steps if when == epoch for label in labels]
        assert sorted(seen) == list(range(24))
    unbroken = noted(tmp_path / "spawned", "fit", "seen")
    for name, step in [("from step 3", 3), ("from step 4", 4)]:
        assert noted(tmp_path / name, "fit", "seen") == [seen[step:] for seen in unbroken], name

    short = [plain_loop(array_loader(24, rank=rank, world_size=2), limit=2) for rank in range(2)]
    assert noted(tmp_path / "epochs", "fit", "seen") == short
    assert noted(tmp_path / "from epoch", "fit", "seen") == [seen[2:] for seen in short]

    shards = [[0, 2, 4, 6, 8], [1, 3, 5, 7]]
    assert noted(tmp_path, "validate", "evaluated") == shards
    assert noted(tmp_path / "spawned", "fit", "evaluated") == shards
