"""Write an environment in JAX, check it, and train on it."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

import purejaxppo as ppo

type Params = environment.EnvParams


@struct.dataclass
class State(environment.EnvState):
    position: jax.Array  # [2]


class ReachOrigin(environment.Environment):
    """A point moves in the plane. Each step costs 1, until it is near the origin."""

    default_params = environment.EnvParams(max_steps_in_episode=50)

    def reset_env(self, key: jax.Array, params: Params) -> tuple[jax.Array, State]:
        position = jax.random.uniform(key, (2,), minval=-1, maxval=1)
        return position, State(time=0, position=position)

    def step_env(self, key: jax.Array, state: State, action: jax.Array, params: Params) -> tuple:
        position = jnp.clip(state.position + 0.2 * action, -1, 1)
        terminated = jnp.linalg.norm(position) < 0.2  # the time limit is not a termination
        return position, State(time=state.time + 1, position=position), -1.0, terminated, {}

    def action_space(self, params: Params) -> spaces.Box:
        return spaces.Box(-1.0, 1.0, (2,))


ppo.check_env(ReachOrigin())
config = ppo.Config(ReachOrigin(), total_timesteps=50_000, learning_rate=3e-3)
policy = ppo.train(jax.random.key(0), config).policy
mean_length = ppo.evaluate(jax.random.key(1), policy, config).lengths.mean()
print(f"the point reaches the origin in {mean_length:.1f} steps on average")
