"""The record of a run's first failed update, and the error that reports it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.support.eager_checks import check_if_concrete
from purejaxppo.support.trees import Struct

DIVERGENCE_CAUSES = (
    "the rewards became NaN or infinite",
    "the observations or their values became NaN or infinite",
    "the loss or its gradient became NaN or infinite",
    "the run exceeded config.num_updates, where anneal_lr sets the learning rate to 0,",
)
MAX_DESCRIBED_RUNS = 5


class Divergence(Struct):
    """The first update that was not applied."""

    update: jax.Array  # counted from 1; 0 if there was none
    cause: jax.Array  # an index into DIVERGENCE_CAUSES

    @classmethod
    def create_empty(cls) -> "Divergence":
        return cls(update=jnp.int32(0), cause=jnp.int32(0))

    def describe(self) -> str:
        """Describe one run's divergence."""
        return f"{DIVERGENCE_CAUSES[int(self.cause)]} in update {self.update}"


def describe_failed_runs(divergence: Divergence) -> str | None:
    """Name the runs that diverged, of one run or a batch; return None if there are none."""
    updates = np.asarray(divergence.update)
    if not updates.any():
        return None
    if not updates.shape:
        return f"training diverged: {divergence.describe()}"
    indices = [tuple(index) for index in np.argwhere(updates).tolist()]
    causes = (
        f"in run {_format_index(index)}, "
        + Divergence(updates[index], np.asarray(divergence.cause)[index]).describe()
        for index in indices[:MAX_DESCRIBED_RUNS]
    )
    return (
        f"{len(indices)} of {updates.size} runs diverged, at batch indices "
        f"{', '.join(map(_format_index, indices))}: {'; '.join(causes)}"
    )


def _format_index(index: Sequence[int]) -> str:
    return str(index[0] if len(index) == 1 else index)


def check_not_diverged(divergence: Divergence) -> None:
    """Raise `FloatingPointError` naming the failed runs, also under `vmap` but not under `jit`."""

    def raise_if_failed(concrete: Divergence) -> None:
        if failure := describe_failed_runs(concrete):
            raise FloatingPointError(
                f"{failure}. Select the other runs of a batch with result[~result.diverged]; to "
                "use a diverged policy as it is, call policy.clear_divergence()"
            )

    check_if_concrete(raise_if_failed, divergence)
