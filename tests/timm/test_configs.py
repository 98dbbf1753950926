"""Config strings draw the same ops, with the same arguments, as the installed timm."""

import random
from collections import defaultdict

import numpy as np
import pytest
from PIL import Image
from timm.data import auto_augment as reference
from timm.data.transforms_factory import transforms_imagenet_train

from dali_mix.methods import magnitudes
from dali_mix.methods.base import Batch
from dali_mix.methods.one_of import resolve
from dali_mix.methods.ops import KINDS
from dali_mix.tables import OpCode
from dali_mix.timm.configs import from_config
from tests.optional import stats

HEIGHT, WIDTH, FILL = 40, 60, (124, 116, 104)
LEAST_P_VALUE = 1e-4


def in_our_terms(name, argument=0):
    if name == "Desaturate":
        return "Color", 1 - argument
    if name.endswith("Rel"):
        return name[:-3], argument * (WIDTH if "X" in name else HEIGHT)
    return name.removesuffix("Increasing").removesuffix("Original"), argument


def timms_chains(config, count, monkeypatch):
    """For each image, the (op, argument) pairs that timm would run."""
    chains = []

    def recorder(name):
        def record(image, *arguments, **look):
            assert look["fillcolor"] == FILL
            chains[-1].append(in_our_terms(name, *arguments))
            return image

        return record

    monkeypatch.setattr(reference, "NAME_TO_OP", {n: recorder(n) for n in reference.NAME_TO_OP})
    stages = transforms_imagenet_train(auto_augment=config, color_jitter=None, separate=True)
    (policy,) = stages[1].transforms
    random.seed(0)
    np.random.seed(0)
    image = Image.new("RGB", (1, 1))
    for _ in range(count):
        chains.append([])
        policy(image)
    return chains


def our_chains(config, count, monkeypatch):
    names, build, drawn = list(KINDS), magnitudes.build_ops, []

    def record(rng, kinds, arguments, *rest):
        drawn.extend([kinds, arguments])
        return build(rng, kinds, arguments, *rest)

    monkeypatch.setattr(magnitudes, "build_ops", record)
    from_config(config, "random", FILL).draw(np.random.default_rng(0), Batch(count, HEIGHT, WIDTH))
    kinds, arguments = (np.hstack(table.reshape(-1, count, table.shape[1])) for table in drawn)
    return [
        [(names[kind], argument) for kind, argument in zip(*row, strict=True) if kind]
        for row in zip(kinds.tolist(), arguments.tolist(), strict=True)
    ]


def by_op(chains):
    arguments = defaultdict(list)
    for chain in chains:
        for name, argument in chain:
            if name in ("Solarize", "Posterize"):  # past these ends, the pixels are the same
                argument = min(max(argument, 0), 256)
            arguments[name].append(round(argument, 6))
    return arguments


def same_rates(ours, theirs):
    kinds, numbers = np.unique([*ours, *theirs], return_inverse=True)
    table = [np.bincount(part, minlength=len(kinds)) for part in np.split(numbers, [len(ours)])]
    return stats.chi2_contingency(table).pvalue > LEAST_P_VALUE


@pytest.mark.parametrize(
    "config",
    [
        "rand",
        "rand-m9-mstd0.5-inc1",
        "rand-m7-n3-p0.8-mstd1.0",
        "rand-m8-mstd101-inc1",
        "rand-m15-mmax20-mstd2-inc1",
        "rand-m11-mstd2",
        "rand-m6-mstd1-tweights",
        "rand-m6-mstd3-t3a",
        "rand-m8-mstd3-n3-t3aw",
        "augmix",
        "augmix-m5-w4-d2",
        "augmix-m4-mstd0.5-b1",
        "v0",
        "v0r",
        "original",
        "originalr",
        "original-mstd0.5",
    ],
)
def test_ops_magnitudes_and_signs_have_timms_rates(config, monkeypatch):
    count = 1000 if config.startswith("augmix") else 4000
    ours, theirs = (chains(config, count, monkeypatch) for chains in (our_chains, timms_chains))
    assert same_rates(list(map(len, ours)), list(map(len, theirs)))
    assert same_rates(*([op for chain in side for op, _ in chain] for side in (ours, theirs)))
    ours, theirs = by_op(ours), by_op(theirs)
    assert ours.keys() == theirs.keys()
    for op, arguments in ours.items():
        assert stats.ks_2samp(arguments, theirs[op], method="asymp").pvalue > LEAST_P_VALUE, op


@pytest.mark.parametrize("config", ["v0", "v0r", "original", "originalr"])
def test_policies_have_exactly_timms_chains(config, monkeypatch):
    ours, theirs = (
        {tuple((op, round(x, 6)) for op, x in chain) for chain in chains(config, 8000, monkeypatch)}
        for chains in (our_chains, timms_chains)
    )
    assert ours == theirs


def test_three_augment_solarizes_greys_or_blurs(rng):
    ops = resolve(from_config("3a", "random", FILL)).draw(rng, Batch(3000, 8, 8))[:, 0]
    solarized, grey, blurred = (
        ops["value"][ops["code"] == code] for code in (OpCode.SOLARIZE, OpCode.COLOR, OpCode.BLUR)
    )
    assert stats.chisquare(list(map(len, (solarized, grey, blurred)))).pvalue > LEAST_P_VALUE
    assert (set(solarized), set(grey)) == ({128}, {0})
    assert stats.kstest(blurred, stats.uniform(0.1, 1.9).cdf).pvalue > LEAST_P_VALUE


def test_augmix_alpha_shapes_the_blend(rng):
    weights = from_config("augmix-a0.3-w2", "random", FILL).draw(rng, Batch(2000, 8, 8)).weights
    assert weights.shape == (2000, 3)
    assert stats.kstest(weights[:, 0], stats.beta(0.3, 0.3).cdf).pvalue > LEAST_P_VALUE


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("v1", "one of 'rand', 'augmix', 'v0', .* got 'v1'"),
        ("rand-q3", "one of m<number>, n<number>, .*tweights, got 'q3'"),
        ("rand-inc", "got 'inc'"),
        ("rand-mstdinf", "got 'mstdinf'"),
        ("rand-tother", "got 'tother'"),
        ("rand-m9-", "got ''"),
        ("rand-m9-m5", "a second: 'm5'"),
        ("rand-n2.5", "num_ops"),
        ("rand-p2", "op_p"),
        ("augmix-n2", "w<number>.* got 'n2'"),
        ("augmix-m11", "severity"),
        ("v0-m5", "one of mstd<number>, got 'm5'"),
        ("3a-mstd1", "got 'mstd1'"),
    ],
)
def test_a_bad_string_is_named_with_what_is_allowed(config, message):
    with pytest.raises(ValueError, match=f"in auto_augment='{config}': .*{message}"):
        from_config(config, "random", FILL)
