"""One gradient step: clip each network's gradient, then apply Adam or the user's optimiser.

Parameters, gradients and Adam's states are dicts by role, "actor" and "critic".
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from purejaxppo.config.pytree import Config
from purejaxppo.networks.dense import Params
from purejaxppo.support.trees import PyTree

type Vectors = dict[str, jax.Array]
ADAM = optax.scale_by_adam(eps=1e-5)


class OptimizerState(NamedTuple):
    params: Vectors
    inner: PyTree  # optax's state


def get_learning_rates(config: Config) -> dict[str, float]:
    rate = config.critic_learning_rate
    return {"actor": config.learning_rate, "critic": config.learning_rate if rate is None else rate}


def init_optimizer(params: Params, config: Config) -> PyTree:
    if config.optimizer is None:
        return {role: ADAM.init(network) for role, network in params.items()}
    return _create_transformation(config.optimizer, config).init(params)


def compute_clip_factor(squared_norm: jax.Array, max_norm: float) -> jax.Array:
    return max_norm / jnp.maximum(jnp.sqrt(squared_norm), max_norm)


def clip_gradients(gradients: Vectors, config: Config) -> tuple[Vectors, jax.Array]:
    """Limit each network's norm, or that of both together; also return the squared norm of all."""
    squares = {role: jnp.square(vector).sum() for role, vector in gradients.items()}
    total = sum(squares.values(), start=jnp.float32(0))
    if config.max_grad_norm is None:
        return gradients, total
    if config.clips_networks_together:
        squares = dict.fromkeys(squares, total)
    factors = {role: compute_clip_factor(x, config.max_grad_norm) for role, x in squares.items()}
    return jax.tree.map(jnp.multiply, gradients, factors), total


def apply_adam(
    params: PyTree, state: optax.ScaleByAdamState, gradients: PyTree, learning_rate: ArrayLike
) -> tuple[PyTree, optax.ScaleByAdamState]:
    directions, state = ADAM.update(gradients, state)
    return optax.tree.add_scale(params, -1 * learning_rate, directions), state


class FlatOptimizer(NamedTuple):
    """Steps one vector for each network, which takes a few kernels and not a few for each array."""

    template: Params  # gives the shapes
    config: Config

    def flatten(self, params: Params) -> Vectors:
        return {role: ravel_pytree(network)[0] for role, network in params.items()}

    def unflatten(self, vectors: Vectors) -> Params:
        return {role: ravel_pytree(self.template[role])[1](x) for role, x in vectors.items()}

    def flatten_state(self, params: Params, inner: PyTree) -> OptimizerState:
        return OptimizerState(self.flatten(params), self._map_moments(self.flatten, inner))

    def unflatten_state(self, state: OptimizerState) -> tuple[Params, PyTree]:
        return self.unflatten(state.params), self._map_moments(self.unflatten, state.inner)

    def apply_gradients(self, state: OptimizerState, gradients: Vectors) -> OptimizerState:
        if self.config.optimizer is None:
            rates, params, inner = get_learning_rates(self.config), {}, {}
            for role, gradient in gradients.items():
                arguments = (state.params[role], state.inner[role], gradient, rates[role])
                params[role], inner[role] = apply_adam(*arguments)
            return OptimizerState(params, inner)
        # The user's transformation may depend on the arrays' names and shapes.
        transformation = _create_transformation(self.config.optimizer, self.config)
        params = self.unflatten(state.params)
        inner = _copy_hyperparams(transformation.init(params), state.inner)
        updates, inner = transformation.update(self.unflatten(gradients), inner, params)
        return OptimizerState(self.flatten(optax.apply_updates(params, updates)), inner)

    def _map_moments(self, convert: Callable[[Params], Params], inner: PyTree) -> PyTree:
        if self.config.optimizer is not None:
            return inner
        mu = convert({role: adam.mu for role, adam in inner.items()})
        nu = convert({role: adam.nu for role, adam in inner.items()})
        return {role: adam._replace(mu=mu[role], nu=nu[role]) for role, adam in inner.items()}


def _create_transformation(
    factory: Callable[..., optax.GradientTransformation], config: Config
) -> optax.GradientTransformation:
    if config.critic_learning_rate is None:
        return factory(config.learning_rate)
    parts = {role: factory(rate) for role, rate in get_learning_rates(config).items()}
    return optax.partition(parts, {role: role for role in parts})


def _copy_hyperparams(source: PyTree, target: PyTree) -> PyTree:
    """`optax.inject_hyperparams` keeps the rate in its state, where it would never anneal."""

    def has_hyperparams(node: PyTree) -> bool:
        return hasattr(node, "hyperparams")

    def copy(old: PyTree, new: PyTree) -> PyTree:
        return old._replace(hyperparams=new.hyperparams) if has_hyperparams(old) else old

    return jax.tree.map(copy, target, source, is_leaf=has_hyperparams)
