"""Train several seeds for each of several learning rates, as one compiled program."""

import jax
import jax.numpy as jnp

import purejaxppo as ppo

config = ppo.preset("CartPole-v1", total_timesteps=20_000)
keys = jax.random.split(jax.random.key(0), 3)
learning_rates = jnp.array([1e-5, 1e-3])


def score_run(key: jax.Array, learning_rate: jax.Array) -> jax.Array:
    training_key, evaluation_key = jax.random.split(key)
    policy = ppo.train(training_key, config.replace(learning_rate=learning_rate)).policy
    return ppo.evaluate(evaluation_key, policy, config, 16, deterministic=False).returns.mean()


score_seeds = jax.vmap(score_run, in_axes=(0, None))
scores = jax.jit(jax.vmap(score_seeds, in_axes=(None, 0)))(keys, learning_rates)  # [rates, seeds]
for learning_rate, row in zip(learning_rates, scores, strict=True):
    print(f"learning rate {learning_rate:.0e}: mean return {row.mean():.0f}")
