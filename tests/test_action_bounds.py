"""Invalid action bounds, and policies that meet other bounds than their own."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from probes import CONTINUOUS_PROBE, ContinuousProbe, Params, create_small_config
from toys import Toy, create_toy_config, jit_unoptimized, trace_init

import purejaxppo as ppo
from purejaxppo.envs.task import Task

KEY = jax.random.key(0)
OBS = np.zeros(2, np.float32)
assert_close = np.testing.assert_allclose


def make_config(low, high, env=CONTINUOUS_PROBE, **fields):
    params = Params(low=low, high=high)
    return create_small_config(env, env_params=params, log_info={"action": "mean"}, **fields)


@pytest.fixture(scope="module")
def state():
    """Its policy has the bounds [-2, 2], and always takes the action 1."""
    state = ppo.init(KEY, make_config(-2.0, 2.0))
    params = jax.tree.map(jnp.zeros_like, state.policy.params)
    params["actor"]["head"]["bias"] += 0.5
    params["actor"]["log_std"] -= 2
    return state.replace(policy=state.policy.replace(params=params))


@pytest.mark.parametrize(
    ("make_space", "message"),
    [
        (lambda: spaces.Box(1, -1, (1,)), "low=1, high=-1: low is not below high"),
        (lambda: spaces.Box(jnp.array([0, 2]), jnp.ones(2), (2,)), r"low=2, high=1 at index \[1\]"),
        (lambda: spaces.Box(-1, np.nan, ()), "a bound is NaN"),
        (lambda: spaces.Box(np.inf, np.inf, (1,)), "low=inf"),
    ],
)
def test_invalid_bounds_are_refused_when_training_is_traced(make_space, message):
    env = Toy()
    env.action_space = lambda params: make_space()
    with pytest.raises(ValueError, match=message):
        trace_init(create_toy_config(env))


def test_invalid_bounds_from_env_params_are_refused_or_give_nan_when_traced(state, tmp_path):
    config = make_config(1.0, -1.0)
    for run_episodes in (
        ppo.evaluate,
        ppo.demonstrate,
        lambda *x: ppo.render(tmp_path / "a.gif", *x),
    ):
        with pytest.raises(ValueError, match="low is not below high"):
            run_episodes(KEY, state.policy, config)
    with pytest.raises(ValueError, match=r"low=2, high=1 at index \[1, 0\]"):
        jax.vmap(lambda low: ppo.evaluate(KEY, state.policy, make_config(low, 1.0)))(
            jnp.array([0.0, 2.0])
        )
    assert np.isnan(jax.jit(ppo.evaluate)(KEY, state.policy, config).returns).all()


def test_check_env_names_inverted_observation_bounds():
    with pytest.raises(ValueError, match="space of the observation has invalid bounds"):
        ppo.check_env(Toy(observations=spaces.Box(1, -1, (3,))))


@pytest.mark.parametrize(("low", "high", "expected"), [(-0.5, 0.5, 0.5), (3, 4, 3), (-9, 9, 1)])
def test_a_fixed_policy_keeps_its_units_and_is_clipped(state, low, high, expected):
    config = make_config(float(low), float(high))
    assert_close(ppo.evaluate(KEY, state.policy, config, 2).extras["action"], expected)
    assert_close(ppo.demonstrate(KEY, state.policy, config, 2).action, expected)


def test_render_clips_actions(state, tmp_path):
    class Drawn(ContinuousProbe):
        def compute_action_reward(self, action, state, params):
            return action[0] - params.step_reward

        def render(self, state, params):
            return np.zeros((2, 2, 3), np.uint8)

    assert ppo.render(tmp_path / "a.gif", KEY, state.policy, make_config(-0.5, 0.5, Drawn())) == 2.5


def narrow_bounds(rng, params):
    return params.replace(high=jnp.where(jax.random.bernoulli(rng), 0.25, 0.5))


def test_each_randomised_episode_clips_to_its_own_bounds(state):
    config = make_config(-2.0, 2.0, randomize=narrow_bounds, num_evals=1)
    assert set(ppo.demonstrate(KEY, state.policy, config, 16).action.ravel().tolist()) == {
        0.25,
        0.5,
    }
    result = ppo.train(KEY, config.replace(initial_policy=state.policy))
    _, rollout = jax.jit(ppo.collect)(KEY, result.state, config)
    assert_close(rollout.action[..., 0], rollout.info["action"])
    assert 0.25 <= result.metrics.extras["action"][0] <= 0.5
    assert set(result.evaluations.extras["action"].ravel().tolist()) == {0.25, 0.5}


def test_a_space_that_needs_concrete_params_works_with_randomize(state):
    class Concrete(ContinuousProbe):
        def action_space(self, params):
            return gymnasium.spaces.Box(params.low, 0.5 * params.high, (1,))

    config = create_small_config(Concrete(), env_params=None, randomize=lambda rng, params: params)
    assert_close(ppo.demonstrate(KEY, state.policy, config, 1).action, 0.5)


@pytest.mark.parametrize(("low", "high"), [(-1.5, 1.5), (0, 100), (0, np.inf), (-np.inf, np.inf)])
def test_conversion_keeps_the_distribution_in_the_environments_units(state, low, high):
    obs = np.random.default_rng(0).normal(size=(64, 2)).astype(np.float32)
    params = ppo.init(KEY, make_config(-2.0, 2.0)).policy.params
    policy = state.policy.replace(params=jax.tree.map(lambda x: 3 * x + 0.01, params))
    converted = policy.convert_action_bounds(
        Task.from_config(make_config(low, high)).action_bounds()
    )
    expected = policy.act(obs, KEY)
    assert abs(expected).max() < 2
    assert_close(converted.act(obs, KEY), expected.clip(low, high), atol=1e-4)


@pytest.mark.parametrize(("low", "high", "expected"), [(-2, 2, 1), (50, 54, 53), (3, 3, 3)])
def test_equal_or_distant_bounds_keep_the_weights(state, low, high, expected):
    converted = state.policy.convert_action_bounds(
        Task.from_config(make_config(low, high)).action_bounds()
    )
    jax.tree.map(np.testing.assert_array_equal, converted.params, state.policy.params)
    assert converted.act(OBS) == expected


def test_bounds_built_with_jnp_train_on_two_devices():
    env = Toy()
    env.action_space = lambda params: spaces.Box(-jnp.ones(2), 2 * jnp.arange(1.0, 3.0), (2,))
    policy = jit_unoptimized(ppo.train)(
        KEY, create_toy_config(env, num_devices=2, num_evals=1)
    ).policy
    assert_close(policy.action_bounds, [[-1, -1], [2, 4]])


def test_training_refuses_invalid_bounds_from_env_params(state, tmp_path):
    config = make_config(1.0, -1.0)
    for start_training in (
        lambda: ppo.train(KEY, config),
        lambda: ppo.advance(state, config, 1),
        lambda: ppo.run(KEY, config, directory=tmp_path / "run"),
        lambda: ppo.sweep(KEY, make_config(-1.0, 1.0), {"env_params.low": [0.0, 2.0]}),
        lambda: jax.vmap(lambda low: ppo.train(KEY, make_config(low, 1.0)))(jnp.array([0.0, 2.0])),
    ):
        with pytest.raises(ValueError, match="low is not below high"):
            start_training()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("low", "high", "expected"), [(-0.25, 0.25, 0.25), (0.0, 8.0, 1.0)])
def test_training_keeps_a_policys_units_within_new_bounds(state, low, high, expected):
    config = make_config(low, high, learning_rate=0.0)
    collected_state, rollout = jax.jit(ppo.collect)(KEY, state, config)
    assert low <= rollout.action.min() and rollout.action.max() <= high
    assert_close(rollout.action.mean(), expected, atol=0.1)
    fields = {"initial_policy": state.policy, "reference_policy": state.policy}
    tuned = ppo.train(KEY, config.replace(**fields, reference_kl_coef=1.0))
    assert_close(tuned.metrics.extras["reference_kl"], 0, atol=1e-6)
    for policy in (collected_state.policy, tuned.policy, ppo.advance(state, config, 1).policy):
        assert_close(policy.act(OBS), expected, rtol=1e-5)
        assert_close(policy.action_bounds, [[low], [high]])
