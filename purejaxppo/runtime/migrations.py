"""Upgrades the description and the arrays of a format 1 file, before they are decoded."""

import re

import numpy as np

from purejaxppo.config.pytree import Config
from purejaxppo.envs.specs import UINT8_MAX
from purejaxppo.runtime.encoding import Arrays, Description, encode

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
