"""Functions of `x` [6] and an integer `i` that between them use every primitive a kernel has."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from purejaxppo.kernels.compiler import intrinsics
from purejaxppo.kernels.compiler.launch import launch_kernel
from purejaxppo.kernels.fused.records import load_row, store_row
from purejaxppo.support.trees import flatten_with_names

TABLE = np.arange(12.0, dtype=np.float32).reshape(4, 3)
UNARY = """exp exp2 expm1 floor ceil sin cos tan atan sinh cosh tanh cbrt abs negative sign square
    isfinite round"""

FUNCTIONS = {
    "unary": lambda x, i: [getattr(jnp, name)(x[0]) for name in UNARY.split()],
    "bounded": lambda x, i: [
        f(jnp.tanh(x[0]) * 0.9) for f in (jnp.asin, jnp.acos, jnp.atanh, jnp.log1p)
    ],
    "positive": lambda x, i: [
        f(x[0] ** 2 + 0.1) for f in (jnp.log, jnp.sqrt, lax.rsqrt, lambda y: y ** x[1])
    ],
    "special": lambda x, i: (
        lax.erf(x),
        jax.nn.sigmoid(x),
        lax.round(x),
        x**-2,
        x[0] ** i,
        jnp.atan2(x[0], x[1]),
    ),
    "remainder": lambda x, i: (x % 0.7, lax.rem(1e12 * x[0], 6.28), i % 3, i // 3, abs(-i)),
    "arithmetic": lambda x, i: [
        f(a, b)
        for a, b in (
            (x[0], x[1]),
            (i, 3 * i + 1),
            (i.astype("uint32"), (7 - 2 * i).astype("uint32")),
        )
        for f in (lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, lambda y, _: -y)
    ],
    "bits": lambda x, i: [
        f(y, y * 5 + 3)
        for y in (i, i.astype("uint32"))
        for f in (lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor)
    ],
    "not a number": lambda x, i: [
        jnp.isnan(f(*pair))
        for f in (lax.max, lax.min)
        for pair in ((jnp.log(x[0]), x[1]), (x[1], jnp.log(x[0])))
    ],
    "comparisons": lambda x, i: [
        (f(x[0], 0.1), f(i * 1.0, 1.0), f(i, 1), f(i.astype("uint32"), 2))
        for f in (
            jnp.less,
            jnp.greater_equal,
            jnp.equal,
            jnp.not_equal,
            jnp.greater,
            jnp.less_equal,
        )
    ],
    "conversions": lambda x, i: (
        (1e10 * x).astype("int32"),
        (5 * x).astype("int8"),
        i.astype("uint8") * 1.0,
        (x > 0) * 1.0,
        i.astype(bool),
        ~x.view("uint32"),
        ~i,
        ~(x > 0),
    ),
    "reductions": lambda x, i: (
        x.sum(),
        x.prod(),
        x.max(),
        x.min(),
        (x > 1).any(),
        (x > -1).all(),
        x.reshape(2, 3).argmax(1),
        x.argmin(),
        x.cumsum(),
        lax.clamp(-0.5, x, 0.5),
    ),
    "movement": lambda x, i: (
        x[::-2],
        jnp.tile(x[:2], 2),
        x.reshape(2, 3).T,
        jnp.roll(x, 2),
        lax.pad(x, 9.0, [(1, -2, 1)]),
        jnp.unstack(x),
        jnp.eye(2) * x[0],
        jnp.split(x, [2]),
    ),
    "gather": lambda x, i: (
        x[i],
        jnp.asarray(TABLE)[i],
        jnp.asarray(TABLE)[:, jnp.stack([i, 1])],
        x.at[i].get(mode="fill", fill_value=7.0),
        jax.vmap(lambda row, j: row[j])(x.reshape(2, 3), jnp.stack([i, -i])),
    ),
    "scatter": lambda x, i: (
        x.at[i].set(5.0),
        jnp.empty(2).at[0].set(x[0])[0],
        x.at[jnp.stack([i, 1, 1])].add(x[:3]),
        x.reshape(2, 3).at[:, i].set(x[:2]),
        x.at[i].set(5.0, mode="clip"),
        lax.dynamic_update_slice(x, -x[:2], (i,)),
    ),
    "products": lambda x, i: (
        x @ x,
        jnp.asarray(TABLE) @ x[:3],
        jnp.einsum("bi,bj->bij", x.reshape(2, 3), x.reshape(2, 3)),
    ),
    "control": lambda x, i: (
        lax.switch(i, [jnp.sin, jnp.cos, jnp.negative], x[0]),
        lax.fori_loop(0, 3, lambda _, y: y * x[1] + 1, x[0]),
        lax.scan(lambda c, y: (0.5 * c + y, c), x[0], x, reverse=True),
        jax.checkpoint(jnp.sin)(x[0]),
    ),
}


def create_inputs(count):
    random = np.random.default_rng(0)
    return random.standard_normal((count, 6), np.float32), np.arange(count, dtype=np.int32) % 17 - 8


def apply_all(x, i):
    results = {name: function(x, i) for name, function in FUNCTIONS.items()}
    with intrinsics.approximate_math():
        y = x[0] ** 2 + 0.1
        approximations = [jnp.tanh(x[0]), jnp.sqrt(y), x[1] / y, jnp.exp(x[0]), jnp.log(y)]
    return results | {"approximations": approximations}


def apply_all_in_kernel(x, i):
    """Do as `jax.vmap(apply_all)` does, with one thread for each of 128 rows."""

    def apply_to_row(inputs, outputs, _):
        index = intrinsics.get_thread_index()
        results = apply_all(*(load_row(buffer, index, 1)[0] for buffer in inputs))
        jax.tree.map(lambda buffer, row: store_row(buffer, index, row[None]), outputs, results)

    return launch_kernel(apply_to_row, (x, i), jax.eval_shape(jax.vmap(apply_all), x, i))


def find_wrong_results(approximation_tolerance=1e-5):
    """Return the names of the results in which the kernel differs from XLA."""
    inputs = create_inputs(128)
    actual = flatten_with_names(jax.jit(apply_all_in_kernel)(*inputs))
    with jax.default_matmul_precision("highest"):
        expected = flatten_with_names(jax.jit(jax.vmap(apply_all))(*inputs))
    tolerances = {name: approximation_tolerance if "approx" in name else 1e-5 for name in expected}
    return [x for x in expected if not np.allclose(actual[x], expected[x], tolerances[x], 1e-6)]
