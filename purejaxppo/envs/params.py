"""Applies a config's `env_params` to an environment's defaults."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.envs.base import EnvParams
from purejaxppo.support.names import describe_unknown_name
from purejaxppo.support.trees import PyTree


def resolve_params(defaults: EnvParams, given: EnvParams) -> EnvParams:
    """`given` is None, a whole params object, or a mapping of the fields to change."""
    if given is None:
        return defaults
    if defaults is None:
        return given
    fields = _get_fields(defaults)
    if not isinstance(given, Mapping):
        if not isinstance(given, type(defaults)) and not all(hasattr(given, n) for n in fields):
            raise TypeError(
                f"env_params is a {type(given).__module__}.{type(given).__name__}, but this "
                f"environment takes a {type(defaults).__module__}.{type(defaults).__name__}"
            )
        return given
    changes = {name: _convert_field(defaults, name, value) for name, value in given.items()}
    if dataclasses.is_dataclass(defaults):
        return dataclasses.replace(defaults, **changes)  # type: ignore[type-var]
    return type(defaults)(**{**fields, **changes})


def _get_fields(params: EnvParams) -> Mapping[str, PyTree]:
    if dataclasses.is_dataclass(params):
        return {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    if isinstance(params, Mapping):
        return params
    return params._asdict() if hasattr(params, "_asdict") else vars(params)


def _convert_field(defaults: EnvParams, name: str, value: PyTree) -> PyTree:
    """Check one field's new value, and make it a float if the default is one."""
    fields = _get_fields(defaults)
    if name not in fields:
        raise ValueError(describe_unknown_name("env_params field", name, fields))
    default, label = fields[name], f"env_params[{name!r}]"
    if isinstance(value, jax.core.Tracer) and _is_static(defaults, name):
        raise TypeError(
            f"{label} is a static field, and a dict's values are traced; "
            f"pass env_params=env.default_params.replace({name}=...)"
        )
    if not isinstance(default, int | float | np.ndarray | jax.Array):
        return value
    if isinstance(value, Mapping) or any(isinstance(x, str) for x in jax.tree.leaves(value)):
        raise TypeError(f"{label} must be a number, not {value!r}")
    if isinstance(value, tuple):
        value = jnp.asarray(value)
    if np.ndim(value) > np.ndim(default) == 0:
        raise ValueError(
            f"{label} must be one number, not {np.shape(value)} of them; for many values use "
            f"sweep, or jax.vmap over config.replace(env_params={{{name!r}: ...}})"
        )
    is_float = value is not None and jnp.issubdtype(jnp.result_type(default), jnp.floating)
    return value * 1.0 if is_float else value


def _is_static(params: EnvParams, name: str) -> bool:
    field = getattr(params, "__dataclass_fields__", {}).get(name)
    metadata = field.metadata if field else {}
    return metadata.get("static", False) or not metadata.get("pytree_node", True)
