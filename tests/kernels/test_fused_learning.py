"""Whole runs on the emulated kernels."""

import fused_cases
import pytest
from fused_cases import A100, H100, KEY, use_target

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
            A100,
            -300,
        ),
    ],
    ids=["CartPole", "Pendulum"],
)
def test_an_emulated_run_learns(config, target, threshold):
    with use_target(target, emulate=True):
        result = ppo.train(KEY, config.replace(backend="fused"))
    assert ppo.evaluate(KEY, result.policy, config).returns.mean() > threshold


def test_a_run_resumes_on_the_other_backend(tmp_path):
    fused_cases.check_resuming(True, tmp_path)
