"""Environments whose values and optimal policies are known. Params set the task, so that many tasks
share one compiled trainer."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

import purejaxppo as ppo

UNREACHABLE_STEP = 10**6


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 5
    terminal_step: int = UNREACHABLE_STEP  # the step that terminates
    cue_scale: float = 0.0  # the observation is [cue, time], each times its scale
    time_scale: float = 0.0
    step_reward: float = 1.0  # for every step
    terminal_reward: float = 0.0
    cue_reward: float = 0.0  # times the cue
    action_reward: float = 0.0  # times the action, as -1 or 1
    match_reward: float = 0.0  # times both
    low: float = -1.0
    high: float = 1.0
    optimal_action: float = 0.0  # the continuous action with zero cost


@struct.dataclass
class State(environment.EnvState):
    cue: jax.Array  # -1 or 1, drawn for each episode


class Probe(environment.Environment):
    """By default: a constant observation, a reward of 1 and a limit of 5 steps."""

    default_params = Params()

    def reset_env(self, key, params):
        state = State(time=jnp.int32(0), cue=jax.random.rademacher(key, (), jnp.float32))
        return self.get_obs(state, params), state

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        terminated = state.time >= params.terminal_step
        reward = (
            params.step_reward + params.terminal_reward * terminated + params.cue_reward * state.cue
        )
        reward += self.compute_action_reward(action, state, params)
        info = {"time": state.time, "action": jnp.sum(action)}
        return self.get_obs(state, params), state, reward, terminated, info

    def compute_action_reward(self, action, state, params):
        return (params.action_reward + params.match_reward * state.cue) * (2 * action - 1)

    def get_obs(self, state, params):
        return jnp.array([params.cue_scale * state.cue, params.time_scale * state.time])

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(-jnp.inf, jnp.inf, (2,))


class ContinuousProbe(Probe):
    """A probe with one continuous action, which it does not clip."""

    def compute_action_reward(self, action, state, params):
        return -jnp.square((action[0] - params.optimal_action) / (params.high - params.low))

    def action_space(self, params):
        return spaces.Box(params.low, params.high, (1,))


class CounterEnv:
    """An environment with no base class that counts to 3, then resets itself."""

    def reset(self, key, params):
        return jnp.zeros(1), jnp.int32(0)

    def step(self, key, count, action, params):
        truncated, final = count == 2, jnp.ones(1) + count
        obs, count = jnp.where(truncated, 0.0, final), jnp.where(truncated, 0, count + 1)
        return obs, count, 1.0, False, truncated, {"final_observation": final}

    def action_space(self, params):
        return spaces.Discrete(2)


PROBE, CONTINUOUS_PROBE = Probe(), ContinuousProbe()
ROLLOUT_SIZE = 128


def create_small_config(env=PROBE, updates=1, **fields):
    """Rollouts of 8 environments by 16 steps, and tiny networks."""
    sizes = dict(num_envs=8, num_steps=16, num_minibatches=2, hidden_sizes=(16,))
    params = {"env_params": Params()} if isinstance(env, Probe) else {}
    return ppo.Config(env, total_timesteps=updates * ROLLOUT_SIZE, **sizes | params | fields)


def create_learning_config(env=PROBE, **fields):
    """Enough training to solve any of the probes."""
    return create_small_config(env, 200, **dict(learning_rate=1e-2, gamma=0.9) | fields)


def assert_trees_close(actual, expected, tolerance=0.0):
    actual, expected = jax.device_get((actual, expected))
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, actual_leaf), expected_leaf in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        np.testing.assert_allclose(
            actual_leaf, expected_leaf, tolerance, tolerance, err_msg=jax.tree_util.keystr(path)
        )
