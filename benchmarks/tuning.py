"""Compares the schedulers with random search, and measures what `sweep` adds to a bare `vmap`.

    python benchmarks/tuning.py [acrobot] [pendulum] [reacher] [overhead] [scaling]

The searches are kept in runs/tuning, so the command resumes.
"""

import functools
import tracemalloc
from pathlib import Path

import jax
import numpy as np
from common import print_header, print_row, run_sections, time_interleaved

import purejaxppo as ppo

DIRECTORY = Path("runs/tuning")
SEARCH_COUNT, SAMPLE_COUNT, FRESH_SEED_COUNT = 5, 27, 5
SMALL_SAMPLE_COUNT = 7  # as many steps as successive halving takes
FIELDS = {
    "total_timesteps": 180 * 512,
    "num_envs": 8,
    "num_steps": 64,
    "num_minibatches": 4,
    "hidden_sizes": (32, 32),
}
SPACE = {
    "learning_rate": ppo.LogUniform(1e-4, 3e-2),
    "gamma": ppo.Uniform(0.9, 0.999),
    "gae_lambda": ppo.Uniform(0.7, 1),
    "clip_eps": ppo.Uniform(0.1, 0.4),
    "ent_coef": ppo.LogUniform(1e-4, 1e-1),
}
SCHEDULERS = {"random": None, "halving": ppo.SuccessiveHalving(), "pbt": ppo.PBT()}
RATES = {"learning_rate": ppo.LogUniform(1e-4, 1e-2)}
TINY_FIELDS = {"num_envs": 2, "num_epochs": 1, "num_minibatches": 1, "hidden_sizes": (8,)}


@functools.cache
def score_on_fresh_seeds(search: int, config: ppo.Config) -> float:
    key = jax.random.key(1000 + search)
    return ppo.sweep(key, config, num_seeds=FRESH_SEED_COUNT, progress=False).table()["iqm"][0]


def compare_schedulers(env: str) -> None:
    rows: dict[str, list[tuple[float, float, float]]] = {}

    def add_row(name: str, search: int, result: ppo.SweepResult, indices: list[int]) -> None:
        steps = sum(result.results[index].state.timesteps.sum() for index in indices)
        fresh = score_on_fresh_seeds(search, result.configs[indices[0]])
        rows.setdefault(name, []).append((steps, result.scores[indices[0], 0], fresh))

    for search in range(SEARCH_COUNT):
        for name, scheduler in SCHEDULERS.items():
            result = ppo.sweep(
                jax.random.key(search),
                ppo.Config(env, **FIELDS),
                SPACE,
                samples=SAMPLE_COUNT,
                scheduler=scheduler,
                directory=DIRECTORY / env / f"{name}-{search}",
                progress=False,
            )
            add_row(name, search, result, result.ranking)
            if scheduler is None:  # a smaller search draws the same first settings
                first = [index for index in result.ranking if index < SMALL_SAMPLE_COUNT]
                add_row(f"random, {SMALL_SAMPLE_COUNT} settings", search, result, first)
    print_header(env, "steps", "search's score", "fresh seeds", "in each search")
    for name, values in rows.items():
        steps, own, fresh = np.transpose(values)
        estimate = f"{fresh.mean():.1f} ± {fresh.std(ddof=1) / np.sqrt(SEARCH_COUNT):.1f}"
        each = ", ".join(f"{score:.1f}" for score in fresh)
        print_row(name, f"{steps.mean() / 1e6:.2f}M", f"{own.mean():.1f}", estimate, each)


def compare_on_acrobot() -> None:
    """Schedulers on Acrobot"""
    compare_schedulers("Acrobot-v1")


def compare_on_pendulum() -> None:
    """Schedulers on Pendulum"""
    compare_schedulers("Pendulum-v1")


def compare_on_reacher() -> None:
    """Schedulers on Reacher, which was held out"""
    compare_schedulers("Reacher-misc")


def sweep_rates(config: ppo.Config, count: int) -> ppo.SweepResult:
    key = jax.random.key(0)
    return ppo.sweep(key, config, RATES, samples=count, eval_episodes=0, progress=False)


def print_overhead(update_count: int, repeats: int) -> None:
    config = ppo.Config(
        "CartPole-v1", total_timesteps=64 * update_count, num_steps=32, **TINY_FIELDS
    )
    rates, keys = np.geomspace(1e-4, 1e-2, 4096), jax.random.split(jax.random.key(0), 4096)
    train = jax.jit(jax.vmap(lambda key, x: ppo.train(key, config.replace(learning_rate=x))))
    functions = (lambda: train(keys, rates), lambda: sweep_rates(config, len(rates)).scores)
    bare, swept = np.median(time_interleaved(functions, repeats)[1:], axis=0)
    print_row(update_count, f"{bare:.2f}", f"{swept:.2f}", f"{swept / bare:.2f}")


def measure_overhead() -> None:
    """Seconds for 4,096 learning rates on one device, after compilation"""
    print_header("updates", "vmap(train)", "sweep", "ratio")
    print_overhead(50, repeats=1)


def measure_scaling() -> None:
    """A sweep of runs of two steps, which is almost all host work"""
    config = ppo.Config("CartPole-v1", total_timesteps=2, num_steps=1, **TINY_FIELDS)
    print_header("settings", "seconds", "peak MB of Python and NumPy")
    for count in (1024, 2048, 4096):
        function = functools.partial(sweep_rates, config, count)
        seconds = np.median(time_interleaved([function], repeats=3)[1:])
        tracemalloc.start()
        function()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print_row(f"{count:,}", f"{seconds:.2f}", f"{peak_bytes / 1e6:.1f}")


if __name__ == "__main__":
    run_sections(
        {
            "acrobot": compare_on_acrobot,
            "pendulum": compare_on_pendulum,
            "reacher": compare_on_reacher,
            "overhead": measure_overhead,
            "scaling": measure_scaling,
        }
    )
