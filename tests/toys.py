"""Small environments and modules for the tests of networks, spaces and rewards."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx, struct
from gymnax.environments import environment, spaces

import purejaxppo as ppo


@struct.dataclass
class ToyParams(environment.EnvParams):
    max_steps_in_episode: int = 3
    gain: float = 1.0


@struct.dataclass
class ToyState(environment.EnvState):
    cue: jax.Array  # [3], uniform in (-1, 1) and new at every step


@dataclasses.dataclass(eq=False)
class Toy(environment.Environment):
    """Shows `show(state, params)` and pays `pay(state, action, params)` until the time limit."""

    actions: Any = dataclasses.field(default_factory=lambda: spaces.Discrete(3))
    show: Callable = lambda state, params: state.cue
    pay: Callable = lambda state, action, params: state.cue[0] * jnp.sum(action)
    observations: Any = None

    @property
    def default_params(self):
        return ToyParams()

    def reset_env(self, key, params):
        state = ToyState(time=0, cue=jax.random.uniform(key, (3,), minval=-1))
        return self.show(state, params), state

    def step_env(self, key, state, action, params):
        after = self.reset_env(key, params)[1].replace(time=state.time + 1)
        return self.show(after, params), after, self.pay(state, action, params), False, {}

    def action_space(self, params=None):
        return self.actions

    def observation_space(self, params):
        return self.observations


def create_toy_config(env, **changes):
    """A config that is quick to compile and to run."""
    sizes = {"num_envs": 4, "num_steps": 8, "num_minibatches": 2, "num_epochs": 1}
    widths = {"hidden_sizes": (8,), "memory_size": 4, "total_timesteps": 96}
    return ppo.Config(env, **sizes | widths | changes)


def trace_init(config):
    """The shapes of a first state, found without compiling."""
    return jax.eval_shape(ppo.init, jax.random.key(0), config)


def join(obs):
    return jnp.concatenate([x.reshape(len(x), -1) for x in jax.tree.leaves(obs)], -1)


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.tanh(nn.LayerNorm()(nn.Dense(8)(join(obs))))


class NNXNet(nnx.Module):
    """Reads the first three numbers of any observation."""

    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(3, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)])

    def __call__(self, obs):
        return self.layers[1](jnp.tanh(self.layers[0](join(obs)[:, :3])))


def jit_unoptimized(function):
    """Jit a function whose run is so short that optimising its machine code would not pay."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
