import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dali_mix as dm
from benchmarks.accuracy import __main__ as command_line
from benchmarks.accuracy import corruptions
from benchmarks.accuracy.__main__ import main
from benchmarks.accuracy.data import Data, split
from benchmarks.accuracy.runs import our_loader
from benchmarks.accuracy.table import table
from benchmarks.accuracy.with_timm import Recipe
from dali_mix.trainer import write_shapes
from tests.support import photograph


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), train=18, val=1)


@pytest.fixture(scope="module")
def folders(shapes):
    return dm.ImageFolder(shapes / "train"), dm.ImageFolder(shapes / "val")


# timm's DataLoader forks.
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_resumes_stops_in_time_and_keeps_other_settings_apart(
    shapes, tmp_path, capsys, monkeypatch
):
    # A thread, since a process would take seconds to import torch.
    monkeypatch.setattr(command_line, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    output = tmp_path / "accuracy.json"
    command = [f"--data={shapes}", f"--output={output}", "--seeds=1", "--steps=3", "--images=8"]
    command += ["--batch-size=4", "--width=2"]
    main([*command, "--methods", "AugMix"])
    assert list(json.loads(output.read_text())["runs"]) == ["AugMix/dali_mix", "AugMix/timm"]
    capsys.readouterr()
    main([*command, "--methods", "AugMix", "MixMatch"])
    assert capsys.readouterr().out.count(", seed 0") == 1
    saved = output.read_text()
    assert len(json.loads(saved)["runs"]) == 3
    main([*command, "--seconds=0"])
    with pytest.raises(SystemExit, match="choose another --output"):
        main([*command, "--steps=2"])
    assert output.read_text() == saved


def test_both_libraries_get_the_same_pixels_and_labels(folders):
    train = split(*folders, 2).train
    theirs, their_labels = Recipe(train, "none")([0, 1])
    with our_loader(train, "none", 2, seed=0) as loader, loader.for_eval(train) as plain:
        ours, labels = next(iter(plain))
    assert torch.equal(labels.cpu(), their_labels)
    for image, crop in zip(ours.cpu(), theirs, strict=True):
        windows = image.unfold(1, 24, 1).unfold(2, 24, 1).permute(1, 2, 0, 3, 4)
        centres = crop[:, 4:-4, 4:-4], crop[:, 4:-4, 4:-4].flip(2)
        assert min((windows - centre).abs().amax((2, 3, 4)).min() for centre in centres) < 1e-5


def test_no_test_image_is_trained_on(folders, tmp_path):
    split(*folders, 54).save(tmp_path / "data.npz")
    data = Data.load(tmp_path / "data.npz")
    train, unlabeled, test, corrupted = ({*map(bytes, part.pixels)} for part in data)
    assert (len(train), len(test)) == (54, 60)
    assert not test & (train | unlabeled | corrupted)
    with pytest.raises(ValueError, match="1 to 54 training images, got 55"):
        split(*folders, 55)


@pytest.mark.parametrize("corruption", corruptions.CORRUPTIONS)
def test_corruptions_grow_with_their_strength(corruption, rng):
    image = photograph(rng, 32, 32)
    weak, strong = (abs(corruption(image, s, rng) - image.astype(float)).mean() for s in (0.2, 1))
    assert 0 < weak < strong


def test_table_gives_mean_and_deviation():
    fixed = {"train": 1, "corrupted": 0.25, "occluded": 0}
    seeds = {str(seed): fixed | {"test": 0.5 + seed / 100} for seed in range(3)}
    assert "| MixUp | timm | 3 | 100.0 ± 0.0 | 51.0 ± 1.0 | 25.0 ± 0.0 |" in table(
        {"MixUp/timm": seeds}
    )
