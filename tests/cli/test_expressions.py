import pytest

import dali_mix as dm
from dali_mix.cli.expressions import parse


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CutMix", [dm.CutMix()]),
        (" cutmix, random_erasing ", [dm.CutMix(), dm.RandomErasing()]),
        ("[dm.MixUp(0.2, mode='pair'), dm.Cutout()]", [dm.MixUp(0.2, mode="pair"), dm.Cutout()]),
        (
            "OneOf(MixUp, CutMix, weights=[1, 3])",
            [dm.OneOf(dm.MixUp(), dm.CutMix(), weights=[1, 3])],
        ),
        ("GridMask(p=Ramp(0.8, 10))", [dm.GridMask(p=dm.Ramp(0.8, 10))]),
        ("RandomErasing(area=(0.1, 1/3))", [dm.RandomErasing(area=(0.1, 1 / 3))]),
        ("RandomErasing.paper()", [dm.RandomErasing.paper()]),
        ("ColorJitter(hue=(-0.1, 0.2))", [dm.ColorJitter(hue=(-0.1, 0.2))]),
        ("IoUCrop", [dm.IoUCrop()]),
    ],
)
def test_reads_what_python_would(text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("CutMixx", "such as CutMix"),
        ("MixUp(mode=pair)", "text needs quotes"),
        ("MixUp(", "such as 'CutMix"),
        ("MixUp(beta=1)", "unexpected keyword argument 'beta'"),
        ("MixUp(-1)", "above 0, got -1"),
        ("MixUp(1/0)", "division by zero"),
        ("MixUp(2**9)", r"got 2 \*\* 9"),
        ("Loader('x')", "got 'Loader'"),
        ("MixUp.__init__()", r"expected MixUp\(...\)"),
        ("MixUp()()", "got 'MixUp"),
        ("MixUp," * 1000, "at most 2000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_refuses_the_rest(text, message):
    with pytest.raises(ValueError, match=message):
        parse(text)


def test_code_is_never_run(tmp_path):
    with pytest.raises(ValueError, match="got 'open'"):
        parse(f"MixUp(open({str(tmp_path / 'made')!r}, 'w'))")
    assert not list(tmp_path.iterdir())
