"""Two-player, zero-sum, turn-based games: one policy moves for both players.

A value is that of the player to move, and a reward is the first player's.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from purejaxppo.envs.base import PLAYER_KEY
from purejaxppo.support.trees import PyTree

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
