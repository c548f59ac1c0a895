"""The last phase of an update: gradient steps on shuffled minibatches of one rollout."""

from collections.abc import Callable, Container
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.metrics import reduce_extras
from purejaxppo.algorithm.optimizer import FlatOptimizer, OptimizerState, clip_gradients
from purejaxppo.algorithm.sharding import Devices
from purejaxppo.config.pytree import Config
from purejaxppo.envs.world_state import gather_world_state
from purejaxppo.maths.losses import Batch, Outputs, compute_diagnostics, weight_gradients
from purejaxppo.maths.normalize import standardize_minibatch
from purejaxppo.networks.actor_critic import ActorCritic, Memory
from purejaxppo.networks.dense import Params
from purejaxppo.policy import Policy
from purejaxppo.support.trees import PyTree, Struct, create_zeros, merge_axes, select_tree
from purejaxppo.xla.prng import draw_permutations

type Report = dict[str, PyTree]
"""The standard metrics by name, and the loss's own under "extras"."""
type GradientFunction = Callable[[Params, jax.Array], tuple[Params, Report]]
"""From parameters and a minibatch's indices to the gradients, and a report to be averaged."""


class Sequences(Struct):
    """S sequences of L steps. Without memory, every sample is a sequence of one step."""

    batch: Batch  # [L, S, ...]
    episode_start: jax.Array  # [L, S]
    memory: Memory  # [S, ...], before the first step

    @classmethod
    def from_batch(cls, batch: Batch, episode_start: jax.Array, memory: Memory) -> "Sequences":
        """Arrange the samples [T, N] of a rollout that began with `memory` [N]."""
        if not memory:
            batch, episode_start = jax.tree.map(
                lambda x: x[None], merge_axes((batch, episode_start))
            )
        return cls(batch, episode_start, memory)

    def take(self, indices: jax.Array) -> "Sequences":
        def take_along[T](axis: int, tree: T) -> T:
            return jax.tree.map(lambda x: jnp.take(x, indices, axis, mode="clip"), tree)

        return Sequences(
            *take_along(1, (self.batch, self.episode_start)), take_along(0, self.memory)
        )

    def apply_networks(self, policy: ActorCritic, roles: Container[str]) -> tuple[Outputs, Batch]:
        """Return the networks' outputs and the samples, both as [L * S].

        The outputs of a network that is not in `roles` are copied from the rollout.
        """
        batch = merge_axes(self.batch)
        outputs = Outputs(batch.distribution, batch.log_prob, batch.value)
        inputs, features, sown = (batch.obs, self.memory, self.episode_start), {}, {}
        if "actor" in roles:
            features["actor"], _, sown["actor"] = policy.apply_trunk("actor", *inputs)
            head = policy.apply_actor_head(features["actor"])
            distribution = policy.create_distribution(head, batch.obs)
            outputs = Outputs(distribution, distribution.log_prob(batch.action), batch.value)
        if "critic" in roles:
            if policy.architecture.shared:
                features["critic"] = features["actor"]
            else:
                features["critic"], _, sown["critic"] = policy.apply_trunk("critic", *inputs)
            outputs = outputs.replace(value=policy.apply_critic_head(features["critic"]))
            if policy.architecture.critic_head is not None:
                head = policy.compute_critic_outputs(features["critic"])
                outputs = outputs.replace(critic_head=head)
        obs, next_obs = map(gather_world_state, (batch.obs, batch.next_obs))
        batch = batch.replace(obs=obs, next_obs=next_obs)
        return outputs.replace(features=features, intermediates=sown, policy=policy), batch


class StepsResult(NamedTuple):
    state: OptimizerState
    report: Report  # means over the minibatches that were evaluated
    squared_norms: jax.Array  # [steps], of each one's gradient, and then 0
    step_count: jax.Array  # how many were evaluated


class _Carry(NamedTuple):
    step_index: jax.Array
    is_stopped: jax.Array
    state: OptimizerState
    report_sums: jax.Array  # as one vector, which takes one kernel
    squared_norms: jax.Array


def compute_loss(outputs: Outputs, batch: Batch, config: Config) -> tuple[jax.Array, Report]:
    """Return `config.loss`, and a report of its extras and of each sample's metrics [B]."""
    if config.normalizes_minibatches:
        size, devices = len(batch.advantage) * config.env_shares, Devices.from_config(config)
        batch = batch.replace(
            advantage=standardize_minibatch(batch.advantage, size, devices.average, batch.weight)
        )
    if batch.weight is not None:
        outputs = weight_gradients(outputs, batch.weight)
    returned = config.loss(outputs, batch, config)
    if not (isinstance(returned, tuple) and len(returned) == 2 and jnp.ndim(returned[0]) == 0):
        raise TypeError(
            "loss must return (a scalar, a dict of numbers to report), "
            f"but gave shapes {jax.tree.map(jnp.shape, returned)}"
        )
    loss, extras = returned
    report = compute_diagnostics(jax.lax.stop_gradient(outputs.replace(policy=None)), batch, config)
    if batch.weight is not None:
        report = {name: values * batch.weight for name, values in report.items()}
    return loss, report | {"extras": reduce_extras("loss", extras)}


def create_gradient_function(policy: Policy, data: Sequences, config: Config) -> GradientFunction:
    """Differentiate the loss on `data` by the given parameters, which may be one network's."""

    def compute_minibatch_loss(params: Params, indices: jax.Array) -> tuple[jax.Array, Report]:
        outputs, batch = data.take(indices).apply_networks(policy.for_gradients(params), params)
        return compute_loss(outputs.replace(policy=policy.replace(params=params)), batch, config)

    return jax.grad(compute_minibatch_loss, has_aux=True)


def draw_minibatches(rng: jax.Array, data: Sequences, config: Config) -> jax.Array:
    """Return the indices of every minibatch of every epoch, [steps, sequences in a minibatch]."""
    permutations = draw_permutations(rng, config.num_epochs, data.episode_start.shape[1])
    return permutations.reshape(config.num_epochs * config.num_minibatches, -1)


def run_gradient_steps(
    optimizer: FlatOptimizer,
    state: OptimizerState,
    gradient_function: GradientFunction,
    minibatches: jax.Array,
    context: Context,
) -> StepsResult:
    """Take one step for each row of `minibatches`, until the KL exceeds `config.kl_stop`."""
    config, devices = context.config, context.devices

    @jax.jit  # so that `eval_shape` and the loop share one trace
    def differentiate(state: OptimizerState, indices: jax.Array) -> tuple[Params, Report]:
        return gradient_function(optimizer.unflatten(state.params), indices)

    def run_step(carry: _Carry) -> _Carry:
        indices = jax.lax.dynamic_index_in_dim(minibatches, carry.step_index, keepdims=False)
        gradients, report = differentiate(carry.state, indices)
        kl = None if config.kl_stop is None else report["approx_kl"].mean()
        gradients, kl = devices.average((optimizer.flatten(gradients), kl))
        gradients, squared_norm = clip_gradients(gradients, config)
        state, is_stopped = optimizer.apply_gradients(carry.state, gradients), carry.is_stopped
        if kl is not None:
            is_stopped = kl > config.kl_stop
            state = select_tree(is_stopped, carry.state, state)
        report_sums = carry.report_sums + ravel_pytree(report)[0]
        squared_norms = carry.squared_norms.at[carry.step_index].set(squared_norm)
        return _Carry(carry.step_index + 1, is_stopped, state, report_sums, squared_norms)

    def is_running(carry: _Carry) -> jax.Array:
        has_minibatch = carry.step_index < len(minibatches)
        return has_minibatch if config.kl_stop is None else has_minibatch & ~carry.is_stopped

    report_sums, unravel = ravel_pytree(
        create_zeros(differentiate.eval_shape(state, minibatches[0])[1])
    )
    squared_norms = jnp.zeros(len(minibatches), jnp.float32)
    carry = _Carry(jnp.uint32(0), jnp.bool_(False), state, report_sums, squared_norms)
    carry = jax.lax.while_loop(is_running, run_step, carry)
    count = carry.step_index.astype(jnp.float32)
    report = devices.average(jax.tree.map(jnp.mean, unravel(carry.report_sums / count)))
    if config.kl_stop is not None:
        report["extras"]["gradient_steps"] = count - carry.is_stopped
    return StepsResult(carry.state, report, carry.squared_norms, count)


def run_epochs(
    rng: jax.Array,
    policy: Policy,
    optimizer_state: PyTree,
    data: Sequences,
    context: Context,
    run_steps: Callable[..., StepsResult] = run_gradient_steps,
    create_gradient_function: Callable[..., GradientFunction] = create_gradient_function,
) -> tuple[Policy, PyTree, Report]:
    """Train `policy` on `data`; return it, the optimiser's state and the mean metrics."""
    minibatches = draw_minibatches(rng, data, context.config)
    gradient_function = create_gradient_function(policy, data, context.config)
    optimizer = FlatOptimizer(policy.params, context.config)
    state = optimizer.flatten_state(policy.params, optimizer_state)
    result = run_steps(optimizer, state, gradient_function, minibatches, context)
    params, optimizer_state = optimizer.unflatten_state(result.state)
    report = result.report | {"grad_norm": jnp.sqrt(result.squared_norms).sum() / result.step_count}
    return policy.replace(params=params), optimizer_state, report
