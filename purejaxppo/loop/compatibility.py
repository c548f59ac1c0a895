"""Checks that a state or a policy created earlier matches the config that it is now used with."""

import dataclasses
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from purejaxppo.algorithm.opponents import count_opponents
from purejaxppo.algorithm.optimizer import init_optimizer
from purejaxppo.algorithm.state import State
from purejaxppo.config.pytree import Config
from purejaxppo.envs.task import Task
from purejaxppo.maths.value_heads import HLGauss
from purejaxppo.networks.architecture import Architecture
from purejaxppo.policy import Policy
from purejaxppo.support.trees import flatten_with_names

_REFERENCE_FIELDS = ("action", "squash_actions")
_WARM_START_FIELDS = (
    *_REFERENCE_FIELDS,
    *("inputs", "actor_inputs", "critic_inputs", "hidden_sizes", "activation"),
    *("normalize_obs", "normalize_reward"),
)
_PARTIAL_LOADING_HINT = ", or set initial_layers='matching' to load only the layers that fit"


def list_changed_heads(
    old: Architecture, new: Architecture, fields: Iterable[str] = ("distribution", "value_head")
) -> list[str]:
    """Built-in heads compare by value. As with modules, two of the user's are assumed to agree."""
    pairs = {
        "distribution": (old.distribution, new.distribution),
        "value_head": (old.critic_head, new.critic_head),
    }
    return [
        name
        for name in fields
        if operator.ne(*pairs[name])
        and any(isinstance(x, str | HLGauss | None) for x in pairs[name])
    ]


def check_reference(reference: Policy, policy: Policy) -> None:
    actual, expected = reference.architecture, policy.architecture
    fields = [*_REFERENCE_FIELDS, *list_changed_heads(actual, expected, ["distribution"])]
    _check_same("reference_policy", actual, expected, fields)


def check_warm_start(initial: Policy, policy: Policy) -> None:
    old, new = initial.architecture, policy.architecture
    fields = [*_WARM_START_FIELDS, *list_changed_heads(old, new)]
    _check_same("initial_policy", old, new, fields, _PARTIAL_LOADING_HINT)
    expected, actual = (
        jax.tree.map(jnp.shape, flatten_with_names(p.params)) for p in (policy, initial)
    )
    if expected != actual:
        name = next(name for name in expected | actual if expected.get(name) != actual.get(name))
        raise ValueError(
            f"initial_policy has {name} of shape {actual.get(name)}, but this config's networks "
            f"have {expected.get(name)}; use the networks that it was trained with"
            f"{_PARTIAL_LOADING_HINT}"
        )


def _check_same(
    label: str, actual: Architecture, expected: Architecture, fields: Iterable[str], hint: str = ""
) -> None:
    for name in fields:
        old, new = getattr(actual, name), getattr(expected, name)
        if old != new:
            raise ValueError(
                f"{label} has {name}={old!r}, but this config and its environment have {new!r}; "
                f"they must match{hint}"
            )


def check_state(state: State, task: Task, config: Config) -> None:
    """Raise if `config` changes a field that was fixed when `state` was created."""
    if state.batch_shape:
        raise ValueError(f"this is a batch of {state.batch_shape} states; index or vmap it")
    saved = state.policy.architecture
    required = Architecture.from_config(
        config, saved.inputs, task.action_spec, task.env.privileged_inputs
    )
    _check_same("the state", saved, required, [field.name for field in dataclasses.fields(saved)])
    curve = state.evaluations
    # A run that was resumed with a larger budget keeps its earlier evaluations in extra rows.
    evals = 0 if curve is None else min(len(curve.lengths), config.num_evals or len(curve.lengths))
    episodes = config.episodes_per_eval if curve is None else curve.lengths.shape[1]
    sizes = {
        "num_envs": (len(state.workers.episode_sums), config.num_envs),
        "num_opponents": (count_opponents(state), config.num_opponents),
        "log_info entries": (state.workers.episode_sums.shape[-1] - 2, len(task.log_info)),
        "num_evals": (evals, config.num_evals),
        "episodes_per_eval": (episodes, config.episodes_per_eval),
    }
    for name, (actual, expected) in sizes.items():
        if actual != expected:
            raise ValueError(
                f"state and config differ in {name}: state has {actual}, config has {expected}. "
                "Restore the original value, or start a new run with initial_policy=state.policy."
            )
    optimizer_state = jax.eval_shape(init_optimizer, state.policy.params, config)
    has_reference_memory = bool(config.reference_policy and config.reference_policy.initial_carry)
    matches = {
        "optimizer": flatten_with_names(optimizer_state).keys()
        == flatten_with_names(state.optimizer_state).keys(),
        "randomize": (config.randomize is None) == (state.workers.episode.params is None),
        "reference_policy": has_reference_memory == bool(state.workers.reference_memory),
    }
    if mismatches := [name for name, is_match in matches.items() if not is_match]:
        raise ValueError(
            f"the state was made with another kind of {mismatches[0]} than this config has; "
            "to change it, start a new run with initial_policy=state.policy"
        )
