import jax
import numpy as np
import pytest
from sweep_problem import CONFIG

import purejaxppo as ppo

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def state():
    return ppo.init(KEY, CONFIG)


def test_clones_train_alike_until_they_are_reseeded(state):
    def get_loss(state):
        return ppo.advance(state, CONFIG, 1).metrics.value_loss.item()

    clones = [state, ppo.reseed(state, KEY), ppo.reseed(state, jax.random.key(1))]
    assert len(set(map(get_loss, clones))) == 3
    assert get_loss(ppo.reseed(state, jax.random.PRNGKey(0))) == get_loss(clones[1])
    assert clones[1].policy is state.policy and clones[1].update == state.update


def test_every_run_of_a_batch_gets_its_own_seed(state):
    clones = jax.vmap(lambda _: state)(np.arange(3))
    by_batch = jax.jit(ppo.reseed)(clones, KEY)
    by_vmap = jax.vmap(ppo.reseed, in_axes=(None, 0))(state, jax.random.split(KEY, 3))
    for batch in (by_batch, by_vmap):
        assert batch.seed.dtype == state.seed.dtype
        assert np.unique(batch.seed, axis=0).shape == (3, 2)


def test_invalid_arguments_are_named(state):
    with pytest.raises(TypeError, match="needs a State"):
        ppo.reseed(KEY, state)
    with pytest.raises(TypeError, match="rng must be a key"):
        ppo.reseed(state, 1)
