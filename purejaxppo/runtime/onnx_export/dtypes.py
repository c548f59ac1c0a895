"""The dtypes in which a model holds tensors and computes, as ONNX Runtime's CPU kernels allow."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

_STORED_NAMES = (
    *("bool", "bfloat16", "float16", "float32", "float64"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)
# By JAX's primitive.
_FLOAT32_ONLY = (
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "sinh", "tan", "erf"),
    "conv_general_dilated",
)
_UINT64_KERNELS = ("abs", "sign", "div", "rem", "lt", "le", "gt", "ge", "max", "min")
_ORDERED_REDUCTIONS = ("argmax", "argmin", "reduce_max", "reduce_min")


class UnsupportedError(Exception):
    """ONNX cannot express this use of a primitive. The message says which use."""


def get_storage_dtype(dtype: DTypeLike) -> np.dtype:
    """16-bit floats are held as float32, since CPU runtimes have few kernels for them."""
    if np.dtype(dtype).name not in _STORED_NAMES:
        raise UnsupportedError(f"the dtype {np.dtype(dtype)}")
    return np.dtype(np.float32 if dtype in (jnp.bfloat16, jnp.float16) else dtype)


def get_compute_dtype(primitive: str, dtype: DTypeLike) -> np.dtype:
    """Return a dtype for which `primitive` has a kernel. The cast back wraps, as JAX does."""
    dtype = get_storage_dtype(dtype)
    if primitive in _FLOAT32_ONLY:
        if dtype.kind != "f":
            raise UnsupportedError(f"the dtype {dtype}")
        return np.dtype(np.float32)
    if dtype == np.uint64 and primitive in _ORDERED_REDUCTIONS:
        raise UnsupportedError(f"the dtype {dtype}")
    if dtype.kind == "f" or (dtype == np.uint64 and primitive in _UINT64_KERNELS):
        return dtype
    return np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
