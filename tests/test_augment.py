import copy
import io

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchvision.transforms.v2.functional import normalize

import dali_mix as dm
from tests.support import assert_same_batches

RECIPE = [dm.OneOf(dm.MixUp(), dm.CutMix()), dm.RandomErasing()]


@pytest.fixture
def batch(rng, device):
    images = torch.from_numpy(rng.integers(256, size=(7, 3, 12, 20), dtype="u1"))
    return images.to(device), torch.arange(7, device=device)


def test_without_methods_it_normalises_as_torchvision(batch):
    images, targets = dm.Augment()(*batch)
    torch.testing.assert_close(
        images, normalize(batch[0] / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    )
    assert torch.equal(targets, batch[1])
    assert targets.data_ptr() != batch[1].data_ptr()


def test_every_form_of_input_gives_the_same_batch_and_is_left_alone(batch):
    images, labels = batch
    expected = dm.Augment(RECIPE, 7, seed=0)(images, labels)
    forms = [
        (images.contiguous(memory_format=torch.channels_last), labels.int(), None),
        (images.repeat_interleave(2, dim=3)[..., ::2], labels.tolist(), None),
        (images / 255, labels.cpu().numpy(), False),
        (dm.Augment()(images, labels)[0], torch.eye(7, device=images.device), True),
    ]
    for pixels, classes, normalized in forms:
        before = pixels.clone()
        actual = dm.Augment(RECIPE, 7, normalized=normalized, seed=0)(pixels, classes)
        torch.testing.assert_close(actual, expected)
        assert torch.equal(pixels, before)


def test_labels_stay_exact_under_bfloat16(batch):
    labels = torch.full_like(batch[1], 999)
    _, rows = dm.Augment(RECIPE, 1000, dtype=torch.bfloat16)(batch[0], labels)
    assert rows.dtype == torch.float32
    assert (rows[:, 999] == 1).all()
    _, (first, second, _) = dm.Augment(RECIPE, dtype=torch.bfloat16, targets="pair")(
        batch[0], labels
    )
    assert first.tolist() == second.tolist() == [999] * 7


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_rows_sum_to_1_when_partners_share_a_class(batch, smoothing):
    _, rows = dm.Augment([dm.MixUp(mode="sample")], 3, label_smoothing=smoothing)(
        batch[0], batch[1] % 2
    )
    torch.testing.assert_close(rows.sum(dim=1), torch.ones_like(rows[:, 0]))
    torch.testing.assert_close(rows[:, 2], torch.full_like(rows[:, 2], smoothing / 3))


def test_multi_label_rows_are_mixed_and_smoothed_toward_a_half(batch):
    labels = torch.tensor([[1, 1, 0]] * 7)
    _, rows = dm.Augment(RECIPE, multi_label=True, label_smoothing=0.2)(batch[0], labels)
    torch.testing.assert_close(rows.cpu(), torch.tensor([[0.9, 0.9, 0.1]] * 7))


def test_the_seed_fixes_the_draws_and_comes_from_torch_by_default(batch):
    def batches(**options):
        augment = dm.Augment(RECIPE, 7, **options)
        return [augment(*batch) for _ in range(2)]

    first, second = batches(seed=1)
    assert_same_batches(batches(seed=1), [first, second])
    assert not torch.equal(first[0], second[0])
    assert not torch.equal(first[0], batches(seed=2)[0][0])
    torch.manual_seed(3)
    unseeded = batches()
    assert not torch.equal(unseeded[0][0], batches()[0][0])
    torch.manual_seed(3)
    assert_same_batches(batches(), unseeded)


def test_a_saved_state_goes_on_with_the_same_draws(batch):
    augment, restored, file = dm.Augment(RECIPE, 7), dm.Augment(RECIPE, 7), io.BytesIO()
    augment.set_epoch(4)
    augment(*batch)
    torch.save(augment.state_dict(), file)
    file.seek(0)
    restored.load_state_dict(torch.load(file, weights_only=True))
    restored.set_epoch(4)
    copied, expected = copy.deepcopy(augment), augment(*batch)
    assert_same_batches([restored(*batch), copied(*batch)], [expected] * 2)


def test_a_version_1_state_loads_and_others_are_refused():
    state = {"kind": "dali_mix.Augment", "version": 1, "seed": 5, "epoch": 2, "step": 9}
    augment = dm.Augment()
    augment.load_state_dict(state)
    assert augment.state_dict() == state
    for change in {"version": 2}, {"kind": "dali_mix.Loader"}, {"step": "9"}:
        with pytest.raises(ValueError, match=r"expected .*, got "):
            augment.load_state_dict(state | change)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x, y: (x[0], y), {}, r"\(B, C, H, W\).*got \(3, 12, 20\)"),
        (lambda x, y: (x.permute(0, 2, 3, 1), y), {}, "permute"),
        (lambda x, y: (x[:0], y[:0]), {}, "no empty axis"),
        (lambda x, y: (x.long(), y), {}, "got torch.int64"),
        (lambda x, y: (x.float(), y), {}, "normalized=True"),
        (lambda x, y: (x, y), {"normalized": True}, "got torch.uint8"),
        (lambda x, y: (x.float(), y), {"methods": [dm.RandAugment()]}, "pixel ops need"),
        (lambda x, y: (x / 255, y), {"methods": [dm.Splits()], "normalized": False}, "Splits and"),
        (lambda x, y: (x, y[:3]), {}, r"shape \(7,\).*got torch.int64 of shape \(3,\)"),
        (lambda x, y: (x, y.float()), {}, "got torch.float32"),
        (lambda x, y: (x, torch.eye(7)[:, :5]), {}, r"\(7, 7\)"),
        (lambda x, y: (x, y), {"num_classes": None}, "expected num_classes"),
        (lambda x, y: (x[:, :1], y), {"mean": (0.1, 0.2, 0.3)}, "one mean"),
        (lambda x, y: (x, y), {"mean": (123, 116, 103)}, r"0\.\.1 units.*got 123"),
        (lambda x, y: (x, y), {"std": 0}, "got 0"),
        (lambda x, y: (x, y), {"dtype": torch.float64}, "got torch.float64"),
        (lambda x, y: (x, y), {"targets": "pair", "label_smoothing": 0.1}, "cannot carry"),
    ],
)
def test_bad_input(batch, change, options, message):
    with pytest.raises(ValueError, match=message):
        dm.Augment(**{"methods": RECIPE, "num_classes": 7} | options)(*change(*batch))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (torch.arange(1, 8), "from 0 to 6, got 7 for sample 6"),
        (torch.arange(-1, 6), "got -1 for sample 0"),
        (torch.ones(7, 7), "multi_label=True.*sum of 7"),
        (torch.eye(7) * float("nan"), "from 0 to 1"),
    ],
)
def test_bad_labels_are_named_at_once_on_the_cpu_and_soon_on_a_gpu(batch, labels, message):
    augment = dm.Augment(RECIPE, 7)

    def run():
        augment(batch[0], labels.to(batch[0].device))
        if batch[0].is_cuda:
            torch.cuda.synchronize()
            augment(*batch)

    with pytest.raises(ValueError, match=message):
        run()


@pytest.mark.gpu
def test_nothing_waits_for_a_busy_stream_and_its_order_holds():
    source = torch.randint(256, (64, 3, 64, 64), dtype=torch.uint8, device="cuda")
    labels, methods = torch.arange(64, device="cuda"), [dm.RandAugment(), *RECIPE]
    calm = dm.Augment(methods, 64, seed=0)
    expected = [calm(source, labels) for _ in range(20)]
    torch.cuda.synchronize()
    busy, actual = dm.Augment(methods, 64, seed=0), []
    with torch.cuda.stream(torch.cuda.Stream()) as _:
        torch.cuda._sleep(2 * 10**9)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in expected:
                images = source.clone()
                actual.append(busy(images, labels))
                images.zero_()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_same_batches(actual, expected)


def flat_samples():
    return TensorDataset(torch.full((8, 3, 8, 8), 200, dtype=torch.uint8), torch.arange(8) % 2)


@pytest.mark.parametrize(
    ("start", "persistent"), [("fork", False), ("fork", True), ("spawn", True)]
)
def test_as_a_collate_fn_draws_differ_between_workers_and_epochs(start, persistent):
    augment = dm.Augment([dm.MixUp(), dm.RandomErasing(dm.Until(2))], 2, seed=0)
    loader = DataLoader(
        flat_samples(),
        2,
        collate_fn=augment,
        num_workers=2,
        multiprocessing_context=start,
        persistent_workers=persistent,
    )
    epochs = []
    for epoch in 0, 0, 2:
        augment.set_epoch(epoch)
        epochs.append(list(loader))
    assert len({targets[0, 0].item() for batches in epochs for _, targets in batches}) == 12
    erased = [[images[:, 0].std() > 1e-4 for images, _ in batches] for batches in epochs]
    assert all(erased[0] + erased[1])
    assert not any(erased[2])


def test_inside_a_collate_fn():
    augment = dm.Augment(RECIPE, 2)
    loader = DataLoader(
        flat_samples(),
        3,
        collate_fn=lambda samples: augment(*default_collate(samples)),
        num_workers=1,
        multiprocessing_context="fork",
    )
    assert [tuple(targets.shape) for _, targets in loader] == [(3, 2), (3, 2), (2, 2)]


def test_torchs_default_device_and_inference_mode_change_nothing(batch):
    expected = dm.Augment(RECIPE, 7, seed=0)(*batch)
    with torch.inference_mode():
        augment = dm.Augment(RECIPE, 7, seed=0)
    augment.set_epoch(0)
    with torch.device("meta"):
        actual = augment(*batch)
    assert_same_batches([actual], [expected])
