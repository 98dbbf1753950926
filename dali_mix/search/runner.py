"""The search's loop: propose a round of policies, reward each, and learn from them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple, SupportsFloat

import numpy as np
from tqdm.auto import tqdm

from dali_mix.core import checks, seeding
from dali_mix.methods.policy import Policy
from dali_mix.search.child import ChildModel
from dali_mix.search.journal import Record, open_journal
from dali_mix.search.space import Space
from dali_mix.search.strategies import STRATEGIES, Strategy

POLICY_FILE = "policy.json"


class Trial(NamedTuple):
    """A policy that was tried, and what it earned."""

    policy: Policy
    reward: float


@dataclass(frozen=True)
class Result:
    """What a search found.

    Args:
        policy: the sub-policies of the `keep` best trials, without trials that earned less than
            `baseline`. If all did, a policy that changes nothing.
        path: that policy's file.
        best: the trial with the highest reward.
        trials: all trials, in the order in which they ran.
        baseline: the reward without a policy, where it is known.
    """

    policy: Policy
    path: Path
    best: Trial
    trials: list[Trial]
    baseline: float | None = None


def _best_trials(trials: Iterable[Trial], keep: int) -> list[Trial]:
    """The best trials of different policies. Of equal rewards the earlier comes first."""
    top: dict[Policy, Trial] = {}
    for trial in sorted(trials, key=lambda trial: -trial.reward):
        top.setdefault(trial.policy, trial)
    return list(top.values())[:keep]


def _joined(top: list[Trial], baseline: float | None) -> Policy:
    kept = [trial for trial in top if baseline is None or trial.reward >= baseline]
    rows = [steps for trial in kept for steps in trial.policy.sub_policies]
    best = top[0].policy
    return Policy(rows or [[best.sub_policies[0][0]._replace(p=0)]], best.magnitudes)


def _describe(reward: object, settings: Mapping[str, Any] | None) -> dict[str, Any]:
    own = reward.settings if isinstance(reward, ChildModel) else {}
    if isinstance(reward, partial):  # other objects' reprs change from one process to the next
        given = [*enumerate(reward.args), *reward.keywords.items()]
        own = {str(k): v for k, v in given if isinstance(v, str | int | float)}
        reward = reward.func
    name = getattr(reward, "__name__", type(reward).__name__)
    if name == "<lambda>":
        code = reward.__code__  # type: ignore[attr-defined]
        constants = [value for value in code.co_consts if isinstance(value, str | int | float)]
        name = f"a lambda of {[*code.co_names, *constants]}"
    return {"reward": name} | {f"reward's {k}": v for k, v in {**own, **(settings or {})}.items()}


def _checked(reward: Any, number: int) -> float:
    scalar = reward.item() if getattr(reward, "ndim", None) == 0 else reward
    return checks.number(f"the reward of trial {number}", scalar)


def _proposals(
    strategy: Strategy, records: list[Record], round_size: int, seed: int
) -> Iterator[list[int]]:
    """The choices of each trial after `records`, which the caller extends with its result.

    The controller is never saved: after a resume it learns from the old rounds again.
    """
    for start in count(0, round_size):
        end = start + round_size
        if len(records) < end:
            proposed = strategy.propose(seeding.generator(seed, "search", start), round_size)
            yield from proposed[len(records) - start :].tolist()
        strategy.learn(*map(np.array, zip(*records[start:end], strict=True)))


def run(
    reward: Callable[[Policy], SupportsFloat],
    folder: str | os.PathLike[str],
    trials: int = 200,
    *,
    space: Space | None = None,
    strategy: Literal["ppo", "random"] = "ppo",
    round_size: int = 8,
    keep: int = 5,
    seed: int = 0,
    reward_settings: Mapping[str, Any] | None = None,
    baseline: float | None = None,
    progress: bool = True,
) -> Result:
    """Search for the policy of the highest reward, and write it to `folder`/policy.json.

    Each trial is saved as it ends. The same call resumes a search that was stopped, and a higher
    `trials` extends it. If the reward is deterministic, the result is that of an uninterrupted
    search. The folder holds versioned JSON, written atomically: search.json has the settings,
    trials/ has each trial's choices and reward, and policy.json has the result so far.

    These are errors, and leave the folder as it was: other settings or data than the folder's, a
    folder with other files, a damaged trial, and a second search in a folder that is in use. A
    reward that is not a finite number stops the search, and is not recorded.

    The controller is an LSTM of 100 units, which is rebuilt from the trials on resuming. After each
    round it takes four steps of PPO with Adam, at a rate of 0.004, with ratios clipped at 0.2 and
    an entropy bonus of 0.02. Rewards are standardised within a round, so their scale is free.

    Args:
        reward: a `ChildModel`, or any function from a `Policy` to a number.
        folder: new, empty, or that of a search with the same settings.
        trials: the number of policies to try, with those tried already.
        space: `Space()` by default.
        strategy: "ppo" for the RNN controller, or "random" for random search.
        round_size: trials between the controller's updates. The default suits hundreds of trials;
            raise it for thousands, so that the controller does not converge early.
        keep: how many of the best policies are joined into the result; the paper joins 5.
        reward_settings: JSON values that your reward depends on. Resuming with others is refused.
            Beyond these, a reward is recognised only by its name and a `partial`'s plain arguments.
        baseline: the reward without a policy. Trials that earn less stay out of the result.
            A `ChildModel` measures its own.
    """
    space = space or Space()
    if not callable(reward) or not isinstance(space, Space):
        raise ValueError(f"expected a reward function and a Space, got {reward!r} and {space!r}")
    checks.integer("trials", trials, 1, 10**6)
    checks.one_of("strategy", strategy, STRATEGIES)
    baseline = None if baseline is None else checks.number("baseline", baseline)
    settings = {
        "strategy": strategy,
        "round_size": checks.integer("round_size", round_size, 2, 4096),
        "keep": checks.integer("keep", keep, 1),
        "seed": checks.integer("seed", seed, 0),
        **asdict(space),
        **_describe(reward, reward_settings),
    }
    path = Path(folder) / POLICY_FILE
    with open_journal(Path(folder), settings) as journal:
        records = journal.read(space.options)
        if baseline is None and isinstance(reward, ChildModel):
            baseline = reward(None)
        made = [Trial(space.policy(choices), earned) for choices, earned in records]
        top = _best_trials(made, keep)
        proposals = _proposals(STRATEGIES[strategy](space.options, seed), records, round_size, seed)
        total = max(trials, len(made))
        with tqdm(None, "search", total, initial=len(made), disable=not progress) as bar:
            for number, choices in zip(range(len(made), total), proposals, strict=False):
                policy = space.policy(choices)
                earned = _checked(reward(policy), number)
                journal.add(number, choices, earned)
                records.append((choices, earned))
                made.append(Trial(policy, earned))
                before, top = top, _best_trials([*top, made[-1]], keep)
                if top != before:
                    _joined(top, baseline).save(path)
                bar.set_postfix_str(f"last {earned:.4g}, best {top[0].reward:.4g}", False)
                bar.update()
        policy = _joined(top, baseline)
        policy.save(path)
    return Result(policy, path, top[0], made, baseline)
