"""Small environments with several agents or two players."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

from purejaxppo.envs.adapting import Limit
from purejaxppo.envs.base import Env, Step
from purejaxppo.envs.spaces import Discrete


@struct.dataclass
class RelayParams(environment.EnvParams):
    max_steps_in_episode: int = 4
    garbage: float = 0.0


@struct.dataclass
class RelayState(environment.EnvState):
    cues: jax.Array  # [3], each 0 or 1


class Relay(environment.Environment):
    """Agents 0 and 1 terminate after 1 and 2 steps, and agent 2 reaches the time limit.

    An agent observes its cue and the time, and earns 1 + (action == cue). Once it has finished,
    `garbage` is added to both.
    """

    default_params = RelayParams()
    lengths = (1, 2, 99)

    def observe(self, state, params):
        obs = jnp.stack([state.cues, jnp.full(3, state.time)], 1).astype(jnp.float32)
        return obs + params.garbage * (state.time > jnp.array(self.lengths))[:, None]

    def reset_env(self, key, params):
        state = RelayState(time=0, cues=jax.random.randint(key, (3,), 0, 2))
        return self.observe(state, params), state

    def step_env(self, key, state, action, params):
        after = self.reset_env(key, params)[1].replace(time=state.time + 1)
        lengths = jnp.array(self.lengths)
        reward = 1.0 + (action == state.cues) + params.garbage * (after.time > lengths)
        info = {"time": after.time}
        return self.observe(after, params), after, reward, after.time == lengths, info

    def action_space(self, params):
        return spaces.Discrete(2)


class Nim(Env):
    """Players take 1 or 2 of 4 to 7 tokens, and taking the last wins. A multiple of 3 loses.

    With `bonus_turn`, the player who takes the fifth-last token moves again.
    """

    name, default_params, is_turn_based = "Nim", Limit(100), True
    privileged_inputs = ("player",)

    def __init__(self, bonus_turn=False):
        self.bonus_turn = bonus_turn

    def reset(self, key, params):
        count = jax.random.randint(key, (), 4, 8)
        obs = {"count": count, "player": jnp.int32(0), "action_mask": jnp.ones(2, bool)}
        return obs, (obs, jnp.int32(0))

    def step(self, key, state, action, params):
        (obs, time), player = state, state[0]["player"]
        count = obs["count"] - 1 - action
        moves_again = self.bonus_turn & (count == 4)
        obs = {
            "count": count,
            "player": jnp.where(moves_again, player, 1 - player),
            "action_mask": jnp.stack([True, count > 1]),
        }
        reward = (count == 0) * (1 - 2 * player)
        truncated = time + 1 >= params.max_steps_in_episode
        return Step(obs, (obs, time + 1), reward, count == 0, truncated, {})

    def action_space(self, params):
        return Discrete(2)

    def observation_space(self, params):
        return {"count": Discrete(8)}


@struct.dataclass
class DuelState(environment.EnvState):
    last_action: jax.Array


@dataclasses.dataclass(frozen=True)
class Duel(environment.Environment):
    """Each player moves once, and action 1 scores a point. The player with more points wins."""

    is_turn_based = True
    default_params = environment.EnvParams(max_steps_in_episode=10)

    def observe_state(self, state):
        return {"obs": jnp.ones(1), "player": state.time % 2, "action_mask": jnp.ones(2, bool)}

    def compute_reward(self, state, action):
        return jnp.where(state.time == 1, state.last_action - action, 0)

    def reset_env(self, key, params):
        state = DuelState(time=jnp.int32(0), last_action=jnp.int32(0))
        return self.observe_state(state), state

    def step_env(self, key, state, action, params):
        after = DuelState(time=state.time + 1, last_action=action)
        reward = self.compute_reward(state, action)
        return self.observe_state(after), after, reward, after.time == 2, {}

    def action_space(self, params):
        return spaces.Discrete(2)


@struct.dataclass
class StaggeredParams(environment.EnvParams):
    max_steps_in_episode: int = 10
    finished_value: float = 0.0


@dataclasses.dataclass(frozen=True)
class Staggered(environment.Environment):
    """Agent i terminates at step `lengths[i]`, and earns `rewards[i]` at each step until then.

    From its last step on it observes `finished_value`, which is afterwards also its `cost`.
    """

    lengths: tuple = (1, 2, 6)
    rewards: tuple = (35.0, -17.5, 0.0)
    obs_size: int = 2
    default_params = StaggeredParams()

    def reset_env(self, key, params):
        obs = jax.random.uniform(key, (len(self.lengths), self.obs_size))
        return obs, environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        time, lengths = state.time + 1, jnp.array(self.lengths)
        obs = self.reset_env(key, params)[0]
        info = {
            "success": time == lengths,
            "cost": jnp.where(time > lengths, params.finished_value, 1.0),
            "agent_time": jnp.full(len(lengths), time),
            "team_cost": 1.0,
            "team_time": time,
        }
        obs = jnp.where((time >= lengths)[:, None], params.finished_value, obs)
        return obs, state.replace(time=time), jnp.array(self.rewards), time == lengths, info

    def action_space(self, params):
        return spaces.Discrete(2)
