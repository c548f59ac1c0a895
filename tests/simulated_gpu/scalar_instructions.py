"""The PTX instructions that compute on one thread's registers. Approximate ones are exact here."""

import numpy as np

from simulated_gpu.ptx import DTYPES, F32, U32, U64

COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
ELEMENTWISE = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "tanh": np.tanh,
    "ex2": np.exp2,
    "lg2": np.log2,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "rcp": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "copysign": lambda x, y: np.copysign(y, x),
    "rem": np.fmod,
}
ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


class ScalarInstructions:
    """A part of `Grid`. `parts` is an opcode split at its dots."""

    def run_elementwise(self, parts, target, *sources):
        name, dtype = parts[0], DTYPES[parts[-1]]
        values = [self.read_register(x, dtype) for x in sources]
        is_float = np.dtype(dtype).kind == "f"
        if name in ("min", "max"):
            result = getattr(np, f"{name}imum" if "NaN" in parts else f"f{name}")(*values)
        elif name == "div":
            result = np.divide(*values) if is_float else np.trunc(np.divide(*values))
        else:
            result = ELEMENTWISE[name](*values)
        if "ftz" in parts:
            result = np.where(np.abs(result) < np.finfo(F32).tiny, 0, result)
        self.write_register(target, result.astype(dtype))

    def run_mul(self, parts, target, left, right, addend=None):
        dtype = DTYPES[parts[-1]]
        x, y = self.read_register(left, dtype), self.read_register(right, dtype)
        if parts[-1] == "f16x2":
            return self.write_register(target, (x.view(np.float16) * y.view(np.float16)).view(U32))
        wide = np.dtype(f"{x.dtype.kind}{min(8, 2 * x.itemsize)}")
        product = x.astype(wide) * y.astype(wide)
        if "hi" in parts:
            product = (x.astype(object) * y.astype(object) >> 8 * x.itemsize).astype(wide)
        dtype = wide if "wide" in parts else dtype
        if "cc" in parts:
            product = product.astype(dtype).astype(wide)
        if addend:
            product = product + self.read_register(addend, dtype)
        if parts[0] == "madc":
            product = product + self.read_register("carry", U32)
        if "cc" in parts:
            self.write_register("carry", (product >> 32).astype(U32))
        result = product.astype(dtype)
        if parts[1] in ("rz", "rm", "rp"):
            is_low = product < 0 if parts[1] == "rz" else parts[1] == "rp"
            stepped = np.nextafter(result, np.where(is_low, np.inf, -np.inf).astype(dtype))
            result = np.where(np.where(is_low, result < product, result > product), stepped, result)
        self.write_register(target, np.clip(result, 0, 1) if "sat" in parts else result)

    run_fma = run_mad = run_madc = run_mul

    def run_shl(self, parts, target, source, amount):
        x, count = self.read_register(source, DTYPES[parts[-1]]), self.read_register(amount, U32)
        count = np.minimum(count, 8 * x.itemsize).astype(x.dtype)
        self.write_register(target, x << count if parts[0] == "shl" else x >> count)

    run_shr = run_shl

    def run_shf(self, parts, target, low, high, amount):
        joined = self.read_register(high, U32).astype(U64) << 32 | self.read_register(low, U32)
        count = (
            self.read_register(amount, U32) & 31
            if "wrap" in parts
            else np.minimum(self.read_register(amount, U32), 32)
        )
        self.write_register(
            target, (joined << count >> 32 if "l" in parts else joined >> count).astype(U32)
        )

    def run_bfe(self, parts, target, source, start, length):
        x, width = self.read_register(source, DTYPES[parts[-1]]), int(parts[-1][1:])
        self.write_register(
            target, x << (width - int(start) - int(length)) >> (width - int(length))
        )

    def run_prmt(self, parts, target, low, high, selector):
        joined, result = (
            self.read_register(high, U32).astype(U64) << 32 | self.read_register(low, U32),
            0,
        )
        for index in range(4):
            code = self.read_register(selector, U32) >> 4 * index & 15
            byte = joined >> 8 * (code & 7) & 255
            result = result | np.where(code & 8, 255 * (byte >> 7), byte) << 8 * index
        self.write_register(target, result.astype(U32))

    def run_setp(self, parts, target, left, right):
        x, y = (
            self.read_register(left, DTYPES[parts[-1]]),
            self.read_register(right, DTYPES[parts[-1]]),
        )
        is_nan, test = (x != x) | (y != y), parts[1]
        if test in ("nan", "num"):
            return self.write_register(target, is_nan == (test == "nan"))
        self.write_register(target, np.where(is_nan, len(test) == 3, COMPARISONS[test[:2]](x, y)))

    def run_selp(self, parts, target, left, right, condition):
        dtype = DTYPES[parts[-1]]
        self.write_register(
            target,
            np.where(
                self.read_register(condition, np.bool_),
                self.read_register(left, dtype),
                self.read_register(right, dtype),
            ),
        )

    def run_mov(self, parts, target, source):
        dtype = DTYPES[parts[-1]]
        count = len(
            source if isinstance(source, list) else target if isinstance(target, list) else [0]
        )
        piece = f"u{np.dtype(dtype).itemsize // count}"
        if isinstance(source, list):
            return self.write_register(
                target,
                np.stack([self.read_register(x, piece) for x in source], 1).view(dtype)[:, 0],
            )
        pieces = self.read_register(source, dtype).view(piece).reshape(-1, count).T
        for name, value in zip(target if count > 1 else [target], pieces, strict=True):
            self.write_register(name, value)

    run_cvta = run_mov

    def run_cvt(self, parts, target, *sources):
        dtype, values = (
            DTYPES[parts[-2]],
            [self.read_register(x, DTYPES[parts[-1]]) for x in sources],
        )
        if parts[-2] == "f16x2":
            return self.write_register(
                target, np.stack(values[::-1], 1).astype(np.float16).view(U32)[:, 0]
            )
        if parts[-2] == "tf32":
            return self.write_register(target, (values[0].view(U32) + 0x1000) & 0xFFFFE000)
        x = ROUNDINGS.get(parts[1], lambda x: x)(values[0])
        if x.dtype.kind == "f" and np.dtype(dtype).kind != "f":
            x = np.clip(np.nan_to_num(x.astype(float)), np.iinfo(dtype).min, np.iinfo(dtype).max)
        self.write_register(
            target, (np.clip(np.nan_to_num(x), 0, 1) if "sat" in parts else x).astype(dtype)
        )
