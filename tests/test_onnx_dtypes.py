"""Every converted operator loads in ONNX Runtime and agrees with JAX, in every dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax
from test_onnx import UNARY_FUNCTIONS

from purejaxppo.runtime.onnx_export.converter import convert_to_onnx

SHAPE = (3, 4, 6)
INTEGER_DTYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]


def apply_operators(x):
    """Return the results by name, for `x` [batch, 4, 6]."""
    y, dtype = x[:, ::-1], x.dtype
    results = {f.__name__: f(x, y) for f in (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)}
    results |= {f.__name__: f(x, y) for f in (lax.max, lax.min, jnp.add, jnp.multiply)}
    results |= {f"jnp.{f.__name__}": f(x, 1) for f in (jnp.sum, jnp.prod, jnp.cumsum)}
    results |= {
        "where": jnp.where(x > y, x, y),
        "pad": jnp.pad(x, [(0, 0), (1, 0), (0, 2)], constant_values=1),
        "layout": jnp.concatenate([x, jnp.broadcast_to(y[:, :1], x.shape)], 1).swapaxes(1, 2),
        "gather": jnp.take_along_axis(x, (x > y).astype(jnp.int32), 2),
        "matmul": x @ x[0].T,
        "einsum": lax.dot_general(x, y, (((2,), (2,)), ((0,), (0,)))),
        "to float": x.astype(jnp.float32),
        "to bool": x.astype(bool),
        "to uint8": (x * 400 if jnp.issubdtype(dtype, jnp.floating) else x).astype(jnp.uint8),
    }
    if dtype != jnp.uint64:
        results |= {
            f"jnp.{f.__name__}": f(x, 1) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin)
        }
    if dtype != jnp.bool:
        results |= {f.__name__: f(x, y) for f in (lax.sub, lax.div, lax.rem)}
        results |= {f.__name__: f(x) for f in (lax.neg, lax.sign, jnp.abs, lax.square)}
        results |= {f.__name__: f(x, (1,)) for f in (lax.reduce_sum, lax.reduce_prod)}
        results |= {"cumsum": lax.cumsum(x, 1), "iota": x + jnp.arange(6, dtype=dtype)}
    if jnp.issubdtype(dtype, jnp.floating):
        results |= {name: getattr(jnp, name)(x) for name in UNARY_FUNCTIONS.split()}
        results |= {f.__name__: f(x + 2) for f in (lax.acosh, lax.log, lax.sqrt, lax.erf)}
        results |= {"pow": (x + 2) ** y, "sigmoid": lax.logistic(x), "round": jnp.round(x)}
        results["conv"] = lax.conv(x, x[0].reshape(2, 4, 3), (1,), "SAME")
    else:
        results |= {"bitwise": ~(x & y) ^ (x | y)}
    if dtype.itemsize == 1 and dtype != jnp.bool:
        results["wide product"] = jnp.matmul(x, x[0].T, preferred_element_type=jnp.int32)
    return results


def draw_input(dtype):
    """Integers cover their whole range, so that sums and products overflow."""
    generator = np.random.default_rng(0)
    if dtype in INTEGER_DTYPES:
        limits = np.iinfo(dtype)
        return generator.integers(limits.min, limits.max, SHAPE, dtype) | 1
    values = generator.uniform(-0.95, 0.95, SHAPE)
    return values > 0 if dtype == "bool" else values.astype(dtype)


@pytest.mark.parametrize("dtype", ["bool", *INTEGER_DTYPES, "float32", "float64"])
def test_operators_agree_with_jax(dtype):
    x = draw_input(dtype)
    with jax.enable_x64(dtype.endswith("64")):
        expected = jax.jit(apply_operators)(x)
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 4, 6"), x.dtype)
        model = convert_to_onnx(apply_operators, {"x": shape}, list(expected))
    outputs = onnxruntime.InferenceSession(model).run(None, {"x": x})
    mismatches = []
    for name, actual in zip(expected, outputs, strict=True):
        reference = np.asarray(expected[name])
        tolerances = {"rtol": 1e-5, "atol": 1e-5}
        is_float = reference.dtype.kind == "f"
        is_equal = np.isclose(actual, reference, **tolerances) if is_float else actual == reference
        if actual.dtype != reference.dtype or not is_equal.all():
            mismatches.append(name)
    assert mismatches == []
