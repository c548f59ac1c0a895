"""The arguments of `config.loss`, for code that inspects it by tracing."""

import jax
import jax.numpy as jnp

from purejaxppo.algorithm.epochs import Sequences
from purejaxppo.algorithm.state import State
from purejaxppo.config.pytree import Config
from purejaxppo.envs.task import Task
from purejaxppo.maths.distributions import Distribution
from purejaxppo.maths.losses import Batch, Outputs
from purejaxppo.networks.architecture import ROLES
from purejaxppo.policy import Policy
from purejaxppo.support.trees import create_zeros, split_axis


def create_example_minibatch(state: State, config: Config) -> tuple[Outputs, Batch]:
    """Return a placeholder minibatch and its outputs, without tracing the environment."""
    task = Task.from_config(config)
    size = config.rollout_size * task.env.rows_per_env // config.num_minibatches
    rows = task.add_world_state(task.merge_agents(state.workers.episode.obs))
    obs = create_zeros(jax.tree.map(lambda x: x[0], rows), size)

    def create_distribution(policy: Policy) -> Distribution:
        head = create_zeros(policy.params["actor"]["head"]["bias"], size)
        return policy.create_distribution(head, obs)

    distribution, frozen = create_distribution(state.policy), config.reference_policy
    reference = None if frozen is None else create_distribution(frozen)
    zeros, flags = jnp.zeros(size, jnp.float32), jnp.zeros(size, bool)
    samples = (obs, distribution.mode(), distribution, zeros, zeros, zeros, zeros, reference)
    batch = Batch(*samples, next_obs=obs, reward=zeros, terminated=flags, truncated=flags)
    if task.env.agent_count or task.env.runs_on_host or config.num_opponents:
        batch = batch.replace(weight=zeros)
    data = Sequences(*split_axis((batch, flags), (1, size)), state.policy.initial_memory(size))
    return data.apply_networks(state.policy, ROLES)
