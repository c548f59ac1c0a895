"""The device that the current trace is tuned for. Any choice runs on any device."""

import os

import jax
from jax.extend.backend import get_default_device


def is_cpu() -> bool:
    """Unlike `lax.platform_dependent`, this lets a program be traced once."""
    return get_default_device().platform == "cpu"


def apply_cpu_barrier[T](tree: T) -> T:
    """Keep a CPU from fusing across `tree`. On an accelerator that would cost a kernel launch."""
    return jax.lax.optimization_barrier(tree) if is_cpu() else tree


def materialize[T](tree: T) -> T:
    """Have `tree` written to memory in its own type, rather than fused into its readers."""
    return jax.lax.optimization_barrier(tree)


def get_mesh_size() -> int:
    """Return how many devices run the code being traced, for one run or for a sweep."""
    return max(jax.sharding.get_abstract_mesh().size, 1)


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
