"""The matmul precision in the programs lowered for accelerators."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from synthetic_data import make_policy, numbers
from toys import Toy, create_toy_config, trace_init

import purejaxppo as ppo
from purejaxppo.envs.specs import ActionSpec

KEY = jax.random.key(0)
# No network has an axis of this size, so it identifies the environment's matmuls.
ENV_WIDTH = 37
MATRIX = np.ones((3, ENV_WIDTH), np.float32)


def list_products(module_text):
    return re.findall(r"stablehlo\.(?:dot_general|convolution).*", module_text)


@jax.jit  # like the step of a physics suite, whose trace JAX caches
def project(vector):
    return (vector @ MATRIX)[:3]


def randomize_gain(rng, params):
    return params.replace(gain=project(jax.random.uniform(rng, (3,)))[0])


@pytest.mark.parametrize("entry_point", ["train", "evaluate"])
def test_environments_have_the_highest_precision_and_networks_the_default(entry_point):
    project(jnp.ones(3))
    env = Toy(
        show=lambda state, params: project(state.cue),
        pay=lambda state, action, params: project(state.cue)[0] * params.gain,
    )
    config = create_toy_config(env, randomize=randomize_gain)
    if entry_point == "train":
        traced = jax.jit(lambda key: ppo.train(key, config)).trace(KEY)
    else:
        traced = jax.jit(ppo.evaluate).trace(KEY, trace_init(config).policy, config)
    products = list_products(traced.lower(lowering_platforms=("tpu",)).as_text())
    env_products = [line for line in products if f"x{ENV_WIDTH}x" in line]
    assert env_products and all("HIGHEST" in line for line in env_products)
    assert any("HIGHEST" not in line for line in products)


class Convolution(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Conv(2, (3, 3))(obs)


@pytest.mark.parametrize("fields", [{"actor": "cnn"}, {"actor": Convolution(), "memory": "gru"}])
def test_every_product_of_an_export_has_the_highest_precision(fields, tmp_path):
    policy = make_policy(numbers(2, 5, 5, 2), ActionSpec((2,)), **fields)
    ppo.export(tmp_path / "policy.jaxexport", policy)
    program = jax.export.deserialize(bytearray((tmp_path / "policy.jaxexport").read_bytes()))
    products = list_products(program.mlir_module())
    assert len(products) >= 3 and all("HIGHEST" in line for line in products)
