"""gymnax environments, their wrappers, and users' objects in the same style."""

import inspect
from collections.abc import Mapping

import gymnax
import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment

from purejaxppo.envs.adapting import list_layers
from purejaxppo.envs.base import Env, EnvParams, Renderer, Step, use_highest_precision
from purejaxppo.envs.spaces import Space
from purejaxppo.support.trees import PyTree
from purejaxppo.xla.prng import to_fast_key

LIMIT_IS_END = {"DiscountingChain", "BernoulliBandit", "GaussianBandit", "MetaMaze", "PointRobot"}
# These leave the bounds that they declare for their observations.
WRONG_BOUNDS = {"MemoryChain", "MetaMaze", "GaussianBandit"}
# The attributes of `Env` that a user's class may declare.
DECLARED_ATTRIBUTES = (
    *("is_turn_based", "privileged_inputs", "limit_is_end", "log_info"),
    *("costly_reset", "pool_share", "param_aliases"),
)
_END_INFO = {"terminated", "truncated", "final_observation"}


def names() -> list[str]:
    return list(gymnax.registered_envs)


def make(name: str) -> Env:
    return GymnaxEnv(*gymnax.make(name))


def adapt(env: Environment) -> Env:
    params = getattr(env, "default_params", None)
    if inspect.ismethod(params):
        raise TypeError(f"{type(env).__name__}.default_params is a method; make it a @property")
    return GymnaxEnv(env, params)


class GymnaxEnv(Env):
    def __init__(self, env: Environment, default_params: EnvParams) -> None:
        self.env = env
        self.name = str(getattr(env, "name", type(env).__name__))
        self.default_params = default_params
        # A wrapper or an override of `step` would be skipped by calling `step_env` and `reset_env`.
        self.resets_itself = not all(
            inspect.getattr_static(env, method, None) is vars(Environment)[method]
            for method in ("step", "reset")
        )
        # gymnax's own code is known to work with the faster keys.
        is_built_in = not self.resets_itself and type(env).__module__.startswith("gymnax.")
        self._convert_key = to_fast_key if is_built_in else lambda key: key
        bases = type(list_layers(env, "_env")[-1]).__mro__
        built_ins = {base.__name__ for base in bases if base.__module__.startswith("gymnax.")}
        self.limit_is_end = bool(built_ins & LIMIT_IS_END)
        self.has_wrong_bounds = bool(built_ins & WRONG_BOUNDS)
        for name in DECLARED_ATTRIBUTES:
            value = getattr(env, name, None)
            if name == "is_turn_based" and callable(value):
                raise TypeError(f"{self.name}.{name} is a method; set {name} = True in the class")
            if value is not None and not callable(value):
                setattr(self, name, value)

    def reset(self, key: jax.Array, params: EnvParams) -> tuple[PyTree, PyTree]:
        reset = self.env.reset if self.resets_itself else self.env.reset_env
        start = reset(self._convert_key(key), params)
        if not isinstance(start, tuple) or len(start) != 2:
            raise TypeError(f"{self.name}: reset must return (obs, state)")
        return start

    def step(self, key: jax.Array, state: PyTree, action: jax.Array, params: EnvParams) -> Step:
        if self.resets_itself:
            return self._parse_step(self.env.step(key, state, action, params))
        outcome = self.env.step_env(self._convert_key(key), state, action, params)
        if len(outcome) != 5:
            raise TypeError(
                f"{self.name}: step_env returned {len(outcome)} values; "
                "it must return (obs, state, reward, terminated, info)"
            )
        obs, state, reward, terminated, info = outcome
        end_flags = {"terminated": terminated, "truncated": self.env.is_truncated(state, params)}
        return Step(obs, state, reward, **end_flags, info={**(info or {}), **end_flags})

    def _parse_step(self, outcome: tuple[PyTree, ...]) -> Step:
        if len(outcome) not in (5, 6) or not isinstance(outcome[-1], Mapping):
            raise TypeError(
                f"{self.name}: step must return (obs, state, reward, terminated, truncated, info), "
                f"with info a dict; it returned {len(outcome)} values"
            )
        obs, state, reward, *flags, info = outcome
        if len(flags) == 1:
            flags = [flags[0], jnp.zeros((), bool)]
            if info.keys() >= _END_INFO:
                flags = [info["terminated"], info["truncated"]]
        final_obs = info.get("final_observation", obs)
        return Step(final_obs, state, reward, flags[0], flags[1], dict(info), restart_obs=obs)

    def check_time_limit(self, params: EnvParams, action: jax.Array) -> None:
        if not self.resets_itself:
            return

        def take_first_step(key: jax.Array) -> tuple[PyTree, ...]:
            return self.env.step(key, self.reset(key, params)[1], action, params)

        with use_highest_precision():  # as in training, which then reuses the cached traces
            outcome = jax.eval_shape(take_first_step, jax.random.key(0))
        self._parse_step(outcome)
        if len(outcome) == 5 and not outcome[-1].keys() >= _END_INFO:
            problem = "returns five values, which cannot distinguish truncation from termination"
        elif "final_observation" not in outcome[-1]:
            problem = "does not give the last observation of an episode"
        else:
            return
        raise ValueError(
            f"{self.name}: step {problem}. Return (obs, state, reward, terminated, truncated, "
            "info) with info['final_observation'], or subclass gymnax's Environment, or set "
            "bootstrap_truncation=False to treat every end as a termination"
        )

    def action_space(self, params: EnvParams) -> Space:
        return _get_space(self.env.action_space, params)

    def observation_space(self, params: EnvParams) -> Space | None:
        try:
            return _get_space(getattr(self.env, "observation_space", None), params)
        except NotImplementedError:
            return None

    def get_renderer(self) -> Renderer | None:
        from purejaxppo.envs.gymnax_rendering import find_renderer  # needs the "plot" extra

        return find_renderer(self.env, self.name)


def _get_space(attribute: Space, params: EnvParams) -> Space:
    """gymnax has a method that returns the space; in Gymnasium's style it is the space itself."""
    if not callable(attribute):
        return attribute
    # Bounds built with jnp stay concrete inside jit, so that they can be validated.
    with jax.ensure_compile_time_eval():
        return attribute(params)
