import pytest
import torch
from timm.loss import JsdCrossEntropy, LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from torch.nn import functional

import dali_mix as dm
from tests.support import small_loader


@pytest.fixture
def logits(device):
    torch.manual_seed(0)
    return (3 * torch.randn(12, 7)).to(device).requires_grad_()


@pytest.fixture
def labels(logits):
    return torch.randint(7, (12,)).to(logits.device)


def assert_same_loss(actual, expected, logits):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (actual, expected)))


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_hard_targets_equal_timms(logits, labels, smoothing):
    expected = LabelSmoothingCrossEntropy(smoothing)(logits, labels)
    assert_same_loss(dm.nn.MixedCrossEntropy(smoothing)(logits, labels), expected, logits)


def test_soft_targets_equal_timms(logits):
    rows = torch.rand_like(logits).softmax(dim=1)
    expected = SoftTargetCrossEntropy()(logits, rows)
    assert_same_loss(dm.nn.MixedCrossEntropy()(logits, rows), expected, logits)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("lam", [0.3, torch.tensor(0.3), torch.linspace(0, 1, 12)])
def test_pairs_follow_the_papers_formula(logits, labels, lam, reduction):
    lam = lam.to(logits.device) if torch.is_tensor(lam) else lam
    others = labels.roll(1)
    each = [functional.cross_entropy(logits, y, reduction="none") for y in (labels, others)]
    expected = lam * each[0] + (1 - lam) * each[1]
    expected = {"mean": expected.mean(), "sum": expected.sum(), "none": expected}[reduction]
    actual = dm.nn.MixedCrossEntropy(reduction=reduction)(logits, (labels, others, lam))
    assert actual.shape == expected.shape
    assert_same_loss(actual.square().sum(), expected.square().sum(), logits)


@pytest.mark.parametrize("mode", ["batch", "sample"])
def test_a_loaders_pairs_and_rows_give_one_loss(photo_folder, mode):
    logits, losses = torch.randn(4, 3), []
    for form in ("auto", "pair"):
        with small_loader(photo_folder, augment=[dm.CutMix(mode=mode)], targets=form) as loader:
            losses.append([dm.nn.MixedCrossEntropy()(logits, targets) for _, targets in loader])
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize(("splits", "smoothing"), [(3, 0), (3, 0.1), (2, 0), (4, 0.1)])
def test_jsd_equals_timms(logits, labels, splits, smoothing):
    expected = JsdCrossEntropy(splits, 12, smoothing)(logits, labels)
    loss = dm.nn.JSDLoss(smoothing=smoothing, splits=splits)
    assert_same_loss(loss(logits, labels[: 12 // splits]), expected, logits)


def test_jsd_takes_soft_targets(logits):
    rows = torch.rand(4, 7, device=logits.device).softmax(dim=1)
    views = logits.softmax(dim=1).split(4)
    mixture = (sum(views) / 3).clamp(1e-7, 1)
    divergence = sum((view * (view / mixture).log()).sum(dim=1).mean() for view in views) / 3
    expected = functional.cross_entropy(logits[:4], rows) + 5 * divergence
    assert_same_loss(dm.nn.JSDLoss(weight=5)(logits, rows), expected, logits)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("loss", "count"), [(dm.nn.MixedCrossEntropy(), 3), (dm.nn.JSDLoss(), 1)])
def test_extreme_and_masked_logits_stay_finite(loss, count, dtype):
    rows = [[500, -500, -torch.inf], [-500, 500, -torch.inf], [0, 0, -torch.inf]]
    logits = torch.tensor(rows, dtype=dtype, requires_grad=True)
    value = loss(logits, torch.zeros(count, dtype=torch.long))
    value.backward()
    assert value.dtype == torch.float32
    assert value.isfinite()
    assert logits.grad.isfinite().all()


def test_accuracy_of_each_form(device):
    logits = torch.eye(4, device=device)
    first, second = torch.tensor([[0, 1, 0, 3], [1, 0, 2, 3]], device=device)
    lam = torch.tensor([0.9, 0.2, 0.5, 0.3], device=device)
    rows = lam[:, None] * logits[first] + (1 - lam[:, None]) * logits[second]
    assert dm.nn.mixed_accuracy(logits, first) == dm.nn.mixed_accuracy(logits, first, "weighted")
    assert dm.nn.mixed_accuracy(logits, first) == 0.75
    for targets in (rows, (first, second, lam), [first, second, lam]):
        assert dm.nn.mixed_accuracy(logits, targets) == 0.75  # a tie counts for both classes
        weighted = dm.nn.mixed_accuracy(logits, targets, "weighted")
        assert weighted.item() == pytest.approx((0.9 + 0.2 + 0.5 + 1) / 4)


LABELS = torch.arange(4)


@pytest.mark.parametrize("function", [dm.nn.MixedCrossEntropy(), dm.nn.mixed_accuracy])
@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (LABELS[:3], r"integers of shape \(4,\).* got torch.int64 of shape \(3,\)"),
        (LABELS.float(), "got torch.float32 of shape"),
        (LABELS[:, None], r"got torch.int64 of shape \(4, 1\)"),
        (torch.ones(4, 6), r"rows of shape \(4, 5\).* got torch.float32 of shape \(4, 6\)"),
        (LABELS + 2, "labels from 0 to 4 to fit the logits, got 5"),
        (LABELS - 1, "got -1"),
        ((LABELS, LABELS), "got a tuple"),
        ((LABELS, LABELS[:2], 0.5), r"shape \(2,\)"),
        ((LABELS, LABELS, 1.5), "lam to be a number from 0 to 1, got 1.5"),
        ((LABELS, LABELS, torch.ones(3)), r"lam to be a number or of shape \(4,\)"),
    ],
)
def test_targets_must_fit_the_logits(function, targets, message):
    with pytest.raises(ValueError, match=message):
        function(torch.zeros(4, 5), targets)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dm.nn.JSDLoss()(torch.zeros(4, 5), LABELS), "3 views of B samples, got 4"),
        (lambda: dm.nn.JSDLoss()(torch.zeros(6, 5), LABELS), "fit 2 rows of 5 logits"),
        (lambda: dm.nn.JSDLoss(weight=-1), "weight"),
        (lambda: dm.nn.MixedCrossEntropy()(torch.zeros(4), LABELS), r"shape \(B, K\)"),
        (lambda: dm.nn.MixedCrossEntropy(2), "smoothing"),
        (lambda: dm.nn.mixed_accuracy(torch.zeros(4, 5), LABELS, "top"), "'argmax', 'weighted'"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
