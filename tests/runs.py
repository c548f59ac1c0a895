"""Helpers for the tests of runs. They use only public names, so that older releases can too."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import purejaxppo as ppo

ROLLOUT_SIZE = 32
TIMEOUT_SECONDS = 600  # only a deadlock reaches it


def create_tiny_config(env="CartPole-v1", updates=12, **fields):
    sizes = dict(num_envs=4, num_steps=8, num_epochs=1, num_minibatches=2, hidden_sizes=(8,))
    return ppo.Config(env, total_timesteps=updates * ROLLOUT_SIZE, **sizes | fields)


# Shared, so that it compiles once.
CONFIG = create_tiny_config(env_params={"gravity": 9.8})


def get_raw_arrays(tree):
    def describe_array(leaf):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        return str(leaf.dtype), leaf.shape, np.asarray(leaf).tobytes()

    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): describe_array(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def assert_same_run(actual, expected):
    actual, expected = (
        get_raw_arrays({"state": r.state, "metrics": r.metrics}) for r in (actual, expected)
    )
    assert [name for name in actual | expected if actual.get(name) != expected.get(name)] == []


def count_updates(result):
    return result.metrics.episodes.shape[-1]


def stop_after(updates):
    """Arguments for `run` that end it early."""
    return {"callbacks": lambda result: True, "callback_every": updates}


def read_csv(directory):
    with open(Path(directory) / "metrics.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return {name: np.array([float(row[name]) for row in rows]) for name in rows[0]}


def assert_logged(directory, result):
    logged = read_csv(directory)
    assert logged["update"].tolist() == list(range(1, count_updates(result) + 1))
    for name, column in result.metrics.columns().items():
        np.testing.assert_allclose(logged[name], column, rtol=1e-6, err_msg=name)


def count_compilations(caplog):
    """Of the training loop, under `jax.log_compiles()`."""
    return sum(bool(re.match(r"Compiling \S*advance", message)) for message in caplog.messages)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def start_python(script, *arguments, cache, **options):
    """Run a script that can import these helpers. Processes with one `cache` compile once."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), str(Path(__file__).parents[1])]),
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **options)
