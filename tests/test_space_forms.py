"""The forms in which Gymnasium and gymnax users write action and observation spaces."""

import itertools

import gymnasium.spaces as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from toys import Toy, create_toy_config, jit_unoptimized, trace_init

import purejaxppo as ppo
from purejaxppo.envs.specs import (
    InputSpec,
    get_batch_axes,
    infer_input_specs,
    keep_trained_encoding,
)
from purejaxppo.envs.task import Task
from purejaxppo.networks.inputs import concatenate_features, encode_observation

KEY = jax.random.key(0)


def sample_actions(action_space):
    """Sample 512 actions from a policy whose weights are zero."""
    config = create_toy_config(Toy(action_space))
    policy = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), trace_init(config).policy)
    policy = policy.replace(action_bounds=Task.from_config(config).action_bounds())
    return np.asarray(policy.act(np.zeros((512, 3), np.float32), KEY))


@pytest.mark.parametrize(
    ("space", "ranges"),
    [
        (gym.Discrete(3, start=-1), [(-1, 1)]),
        (gym.Discrete(1, start=7), [(7, 7)]),
        (gym.MultiDiscrete([2, 3], start=[5, -1]), [(5, 6), (-1, 1)]),
        (gym.MultiDiscrete([[2], [3]], start=[[1], [0]]), [(1, 2), (0, 2)]),
        (ppo.MultiDiscrete([[2, 3]], start=-1), [(-1, 0), (-1, 1)]),
        (gym.MultiBinary(1), [(0, 1)]),
        (gym.MultiBinary([2, 2]), [(0, 1)] * 4),
        (gym.Box(np.array([-2, 3]), np.array([0, 4]), dtype=np.int64), [(-2, 0), (3, 4)]),
        (spaces.Box(1, 3, (), jnp.int32), [(1, 3)]),
        (spaces.Box(False, True, (2,), bool), [(0, 1)] * 2),
    ],
    ids=str,
)
def test_integer_actions_take_exactly_the_values_of_their_space(space, ranges):
    actions = sample_actions(space)
    assert (actions.shape[1:], actions.dtype) == (space.shape, np.int32)
    expected = set(itertools.product(*(range(low, high + 1) for low, high in ranges)))
    assert set(map(tuple, actions.reshape(512, -1).tolist())) == expected


FLOAT64_MAX = np.finfo(np.float64).max


@pytest.mark.parametrize(
    ("space", "low", "high"),
    [
        (spaces.Box(0, 1, 2), [0, 0], [1, 1]),
        (spaces.Box([0, 1], [2, 3], None), [0, 1], [2, 3]),
        (spaces.Box([0, 1], 3, [2, 2]), [[0, 1]] * 2, [[3, 3]] * 2),
        (spaces.Box(np.zeros(1), np.ones(1), ()), 0, 1),
        (gym.Box(-FLOAT64_MAX, FLOAT64_MAX, (1,), np.float64), [-np.inf], [np.inf]),
    ],
)
def test_the_bounds_of_a_box_have_the_shape_of_its_actions(space, low, high):
    bounds = Task(Toy(space)).action_bounds()
    np.testing.assert_array_equal(np.array(bounds), np.float32([low, high]), strict=True)
    assert sample_actions(space).shape[1:] == np.shape(low)


def test_spaces_may_be_attributes():
    env = Toy(show=lambda state, params: jnp.int32(state.cue[0] > 0))
    env.action_space, env.observation_space = gym.Discrete(4), gym.Discrete(2)
    architecture = trace_init(create_toy_config(env)).policy.architecture
    assert (architecture.action.choices, architecture.inputs[0].choices) == ((4,), (2,))


def test_a_traced_number_of_actions_is_refused():
    class Sized(Toy):
        def action_space(self, params):
            return spaces.Box(0, params.gain, (), jnp.int32)

    with pytest.raises(TypeError, match="pytree_node=False"):
        trace_init(create_toy_config(Sized(), env_params={"gain": 3.0}))


@pytest.mark.parametrize(
    ("space", "obs", "expected"),
    [
        (gym.Discrete(3, start=-1), np.int32(-1), [1, 0, 0]),
        (gym.Discrete(3, start=10), np.float32([12]), [0, 0, 1]),
        (gym.Discrete(2, start=255), np.uint8(255), [1, 0]),
        (gym.MultiDiscrete([2, 2], start=[1, -1]), np.int32([1, 0]), [1, 0, 0, 1]),
        (gym.MultiDiscrete([[2], [2]], start=[[1], [1]]), np.int32([[2], [1]]), [0, 1, 1, 0]),
        (gym.MultiBinary(2), np.int8([1, 0]), [1, 0]),
        (gym.MultiBinary([1, 2]), np.uint8([[1, 0]]), [1, 0]),
        (gym.Box(0, 4, (1, 2), np.uint8), np.uint8([[4, 1]]), [1, 0.25]),
        (None, np.uint8([[255, 51]]), [1, 0.2]),
    ],
    ids=str,
)
def test_observations_without_statistics_are_encoded_by_their_space(space, obs, expected):
    encoded = concatenate_features(
        encode_observation(jnp.asarray(obs)[None], infer_input_specs(obs, space), {})
    )
    np.testing.assert_allclose(encoded[0], expected, rtol=1e-6)


def test_a_policy_that_standardised_a_multi_binary_observation_keeps_its_encoding():
    specs = infer_input_specs(np.int8([1, 0]), gym.MultiBinary(2))
    trained, wider = ((InputSpec("", (size,), "number"),) for size in (2, 3))
    assert specs[0].kind == "flag"
    assert keep_trained_encoding(specs, trained) == trained
    assert keep_trained_encoding(specs, wider) == specs


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ({"arm": {"grip": 0.0}}, r"'arm/joints' is missing from the observation.*\['arm/grip'\]"),
        (np.zeros(2), "'arm/joints' is missing"),
        ({"arm": {"joints": {"left": 0.0}}}, r"must be an array of shape \(2,\)"),
    ],
)
def test_a_missing_observation_key_is_named(obs, message):
    with pytest.raises(ValueError, match=message):
        get_batch_axes(obs, (InputSpec("arm/joints", (2,), "number"),))


def test_spaces_that_start_below_zero_are_checked_learnt_and_exported(tmp_path):
    def get_sign(state, params=None):
        return jnp.int32(jnp.round(1.5 * state.cue[0]))

    space = gym.Discrete(3, start=-1)
    env = Toy(
        space,
        show=get_sign,
        pay=lambda state, action, params: jnp.where(
            abs(action) > 1, jnp.nan, action == -get_sign(state)
        ),
        observations=space,
    )
    ppo.check_env(env)
    config = create_toy_config(
        env, num_envs=64, total_timesteps=10_240, learning_rate=3e-2, gamma=0.0
    )
    ppo.export(tmp_path / "policy.jaxexport", jit_unoptimized(ppo.train)(KEY, config).policy)
    program = jax.export.deserialize(bytearray((tmp_path / "policy.jaxexport").read_bytes()))
    assert program.call(np.int32([-1, 0, 1])).tolist() == [1, 0, -1]


def test_multi_discrete_samples_from_its_start():
    space = ppo.MultiDiscrete([2, 1], start=[-1, 5])
    samples = jax.vmap(space.sample)(jax.random.split(KEY, 32))
    assert set(map(tuple, samples.tolist())) == {(-1, 5), (0, 5)}
    assert space.contains(np.array([-1, 5])) and not space.contains(np.array([1, 5]))
    with pytest.raises(ValueError, match="start must be"):
        ppo.MultiDiscrete([2, 3], start=[0, 0, 0])


def test_gail_codes_actions_from_their_start():
    config = create_toy_config(Toy(gym.Discrete(2, start=5)))
    _, rollout = ppo.collect(KEY, ppo.init(KEY, config), config)
    gail = ppo.GAIL((rollout.obs[0], np.int32([5, 6, 5, 6])))
    discriminator = gail.init(KEY, rollout)
    update = jit_unoptimized(
        lambda action: gail.update(discriminator, rollout.replace(action=action), KEY)
    )
    low, high = (update(jnp.full_like(rollout.action, x))[1] for x in (5, 6))
    assert not np.array_equal(low, high)
