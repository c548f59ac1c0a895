"""The built-in GRU and LSTM, and the scan that runs any cell over L steps of S sequences.

Only the recurrent product is sequential. The inputs' projection, and the gradients of both
kernels, are each one large matmul outside the scan.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from purejaxppo.networks.dense import Params, apply_dense, init_dense
from purejaxppo.support.trees import PyTree, create_zeros, merge_axes, select_tree, split_axis
from purejaxppo.xla.matmul import Matmul
from purejaxppo.xla.platform import apply_cpu_barrier
from purejaxppo.xla.prng import separate_keys

type Carry = dict[str, jax.Array]
"""The output "hidden" [S, H], and in an LSTM also "cell" [S, H]."""


def unroll(
    step: Callable[[PyTree, PyTree], tuple[PyTree, jax.Array]],
    initial: PyTree,
    carry: PyTree,
    inputs: PyTree,
    episode_start: jax.Array,
) -> tuple[jax.Array, PyTree]:
    """Scan `step` over `inputs` [L, S, ...]; return its outputs and carries, both [L, S, ...].

    `carry` [S, ...] is reset to `initial` [...] before each step where `episode_start` is true.
    """

    def reset_and_step(carry: PyTree, inputs: tuple[PyTree, jax.Array]) -> tuple[PyTree, PyTree]:
        x, start = inputs
        carry, output = step(select_tree(start, initial, carry), x)
        return carry, (output, carry)

    return jax.lax.scan(reset_and_step, carry, (inputs, episode_start))[1]


def _step_gru(carry: Carry, from_input: jax.Array, from_hidden: jax.Array) -> Carry:
    x, h = jnp.split(from_input, 3, -1), jnp.split(from_hidden, 3, -1)
    reset, update = jax.nn.sigmoid(x[0] + h[0]), jax.nn.sigmoid(x[1] + h[1])
    candidate = jnp.tanh(x[2] + reset * h[2])
    return {"hidden": candidate + update * (carry["hidden"] - candidate)}


def _step_lstm(carry: Carry, from_input: jax.Array, from_hidden: jax.Array) -> Carry:
    input_gate, forget_gate, candidate, output_gate = jnp.split(from_input + from_hidden, 4, -1)
    cell = jax.nn.sigmoid(forget_gate) * carry["cell"]
    cell += jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
    return {"cell": cell, "hidden": jax.nn.sigmoid(output_gate) * jnp.tanh(cell)}


_CELLS = {"gru": (_step_gru, 3, ("hidden",)), "lstm": (_step_lstm, 4, ("cell", "hidden"))}


def init_cell(rng: jax.Array, name: str, inputs: int, size: int) -> tuple[Params, Carry]:
    """Return a cell's weights, and one sequence's carry at the start of an episode."""
    _, gates, parts = _CELLS[name]
    input_key, *gate_keys = separate_keys(rng, 1 + gates)
    # Each gate's square block is orthogonal by itself.
    blocks = [init_dense(key, size, size, 1.0)["kernel"] for key in gate_keys]
    gain = max(gates * size / inputs, 1) ** 0.5  # a variance of 1 / inputs for each weight
    params = {
        "input": init_dense(input_key, inputs, gates * size, gain),
        "hidden": {"kernel": jnp.hstack(blocks), "bias": jnp.zeros(gates * size, jnp.float32)},
    }
    if name == "lstm":  # a forget bias of 1, or early inputs decay before they are rewarded
        params["hidden"]["bias"] = params["hidden"]["bias"].at[size : 2 * size].set(1.0)
    return params, dict.fromkeys(parts, jnp.zeros(size, jnp.float32))


def run_cell(
    name: str, params: Params, carry: Carry, x: jax.Array, episode_start: jax.Array, matmul: Matmul
) -> tuple[jax.Array, Carry]:
    """Map `x` [L * S, F] to outputs [L * S, H], and the carry after each step [L, S, H]."""
    from_input = split_axis(apply_dense(params["input"], x, matmul), episode_start.shape)
    scan_carries = _scan_carries_with_vjp if matmul.custom_backward else _scan_carries
    carries = scan_carries(name, matmul, params["hidden"], carry, from_input, episode_start)
    return merge_axes(carries["hidden"]), carries


def _run_forward(
    name: str,
    matmul: Matmul,
    layer: Params,
    carry: Carry,
    from_input: jax.Array,
    episode_start: jax.Array,
) -> tuple[Carry, PyTree]:
    """Scan the cell, and keep what its gates read at each step for `_run_backward`."""

    def step(carry: Carry, from_input: jax.Array) -> tuple[Carry, jax.Array]:
        from_hidden = apply_dense(layer, carry["hidden"], matmul)
        # Fused with the slices and the reset that make their inputs, the gates are far slower.
        gate_inputs = apply_cpu_barrier((carry, from_input, from_hidden))
        return _CELLS[name][0](*gate_inputs), gate_inputs[2]

    initial = dict.fromkeys(carry, 0.0)
    from_hidden, carries = unroll(step, initial, carry, from_input, episode_start)
    previous = jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs[:-1]]), carry, carries)
    previous = select_tree(episode_start, initial, previous)
    return carries, (layer, episode_start, previous, from_input, from_hidden)


def _run_backward(
    name: str, matmul: Matmul, residuals: PyTree, cotangent: Carry
) -> tuple[PyTree, ...]:
    """Backpropagate through time. Autodiff would add a whole kernel's gradient at every step."""
    layer, episode_start, *gate_inputs = residuals
    transposed = apply_cpu_barrier(layer["kernel"].T)

    def step(d_carry: Carry, inputs: PyTree) -> tuple[Carry, PyTree]:
        d_output, start, gate_inputs = inputs
        _, pull_back = jax.vjp(_CELLS[name][0], *gate_inputs)
        d_carry, d_input, d_hidden = pull_back(jax.tree.map(jnp.add, d_carry, d_output))
        # Without the barrier XLA's CPU back end fuses the sum into a far slower matmul.
        d_carry["hidden"] += apply_cpu_barrier(matmul(d_hidden, transposed))
        return select_tree(start, create_zeros(d_carry), d_carry), (d_input, d_hidden)

    last = jax.tree.map(lambda x: jnp.zeros_like(x[0]), cotangent)
    d_carry, (d_input, d_hidden) = jax.lax.scan(
        step, last, (cotangent, episode_start, gate_inputs), reverse=True
    )
    hidden = merge_axes(gate_inputs[0]["hidden"])
    _, pull_back = jax.vjp(lambda layer: apply_dense(layer, hidden, matmul), layer)
    return *pull_back(merge_axes(d_hidden)), d_carry, d_input, None


def _scan_carries(*arguments: PyTree) -> Carry:
    return _run_forward(*arguments)[0]


_scan_carries_with_vjp = jax.custom_vjp(_scan_carries, nondiff_argnums=(0, 1))
_scan_carries_with_vjp.defvjp(_run_forward, _run_backward)
