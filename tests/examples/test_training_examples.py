import pytest
import torch

from dali_mix.trainer import write_shapes
from examples import cifar, mixmatch, occlusion, reid


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return str(write_shapes(tmp_path_factory.mktemp("shapes"), train=22, val=4))


def test_cifar(shapes, capsys):
    accuracy = cifar.main([shapes, "--epochs", "2"])
    assert f"epoch 2: test accuracy {accuracy:.1%}" in capsys.readouterr().out


def test_mixmatch(shapes, capsys):
    accuracies = mixmatch.main([shapes, "--steps", "6", "--labels-per-class", "2"])
    assert (
        f"MixMatch, with 12 of 132 labels: {accuracies['MixMatch']:.1%}" in capsys.readouterr().out
    )


def test_occlusion(shapes, capsys):
    table = occlusion.main([shapes, "--epochs", "1"])
    rows = capsys.readouterr().out.splitlines()
    assert rows[2].split() == ["erasing", *(f"{value:.1%}" for value in table["erasing"])]
    assert len(table["no erasing"]) == 6


def test_reid(tmp_path):
    reid.write_people(tmp_path, count=12)
    (tmp_path / reid.GALLERY / "-1_c1s1_000401_03.jpg").touch()
    (tmp_path / reid.GALLERY / "Thumbs.db").touch()
    rank1, mean_precision = reid.main([str(tmp_path), "--epochs", "1"])
    assert rank1 * 8 == round(rank1 * 8)  # of 8 queries
    assert 0 < mean_precision <= 1


def test_reid_batches_hold_p_people_by_k_images():
    people = torch.arange(12).repeat_interleave(torch.tensor([2] + [9] * 11))
    sampler = reid.IdentitySampler(people)
    indices = torch.tensor(list(sampler))
    assert len(indices) == len(sampler) == 96
    for batch in indices.view(-1, 8, 4):
        assert people[batch].unique(return_counts=True)[1].tolist() == [4] * 8
        assert all(len(row.unique()) == (4 if people[row[0]] else 2) for row in batch)


def test_reid_metrics_on_a_worked_case():
    similarity = torch.tensor([5.0, 4, 3, 2, 1]).expand(3, 5)
    same_person = torch.tensor([[1, 0, 1, 0, 1], [1, 0, 0, 0, 0], [1, 0, 0, 0, 0]]).bool()
    same_camera = torch.tensor([[1, 1, 0, 0, 0], [0, 0, 0, 0, 0], [1, 0, 0, 0, 0]]).bool()
    # The first query's matches rank 2nd and 4th, and the last query has none that counts.
    assert reid.rank1_and_map(similarity, same_person, same_camera) == (0.5, 0.75)
