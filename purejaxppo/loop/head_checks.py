"""Checks of `Config.distribution` and `Config.value_head`. A wrong shape would broadcast."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config.pytree import Config
from purejaxppo.envs import spaces
from purejaxppo.envs.task import Task
from purejaxppo.networks.heads import is_bounded
from purejaxppo.policy import Policy
from purejaxppo.support.eager_checks import check_if_concrete
from purejaxppo.support.trees import PyTree, create_zeros

BATCH_SIZE = 7  # unlikely to equal the size of another axis
_DISTRIBUTION_METHODS = ("sample_from", "mode", "log_prob", "entropy")


def check_beta_bounds(task: Task, config: Config) -> None:
    """Raise if "beta" would confine an unbounded action, unless `jit` hides the bounds."""

    def check_bounds(bounds: PyTree) -> None:
        low, high = map(np.asarray, bounds)
        if not is_bounded((low, high)).all():  # type: ignore[arg-type]
            raise ValueError(
                f"distribution='beta' needs finite action bounds, but {task.env.name} has "
                f"low={low} and high={high}; use a Gaussian"
            )

    if config.distribution == "beta" and not task.action_spec.choices:
        check_if_concrete(check_bounds, spaces.get_bounds(task.env.action_space(task.params)))


def check_custom_heads(policy: Policy, obs: PyTree, config: Config) -> None:
    """Trace the user's objects, given one observation, and check their results' shapes."""
    if not isinstance(config.distribution, str):
        jax.eval_shape(_check_distribution, policy, obs, config)
    if not isinstance(config.value_head, str):
        jax.eval_shape(_check_value_head, policy)


def _check_distribution(policy: Policy, obs: PyTree, config: Config) -> None:
    action, batch = policy.architecture.action, (BATCH_SIZE,)
    head = create_zeros(policy.params["actor"]["head"]["bias"], BATCH_SIZE)
    distribution = policy.create_distribution(head, create_zeros(obs, BATCH_SIZE))
    name = type(distribution).__name__
    if missing := [x for x in _DISTRIBUTION_METHODS if not hasattr(distribution, x)]:
        raise TypeError(f"the distribution {name} has no method {', '.join(missing)}")
    shapes = [getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(distribution)]
    if any(shape[:1] != batch for shape in shapes):
        raise TypeError(
            f"the distribution {name} must be a pytree, such as a NamedTuple, of arrays with the "
            f"batch axis first, but a batch of {BATCH_SIZE} gave leaves of shapes {shapes}"
        )
    noise = policy.draw_noise(jax.random.key(0), batch)
    if noise.shape[:1] != batch:
        raise ValueError(
            f"distribution.draw_noise must keep the batch axes, but the shape "
            f"{(*batch, *action.head_shape)} gave {noise.shape}"
        )
    sample = distribution.sample_from(noise)
    shape = action.shape if action.choices else (math.prod(action.shape),)
    kind = jnp.integer if action.choices else jnp.floating
    for method, result in {"sample_from": sample, "mode": distribution.mode()}.items():
        _check_shape(f"for the actions {action}, {name}.{method}", result, (*batch, *shape))
        if not jnp.issubdtype(result.dtype, kind):
            raise TypeError(f"{name}.{method} gave {result.dtype}, but the actions are {action}")
    _check_shape(f"{name}.log_prob", distribution.log_prob(sample), batch)
    _check_shape(f"{name}.entropy", distribution.entropy(), batch)
    if hasattr(distribution, "kl"):
        _check_shape(f"{name}.kl", distribution.kl(distribution), batch)
        return
    for field in ("kl_coef", "kl_target", "reference_policy"):
        if getattr(config, field) is not None:
            raise TypeError(f"{field} needs a method kl(other), which {name} does not have")


def _check_value_head(policy: Policy) -> None:
    value_head, batch = policy.architecture.critic_head, (BATCH_SIZE,)
    assert value_head is not None
    head = jnp.zeros((BATCH_SIZE, value_head.num_outputs), jnp.float32)
    _check_shape("value_head.compute_value", value_head.compute_value(head), batch)
    _check_shape("value_head.compute_loss", value_head.compute_loss(head, head[:, 0]), batch)


def _check_shape(label: str, result: PyTree, expected: tuple[int, ...]) -> None:
    if (actual := jax.tree.map(jnp.shape, result)) != expected:
        raise ValueError(
            f"{label} must give shape {expected} for a batch of {BATCH_SIZE}, but gave {actual}"
        )
