"""A policy can be differentiated in every way that JAX offers."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from precision import get_tolerance
from synthetic_data import make_policy

from purejaxppo.envs.specs import ActionSpec

OBS = np.random.default_rng(1).normal(5, 1, (4, 3, 3)).astype(np.float32)
ROWS = PartitionSpec("rows")


def policy_with(**fields):
    return make_policy(OBS, ActionSpec((2,)), squash_actions=True, **fields)


@pytest.mark.parametrize("fields", [{}, {"actor": "cnn"}, {"memory": "gru"}, {"memory": "lstm"}])
def test_forward_and_reverse_mode_agree_with_a_finite_difference(fields):
    policy, nudge = policy_with(**fields), np.full((3, 3), 1e-3, np.float32)

    def outputs(obs):
        action, memory = policy.step(policy.initial_memory(), obs)
        return action[1] + policy.value(obs, memory)

    with jax.default_matmul_precision("float32"):
        forward, reverse = jax.jacfwd(outputs)(OBS[0]), jax.grad(outputs)(OBS[0])
        change = outputs(OBS[0] + nudge) - outputs(OBS[0] - nudge)
    assert np.abs(forward).max() > 1e-3
    np.testing.assert_allclose(forward, reverse, atol=get_tolerance(1e-5))
    assert float(forward.sum()) == pytest.approx(float(change) / 2e-3, rel=0.02, abs=2e-3)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_the_gradient_over_sharded_observations_is_that_of_one_device(axis_type):
    policy, mesh = policy_with(), jax.make_mesh((2,), ("rows",), (axis_type,))

    def gradient(params, obs):
        return jax.grad(lambda params: policy.replace(params=params).value(obs).sum())(params)

    whole = PartitionSpec()
    in_shards = jax.shard_map(gradient, mesh=mesh, in_specs=(whole, ROWS), out_specs=whole)
    expected = gradient(policy.params, OBS)
    with jax.set_mesh(mesh):
        obs = jax.device_put(OBS, NamedSharding(mesh, ROWS))
        found = [jax.jit(function)(policy.params, obs) for function in (gradient, in_shards)]
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=get_tolerance(1e-5)),
        found,
        [expected] * 2,
    )
