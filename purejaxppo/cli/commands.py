"""The commands, as `run_NAME`. Results go to standard output, and diagnostics to standard error."""

import dataclasses
import functools
import secrets
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import purejaxppo as ppo
from purejaxppo import distributed
from purejaxppo.cli import schema
from purejaxppo.cli.arguments import SWEEP_TABLES, TABLES, merge_overrides
from purejaxppo.cli.reports import describe_evaluation, describe_sweep
from purejaxppo.cli.saved import get_default_output, load_runs, load_single_run, load_source
from purejaxppo.cli.values import UsageError, Value, parse_list, parse_pairs, parse_value
from purejaxppo.config import limits
from purejaxppo.config.pytree import CHECKS, list_coupling_fields
from purejaxppo.divergence import check_not_diverged
from purejaxppo.envs import list_installed_names
from purejaxppo.loop.evaluation import run_evaluation
from purejaxppo.loop.input_checks import check_params_are_read, check_training_inputs
from purejaxppo.runtime.files import parse_local_path
from purejaxppo.runtime.progress import Progress
from purejaxppo.support.names import describe_unknown_name
from purejaxppo.support.trees import PyTree
from purejaxppo.sweeps.batching import check_settings
from purejaxppo.sweeps.search import PARAMS_PREFIX, apply_setting, create_search

EVALUATION_BATCH_SIZE = 64
# With larger minibatches, XLA's own threads already keep two cores busy.
MAX_SPLIT_MINIBATCH_SIZE = 512


def run_train(options: schema.Train) -> None:
    defaults = {"num_devices": jax.device_count()} if _join_processes(options) else {}
    config, key = build_config(options, **defaults), _create_key(options.seed)
    limits.check_run_size(config, options.num_seeds)
    if not _is_resuming(options):
        check_training_inputs(config)
    keys = key if options.num_seeds == 1 else jax.random.split(key, options.num_seeds)
    directory, progress = _choose_directory(options, config), Progress(options.progress)
    progress.write(f"training {config}")
    result = ppo.run(
        keys,
        config,
        directory=directory,
        checkpoint_seconds=options.checkpoint_seconds,
        progress=progress,
        split_networks=should_split_networks(options, config),
    )
    if directory is not None:
        _print_lines(f"saved in {directory}")
    if options.eval_episodes:
        runs = distributed.to_local((result.policy, result.config))
        _print_evaluation(options.seed, *runs, options.eval_episodes)
    if speed := progress.steps_per_second:
        _print_lines(f"steps per second: {speed:,.0f}")
    else:
        _print_lines("nothing was left to train; raise --total-timesteps to continue")


def run_sweep(options: schema.Sweep) -> None:
    grid, variants = build_grid(options), options.overrides.get("variants")
    if not (grid or variants):
        raise UsageError("sweep needs --variant, or values as in --grid learning_rate=1e-4,1e-3")
    scheduler = _build_scheduler(options)
    limits.check_num_seeds("--retrain", options.retrain, low=0)
    limits.check_num_seeds("--retrain-seeds", options.retrain_seeds)
    _join_processes(options)
    config, key = build_config(options), _create_key(options.seed)
    if not _is_resuming(options):
        search = create_search(key, config, grid, variants, options.samples)
        limits.check_sweep_size(search.configs, options.num_seeds)
        if scheduler:
            scheduler.check_search(search)
        check_settings(search.configs)
    directory = _choose_directory(options, config)
    result = ppo.sweep(
        key,
        config,
        grid,
        variants=variants,
        samples=options.samples,
        num_seeds=options.num_seeds,
        scheduler=scheduler,
        retrain=options.retrain,
        retrain_seeds=options.retrain_seeds,
        eval_episodes=options.eval_episodes,
        metric=options.metric,
        directory=directory,
        checkpoint_seconds=options.checkpoint_seconds,
        progress=options.progress,
    )
    if directory is not None:
        _print_lines(f"saved in {directory}")
    _print_lines(*describe_sweep(result))


def run_evaluate(options: schema.Evaluate) -> None:
    episodes = CHECKS["episodes_per_eval"]("--episodes", options.episodes)
    policy, config = load_runs(options)
    adapt_config = functools.partial(_build_episode_config, options)
    opponent = None
    if options.opponent is not None:
        opponent, _ = load_single_run(schema.SourceOptions(source=options.opponent))
        if options.deterministic:
            print("deterministic players repeat games; add --no-deterministic", file=sys.stderr)
    _print_evaluation(
        options.seed, policy, config, episodes, options.deterministic, adapt_config, opponent
    )


def run_plot(options: schema.Plot) -> None:
    import matplotlib.pyplot as plt

    saved = load_source(options.source, options.run)
    if isinstance(saved, ppo.Policy):
        raise ValueError(f"{options.source} holds a policy alone; plot needs a run or a sweep")
    path = parse_local_path(options.out or get_default_output(options.source, "plot.png"))
    if not path.suffix:
        raise UsageError(f"--out needs a file name, such as {path / 'plot.png'}")
    figure = ppo.plot(saved)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
    finally:
        plt.close(figure)
    _print_lines(f"wrote {path}")


def run_render(options: schema.Render) -> None:
    policy, config = load_single_run(options)
    path = options.out or get_default_output(options.source, "episode.gif")
    episode_return = ppo.render(
        path,
        _create_key(options.seed),
        policy,
        _build_episode_config(options, config),
        deterministic=options.deterministic,
        fps=options.fps,
        max_frames=options.max_frames,
    )
    _print_lines(f"wrote {path}, an episode with return {episode_return:.6g}")


def run_export(options: schema.Export) -> None:
    path = options.out or get_default_output(options.source, "policy.jaxexport")
    ppo.export(path, load_single_run(options)[0], deterministic=options.deterministic)
    _print_lines(f"wrote {path}")


def run_envs(_: schema.Envs) -> None:
    _print_lines(*list_installed_names())


def build_config(options: schema.Experiment, **defaults: int) -> ppo.Config:
    """Apply `defaults`, then the config file and the flags, to the environment's preset."""
    limits.check_num_seeds("--num-seeds", options.num_seeds)
    CHECKS["num_evals"]("--eval-episodes", options.eval_episodes)
    overrides = {
        name: value for name, value in options.overrides.items() if name not in SWEEP_TABLES
    }
    if "env" not in overrides:
        raise UsageError("name an environment, such as CartPole-v1; purejaxppo envs lists them")
    preset = vars(ppo.preset(overrides["env"], scale=options.scale))
    tables = {name: dict(preset[name] or {}) for name in overrides.keys() & TABLES}
    return ppo.preset(scale=options.scale, **merge_overrides(defaults | tables, overrides))


def build_grid(options: schema.Sweep) -> dict[str, list[Value] | ppo.Uniform]:
    """Parse the grid's entries into lists of values and ranges."""
    grid = options.overrides.get("grid", {})
    return {name: _parse_grid_entry(name, entry) for name, entry in grid.items()}


def should_split_networks(options: schema.Train, config: ppo.Config) -> bool:
    """Whether to give each network a CPU core, which changes the results only by rounding."""
    return (
        options.overrides.keys().isdisjoint({"num_devices", "split"})
        and options.num_seeds == config.num_devices == 1
        and jax.default_backend() == "cpu"
        and jax.device_count() > 1
        and config.rollout_size // config.num_minibatches <= MAX_SPLIT_MINIBATCH_SIZE
        and "/" not in config.env  # both cores would repeat an optional suite's costly rollout
        and not list_coupling_fields(config)
    )


def _build_scheduler(options: schema.Sweep) -> ppo.SuccessiveHalving | ppo.PBT | None:
    arguments = options.overrides.get("scheduler_options", {})
    if options.scheduler is None:
        if arguments:
            raise UsageError("--scheduler-options needs --scheduler halving or --scheduler pbt")
        return None
    scheduler_type = ppo.PBT if options.scheduler == "pbt" else ppo.SuccessiveHalving
    known = [field.name for field in dataclasses.fields(scheduler_type)]
    for name in arguments:
        if name not in known:
            raise UsageError(describe_unknown_name(f"option of {options.scheduler}", name, known))
    return scheduler_type(**arguments)


def _is_resuming(options: schema.Experiment) -> bool:
    """A new run's inputs are checked before its directory is created. A saved one keeps its own."""
    return isinstance(options.out, Path) and any(options.out.expanduser().glob("*.safetensors"))


def _join_processes(options: schema.Experiment) -> bool:
    """Initialise `distributed` if the options request it, and return whether they do."""
    launch = (options.coordinator, options.num_processes, options.process_id)
    if not options.distributed and 0 < launch.count(None) < len(launch):
        raise UsageError("--coordinator, --num-processes and --process-id go together")
    if not (options.distributed or options.coordinator):
        return False
    distributed.initialize(*launch)
    return True


def _print_lines(*lines: str) -> None:
    if distributed.is_writer():
        print(*lines, sep="\n", flush=True)


def _create_key(seed: int) -> jax.Array:
    # JAX would drop the upper bits, and so repeat another seed's run.
    if not 0 <= seed < 2**32:
        raise UsageError(f"--seed must be from 0 to {2**32 - 1}, not {seed}")
    return jax.random.key(seed)


def _choose_directory(options: schema.Experiment, config: ppo.Config) -> Path | None:
    if options.out != "auto":
        return options.out
    name = f"{config.env.replace('/', '-')}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    directory = Path("runs", name)
    if distributed.is_writer():
        print(f"to resume this later, add --out {directory}", file=sys.stderr)
    return directory


def _parse_grid_entry(name: str, entry: str | list[Value]) -> list[Value] | ppo.Uniform:
    """`entry` is the text of a flag or of a range, or a config file's list."""
    if isinstance(entry, list):
        return entry
    return _parse_range(entry) if ":" in entry and name != "env" else parse_list(entry)


def _parse_range(text: str) -> ppo.Uniform:
    match [parse_value(part) for part in text.split(":")]:
        case ["uniform" | "log" as scale, int() | float() as low, int() | float() as high]:
            return (ppo.LogUniform if scale == "log" else ppo.Uniform)(low, high)
    raise UsageError(f"a range in --grid is uniform:LOW:HIGH or log:LOW:HIGH, not {text!r}")


def _build_episode_config(options: schema.EpisodeOptions, config: ppo.Config | None) -> ppo.Config:
    """Apply --env and --env-params to the run's config."""
    if options.env is not None and (config is None or options.env != config.env):
        config = ppo.preset(options.env)
    if config is None:
        raise UsageError(f"{options.source} holds a policy alone; name an environment with --env")
    params = parse_pairs("env_params", options.env_params)
    config = apply_setting(config, {PARAMS_PREFIX + name: value for name, value in params.items()})
    check_params_are_read(config, params)
    return config


def _print_evaluation(
    seed: int,
    policy: ppo.Policy,
    config: ppo.Config | None,
    episodes: int,
    deterministic: bool = True,
    adapt_config: Callable[[ppo.Config], ppo.Config] = lambda config: config,
    opponent: ppo.Policy | None = None,
) -> None:
    """Evaluate one run, or each of a batch, with a key that training has not used."""
    check_not_diverged(policy.divergence)  # `lax.map` would hide it from `evaluate`
    key = jax.random.fold_in(_create_key(seed), np.uint32(2**32 - 1))

    def evaluate_run(run: PyTree) -> ppo.Evaluation:
        return run_evaluation(
            key, run[0], adapt_config(run[1]), episodes, deterministic, (), opponent
        )

    if policy.batch_shape:
        batch_size = min(len(policy), EVALUATION_BATCH_SIZE)
        evaluation = jax.lax.map(evaluate_run, (policy, config), batch_size=batch_size)
    else:
        evaluation = evaluate_run((policy, config))
    _print_lines(*describe_evaluation(evaluation))
