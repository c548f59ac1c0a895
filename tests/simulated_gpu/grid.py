"""Executes a kernel's PTX on a CPU, by the PTX ISA manual.

All threads of the grid are lanes of NumPy arrays. It reports what a GPU would trap on or get wrong
at random: accesses out of bounds or misaligned, deadlocks, races between warps in shared memory,
and `wgmma` operands without a proxy fence. It gives no timing.
"""

import re

import numpy as np

from simulated_gpu.memory_instructions import BUFFER_SHIFT, SHARED_BASE, MemoryInstructions
from simulated_gpu.ptx import U32, KernelError
from simulated_gpu.scalar_instructions import ScalarInstructions
from simulated_gpu.warp_instructions import WarpInstructions

COLLECTIVE_SIZES = {"shfl": 32, "redux": 32, "mma": 32, "ldmatrix": 32, "wgmma": 128}


class Grid(ScalarInstructions, MemoryInstructions, WarpInstructions):
    """One launch. `buffers` are the kernel's parameters in order, as uint8 arrays."""

    def __init__(self, program, buffers, block_count, thread_count, shared_bytes):
        self.instructions, self.labels, constants = program
        self.buffers, self.size = [*buffers, *constants.values()], block_count * thread_count
        self.block, self.thread = np.divmod(np.arange(self.size), thread_count)
        self.thread_count, self.clock, self.faults = thread_count, 0, set()
        self.registers = {"%tid.x": self.thread.astype(U32), "%ctaid.x": self.block.astype(U32)}
        self.symbols = {"%nctaid.y": 1, "%ntid.x": thread_count, "%nctaid.x": block_count}
        self.symbols |= {
            name: len(buffers) + 1 + i << BUFFER_SHIFT for i, name in enumerate(constants)
        }
        self.shared_bytes, word_count = shared_bytes, block_count * shared_bytes // 4
        self.shared, self.local = (
            np.full(4 * word_count, 255, np.uint8),
            np.zeros(self.size * 64, np.uint8),
        )
        self.writer, self.write_time = np.zeros(word_count, int), np.full(word_count, -1)
        self.read_time = np.full((word_count, thread_count // 32), -1)
        self.barrier_time = np.zeros(
            (block_count, 1 + thread_count // 128), int
        )  # block, then each warpgroup
        self.fence_time = np.zeros(self.size, int)

    def run(self):
        """Run the threads with the lowest program counter, up to a branch or a collective."""
        end = len(self.instructions)
        counters, is_blocked = np.zeros(self.size, int), np.zeros(self.size, bool)
        while (counters < end).any():
            runnable = counters[~is_blocked & (counters < end)]
            if not runnable.size:
                raise KernelError(f"deadlock at {self.instructions[counters.min()]}")
            counter = runnable.min()
            active, stops = counters == counter, set(counters.tolist())
            is_blocked[active] = False
            while True:
                guard, parts, operands = self.instructions[counter]
                mask = active
                if guard:
                    mask = active & (
                        self.read_register(guard.lstrip("!"), np.bool_) ^ guard.startswith("!")
                    )
                if parts[0] in ("bra", "ret"):
                    counters[active] = counter + 1
                    counters[mask] = self.labels[operands[0]] if operands else end
                    break
                size = COLLECTIVE_SIZES.get(parts[0])
                if parts[0] == "bar":
                    size = int(operands[1]) if operands[1:] else self.thread_count
                if (
                    size
                    and not (complete := np.repeat(mask.reshape(-1, size).all(1), size))[mask].all()
                ):
                    counters[active & ~complete], is_blocked[active & ~complete] = counter, True
                    active = mask = complete
                    if not active.any():
                        break
                self.mask, self.is_full, self.clock = mask, mask.all(), self.clock + 1
                with np.errstate(all="ignore"):
                    getattr(self, f"run_{parts[0]}", self.run_elementwise)(parts, *operands)
                counter += 1
                if counter in stops:
                    counters[active] = counter
                    break
        return self.faults

    def read_register(self, name, dtype):
        if (value := self.registers.get(name)) is not None:
            if value.itemsize != np.dtype(dtype).itemsize:
                value = value.astype(f"u{np.dtype(dtype).itemsize}")
            return value.view(dtype)
        if re.match(r"0[fd][0-9A-F]{8}", name):
            bits = int(name[2:], 16)
        elif name[0] in "-0123456789":
            bits = int(name.rstrip("U"), 0)
        else:
            bits = self.symbols.get(
                name, SHARED_BASE if "shmem" in name else 0 if "depot" in name else -1
            )
        width = np.dtype(dtype).itemsize
        return np.full(
            self.size, bits != 0 if dtype is np.bool_ else bits % 256**width, f"u{width}"
        ).view(dtype)

    def write_register(self, name, value):
        value = np.ascontiguousarray(value)
        width = (
            8
            if name.startswith("%rd")
            else 2
            if name.startswith("%rs")
            else 4
            if name.startswith("%r")
            else 0
        )
        if width > value.itemsize:
            value = value.astype(f"{value.dtype.kind.replace('f', 'u')}{width}")
        value = value.view(f"u{value.itemsize}")
        self.registers[name] = (
            value
            if self.is_full
            else np.where(self.mask, value, self.read_register(name, value.dtype))
        )

    def run_trap(self, parts):
        if self.mask.any():
            raise KernelError("trap")
