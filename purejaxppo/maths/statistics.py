"""Robust statistics over seeds, after Agarwal et al. (2021), arXiv:2108.13264.

A stratum is an environment: a bootstrap resamples the seeds of each on their own.
"""

from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike

CONFIDENCE = 0.95
RESAMPLES = 2000


class Improvement(NamedTuple):
    """The probability that a run of one method beats a run of another, with its 95% interval."""

    probability: float
    ci_low: float
    ci_high: float


def interquartile_mean(values: ArrayLike) -> np.ndarray:
    """Average [..., seeds] to [...], without the lowest and highest quarter (rounded down)."""
    return scipy.stats.trim_mean(np.asarray(values, np.float64), 0.25, axis=-1)


def bootstrap_interval(values: np.ndarray, resamples: int = RESAMPLES) -> np.ndarray:
    """Return the interval [2, rows] of the IQM of [rows, seeds] or [rows, strata, seeds].

    With one seed it is NaN.
    """
    if values.shape[-1] == 1:
        return np.full((2, len(values)), np.nan)
    indices = _resample_indices(np.random.default_rng(0), values.shape[1:], resamples)
    indices = indices.reshape(resamples, -1)
    return _compute_interval(np.stack([interquartile_mean(row.take(indices)) for row in values]))


def estimate_improvement(first: np.ndarray, second: np.ndarray) -> Improvement:
    """Return P(first > second) for [strata, seeds], averaged over strata; a tie counts half."""
    probability = _compute_win_rate(first, second).item()
    if 1 in (first.shape[-1], second.shape[-1]):
        return Improvement(probability, np.nan, np.nan)
    generator = np.random.default_rng(0)
    samples = [x.take(_resample_indices(generator, x.shape, RESAMPLES)) for x in (first, second)]
    return Improvement(probability, *_compute_interval(_compute_win_rate(*samples)).tolist())


def _compute_win_rate(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Reduce [..., strata, seeds] to [...], by the Mann-Whitney U statistic."""
    count = first.shape[-1]
    ranks = scipy.stats.rankdata(np.concatenate([first, second], -1), axis=-1)
    wins = ranks[..., :count].sum(-1) - count * (count + 1) / 2
    return wins.mean(-1) / (count * second.shape[-1])


def _resample_indices(
    generator: np.random.Generator, shape: tuple[int, ...], resamples: int
) -> np.ndarray:
    """Return flat indices [resamples, *shape] that draw with replacement along the last axis."""
    offsets = np.arange(np.prod(shape)).reshape(shape)[..., :1]
    return offsets + generator.integers(shape[-1], size=(resamples, *shape))


def _compute_interval(estimates: np.ndarray) -> np.ndarray:
    """Reduce [..., resamples] to the percentile interval [2, ...]."""
    tail = (1 - CONFIDENCE) / 2
    # scipy.stats.bootstrap interpolates, which gives NaN next to a failed run's -inf.
    return np.quantile(estimates, [tail, 1 - tail], axis=-1, method="nearest")
