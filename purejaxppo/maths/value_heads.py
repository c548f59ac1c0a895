"""Critics with several outputs. Values and targets [B] are in scaled reward units."""

import dataclasses
import math
import operator
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

# In units of `sigma`. Without a margin, truncation would bias the targets near `low` and `high`.
MARGIN = 3
MAX_BINS = 16_384


class ValueHead(Protocol):
    """Reads the critic's outputs `head` [B, num_outputs]; see docs/extending.md."""

    @property
    def num_outputs(self) -> int: ...

    def compute_value(self, head: jax.Array, /) -> jax.Array:
        """Return the expected return [B]."""

    def compute_loss(self, head: jax.Array, target: jax.Array, /) -> jax.Array:
        """Return each sample's loss [B]."""


@dataclasses.dataclass(frozen=True)
class HLGauss:
    """Learns values by classification, against a Gaussian histogram around each target.

    See Farebrother et al. (2024), "Stop Regressing".

    Args:
        low: Lowest target, in scaled reward units; a lower one is clipped.
        high: Highest target.
        num_bins: Equal bins, which cover that range and 3 `sigma` beyond each end.
        sigma: Standard deviation of the Gaussian, in bin widths.

    Raises:
        ValueError: If the range is empty, `sigma` is not positive, or the margins take all bins.
    """

    low: float = -10.0
    high: float = 10.0
    num_bins: int = 101
    sigma: float = 0.75

    def __post_init__(self) -> None:
        types = {"low": float, "high": float, "num_bins": operator.index, "sigma": float}
        for name, convert in types.items():
            value = getattr(self, name)
            try:
                vars(self)[name] = convert(value)  # type: ignore[operator]
            except (TypeError, ValueError) as error:
                expected = "number" if convert is float else "integer"
                raise TypeError(
                    f"HLGauss: {name} must be one concrete {expected}, not {value!r}"
                ) from error
        if not -math.inf < self.low < self.high < math.inf:
            raise ValueError(f"{self}: low must be below high, and both must be finite")
        if not 0 < 2 * MARGIN * self.sigma < self.num_bins <= MAX_BINS:
            raise ValueError(
                f"{self}: sigma, in bin widths, must be above 0, and num_bins above "
                f"{2 * MARGIN} * sigma and at most {MAX_BINS:,}"
            )

    @property
    def num_outputs(self) -> int:
        return self.num_bins

    def compute_value(self, head: jax.Array) -> jax.Array:
        centers = self._get_positions(np.arange(self.num_bins) + 0.5)
        return (jax.nn.softmax(head) * centers).sum(-1)

    def compute_loss(self, head: jax.Array, target: jax.Array) -> jax.Array:
        """The cross-entropy from the target's histogram."""
        edges = self._get_positions(np.arange(self.num_bins + 1))
        distances = edges - jnp.clip(target, self.low, self.high)[..., None]
        masses = jnp.diff(jax.lax.erf(distances / (math.sqrt(2) * self.sigma * self._bin_width)))
        return -(masses * jax.nn.log_softmax(head)).sum(-1) / masses.sum(-1)

    @property
    def _bin_width(self) -> float:
        return (self.high - self.low) / (self.num_bins - 2 * MARGIN * self.sigma)

    def _get_positions(self, bins: np.ndarray) -> np.ndarray:
        return (self.low + (bins - MARGIN * self.sigma) * self._bin_width).astype(np.float32)


def get_value_head(field: str | ValueHead) -> ValueHead | None:
    """Resolve `Config.value_head`. None stands for one output, with the squared error."""
    return {"scalar": None, "hl_gauss": HLGauss()}[field] if isinstance(field, str) else field
