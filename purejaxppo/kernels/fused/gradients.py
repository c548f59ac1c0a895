"""The gradient of a minibatch, in a block whose two warpgroups hold the actor and the critic.

Each warpgroup takes a tile of 64 samples through its network. They exchange their outputs, and a
pair of threads differentiates the loss of each sample with `jax.grad`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config.pytree import Config
from purejaxppo.kernels.compiler import intrinsics
from purejaxppo.kernels.compiler.intrinsics import Buffer
from purejaxppo.kernels.fused import tiles
from purejaxppo.kernels.fused.loss import SampleLoss
from purejaxppo.kernels.fused.network import Network, get_scratch_shapes
from purejaxppo.kernels.fused.parameters import Layers, ParameterLayout, zero_padding
from purejaxppo.kernels.fused.records import load_record, pack_records
from purejaxppo.kernels.fused.scaling import compute_unit, invert_unit
from purejaxppo.kernels.fused.tiles import BLOCK_COLUMNS, TILE_ROWS
from purejaxppo.maths.losses import Batch
from purejaxppo.networks.architecture import ROLES
from purejaxppo.policy import Policy
from purejaxppo.support.trees import PyTree

THREAD_COUNT = 2 * intrinsics.WARPGROUP_SIZE


class Samples(NamedTuple):
    """A rollout as the kernels read it."""

    records: Buffer  # [samples, words]: the networks' inputs, then the fields that the loss reads
    input_bounds: Buffer  # [inputs], the largest magnitude of each
    minibatches: Buffer  # [steps, minibatch size]


class Prefetch(NamedTuple):
    """Loaded ahead of use, so that device memory's latency overlaps the previous tile."""

    inputs: jax.Array
    fields: list[jax.Array]
    next_indices: jax.Array  # [2], of the samples in the tile after this one


class MinibatchProblem:
    """What is known of the minibatches when a kernel is traced."""

    def __init__(
        self, policy: Policy, config: Config, batch: Batch, minibatches: jax.Array, use_wgmma: bool
    ) -> None:
        architecture = policy.architecture
        self.layout, self.activation = ParameterLayout(policy.params), architecture.activation
        self.loss, self.use_wgmma = SampleLoss(policy, config, batch), use_wgmma
        self.step_count, self.size = minibatches.shape
        self.tile_count = -(-self.size // TILE_ROWS)
        self.metric_count = self.loss.metric_count
        self.scratch = get_gradient_scratch(self.layout, use_wgmma)
        roles = (
            ROLES[:1]
            if architecture.get_keys("actor") == architecture.get_keys("critic")
            else ROLES
        )
        inputs = jnp.concatenate([policy.encode_flat(role, batch.obs) for role in roles], axis=1)
        self.input_word_count = inputs.shape[1]
        fields = self.loss.select_all_fields(batch)
        self.samples = Samples(
            pack_records([inputs, *fields], 1), jnp.abs(inputs).max(0), minibatches
        )


def get_gradient_scratch(layout: ParameterLayout, use_wgmma: bool) -> dict[str, PyTree]:
    heads = jax.ShapeDtypeStruct((2, TILE_ROWS, BLOCK_COLUMNS * layout.head_blocks), jnp.float32)
    return get_scratch_shapes(layout, 2, backward=True, use_wgmma=use_wgmma) | {"heads": heads}


class GradientThread:
    """One thread's part in computing gradients. It visits `tiles_per_step` tiles of each step."""

    def __init__(
        self,
        problem: MinibatchProblem,
        samples: Samples,
        scratch: dict[str, PyTree],
        first_tile: jax.Array | int,
        tiles_per_step: int,
    ) -> None:
        self.problem, self.samples, self.heads = problem, samples, scratch["heads"]
        self.first_tile, self.tiles_per_step = first_tile, tiles_per_step
        self.position = position = tiles.get_thread_position()
        self.is_critic, layout = position.warpgroup == 1, problem.layout
        self.addresses = layout.locate_tiles(position, self.is_critic)
        self.network = Network(layout, problem.activation, scratch, position, problem.use_wgmma)
        self.network.store_ones()
        # Of a quad, two threads evaluate the loss of its first row, and two that of its second.
        self.has_second_row = position.quad_lane >= 2
        self.row = position.first_row + 8 * self.has_second_row

        columns, (actor_size, critic_size) = (
            position.get_columns(layout.input_blocks),
            layout.input_sizes,
        )
        self.is_input = columns < jnp.where(self.is_critic, critic_size, actor_size)
        first_word = jnp.where(self.is_critic, problem.input_word_count - critic_size, 0)
        self.input_words = jnp.where(self.is_input, first_word + columns, 0)
        # A unit for each input, so that a tiny one keeps its gradient beside a huge one.
        bounds = intrinsics.load(samples.input_bounds, self.input_words)
        self.input_units = compute_unit(bounds)

    def start_prefetch(self, step: jax.Array) -> Prefetch:
        visit = step * self.tiles_per_step
        return self._prefetch(self._load_indices(visit), visit)

    def compute_gradients(
        self, params: Layers[jax.Array], step: jax.Array, prefetch: Prefetch
    ) -> tuple[Layers[jax.Array], jax.Array, Prefetch]:
        """Return this block's share of the mean gradient, and this thread's of the mean metrics."""
        problem = self.problem
        weights = self.network.stage_weights(self._scale_first_kernel(params))

        def add_tile(tile: jax.Array, carry: PyTree) -> PyTree:
            sums, current = carry
            upcoming = self._prefetch(current.next_indices, step * self.tiles_per_step + tile + 1)
            inputs = jnp.where(self.is_input, current.inputs * invert_unit(self.input_units), 0.0)
            head, activations = self.network.run_forward(weights, inputs, jnp.float32(1))
            self.network.store_activations(activations)
            is_sample = (self.first_tile + tile) * TILE_ROWS + self.row < problem.size
            cotangent, metrics = self._differentiate_loss(head, current.fields)
            cotangent = jnp.where(is_sample, cotangent / problem.size, 0.0)
            metrics = jnp.where(is_sample, metrics / (2 * problem.size), 0.0)
            gradients = self.network.run_backward(weights, activations, self.row, cotangent)
            return jax.tree.map(jnp.add, sums, (gradients, metrics)), upcoming

        zeros = jax.tree.map(jnp.zeros_like, params), jnp.zeros(problem.metric_count)
        (gradients, metrics), prefetch = intrinsics.run_loop(
            self.tiles_per_step, add_tile, (zeros, prefetch)
        )
        return zero_padding(self.addresses, self._scale_first_kernel(gradients)), metrics, prefetch

    def _scale_first_kernel(self, layers: Layers[jax.Array]) -> Layers[jax.Array]:
        first, *others = layers
        return [first._replace(kernel=first.kernel * self.input_units), *others]

    def _differentiate_loss(
        self, head: jax.Array, fields: list[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """Return the cotangent [8 * head_blocks] of this network's head, and the metrics."""
        position, loss, width = self.position, self.problem.loss, self.heads.shape[2]
        index = (
            position.warpgroup * TILE_ROWS + position.first_row
        ) * width + 2 * position.quad_lane
        offsets = np.array([[0], [8 * width]]) + tiles.get_block_starts(head.shape[1])
        intrinsics.store_vectors(self.heads, index, offsets, head)
        intrinsics.synchronize(whole_block=True)
        actor_head = intrinsics.load(
            self.heads, self.row * width, np.arange(loss.heads[0].size)[None]
        )
        value = intrinsics.load(self.heads, self.row * width, np.array([TILE_ROWS * width]))
        with intrinsics.approximate_math():
            cotangents, report = loss.differentiate(fields, (actor_head, value))
        actor, critic = (jnp.pad(x.ravel(), (0, width - x.size)) for x in cotangents)
        return jnp.where(self.is_critic, critic, actor), jnp.stack(jax.tree.leaves(report))

    def _load_indices(self, visit: jax.Array) -> jax.Array:
        """The samples [2] in this thread's rows of the `visit`-th tile; past the end, any."""
        problem = self.problem
        step, tile = (
            jax.lax.div(visit, self.tiles_per_step),
            jax.lax.rem(visit, self.tiles_per_step),
        )
        rows = jnp.minimum(
            (self.first_tile + tile) * TILE_ROWS + self.position.rows.ravel(), problem.size - 1
        )
        return intrinsics.load(
            self.samples.minibatches,
            jnp.minimum(step, problem.step_count - 1) * problem.size + rows,
        )

    def _prefetch(self, indices: jax.Array, visit: jax.Array) -> Prefetch:
        records, problem = self.samples.records, self.problem
        inputs = intrinsics.load(
            records, indices[:, None, None] * records.shape[1] + self.input_words
        )
        index = jnp.where(self.has_second_row, indices[1], indices[0])
        fields = load_record(records, index, problem.loss.fields, problem.input_word_count)
        return Prefetch(inputs.view(jnp.float32), fields, self._load_indices(visit + 1))
