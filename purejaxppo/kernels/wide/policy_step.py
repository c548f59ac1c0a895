"""The policy's part of a rollout step as one kernel, for an environment that XLA steps.

Separate blocks run the actor with its sampling, the critic, and the critic on the final
observations of the previous step.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from purejaxppo.kernels.accelerator import PolicyOutputs, PolicyStep
from purejaxppo.kernels.compiler import intrinsics
from purejaxppo.kernels.compiler.launch import check_compilable, launch_kernel
from purejaxppo.kernels.compiler.staging import split_function
from purejaxppo.kernels.fused import tiles
from purejaxppo.kernels.fused.loss import get_head_shapes
from purejaxppo.kernels.fused.records import get_row_shapes, load_row, store_row
from purejaxppo.kernels.fused.tiles import TILE_ROWS
from purejaxppo.kernels.wide.layout import WideLayout
from purejaxppo.kernels.wide.network import Tower, select_own_row
from purejaxppo.policy import Policy
from purejaxppo.support.trees import PyTree


def _split_sampling(policy: Policy, obs: PyTree, noise: jax.Array) -> tuple[PyTree, PyTree, PyTree]:
    """Split one row's sampling into selecting the arrays that it reads, and the rest."""

    def sample(inputs: PyTree, head: PyTree) -> jax.Array:
        return policy.create_distribution(head, inputs[0]).sample_from(inputs[1])

    head = jax.ShapeDtypeStruct((1, policy.params["actor"]["head"]["bias"].size), jnp.float32)
    rows = get_row_shapes((obs, noise), 1)
    select, finish = split_function(sample, rows, head, hoist=False)
    return select, finish, (jax.eval_shape(select, rows), head)


def check_sampling(policy: Policy, obs: PyTree, noise: jax.Array) -> None:
    """Raise `UnsupportedError` unless a thread can sample an action."""
    _, finish, arguments = _split_sampling(policy, obs, noise)
    check_compilable(finish, *arguments)


def create_policy_step(policy: Policy) -> PolicyStep:
    layout = WideLayout(policy.params, policy.architecture)
    weights = layout.gather_weights(ravel_pytree(policy.params)[0])
    value_column, last_tower = get_head_shapes(policy, 1)[0].size, layout.tower_count - 1

    def activate(_: int, x: jax.Array) -> jax.Array:
        with intrinsics.approximate_math():
            return getattr(jax.nn, policy.architecture.activation)(x)

    def step_policy(obs: PyTree, final_obs: PyTree, noise: jax.Array) -> PyTree:
        select, finish, shapes = _split_sampling(policy, obs, noise)
        row_count, block_count = len(noise), -(-len(noise) // TILE_ROWS)

        def apply_policy(buffers: PyTree, outputs: PyTree, _: object) -> None:
            weights, inputs, fields = buffers
            position, block = tiles.get_thread_position(), intrinsics.get_block_index()
            # A job for each tower on `obs`, and then one for the critic's on `final_obs`.
            job, is_final = (
                jax.lax.div(block, block_count),
                block >= layout.tower_count * block_count,
            )
            rows = jax.lax.rem(block, block_count) * TILE_ROWS + position.rows[..., 0]
            rows = jnp.minimum(rows, row_count - 1)  # those past the end write the same values
            row = select_own_row(position, rows[:, 0])
            fields = [load_row(buffer, row, 1) for buffer in fields]
            tower = Tower(layout, weights, jnp.minimum(job, last_tower), position)
            tile = tower.run_forward(inputs, rows + is_final * row_count, activate)
            columns = select_own_row(position, tiles.gather_row(position, tile, value_column + 1))
            head, value = columns[None, : shapes[1].size], columns[value_column:]
            store_row(outputs[0].head, row, head, job == 0)
            store_row(outputs[0].sample, row, finish(fields, head), job == 0)
            store_row(outputs[0].value, row, value, job == last_tower)
            store_row(outputs[1], row, value, is_final)

        both = jax.tree.map(lambda *pair: jnp.concatenate(pair), obs, final_obs)
        fields = jax.vmap(select)(jax.tree.map(lambda x: x[:, None], (obs, noise)))
        value = jax.ShapeDtypeStruct((1,), np.float32)
        rows = PolicyOutputs(shapes[1], jax.eval_shape(finish, *shapes), value), value  # type: ignore[arg-type]
        return launch_kernel(
            apply_policy,
            (weights, layout.encode_inputs(policy, both), [x[:, 0] for x in fields]),
            get_row_shapes(rows, 1, row_count),
            block_count=(layout.tower_count + 1) * block_count,
        )

    return step_policy
