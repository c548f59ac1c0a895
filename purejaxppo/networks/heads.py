"""Reads the actor's outputs as a distribution, and its samples as the environment's actions."""

import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.envs.spaces import Bounds
from purejaxppo.envs.specs import ActionSpec
from purejaxppo.maths.beta import Beta
from purejaxppo.maths.distributions import (
    Categorical,
    Distribution,
    Gaussian,
    MultiCategorical,
    SquashedGaussian,
)
from purejaxppo.networks.dense import Params

# Spaces often write "no bound" as the largest float.
UNBOUNDED = 1e30
# In units of new bounds, which are -1 and 1: a policy whose range extends past this would have
# nearly all of its actions clipped, and could not learn.
MAX_CONVERTED_RANGE = 10.0
# Adam moves all of a column's weights at once, so unscaled offsets end exploration too early.
LOG_STD_OFFSET_SCALE = 0.1
MAX_LOG_STD_OFFSET = 10.0  # keeps a state-dependent deviation from overflowing


class HeadContext(NamedTuple):
    """What a distribution may depend on, besides the actor's outputs."""

    action: ActionSpec
    mask: jax.Array | None  # [B, ...], the observation's `action_mask`
    log_std: jax.Array | None  # [B, d], a parameter that is the same for all observations
    bounds: Bounds | None  # of continuous actions
    squash: bool


class ActionHead(Protocol):
    """Reads the actor's outputs as a distribution; see docs/extending.md.

    It sets `uses_mask = True` if it obeys `context.mask`, and `uses_log_std = True` to get
    `context.log_std`.
    """

    def count_outputs(self, action: ActionSpec, /) -> int: ...

    def draw_noise(self, rng: jax.Array, shape: tuple[int, ...], /) -> jax.Array:
        """Return the noise [*batch, ...] for `sample_from`, given (*batch, *action.head_shape)."""

    def create_distribution(self, head: jax.Array, context: HeadContext, /) -> Distribution: ...


class CategoricalHead:
    uses_mask = True
    draw_noise = staticmethod(Categorical.draw_noise)

    def count_outputs(self, action: ActionSpec) -> int:
        return math.prod(action.head_shape)

    def create_distribution(self, head: jax.Array, context: HeadContext) -> Categorical:
        return create_categorical(context.action, head, context.mask)


class GaussianHead(NamedTuple):
    """The outputs are the means and, if `is_state_dependent`, offsets to `log_std`."""

    is_state_dependent: bool

    @property
    def uses_log_std(self) -> bool:
        return True

    def count_outputs(self, action: ActionSpec) -> int:
        return math.prod(action.shape) * (2 if self.is_state_dependent else 1)

    def draw_noise(self, rng: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return Gaussian.draw_noise(rng, shape)

    def create_distribution(self, head: jax.Array, context: HeadContext) -> Gaussian:
        log_std = context.log_std
        assert log_std is not None and context.bounds is not None
        if self.is_state_dependent:
            head, offset = jnp.split(head, 2, axis=-1)
            log_std += jnp.clip(
                LOG_STD_OFFSET_SCALE * offset, -MAX_LOG_STD_OFFSET, MAX_LOG_STD_OFFSET
            )
        return create_gaussian(head, log_std, context.bounds, context.squash)


class BetaHead:
    """Both concentrations are above 1, so the density is finite and has one mode."""

    draw_noise = staticmethod(Beta.draw_noise)

    def count_outputs(self, action: ActionSpec) -> int:
        return 2 * math.prod(action.shape)

    def create_distribution(self, head: jax.Array, context: HeadContext) -> Beta:
        return Beta(*jnp.split(1 + jax.nn.softplus(head), 2, axis=-1))


ACTION_HEADS: dict[str, ActionHead] = {
    "categorical": CategoricalHead(),
    "gaussian": GaussianHead(is_state_dependent=False),
    "state_dependent_gaussian": GaussianHead(is_state_dependent=True),
    "beta": BetaHead(),
}


def create_categorical(action: ActionSpec, head: jax.Array, mask: jax.Array | None) -> Categorical:
    """Read the actor's head [B, F] as logits. `mask` [B, ...] is true for legal actions."""
    if not action.shape:
        return Categorical.from_logits(head, None if mask is None else mask.reshape(head.shape))
    logits = head.reshape(head.shape[0], *action.head_shape)
    exists = np.arange(max(action.choices)) < np.array(action.choices)[:, None]
    if mask is None:
        return MultiCategorical.from_logits(logits, jnp.asarray(exists))
    if mask.ndim == 2 and not exists.all():
        mask = mask[:, np.cumsum(exists) - 1]
    mask = mask.reshape(logits.shape).astype(bool) & exists
    # If no choice is legal, all that exist are allowed.
    return MultiCategorical.from_logits(logits, mask | (exists & ~mask.any(-1, keepdims=True)))


def create_gaussian(head: jax.Array, log_std: jax.Array, bounds: Bounds, squash: bool) -> Gaussian:
    """Read the actor's head [B, d] as means. Only dimensions with both bounds are squashed."""
    log_std = jnp.broadcast_to(log_std, head.shape)
    if not squash:
        return Gaussian(head, log_std)
    squashed = jnp.broadcast_to(is_bounded(bounds).ravel(), head.shape)
    return SquashedGaussian(head, log_std, squashed)


def map_to_bounds(sample: jax.Array, bounds: Bounds, squash: bool) -> jax.Array:
    """Map samples [B, ...], in which finite bounds are -1 and 1, to the environment's units."""
    if squash:
        sample = jnp.where(is_bounded(bounds), jnp.tanh(sample), sample)
    middle, unit = _get_units(bounds)
    return jnp.clip(middle + unit * sample, *bounds)


def convert_actor(actor: Params, old: Bounds, new: Bounds) -> Params:
    """Rewrite a Gaussian actor's head and `log_std` from the units of `old` to those of `new`.

    The Gaussian stays the same in the environment's units. A dimension whose bounds are
    unchanged, or whose range would exceed `MAX_CONVERTED_RANGE`, keeps its weights.
    """
    (old_middle, old_unit), (new_middle, new_unit) = _get_units(old), _get_units(new)
    distance = old_middle - new_middle
    converts = (old[0] != new[0]) | (old[1] != new[1])
    converts &= (old_unit > 0) & (abs(distance) + old_unit <= MAX_CONVERTED_RANGE * new_unit)
    divisor = jnp.where(converts, new_unit, 1.0)
    scale = jnp.where(converts, old_unit / divisor, 1.0).ravel()
    offset = jnp.where(converts, distance / divisor, 0.0).ravel()
    kernel, bias = actor["head"]["kernel"], actor["head"]["bias"]
    factor = scale
    if extra_count := len(bias) - len(scale):  # the offsets to `log_std` have no units
        factor = jnp.pad(scale, (0, extra_count), constant_values=1)
        offset = jnp.pad(offset, (0, extra_count))
    head = {"kernel": kernel * factor, "bias": bias * factor + offset}
    return actor | {"head": head, "log_std": actor["log_std"] + jnp.log(scale)}


def _get_units(bounds: Bounds) -> tuple[jax.Array, jax.Array]:
    """The action that a sample of 0 maps to, and the change in the action for a sample of 1."""
    (low, high), bounded = bounds, is_bounded(bounds)
    bottom, top = jnp.where(bounded, low, -1.0), jnp.where(bounded, high, 1.0)
    # With one bound only, start at a unit's distance from it, or most samples might be clipped.
    middle = jnp.where(bounded, (top + bottom) / 2, jnp.clip(0.0, low + 1, high - 1))
    return middle, (top - bottom) / 2


def is_bounded(bounds: Bounds) -> jax.Array:
    return (bounds[0] > -UNBOUNDED) & (bounds[1] < UNBOUNDED)
