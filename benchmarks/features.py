"""How well memory, the CNN, GAIL, the reference penalty and other heads learn.

python benchmarks/features.py [memory] [cnn] [gail] [reference] [heads]
"""

import jax
import numpy as np
from common import run_sections

import purejaxppo as ppo

KEY = jax.random.key(0)
EVALUATION_KEY = jax.random.key(1000)
BREAKOUT = ppo.Config(
    "Breakout-MinAtar",
    total_timesteps=1_000_000,
    num_envs=64,
    activation="relu",
    learning_rate=2.5e-3,
    ent_coef=0.01,
)


def compute_mean_return(policy: ppo.Policy, config: ppo.Config, episode_count: int = 128) -> float:
    return float(ppo.evaluate(EVALUATION_KEY, policy, config, episode_count).returns.mean())


def train_seeds(config: ppo.Config, seed_count: int) -> list[ppo.Result]:
    return [ppo.train(jax.random.key(seed), config) for seed in range(seed_count)]


def print_values(label: str, values: list[float], digits: int = 1) -> None:
    print(f"{label:44}", *(f"{value:9.{digits}f}" for value in values), flush=True)


def measure_memory() -> None:
    """MemoryChain-bsuite, 100k steps: mean return of 1,024 episodes, for each seed."""
    for cell in ("gru", "lstm", None):
        config = ppo.Config(
            "MemoryChain-bsuite",
            total_timesteps=100_000,
            num_envs=64,
            num_steps=16,
            num_minibatches=4,
            learning_rate=2e-3,
            memory=cell,
            memory_size=32,
        )
        print_values(
            str(cell),
            [compute_mean_return(run.policy, config, 1024) for run in train_seeds(config, 3)],
            2,
        )


def measure_cnn() -> None:
    """Breakout-MinAtar, 1M steps: mean training return in each quarter of the run."""
    for network in ("mlp", "cnn"):
        config = BREAKOUT.replace(actor=network, critic=network)
        for seed, result in enumerate(train_seeds(config, 2)):
            returns = result.metrics.episode_return
            print_values(
                f"{network}, seed {seed}", [np.nanmean(x) for x in np.array_split(returns, 4)]
            )


def measure_gail() -> None:
    """GAIL from 10 episodes, 200k steps: mean return of 128 episodes, for each seed."""
    for env in ("CartPole-v1", "Acrobot-v1"):
        config = ppo.Config(env, total_timesteps=200_000, learning_rate=1e-3)
        expert = ppo.train(EVALUATION_KEY, config).policy
        print_values(f"{env}, the expert", [compute_mean_return(expert, config)])
        demonstrations = ppo.demonstrate(KEY, expert, config, 10)
        for bias in (1.0, 0.0, -1.0):
            gail_config = config.replace(reward_model=ppo.GAIL(demonstrations, survival_bias=bias))
            scores = [
                compute_mean_return(run.policy, config) for run in train_seeds(gail_config, 3)
            ]
            print_values(f"{env}, survival_bias {bias}", scores)


def measure_reference_penalty() -> None:
    """CartPole-v1, 100k steps, with an untrained reference: the last KL and return."""
    config = ppo.Config("CartPole-v1", total_timesteps=100_000, learning_rate=1e-3)
    untrained = ppo.init(KEY, config).policy
    for coef in (0.0, 0.1, 1.0, 10.0):
        results = train_seeds(config.replace(reference_policy=untrained, reference_kl_coef=coef), 3)
        print_values(f"{coef}: KL", [run.metrics.extras["reference_kl"][-1] for run in results], 5)
        print_values(f"{coef}: return", [run.metrics.episode_return[-1] for run in results])


def measure_heads() -> None:
    """Pendulum-v1 with otherwise default settings: mean return of 128 episodes, for each seed."""
    options = {"distribution": ("beta", "state_dependent_gaussian"), "value_head": ("hl_gauss",)}
    for field, names in options.items():
        for name in names:
            config = ppo.Config("Pendulum-v1", **{field: name})
            runs = jax.vmap(ppo.train, in_axes=(0, None))(jax.random.split(KEY, 5), config)
            print_values(name, [compute_mean_return(run.policy, config) for run in runs])


if __name__ == "__main__":
    run_sections(
        {
            "memory": measure_memory,
            "cnn": measure_cnn,
            "gail": measure_gail,
            "reference": measure_reference_penalty,
            "heads": measure_heads,
        }
    )
