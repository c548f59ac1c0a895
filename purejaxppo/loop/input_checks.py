"""Checks of a config against its environment, which need values that `jit` would hide."""

from collections.abc import Collection, Iterator, Mapping

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import ArrayLike

from purejaxppo.algorithm.context import Context
from purejaxppo.config.pytree import Config, require_config
from purejaxppo.envs.task import Task
from purejaxppo.loop.env_check import check_first_players, get_first_players
from purejaxppo.loop.gail import GAIL
from purejaxppo.loop.head_checks import check_beta_bounds
from purejaxppo.loop.randomize_check import check_randomized_params_are_read
from purejaxppo.policy import Policy
from purejaxppo.support.eager_checks import check_if_concrete
from purejaxppo.support.trees import PyTree, flatten_with_names, is_traced

PREFIX = "env_params/"


def check_training_inputs(config: Config) -> None:
    """Call this before training is traced. A directory resumes with the inputs that it has."""
    task = Context.from_config(config).task
    check_params_are_numbers(config)
    check_action_space(config)
    check_beta_bounds(task, config)
    check_params_are_read(config)
    check_randomized_params_are_read(config)
    if task.env.is_turn_based:
        check_if_concrete(check_first_players, _get_first_players(config))
    if isinstance(config.reward_model, GAIL):
        config.reward_model.check_demonstrations(task)


@jax.jit
def _get_first_players(config: Config) -> jax.Array:
    return get_first_players(Task.from_config(config))


def check_evaluation_inputs(
    policy: Policy, config: Config, fields: Collection[str] | None = None
) -> None:
    """Call this before a fixed policy is run. `fields` is as in `check_params_are_read`."""
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a Policy, like result.policy, not {type(policy).__name__}")
    require_config(config)
    check_params_are_numbers(config)
    check_action_space(config)
    # Training evaluates under `jit`, and a resumed run keeps any unread field that it has.
    check_params_are_read(config, fields, include_traced=False)
    if fields is None and not is_traced(config):
        check_randomized_params_are_read(config)


def check_action_space(config: Config) -> None:
    """Raise if the action bounds are invalid, in any run of an enclosing `vmap`."""
    Task.from_config(config).action_bounds()


def check_params_are_numbers(config: Config) -> None:
    """Raise if `config.env_params` sets a value to NaN, which disables comparisons."""
    for name, value in _find_changed_params(config).items():
        if value is not None and np.any(value != value):
            raise ValueError(f"env_params sets {name} to NaN; give it a number")


def check_params_are_read(
    config: Config, fields: Collection[str] | None = None, *, include_traced: bool = True
) -> None:
    """Raise if `config.env_params` changes a value that the environment never reads.

    Args:
        config: The `Config` of one run.
        fields: Names of the params' fields to check; None checks all.
        include_traced: Whether a value that `jit` hides counts as changed.
    """
    changed = {
        name: value
        for name, value in _find_changed_params(config).items()
        if (fields is None or name.partition("/")[0] in fields)
        and (include_traced or value is not None)
    }
    if not changed:
        return
    read = _find_read_params(config)
    unread = [name for name in changed if name not in read]
    traced = {name for name, value in changed.items() if value is None}
    if not isinstance(config.env_params, Mapping) and traced & read:
        # jit traces a whole object, including the fields that are at their defaults.
        unread = [name for name in unread if name not in traced]
    if unread:
        raise ValueError(
            f"env_params changes {', '.join(unread)}, which {Task.from_config(config).env.name} "
            "never reads, so it would have no effect; remove it, and change any field derived "
            "from it"
        )


def _find_changed_params(config: Config) -> dict[str, np.ndarray | None]:
    """Return the `_read_value` of each leaf of `config.env_params` that may not be the default."""
    defaults = flatten_with_names(Task.from_config(config).env.default_params)
    changed = {}
    for path, leaf in flatten_with_names(config).items():
        name = path.removeprefix(PREFIX)
        # A leaf that has no default counts as changed only if a dict names it.
        if name == path or not (name in defaults or isinstance(config.env_params, Mapping)):
            continue
        value, default = _read_value(leaf), _read_value(defaults.get(name))
        if (
            value is None
            or np.shape(leaf) != np.shape(defaults.get(name, 0))
            or not np.all((value == default) | ((value != value) & (default != default)))
        ):
            changed[name] = value
    return changed


def _read_value(leaf: ArrayLike | None) -> np.ndarray | None:
    """Return `leaf` with a leading axis for each enclosing `vmap`, or None if `jit` hides it."""
    values: list[PyTree] = []
    check_if_concrete(values.append, leaf)
    if not values:
        return None
    value = values[0]
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    with np.errstate(over="ignore"):  # floats become float32 in `jit` and in a saved file
        return array.astype(np.float32) if array.dtype.kind == "f" else array


def _find_read_params(config: Config) -> set[str]:
    """Return the names of the leaves of `config.env_params` that survive dead-code elimination."""
    _, is_read = dce_jaxpr(_use_environment.trace(config).jaxpr.jaxpr, True)
    paths = zip(flatten_with_names(config), is_read, strict=True)
    return {path.removeprefix(PREFIX) for path, read in paths if read and path.startswith(PREFIX)}


@jax.jit  # caches the trace; it is never compiled
def _use_environment(config: Config) -> PyTree:
    """Return every output of the environment: of a reset, a step, the spaces and the time limit."""
    task, key = Task.from_config(config), jax.random.key(0)
    episode = task.start(key)
    step = task.step(key, episode, task.create_placeholder_action())
    spaces = task.env.action_space(task.params), task.env.observation_space(task.params)
    return episode.obs, episode.state, step, task.get_step_limit(), list(_find_tracers(spaces))


def _find_tracers(spaces: PyTree) -> Iterator[jax.Array]:
    """Spaces are plain objects, not pytrees, and composite ones hold further spaces."""
    for leaf in jax.tree.leaves(spaces):
        if isinstance(leaf, jax.core.Tracer):
            yield leaf
        elif hasattr(leaf, "__dict__") and not callable(leaf):
            yield from _find_tracers(list(vars(leaf).values()))
