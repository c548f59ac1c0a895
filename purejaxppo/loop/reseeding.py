"""Gives a copy of a training state its own random stream."""

import jax
import jax.numpy as jnp

from purejaxppo.algorithm.state import State
from purejaxppo.xla.prng import check_key


def reseed(state: State, rng: jax.Array) -> State:
    """Replace the seed from which `state` derives its actions, resets and shuffles.

    Two copies of a state would otherwise train identically. The weights, the optimiser, the update
    count and the episodes in progress are kept.

    Args:
        state: One run or a batch of runs, from `init` or `Result.state`.
        rng: One key. Each run of a batch gets a different seed from it.

    Returns:
        The state with its new seed.

    Raises:
        TypeError: If `state` is not a `State`, or `rng` is not a key.
        ValueError: If `rng` is an array of keys.
    """
    if not isinstance(state, State):
        raise TypeError(f"reseed needs a State, like result.state, not {type(state).__name__}")
    return state.replace(seed=jax.random.bits(check_key(rng), state.seed.shape, jnp.uint32))
