"""torchvision's detectors take the batches as they are, and learn from them."""

import numpy as np
import pytest
import torch
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.ssd import SSD

import dali_mix as dm
from examples import train_detector
from tests.detection.painted import small_loader


def test_a_small_detectors_loss_falls_on_real_images(coco_sample, device):
    torch.manual_seed(0)
    data = dm.CocoDetection(*coco_sample)
    augment = [dm.PhotometricDistort(), dm.Expand(), dm.IoUCrop()]
    loader = small_loader(data, 6, size=64, std=1, augment=augment, device=device)
    losses = train_detector.train(train_detector.small_detector(81, 64), loader, epochs=30)
    assert np.mean(losses[-5:]) < 0.75 * np.mean(losses[:5])


def test_the_examples_loss_is_torchvisions_scaled_by_the_weights(painted, monkeypatch):
    images, targets = next(iter(small_loader(painted, 6, train=False, std=1)))
    model = train_detector.small_detector(5, 48)
    plain = model(images, targets)
    halved = model(images, [target | {"weights": target["weights"] / 2} for target in targets])
    torch.testing.assert_close(halved["bbox_regression"], plain["bbox_regression"] / 2)
    assert plain["classification"] / 2 < halved["classification"] < plain["classification"]
    monkeypatch.setattr(train_detector.WeightedSSD, "compute_loss", SSD.compute_loss)
    torch.testing.assert_close(plain, model(images, targets))


def test_a_two_stage_detector_takes_a_batch_with_an_empty_image(painted):
    backbone = torch.nn.Conv2d(3, 2, 8, stride=8)
    backbone.out_channels = 2
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    model = FasterRCNN(backbone, 5, min_size=48, max_size=48, rpn_anchor_generator=anchors)
    losses = model(*next(iter(small_loader(painted, 6, train=False, std=1, pad=True))))
    assert 0 < sum(losses.values()) < torch.inf


def test_the_example_trains_and_scores_generated_shapes(capsys):
    train_detector.main(["--epochs", "1", "--size", "32", "--batch-size", "64"])
    output = capsys.readouterr().out
    assert "epoch 0: loss" in output
    assert "Average Precision" in output
    with pytest.raises(SystemExit):
        train_detector.main(["images"])
