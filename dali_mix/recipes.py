"""The data settings of published training recipes, by name.

`dm.Loader(folder, 256, **dm.recipes.get("deit"))` trains as the recipe does, and that loader's
`for_eval` crops as the recipe evaluates.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from dali_mix.core import checks
from dali_mix.core.output_format import IMAGENET_MEAN
from dali_mix.detection import CopyPaste, Mosaic, PhotometricDistort
from dali_mix.methods.augmix import AugMix
from dali_mix.methods.auto_augment import TORCHVISION_OPS, AutoAugment, RandAugment, TrivialAugment
from dali_mix.methods.base import Method
from dali_mix.methods.color import ColorJitter, GaussianBlur, Grayscale, HSVJitter
from dali_mix.methods.crops import CenterCrop, Crop, RandomCrop, RandomResizedCrop
from dali_mix.methods.erasing import Cutout, RandomErasing
from dali_mix.methods.filters import Interpolation
from dali_mix.methods.geometry import Affine, ScaleJitter
from dali_mix.methods.magnitudes import MAPS, Scale
from dali_mix.methods.mixing import CutMix, MixUp
from dali_mix.methods.one_of import OneOf
from dali_mix.methods.policy import Policy, Step
from dali_mix.methods.schedules import Until
from dali_mix.methods.single_ops import Solarize
from dali_mix.methods.view import View

__all__ = ["Recipe", "get", "names"]


class Recipe(dict[str, Any]):
    """Keyword arguments of a loader. `source` says where they come from."""

    def __init__(self, source: str, /, **arguments: Any) -> None:
        super().__init__(arguments)
        self.source = source


@dataclass(frozen=True)
class _CropWithEvaluation(RandomResizedCrop):
    """For recipes that evaluate at another size, share or filter than the training crop implies."""

    evaluation: CenterCrop = field(kw_only=True)

    def for_eval(self, crop_pct: float | None = None) -> Crop:
        return self.evaluation if crop_pct is None else replace(self.evaluation, crop_pct=crop_pct)


def _rand_augment(magnitude: int, interpolation: Interpolation) -> RandAugment:
    """timm's rand-m{magnitude}-mstd0.5-inc1, which fills with the mean colour."""
    fill = tuple(round(255 * level) for level in IMAGENET_MEAN)
    return RandAugment(magnitude=magnitude, interpolation=interpolation, fill=fill)


def _resnet_strikes_back(
    size: int, magnitude: int, mixup_alpha: float, label_smoothing: float, repeats: int
) -> Recipe:
    evaluation = CenterCrop(224, 0.95, interpolation="bicubic")
    return Recipe(
        "Wightman et al., 2021, ResNet strikes back (arXiv 2110.00476), as reproduced in "
        "open-mmlab/mmpretrain, configs/resnet/resnet50_8xb256-rsb-*",
        crop=_CropWithEvaluation(size, interpolation="random", evaluation=evaluation),
        augment=[_rand_augment(magnitude, "random"), OneOf(MixUp(mixup_alpha), CutMix(1.0))],
        label_smoothing=label_smoothing,
        repeats=repeats,
    )


def _cifar(source: str, method: Method, **changes: Any) -> Recipe:
    arguments = {
        "crop": RandomCrop(32, padding=4),
        "augment": [method],
        "mean": (125.3 / 255, 123.0 / 255, 113.9 / 255),
        "std": (63.0 / 255, 62.1 / 255, 66.7 / 255),
    }
    return Recipe(source, **arguments | changes)


def _fixmatch_op() -> AutoAugment:
    """One of RandAugment's 14 ops at a level from 1 to 9, applied half of the time."""
    steps = [[Step(op, 0.5, level)] for op in TORCHVISION_OPS for level in range(1, 10)]
    shift = Scale(span=10, signed=True, whole="trunc")
    magnitudes = MAPS["augmix"].changed(TranslateX=shift, TranslateY=shift)
    return AutoAugment(Policy(steps, "augmix"), magnitudes, interpolation="nearest", fill=128)


_BYOL_COLORS = ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8), Grayscale(p=0.2)
_BYOL_VIEWS = [
    View(augment=(*_BYOL_COLORS, GaussianBlur())),
    View(augment=(*_BYOL_COLORS, GaussianBlur(p=0.1), Solarize(p=0.2))),
]
_CUTOUT = "DeVries and Taylor, 2017: uoguelph-mlrg/Cutout, train.py"
_RECIPES = {
    "deit": Recipe(
        "Touvron et al., 2021: facebookresearch/deit, main.py, datasets.py and samplers.py",
        crop=RandomResizedCrop(224, interpolation="bicubic"),
        augment=[
            _rand_augment(9, "bicubic"),
            RandomErasing(p=0.25),
            OneOf(MixUp(0.8), CutMix(1.0)),
        ],
        label_smoothing=0.1,
        repeats=3,
    ),
    "rsb-a1": _resnet_strikes_back(224, 7, mixup_alpha=0.2, label_smoothing=0.1, repeats=3),
    "rsb-a2": _resnet_strikes_back(224, 7, mixup_alpha=0.1, label_smoothing=0.0, repeats=3),
    "rsb-a3": _resnet_strikes_back(160, 6, mixup_alpha=0.1, label_smoothing=0.0, repeats=1),
    "torchvision-v2": Recipe(
        "ResNet-50's IMAGENET1K_V2 weights: pytorch/vision, references/classification, "
        "issue 3995 and pull request 5201",
        crop=_CropWithEvaluation(176, evaluation=CenterCrop(224, 224 / 232)),
        augment=[
            TrivialAugment(interpolation="bilinear"),
            RandomErasing(p=0.1, fill="mean", area=(0.02, 0.33), ratio=(0.3, 3.3)),
            OneOf(MixUp(0.2), CutMix(1.0)),
        ],
        label_smoothing=0.1,
        repeats=4,
    ),
    "cutout-cifar10": _cifar(_CUTOUT, Cutout(16)),
    "cutout-cifar100": _cifar(_CUTOUT, Cutout(8)),
    "cutmix-cifar": _cifar(
        "Yun et al., 2019: clovaai/CutMix-PyTorch, train.py and README.md", CutMix(1.0, p=0.5)
    ),
    "augmix-cifar": _cifar(
        "Hendrycks et al., 2020: google-research/augmix, cifar.py",
        AugMix(jsd=True),
        mean=0.5,
        std=0.5,
    ),
    "simclr": Recipe(
        "Chen et al., 2020: google-research/simclr, tf2/data_util.py and tf2/run.py",
        crop=RandomResizedCrop(224, interpolation="bicubic"),
        augment=[ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8), Grayscale(p=0.2), GaussianBlur(p=0.5)],
        views=[View(), View()],
        mean=0.0,
        std=1.0,
    ),
    "byol": Recipe(
        "Grill et al., 2020: google-deepmind/deepmind-research, byol/utils/augmentations.py and "
        "dataset.py",
        crop=RandomResizedCrop(224, interpolation="bicubic"),
        views=_BYOL_VIEWS,
    ),
    "dino": Recipe(
        "Caron et al., 2021: facebookresearch/dino, main_dino.py, utils.py and eval_linear.py",
        crop=RandomResizedCrop(224, scale=(0.4, 1.0), interpolation="bicubic"),
        views=[
            *_BYOL_VIEWS,
            View(
                RandomResizedCrop(96, scale=(0.05, 0.4), interpolation="bicubic"),
                (*_BYOL_COLORS, GaussianBlur(p=0.5)),
                count=8,
            ),
        ],
    ),
    "yolov8": Recipe(
        "ultralytics/ultralytics 8.4, ultralytics/cfg/default.yaml and ultralytics/data/augment.py",
        size=640,
        pad="center",
        fill=114,
        augment=[
            Mosaic(letterbox=True, p=Until(90)),  # of 100 epochs
            Affine(translate=(0.1, 0.1), scale=(0.5, 1.5), fill=114),
            HSVJitter(0.015, 0.7, 0.4),
        ],
        min_box_size=2,
        min_visibility=0.1,
    ),
    "lsj-copy-paste": Recipe(
        "Ghiasi et al., 2021 (arXiv 2012.07177), with the jitter of facebookresearch/detectron2, "
        "configs/new_baselines, the fill of pytorch/vision, references/detection/presets.py, and "
        "the pasting of open-mmlab/mmdetection, configs/common/ssj_scp_270k_coco-instance.py",
        size=1024,
        pad=True,
        augment=[ScaleJitter((0.1, 2.0), fill=(123, 117, 104)), CopyPaste()],
    ),
    "ade20k": Recipe(
        "open-mmlab/mmsegmentation, configs/_base_/datasets/ade20k.py",
        crop=CenterCrop(512, crop_pct=1),  # the jitter scales the short side, and moves the crop
        augment=[ScaleJitter((0.5, 2.0)), PhotometricDistort(hue=(-0.1, 0.1), swap_channels=False)],
    ),
    "fixmatch": Recipe(
        "Sohn et al., 2020, with RandAugment on CIFAR: google-research/fixmatch, libml/augment.py "
        "and third_party/auto_augment/augmentations.py",
        crop=RandomCrop(32, padding=4, padding_mode="reflect"),
        views=[View(), View(augment=(_fixmatch_op(), _fixmatch_op(), Cutout()))],
        mean=0.5,
        std=0.5,
    ),
}


def names() -> list[str]:
    """The names that `get` takes."""
    return list(_RECIPES)


def get(name: str, **changes: Any) -> Recipe:
    """A fresh copy of a recipe. `changes` add to or replace its arguments.

    Every recipe flips half of the images. Its `source` names the code that it was checked against.

    **ImageNet.** These use `RandomResizedCrop` and ImageNet's mean and std. Each batch gets MixUp
    or CutMix (α 1) with equal chances, after any erasing. RandAugment is timm's, with `mstd0.5` and
    `inc1`. Evaluation is a centre crop of 224, from the short side given.

    | Name | Crop | Pixel ops | Erasing | MixUp α | Smoothing | `repeats` | Evaluation |
    |---|---|---|---|---|---|---|---|
    | `deit` | 224, bicubic | RandAugment m9 | 0.25, noise | 0.8 | 0.1 | 3 | 256, bicubic |
    | `rsb-a1` | 224, random | RandAugment m7 | | 0.2 | 0.1 | 3 | 235, bicubic |
    | `rsb-a2` | 224, random | RandAugment m7 | | 0.1 | | 3 | 235, bicubic |
    | `rsb-a3` | 160, random | RandAugment m6 | | 0.1 | | 1 | 235, bicubic |
    | `torchvision-v2` | 176, bilinear | TrivialAugment | 0.1, mean | 0.2 | 0.1 | 4 | 232 |

    The sources spread an image's repeats over several GPUs. Here they stay in one rank's batch, so
    batch norm sees fewer different images on each rank.

    **CIFAR.** These use `RandomCrop(32, padding=4)` and evaluate whole images. `cutout-cifar10` has
    `Cutout(16)`, `cutout-cifar100` has `Cutout(8)`, and `cutmix-cifar` has `CutMix(1.0, p=0.5)`,
    the authors' setting for CIFAR-100. All three have CIFAR-10's mean and std. `augmix-cifar` has
    `AugMix(jsd=True)`, and values in −1..1.

    **Self-supervised.** These resize bicubically, jitter with p 0.8, turn grey with p 0.2, blur
    with a sigma from 0.1 to 2, and evaluate on 224 of 256. `simclr` leaves values in 0..1, and the
    others use ImageNet's mean and std.

    | Name | Views | Share of the area | `ColorJitter` | Blur p | Solarize p |
    |---|---|---|---|---|---|
    | `simclr` | two of 224 | 0.08 to 1 | 0.8, 0.8, 0.8, 0.2 | 0.5, 0.5 | |
    | `byol` | two of 224 | 0.08 to 1 | 0.4, 0.4, 0.2, 0.1 | 1, 0.1 | 0, 0.2 |
    | `dino` | two of 224 | 0.4 to 1 | as in `byol` | 1, 0.1 | 0, 0.2 |
    | | eight of 96 | 0.05 to 0.4 | the same | 0.5 | |

    `fixmatch` gives a weak and a strong view in −1..1. Both are shifted by up to 4 pixels, with
    mirrored edges. The strong one then gets two of RandAugment's 14 ops, each with p 0.5 and a
    level from 1 to 9, and a Cutout of half the side.

    **Detection and segmentation.**

    - `yolov8`: at 640, `Mosaic` until epoch 90, a scale of 0.5 to 1.5 with a shift of up to 10%,
      and `HSVJitter(0.015, 0.7, 0.4)`. Boxes with a side under 2 pixels, or with under 10% in view,
      are dropped. Evaluation is a centred letterbox on grey 114.
    - `lsj-copy-paste`: 0.1 to 2 times the scale that fits 1,024, a random 1,024 crop padded with
      the mean colour, and `CopyPaste`.
    - `ade20k`: a short side of 0.5 to 2 times 512, and a random 512 crop. Then brightness ±12.5%,
      contrast and saturation ±50% and hue ±36°, each with p 0.5.

    **Differences from the sources.**

    - `simclr` and `byol`: colours change as in Pillow, on uint8. TensorFlow works on floats, with
      contrast about each channel's mean and saturation in HSV, and BYOL adds its brightness. The
      blur reaches four sigmas with mirrored edges, not 23 pixels with black beyond the edge.
      Resizing is antialiased, and crops are drawn as in torchvision: SimCLR's sampler also demands
      0.1 of the area, and BYOL clips a crop that does not fit. SimCLR draws one sigma for a whole
      batch, and this recipe one for each image.
    - `dino`: the blur is a true Gaussian, not Pillow's box approximation.
    - `fixmatch`: it is the source's `--augment=d.d.rac`, not its default, CTAugment. Corners that a
      geometric op leaves are always grey; the source's turn black if a tone op follows.
    - `yolov8`: a mosaic's images come from the batch, not from a buffer of recent ones. There is
      one antialiased resampling, and HSV is in floating point. Boxes over 100 times as long as wide
      are kept. The 1% of blur, grey and CLAHE that albumentations adds are left out. Evaluation is
      on squares, not on rectangular batches.
    - `lsj-copy-paste`: objects come from the batch, not from the whole data set.
    - `ade20k`: a crop is not drawn again while one class fills over 75% of it, and the long side is
      not capped at 2,048. Colours change as in Pillow and after the padding, where the source adds
      ±32 levels of brightness and saturates in HSV. Evaluation fits each image into `size`, and not
      to a short side of 512.

    **Settings at second hand.** `rsb-*` follows mmpretrain's configs, with sizes and evaluation
    from timm's `resnet50.a1_in1k` to `a3_in1k`. Its random filter, bilinear or bicubic, is the
    default of timm's `train.py`; that the paper's runs kept it is an assumption. A1's smoothing,
    the training size of `torchvision-v2` and the colour ranges of `ade20k` are from third parties'
    copies.
    """
    key = str(name).lower().replace("_", "-")
    checks.one_of("the recipe", key, _RECIPES)
    recipe = _RECIPES[key]
    lists = {name: list(value) for name, value in recipe.items() if isinstance(value, list)}
    return Recipe(recipe.source, **recipe | lists | changes)
