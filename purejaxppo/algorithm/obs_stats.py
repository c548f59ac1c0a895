"""The statistics by which a policy standardises each array of its observation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from purejaxppo.envs.task import Task
from purejaxppo.envs.world_state import WORLD_STATE_KEY
from purejaxppo.maths.normalize import Moments
from purejaxppo.support.trees import PyTree, flatten_with_names


def map_obs_stats(
    function: Callable[[Moments, jax.Array], Moments],
    stats: dict[str, Moments],
    obs: PyTree,
    task: Task,
) -> dict[str, Moments]:
    """Return `function(moments, samples)` for each array of `obs` [B, ...] that has statistics.

    Each of the A - 1 blocks of a default world state is the agents' own observations in another
    order, so all blocks get the statistics of those.
    """
    arrays = flatten_with_names(obs)

    def map_array(name: str, moments: Moments) -> Moments:
        source = name.removeprefix(f"{WORLD_STATE_KEY}/")
        if source == name or not task.env.has_default_world_state:
            return function(moments, arrays[name])
        samples = jax.lax.collapse(arrays[source][..., None], 1)
        block = jax.tree.map(lambda x: x[: samples.shape[1]] if x.ndim else x, moments)
        block, count = function(block, samples), task.env.agent_count - 1
        return jax.tree.map(lambda x: jnp.tile(x, count) if x.ndim else x, block)

    return {name: map_array(name, moments) for name, moments in stats.items()}
