"""Times each feature through the call that users make, on a small and on a large input.

python benchmarks/interfaces.py [options] [calls] [growth] [bfloat16]
"""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from common import print_header, print_row, run_sections, time_interleaved

import purejaxppo as ppo

SMALL = {"env": "CartPole-v1", "total_timesteps": 40 * 2048}
LARGE = {"env": "Acrobot-v1", "num_envs": 1200, "num_steps": 20, "total_timesteps": 5 * 24_000}
IMAGES = dict(
    env="Freeway-MinAtar", actor="cnn", critic="cnn", num_steps=32, total_timesteps=12_800
)


class Torso(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.tanh(nn.Dense(64)(nn.tanh(nn.Dense(64)(x))))


def measure_median_seconds(
    *functions: Callable[[], object], repeats: int = 7
) -> list[tuple[float, float]]:
    """Return each function's median seconds, and how much longer its first call took."""
    seconds = time_interleaved(functions, repeats)
    medians = np.median(seconds[1:], axis=0)
    return list(zip(medians, seconds[0] - medians, strict=True))


def measure_training_speeds(configs: list[ppo.Config]) -> list[str]:
    trainings = [functools.partial(ppo.train, jax.random.key(0), config) for config in configs]
    steps = (config.num_updates * config.rollout_size for config in configs)
    return [
        f"{count / seconds / 1e3:,.0f}k ({compile_seconds:.1f} s)"
        for count, (seconds, compile_seconds) in zip(
            steps, measure_median_seconds(*trainings), strict=True
        )
    ]


def add_gail(config: ppo.Config) -> ppo.Config:
    key = jax.random.key(0)
    demonstrations = ppo.demonstrate(key, ppo.init(key, config).policy, config, 10)
    return config.replace(reward_model=ppo.GAIL(demonstrations))


def time_options() -> None:
    """Training speed with each option."""
    changes: dict[str, dict[str, Any]] = {
        "defaults": {},
        "`kl_coef`": {"kl_coef": 1.0},
        "`kl_target`": {"kl_target": 0.01},
        "`kl_stop`, never reached": {"kl_stop": 10.0},
        "a Linen module of the same size": {"actor": Torso(), "critic": Torso()},
        "GRU of 64": {"memory": "gru", "memory_size": 64},
    }
    columns = []
    for sizes, image_envs in ((SMALL, 16), (LARGE, 200)):
        config = ppo.Config(**sizes)
        configs = {name: config.replace(**fields) for name, fields in changes.items()}
        configs["GAIL"] = add_gail(config)
        configs["CNN, on Freeway"] = ppo.Config(**IMAGES, num_envs=image_envs)
        columns.append(measure_training_speeds(list(configs.values())))
    print_header("steps/s (compile)", "small", "large")
    for cells in zip(configs, *columns, strict=True):
        print_row(*cells)


def time_calls() -> None:
    """Inference, evaluation, saving, loading and the command line."""
    key, config = jax.random.key(0), ppo.Config(**SMALL)
    small = ppo.train(key, config)
    large = ppo.train(key, config.replace(hidden_sizes=(1024, 1024), total_timesteps=2048))
    print_header("call", "small", "large")

    def print_timings(name: str, call: Callable[[Any], Any], *inputs: Any) -> None:
        seconds = (
            measure_median_seconds(functools.partial(call, argument))[0][0] for argument in inputs
        )
        print_row(name, *(f"{1e3 * value:.3g} ms" for value in seconds))

    observations = [np.zeros(shape, np.float32) for shape in ((4,), (10_000, 4))]
    print_timings("`policy.act`: 1 and 10,000 observations", small.policy.act, *observations)
    evaluate = functools.partial(ppo.evaluate, key, small.policy, config)
    print_timings("`evaluate`: 16 and 4,096 episodes", evaluate, 16, 4096)
    with tempfile.TemporaryDirectory() as directory:
        files = {Path(directory, "small"): small, Path(directory, "large"): large}
        print_timings(
            "`save`: 64- and 1,024-wide networks", lambda p: ppo.save(p, files[p]), *files
        )
        print_timings("`load`: the same", ppo.load, *files)
        command = [sys.executable, "-m", "purejaxppo", "train", "CartPole-v1"]
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{directory}/cache"}
        run_command = functools.partial(
            subprocess.check_call, command, cwd=directory, env=env, stdout=subprocess.DEVNULL
        )
        [(warm, compile_seconds)] = measure_median_seconds(run_command, repeats=1)
    print(f"\n`purejaxppo train CartPole-v1`: {warm + compile_seconds:.1f} s, then {warm:.1f} s")


def time_growth() -> None:
    """Ten times the environments, seeds and updates."""
    sizes = {"base": (200, 2, 4), "10x envs": (2000, 2, 4), "10x seeds": (200, 20, 4)}
    programs, costs = {}, []
    for name, (envs, seeds, updates) in (sizes | {"10x updates": (200, 2, 40)}).items():
        steps = envs * 16 * updates
        config = ppo.Config("Pendulum-v1", num_envs=envs, num_steps=16, total_timesteps=steps)
        keys = jax.random.split(jax.random.key(0), seeds)
        jax.clear_caches()
        start = time.perf_counter()
        program = jax.jit(jax.vmap(ppo.train, (0, None))).lower(keys, config).compile()
        compile_seconds, memory = time.perf_counter() - start, program.memory_analysis()
        size = (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 2**20
        programs[name] = functools.partial(program, keys, config)
        costs.append((f"{compile_seconds:.1f} s", f"{size:.1f} MB"))
    print_header("work", "seconds", "compile", "program's memory")
    for name, (seconds, _), cost in zip(
        programs, measure_median_seconds(*programs.values()), costs, strict=True
    ):
        print_row(name, f"{seconds:.3f}", *cost)


def compare_matmul_dtypes() -> None:
    """Whether bfloat16 matmuls learn as well."""
    print_header("matmuls", "CartPole-v1", "Pendulum-v1")
    for dtype in ("float32", "bfloat16"):
        configs = (ppo.Config(env, matmul_dtype=dtype) for env in ("CartPole-v1", "Pendulum-v1"))
        sweeps = (ppo.sweep(jax.random.key(0), c, num_seeds=4, progress=False) for c in configs)
        print_row(
            dtype, *(", ".join(f"{score:.0f}" for score in sweep.scores[0]) for sweep in sweeps)
        )


if __name__ == "__main__":
    ppo.tune_cpu()
    ppo.init(jax.random.key(0), ppo.Config("CartPole-v1", num_envs=8))  # finishes the imports
    run_sections(
        {
            "options": time_options,
            "calls": time_calls,
            "growth": time_growth,
            "bfloat16": compare_matmul_dtypes,
        }
    )
