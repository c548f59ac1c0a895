"""Steps per second on Gymnasium's environments, beside Stable-Baselines3 on the same work.

pip install -e '.[gymnasium]' stable-baselines3
python benchmarks/host_envs.py [NAME ...]

Both step the same Python environments one after another, with two 64-64 tanh networks and no
normalisers. Each has its own process, in which a first call warms up and compiles.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from common import print_header, print_row, select_names

NAMES = ("CartPole-v1", "Acrobot-v1", "HalfCheetah-v5")
REPEATS = 3


class Sizes(NamedTuple):
    num_envs: int
    num_steps: int
    num_epochs: int
    num_minibatches: int
    update_count: int  # in one timed call

    @property
    def steps(self) -> int:
        return self.num_envs * self.num_steps * self.update_count


SETTINGS = {"SB3's defaults": Sizes(1, 2048, 10, 32, 2), "our defaults": Sizes(16, 128, 4, 8, 6)}


def create_purejaxppo(name: str, sizes: Sizes) -> Callable[[], object]:
    import jax

    import purejaxppo as ppo

    fields = sizes._asdict()
    count = fields.pop("update_count")
    disabled = dict.fromkeys(["normalize_obs", "normalize_reward", "anneal_lr"], False)
    config = ppo.Config(f"gymnasium/{name}", **fields, **disabled)
    state = ppo.init(jax.random.key(0), config)

    def train() -> None:
        nonlocal state
        state = jax.block_until_ready(ppo.advance(state, config, count).state)

    return train


def create_sb3(name: str, sizes: Sizes) -> Callable[[], object]:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)  # faster than two for these networks
    model = PPO(
        "MlpPolicy",
        make_vec_env(name, sizes.num_envs, seed=0),
        n_steps=sizes.num_steps,
        batch_size=sizes.num_envs * sizes.num_steps // sizes.num_minibatches,
        n_epochs=sizes.num_epochs,
        device="cpu",
        seed=0,
    )
    return functools.partial(model.learn, sizes.steps, reset_num_timesteps=False)


def create_env_alone(name: str, sizes: Sizes) -> Callable[[], object]:
    """The environments with actions that were drawn beforehand, which bounds both trainers."""
    import gymnasium

    env = gymnasium.make_vec(name, sizes.num_envs, "sync", disable_env_checker=True)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(sizes.steps // sizes.num_envs)]
    return lambda: [env.step(action)[1] for action in actions]


TRAINERS = {"purejaxppo": create_purejaxppo, "sb3": create_sb3, "no trainer": create_env_alone}


def measure_rate(trainer: str, name: str, sizes: Sizes) -> float:
    train, seconds = TRAINERS[trainer](name, sizes), []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        train()
        seconds.append(time.perf_counter() - start)
    return sizes.steps / statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--trainer", choices=TRAINERS, help="time only this one, in this process")
    options = parser.parse_args()
    if options.trainer:
        rates = [measure_rate(options.trainer, options.names[0], x) for x in SETTINGS.values()]
        return print(json.dumps(rates))
    print_header("task", "sizes", *TRAINERS, "ratio")
    for name in select_names(options.names, NAMES):
        commands = ([sys.executable, __file__, name, "--trainer", trainer] for trainer in TRAINERS)
        rates = (json.loads(subprocess.check_output(command)) for command in commands)
        for setting, *row in zip(SETTINGS, *rates, strict=True):
            print_row(name, setting, *(f"{rate:,.0f}" for rate in row), f"{row[0] / row[1]:.1f}")


if __name__ == "__main__":
    main()
