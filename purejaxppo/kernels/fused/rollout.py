"""The rollout as two kernels: the actor with the environments, and the critic.

A warp holds the weights in registers and needs no barrier. The four threads of a quad all step
the same environment, so a warp runs 8 of them.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.rollout import (
    Draws,
    Rollout,
    Stepper,
    StepRecord,
    Values,
    collect_rollout,
)
from purejaxppo.algorithm.state import EnvBatchState, State
from purejaxppo.envs.task import Episode
from purejaxppo.kernels.compiler import intrinsics
from purejaxppo.kernels.compiler.intrinsics import Buffer
from purejaxppo.kernels.compiler.launch import check_compilable, launch_kernel
from purejaxppo.kernels.compiler.staging import split_function
from purejaxppo.kernels.fused import tiles
from purejaxppo.kernels.fused.network import Network, get_scratch_shapes
from purejaxppo.kernels.fused.parameters import ParameterLayout, load_tiles
from purejaxppo.kernels.fused.records import (
    get_row_shapes,
    load_record,
    load_row,
    pack_records,
    store_row,
)
from purejaxppo.networks.architecture import ROLES, Role
from purejaxppo.policy import Policy
from purejaxppo.support.trees import PyTree

ROWS_PER_WARP, ROWS_PER_BLOCK = 8, 32
VALUE_STEPS_PER_BLOCK = 16  # enough to repay loading the weights


def _load_network(
    policy: Policy,
    role: Role,
    params: Buffer,
    scratch: dict[str, PyTree],
    position: tiles.ThreadPosition,
) -> Callable[[PyTree], jax.Array]:
    """Return a function from this quad's observations [R, ...] to the head's outputs [R, H]."""
    layout = ParameterLayout(policy.params)
    network = Network(layout, policy.architecture.activation, scratch, position)
    addresses = layout.locate_tiles(position, role == "critic")
    weights = network.load_into_registers(network.stage_weights(load_tiles(params, addresses)))

    def compute_head(obs: PyTree) -> jax.Array:
        features = policy.encode_flat(role, obs)
        features = jnp.pad(features, ((0, 0), (0, max(layout.input_sizes) - features.shape[1])))
        bounds = jnp.abs(features).max(1)[:, None, None]
        head, _ = network.run_forward(weights, tiles.scatter_row(position, features), bounds)
        return tiles.gather_row(position, head, layout.action_size if role == "actor" else 1)

    return compute_head


def _split_step(stepper: Stepper, episode: Episode, draws: Draws) -> tuple[PyTree, PyTree, PyTree]:
    """Split one environment's step into its random draws and the rest; also return its inputs."""

    def step(draws: Draws, inputs: PyTree) -> tuple[Episode, StepRecord]:
        episode, _, record = stepper.step(inputs[0], inputs[1], None, draws)
        return episode, record

    action_size = ParameterLayout(stepper.policy.params).action_size
    inputs = jax.ShapeDtypeStruct((1, action_size), jnp.float32), get_row_shapes(episode, 1)
    prepare, finish = split_function(step, get_row_shapes(draws, 2), inputs)
    return prepare, finish, (jax.eval_shape(prepare, get_row_shapes(draws, 2)), inputs)


def check_step(stepper: Stepper, episode: Episode, draws: Draws) -> None:
    """Raise `UnsupportedError` unless the environment's step can run in the kernel."""
    _, finish, inputs = _split_step(stepper, episode, draws)
    check_compilable(finish, *inputs)
    for role in ROLES:
        check_compilable(functools.partial(stepper.policy.encode_flat, role), inputs[1][1].obs)


def scan_env_steps(
    stepper: Stepper, workers: EnvBatchState, draws: Draws
) -> tuple[EnvBatchState, StepRecord]:
    policy, (num_steps, num_envs) = stepper.policy, draws.noise.shape[:2]
    prepare, finish, (fields, inputs) = _split_step(stepper, workers.episode, draws)
    episode_fields, structure = jax.tree.flatten(inputs[1])
    prepared = jax.vmap(jax.vmap(prepare))(jax.tree.map(lambda x: x[:, :, None], draws))

    def step_environments(
        buffers: PyTree, outputs: tuple[Episode, StepRecord], scratch: PyTree
    ) -> None:
        params, episodes, draws = buffers
        position = tiles.get_thread_position()
        compute_head = _load_network(policy, "actor", params, scratch, position)
        first_env = ROWS_PER_BLOCK * intrinsics.get_block_index() + ROWS_PER_WARP * position.warp
        # Quads past the end repeat the last environment, and write the same values.
        env = jnp.minimum(first_env + position.quad, num_envs - 1)

        def load_draws(time: jax.Array) -> list[jax.Array]:
            return load_record(draws, jnp.minimum(time, num_steps - 1) * num_envs + env, fields)

        def run_step(time: jax.Array, carry: tuple[Episode, PyTree]) -> tuple[Episode, PyTree]:
            episode, current_draws = carry
            next_draws = load_draws(time + 1)
            episode, record = finish(current_draws, (compute_head(episode.obs), episode))
            jax.tree.map(
                lambda buffer, row: store_row(buffer, time * num_envs + env, row),
                outputs[1],
                record,
            )
            return episode, next_draws

        is_active = first_env < num_envs
        carry = (
            jax.tree.unflatten(structure, load_record(episodes, env, episode_fields)),
            load_draws(jnp.int32(0)),
        )
        episode, _ = intrinsics.run_loop(jnp.where(is_active, num_steps, 0), run_step, carry)
        jax.tree.map(
            lambda buffer, row: store_row(buffer, env, row, is_active), outputs[0], episode
        )

    record = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((num_steps, num_envs, *x.shape[1:]), x.dtype),
        jax.eval_shape(finish, fields, inputs)[1],
    )
    episode, record = launch_kernel(
        step_environments,
        (
            ravel_pytree(policy.params)[0],
            pack_records(jax.tree.leaves(workers.episode), 1),
            pack_records(prepared, 2),
        ),
        (workers.episode, record),
        get_scratch_shapes(ParameterLayout(policy.params), 1, backward=False),
        block_count=-(-num_envs // ROWS_PER_BLOCK),
    )
    done = record.step.terminated[-1] | record.step.truncated[-1]
    return workers.replace(episode=episode, episode_start=done), record


def compute_value_pairs(
    policy: Policy, obs: PyTree, next_obs: PyTree
) -> tuple[jax.Array, jax.Array]:
    """Return the critic's values [T, N] of two arrays of observations [T, N, ...]."""
    values = jax.ShapeDtypeStruct(jax.tree.leaves(obs)[0].shape[:2], jnp.float32)
    row_count = values.size
    step_count = min(VALUE_STEPS_PER_BLOCK, -(-row_count // (4 * ROWS_PER_BLOCK)))

    def value_observations(
        buffers: PyTree, outputs: tuple[Buffer, Buffer], scratch: PyTree
    ) -> None:
        position = tiles.get_thread_position()
        compute_head = _load_network(policy, "critic", buffers[0], scratch, position)

        def get_row(step: jax.Array) -> jax.Array:
            first_row = ROWS_PER_BLOCK * (step_count * intrinsics.get_block_index() + step)
            return jnp.minimum(
                first_row + ROWS_PER_WARP * position.warp + position.quad, row_count - 1
            )

        def load_pair(step: jax.Array) -> PyTree:
            row = get_row(step)
            return jax.tree.map(
                lambda *pair: jnp.concatenate([load_row(x, row, 2) for x in pair]), *buffers[1:]
            )

        def run_step(step: jax.Array, pair: PyTree) -> PyTree:
            next_pair = load_pair(step + 1)
            for buffer, value in zip(outputs, compute_head(pair), strict=True):
                store_row(buffer, get_row(step), value)
            return next_pair

        intrinsics.run_loop(step_count, run_step, load_pair(jnp.int32(0)))

    return launch_kernel(
        value_observations,
        (ravel_pytree(policy.params)[0], obs, next_obs),
        (values, values),
        get_scratch_shapes(ParameterLayout(policy.params), 1, backward=False),
        block_count=-(-row_count // (step_count * ROWS_PER_BLOCK)),
    )


def collect(rng: jax.Array, state: State, context: Context) -> tuple[State, Rollout]:
    """Replaces `algorithm.rollout.collect_rollout`."""

    def estimate_values(policy: Policy, records: StepRecord, *_: PyTree) -> Values:
        return Values(*compute_value_pairs(policy, records.obs, records.step.obs), memories={})

    return collect_rollout(rng, state, context, scan_env_steps, estimate_values)
