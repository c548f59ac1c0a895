"""Random keys and shuffles that are cheap to run and to compile."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike

from purejaxppo.support.trees import PyTree, find_largest_divisor
from purejaxppo.xla.platform import apply_cpu_barrier, is_cpu

FEISTEL_ROUNDS = 6
SMALLEST_FEISTEL_SIDE = 8


def check_keys(rng: PyTree) -> jax.Array:
    """Accept an array of typed or raw JAX keys, and return it typed."""
    dtype, shape = getattr(rng, "dtype", None), getattr(rng, "shape", ())
    if dtype == jnp.uint32 and shape:
        return jax.random.wrap_key_data(rng)
    if dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        given = type(rng).__name__ if dtype is None else dtype
        raise TypeError(f"rng must be a key such as jax.random.key(0), not {given}")
    return rng


def check_key(rng: PyTree) -> jax.Array:
    """Do as `as_keys` does, for exactly one key."""
    rng = check_keys(rng)
    if rng.shape:
        raise ValueError(
            f"rng must be one key, not an array of {rng.shape}; one serves a whole batch. For many "
            "seeds use jax.vmap, as in jax.vmap(train, in_axes=(0, None))(keys, config)"
        )
    return rng


def to_seed(rng: PyTree) -> jax.Array:
    """Reduce a key of any kind to the data of a Threefry key: uint32 [2]."""
    words = jax.random.key_data(check_key(rng))
    return words if len(words) == 2 else jax.random.bits(check_key(rng), (2,), jnp.uint32)


def from_seed(seed: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def fold_in(key: jax.Array, numbers: ArrayLike) -> jax.Array:
    """Derive a key for each of `numbers`.

    A counter-based generator gives independent streams for any distinct keys. So a cheap
    bijection suffices, and compiles far faster than the full hash in `jax.random.fold_in`.
    """
    return from_seed(_fold_in(to_seed(key), numbers))


def split(key: jax.Array, shape: int | tuple[int, ...]) -> jax.Array:
    return fold_in(key, _create_counters(shape))


def separate_keys(key: jax.Array, count: int) -> list[jax.Array]:
    """The keys of `split(key, count)`, for a few different uses. All share one compiled kernel."""
    return [fold_in(key, number) for number in range(count)]


def to_fast_key(key: jax.Array) -> jax.Array:
    """On a CPU, draw the same bits without JAX's Threefry loop, which is slow to compile.

    Users' code gets ordinary keys, since a few samplers, such as `poisson`, accept no others.
    """
    return jax.random.wrap_key_data(to_seed(key), impl=_UNROLLED) if is_cpu() else key


def _create_counters(shape: int | tuple[int, ...]) -> jax.Array:
    return jnp.arange(np.prod(shape, dtype=int), dtype=jnp.uint32).reshape(shape)


def _fold_in(key: jax.Array, numbers: ArrayLike) -> jax.Array:
    numbers = jnp.asarray(numbers).astype(jnp.uint32)
    if not numbers.ndim:
        return _permute_key(key, numbers)
    return _permute_key(key, np.uint32(0)) + numbers[..., None] * np.array([0, 1], np.uint32)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _draw_threefry_bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), giving the same bits that JAX does."""
    words = (key[0], key[1], key[0] ^ key[1] ^ jnp.uint32(0x1BD11BDA))
    a, b = words[0], words[1] + _create_counters(shape)
    for block in range(1, 6):
        for shift in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            a = a + b
            b = ((b << shift) | (b >> (32 - shift))) ^ a
        a, b = a + words[block % 3], b + (words[(block + 1) % 3] + block)
    bits = (a.astype("uint64") << 32) | b if width == 64 else (a ^ b).astype(f"uint{width}")
    return apply_cpu_barrier(bits)


_UNROLLED = define_prng_impl(
    key_shape=(2,),
    seed=lambda number: to_seed(jax.random.key(number)),
    split=lambda key, shape: _fold_in(key, _create_counters(shape)),
    fold_in=_fold_in,
    random_bits=_draw_threefry_bits,
    name="unrolled_threefry",
    tag="ufry",
)


@jax.jit
def _permute_key(key: jax.Array, offset: ArrayLike) -> jax.Array:
    """Map key data [2] one to one to unrelated key data, by a Feistel network."""
    # Between barriers, XLA compiles this once rather than inside every kernel that uses a key.
    (high, low), offset = apply_cpu_barrier((key, offset))
    for salt in (0x243F6A88, 0x13198A2E, 0x299F31D0):
        high, low = low, high ^ _hash(low + jnp.uint32(salt))
    return apply_cpu_barrier(jnp.stack([high, low + offset]))


def draw_permutations(rng: jax.Array, count: int, size: int) -> jax.Array:
    """Return `count` independent shuffles of `range(size)`, as int32 [count, size].

    An index is a cell of a rows-by-columns grid. Each Feistel round shifts one coordinate by a
    keyed hash of the other, which is a bijection and, unlike `jax.random.permutation`, no sort.
    """
    rows = find_largest_divisor(size, at_most=math.isqrt(size))
    if rows < SMALLEST_FEISTEL_SIDE or size // rows > 2**16:
        return jax.vmap(lambda key: jax.random.permutation(key, size))(jax.random.split(rng, count))
    sides = (rows, size // rows)
    high, low = _fold_in(to_seed(rng), 0)
    keys = _hash(_hash(low + _create_counters((FEISTEL_ROUNDS, count, 1, 1))) ^ high)
    moved, fixed = (jax.lax.broadcasted_iota(jnp.uint32, (count, *sides), axis) for axis in (1, 2))
    for index in range(FEISTEL_ROUNDS):
        side = sides[index % 2]
        shifted = moved + (((_hash(fixed ^ keys[index]) >> 16) * side) >> 16)
        moved, fixed = fixed, jnp.minimum(shifted, shifted - side)  # unsigned, so this is mod side
    return (moved * sides[1] + fixed).reshape(count, size).astype(jnp.int32)


def _hash(x: jax.Array) -> jax.Array:
    for factor in (0x9E3779B1, 0x85EBCA6B):
        x = x * jnp.uint32(factor)
        x ^= x >> 15
    return x
