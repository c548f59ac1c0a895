"""PTX's loads, stores and barriers, with checks of bounds, alignment and races."""

import re

import numpy as np

from simulated_gpu.ptx import DTYPES, U64, KernelError

SHARED_BASE, BUFFER_SHIFT = 1024, 36  # buffer i starts at (i + 1) << BUFFER_SHIFT


class MemoryInstructions:
    """A part of `Grid`. Two warps race if no barrier that both passed separates their accesses."""

    def run_fence(self, parts):
        if "proxy" in parts:
            self.fence_time[self.mask] = self.clock

    def run_bar(self, parts, barrier, count=None):
        self.barrier_time[
            self.block[self.mask], 1 + self.thread[self.mask] // 128 if count else 0
        ] = self.clock

    def get_address(self, operand):
        base, _, offset = operand.strip("[]").partition("+")
        return self.read_register(base.strip(), np.int64) + int(offset or 0)

    def check_shared(self, threads, address, byte_count, is_changed=None):
        """Check and record an access, and return its byte indices. A write gives `is_changed`."""
        address = address - SHARED_BASE
        if (address < 0).any() or (address + byte_count > self.shared_bytes).any():
            raise KernelError("shared memory access out of bounds")
        block, warp = self.block[threads], self.thread[threads] // 32
        start = block * self.shared_bytes + address
        for offset in range(-(-byte_count // 4)):
            word = start // 4 + offset

            def find_unordered(other_warp, time):
                barrier = np.where(
                    other_warp // 4 == warp // 4, self.barrier_time[block, 1 + warp // 4], 0
                )
                return (other_warp != warp) & (
                    time > np.maximum(self.barrier_time[block, 0], barrier)
                )

            is_race = find_unordered(self.thread[self.writer[word]] // 32, self.write_time[word])
            if is_changed is None:
                self.read_time[word, warp] = self.clock
            else:
                for other_warp in range(self.thread_count // 32):
                    is_race |= find_unordered(other_warp, self.read_time[word, other_warp])
                is_race &= is_changed(start)
                self.writer[word], self.write_time[word] = threads, self.clock
            if is_race.any():
                self.faults.add(
                    f"race on a {'read' if is_changed is None else 'write'} of shared memory"
                )
        return start

    def locate(self, parts, operand, byte_count, values=None):
        """Return the memory that the active threads access, and each one's first byte in it."""
        threads = np.flatnonzero(self.mask)
        address = self.get_address(operand)[threads]
        if (address % byte_count).any():
            raise KernelError(f"misaligned {'.'.join(parts)}")
        if "local" in parts:
            return [(self.local, 64 * threads + address, threads)]
        if "shared" in parts:

            def is_changed(start):
                return (self.shared[start[:, None] + np.arange(byte_count)] != values[threads]).any(
                    1
                )

            return [
                (
                    self.shared,
                    self.check_shared(
                        threads, address, byte_count, None if values is None else is_changed
                    ),
                    threads,
                )
            ]
        indices, start = np.divmod(address, 1 << BUFFER_SHIFT)
        groups = []
        for index in np.unique(indices):
            selected = indices == index
            if (
                not 0 < index <= len(self.buffers)
                or start[selected].max() + byte_count > self.buffers[index - 1].size
            ):
                raise KernelError(f"{'.'.join(parts)} out of bounds, near parameter {index - 1}")
            groups.append((self.buffers[index - 1], start[selected], threads[selected]))
        return groups

    def run_ld(self, parts, target, operand):
        if parts[1].startswith("param"):
            index = int(re.search(r"param_(\d+)", operand)[1])
            return self.write_register(target, np.full(self.size, index + 1 << BUFFER_SHIFT, U64))
        targets, dtype = target if isinstance(target, list) else [target], DTYPES[parts[-1]]
        data = np.zeros((self.size, len(targets) * np.dtype(dtype).itemsize), np.uint8)
        for memory, start, threads in self.locate(parts, operand, data.shape[1]):
            data[threads] = memory[start[:, None] + np.arange(data.shape[1])]
        for name, value in zip(targets, data.view(dtype).T, strict=True):
            self.write_register(name, value)

    def run_st(self, parts, operand, source):
        sources = source if isinstance(source, list) else [source]
        data = np.stack([self.read_register(x, DTYPES[parts[-1]]) for x in sources], 1).view(
            np.uint8
        )
        for memory, start, threads in self.locate(parts, operand, data.shape[1], data):
            memory[start[:, None] + np.arange(data.shape[1])] = data[threads]
