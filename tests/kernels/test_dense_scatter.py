import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo.kernels.dense_scatter import call_with_dense_scatters

REWRITTEN = {
    "element": lambda x, i, j: x.at[i, 1, j].set(7.0),
    "plane": lambda x, i, j: x.at[:, :, j].set(x[..., 0] + 1),
    "static plane": lambda x, i, j: x.at[:, 2].set(-x[:, 0]),
    "row": lambda x, i, j: x.at[i, :, j].add(x[0, :, 0]),
    "clipped": lambda x, i, j: x.at[i, j].set(7.0, mode="clip"),
    "narrow index": lambda x, i, j: x.at[i.astype(jnp.int8)].set(7.0),
    "flags": lambda x, i, j: jnp.zeros((3, 4), bool).at[i, j].set(True),
    "nested call": jax.jit(lambda x, i, j: x.at[i].add(1.0).at[j].set(0.0)),
}
KEPT = {
    "several windows": lambda x, i, j: x.at[jnp.stack([i, j, j])].add(1.0),
    "part of an axis": lambda x, i, j: x.at[i, 1:3].set(7.0),
    "maximum": lambda x, i, j: x.at[i].max(0.0),
}


@pytest.mark.parametrize("in_axes", [0, (0, None, None), (None, 0, 0)])
@pytest.mark.parametrize("name", REWRITTEN | KEPT)
def test_the_result_is_that_of_the_scatter(name, in_axes):
    random = np.random.default_rng(0)
    x, (i, j) = (
        random.standard_normal((8, 9, 3, 4, 5), np.float32),
        random.integers(-7, 7, (2, 8, 9)),
    )
    function = jax.vmap(jax.vmap((REWRITTEN | KEPT)[name], in_axes))
    axes = jax.tree.broadcast(in_axes, (0, 0, 0), is_leaf=lambda axis: axis is None)
    arguments = [y[:, 0] if axis is None else y for y, axis in zip((x, i, j), axes, strict=True)]
    rewritten = jax.jit(lambda *xs: call_with_dense_scatters(lambda: function(*xs), x.size))
    np.testing.assert_array_equal(rewritten(*arguments), jax.jit(function)(*arguments))
    assert ("scatter" in str(rewritten.trace(*arguments).jaxpr)) == (name in KEPT)


def test_a_large_array_keeps_its_scatter():
    traced = jax.make_jaxpr(lambda x: call_with_dense_scatters(lambda: x.at[2].set(1.0), 4))
    assert "scatter" in str(traced(jnp.zeros(5)))
    assert "scatter" not in str(traced(jnp.zeros(4)))
