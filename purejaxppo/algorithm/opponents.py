"""Self-play against a pool of past policies, of which each game draws one and keeps it.

An environment's opponent is an index into the pool. The pool's length is the index of the retired
opponent: the last one to leave the pool, which only finishes its games.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.algorithm.autoreset import AutoResetStrategy
from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.state import PoolHistory, State
from purejaxppo.envs.base import PLAYER_KEY
from purejaxppo.envs.task import Episode
from purejaxppo.policy import Policy
from purejaxppo.support.trees import PyTree, flatten_with_names, format_leaf_path, select_tree
from purejaxppo.xla.prng import fold_in

OPPONENT_STREAM = 3  # after the rollout's other keys


def get_opponent_players(num_envs: int) -> np.ndarray:
    """The opponent's player in each environment [N]; 2 and 3 mean that there is no opponent."""
    return np.arange(num_envs, dtype=np.int32) % 4


def find_opponent_turns(obs: PyTree) -> jax.Array:
    """Flag the observations [..., N] on which an opponent moves."""
    player = obs[PLAYER_KEY]
    return player == get_opponent_players(player.shape[-1])


def count_opponents(state: State) -> int:
    return max(map(len, jax.tree.leaves(state.opponents)), default=0)


def add_pool(state: State, count: int) -> State:
    """Give a new `state` a pool of `count` copies of its actor, unless `count` is 0."""
    if not count:
        return state
    actor, indices = _get_actor(state.policy), jnp.zeros_like(state.workers.episode_start, "int32")
    return state.replace(
        opponents=jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), actor),
        pool_history=PoolHistory(actor, jnp.int32(0), jnp.int32(0)),
        workers=state.workers.replace(opponent_index=indices),
    )


class Opponents(NamedTuple):
    """The opponents of one rollout."""

    state: State
    # [1 + T, N]: at the first step, and then for the game that follows if a step ends one
    indices: jax.Array

    @classmethod
    def draw(cls, rng: jax.Array, state: State, num_steps: int) -> "Opponents":
        is_new_game, key = state.workers.episode_start, fold_in(rng, OPPONENT_STREAM)
        shape = (1 + num_steps, len(is_new_game))
        indices = jax.random.randint(key, shape, 0, count_opponents(state), jnp.int32)
        assert state.workers.opponent_index is not None
        first = jnp.where(is_new_game, indices[0], state.workers.opponent_index)
        return cls(state, indices.at[0].set(first))

    def extend_autoreset(self, inner: AutoResetStrategy) -> AutoResetStrategy:
        """Make a reset also change the opponent. The carry becomes (inner's, indices [N])."""

        def reset(carry: PyTree, draws: PyTree, episode: Episode, done: jax.Array) -> PyTree:
            pool, episode = inner.reset(carry[0], draws[0], episode, done)
            return (pool, jnp.where(done, draws[1], carry[1])), episode

        draws, carry = (inner.draws, self.indices[1:]), (inner.pool, self.indices[0])
        return AutoResetStrategy(reset, draws, carry)

    def get_final_indices(self, done: jax.Array) -> jax.Array:
        """Return the opponents [N] after the steps whose flags are `done` [T, N]."""
        last_draw = jnp.where(done, jnp.arange(1, len(done) + 1)[:, None], 0).max(0, keepdims=True)
        return jnp.take_along_axis(self.indices, last_draw, 0)[0]

    def insert_moves(
        self, indices: jax.Array, obs: PyTree, noise: jax.Array, sample: jax.Array
    ) -> jax.Array:
        """Replace the learner's `sample` [N, ...] where it is the turn of opponent `indices`."""
        envs = np.flatnonzero(get_opponent_players(len(indices)) < 2).astype(np.int32)
        groups, positions = _group_equal_values(indices[envs], count_opponents(self.state) + 1)
        rows = jnp.asarray(envs)[groups]
        inputs = jax.tree.map(lambda x: x[rows], (obs, noise))
        moves = jax.vmap(self._sample_moves)(indices[rows[:, 0]], *inputs)[positions]
        return select_tree(find_opponent_turns(obs), sample.at[envs].set(moves), sample)

    def _sample_moves(self, index: jax.Array, obs: PyTree, noise: jax.Array) -> jax.Array:
        state = self.state
        assert state.pool_history is not None
        retired, count = flatten_with_names(state.pool_history.retired), count_opponents(state)

        def get_member(path: jax.tree_util.KeyPath, pool: jax.Array) -> jax.Array:
            member = jnp.take(pool, index, 0, mode="clip")
            return jnp.where(index == count, retired[format_leaf_path(path)], member)

        params, obs_stats = jax.tree.map_with_path(get_member, state.opponents)
        policy = state.policy.replace(params={"actor": params}, obs_stats=obs_stats)
        features, _ = policy.compute_features("actor", obs, {}, jnp.zeros((1, len(noise)), bool))
        return policy.create_distribution(policy.apply_actor_head(features), obs).sample_from(noise)


def add_opponent_if_due(state: State, context: Context) -> State:
    """After `opponent_interval` updates, the policy replaces the oldest opponent, which retires.

    That waits for as long as the previously retired opponent still has a game in progress.
    """
    if (history := state.pool_history) is None:
        return state
    config, workers = context.config, state.workers
    indices, retired_index = workers.opponent_index, config.num_opponents
    assert indices is not None
    is_playing = (get_opponent_players(len(indices)) < 2) & ~workers.episode_start
    retired_games = context.devices.sum((is_playing & (indices == retired_index)).sum())
    is_due = (state.update - history.last_update >= config.opponent_interval) & (retired_games == 0)
    oldest_index = (history.snapshot_count + 1) % config.num_opponents
    oldest = jax.tree.map(lambda x: x[oldest_index], state.opponents)
    newest = select_tree(is_due, _get_actor(state.policy), oldest)
    indices = jnp.where(is_due & (indices == oldest_index), retired_index, indices)
    return state.replace(
        opponents=jax.tree.map(lambda xs, x: xs.at[oldest_index].set(x), state.opponents, newest),
        pool_history=select_tree(
            is_due, PoolHistory(oldest, history.snapshot_count + 1, state.update), history
        ),
        workers=workers.replace(opponent_index=indices),
    )


def _group_equal_values(
    values: jax.Array, max_distinct: int
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Arrange the indices of `values` [B] in groups [G, S] that each have one value.

    G * S is at most about 2 B, so a step costs no more for a larger pool than one batch of N rows.
    Groups are padded with index 0. Also returns each element's (group, column).
    """
    count = len(values)
    size = math.ceil(count / max_distinct)
    order = jnp.argsort(values).astype(jnp.int32)
    ordered, ranks = values[order], jnp.arange(count, dtype=jnp.int32)
    first_ranks = jax.lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1), ranks, 0))
    columns = (ranks - first_ranks) % size
    group_indices = jnp.cumsum(columns == 0, dtype=jnp.int32) - 1
    groups = jnp.zeros((min(count, count // size + max_distinct), size), jnp.int32)
    inverse = ranks.at[order].set(ranks)
    return groups.at[group_indices, columns].set(order), (group_indices[inverse], columns[inverse])


def _get_actor(policy: Policy) -> PyTree:
    return policy.params["actor"], policy.obs_stats
