"""The trainer finds the known values and policies of tiny tasks."""

import jax
import numpy as np
import pytest
from probes import CONTINUOUS_PROBE, UNREACHABLE_STEP, Params, create_learning_config

import purejaxppo as ppo

KEY = jax.random.key(0)
ZERO_OBS = np.zeros(2, np.float32)
CUE_OBS = np.array([[-1, 0], [1, 0]], np.float32)


def train_policy(**params):
    return ppo.train(KEY, create_learning_config(env_params=Params(**params))).policy


@pytest.mark.parametrize("step_reward", [1.0, -250.0, 0.01])
def test_the_value_of_one_step_is_its_raw_reward(step_reward):
    np.testing.assert_allclose(
        train_policy(terminal_step=1, step_reward=step_reward).value(ZERO_OBS), step_reward, 0.02
    )


def test_the_value_depends_on_the_observation():
    policy = train_policy(terminal_step=1, cue_scale=1.0, step_reward=0.0, cue_reward=1.0)
    np.testing.assert_allclose(policy.value(CUE_OBS), [-1, 1], atol=0.02)


def test_a_later_reward_is_discounted():
    policy = train_policy(terminal_step=3, time_scale=1.0, step_reward=0.0, terminal_reward=1.0)
    np.testing.assert_allclose(policy.value([[0, 0], [0, 1], [0, 2]]), [0.81, 0.9, 1], atol=0.02)


@pytest.mark.parametrize("best_action", [0, 1])
def test_the_best_action_is_learnt(best_action):
    policy = train_policy(terminal_step=1, step_reward=0.0, action_reward=2.0 * best_action - 1)
    assert policy.act(ZERO_OBS) == best_action
    assert (policy.act(np.zeros((200, 2), np.float32), KEY) == best_action).mean() > 0.95


def test_the_action_depends_on_the_observation():
    policy = train_policy(terminal_step=1, cue_scale=1.0, step_reward=0.0, match_reward=1.0)
    assert policy.act(CUE_OBS).tolist() == [0, 1]
    np.testing.assert_allclose(policy.value(CUE_OBS), 1, atol=0.05)


@pytest.mark.parametrize("normalize_reward", [True, False])
def test_a_time_limit_is_not_a_termination(normalize_reward):
    result = ppo.train(KEY, create_learning_config(normalize_reward=normalize_reward))
    np.testing.assert_allclose(result.policy.value(ZERO_OBS), 10, 0.02)
    np.testing.assert_array_equal(result.metrics.episode_return, 5)


def test_a_time_limit_bootstraps_from_the_final_observation():
    policy = train_policy(max_steps_in_episode=2, cue_scale=1.0, step_reward=0.0, cue_reward=1.0)
    np.testing.assert_allclose(policy.value(CUE_OBS), [-10, 10], 0.03)


def test_without_bootstrapping_a_time_limit_is_a_termination():
    value = ppo.train(KEY, create_learning_config(bootstrap_truncation=False)).policy.value(
        ZERO_OBS
    )
    np.testing.assert_allclose(value, 2.7, atol=0.1)
    # When both flags are set, termination wins.
    np.testing.assert_allclose(train_policy(terminal_step=5).value(ZERO_OBS), value, 1e-3)


def test_nearly_constant_returns_are_valued_correctly():
    np.testing.assert_allclose(
        train_policy(max_steps_in_episode=UNREACHABLE_STEP).value(ZERO_OBS), 10, 0.02
    )


@pytest.mark.parametrize(
    ("low", "high", "optimal_action"), [(0.0, 100.0, 80.0), (-0.1, 0.1, -0.05)]
)
def test_a_continuous_action_is_learnt_in_the_environments_units(low, high, optimal_action):
    params = Params(
        terminal_step=1, step_reward=0.0, low=low, high=high, optimal_action=optimal_action
    )
    policy = ppo.train(KEY, create_learning_config(CONTINUOUS_PROBE, env_params=params)).policy
    np.testing.assert_allclose(policy.act(ZERO_OBS), [optimal_action], atol=0.03 * (high - low))
