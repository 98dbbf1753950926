"""MixUp's draws and blend in torch, so that they stay on the device and inside a compiled graph."""

import torch
from torch.distributions import Beta


def draw_lam(alpha: float, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    # In float32, both gamma draws of a small alpha can underflow, which gives λ = ½.
    alphas = torch.full(shape, alpha, dtype=torch.float64, device=device)
    return Beta(alphas, alphas, validate_args=False).sample().float()


def draw_partners(count: int, device: torch.device) -> torch.Tensor:
    """Each sample lends to exactly one other. A batch of one gets its own index."""
    order = torch.rand(count, device=device).argsort()
    return order.scatter(0, order, order.roll(1))


def blend(values: torch.Tensor, partners: torch.Tensor, lam: torch.Tensor) -> torch.Tensor:
    """λ of each sample and 1 − λ of its partner, in the dtype and layout of `values`."""
    theirs = (1 - lam).to(values.dtype).reshape(-1, *[1] * (values.ndim - 1))
    return torch.lerp(values, values[partners], theirs)
