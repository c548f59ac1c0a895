"""Dense layers and the MLP."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from purejaxppo.support.trees import PyTree
from purejaxppo.xla.matmul import Matmul
from purejaxppo.xla.orthogonal import draw_orthonormal_columns
from purejaxppo.xla.prng import separate_keys

type Params = dict[str, PyTree]
HIDDEN_GAIN = math.sqrt(2)


def init_dense(rng: jax.Array, inputs: int, outputs: int, gain: float) -> Params:
    """Draw an orthogonal kernel and a zero bias."""
    long, short = max(inputs, outputs), min(inputs, outputs)
    # Some columns of a wider orthogonal matrix are one too, and equal shapes compile only once.
    basis = draw_orthonormal_columns(rng, long, min(long, 64 * math.ceil(short / 64)))[:, :short]
    kernel = gain * (basis if inputs >= outputs else basis.T)
    return {"kernel": kernel, "bias": jnp.zeros(outputs, jnp.float32)}


def apply_dense(params: Params, x: jax.Array, matmul: Matmul) -> jax.Array:
    """Map [B, inputs] to [B, outputs]."""
    return matmul(x, params["kernel"]) + params["bias"]


def init_mlp(rng: jax.Array, inputs: int, sizes: Sequence[int]) -> Params:
    widths = (inputs, *sizes)
    keys = separate_keys(rng, len(sizes))
    return {
        f"dense_{i}": init_dense(keys[i], widths[i], size, HIDDEN_GAIN)
        for i, size in enumerate(sizes)
    }


def apply_mlp(params: Params, x: jax.Array, activation: str, matmul: Matmul) -> jax.Array:
    """Map [B, inputs] to [B, last width], with the activation after every layer."""
    for i in range(len(params)):
        x = getattr(jax.nn, activation)(apply_dense(params[f"dense_{i}"], x, matmul))
    return x
