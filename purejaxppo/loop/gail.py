"""Generative adversarial imitation learning (Ho and Ermon, 2016), as a reward model."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from purejaxppo.algorithm.rollout import Transitions
from purejaxppo.config import limits
from purejaxppo.config.pytree import CHECKS
from purejaxppo.envs.spaces import Bounds
from purejaxppo.envs.specs import UINT8_MAX, ActionSpec, InputSpec, get_batch_axes
from purejaxppo.envs.task import Task
from purejaxppo.maths.normalize import Moments
from purejaxppo.networks.dense import Params, apply_dense, apply_mlp, init_dense, init_mlp
from purejaxppo.networks.inputs import concatenate_features, encode_observation
from purejaxppo.support.eager_checks import check_if_concrete
from purejaxppo.support.trees import (
    PyTree,
    Struct,
    flatten_with_names,
    is_traced,
    merge_axes,
    static_field,
)
from purejaxppo.xla.matmul import Matmul


class Discriminator(Struct):
    params: Params
    optimizer_state: PyTree
    stats: dict[str, Moments]  # scale its inputs; fixed at the start


class GAIL(Struct):
    """A reward model that rewards the steps that a discriminator D classifies as an expert's.

    Args:
        demonstrations: Raw observations [M, ...] and actions [M, ...], as from `demonstrate`.
            With None for the actions, only the observations are imitated.
        learning_rate: Of the discriminator's Adam optimiser.
        survival_bias: 1 gives the reward -log(1 - D), which also favours long episodes; -1 gives
            log D, which also favours short ones; values between interpolate.
        hidden_sizes: Layer widths of the discriminator's MLP.
        num_steps: Gradient steps after each rollout.
        batch_size: Expert samples in a gradient step, and as many of the learner's.

    Raises:
        ValueError: If an argument is out of range. Training checks `demonstrations`.
    """

    demonstrations: tuple[PyTree, jax.Array | None]
    learning_rate: float = 1e-3
    survival_bias: float = 1.0
    hidden_sizes: tuple[int, ...] = static_field(default=(64, 64))
    num_steps: int = static_field(default=4)
    batch_size: int = static_field(default=256)

    def __post_init__(self) -> None:
        # JAX also calls this with placeholders for the leaves, so `init` checks the arrays.
        fields = vars(self)
        fields["hidden_sizes"] = CHECKS["hidden_sizes"]("hidden_sizes", self.hidden_sizes)
        fields.update({n: CHECKS["num_steps"](n, fields[n]) for n in ("num_steps", "batch_size")})
        sample_count = self.num_steps * self.batch_size
        limits.check_limit("GAIL's num_steps x batch_size", sample_count, limits.MAX_ROLLOUT_SIZE)
        if isinstance(self.learning_rate, float | str):
            CHECKS["learning_rate"]("learning_rate", self.learning_rate)
        if isinstance(self.survival_bias, float) and not -1 <= self.survival_bias <= 1:
            raise ValueError(f"survival_bias must be between -1 and 1, not {self.survival_bias}")

    def check_demonstrations(self, task: Task) -> None:
        """Raise if a demonstration holds a value that `task` cannot produce or receive.

        The discriminator would identify the expert by that value alone. Under `jit`, only the
        shapes are checked.
        """
        if task.env.is_turn_based:
            raise ValueError(f"GAIL rewards one player, so it cannot train on {task.env.name}")
        obs = task.get_obs_shapes()
        specs, expert = self._get_expert_arrays(task.input_specs(obs), task.action_spec)
        with jax.ensure_compile_time_eval():
            bounds = task.action_bounds()

        def check_arrays(arrays: dict[str, jax.Array]) -> None:
            for spec in specs:
                has_bounds = spec.name == "action" and not is_traced(bounds)
                _check_range(spec, arrays[spec.name], bounds if has_bounds else None)

        check_if_concrete(check_arrays, expert)

    def init(self, rng: jax.Array, sample: Transitions) -> Discriminator:
        specs, expert, learner = self._get_inputs(sample)
        # An expert may hardly vary where the learner does, so both set the scale.
        stats = {
            spec.name: Moments.create_empty(spec.shape) for spec in specs if spec.kind == "number"
        }
        for name, moments in stats.items():
            pooled = moments.add_samples(expert[name], 1).add_samples(learner[name], 1)
            # These never update, so a feature that is constant so far must not be ignored.
            stats[name] = pooled.replace(std=jnp.maximum(pooled.std, jnp.finfo("float32").tiny))
        width = concatenate_features(encode_observation(learner, specs, stats)).shape[1]
        mlp_key, head_key = jax.random.split(rng)
        params = {
            "mlp": init_mlp(mlp_key, width, self.hidden_sizes),
            "head": init_dense(head_key, (width, *self.hidden_sizes)[-1], 1, 0.01),
        }
        return Discriminator(params, optax.adam(self.learning_rate).init(params), stats)

    def update(
        self, state: Discriminator, transitions: Transitions, rng: jax.Array
    ) -> tuple[Discriminator, jax.Array, dict[str, jax.Array]]:
        """Train the discriminator on this rollout, then score the rollout: rewards are [T, N]."""
        specs, expert, learner = self._get_inputs(transitions)
        optimizer, matmul = optax.adam(self.learning_rate), Matmul(custom_backward=True)

        def compute_logits(params: Params, steps: PyTree) -> jax.Array:
            x = apply_mlp(
                params["mlp"],
                concatenate_features(encode_observation(steps, specs, state.stats)),
                "relu",
                matmul,
            )
            return apply_dense(params["head"], x, matmul)[:, 0]

        def compute_loss(params: Params, steps: PyTree) -> tuple[jax.Array, dict[str, jax.Array]]:
            # The expert's half comes first.
            margins = compute_logits(params, steps).reshape(2, -1) * jnp.array([[1], [-1]])
            value = jax.nn.softplus(-margins).mean()
            return value, {"discriminator_loss": value, "discriminator_accuracy": margins > 0}

        def take_step(state: Discriminator, steps: PyTree) -> tuple[Discriminator, PyTree]:
            gradients, extras = jax.grad(compute_loss, has_aux=True)(state.params, steps)
            updates, optimizer_state = optimizer.update(gradients, state.optimizer_state)
            params = optax.apply_updates(state.params, updates)
            return state.replace(params=params, optimizer_state=optimizer_state), extras

        masks = (None, transitions.active)
        halves = map(self._sample_batches, jax.random.split(rng), (expert, learner), masks)
        batches = jax.tree.map(lambda *halves: jnp.concatenate(halves, 1), *halves)
        state, extras = jax.lax.scan(take_step, state, batches)
        logit, weight = compute_logits(state.params, learner), (1 + self.survival_bias) / 2
        rewards = weight * jax.nn.softplus(logit) + (1 - weight) * jax.nn.log_sigmoid(logit)
        return state, rewards.reshape(transitions.done.shape), extras | {"gail_reward": rewards}

    def _sample_batches(self, rng: jax.Array, steps: PyTree, active: jax.Array | None) -> PyTree:
        """Sample the active `steps` [M, ...] with replacement, as [num_steps, batch_size, ...]."""
        count, shape = len(jax.tree.leaves(steps)[0]), (self.num_steps, self.batch_size)
        if active is None:
            indices = jax.random.randint(rng, shape, 0, count)
        else:
            indices = jax.random.choice(rng, count, shape, p=active.ravel().astype(jnp.float32))
        return jax.tree.map(lambda x: jnp.take(x, indices, 0, mode="clip"), steps)

    def _get_inputs(self, rollout: Transitions) -> tuple[tuple[InputSpec, ...], PyTree, PyTree]:
        """Return the discriminator's input specs, and the expert's and the learner's arrays."""
        specs, expert = self._get_expert_arrays(rollout.input_specs, rollout.action_spec)
        learner = flatten_with_names(merge_axes({"obs": rollout.obs, "action": rollout.action}))
        return specs, jax.tree.map(jnp.asarray, expert), {name: learner[name] for name in expert}

    def _get_expert_arrays(
        self, obs_specs: tuple[InputSpec, ...], action_spec: ActionSpec
    ) -> tuple[tuple[InputSpec, ...], dict[str, jax.Array]]:
        """Return the discriminator's input specs, and the demonstrations [M, ...] by name."""
        if not isinstance(self.demonstrations, tuple | list) or len(self.demonstrations) != 2:
            raise TypeError(
                "GAIL's demonstrations must be a pair (observations, actions), as demonstrate "
                f"gives, not {type(self.demonstrations).__name__}"
            )
        obs, action = self.demonstrations
        specs = tuple(
            dataclasses.replace(spec, name=f"obs/{spec.name}" if spec.name else "obs")
            for spec in obs_specs
        )
        if action is not None:
            shape, choices, starts = action_spec.shape, action_spec.choices, action_spec.starts
            kind: Literal["choice", "number"] = "choice" if choices else "number"
            specs += (InputSpec("action", shape, kind, choices, starts),)
        expert = flatten_with_names({"obs": obs, "action": action})
        axes = get_batch_axes(expert, specs, "demonstrations")
        if len(axes) != 1 or not axes[0]:
            raise ValueError(
                f"the demonstrations have leading axes {axes}; they need exactly one, which "
                "lists the steps of all episodes, and at least one step"
            )
        return specs, {spec.name: expert[spec.name] for spec in specs}


def _check_range(spec: InputSpec, array: ArrayLike, bounds: Bounds | None) -> None:
    """Check `array` [..., *spec.shape]. `bounds` are those of a continuous action."""
    is_integer = spec.kind != "number" or spec.uint8_max is not None
    low: np.ndarray | float
    high: np.ndarray | float
    if spec.choices:
        shape = spec.shape if len(spec.choices) > 1 else ()
        low = np.reshape(spec.starts or (0,) * len(spec.choices), shape)
        high = low + np.reshape(spec.choices, shape) - 1
    elif is_integer:
        low, high = 0, 1 if spec.kind == "flag" else UINT8_MAX
    else:
        low, high = (-np.inf, np.inf) if bounds is None else map(np.asarray, bounds)
    with np.errstate(over="ignore"):
        values = np.asarray(array, np.float32)
    # Actions stored as decimal text may round to just outside their bounds.
    is_valid = np.isfinite(values) & np.isclose(values, np.clip(values, low, high), 1e-4, 0)
    if is_integer:
        is_valid &= (values == np.round(values)) & (low <= values) & (values <= high)
    if not is_valid.all():
        index = tuple(map(int, np.unravel_index(is_valid.argmin(), is_valid.shape)))
        low, high = (np.broadcast_to(bound, values.shape)[index] for bound in (low, high))
        raise ValueError(
            f"GAIL's demonstrations[{spec.name!r}] has {values[index]:g} at index {index}, but "
            f"needs {'an integer' if is_integer else 'a finite number'} from {low:g} to {high:g}; "
            "give raw observations, and actions as the environment receives them"
        )
