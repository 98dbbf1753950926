"""Train a torchvision model with Lightning, on all of the machine's GPUs.

    python examples/train_lightning.py imagenet

The folder holds train/ and val/, each with a subfolder for each class. The loaders go to `fit`
as they are: they find their rank and device once Lightning has set those up, and their state is
part of its checkpoints. Pass --resume with a checkpoint to go on from it.
"""

import argparse
from pathlib import Path
from typing import Any

import lightning
import torch
import torch.nn.functional as F
import torchmetrics
import torchvision

import dali_mix as dm

Batch = tuple[torch.Tensor, torch.Tensor]


class Classifier(lightning.LightningModule):
    def __init__(self, name: str, classes: int, rate: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = torchvision.models.get_model(name, num_classes=classes)
        self.model.to(memory_format=torch.channels_last)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=classes)

    def training_step(self, batch: Batch) -> torch.Tensor:
        images, targets = batch
        loss = F.cross_entropy(self.model(images), targets)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Batch) -> None:
        # Ranks may take different numbers of steps, so they meet only at the epoch's end.
        images, labels = batch
        self.accuracy.update(self.model(images), labels)
        self.log("top1", self.accuracy, prog_bar=True, batch_size=len(images))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams["rate"], weight_decay=0.05)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="folder that holds train/ and val/")
    parser.add_argument("--model", default="resnet50", help="a torchvision model's name")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=256, help="of each rank")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--resume", type=Path, help="a checkpoint under lightning_logs/")
    args = parser.parse_args()

    train = dm.Loader(
        args.data / "train",
        args.batch_size,
        crop=dm.RandomResizedCrop(args.size),
        augment=[dm.RandAugment(), dm.OneOf(dm.MixUp(alpha=0.8), dm.CutMix())],
        label_smoothing=0.1,
        channels_last=True,
        seed=0,
    )
    val = train.for_eval(args.data / "val")

    lightning.seed_everything(0)
    model = Classifier(args.model, len(train.classes), args.lr)
    trainer = lightning.Trainer(max_epochs=args.epochs, precision="bf16-mixed")
    trainer.fit(model, train, val, ckpt_path=args.resume, weights_only=True)


if __name__ == "__main__":
    main()
