"""Chooses the fused kernels or XLA, separately for each part of an update."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.backend import get_default_device

from purejaxppo.algorithm.schedules import apply_schedules
from purejaxppo.algorithm.state import State
from purejaxppo.algorithm.update import Backend
from purejaxppo.config.pytree import Config
from purejaxppo.kernels import accelerator
from purejaxppo.kernels.target import Target
from purejaxppo.kernels.xla_backend import create_xla_backend
from purejaxppo.support.trees import PyTree

MOSAIC_RESERVED_BYTES = 1024  # its static shared memory, rounded up to the alignment of ours
OLDEST_CAPABILITY, NEWEST_MAJOR_VERSION = 7.5, 12  # from the T4 to Blackwell
TESTED_CAPABILITIES: set[str] = set()  # where `pytest -m gpu` has passed

type Init = Callable[[jax.Array, Config], State]


class Selection(NamedTuple):
    """For each part of an update, the reason why it runs on XLA, or None."""

    rollout_cause: str | None
    policy_cause: str | None  # of the networks, in a rollout whose environment XLA steps
    epochs_cause: str | None
    target: Target | None = None
    has_wide_epochs: bool = False

    @property
    def uses_kernels(self) -> bool:
        return None in (self.rollout_cause, self.policy_cause, self.epochs_cause)

    def describe(self) -> str:
        if self.rollout_cause == self.policy_cause == self.epochs_cause:
            return "fused" if self.uses_kernels else f"xla ({self.epochs_cause})"
        parts = {"rollout": self.rollout_cause}
        if self.rollout_cause and not self.policy_cause:
            parts = {"environment": self.rollout_cause, "policy": None}
        parts["epochs"] = self.epochs_cause
        return ", ".join(
            f"xla {name} ({cause})" if cause else f"fused {name}" for name, cause in parts.items()
        )


def find_target() -> Target | str:
    """Return the default device as a target for the kernels, or why it is not one."""
    device = get_default_device()
    capability = getattr(device, "compute_capability", "")
    if not (
        capability[:1].isdigit()
        and OLDEST_CAPABILITY <= float(capability) < NEWEST_MAJOR_VERSION + 1
    ):
        required = "an NVIDIA GPU of compute capability 7.5 to 12"
        return f"the kernels need {required}; the device is {device.device_kind}"
    shared_memory_bytes = device.shared_memory_per_block_optin - MOSAIC_RESERVED_BYTES
    return Target(capability, device.core_count, shared_memory_bytes)


def select_parts(init: Init, config: Config) -> Selection:
    """Select by `config.backend`. Configs that differ only in their numbers share the result.

    Raises:
        ValueError: If `config.backend` is "fused" and the device or the config does not fit.
    """
    target = "backend='xla'" if config.backend == "xla" else find_target()
    if isinstance(target, Target):
        target = _find_precision_cause() or target
    if isinstance(target, str):
        selection = Selection(target, target, target)
    else:
        leaves, structure = jax.tree.flatten(config)
        selection = _select_for_shapes(target, init, structure, tuple(map(_get_shape, leaves)))
    if config.backend == "fused" and selection.epochs_cause:
        raise ValueError(
            f"backend='fused' does not fit: {selection.epochs_cause}; use backend='auto'"
        )
    return selection


def create_backend(selection: Selection, config: Config) -> Backend:
    backend = create_xla_backend(config)
    if selection.target is None or not selection.uses_kernels:
        return backend
    # Imported here, since Mosaic GPU is slow to import and no other device needs it.
    from purejaxppo.kernels.fused import epochs, rollout, scan
    from purejaxppo.kernels.wide import epochs as wide_epochs
    from purejaxppo.kernels.wide.policy_step import create_policy_step

    backend = backend._replace(scan=scan.scan_environments, packs_state=True)
    if not selection.rollout_cause:
        backend = backend._replace(collect_rollout=rollout.collect)
    elif not selection.policy_cause:
        collect = functools.partial(
            accelerator.collect_rollout, create_policy_step=create_policy_step
        )
        backend = backend._replace(collect_rollout=collect)
    if not selection.epochs_cause:  # with split="networks" each device trains both networks
        run_epochs = wide_epochs.run_epochs if selection.has_wide_epochs else epochs.run_epochs
        backend = backend._replace(run_epochs=functools.partial(run_epochs, selection.target))
    return backend


def _find_precision_cause() -> str | None:
    if jax.config.jax_enable_x64:
        return "jax_enable_x64 is on"
    precision = jax.config.jax_default_matmul_precision
    if precision not in (None, "default", "tensorfloat32"):
        return f"jax_default_matmul_precision is {precision!r}"
    return None


def _get_shape(leaf: PyTree) -> jax.ShapeDtypeStruct:
    """A number has the weak type of a Python scalar, also where a sweep has made it an array."""
    aval = jax.typeof(leaf)
    is_number = not aval.shape and aval.dtype in (jnp.float32, jnp.int32)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=is_number)


@functools.lru_cache(maxsize=64)
def _select_for_shapes(
    target: Target, init: Init, structure: PyTree, shapes: tuple[jax.ShapeDtypeStruct, ...]
) -> Selection:
    from purejaxppo.kernels import support, verification
    from purejaxppo.kernels.compiler.scalarize import UnsupportedError

    config = jax.tree.unflatten(structure, shapes)
    state = jax.eval_shape(init, jax.eval_shape(jax.random.key, 0), config)

    def find_cause(check: Callable[[State, Config, Target], None]) -> str | None:
        try:
            jax.eval_shape(
                lambda state, config: check(state, apply_schedules(config, state), target),
                state,
                config,
            )
        except UnsupportedError as error:
            return str(error)
        except Exception as error:  # XLA either handles this code, or raises the true error
            return f"tracing it for the kernels raised {error!r}"
        return None

    cause = find_cause(support.check_networks)
    if not cause and config.backend == "auto" and target.capability not in TESTED_CAPABILITIES:
        cause = verification.verify_once(target)
    if cause:
        return Selection(cause, cause, cause)
    rollout_cause = find_cause(support.check_rollout)
    policy_cause = rollout_cause and find_cause(support.check_policy_step)
    epochs_cause = find_cause(support.check_loss)
    wide_reason = None if epochs_cause else find_cause(support.check_small_epochs)
    if wide_reason and (wide_cause := find_cause(support.check_wide_epochs)):
        epochs_cause = f"{wide_reason}, and {wide_cause}"
    return Selection(rollout_cause, policy_cause, epochs_cause, target, bool(wide_reason))
