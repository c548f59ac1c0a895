"""`sweep`: train every setting of a grid or a random search with the same seeds, and rank them."""

import contextlib
import dataclasses
import zlib

import jax

from purejaxppo.algorithm.agent_sums import list_info_names
from purejaxppo.config.limits import check_num_seeds, check_sweep_size
from purejaxppo.config.pytree import CHECKS, Config, require_config
from purejaxppo.envs.task import Task
from purejaxppo.runtime.driver import check_checkpoint_seconds
from purejaxppo.runtime.files import LocalPath
from purejaxppo.runtime.fingerprints import compute_fingerprint
from purejaxppo.runtime.identity import Identity, check_processes_agree, describe_key, identify_runs
from purejaxppo.runtime.progress import Progress
from purejaxppo.support.host_errors import restore_host_errors
from purejaxppo.support.trees import is_traced
from purejaxppo.sweeps.halving import SuccessiveHalving
from purejaxppo.sweeps.labels import label_settings
from purejaxppo.sweeps.pbt import PBT
from purejaxppo.sweeps.result import SweepResult
from purejaxppo.sweeps.scores import check_metric
from purejaxppo.sweeps.search import Grid, Search, Variants, create_search
from purejaxppo.sweeps.storage import SweepDirectory, has_sampled_envs
from purejaxppo.sweeps.trainer import FullBudget, Options, Trainer
from purejaxppo.xla.prng import check_key

# Folded into the key. They are far from the indices of the seeds that are split off it.
SCHEDULER_STREAM, RETRAINING_STREAM = 2**31 - 2, 2**31 - 3


@restore_host_errors()
def sweep(
    rng: jax.Array,
    config: Config,
    grid: Grid | None = None,
    *,
    variants: Variants | None = None,
    samples: int | None = None,
    num_seeds: int = 1,
    scheduler: SuccessiveHalving | PBT | None = None,
    retrain: int = 0,
    retrain_seeds: int = 5,
    eval_episodes: int = 64,
    metric: str = "return",
    directory: LocalPath | None = None,
    checkpoint_seconds: float = 300,
    progress: bool | Progress = True,
) -> SweepResult:
    """Train every setting with the same seeds, on all devices, and rank the settings.

    Args:
        rng: Every setting trains with the keys `jax.random.split(rng, num_seeds)`.
        config: The values of the fields that `grid` and `variants` do not name.
        grid: Values to combine, by `Config` field or "env_params.NAME".
        variants: Named sets of such values, each of which is combined with the whole `grid`.
        samples: Number of settings to sample from `grid`, which may then hold ranges.
        num_seeds: Runs per setting.
        scheduler: Stops or replaces the worst settings during training.
        retrain: Number of the best settings to train again, on fresh seeds.
        retrain_seeds: Runs per retrained setting.
        eval_episodes: Fresh episodes that score a run; 0 uses its last training episodes.
        metric: "return", "length" or a `log_info` key; with a leading "-", lower is better.
        directory: Where to save. The same call again resumes.
        checkpoint_seconds: Time between checkpoints.
        progress: Whether to show progress, or the `Progress` that counts it.

    Returns:
        Each setting's runs, and their scores [settings, seeds].

    Raises:
        TypeError, ValueError: If a setting is invalid, or `directory` holds a different sweep.
    """
    require_config(config)
    if is_traced(rng, config):
        raise TypeError("sweep works on the host, so it cannot be jitted or vmapped; use train")
    if not isinstance(scheduler, SuccessiveHalving | PBT | None):
        raise TypeError(f"scheduler must be SuccessiveHalving(), PBT() or None, not {scheduler!r}")
    rng, progress = check_key(rng), Progress.from_argument(progress)
    num_seeds = check_num_seeds("num_seeds", num_seeds)
    retrain = check_num_seeds("retrain", retrain, low=0)
    retrain_seeds = check_num_seeds("retrain_seeds", retrain_seeds)
    eval_episodes = CHECKS["num_evals"]("eval_episodes", eval_episodes)
    check_checkpoint_seconds(checkpoint_seconds)
    options = Options(metric, eval_episodes, checkpoint_seconds, progress)
    crosses_envs = directory is None or not has_sampled_envs(directory)
    search = create_search(rng, config, grid, variants, samples, crosses_envs)
    check_sweep_size(search.configs, num_seeds)
    check_sweep_size(search.configs[:retrain], retrain_seeds)
    for each in {(id(x.env), id(x.log_info)): x for x in search.configs}.values():
        task = Task.from_config(each)
        check_metric(metric, list_info_names(task))
        if task.env.is_turn_based and (scheduler or not eval_episodes):
            raise ValueError(
                f"the training episodes of {task.env.name} are self-play, so they cannot rank "
                "settings; use scheduler=None, and eval_episodes above 0"
            )
    if scheduler:
        scheduler.check_search(search)
    check_processes_agree(
        Identity({}),
        total_timesteps=config.total_timesteps,
        eval_episodes=eval_episodes,
        retrain=(retrain, retrain_seeds),
    )

    keys = jax.random.split(rng, num_seeds)
    store = _create_store(directory, rng, keys, search, metric, scheduler)
    with store or contextlib.nullcontext():
        trainer = Trainer(search, keys, options, store)
        result = trainer.run(jax.random.fold_in(rng, SCHEDULER_STREAM), scheduler or FullBudget())
        if not retrain:
            return result
        retraining_key = jax.random.fold_in(rng, RETRAINING_STREAM)
        return _retrain_best(retraining_key, result, retrain, retrain_seeds, options, store)


def _retrain_best(
    rng: jax.Array,
    result: SweepResult,
    count: int,
    seed_count: int,
    options: Options,
    parent: SweepDirectory | None,
) -> SweepResult:
    """Return `result` with its best `count` candidates retrained on the seeds of `rng`."""
    indices = [index for candidate in result.candidates[:count] for index in candidate]
    labelled = label_settings(result.settings)  # a subset would be numbered differently
    settings, configs = [labelled[i] for i in indices], [result.configs[i] for i in indices]
    search = Search({}, result.variants, None, settings, configs)
    options.progress.write(f"retraining {len(indices)} settings on {seed_count} fresh seeds")
    # Another metric or budget may select other settings, whose runs must not overwrite these.
    selection = (indices, seed_count, [config.num_updates for config in configs])
    name = f"retrained-{zlib.crc32(repr(selection).encode()):08x}"
    keys = jax.random.split(rng, seed_count)
    directory = parent.path / name if parent else None
    store = _create_store(directory, rng, keys, search, options.metric, None)
    with store or contextlib.nullcontext():
        retrained = Trainer(search, keys, options, store).run(rng, FullBudget())
    if parent:
        parent.save_scores(result, retrained_name=name)
    return dataclasses.replace(result, retrained=retrained)


def _create_store(
    directory: LocalPath | None,
    rng: jax.Array,
    keys: jax.Array,
    search: Search,
    metric: str,
    scheduler: SuccessiveHalving | PBT | None,
) -> SweepDirectory | None:
    """Identify the sweep, for a directory to resume it and for processes to agree on it."""
    if directory is None and jax.process_count() == 1:
        return None
    arguments: dict[str, object] = {
        "grid": search.space,
        "variants": search.variants,
        "variant order": tuple(search.variants or ()),
        "samples": search.samples,
        "num_seeds": len(keys),
        "scheduler": scheduler,
    }
    if scheduler:  # its past decisions depend on these
        budgets = sorted({config.num_updates * config.rollout_size for config in search.configs})
        arguments |= {"metric": metric, "total_timesteps": " or ".join(map(str, budgets))}
    fingerprint = describe_key(rng)
    for name, value in arguments.items():  # objects count by name; `identities` has their code
        fingerprint |= compute_fingerprint(value, name, depth=2)
    identities = identify_runs(keys, search.configs)
    for identity in (Identity(fingerprint), *identities):
        check_processes_agree(identity)
    if directory is None:
        return None
    return SweepDirectory(directory, search, metric, fingerprint, identities)
