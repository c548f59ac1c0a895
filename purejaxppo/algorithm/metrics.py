"""What a run reports.

Sums and counts are stored, and divided when read: a mean over no episodes is NaN, and a NaN made
inside the program would trip `jax_debug_nans`.
"""

import itertools
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.maths.advantages import accumulate_in_episodes, split_at_last_end
from purejaxppo.maths.counting import Count
from purejaxppo.support.trees import PyTree, Struct, is_traced

METRIC_NAMES = (
    *("timesteps", "episodes", "episode_return", "episode_length"),
    *("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction"),
    *("explained_variance", "grad_norm", "learning_rate", "kl_coef"),
)
AGENT_RETURN_PREFIX = "agent_return/"


def format_agent_return_name(agent: int) -> str:
    """The key of one agent's return in `info_sums` and `extras`."""
    return f"{AGENT_RETURN_PREFIX}{agent}"


def _divide(total: jax.Array, count: jax.Array) -> np.ndarray:
    """`total / count`, or NaN where `count` is 0; in NumPy outside a trace."""
    xp: ModuleType = jnp if is_traced(total, count) else np
    total, count = xp.asarray(total), xp.asarray(count).astype(xp.float32)
    return xp.where(count > 0, total / xp.where(count > 0, count, 1), xp.nan)


def _list_agent_return_names(info_sums: Mapping[str, jax.Array]) -> list[str]:
    names = map(format_agent_return_name, itertools.count())
    return list(itertools.takewhile(info_sums.__contains__, names))


def _divide_info(info_sums: Mapping[str, jax.Array], count: jax.Array) -> dict[str, np.ndarray]:
    """The agents' returns come last and in numerical order, which JAX's sorted keys are not."""
    agent_names = dict.fromkeys(_list_agent_return_names(info_sums))
    names = [*(name for name in info_sums if name not in agent_names), *agent_names]
    return {name: _divide(info_sums[name], count) for name in names}


def _divide_agent_returns(
    info_sums: Mapping[str, jax.Array], return_sum: jax.Array, count: jax.Array
) -> np.ndarray:
    totals = [info_sums[name] for name in _list_agent_return_names(info_sums)] or [return_sum]
    xp: ModuleType = jnp if is_traced(totals, count) else np
    return xp.stack([_divide(total, count) for total in totals], -1)


class Metrics(Struct):
    """One row for each update: every array and property is [updates]."""

    step_count: Count
    episodes: jax.Array  # that ended in this update's rollout
    return_sum: jax.Array
    length_sum: jax.Array
    info_sums: dict[str, jax.Array]  # of `log_info`, and with several agents of each one's return
    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    approx_kl: jax.Array
    clip_fraction: jax.Array
    grad_norm: jax.Array  # of all networks together, before clipping
    learning_rate: jax.Array
    kl_coef: jax.Array
    advantage_variance: jax.Array
    target_variance: jax.Array
    hook_metrics: dict[str, jax.Array]  # by the loss and the reward model

    @property
    def timesteps(self) -> np.ndarray:
        """Environment steps taken by the end of each update."""
        return self.step_count.value

    @property
    def episode_return(self) -> np.ndarray:
        """The mean raw return of the episodes that ended; NaN if none did."""
        return _divide(self.return_sum, self.episodes)

    @property
    def agent_returns(self) -> np.ndarray:
        """`episode_return` for each agent [updates, A]; A is 1 without an agent axis."""
        return _divide_agent_returns(self.info_sums, self.return_sum, self.episodes)

    @property
    def episode_length(self) -> np.ndarray:
        return _divide(self.length_sum, self.episodes)

    @property
    def explained_variance(self) -> np.ndarray:
        """The fraction of the value targets' variance that the critic predicted."""
        return 1 - _divide(self.advantage_variance, self.target_variance)

    @property
    def extras(self) -> dict[str, np.ndarray]:
        """Episode means of `log_info` entries and agents' returns, and the hooks' own metrics."""
        means = _divide_info(self.info_sums, self.episodes)
        return means | cast(dict[str, np.ndarray], self.hook_metrics)

    def columns(self) -> dict[str, np.ndarray]:
        """Every metric by name, for a table. An extra named like a metric is "extras/name"."""
        extras = {f"extras/{n}" if n in METRIC_NAMES else n: x for n, x in self.extras.items()}
        return {name: getattr(self, name) for name in METRIC_NAMES} | extras


class Evaluation(Struct):
    """Whole episodes: every array and property is [episodes]."""

    return_sums: jax.Array
    lengths: jax.Array
    info_sums: dict[str, jax.Array]
    finished: jax.Array

    @property
    def returns(self) -> np.ndarray:
        """Raw, undiscounted returns; NaN for an episode that did not finish."""
        return _divide(self.return_sums, self.finished)

    @property
    def agent_returns(self) -> np.ndarray:
        """`returns` for each agent [episodes, A]; A is 1 without an agent axis."""
        return _divide_agent_returns(self.info_sums, self.return_sums, self.finished)

    @property
    def extras(self) -> dict[str, np.ndarray]:
        """The `log_info` entries of each episode, and with several agents each one's return."""
        return _divide_info(self.info_sums, self.finished)


class EvaluationCurve(Evaluation):
    """The evaluations made during training, as [num_evals, episodes]."""

    step_count: Count

    @property
    def timesteps(self) -> np.ndarray:
        """The step count at each evaluation [num_evals]; 0 for future ones."""
        return self.step_count.value


def sum_episodes(
    initial: jax.Array,
    reward: jax.Array,
    info: dict[str, jax.Array],
    done: jax.Array,
    active: jax.Array | None,
    log_info: Mapping[str, str],
) -> tuple[jax.Array, dict[str, PyTree]]:
    """Add steps [T, N] to `episode_sums` [N, K]; also return the metrics of ended episodes."""
    terms = jnp.stack([reward, jnp.ones_like(reward), *(info[name] for name in sorted(log_info))])
    if active is not None:  # a first step that only resets abandons the episode in progress
        initial, terms, done = initial * active[0, :, None], terms * active, done & active
    ended, unfinished = split_at_last_end(initial.T, terms, done)
    info_sums = {}
    for row, (name, reduction) in enumerate(sorted(log_info.items()), start=2):
        final = terms[row]
        if reduction == "mean":  # the only one that needs each episode's own total
            total = accumulate_in_episodes(initial[:, row], terms[row], done)[1]
            final = total / jnp.maximum(accumulate_in_episodes(initial[:, 1], terms[1], done)[1], 1)
        info_sums[name] = ended[row] if reduction == "sum" else jnp.where(done, final, 0.0).sum()
    metrics = {"return_sum": ended[0], "length_sum": ended[1], "info_sums": info_sums}
    return unfinished.T, metrics | {"episodes": done.sum(dtype=jnp.int32)}


def reduce_extras(hook_name: str, extras: object) -> dict[str, jax.Array]:
    """Turn a hook's extras into float32 scalars; an array is reported by its mean."""
    if not isinstance(extras, dict):
        raise TypeError(f"the extras of {hook_name} must be a dict, not {type(extras).__name__}")
    return {name: jnp.mean(jnp.asarray(value, jnp.float32)) for name, value in extras.items()}


def join_hook_metrics(
    log_info: Collection[str], loss: dict[str, jax.Array], reward_model: dict[str, jax.Array]
) -> dict[str, jax.Array]:
    names = [*log_info, *loss, *reward_model]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise ValueError(
            f"{duplicates[0]!r} is reported by more than one of log_info, the loss and the reward "
            "model; rename one"
        )
    return loss | reward_model
