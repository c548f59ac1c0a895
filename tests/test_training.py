"""`train`, `init` and `advance`: chunks, schedules, metrics, hooks and divergence."""

import jax
import numpy as np
import pytest
from probes import ROLLOUT_SIZE, UNREACHABLE_STEP, Params, assert_trees_close, create_small_config

import purejaxppo as ppo
from purejaxppo.maths.counting import Count

KEY = jax.random.key(0)
close = np.testing.assert_allclose


def actor_only_loss(outputs, batch, config):
    loss = -(outputs.log_prob * batch.advantage).mean() / (2 * config.vf_coef)  # not finite at 0
    return loss, {"ent_coef": config.ent_coef, "advantage": batch.advantage}


QUIET = create_small_config(
    updates=4,
    env_params=Params(cue_scale=1.0, match_reward=1.0),
    learning_rate=0.02,
    gamma=0.5,
    ent_coef=2.0,
    loss=actor_only_loss,
    schedules={"ent_coef": lambda progress: progress**2},
    log_info={"time": "mean", "action": "sum", "truncated": "final"},
)
EVALUATED = QUIET.replace(num_evals=2, episodes_per_eval=3)


def update_by_update(config, count=4, state=None):
    results = [ppo.advance(state or ppo.init(KEY, config), config, 1)]
    while len(results) < count:
        results.append(ppo.advance(results[-1].state, config, 1))
    return results


def test_chunks_and_evaluations_do_not_change_what_is_learnt():
    whole, chunks = ppo.train(KEY, EVALUATED), update_by_update(QUIET)
    assert_trees_close(whole.policy, chunks[-1].policy, 1e-5)
    joined = jax.tree.map(lambda *x: np.concatenate(x), *(chunk.metrics for chunk in chunks))
    assert_trees_close(whole.metrics, joined, 1e-5)
    for metrics in (whole.metrics, joined):
        close(metrics.learning_rate / 0.02, [1, 0.75, 0.5, 0.25], 1e-6)
        close(metrics.extras["ent_coef"] / 2, np.square([0, 0.25, 0.5, 0.75]), 1e-6)
        assert metrics.timesteps.tolist() == [128, 256, 384, 512]
    assert chunks[-1].evaluations is None


def test_a_key_gives_the_same_bits_and_another_key_others():
    first = ppo.train(KEY, EVALUATED)
    assert_trees_close(first.state, ppo.train(KEY, EVALUATED).state)
    assert (
        ppo.train(jax.random.key(1), EVALUATED).metrics.grad_norm[0] != first.metrics.grad_norm[0]
    )
    assert_trees_close(ppo.init(jax.random.PRNGKey(0), QUIET), ppo.init(KEY, QUIET))


def test_evaluations_are_evenly_spaced_and_the_last_is_of_the_final_policy():
    result = ppo.train(KEY, EVALUATED)
    curve = result.evaluations
    assert curve.timesteps.tolist() == [256, 512]
    assert curve.returns.shape == curve.extras["time"].shape == (2, 3)
    assert result.policy.act([[-1, 0], [1, 0]]).tolist() == [0, 1]
    close(curve.returns[-1], 10)


def test_a_custom_loss_replaces_the_default_and_its_extras_are_reported():
    start, result = ppo.init(KEY, QUIET), update_by_update(QUIET)[-1]
    assert_trees_close(result.policy.params["critic"], start.policy.params["critic"])
    close(result.metrics.extras["advantage"], 0, atol=1e-5)  # normalised over the rollout
    assert result.metrics.entropy < np.log(2) - 0.01


def test_episodes_and_logged_info_are_counted_across_rollouts():
    params = Params(max_steps_in_episode=21, step_reward=0.0, action_reward=1.0)
    metrics = ppo.train(KEY, EVALUATED.replace(env_params=params)).metrics
    assert metrics.episodes.tolist() == [0, 8, 8, 8]
    close(metrics.episode_length, [np.nan, 21, 21, 21])
    close(metrics.extras["time"], [np.nan, 11, 11, 11])
    close(metrics.extras["truncated"], [np.nan, 1, 1, 1])
    close(metrics.episode_return, 2 * metrics.extras["action"] - 21, atol=1e-5)
    assert {column.shape for column in metrics.columns().values()} == {(4,)}


def test_no_nan_is_made_when_no_episode_ends():
    config = QUIET.replace(env_params=Params(max_steps_in_episode=UNREACHABLE_STEP))
    with jax.debug_nans():
        [result] = update_by_update(config, 1)
        assert np.isnan(result.metrics.episode_return).all()
        assert result.metrics.columns()["episodes"] == 0
    inside_a_trace = jax.jit(lambda metrics: metrics.episode_return)(result.metrics)
    assert np.isnan(inside_a_trace).all()


def test_reward_scaling_uses_the_configs_gamma():
    [result] = update_by_update(QUIET.replace(env_params=Params(terminal_step=3)), 1)
    returns = np.resize([1, 1.5, 1.75], 16)
    stats = result.policy.return_stats
    close([stats.mean, stats.std], [returns.mean(), returns.std()], 1e-4)


@pytest.mark.parametrize("done", [2**31 - 100, 2**32 - 100])
def test_timesteps_stay_right_past_32_bits(done):
    state = ppo.init(KEY, QUIET).replace(step_count=Count.from_int(done))
    result = ppo.advance(state, QUIET, 1)
    assert result.metrics.timesteps.dtype == np.int64
    assert result.metrics.timesteps == result.state.timesteps == done + ROLLOUT_SIZE


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(env_params=Params(step_reward=np.inf)), "the rewards"),
        (dict(env_params=Params(time_scale=np.inf)), "the observations"),
        (dict(vf_coef=0.0), "the loss"),
    ],
)
def test_an_update_that_is_not_finite_is_not_applied(change, cause):
    [sound] = update_by_update(QUIET, 1)
    with pytest.raises(FloatingPointError, match=f"{cause}.* in update 2") as raised:
        ppo.advance(sound.state, QUIET.replace(**change), 1)
    broken = raised.value.result
    assert broken.diverged and not sound.diverged
    for name in ("params", "obs_stats", "return_stats"):
        assert_trees_close(getattr(broken.policy, name), getattr(sound.policy, name))
    assert_trees_close(broken.state.optimizer_state, sound.state.optimizer_state)
    later = broken
    for _ in range(2):
        with pytest.raises(FloatingPointError) as raised:
            ppo.advance(later.state, QUIET, 1)
        later = raised.value.result
    assert later.diverged and np.isfinite(later.metrics.policy_loss)
    described = later.state.divergence.describe()
    assert described.startswith(cause) and described.endswith("update 2")


def test_advance_refuses_what_the_state_cannot_do():
    state = update_by_update(QUIET, 1)[0].state
    for config, count, message in [
        (QUIET, 4, "raise total_timesteps or set anneal_lr=False"),
        (QUIET, 0, "num_updates must be at least 1"),
        (QUIET.replace(num_envs=4), 1, "num_envs"),
        (QUIET.replace(hidden_sizes=(8,)), 1, "hidden_sizes"),
    ]:
        with pytest.raises(ValueError, match=message):
            ppo.advance(state, config, count)
    with pytest.raises(TypeError, match=r"result\.state"):
        ppo.advance(state.policy, QUIET, 1)


@pytest.mark.parametrize(
    ("rng", "config", "message"),
    [
        (0, QUIET, r"jax\.random\.key\(0\)"),
        (jax.random.split(KEY, 3), QUIET, "vmap"),
        (QUIET, KEY, "must be a Config"),
        (KEY, QUIET.replace(loss=lambda outputs, *_: outputs.value.sum()), "loss must return"),
        (KEY, QUIET.replace(loss=lambda outputs, *_: (outputs.value, {})), "loss must return"),
        (KEY, QUIET.replace(loss=lambda *_: (0.0, {"time": 1})), "'time' is reported by more"),
        (KEY, QUIET.replace(log_info={"tim": "sum"}), "did you mean 'time'"),
    ],
)
def test_bad_arguments_are_refused_before_compiling(rng, config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ppo.train.trace(rng, config)
