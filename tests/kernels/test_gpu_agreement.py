"""One update of the fused backend against XLA, on a real GPU."""

import fused_cases
import pytest
from simulated_gpu.targets import T4

pytestmark = [pytest.mark.gpu, pytest.mark.optimized]


@pytest.mark.parametrize("name", fused_cases.CASES)
def test_one_update_agrees_with_xla(name):
    fused_cases.check_case(name, "gpu")


@pytest.mark.parametrize("name", ["default", "Pendulum"])
def test_the_instructions_of_a_t4_agree_with_xla(name):
    fused_cases.check_case(name, "gpu", T4)


def test_extreme_scales_give_the_gradients_of_xla():
    fused_cases.check_scales("gpu")


def test_a_non_finite_update_is_not_applied():
    fused_cases.check_divergence("gpu")
