"""Resets each environment whose episode has ended."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.envs.task import Episode, Task
from purejaxppo.support.trees import PyTree, create_zeros, run_if, select_tree, split_axis
from purejaxppo.xla.prng import fold_in, split

# An episode with up to this many values in its state and observation is reset before the loop.
MAX_PREDRAWN_SIZE = 64


def _keep_episode(pool: None, draws: None, episode: Episode, done: jax.Array) -> PyTree:
    return None, episode


class AutoResetStrategy(NamedTuple):
    """The default is for an environment that resets itself."""

    reset: Callable[[PyTree, PyTree, Episode, jax.Array], tuple[PyTree, Episode]] = _keep_episode
    """From (pool, one step's draws, episode [N], done [N]) to the next pool and episode."""
    draws: PyTree = None  # [T, N, ...]
    pool: PyTree = None  # carried from step to step


type PoolFactory = Callable[[Task, jax.Array, Episode, int], AutoResetStrategy]


class _Pool(NamedTuple):
    episodes: Episode  # [size]
    used_count: jax.Array
    refill_count: jax.Array


def select_autoreset(
    task: Task, rng: jax.Array, episode: Episode, shape: tuple[int, int], create_pool: PoolFactory
) -> AutoResetStrategy:
    """Choose the cheapest strategy for a rollout of `shape` (T, N) from `episode` [N]."""
    if task.resets_itself:
        return AutoResetStrategy()
    if task.env.costly_reset:
        return create_pool(task, rng, episode, shape[1])
    start_all = jax.vmap(task.start)
    is_small = sum(leaf.size for leaf in jax.tree.leaves(episode)) <= MAX_PREDRAWN_SIZE * shape[1]

    def reset(pool: None, draws: PyTree, episode: Episode, done: jax.Array) -> tuple[None, Episode]:
        initial = draws if is_small else start_all(draws)
        return None, select_tree(done, initial, episode)

    keys = split(rng, math.prod(shape))
    return AutoResetStrategy(reset, split_axis(start_all(keys) if is_small else keys, shape))


def create_refilled_pool(
    task: Task, rng: jax.Array, episode: Episode, num_envs: int
) -> AutoResetStrategy:
    """All environments take initial states from a small pool, refilled so that none repeats."""
    size = math.ceil(num_envs / task.env.pool_share)

    def refill_pool(pool: _Pool) -> _Pool:
        keys = split(fold_in(rng, pool.refill_count), size)
        return _Pool(jax.vmap(task.start)(keys), jnp.int32(0), pool.refill_count + 1)

    def assign_episodes(carry: tuple[_Pool, Episode, jax.Array]) -> PyTree:
        pool, episode, is_pending = carry
        # Under vmap this also runs for runs with no pending reset, which must not refill.
        pool = run_if((pool.used_count == size) & is_pending.any(), refill_pool, pool)
        pool_index = pool.used_count + jnp.cumsum(is_pending) - 1
        is_assigned = is_pending & (pool_index < size)
        initial = jax.tree.map(lambda x: x[jnp.clip(pool_index, 0, size - 1)], pool.episodes)
        pool = pool._replace(used_count=pool.used_count + is_assigned.sum(dtype=jnp.int32))
        return pool, select_tree(is_assigned, initial, episode), is_pending & ~is_assigned

    def reset(pool: _Pool, draws: None, episode: Episode, done: jax.Array) -> tuple[_Pool, Episode]:
        carry = (pool, episode, done)
        return jax.lax.while_loop(lambda carry: carry[2].any(), assign_episodes, carry)[:2]

    placeholders = create_zeros(jax.tree.map(lambda x: x[0], episode), size)
    return AutoResetStrategy(reset, pool=_Pool(placeholders, jnp.int32(size), jnp.int32(0)))
