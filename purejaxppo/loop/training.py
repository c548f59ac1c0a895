"""The training loop: `train` is `init`, then `advance`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from purejaxppo import envs
from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.host_envs import call_with_envs
from purejaxppo.algorithm.metrics import EvaluationCurve, Metrics
from purejaxppo.algorithm.sharding import Devices
from purejaxppo.algorithm.state import Result, State
from purejaxppo.algorithm.update import Backend, UpdateKeys, update
from purejaxppo.config.limits import check_num_updates
from purejaxppo.config.pytree import Config, require_config
from purejaxppo.divergence import describe_failed_runs
from purejaxppo.kernels.selection import create_backend, select_parts
from purejaxppo.kernels.xla_backend import create_xla_backend
from purejaxppo.loop.compatibility import check_state
from purejaxppo.loop.evaluation import evaluate, list_evaluation_updates
from purejaxppo.loop.initialization import init
from purejaxppo.loop.input_checks import check_training_inputs
from purejaxppo.support.eager_checks import check_if_concrete
from purejaxppo.support.jit_wrapper import JitWrapper
from purejaxppo.support.trees import (
    PyTree,
    create_zeros,
    is_traced,
    run_if,
    select_tree,
)
from purejaxppo.xla.packing import pack_tree
from purejaxppo.xla.platform import is_cpu

MAX_PACKED_SIZE = 4096  # a 64 x 64 layer


class _CheckedJit(JitWrapper[[jax.Array, Config], Result]):
    """`jax.jit(function)`, with `lower`, `trace` and the rest, whose result is then checked."""

    def __call__(self, rng: jax.Array, config: Config) -> Result:
        require_config(config)
        if not np.shape(config.gamma):  # `init` names the mistake in a batched config
            check_training_inputs(config)
        # The owner of a host's environments is outside `jit`, to close them after an exception.
        function = self._function if envs.resolve(config.env).runs_on_host else self._jitted
        return raise_if_diverged(function(rng, config))


@_CheckedJit
def train(rng: jax.Array, config: Config) -> Result:
    """Train a policy from start to end, as one XLA program.

    Args:
        rng: The run's key; it determines all of the run's randomness.
        config: One run's config. `vmap` over either argument trains many runs.

    Returns:
        A `Result` whose metrics have shape [config.num_updates].

    Raises:
        FloatingPointError: If an update was not finite; its `result` is the run. Under `jit` or
            `vmap`, `result.diverged` is set instead.
    """
    return _advance_with_envs(init(rng, config), config, config.num_updates, final_update=0)


def describe_backend(config: Config) -> str:
    """Describe which parts of a run use the fused kernels, and why the others use XLA."""
    return select_parts(init, config).describe()


def advance(state: State, config: Config, num_updates: int) -> Result:
    """Run `num_updates` PPO updates, starting from `state`.

    Args:
        state: Training state from `init` or `Result.state`.
        config: Config with the same architecture and `num_envs` as `state`.
        num_updates: Number of updates; a static, positive integer.

    Returns:
        A `Result` whose metrics have shape [num_updates].

    Raises:
        ValueError: If `config.anneal_lr` is set and `state.update + num_updates` exceeds
            `config.num_updates`. Where `jit` hides `state.update`, `result.diverged` is set.
        FloatingPointError: As in `train`, also if `state` had diverged before this call.
    """
    if not isinstance(state, State):
        raise TypeError(f"advance needs a State, like result.state, not {type(state).__name__}")
    num_updates = check_num_updates("num_updates", num_updates)
    if not state.batch_shape:  # `check_state` refuses a batch
        check_training_inputs(config)

    def check_update_count(completed: jax.Array | int) -> None:
        if (done := int(np.max(completed, initial=0))) + num_updates > config.num_updates:
            raise ValueError(
                f"{done} updates are done and {num_updates} more would pass the run's "
                f"{config.num_updates}, where the learning rate has annealed to 0; "
                "raise total_timesteps or set anneal_lr=False"
            )

    if config.anneal_lr:
        check_if_concrete(check_update_count, state.update)
        check_update_count(0)  # the lower bound, for a `state.update` that `jit` hides
    if not isinstance(state.update, jax.core.Tracer):
        state = Devices.from_config(config).shard_state(state)
    final_update = config.num_updates if config.anneal_lr else None
    return raise_if_diverged(_advance_with_envs(state, config, num_updates, final_update))


def _advance_with_envs(
    state: State, config: Config, count: int, final_update: int | None
) -> Result:
    """As `advance_up_to`; a host's environments close once `final_update` updates are done."""

    def run_updates(state: State) -> tuple[State, Result]:
        result = advance_up_to(state, config, None, count)
        return result.state, result.replace(state=None)

    state, result = call_with_envs(envs.resolve(config.env), run_updates, state, final_update)
    return result.replace(state=state)


def raise_if_diverged(result: Result, message_suffix: str = "") -> Result:
    """Return `result` unless it is concrete and has diverged. A batch keeps its other runs."""
    if is_traced(result):
        return result
    if failure := describe_failed_runs(result.state.divergence):
        error = FloatingPointError(
            f"{failure}. Look for NaN from the environment or a hook, or lower learning_rate; "
            f"this error's .result is the run, without its failed updates{message_suffix}"
        )
        error.result = result  # type: ignore[attr-defined]
        raise error
    return result


def trains_in_blocks(config: Config) -> bool:
    """Whether `advance_up_to` with a `count` has a fixed length, and does not evaluate."""
    return not is_cpu() and not envs.resolve(config.env).runs_on_host


@functools.partial(jax.jit, static_argnums=3)
def advance_up_to(state: State, config: Config, count: ArrayLike | None, capacity: int) -> Result:
    """Run `count` updates, or `capacity` for None. The metrics [capacity] are padded with 0."""
    context = Context.from_config(config)
    check_state(state, context.task, config)
    # The bounds may depend on env_params, which a curriculum changes between calls.
    policy = state.policy.convert_action_bounds(context.task.action_bounds())
    initial = state.replace(policy=policy.clear_divergence())

    def run_with(backend: Backend) -> tuple[State, Metrics]:
        loop = functools.partial(_run_updates, capacity=capacity, backend=backend)
        return context.devices.shard_function(loop)(initial, (config, count))

    selection = select_parts(init, config)
    selected = functools.partial(run_with, create_backend(selection, config))
    if selection.uses_kernels and config.backend == "auto":
        # Arguments that are committed to a CPU move the computation off the default device.
        state, metrics = jax.lax.platform_dependent(
            cuda=selected, default=lambda: run_with(create_xla_backend(config))
        )
    else:
        state, metrics = selected()
    state = state.replace(policy=state.policy.replace(divergence=state.divergence))
    return Result(state, metrics, config)


def _run_updates(
    state: State, arguments: tuple[Config, ArrayLike | None], capacity: int, backend: Backend
) -> tuple[State, Metrics]:
    config, count = arguments
    context = Context.from_config(config)

    is_block = count is not None and trains_in_blocks(config)

    @jax.jit  # so that `trace` and the loop share one trace
    def run_iteration(state: State) -> tuple[State, Metrics]:
        state, row = update(UpdateKeys.from_state(state), state, context, backend)
        return state if is_block else evaluate_if_due(state, config), row

    traced = run_iteration.trace(state)
    # A block discards the updates past `count`, unless they would have side effects.
    is_masked = is_block and not traced.jaxpr.effects
    # On a GPU, every array that the loop carries or appends to costs a launch or two per update.
    max_size = MAX_PACKED_SIZE if backend.packs_state else -1
    packed_state, unpack_state = pack_tree(state, max_size)
    empty_row, unpack_row = pack_tree(create_zeros(traced.out_info[1]), max_size)

    def step(index: jax.Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        state, row = (
            pack_tree(tree, max_size)[0] for tree in run_iteration(unpack_state(carry[0]))
        )
        if is_masked:
            state, row = select_tree(
                index < jnp.asarray(count), (state, row), (carry[0], empty_row)
            )
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        return state, jax.tree.map(write, carry[1], row)

    length = capacity if count is None or is_masked else count
    packed_state, rows = jax.lax.fori_loop(
        0, length, step, (packed_state, create_zeros(empty_row, capacity))
    )
    return unpack_state(packed_state), jax.vmap(unpack_row)(rows)


def evaluate_if_due(state: State, config: Config) -> State:
    """Record an evaluation if one is due after the update that gave `state`."""
    if state.evaluations is None:
        return state
    rng = UpdateKeys.from_state(state.replace(update=state.update - 1)).evaluation
    due = state.update == list_evaluation_updates(config)

    def record(curve: EvaluationCurve) -> EvaluationCurve:
        # These evaluations ignore divergence, however the run is chunked.
        evaluation = evaluate(
            rng, state.policy.clear_divergence(), config, config.episodes_per_eval
        )
        row = EvaluationCurve(**vars(evaluation), step_count=state.step_count)
        index = due.argmax() + len(curve.lengths) - config.num_evals
        return jax.tree.map(lambda rows, new: rows.at[index].set(new), curve, row)

    return state.replace(evaluations=run_if(due.any(), record, state.evaluations))
