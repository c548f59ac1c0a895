"""What `collect` records, and that the loss sees the policy that collected it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from precision import get_tolerance
from probes import CONTINUOUS_PROBE, Params, Probe, create_small_config

import purejaxppo as ppo

KEY = jax.random.key(0)


@jax.jit
def two_rollouts(config):
    state = ppo.init(KEY, config)
    keys = jax.random.split(KEY, 2)
    _, rollouts = jax.lax.scan(lambda state, key: ppo.collect(key, state, config), state, keys)
    return state.policy, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), rollouts)


def play(**params):
    params = Params(cue_scale=1.0, time_scale=1.0, **params)
    config = create_small_config(
        CONTINUOUS_PROBE, 8, env_params=params, num_envs=64, log_info={"action": "sum"}
    )
    return jax.device_get(two_rollouts(config))


@pytest.mark.parametrize(("low", "high"), [(0.0, 100.0), (-0.1, 0.1)])
def test_first_actions_spread_around_the_middle_and_are_clipped_for_the_environment(low, high):
    _, rollout = play(low=low, high=high)
    sample, received = rollout.sample[..., 0], rollout.info["action"]
    assert 0.02 < (abs(sample) > 1).mean() < 0.15
    assert abs(sample.mean()) < 0.07 and abs(sample.std() - np.exp(-0.5)) < 0.05
    share = (received - low) / (high - low)
    np.testing.assert_allclose(2 * share - 1, sample.clip(-1, 1), atol=1e-5)
    np.testing.assert_allclose(rollout.action[..., 0], received, atol=1e-6 * (high - low))


def test_episodes_run_on_across_rollouts_and_restart_afresh():
    _, rollout = play()
    times = np.broadcast_to(np.arange(32)[:, None] % 5, (32, 64))
    np.testing.assert_array_equal(rollout.obs[..., 1], times)
    np.testing.assert_array_equal(rollout.next_obs[..., 1], times + 1)
    np.testing.assert_array_equal(rollout.episode_start, times == 0)
    np.testing.assert_array_equal(rollout.truncated, times == 4)
    np.testing.assert_array_equal(rollout.next_obs[..., 0], rollout.obs[..., 0])
    cues = rollout.obs[::5, :, 0]
    assert abs((cues[1:] * cues[:-1]).mean()) < 0.25 and abs(cues.mean(1)).max() < 0.6


@pytest.mark.parametrize("limit", [1, 5, 16, 100])
def test_each_step_is_valued_by_the_observation_that_it_led_to(limit):
    policy, rollout = play(max_steps_in_episode=limit)
    np.testing.assert_allclose(rollout.value, policy.value(rollout.obs), atol=get_tolerance(1e-5))
    np.testing.assert_allclose(
        rollout.next_value, policy.value(rollout.next_obs), atol=get_tolerance(1e-5)
    )


class Masked(Probe):
    def get_obs(self, state, params):
        mask = jnp.array([state.time % 2 == 0, True, state.cue > 0])
        return {"action_mask": mask, "seen": super().get_obs(state, params)}

    def action_space(self, params):
        return spaces.Discrete(3)

    def observation_space(self, params):
        return None


def watching_loss(outputs, batch, config):
    loss, _ = ppo.ppo_loss(outputs, batch, config)
    return loss, {
        "ratio_error": abs(jnp.exp(outputs.log_prob - batch.log_prob) - 1).max(),
        "value_error": abs(outputs.value - batch.value).max(),
        "largest_action": abs(batch.action).max(),
    }


OPTIONS = {
    "normalisers and clipped actions": dict(env=CONTINUOUS_PROBE),
    "masks, memory and devices": dict(env=Masked(), memory="gru", memory_size=4, num_devices=2),
}


@pytest.mark.parametrize("options", OPTIONS)
def test_the_first_minibatch_of_every_update_has_ratio_one(options):
    config = create_small_config(
        updates=6,
        env_params=Params(cue_scale=3.0, time_scale=2.0, match_reward=float("masks" in options)),
        num_epochs=1,
        num_minibatches=1,
        learning_rate=0.05,
        loss=watching_loss,
        **OPTIONS[options],
    )
    metrics = ppo.train(KEY, config).metrics
    assert metrics.extras["ratio_error"].max() < get_tolerance(1e-5)
    assert metrics.extras["value_error"].max() < get_tolerance(1e-5)
    assert metrics.entropy[-1] != metrics.entropy[0]
    assert metrics.extras["largest_action"][0] > 1  # the loss sees actions as they were sampled
