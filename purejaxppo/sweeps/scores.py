"""Reduces each run to one score."""

import math
from collections.abc import Iterable

import numpy as np

from purejaxppo.algorithm.metrics import Evaluation, Metrics
from purejaxppo.algorithm.state import Result
from purejaxppo.support.names import describe_unknown_name

# Fractions of the updates whose episodes give a training score: at the end of a run, and for a
# scheduler, whose few updates need a wider window.
FINAL_WINDOW, SCHEDULER_WINDOW = 0.1, 0.5

type Scores = np.ndarray  # NaN for a failed run


def parse_metric(metric: str) -> tuple[str, int]:
    """Return the name, and the sign that makes higher better: "-cost" is ("cost", -1)."""
    if not isinstance(metric, str):
        raise TypeError(f"metric must be a name such as 'return', not {metric!r}")
    return (metric[1:], -1) if metric.startswith("-") else (metric, 1)


def check_metric(metric: str, log_info: Iterable[str]) -> None:
    name, _ = parse_metric(metric)
    if name not in (known := ("return", "length", *log_info)):
        raise ValueError(describe_unknown_name("metric", name, known) + " (log_info adds others)")


def score_runs(result: Result, metric: str, evaluation: Evaluation | None = None) -> Scores:
    """Score a batch [runs] by `evaluation`, or else by its last episodes."""
    if evaluation is None:
        means = average_last_episodes(result.metrics, metric, FINAL_WINDOW)
    else:  # an unfinished episode counts with its partial sum
        sums = {"return": evaluation.return_sums, "length": evaluation.lengths}
        values = (evaluation.extras | sums)[parse_metric(metric)[0]]
        means = np.asarray(values, np.float64).mean(-1)
    return np.where(result.diverged | ~np.isfinite(means), np.nan, means)


def average_last_episodes(metrics: Metrics, metric: str, window: float) -> np.ndarray:
    """Reduce [runs, updates] to each run's mean `metric` per episode; NaN if no episode ended.

    `window` is the fraction of the updates that count, up to the last in which an episode ended.
    """
    sums = metrics.info_sums | {"return": metrics.return_sum, "length": metrics.length_sum}
    values, episodes = np.asarray(sums[parse_metric(metric)[0]]), np.asarray(metrics.episodes)
    updates = np.arange(episodes.shape[-1])
    last = np.where(episodes > 0, updates, 0).max(-1, keepdims=True)
    mask = updates > last - math.ceil(window * len(updates))
    with np.errstate(invalid="ignore"):
        return np.sum(values, -1, np.float64, where=mask) / np.sum(episodes, -1, where=mask)


def sign_scores(scores: Scores, metric: str) -> np.ndarray:
    """Give `scores` the sign that makes higher better, with -inf for a failure."""
    return np.where(np.isnan(scores), -np.inf, parse_metric(metric)[1] * scores)
