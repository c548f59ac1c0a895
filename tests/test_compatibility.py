import jax
import jax.numpy as jnp
import optax
import pytest
from toys import Toy, create_toy_config, trace_init

import purejaxppo as ppo

CONFIG = create_toy_config(Toy())


@pytest.mark.parametrize(
    "change",
    [
        {"num_envs": 8},
        {"hidden_sizes": (4,)},
        {"num_evals": 1},
        {"optimizer": optax.sgd},
        {"randomize": lambda rng, params: params},
    ],
    ids=lambda change: next(iter(change)),
)
def test_advance_names_a_field_that_is_incompatible_with_the_state(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        jax.eval_shape(
            lambda state: ppo.advance(state, CONFIG.replace(**change), 1), trace_init(CONFIG)
        )


def test_a_batched_config_must_be_vmapped():
    batch = jax.vmap(lambda gamma: CONFIG.replace(gamma=gamma))(jnp.array([0.5, 0.9]))
    with pytest.raises(ValueError, match="batch of"):
        ppo.train(jax.random.key(0), batch)


@pytest.mark.parametrize("prng_impl", ["threefry2x32", "rbg"])
def test_a_custom_environment_gets_keys_that_every_sampler_accepts(prng_impl):
    class PoissonEnv(Toy):
        def step_env(self, key, state, action, params):
            obs, state, _, terminated, info = super().step_env(key, state, action, params)
            return obs, state, jax.random.poisson(key, 2.0), terminated, info

    result = jax.eval_shape(
        ppo.train, jax.random.key(0, impl=prng_impl), create_toy_config(PoissonEnv())
    )
    assert result.metrics.episodes.shape == (3,)
