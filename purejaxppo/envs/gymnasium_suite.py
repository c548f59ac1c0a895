"""Gymnasium's vector environments, EnvPool and Atari among them, behind a host callback.

The environments stay on the host. A state holds the ID and the time of their session, which orders
the callbacks, and shows when a state is not the latest: after resuming, or when it is used twice.
Training then opens a new session, in a step that is not learnt from. `host.lifetime` closes them.
"""

import copy
import importlib.metadata
import importlib.util
import inspect
import itertools
import math
import warnings
from collections.abc import Callable
from typing import Self

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from purejaxppo.envs.adapting import DEFAULT_LIMIT, Limit
from purejaxppo.envs.base import Env, Probe, Step
from purejaxppo.envs.host.conversion import check_action_range, get_obs_shapes
from purejaxppo.envs.host.lifetime import DEFAULT_OWNER
from purejaxppo.envs.host.probing import probe_source
from purejaxppo.envs.host.registry import EVALUATION_OWNER, ID_INDEX, OWNER_INDEX, SESSIONS
from purejaxppo.envs.host.session import HostStep
from purejaxppo.envs.host.source import Source
from purejaxppo.envs.host.vector_envs import Factory, check_no_normalizer, find_attribute
from purejaxppo.envs.spaces import Space
from purejaxppo.support.trees import PyTree
from purejaxppo.xla.host_call import call_host
from purejaxppo.xla.prng import to_seed

ATARI_PREFIX, ATARI_LIMIT, FRAME_SKIP = "ALE/", 27_000, 4  # 30 minutes of play
JAX_PREFIXES = ("phys2d/", "tabular/")
# The state of a run that has no session yet: [session ID, time, owner's ID, seed].
INITIAL_TRAINING_STATE = np.array([0, 0, DEFAULT_OWNER, 0], np.uint32)
_STATE_SHAPE = jax.ShapeDtypeStruct((4,), np.uint32)
_SYNC_OPTIONS = {"autoreset_mode": AutoresetMode.SAME_STEP, "copy": False}


def names() -> list[str]:
    if importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")  # registers Atari's names
    return [name for name in gymnasium.registry if not refusal(name)]


def refusal(name: str) -> str | None:
    """Return the reason why a name cannot be used, or None."""
    if (spec := gymnasium.registry.get(name)) is None:
        if name.startswith(ATARI_PREFIX) and not importlib.util.find_spec("ale_py"):
            return f"gymnasium/{name} needs the Atari emulator: pip install ale-py"
        return None
    if name.startswith(JAX_PREFIXES):
        return f"gymnasium/{name} runs JAX itself, which can deadlock inside a host callback"
    if name.startswith("GymV2"):
        return f"gymnasium/{name} is only a placeholder for Shimmy's wrappers"
    # Gymnasium keeps the names of removed environments, with an entry point that only raises.
    is_removed = getattr(spec.entry_point, "__module__", None) == "gymnasium.envs"
    if is_removed or (name == "Pusher-v4" and not _has_mujoco_2()):
        latest = gymnasium.envs.registration.find_highest_version(spec.namespace, spec.name)
        return f"gymnasium/{name} needs an older MuJoCo; use 'gymnasium/{spec.name}-v{latest}'"
    return None


def _has_mujoco_2() -> bool:
    is_installed = importlib.util.find_spec("mujoco") is not None
    return is_installed and importlib.metadata.version("mujoco").startswith("2.")


def make(name: str) -> Env:
    is_atari = name.startswith(ATARI_PREFIX)

    def create_env(num_envs: int, seed: int, limit: int) -> VectorEnv:
        if is_atari:  # with the usual scaling and stacking
            frames = {"frameskip": FRAME_SKIP, "max_num_frames_per_episode": FRAME_SKIP * limit}
            return gymnasium.make_vec(name, num_envs, reward_clipping=False, **frames)
        options = {"disable_env_checker": True, "max_episode_steps": limit}
        return gymnasium.make_vec(name, num_envs, "sync", dict(_SYNC_OPTIONS), **options)

    limit = ATARI_LIMIT if is_atari else gymnasium.spec(name).max_episode_steps
    if limit is None:
        warnings.warn(
            f"{name} has no time limit, so an episode may take {DEFAULT_LIMIT:,} steps; "
            "max_steps_in_episode in env_params sets one",
            stacklevel=1,
        )
    return GymnasiumEnv(create_env, f"gymnasium/{name}", Limit(limit or DEFAULT_LIMIT))


def adapt(env: Factory | VectorEnv | type) -> Env:
    if isinstance(env, type):
        return GymnasiumEnv(_create_factory(env), env.__name__)
    if not isinstance(env, VectorEnv):
        try:
            inspect.signature(env).bind(1, 0)
        except TypeError:
            raise TypeError(
                "a function given as env must take (num_envs, seed), and return a Gymnasium "
                f"vector environment; this one takes {inspect.signature(env)}"
            ) from None
    return GymnasiumEnv(env)


def _create_factory(cls: type) -> Factory:
    """Return the factory for a subclass of Gymnasium's `Env` or `VectorEnv`."""
    is_vector = issubclass(cls, VectorEnv)
    try:
        inspect.signature(cls).bind(**{"num_envs": 1} if is_vector else {})
    except TypeError as error:
        raise TypeError(
            f"env is the class {cls.__name__}, which cannot be created without your arguments "
            f"({error}); set env to a function (num_envs, seed) that returns a vector "
            "environment (docs/gymnasium.md)"
        ) from None
    if is_vector:
        return lambda num_envs, seed: cls(num_envs=num_envs)
    return lambda num_envs, seed: SyncVectorEnv([cls] * num_envs, **_SYNC_OPTIONS)  # type: ignore[arg-type]


class GymnasiumEnv(Env):
    """`reset` and `step` reach the host once for all environments of the innermost `vmap`."""

    resets_itself = runs_on_host = True

    def __init__(
        self, source: Factory | VectorEnv, name: str | None = None, params: Limit | None = None
    ) -> None:
        self.default_params, self._source = params, Source(source)
        self.program_lock = self._source.program_lock
        with self._source.borrow_env(tuple(jax.tree.leaves(params))) as env:
            check_no_normalizer(env)
            self._channels_first = find_attribute(env, "channels_first")
            self.name = name or getattr(env.spec, "id", type(env.unwrapped).__name__)
            self._action_space = env.single_action_space
            self._observation_space = env.single_observation_space
        check_action_range(self._action_space)
        self._obs_shapes = get_obs_shapes(self._observation_space)
        self._info_names: tuple[str, ...] = ()

    @property
    def channels_first(self) -> bool | None:
        return self._channels_first

    def select_info(self, names: tuple[str, ...]) -> Self:
        env = copy.copy(self)
        env._info_names = names
        return env

    def reset(self, key: jax.Array, params: Limit | None) -> tuple[PyTree, jax.Array]:
        shapes = (self._obs_shapes, _STATE_SHAPE)
        return self._call_for_runs(self._reset_run, shapes, _to_words(key, params))

    def start_training(self, state: jax.Array) -> jax.Array:
        return jnp.broadcast_to(INITIAL_TRAINING_STATE, state.shape)

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array, params: Limit | None
    ) -> Step:
        # Each array that crosses to the host or back costs time, so the small ones are joined.
        numbers = jax.ShapeDtypeStruct((4 + len(self._info_names),), np.float32)
        shapes = (self._obs_shapes, self._obs_shapes, _STATE_SHAPE, numbers)
        words = jnp.concatenate([state, _to_words(key, params)])
        obs, final_obs, state, numbers = self._call_for_runs(self._step_run, shapes, words, action)
        reward, terminated, truncated, active, *values = numbers
        info = dict(zip(self._info_names, values, strict=True))
        return Step(
            final_obs, state, reward, terminated, truncated, info, obs, active=active.astype(bool)
        )

    def action_space(self, params: Limit | None) -> Space:
        return self._action_space

    def observation_space(self, params: Limit | None) -> Space:
        return self._observation_space

    def check_num_envs(self, num_envs: int) -> None:
        if (count := self._source.fixed_count) not in (None, num_envs):
            raise ValueError(
                f"{self.name} is a vector of {count} environments, not {num_envs}; "
                f"set num_envs={count} (for demonstrate, num_episodes), or set env to "
                "a function (num_envs, seed) that creates one"
            )

    def check_run_count(self, count: int) -> None:
        self._source.check_run_count(count)

    def probe(self) -> Probe:
        return probe_source(self._source, tuple(jax.tree.leaves(self.default_params)))

    def _reset_run(self, opened: list[int], words: np.ndarray) -> PyTree:
        seed, *params = words[0].tolist()
        session_id, session = self._source.open_session(
            len(words), seed, tuple(params), EVALUATION_OWNER
        )
        opened.append(session_id)
        return session.initial_obs, np.array([session_id, 0, EVALUATION_OWNER, seed])

    def _step_run(self, opened: list[int], words: np.ndarray, action: np.ndarray) -> PyTree:
        session_id, time, owner_id, seed, new_seed, *rest = words[0].tolist()
        source, count, params = self._source, len(words), tuple(rest)
        session = SESSIONS.acquire_step(session_id, time, (source, params), owner_id)
        is_training = owner_id != EVALUATION_OWNER
        if not (session or is_training or time):  # evaluations with one key share their reset
            session_id, session = source.open_session(count, seed, params, owner_id, time=1)
            opened.append(session_id)
        if session:
            step, time = session.step(action, self._info_names), time + 1
        elif is_training:
            session_id, session = source.open_session(count, new_seed, params, owner_id)
            opened.append(session_id)
            step, time = self._skip_step(session.initial_obs, np.zeros(count)), 0
        elif session_id in SESSIONS:  # under vmap, a finished evaluation repeats its last step
            obs = jax.tree.map(lambda _: np.zeros(()), self._obs_shapes)
            step = self._skip_step(obs, np.full(count, np.nan))
        else:
            raise RuntimeError(
                f"another call reset {self.name} during this evaluation; to use it in several "
                "calls at once, set env to a function (num_envs, seed) that creates it"
            )
        numbers = np.array([step.reward, step.terminated, step.truncated, step.active, *step.info])
        return step.obs, step.final_obs, np.array([session_id, time, owner_id, seed]), numbers.T

    def _skip_step(self, obs: PyTree, reward: np.ndarray) -> HostStep:
        false = np.zeros(len(reward), bool)
        return HostStep(obs, obs, reward, ~false, false, false, [false] * len(self._info_names))

    def _call_for_runs(
        self, function: Callable[..., PyTree], shapes: PyTree, *arrays: jax.Array
    ) -> PyTree:
        """Call `function` with [N, ...] for each run; `shapes` are one environment's results.

        The first array is [K] for one environment. Results broadcast to [N, ...]. The first
        argument of `function` is a list, to which it adds the ID of any session that it opens.
        """
        leaves, structure = jax.tree.flatten(shapes)
        has_state = len(arrays) > 1

        def fill_runs(outputs: list[np.ndarray], inputs: list[np.ndarray]) -> None:
            if inputs[0].ndim == 1:  # one environment
                outputs, inputs = ([x[None] for x in arrays] for arrays in (outputs, inputs))
            runs = inputs[0].shape[:-2]
            self.check_run_count(math.prod(runs))
            opened: list[int] = []
            try:
                for run in itertools.product(*map(range, runs)):
                    with self._source.step_lock:
                        values = jax.tree.leaves(function(opened, *[x[run] for x in inputs]))
                        for output, value in zip(outputs, values, strict=True):
                            output[run] = value
            except BaseException:  # the program ends here, so it cannot close its sessions
                SESSIONS.close(opened)
                for run in itertools.product(*map(range, runs)) if has_state else ():
                    words = inputs[0][run][0].tolist()
                    SESSIONS.close([words[ID_INDEX]], words[OWNER_INDEX])
                raise

        return jax.tree.unflatten(structure, call_host(fill_runs, leaves, *arrays))


def _to_words(key: jax.Array, params: Limit | None) -> jax.Array:
    """Return a seed, to which an environment's index can be added in int32, and the params."""
    high, low = to_seed(key)
    return jnp.stack([jnp.uint32(x) for x in ((high ^ low) >> 2, *jax.tree.leaves(params))])
