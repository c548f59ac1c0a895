"""What training carries from one update to the next, and what it returns."""

import jax
import numpy as np

from purejaxppo.algorithm.metrics import EvaluationCurve, Metrics
from purejaxppo.config.pytree import Config
from purejaxppo.divergence import Divergence as Divergence
from purejaxppo.envs.task import Episode
from purejaxppo.maths.counting import Count
from purejaxppo.networks.actor_critic import Memory
from purejaxppo.policy import Policy
from purejaxppo.support.trees import Batchable, PyTree, Struct


class EnvBatchState(Struct):
    """The state of N environments: arrays are [N, ...], and those of each agent [N * A, ...]."""

    episode: Episode
    episode_start: jax.Array  # the observation is the first of its episode
    memory: Memory
    reference_memory: Memory
    # The return, length and `log_info` sums so far: [N, 2 + logged], or [N, A, 2 + logged].
    episode_sums: jax.Array
    discounted_return: jax.Array
    opponent_index: jax.Array | None = None  # of the current game; see `opponents`


class PoolHistory(Struct):
    """The last replacement in the pool of opponents."""

    retired: PyTree  # the actor that it removed
    snapshot_count: jax.Array  # the number of replacements so far
    last_update: jax.Array  # the value of `State.update` when it took place


class State(Batchable, Struct):
    """Everything that a run needs in order to continue."""

    seed: jax.Array  # raw key data; each update derives its keys from this and its index
    update: jax.Array  # the number of completed updates
    step_count: Count
    policy: Policy
    optimizer_state: PyTree
    kl_scale: jax.Array  # what `kl_target` has multiplied the KL coefficient by
    reward_state: PyTree
    workers: EnvBatchState
    divergence: Divergence
    evaluations: EvaluationCurve | None
    opponents: PyTree = None  # the actors [num_opponents, ...] of past policies
    pool_history: PoolHistory | None = None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.update)

    @property
    def timesteps(self) -> np.ndarray:
        return self.step_count.value


class Result(Batchable, Struct):
    """A run's state, the metrics of the updates just made, and its config."""

    state: State
    metrics: Metrics
    config: Config

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.state.batch_shape

    @property
    def policy(self) -> Policy:
        return self.state.policy

    @property
    def evaluations(self) -> EvaluationCurve | None:
        """The `num_evals` evaluations; None if there are none."""
        return self.state.evaluations

    @property
    def diverged(self) -> jax.Array:
        """Whether any update was not applied; `state.divergence` has the first and its cause."""
        return self.state.divergence.update > 0

    def __repr__(self) -> str:
        runs = f", batch_shape={self.batch_shape}" if self.batch_shape else ""
        return f"Result(env={self.config.env!r}, updates={self.metrics.episodes.shape[-1]}{runs})"
