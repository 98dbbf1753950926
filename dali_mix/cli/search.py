"""Search for an AutoAugment policy that suits a folder of images.

It trains a small network for each policy that it tries, and writes `policy.json` to the output
folder, for `dm.AutoAugment` to load.
"""

import argparse
from pathlib import Path

from dali_mix import search


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def option(name: str, default: object, text: str) -> None:
        help = f"{text} (default: {default})"
        parser.add_argument(name, type=type(default), default=default, help=help)

    parser.add_argument("folder", type=Path, help="class folders, or a folder with train/")
    option("--output", Path("policy-search"), "the search's folder; the same command resumes it")
    option("--trials", 200, "policies to try in all")
    parser.add_argument("--strategy", choices=("ppo", "random"), default="ppo")
    option("--sub-policies", 5, "in each policy that is tried")
    option("--keep", 5, "best policies to join into the result")
    option("--epochs", 10, "of each child model")
    option("--size", 32, "side of the child's images")
    option("--train-size", 4000, "most images to train a child on")
    option("--val-size", 2000, "most images to judge a child on")
    option("--flip", 0.5, "chance of a horizontal flip")
    option("--seed", 0, "fixes the split, the children and the controller")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the GPU, if any)")


def run(arguments: argparse.Namespace) -> int:
    names = ("size", "epochs", "train_size", "val_size", "flip", "seed", "device")
    child = search.ChildModel(arguments.folder, **{key: getattr(arguments, key) for key in names})
    if arguments.output.resolve().is_relative_to(child.folder.resolve()):
        raise ValueError(
            f"expected --output outside {child.folder}, where it would count as a class, "
            f"got {arguments.output}"
        )
    result = search.run(
        child,
        arguments.output,
        arguments.trials,
        space=search.Space(sub_policies=arguments.sub_policies),
        strategy=arguments.strategy,
        keep=arguments.keep,
        seed=arguments.seed,
    )
    print(f"Best of {len(result.trials)} trials: {result.best.reward:.1%} on held-out images")
    assert result.baseline is not None
    print(f"Without a policy: {result.baseline:.1%}")
    if result.best.reward <= result.baseline:
        print("No trial did better. Train without a policy, or search with more trials or epochs.")
        return 0
    joined = child(result.policy)  # the file holds this, which no trial has tried
    print(f"With the best trials' policies joined: {joined:.1%}")
    if joined > result.baseline:
        print(f"Use it as dm.AutoAugment({str(result.path)!r})")
    else:
        print("That is no better. Train without a policy, or search with more trials or epochs.")
    return 0
