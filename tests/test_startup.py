"""What happens before JAX starts. This needs a process of its own."""

import os
import subprocess
import sys

import jax
import pytest

import purejaxppo as ppo

SCRIPT = """
import os, sys
import purejaxppo as ppo
assert "jax" not in sys.modules

import jax
settings, environment = dict(jax.config.values), dict(os.environ)
ppo.train, ppo.evaluate, ppo.check_env
ppo.Config("CartPole-v1", env_params={"gravity": 5.0}).replace(gamma=0.9)
assert settings.items() <= jax.config.values.items() and environment == dict(os.environ)

ppo.tune_cpu(num_devices=3)  # raises if a backend has started
assert len(jax.devices("cpu")) == 3
assert "--xla_cpu_enable_fast_min_max=false" in os.environ["XLA_FLAGS"]
"""


def test_importing_and_configuring_change_nothing_so_that_tune_cpu_can_follow():
    environment = os.environ | {"XLA_FLAGS": "--xla_cpu_enable_fast_min_max=false"}
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("count", [-1, 0])
def test_tune_cpu_refuses_a_count_of_devices_below_one(count):
    with pytest.raises(ValueError, match=f"num_devices.*{count}"):
        ppo.tune_cpu(count)


def test_tune_cpu_raises_after_jax_has_started():
    jax.devices()
    with pytest.raises(RuntimeError, match=r"already started.*Call it first"):
        ppo.tune_cpu()
