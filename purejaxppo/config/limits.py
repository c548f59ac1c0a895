"""Limits on total sizes, so that a mistyped exponent is refused before anything is allocated."""

from collections.abc import Sequence
from functools import partial

from purejaxppo.config.checks import check_integer, check_limit
from purejaxppo.config.fields import Settings

MAX_ROLLOUT_SIZE = 250_000_000  # on each device, summed over vmapped seeds
MAX_UPDATES = 100_000_000  # each keeps a row of metrics
MAX_METRIC_ROWS = 1_000_000_000  # summed over runs
MAX_STORED_EPISODES = 100_000_000
MAX_RUNS = 1_000_000

check_num_seeds = check_num_settings = partial(check_integer, high=100_000)
check_num_updates = partial(check_integer, high=MAX_UPDATES)


def check_run_size(config: Settings, num_seeds: int = 1) -> None:
    """Check the products of sizes for `num_seeds` runs of `config` that are vmapped together."""
    seeds = f"num_seeds={num_seeds} x " if num_seeds > 1 else ""
    rollout = f"num_envs={config.num_envs} x num_steps={config.num_steps}"
    check_limit(
        f"the rollout size on each device ({seeds}{rollout})",
        num_seeds * config.rollout_size // config.env_shares,
        MAX_ROLLOUT_SIZE,
    )
    updates = f"total_timesteps={config.total_timesteps} / ({rollout})"
    check_limit(f"the number of updates, {updates},", config.num_updates, MAX_UPDATES)
    check_limit(f"{seeds}{updates}", num_seeds * config.num_updates, MAX_METRIC_ROWS)
    check_limit(
        f"{seeds}num_evals={config.num_evals} x episodes_per_eval={config.episodes_per_eval}",
        num_seeds * config.num_evals * config.episodes_per_eval,
        MAX_STORED_EPISODES,
    )


def check_sweep_size(configs: Sequence[Settings], num_seeds: int) -> None:
    """Check a sweep's totals. Its runs train in batches, but all their results are kept."""
    runs = f"num_seeds={num_seeds} x {len(configs)} settings"
    check_limit(f"the number of runs ({runs})", num_seeds * len(configs), MAX_RUNS)
    check_limit(
        f"the number of updates in all runs ({runs}, each of total_timesteps)",
        num_seeds * sum(config.num_updates for config in configs),
        MAX_METRIC_ROWS,
    )
