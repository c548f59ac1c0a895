"""What every phase of an update reads."""

from typing import NamedTuple

from purejaxppo.algorithm.sharding import Devices
from purejaxppo.config.pytree import Config
from purejaxppo.envs.base import Env
from purejaxppo.envs.task import Task


class Context(NamedTuple):
    """A config, with the objects that are built from it once for each trace."""

    config: Config
    task: Task
    devices: Devices

    @classmethod
    def from_config(cls, config: Config) -> "Context":
        """Raise `ValueError` if a field does not apply to the environment."""
        task = Task.from_config(config)
        _check_env_kind(task.env, config)
        return cls(config, task, Devices.from_config(config))

    @property
    def bootstraps_truncation(self) -> bool:
        """Whether the value of the final observation counts at a time limit."""
        if self.config.bootstrap_truncation == "auto":
            return not self.task.env.limit_is_end
        return self.config.bootstrap_truncation


def _check_env_kind(env: Env, config: Config) -> None:
    if config.num_opponents and not env.is_turn_based:
        raise ValueError(
            f"num_opponents is for two-player games, such as 'pgx/tic_tac_toe', not {env.name}"
        )
    if env.is_turn_based and (
        config.memory is not None or getattr(config.reference_policy, "initial_carry", None)
    ):
        raise ValueError(
            f"the players of {env.name} would share one memory; use networks with memory=None"
        )
    if env.runs_on_host:
        for name in ("randomize",) if env.default_params else ("env_params", "randomize"):
            if getattr(config, name) is not None:
                raise ValueError(
                    f"{env.name} runs in Python, so {name} cannot reach it; set env to a function "
                    "(num_envs, seed) that creates the vector environment with your arguments"
                )
        if config.num_devices > 1:
            raise ValueError(f"{env.name} runs in Python, so it needs num_devices=1")
    env.check_num_envs(config.num_envs)
