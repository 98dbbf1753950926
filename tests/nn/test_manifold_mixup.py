import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dali_mix as dm
from tests.nn.models import CLASSES, batch, classifier, gradients
from tests.optional import stats

OWN_CLASSES = torch.arange(CLASSES)
"""With these labels, the mixed targets are the matrix that mixed the batch."""


def mixed_by_hand(model, depth, images, matrix):
    return model[depth:](torch.einsum("ij,j...->i...", matrix, model[:depth](images)))


@pytest.mark.parametrize(("depth", "layer"), [(0, "input"), (1, "first"), (2, "second")])
def test_output_and_gradients_equal_mixing_by_hand(device, depth, layer):
    model, reference = (classifier().to(device, torch.float64) for _ in range(2))
    images = batch(CLASSES, device=device)[0].double()
    logits, matrix = dm.nn.ManifoldMixup(model, layer)(images, OWN_CLASSES.to(device))
    expected = mixed_by_hand(reference, depth, images, matrix.double())
    for output in (logits, expected):
        output.square().sum().backward()
    torch.testing.assert_close(logits.float(), expected.float())
    torch.testing.assert_close(gradients(model).float(), gradients(reference).float())


def test_sites_are_uniform_and_lam_is_beta():
    wrapped = dm.nn.ManifoldMixup(classifier(), ["input", "first", "second"], alpha=0.7)
    images, sites, lams = batch(CLASSES)[0], [], []
    with torch.no_grad():
        for _ in range(240):
            logits, matrix = wrapped(images, OWN_CLASSES)
            errors = [mixed_by_hand(wrapped.model, d, images, matrix) - logits for d in range(3)]
            least, site = torch.stack(errors).abs().amax(dim=(1, 2)).min(dim=0)
            assert least < 1e-5
            torch.testing.assert_close(matrix.diag(), matrix[0, 0].expand(CLASSES))  # no self-pairs
            torch.testing.assert_close(matrix.sum(dim=0), torch.ones(CLASSES))
            sites.append(site)
            lams.append(matrix[0, 0].item())
    assert stats.chisquare(torch.stack(sites).bincount(minlength=3)).pvalue > 0.001
    assert stats.kstest(lams, stats.beta(0.7, 0.7).cdf).pvalue > 0.001


def test_model_is_unchanged_in_evaluation_and_on_its_own():
    wrapped, (images, labels) = dm.nn.ManifoldMixup(classifier(), "first"), batch()
    expected = classifier().eval()(images)
    assert torch.equal(wrapped.eval()(images), expected)
    logits, rows = wrapped(images, labels)
    assert torch.equal(logits, expected)
    assert torch.equal(rows, torch.eye(CLASSES)[labels])
    wrapped.train()(images, labels)
    assert torch.equal(wrapped.model(images), classifier()(images))


def test_mixed_targets_mix_again_and_a_batch_of_one_stays():
    wrapped, (images, labels) = dm.nn.ManifoldMixup(classifier(), "first"), batch()
    _, rows = wrapped(images, (labels, labels.roll(1), 0.25))
    torch.testing.assert_close(rows.sum(dim=0), labels.bincount(minlength=CLASSES).float())
    logits, rows = wrapped(images[:1], labels[:1])
    torch.testing.assert_close(logits, wrapped.model(images[:1]))
    torch.testing.assert_close(rows, torch.eye(CLASSES)[labels[:1]])


def test_a_copy_mixes_its_own_model():
    twin, images = copy.deepcopy(dm.nn.ManifoldMixup(classifier(), "first")), batch(CLASSES)[0]
    logits, matrix = twin(images, OWN_CLASSES)
    torch.testing.assert_close(logits, mixed_by_hand(classifier(), 1, images, matrix))


def test_a_residual_block_can_be_mixed_but_not_its_branch():
    class Block(nn.Sequential):
        def forward(self, maps):
            return (maps + super().forward(maps)).flatten(1)

    def model():
        block = Block(nn.Conv2d(3, 3, 1))
        return nn.Sequential(block, nn.ReLU(inplace=True), nn.Linear(144, CLASSES))

    dm.nn.ManifoldMixup(model(), ["input", "0", "1"])(*batch())[0].sum().backward()
    with pytest.raises(ValueError, match=r"'0\.0', got a path around it"):
        dm.nn.ManifoldMixup(model(), ["0", "0.0"])(*batch())


class Around(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.layer, self.head, self.call = nn.Tanh(), nn.Linear(144, CLASSES), call

    def forward(self, images):
        return self.head(self.call(self.layer, images.flatten(1)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, x: x, "'layer' to run once .* got 0 runs"),
        (lambda layer, x: layer(layer(x)), "got 2 runs"),
        (lambda layer, x: x + layer(x), "pass through layer 'layer', got a path around it"),
        (lambda layer, x: layer(x.T).T, r"batch of 6 first, got .*\(144, 6\)"),
        (partial(checkpoint, use_reentrant=True), "outside activation checkpoints"),
        (partial(checkpoint, use_reentrant=False), "outside activation checkpoints"),
    ],
)
def test_layers_that_cannot_be_mixed_are_errors(call, message):
    wrapped, (images, labels) = dm.nn.ManifoldMixup(Around(call), "layer"), batch()
    with pytest.raises(ValueError, match=message):
        wrapped(images.requires_grad_(), labels)[0].sum().backward()
    assert torch.equal(wrapped.model(images), wrapped.model(images))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: dm.nn.ManifoldMixup(m, ["third"]), "'input', 'first', 'first.0'.*got 'third'"),
        (lambda m: dm.nn.ManifoldMixup(m, []), "one or more different layers"),
        (lambda m: dm.nn.ManifoldMixup(m, ["first", "first"]), "different layers"),
        (lambda m: dm.nn.ManifoldMixup(m, "first", alpha=0), "alpha"),
        (lambda m: dm.nn.ManifoldMixup(m, "first")(batch()[0]), "got no targets"),
        (lambda m: dm.nn.ManifoldMixup(m, "first")(batch()[0], OWN_CLASSES), "fit 6 rows of 5"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(classifier())
