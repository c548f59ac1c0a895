"""The PPO objective (Schulman et al., 2017), term by term. B is the minibatch size."""

from typing import Protocol

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from purejaxppo.maths.distributions import Distribution
from purejaxppo.maths.value_heads import HLGauss, get_value_head
from purejaxppo.support.trees import PyTree, Struct


class LossConfig(Protocol):
    """A `Config`, of which the loss reads float fields such as `clip_eps`."""

    def __getattribute__(self, name: str, /) -> PyTree: ...


class Outputs(Struct):
    """The outputs of the networks being trained, for a minibatch."""

    distribution: Distribution
    log_prob: jax.Array  # [B], of the actions in the batch
    value: jax.Array  # [B], in scaled reward units
    critic_head: jax.Array | None = None  # [B, num_outputs]; None with value_head="scalar"
    features: dict[str, jax.Array] | None = None  # [B, F] by role: what each head reads
    intermediates: dict[str, dict[str, PyTree]] | None = None  # by role: what its module sows
    policy: PyTree = None  # with the parameters that are being differentiated

    @property
    def params(self) -> PyTree:
        return self.policy.params


class Batch(Struct):
    """Samples from a rollout, with the outputs of the policy that collected them."""

    obs: PyTree  # [B, ...], raw
    action: jax.Array  # [B, ...], as sampled: not clipped, squashed or mapped to the bounds
    distribution: Distribution
    log_prob: jax.Array  # [B]
    value: jax.Array  # [B]
    advantage: jax.Array  # [B]
    target: jax.Array  # [B]
    reference: Distribution | None = None  # the reference policy's
    # As in `Transitions`, and only for a custom loss.
    next_obs: PyTree = None
    reward: jax.Array | None = None
    terminated: jax.Array | None = None
    truncated: jax.Array | None = None
    # [B], with mean 1 over the rollout; 0 where the policy did not act. None if it always does.
    weight: jax.Array | None = None


@jax.custom_jvp
def _scale_gradient(x: jax.Array, factor: jax.Array) -> jax.Array:
    return x


_scale_gradient.defjvps(lambda tangent, _, x, factor: tangent * factor, None)


def weight_gradients(outputs: Outputs, weight: jax.Array) -> Outputs:
    """Multiply each sample's gradient by its `weight` [B], so that a loss need not know of it."""

    def weight_leaf(x: jax.Array) -> jax.Array:
        if jnp.shape(x)[:1] != weight.shape or not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        return _scale_gradient(x, jax.lax.broadcast_in_dim(weight, x.shape, [0]).astype(x.dtype))

    return jax.tree.map(weight_leaf, outputs.replace(policy=None)).replace(policy=outputs.policy)


def compute_surrogate(
    ratio: jax.Array, advantage: jax.Array, clip_eps: ArrayLike | None
) -> jax.Array:
    """The policy's objective for each sample, clipped unless `clip_eps` is None."""
    chex.assert_equal_shape([ratio, advantage])
    if clip_eps is None:
        return ratio * advantage
    unclipped = ratio * advantage
    clipped = jnp.clip(ratio, 1 - clip_eps, 1 + clip_eps) * advantage
    # Where the clipped term is the smaller it is constant, so it needs no backward pass.
    return jnp.where(clipped < unclipped, jax.lax.stop_gradient(clipped), unclipped)


def compute_value_error(value: jax.Array, batch: Batch, vf_clip: ArrayLike | None) -> jax.Array:
    """The squared error of each value; with `vf_clip`, the larger of clipped and unclipped."""
    chex.assert_equal_shape([value, batch.target])
    error = jnp.square(value - batch.target)
    if vf_clip is None:
        return error
    clipped = batch.value + jnp.clip(value - batch.value, -1 * vf_clip, vf_clip)
    return jnp.maximum(error, jnp.square(clipped - batch.target))


def compute_value_loss(outputs: Outputs, batch: Batch, config: LossConfig) -> jax.Array:
    """The critic's loss for each sample: the squared error, or that of `config.value_head`."""
    value_head = get_value_head(config.value_head)
    is_critic_elsewhere = outputs.features is not None and "critic" not in outputs.features
    if value_head is None or is_critic_elsewhere:  # with split="networks", this term is constant
        return compute_value_error(outputs.value, batch, config.vf_clip)
    assert outputs.critic_head is not None
    return value_head.compute_loss(outputs.critic_head, batch.target)


def ppo_loss(
    outputs: Outputs, batch: Batch, config: LossConfig
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Compute the default loss: clipped surrogate, value error, entropy and KL penalties.

    Args:
        outputs: The current networks' outputs [B].
        batch: The minibatch [B].
        config: The update's `Config`, with its schedules applied.

    Returns:
        The scalar to minimise, and what to report: the enabled KL terms and HL-Gauss's clipping.
    """
    ratio = jnp.exp(outputs.log_prob - batch.log_prob)
    loss = (
        -compute_surrogate(ratio, batch.advantage, config.clip_eps)
        + config.vf_coef * compute_value_loss(outputs, batch, config)
        - config.ent_coef * outputs.distribution.entropy()
    ).mean()
    extras = {}
    if config.kl_coef is not None:
        extras["kl"] = batch.distribution.kl(outputs.distribution).mean()
        loss += config.kl_coef * extras["kl"]
    if batch.reference is not None:
        extras["reference_kl"] = outputs.distribution.kl(batch.reference).mean()
        loss += config.reference_kl_coef * extras["reference_kl"]
    if isinstance(value_head := get_value_head(config.value_head), HLGauss):
        is_clipped = (batch.target < value_head.low) | (batch.target > value_head.high)
        extras["clipped_targets"] = is_clipped.mean()
    return loss, extras


def compute_diagnostics(outputs: Outputs, batch: Batch, config: LossConfig) -> dict[str, jax.Array]:
    """The standard metrics for each sample [B], whatever loss is being minimised."""
    log_ratio = outputs.log_prob - batch.log_prob
    ratio = jnp.exp(log_ratio)
    clip_eps = jnp.inf if config.clip_eps is None else config.clip_eps
    return {
        "policy_loss": -compute_surrogate(ratio, batch.advantage, config.clip_eps),
        "value_loss": compute_value_loss(outputs, batch, config),
        "entropy": outputs.distribution.entropy(),
        "approx_kl": ratio - 1 - log_ratio,
        "clip_fraction": (jnp.abs(ratio - 1) > clip_eps).astype(jnp.float32),
    }
