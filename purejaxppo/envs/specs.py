"""Static descriptions of an environment's observations and actions."""

import dataclasses
import math
import reprlib
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.envs import spaces
from purejaxppo.envs.images import ImageAxes, infer_image_axes
from purejaxppo.envs.spaces import Space
from purejaxppo.support.trees import PyTree, flatten_with_names, is_traced

MASK_KEY = "action_mask"
UINT8_MAX = 255


@dataclass(frozen=True)
class InputSpec:
    """One array of an observation. A format 1 file has uint8 "pixels", never standardised."""

    name: str  # its path in the observation; empty if the observation is this array
    shape: tuple[int, ...]
    kind: Literal["number", "flag", "choice", "pixels"]
    choices: tuple[int, ...] = ()  # of a "choice": how many values its integers have
    starts: tuple[int, ...] = ()  # of a "choice": their lowest values; empty if all are 0
    uint8_max: int | None = None  # of a uint8 grid: its divisor, unless it is standardised
    image_axes: ImageAxes = ()  # in `grid_shape`
    crop_image: bool = False  # as in format 1, "cnn" drops the edge that its strides do not cover

    @property
    def key(self) -> str:
        """The first part of its name."""
        return self.name.partition("/")[0]

    @property
    def grid_shape(self) -> tuple[int, ...]:
        """The shape of the encoded array, with one-hot codes laid out by cell where they fit."""
        if not self.choices:
            return self.shape
        if len(set(self.choices)) == 1:
            return (*self.shape, self.choices[0])
        if len(self.shape) >= 2:
            cells = np.reshape(self.choices, (math.prod(self.shape[:2]), -1))
            if (cells == cells[0]).all():
                return (*self.shape[:2], int(cells[0].sum()))
        return (sum(self.choices),)

    def __repr__(self) -> str:
        kind = "uint8" if self.uint8_max else self.kind
        ranges = f" of {list(self.choices)}{_describe_starts(self.starts)}" if self.choices else ""
        return f"<{self.name or 'observation'}: {kind}{ranges}, shape {self.shape}>"


def is_within(name: str, key: str) -> bool:
    """Whether the path `name` is `key` or lies under it, as "arm/joints" does under "arm"."""
    return f"{name}/".startswith(f"{key}/")


def infer_input_specs(
    obs: PyTree, space: Space | None, channels_first: bool | None = None
) -> tuple[InputSpec, ...]:
    """Describe one observation by its actual dtypes, since declared ones are often wrong."""
    space_by_name = spaces.flatten_space(space)
    specs = []
    for name, leaf in flatten_with_names(obs).items():
        spec = _describe_array(name, leaf, space_by_name.get(name))
        # One-hot codes only add channels, so the array's own shape decides its layout.
        shape = leaf.shape if spec.grid_shape[: leaf.ndim] == leaf.shape else spec.grid_shape[:2]
        specs.append(dataclasses.replace(spec, image_axes=infer_image_axes(shape, channels_first)))
    if not specs:
        raise ValueError(f"the observation must hold at least one array, but is {obs!r}")
    return tuple(specs)


def keep_trained_encoding(
    specs: tuple[InputSpec, ...], trained: tuple[InputSpec, ...]
) -> tuple[InputSpec, ...]:
    """Return `trained` if it describes the same arrays as `specs`, and otherwise `specs`.

    Weights fit only the scaling and image layout that they were trained with.
    """

    def describe(spec: InputSpec) -> tuple[object, ...]:
        kind = "uint8" if spec.uint8_max else spec.kind
        return spec.name, spec.shape, kind, spec.choices, spec.starts

    def is_same_array(new: InputSpec, old: InputSpec) -> bool:
        if (new.kind, old.kind) == ("flag", "number"):  # a MultiBinary in format 2
            return (new.name, new.shape) == (old.name, old.shape)
        return describe(new) == describe(old)

    is_match = len(specs) == len(trained) and all(map(is_same_array, specs, trained))
    return trained if is_match else specs


def _describe_array(name: str, leaf: jax.Array, space: Space | None) -> InputSpec:
    if leaf.dtype == bool or name == MASK_KEY or spaces.is_multi_binary(space):
        return InputSpec(name, leaf.shape, "flag")
    if spaces.is_categorical(space):
        choices, starts = spaces.get_choices(space)
        is_grid = len(choices) == 1 and jnp.issubdtype(leaf.dtype, jnp.integer)
        if is_grid or leaf.size == len(choices):
            return InputSpec(name, leaf.shape, "choice", choices, starts)
    if leaf.dtype != jnp.uint8 or leaf.ndim < 2:
        return InputSpec(name, leaf.shape, "number")
    high = getattr(space, "high", UINT8_MAX)
    if is_traced(high) or not 1 <= np.max(high) < UINT8_MAX:
        high = UINT8_MAX
    return InputSpec(name, leaf.shape, "number", uint8_max=int(np.max(high)))


def _describe_starts(starts: tuple[int, ...]) -> str:
    return f" from {list(starts)}" if starts else ""


def get_batch_axes(
    arrays: PyTree, specs: tuple[InputSpec, ...], description: str = "observation"
) -> tuple[int, ...]:
    """Check `arrays` against `specs`, and return the leading axes that they share."""
    leaves, found = flatten_with_names(arrays), set()
    for spec in specs:
        label = f"{description}[{spec.name!r}]" if spec.name else description
        if spec.name not in leaves:
            names = reprlib.repr([name or "one array" for name in leaves])
            if spec.name and not any(is_within(name, spec.name) for name in leaves):
                raise ValueError(
                    f"the key {spec.name!r} is missing from the {description}, which has {names}"
                )
            raise ValueError(f"the {label} must be an array of shape {spec.shape}, but got {names}")
        shape = np.shape(leaves[spec.name])
        split = len(shape) - len(spec.shape)
        if split < 0 or shape[split:] != spec.shape:
            raise ValueError(f"the {label} has shape {shape}, which must end in {spec.shape}")
        found.add(shape[:split])
    if len(found) > 1:
        raise ValueError(f"the {description} arrays have different batch axes: {sorted(found)}")
    return found.pop()


@dataclass(frozen=True)
class ActionSpec:
    shape: tuple[int, ...]
    choices: tuple[int, ...] = ()  # how many values each integer has; empty if continuous
    starts: tuple[int, ...] = ()  # the lowest value of each integer; empty if all are 0

    @classmethod
    def from_space(cls, space: Space) -> "ActionSpec":
        if not spaces.has_bounds(space):
            raise TypeError(
                "the action space must be Discrete, MultiDiscrete, MultiBinary or Box, not "
                f"{space}; join the parts of a Tuple or Dict into one MultiDiscrete or Box"
            )
        shape = spaces.get_shape(space)
        if min(shape, default=1) < 1:
            raise ValueError(f"the action space has shape {shape}, which holds no action")
        is_box = not (spaces.is_categorical(space) or spaces.is_multi_binary(space))
        if is_box and jnp.issubdtype(getattr(space, "dtype", float), jnp.floating):
            return cls(shape)
        return cls(shape, *spaces.get_choices(space))

    @property
    def head_shape(self) -> tuple[int, ...]:
        """The shape of the actor's output: logits, padded to the most choices, or means."""
        if not self.choices:
            return (math.prod(self.shape),)
        return (len(self.choices), max(self.choices)) if self.shape else self.choices

    def __repr__(self) -> str:
        if self.choices:
            return f"<{' x '.join(map(str, self.choices))} choices{_describe_starts(self.starts)}>"
        return f"<continuous, shape {self.shape}>"

    def create_placeholder(self) -> jax.Array:
        return jnp.zeros(self.shape, jnp.int32 if self.choices else jnp.float32)

    def add_starts(self, indices: jax.Array) -> jax.Array:
        """Map categorical indices [..., *shape] to the space's values."""
        if not self.starts:
            return indices
        return indices + np.array(self.starts, np.int32).reshape(self.shape)
