"""Runs the small networks' kernels as XLA programs, for whole runs: the simulator is too slow.

Every value of a kernel's program gets a leading axis for the block's threads, and each intrinsic
follows its definition in the PTX manual: register layouts, shared memory addresses and float16
rounding are all real. Threads run in lockstep, and no code is generated, so this shows only
that the arithmetic learns. Memory starts as NaN, and an access out of bounds gives NaN results.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from purejaxppo.kernels.compiler.intrinsics import intrinsic_p, loop_p
from purejaxppo.kernels.compiler.scalarize import find_live_equations

FAULT = -1  # the key of the out-of-bounds flag, among the buffers' indices


def unpack_words(words):
    return jax.lax.bitcast_convert_type(words, jnp.float16).astype(jnp.float32)


def pack_words(values):
    return jax.lax.bitcast_convert_type(values.astype(jnp.float16), jnp.uint32)


def assemble_rows(words, warp_count):
    """Words [threads, R, K / 8] as matrices [groups of `warp_count` warps, rows, K]."""
    halves, blocks = words.shape[1:]
    values = unpack_words(words).reshape(-1, warp_count, 8, 4, halves, blocks, 2)
    return values.transpose(0, 1, 4, 2, 5, 3, 6).reshape(len(values), -1, 8 * blocks)


def distribute_rows(product, warp_count):
    """A matrix [groups, rows, N] as tiles [threads, R, N / 8, 2]."""
    halves, blocks = product.shape[1] // (8 * warp_count), product.shape[2] // 8
    values = product.reshape(-1, warp_count, halves, 8, blocks, 4, 2)
    return values.transpose(0, 1, 3, 5, 2, 4, 6).reshape(-1, halves, blocks, 2)


class Block:
    def __init__(self, thread_count, block_index, memory):
        self.thread_count, self.block_index, self.memory = thread_count, block_index, memory
        self.is_active = jnp.ones(thread_count, bool)

    def evaluate(self, jaxpr, inputs):
        values = dict(zip(jaxpr.invars, inputs, strict=True))

        def read_var(var):
            if isinstance(var, Literal):
                return self.broadcast(jnp.asarray(var.val, var.aval.dtype))
            return values[var]

        for eqn in find_live_equations(jaxpr.eqns, jaxpr.outvars):
            operands = list(map(read_var, eqn.invars))
            if eqn.primitive is loop_p:
                results = self.run_while(eqn.params["body"], *operands)
            elif eqn.primitive is intrinsic_p:
                params = dict(eqn.params)
                method, result_types = getattr(self, params.pop("name")), params.pop("result_types")
                results = [method(*(x.shape for x in result_types), *operands, **params)][
                    : len(result_types)
                ]
            else:
                bind = functools.partial(
                    eqn.primitive.bind, **eqn.primitive.get_bind_params(eqn.params)
                )
                results = jax.vmap(bind, axis_size=self.thread_count)(*operands)
                results = results if eqn.primitive.multiple_results else [results]
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read_var, jaxpr.outvars))

    def broadcast(self, value):
        return jnp.broadcast_to(value, (self.thread_count, *value.shape))

    def run_while(self, body, condition, *operands):
        constant_count, outer = len(operands) - len(body.outvars) + 1, self.is_active

        def run_iteration(state):
            self.is_active, self.memory, carry = state[0], dict(state[1]), state[2]
            condition, *results = self.evaluate(body, [*operands[:constant_count], *carry])
            carry = jax.vmap(
                lambda active, new, old: [jnp.where(active, *x) for x in zip(new, old, strict=True)]
            )(state[0], results, carry)
            return state[0] & condition, self.memory, carry

        state = (outer & condition, self.memory, list(operands[constant_count:]))
        _, self.memory, carry = jax.lax.while_loop(
            lambda state: state[0].any(), run_iteration, state
        )
        self.is_active = outer
        return carry

    def locate(self, buffer, index, offsets, shape, mask=True):
        """Indices [threads, *shape]; those of inactive or masked threads are past the end."""
        size = len(self.memory[buffer])

        def locate_thread(index, mask, is_active):
            starts = index + np.int32(offsets).reshape(shape[:-1])
            is_used = jnp.broadcast_to(mask & is_active, shape[:-1])
            is_faulty = (starts < 0) | (starts + shape[-1] > size) | (starts % shape[-1] != 0)
            indices = jnp.where(is_used, starts, size)[..., None] + np.arange(shape[-1])
            return indices, (is_used & is_faulty).any()

        mask = self.broadcast(np.True_) if mask is True else mask
        indices, is_faulty = jax.vmap(locate_thread)(index, mask, self.is_active)
        self.memory[FAULT] |= is_faulty.any()
        return indices

    def get_thread_index(self, _):
        return jnp.arange(self.thread_count, dtype=jnp.int32)

    def get_block_index(self, _):
        return self.broadcast(self.block_index)

    def load(self, shape, buffer, index, offsets):
        return self.memory[buffer].at[self.locate(buffer, index, offsets, shape)].get(mode="clip")

    def store(self, buffer, index, values, mask, offsets):
        indices = self.locate(buffer, index, offsets, values.shape[1:], mask)
        self.memory[buffer] = self.memory[buffer].at[indices].set(values, mode="drop")

    def synchronize(self, **_):
        pass

    def shuffle(self, _, values, lane):
        return values[np.arange(self.thread_count) // 32 * 32 + lane]

    def reduce_warp_max(self, shape, values):
        return jnp.repeat(values.reshape(-1, 32, *shape).max(1), 32, axis=0)

    def pack_words(self, _, values):
        return pack_words(values)

    def multiply_words(self, _, left, right):
        return pack_words(unpack_words(left) * unpack_words(right))

    def read_words(self, buffer, starts, count):
        self.memory[FAULT] |= (starts + count > len(self.memory[buffer])).any()
        return jax.vmap(
            lambda start: jax.lax.dynamic_slice_in_dim(self.memory[buffer], start, count)
        )(starts)

    def load_matrices(self, shape, buffer, index, transpose):
        matrices = unpack_words(self.read_words(buffer, index[::32], 32 * shape[0])).reshape(
            -1, shape[0], 8, 8
        )
        matrices = matrices.mT if transpose else matrices
        return pack_words(matrices.reshape(-1, shape[0], 32, 2)).mT.reshape(-1, *shape)

    def mma(self, _, left, right):
        columns = assemble_rows(right.mT, 1)
        return distribute_rows(assemble_rows(left, 1) @ columns.mT, 1)

    def read_matrix(self, buffer, index, column_count):
        words = self.read_words(buffer, index[::128], 32 * column_count)
        return (
            unpack_words(words)
            .reshape(-1, column_count // 8, 64, 8)
            .swapaxes(1, 2)
            .reshape(-1, 64, column_count)
        )

    def wgmma(self, shape, buffer, index, *left, transpose, depth):
        right = (
            self.read_matrix(buffer, index, depth).mT
            if transpose
            else self.read_matrix(buffer, index, 8 * shape[1])
        )
        rows = self.read_matrix(*left, 64).mT if len(left) == 2 else assemble_rows(left[0], 4)
        return distribute_rows(rows @ right, 4)


def fill_uninitialized(shape):
    value = {"f": np.nan, "b": True}.get(shape.dtype.kind, -1)  # all bits set is NaN in float16 too
    return jnp.full(shape.size, np.array(value).astype(shape.dtype))


def emulate_run(kernel, operands):
    operands = iter(operands)
    constants = [next(operands) if x is None else jnp.asarray(x) for x in kernel.constants]
    inputs = [x.ravel() for x in operands]

    def run_block(block_index, state):
        buffers = [*inputs, *state[1], *map(fill_uninitialized, kernel.scratch)]
        block = Block(
            kernel.thread_count, block_index, dict(enumerate(buffers)) | {FAULT: state[0]}
        )
        block.evaluate(kernel.program, [*map(block.broadcast, constants), *range(len(buffers))])
        return block.memory[FAULT], [
            block.memory[len(inputs) + i] for i in range(len(kernel.outputs))
        ]

    state = jnp.asarray(False), list(map(fill_uninitialized, kernel.outputs))
    is_faulty, outputs = jax.lax.fori_loop(0, kernel.block_count, run_block, state)
    outputs = [jnp.where(is_faulty, np.nan, x) if x.dtype.kind == "f" else x for x in outputs]
    return [x.reshape(shape.shape) for x, shape in zip(outputs, kernel.outputs, strict=True)]


# `custom_partitioning` takes no function that has constants, outside a `jit`.
@functools.partial(jax.jit, static_argnames=("kernel", "vmap_axes"))
def emulate_kernel(*operands, kernel, vmap_axes):
    if not vmap_axes:
        return emulate_run(kernel, operands)
    (size, is_batched), *inner_axes = vmap_axes

    def emulate_index(index):
        own = [x[index] if batched else x for x, batched in zip(operands, is_batched, strict=True)]
        return emulate_kernel(*own, kernel=kernel, vmap_axes=tuple(inner_axes))

    return jax.lax.map(emulate_index, jnp.arange(size))
