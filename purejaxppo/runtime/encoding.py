"""Turns policies and results into named arrays and a JSON description of them, and back.

Only plain containers and this package's records are described. Of anything else, such as an
environment's state or a hook, the arrays are kept by name, to be put back into a live object.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.algorithm.metrics import Evaluation, EvaluationCurve, Metrics
from purejaxppo.algorithm.state import Divergence, PoolHistory, Result, State
from purejaxppo.config.pytree import Config, replace_unchecked
from purejaxppo.envs.specs import ActionSpec, InputSpec
from purejaxppo.maths.counting import Count
from purejaxppo.maths.losses import ppo_loss
from purejaxppo.maths.normalize import Moments
from purejaxppo.maths.value_heads import HLGauss
from purejaxppo.networks.architecture import Architecture
from purejaxppo.policy import Policy
from purejaxppo.runtime.fingerprints import get_name
from purejaxppo.support.trees import PyTree, flatten_with_names

type Arrays = dict[str, np.ndarray]
type Description = Any  # JSON; docs/runs.md has the schema
type _Metadata = tuple[str, tuple[str, ...], str]

RECORDS = {
    record.__name__: record
    for record in (
        *(Result, State, Divergence, Metrics, Evaluation, EvaluationCurve, Count, Config),
        *(Policy, Moments, Architecture, InputSpec, ActionSpec, HLGauss, PoolHistory),
    )
}
_SEQUENCES = {"tuple": tuple, "list": list}
_MAPPINGS = {"dict": dict, "mappingproxy": MappingProxyType}


@jax.tree_util.register_pytree_with_keys_class
class MissingObject:
    """A placeholder for an object that a file cannot hold. It keeps its arrays; any use raises."""

    def __init__(self, name: str, arrays: Mapping[str, jax.Array], reason: str) -> None:
        self._name, self._arrays, self._reason = name, arrays, reason

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute.startswith("_") or attribute in ("shape", "dtype"):
            raise AttributeError(attribute)
        raise ValueError(self._reason)

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise ValueError(self._reason)

    def __repr__(self) -> str:
        return f"<{self._name}, which needs load(path, config)>"

    def tree_flatten_with_keys(self) -> tuple[list[PyTree], _Metadata]:
        children = [(jax.tree_util.DictKey(name), x) for name, x in self._arrays.items()]
        return children, (self._name, tuple(self._arrays), self._reason)

    @classmethod
    def tree_unflatten(cls, metadata: _Metadata, children: Iterable[jax.Array]) -> Self:
        name, names, reason = metadata
        return cls(name, dict(zip(names, children, strict=True)), reason)


def create_missing_object(name: str, arrays: Mapping[str, jax.Array]) -> MissingObject:
    reason = f"a file cannot hold {name}; give the run's own config, as in load(path, config)"
    return MissingObject(name, arrays, reason)


def encode(value: PyTree, arrays: Arrays, path: str = "") -> Description:
    """Return the description of `value`, and add its arrays to `arrays`."""

    def encode_items(items: Iterable[tuple[object, PyTree]]) -> dict[object, Description]:
        return {key: encode(item, arrays, f"{path}/{key}".strip("/")) for key, item in items}

    kind = type(value).__name__
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return _encode_array(value, arrays, path)
    if value is ppo_loss:
        return {"type": "ppo_loss"}
    if type(value) is RECORDS.get(kind):
        names = (field.name for field in dataclasses.fields(value))
        return {"type": kind, "items": encode_items((name, getattr(value, name)) for name in names)}
    if type(value) is _SEQUENCES.get(kind):
        return {"type": kind, "items": list(encode_items(enumerate(value)).values())}
    if type(value) is _MAPPINGS.get(kind) and all(isinstance(key, str) for key in value):
        return {"type": kind, "items": encode_items(value.items())}
    leaves = flatten_with_names(value)
    if not all(
        isinstance(x, jax.Array | np.ndarray | np.generic | int | float) for x in leaves.values()
    ):
        leaves = {}
    name = value._name if isinstance(value, MissingObject) else get_name(value)
    return {"type": "object", "name": name, "items": encode_items(leaves.items())}


def decode(description: Description, arrays: Arrays) -> PyTree:
    """Undo `encode`, with a `MissingObject` for each object."""
    if not isinstance(description, dict):
        return description
    kind = description["type"]
    if kind == "array":
        return _decode_array(description, arrays)
    if kind == "ppo_loss":
        return ppo_loss
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(item, arrays) for item in description["items"])
    items = {key: decode(item, arrays) for key, item in description["items"].items()}
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](items)
    if kind == "object":
        return create_missing_object(description["name"], items)
    if kind == "Config":
        # Not the constructor: a batch's floats are arrays, and its suite may not be installed.
        return replace_unchecked(Config("CartPole-v1"), **items)
    return RECORDS[kind](**items)


def restore_pytree(
    label: str, saved: PyTree, template: PyTree, batch_shape: tuple[int, ...]
) -> PyTree:
    """Put the arrays of `saved` [*batch_shape, ...] into the containers of one run's `template`."""
    actual, expected = flatten_with_names(saved), flatten_with_names(template)
    for name in actual | expected:
        before = _describe_type(actual.get(name), len(batch_shape))
        after = _describe_type(expected.get(name), 0)
        if before != after:
            raise ValueError(
                f"{label} has changed: {name} was saved as {before}, and is now {after}"
            )
    return jax.tree.unflatten(jax.tree.structure(template), [actual[name] for name in expected])


def _describe_type(leaf: jax.Array | None, batch_rank: int) -> str:
    if leaf is None:
        return "absent"
    return f"{jax.typeof(leaf).dtype}{list(np.shape(leaf)[batch_rank:])}"


def _encode_array(value: PyTree, arrays: Arrays, name: str) -> dict[str, str]:
    while name in arrays:  # as with the keys "a/b" and "a", "b"
        name += "'"
    description = {"type": "array", "name": name}
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        description["key"] = str(jax.random.key_impl(value))
        value = jax.random.key_data(value)
    array = np.asarray(value, order="C")
    if array.dtype.kind not in "biuf" or array.dtype.isbuiltin != 1:  # bfloat16 and the like
        description["dtype"] = array.dtype.name
        array = array[..., None].view(np.uint8)
    arrays[name] = array
    return description


def _decode_array(description: dict[str, str], arrays: Arrays) -> jax.Array:
    array = arrays[description["name"]]
    if "dtype" in description:
        array = array.view(jnp.dtype(description["dtype"]))[..., 0]
    if "key" in description:
        return jax.random.wrap_key_data(jax.device_put(array), impl=description["key"])
    return jax.device_put(array)
