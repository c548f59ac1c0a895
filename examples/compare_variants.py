"""Compare PPO with and without GAE's bootstrapping, on the same seeds."""

import jax

import purejaxppo as ppo

config = ppo.preset("CartPole-v1", total_timesteps=20_000)
variants = {"gae": {"gae_lambda": 0.9}, "monte carlo": {"gae_lambda": 1.0}}

sweep = ppo.sweep(jax.random.key(0), config, variants=variants, num_seeds=4)
print(sweep.table())
probability, low, high = sweep.compare_variants("gae", "monte carlo")
print(f"a run with GAE is better with probability {probability:.2f} ({low:.2f} to {high:.2f})")
