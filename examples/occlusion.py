"""Accuracy as more of each test image is hidden, after training with and without random erasing.

python examples/occlusion.py [FOLDER]

FOLDER holds train/ and test/ (or val/) with a folder of 32×32 images for each class. Without it,
the data are generated shapes.
"""

import argparse
from pathlib import Path

import dali_mix as dm
from dali_mix.trainer import evaluate, fit, folder_or_shapes, require_splits, small_network

HIDDEN_SHARES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5)
RECIPES = {"no erasing": [], "erasing": [dm.RandomErasing()]}


def accuracies(folder: Path, methods: list[dm.RandomErasing], epochs: int) -> list[float]:
    train_folder, test_folder = require_splits(folder)
    crop = dm.RandomCrop(32, padding=4)
    train = dm.Loader(
        train_folder, 64, crop=crop, augment=methods, channels_last=True, cache="ram", seed=0
    )
    with train:
        model = small_network(len(train.classes)).to(train.device)
        fit(model, train, epochs)

    results = []
    for share in HIDDEN_SHARES:
        # An evaluation loader takes methods too. Its seed gives both models the same boxes.
        box = dm.RandomErasing(p=1, fill="random", area=(share, share), attempts=100)
        with train.for_eval(test_folder, augment=[box]) as test:
            results.append(evaluate(model, test))
    return results


def main(argv: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=12)
    arguments = parser.parse_args(argv)
    with folder_or_shapes(arguments.folder) as folder:
        table = {name: accuracies(folder, RECIPES[name], arguments.epochs) for name in RECIPES}
    print(f"{'hidden':<12}", *(f"{share:6.0%}" for share in HIDDEN_SHARES))
    for name, row in table.items():
        print(f"{name:<12}", *(f"{accuracy:6.1%}" for accuracy in row))
    return table


if __name__ == "__main__":
    main()
