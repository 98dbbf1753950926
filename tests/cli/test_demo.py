import re

import pytest

from dali_mix.cli import main
from dali_mix.trainer import write_shapes


def demo(capsys, *arguments):
    """The numbers of training and of unseen images, and the accuracy."""
    assert main(["demo", *map(str, arguments)]) == 0
    printed = capsys.readouterr()
    assert "100%" in printed.err
    found = re.search(r"on ([\d,]+) images.*on ([\d,]+) unseen images: (.*?)%", printed.out, re.S)
    return [float(number.replace(",", "")) for number in found.groups()]


def test_learns_generated_shapes(capsys, device):
    *counts, accuracy = demo(capsys, "--epochs", 4, "--size", 16, "--device", device)
    assert counts == [1200, 300]
    assert accuracy > 40


def test_holds_out_a_fifth_unless_there_is_a_test_folder(capsys, tmp_path):
    write_shapes(tmp_path, train=5, val=2)
    (tmp_path / "val").rename(tmp_path / "test")
    assert demo(capsys, tmp_path, "--epochs", 1)[:2] == [30, 12]
    assert demo(capsys, tmp_path / "train", "--epochs", 1)[:2] == [24, 6]


@pytest.mark.parametrize(
    ("arguments", "message"), [(["missing"], "does not exist"), (["--epochs", "0"], "--epochs")]
)
def test_bad_input_is_one_line(capsys, arguments, message):
    assert main(["demo", *arguments]) == 1
    assert message in capsys.readouterr().err
