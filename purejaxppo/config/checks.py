"""Checks of single values. Each takes `(name, value)` and returns the value in a canonical type.

A check raises `TypeError` or `ValueError` with `name` in the message. Checks import JAX when they
run, so that the command line can read the fields' declarations without it.
"""

import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType, NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from purejaxppo.support.names import describe_unknown_name

type FieldValue = Any  # its type depends on the field's name
type Check = Callable[[str, FieldValue], FieldValue]

MAX_WIDTH = 16_384
MAX_LAYERS = 1_024
MAX_WEIGHTS = 1_000_000_000
TYPE_DESCRIPTIONS: dict[object, str] = {int: "an integer", float: "a number", bool: "True or False"}


class FieldType(NamedTuple):
    """A parsed annotation, such as `Annotated[int, check] | Literal["auto"] | None`."""

    constants: tuple[str | None, ...]  # the values of `Literal` and `None` members
    value_type: object = None  # the type of all other values, if any are allowed
    value_check: Check | None = None

    @classmethod
    def from_annotation(cls, annotation: object) -> "FieldType":
        is_union = get_origin(annotation) in (Union, UnionType)
        result = cls(())
        for member in get_args(annotation) if is_union else [annotation]:
            if member is NoneType or get_origin(member) is Literal:
                result = result._replace(constants=result.constants + (get_args(member) or (None,)))
            elif get_origin(member) is Annotated:
                result = cls(result.constants, *get_args(member))
            else:
                result = cls(result.constants, member, check_boolean if member is bool else None)
        return result

    def check(self, name: str, value: FieldValue) -> FieldValue:
        if isinstance(value, str | None) and value in self.constants:
            return value
        choices = [constant for constant in self.constants if constant is not None]
        if self.value_check is None or (choices and isinstance(value, str)):
            message = describe_unknown_name(name, value, choices)
            type_name = TYPE_DESCRIPTIONS.get(self.value_type)
            raise ValueError(f"{message} (it may also be {type_name})" if type_name else message)
        return self.value_check(name, value)


def check_limit(quantity: str, value: int, limit: int) -> None:
    """Refuse a size before it is allocated; `quantity` names the parameters that determine it."""
    if value > limit:
        raise ValueError(f"{quantity} must be at most {limit:,}, not {value:,}")


def check_float(
    name: str, value: FieldValue, low: float = -math.inf, high: float = math.inf
) -> FieldValue:
    """Accept a finite number from `low` to `high`. A tracer's range cannot be checked."""
    if getattr(value, "shape", ()) or isinstance(value, list | tuple):
        raise TypeError(
            f"{name} must be one number, not a sequence; for many values use sweep, or jax.vmap "
            f"over config.replace({name}=...)"
        )
    if is_tracer(value):
        return value.astype("float32")
    if callable(value):
        raise TypeError(
            f"{name} must be a number; to vary it, give its initial value here and "
            f"schedules={{{name!r}: f}}, where f maps progress (0 to 1, not a step count) to a "
            "factor on that value"
        )
    value = _to_python_scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    value = float(value)
    if not (math.isfinite(value) and low <= value <= high):
        lower_bound = f" and at least {low}" if low > -math.inf else ""
        expected = f"between {low} and {high}" if high < math.inf else f"finite{lower_bound}"
        raise ValueError(f"{name} must be {expected}, not {value}")
    return value


def check_threshold(name: str, value: FieldValue) -> FieldValue:
    """Accept a positive number. Other libraries disable a threshold by 0 or infinity."""
    number = None if is_tracer(value) else _to_python_scalar(value)
    if isinstance(number, int | float) and not 0 < number < math.inf:
        raise ValueError(f"{name} must be finite and above 0, not {number}; None turns it off")
    return check_float(name, value)


def check_integer(name: str, value: FieldValue, low: int = 1, high: int | None = None) -> int:
    """Accept an integer from `low` to `high`, also as a float such as 1e6."""
    if is_tracer(value):
        raise TypeError(
            f"{name} sets the shape of the program, so it cannot be traced or vmapped; "
            "loop over its values in Python, or use sweep"
        )
    value = _to_python_scalar(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 != 0:
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < low:
        raise ValueError(f"{name} must be at least {low}, not {value}")
    if high is not None:
        check_limit(name, int(value), high)
    return int(value)


def check_boolean(name: str, value: FieldValue) -> bool:
    if is_tracer(value) or not isinstance(value := _to_python_scalar(value), bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def check_layer_sizes(name: str, value: FieldValue) -> tuple[int, ...]:
    if isinstance(value, str) or not (isinstance(value, Sequence) or getattr(value, "shape", None)):
        raise TypeError(f"{name} must be a list of widths such as (64, 64), not {value!r}")
    sizes = tuple(check_integer(f"each of {name}", size, high=MAX_WIDTH) for size in value)
    check_limit(f"the number of layers in {name}", len(sizes), MAX_LAYERS)
    weight_count = sum(inputs * outputs for inputs, outputs in itertools.pairwise(sizes))
    check_limit(f"the number of weights between the layers of {name}", weight_count, MAX_WEIGHTS)
    return sizes


def check_observation_keys(name: str, value: FieldValue) -> tuple[str, ...]:
    keys = [value] if isinstance(value, str) else value
    if not isinstance(keys, Sequence | set) or {type(key) for key in keys} != {str}:
        raise TypeError(f"{name} must list keys of the observation, not {value!r}")
    return tuple(sorted(set(keys)))


def check_network_module(name: str, value: FieldValue) -> FieldValue:
    from purejaxppo.networks.flax_modules import check_module

    return check_module(name, value)


def check_interface(name: str, value: FieldValue, attributes: tuple[str, ...]) -> FieldValue:
    """Accept an object that has `attributes`, or a class whose methods need no instance."""
    if missing := [attribute for attribute in attributes if not hasattr(value, attribute)]:
        raise TypeError(
            f"{name} must be a name or an object with {', '.join(attributes)}, but {value!r} has "
            f"no {', '.join(missing)}; see docs/extending.md"
        )
    for attribute in attributes if isinstance(value, type) else ():
        member = inspect.getattr_static(value, attribute)
        if inspect.isfunction(member) and "self" in inspect.signature(member).parameters:
            raise TypeError(f"{name} is the class {value.__name__}; pass an instance of it")
    return value


def check_action_head(name: str, value: FieldValue) -> FieldValue:
    return check_interface(name, value, ("count_outputs", "draw_noise", "create_distribution"))


def check_value_head(name: str, value: FieldValue) -> FieldValue:
    check_interface(name, value, ("num_outputs", "compute_value", "compute_loss"))
    check_integer(f"{name}.num_outputs", value.num_outputs, high=MAX_WIDTH)
    return value


def check_function(name: str, value: FieldValue, signature: str) -> FieldValue:
    if not callable(value):
        raise TypeError(f"{name} must be a function {signature}, not {type(value).__name__}")
    return value


def check_mapping(name: str, value: FieldValue, check_item: Check, example: str) -> FieldValue:
    """Accept a mapping, and return a sorted read-only copy, or None if it is empty."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict such as {example}, not {value!r}")
    items = {key: check_item(f"{name}[{key!r}]", value[key]) for key in sorted(value)}
    return MappingProxyType(items) if items else None


def is_tracer(value: object) -> bool:
    import jax

    return isinstance(value, jax.core.Tracer)


def _to_python_scalar(value: FieldValue) -> FieldValue:
    return value.item() if getattr(value, "shape", None) == () else value
