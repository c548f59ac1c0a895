"""What a sweep returns: its settings ranked, and their learning curves."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from purejaxppo.algorithm.state import Result
from purejaxppo.config.pytree import Config
from purejaxppo.maths.statistics import (
    Improvement,
    bootstrap_interval,
    estimate_improvement,
    interquartile_mean,
)
from purejaxppo.support.names import describe_unknown_name
from purejaxppo.sweeps.labels import create_value_key, label_settings
from purejaxppo.sweeps.lineage import Lineage, create_replay_config, trace_ancestors
from purejaxppo.sweeps.ranking import (
    get_env_key,
    group_settings,
    has_several_envs,
    normalize_scores,
    rank_candidates,
)
from purejaxppo.sweeps.scores import Scores, parse_metric, sign_scores
from purejaxppo.sweeps.search import VARIANT, Setting, Variants, drop_env
from purejaxppo.sweeps.tables import Table, format_setting

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SweepResult:
    """Every sequence has one entry for each setting, in the order of the variants and the grid."""

    settings: list[Setting]
    configs: list[Config]
    results: Sequence[Result]  # each a batch over the seeds
    scores: Scores  # [settings, seeds]
    metric: str
    planned_setting_count: int | None = None  # set only for an unfinished sweep from `load_sweep`
    variants: Variants | None = None
    rungs: list[int] | None = None  # under `SuccessiveHalving`, the last rung that each reached
    rounds: Lineage | None = None  # under `PBT`
    retrained: "SweepResult | None" = None  # the first settings of `ranking`, on fresh seeds

    @functools.cached_property
    def candidates(self) -> list[list[int]]:
        """The indices of the settings that differ only in `env`, best group first."""
        return rank_candidates(self.settings, self._signed_scores, self.rungs)

    @property
    def ranking(self) -> list[int]:
        """The settings' indices, best first. Ties go to fewer failures, then to the mean."""
        return [index for candidate in self.candidates for index in candidate]

    @property
    def lineage(self) -> Table:
        """Under `PBT`, each setting's parent and values in each round."""
        return Table.from_rows(
            [
                {"setting": index, "update": each.update, "parent": each.parent} | each.values
                for index, rounds in enumerate(self._require_rounds())
                for each in rounds
            ]
        )

    @property
    def best(self) -> Config:
        """The config of the first setting in the ranking."""
        if np.isnan(self.scores).all():
            cause = "no episode ended in training; set eval_episodes or train for longer"
            for result in self.results:
                if result.diverged.any():
                    select = operator.itemgetter(result.diverged.argmax())
                    cause = f"in one, {jax.tree.map(select, result.state.divergence).describe()}"
            raise RuntimeError(f"no setting is best, because every run failed: {cause}")
        return self.configs[self.ranking[0]]

    def table(self) -> Table:
        """Return one row for each setting, best first: its values, and its score over the seeds."""
        _, sign = parse_metric(self.metric)
        scores = self._signed_scores
        low, high = np.sort(sign * bootstrap_interval(scores), axis=0)
        columns = self._get_setting_columns()
        columns |= {"iqm": sign * interquartile_mean(scores), "ci_low": low, "ci_high": high}
        if self.retrained:
            columns["retrained"] = sign * interquartile_mean(self._retrained_scores)
        if has_several_envs(self.settings):
            columns["normalized"] = interquartile_mean(normalize_scores(self.settings, scores))
        if self.rungs:
            columns["timesteps"] = np.array([np.max(x.state.timesteps) for x in self.results])
        columns["seeds"] = np.full(len(scores), scores.shape[1])
        columns["diverged"] = np.array([np.sum(result.diverged) for result in self.results])
        order = self.ranking
        return Table({name: values[order] for name, values in columns.items()})

    def aggregate_scores(self) -> Table:
        """Pool the scores over the grid's environments, each normalised to 0 to 1.

        Returns:
            One row for each of `candidates`, best first: its values, the IQM of all its runs, and
            a 95% interval from a bootstrap that is stratified by environment.
        """
        scores = normalize_scores(self.settings, self._signed_scores)
        retrained = normalize_scores(self.settings, self._retrained_scores, self._signed_scores)
        rows = []
        for indices in self.candidates:
            low, high = bootstrap_interval(scores[None, indices])[:, 0].tolist()
            iqm = float(interquartile_mean(scores[indices].ravel()))
            row = drop_env(self._labels[indices[0]]) | {"iqm": iqm, "ci_low": low, "ci_high": high}
            if self.retrained:
                row["retrained"] = float(interquartile_mean(retrained[indices].ravel()))
            rows.append(row | {"runs": scores[indices].size})
        return Table.from_rows(rows)

    def compare_variants(self, first: str, second: str) -> Improvement:
        """Estimate the probability that a run of `first` scores better than a run of `second`.

        Args:
            first: A variant's name. Of several candidates, its best one counts.
            second: Another variant's name.

        Returns:
            The probability of improvement, averaged over the environments, and its 95% interval
            from a stratified bootstrap. A tie counts half.

        Raises:
            ValueError: If a name is not a variant's, the two have no environment in common, or
                `SuccessiveHalving` stopped one before the other.
        """
        best = {self.settings[x[0]].get(VARIANT): x for x in reversed(self.candidates)}
        if None in best:
            raise ValueError("this sweep has no variants to compare; pass variants= to sweep")
        by_env = []
        for name in (first, second):
            if name not in best:
                raise ValueError(describe_unknown_name("variant", name, list(map(str, best))))
            by_env.append({get_env_key(self.settings[index]): index for index in best[name]})
        if self.rungs and self.rungs[best[first][0]] != self.rungs[best[second][0]]:
            raise ValueError(
                f"{first!r} and {second!r} stopped at different rungs, so their scores are not "
                "comparable; sweep them without a scheduler"
            )
        if not (envs := [env for env in by_env[0] if env in by_env[1]]):
            raise ValueError(f"{first!r} and {second!r} have no environment in common yet")
        return estimate_improvement(*(self._signed_scores[[x[e] for e in envs]] for x in by_env))

    def trace_schedule(self, setting: int | None = None) -> Table:
        """Follow a member of a `PBT` population back through its ancestors.

        Args:
            setting: The member's index; by default the best.

        Returns:
            One row for each round: the update and the step at which it began, the setting that
            trained the member's weights in it, and that setting's values.

        Raises:
            ValueError: If the sweep did not use `PBT`.
        """
        index = self.ranking[0] if setting is None else range(len(self.settings))[setting]
        rollout_size = self.configs[index].rollout_size
        return Table.from_rows(
            [
                {"update": x.update, "timesteps": x.update * rollout_size, "setting": ancestor}
                | x.values
                for ancestor, x in zip(*trace_ancestors(self._require_rounds(), index), strict=True)
            ]
        )

    def curves(self) -> Table:
        """The training metrics in long form: one row for each setting, seed and update."""
        metrics = [result.metrics.columns() for result in self.results]
        shapes = [result.metrics.episodes.shape for result in self.results]
        rows = [seeds * updates for seeds, updates in shapes]
        table = Table({n: np.repeat(x, rows) for n, x in self._get_setting_columns().items()})
        table["seed"] = np.concatenate([np.indices(shape)[0].ravel() for shape in shapes])
        for name in dict.fromkeys(name for columns in metrics for name in columns):
            parts = [
                np.ravel(columns[name]) if name in columns else np.full(count, np.nan)
                for columns, count in zip(metrics, rows, strict=True)
            ]
            # A swept learning_rate keeps its column; the annealed one needs another.
            table[f"metrics/{name}" if name in table else name] = np.concatenate(parts)
        return table

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each setting's learning curve, the IQM over seeds, with its interval as a band.

        Args:
            ax: Axes for all the curves. By default, a new figure has a panel per environment.

        Returns:
            `ax`, or the first panel's axes.
        """
        from purejaxppo.runtime.plotting import draw_comparison

        if ax is None and has_several_envs(self.settings):
            labels = [drop_env(self._labels[indices[0]]) for indices in self.candidates]
            ranks = {i: rank for rank, indices in enumerate(self.candidates) for i in indices}
            envs = group_settings(self.settings, get_env_key)
            panels = [{ranks[index]: self.results[index] for index in indices} for indices in envs]
        else:
            labels = [self._labels[index] for index in self.ranking]
            panels = [{rank: self.results[index] for rank, index in enumerate(self.ranking)}]
        name, _ = parse_metric(self.metric)
        return draw_comparison(list(map(format_setting, labels)), panels, name, ax)

    def describe_progress(self) -> str | None:
        """Describe how many settings have trained; None for a finished sweep."""
        if self.planned_setting_count is None:
            return None
        finished_count = sum(
            result.metrics.episodes.shape[-1] == config.num_updates
            for result, config in zip(self.results, self.configs, strict=True)
        )
        return (
            f"the sweep is unfinished: of {self.planned_setting_count} settings, "
            f"{len(self.results)} have started and {finished_count} have finished training; "
            "scores are from the last training episodes"
        )

    def format_tables(self) -> str:
        """Return `table()` as text and, over several environments, `aggregate_scores()`."""
        if not has_several_envs(self.settings):
            return str(self.table())
        return f"{self.table()}\n\nNormalised, over all environments\n{self.aggregate_scores()}"

    def __repr__(self) -> str:
        progress = f" ({text})" if (text := self.describe_progress()) else ""
        return f"Sweep ranked by {self.metric}{progress}\n{self.format_tables()}"

    @functools.cached_property
    def _labels(self) -> list[Setting]:
        return label_settings(self.settings)

    @property
    def _signed_scores(self) -> np.ndarray:
        return sign_scores(self.scores, self.metric)

    @property
    def _retrained_scores(self) -> np.ndarray:
        """Signed scores [settings, fresh seeds]; NaN for a setting that was not retrained."""
        fresh = self.retrained._signed_scores if self.retrained else np.empty((0, 1))
        scores = np.full((len(self.settings), fresh.shape[1]), np.nan)
        # By value, since a directory keeps the selection of the release that ranked it.
        unmatched = {index: create_value_key(self._labels[index]) for index in self.ranking}
        for setting, row in zip(
            self.retrained.settings if self.retrained else (), fresh, strict=True
        ):
            key = create_value_key(setting)
            index = next(index for index in unmatched if unmatched[index] == key)
            scores[index] = row
            del unmatched[index]
        return scores

    def _require_rounds(self) -> Lineage:
        if self.rounds is None:
            raise ValueError("only a sweep with scheduler=PBT() has a lineage and schedules")
        return self.rounds

    def _get_setting_columns(self) -> dict[str, np.ndarray]:
        return {"setting": np.arange(len(self.settings))} | Table.from_rows(self._labels)


def attach_lineage(result: SweepResult, lineage: Lineage | None) -> SweepResult:
    """Give each member its last values as its setting, and a config that replays its schedule."""
    if lineage is None:
        return result
    settings = [x | rounds[-1].values for x, rounds in zip(result.settings, lineage, strict=True)]
    configs = [
        create_replay_config(config, trace_ancestors(lineage, index)[1])
        for index, config in enumerate(result.configs)
    ]
    return dataclasses.replace(result, settings=settings, configs=configs, rounds=lineage)
