"""The fused backend against XLA, with each kernel's PTX executed in the simulator."""

import fused_cases
import jax
import jax.numpy as jnp
import pytest
from fused_cases import CASES
from simulated_gpu.compiler import requires_compiler
from simulated_gpu.targets import A100, H100, INSTRUCTION_SETS, T4, use_target

from purejaxppo.kernels import verification
from purejaxppo.kernels.fused import gradients, network, optimizer

pytestmark = [requires_compiler, pytest.mark.simulator]


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_every_kernel_agrees_with_xla(instruction_set):
    target = INSTRUCTION_SETS[instruction_set]
    with use_target(target, "simulator"):
        assert verification.find_disagreement(target) is None


@pytest.mark.parametrize("name", CASES)
def test_one_update_agrees_with_xla(name):
    fused_cases.check_case(name, "simulator")


@pytest.mark.parametrize("name", ["default", "Acrobot", "Pendulum", "spread with kl_stop"])
def test_one_update_on_a_t4_agrees_with_xla(name):
    fused_cases.check_case(name, "simulator", T4)


def test_extreme_scales_give_the_gradients_of_xla():
    fused_cases.check_scales("simulator")


def test_a_non_finite_update_is_not_applied():
    fused_cases.check_divergence("simulator")


def test_vmap_over_seeds_hyperparameters_and_env_params():
    fused_cases.check_vmap("simulator", num_envs=33)  # with enough runs, no minibatch is spread


def test_vmap_of_wide_networks(monkeypatch):
    monkeypatch.setattr("purejaxppo.kernels.wide.epochs.MANY_RUNS", 6)
    fused_cases.check_vmap("simulator", num_envs=5, hidden_sizes=(80,))


@pytest.mark.parametrize(
    ("module", "name", "replacement"),
    [
        (gradients, "zero_padding", lambda addresses, tiles: tiles),
        (optimizer, "compute_clip_factor", lambda squared_norm, max_norm: 1.0),
    ],
)
def test_a_planted_fault_is_found(plant_fault, module, name, replacement):
    plant_fault(module, name, replacement)
    with use_target(A100, "simulator"):
        assert fused_cases.compare_backends(CASES["Pendulum"].config)[0]


def test_unscaled_float16_is_found(plant_fault):
    plant_fault(network, "compute_unit", jnp.ones_like)
    plant_fault(network, "ACTIVATION_LIMIT", 1.0)
    with use_target(H100, "simulator"):
        assert fused_cases.find_gradient_errors((1e6, 1e6, 1e6, 1))


def test_a_sample_on_the_clip_boundary_changes_the_result_of_xla_alone():
    """With key 0 one probability ratio is within 1e-4 of it, less than the kernels' rounding."""
    config = CASES["MountainCar"].config
    states = [fused_cases.create_state(jax.random.key(seed), config) for seed in (0, 2)]
    assert [fused_cases.is_clipping_stable(state, config) for state in states] == [False, True]
