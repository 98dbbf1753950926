"""The contenders do the same job."""

from dataclasses import replace

import pytest
import torch

from benchmarks.contenders import ours, with_dali, with_timm, with_torchvision
from benchmarks.contenders.common import check_batch, consume
from benchmarks.data import Store
from benchmarks.declare import Setup

PEERS = {
    "dali": with_dali.from_files,
    "timm": with_timm.from_files,
    "torchvision": with_torchvision.from_files,
    "decode_jpeg": with_torchvision.decoding_on_device,
}


@pytest.fixture
def setup(photo_folder, tmp_path, device):
    store = Store(photo_folder, tmp_path)
    folder = store.class_folders(store.originals, 8)
    return Setup(device.type, 1, 8, batch_size=8, size=28, folder=folder)


@pytest.mark.parametrize("peer", PEERS)
def test_evaluation_gives_our_pixels(setup, peer):
    setup = replace(setup, recipe="evaluation")
    ((expected, labels),), ((images, order),) = ours.from_files(setup)(), PEERS[peer](setup)()
    assert order.sort().values.tolist() == labels.tolist()
    # DALI rounds the crop's corner otherwise, and so may be a pixel off.
    assert (images[order.argsort()] - expected).abs().mean() < (0.2 if peer == "dali" else 0.05)


@pytest.mark.parametrize("source", [ours.from_files, *PEERS.values()], ids=["ours", *PEERS])
def test_the_full_recipe_gives_smoothed_rows_of_two_classes_at_most(setup, source):
    setup = replace(setup, recipe="full")
    ((images, targets),) = source(setup)()
    check_batch(images, targets, setup)
    torch.testing.assert_close(targets.sum(1).cpu(), torch.ones(8))
    assert float(targets.min()) == pytest.approx(0.1 / 1000, rel=1e-3)
    assert set((targets > 1.01e-4).sum(1).tolist()) <= {1, 2}


def test_a_contender_that_does_less_is_refused():
    setup = Setup("cpu", 1, 8, "plain", batch_size=4, size=2)
    images, labels = torch.zeros(4, 3, 2, 2), torch.zeros(4)
    with pytest.raises(ValueError, match="epoch of 2 batches, got 1"):
        consume(lambda: [(images, labels)], setup)()
    with pytest.raises(ValueError, match="uint8"):
        consume(lambda: [(images.byte(), labels)] * 2, setup)()
