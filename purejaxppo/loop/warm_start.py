"""Gives a new run's policy the weights and statistics of `config.initial_policy`."""

import re
from collections import defaultdict

import jax
import jax.numpy as jnp

from purejaxppo.config.pytree import Config
from purejaxppo.loop.compatibility import check_warm_start, list_changed_heads
from purejaxppo.policy import Policy
from purejaxppo.support.trees import flatten_with_names, format_leaf_path


def warm_start_policy(policy: Policy, initial: Policy, config: Config) -> Policy:
    """Copy `initial` into the untrained `policy`: all of it, or the layers that match."""
    if config.initial_layers == "all":
        check_warm_start(initial, policy)
    is_loaded, weights = _match_layers(initial, policy), flatten_with_names(initial.params)
    if not any(is_loaded.values()):
        raise ValueError(
            "no layer of initial_policy has the name and shapes of one of this config's: it has "
            f"{_describe_layers(initial)}, and the config has {_describe_layers(policy)}"
        )

    def select_weights(path: jax.tree_util.KeyPath, untrained: jax.Array) -> jax.Array:
        name = format_leaf_path(path)
        return weights[name] if is_loaded[_get_layer_name(name)] else untrained

    params = jax.tree.map_with_path(select_weights, policy.params)
    if is_loaded["actor/head"]:
        restored = policy.replace(params=params, action_bounds=initial.action_bounds)
        params = restored.convert_action_bounds(policy.action_bounds).params
    if "log_std" in (actor := params["actor"]):
        is_default = jnp.float32(config.log_std_init) == Config.log_std_init
        actor["log_std"] = jnp.where(
            is_default, actor["log_std"], policy.params["actor"]["log_std"]
        )
    obs_stats = {
        name: (initial if is_match else policy).obs_stats[name]
        for name, is_match in _match_statistics(initial, policy).items()
    }
    # The new task's rewards may have another scale.
    return_stats = initial.return_stats.reset_count()
    return policy.replace(params=params, obs_stats=obs_stats, return_stats=return_stats)


def describe_warm_start(initial: Policy, policy: Policy) -> str:
    """Say which parts of `policy` come from `initial`."""
    is_loaded = _match_layers(initial, policy) | {
        f"the statistics of {name or 'the observation'}": is_match
        for name, is_match in _match_statistics(initial, policy).items()
    }
    loaded, new = ([name for name in is_loaded if is_loaded[name] == x] for x in (True, False))
    return (
        f"loaded from initial_policy: {', '.join(loaded)}; not loaded: {', '.join(new) or 'none'}"
    )


def _match_layers(initial: Policy, policy: Policy) -> dict[str, bool]:
    """For each layer of `policy`, whether `initial` has it with the same shapes and meaning."""
    available, required = _get_layer_shapes(initial), _get_layer_shapes(policy)
    matches = {name: available.get(name) == shapes for name, shapes in required.items()}
    old, new = initial.architecture, policy.architecture
    changed = list_changed_heads(old, new)
    layouts = {(x.action.shape, bool(x.action.choices), x.squash_actions) for x in (old, new)}
    matches["actor/head"] &= "distribution" not in changed and len(layouts) == 1
    matches["critic/head"] &= "value_head" not in changed
    return matches


def _match_statistics(initial: Policy, policy: Policy) -> dict[str, bool]:
    shapes = {name: jnp.shape(stats.mean) for name, stats in initial.obs_stats.items()}
    return {name: shapes.get(name) == stats.mean.shape for name, stats in policy.obs_stats.items()}


def _get_layer_shapes(policy: Policy) -> dict[str, dict[str, tuple[int, ...]]]:
    layers: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, weights in flatten_with_names(policy.params).items():
        layers[_get_layer_name(name)][name] = jnp.shape(weights)
    return dict(layers)


def _describe_layers(policy: Policy) -> str:
    layers = _get_layer_shapes(policy).items()
    return ", ".join(f"{name} {max(shapes.values(), key=len)}" for name, shapes in layers)


def _get_layer_name(array_name: str) -> str:
    """The path without its last part; NNX's parts end in dots. `log_std` goes with the means."""
    return "actor/head" if array_name == "actor/log_std" else re.sub(r"[/.][^/.]*$", "", array_name)
