"""Small problems on which every kernel can be compared with XLA."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config.pytree import Config
from purejaxppo.envs.base import Env, Step
from purejaxppo.envs.spaces import Box, Discrete
from purejaxppo.envs.task import Task
from purejaxppo.maths.losses import Batch
from purejaxppo.networks.architecture import Architecture
from purejaxppo.policy import Policy
from purejaxppo.support.trees import PyTree, merge_axes, split_axis

NUM_STEPS, NUM_ENVS, SIZE = 4, 40, 3  # SIZE is that of an observation and of the actor's head
TIME_LIMIT = 3


class ProbeEnv(Env):
    """Its step uses the functions of the classic-control tasks.

    Its state is the time, a phase and a position. No rounding error can change when it ends.
    """

    name, default_params = "probe", None

    def __init__(self, is_discrete: bool) -> None:
        self.is_discrete = is_discrete

    def reset(self, key: jax.Array, params: None) -> tuple[jax.Array, PyTree]:
        phase = jax.random.uniform(key, maxval=7.0)
        return jnp.zeros(SIZE), (jnp.int32(0), phase, jnp.float32(0))

    def step(self, key: jax.Array, state: PyTree, action: jax.Array, params: None) -> Step:
        time, phase, position = state[0] + 1, state[1], 0.5 * state[2] + action.sum()
        obs = jnp.stack([jnp.sin(position + phase), jnp.cos(position), phase * time % 2.5])
        terminated, truncated = (phase < 3) & (time % 2 == 0), time == TIME_LIMIT
        return Step(obs, (time, phase, position), jnp.log(2 + obs[0]), terminated, truncated, {})

    def action_space(self, params: None) -> Box | Discrete:
        return Discrete(SIZE) if self.is_discrete else Box(-1.0, 1.0, (SIZE,))


class Probe(NamedTuple):
    """Random inputs of every kernel; the arrays are [T, N, ...]."""

    config: Config
    policy: Policy
    batch: Batch
    noise: jax.Array


def create_probe(is_discrete: bool) -> Probe:
    """NumPy draws the values, since compiling `init` would take longer than the check."""
    random = np.random.default_rng(0)

    def draw(*shape: int) -> PyTree:
        return 0.2 * random.standard_normal(shape, np.float32)

    sizes = {"num_envs": NUM_ENVS, "num_steps": NUM_STEPS, "num_epochs": 1, "num_minibatches": 1}
    config = Config(ProbeEnv(is_discrete), normalize_obs=False).replace(**sizes)
    task, obs = Task.from_config(config), draw(NUM_STEPS, NUM_ENVS, SIZE)
    architecture = Architecture.from_config(config, task.input_specs(obs[0, 0]), task.action_spec)
    shapes = jax.eval_shape(
        lambda: Policy.create(jax.random.key(0), architecture, obs[0], 0.0, None)
    )
    policy = jax.tree.map(lambda x: draw(*x.shape).astype(x.dtype), shapes)
    policy = policy.replace(action_bounds=task.action_bounds())
    # Large noise keeps a discrete choice far from a tie, which rounding could break either way.
    noise = draw(*obs.shape) * (50 if is_discrete else 1)

    @jax.jit
    def create_batch(head: jax.Array, scalars: jax.Array) -> Batch:
        distribution = split_axis(policy.create_distribution(head, merge_axes(obs)), obs.shape[:2])
        action = distribution.sample_from(noise)
        return Batch(obs, action, distribution, distribution.log_prob(action), *scalars)

    batch = create_batch(draw(NUM_STEPS * NUM_ENVS, SIZE), draw(3, NUM_STEPS, NUM_ENVS))
    return Probe(config, policy, batch, noise)
