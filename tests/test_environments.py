"""gymnax's environments and wrappers, users' own objects, and `env_params`."""

import collections
import dataclasses

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment
from gymnax.wrappers import compat, purerl
from probes import (
    PROBE,
    CounterEnv,
    Params,
    Probe,
    assert_trees_close,
    create_learning_config,
    create_small_config,
)

import purejaxppo as ppo
from purejaxppo.envs import GYMNAX_NAMES, resolve
from purejaxppo.envs.params import resolve_params
from purejaxppo.envs.task import Task

KEY = jax.random.key(0)
NAMES = [name for name in GYMNAX_NAMES if name != "MNISTBandit-bsuite"]  # that one downloads data


def test_the_names_are_those_of_gymnax():
    assert sorted(GYMNAX_NAMES) == sorted(gymnax.registered_envs)


@pytest.mark.parametrize("name", NAMES)
def test_every_name_traces_a_rollout_with_traced_params(name):
    config = create_small_config(name, env_params=resolve(name).default_params)
    state = ppo.init.eval_shape(KEY, config)
    next_state, rollout = jax.eval_shape(ppo.collect, KEY, state, config)
    assert (rollout.reward.shape, rollout.reward.dtype) == ((16, 8), np.float32)
    assert jax.tree.leaves(next_state) == jax.tree.leaves(state)  # weak types too: no second trace


def test_only_the_tasks_that_end_at_their_limit_are_not_bootstrapped():
    ending = {name.partition("-")[0] for name in NAMES if resolve(name).limit_is_end}
    assert ending == {
        "DiscountingChain",
        "BernoulliBandit",
        "GaussianBandit",
        "MetaMaze",
        "PointRobot",
    }
    assert resolve(purerl.LogWrapper(gymnax.make("PointRobot-misc")[0])).limit_is_end


def test_a_discrete_observation_is_one_hot_and_not_scaled():
    policy = ppo.init.eval_shape(KEY, create_small_config("FrozenLake-misc")).policy
    assert policy.params["actor"]["torso"]["mlp"]["dense_0"]["kernel"].shape == (16, 16)
    assert policy.obs_stats == {}


class DoubledReward(purerl.GymnaxWrapper):
    def step(self, *args):
        obs, state, reward, *rest = self._env.step(*args)
        return obs, state, 2 * reward, *rest


def test_wrappers_are_not_skipped_and_preserve_truncation():
    env = compat.LegacyStepAPIWrapper(purerl.LogWrapper(DoubledReward(PROBE)))
    config = create_learning_config(
        env,
        env_params={"cue_scale": 1.0, "step_reward": 0.5, "cue_reward": 0.25},
        log_info={"returned_episode_returns": "final"},
    )
    result = ppo.train(KEY, config)
    np.testing.assert_allclose(result.policy.value([[-1, 0], [1, 0]]), [5, 15], 0.03)
    logged = result.metrics.extras["returned_episode_returns"]
    np.testing.assert_allclose(logged, result.metrics.episode_return, 1e-6)


def take_steps(env, count):
    task = Task(env)

    def step(episode, key):
        step = task.step(key, episode, task.action_spec.create_placeholder())
        return episode.replace(obs=step.obs, state=step.state), step

    return jax.jit(lambda: jax.lax.scan(step, task.start(KEY), jax.random.split(KEY, count))[1])()


def test_an_override_of_step_is_not_skipped():
    class BonusReward(Probe):
        def step(self, *args):
            obs, state, reward, *rest = super().step(*args)
            return obs, state, reward + 2, *rest

    assert take_steps(BonusReward(), 2).reward.tolist() == [3, 3]


def test_within_an_episode_the_observation_is_the_one_that_a_wrapper_returns():
    class Shifted(purerl.GymnaxWrapper):
        def step(self, *args):
            obs, *rest = self._env.step(*args)
            return obs + 7, *rest

    np.testing.assert_array_equal(take_steps(Shifted(PROBE), 2).obs, 7)


class WeaklyTyped(CounterEnv):
    """Python scalars, a key in the state, and a reward of shape [1]."""

    def reset(self, key, params):
        return jnp.zeros(1), {"count": 0, "key": key}

    def step(self, key, state, action, params):
        obs, count, _, *rest = super().step(key, state["count"], action, params)
        return obs, {"count": count, "key": key}, jnp.array([2]), *rest


def test_a_users_own_object_trains_and_evaluates():
    result = ppo.train(KEY, create_small_config(WeaklyTyped(), num_evals=1))
    assert (result.metrics.episode_return, result.metrics.episode_length) == (6, 3)
    np.testing.assert_array_equal(result.evaluations.returns, 6)


def create_modified_env(change):
    class Changed(CounterEnv):
        def step(self, *args):
            return change(*super().step(*args))

    return Changed()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o, s, r, te, tr, i: (o, s, r, te | tr, {}), "five values"),
        (lambda o, s, r, te, tr, i: (o, s, r, te, tr, {}), "last observation"),
    ],
)
def test_a_step_that_hides_its_time_limit_is_refused_unless_not_bootstrapped(change, message):
    config = create_small_config(create_modified_env(change))
    with pytest.raises(ValueError, match=f"{message}.*bootstrap_truncation=False"):
        ppo.train.trace(KEY, config)
    ppo.train.trace(KEY, config.replace(bootstrap_truncation=False))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o, s, r, *rest: (o, s, jnp.ones(3), *rest), r"reward of shape \(3,\)"),
        (lambda o, *rest: (jnp.ones(2), *rest), r"float32\[1\] after reset but float32\[2\]"),
        (lambda o, s, *rest: (o, s + 0.5, *rest), r"state is int32\[\] after reset but float32"),
        (lambda *x: (*x[:5], {"final_observation": jnp.ones(2)}), "final_observation"),
        (lambda *x: x[:4], "returned 4 values"),
    ],
)
def test_a_step_with_wrong_shapes_is_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=f"Changed: .*{message}"):
        ppo.train.trace(KEY, create_small_config(create_modified_env(change)))


@struct.dataclass
class Sized:
    max_steps_in_episode: int = 5
    size: int = struct.field(pytree_node=False, default=3)
    goal: jax.Array = struct.field(default_factory=lambda: jnp.zeros(2))


@pytest.mark.parametrize(
    ("defaults", "given", "message"),
    [
        (Params(), {"step_rewrd": 1.0}, "did you mean 'step_reward'"),
        (Params(), {"step_reward": "1"}, "must be a number"),
        (Params(), {"step_reward": [1.0, 2.0]}, "one number.*vmap"),
        (Params(), Sized(), "takes a probes.Params"),
        (Sized(), {"size": 4}, r"static.*default_params\.replace\(size="),
    ],
)
def test_bad_env_params_are_refused(defaults, given, message):
    env = Probe()
    env.default_params = defaults
    with pytest.raises((TypeError, ValueError), match=message):
        ppo.train.trace(KEY, create_small_config(env, env_params=given))


def test_env_params_of_any_record_type_can_be_overridden():
    named = collections.namedtuple("Named", ["mass", "limit"])
    slotted = dataclasses.make_dataclass("Slotted", ["mass", "limit"], slots=True)
    for kind in (dict, named, slotted):
        changed = resolve_params(kind(mass=1.0, limit=5), {"mass": 2})
        assert repr(changed) == repr(kind(mass=2.0, limit=5))
    goal = resolve_params(Sized(), {"goal": (1, 2)}).goal
    assert_trees_close(goal, np.array([1.0, 2.0]))
    assert goal.dtype == np.float32
    # A subclass that left gymnax's own default_params in place.
    assert resolve_params(environment.EnvParams(), own := Sized()) is own
