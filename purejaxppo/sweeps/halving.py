"""Successive halving (Jamieson and Talwalkar, 2016): stop the worst settings early."""

import dataclasses
import math

import jax
import numpy as np

from purejaxppo.config.checks import check_integer
from purejaxppo.config.pytree import Config
from purejaxppo.sweeps.ranking import get_candidate_key, group_settings, rank_candidates
from purejaxppo.sweeps.scores import SCHEDULER_WINDOW, average_last_episodes, sign_scores
from purejaxppo.sweeps.search import VARIANT, Search
from purejaxppo.sweeps.trainer import Trainer

MAX_RUNGS = 32


@dataclasses.dataclass(frozen=True)
class SuccessiveHalving:
    """A scheduler for `sweep` that trains fewer and fewer settings for longer and longer.

    The defaults train all settings for a ninth of `total_timesteps`, the best third of them to a
    third, and the best ninth to the end. Settings are compared by their last training episodes.

    Args:
        factor: Each rung keeps 1 / `factor` of the settings, and multiplies the budget by `factor`.
        num_rungs: The number of budgets, of which the last is `total_timesteps`.

    Raises:
        TypeError, ValueError: If an argument is not an integer of at least 2.
    """

    factor: int = 3
    num_rungs: int = 3

    def __post_init__(self) -> None:
        vars(self).update(
            factor=check_integer("factor", self.factor, low=2),
            num_rungs=check_integer("num_rungs", self.num_rungs, low=2, high=MAX_RUNGS),
        )

    def check_search(self, search: Search) -> None:
        if _count_candidates(search, list(range(len(search.settings)))) == 1:
            raise ValueError("SuccessiveHalving needs at least 2 settings; give a grid or variants")

    def count_steps(self, search: Search) -> int:
        total = 0.0
        for indices in _list_brackets(search):
            count, configs = (
                _count_candidates(search, indices),
                [search.configs[i] for i in indices],
            )
            previous = 0
            for rung in range(self.num_rungs):
                steps = sum(self._count_updates(x, rung) * x.rollout_size for x in configs)
                total += (steps - previous) * math.ceil(count / self.factor**rung) / count
                previous = steps
        return round(total)

    def run_search(self, rng: jax.Array, trainer: Trainer) -> None:
        brackets = _list_brackets(trainer.search)
        trainer.rungs = [0] * len(trainer.configs)
        for rung in range(self.num_rungs - 1):
            for batch in trainer.plan_batches(sorted(i for x in brackets for i in x)):
                trainer.train_batch(batch, self._count_updates(batch.config, rung))
            brackets = [self._select_survivors(trainer, indices, rung) for indices in brackets]
            for index in (i for x in brackets for i in x):
                trainer.rungs[index] = rung + 1
        for batch in trainer.plan_batches(sorted(i for x in brackets for i in x)):
            trainer.finish_batch(batch)

    def _count_updates(self, config: Config, rung: int) -> int:
        return math.ceil(config.num_updates / self.factor ** (self.num_rungs - 1 - rung))

    def _select_survivors(self, trainer: Trainer, indices: list[int], rung: int) -> list[int]:
        """Score `indices` as they were at the end of `rung`, even if they have trained on since."""
        metric, is_unscored = trainer.options.metric, []
        for index in indices:
            checkpoint, stop = (
                trainer.saved[index],
                self._count_updates(trainer.configs[index], rung),
            )
            assert checkpoint is not None
            state, metrics = checkpoint
            metrics = jax.tree.map(lambda x, stop=stop: x[:, :stop], metrics)
            means = average_last_episodes(metrics, metric, SCHEDULER_WINDOW)
            has_diverged = (state.divergence.update > 0) & (state.divergence.update <= stop)
            trainer.scores[index] = np.where(has_diverged | ~np.isfinite(means), np.nan, means)
            is_unscored.append(np.any(~has_diverged & ~metrics.episodes.any(-1)))
        settings = [trainer.search.settings[index] for index in indices]
        ranked = rank_candidates(settings, sign_scores(trainer.scores[indices], metric))
        count = math.ceil(len(ranked) / self.factor)
        # A run in which no episode has ended may be the best, as where the task is to survive.
        unscored = [x for x in ranked[count:] if any(is_unscored[position] for position in x)]
        return sorted(indices[position] for x in ranked[:count] + unscored for position in x)


def _list_brackets(search: Search) -> list[list[int]]:
    """Group the settings that compete: each variant's, unless only the variants differ."""
    brackets = group_settings(search.settings, lambda setting: setting.get(VARIANT))
    if _count_candidates(search, brackets[0]) == 1:
        return [list(range(len(search.settings)))]
    return brackets


def _count_candidates(search: Search, indices: list[int]) -> int:
    return len({get_candidate_key(search.settings[index]) for index in indices})
