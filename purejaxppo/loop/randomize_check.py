"""Checks that each field that `Config.randomize` changes has an effect on the environment."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Var
from jax.interpreters.partial_eval import dce_jaxpr

from purejaxppo.config.pytree import Config
from purejaxppo.envs.base import EnvParams
from purejaxppo.envs.task import Task
from purejaxppo.support.eager_checks import check_if_concrete
from purejaxppo.support.trees import PyTree, flatten_with_names, format_leaf_path, is_traced

SAMPLE_COUNT = 256  # of params, to tell a changed field from a copied one


def check_randomized_params_are_read(config: Config) -> None:
    """Raise if `config.randomize` changes a field on which no output of the environment depends.

    A field from which `randomize` computes another, as a total mass from a mass, has an effect.
    """
    # A suite's own randomiser serves several tasks, and the user cannot edit it.
    if config.randomize is None or getattr(config.randomize, "is_from_suite", False):
        return
    traced = _run_randomized_episode.trace(config)
    jaxpr, names = traced.jaxpr.jaxpr, list(traced.out_info[0])
    is_env_output = [index >= len(names) for index in range(len(jaxpr.outvars))]
    is_used = _find_used_outputs(jaxpr, is_env_output)
    if unread := [name for name, used in zip(names, is_used, strict=False) if not used]:
        _raise_if_changed(config, unread)


@jax.jit  # caches the trace; it is never compiled
def _run_randomized_episode(config: Config) -> tuple[dict[str, jax.Array], PyTree]:
    """Return the leaves that `randomize` replaces, and every output of a reset and a step."""
    task, key, replaced = Task.from_config(config), jax.random.key(0), {}
    originals = flatten_with_names(task.params)

    def record_leaf(path: jax.tree_util.KeyPath, leaf: PyTree) -> PyTree:
        if leaf is not originals.get(name := format_leaf_path(path)):
            # The barrier gives a constant its own variable, whose uses can then be found.
            leaf = replaced[name] = leaf if is_traced(leaf) else jax.lax.optimization_barrier(leaf)
        return leaf

    def randomize(key: jax.Array, params: EnvParams) -> EnvParams:
        assert config.randomize is not None
        return jax.tree.map_with_path(record_leaf, config.randomize(key, params))

    task.randomize = randomize
    episode = task.start(key)
    step = task.step(key, episode, task.create_placeholder_action())
    return replaced, (episode.obs, episode.state, step)


def _find_used_outputs(jaxpr: Jaxpr, is_live: list[bool]) -> Iterator[bool]:
    """For each output of `jaxpr`, yield whether one of those marked by `is_live` depends on it."""
    live, _ = dce_jaxpr(jaxpr, is_live)
    atoms = (*live.outvars, *(atom for equation in live.eqns for atom in equation.invars))
    used = {atom for atom in atoms if isinstance(atom, Var)}
    producers = {output: equation for equation in jaxpr.eqns for output in equation.outvars}

    def is_used(atom: object) -> bool:
        if not isinstance(atom, Var) or atom in used or atom not in producers:
            return isinstance(atom, Var) and atom in used
        equation = producers[atom]
        if equation.primitive.name == "jit":
            body, outputs = equation.params["jaxpr"].jaxpr, list(equation.outvars)
            return list(_find_used_outputs(body, [x in used for x in outputs]))[outputs.index(atom)]
        is_alias = equation.primitive.name in ("squeeze", "convert_element_type")
        return is_alias and is_used(equation.invars[0])

    return map(is_used, jaxpr.outvars)


def _raise_if_changed(config: Config, names: Sequence[str]) -> None:
    """Sample the leaves `names`. One whose samples `jit` traces counts as unchanged."""
    task, changed = Task.from_config(config), []
    originals = flatten_with_names(task.params)

    def compare_sample(key: jax.Array) -> dict[str, jax.Array]:
        assert config.randomize is not None
        sample = flatten_with_names(config.randomize(key, task.params))
        return {
            name: jnp.array_equal(sample[name], originals[name], equal_nan=True)
            if name in originals
            else jnp.bool_(False)
            for name in names
        }

    with jax.ensure_compile_time_eval():
        is_equal = jax.vmap(compare_sample)(jax.random.split(jax.random.key(0), SAMPLE_COUNT))
    for name in names:
        flags: list[jax.Array] = []
        check_if_concrete(flags.append, is_equal[name])
        changed += [name] if not np.all(flags) else []
    if changed:
        raise ValueError(
            f"randomize changes {', '.join(changed)}, which {task.env.name} never reads, so it "
            "would have no effect; remove it, and change any field derived from it"
        )
