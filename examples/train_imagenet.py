"""Train a torchvision model on ImageNet, on one GPU or many, in mixed precision.

    torchrun --nproc-per-node=8 examples/train_imagenet.py imagenet

The folder holds train/ and val/, each with a subfolder for each class. If the run is stopped or
killed, the same command goes on from the last checkpoint, with the batches it would have had.
"""

import argparse
import math
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from torch.nn.parallel import DistributedDataParallel

import dali_mix as dm


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="folder that holds train/ and val/")
    parser.add_argument("--model", default="resnet50", help="a torchvision model's name")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=256, help="of each rank")
    parser.add_argument("--lr", type=float, default=0.1, help="for 256 images a step")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--save-every", type=int, default=1000, help="steps")
    return parser.parse_args()


def save(parts: dict[str, Any], path: Path) -> None:
    """A kill while writing leaves the previous checkpoint whole."""
    partial = path.with_name(f"{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


@torch.no_grad()
def evaluate(model: torch.nn.Module, loader: dm.Loader) -> tuple[int, int]:
    """Right answers and images, over all ranks. Their steps may differ, so `model` is not DDP's."""
    model.eval()
    counts = torch.zeros(2, dtype=torch.int64, device=loader.device)
    for images, labels in loader:
        with torch.autocast(loader.device.type, torch.bfloat16):
            counts[0] += (model(images).argmax(1) == labels).sum()
        counts[1] += len(images)
    if dist.is_initialized():
        dist.all_reduce(counts)
    model.train()
    return int(counts[0]), int(counts[1])


def main() -> None:
    args = parse_arguments()
    train = dm.Loader(
        args.data / "train",
        args.batch_size,
        crop=dm.RandomResizedCrop(args.size),
        augment=[
            dm.TrivialAugment(),
            dm.OneOf(dm.MixUp(alpha=0.2), dm.CutMix()),
            dm.RandomErasing(p=0.1),
        ],
        label_smoothing=0.1,
        dtype=torch.bfloat16,
        channels_last=True,
        seed=args.seed,
    )
    val, device = train.for_eval(args.data / "val"), train.device
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True

    torch.manual_seed(args.seed)
    model = torchvision.models.get_model(args.model, num_classes=len(train.classes))
    model = trained = model.to(device, memory_format=torch.channels_last)
    if train.world_size > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        trained = DistributedDataParallel(model)

    rate = args.lr * args.batch_size * train.world_size / 256
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=5e-5)
    steps = args.epochs * len(train)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / (0.05 * steps), (1 + math.cos(math.pi * step / steps)) / 2),
    )

    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": train}
    if args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, "cpu", weights_only=True).items():
            parts[name].load_state_dict(state)
        if train.rank == 0:
            print(f"resuming from {args.checkpoint} after step {schedule.last_epoch}", flush=True)

    for epoch in range(train.epoch, args.epochs):
        for images, targets in train:
            with torch.autocast(device.type, torch.bfloat16):
                loss = F.cross_entropy(trained(images), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            if train.rank == 0 and schedule.last_epoch % args.save_every == 0:
                save(parts, args.checkpoint)

        right, total = evaluate(model, val)
        if train.rank == 0:
            save(parts, args.checkpoint)
            waiting = train.stats(reset=True)["wait_share"]
            print(
                f"epoch {epoch}: top-1 {right / total:.2%} of {total} images, "
                f"waited for data {waiting:.0%} of the time",
                flush=True,
            )

    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
