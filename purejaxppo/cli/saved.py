"""Loads a command's SOURCE: the directory of a run or a sweep, or a saved file."""

import sys
from pathlib import Path

import jax
import numpy as np

import purejaxppo as ppo
from purejaxppo.cli.reports import describe_best_setting
from purejaxppo.cli.schema import SourceOptions
from purejaxppo.support.trees import merge_axes

type Runs = ppo.Policy | ppo.Result


def load_source(source: Path, run: int | None) -> Runs | ppo.SweepResult:
    """Load a policy, a result or a sweep; with `run`, only the seed of that index."""
    is_sweep = (source / "sweep.json").exists()
    saved = ppo.load_sweep(source) if is_sweep else ppo.load(source)
    if isinstance(saved, ppo.Result):
        _check_progress(source, saved)
    elif isinstance(saved, ppo.SweepResult) and (progress := saved.describe_progress()):
        print(progress, file=sys.stderr)
    if run is None:
        return saved
    runs = _select_runs(saved)
    count = len(runs) if runs.batch_shape else 1
    if not 0 <= run < count:
        raise ValueError(f"--run must be from 0 to {count - 1} for {source}, not {run}")
    return runs[run] if runs.batch_shape else runs


def load_runs(options: SourceOptions) -> tuple[ppo.Policy, ppo.Config | None]:
    """Load one policy or a batch [runs], with the config if one was saved."""
    runs = _select_runs(load_source(options.source, options.run))
    return (runs, None) if isinstance(runs, ppo.Policy) else (runs.policy, runs.config)


def load_single_run(options: SourceOptions) -> tuple[ppo.Policy, ppo.Config | None]:
    policy, config = load_runs(options)
    if not policy.batch_shape:
        return policy, config
    if len(policy) > 1:
        print(f"using run 0 of {len(policy)}; --run selects another", file=sys.stderr)
    return jax.tree.map(lambda x: x[0], (policy, config))


def get_default_output(source: Path, name: str) -> Path:
    return source / name if source.is_dir() else source.with_name(f"{source.stem}.{name}")


def _check_progress(source: Path, result: ppo.Result) -> None:
    """Refuse a checkpoint with no updates, and report the progress of an unfinished one."""
    completed, total = int(np.min(result.state.update)), result.config.num_updates
    if not completed:
        raise ValueError(
            f"{source} is untrained: it was saved at update 0 of {total:,}; repeat the command "
            "that started the run to resume it"
        )
    if completed < total:
        print(
            f"{source} is unfinished: it holds {completed:,} of {total:,} updates",
            file=sys.stderr,
        )


def _select_runs(saved: Runs | ppo.SweepResult) -> Runs:
    """Select a sweep's best setting, and flatten a batch to one axis."""
    if isinstance(saved, ppo.SweepResult):
        print(f"using the sweep's best setting: {describe_best_setting(saved)}", file=sys.stderr)
        return saved.results[saved.ranking[0]]
    return merge_axes(saved, len(saved.batch_shape)) if saved.batch_shape[1:] else saved
