"""Gymnasium's vector environments, behind a host callback."""

import functools
import os
from collections import OrderedDict

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from runs import count_updates, create_tiny_config, read_files, stop_after

import purejaxppo as ppo
from purejaxppo import cli
from purejaxppo.xla import host_call

KEY = jax.random.key(0)


class Counter(gymnasium.Env):
    """Shows its time and a random tag, pays the time, and is truncated at 3. Action 1 ends it."""

    observation_space = spaces.Dict(time=spaces.Discrete(4), tag=spaces.Box(0, 1, (1,), np.float64))
    action_space = spaces.Discrete(2)

    def __init__(self, fail=None, step_limit=0):
        self.fail, self.remaining = fail, step_limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.tag = 0, self.np_random.random(1)
        return OrderedDict(time=0, tag=self.tag), {"time": 0}

    def step(self, action):
        self.time, self.remaining = self.time + 1, self.remaining - 1
        if self.remaining == 0:
            self.fail()
        obs = OrderedDict(time=self.time, tag=self.tag)  # JAX would not sort these keys
        return obs, self.time, bool(action), self.time == 3, {"time": self.time}


def create_counters(num_envs, seed, mode=AutoresetMode.SAME_STEP):
    return SyncVectorEnv([Counter] * num_envs, autoreset_mode=mode, copy=False)


class Recorder:
    """A reward model whose state is the last rollout."""

    def init(self, rng, sample):
        return sample

    def update(self, state, transitions, rng):
        return transitions, transitions.reward, {}


CONFIG = create_tiny_config(create_counters, updates=4)


def assert_same_weights(one, other):
    jax.tree.map(np.testing.assert_array_equal, one.policy.params, other.policy.params)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_reset_mode_gives_whole_episodes_with_their_final_observations(mode):
    config = CONFIG.replace(
        env=functools.partial(create_counters, mode=mode),
        total_timesteps=4 * 64,
        num_steps=64,
        reward_model=Recorder(),
        log_info={"time": "final"},
    )
    result = ppo.train(KEY, config)
    steps = jax.device_get(result.state.reward_state)
    active, time, done = steps.active, steps.obs["time"], steps.done & steps.active
    # The first step opens the session. After it, only a next-step reset is left out.
    assert not active[0].any() and steps.terminated[~active].all()
    np.testing.assert_array_equal(~active[1:], done[:-1] & (mode is AutoresetMode.NEXT_STEP))
    assert (steps.next_obs["time"] == time + 1)[active].all()
    assert (steps.next_obs["tag"] == steps.obs["tag"])[active].all()
    assert (steps.reward == time + 1)[active].all()
    assert (steps.terminated == steps.action)[active].all()
    assert (steps.truncated == (time == 2))[active].all() and steps.truncated.any()
    assert (time[1:][steps.done[:-1] & active[1:]] == 0).all()
    tags = steps.obs["tag"][active & (time == 0)]
    assert len(np.unique(tags)) == len(tags)

    lengths, metrics = time[done] + 1, result.metrics
    assert metrics.episodes == len(lengths)
    np.testing.assert_allclose(metrics.episode_length, lengths.mean(), rtol=1e-6)
    np.testing.assert_allclose(metrics.extras["time"], lengths.mean(), rtol=1e-6)
    np.testing.assert_allclose(metrics.episode_return, np.mean(lengths * (lengths + 1) / 2), 1e-6)


def test_the_callback_of_an_accelerator_gives_the_same_runs(monkeypatch):
    def collect_rollouts():
        def collect(key):
            return ppo.collect(key, ppo.init(key, CONFIG), CONFIG)[1]

        jax.clear_caches()
        return jax.jit(jax.vmap(collect))(jax.random.split(KEY))

    expected = collect_rollouts()
    monkeypatch.setattr(host_call, "buffer_callback", lambda *_, **__: None)
    select_branch = jax.lax.platform_dependent
    monkeypatch.setattr(
        jax.lax,
        "platform_dependent",
        lambda *xs, **branches: select_branch(*xs, **{k: f for k, f in branches.items() if f}),
    )
    jax.tree.map(np.testing.assert_array_equal, collect_rollouts(), expected)


def test_a_name_steps_as_gymnasium_does():
    config = create_tiny_config("gymnasium/Pendulum-v1", 1, num_steps=8)
    _, rollout = jax.device_get(jax.jit(ppo.collect)(KEY, ppo.init(KEY, config), config))
    env = gymnasium.make("Pendulum-v1").unwrapped
    for time, index in np.argwhere(rollout.active):
        cosine, sine, velocity = rollout.obs[time, index]
        env.state = np.array([np.arctan2(sine, cosine), velocity])
        obs, reward, *_ = env.step(rollout.action[time, index])
        np.testing.assert_allclose(rollout.next_obs[time, index], obs, atol=1e-5)
        assert rollout.reward[time, index] == pytest.approx(reward, abs=1e-4)
    assert rollout.active.sum() == 7 * 4


def test_a_key_determines_the_run_through_train_run_and_vmap():
    keys = jax.random.split(KEY, 3)
    first, second = (ppo.train(key, CONFIG) for key in keys[:2])
    assert_same_weights(ppo.train(keys[0], CONFIG), first)
    assert_same_weights(ppo.run(keys[0], CONFIG, progress=False, callback_every=1), first)
    tags = [result.state.workers.episode.obs["tag"] for result in (first, second)]
    assert not np.isin(*tags).any()
    batch = ppo.run(keys, CONFIG, progress=False)
    np.testing.assert_array_equal(batch.state.workers.episode.obs["tag"][:2], tags)
    np.testing.assert_array_equal(batch.metrics.return_sum[0], first.metrics.return_sum)


def test_evaluation_runs_whole_episodes_and_leaves_training_alone():
    plain, evaluated = (ppo.train(KEY, CONFIG.replace(num_evals=n)) for n in (0, 2))
    assert_same_weights(plain, evaluated)
    evaluate = functools.partial(ppo.evaluate, policy=plain.policy, config=CONFIG)
    episodes = jax.vmap(lambda key: evaluate(key, num_episodes=10, deterministic=False))(
        jax.random.split(KEY, 3)
    )
    lengths = np.asarray(episodes.lengths)
    assert lengths.shape == (3, 10) and set(lengths.ravel()) == {1, 2, 3}
    np.testing.assert_array_equal(episodes.returns, lengths * (lengths + 1) / 2)


@pytest.mark.parametrize("batch_size", [None, 3])
def test_runs_that_share_an_evaluation_key_each_get_their_own_episodes(batch_size):
    def evaluate(policy):
        return ppo.evaluate(KEY, policy, CONFIG, 4, deterministic=False).returns

    policy = ppo.init(KEY, CONFIG).policy
    policies = jax.tree.map(lambda x: np.stack([x] * 3), policy)
    returns = jax.lax.map(evaluate, policies, batch_size=batch_size)
    np.testing.assert_array_equal(returns, [evaluate(policy)] * 3)


def test_evaluate_raises_the_environments_own_error():
    config = CONFIG.replace(
        env=lambda n, seed: SyncVectorEnv([lambda: Counter(raise_error, 1)] * n)
    )
    with pytest.raises(RuntimeError, match=r"^the simulator is broken"):
        ppo.evaluate(KEY, ppo.init(KEY, CONFIG).policy, config, 4)


def test_an_info_entry_that_has_not_appeared_counts_as_zero():
    with pytest.warns(UserWarning, match="'tme'; did you mean 'time'"):
        result = ppo.train(KEY, CONFIG.replace(log_info={"tme": "sum"}))
    assert (result.metrics.extras["tme"] == 0).all()


def test_env_params_sets_the_time_limit_of_a_name():
    config = create_tiny_config("gymnasium/Pendulum-v1", env_params={"max_steps_in_episode": 3})
    state = ppo.init(KEY, config)
    for limit in (3, 5):
        result = ppo.advance(state, config.replace(env_params={"max_steps_in_episode": limit}), 2)
        assert (result.metrics.episode_length == limit).all()
        state = result.state
    assert (ppo.evaluate(KEY, state.policy, config, 4).lengths == 3).all()


def test_a_sweep_scores_each_run_as_if_it_were_alone():
    sweep = ppo.sweep(KEY, CONFIG, {"gamma": [0.5, 0.99]}, num_seeds=3, progress=False)
    alone = ppo.train(jax.random.split(KEY, 3)[2], CONFIG)
    np.testing.assert_array_equal(sweep.results[1][2].metrics.return_sum, alone.metrics.return_sum)
    assert np.isin(sweep.scores, np.arange(64, 6 * 64 + 1) / 64).all()


def test_a_state_that_is_used_twice_abandons_its_episodes():
    config = CONFIG.replace(reward_model=Recorder())
    state = ppo.advance(ppo.init(KEY, config), config, 1).state
    first, second = (ppo.advance(state, config, 1) for _ in range(2))
    assert first.state.reward_state.active.all()
    steps = second.state.reward_state
    assert not steps.active[0].any() and steps.active[1:].all()
    assert state.workers.episode_sums.any()
    assert second.metrics.length_sum == steps.next_obs["time"][1:][steps.done[1:]].sum()


def test_a_vector_environment_serves_one_run_and_is_left_open():
    env = create_counters(4, 0)
    config = CONFIG.replace(env=env)
    result = ppo.train(KEY, config)
    assert_same_weights(result, ppo.train(KEY, CONFIG))
    assert np.isin(ppo.evaluate(KEY, result.policy, config, 6).returns, [1, 3, 6]).all()
    assert not env.closed
    with pytest.raises(ValueError, match="cannot serve 2 runs"):
        ppo.run(jax.random.split(KEY), config)
    with pytest.raises(ValueError, match="cannot serve 2 runs"):
        ppo.sweep(KEY, config, {"gamma": [0.9]}, num_seeds=2)
    with pytest.raises(ValueError, match="set num_envs=4"):
        ppo.train(KEY, config.replace(num_envs=2))


def raise_error():
    raise RuntimeError("the simulator is broken")


def exit_process():
    os._exit(1)


@pytest.mark.parametrize(
    ("vector_type", "fail", "message"),
    [
        (SyncVectorEnv, raise_error, "^the simulator is broken"),
        (functools.partial(AsyncVectorEnv, context="spawn"), exit_process, "^a worker.*has died"),
    ],
)
def test_a_failure_ends_the_run_and_leaves_a_checkpoint_that_resumes(
    vector_type, fail, message, tmp_path
):
    step_limit = 20

    def create_env(num_envs, seed):
        if not step_limit or num_envs == 1:
            return create_counters(num_envs, seed)
        constructors = [functools.partial(Counter, fail, step_limit)] * num_envs
        return vector_type(constructors, autoreset_mode=AutoresetMode.SAME_STEP)

    config = CONFIG.replace(env=create_env, num_envs=2, total_timesteps=5 * 16)
    options = dict(directory=tmp_path, checkpoint_seconds=0, callback_every=1, progress=False)
    with pytest.raises(RuntimeError, match=message):
        ppo.run(KEY, config, **options)
    assert count_updates(ppo.load(tmp_path, config)) == 2
    step_limit = 0
    assert count_updates(ppo.run(KEY, config, **options)) == 5


def test_another_task_with_the_same_spaces_does_not_resume(tmp_path):
    config = create_tiny_config("gymnasium/CartPole-v1", 2)
    ppo.run(KEY, config, directory=tmp_path, progress=False, **stop_after(1))
    files = read_files(tmp_path)
    with pytest.raises(ValueError, match="different run"):
        ppo.run(KEY, config.replace(env="gymnasium/CartPole-v0"), directory=tmp_path)
    assert read_files(tmp_path) == files


def test_the_command_line_trains_and_evaluates(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli, "configure_jax", lambda: None)
    arguments = f"--total-timesteps 30000 --learning-rate 1e-3 --eval-episodes 0 --out {tmp_path}"
    assert cli.main(["train", "gymnasium/CartPole-v1", *arguments.split()]) == 0
    assert cli.main(["evaluate", str(tmp_path), "--episodes", "16"]) == 0
    assert float(capsys.readouterr().out.split("evaluated return: ")[1].split()[0]) > 150


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"env_params": {"gravity": 1.0}}, ValueError, "env_params cannot reach it"),
        ({"num_devices": 2}, ValueError, "needs num_devices=1"),
        ({"env": lambda: None}, TypeError, r"must take \(num_envs, seed\)"),
        ({"env": lambda num_envs, seed: Counter()}, TypeError, "must return a Gymnasium vector"),
        ({"env": lambda num_envs, seed: create_counters(4, 0)}, ValueError, "made 4 environments"),
        ({"env": lambda n, seed: DictInfoToList(create_counters(n, 0))}, TypeError, "as a dict"),
    ],
)
def test_what_cannot_work_is_refused(changes, error, message):
    with pytest.raises(error, match=message):
        ppo.train(KEY, CONFIG.replace(**changes))
