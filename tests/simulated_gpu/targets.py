"""Makes the package use its kernels for a given GPU: simulated, emulated, or on the real one."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from purejaxppo.kernels import selection
from purejaxppo.kernels.compiler import launch
from purejaxppo.kernels.fused import spread
from purejaxppo.kernels.target import Target
from simulated_gpu.compiler import compile_kernel
from simulated_gpu.emulator import emulate_kernel
from simulated_gpu.grid import Grid
from simulated_gpu.ptx import KernelError

# Few multiprocessors, so that a block of a spread minibatch takes several tiles.
H100, A100 = Target("9.0", 8, 231_424), Target("8.0", 8, 165_888)
L4, T4 = Target("8.9", 8, 100_352), Target("7.5", 8, 64_512)
INSTRUCTION_SETS = {"sm_75": T4, "sm_80": A100, "sm_90": H100}

_compiler = ThreadPoolExecutor(1)  # outside the caller's trace, and one capability at a time
_faults = set()
_last_use = None


def simulate_kernel(target, *operands, kernel, vmap_axes):
    """Compile a kernel to PTX, and execute that in a callback."""
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
    batch_shape = [size for size, _ in vmap_axes]
    outputs = [jax.ShapeDtypeStruct((*batch_shape, *x.shape), x.dtype) for x in kernel.outputs]
    bind = functools.partial(launch.kernel_p.bind, kernel=kernel, vmap_axes=vmap_axes)
    program, order, *sizes = _compiler.submit(
        compile_kernel, target.capability, bind, *shapes
    ).result()
    assert sizes[2] <= target.shared_memory_bytes

    def run_grid(*arrays):
        inputs = [np.array(x, order="C").reshape(-1).view(np.uint8) for x in arrays]
        results = [np.full(x.size * x.dtype.itemsize, 255, np.uint8) for x in outputs]  # NaN
        try:
            found = Grid(program, [(inputs + results)[index] for index in order], *sizes).run()
        except KernelError as error:
            found = [error]
        _faults.update(f"{kernel.name}: {fault}" for fault in found)
        return [x.view(y.dtype).reshape(y.shape) for x, y in zip(results, outputs, strict=True)]

    return jax.pure_callback(run_grid, outputs, *operands)


@contextlib.contextmanager
def use_target(target, mode):
    """`mode` is "simulator", "emulator", "trace" if nothing runs, or "gpu".

    The real GPU uses the instructions of `target`, and at most its shared memory.
    """
    global _last_use
    if _last_use not in (None, (target, mode)):
        jax.clear_caches()
    _last_use = target, mode
    if mode == "gpu":
        real = selection.find_target()
        memory = min(real.shared_memory_bytes, target.shared_memory_bytes)
        is_older = float(target.capability) < float(real.capability)
        target = (target if is_older else real)._replace(shared_memory_bytes=memory)
    rule = emulate_kernel if mode == "emulator" else functools.partial(simulate_kernel, target)
    launch.register_lowering(rule, "cpu")
    with (
        pytest.MonkeyPatch.context() as patch,
        jax.default_device("gpu" if mode == "gpu" else "cpu"),
    ):
        patch.setattr(selection, "find_target", lambda: target)
        patch.setattr(selection, "TESTED_CAPABILITIES", {target.capability})
        if mode == "gpu":
            patch.setattr(launch, "get_capability", lambda: target.capability)
        elif mode != "trace":  # every unrolled copy of a kernel is compiled again
            patch.setattr(spread, "UNROLLED_STEPS", 1)
        _faults.clear()
        yield
    if _faults:
        raise KernelError("; ".join(sorted(_faults)))
