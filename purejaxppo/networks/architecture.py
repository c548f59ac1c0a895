"""The static description of a policy's networks."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Literal

from purejaxppo.envs.specs import MASK_KEY, ActionSpec, InputSpec, is_within, keep_trained_encoding
from purejaxppo.maths.value_heads import ValueHead, get_value_head
from purejaxppo.networks.heads import ACTION_HEADS, ActionHead, GaussianHead
from purejaxppo.support.names import describe_unknown_name
from purejaxppo.support.trees import ByValueOrIdentity, PyTree

type Module = Callable[..., object]
"""A Linen module, or a function from `nnx.Rngs` to an NNX module."""
type Role = Literal["actor", "critic"]
ROLES: tuple[Role, Role] = ("actor", "critic")


@dataclasses.dataclass(frozen=True, eq=False)
class Architecture:
    """The environment's specs, and the `Config` fields of the same names."""

    inputs: tuple[InputSpec, ...]
    action: ActionSpec
    actor: str | Module
    critic: str | Module
    actor_inputs: tuple[str, ...] | None
    critic_inputs: tuple[str, ...] | None
    hidden_sizes: tuple[int, ...]
    activation: str
    memory: str | Module | None
    memory_size: int
    squash_actions: bool
    normalize_obs: bool
    normalize_reward: bool
    matmul_dtype: str
    distribution: str | ActionHead = "auto"
    value_head: str | ValueHead = "scalar"

    def __post_init__(self) -> None:
        if self.distribution == "auto":
            vars(self)["distribution"] = "categorical" if self.action.choices else "gaussian"

    @classmethod
    def from_config(
        cls,
        config: PyTree,
        inputs: tuple[InputSpec, ...],
        action: ActionSpec,
        privileged: tuple[str, ...] = (),
    ) -> "Architecture":
        fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(cls)[2:]}
        if privileged and config.actor_inputs is None:
            fields["actor_inputs"] = _select_unprivileged_keys(privileged, inputs)
        if config.initial_policy is not None:
            inputs = keep_trained_encoding(inputs, config.initial_policy.architecture.inputs)
        architecture = cls(inputs, action, **fields)
        architecture._check()
        return architecture

    @property
    def shared(self) -> bool:
        return isinstance(self.critic, str) and self.critic == "shared"

    @property
    def networks(self) -> tuple[Role, ...]:
        """The roles that have a torso and a memory of their own."""
        return ("actor",) if self.shared else ROLES

    @property
    def actor_head(self) -> ActionHead:
        field = self.distribution
        return ACTION_HEADS[field] if isinstance(field, str) else field

    @property
    def critic_head(self) -> ValueHead | None:
        return get_value_head(self.value_head)

    @property
    def has_log_std(self) -> bool:
        return getattr(self.actor_head, "uses_log_std", False)

    @property
    def is_gaussian(self) -> bool:
        return isinstance(self.actor_head, GaussianHead)

    @property
    def mask(self) -> InputSpec | None:
        masks = (spec for spec in self.inputs if spec.name == MASK_KEY)
        return next(masks, None) if self.action.choices else None

    def get_keys(self, role: Role) -> tuple[str, ...] | None:
        """The keys of the observation that a network sees; None is the whole of it."""
        return self.actor_inputs if role == "actor" or self.shared else self.critic_inputs

    def get_input_specs(self, role: Role) -> tuple[InputSpec, ...]:
        keys = self.get_keys(role)
        if keys is None:
            return self.inputs
        return tuple(s for s in self.inputs if any(is_within(s.name, key) for key in keys))

    def _check(self) -> None:
        known = sorted({name for spec in self.inputs for name in (spec.key, spec.name)})
        for role in ROLES:
            for key in self.get_keys(role) or ():
                if known == [""]:
                    raise ValueError(
                        f"{role}_inputs needs a dict observation; this one is an array"
                    )
                if not any(is_within(name, key) for name in known):
                    raise ValueError(
                        describe_unknown_name(f"observation key in {role}_inputs", key, known)
                    )
            if getattr(self, role) == "cnn":
                _check_images(self.get_input_specs(role))
        self._check_distribution()
        if self.mask:
            self._check_mask(self.mask.shape)

    def _check_distribution(self) -> None:
        label, is_discrete = f"distribution={self.distribution!r}", bool(self.action.choices)
        if isinstance(self.distribution, str) and is_discrete != (
            self.distribution == "categorical"
        ):
            kind = "continuous" if is_discrete else "discrete"
            raise ValueError(f"{label} is for {kind} actions; these are {self.action}")
        if self.squash_actions and is_discrete:
            raise ValueError("squash_actions is for continuous actions; these are discrete")
        if self.squash_actions and not self.is_gaussian:
            raise ValueError(f"squash_actions is for the built-in Gaussians, not for {label}")
        if self.mask and not getattr(self.actor_head, "uses_mask", False):
            raise ValueError(
                f"the observation has an {MASK_KEY}, which {label} would ignore; apply "
                "context.mask in its create_distribution, and give it uses_mask = True"
            )
        count = self.actor_head.count_outputs(self.action)
        if not isinstance(count, numbers.Integral) or int(count) < 1:
            raise TypeError(f"count_outputs of {label} must give a positive int, not {count!r}")

    def _check_mask(self, shape: tuple[int, ...]) -> None:
        action = self.action
        valid_shapes = {(sum(action.choices),), (*action.shape, max(action.choices))}
        # One choice's flags may be laid out in any way, such as a board.
        if shape not in valid_shapes and (action.shape or math.prod(shape) != action.choices[0]):
            raise ValueError(
                f"{MASK_KEY} has shape {shape}, but actions with {list(action.choices)} choices "
                f"need shape {' or '.join(map(str, sorted(valid_shapes)))}"
            )

    def _get_hash_key(self) -> tuple[ByValueOrIdentity, ...]:
        return tuple(map(ByValueOrIdentity, vars(self).values()))

    def __hash__(self) -> int:
        return hash(self._get_hash_key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Architecture) and self._get_hash_key() == other._get_hash_key()


def _check_images(inputs: tuple[InputSpec, ...]) -> None:
    for spec in inputs:
        if spec.image_axes is None:
            label = f"observation[{spec.name!r}]" if spec.name else "the observation"
            raise ValueError(
                f"'cnn' cannot tell the channel axis of {label}: its shape {spec.shape} is "
                "ambiguous. Set the environment's attribute channels_first to True for "
                "[..., C, H, W], or to False for [..., H, W, C]"
            )
    if not any(spec.image_axes for spec in inputs):
        raise ValueError(
            "'cnn' needs an image [H, W], [H, W, C] or [C, H, W] of at least 3 x 3, but the "
            f"observation has shapes {[spec.shape for spec in inputs]}; use 'mlp'"
        )


def _select_unprivileged_keys(
    privileged: tuple[str, ...], inputs: tuple[InputSpec, ...]
) -> tuple[str, ...]:
    """Return keys for all other inputs: top-level ones, unless they include a privileged one."""
    visible = [spec for spec in inputs if not any(is_within(spec.name, key) for key in privileged)]
    split = {spec.key for spec in inputs if spec not in visible}
    return tuple(sorted({spec.name if spec.key in split else spec.key for spec in visible}))
