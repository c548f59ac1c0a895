"""What the adapters share: keys, a time limit and unwrapping."""

import contextlib
import itertools
import threading
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from purejaxppo.support.trees import PyTree, Struct

NO_TIME_LIMIT = 2**31 - 1
DEFAULT_LIMIT = 100_000  # for a task that has no time limit of its own
# Held while reading what `patch_attribute` may change, since sweeps trace in several threads.
PATCH_LOCK = threading.RLock()


class Limit(Struct):
    """The params of an environment that has none of its own."""

    max_steps_in_episode: int


class Timed(Struct):
    """A suite's own state, and the number of steps taken in this episode."""

    inner: PyTree
    time: jax.Array


def raw_key(key: jax.Array) -> jax.Array:
    """Derive a key for a suite that keeps untyped keys in its state, whose dtypes must not vary.

    Args:
        key: A typed PRNG key of any implementation.

    Returns:
        A uint32 array like that of `jax.random.PRNGKey`.
    """
    return jax.random.bits(key, jax.eval_shape(jax.random.PRNGKey, 0).shape, jnp.uint32)


@contextlib.contextmanager
def patch_attribute(owner: object, attribute: str, value: object) -> Iterator[None]:
    """Set an attribute while a method is traced. A copy would miss the stored bound methods."""
    with PATCH_LOCK:
        original = getattr(owner, attribute)
        setattr(owner, attribute, value)
        try:
            yield
        finally:
            setattr(owner, attribute, original)


def get_packages(env: object) -> set[str]:
    """Return the packages that define a class, or the class of an object, and its bases."""
    bases = (env if isinstance(env, type) else type(env)).__mro__
    return {base.__module__.partition(".")[0] for base in bases}


def list_layers[E](env: E, attribute: str) -> list[E]:
    """Return `env` and everything that it wraps; a wrapper holds the next layer in `attribute`."""
    inner = getattr(env, "__dict__", {}).get(attribute)
    return [env] if inner is None else [env, *list_layers(inner, attribute)]


def unwrap_env[E](env: E, attribute: str, wrappers: tuple[type, ...]) -> tuple[E, list[E]]:
    """Remove the outer `wrappers`, which batch or reset episodes. Returns the rest, and them."""
    layers = list_layers(env, attribute)
    removed = list(itertools.takewhile(lambda layer: type(layer) in wrappers, layers))
    kept = layers[len(removed) :]
    for layer in kept:
        if isinstance(layer, wrappers):
            raise TypeError(
                f"{type(kept[0]).__name__} is built on {type(layer).__name__}, which batches, "
                "limits or resets episodes; the trainer does that itself, so remove that wrapper"
            )
    return kept[0], removed
