"""What to try next: an RNN controller trained by PPO, or random search."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from dali_mix.core import seeding

_EMBEDDING, _HIDDEN = 32, 100
_LEARNING_RATE = 0.004
_PASSES = 4
_CLIP = 0.2
_ENTROPY_BONUS = 0.02


class RandomStrategy:
    """Every choice is uniform, whatever the rewards."""

    def __init__(self, options: Sequence[int], seed: int) -> None:
        self.options = options

    def propose(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """(count, choices) integers."""
        return rng.integers(self.options, size=(count, len(self.options)))

    def learn(self, choices: np.ndarray, rewards: np.ndarray) -> None:
        """Random search ignores a round's results."""


class Controller(nn.Module):
    """An LSTM that makes a policy's choices in turn, each conditioned on those before it.

    It runs on the CPU in float64, so that replaying a search's trials rebuilds it.
    """

    def __init__(self, options: Sequence[int], seed: int) -> None:
        super().__init__()
        places, widest = len(options), max(options)
        rng = seeding.generator(seed, "controller")
        self.lstm = nn.LSTM(_EMBEDDING, _HIDDEN, device="meta", dtype=torch.float64)
        self.lstm.to_empty(device="cpu")
        for weights in self.lstm.parameters():
            weights.data.copy_(torch.from_numpy(rng.uniform(-0.1, 0.1, weights.shape)))
        embeddings = rng.uniform(-0.1, 0.1, (places, widest, _EMBEDDING))
        self.embeddings = nn.Parameter(torch.from_numpy(embeddings))
        # With heads of zero, the first round is uniform.
        self.heads = nn.Parameter(self.embeddings.new_zeros(places, _HIDDEN, widest))
        self.biases = nn.Parameter(self.embeddings.new_zeros(places, 1, widest))
        self.absent = torch.from_numpy(np.arange(widest) >= np.array(options)[:, None, None])
        self.places = torch.arange(places, device="cpu")[:, None]

    def forward(
        self, previous: torch.Tensor, places: slice = slice(None), state: object = None
    ) -> tuple[torch.Tensor, object]:
        """Log-probabilities (places, count, options), given the choice before each place."""
        hidden, state = self.lstm(self.embeddings[self.places[places], previous], state)
        logits = torch.baddbmm(self.biases[places], hidden, self.heads[places])
        return logits.masked_fill(self.absent[places], -1e9).log_softmax(dim=2), state


class PPOStrategy:
    """Trains a `Controller` by proximal policy optimisation (Schulman et al., 2017)."""

    def __init__(self, options: Sequence[int], seed: int) -> None:
        self.controller = Controller(options, seed)
        self.optimizer = torch.optim.Adam(self.controller.parameters(), _LEARNING_RATE)

    @torch.no_grad()
    def propose(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """(count, choices) integers."""
        choices, state = [np.zeros((1, count), np.int64)], None
        for place in range(len(self.controller.places)):
            previous = torch.from_numpy(choices[-1])
            logs, state = self.controller(previous, slice(place, place + 1), state)
            choices.append((logs.numpy() + rng.gumbel(size=logs.shape)).argmax(axis=2))
        return np.concatenate(choices[1:]).T

    @torch.enable_grad()
    def learn(self, choices: np.ndarray, rewards: np.ndarray) -> None:
        """Update the controller from a round. The rewards' offset and scale do not matter."""
        if rewards.min() == rewards.max():
            return
        advantages = torch.from_numpy((rewards - rewards.mean()) / rewards.std())
        made = torch.from_numpy(choices.T)
        previous = torch.cat([torch.zeros_like(made[:1]), made[:-1]])
        before = None
        for _ in range(_PASSES):
            logs, _ = self.controller(previous)
            taken = logs.gather(2, made[..., None])[..., 0]
            before = taken.detach() if before is None else before
            ratios = (taken - before).exp()
            clipped = ratios.clamp(1 - _CLIP, 1 + _CLIP)
            gain = torch.minimum(ratios * advantages, clipped * advantages).mean()
            entropy = -(logs.exp() * logs).sum(dim=2).mean()
            self.optimizer.zero_grad()
            (-gain - _ENTROPY_BONUS * entropy).backward()
            self.optimizer.step()


Strategy = PPOStrategy | RandomStrategy
STRATEGIES: dict[str, type[Strategy]] = {"ppo": PPOStrategy, "random": RandomStrategy}
