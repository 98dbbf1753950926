"""Person re-identification at 256×128, with random erasing and batches of P people by K images.

python examples/reid.py [FOLDER]

FOLDER is laid out as Market-1501: bounding_box_train/, query/ and bounding_box_test/ hold files
such as 0002_c1s1_000451_03.jpg, of person 2 on camera 1. Without it, the people are generated.
"""

import argparse
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.nn import functional

import dali_mix as dm
from dali_mix.trainer import fit, small_network

SIZE = (256, 128)
PEOPLE, IMAGES_EACH = 8, 4
TRAIN, QUERY, GALLERY = "bounding_box_train", "query", "bounding_box_test"


class IdentitySampler:
    """Each batch has `PEOPLE` people with `IMAGES_EACH` images of each."""

    def __init__(self, people: torch.Tensor) -> None:
        self.groups = [torch.where(people == person)[0] for person in people.unique()]
        if len(self.groups) < PEOPLE:
            raise SystemExit(f"expected {PEOPLE} or more people, got {len(self.groups)}")
        self.batches = max(len(people) // (PEOPLE * IMAGES_EACH), 1)

    def __len__(self) -> int:
        return self.batches * PEOPLE * IMAGES_EACH

    def __iter__(self) -> Iterator[int]:  # the loader seeds these draws for each epoch
        for _ in range(self.batches):
            for person in torch.randperm(len(self.groups))[:PEOPLE]:
                group = self.groups[person]
                shuffled = group[torch.randperm(len(group))]
                yield from shuffled.repeat(IMAGES_EACH)[:IMAGES_EACH].tolist()


def read_split(folder: Path) -> tuple[dm.ImageList, torch.Tensor, torch.Tensor]:
    """The images, and each one's person and camera. Junk, whose person is -1, is left out."""
    names = sorted(path.name for path in folder.iterdir())
    found = [match for name in names if (match := re.fullmatch(r"(\d+)_c(\d+).*\.jpg", name))]
    if not found:
        raise SystemExit(f"expected files such as 0002_c1s1_000451_03.jpg in {folder}, got none")
    people, cameras = torch.tensor([[int(match[1]), int(match[2])] for match in found]).T
    labels = people.unique(return_inverse=True)[1].numpy()
    return dm.ImageList([match[0] for match in found], labels, root=folder), people, cameras


def triplet_loss(features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Each image's farthest match should be nearer than its nearest stranger."""
    distances, same = torch.cdist(features, features), labels[:, None] == labels
    farthest = distances.masked_fill(~same, 0).amax(dim=1)
    return functional.softplus(farthest - distances.masked_fill(same, torch.inf).amin(dim=1)).mean()


def rank1_and_map(
    similarity: torch.Tensor, same_person: torch.Tensor, same_camera: torch.Tensor
) -> tuple[float, float]:
    """From (queries, gallery) tables. A match on the query's own camera does not count."""
    firsts, precisions = [], []
    for row, same, counted in zip(
        similarity, same_person, ~(same_person & same_camera), strict=True
    ):
        ranks = 1 + torch.where(same[counted][row[counted].argsort(descending=True)])[0]
        if len(ranks):
            firsts.append(float(ranks[0] == 1))
            precisions.append(float((torch.arange(1, len(ranks) + 1) / ranks).mean()))
    return float(np.mean(firsts)), float(np.mean(precisions))


def train_and_test(root: Path, epochs: int) -> tuple[float, float]:
    dataset, people, _ = read_split(root / TRAIN)
    train = dm.Loader(
        dataset,
        PEOPLE * IMAGES_EACH,
        sampler=IdentitySampler(people),
        crop=dm.RandomResizedCrop(SIZE, scale=(0.8, 1.0), ratio=(0.45, 0.55)),
        augment=[dm.RandomErasing.paper(fill="mean")],
        channels_last=True,
        seed=0,
    )
    model = small_network(len(train.classes)).to(train.device)
    embed = torch.nn.Sequential(torch.nn.AvgPool2d(4), model[:-1])  # quick enough for a CPU

    def loss(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        features = embed(images)
        identity = functional.cross_entropy(model.head(features), labels, label_smoothing=0.1)
        return identity + triplet_loss(features, labels)

    @torch.no_grad()
    def embedded(split: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        images, people, cameras = read_split(root / split)
        with dm.Loader(images, 64, train=False, crop=dm.Resize(SIZE), channels_last=True) as loader:
            features = torch.cat([embed(batch).cpu() for batch, _ in loader])
        return functional.normalize(features), people, cameras

    with train:
        fit(model, train, epochs, loss=loss)
    model.eval()
    queries, query_people, query_cameras = embedded(QUERY)
    gallery, people, cameras = embedded(GALLERY)
    return rank1_and_map(
        queries @ gallery.T, query_people[:, None] == people, query_cameras[:, None] == cameras
    )


def write_people(root: Path, count: int = 60) -> Path:
    """Figures that keep their clothes, before changing walls and in changing light."""
    rng = np.random.default_rng(0)
    parts = np.array([(24, 6, 40, 26), (14, 28, 50, 70), (20, 70, 44, 122)])
    for person in range(1, count + 1):
        clothes = rng.uniform(0, 255, (3, 3))
        for shot in range(8):
            image = Image.new("RGB", (64, 128), tuple(rng.integers(256, size=3).tolist()))
            colours = (clothes * rng.uniform(0.7, 1)).astype(int).tolist()
            boxes = (parts + np.tile(rng.integers(-6, 7, 2), 2)).tolist()
            for box, colour in zip(boxes, colours, strict=True):
                ImageDraw.Draw(image).rounded_rectangle(box, 6, tuple(colour))
            split = TRAIN if person % 3 else QUERY if shot < 2 else GALLERY
            (root / split).mkdir(exist_ok=True)
            image.save(root / split / f"{person:04}_c{shot % 4 + 1}s1_{shot:06}_00.jpg")
    return root


def main(argv: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=12)
    arguments = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.folder or write_people(Path(scratch))
        rank1, mean_precision = train_and_test(root, arguments.epochs)
    print(f"rank-1 {rank1:.1%}, mAP {mean_precision:.1%}")
    return rank1, mean_precision


if __name__ == "__main__":
    main()
