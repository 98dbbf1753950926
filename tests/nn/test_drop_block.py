import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torchvision.ops import drop_block2d

import dali_mix as dm
from tests.optional import ndimage


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def dropped_share(layer, shape=(32, 32, 12, 9)):
    return (layer(torch.ones(shape)) == 0).float().mean().item()


@pytest.mark.parametrize(
    ("height", "width", "block"), [(9, 14, 3), (12, 7, 4), (4, 11, 7), (1, 6, 3), (5, 5, 5)]
)
def test_each_position_is_dropped_as_the_formula_says(device, height, width, block):
    output = dm.nn.DropBlock(0.3, block)(torch.ones(100, 40, height, width, device=device))
    dropped = (output == 0).cpu().numpy().reshape(-1, height, width)
    side = min(block, height, width)
    seeds = np.ones((height - side + 1, width - side + 1))
    gamma = 0.3 * height * width / (side**2 * seeds.size)
    covering = sliding_window_view(np.pad(seeds, side - 1), (side, side)).sum(axis=(2, 3))
    np.testing.assert_allclose(dropped.mean(axis=0), 1 - (1 - gamma) ** covering, atol=0.035)
    whole_squares = ndimage.binary_opening(dropped, np.ones((1, side, side)))
    np.testing.assert_array_equal(whole_squares, dropped)
    assert output.mean().item() == pytest.approx(1, abs=1e-4)
    channels = dropped.reshape(100, 40, -1).mean(axis=2)
    assert abs(np.corrcoef(channels[:, :20].ravel(), channels[:, 20:].ravel())[0, 1]) < 0.1


def test_drops_as_much_as_torchvision():
    expected = dropped_share(lambda maps: drop_block2d(maps, 0.2, 3))
    assert dropped_share(dm.nn.DropBlock(0.2, 3)) == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_keeps_dtype_and_layout_and_passes_gradients(device, dtype, layout):
    ones = torch.ones(16, 32, 14, 14, dtype=dtype, device=device)  # more than float16 can count
    maps = ones.to(memory_format=layout).requires_grad_()
    output = dm.nn.DropBlock()(maps)
    output.float().sum().backward()
    assert (output.dtype, output.stride()) == (dtype, maps.stride())
    assert output.float().mean().item() == pytest.approx(1, abs=0.01)
    torch.testing.assert_close(maps.grad, output.detach())


def test_dropping_everything_gives_zeros():
    assert dm.nn.DropBlock(1.0, 3)(torch.ones(2, 2, 3, 3)).eq(0).all()


def test_evaluation_changes_nothing():
    maps = torch.ones(2, 2, 8, 8)
    assert dm.nn.DropBlock(dm.Ramp(0.5, 3)).eval()(maps) is maps


def test_schedule_follows_whole_and_fractional_epochs():
    model = torch.nn.Sequential(dm.nn.DropBlock(dm.Ramp(0.4, epochs=2), block_size=1))
    with pytest.raises(ValueError, match="set_epoch"):
        dropped_share(model)
    for epoch, share in [(0, 0), (0.5, 0.1), (1, 0.2), (5, 0.4)]:
        dm.nn.set_epoch(model, epoch)
        assert dropped_share(model) == pytest.approx(share, abs=0.01)
    assert not model.state_dict()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dm.nn.DropBlock(1.5), "p to be a number from 0 to 1"),
        (lambda: dm.nn.DropBlock(block_size=0), "block_size"),
        (lambda: dm.nn.DropBlock()(torch.ones(2, 3)), r"\(B, C, H, W\), got .*\(2, 3\)"),
        (lambda: dm.nn.DropBlock().set_epoch(-1), "epoch"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
