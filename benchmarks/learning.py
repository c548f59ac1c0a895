"""Checks that the default settings learn the classic control tasks.

    python benchmarks/learning.py [NAME ...]

Prints a Markdown table, and exits with 1 if a median is below its target.
"""

import sys
from typing import Any

import jax
import numpy as np
from common import print_header, print_row, select_names

import purejaxppo as ppo

SEED_COUNT = 4
WIDE = {"num_envs": 2048, "num_steps": 32, "num_minibatches": 16, "total_timesteps": 150 * 65_536}
# By name: the config's fields, and the minimum median return.
CHECKS: dict[str, tuple[dict[str, Any], float]] = {
    "cartpole": ({"env": "CartPole-v1"}, 495),
    "acrobot": ({"env": "Acrobot-v1"}, -90),
    "pendulum": ({"env": "Pendulum-v1"}, -175),
    "mountaincar": ({"env": "MountainCar-v0"}, -130),
    "mountaincar-continuous": ({"env": "MountainCarContinuous-v0"}, 90),
    "cartpole-wide": ({"env": "CartPole-v1", **WIDE}, 495),
    "pendulum-wide": ({"env": "Pendulum-v1", **WIDE}, -200),
}


def train_and_evaluate(seed: int, config: ppo.Config) -> float:
    train_key, evaluation_key = jax.random.split(jax.random.key(seed))
    policy = ppo.train(train_key, config).policy
    return float(ppo.evaluate(evaluation_key, policy, config).returns.mean())


def main(names: list[str]) -> int:
    names = select_names(names, CHECKS)
    ppo.tune_cpu()
    print_header("task", "environments", "steps", "median", "each seed", "target")
    missed = False
    for name in names:
        fields, target = CHECKS[name]
        config = ppo.Config(**fields)
        returns = [train_and_evaluate(seed, config) for seed in range(SEED_COUNT)]
        median, per_seed = np.median(returns), ", ".join(f"{value:.0f}" for value in returns)
        missed |= not median >= target
        steps = config.num_updates * config.rollout_size
        print_row(
            config.env, f"{config.num_envs:,}", f"{steps:,}", f"{median:.1f}", per_seed, target
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
