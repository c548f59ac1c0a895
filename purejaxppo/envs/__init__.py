"""Finds the adapter for an environment's name or object.

Suites are imported only when needed: importing one is slow and starts the JAX backend.
"""

import functools
import importlib
import importlib.util
import sys
from types import ModuleType

import jax

from purejaxppo.envs.adapting import get_packages
from purejaxppo.envs.base import Env, use_highest_precision
from purejaxppo.envs.name_hints import suggest_suite
from purejaxppo.support.names import describe_unknown_name
from purejaxppo.support.trees import ByValueOrIdentity

# Listed here so that a Config can be checked, and tune_cpu still be called, before gymnax loads.
GYMNAX_NAMES = (
    *("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"),
    *(f"{n}-MinAtar" for n in ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")),
    *(f"{n}-bsuite" for n in ("Catch", "DeepSea", "MemoryChain", "UmbrellaChain")),
    *(f"{n}-bsuite" for n in ("DiscountingChain", "MNISTBandit", "SimpleBandit")),
    *(f"{n}-misc" for n in ("FourRooms", "MetaMaze", "PointRobot", "BernoulliBandit", "Snake")),
    *(f"{n}-misc" for n in ("GaussianBandit", "Reacher", "Swimmer", "Pong", "FrozenLake")),
)
# Each optional suite's prefix, which also names its extra and its adapter, and its package.
SUITES = {
    "playground": "mujoco_playground",  # before Brax, whose wrappers it uses
    "brax": "brax",
    "craftax": "craftax",
    "jumanji": "jumanji",
    "jaxmarl": "jaxmarl",
    "pgx": "pgx",
    "navix": "navix",
    "xminigrid": "xminigrid",
    "gymnasium": "gymnasium",
}


def check_reference[T](env: T) -> T:
    """Return `env` if it names or is an environment; raise otherwise."""
    if isinstance(env, str):
        _check_name(env)
    elif isinstance(env, tuple):
        raise TypeError("env is a tuple; pass gymnax.make's two results as env and env_params")
    elif (packages := get_packages(env)) >= {"gymnasium", "gymnax"}:
        name = getattr(env, "__name__", type(env).__name__)
        raise TypeError(f"{name} wraps a gymnax environment; pass that one as env")
    elif "gym" in packages:
        raise TypeError(f"{env} is written for Gym; port it to Gymnasium (docs/gymnasium.md)")
    elif isinstance(env, type):
        if "gymnasium" not in packages:
            raise TypeError(f"env is the class {env.__name__}; pass an instance, {env.__name__}()")
    elif "gymnasium" in packages and not hasattr(env, "single_action_space"):
        raise TypeError(
            f"{env} is not a Gymnasium vector environment, and training needs num_envs copies; "
            "use its class, its name, as in 'gymnasium/Acrobot-v1', or a function (num_envs, "
            "seed) that returns a vector environment (docs/gymnasium.md)"
        )
    elif _find_suite(env) == "gymnax" and not all(
        hasattr(env, method) for method in ("reset", "step", "action_space")
    ):
        raise TypeError(
            f"env must be a name, or an object with reset, step and action_space, not {env!r}"
        )
    return env


def resolve(env: object) -> Env:
    """Return the adapter for a name or an object. Adapters are cached."""
    return env if isinstance(env, Env) else _create_adapter(ByValueOrIdentity(env))


def list_installed_names() -> list[str]:
    """Return the name of every trainable environment of the installed suites."""
    installed = [suite for suite in sorted(SUITES) if importlib.util.find_spec(SUITES[suite])]
    return [name for suite in ("gymnax", *installed) for name in _list_names(suite)]


@functools.lru_cache(maxsize=128)
def _create_adapter(reference: ByValueOrIdentity) -> Env:
    env = check_reference(reference.value)
    # Constructors build arrays, which must not become tracers of the calling jit.
    with jax.ensure_compile_time_eval(), use_highest_precision():
        suite = _find_suite(env)
        if isinstance(env, str):
            return _import_suite(suite).make(env.removeprefix(f"{suite}/"))
        return _import_suite(suite).adapt(env)


def _check_name(name: str) -> None:
    suite = _find_suite(name)
    is_unloaded = suite == "gymnax" and "gymnax" not in sys.modules
    if name in (known := GYMNAX_NAMES if is_unloaded else _list_names(suite)):
        return
    prefix, slash, task = name.partition("/")
    message = describe_unknown_name("environment", name, known)
    bare_name = task if suite in SUITES else name
    if (other := suggest_suite(bare_name)) not in (None, suite):
        message = f"unknown environment {name!r}; did you mean '{other}/{bare_name}'?"
        if other == "gymnasium" and (reason := _import_suite(other).refusal(bare_name)):
            message = f"{message} But {reason}"
    elif suite != "gymnax":
        message = getattr(_import_suite(suite), "refusal", lambda _: None)(task) or message
    elif slash:
        message = describe_unknown_name("suite", prefix, SUITES)
    else:
        message += f" (names in other suites start with {'/, '.join(sorted(SUITES))}/)"
    raise ValueError(message)


def _list_names(suite: str) -> list[str]:
    prefix = f"{suite}/" if suite in SUITES else ""
    return [prefix + name for name in _import_suite(suite).names()]


def _find_suite(env: object) -> str:
    if isinstance(env, str):
        return next((suite for suite in SUITES if env.startswith(f"{suite}/")), "gymnax")
    if callable(env) and not hasattr(env, "step"):
        return "gymnasium"  # a function that creates a vector environment
    packages = get_packages(env)
    if "brax" in packages:
        packages |= get_packages(getattr(env, "unwrapped", env))
    return next((suite for suite in SUITES if SUITES[suite] in packages), "gymnax")


def _import_suite(suite: str) -> ModuleType:
    if suite in SUITES and not importlib.util.find_spec(SUITES[suite]):
        # pip would try to build pygame for Craftax; see docs/suites.md.
        installer = "pip install uv && uv pip" if suite == "craftax" else "pip"
        raise ModuleNotFoundError(
            f"{suite} environments need an extra; in a clone of purejaxppo, run: "
            f"{installer} install '.[{suite}]'",
            name=SUITES[suite],
        )
    with jax.ensure_compile_time_eval():  # a module's arrays must not become tracers
        return importlib.import_module(f"purejaxppo.envs.{suite}_suite")
