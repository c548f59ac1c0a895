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
from purejaxppo.kernels.fused.tiles import TILE_ROWS, get_sums_scratch
from purejaxppo.kernels.target import Target
from purejaxppo.kernels.wide.layout import WideLayout
from purejaxppo.kernels.wide.policy_step import check_sampling
from purejaxppo.maths.losses import Batch, Outputs, ppo_loss
from purejaxppo.policy import Policy
from purejaxppo.support.trees import PyTree

MAX_HIDDEN_LAYERS = 3
MAX_WIDTH, MAX_INPUTS = 128, 1024
MAX_HEAD_OUTPUTS, MAX_METRICS = 32, 64
MAX_ROLLOUT_SIZE = 2**23  # so that an int32 indexes every record
MAX_ARRAY_SIZE = 2**31 - 1


def check_networks(state: State, config: Config, target: Target) -> None:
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
    _check_layers(state.policy, MAX_WIDTH, MAX_INPUTS)
    _check_limit("actor outputs", get_head_shapes(state.policy, 1)[0].size, MAX_HEAD_OUTPUTS)
    _check_limit("steps in a rollout", _count_samples(config), MAX_ROLLOUT_SIZE)


def check_small_epochs(state: State, config: Config, target: Target) -> None:
    """Check that a block can hold both networks, and step their optimiser."""
    _check_small_networks(state.policy)
    if config.optimizer is not None:
        raise UnsupportedError("the optimizer is not the built-in Adam")
    scratch = get_gradient_scratch(ParameterLayout(state.policy.params), target.has_wgmma)
    loss = SampleLoss(
        state.policy, config, jax.eval_shape(create_example_minibatch, state, config)[1]
    )
    byte_count = count_scratch_bytes((scratch, get_sums_scratch(1 + loss.metric_count)))
    _check_limit("bytes of shared memory", byte_count, target.shared_memory_bytes)


def check_wide_epochs(state: State, config: Config, target: Target) -> None:
    _check_tf32(target)
    layout = WideLayout(state.policy.params, state.policy.architecture)
    sample_count, column_count = _count_samples(config), layout.metrics_column + MAX_METRICS
    _check_limit("inputs in a rollout", sample_count * layout.input_width, MAX_ARRAY_SIZE)
    size = sample_count // config.num_minibatches * column_count
    _check_limit("activations in a minibatch", size, MAX_ARRAY_SIZE)


def check_policy_step(state: State, config: Config, target: Target) -> None:
    _check_tf32(target)
    policy, task = state.policy, Context.from_config(config).task
    obs, row_count = task.merge_agents(state.workers.episode.obs), len(state.workers.episode_start)
    input_width = WideLayout(policy.params, policy.architecture).input_width
    _check_limit("inputs in a step", 2 * row_count * input_width, MAX_ARRAY_SIZE)
    check_sampling(policy, obs, policy.draw_noise(jax.random.key(0), (row_count,)))


def _check_tf32(target: Target) -> None:
    if not target.has_tf32:
        raise UnsupportedError("the kernels for other networks need compute capability 8")


def _count_samples(config: Config) -> int:
    """The size of one device's rollout."""
    return config.rollout_size * envs.resolve(config.env).rows_per_env // config.env_shares


def _check_small_networks(policy: Policy) -> None:
    if policy.architecture.shared:
        raise UnsupportedError("the trunk is shared")
    _check_layers(policy, TILE_ROWS, TILE_ROWS)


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


def check_rollout(state: State, config: Config, target: Target) -> None:
    _check_small_networks(state.policy)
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


def check_loss(state: State, config: Config, target: Target) -> None:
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
        _check_limit("metrics", loss.metric_count, MAX_METRICS)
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
