"""Writes unfinished format 1 runs and sweeps into tests/data. It needs the code of release 0.1.0.

PYTHONPATH=RELEASE_CHECKOUT python tests/write_directory_samples.py
"""

import contextlib
import json
from pathlib import Path
from unittest import mock

import jax
import optax
from runs import create_tiny_config, stop_after
from sweep_problem import Wage

import purejaxppo as ppo

DATA_DIRECTORY = Path(__file__).parent / "data"
GRID = {"learning_rate": [1e-3, 1e-2]}
RECURRENT = {"memory": "gru", "memory_size": 2}


def create_run_config(initial_policy, end_value=0.5, **fields):
    """A config with every kind of value that a checkpoint describes."""
    return create_tiny_config(
        Wage(),
        updates=4,
        env_params={"reward": 2.0},
        schedules={"ent_coef": optax.linear_schedule(1.0, end_value, 1)},
        optimizer=lambda rate: optax.sgd(rate, momentum=0.9),
        initial_policy=initial_policy,
        **fields,
    )


def create_teacher_config(teacher):
    """A config that holds the recurrent policy `teacher` twice."""
    policies = {"initial_policy": teacher, "reference_policy": teacher}
    return create_tiny_config(Wage(), updates=4, reference_kl_coef=0.1, **RECURRENT, **policies)


def create_teacher_grid(teacher):
    return {"initial_policy": [teacher]}


def run_sweep(directory, grid=GRID, progress=False, config=None, **fields):
    config = config or create_tiny_config(updates=4, **fields)
    options = {"num_seeds": 2, "eval_episodes": 0, "checkpoint_seconds": 0, "progress": progress}
    return ppo.sweep(jax.random.key(3), config, grid, directory=directory, **options)


class InterruptingProgress(ppo.Progress):
    def advance(self, steps, seconds, metrics):
        if metrics.episodes.shape[-1] == 3:
            raise InterruptedError


def write_unfinished_run(directory, config):
    """Return the value losses so far."""
    result = ppo.run(jax.random.key(3), config, directory=directory, **stop_after(2))
    (directory / ".lock").unlink()
    return result.metrics.value_loss.tolist()


def write_unfinished_sweep(directory, **options):
    """Return the value losses so far, of each setting and seed."""
    with (
        mock.patch("purejaxppo.host.driver.CHUNK_SECONDS", 0),
        contextlib.suppress(InterruptedError),
    ):
        run_sweep(directory, progress=InterruptingProgress(show=False), **options)
    (directory / ".lock").unlink()
    return [result.metrics.value_loss.tolist() for result in ppo.load_sweep(directory).results]


def write_plain_samples():
    policy = ppo.init(jax.random.key(1), create_tiny_config(Wage())).policy
    ppo.save(DATA_DIRECTORY / "format-1-run" / "initial.safetensors", policy)
    losses = {
        "run": write_unfinished_run(DATA_DIRECTORY / "format-1-run", create_run_config(policy)),
        "sweep": write_unfinished_sweep(DATA_DIRECTORY / "format-1-sweep"),
    }
    (DATA_DIRECTORY / "format-1-value-losses.json").write_text(json.dumps(losses) + "\n")


def write_teacher_samples():
    directory = DATA_DIRECTORY / "format-1-teacher"
    teacher = ppo.init(jax.random.key(1), create_tiny_config(Wage(), **RECURRENT)).policy
    ppo.save(directory / "teacher.safetensors", teacher)
    config, grid = create_teacher_config(teacher), create_teacher_grid(teacher)
    losses = {
        "run": write_unfinished_run(directory / "run", config),
        "sweep": write_unfinished_sweep(directory / "sweep", grid=grid, config=config)[0][0],
    }
    (directory / "value-losses.json").write_text(json.dumps(losses) + "\n")


if __name__ == "__main__":
    write_plain_samples()
    write_teacher_samples()
