"""Environments with an agent axis."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from multi_agent_toys import Relay
from runs import assert_same_run, stop_after
from toys import Toy, create_toy_config, trace_init

import purejaxppo as ppo
from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.update import _estimate_advantages
from purejaxppo.kernels.xla_backend import create_xla_backend
from purejaxppo.maths.advantages import scan_time

KEY = jax.random.key(0)
ENV = ppo.MultiAgent(Relay())
CONFIG = create_toy_config(ENV, env_params={"garbage": 0.0}, log_info={"time": "final"})
ACTIVE = np.arange(4)[:, None] < [1, 2, 4]  # [time, agent]


def collect_by_agent(config):
    """Return the state and a rollout, with a view of any array as [episode, time, env, agent]."""
    context = Context.from_config(config)
    state = ppo.init(KEY, config)
    _, rollout = jax.jit(create_xla_backend(config).collect_rollout, static_argnums=2)(
        KEY, state, context
    )
    return state, rollout, lambda x: np.reshape(x, (2, 4, 4, 3, *x.shape[2:]))


@pytest.mark.parametrize("platform", ["cpu", "accelerator"])
def test_advantages_stop_at_each_agents_end_and_bootstrap_the_time_limit(platform, request):
    if platform == "accelerator":
        request.getfixturevalue("accelerator")
        request.getfixturevalue("monkeypatch").setattr(
            "purejaxppo.kernels.accelerator.MAX_PREDRAWN_SIZE", 0
        )
    config = CONFIG.replace(gamma=0.5, gae_lambda=1.0, normalize_reward=False)
    state, rollout, view = collect_by_agent(config)
    assert (view(rollout.active) == ACTIVE[:, None]).all()
    batch, *_ = _estimate_advantages(
        rollout, rollout.reward, Context.from_config(config), scan_time
    )
    reward, target = view(rollout.reward), view(batch.target)
    final_obs = view(rollout.next_obs)[:, 3, :, 2]
    assert (final_obs[..., 1] == 4).all()
    returns = np.einsum("t,etna->ena", 0.5 ** np.arange(4), reward * ACTIVE[:, None])
    returns[..., 2] += 0.5**4 * state.policy.value(final_obs)
    np.testing.assert_allclose(target[:, 0], returns, atol=1e-5)
    np.testing.assert_allclose(view(batch.weight)[0, :, 0], ACTIVE * 12 / 7, rtol=1e-6)
    advantages = batch.advantage[rollout.active]
    np.testing.assert_allclose([advantages.mean(), advantages.std()], [0, 1], atol=1e-5)


def add_feature_penalty(outputs, batch, config):
    loss, extras = ppo.ppo_loss(outputs, batch, config)
    return loss + jnp.square(outputs.features["actor"]).mean(), extras


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {
            "memory": "gru",
            "loss": add_feature_penalty,
            "advantage_scope": "minibatch",
            "kl_target": 0.01,
            "num_devices": 2,
        },
    ],
)
def test_nothing_is_learnt_from_a_finished_agent(changes):
    clean, dirty = (
        ppo.train(KEY, CONFIG.replace(env_params={"garbage": garbage}, **changes))
        for garbage in (0.0, 1000.0)
    )
    jax.tree.map(np.testing.assert_array_equal, clean.policy, dirty.policy)
    for name in ("episode_return", "policy_loss", "value_loss", "entropy", "approx_kl"):
        np.testing.assert_array_equal(getattr(clean.metrics, name), getattr(dirty.metrics, name))
    np.testing.assert_allclose(clean.metrics.entropy[0], np.log(2), atol=1e-3)


def test_an_episode_is_counted_once_with_the_mean_return_of_its_agents():
    config = CONFIG.replace(learning_rate=0.03, total_timesteps=96 * 20)
    result = ppo.train(KEY, config)
    metrics, best_return = result.metrics, 2 * (1 + 2 + 4) / 3
    assert (metrics.episodes == 8).all()
    assert (metrics.episode_length == 4).all() and (metrics.extras["time"] == 4).all()
    assert metrics.timesteps[-1] == 96 * 20
    assert metrics.episode_return[-1] == pytest.approx(best_return, rel=0.03)
    evaluation = ppo.evaluate(KEY, result.policy, config, 5)
    np.testing.assert_allclose(evaluation.returns, [best_return] * 5, rtol=1e-6)
    obs, action = ppo.demonstrate(KEY, result.policy, config, 5)
    assert len(obs) == 5 * ACTIVE.sum()
    np.testing.assert_array_equal(action, obs[:, 0])


def test_only_the_critic_reads_the_other_agents_observations():
    state, rollout, view = collect_by_agent(CONFIG.replace(centralized_critic=True))
    own, world = view(rollout.obs["obs"]), view(rollout.obs["world_state"]["obs"])
    np.testing.assert_array_equal(world[..., 1, :2], own[..., 2, :])
    np.testing.assert_array_equal(world[..., 1, 2:], own[..., 0, :])
    widths = {
        role: len(params["torso"]["mlp"]["dense_0"]["kernel"])
        for role, params in state.policy.params.items()
    }
    assert widths == {"actor": 2, "critic": 6}
    np.testing.assert_array_equal(state.policy.act(own), state.policy.act({"obs": own}))


def test_a_run_resumes_exactly_and_a_sweep_scores_it(tmp_path):
    ppo.run(KEY, CONFIG, directory=tmp_path, progress=False, **stop_after(1))
    resumed = ppo.run(KEY, CONFIG, directory=tmp_path, progress=False)
    assert_same_run(resumed, ppo.run(KEY, CONFIG, progress=False))
    assert_same_run(ppo.load(tmp_path, CONFIG), resumed)
    scores = ppo.sweep(KEY, CONFIG, {"gamma": [0.9]}, progress=False).scores
    assert 7 / 3 <= scores.item() <= 14 / 3


class SelfResetting:
    """`Relay`, with no base class."""

    default_params, action_space, relay = Relay.default_params, Relay().action_space, Relay()

    def reset(self, key, params):
        return self.relay.reset_env(key, params)

    def step(self, key, state, action, params):
        obs, state, reward, terminated, info = self.relay.step_env(key, state, action, params)
        truncated = state.time >= params.max_steps_in_episode
        first_obs, state = jax.lax.cond(
            truncated, lambda: self.reset(key, params), lambda: (obs, state)
        )
        return first_obs, state, reward, terminated, truncated, info | {"final_observation": obs}


def test_an_environment_that_resets_itself_gives_the_same_flags():
    _, rollout, view = collect_by_agent(CONFIG.replace(env=ppo.MultiAgent(SelfResetting())))
    assert (view(rollout.active) == ACTIVE[:, None]).all()
    assert (view(rollout.next_obs)[:, 3, ..., 1] == 4).all()
    assert (view(rollout.obs)[:, 0, ..., 1] == 0).all()


def test_check_env_accepts_an_agent_axis():
    ppo.check_env(ENV)
    with pytest.raises(ValueError, match="observation is NaN"):
        ppo.check_env(ENV, {"garbage": np.inf})


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        (Relay(), {}, r"shape \(3,\).*MultiAgent"),
        (Toy(), {"centralized_critic": True}, "needs several agents"),
        (ENV, {"centralized_critic": True, "critic": "shared"}, "separate critic"),
        (ENV, {"num_opponents": 2}, "two-player games"),
        (ppo.MultiAgent(Toy(show=lambda s, p: (s.cue, s.time))), {}, "start with the agent axis"),
        (ppo.MultiAgent(Toy(pay=lambda s, a, p: s.cue[:2])), {}, r"one for each agent \(3,\)"),
    ],
)
def test_a_mismatch_is_refused_with_its_cause(env, changes, message):
    with pytest.raises(ValueError, match=message):
        config = create_toy_config(env, **changes)
        jax.eval_shape(ppo.collect, KEY, trace_init(config), config)
