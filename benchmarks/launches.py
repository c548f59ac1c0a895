"""Kernel launches in one update, and temporary memory, as XLA compiles a workload for an H100.

JAX_PLATFORMS=cpu python benchmarks/launches.py [workload ...]

It needs the extra 'simulator' and no GPU. The counts are not timings.
"""

import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
from common import print_header, print_row, select_names
from trainers import create_purejaxppo_trainer, create_rejax_trainer
from workloads import GPU_WORKLOADS

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from simulated_gpu.compiler import compile_for_gpu
from simulated_gpu.launches import list_loops
from simulated_gpu.targets import H100, use_target

DEFAULT_NAMES = ("classic", "sweep", "wide", "minatar")
SIDES = {"Rejax": None, "XLA backend": "xla", "fused backend": "fused"}


def describe_program(name: str, backend: str | None) -> str:
    workload = GPU_WORKLOADS[name]
    train, _ = (
        create_purejaxppo_trainer(workload, all_cores=False, backend=backend)
        if backend
        else create_rejax_trainer(workload)
    )
    compiled = compile_for_gpu(H100.capability, train, jax.random.key(0))
    loops = list_loops(compiled.as_text())
    count = max(loop.launch_count for loop in loops if loop.trip_count == workload.updates)
    return f"{count:,} ({compiled.memory_analysis().temp_size_in_bytes / 1e6:,.0f} MB)"


def main() -> None:
    print_header("workload", *SIDES)
    gpu = SimpleNamespace(platform="gpu")
    with (
        mock.patch("purejaxppo.xla.platform.get_default_device", lambda: gpu),
        use_target(H100._replace(multiprocessor_count=132), "trace"),
    ):
        for name in select_names(sys.argv[1:] or DEFAULT_NAMES, GPU_WORKLOADS):
            print_row(name, *(describe_program(name, backend) for backend in SIDES.values()))


if __name__ == "__main__":
    main()
