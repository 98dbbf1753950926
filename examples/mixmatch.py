"""Semi-supervised training with MixMatch, against training on the few labels alone.

python examples/mixmatch.py [FOLDER]

FOLDER holds train/ and test/ (or val/) with a folder for each class, and only a few labels of
each class are used. Without it, the data are generated shapes.
"""

import argparse
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import torch

import dali_mix as dm
from dali_mix.trainer import evaluate, fit, folder_or_shapes, require_splits, small_network

BATCH_SIZE = 32


def compare(folder: Path, labels_per_class: int, steps: int) -> dict[str, float]:
    train_folder, test_folder = require_splits(folder)
    dataset, rng = dm.ImageFolder(train_folder), np.random.default_rng(0)
    classes = (np.flatnonzero(dataset.labels == label) for label in range(len(dataset.classes)))
    few = np.concatenate([rng.permutation(members)[:labels_per_class] for members in classes])
    schedule = rng.choice(few, steps * BATCH_SIZE).tolist()  # the whole run is one epoch
    unlabeled = dm.ImageFolder(train_folder, labeled=False)

    crop = dm.RandomCrop(32, padding=4, padding_mode="reflect")
    options = {"crop": crop, "channels_last": True, "cache": "ram", "seed": 0}
    with (
        dm.Loader(dataset, BATCH_SIZE, sampler=schedule, **options) as labeled,
        dm.Loader(unlabeled, BATCH_SIZE, views=2, **options) as rest,
        labeled.for_eval(test_folder) as test,
    ):
        plain, model = (small_network(len(dataset.classes)).to(labeled.device) for _ in range(2))
        fit(plain, labeled, epochs=1)

        torch.manual_seed(0)
        mixmatch = dm.nn.MixMatch(model, weight=25, ramp_steps=steps)
        views = (images for images, _ in chain.from_iterable(repeat(rest)))  # epoch after epoch
        fit(mixmatch, labeled, epochs=1, loss=lambda x, y: mixmatch(x, y, next(views)).total)
        accuracies = {"labels alone": evaluate(plain, test), "MixMatch": evaluate(model, test)}
    for name, accuracy in accuracies.items():
        print(f"{name}, with {len(few)} of {len(dataset)} labels: {accuracy:.1%}")
    return accuracies


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--labels-per-class", type=int, default=10)
    parser.add_argument("--steps", type=int, default=500)
    arguments = parser.parse_args(argv)
    with folder_or_shapes(arguments.folder) as folder:
        return compare(folder, arguments.labels_per_class, arguments.steps)


if __name__ == "__main__":
    main()
