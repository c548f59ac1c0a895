"""Chooses the fused kernels or XLA, separately for the rollout and for the epochs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.extend.backend import get_default_device

from purejaxppo.algorithm.schedules import apply_schedules
from purejaxppo.algorithm.state import State
from purejaxppo.algorithm.update import Backend
from purejaxppo.config.pytree import Config
from purejaxppo.kernels.target import Target
from purejaxppo.kernels.xla_backend import create_xla_backend

MOSAIC_RESERVED_BYTES = 1024  # its static shared memory, rounded up to the alignment of ours
SUPPORTED_MAJOR_VERSIONS = range(8, 13)  # from the A100 to Blackwell
TESTED_CAPABILITIES: set[str] = set()  # where `pytest -m gpu` has passed


class Selection(NamedTuple):
    """A backend, and for each part that runs on XLA the reason why."""

    backend: Backend
    rollout_cause: str | None
    epochs_cause: str | None

    @property
    def uses_kernels(self) -> bool:
        return None in (self.rollout_cause, self.epochs_cause)

    def describe(self) -> str:
        if self.rollout_cause == self.epochs_cause:
            return "fused" if self.uses_kernels else f"xla ({self.epochs_cause})"
        parts = {"rollout": self.rollout_cause, "epochs": self.epochs_cause}
        return ", ".join(
            f"xla {name} ({cause})" if cause else f"fused {name}" for name, cause in parts.items()
        )


def find_target() -> Target | str:
    """Return the default device as a target for the kernels, or why it is not one."""
    device = get_default_device()
    capability = getattr(device, "compute_capability", "")
    major = capability.partition(".")[0]
    if not (major.isdigit() and int(major) in SUPPORTED_MAJOR_VERSIONS):
        required = "an NVIDIA GPU of compute capability 8 to 12"
        return f"the kernels need {required}; the device is {device.device_kind}"
    shared_memory_bytes = device.shared_memory_per_block_optin - MOSAIC_RESERVED_BYTES
    return Target(capability, device.core_count, shared_memory_bytes)


def select_backend(get_state: Callable[[], State], config: Config) -> Selection:
    """Select by `config.backend`. `get_state` gives one run's state or its shapes, on a GPU only.

    Raises:
        ValueError: If `config.backend` is "fused" and the device or the config does not fit.
    """
    target = "backend='xla'" if config.backend == "xla" else find_target()
    selection = (
        Selection(create_xla_backend(config), target, target)
        if isinstance(target, str)
        else _select_parts(target, get_state(), config)
    )
    if config.backend == "fused" and selection.epochs_cause:
        raise ValueError(
            f"backend='fused' does not fit: {selection.epochs_cause}; use backend='auto'"
        )
    return selection


def _select_parts(target: Target, state: State, config: Config) -> Selection:
    # Imported here, since Mosaic GPU is slow to import and no other device needs it.
    from purejaxppo.kernels import support, verification
    from purejaxppo.kernels.compiler.scalarize import UnsupportedError
    from purejaxppo.kernels.fused import epochs, rollout, scan
    from purejaxppo.kernels.wide import gradients as wide

    def find_cause(check: Callable[[State, Config], None]) -> str | None:
        try:
            jax.eval_shape(
                lambda state, config: check(state, apply_schedules(config, state)), state, config
            )
        except UnsupportedError as error:
            return str(error)
        except Exception as error:  # XLA either handles this code, or raises the true error
            return f"tracing it for the kernels raised {error!r}"
        return None

    cause = find_cause(lambda state, config: support.check_networks(state.policy, config))
    if not cause and config.backend == "auto" and target.capability not in TESTED_CAPABILITIES:
        cause = verification.find_disagreement(target)
    size_cause = cause or find_cause(
        lambda state, _: support.check_fits_registers(state.policy, target)
    )
    rollout_cause = size_cause or find_cause(support.check_rollout)
    epochs_cause = cause or find_cause(support.check_epochs)
    backend = create_xla_backend(config)
    if not (rollout_cause and epochs_cause):
        backend = backend._replace(scan=scan.scan_environments, packs_state=True)
    if not rollout_cause:
        backend = backend._replace(collect_rollout=rollout.collect)
    if not epochs_cause:
        # With split="networks" each device trains both networks.
        is_wide = size_cause or config.optimizer is not None
        run_epochs = wide.run_epochs if is_wide else functools.partial(epochs.run_epochs, target)
        backend = backend._replace(run_epochs=run_epochs)
    return Selection(backend, rollout_cause, epochs_cause)
