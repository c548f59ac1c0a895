"""Which runs the kernels cover. Each check raises `UnsupportedError` with the cause."""

import functools

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from purejaxppo import envs
from purejaxppo.algorithm.autoreset import MAX_PREDRAWN_SIZE
from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.loss_inputs import create_example_minibatch
from purejaxppo.algorithm.rollout import Stepper
from purejaxppo.algorithm.state import State
from purejaxppo.config.pytree import Config
from purejaxppo.kernels.compiler.launch import check_compilable, count_scratch_bytes
from purejaxppo.kernels.compiler.scalarize import UnsupportedError
from purejaxppo.kernels.compiler.separability import check_is_mean_over_samples
from purejaxppo.kernels.fused.gradients import get_gradient_scratch
from purejaxppo.kernels.fused.loss import SampleLoss, compute_head_loss, get_head_shapes
from purejaxppo.kernels.fused.parameters import ParameterLayout
from purejaxppo.kernels.fused.records import get_row_shapes
from purejaxppo.kernels.fused.rollout import check_step
from purejaxppo.kernels.fused.tiles import TILE_ROWS
from purejaxppo.kernels.target import Target
from purejaxppo.maths.losses import Batch, Outputs, ppo_loss
from purejaxppo.policy import Policy
from purejaxppo.support.trees import PyTree

MAX_HIDDEN_LAYERS = 3
MAX_WIDTH, MAX_INPUTS = 128, 1024
MAX_HEAD_OUTPUTS = 32
MAX_ROLLOUT_SIZE = 2**23  # so that an int32 indexes every record
MAX_MINIBATCH_SIZE = 2**22  # and every activation
REDUCTION_BYTES = 1024


def check_networks(policy: Policy, config: Config) -> None:
    """Check what every kernel needs: built-in MLPs in float32."""
    supported: dict[str, list[str | None]] = {
        "actor": ["mlp"],
        "critic": ["mlp", "shared"],
        "memory": [None],
        "value_head": ["scalar"],
        "matmul_dtype": ["float32"],
    }
    for name, values in supported.items():
        if getattr(config, name) not in values:
            raise UnsupportedError(f"the kernels need {name}={' or '.join(map(repr, values))}")
    if config.centralized_critic and Context.from_config(config).task.env.defers_world_state:
        raise UnsupportedError("the world state of this many agents is gathered in chunks")
    if jax.config.jax_enable_x64:
        raise UnsupportedError("jax_enable_x64 is on")
    precision = jax.config.jax_default_matmul_precision
    if precision not in (None, "default", "tensorfloat32"):
        raise UnsupportedError(f"jax_default_matmul_precision is {precision!r}")
    _check_layers(policy, MAX_WIDTH, MAX_INPUTS)
    rollout_size = config.rollout_size * envs.resolve(config.env).rows_per_env // config.env_shares
    _check_limit("actor outputs", get_head_shapes(policy, 1)[0].size, MAX_HEAD_OUTPUTS)
    _check_limit("steps in a rollout", rollout_size, MAX_ROLLOUT_SIZE)
    _check_limit(
        "samples in a minibatch", rollout_size // config.num_minibatches, MAX_MINIBATCH_SIZE
    )


def check_fits_registers(policy: Policy, target: Target) -> None:
    """Check what the rollout and the small networks' epochs need, beyond `check_networks`."""
    if policy.architecture.shared:
        raise UnsupportedError("the trunk is shared")
    _check_layers(policy, TILE_ROWS, TILE_ROWS)
    byte_count = count_scratch_bytes(get_gradient_scratch(ParameterLayout(policy.params)))
    _check_limit("bytes of shared memory", byte_count + REDUCTION_BYTES, target.shared_memory_bytes)


def _check_layers(policy: Policy, max_width: int, max_inputs: int) -> None:
    sizes = policy.architecture.hidden_sizes
    if not 1 <= len(sizes) <= MAX_HIDDEN_LAYERS or max(sizes) > max_width:
        raise UnsupportedError(
            f"hidden_sizes={sizes} is not 1 to {MAX_HIDDEN_LAYERS} layers "
            f"of up to {max_width} units"
        )
    for role in policy.architecture.networks:
        first_layer = policy.params[role]["torso"]["mlp"]["dense_0"]
        _check_limit("network inputs", len(first_layer["kernel"]), max_inputs)


def _check_limit(quantity: str, value: int, limit: int) -> None:
    if value > limit:
        raise UnsupportedError(f"{value:,} {quantity} exceed the kernels' limit of {limit:,}")


def check_rollout(state: State, config: Config) -> None:
    context = Context.from_config(config)
    if context.task.env.runs_on_host:
        raise UnsupportedError("the environment runs on the host")
    if context.task.env.agent_count or config.num_opponents:
        raise UnsupportedError("the rollout has several agents or a pool of opponents")
    episode = state.workers.episode
    size = sum(leaf.size for leaf in jax.tree.leaves(episode)) // config.num_envs
    if size > MAX_PREDRAWN_SIZE:
        raise UnsupportedError(
            f"the environment's state and observation have {size} values, above {MAX_PREDRAWN_SIZE}"
        )
    if context.task.env.costly_reset:
        raise UnsupportedError("the environment's resets are pooled")
    stepper, draws = Stepper.create(jax.random.key(0), state.policy, episode, context)
    try:
        check_step(stepper, episode, draws)
    except UnsupportedError as error:
        raise UnsupportedError(f"the environment's step does not fuse: {error}") from error


def check_epochs(state: State, config: Config) -> None:
    """`config` must be the one of an update, with its schedules applied."""
    if config.normalizes_minibatches:
        raise UnsupportedError("the kernels need advantage_scope='rollout'")
    policy, (outputs, batch) = state.policy, jax.eval_shape(create_example_minibatch, state, config)

    def get_loss_arguments(size: PyTree) -> tuple[PyTree, Batch]:
        return get_head_shapes(policy, size), get_row_shapes(batch, 1, size)

    try:
        if config.loss is not ppo_loss:
            _check_reads_only_heads(outputs, batch, config)
            check_is_mean_over_samples(
                functools.partial(compute_head_loss, policy, config), get_loss_arguments
            )
        loss = SampleLoss(policy, config, batch)
        check_compilable(loss.differentiate, loss.fields, loss.heads)
    except UnsupportedError as error:
        raise UnsupportedError(f"the loss does not fuse: {error}") from error


def _check_reads_only_heads(outputs: Outputs, batch: Batch, config: Config) -> None:
    """The kernels give the loss no parameters or features, and backpropagate from the heads."""
    traced = jax.make_jaxpr(lambda *arguments: config.loss(*arguments, config))(outputs, batch)
    _, is_read = dce_jaxpr(traced.jaxpr, True)
    for (path, _), read in zip(jax.tree.leaves_with_path(outputs), is_read, strict=False):
        if read and (field := path[0].name) in ("features", "policy"):
            raise UnsupportedError(f"it reads outputs.{field}")
