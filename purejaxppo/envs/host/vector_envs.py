"""Creates, inspects and closes Gymnasium vector environments."""

import contextlib
from collections.abc import Callable

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from purejaxppo.envs.adapting import list_layers
from purejaxppo.envs.host.workarounds import copy_final_steps_in_workers
from purejaxppo.support.trees import PyTree

WORKER_ERRORS = (EOFError, ConnectionError)  # from the pipe of a worker that has died
CLOSE_TIMEOUT_SECONDS = 1.0  # for a step that was interrupted
# The attribute that holds a normalising wrapper's statistics, the wrapper, and its replacement.
_NORMALIZERS = {
    "obs_rms": ("NormalizeObservation", "normalize_obs"),
    "return_rms": ("NormalizeReward", "normalize_reward"),
}

type Factory = Callable[..., VectorEnv]
"""Creates a vector environment from `num_envs`, a seed and a named environment's time limit."""


def create_vector_env(factory: Factory, num_envs: int, seed: int, *params: int) -> VectorEnv:
    with copy_final_steps_in_workers():
        env = factory(num_envs, seed, *params)
    if not isinstance(env, VectorEnv):
        raise TypeError(
            f"the function given as env must return a Gymnasium vector environment, not {env!r}"
        )
    if env.num_envs != num_envs:
        close_vector_env(env)
        raise ValueError(
            f"the function given as env made {env.num_envs} environments for num_envs={num_envs}; "
            "it must make as many as its first argument says, which is 1 to read the spaces"
        )
    return env


def close_vector_env(env: VectorEnv, has_failed: bool = False) -> None:
    """Close `env`, even if its workers have died, or were interrupted in a step."""
    if not isinstance(base := env.unwrapped, AsyncVectorEnv):
        env.close()
        return
    if not has_failed:
        with contextlib.suppress(*WORKER_ERRORS):
            env.close()
            return
    try:
        base.close(timeout=CLOSE_TIMEOUT_SECONDS)
    except (Exception, KeyboardInterrupt):  # a worker's, which must not replace the first error
        for process, pipe in zip(base.processes, base.parent_pipes, strict=True):
            process.kill()
            process.join()
            if pipe is not None:
                pipe.close()
        base.closed = True
    env.close()  # the wrappers


def get_autoreset_mode(env: VectorEnv) -> AutoresetMode | None:
    """Return the mode that `env` declares, if any."""
    # The attribute comes first, since instances of a class may share one `metadata`.
    declared = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    mode = None if declared is None else AutoresetMode(declared)
    # Any subclass can write to the base class's dict.
    is_shared = env.metadata is VectorEnv.metadata and not hasattr(env.unwrapped, "autoreset_mode")
    return None if is_shared and mode is AutoresetMode.NEXT_STEP else mode


def find_attribute(env: VectorEnv, name: str) -> PyTree:
    """Return `name` of the outermost wrapper, environment or sub-environment that has it."""
    for layer in list_layers(env, "env"):
        if (value := getattr(layer, name, None)) is not None:
            return value
    base = env.unwrapped
    # Asking a worker for an attribute that it lacks would end it.
    if isinstance(base, SyncVectorEnv | AsyncVectorEnv) and all(
        base.call("has_wrapper_attr", name)
    ):
        return base.get_attr(name)[0]
    return None


def check_no_normalizer(env: VectorEnv) -> None:
    """Raise if a wrapper learns statistics, which no policy or checkpoint would hold."""
    for attribute, (wrapper, field) in _NORMALIZERS.items():
        is_wrapped = find_attribute(env, attribute) is not None
        if is_wrapped and find_attribute(env, "update_running_mean") is not False:
            raise ValueError(
                f"{env} has a {wrapper} wrapper, whose statistics would start again in each "
                f"evaluation and on resuming; remove it and use {field}=True, the default"
            )
