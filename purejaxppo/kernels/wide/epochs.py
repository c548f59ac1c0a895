"""The gradient steps of wide networks: two kernels for the gradient, and one for Adam."""

import functools

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from purejaxppo.algorithm import epochs
from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.epochs import GradientFunction, Report, Sequences
from purejaxppo.config.pytree import Config
from purejaxppo.kernels.fused.epochs import create_totals, train_flat_state
from purejaxppo.kernels.fused.loss import SampleLoss
from purejaxppo.kernels.fused.records import pack_records
from purejaxppo.kernels.fused.run_count import select_by_run_count
from purejaxppo.kernels.fused.scaling import ACTIVATION_LIMIT, compute_unit, invert_unit
from purejaxppo.kernels.fused.spread import run_spread
from purejaxppo.kernels.target import Target
from purejaxppo.kernels.wide.backpropagation import Minibatch, backpropagate
from purejaxppo.kernels.wide.layout import WideLayout
from purejaxppo.kernels.wide.weight_gradients import Patches, compute_weight_gradients
from purejaxppo.networks.dense import Params
from purejaxppo.policy import Policy
from purejaxppo.support.trees import PyTree, merge_axes

WARPS_PER_MULTIPROCESSOR = 4
MANY_RUNS = 16  # under `vmap`, which then share the multiprocessors


class WideProblem:
    """A rollout, prepared once for all of its gradient steps."""

    def __init__(self, target: Target, policy: Policy, data: Sequences, config: Config) -> None:
        batch = merge_axes(data.batch)
        self.target, self.activation = target, policy.architecture.activation
        self.layout = WideLayout(policy.params, policy.architecture)
        self.loss = SampleLoss(policy, config, batch)
        self.patches = Patches(self.layout, self.loss.metric_count)
        self.records = pack_records(self.loss.select_all_fields(batch), 1)
        # Each step reads its inputs twice, so they are stored in float16.
        inputs = self.layout.encode_inputs(policy, batch.obs)
        units = compute_unit(jnp.abs(inputs).max(0)) / ACTIVATION_LIMIT
        halves = (inputs * invert_unit(units)).astype(jnp.float16)
        self.inputs = jax.lax.bitcast_convert_type(halves.reshape(len(halves), -1, 2), jnp.uint32)
        self.units = self.layout.broadcast_input_units(units)

    def compute_gradient(
        self, all_indices: jax.Array, params: jax.Array, totals: jax.Array
    ) -> jax.Array:
        """Return the flat gradient and then the metrics, of the minibatch that `totals` gives."""
        minibatch = Minibatch(self.inputs, self.records, all_indices, totals)
        weights = self.layout.gather_weights(params * self.units)
        factors = backpropagate(self.layout, self.loss, self.activation, weights, minibatch)
        warp_count = WARPS_PER_MULTIPROCESSOR * self.target.multiprocessor_count
        few, many = (
            functools.partial(compute_weight_gradients, self.patches, count, minibatch, factors)
            for count in (warp_count, warp_count // (MANY_RUNS // 2))
        )
        gradient = select_by_run_count(few, many, MANY_RUNS)
        return gradient * jnp.pad(self.units, (0, self.loss.metric_count), constant_values=1)


def run_epochs(
    target: Target,
    rng: jax.Array,
    policy: Policy,
    optimizer_state: PyTree,
    data: Sequences,
    context: Context,
) -> tuple[Policy, PyTree, Report]:
    """Replaces `algorithm.epochs.run_epochs`."""
    config = context.config
    if config.optimizer is not None:  # XLA steps the user's optimiser
        create = functools.partial(_create_gradient_function, target)
        return epochs.run_epochs(
            rng, policy, optimizer_state, data, context, create_gradient_function=create
        )
    problem = WideProblem(target, policy, data, config)
    minibatches = epochs.draw_minibatches(rng, data, config)
    take_steps = functools.partial(
        run_spread,
        lambda state: problem.compute_gradient(minibatches, state.params, state.totals),
        len(minibatches),
        context.devices,
    )
    return train_flat_state(take_steps, problem.loss, policy, optimizer_state, config)


def _create_gradient_function(
    target: Target, policy: Policy, data: Sequences, config: Config
) -> GradientFunction:
    problem = WideProblem(target, policy, data, config)

    def compute_gradients(params: Params, indices: jax.Array) -> tuple[Params, Report]:
        vector, unravel = ravel_pytree(params)
        result = problem.compute_gradient(indices[None], vector, create_totals(problem.loss))
        gradient, metrics = jnp.split(result, [len(vector)])
        return unravel(gradient), jax.tree.unflatten(
            jax.tree.structure(problem.loss.report), metrics
        )

    return compute_gradients
