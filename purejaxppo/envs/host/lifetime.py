"""Runs programs that use the host's environments, and closes the environments afterwards.

For an environment in JAX, these functions add nothing to a program.
"""

import itertools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from purejaxppo.envs.base import Env
from purejaxppo.envs.host.registry import EVALUATION_OWNER, ID_INDEX, OWNER_INDEX, SESSIONS
from purejaxppo.support.eager_checks import check_if_concrete
from purejaxppo.support.host_errors import restore_host_errors
from purejaxppo.support.trees import PyTree, is_traced, select_tree
from purejaxppo.xla.host_call import call_host

DEFAULT_OWNER = EVALUATION_OWNER + 1  # of a state from `init`, until an `Owner` claims it
_owner_ids = itertools.count(DEFAULT_OWNER + 1)


class Owner:
    """Closes, at the end of its `with` block, the sessions that its states have opened."""

    def __init__(self) -> None:
        self._id = next(_owner_ids)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        SESSIONS.close_owned(self._id)

    def claim(self, env_state: ArrayLike) -> jax.Array:
        """Return environment states [..., 4] that open and continue sessions for this owner."""
        return jnp.asarray(env_state).at[..., OWNER_INDEX].set(np.uint32(self._id))

    def close_unused(self, env_state: ArrayLike) -> None:
        """Close this owner's sessions, except those of `env_state` [..., 4]."""
        SESSIONS.close_owned(self._id, _get_session_ids(env_state))


def call_program[T](env: Env, program: Callable[..., T], *arguments: PyTree) -> T:
    """Return `program(*arguments)`, or raise the exception that `env` raised inside it."""
    if not env.runs_on_host:
        return program(*arguments)
    with env.program_lock, restore_host_errors():
        outputs = program(*arguments)
        check_if_concrete(jax.block_until_ready, outputs)
    return outputs


def release_envs[T](env: Env, env_state: PyTree, outputs: T, should_close: ArrayLike = True) -> T:
    """Close the sessions of `env_state` [N, 4], or else suspend them.

    Returns `outputs`, which depend on this call, so that no compiler removes it as dead code.
    """
    if not env.runs_on_host:
        return outputs
    if is_traced(env_state, should_close):
        return _release_in_program(env_state, outputs, should_close)
    _release_sessions(env_state, should_close, state=env_state)
    return outputs


@jax.jit
def _release_in_program[T](env_state: jax.Array, outputs: T, should_close: ArrayLike) -> T:
    def release(results: list[np.ndarray], inputs: list[np.ndarray]) -> None:
        _release_sessions(*inputs)
        results[0][...] = True

    shapes = [jax.ShapeDtypeStruct((), bool)]
    (is_released,) = call_host(release, shapes, env_state[0], jnp.asarray(should_close))
    return select_tree(is_released, outputs, jax.tree.map(jnp.zeros_like, outputs))


def _release_sessions(env_state: ArrayLike, should_close: ArrayLike, state: object = None) -> None:
    """`should_close` has an element for each run of `env_state`."""
    env_state, should_close = np.asarray(env_state), np.asarray(should_close)
    SESSIONS.close(_get_session_ids(env_state[should_close]))
    SESSIONS.suspend(_get_session_ids(env_state[~should_close]), state)


def _get_session_ids(env_state: ArrayLike) -> set[int]:
    return set(np.asarray(env_state)[..., ID_INDEX].ravel().tolist())
