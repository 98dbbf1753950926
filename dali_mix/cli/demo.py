"""Train a small network through the loader, on a folder or on generated shapes.

It trains with MixUp, CutMix and random erasing. Then it prints the accuracy on unseen images, and
the share of the time spent waiting for data. Without a validation folder, a fifth is held out.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from torch.utils.data import SubsetRandomSampler

import dali_mix as dm
from dali_mix.core import checks
from dali_mix.trainer import evaluate, find_splits, fit, folder_or_shapes, hold_out, small_network

_HELD_OUT = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        help="class folders, or a folder with train/ and val/ or test/ (default: generated shapes)",
    )
    parser.add_argument("--epochs", type=int, default=12, help="(default: %(default)s)")
    parser.add_argument("--size", type=int, default=32, help="crops' side (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=64, help="(default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the GPU, if any)")


def _train(folder: Path, arguments: argparse.Namespace) -> None:
    train_folder, val_folder = find_splits(folder)
    images = dm.ImageFolder(train_folder)
    if val_folder:
        val_images = dm.ImageFolder(val_folder, images.class_to_idx)
        kept, held = np.arange(len(images)), np.arange(len(val_images))
    else:
        val_images, (kept, held) = images, hold_out(images.labels, _HELD_OUT, arguments.seed)
    classes = len(np.unique(images.labels))
    checks.integer(f"the number of classes in {train_folder}", classes, 2)

    train = dm.Loader(
        images,
        min(arguments.batch_size, len(kept)),
        crop=dm.RandomResizedCrop(arguments.size, scale=(0.6, 1.0)),
        augment=[dm.OneOf(dm.MixUp(0.2), dm.CutMix(), p=0.5), dm.RandomErasing(p=0.25)],
        label_smoothing=0.1,
        channels_last=True,
        sampler=SubsetRandomSampler(kept.tolist()),
        cache=dm.Cache("ram", short_side=2 * arguments.size),
        seed=arguments.seed,
        device=arguments.device,
    )
    with train, train.for_eval(val_images, crop_pct=1.0, sampler=held.tolist()) as val:
        print(
            f"Training on {len(kept):,} images of {classes} classes on {train.device}, "
            f"with MixUp, CutMix and random erasing",
            flush=True,
        )
        model = small_network(len(train.classes), seed=arguments.seed).to(train.device)
        start = time.perf_counter()
        fit(model, train, arguments.epochs)
        seconds = time.perf_counter() - start
        print(
            f"Trained in {seconds:.0f} s, {train.stats()['wait_share']:.0%} of it waiting for data"
        )
        accuracy = evaluate(model, val)
    print(f"Accuracy on {len(held):,} unseen images: {accuracy:.1%} (chance is {1 / classes:.1%})")


def run(arguments: argparse.Namespace) -> int:
    checks.integer("--epochs", arguments.epochs, 1)
    checks.integer("--size", arguments.size, 16, 512)
    with folder_or_shapes(arguments.folder) as folder:
        _train(folder, arguments)
    return 0
