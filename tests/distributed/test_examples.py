import os
import runpy
import sys
from unittest import mock

import pytest
import torch
import torchvision

from tests.distributed.launch import ROOT, torchrun

SMALL = ["--size=32", "--batch-size=4"]


@pytest.fixture
def data(photo_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split in ("train", "val"):
        (tmp_path / split).symlink_to(photo_folder)
    return tmp_path


@pytest.fixture
def run(data, monkeypatch):
    """Runs an example here, on the CPU, with a tiny model that can stop the run at a step."""

    def run(name, *arguments, stop_at=None):
        steps = []

        def count(model, inputs):
            steps.extend(inputs * model.training)
            if len(steps) == stop_at:
                raise InterruptedError

        def tiny(name, num_classes):
            layers = torch.nn.Conv2d(3, num_classes, 32), torch.nn.Flatten()
            (model := torch.nn.Sequential(*layers)).register_forward_pre_hook(count)
            return model

        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr("lightning.pytorch.accelerators.CUDAAccelerator.is_available", bool)
        monkeypatch.setattr(torchvision.models, "get_model", tiny)
        monkeypatch.setattr(sys, "argv", [name, str(data), *SMALL, *arguments])
        with mock.patch.dict(os.environ):
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return steps

    return run


@pytest.mark.parametrize("stop_at", [5, 7, 10])
def test_train_imagenet_resumes_to_the_weights_of_an_unbroken_run(run, stop_at):
    arguments = "train_imagenet.py", "--epochs=2", "--save-every=2"
    run(*arguments, "--checkpoint=runs/unbroken.pt")
    with pytest.raises(InterruptedError):
        run(*arguments, stop_at=stop_at)
    assert len(run(*arguments)) == 12 - (stop_at - 1) // 2 * 2
    resumed, unbroken = (
        torch.load(name)["model"] for name in ("checkpoint.pt", "runs/unbroken.pt")
    )
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_train_imagenet_runs_on_two_ranks(data):
    script = ROOT / "examples" / "train_imagenet.py"
    output = torchrun(2, script, data, *SMALL, "--model=shufflenet_v2_x0_5", "--epochs=1")
    assert output.count("of 24 images") == 1
    assert torch.load("checkpoint.pt")["schedule"]["last_epoch"] == 3


@pytest.mark.filterwarnings("ignore:::lightning")
def test_train_lightning_resumes_with_the_batches_of_an_unbroken_run(run, data):
    first = run("train_lightning.py", "--epochs=1")
    (checkpoint,) = data.glob("lightning_logs/*/checkpoints/*.ckpt")
    rest = run("train_lightning.py", "--epochs=2", f"--resume={checkpoint}")
    assert len(rest) == 6
    torch.testing.assert_close(
        first + rest, run("train_lightning.py", "--epochs=2"), rtol=0, atol=0
    )
