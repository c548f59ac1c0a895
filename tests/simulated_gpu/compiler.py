"""Compiles for a GPU that is not attached, with XLA's CUDA plugin and `ptxas`."""

import ctypes
import functools
import importlib.util
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import utils as mosaic_utils

from simulated_gpu.ptx import parse_ptx

requires_compiler = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None, reason="needs the extra 'simulator'"
)

TARGET_CONFIG = """
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
}}
"""
OPTIONS_WITHOUT_DEVICE = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}


class CompiledKernel(NamedTuple):
    program: tuple  # from `parse_ptx`
    buffer_indices: list[int]  # of each parameter, among the operands and then the results
    block_count: int
    thread_count: int
    shared_bytes: int


def compile_for_gpu(capability, function, *arguments, device_count=1):
    """With several devices, the first axis of every argument is sharded over them.

    Mosaic assembles all kernels of a process for the first capability that it is given.
    """
    major, minor = map(int, capability.split("."))
    extension = "feature_extension: ACCELERATED_FEATURES" if capability == "9.0" else ""
    topology = topologies.get_topology_desc(
        platform="cuda",
        target_config=TARGET_CONFIG.format(major=major, minor=minor, extension=extension),
        topology=f"1x1x{device_count}",
    )
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])
    if device_count > 1:
        mesh = jax.sharding.Mesh(np.array(topology.devices), ("runs",))
        sharding = jax.NamedSharding(mesh, jax.P("runs"))
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    return jax.jit(function).lower(*shapes).compile(OPTIONS_WITHOUT_DEVICE)


def compile_kernel(capability, launch, *shapes):
    """Return the PTX of the one kernel that `launch` runs on arrays of these `shapes`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mosaic_utils, "_infer_arch", lambda: tuple(map(int, capability.split("."))))
        allowed = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
        exported = jax.export.export(jax.jit(launch), platforms=["cuda"], disabled_checks=allowed)(
            *shapes
        )
    module = re.search(r'kernel_hash = (".*?"), ', exported.mlir_module())[1]
    if module not in _kernels_by_module:
        job = get_worker(capability).submit(dump_kernel, capability, exported.serialize())
        _kernels_by_module[module] = parse_dump(job.result(), capability)
    return _kernels_by_module[module]


_kernels_by_module = {}  # Mosaic compiles each module once in a process, and so prints it once


@functools.cache
def get_worker(capability):
    """Return a process that compiles for this capability alone."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def dump_kernel(capability, serialized):
    """In a worker, return what Mosaic prints to file descriptor 1 while it compiles."""
    jax.config.update("jax_platforms", "cpu")
    os.environ |= {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_HOST_LLVM": "1"}
    exported = jax.export.deserialize(serialized)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 1)
        compile_for_gpu(capability, exported.call, *exported.in_avals)
        ctypes.CDLL(None).fflush(None)
        file.seek(0)
        return file.read()


def parse_dump(text, capability):
    """Read the PTX, and from the host's LLVM IR the launch's sizes and order of parameters."""
    ptx = text[text.index(".version") :].split("; ModuleID")[0]
    assert f".target sm_{capability.replace('.', '')}" in ptx
    host = text[text.index("define i32 @") :].split("\n}")[0]
    offsets = dict(re.findall(r"(%\d+) = getelementptr ptr, ptr %2, i32 (\d+)", host)) | {"%2": 0}
    loads = re.findall(r"(%\d+) = load ptr, ptr (%\d+)", host)
    indices = {name: int(offsets[source]) for name, source in loads}
    order = [indices[name] for name in re.findall(r"store ptr (%\d+)", host) if name in indices]
    sizes = re.findall(r"i32 (\d+)", re.search(r"launch_kernel\((.*)\)", host)[1])
    return CompiledKernel(parse_ptx(ptx), order, *(int(sizes[index]) for index in (0, 6, 9)))
