"""The lifetime of a host's environments, and what a run on them saves and resumes."""

import concurrent.futures
import functools
import itertools
import json
import os
import random
import signal
import threading
import types

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from runs import (
    TIMEOUT_SECONDS,
    assert_logged,
    count_updates,
    create_tiny_config,
    read_files,
    start_python,
    stop_after,
)

import purejaxppo as ppo
from purejaxppo import envs
from purejaxppo.envs.host import registry
from purejaxppo.runtime import host_tasks, identity
from purejaxppo.sweeps import trainer

KEY = jax.random.key(0)
NUM_ENVS, NUM_STEPS, UPDATE_COUNT = 4, 8, 6
# What the environments do. One factory reads it, so that all tests share their programs.
behavior = types.SimpleNamespace()


class SimulatorError(Exception):
    pass


class TimerEnv(gymnasium.Env):
    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        behavior.on_reset()
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        obs = np.float32([self.time + behavior.get_noise()])
        return obs, behavior.get_reward(), self.time == behavior.length, False, {}


class TrackedVectorEnv(SyncVectorEnv):
    step_count = 0

    def step(self, actions):
        self.step_count += 1
        if self.num_envs == NUM_ENVS:
            behavior.on_step(self)
        return super().step(actions)


def create_envs(num_envs, seed):
    constructors = [lambda: gymnasium.wrappers.TimeLimit(TimerEnv(), behavior.limit)] * num_envs
    env = TrackedVectorEnv(constructors, autoreset_mode=behavior.mode)
    behavior.created.append(env)
    return env


CONFIG = create_tiny_config(create_envs, UPDATE_COUNT, num_evals=1, episodes_per_eval=NUM_ENVS)


@pytest.fixture(autouse=True)
def reset_behavior(monkeypatch):
    vars(behavior).update(
        created=[],
        limit=1000,
        length=11,
        mode=AutoresetMode.SAME_STEP,
        get_reward=lambda: 1.0,
        get_noise=lambda: 0.0,
        on_reset=lambda: None,
        on_step=lambda env: None,
    )
    monkeypatch.setattr(host_tasks, "CLOCK_SEED_SECONDS", 0)


def count_open():
    return sum(not env.closed for env in behavior.created)


def raise_error():
    raise SimulatorError("the simulator is broken")


def fail_after(update_count):
    """Fail in the second step of the next update. A run's first step only opens its session."""
    step = update_count * NUM_STEPS + 1
    behavior.on_step = lambda env: env.step_count == step and raise_error()


def run(directory, **options):
    return ppo.run(KEY, CONFIG, directory=directory, progress=False, **options)


def test_finished_calls_leave_no_environment_open():
    result = ppo.train(KEY, CONFIG)
    assert result.evaluations.returns.tolist() == [[11] * NUM_ENVS] and count_open() == 0
    assert ppo.evaluate(KEY, result.policy, CONFIG, NUM_ENVS).finished.all()
    assert len(ppo.demonstrate(KEY, result.policy, CONFIG, NUM_ENVS).action) == 11 * NUM_ENVS
    assert count_updates(ppo.advance(ppo.init(KEY, CONFIG), CONFIG, UPDATE_COUNT)) == UPDATE_COUNT
    assert len(behavior.created) >= 6 and count_open() == 0


def test_a_jitted_program_closes_environments_whose_state_it_discards():
    @jax.jit
    def count_episodes(keys):
        return jax.vmap(ppo.train, (0, None))(keys, CONFIG).metrics.episodes.sum()

    assert count_episodes(jax.random.split(KEY)) == 2 * NUM_ENVS * (47 // 11)
    assert count_open() == 0


def test_a_state_owns_its_environments_between_calls():
    run_count = registry.MAX_TRACED_GROUPS + 1
    states = [ppo.advance(ppo.init(KEY, CONFIG), CONFIG, 1).state for _ in range(run_count)]
    assert count_open() == run_count
    # The episodes go on, also from a copy whose original is deleted.
    states[0] = jax.device_get(states[0])
    results = [ppo.advance(state, CONFIG, 1) for state in states]
    assert [x.metrics.episodes.item() for x in results] == [NUM_ENVS] * run_count
    del states, results
    ppo.train(KEY, CONFIG)
    assert count_open() == 0


def test_only_the_latest_sessions_of_traced_states_stay_open():
    sessions, closed = registry.SessionRegistry(), []
    for index in range(registry.MAX_TRACED_GROUPS + 2):
        session = types.SimpleNamespace(close=functools.partial(closed.append, index))
        session_id = sessions.add(session, None, owner_id=1, time=0)
        sessions.suspend([session_id] if index else [])  # the first is still in use
    sessions.close_abandoned()
    assert closed == [1]


def test_threads_evaluate_at_once_and_each_gets_its_own_error():
    policy, barrier = ppo.init(KEY, CONFIG).policy, threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    evaluate = functools.partial(ppo.evaluate, KEY, policy, CONFIG, NUM_ENVS)
    evaluate()  # compiles

    def wait_then_fail(env):
        barrier.wait()
        raise SimulatorError(id(env))

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        behavior.on_step = lambda env: barrier.wait()
        for future in [pool.submit(evaluate) for _ in range(2)]:
            assert future.result().returns.tolist() == [11] * NUM_ENVS
        behavior.on_step = wait_then_fail
        errors = [future.exception() for future in [pool.submit(evaluate) for _ in range(2)]]
    assert {error.args[0] for error in errors} == set(map(id, behavior.created[-2:]))
    assert count_open() == 0


def test_threads_take_turns_on_one_vector_environment():
    config = CONFIG.replace(env=create_envs(NUM_ENVS, 0))
    evaluate = functools.partial(ppo.evaluate, KEY, ppo.init(KEY, CONFIG).policy, config, NUM_ENVS)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(evaluate) for _ in range(16)]:
            assert future.result().returns.tolist() == [11] * NUM_ENVS
    assert not config.env.closed


def test_each_entry_point_raises_the_environments_own_error_and_closes_it():
    state = ppo.init(KEY, CONFIG)
    behavior.on_step = lambda env: raise_error()
    for call in (
        lambda: ppo.collect(KEY, state, CONFIG),
        lambda: ppo.advance(state, CONFIG, 1),
        lambda: ppo.demonstrate(KEY, state.policy, CONFIG, NUM_ENVS),
    ):
        with pytest.raises(SimulatorError):
            call()
    # In the evaluation at the end of training, which has its own environments.
    behavior.on_step = lambda env: count_open() == 2 and raise_error()
    with pytest.raises(SimulatorError):
        ppo.train(KEY, CONFIG)
    behavior.on_reset = raise_error
    with pytest.raises(SimulatorError):
        ppo.init(KEY, CONFIG)
    assert count_open() == 0


@pytest.mark.parametrize("update_count", [0, 4])
def test_a_run_saves_the_last_update_before_an_exception(update_count, tmp_path):
    fail_after(update_count)
    with pytest.raises(SimulatorError):
        run(tmp_path)
    saved = ppo.load(tmp_path, CONFIG)
    assert count_updates(saved) == saved.state.update == update_count and count_open() == 0
    behavior.on_step = lambda env: None
    expected = ppo.train(KEY, CONFIG).metrics.value_loss[:update_count]
    resumed = run(tmp_path)
    np.testing.assert_array_equal(resumed.metrics.value_loss[:update_count], expected)
    assert_logged(tmp_path, resumed)
    assert count_updates(resumed) == UPDATE_COUNT and count_open() == 0


def test_a_sweep_saves_the_last_update_before_an_exception(tmp_path):
    options = dict(directory=tmp_path, eval_episodes=0, progress=False)
    sweep = functools.partial(ppo.sweep, KEY, CONFIG, {"gamma": [0.5, 0.9]}, **options)
    fail_after(4)
    with pytest.raises(SimulatorError):
        sweep()
    assert [count_updates(x) for x in ppo.load_sweep(tmp_path).results] == [4]
    assert count_open() == 0
    behavior.on_step = lambda env: None
    assert sweep().scores.tolist() == [[11], [11]] and count_open() == 0
    behavior.length = 12
    with pytest.raises(ValueError, match="different run"):
        sweep()


def test_halving_continues_its_episodes_unless_too_many_would_stay_open(monkeypatch):
    def count_episodes():
        halving = ppo.SuccessiveHalving(factor=2, num_rungs=2)
        options = dict(scheduler=halving, eval_episodes=0, progress=False)
        sweep = ppo.sweep(KEY, CONFIG, {"gamma": [0.5, 0.9]}, **options)
        assert count_open() == 0
        return sweep.results[sweep.rungs.index(1)].metrics.episodes.sum() / NUM_ENVS

    behavior.length = 15  # each of the two rungs has 24 steps, of which a restart takes one
    assert count_episodes() == 3
    monkeypatch.setattr(trainer, "MAX_PAUSED_RUNS", 1)
    assert count_episodes() == 2


def test_a_keyboard_interrupt_in_a_callback_is_saved(tmp_path):
    def interrupt(result):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, callbacks=interrupt, callback_every=3)
    assert count_updates(ppo.load(tmp_path, CONFIG)) == 3


SIGNAL_SCRIPT = """
import json, multiprocessing, os, signal, sys
import gymnasium, jax, numpy as np
import purejaxppo as ppo
from runs import count_updates, create_tiny_config

assert os.getpgrp() == os.getpid()
signal.signal(signal.SIGINT, signal.default_int_handler)

class Env(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)

    def __init__(self, number):
        self.number, self.time = number, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        if self.number and self.time == 5 * 8 + 1:
            os.killpg(os.getpgrp(), self.number)
        return np.zeros(1, np.float32), 1.0, False, False, {}

def create_envs(num_envs, seed):
    if num_envs == 1:
        return gymnasium.vector.SyncVectorEnv([lambda: Env(0)])
    return gymnasium.vector.AsyncVectorEnv([lambda n=number: Env(n), lambda: Env(0)], context=context)

config, outcomes = create_tiny_config(create_envs, num_envs=2), []
for number, context in [(signal.SIGINT, "forkserver"), (signal.SIGTERM, "forkserver"), (signal.SIGTERM, "fork")]:
    directory = f"{sys.argv[1]}/{len(outcomes)}"
    try:
        ppo.run(jax.random.key(0), config, directory=directory, progress=False)
    except (KeyboardInterrupt, SystemExit) as error:
        saved = count_updates(ppo.load(directory, config))
        outcomes.append([repr(error), saved, len(multiprocessing.active_children())])
print(json.dumps(outcomes))
"""  # noqa: E501


def test_a_signal_to_the_process_group_saves_the_last_update(tmp_path):
    process = start_python(SIGNAL_SCRIPT, tmp_path, cache=tmp_path / "jax", start_new_session=True)
    try:
        output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    errors = ["KeyboardInterrupt()", "SystemExit(143)", "SystemExit(143)"]
    assert json.loads(output) == [[error, 5, 0] for error in errors]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"limit": 2000}, "max_episode_steps of env was 1000 and is now 2000"),
        ({"get_reward": lambda: 2.0}, "another reward, 2 instead of 1, in step 1 "),
        ({"length": 200}, "another episode end in step 11 "),
        ({"get_noise": lambda: 0.5}, "another observation in step 1 "),
        ({"get_noise": random.random, "get_reward": lambda: 2.0}, "another reward"),
    ],
)
def test_a_directory_refuses_another_task(changes, message, tmp_path):
    run(tmp_path, **stop_after(1))
    files = read_files(tmp_path)
    vars(behavior).update(changes)
    with pytest.raises(ValueError, match=f"different run: .*{message}"):
        run(tmp_path)
    assert read_files(tmp_path) == files and count_open() == 0


def list_changes(change_behavior):
    env = envs.resolve(create_envs)
    saved = json.loads(json.dumps(host_tasks.describe_host_task(env)))
    change_behavior(saved)
    return host_tasks.list_task_changes(saved, host_tasks.describe_host_task(env), env.probe)


def test_the_same_task_resumes_though_its_rollouts_differ():
    assert not list_changes(lambda _: setattr(behavior, "mode", AutoresetMode.NEXT_STEP))
    assert not list_changes(lambda _: setattr(behavior, "get_noise", lambda: 1e-6))  # rounding

    def upgrade_simulator(saved):
        saved["versions"]["gymnasium"], behavior.length = "0.1", 12

    assert not list_changes(upgrade_simulator)
    # Each environment draws a reward, and the first four happen to come in equal pairs.
    draws = itertools.chain([1, 1, 2, 2, 2], itertools.repeat(1))
    get_draw = functools.cache(lambda index: next(draws))
    behavior.get_reward = lambda: get_draw(len(behavior.created))
    assert not list_changes(lambda _: None)


def test_a_change_that_starts_small_is_found_unless_rounding_could_explain_it():
    def compare(series, platform="same"):
        saved, given = (
            {"probe": {"settings": {}, "series": x}, "versions": {}, "platform": name}
            for x, name in zip(series, ("same", platform), strict=True)
        )
        return host_tasks.list_task_changes(saved, given, lambda: given["probe"])

    falls = [{"observation": [g * (t / 1000) ** 2 for t in range(1, 200)]} for g in (9.8, 9.7)]
    assert compare(falls) and not compare(falls, platform="other")
    assert compare([{"reward": [1e-6]}, {"reward": [-1e-6]}])


def test_a_stop_iteration_is_raised_as_itself():
    rewards = iter([1.0] * 3)
    behavior.get_reward = lambda: next(rewards)
    with pytest.raises(StopIteration):
        ppo.train(KEY, CONFIG)


def test_an_environment_that_is_not_deterministic_resumes(tmp_path):
    behavior.get_noise = behavior.get_reward = random.random
    run(tmp_path, **stop_after(1))
    assert count_updates(run(tmp_path)) == UPDATE_COUNT


def test_a_directory_without_a_recorded_task_resumes(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(identity, "describe_host_task", lambda env: None)
        run(tmp_path, **stop_after(1))
    assert count_updates(ppo.run(KEY, CONFIG, directory=tmp_path)) == UPDATE_COUNT
    assert "env could not be compared" in capsys.readouterr().err
