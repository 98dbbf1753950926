"""MixMatch (Berthelot et al., 2019)."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from dali_mix.core import checks
from dali_mix.nn.losses import MixedCrossEntropy
from dali_mix.nn.mixing import blend, draw_lam, draw_partners
from dali_mix.nn.targets import AnyTargets, as_rows, at_least_float32, check_logits, describe


class MixMatchLosses(NamedTuple):
    """Scalars. Train on `total`, which is `labeled` plus the ramped weight times `unlabeled`."""

    total: torch.Tensor
    labeled: torch.Tensor
    unlabeled: torch.Tensor


class MixMatch(nn.Module):
    """A semi-supervised training step: `mixmatch(images, targets, unlabeled).total.backward()`.

    `unlabeled` holds `views` views of each of any number of images, view after view, as from
    `Loader(views=2)`. Draws come from torch's generator. Evaluate the model itself or, as the
    paper does, a moving average of it (`torch.optim.swa_utils.AveragedModel`).

    Unlike in the authors' code, a sample is never paired with itself, and the mixed samples go
    through the model as one batch. Theirs are three interleaved batches, of which one updates
    the batch norms.

    Args:
        model: any classifier.
        alpha: each sample's λ ~ Beta(`alpha`, `alpha`) is replaced by max(λ, 1 − λ).
        temperature: sharpens the guessed labels.
        weight: the final factor on the unlabelled loss. The paper's is 75 for 10 classes, and
            150 for 100.
        ramp_steps: the calls in training over which that factor rises from 0. The count is part
            of the `state_dict`.
        views: the `views` of the unlabelled images' loader.
    """

    steps: torch.Tensor

    def __init__(
        self,
        model: nn.Module,
        alpha: float = 0.75,
        temperature: float = 0.5,
        weight: float = 75.0,
        ramp_steps: int = 16384,
        views: int = 2,
    ) -> None:
        super().__init__()
        self.model = model
        self.alpha = checks.positive("alpha", alpha)
        self.temperature = checks.positive("temperature", temperature)
        self.weight = checks.number("weight", weight, 0)
        self.ramp_steps = checks.integer("ramp_steps", ramp_steps, 0)
        self.views = checks.integer("views", views, 1)
        self.cross_entropy = MixedCrossEntropy()
        device = next((parameter.device for parameter in model.parameters()), None)
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64, device=device))

    def guess(self, unlabeled: torch.Tensor) -> torch.Tensor:
        """A sharpened row for each image, from the mean of its views' predictions.

        The rows carry no gradient, and batch norms' running statistics stay as they are.
        """
        if len(unlabeled) % self.views or not len(unlabeled):
            raise ValueError(
                f"expected {self.views} views of each unlabelled image, got {len(unlabeled)} in all"
            )
        norms = [m for m in self.model.modules() if isinstance(m, _BatchNorm)]
        tracking = [norm for norm in norms if norm.training and norm.track_running_stats]
        # Weights that autocast caches under no_grad would get no gradient in the second pass.
        kind = unlabeled.device.type
        uncached = torch.autocast(
            kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False
        )
        try:
            for norm in tracking:
                norm.track_running_stats = False
            with torch.no_grad(), uncached:
                logits = self.model(unlabeled)
        finally:
            for norm in tracking:
                norm.track_running_stats = True
        check_logits(logits)
        logs = functional.log_softmax(at_least_float32(logits), dim=1)
        summed = logs.unflatten(0, (self.views, -1)).logsumexp(dim=0)
        return functional.softmax(summed / self.temperature, dim=1)

    def mix(self, images: torch.Tensor, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Blend each image and its row with another's. Each keeps at least half of its own."""
        partners = draw_partners(len(images), images.device)
        lam = draw_lam(self.alpha, (len(images),), images.device)
        lam = torch.maximum(lam, 1 - lam)
        return blend(images, partners, lam), blend(rows, partners, lam)

    def forward(
        self, images: torch.Tensor, targets: AnyTargets, unlabeled: torch.Tensor
    ) -> MixMatchLosses:
        floats = images.is_floating_point() and unlabeled.is_floating_point()
        if not floats or images.shape[1:] != unlabeled.shape[1:]:
            raise ValueError(
                f"expected labelled and unlabelled float images of one size, "
                f"got {describe(images)} and {describe(unlabeled)}"
            )
        guesses, count = self.guess(unlabeled), len(images)
        rows = [as_rows(targets, count, guesses.shape[1]), guesses.repeat(self.views, 1)]
        mixed, mixed_rows = self.mix(torch.cat([images, unlabeled]), torch.cat(rows))
        logits = at_least_float32(self.model(mixed))

        labeled = self.cross_entropy(logits[:count], mixed_rows[:count])
        squared = (logits[count:].softmax(dim=1) - mixed_rows[count:]).square().mean()
        ramp = (self.steps / self.ramp_steps).clamp(max=1) if self.ramp_steps else 1.0
        if self.training:
            # Not in place: a compiled backward pass would compute the ramp from the new count.
            self.steps = self.steps + 1
        return MixMatchLosses(labeled + self.weight * ramp * squared, labeled, squared)
