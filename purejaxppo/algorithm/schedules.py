"""Hyperparameters that change during a run."""

import jax
import jax.numpy as jnp

from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.epochs import Sequences
from purejaxppo.algorithm.state import State
from purejaxppo.config.pytree import FLOAT_FIELDS, Config, replace_unchecked
from purejaxppo.policy import Policy

# Keeps the adaptive KL coefficient from reaching 0 or infinity, which it could not leave.
KL_SCALE_LIMIT = 2.0**30


def apply_schedules(config: Config, state: State) -> Config:
    """Return the config of the next update: scheduled, annealed, with the adapted KL weight."""
    progress = jnp.minimum(state.update / config.num_updates, 1.0).astype(jnp.float32)
    values = {name: getattr(config, name) for name in FLOAT_FIELDS}
    for name, schedule in (config.schedules or {}).items():
        values[name] = values[name] * schedule(progress)
    for name in ("learning_rate", "critic_learning_rate"):
        if config.anneal_lr and values[name] is not None:
            values[name] = values[name] * (1 - progress)
    if config.kl_target is not None:
        values["kl_coef"] = state.kl_scale * (1.0 if config.kl_coef is None else values["kl_coef"])
    # With jax_enable_x64, a swept or scheduled value would promote every result to float64.
    return replace_unchecked(config, **jax.tree.map(jnp.float32, values))


def adapt_kl_scale(
    scale: jax.Array, policy: Policy, data: Sequences, context: Context
) -> jax.Array:
    """Double or halve the KL coefficient to approach `kl_target` (section 4 of the paper)."""
    if (target := context.config.kl_target) is None:
        return scale
    outputs, batch = data.apply_networks(policy, roles=["actor"])
    kl = batch.distribution.kl(outputs.distribution)
    kl = context.devices.average((kl if batch.weight is None else kl * batch.weight).mean())
    scale = jnp.where(kl > 1.5 * target, scale * 2, scale)
    scale = jnp.where(kl < target / 1.5, scale / 2, scale)
    return jnp.clip(scale, 1 / KL_SCALE_LIMIT, KL_SCALE_LIMIT)
