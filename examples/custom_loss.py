"""Add a term to PPO's loss, and read its value from the metrics."""

import jax
import jax.numpy as jnp

import purejaxppo as ppo


def penalize_large_actions(
    outputs: ppo.Outputs, batch: ppo.Batch, config: ppo.Config
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Keep the most likely action near the middle of its range, which is -1 to 1 here."""
    loss, extras = ppo.ppo_loss(outputs, batch, config)
    penalty = jnp.square(outputs.distribution.mode()).mean()
    return loss + 0.1 * penalty, extras | {"action_penalty": penalty}


config = ppo.preset("Pendulum-v1", total_timesteps=30_000, loss=penalize_large_actions)
penalties = ppo.train(jax.random.key(0), config).metrics.extras["action_penalty"]  # [updates]
print(f"mean squared action in the last update: {penalties[-1]:.3f}")
