"""The PTX instructions that a warp or a warpgroup executes together."""

import numpy as np

from simulated_gpu.ptx import DTYPES, F32, U32


def to_halves(words):
    return np.ascontiguousarray(words)[..., None].view(np.float16).astype(F32)


class WarpInstructions:
    """A part of `Grid`."""

    def run_shfl(self, parts, target, source, lane, clamp, members):
        assert clamp == "31"
        threads, lanes = np.arange(self.size), self.read_register(lane, U32) % 32
        sources = {"idx": threads // 32 * 32 + lanes, "bfly": threads ^ lanes}[parts[2]]
        self.write_register(target, self.read_register(source, U32)[sources])

    def run_redux(self, parts, target, source, members):
        self.write_register(
            target,
            np.repeat(
                getattr(np, parts[2])(
                    self.read_register(source, DTYPES[parts[-1]]).reshape(-1, 32), 1
                ),
                32,
            ),
        )

    def run_ldmatrix(self, parts, targets, operand):
        rows = np.zeros((self.size, 16), np.uint8)
        for memory, start, threads in self.locate(parts, operand, 16):
            rows[threads] = memory[start[:, None] + np.arange(16)]
        matrices = rows.view(np.uint16).reshape(-1, 4, 8, 8)
        matrices = np.ascontiguousarray(matrices.mT if "trans" in parts else matrices).view(U32)
        for index, name in enumerate(targets):
            self.write_register(name, matrices[:, index].ravel())

    def get_fragments(self, names, is_half):
        """Each register as [warps, 8, 8] float16 values, or as [warps, 8, 4] TF32 values."""
        words = [self.read_register(name, U32) for name in names]
        return [
            (to_halves(x) if is_half else (x & 0xFFFFE000).view(F32)).reshape(
                self.size // 32, 8, -1
            )
            for x in words
        ]

    def get_left_operand(self, names, is_half):
        a = self.get_fragments(names, is_half)
        return np.block([a[0::2], a[1::2]])

    def accumulate(self, product, targets, addends):
        """Register 4j + 2h + c of lane 4g + t is [g + 8h, 8j + 2t + c] of a warp's [16, N]."""
        values = (
            product.reshape(self.size // 32, 2, 8, -1, 4, 2)
            .transpose(3, 1, 5, 0, 2, 4)
            .reshape(len(targets), -1)
        )
        for name, value in zip(
            targets,
            [
                v + (self.read_register(a, F32) if a else 0)
                for v, a in zip(values, addends, strict=True)
            ],
            strict=False,
        ):
            self.write_register(name, value.astype(F32))

    def run_mma(self, parts, targets, left, right, addends):
        is_half = "f16" in parts
        columns = np.concatenate(self.get_fragments(right, is_half), 2)
        self.accumulate(self.get_left_operand(left, is_half) @ columns.mT, targets, addends)

    def read_described_matrix(self, name, row_count, is_transposed):
        """[warps, rows, 16] from an unswizzled descriptor; transposed rows are contiguous."""
        descriptor = self.read_register(name, np.int64)[::32, None, None]
        start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        row, depth = np.arange(row_count)[:, None], np.arange(16)
        inner = (
            2 * (row % 8) + 16 * (depth % 8) if is_transposed else 16 * (row % 8) + 2 * (depth % 8)
        )
        address = start + row // 8 * stride + depth // 8 * leading + inner
        warps = np.flatnonzero(self.mask[::32])
        first = self.check_shared(np.repeat(32 * warps, row_count * 16), address[warps].ravel(), 2)
        if (self.write_time[first // 4] > self.fence_time[self.writer[first // 4]]).any():
            self.faults.add("wgmma reads shared memory that was written after the last proxy fence")
        matrix = np.zeros(address.shape, F32)
        matrix[warps] = self.shared.view(np.float16)[first // 2].reshape(-1, row_count, 16)
        return matrix

    def run_wgmma(self, parts, *operands):
        if parts[1] != "mma_async":
            return
        targets, left, right, scale, _, _, *transposes = operands
        if isinstance(left, list):
            rows = self.get_left_operand(left, True)
        else:
            warps = np.arange(self.size // 32)
            rows = self.read_described_matrix(left, 64, transposes[0] == "1").reshape(
                -1, 4, 16, 16
            )[warps, warps % 4]
        product = (
            rows @ self.read_described_matrix(right, 2 * len(targets), transposes[-1] == "1").mT
        )
        is_added = self.read_register(scale, np.bool_)[self.mask].all()
        self.accumulate(product, targets, targets if is_added else [None] * len(targets))
