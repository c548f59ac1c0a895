"""Trains the gymnax presets on held-out seeds; prints their scores and draws curves.

    python benchmarks/presets.py [NAME ...] [--scale gpu] [--num-seeds 5] [--out runs/presets]

The runs are kept in `--out`, so the command resumes. With no names and the CPU's presets, it
redraws docs/curves/.
It exits with 1 if a median is below its target, or not significantly above a random policy's.
"""

import argparse
import math
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from common import evaluate_random_policy, print_header, print_row, select_names

import purejaxppo as ppo
from purejaxppo.envs.gpu_presets import GPU_PRESETS
from purejaxppo.envs.gymnax_presets import GYMNAX_PRESETS

SEED, SEED_COUNT, EPISODE_COUNT = 2027, 5, 128  # tuning used jax.random.key(0)
MIN_STANDARD_ERRORS = 3  # standard errors of a random policy's mean over EPISODE_COUNT
CURVE_DIRECTORY = Path(__file__).parents[1] / "docs" / "curves"
MAIN_TARGETS = {
    "CartPole-v1": 500,
    "Acrobot-v1": -70,
    "MountainCar-v0": -104,
    "Pendulum-v1": -155,
    "MountainCarContinuous-v0": 94,
    "Asterix-MinAtar": 30,
    "Breakout-MinAtar": 90,
    "Freeway-MinAtar": 63,
    "SpaceInvaders-MinAtar": 200,
}
TARGETS = MAIN_TARGETS | {
    **dict.fromkeys(["Catch-bsuite", "UmbrellaChain-bsuite", "MemoryChain-bsuite"], 0.98),
    "FourRooms-misc": 0.98,
    "DiscountingChain-bsuite": 1.08,
}


def report_task(name: str, sweep: ppo.SweepResult) -> bool:
    """Print the task's row, and return whether it passed."""
    config, scores = sweep.configs[0], sweep.scores[0]
    random_returns = evaluate_random_policy(
        SEED, sweep.results[0][0].policy, config, 4 * EPISODE_COUNT
    )
    median = np.median(scores)
    beats_random = (
        median
        > random_returns.mean()
        + MIN_STANDARD_ERRORS * random_returns.std() / math.sqrt(EPISODE_COUNT)
    )
    score_range = f"{scores.min():.4g} to {scores.max():.4g}"
    steps, target = f"{config.total_timesteps:,}", TARGETS.get(name, "")
    print_row(name, steps, f"{median:.4g}", score_range, f"{random_returns.mean():.3g}", target)
    return bool(beats_random and median >= TARGETS.get(name, -math.inf))


def plot_curves(path: Path, sweeps: dict[str, ppo.SweepResult]) -> None:
    column_count = math.ceil(math.sqrt(len(sweeps)))
    row_count = math.ceil(len(sweeps) / column_count)
    figure = plt.figure(figsize=(3.3 * column_count, 2.2 * row_count), layout="constrained")
    for index, (name, sweep) in enumerate(sweeps.items(), 1):
        ax = sweep.plot(figure.add_subplot(row_count, column_count, index))
        ax.set(xlabel="", ylabel="")
        ax.set_title(name, fontsize="medium")
    figure.supxlabel("environment steps")
    figure.supylabel("return in training")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--scale", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--num-seeds", type=int, default=SEED_COUNT)
    parser.add_argument("--out", type=Path, default=Path("runs/presets"))
    options = parser.parse_args()
    names = select_names(options.names, GPU_PRESETS if options.scale == "gpu" else GYMNAX_PRESETS)
    ppo.tune_cpu()
    print_header("task", "steps", "median", "range", "random", "target")
    sweeps, passed = {}, True
    for name in names:
        sweeps[name] = ppo.sweep(
            jax.random.key(SEED),
            ppo.preset(name, scale=options.scale),
            num_seeds=options.num_seeds,
            eval_episodes=EPISODE_COUNT,
            directory=options.out / options.scale / name,
        )
        passed &= report_task(name, sweeps[name])
    if not options.names and options.scale == "cpu":
        plot_curves(CURVE_DIRECTORY / "main.png", {name: sweeps.pop(name) for name in MAIN_TARGETS})
        plot_curves(CURVE_DIRECTORY / "others.png", sweeps)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
