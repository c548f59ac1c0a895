"""Uniformly random, legal actions."""

import math

import jax
import jax.numpy as jnp

from purejaxppo.envs import spaces
from purejaxppo.envs.specs import MASK_KEY
from purejaxppo.envs.task import Task
from purejaxppo.networks.heads import UNBOUNDED, create_categorical
from purejaxppo.support.trees import PyTree, flatten_with_names


def sample_random_actions(rng: jax.Array, task: Task, obs: PyTree) -> jax.Array:
    """Return an action [B, ...] for each observation [B, ...]."""
    spec, count = task.action_spec, len(jax.tree.leaves(obs)[0])
    shape = (count, *spec.shape)
    if spec.choices:
        logits = jnp.zeros((count, math.prod(spec.head_shape)))
        distribution = create_categorical(spec, logits, flatten_with_names(obs).get(MASK_KEY))
        return spec.add_starts(distribution.sample(rng).reshape(shape))
    bounds = spaces.get_bounds(task.env.action_space(task.params))
    # Uniform between the bounds, with -1 or 1 in place of one that is missing.
    low = jnp.where(jnp.abs(bounds[0]) < UNBOUNDED, bounds[0], -1)
    high = jnp.where(jnp.abs(bounds[1]) < UNBOUNDED, bounds[1], 1)
    return jnp.clip(low + (high - low) * jax.random.uniform(rng, shape), *bounds)
