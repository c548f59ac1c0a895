"""Formats results for the terminal."""

from typing import SupportsFloat

import numpy as np

from purejaxppo.algorithm.metrics import Evaluation
from purejaxppo.cli.values import to_flag
from purejaxppo.maths.statistics import CONFIDENCE, bootstrap_interval, interquartile_mean
from purejaxppo.sweeps.ranking import has_several_envs
from purejaxppo.sweeps.result import SweepResult
from purejaxppo.sweeps.search import ENV, PARAMS_PREFIX, VARIANT

MAX_RUNS_LISTED = 16


def describe_evaluation(evaluation: Evaluation) -> list[str]:
    """Summarise episodes, [episodes] or [runs, episodes]; the last line gives the return."""
    returns = evaluation.returns
    columns = {"episode length": np.asarray(evaluation.lengths)} | evaluation.extras
    lines = [f"{name}: {_format_number(np.mean(values))}" for name, values in columns.items()]
    if unfinished_count := np.count_nonzero(~np.asarray(evaluation.finished)):
        lines.append(f"{unfinished_count} episodes never ended, so their return is not known")
    episodes, means = f"{returns.shape[-1]} episodes", returns.mean(-1)
    if means.size == 1:
        deviation = _format_number(returns.std(dtype=np.float64))
        method = f"mean of {episodes}; standard deviation {deviation}"
        return [*lines, f"evaluated return: {_format_number(returns.mean())} ({method})"]
    if len(means) <= MAX_RUNS_LISTED:
        lines.append(f"return of each run: {' '.join(map(_format_number, means))}")
    low, high = map(_format_number, bootstrap_interval(means[None])[:, 0])
    method = f"IQM of {len(means)} runs, {episodes} each; {CONFIDENCE:.0%} interval {low} to {high}"
    return [*lines, f"evaluated return: {_format_number(interquartile_mean(means))} ({method})"]


def describe_sweep(sweep: SweepResult) -> list[str]:
    """Return the tables, the best variant's lead over the others, and the best setting."""
    lines, best = [sweep.format_tables()], describe_best_setting(sweep)
    rung_by_variant: dict[str, int] = {}
    for index in sweep.ranking:
        rung = sweep.rungs[index] if sweep.rungs else 0
        rung_by_variant.setdefault(str(sweep.settings[index].get(VARIANT)), rung)
    # Only variants whose best settings stopped at the same rung have comparable scores.
    first, *others = rung_by_variant
    others = [name for name in others if rung_by_variant[name] == rung_by_variant[first]]
    for other in others[:MAX_RUNS_LISTED] if sweep.scores.shape[1] > 1 else ():
        probability, low, high = sweep.compare_variants(first, other)
        interval = f"{CONFIDENCE:.0%} interval {low:.2f} to {high:.2f}"
        lines.append(f"probability that {first} beats {other}: {probability:.2f} ({interval})")
    schedule = [str(sweep.trace_schedule())] if sweep.rounds else []
    return [*lines, f"best: {best}", *schedule]


def describe_best_setting(sweep: SweepResult) -> str:
    """Format a sweep's best setting as arguments for `train`."""
    _, index = sweep.best, sweep.ranking[0]  # `best` raises if every run failed
    setting = dict(sweep.settings[index])
    variant = setting.pop(VARIANT, None)
    if sweep.rounds:  # no flag describes its schedule
        return f"setting {index}" + (f", of variant {variant}" if variant else "")
    setting = {**(sweep.variants or {}).get(str(variant), {}), **setting}
    env = setting.pop(ENV, None)
    arguments = [str(env)] if env and not has_several_envs(sweep.settings) else []
    arguments += [_format_flag(name, value) for name, value in setting.items()]
    return " ".join([*arguments, f"# variant {variant}"] if variant else arguments)


def _format_flag(name: str, value: object) -> str:
    if name.startswith(PARAMS_PREFIX):
        return f"--env-params {name.removeprefix(PARAMS_PREFIX)}={str(value).replace(' ', '')}"
    if isinstance(value, bool) and name != "bootstrap_truncation":
        return to_flag(name if value else f"no_{name}")
    return " ".join([to_flag(name), *map(str, value if isinstance(value, tuple) else [value])])


def _format_number(value: SupportsFloat) -> str:
    return f"{value:.1f}" if abs(float(value)) >= 100 else f"{value:.4g}"
