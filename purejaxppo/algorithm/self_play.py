"""Two-player, zero-sum, turn-based games: one policy moves for both players, or meets past ones.

A value is that of the player to move, and a reward is the first player's.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.algorithm.state import State
from purejaxppo.config.pytree import Config
from purejaxppo.envs.base import PLAYER_KEY
from purejaxppo.policy import Policy
from purejaxppo.support.trees import PyTree, select_tree
from purejaxppo.xla.prng import fold_in

OPPONENT_STREAM = 3  # after the rollout's other keys

type Estimator = Callable[..., tuple[jax.Array, jax.Array]]
"""`gae`, as a function of its five arrays."""


def alternate_signs(estimate: Estimator, obs: PyTree, next_obs: PyTree) -> Estimator:
    """Estimate for the first player, and give each step's results [T, N] to whoever moved."""
    sign, next_sign = (jnp.where(x[PLAYER_KEY] == 0, 1, -1) for x in (obs, next_obs))

    def estimate_for_mover(
        reward: jax.Array, value: jax.Array, next_value: jax.Array, *flags: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        advantage, target = estimate(reward, sign * value, next_sign * next_value, *flags)
        return sign * advantage, sign * target

    return estimate_for_mover


def find_opponent_turns(obs: PyTree) -> jax.Array:
    """Flag [..., N] the opponent's turns: of four environments it starts one and follows in one."""
    player = obs[PLAYER_KEY]
    return player == np.arange(player.shape[-1], dtype=np.int32) % 4


def insert_opponent_moves(
    opponent: Policy, obs: PyTree, noise: jax.Array, sample: jax.Array
) -> jax.Array:
    """Replace the learner's `sample` [N, ...] where it is the opponent's turn."""
    features, _ = opponent.compute_features("actor", obs, {}, jnp.zeros((1, len(sample)), bool))
    distribution = opponent.create_distribution(opponent.apply_actor_head(features), obs)
    return select_tree(find_opponent_turns(obs), distribution.sample_from(noise), sample)


def create_opponents(policy: Policy, count: int) -> PyTree:
    """Return a pool of `count` copies of the actor; None for 0."""
    if not count:
        return None
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), _get_actor(policy))


def count_opponents(state: State) -> int:
    return max(map(len, jax.tree.leaves(state.opponents)), default=0)


def draw_opponent(rng: jax.Array, state: State) -> Policy:
    """Return the policy, with the actor of a uniformly drawn member of the pool."""
    index = jax.random.randint(fold_in(rng, OPPONENT_STREAM), (), 0, count_opponents(state))
    params, obs_stats = jax.tree.map(lambda x: x[index], state.opponents)
    return state.policy.replace(params={"actor": params}, obs_stats=obs_stats)


def add_opponent_if_due(state: State, config: Config) -> State:
    """Every `opponent_interval` updates, the policy replaces the oldest opponent."""
    if state.opponents is None:
        return state
    generation, remainder = jnp.divmod(state.update, config.opponent_interval)
    index = jnp.where(remainder == 0, generation % config.num_opponents, config.num_opponents)

    def write_row(rows: jax.Array, row: jax.Array) -> jax.Array:
        return rows.at[index].set(row, mode="drop")

    return state.replace(
        opponents=jax.tree.map(write_row, state.opponents, _get_actor(state.policy))
    )


def _get_actor(policy: Policy) -> PyTree:
    return policy.params["actor"], policy.obs_stats
