import numpy as np
import pytest
import torch

import dali_mix as dm
from dali_mix.trainer import (
    evaluate,
    find_splits,
    fit,
    folder_or_shapes,
    hold_out,
    require_splits,
    small_network,
    write_shapes,
)


def test_the_seed_alone_fixes_the_network():
    state = torch.get_rng_state()
    first, again, other = (small_network(3, seed=seed).head.weight for seed in (0, 0, 1))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("autocast", [False, True])
def test_fit_learns_a_batch_by_heart(device, autocast):
    torch.manual_seed(0)
    batches = [(torch.randn(6, 3, 9, 11).to(device), torch.arange(6).to(device))]
    model = small_network(6, width=8).to(device)
    losses = fit(model, batches, 30, autocast=autocast, progress=False)
    assert len(losses) == 30
    assert losses[-1] < losses[0] / 4


def test_evaluate_weighs_every_sample_alike():
    batches = [(torch.eye(3), torch.tensor([0, 1, 2])), (torch.eye(3)[:1], torch.tensor([1]))]
    assert evaluate(torch.nn.Dropout(1), batches) == 0.75
    with pytest.raises(ValueError, match="samples to evaluate"):
        evaluate(torch.nn.Identity(), [])


def test_shapes_are_repeatable_distinct_and_never_overwritten(tmp_path):
    first, second = (
        [path.read_bytes() for path in sorted(write_shapes(tmp_path / n, 3, 2).rglob("*.jpg"))]
        for n in "ab"
    )
    assert first == second
    assert len(set(first)) == 30
    assert len(dm.ImageFolder(tmp_path / "a" / "val").classes) == 6
    with pytest.raises(FileExistsError):
        write_shapes(tmp_path / "a")
    with folder_or_shapes(tmp_path) as folder:
        assert folder == tmp_path
    assert tmp_path.exists()


@pytest.mark.parametrize(
    ("names", "train", "val"),
    [
        ("train test val", "train", "val"),
        ("Train Test annotations", "Train", "Test"),
        ("train .cache", "train", None),
        ("car train", ".", None),
        ("cat dog", ".", None),
    ],
)
def test_find_splits(tmp_path, names, train, val):
    for name in names.split():
        (tmp_path / name).mkdir()
    assert find_splits(tmp_path) == (tmp_path / train, val and tmp_path / val)


def test_splits_that_are_missing_or_ambiguous_are_errors(tmp_path):
    (tmp_path / "train" / "cat").mkdir(parents=True)
    with pytest.raises(ValueError, match="expected train/ and val/ or test/"):
        require_splits(tmp_path)
    (tmp_path / "unlabeled").mkdir()
    with pytest.raises(ValueError, match="may not be classes"):
        find_splits(tmp_path)


def test_fit_needs_a_batch():
    with pytest.raises(ValueError, match="number of batches"):
        fit(small_network(2), [], 1)


def test_hold_out_divides_each_class(rng):
    labels = rng.permutation(np.repeat([0, 1, 2, 3], [100, 50, 2, 1]))
    kept, held = hold_out(labels, 0.2)
    assert sorted([*kept, *held]) == list(range(153))
    assert np.bincount(labels[held]).tolist() == [20, 10, 1]
    assert np.bincount(labels[kept[:30]]).tolist() == [20, 10]
    assert set(hold_out(labels, 0.2, seed=1)[1]) != set(held)
