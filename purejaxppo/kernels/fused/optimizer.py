"""One thread's part of an optimiser step: clipping, Adam, `kl_stop` and the metrics' totals."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from purejaxppo.algorithm.optimizer import apply_adam, compute_clip_factor, get_learning_rates
from purejaxppo.config.pytree import Config
from purejaxppo.kernels.compiler import intrinsics
from purejaxppo.kernels.compiler.intrinsics import Buffer
from purejaxppo.support.trees import PyTree, select_tree


class Totals(NamedTuple):
    """Sums over the minibatches that were evaluated, as float32."""

    metrics: jax.Array  # [metric_count]
    grad_norm: jax.Array
    evaluated: jax.Array
    applied: jax.Array  # one fewer than `evaluated` once `kl_stop` has ended the update

    @classmethod
    def from_vector(cls, vector: jax.Array) -> "Totals":
        return cls(vector[:-3], *vector[-3:])

    def to_vector(self) -> jax.Array:
        return jnp.hstack(self)


def load_step_index(totals: Buffer) -> jax.Array:
    """Return the index of the next minibatch, in a kernel that takes one gradient step."""
    vector = intrinsics.load(totals, 0, np.arange(len(totals)))
    return Totals.from_vector(vector).evaluated.astype(jnp.int32)


class TrainState(NamedTuple):
    """Each of the first three is a flat vector [P], or a thread's part of it."""

    params: PyTree
    first_moment: PyTree
    second_moment: PyTree
    totals: PyTree  # `Totals` as a vector

    @property
    def is_running(self) -> jax.Array:
        totals = Totals.from_vector(self.totals)
        return totals.applied == totals.evaluated


class KernelOptimizer(NamedTuple):
    config: Config
    initial_count: jax.Array  # Adam's step count before this update
    kl_index: int  # of approx_kl among the metrics
    actor_size: int  # the actor's parameters come first in the flat vector

    def apply_gradients(
        self,
        state: TrainState,
        gradients: PyTree,
        squared_norms: jax.Array,
        metrics: jax.Array,
        is_critic: jax.Array,
    ) -> TrainState:
        """Clip and take an Adam step, given both networks' `squared_norms` [2]."""
        config, totals = self.config, Totals.from_vector(state.totals)
        rates = get_learning_rates(config)
        rate = jnp.where(is_critic, rates["critic"], rates["actor"])
        if config.max_grad_norm is not None:
            own_norm = jnp.where(is_critic, squared_norms[1], squared_norms[0])
            squared_norm = squared_norms.sum() if config.clips_networks_together else own_norm
            factor = compute_clip_factor(squared_norm, config.max_grad_norm)
            gradients = jax.tree.map(lambda gradient: gradient * factor, gradients)
        count = self.initial_count + totals.applied.astype(jnp.int32)
        with intrinsics.approximate_math():
            params, adam = apply_adam(
                state.params, optax.ScaleByAdamState(count, *state[1:3]), gradients, rate
            )
        stepped, is_applied = (params, adam.mu, adam.nu), jnp.asarray(True)
        if config.kl_stop is not None:
            is_applied = ~(metrics[self.kl_index] > config.kl_stop)
            stepped = select_tree(is_applied, stepped, state[:3])
        increments = Totals(
            metrics, jnp.sqrt(squared_norms.sum()), jnp.float32(1), is_applied.astype(jnp.float32)
        )
        return TrainState(*stepped, state.totals + increments.to_vector())
