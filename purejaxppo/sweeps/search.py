"""A sweep's search space: from variants, a grid or ranges, to one `Config` for each setting."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from purejaxppo.config.limits import check_num_settings
from purejaxppo.config.pytree import CHECKS, FLOAT_FIELDS, Config
from purejaxppo.envs.params import resolve_params
from purejaxppo.envs.task import Task
from purejaxppo.support.trees import flatten_with_names

PARAMS_PREFIX = "env_params."
ENV, VARIANT = "env", "variant"  # names in a setting

type Grid = Mapping[str, Sequence[object] | np.ndarray | jax.Array | Uniform]
type Space = dict[str, list[object] | Uniform]  # a validated grid
type Setting = dict[str, object]  # a variant's name, and a value for each name in the grid
type Variants = Mapping[str, Mapping[str, object]]


@dataclasses.dataclass(frozen=True)
class Uniform:
    """The uniform distribution from `low` to `high`, for a random search."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not -math.inf < self.low < self.high < math.inf:
            raise ValueError(f"{self} needs finite bounds, with low below high")

    def sample(self, generator: np.random.Generator) -> float:
        return generator.uniform(self.low, self.high)


class LogUniform(Uniform):
    """Like `Uniform`, with every order of magnitude equally likely."""

    def __post_init__(self) -> None:
        if not 0 < self.low < self.high < math.inf:
            raise ValueError(f"{self} needs finite bounds above 0, with low below high")

    def sample(self, generator: np.random.Generator) -> float:
        return self.low * (self.high / self.low) ** generator.uniform()


class Search(NamedTuple):
    """The validated arguments of a sweep, and the settings that they expand to."""

    space: Space
    variants: Variants | None
    samples: int | None
    settings: list[Setting]
    configs: list[Config]


def create_search(
    rng: jax.Array,
    config: Config,
    grid: Grid | None,
    variants: Variants | None,
    samples: int | None,
    crosses_envs: bool = True,
) -> Search:
    """Combine each variant with the same settings of `grid`, variant-major."""
    space = check_grid(grid)
    _check_no_ranges(variants)
    points = choose_settings(rng, space, samples, crosses_envs)
    if variants is None:
        return Search(space, None, samples, points, [apply_setting(config, x) for x in points])
    if not isinstance(variants, Mapping) or not variants or set(map(type, variants)) != {str}:
        example = {"base": {}, "short": {"gamma": 0.9}}
        raise TypeError(f"variants must be a dict by name, like {example}, not {variants!r}")
    size = f"the number of settings ({len(variants)} variants x {len(points)})"
    check_num_settings(size, len(variants) * len(points))
    checked, settings, configs = {}, [], []
    for name, overrides in variants.items():
        try:
            checked[name] = _check_overrides(overrides, space)
            configs += [apply_setting(config, checked[name] | point) for point in points]
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"variant {name!r}: {error}") from error
        settings += [{VARIANT: name} | point for point in points]
    return Search(space, checked, samples, settings, configs)


def check_grid(grid: Grid | None) -> Space:
    if not isinstance(grid, Mapping | None) or not all(isinstance(n, str) for n in grid or ()):
        raise TypeError(f"grid must be a dict like {{'gamma': [0.9, 0.99]}}, not {grid!r}")
    return {name: _check_values(name, values) for name, values in (grid or {}).items()}


def choose_settings(
    rng: jax.Array, grid: Grid | None, samples: int | None, crosses_envs: bool = True
) -> list[Setting]:
    """Return every combination of the values or, with `samples`, that many random ones.

    With `crosses_envs`, each random one is repeated for every environment in `grid`.
    """
    space = check_grid(grid)
    if samples is not None and crosses_envs and isinstance(envs := space.get(ENV), list):
        points = choose_settings(rng, drop_env(space), samples)
        return [{name: point.get(name, env) for name in space} for point in points for env in envs]
    lists = {name: values for name, values in space.items() if isinstance(values, list)}
    ranges = [name for name in space if name not in lists]
    size = math.prod(map(len, lists.values()))
    if samples is not None:
        samples = check_num_settings("samples", samples)
        if not ranges and samples > size:
            raise ValueError(f"samples={samples} is more than the grid's {size} settings; omit it")
        return _sample_settings(rng, space, samples)
    if ranges:
        raise ValueError(f"{ranges[0]} is a range; pass samples=N to sample it, or list its values")
    lengths = " x ".join(f"{len(values)} of {name}" for name, values in lists.items())
    check_num_settings(f"the grid's size ({lengths})", size)
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def apply_setting(config: Config, setting: Mapping[str, object]) -> Config:
    """Return `config` with a setting's values, validated together."""
    fields = {name: x for name, x in setting.items() if not name.startswith(PARAMS_PREFIX)}
    params = {n.removeprefix(PARAMS_PREFIX): x for n, x in setting.items() if n not in fields}
    config = config.replace(**fields)
    if not params:
        return config
    task = Task.from_config(config)
    current, params = task.params, task.env.resolve_aliases(params)
    changed = resolve_params(current, params)
    traced = {name.partition("/")[0] for name in flatten_with_names(current)}
    # A dict prints better, but all its values are traced, which a static field's cannot be.
    if isinstance(config.env_params, Mapping | None) and traced >= params.keys():
        changed = task.env.resolve_aliases(config.env_params or {}) | params
    return config.replace(env_params=changed)


def drop_env[T](setting: dict[str, T]) -> dict[str, T]:
    return {name: value for name, value in setting.items() if name != ENV}


def _check_no_ranges(variants: object) -> None:
    for name, overrides in variants.items() if isinstance(variants, Mapping) else ():
        for field, value in overrides.items() if isinstance(overrides, Mapping) else ():
            if isinstance(value, Uniform):
                raise TypeError(f"variant {name!r} has a range for {field}; put ranges in grid")


def _check_overrides(overrides: object, space: Space) -> Setting:
    if not isinstance(overrides, Mapping) or not all(isinstance(name, str) for name in overrides):
        raise TypeError(f"overrides must be a dict like {{'gamma': 0.9}}, not {overrides!r}")
    for name in overrides:
        if name in space:
            raise ValueError(f"{name} is also in the grid; set it in only one of the two")
    return {name: CHECKS[name](name, x) if name in CHECKS else x for name, x in overrides.items()}


def _check_values(name: str, values: object) -> list[object] | Uniform:
    if isinstance(values, Uniform):
        if name in CHECKS and name not in FLOAT_FIELDS:
            raise TypeError(f"{name} is not a float, so it cannot be drawn from {values}; list it")
        if name in CHECKS:
            _check_values(name, [values.low, values.high])
        return values
    if isinstance(values, np.ndarray | jax.Array):
        values = values.tolist()
    if isinstance(values, str) or not isinstance(values, Sequence):
        raise TypeError(f"grid needs a list for {name}, such as [{values!r}], not {values!r}")
    if not values:
        raise ValueError(f"the grid lists no values for {name}; give some or omit it")
    if name in CHECKS:
        return [CHECKS[name](name, value) for value in values]
    items = [value.item() if isinstance(value, np.generic) else value for value in values]
    # Mixed types, as in [9.8, 20], would compile two programs.
    return list(map(float, items)) if set(map(type, items)) == {int, float} else items


def _sample_settings(rng: jax.Array, space: Space, count: int) -> list[Setting]:
    """Sample without replacement: with the same seeds, a duplicate would give the same runs."""
    generator = np.random.default_rng(np.asarray(jax.random.key_data(rng)))
    settings: dict[tuple[object, ...], Setting] = {}
    while len(settings) < count:
        draws = {
            name: x.sample(generator) if isinstance(x, Uniform) else generator.integers(len(x))
            for name, x in space.items()
        }
        listed = {name: x[int(draws[name])] for name, x in space.items() if isinstance(x, list)}
        settings[tuple(draws.values())] = draws | listed
    return list(settings.values())
