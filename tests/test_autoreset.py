"""The pool that serves fresh starts where a reset is costly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purejaxppo as ppo
from purejaxppo.algorithm.context import Context
from purejaxppo.envs.base import Env, Step
from purejaxppo.envs.spaces import Discrete
from purejaxppo.kernels.xla_backend import create_xla_backend

KEYS = jax.random.split(jax.random.key(0), 3)
NUM_ENVS, NUM_STEPS = 20, 12


class Tagged(Env):
    """Shows its start's random tag and its time. Each step ends it with the params' chance."""

    name, default_params, costly_reset = "Tagged", None, True

    def __init__(self, on_reset=None):
        self.on_reset = on_reset

    def reset(self, key, params):
        obs = jnp.append(jax.random.uniform(key, (2,)), 0.0)
        if self.on_reset:
            jax.debug.callback(self.on_reset, obs)
        return obs, obs

    def step(self, key, state, action, params):
        ends, obs = jax.random.uniform(key) < params["chance"], state.at[2].add(1)
        return Step(obs, obs, 0.0, ends & (action == 0), ends & (action == 1), {})

    def action_space(self, params):
        return Discrete(2)


TAGGED = Tagged()


@functools.partial(jax.jit, static_argnums=2)
def two_rollouts(key, chance, env=TAGGED):
    """Observations [2T, N, 3], what each step led to, and whether it ended the episode."""
    config = ppo.Config(
        env=env, env_params={"chance": chance}, num_envs=NUM_ENVS, num_steps=NUM_STEPS
    )

    def collect(state, key):
        state, rollout = ppo.collect(key, state, config)
        return state, (rollout.obs, rollout.next_obs, rollout.done)

    _, played = jax.lax.scan(collect, ppo.init(key, config), jax.random.split(key))
    return jax.tree.map(jnp.concatenate, played)


# From no end at all to every environment at once, which is many times the pool's size.
@pytest.mark.parametrize("chance", [0.0, 0.02, 0.4, 1.0])
def test_every_ended_episode_and_no_other_gets_a_start_never_used_before(chance):
    obs, next_obs, done = jax.device_get(two_rollouts(KEYS[0], chance))
    ended = done[:-1]
    assert abs(done.mean() - chance) < 0.1
    np.testing.assert_array_equal(obs[1:][~ended], next_obs[:-1][~ended])
    starts = np.concatenate([obs[0], obs[1:][ended]])
    assert (starts[:, 2] == 0).all()
    assert len(np.unique(starts, axis=0)) == len(starts)
    assert (starts[:, :2] > 0).any(-1).all(), "the pool's placeholders were served"


def test_vmapped_runs_that_refill_at_different_times_match_runs_made_alone():
    chances = [0.0, 0.1, 1.0]
    together = jax.vmap(two_rollouts)(KEYS, jnp.array(chances))
    for run_index, (key, chance) in enumerate(zip(KEYS, chances, strict=True)):
        for batched, alone in zip(together, two_rollouts(key, chance), strict=True):
            np.testing.assert_array_equal(batched[run_index], alone)


def test_resets_are_paid_for_only_as_episodes_end():
    resets = []
    env = Tagged(resets.append)
    for chance in (0.0, 0.1):
        resets.clear()
        done = two_rollouts(KEYS[0], chance, env)[2]
        jax.effects_barrier()
        spare = len(resets) - NUM_ENVS - done.sum()
        assert 0 <= spare <= (NUM_ENVS if chance else 0)


@pytest.mark.parametrize("chance", [0.04, 0.5])
def test_an_accelerator_repeats_a_start_only_after_num_envs_resets(accelerator, chance):
    config = ppo.Config(
        TAGGED, env_params={"chance": chance}, num_envs=NUM_ENVS, num_steps=NUM_STEPS
    )

    @jax.jit
    def collect(config):
        context = Context.from_config(config)
        return create_xla_backend(config).collect_rollout(
            KEYS[1], ppo.init(KEYS[0], config), context
        )[1]

    rollout = jax.device_get(collect(config))
    ended = rollout.done[:-1]
    np.testing.assert_array_equal(rollout.obs[1:][~ended], rollout.next_obs[:-1][~ended])
    starts = rollout.obs[1:][ended]
    assert (len(starts) > NUM_ENVS) == (chance == 0.5) and (starts[:, 2] == 0).all()
    distinct = np.unique(np.concatenate([rollout.obs[0], starts]), axis=0)
    assert len(distinct) == NUM_ENVS + min(len(starts), NUM_ENVS) > NUM_ENVS
