"""Upgrades older files: from format 1 to 2 before they are decoded, and from 2 to 3 after."""

import math
import re

import jax
import numpy as np

from purejaxppo.algorithm.metrics import format_agent_return_name
from purejaxppo.algorithm.state import PoolHistory, Result
from purejaxppo.config.pytree import Config
from purejaxppo.envs.specs import UINT8_MAX
from purejaxppo.envs.world_state import MAX_STORED_AGENTS, WORLD_STATE_KEY
from purejaxppo.runtime.encoding import Arrays, Description, create_missing_object, encode
from purejaxppo.support.trees import PyTree, flatten_with_names

# Format 1 added this to each variance before taking its square root.
FORMAT_1_EPSILON = 1e-8
# Larger than any standard deviation of format 1, so that `Moments.scale` equals `std`.
ABSOLUTE_DEVIATION = 1e20
# Format 1 had none of these `Config` fields, and trained as their defaults do.
ADDED_FIELDS = (
    "distribution",
    "value_head",
    "advantage_scope",
    "grad_norm_scope",
    "initial_layers",
    "centralized_critic",
    "num_opponents",
)

type Fields = dict[str, Description]


def migrate_format_1(description: Description, arrays: Arrays) -> None:
    """Edit both in place, innermost records first. `decode` fills in missing `Config` fields."""
    if not isinstance(description, dict):
        return
    fields = description.get("items", [])
    for field in fields.values() if isinstance(fields, dict) else fields:
        migrate_format_1(field, arrays)
    match description["type"]:
        case "Moments":
            _convert_variance(fields, "", arrays)
        case "InputSpec":
            _add_image_encoding(fields, arrays)
        case "Metrics":
            fields["hook_metrics"] = fields.pop("reported")
        case "Policy":
            fields["initial_carry"] = fields.pop("first_memory")
            empty = _encode_no_divergence(fields["return_stats"]["items"]["mean"], "", arrays)
            fields["divergence"] = {"type": "Divergence", "items": empty}
        case "State":
            fields["policy"]["items"]["divergence"] = fields["divergence"]
            fields["workers"]["items"]["episode_sums"] = fields["workers"]["items"].pop("totals")
        case "object":
            _migrate_object(fields, arrays)


def add_format_1_defaults(notes: Fields) -> None:
    """Complete a checkpoint's identity, since resuming ignores a field that it does not have."""
    if "identity" in notes:
        notes["identity"] |= {name: repr(getattr(Config, name)) for name in ADDED_FIELDS}


def _migrate_object(leaves: Fields, arrays: Arrays) -> None:
    """An object, such as GAIL's state or a loss with a teacher, lists its arrays by path."""
    for path in list(leaves):
        renamed = re.sub(r"\bfirst_memory(?=/(actor|critic))", "initial_carry", path)
        leaves[renamed] = leaves.pop(path)
        prefix = path.removesuffix("return_stats/mean")
        if f"{prefix}params/actor/head/kernel" in leaves:
            leaves |= _encode_no_divergence(leaves[path], f"{prefix}divergence/", arrays)
    for prefix in [path.removesuffix("count/high") for path in leaves]:
        if all(prefix + name in leaves for name in ("count/high", "mean", "variance")):
            _convert_variance(leaves, prefix, arrays)


def _encode_no_divergence(like: Description, prefix: str, arrays: Arrays) -> Fields:
    """The fields of an empty `Divergence`, with the shape of the array `like`."""
    zeros = np.zeros(arrays[like["name"]].shape, np.int32)
    return {prefix + name: encode(zeros, arrays, "divergence") for name in ("update", "cause")}


def _convert_variance(fields: Fields, prefix: str, arrays: Arrays) -> None:
    """Convert a `Moments`, so that it scales as it did in format 1."""
    variance = arrays[fields.pop(f"{prefix}variance")["name"]]
    std = np.sqrt(variance + np.float32(FORMAT_1_EPSILON))
    fields[f"{prefix}std"] = encode(std, arrays)
    fields[f"{prefix}absolute_deviation"] = encode(np.full_like(std, ABSOLUTE_DEVIATION), arrays)


def _add_image_encoding(spec: Fields, arrays: Arrays) -> None:
    """Record in an `InputSpec` the scaling and the image layout that format 1 implied."""
    shape, choices = spec["shape"]["items"], spec["choices"]["items"]
    if choices:
        shape = [*shape, *choices] if len(choices) == 1 else [sum(choices)]
    is_channels_first = len(shape) == 3 and shape[0] <= 4 < shape[1] == shape[2]
    is_image = len(shape) in (2, 3) and min(shape[:2]) >= 3
    spec["image_axes"] = encode((1, 2) if is_channels_first else (0, 1) if is_image else (), arrays)
    spec["crop_image"] = True
    spec["uint8_max"] = UINT8_MAX if spec["kind"] == "pixels" else None


def migrate_format_2(value: PyTree) -> PyTree:
    """Format 3 changed only the results of several agents, and those with a pool of opponents."""
    if not isinstance(value, Result):
        return value
    workers = flatten_with_names(value.state.workers)
    rank = len(value.batch_shape)
    # Only `MultiAgent` has one such flag [N, A] for each row.
    shape = np.shape(workers.get("episode/state/finished", 0))[rank:]
    is_wrapped = any(path.startswith("episode/state/inner") for path in workers)
    if is_wrapped and len(shape) == 2 and math.prod(shape) == workers["episode_start"].shape[-1]:
        return _migrate_agents(value, workers, shape[1])
    return value if value.state.opponents is None else _migrate_opponents(value, workers)


def _migrate_agents(result: Result, workers: dict[str, jax.Array], agent_count: int) -> Result:
    """Format 2 kept only means over the agents, so the agents' past returns read NaN."""

    def add_unknown_returns(record: PyTree, episode_counts: jax.Array) -> PyTree:
        sums = jax.device_put(np.where(episode_counts, np.nan, 0).astype(np.float32))
        names = map(format_agent_return_name, range(agent_count))
        return record.replace(info_sums=record.info_sums | dict.fromkeys(names, sums))

    # In an episode in progress, each agent continues from the mean. That keeps the mean exact.
    sums = np.repeat(np.asarray(workers["episode_sums"])[..., None, :], agent_count, -2)
    for index, name in enumerate(sorted(result.metrics.info_sums), start=2):
        if (result.config.log_info or {}).get(name) == "final":
            sums[..., index] = 0  # format 2 summed these too
    workers["episode_sums"] = jax.device_put(sums)
    for path in _find_deferred_world_state(result, workers, agent_count):
        del workers[path]
    state = result.state.replace(workers=create_missing_object("EnvBatchState", workers))
    if (curve := state.evaluations) is not None:
        state = state.replace(evaluations=add_unknown_returns(curve, curve.finished))
    metrics = add_unknown_returns(result.metrics, result.metrics.episodes)
    return result.replace(state=state, metrics=metrics)


def _find_deferred_world_state(
    result: Result, workers: dict[str, jax.Array], agent_count: int
) -> list[str]:
    """Return the paths of a default world state that the environment now omits."""
    actor_keys = {spec.key for spec in result.policy.architecture.get_input_specs("actor")}
    if agent_count <= MAX_STORED_AGENTS or WORLD_STATE_KEY in actor_keys:
        return []
    obs_prefix, world_prefix = "episode/obs/", f"episode/obs/{WORLD_STATE_KEY}/"
    actual = {path: x.size for path, x in workers.items() if path.startswith(world_prefix)}
    expected = {
        path.replace(obs_prefix, world_prefix, 1): x.size * (agent_count - 1)
        for path, x in workers.items()
        if path.startswith(obs_prefix) and path not in actual
    }
    return list(actual) if actual == expected else []


def _migrate_opponents(result: Result, workers: dict[str, jax.Array]) -> Result:
    """Format 2 kept no opponent between rollouts, so games in progress get the pool's first."""
    state, interval = result.state, result.config.opponent_interval
    workers["opponent_index"] = jax.device_put(np.zeros(workers["episode_start"].shape, np.int32))
    count = state.update // interval
    retired = jax.tree.map(lambda x: x.take(0, len(state.batch_shape)), state.opponents)
    history = PoolHistory(retired, count, count * interval)
    state = state.replace(
        workers=create_missing_object("EnvBatchState", workers), pool_history=history
    )
    return result.replace(state=state)
