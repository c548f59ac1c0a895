"""A counter that stays exact past 2**32 without JAX's 64-bit mode."""

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.support.trees import Struct


class Count(Struct):
    """The number `high * 2**32 + low`, in two uint32 arrays of one shape."""

    high: jax.Array
    low: jax.Array

    @classmethod
    def from_int(cls, number: int) -> "Count":
        high, low = divmod(number, 2**32)
        return cls(jnp.uint32(high), jnp.uint32(low))

    def add(self, number: int) -> "Count":
        step = Count.from_int(number)
        low = self.low + step.low
        return Count(self.high + step.high + (low < self.low), low)

    def as_float(self) -> jax.Array:
        return self.high.astype(jnp.float32) * 2.0**32 + self.low.astype(jnp.float32)

    @property
    def value(self) -> np.ndarray:
        """NumPy int64; inside a trace, which has no such type, float32."""
        if isinstance(self.low, jax.core.Tracer):
            return self.as_float()  # type: ignore[return-value]
        return (np.asarray(self.high, np.int64) << 32) + np.asarray(self.low, np.int64)
