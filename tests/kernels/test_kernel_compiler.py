"""The kernel compiler's passes, without a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import primitives
from kernel_cases import FUNCTIONS, apply_all, apply_all_in_kernel, create_inputs

from purejaxppo.kernels.compiler import arithmetic
from purejaxppo.kernels.compiler.arithmetic import check_supported
from purejaxppo.kernels.compiler.launch import check_compilable
from purejaxppo.kernels.compiler.scalarize import UnsupportedError, evaluate_jaxpr
from purejaxppo.kernels.compiler.separability import check_is_mean_over_samples
from purejaxppo.kernels.compiler.staging import split_function
from purejaxppo.kernels.fused.run_count import select_by_run_count

ROW_COUNT = 17


class VectorEmitter:
    """Each element is a vector over the test's rows, and each operation JAX's own."""

    def emit_scalar(self, name, eqn, approximate, *operands):
        check_supported(name, eqn)
        dtypes = [var.aval.dtype for var in eqn.invars] * len(operands)
        arrays = [np.full(ROW_COUNT, x, dtype) for x, dtype in zip(operands, dtypes, strict=False)]
        if name == eqn.primitive.name:
            return eqn.primitive.bind(*arrays, **eqn.params)
        return getattr(primitives, f"{name}_p").bind(*arrays)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_elementwise_evaluation_gives_the_results_of_jax(name):
    x, i = create_inputs(ROW_COUNT)
    inputs = [np.fromiter(x.T, object, 6), np.fromiter([i], object, 1).reshape(())]
    results = evaluate_jaxpr(VectorEmitter(), jax.make_jaxpr(FUNCTIONS[name])(x[0], i[0]), inputs)
    expected_arrays = jax.tree.leaves(jax.jit(jax.vmap(FUNCTIONS[name]))(x, i))
    for result, expected in zip(results, expected_arrays, strict=True):
        actual = np.stack([np.full(ROW_COUNT, element) for element in result.flat], 1)
        np.testing.assert_allclose(actual.reshape(-1, *result.shape), expected, 1e-5, 1e-6)


def test_the_cases_use_every_operation_on_every_kind_of_type():
    used = set()

    class RecordingEmitter:
        def emit_scalar(self, name, eqn, approximate, *operands):
            used.add((name, "approximate" if approximate else eqn.invars[0].aval.dtype.kind))

    traced = jax.make_jaxpr(apply_all)(*(x[0] for x in create_inputs(1)))
    evaluate_jaxpr(RecordingEmitter(), traced, [np.zeros(x.shape, object) for x in traced.in_avals])
    floats = [*arithmetic._FLOAT_OPERATIONS, *arithmetic._CONTRACTIBLE, *arithmetic._COMPARISONS]
    integers = [*arithmetic._INTEGER_OPERATIONS, *arithmetic._COMPARISONS]
    names = {"f": floats, "i": integers, "u": integers, "approximate": arithmetic._APPROXIMATIONS}
    missing = {(name, kind) for kind in names for name in names[kind]} - used
    assert missing == {("abs", "u")}  # which JAX does not have


def test_every_primitive_lowers_for_cuda():
    lowered = (
        jax.jit(apply_all_in_kernel).trace(*create_inputs(128)).lower(lowering_platforms=("cuda",))
    )
    assert lowered.as_text().count("@mosaic_gpu") == 1


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (jnp.sort, "the primitive sort"),
        (lambda x: jax.lax.cummax(x), "the primitive cummax"),
        (lambda x: x.astype(jnp.bfloat16) * 2, "type bfloat16"),
        (lambda x: jax.lax.fori_loop(0, 65, lambda _, y: y + 1, x), "a loop of 65 iterations"),
        (lambda x: jnp.sin(jnp.outer(x, jnp.arange(2000.0))).sum(), "more than 4000 scalar"),
        (lambda x: jax.debug.print("{}", x) or x, "the primitive debug"),
    ],
)
def test_what_cannot_be_compiled_is_named(function, cause):
    with pytest.raises(UnsupportedError, match=cause):
        check_compilable(function, np.ones(3, np.float32))


def test_random_numbers_are_drawn_before_the_kernel():
    @jax.jit
    def step(key, state):
        first, second = jax.random.split(key)
        return state * jax.random.normal(first) + jax.random.categorical(second, state)

    key, state = jax.random.key(3), jnp.arange(3.0)
    prepare, finish = split_function(step, key, state)
    assert [x.shape for x in prepare(key)] == [(), (3,)]
    np.testing.assert_allclose(finish(prepare(key), state), step(key, state), rtol=1e-6)
    check_compilable(finish, prepare(key), state)


def check_loss(loss):
    check_is_mean_over_samples(loss, lambda size: (jax.ShapeDtypeStruct((size, 3), jnp.float32),))


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: jnp.square(x).mean(),
        lambda x: 2 * x[:, 0].mean() - jax.nn.logsumexp(x, 1).mean() / 3 + 1,
        lambda x: jnp.take_along_axis(x, x[:, :1].astype(int), 1).mean(0).sum(),
        lambda x: (x.T[::-1].cumsum(0) * np.arange(3.0)[:, None]).mean(),
    ],
)
def test_a_mean_over_samples_is_recognized(loss):
    check_loss(loss)
    x = np.abs(create_inputs(8)[0][:, :3]) % 3
    np.testing.assert_allclose(jax.vmap(loss)(x[:, None]).mean(), loss(x), rtol=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: x.sum(),
        lambda x: x.max(),
        lambda x: x[0].sum(),
        lambda x: jnp.square(x.mean()),
        lambda x: x[:, 0].mean() * x[:, 1].mean(),
        lambda x: jnp.square(x - x.mean()).mean(),
        lambda x: (x * x[::-1]).mean(),
        lambda x: (x * jnp.roll(x, 1, 0)).mean(),
        lambda x: (x * x.cumsum(0)).mean(),
        lambda x: (x * jnp.sort(x, 0)).mean(),
        lambda x: (x @ x.T).mean(),
        lambda x: (x.reshape(3, -1).T * x).mean(),
        lambda x: (x * x[x[:, 0].astype(int)]).mean(),
        lambda x: (x[:, 0] * jnp.arange(x.shape[0])).mean(),
        lambda x: (x * jax.random.normal(jax.random.key(0), x.shape)).mean(),
        lambda x: x.sum() / (x > 0).sum(),
        lambda x: (x.sum() + 1) / x.size,
        lambda x: x.mean() / len(x),
    ],
)
def test_a_loss_that_relates_samples_is_refused(loss):
    with pytest.raises(UnsupportedError):
        check_loss(loss)


@pytest.mark.parametrize(
    ("shape", "factor"), [((), 1), ((5,), 1), ((6,), 2), ((2, 2), 1), ((2, 3), 2)]
)
def test_the_run_count_includes_every_vmap(shape, factor):
    function = jnp.vectorize(lambda x: select_by_run_count(lambda: x * 1, lambda: x * 2, 6))
    x = jnp.arange(1.0, 1 + np.prod(shape)).reshape(shape)
    np.testing.assert_array_equal(function(x), factor * x)
