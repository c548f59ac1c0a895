"""GAIL refuses demonstrations that the environment cannot produce or receive."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Toy, create_toy_config

import purejaxppo as ppo
from purejaxppo.loop.input_checks import check_training_inputs

SPACES = gymnasium.spaces
OBS = np.zeros((2, 3))
OFFSET = Toy(SPACES.Discrete(3, start=-1))
BOX = Toy(SPACES.Box(np.float32([0, -0.1]), np.float32([100, 0.1])))
MULTI = Toy(SPACES.MultiDiscrete([2, 5]))
IMAGE = Toy(show=lambda state, params: jnp.zeros((2, 2), jnp.uint8))


def check_demonstrations(env, obs, action):
    check_training_inputs(create_toy_config(env, reward_model=ppo.GAIL((obs, action))))


@pytest.mark.parametrize(
    ("env", "obs", "action", "message"),
    [
        (OFFSET, OBS, [0, 2], r"has 2 at index \(1,\), but needs an integer from -1 to 1"),
        (OFFSET, OBS, [0.5, 0], "has 0.5 at"),
        (MULTI, OBS, [[0, 4], [2, 0]], r"index \(1, 0\), but needs an integer from 0 to 1"),
        (BOX, OBS, [[50, 0], [50, 1]], "a finite number from -0.1 to 0.1"),
        (BOX, OBS, [[np.nan, 0], [50, 0]], "has nan at"),
        (BOX, OBS + 1e39, None, r"\['obs'\] has inf at"),
        (IMAGE, np.full((2, 2, 2), 0.5), None, "an integer from 0 to 255"),
        ("FrozenLake-misc", np.array([0, 16]), None, "an integer from 0 to 15"),
    ],
)
def test_a_value_out_of_range_is_named(env, obs, action, message):
    with pytest.raises(ValueError, match=message):
        check_demonstrations(env, obs, action and np.array(action))


@pytest.mark.parametrize(
    ("env", "action"),
    [(OFFSET, [-1.0, 1.0]), (MULTI, [[1, 4], [0, 0]]), (BOX, [[0, -0.1], [100.0001, 0.1]])],
)
def test_each_vmapped_dataset_is_checked_and_the_bounds_are_valid(env, action):
    check_datasets = jax.vmap(lambda action: check_demonstrations(env, OBS, action))
    check_datasets(np.array([action, action]))
    with pytest.raises(ValueError, match=r"at index \(1, "):
        check_datasets(np.array([action, np.add(action, 200)]))


def test_the_discriminator_distinguishes_actions_that_start_below_zero():
    config, key = create_toy_config(Toy(SPACES.Discrete(2, start=-5))), jax.random.key(0)
    shapes = jax.eval_shape(lambda: ppo.collect(key, ppo.init(key, config), config)[1])
    rollout = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    rollout.action[...] = -5
    rollout.action[0] = -4
    gail = ppo.GAIL((OBS, np.array([-4, -4])), learning_rate=0.1, hidden_sizes=())
    rewards = jax.jit(lambda: gail.update(gail.init(key, rollout), rollout, key)[1])()
    assert rewards[0].min() > rewards[1:].max()
