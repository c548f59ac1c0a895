"""The record of population-based training, and the schedules that replay it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config.pytree import Config, Hook


class Round(NamedTuple):
    """From `update` on, a member trained the state that `parent` had, with these `values`."""

    update: int
    parent: int  # a setting's index; the member's own if it was not replaced
    values: dict[str, float]


type Lineage = list[list[Round]]  # by setting


@dataclasses.dataclass(frozen=True)
class StepSchedule:
    """A piecewise constant entry of `Config.schedules`, times any `original` schedule."""

    values: tuple[float, ...]
    boundaries: tuple[float, ...] = dataclasses.field(repr=False)  # progress, between the values
    original: Hook | None = dataclasses.field(repr=False)

    def __call__(self, progress: jax.Array) -> jax.Array:
        value = jnp.array(self.values)[jnp.sum(progress > np.array(self.boundaries))]
        return value if self.original is None else value * self.original(progress)


def trace_ancestors(lineage: Lineage, index: int) -> tuple[list[int], list[Round]]:
    """Return the settings that trained the final state of setting `index`, and their rounds."""
    ancestors = [index]
    for number in range(len(lineage[index]) - 1, 0, -1):
        ancestors.insert(0, lineage[ancestors[0]][number].parent)
    return ancestors, [lineage[ancestor][number] for number, ancestor in enumerate(ancestors)]


def create_replay_config(config: Config, rounds: list[Round]) -> Config:
    """Return a config whose one run follows the values of `rounds`."""
    # Halfway between two updates, so that rounding cannot move a boundary.
    boundaries = tuple((each.update - 0.5) / config.num_updates for each in rounds[1:])
    schedules, peaks = dict(config.schedules or {}), {}
    for name in rounds[0].values:
        # A schedule is a factor on its field, which keeps a value that a user can read and replace.
        peaks[name] = peak = max((each.values[name] for each in rounds), key=abs)
        factors = tuple(each.values[name] / peak if peak else 1.0 for each in rounds)
        schedules[name] = StepSchedule(factors, boundaries, schedules.get(name))
    return config.replace(schedules=schedules, **peaks)


def truncate_rounds(rounds: list[Round], update_count: int) -> list[Round]:
    """Keep the first round, and the others that had begun after `update_count` updates."""
    return [each for each in rounds if each.update < max(update_count, 1)]
