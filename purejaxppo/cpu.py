"""Process-wide XLA settings that make training faster on a CPU."""

import os

import jax

from purejaxppo.config.pytree import CHECKS
from purejaxppo.xla.platform import count_usable_cores

FLAGS = ("--xla_cpu_prefer_vector_width=512",)


def tune_cpu(num_devices: int | None = None) -> None:
    """Set XLA up for CPU training. Flags in `XLA_FLAGS` win; GPUs and TPUs are unaffected.

    Args:
        num_devices: Number of CPU devices for `sweep` and `Config.num_devices` to use. By default
            one for each core, unless JAX is already configured with a number.

    Raises:
        RuntimeError: If JAX or gymnax has already been used.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    configured = jax.config.values["jax_num_cpu_devices"]
    if num_devices is not None:
        num_devices = CHECKS["num_devices"]("num_devices", num_devices)
    elif configured <= 0 and "xla_force_host_platform_device_count" not in flags:
        num_devices = count_usable_cores()
    try:
        # JAX has no public query for whether it has started, but then refuses a different value.
        jax.config.update("jax_num_cpu_devices", configured + 1)
    except RuntimeError as error:
        raise RuntimeError(
            "tune_cpu() came too late: JAX has already started. Call it first, before making "
            "a key or an array and before importing gymnax (in a notebook, restart the kernel)"
        ) from error
    jax.config.update("jax_num_cpu_devices", num_devices or configured)
    missing = [flag for flag in FLAGS if flag.partition("=")[0] not in flags]
    os.environ["XLA_FLAGS"] = " ".join([*missing, flags]).strip()
