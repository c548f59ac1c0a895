"""A sweep whose scores are known: every episode returns `reward * length`."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

import purejaxppo as ppo


@struct.dataclass
class Params:
    reward: float = 1.0
    max_steps_in_episode: int = 6
    width: int = struct.field(pytree_node=False, default=2)


@struct.dataclass
class State:
    time: jax.Array
    key: jax.Array  # typed, which NumPy cannot hold


class Wage(environment.Environment):
    default_params = Params()

    def reset_env(self, key, params):
        return jax.random.normal(key, (params.width,)), State(jnp.int32(0), key)

    def step_env(self, key, state, action, params):
        obs, state = jax.random.normal(key, (params.width,)), state.replace(time=state.time + 1)
        return obs, state, params.reward, False, {"luck": obs[0]}

    def action_space(self, params):
        return spaces.Discrete(2)


CONFIG = ppo.Config(
    env=Wage(),
    total_timesteps=5 * 8,
    num_envs=2,
    num_steps=4,
    num_epochs=1,
    num_minibatches=1,
    hidden_sizes=(4,),
    normalize_obs=False,
    normalize_reward=False,
    log_info={"luck": "sum"},
)
GRID = {"learning_rate": [1e-3, 1e-2], "env_params.reward": [-1, float("inf"), 2.5]}
SEEDS = 3  # 18 runs, which do not divide over 4 devices


def sweep(seed=0, config=CONFIG, grid=GRID, **options):
    options = {"num_seeds": SEEDS, "eval_episodes": 4, "progress": False} | options
    return ppo.sweep(jax.random.key(seed), config, grid, **options)
