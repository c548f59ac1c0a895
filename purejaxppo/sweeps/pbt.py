"""Population-based training (Jaderberg et al., 2017): exploit and explore between rounds."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from purejaxppo.algorithm.metrics import Metrics
from purejaxppo.algorithm.state import Result, State
from purejaxppo.config.checks import check_float, check_integer
from purejaxppo.config.pytree import FLOAT_FIELDS, replace_unchecked
from purejaxppo.sweeps.batching import RunBatch
from purejaxppo.sweeps.lineage import Lineage, Round, truncate_rounds
from purejaxppo.sweeps.ranking import group_settings, has_several_envs
from purejaxppo.sweeps.scores import SCHEDULER_WINDOW, average_last_episodes, parse_metric
from purejaxppo.sweeps.search import VARIANT, LogUniform, Search, Space, Uniform
from purejaxppo.sweeps.trainer import FullBudget, Trainer

LOG_KNOT_COUNT = 65

type Fields = dict[str, np.ndarray]  # float32 arrays, by the name of a `Config` field


@dataclasses.dataclass(frozen=True)
class PBT(FullBudget):
    """A scheduler for `sweep` in which the settings are a population that adapts as it trains.

    Between rounds, each of the worst members takes the state of one of the best, with a new seed,
    and perturbs that member's values within the grid's bounds. Each variant is its own population.

    Args:
        num_rounds: The most rounds. Their length is rounded up to whole updates.
        fraction: The fraction of the population that is replaced, and that is copied from.
        perturbation: The largest change of a value, as a fraction of its range in the grid.

    Raises:
        TypeError, ValueError: Unless `num_rounds` is an integer of at least 2, `fraction` is
            above 0 and at most 0.5, and `perturbation` is from 0 to 1.
    """

    num_rounds: int = 10
    fraction: float = 0.25
    perturbation: float = 0.2

    def __post_init__(self) -> None:
        vars(self).update(
            num_rounds=check_integer("num_rounds", self.num_rounds, low=2),
            fraction=check_float("fraction", self.fraction, 0, 0.5),
            perturbation=check_float("perturbation", self.perturbation, 0, 1),
        )
        if not self.fraction:
            raise ValueError("fraction must be above 0, or no member is ever replaced")

    def check_search(self, search: Search) -> None:
        if has_several_envs(search.settings):
            raise ValueError("PBT adapts to one environment; run a sweep for each env in the grid")
        for name, values in _get_varied(search.space).items():
            if name not in FLOAT_FIELDS or name == "log_std_init":
                raise ValueError(
                    f"PBT changes the grid's fields during training, which is not possible for "
                    f"{name}; set it in the config or in variants"
                )
            if isinstance(values, list) and None in values:
                raise ValueError(f"PBT needs numbers for {name}; give None to a variant instead")
        if len(_list_populations(search)[0]) == 1:
            raise ValueError(
                "PBT needs a population of at least 2 settings, such as "
                "grid={'learning_rate': LogUniform(1e-4, 1e-2)} with samples=16"
            )

    def run_search(self, rng: jax.Array, trainer: Trainer) -> None:
        knots = {name: _list_knots(x) for name, x in _get_varied(trainer.search.space).items()}
        lineage = trainer.lineage = _restore_lineage(trainer, list(knots))
        populations = _list_populations(trainer.search)
        plans = [trainer.plan_batches(indices, can_split=False) for indices in populations]
        if any(len(batches) > 1 for batches in plans):
            raise ValueError("the directory lacks part of a PBT population; use another directory")
        for (batch,) in plans:
            population = _Population(self, rng, knots, batch, trainer, lineage)
            trainer.finish_batch(batch, population.advance, population.round_length)


class _Population:
    """Wraps `RunBatch.advance`. A member is a setting with all its seeds."""

    def __init__(
        self,
        pbt: PBT,
        rng: jax.Array,
        knots: Fields,
        batch: RunBatch,
        trainer: Trainer,
        lineage: Lineage,
    ) -> None:
        self._pbt, self._rng, self._knots = pbt, rng, knots
        self._batch, self._trainer = batch, trainer
        self._rounds = [lineage[index] for index in batch.indices]
        self.round_length = math.ceil(batch.config.num_updates / pbt.num_rounds)
        self._update_count = batch.updates_done
        self._chunks: list[Metrics] = []  # of the current round, [runs, updates]
        if (saved := batch.concatenate_checkpoints()) is not None:
            start = self._rounds[0][-1].update
            self._chunks.append(jax.tree.map(lambda x: x[:, start:], saved[1]))
        self._apply_values()

    def advance(self, state: State, count: ArrayLike, capacity: int) -> Result:
        """A round begins with its first chunk, so a checkpoint between two has not yet cloned."""
        length, end = int(np.asarray(count)), self._rounds[0][-1].update + self.round_length
        if length and self._update_count == end:
            state, end = self._begin_round(state), end + self.round_length
        self._update_count += length
        assert self._update_count <= end, "a chunk crosses the end of a round"
        result = self._batch.advance(state, count, capacity)
        metrics = self._batch.fetch_runs(result.metrics)
        self._chunks.append(jax.tree.map(lambda x: x[:, :length].copy(), metrics))
        return result

    def _begin_round(self, state: State) -> State:
        key = jax.random.fold_in(self._rng, self._update_count)
        selection_key, seed_key = jax.random.split(key)
        fitness = self._compute_fitness(state)
        parents, values = jax.device_get(
            _exploit_and_explore(self._pbt, selection_key, fitness, self._get_values(), self._knots)
        )
        for member, (parent, rounds) in enumerate(zip(parents, self._rounds, strict=True)):
            perturbed = {name: float(values[name][member]) for name in self._knots}
            own = rounds[-1].values if parent == member else perturbed
            rounds.append(Round(self._update_count, self._batch.indices[parent], own))
        self._apply_values()
        self._chunks = []
        return self._batch.clone_settings(state, parents, seed_key)

    def _compute_fitness(self, state: State) -> np.ndarray:
        """Return [members], higher for better: -inf if a run diverged, NaN if no episode ended."""
        metric, shape = self._trainer.options.metric, (-1, self._batch.seed_count)
        metrics = jax.tree.map(lambda *chunks: np.concatenate(chunks, -1), *self._chunks)
        scores = parse_metric(metric)[1] * average_last_episodes(metrics, metric, SCHEDULER_WINDOW)
        means = np.ma.masked_invalid(scores).reshape(shape).mean(-1).filled(np.nan)
        has_diverged = self._batch.fetch_runs(state.divergence.update).reshape(shape).any(-1)
        return np.where(has_diverged, -np.inf, means).astype(np.float32)

    def _get_values(self) -> Fields:
        rows = [rounds[-1].values for rounds in self._rounds]
        return {name: np.array([row[name] for row in rows], np.float32) for name in self._knots}

    def _apply_values(self) -> None:
        self._batch.set_fields(self._get_values())
        configs = self._trainer.configs
        for index, rounds in zip(self._batch.indices, self._rounds, strict=True):
            configs[index] = replace_unchecked(configs[index], **rounds[-1].values)


@functools.partial(jax.jit, static_argnums=0)
def _exploit_and_explore(
    pbt: PBT, rng: jax.Array, fitness: jax.Array, values: Fields, knots: Fields
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Return each member's parent [members], or itself, and that parent's values, perturbed."""
    size = len(fitness)
    count, members = math.ceil(pbt.fraction * size), jnp.arange(size)
    parent_key, *field_keys = jax.random.split(rng, 1 + len(knots))
    # NaN sorts last in both orders, so a member without a score is neither best nor worst.
    best_first, worst_first = jnp.argsort(-fitness), jnp.argsort(fitness)
    parent_count = jnp.clip(jnp.isfinite(fitness).sum(), 1, count)
    parents = best_first[jax.random.randint(parent_key, (size,), 0, parent_count)]
    is_worst = jnp.isin(members, worst_first[:count]) | jnp.isneginf(fitness)
    parents = jnp.where(is_worst & (fitness[parents] > fitness), parents, members)

    def perturb(key: jax.Array, own: ArrayLike, knots: np.ndarray) -> jax.Array:
        positions = jnp.linspace(0, 1, len(knots))
        step = jax.random.uniform(key, (size,), minval=-pbt.perturbation, maxval=pbt.perturbation)
        moved = jnp.interp(jnp.interp(own, knots, positions) + step, positions, knots)
        return jnp.clip(moved, knots[0], knots[-1]).astype(jnp.float32)

    pairs = zip(field_keys, knots, strict=True)
    return parents, {name: perturb(key, values[name][parents], knots[name]) for key, name in pairs}


def _restore_lineage(trainer: Trainer, names: list[str]) -> Lineage:
    """Return each setting's rounds as of its checkpoint."""
    lineage, previous = [], trainer.read_saved_lineage()
    for index, (config, saved) in enumerate(zip(trainer.configs, trainer.saved, strict=True)):
        if saved is None:
            lineage.append([Round(0, index, {name: getattr(config, name) for name in names})])
        elif previous is None:
            raise ValueError("the directory lacks the lineage of its PBT; use another directory")
        else:
            lineage.append(truncate_rounds(previous[index], saved[1].episodes.shape[-1]))
    return lineage


def _list_populations(search: Search) -> list[list[int]]:
    return group_settings(search.settings, lambda setting: setting.get(VARIANT))


def _get_varied(space: Space) -> Space:
    return {name: x for name, x in space.items() if isinstance(x, Uniform) or len(x) > 1}


def _list_knots(values: list[object] | Uniform) -> np.ndarray:
    """Return increasing values that are evenly spaced in the range that `values` stands for."""
    if isinstance(values, LogUniform):
        return np.geomspace(values.low, values.high, LOG_KNOT_COUNT, dtype=np.float32)
    bounds = [values.low, values.high] if isinstance(values, Uniform) else values
    return np.sort(np.array(bounds, np.float32))
