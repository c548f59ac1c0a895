import functools

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from precision import get_tolerance
from scipy import stats
from test_autoreset import TAGGED

import purejaxppo as ppo
from purejaxppo.kernels import cpu
from purejaxppo.maths.distributions import MAX_UNROLLED_CHOICES, Categorical
from purejaxppo.networks.dense import init_dense
from purejaxppo.xla.matmul import MAX_TRANSPOSED_ROWS, Matmul
from purejaxppo.xla.orthogonal import draw_orthonormal_columns
from purejaxppo.xla.packing import scan_packed
from purejaxppo.xla.prng import fold_in, separate_keys, split, to_fast_key
from purejaxppo.xla.sequential_vmap import map_runs_sequentially


@pytest.mark.parametrize("dtype", [jnp.uint8, jnp.uint16, jnp.uint32])
@pytest.mark.parametrize("shape", [(), (7,), (3, 5)])
def test_unrolled_keys_draw_the_bits_that_jax_does(dtype, shape):
    key = jax.random.fold_in(jax.random.key(3), 11)
    actual, reference = (jax.random.bits(k, shape, dtype) for k in (to_fast_key(key), key))
    np.testing.assert_array_equal(actual, reference)


def test_separate_keys_are_those_of_a_split():
    key = jax.random.key(5)
    assert (jnp.stack(separate_keys(key, 3)) == split(key, 3)).all()


def test_keys_derived_from_neighbouring_seeds_are_distinct_and_independent():
    def grandchildren(seed):
        return jax.vmap(lambda key: split(key, 40))(fold_in(jax.random.key(seed), jnp.arange(40)))

    keys = jax.jit(jax.vmap(grandchildren))(jnp.arange(40))
    assert len(np.unique(jax.random.key_data(keys).reshape(-1, 2), axis=0)) == keys.size
    draws = np.asarray(jax.vmap(jax.random.uniform)(keys.ravel())).reshape(keys.shape)
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 1e-3
    for axis in range(3):
        assert abs(np.corrcoef(draws.ravel(), np.roll(draws, 1, axis).ravel())[0, 1]) < 0.02


def test_first_weights_are_orthogonal_and_have_no_preferred_sign():
    keys = split(jax.random.key(0), 400)
    tall = jax.vmap(lambda key: init_dense(key, 6, 3, 2.0)["kernel"])(keys)
    wide = init_dense(keys[0], 3, 70, 1.0)["kernel"]
    np.testing.assert_allclose(tall[0].T @ tall[0], 4 * np.eye(3), atol=1e-5)
    np.testing.assert_allclose(wide @ wide.T, np.eye(3), atol=1e-5)
    assert np.abs(tall.mean(0)).max() < 0.2


@pytest.mark.parametrize(("size", "count"), [(1, 500), (2, 500), (64, 200), (300, 2)])
def test_square_matrices_come_out_orthogonal_and_uniform(size, count):
    keys = split(jax.random.key(1), count)
    drawn = np.asarray(jax.vmap(lambda key: draw_orthonormal_columns(key, size, size))(keys))
    assert np.abs(drawn @ drawn.mT - np.eye(size)).max() < 1e-5
    if size > 1:  # the entries of a uniform rotation are those of a point on the sphere
        law = stats.beta((size - 1) / 2, (size - 1) / 2, loc=-1, scale=2)
        assert stats.kstest(drawn[:, 0, :: max(1, count // 2)].ravel(), law.cdf).pvalue > 1e-3


@pytest.mark.parametrize("rows", [5, MAX_TRANSPOSED_ROWS + 1])
@pytest.mark.parametrize("shape", [(3, 7), (7, 3)])
def test_a_dense_layer_has_the_gradients_of_a_matmul(rows, shape):
    draw = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    x, kernel, cotangent = draw((rows, shape[0])), draw(shape), draw((rows, shape[1]))
    _, pull_back = jax.vjp(Matmul(custom_backward=True), x, kernel)
    d_x, d_kernel = pull_back(cotangent)
    np.testing.assert_allclose(d_x, cotangent @ kernel.T, atol=get_tolerance(1e-5, 2))
    np.testing.assert_allclose(d_kernel, x.T @ cotangent, atol=get_tolerance(1e-3, rows**0.5))


def test_training_takes_the_custom_backward_pass():
    traced = ppo.train.trace(jax.random.key(0), ppo.Config("CartPole-v1"))
    assert "layout_constraint" in str(traced.jaxpr)


@pytest.mark.parametrize("choices", range(1, MAX_UNROLLED_CHOICES + 2))
def test_the_likeliest_action_is_the_first_of_equals_for_any_number_of_choices(choices):
    logits = np.random.default_rng(0).integers(-2, 2, (100, 3, choices)).astype(np.float32)
    expected = logits.argmax(-1).astype(np.int32)
    np.testing.assert_array_equal(Categorical(jnp.array(logits)).mode(), expected, strict=True)


def test_a_packed_scan_is_a_scan_for_every_type():
    carry = {
        "float": jnp.array([-0.0, jnp.inf, 1.5]),
        "int": jnp.array([[-3], [2**31 - 9]]),
        "flag": jnp.array([True, False]),
        "byte": jnp.uint8(250),
        "large": jnp.arange(40.0),
        "empty": jnp.zeros((2, 0)),
    }

    def step(carry, x):
        moved = jax.tree.map(lambda a: ~a if a.dtype == bool else a + x.astype(a.dtype), carry)
        return moved, (carry, None)

    xs = jnp.arange(4)
    packed, plain = scan_packed(step, carry, xs, max_size=8), jax.lax.scan(step, carry, xs)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), packed, plain)


def test_sequential_runs_equal_vmapped_runs():
    def run(wrap, x, scale):
        shared = jnp.arange(3.0) + 1
        return wrap(lambda: {"own": jnp.sin(x * scale) @ shared, "shared": shared.sum()})

    xs, scales = jnp.arange(12.0).reshape(4, 3), jnp.array([0.5, 2.0])
    actual, expected = (
        jax.jit(jax.vmap(jax.vmap(functools.partial(run, wrap), (0, None)), (None, 0)))(xs, scales)
        for wrap in (map_runs_sequentially, lambda function: function())
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6, strict=True), actual, expected)


def test_sequential_gradient_steps_match_a_single_run(monkeypatch):
    monkeypatch.setattr(cpu, "count_usable_cores", lambda: 1)
    config = ppo.Config("CartPole-v1", num_envs=4, num_steps=32, num_minibatches=2)
    config, key, rates = config.replace(total_timesteps=128), jax.random.key(0), [1e-3, 1e-2]

    def train(rate):
        return ppo.train(key, config.replace(learning_rate=rate)).policy.params

    assert "custom_vmap_call" in str(jax.make_jaxpr(train)(rates[0]))
    batched = jax.jit(jax.vmap(train))(jnp.array(rates))
    for index, rate in enumerate(rates):
        for actual, expected in zip(*map(jax.tree.leaves, (batched, train(rate))), strict=True):
            np.testing.assert_allclose(actual[index], expected, atol=1e-4)


@pytest.mark.parametrize("fields", [{}, {"actor": "cnn"}, {"memory": "gru"}])
def test_an_accelerator_gets_no_cpu_workaround(accelerator, fields):
    config, keys = ppo.Config("Breakout-MinAtar", **fields), split(jax.random.key(0), 2)
    program = str(jax.make_jaxpr(jax.vmap(ppo.train, (0, None)))(keys, config))
    for workaround in ("optimization_barrier", "layout_constraint", "custom_vmap_call", "ufry"):
        assert workaround not in program
    assert ("conv_general_dilated" in program) == ("actor" in fields)


def list_loop_conditions(jaxpr):
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "while":
            yield [e.primitive.name for e in eqn.params["cond_jaxpr"].eqns]
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from list_loop_conditions(inner)


@pytest.mark.parametrize("env", ["CartPole-v1", "Breakout-MinAtar", TAGGED])
def test_every_loop_on_an_accelerator_only_compares_a_counter(accelerator, env):
    config = ppo.Config(env, env_params={"chance": 0.1} if env is TAGGED else None)
    conditions = list(list_loop_conditions(ppo.train.trace(jax.random.key(0), config).jaxpr))
    assert conditions == [["lt"]]  # over the minibatches; the other loops are scans


def test_a_sweep_on_several_devices_uses_small_chunks_and_matches_a_single_run(monkeypatch):
    config = ppo.Config("CartPole-v1", num_envs=64, num_steps=16, num_minibatches=1)
    config, key = config.replace(total_timesteps=1024, hidden_sizes=(8,)), jax.random.key(0)
    sizes, average_chunks = [], cpu._average_chunks
    monkeypatch.setattr(
        cpu, "_average_chunks", lambda *args: sizes.append(args[1]) or average_chunks(*args)
    )
    swept = ppo.sweep(key, config, num_seeds=2, eval_episodes=0, progress=False).results[0][1]
    assert set(sizes) == {cpu.CHUNK_SIZE_ON_ONE_CORE}
    sizes.clear()
    single = ppo.train(jax.random.split(key)[1], config)
    assert not sizes
    assert_close = functools.partial(np.testing.assert_allclose, atol=1e-5)
    jax.tree.map(assert_close, swept.policy.params, single.policy.params)
