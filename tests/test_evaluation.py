import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import CONTINUOUS_PROBE, PROBE, Params, Probe, create_small_config

import purejaxppo as ppo
from purejaxppo.envs.task import MAX_EPISODE_STEPS

KEY = jax.random.key(0)
assert_close = np.testing.assert_allclose


class VariableLengthProbe(Probe):
    """Episodes of 1 or 9 steps, by the cue; rewards after termination are NaN."""

    def step_env(self, key, state, action, params):
        obs, state, reward, _, info = super().step_env(key, state, action, params)
        episode_length = jnp.where(state.cue > 0, 9, 1)
        info |= {"last": state.time, "middle": state.time}
        return (
            obs,
            state,
            jnp.where(state.time > episode_length, jnp.nan, reward),
            state.time >= episode_length,
            info,
        )


@pytest.fixture(scope="module")
def policy():
    return ppo.init(KEY, create_small_config()).policy


def test_episodes_have_equal_weight_at_any_length(policy):
    log_info = {"time": "sum", "last": "final", "middle": "mean"}
    config = create_small_config(
        VariableLengthProbe(), env_params=Params(max_steps_in_episode=20), log_info=log_info
    )
    evaluation = ppo.evaluate(KEY, policy, config, num_episodes=500)
    lengths = np.asarray(evaluation.lengths)
    assert set(lengths) == {1, 9} and lengths.shape == (500,) and abs(lengths.mean() - 5) < 0.9
    assert_close(evaluation.returns, lengths)
    assert_close(evaluation.extras["last"], lengths)
    assert_close(evaluation.extras["middle"], (lengths + 1) / 2)
    assert_close(evaluation.extras["time"], lengths * (lengths + 1) / 2)


def test_actions_are_sampled_only_on_request(policy):
    config = create_small_config(env_params=Params(step_reward=0.0, action_reward=1.0))
    assert set(abs(ppo.evaluate(KEY, policy, config).returns)) == {5}
    assert set(ppo.evaluate(KEY, policy, config, deterministic=False).returns) >= {-3, -1, 1, 3}


def test_evaluate_jits_and_vmaps_over_env_params(policy):
    def compute_mean_return(limit):
        config = create_small_config(env_params={"max_steps_in_episode": limit})
        return ppo.evaluate(KEY, policy, config, 2).returns.mean()

    limits = np.array([3, 7, MAX_EPISODE_STEPS + 1])
    assert_close(jax.jit(jax.vmap(compute_mean_return))(limits), limits)


def test_a_non_terminating_episode_has_a_nan_return(policy):
    class NonTerminatingProbe(Probe):
        def is_truncated(self, state, params):
            return False

    evaluation = ppo.evaluate(KEY, policy, create_small_config(NonTerminatingProbe()), 1)
    assert np.isnan(evaluation.returns) and evaluation.lengths == MAX_EPISODE_STEPS


def test_invalid_arguments_raise(policy):
    config = create_small_config(PROBE)
    batch = jax.tree.map(lambda x: np.stack([x, x]), policy)
    for arguments, message in [
        ((0, policy, config), "not int"),
        ((KEY, config, policy), r"result\.policy"),
        ((KEY, policy, "CartPole-v1"), "must be a Config"),
        ((KEY, policy, config, 0), "num_episodes must be at least 1"),
        ((KEY, batch, config), "vmap"),
        ((KEY, policy, create_small_config(CONTINUOUS_PROBE)), "another environment"),
        ((KEY, policy, ppo.Config("CartPole-v1")), r"must end in \(2,\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ppo.evaluate(*arguments)
