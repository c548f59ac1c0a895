"""The loss of one sample as a function of the networks' heads, for a thread to differentiate."""

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.algorithm.epochs import Report, compute_loss
from purejaxppo.config.pytree import Config
from purejaxppo.kernels.compiler.staging import split_function
from purejaxppo.kernels.fused.records import get_row_shapes
from purejaxppo.maths.losses import Batch, Outputs
from purejaxppo.policy import Policy
from purejaxppo.support.trees import PyTree


def compute_head_loss(
    policy: Policy, config: Config, heads: tuple[jax.Array, jax.Array], batch: Batch
) -> tuple[jax.Array, Report]:
    """The loss and mean metrics, given the actor's head with `log_std` [B, H] and values [B]."""
    head, log_std = jnp.split(heads[0], [policy.params["actor"]["head"]["bias"].size], axis=1)
    distribution = policy.replace(params={"actor": {"log_std": log_std}}).create_distribution(
        head, batch.obs
    )
    loss, report = compute_loss(
        Outputs(distribution, distribution.log_prob(batch.action), heads[1]), batch, config
    )
    return loss, jax.tree.map(jnp.mean, report)


def get_head_shapes(policy: Policy, batch_size: PyTree) -> tuple[jax.ShapeDtypeStruct, ...]:
    actor = policy.params["actor"]
    shapes = (
        (batch_size, actor["head"]["bias"].size + np.size(actor.get("log_std", ()))),
        (batch_size,),
    )
    return tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)


class SampleLoss:
    """The loss of one sample, split into the fields that it reads and their use."""

    def __init__(self, policy: Policy, config: Config, batch: Batch) -> None:
        def differentiate(sample: Batch, heads: PyTree) -> PyTree:
            return jax.grad(compute_head_loss, 2, has_aux=True)(policy, config, heads, sample)

        sample = get_row_shapes(batch, 1)
        self.heads = get_head_shapes(policy, 1)
        self.select_fields, self.differentiate = split_function(
            differentiate, sample, self.heads, hoist=False
        )
        self.fields = jax.eval_shape(self.select_fields, sample)
        self.report = jax.eval_shape(self.differentiate, self.fields, self.heads)[1]
        self.metric_count = len(jax.tree.leaves(self.report))

    def select_all_fields(self, batch: Batch) -> list[jax.Array]:
        """Return the arrays [B, 1, ...] that the loss reads of `batch` [B]."""
        return jax.vmap(self.select_fields)(jax.tree.map(lambda x: x[:, None], batch))
