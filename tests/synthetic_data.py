"""Policies and observations that need no environment."""

import jax
import jax.numpy as jnp
import numpy as np

import purejaxppo as ppo
from purejaxppo.envs.specs import infer_input_specs
from purejaxppo.networks.architecture import Architecture

RNG = np.random.default_rng(0)
BOUNDS = (jnp.array([0.0, -1.0]), jnp.array([100.0, 1.0]))


def numbers(*shape):
    return RNG.normal(5, 3, shape).astype(np.float32)


def make_policy(obs, action, **fields):
    """A policy whose weights and statistics are all far from their first values."""
    config = ppo.Config("CartPole-v1", hidden_sizes=(8,), memory_size=4, **fields)
    inputs = infer_input_specs(jax.tree.map(lambda x: x[0], obs), None)
    architecture = Architecture.from_config(config, inputs, action)
    bounds = None if action.choices else BOUNDS
    policy = jax.jit(ppo.Policy.create, static_argnums=1)(
        jax.random.key(0), architecture, obs, 0.0, bounds
    )
    random = np.random.default_rng(2)
    params = jax.tree.map(lambda x: random.normal(0, 0.4, x.shape).astype(x.dtype), policy.params)
    stats = {name: old.replace(mean=old.mean + 5) for name, old in policy.obs_stats.items()}
    return policy.replace(params=params, obs_stats=stats)
