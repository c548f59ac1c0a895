"""Figures of learning curves and diagnostics. Only this module needs matplotlib."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from purejaxppo.algorithm.metrics import AGENT_RETURN_PREFIX
from purejaxppo.algorithm.state import Result
from purejaxppo.maths.statistics import CONFIDENCE, bootstrap_interval, interquartile_mean
from purejaxppo.runtime.encoding import MissingObject
from purejaxppo.runtime.fingerprints import get_name

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("plots need matplotlib: pip install matplotlib") from error

MAX_POINTS = 200
BAND_RESAMPLES = 400
MAX_LABELS = 7  # matplotlib's eighth colour is grey
LEGEND_CHARACTERS = 100
AGENTS_PANEL = "return of each agent"
COLUMN_COUNT = 3
GREY_STYLE: dict[str, Any] = {"color": "0.75", "linewidth": 0.7, "zorder": 0.5}


type Panel = Mapping[int, Result]  # the curves of one environment, by the index of their label


@runtime_checkable
class Sweep(Protocol):
    @property
    def results(self) -> Sequence[Result]: ...

    @property
    def ranking(self) -> list[int]: ...

    def plot(self) -> Axes: ...


def plot(result: Result | Sweep | Mapping[str, Result | Sweep]) -> Figure:
    """Draw learning curves and diagnostics.

    Args:
        result: A run or a batch of runs, for all its metrics; or a sweep, or results by name, for
            their learning curves. A named sweep stands for its best setting.

    Returns:
        A matplotlib figure.

    Raises:
        TypeError: If a result is not from `train`, `run` or `sweep`.
    """
    if isinstance(result, Sweep):
        return cast(Figure, result.plot().figure)
    if isinstance(result, Mapping) and result:
        panels: dict[str, dict[int, Result]] = {}
        for index, each in enumerate(result.values()):
            each = _require_result(
                each.results[each.ranking[0]] if isinstance(each, Sweep) else each
            )
            panels.setdefault(_get_env_name(each.config.env), {})[index] = each
        ax = draw_comparison(list(map(str, result)), list(panels.values()), "return")
        return cast(Figure, ax.figure)
    return _plot_metrics(_require_result(result))


def _require_result(result: object) -> Result:
    if not isinstance(result, Result):
        raise TypeError(f"plot needs what train, run or sweep returns, not {type(result).__name__}")
    return result


def _plot_metrics(result: Result) -> Figure:
    metrics = result.metrics.columns()
    timesteps = metrics.pop("timesteps")
    del metrics["episodes"]
    if not result.config.schedules:
        del metrics["learning_rate"]
    if not np.any(metrics["kl_coef"]):
        del metrics["kl_coef"]
    agent_names = [name for name in metrics if name.startswith(AGENT_RETURN_PREFIX)]
    agent_returns = [metrics.pop(name) for name in agent_names]
    if agent_returns:  # one panel, however many agents there are
        metrics[AGENTS_PANEL] = agent_returns[0]
    row_count = math.ceil(len(metrics) / COLUMN_COUNT)
    figure = plt.figure(figsize=(11, 0.4 + 2.3 * row_count), layout="constrained")
    for index, (name, values) in enumerate(metrics.items(), 1):
        ax = figure.add_subplot(
            row_count, COLUMN_COUNT, index, sharex=next(iter(figure.axes), None)
        )
        _draw_curve(ax, timesteps, values, label="training")
        for returns in agent_returns[1:] if name == AGENTS_PANEL else ():
            _draw_curve(ax, timesteps, returns)
        _style_axes(ax, is_last_row=index > len(metrics) - COLUMN_COUNT)
        ax.set_title(name.replace("_", " "), fontsize="medium")
        if name == "explained_variance":
            ax.set_ylim(max(ax.get_ylim()[0], -1), 1.05)
    if (curve := result.evaluations) is not None:
        done = np.reshape(curve.timesteps, (-1, curve.lengths.shape[-2]))[0] > 0
        for ax, episodes in zip(figure.axes, (curve.returns, curve.lengths), strict=False):
            means = np.mean(np.asarray(episodes), -1)[..., done]
            _draw_curve(ax, curve.timesteps[..., done], means, label="evaluation", marker="o", ms=4)
        figure.axes[0].legend(fontsize="small")
    figure.suptitle(_format_title([result]) + _format_failures([result]))
    return figure


def draw_comparison(
    labels: Sequence[str], panels: Sequence[Panel], metric: str, ax: Axes | None = None
) -> Axes:
    """Draw `metric` in `panels`, or in the one panel `ax`, and return the first panel's axes.

    The first few labels have a colour each and are in the legend; the other curves are grey.
    """
    axes = [ax] if ax else _create_panels(len(panels))
    legend = {}
    for panel_ax, panel in zip(axes, panels, strict=True):
        for index, result in panel.items():
            metrics = result.metrics
            episodic = {"return": metrics.episode_return, "length": metrics.episode_length}
            curve = (metrics.timesteps, (metrics.extras | episodic)[metric])
            if index < MAX_LABELS:
                failures = _format_failures([each[index] for each in panels if index in each])
                label = textwrap.fill((labels[index] + failures).strip(), LEGEND_CHARACTERS)
                color: dict[str, Any] = {"color": f"C{index}"} if len(panels) > 1 else {}
                line = _draw_curve(panel_ax, *curve, zorder=3 - index / 100, **color)
            else:
                label = f"{len(labels) - MAX_LABELS} more"
                line = _draw_curve(panel_ax, *curve, band=False, **GREY_STYLE)
            if index <= MAX_LABELS and label:
                line.set_label(label)
                legend[index] = line
        _style_axes(panel_ax)
        panel_ax.set_ylabel(f"episode {metric} in training")
        panel_ax.set_title(_format_title(list(panel.values())), fontsize="medium")
    if legend and ax:  # its figure may have no room outside it
        ax.legend(fontsize="small")
    elif lines := [legend[index] for index in sorted(legend)]:
        is_short = 2 * max(len(str(line.get_label())) for line in lines) < LEGEND_CHARACTERS - 10
        options = {"fontsize": "small", "ncols": 2 if is_short else 1, "frameon": False}
        if len(axes) == 1:
            axes[0].legend(handles=lines, loc="upper left", bbox_to_anchor=(0, -0.13), **options)
        else:
            axes[0].figure.legend(handles=lines, loc="outside lower center", **options)
    return axes[0]


def _create_panels(count: int) -> list[Axes]:
    column_count = min(count, COLUMN_COUNT)
    row_count = math.ceil(count / column_count)
    size = (8, 6) if count == 1 else (4.5 * column_count, 1.2 + 3.2 * row_count)
    figure = plt.figure(figsize=size, layout="constrained")
    return [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def interpolate_curves(timesteps: ArrayLike, values: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Turn curves [..., updates] with NaN gaps into steps [points] and curves [runs, points].

    Long curves are averaged over neighbouring updates. Runs with no value are dropped, and so are
    the updates before any run has one.
    """
    values = np.asarray(values, np.float64).reshape(-1, np.shape(values)[-1])
    steps = np.reshape(timesteps, values.shape)[0]
    is_known = np.isfinite(values)
    starts = np.arange(0, len(steps), math.ceil(len(steps) / MAX_POINTS))
    totals = np.add.reduceat(np.where(is_known, values, 0), starts, axis=1)
    counts = np.add.reduceat(is_known, starts, axis=1, dtype=int)
    steps = steps[np.r_[starts[1:] - 1, -1]]
    points = steps[np.argmax(counts.any(0)) :]
    curves = [
        np.interp(points, steps[count > 0], total[count > 0] / count[count > 0])
        for total, count in zip(totals, counts, strict=True)
        if count.any()
    ]
    return points, np.reshape(curves, (-1, len(points)))


def _draw_curve(
    ax: Axes, timesteps: ArrayLike, values: np.ndarray, band: bool = True, **style: Any
) -> Line2D:
    """Draw the IQM over the runs of `values` [..., updates]."""
    if not np.isfinite(values).any():
        return ax.plot([], [], **style)[0]
    steps, curves = interpolate_curves(timesteps, values)
    style = {"linewidth": 1.4, "marker": "." if len(steps) == 1 else ""} | style
    (line,) = ax.plot(steps, interquartile_mean(curves.T), **style)
    if band and len(curves) > 1:
        low, high = bootstrap_interval(curves.T, BAND_RESAMPLES)
        ax.fill_between(steps, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    return line


def _style_axes(ax: Axes, is_last_row: bool = True) -> None:
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)
    ax.set_xlabel("environment steps" if is_last_row else "")


def _format_title(results: Sequence[Result]) -> str:
    names = dict.fromkeys(_get_env_name(result.config.env) for result in results)
    counts = sorted({math.prod(result.batch_shape) for result in results})
    statistic = f": IQM of {' or '.join(map(str, counts))} runs, {CONFIDENCE:.0%} interval"
    return ", ".join(names) + (statistic if counts[-1] > 1 else "")


def _get_env_name(env: object) -> str:
    if isinstance(env, MissingObject):  # a file holds only the class name of a custom environment
        return env._name
    return env if isinstance(env, str) else str(getattr(env, "name", get_name(env)))


def _format_failures(results: Sequence[Result]) -> str:
    count = sum(np.sum(result.diverged) for result in results)
    return "" if not count else f" ({count} diverged)" if results[0].batch_shape else " (diverged)"
