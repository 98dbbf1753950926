"""CIFAR's usual recipe in a plain PyTorch loop: pad, crop, flip, AutoAugment, Cutout and CutMix.

python examples/cifar.py [FOLDER]

FOLDER holds train/ and test/ (or val/) with a folder for each class. Without it, the data are
generated shapes.
"""

import argparse
from pathlib import Path

import torch

import dali_mix as dm
from dali_mix.trainer import evaluate, folder_or_shapes, require_splits, small_network


def train_and_test(folder: Path, epochs: int) -> float:
    train_folder, test_folder = require_splits(folder)
    train = dm.Loader(
        train_folder,
        batch_size=64,
        crop=dm.RandomCrop(32, padding=4),
        augment=[dm.AutoAugment("cifar10"), dm.Cutout(8), dm.CutMix(p=dm.Until(epochs // 2, 0.5))],
        mean=(0.4914, 0.4822, 0.4465),
        std=(0.2470, 0.2435, 0.2616),
        channels_last=True,
        cache="gpu" if torch.cuda.is_available() else "ram",  # decode each file only once
        seed=0,
    )
    test = train.for_eval(test_folder)

    model = small_network(len(train.classes)).to(train.device)
    criterion = dm.nn.MixedCrossEntropy()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(train))
    with train, test:
        for epoch in range(epochs):
            model.train()
            for images, targets in train:
                optimizer.zero_grad()
                criterion(model(images), targets).backward()
                optimizer.step()
                schedule.step()
            print(f"epoch {epoch + 1}: test accuracy {evaluate(model, test):.1%}")
        return evaluate(model, test)


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=15)
    arguments = parser.parse_args(argv)
    with folder_or_shapes(arguments.folder) as folder:
        return train_and_test(folder, arguments.epochs)


if __name__ == "__main__":
    main()
