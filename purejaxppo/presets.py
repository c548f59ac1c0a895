"""Tuned settings for known environments."""

import contextlib
from typing import Literal

from purejaxppo.config.checks import FieldType, FieldValue
from purejaxppo.config.pytree import Config
from purejaxppo.envs.gpu_presets import GPU_PRESETS
from purejaxppo.envs.gymnax_presets import GYMNAX_PRESETS
from purejaxppo.envs.suite_presets import SUITE_PRESETS

PRESETS = GYMNAX_PRESETS | SUITE_PRESETS


def preset(env: object, *, scale: Literal["cpu", "gpu"] = "cpu", **overrides: FieldValue) -> Config:
    """Create the tuned `Config` for an environment, or the default one if it has no preset.

    Args:
        env: An environment's name or object; only names have presets.
        scale: "gpu" selects the preset with thousands of environments, on any device. An
            environment that has none gets the same config as with "cpu".
        **overrides: Fields to change. With a larger rollout and no `total_timesteps`, the run
            keeps its number of updates.

    Returns:
        The config.

    Raises:
        TypeError, ValueError: As `Config` does, naming any conflicting field of the preset.
        ValueError: If `scale` is unknown.
    """
    FieldType(("cpu", "gpu")).check("scale", scale)
    presets = PRESETS | GPU_PRESETS if scale == "gpu" else PRESETS
    fields = presets.get(env, {}) if isinstance(env, str) else {}
    try:
        return _apply_overrides(Config(env, **fields), overrides)
    except ValueError as error:
        conflicting = []
        for name in fields:  # the cause may be a value that the caller did not pass
            with contextlib.suppress(ValueError):
                remaining = {key: value for key, value in fields.items() if key != name}
                _apply_overrides(Config(env, **remaining), overrides)
                conflicting.append(name)
        if not conflicting:
            raise
        raise ValueError(f"{error} (the preset sets {', '.join(conflicting)})") from None


def _apply_overrides(config: Config, overrides: dict[str, FieldValue]) -> Config:
    if "total_timesteps" not in overrides and config.total_timesteps != "auto":
        rollout_size = config.replace(**overrides, total_timesteps="auto").rollout_size
        if rollout_size > config.rollout_size:
            return config.replace(**overrides, total_timesteps=config.num_updates * rollout_size)
    return config.replace(**overrides)
