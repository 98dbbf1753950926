import pytest
import torch
from torch.nn import functional

import dali_mix as dm
from tests.nn.models import CLASSES, batch, classifier, gradients
from tests.optional import stats


@pytest.mark.parametrize(("views", "temperature"), [(2, 0.5), (3, 0.25)])
def test_losses_and_gradients_follow_the_paper(device, views, temperature):
    model, reference = (classifier().to(device, torch.float64) for _ in range(2))
    images, labels = batch(4, device=device)
    images, unlabeled = images.double(), batch(3 * views, 1, device)[0].double()
    mixmatch = dm.nn.MixMatch(model, 0.75, temperature, weight=30, ramp_steps=0, views=views)
    torch.manual_seed(1)
    losses = mixmatch(images, labels, unlabeled)
    torch.manual_seed(1)
    identity = torch.eye(4 + 3 * views, device=device, dtype=torch.float64)
    matrix, _ = mixmatch.mix(identity, identity)  # the same draws

    powers = (sum(reference(unlabeled).softmax(dim=1).split(3)) / views) ** (1 / temperature)
    guesses = (powers / powers.sum(dim=1, keepdim=True)).detach()
    rows = matrix @ torch.cat([functional.one_hot(labels, CLASSES), *[guesses] * views])
    logits = reference(torch.einsum("ij,j...->i...", matrix, torch.cat([images, unlabeled])))
    labeled = functional.cross_entropy(logits[:4], rows[:4])
    squared = functional.mse_loss(logits[4:].softmax(dim=1), rows[4:])
    torch.testing.assert_close(tuple(losses), (labeled + 30 * squared, labeled, squared))
    losses.total.backward()
    (labeled + 30 * squared).backward()
    torch.testing.assert_close(gradients(model), gradients(reference))


def test_each_sample_draws_a_folded_lam_and_another_partner():
    identity = torch.eye(1000)
    images, rows = dm.nn.MixMatch(classifier(), alpha=0.75).mix(identity, identity)
    assert torch.equal(images, rows)
    assert stats.kstest(rows.diag(), lambda x: 2 * stats.beta.cdf(x, 0.75, 0.75) - 1).pvalue > 0.001
    assert (rows.fill_diagonal_(0) > 0).sum(dim=0).max() == 1


def test_guessing_leaves_running_statistics_alone():
    mixmatch = dm.nn.MixMatch(classifier(), temperature=1e-3)
    guesses = mixmatch.guess(batch()[0])
    torch.testing.assert_close(mixmatch.model.state_dict(), classifier().state_dict())
    torch.testing.assert_close(guesses.sum(dim=1), torch.ones(3))
    assert not guesses.requires_grad
    mixmatch(*batch(), batch()[0])
    assert mixmatch.model.first[1].num_batches_tracked == 1


def test_weight_ramps_and_resumes():
    state, weights = None, []
    for _ in range(6):
        mixmatch = dm.nn.MixMatch(classifier().double(), weight=8, ramp_steps=4)
        mixmatch.load_state_dict(state or mixmatch.state_dict())
        images, labels = batch()
        total, labeled, unlabeled = mixmatch(images.double(), labels, images.double())
        weights.append(((total - labeled) / unlabeled).item())
        state = mixmatch.state_dict()
    assert weights == pytest.approx([0, 2, 4, 6, 8, 8])


@pytest.mark.parametrize(
    ("labels", "unlabeled", "message"),
    [
        (batch()[1], batch(5)[0], "2 views of each unlabelled image, got 5"),
        (batch()[1], batch()[0][..., :4], "images of one size"),
        (torch.full((6,), -1), batch()[0], "labels from 0 to 4 .* got -1"),
    ],
)
def test_bad_batches(labels, unlabeled, message):
    with pytest.raises(ValueError, match=message):
        dm.nn.MixMatch(classifier())(batch()[0], labels, unlabeled)
