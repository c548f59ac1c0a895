"""Sums along time: generalised advantage estimation and per-episode running totals."""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

type TimeScan = Callable[..., tuple[jax.Array, jax.Array]]
"""`(step, initial, inputs, reverse=False)`: `lax.scan` of an elementwise step over time."""

# A step of these scans is so little work that the loop around it would cost the most.
scan_time: TimeScan = functools.partial(jax.lax.scan, unroll=8)


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
    gae_lambda: ArrayLike,
    *,
    scan: TimeScan = scan_time,
) -> tuple[jax.Array, jax.Array]:
    """Compute generalised advantage estimates (Schulman et al., 2016).

    Args:
        rewards: Rewards [T, ...]; the next four arrays have the same shape.
        values: Values of each step's observation.
        next_values: Values of its successor; at a time limit, of the final observation.
        terminated: Whether the step reached a terminal state. This overrides `truncated`.
        truncated: Whether the step reached a time limit.
        gamma: Discount factor.
        gae_lambda: 0 gives TD(0) advantages, 1 Monte Carlo ones.
        scan: Implementation of the loop over time.

    Returns:
        The advantages and the value targets, both [T, ...].
    """
    rewards, values, next_values = map(jnp.asarray, (rewards, values, next_values))
    terminated, truncated = jnp.asarray(terminated, bool), jnp.asarray(truncated, bool)
    chex.assert_equal_shape([rewards, values, next_values, terminated, truncated])
    deltas = rewards + gamma * jnp.where(terminated, 0.0, next_values) - values

    def step(later: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        delta, done = now
        advantage = delta + gamma * gae_lambda * jnp.where(done, 0.0, later)
        return advantage, advantage

    steps = (deltas, terminated | truncated)
    _, advantages = scan(step, jnp.zeros_like(deltas[0]), steps, reverse=True)
    return advantages, values + advantages


def accumulate_in_episodes(
    start: jax.Array,
    terms: jax.Array,
    done: jax.Array,
    discount: ArrayLike = 1.0,
    scan: TimeScan = scan_time,
) -> tuple[jax.Array, jax.Array]:
    """Accumulate `total = discount * total + term` within each episode.

    `terms` is [T, ...] and `done` broadcasts against it. Returns the total to start the next
    rollout from [...], and the total at every step [T, ...].
    """

    def step(total: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        term, ended = now
        total = discount * total + term
        return jnp.where(ended, 0.0, total), total

    return scan(step, start, (terms, done))


def split_at_last_end(
    start: jax.Array, terms: jax.Array, done: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Sum K kinds of `terms` [K, T, N] on top of `start` [K, N], with no loop over time.

    Returns the total over all episodes that ended [K], and that of each unfinished one [K, N].
    """
    times = jnp.arange(len(done))[:, None]
    last_end = jnp.where(done, times, -1).max(0)
    ended = jnp.where(times <= last_end, terms, 0.0).sum(1) + jnp.where(last_end < 0, 0.0, start)
    unfinished = jnp.where(times > last_end, terms, 0.0).sum(1) + jnp.where(
        last_end < 0, start, 0.0
    )
    return ended.sum(1), unfinished
