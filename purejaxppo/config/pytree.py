"""`Config`: everything that defines a run, as one frozen pytree."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Annotated, Literal, Protocol, Self

import jax
import numpy as np

from purejaxppo import envs
from purejaxppo.config import limits
from purejaxppo.config.checks import (
    Check,
    FieldType,
    FieldValue,
    check_function,
    check_integer,
    check_mapping,
    is_tracer,
)
from purejaxppo.config.fields import NonNegative, Settings
from purejaxppo.config.hints import describe_unknown_field
from purejaxppo.maths.losses import ppo_loss
from purejaxppo.policy import Policy
from purejaxppo.support.names import describe_unknown_name
from purejaxppo.support.trees import ByValueOrIdentity, PyTree

type Hook = Callable[..., PyTree]  # each field's check states the signature
type _Structure = tuple[tuple[str, ...], tuple[tuple[str, FieldValue], ...]]


class RewardModel(Protocol):
    """Computes the rewards that PPO learns from; see docs/rewards.md."""

    def init(self, rng: jax.Array, sample: PyTree, /) -> PyTree: ...

    def update(self, state: PyTree, transitions: PyTree, rng: jax.Array, /) -> PyTree: ...


def _check_env_params(name: str, value: FieldValue) -> PyTree:
    if isinstance(value, str | list | numbers.Number):
        raise TypeError(f"{name} must be the environment's params or a dict, not {value!r}")
    if not isinstance(value, Mapping):
        return value
    if isinstance(limit := value.get("max_steps_in_episode", 1), int | float | None):
        check_integer(f"{name}['max_steps_in_episode']", limit)
    return {key: np.asarray(v) if isinstance(v, list) else v for key, v in value.items()} or None


def _check_reward_model(name: str, value: object) -> object:
    if isinstance(value, type) or not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(
            f"{name} must be an object with init(rng, sample) and "
            f"update(state, transitions, rng), not {value!r}"
        )
    return value


def _check_policy(name: str, value: object) -> Policy:
    if not isinstance(value, Policy):
        actual = type(value).__name__
        raise TypeError(f"{name} must be a Policy such as result.policy, not {actual}")
    if value.batch_shape:
        raise ValueError(f"{name} is a batch of {value.batch_shape} policies; index or vmap it")
    return value


_check_schedules = partial(
    check_mapping,
    check_item=partial(check_function, signature="from progress (0 to 1) to a factor"),
    example="{'ent_coef': lambda p: 1 - p}",
)
_check_log_info = partial(
    check_mapping,
    check_item=FieldType(("final", "sum", "mean")).check,
    example="{'success': 'final'}",
)
_check_loss = partial(check_function, signature="(outputs, batch, config) -> (loss, extras)")
_check_optimizer = partial(check_function, signature="from a learning rate, like optax.adamw")
_check_randomize = partial(check_function, signature="(rng, env_params) -> env_params")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Config(Settings):
    """The settings of a run; docs/config.md describes each field.

    Floats, `env_params`, policies and the arrays inside hooks are leaves: they can be vmapped,
    and a new value does not recompile. Everything else is static.

    Raises:
        TypeError: If a field is unknown or its value has the wrong type.
        ValueError: If a value is out of range or conflicts with another field.
    """

    env: Annotated[FieldValue, lambda _, env: envs.check_reference(env)] = dataclasses.field(
        kw_only=False
    )
    env_params: Annotated[PyTree, _check_env_params] = None
    schedules: Annotated[Mapping[str, Hook], _check_schedules] | None = None
    loss: Annotated[Hook, _check_loss] = ppo_loss
    log_info: Annotated[Mapping[str, str], _check_log_info] | None = None
    optimizer: Annotated[Hook, _check_optimizer] | None = None
    reward_model: Annotated[RewardModel, _check_reward_model] | None = None
    randomize: Annotated[Hook, _check_randomize] | None = None
    initial_policy: Annotated[Policy, _check_policy] | None = None
    initial_layers: Literal["all", "matching"] = "all"
    reference_policy: Annotated[Policy, _check_policy] | None = None
    reference_kl_coef: NonNegative | None = None

    def __new__(cls, *_: object, **fields: FieldValue) -> Self:
        _check_names(fields)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        vars(self).update({name: CHECKS[name](name, value) for name, value in vars(self).items()})
        _check_field_combinations(self)

    def replace(self, **changes: FieldValue) -> "Config":
        """Copy this config with some fields changed.

        Args:
            **changes: New values by field name. A float field may be given a scalar tracer.

        Returns:
            The new config.

        Raises:
            TypeError, ValueError: As the constructor does.
        """
        _check_names(changes)
        checked = {name: CHECKS[name](name, value) for name, value in changes.items()}
        config = replace_unchecked(self, **checked)
        _check_field_combinations(config)
        return config

    def __eq__(self, other: object) -> bool:
        structure: object  # its stub lacks ==
        leaves, structure = jax.tree.flatten(self)
        other_leaves, other_structure = jax.tree.flatten(other)
        return structure == other_structure and all(map(_are_leaves_equal, leaves, other_leaves))

    def __hash__(self) -> int:
        return hash(jax.tree.structure(self))

    def __reduce__(self) -> tuple[object, ...]:
        return _unflatten, _flatten(self)[::-1]

    def __repr__(self) -> str:
        """Show the fields that differ from their defaults."""
        arguments = []
        for field in _FIELDS:
            value = getattr(self, field.name)
            if isinstance(value, MappingProxyType):
                value = dict(value)
            is_scalar = getattr(value, "shape", None) == () and not is_tracer(value)
            if field.name in FLOAT_FIELDS and is_scalar:
                value = float(str(np.asarray(value)))  # 0.99, not the float32 0.9900000095
            if repr(value) != repr(field.default):
                arguments.append(f"{field.name}={value!r}")
        return f"Config({', '.join(arguments)})"


_FIELDS = sorted(dataclasses.fields(Config), key=lambda field: field.name != "env")
_TYPES = {field.name: FieldType.from_annotation(field.type) for field in _FIELDS}
CHECKS: dict[str, Check] = {name: field_type.check for name, field_type in _TYPES.items()}
FLOAT_FIELDS = tuple(name for name in _TYPES if _TYPES[name].value_type is float)
_ALWAYS_TRACED = tuple(name for name in _TYPES if _TYPES[name].value_type in (float, Policy))
_TRACED_IF_DATA = tuple(
    name for name in _TYPES if _TYPES[name].value_type in (PyTree, Hook, RewardModel)
)


def require_config(config: object) -> None:
    """Raise `TypeError` unless `config` is a `Config`."""
    if not isinstance(config, Config):
        actual = "a JAX array" if isinstance(config, jax.Array) else type(config).__name__
        raise TypeError(f"config must be a Config, not {actual}")


def replace_unchecked(config: Config, **changes: FieldValue) -> Config:
    """Like `Config.replace` without its checks, for values that the library has computed."""
    return _create_unchecked(vars(config) | changes)


def list_coupling_fields(config: Config) -> list[str]:
    """Name the settings that couple the actor's gradient steps to the critic's."""
    is_set = {
        "critic='shared'": config.critic == "shared",
        "grad_norm_scope='global'": config.grad_norm_scope == "global"
        and config.max_grad_norm is not None,
        "kl_stop": config.kl_stop is not None,
        "loss": config.loss is not ppo_loss,
        "optimizer": config.optimizer is not None,
    }
    return [name for name in is_set if is_set[name]]


def _check_names(fields: Iterable[str]) -> None:
    for name in fields:
        if name not in CHECKS:
            raise TypeError(describe_unknown_field("Config field", name, CHECKS))


def _check_field_combinations(config: Config) -> None:
    _check_split(config)
    limits.check_run_size(config)
    _check_sizes(config)
    for name in config.schedules or ():
        if name not in FLOAT_FIELDS:
            raise ValueError(describe_unknown_name("float field in schedules", name, FLOAT_FIELDS))
        if name == "log_std_init":
            raise ValueError("log_std_init is used only at the start, so it cannot be scheduled")
        if getattr(config, name) is None:
            raise ValueError(f"schedules multiplies {name}, which is None; give {name} a value")
    if (config.reference_policy is None) != (config.reference_kl_coef is None):
        raise ValueError("reference_policy and reference_kl_coef go together: set both or neither")
    if config.critic == "shared" and config.critic_inputs not in (None, config.actor_inputs):
        raise ValueError(
            "critic='shared' has the actor's inputs; omit critic_inputs or use a separate critic"
        )
    if config.critic == "shared" and config.centralized_critic:
        raise ValueError(
            "critic='shared' has the actor's inputs, so centralized_critic needs a separate critic"
        )
    if config.value_head != "scalar" and config.vf_clip is not None:
        raise ValueError(
            f"vf_clip clips the squared error, which value_head={config.value_head!r} replaces by "
            "its own loss; set vf_clip=None"
        )
    if config.value_head == "hl_gauss" and not config.normalize_reward:
        raise ValueError(
            "value_head='hl_gauss' has a range for normalised rewards; with "
            "normalize_reward=False, give the range of the returns as HLGauss(low, high)"
        )


def _check_split(config: Config) -> None:
    if config.split == "networks" and config.num_devices > 2:
        raise ValueError(
            f"split='networks' gives one device to the actor and one to the critic, so it cannot "
            f"use num_devices={config.num_devices}; use 2, or split='envs'"
        )
    if config.split == "networks" and list_coupling_fields(config):
        raise ValueError(
            f"split='networks' trains the actor apart from the critic, but "
            f"{list_coupling_fields(config)[0]} ties them together; use split='envs'"
        )


def _check_sizes(config: Config) -> None:
    shard_count = config.env_shares
    rollout = f"num_envs={config.num_envs} x num_steps={config.num_steps}"
    if config.num_updates < 1:
        raise ValueError(
            f"total_timesteps={config.total_timesteps} is less than one rollout of "
            f"{config.rollout_size} steps ({rollout}); raise it or shrink the rollout"
        )
    if config.num_evals > config.num_updates:
        raise ValueError(
            f"num_evals={config.num_evals} is more than the run's {config.num_updates} updates; "
            "lower it or raise total_timesteps"
        )
    if config.num_envs % shard_count:
        raise ValueError(
            f"num_envs={config.num_envs} does not divide over num_devices={shard_count}; "
            f"make num_envs a multiple of {shard_count}"
        )
    if config.memory is None:
        count, unit = config.rollout_size // shard_count, f"samples ({rollout})"
    else:
        count, unit = config.num_envs // shard_count, "environments (memory keeps each whole)"
    if count % config.num_minibatches:
        divisors = (n for n in range(1, min(count, 4096) + 1) if count % n == 0)
        nearest = min(divisors, key=lambda n: abs(n - config.num_minibatches))
        per_device = f" on each of num_devices={shard_count}" if shard_count > 1 else ""
        raise ValueError(
            f"{count} {unit}{per_device} do not divide into "
            f"num_minibatches={config.num_minibatches}; use a divisor of {count}, such as {nearest}"
        )


def _create_unchecked(fields: dict[str, FieldValue]) -> Config:
    config = object.__new__(Config)
    vars(config).update(fields)
    return config


def _are_leaves_equal(a: PyTree, b: PyTree) -> bool:
    """Compare in JAX's dtypes, so that a result's config equals the one that was passed."""
    a, b = (x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in map(np.asarray, (a, b)))
    return np.array_equal(a, b)


def _is_data(value: object) -> bool:
    """Whether `value` is a pytree container with nothing but arrays and numbers inside."""
    leaves = jax.tree.leaves(value)
    return not any(leaf is value or callable(leaf) or isinstance(leaf, str) for leaf in leaves)


def _flatten(config: Config) -> tuple[list[FieldValue], _Structure]:
    fields = vars(config)
    traced = (*_ALWAYS_TRACED, *(name for name in _TRACED_IF_DATA if _is_data(fields[name])))
    static = tuple((name, _freeze(fields[name])) for name in CHECKS if name not in traced)
    return [fields[name] for name in traced], (traced, static)


def _flatten_with_keys(config: Config) -> tuple[list[FieldValue], _Structure]:
    children, (traced, static) = _flatten(config)
    return list(zip(map(jax.tree_util.GetAttrKey, traced), children, strict=True)), (traced, static)


def _unflatten(structure: _Structure, children: Iterable[FieldValue]) -> Config:
    traced, static = structure
    fields = {name: _thaw(value) for name, value in static}
    return _create_unchecked(fields | dict(zip(traced, children, strict=True)))


def _freeze(value: FieldValue) -> FieldValue:
    if isinstance(value, int | str | None):
        return value
    if isinstance(value, MappingProxyType):
        return tuple((key, _freeze(item)) for key, item in value.items())
    return ByValueOrIdentity(value)


def _thaw(value: FieldValue) -> FieldValue:
    if isinstance(value, tuple):
        return MappingProxyType({key: _thaw(item) for key, item in value})
    return value.value if isinstance(value, ByValueOrIdentity) else value


jax.tree_util.register_pytree_with_keys(Config, _flatten_with_keys, _unflatten, _flatten)
