"""The contract of every adapter, checked against the suite's own `step`."""

import importlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purejaxppo as ppo
from purejaxppo import envs
from purejaxppo.envs.adapting import raw_key
from purejaxppo.envs.task import Task
from purejaxppo.support.trees import flatten_with_names

LIMIT = 3
TRAINED = [
    "brax/inverted_pendulum",
    "playground/CartpoleBalance",
    "craftax/Craftax-Classic-Symbolic-v1",
    "jumanji/Knapsack-v1",
]


class Outcome(NamedTuple):
    state: Any
    obs: Any
    reward: Any
    done: Any


def create_suite_step(name):
    """The suite's own step, on an environment separate from the adapter's."""
    suite, task = name.split("/")
    package = pytest.importorskip(envs.SUITES[suite])
    if suite == "craftax":
        maker = importlib.import_module("craftax.craftax_env")
        env = maker.make_craftax_env_from_name(task, auto_reset=False)

        def step(key, state, action):
            obs, state, reward, done, _ = env.step(raw_key(key), state, action)
            return Outcome(state, obs, reward, done)

    elif suite == "jumanji":
        env = package.make(task)

        def step(key, state, action):
            if task == "Tetris-v0":
                action = jnp.stack(jnp.divmod(action, 10))
            state, timestep = env.step(state, action)
            return Outcome(state, timestep.observation, timestep.reward, timestep.last())

    else:
        if suite == "brax":
            env = importlib.import_module("brax.envs").get_environment(task)
        else:
            env = package.registry.load(task, config_overrides={"impl": "jax"})

        def step(key, state, action):
            state = env.step(state, action)
            return Outcome(state, state.obs, state.reward, state.done > 0)

    return jax.jit(step)


def sample_action(random, spec, obs):
    if not spec.choices:
        return random.uniform(-1, 1, spec.shape).astype(np.float32)
    legal = flatten_with_names(obs).get("action_mask", np.ones(spec.choices[0], bool))
    return np.int32(random.choice(np.flatnonzero(legal)))


def flatten_values(tree, axes=0):
    """All of a tree's numbers in one row, for each index of its leading axes."""
    leaves = [np.asarray(x, float) for x in jax.tree.leaves(tree)]
    return np.concatenate([x.reshape(*x.shape[:axes], -1) for x in leaves], -1)


@pytest.mark.parametrize("name", [*TRAINED, "jumanji/Tetris-v0"])
def test_an_episode_matches_the_suite_with_truncation_separated(name):
    suite_step = create_suite_step(name)
    adapter_step = jax.jit(
        lambda limit, *args: Task(name, {"max_steps_in_episode": limit}).step(*args),
    )
    task, random = Task(name), np.random.default_rng(0)
    # The start's key and the steps' differ in kind, which must not change the state's types.
    episode = jax.jit(task.start)(jax.random.key(0))
    assert len(flatten_with_names(episode)) == len(jax.tree.leaves(episode)), (
        "files need unique names"
    )
    for time, key in enumerate(jax.random.split(jax.random.key(1, impl="rbg"), 399), 1):
        action = sample_action(random, task.action_spec, episode.obs)
        expected = suite_step(key, getattr(episode.state, "inner", episode.state), action)
        for limit in (time, time + 1):
            step = adapter_step(limit, key, episode, action)
            assert (step.terminated, step.truncated) == (expected.done, limit == time)
            np.testing.assert_allclose(
                flatten_values(step.obs), flatten_values(expected.obs), atol=1e-4
            )
            np.testing.assert_allclose(step.reward, expected.reward, atol=1e-5)
        next_state = getattr(step.state, "inner", step.state)
        np.testing.assert_allclose(
            flatten_values(next_state), flatten_values(expected.state), rtol=1e-3, atol=1e-3
        )
        episode = episode.replace(obs=step.obs, state=step.state)
        if step.terminated:
            break
    assert step.terminated == (name != "playground/CartpoleBalance"), "only that one never ends"


class Recorder:
    """A reward model whose state is the last rollout."""

    def init(self, rng, sample):
        return jax.tree.map(jnp.zeros_like, sample)

    def update(self, state, transitions, rng):
        return transitions, transitions.reward, {}


@pytest.mark.parametrize("name", TRAINED)
def test_vmapped_training_has_unique_resets_final_observations_and_valid_actions(name):
    pytest.importorskip(envs.SUITES[name.partition("/")[0]])
    config = ppo.Config(
        env=name,
        env_params={"max_steps_in_episode": LIMIT},
        total_timesteps=2 * 2 * 3 * LIMIT,
        num_envs=2,
        num_steps=3 * LIMIT,
        num_minibatches=1,
        num_epochs=1,
        hidden_sizes=(8,),
        # Hard pushes can topple the pendulum before the limit.
        log_std_init=-3.0 if name == "brax/inverted_pendulum" else 0.0,
        reward_model=Recorder(),
    )
    results = jax.vmap(ppo.train, in_axes=(0, None))(jax.random.split(jax.random.key(0)), config)
    transitions = jax.device_get(results.state.reward_state)  # [seeds, T, N, ...]
    assert not results.diverged.any()
    np.testing.assert_array_equal(results.metrics.episode_length, LIMIT)

    at_limit = np.arange(1, 3 * LIMIT + 1) % LIMIT == 0
    assert (transitions.truncated == at_limit[:, None]).all()
    obs, next_obs = flatten_values(transitions.obs, 3), flatten_values(transitions.next_obs, 3)
    follows = (next_obs[:, :-1] == obs[:, 1:]).all(-1)
    assert (follows == ~at_limit[:-1, None]).all()

    starts = obs[:, ::LIMIT].reshape(-1, obs.shape[-1])
    assert len(np.unique(starts, axis=0)) == len(starts) == 12

    if transitions.action_spec.choices:
        assert (
            (transitions.action >= 0) & (transitions.action < transitions.action_spec.choices[0])
        ).all()
    else:
        np.testing.assert_array_equal(results.policy.action_bounds, [[[-1]] * 2, [[1]] * 2])
        assert (np.abs(transitions.action) <= 1).all()
    if (mask := flatten_with_names(transitions.obs).get("action_mask")) is not None:
        assert np.take_along_axis(mask, transitions.action[..., None], -1).all()


@pytest.mark.parametrize("name", TRAINED)
def test_names_are_listed_and_a_misspelt_one_is_corrected(name):
    pytest.importorskip(envs.SUITES[name.partition("/")[0]])
    assert {name, "CartPole-v1"} <= set(envs.list_installed_names())
    with pytest.raises(ValueError, match=f"did you mean '{name}'"):
        ppo.Config(env=name[:-5] + name[-4:])
