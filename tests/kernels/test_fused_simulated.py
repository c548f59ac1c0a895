"""The fused backend against XLA, with the kernels emulated on a CPU."""

import fused_cases
import jax
import jax.numpy as jnp
import pytest
from fused_cases import CASES, H100, use_target

from purejaxppo.kernels import verification
from purejaxppo.kernels.fused import gradients, network, optimizer


@pytest.mark.parametrize("name", CASES)
def test_one_update_agrees_with_xla(name):
    fused_cases.check_case(name, emulate=True)


def test_extreme_scales_give_the_gradients_of_xla():
    fused_cases.check_scales(emulate=True)


def test_a_non_finite_update_is_not_applied():
    fused_cases.check_divergence(emulate=True)


def test_vmap_over_seeds_hyperparameters_and_env_params():
    fused_cases.check_vmap(emulate=True, num_envs=33)  # with enough runs, no minibatch is spread


def test_vmap_of_wide_networks():
    fused_cases.check_vmap(emulate=True, num_envs=3, hidden_sizes=(80,))


@pytest.fixture
def plant_fault(monkeypatch):
    yield monkeypatch.setattr
    monkeypatch.undo()
    jax.clear_caches()


@pytest.mark.parametrize(
    ("module", "name", "replacement"),
    [
        (gradients, "zero_padding", lambda addresses, tiles: tiles),
        (optimizer, "compute_clip_factor", lambda squared_norm, max_norm: 1.0),
    ],
)
def test_a_planted_fault_is_found(plant_fault, module, name, replacement):
    plant_fault(module, name, replacement)
    jax.clear_caches()
    with use_target(H100, emulate=True):
        assert fused_cases.compare_backends(CASES["Pendulum"].config)[0]


def test_unscaled_float16_is_found(plant_fault):
    plant_fault(network, "compute_unit", jnp.ones_like)
    plant_fault(network, "ACTIVATION_LIMIT", 1.0)
    jax.clear_caches()
    with use_target(H100, emulate=True):
        assert fused_cases.find_gradient_errors((1e6, 1e6, 1e6, 1))


def test_the_check_at_first_use_tells_right_from_wrong_kernels(plant_fault):
    check = verification.find_disagreement.__wrapped__
    with use_target(fused_cases.A100, emulate=True):
        assert check(fused_cases.A100) is None
        plant_fault(network.tiles, "ONES_WORD", 0x40004000)
        assert "disagree with XLA" in check(fused_cases.A100)
