"""Whole runs on the emulated kernels."""

import fused_cases
import jax
import numpy as np
import pytest
from fused_cases import KEY
from simulated_gpu.targets import H100, T4, use_target

import purejaxppo as ppo

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize(
    ("config", "target", "threshold"),
    [
        (ppo.preset("CartPole-v1", total_timesteps=30_000), H100, 400),
        (
            ppo.preset(
                "Pendulum-v1", total_timesteps=80_000, num_epochs=4, learning_rate=3e-3, gamma=0.95
            ),
            T4,
            -300,
        ),
    ],
    ids=["CartPole", "Pendulum"],
)
def test_an_emulated_run_learns(config, target, threshold):
    with use_target(target, "emulator"):
        result = ppo.train(KEY, config.replace(backend="fused"))
    assert ppo.evaluate(KEY, result.policy, config).returns.mean() > threshold


def test_a_run_resumes_on_the_other_backend(tmp_path):
    fused_cases.check_resuming("emulator", tmp_path)


def test_runs_that_are_sharded_over_devices_give_the_same_results():
    """Seeds on the outer axis, which is sharded, and learning rates on the inner one."""
    config = fused_cases.create_config("CartPole-v1", 4, 8, 1, hidden_sizes=(8,), backend="fused")
    keys, rates = jax.random.split(KEY, 4), np.float32([1e-4, 1e-2, 1e-3])
    states = jax.vmap(ppo.init, (0, None))(keys, config)

    @jax.jit
    @jax.vmap
    def train_rates(state):
        return jax.vmap(lambda x: ppo.advance(state, config.replace(learning_rate=x), 1))(
            rates
        ).policy

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("runs",))
    with use_target(T4, "emulator"):
        actual = train_rates(jax.device_put(states, jax.NamedSharding(mesh, jax.P("runs"))))
        expected = train_rates(states)
    assert actual.params["actor"]["head"]["bias"].addressable_data(0).shape == (2, 3, 2)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-4, 1e-5), actual, expected)
