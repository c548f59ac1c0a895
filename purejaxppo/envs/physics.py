"""Brax and MuJoCo Playground, whose environments have one interface, and their randomisers."""

import abc
import dataclasses
import functools
import importlib.metadata
import math
import operator
from collections.abc import Callable, Mapping
from types import MappingProxyType

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs import Env as SuiteEnv
from brax.envs import State
from brax.envs.wrappers import training

from purejaxppo import envs
from purejaxppo.envs import adapting
from purejaxppo.envs.adapting import Limit, Timed, raw_key
from purejaxppo.envs.base import Env, Step, use_highest_precision
from purejaxppo.envs.spaces import Box
from purejaxppo.support.names import describe_unknown_name
from purejaxppo.support.trees import PyTree, flatten_with_names, is_traced, select_tree

# A diverging simulation passes through huge finite values, which would corrupt the normalisers.
MAX_VELOCITY = 1e4
MAX_VALUE = 1e10
# Tasks that pass a_min or a_max to jnp.clip, and the release of their package that does so.
INCOMPATIBLE_TASKS = {
    "brax/swimmer": "0.14.2",
    "playground/LeapCubeReorient": "0.2.0",
    "playground/PandaRobotiqPushCube": "0.2.0",
}

type Model = PyTree
"""Brax's `System` or MJX's `Model`."""
type Randomizer = Callable[[Model, jax.Array], tuple[Model, Model]]
"""The suites' form: from a model and keys [N] to a batch of N models and its `in_axes`."""


class PhysicsParams(Limit):
    model: dict[str, jax.Array]  # values that replace the model's, by names like "opt.gravity"


class PhysicsEnv(Env):
    costly_reset = True
    pool_share = 1  # a reset costs about a step, so few large draws beat many small ones
    log_info = MappingProxyType({"broken_physics": "sum"})

    model_attribute: str  # of the suite's environment
    training_wrappers: tuple[type, ...] = (
        *(training.AutoResetWrapper, training.EpisodeWrapper),
        *(training.EvalWrapper, training.VmapWrapper),
    )
    randomization_wrapper: type = training.DomainRandomizationVmapWrapper

    def __init__(self, env: SuiteEnv, name: str, episode_length: int, action_repeat: int) -> None:
        for layer in adapting.list_layers(env, "env"):
            if isinstance(layer, self.randomization_wrapper | PhysicsEnv.randomization_wrapper):
                raise TypeError(
                    f"{type(layer).__name__} holds a fixed batch of models; pass the environment "
                    "without it, and randomize=purejaxppo.envs.physics.DomainRandomizer(env, f)"
                )
        self.name = name
        self.env, wrappers = adapting.unwrap_env(env, "env", self.training_wrappers)
        for wrapper in wrappers:
            if isinstance(wrapper, training.EpisodeWrapper):
                episode_length, action_repeat = wrapper.episode_length, wrapper.action_repeat
        self.action_repeat = action_repeat
        self.default_params = PhysicsParams(math.ceil(episode_length / action_repeat), model={})
        # Jitted so that each is traced once, and works on its own copy of the dicts it mutates.
        self._reset = jax.jit(functools.partial(self._call_with_model, self.env.reset))
        self._step = jax.jit(functools.partial(self._call_with_model, self.env.step))

    @abc.abstractmethod
    def get_velocities(self, state: State) -> PyTree: ...

    def get_default_randomizer(self) -> Randomizer | None:
        return None

    def get_model(self, changes: Mapping[str, jax.Array] = MappingProxyType({})) -> Model:
        """The suite's model, with these arrays replaced."""
        with adapting.PATCH_LOCK:
            model = getattr(self.env.unwrapped, self.model_attribute)
        arrays, changed = _flatten_model(model), {}
        for name, value in changes.items():
            if name not in arrays:
                raise ValueError(
                    describe_unknown_name(f"array in the model of {self.name}", name, arrays)
                )
            old = jnp.asarray(arrays[name])
            changed[name] = jnp.asarray(value, old.dtype)
            if changed[name].shape != old.shape:
                raise ValueError(
                    f"{name} has shape {old.shape} in the model of {self.name}, "
                    f"but env_params gives {changed[name].shape}"
                )
        # Not `tree_replace`, which cannot index a tuple, as in Brax's "dof.limit.0".
        leaves = [changed.get(name, array) for name, array in arrays.items()]
        return jax.tree.unflatten(jax.tree.structure(model), leaves)

    @functools.cached_property
    def privileged_inputs(self) -> tuple[str, ...]:  # type: ignore[override]
        with use_highest_precision():  # as in training, which then reuses the cached trace
            obs, _ = jax.eval_shape(lambda: self.reset(jax.random.key(0), self.default_params))
        keys = obs if isinstance(obs, Mapping) else ()
        return tuple(key for key in keys if key.startswith("privileged"))

    def action_space(self, params: PhysicsParams) -> Box:
        return Box(-1.0, 1.0, (self.env.action_size,))

    def reset(self, key: jax.Array, params: PhysicsParams) -> tuple[PyTree, Timed]:
        state = self._reset(params.model, raw_key(key))
        if any(x.weak_type and x.dtype.kind == "i" for x in jax.tree.leaves(state)):
            # A Python 0 may become a float in `step`; a scan of no steps gives it that type now.
            state = self._repeat_action(state, jnp.zeros(self.env.action_size), params, 0)[0]
        # An invalid initial state is detected by its first step.
        obs = jax.tree.map(lambda x: jnp.where(_is_below(x, MAX_VALUE), x, 0), state.obs)
        return obs, Timed(state.replace(obs=obs), jnp.int32(0))

    def step(self, key: jax.Array, state: Timed, action: jax.Array, params: PhysicsParams) -> Step:
        repeat = self.action_repeat
        stepped, (rewards, dones) = self._repeat_action(state.inner, action, params, repeat)
        reward, time = rewards.sum(), state.time + 1
        is_valid = _is_below((stepped.obs, reward), MAX_VALUE)
        is_valid &= _is_below(self.get_velocities(stepped), MAX_VELOCITY)
        # The simulator's failure is no outcome of the task, so it truncates the episode.
        metrics = jax.tree.map(lambda x: jnp.where(is_valid, x, 0), stepped.metrics)
        return Step(
            obs=select_tree(is_valid, stepped.obs, state.inner.obs),
            state=Timed(stepped, time),
            reward=jnp.where(is_valid, reward, 0.0),
            terminated=is_valid & dones.any(),
            truncated=~is_valid | (time >= params.max_steps_in_episode),
            info={**metrics, "broken_physics": ~is_valid},
        )

    def _repeat_action(
        self, state: State, action: jax.Array, params: PhysicsParams, count: int
    ) -> tuple[State, PyTree]:
        def take_step(state: State, _: None) -> tuple[State, PyTree]:
            state = self._step(params.model, state, action)
            return state, (state.reward, state.done)

        return jax.lax.scan(take_step, state, length=count, unroll=count == 1)

    def _call_with_model(
        self, method: Callable[..., State], changes: dict[str, jax.Array], *args: PyTree
    ) -> State:
        with adapting.PATCH_LOCK:
            if not changes:
                return method(*args)
            model = self.get_model(changes)
            with adapting.patch_attribute(self.env.unwrapped, self.model_attribute, model):
                return method(*args)


@dataclasses.dataclass(frozen=True)
class DomainRandomizer:
    """A `Config.randomize` that samples each episode's model with a suite's randomiser.

    Args:
        env: The config's `env`: a Brax or Playground name or object.
        function: `(model, keys) -> (models, in_axes)`; None uses Playground's for that task.

    Raises:
        TypeError: If `env` belongs to another suite.
        ValueError: If `function` is None and the task has no randomiser.
    """

    env: object
    function: Randomizer | None = None

    def __post_init__(self) -> None:
        self._resolve()

    @property
    def is_from_suite(self) -> bool:
        """Whether `function` is one of Playground's."""
        return getattr(self._resolve()[1], "__module__", "").startswith("mujoco_playground.")

    def __call__(self, rng: jax.Array, params: PhysicsParams) -> PhysicsParams:
        env, function = self._resolve()
        model = env.get_model(params.model)
        models, in_axes = function(model, raw_key(rng)[None])
        if jax.tree.structure(models) != jax.tree.structure(model):  # type: ignore[operator]
            raise ValueError(
                f"the randomiser changes a static field of the model of {env.name}, such as a "
                "size or a solver option; only its JAX arrays can differ between episodes"
            )
        originals, axes = _flatten_model(model), _flatten_model(in_axes)
        # An array that `in_axes` does not map may still be replaced, for all episodes alike.
        sampled = {
            name: jnp.squeeze(array, axes[name]) if name in axes else array
            for name, array in _flatten_model(models).items()
            if name in axes or not _is_same_array(array, originals[name])
        }
        return params.replace(model=params.model | sampled)

    def _resolve(self) -> tuple[PhysicsEnv, Randomizer]:
        env = envs.resolve(self.env)
        if not isinstance(env, PhysicsEnv):
            raise TypeError(f"DomainRandomizer is for Brax and Playground, not {env.name}")
        function = self.function or env.get_default_randomizer()
        if function is None:
            raise ValueError(
                f"{env.name} has no randomiser of its own; pass a function "
                "(model, keys) -> (models, in_axes) as the second argument"
            )
        return env, function


def describe_incompatibility(name: str) -> str | None:
    """Return the reason why the task `name` cannot run with its installed package, or None."""
    package = name.partition("/")[0]
    version = INCOMPATIBLE_TASKS.get(name)
    if version is None or version != importlib.metadata.version(package):
        return None
    return (
        f"{name} cannot run: {package} {version} calls jnp.clip with a_min or a_max, which JAX "
        "has removed; it needs a release of that package without them"
    )


def _is_below(tree: PyTree, limit: float) -> jax.Array:
    """Whether every number has a magnitude below `limit`, which NaN has not."""
    checks = ((jnp.abs(leaf) < limit).all() for leaf in jax.tree.leaves(tree))
    return functools.reduce(operator.and_, checks, jnp.bool_(True))


def _is_same_array(first: jax.Array, second: jax.Array) -> bool:
    return first is second or (not is_traced(first, second) and np.array_equal(first, second))


def _flatten_model(model: Model) -> dict[str, PyTree]:
    return {name.replace("/", "."): leaf for name, leaf in flatten_with_names(model).items()}
