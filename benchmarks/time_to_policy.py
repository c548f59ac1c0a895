"""Seconds from a cold start to a target return, beside Rejax: importing, compiling and training.

    python benchmarks/time_to_policy.py [NAME ...]

Every run is a new process with no compilation cache, and the two trainers' runs are interleaved.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from typing import Any

from common import print_header, print_row, select_names

SEEDS = range(100, 105)  # tuning used 0
TARGETS = {"CartPole-v1": 475, "Pendulum-v1": -200, "Breakout-MinAtar": 25}

# Each trainer has the best settings that a short search found for it.
CARTPOLE = dict(total_timesteps=40_960, num_envs=16, num_steps=32, num_epochs=4, num_minibatches=2)
PENDULUM = dict(num_envs=32, num_steps=32, num_epochs=8, num_minibatches=4, activation="relu")
PENDULUM |= dict(gamma=0.96, gae_lambda=0.9)
BREAKOUT = dict(num_envs=64, num_steps=128, num_epochs=4, num_minibatches=8, activation="relu")
BREAKOUT |= dict(learning_rate=1.2e-3, gae_lambda=0.98, ent_coef=0.03)
REJAX = dict(normalize_observations=True, normalize_rewards=True, activation="tanh", ent_coef=0.0)
SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "CartPole-v1": {
        "purejaxppo": CARTPOLE | dict(learning_rate=5e-3, gae_lambda=0.92),
        "Rejax": REJAX | CARTPOLE | dict(learning_rate=6e-3),
    },
    "Pendulum-v1": {
        "purejaxppo": PENDULUM | dict(total_timesteps=61_440, learning_rate=2e-3, log_std_init=0),
        "Rejax": REJAX | PENDULUM | dict(total_timesteps=102_400, learning_rate=7e-4),
    },
    "Breakout-MinAtar": {
        "purejaxppo": BREAKOUT | dict(total_timesteps=3_072_000, num_devices=2),
        "Rejax": REJAX | BREAKOUT | dict(total_timesteps=3_072_000),
    },
}


def train_once(name: str, trainer: str, seed: int) -> None:
    """Print a line as soon as the policy is trained, then its return."""
    import jax
    import trainers

    import purejaxppo as ppo

    ppo.tune_cpu(num_devices=2)
    key, settings = jax.random.key(seed), SETTINGS[name][trainer]
    if trainer == "purejaxppo":
        config = ppo.Config(name, **settings)
        policy = jax.block_until_ready(ppo.train(key, config)).policy
        print("trained", flush=True)
        print(trainers.evaluate_purejaxppo(policy, config))
    else:
        agent = trainers.create_rejax_agent(name, **settings)
        state, _ = jax.block_until_ready(jax.jit(agent.train)(key))
        print("trained", flush=True)
        print(trainers.evaluate_rejax(agent, state))


def time_cold_start(name: str, trainer: str, seed: int) -> tuple[float, float]:
    """Return the seconds until the policy was trained, and its return."""
    command = [sys.executable, __file__, name, "--once", trainer, str(seed)]
    env = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        process.stdout.readline()
        return time.perf_counter() - start, float(process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--once", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        return train_once(options.names[0], options.once[0], int(options.once[1]))
    names = select_names(options.names, TARGETS)
    print_header("task", "trainer", "steps", "seconds", "median return", "seeds at the target")
    for name in names:
        runs = [
            {trainer: time_cold_start(name, trainer, seed) for trainer in SETTINGS[name]}
            for seed in SEEDS
        ]
        for trainer, settings in SETTINGS[name].items():
            seconds, returns = zip(*(run[trainer] for run in runs), strict=True)
            print_row(
                f"{name} to {TARGETS[name]}",
                trainer,
                f"{settings['total_timesteps']:,}",
                f"{statistics.median(seconds):.1f}",
                f"{statistics.median(returns):.1f}",
                f"{sum(value >= TARGETS[name] for value in returns)} of {len(returns)}",
            )


if __name__ == "__main__":
    main()
