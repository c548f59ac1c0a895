"""Ranks settings, also across environments whose scores have different scales.

A candidate is the settings that differ only in "env". Scores here are from `sign_scores`.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from purejaxppo.maths.statistics import interquartile_mean
from purejaxppo.sweeps.labels import create_value_key
from purejaxppo.sweeps.search import ENV, Setting, drop_env


def group_settings(
    settings: Sequence[Setting], get_key: Callable[[Setting], Hashable]
) -> list[list[int]]:
    """Group the indices of `settings` by key, in order of first appearance."""
    groups: dict[Hashable, list[int]] = {}
    for index, setting in enumerate(settings):
        groups.setdefault(get_key(setting), []).append(index)
    return list(groups.values())


def get_env_key(setting: Setting) -> Hashable:
    return create_value_key(setting.get(ENV))


def get_candidate_key(setting: Setting) -> Hashable:
    return create_value_key(drop_env(setting))


def has_several_envs(settings: Sequence[Setting]) -> bool:
    return len(set(map(get_env_key, settings))) > 1


def normalize_scores(
    settings: Sequence[Setting], scores: np.ndarray, reference: np.ndarray | None = None
) -> np.ndarray:
    """Scale [settings, seeds] so that each environment's worst run is 0 and its best is 1.

    Those runs are taken from `reference` [settings, any], if it is given. A failure stays -inf.
    """
    reference = scores if reference is None else reference
    normalized = scores.copy()
    for indices in group_settings(settings, get_env_key):
        if (finite := reference[indices][np.isfinite(reference[indices])]).size:
            normalized[indices] = 1 + (scores[indices] - finite.max()) / (np.ptp(finite) or 1)
    return normalized


def rank_candidates(
    settings: Sequence[Setting], scores: np.ndarray, rungs: Sequence[int] | None = None
) -> list[list[int]]:
    """Return each candidate's settings, best candidate first.

    The order is by the rung reached, then the IQM, then fewer failures, then the mean. Candidates
    whose IQM is a failure come last, whatever their rung, by their number of failures.
    """
    if has_several_envs(settings):
        candidates = group_settings(settings, get_candidate_key)
        scores = normalize_scores(settings, scores)
        keys = np.stack([_compute_sort_keys(scores[x].ravel()) for x in candidates], -1)
    else:
        candidates = [[index] for index in range(len(settings))]
        keys = _compute_sort_keys(scores)
    reached = np.array([rungs[indices[0]] if rungs else 0 for indices in candidates])
    _, failure_counts, negated_iqms = keys
    penalties = np.where(np.isposinf(negated_iqms), failure_counts, 0)
    return [candidates[index] for index in np.lexsort((*keys, -reached, penalties))]


def _compute_sort_keys(scores: np.ndarray) -> np.ndarray:
    """Reduce [..., runs] to keys [3, ...] for `np.lexsort`, least significant first."""
    has_failed = np.isneginf(scores)
    total = np.sum(scores, -1, where=~has_failed)
    return np.stack([-total, has_failed.sum(-1), -interquartile_mean(scores)])
