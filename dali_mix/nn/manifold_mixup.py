"""Manifold Mixup (Verma et al., 2019)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.utils.module_tracker import ModuleTracker

from dali_mix.core import checks
from dali_mix.nn.mixing import blend, draw_lam, draw_partners
from dali_mix.nn.targets import AnyTargets, as_rows, check_logits, describe

INPUT = "input"
_AUTOGRAD = ModuleTracker()


def _reaches(start: Node | None, goal: Node | None, avoiding: Node) -> bool:
    """Whether autograd's graph has a path from `start` back to `goal` that skips `avoiding`."""
    seen, waiting = {None, avoiding}, [start]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return goal in seen


class _Site:
    """A forward hook that mixes a layer's output while the wrapper runs, and is idle otherwise."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.traces = False
        self.node: Node | None = None
        """While it `traces`, the output's place in autograd's graph."""
        self.arm(None, None)

    def arm(self, partners: torch.Tensor | None, lam: torch.Tensor | None) -> None:
        self.partners, self.lam, self.runs = partners, lam, 0

    def __call__(self, layer: nn.Module, inputs: Any, output: Any) -> Any:
        if self.partners is None:
            if not torch.compiler.is_compiling() and _AUTOGRAD.is_bw:
                raise ValueError(
                    f"expected layer {self.name!r} to lie outside activation checkpoints, which "
                    f"would recompute it unmixed, got one inside"
                )
            return output
        count = len(self.partners)
        mixable = isinstance(output, torch.Tensor) and output.is_floating_point()
        if not mixable or output.shape[:1] != (count,):
            raise ValueError(
                f"expected {self.name!r} to give one float tensor with the batch of {count} "
                f"first, got {describe(output)}"
            )
        self.runs += 1
        if not torch.compiler.is_compiling() and self.traces:
            output = output.clone()  # a view would lose its node to a later in-place op
            self.node = output.grad_fn
        return output if self.lam is None else blend(output, self.partners, self.lam)


class ManifoldMixup(nn.Module):
    """Mixes each batch at one of `layers`, drawn uniformly, with one λ ~ Beta(`alpha`, `alpha`).

    In training, `wrapped(images, targets)` gives `(logits, mixed_targets)`, with targets of any
    form turned into (B, K) rows. In evaluation nothing is mixed, and `wrapped(images)` gives the
    model's own output. Draws come from torch's generator, as dropout's do.

    Put DDP and `torch.compile` around the wrapper. `wrapped.model.state_dict()` has the model's
    own keys. Unlike in the authors' code, a sample is never paired with itself, and the loss is
    yours to choose; theirs is binary cross-entropy on the softmax.

    Args:
        model: any classifier. Called on its own, it works as before.
        layers: names from `model.named_modules()`, whose outputs are mixed, and "input" for the
            images. Each must run once in a pass, give one tensor with the batch first, lie
            outside activation checkpoints, and not be bypassed by a skip connection. The
            last is checked in the first uncompiled step that trains the model's first parameter.
        alpha: the paper uses 2.
    """

    def __init__(self, model: nn.Module, layers: str | Sequence[str], alpha: float = 2.0) -> None:
        super().__init__()
        self.model, self.alpha = model, checks.positive("alpha", alpha)
        self.layers = (layers,) if isinstance(layers, str) else tuple(layers)
        modules = {name: layer for name, layer in model.named_modules() if name}
        for name in self.layers:
            checks.one_of("each layer", name, dict.fromkeys([INPUT, *modules]))
        if not self.layers or len(set(self.layers)) < len(self.layers):
            raise ValueError(f"expected one or more different layers, got {list(self.layers)}")
        self._sites = [_Site(name) for name in self.layers]
        self._input_site: _Site | None = None
        self._checked_bypasses = False
        for site in self._sites:
            if site.name in modules:
                modules[site.name].register_forward_hook(site)
            else:
                self._input_site = site

    def forward(self, images: torch.Tensor, targets: AnyTargets | None = None) -> Any:
        if not self.training:
            output = self.model(images)
            return output if targets is None else (output, as_rows(targets, *check_logits(output)))
        if targets is None:
            raise ValueError("expected wrapped(images, targets) in training, got no targets")

        partners = draw_partners(len(images), images.device)
        lam = draw_lam(self.alpha, (), images.device)
        traces = not torch.compiler.is_compiling() and self._should_check_bypasses(images)
        try:
            self._arm(partners, lam)
            if self._input_site is not None:
                images = self._input_site(self, (), images)
            logits = self._run_and_check_bypasses(images) if traces else self.model(images)
            for site in self._sites:
                if site.runs != 1:
                    raise ValueError(
                        f"expected layer {site.name!r} to run once in the model's forward pass, "
                        f"got {site.runs} runs"
                    )
        finally:
            for site in self._sites:
                site.arm(None, None)
        return logits, blend(as_rows(targets, *check_logits(logits)), partners, lam)

    def _should_check_bypasses(self, images: torch.Tensor) -> bool:
        if self._checked_bypasses or not torch.is_grad_enabled() or not images.is_floating_point():
            return False
        # Tracing a frozen backbone would keep activations that training has no memory for.
        return next(self.model.parameters(), images).requires_grad

    def _run_and_check_bypasses(self, images: torch.Tensor) -> Any:
        images = images + images.new_zeros((), requires_grad=True)
        source = images.grad_fn
        try:
            for site in self._sites:
                site.traces = True
            logits = self.model(images)
            check_logits(logits)
            for site in self._sites:
                if site.node and site.runs == 1 and _reaches(logits.grad_fn, source, site.node):
                    raise ValueError(
                        f"expected the whole signal to pass through layer {site.name!r}, got a "
                        f"path around it, which would stay unmixed: name a stage or a block"
                    )
        finally:
            for site in self._sites:
                site.traces, site.node = False, None
        self._checked_bypasses = True
        return logits

    def _arm(self, partners: torch.Tensor, lam: torch.Tensor) -> None:
        if torch.compiler.is_compiling():
            # One graph serves every draw: the other sites blend with λ = 1.
            chosen = torch.randint(len(self._sites), (), device=lam.device)
            for number, site in enumerate(self._sites):
                site.arm(partners, torch.where(chosen == number, lam, 1.0))
        else:
            chosen = torch.randint(len(self._sites), (), device="cpu")
            for number, site in enumerate(self._sites):
                site.arm(partners, lam if chosen == number else None)
