"""The options of each command. The docstrings are its help."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import OmitArgPrefixes, Positional, Suppress, UseAppendAction, arg

from purejaxppo.config.checks import FieldValue
from purejaxppo.config.fields import Settings

Pairs = Annotated[
    UseAppendAction[list[list[str]]], arg(metavar="NAME=VALUE ...", help_behavior_hint="")
]
"""The NAME=VALUE tokens of each occurrence of a flag."""
OutputFile = Annotated[Path | None, arg(metavar="FILE", help_behavior_hint="")]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ConfigFlags(Settings):
    """The fields of Config. An environment's preset may change the defaults shown."""

    env_params: Pairs = field(default_factory=list)
    """The environment's own parameters, as in gravity=5 max_steps_in_episode=200."""
    log_info: Pairs = field(default_factory=list)
    """Keys of the environment's info to report, each as KEY=final, KEY=sum or KEY=mean."""


@dataclass(kw_only=True)
class Experiment:
    env: Annotated[Positional[str], arg(metavar="ENV", help_behavior_hint="")] = ""
    """A name from `purejaxppo envs`; it may be in the config file instead."""
    config: Annotated[Path | None, arg(metavar="FILE")] = None
    """A TOML file of settings. It overrides the environment's preset, and flags override it."""
    scale: Literal["cpu", "gpu"] = "cpu"
    """The preset to start from; gpu has thousands of environments, where such a preset exists."""
    seed: int = 0
    """The random seed."""
    num_seeds: int = 1
    """Independent runs, trained in parallel."""
    out: Annotated[Literal["auto"] | Path | None, arg(metavar="DIR")] = "auto"
    """Where to save, and resume from; auto is a new directory in runs/; None saves nothing."""
    checkpoint_seconds: float = 300
    """Time between checkpoints."""
    eval_episodes: int = 128
    """Episodes that each trained policy is evaluated on; 0 skips that."""
    progress: bool = True
    """Show progress on standard error."""
    distributed: bool = False
    """Be one of several processes that Slurm, Open MPI or a TPU pod has started."""
    coordinator: Annotated[str | None, arg(metavar="HOST:PORT")] = None
    """Without such a launcher: the address of process 0."""
    num_processes: int | None = None
    """With --coordinator: the number of processes."""
    process_id: int | None = None
    """With --coordinator: the index of this process, from 0."""
    flags: Annotated[OmitArgPrefixes[ConfigFlags], arg(name="Config")] = ConfigFlags()
    overrides: Suppress[dict[str, FieldValue]] = field(default_factory=dict, init=False)
    """The Config fields and the tables that the file and the flags set explicitly."""


@dataclass(kw_only=True)
class Train(Experiment):
    """Train a policy, save it and evaluate it."""


@dataclass(kw_only=True)
class Sweep(Experiment):
    """Train every setting of a grid or a random search, and rank them."""

    grid: Pairs = field(default_factory=list)
    """Values to try, as in gamma=0.9,0.99 hidden_sizes=[64],[64,64] env_params.gravity=5,10.
    With --samples also ranges: gamma=uniform:0.9:1 learning_rate=log:1e-4:1e-2."""
    variants: Annotated[Pairs, arg(metavar="NAME FIELD=VALUE ...", aliases=["--variant"])] = field(
        default_factory=list
    )
    """A named set of values, which is combined with the grid. Repeat the flag for each, as in
    --variant clip --variant penalty clip_eps=None kl_target=0.01."""
    samples: int | None = None
    """Draw this many settings at random, instead of the full grid."""
    scheduler: Literal["halving", "pbt"] | None = None
    """Stop the worst settings early, or replace them by perturbed copies of the best."""
    scheduler_options: Pairs = field(default_factory=list)
    """For halving, factor=3 num_rungs=3; for pbt, num_rounds=10 fraction=0.25 perturbation=0.2."""
    retrain: int = 0
    """Train this many of the best settings again, on fresh seeds."""
    retrain_seeds: int = 5
    """Runs for each retrained setting."""
    metric: str = "return"
    """What to rank by: return, length or a key of log_info; if lower is better, --metric=-NAME."""


@dataclass(kw_only=True)
class SourceOptions:
    source: Annotated[Positional[Path], arg(metavar="SOURCE")]
    """The directory of a run or a sweep, or a file that `save` wrote."""
    run: int | None = None
    """The index of one seed, from 0; for a sweep, among those of its best setting."""


@dataclass(kw_only=True)
class EpisodeOptions(SourceOptions):
    seed: int = 0
    """The seed of the episodes."""
    deterministic: bool = True
    """Take the most probable action, not a sampled one."""
    env: str | None = None
    """Run in this environment, not the one trained in."""
    env_params: Pairs = field(default_factory=list)
    """Change the environment's parameters, as in gravity=5."""


@dataclass(kw_only=True)
class Evaluate(EpisodeOptions):
    """Run complete episodes with a saved policy, and print their mean return."""

    episodes: int = 128
    """Episodes for each policy."""
    opponent: Path | None = None
    """In a two-player game, the run or saved policy to play against; by default a random player."""


@dataclass(kw_only=True)
class Plot(SourceOptions):
    """Draw the curves and diagnostics of a run, or compare a sweep's settings."""

    out: OutputFile = None
    """A .png, .svg or .pdf file; by default plot.png, in or beside SOURCE."""


@dataclass(kw_only=True)
class Render(EpisodeOptions):
    """Write one episode of a saved policy as a GIF."""

    out: OutputFile = None
    """By default episode.gif, in or beside SOURCE."""
    fps: float = 25
    """Frames per second."""
    max_frames: int = 600
    """A longer episode is sampled at evenly spaced steps."""


@dataclass(kw_only=True)
class Export(SourceOptions):
    """Write a saved policy as ONNX or as a jax.export program, to act without this package."""

    out: OutputFile = None
    """A .onnx or .jaxexport file; by default policy.jaxexport, in or beside SOURCE."""
    deterministic: bool = True
    """Take the most probable action; otherwise a .jaxexport samples, and takes a key."""


@dataclass(kw_only=True)
class Envs:
    """List the environments that are installed."""


COMMAND_OPTIONS: dict[str, Callable[..., object]] = {
    cls.__name__.lower(): cls for cls in (Train, Sweep, Evaluate, Plot, Render, Export, Envs)
}
