"""The effect of the objective, and of bootstrapping at time limits, on the return.

python benchmarks/ablations.py [objectives] [time_limits]
"""

import jax
import numpy as np
from common import evaluate_random_policy, print_header, print_row, run_sections
from presets import EPISODE_COUNT, SEED

import purejaxppo as ppo
from purejaxppo.maths.statistics import bootstrap_interval, interquartile_mean

SEED_COUNT = 8
CONTINUOUS_ENVS = ("Pendulum-v1", "MountainCarContinuous-v0", "Reacher-misc", "Swimmer-misc")
# The paper's settings that differ from the defaults, and its best value for each objective.
PAPER_FIELDS = {
    "total_timesteps": 204_800,
    "num_epochs": 10,
    "num_minibatches": 32,
    "anneal_lr": False,
}
OBJECTIVES = {
    "clipping, 0.2": {"clip_eps": 0.2},
    "adaptive KL, target 0.01": {"clip_eps": None, "kl_target": 0.01},
    "fixed KL, weight 3": {"clip_eps": None, "kl_coef": 3.0},
    "clipping and adaptive KL": {"clip_eps": 0.2, "kl_target": 0.01},
    "neither": {"clip_eps": None},
}


def train_seeds(config: ppo.Config) -> ppo.SweepResult:
    return ppo.sweep(
        jax.random.key(SEED),
        config,
        num_seeds=SEED_COUNT,
        eval_episodes=EPISODE_COUNT,
        progress=False,
    )


def format_score(scores: np.ndarray) -> str:
    low, high = bootstrap_interval(scores[None])[:, 0]
    return f"{interquartile_mean(scores):.3g} ({low:.3g} to {high:.3g})"


def compare_objectives() -> None:
    """As in the paper, a normalised score is 0 for a random policy and 1 for a task's best run."""
    scores, normalised = [], []
    for env in CONTINUOUS_ENVS:
        sweeps = [
            train_seeds(ppo.Config(env, **PAPER_FIELDS, **fields)) for fields in OBJECTIVES.values()
        ]
        random_return = evaluate_random_policy(
            SEED, sweeps[0].results[0][0].policy, sweeps[0].best, EPISODE_COUNT
        ).mean()
        scores.append(np.stack([sweep.scores[0] for sweep in sweeps]))
        normalised.append((scores[-1] - random_return) / (scores[-1].max() - random_return))
    print_header("objective", *CONTINUOUS_ENVS, "normalised mean")
    for index, name in enumerate(OBJECTIVES):
        runs = np.stack(normalised)[:, index]
        standard_error = np.sqrt(runs.var(1, ddof=1).sum() / SEED_COUNT) / len(CONTINUOUS_ENVS)
        cells = (format_score(task[index]) for task in scores)
        print_row(name, *cells, f"{runs.mean():.2f} ± {standard_error:.2f}")


def compare_time_limits() -> None:
    """Pendulum's episodes end only by their time limit."""
    print_header("settings", "bootstrapped", "treated as an end")
    configs = {"defaults": ppo.Config("Pendulum-v1"), "preset": ppo.preset("Pendulum-v1")}
    for name, config in configs.items():
        sweeps = (
            train_seeds(config.replace(bootstrap_truncation=bootstrap))
            for bootstrap in (True, False)
        )
        print_row(name, *(format_score(sweep.scores[0]) for sweep in sweeps))


if __name__ == "__main__":
    ppo.tune_cpu()
    run_sections({"objectives": compare_objectives, "time_limits": compare_time_limits})
