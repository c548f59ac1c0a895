"""One update of the fused backend against XLA, on a real GPU."""

import fused_cases
import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.optimized]


@pytest.mark.parametrize("name", fused_cases.CASES)
def test_one_update_agrees_with_xla(name):
    fused_cases.check_case(name, emulate=False)


def test_extreme_scales_give_the_gradients_of_xla():
    fused_cases.check_scales(emulate=False)


def test_a_non_finite_update_is_not_applied():
    fused_cases.check_divergence(emulate=False)
