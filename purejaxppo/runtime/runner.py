"""`run`: what `train` computes, with progress, logs, checkpoints and resuming."""

import contextlib
import functools
from collections.abc import Iterable

import jax
import numpy as np
from jax.typing import ArrayLike

from purejaxppo import envs
from purejaxppo.algorithm.sharding import Devices
from purejaxppo.algorithm.state import Result, State
from purejaxppo.config.limits import check_run_size
from purejaxppo.config.pytree import CHECKS, Config, replace_unchecked, require_config
from purejaxppo.envs.host.lifetime import Owner
from purejaxppo.loop.initialization import init
from purejaxppo.loop.input_checks import check_training_inputs
from purejaxppo.loop.training import (
    advance_up_to,
    describe_backend,
    evaluate_if_due,
    raise_if_diverged,
)
from purejaxppo.runtime.blocks import advance_in_blocks, get_block_length
from purejaxppo.runtime.checkpoint import CHECKPOINT_NAME
from purejaxppo.runtime.directory import DIVERGED_NAME, RunDirectory
from purejaxppo.runtime.driver import (
    Callback,
    check_checkpoint_seconds,
    get_chunk_capacity,
    train_in_chunks,
)
from purejaxppo.runtime.files import LocalPath
from purejaxppo.runtime.host_chunks import bind_host_envs
from purejaxppo.runtime.identity import check_processes_agree, identify_runs
from purejaxppo.runtime.loggers import CSV
from purejaxppo.runtime.progress import Progress
from purejaxppo.support.host_errors import restore_host_errors
from purejaxppo.support.trees import is_traced
from purejaxppo.xla.prng import check_keys

CSV_NAME = "metrics.csv"


@restore_host_errors()
def run(
    rng: jax.Array,
    config: Config,
    *,
    directory: LocalPath | None = None,
    checkpoint_seconds: float = 300,
    callbacks: Callback | Iterable[Callback] = (),
    progress: bool | Progress = True,
    callback_every: int | None = None,
    split_networks: bool = False,
) -> Result:
    """Train as `train` does, with progress, logs, callbacks and checkpoints.

    Args:
        rng: A key, or keys [seeds] to train as `jax.vmap(train)` does.
        config: One concrete config.
        directory: Where to write logs and checkpoints. The same call again resumes from it.
        checkpoint_seconds: Interval between checkpoints.
        callbacks: Functions of the result so far. One that returns True stops the run.
        progress: Whether to show progress on standard error, or the `Progress` to use.
        callback_every: Updates between callbacks; by default, those of about one second.
        split_networks: Train as with `num_devices=2, split="networks"`, but keep `config` in the
            result and the checkpoints, so that they do not need two devices.

    Returns:
        A `Result` whose metrics have shape [updates] or [seeds, updates], resumed ones included.

    Raises:
        ValueError: If `directory` holds a different run or a damaged checkpoint.
        OSError: If another run is using `directory`, or a file cannot be written.
        FloatingPointError: If an update was not finite; its `result` is the run.
    """
    keys, callbacks = _check_rng_and_config(rng, config), _list_callbacks(callbacks)
    check_checkpoint_seconds(checkpoint_seconds)
    if callback_every is not None:
        callback_every = CHECKS["num_steps"]("callback_every", callback_every)
    env = envs.resolve(config.env)
    env.check_run_count(keys.size)
    store = None if directory is None else RunDirectory(directory)
    if not (store and store.has_file(CHECKPOINT_NAME)):
        check_training_inputs(config)
    device_config = config.replace(num_devices=2, split="networks") if split_networks else config
    backend = describe_backend(device_config)
    if store or jax.process_count() > 1:
        (identity,) = identify_runs(keys, [config])
        check_processes_agree(identity, total_timesteps=config.total_timesteps)
    progress = Progress.from_argument(progress)

    with contextlib.ExitStack() as stack:
        saved, save = None, None
        suffix = f"; {directory}/{DIVERGED_NAME} holds it too" if store else ""
        monitors: list[Callback] = [functools.partial(raise_if_diverged, message_suffix=suffix)]
        if store:
            saved = stack.enter_context(store).resume(identity, config)
            if saved is None and store.has_file(CSV_NAME):
                raise FileExistsError(
                    f"{store.path / CSV_NAME} is not from a run that can resume, and would be "
                    "overwritten; move it or use another directory"
                )
            store.take_ownership()
            save = functools.partial(store.save, identity=identity)
            monitors = [lambda _: store.lock.check_held(), CSV(store.path / CSV_NAME), *monitors]
        progress.write(f"backend: {backend}")
        for callback in callbacks:
            stack.callback(getattr(callback, "close", lambda: None))
        stack.enter_context(progress.track(keys.size * config.num_updates * config.rollout_size))
        if store and saved:
            progress.write(
                f"resuming {directory} after update {saved[1].episodes.shape[-1]} of "
                f"{config.num_updates}{store.describe_unverified()}"
            )
        advance = _advance_batch if keys.shape else advance_up_to
        evaluate = functools.partial(
            _evaluate_batch if keys.shape else _evaluate_run, config=device_config
        )
        block_length = get_block_length(device_config, keys.size, callback_every)
        with progress.time_compilation():
            state, metrics = saved or ((_init_batch if keys.shape else init)(keys, config), None)
            state = Devices.from_config(device_config).shard_state(state)
            capacity = block_length or get_chunk_capacity(state, config.num_updates)
            # State on the host may be shared with the callbacks, and cannot be discarded.
            overlap = not env.runs_on_host and not any(
                type(effect).__name__.endswith("IOEffect")
                for effect in advance.trace(
                    state, device_config, np.int32(0), capacity
                ).jaxpr.effects
            )

        def advance_chunk(state: State, count: ArrayLike, capacity: int) -> Result:
            chunk = advance(state, device_config, count, capacity)
            fields = {"num_devices": config.num_devices, "split": config.split}
            return chunk.replace(config=replace_unchecked(chunk.config, **fields))

        advance_blocks = functools.partial(
            advance_in_blocks, advance_chunk, evaluate, config, block_length
        )
        return train_in_chunks(
            *bind_host_envs(stack.enter_context(Owner()), env, advance_blocks, state),
            metrics,
            config.num_updates,
            progress=progress,
            save=save,
            checkpoint_seconds=checkpoint_seconds,
            monitors=monitors,
            callbacks=callbacks,
            callback_every=callback_every,
            block_length=block_length,
            overlap=overlap,
        )


_init_batch = jax.jit(jax.vmap(init, in_axes=(0, None)))
_evaluate_run = jax.jit(evaluate_if_due)


@functools.partial(jax.jit, static_argnums=3)
def _advance_batch(states: State, config: Config, count: ArrayLike, capacity: int) -> Result:
    return jax.vmap(lambda state: advance_up_to(state, config, count, capacity))(states)


@jax.jit
def _evaluate_batch(states: State, config: Config) -> State:
    return jax.vmap(evaluate_if_due, (0, None))(states, config)


def _check_rng_and_config(rng: jax.Array, config: Config) -> jax.Array:
    """Return `rng` as typed keys."""
    require_config(config)
    if is_traced(rng, config):
        raise TypeError(
            "run works on the host, so it cannot be jitted or vmapped; pass a batch of keys, use "
            "sweep for a batch of configs, or use train"
        )
    if np.ndim(config.learning_rate):
        raise TypeError("run takes one config; for a batch of them use sweep")
    keys = check_keys(rng)
    if keys.ndim > 1 or not keys.size:
        raise ValueError(f"rng must be one key or a row of keys, not an array of {keys.shape}")
    check_run_size(config, keys.size)
    if config.num_devices > 1 or jax.process_count() > 1:
        # This raises if the devices do not match `num_devices`.
        Devices.from_config(config).create_mesh()
    return keys


def _list_callbacks(callbacks: Callback | Iterable[Callback]) -> list[Callback]:
    callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in callbacks:
        if not callable(callback) or isinstance(callback, type):
            raise TypeError(f"a callback must be a function of the result so far, not {callback!r}")
    return callbacks
