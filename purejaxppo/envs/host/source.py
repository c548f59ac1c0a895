"""Where an adapter's vector environments come from: a factory, or one object of the user's."""

import contextlib
import copy
import threading
from collections.abc import Iterator

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from purejaxppo.envs.host.conversion import are_equal, convert_action
from purejaxppo.envs.host.registry import EVALUATION_OWNER, SESSIONS
from purejaxppo.envs.host.sampling import create_action_sampler
from purejaxppo.envs.host.session import Session
from purejaxppo.envs.host.vector_envs import (
    Factory,
    close_vector_env,
    create_vector_env,
    get_autoreset_mode,
)

TRIAL_STEPS = 16

type Params = tuple[int, ...]
"""The time limit of a named environment, and otherwise empty."""


class Source:
    """Closes what a factory creates. An object stays open, and serves only its latest session."""

    def __init__(self, origin: Factory | VectorEnv) -> None:
        self._origin, self._latest_id = origin, 0
        self.fixed_count = origin.num_envs if isinstance(origin, VectorEnv) else None
        # One for whole programs, and one for the callbacks, which run in other threads.
        self.program_lock, self.step_lock = (
            threading.RLock() if self.fixed_count else contextlib.nullcontext() for _ in range(2)
        )
        if isinstance(origin, VectorEnv):
            _check_workers_keep_final_obs(origin)

    @contextlib.contextmanager
    def borrow_env(self, params: Params) -> Iterator[VectorEnv]:
        """Yield a vector environment, only to read its attributes."""
        if isinstance(self._origin, VectorEnv):
            with self.step_lock:
                yield self._origin
            return
        env = create_vector_env(self._origin, 1, 0, *params)
        try:
            yield env
        finally:
            close_vector_env(env)

    def create_session(self, num_envs: int, seed: int, params: Params) -> Session:
        """Reset a vector environment. The caller must close the session."""
        if isinstance(self._origin, VectorEnv):
            SESSIONS.close([self._latest_id])
            return Session(self._origin, seed, owns_env=False)
        env = create_vector_env(self._origin, num_envs, seed, *params)
        return Session(env, seed, owns_env=True)

    def open_session(
        self, num_envs: int, seed: int, params: Params, owner_id: int, time: int = 0
    ) -> tuple[int, Session]:
        """Create a session that `owner_id` must close; return its ID and the session."""
        if owner_id != EVALUATION_OWNER:
            SESSIONS.close_abandoned()
        session = self.create_session(num_envs, seed, params)
        self._latest_id = session_id = SESSIONS.add(session, (self, params), owner_id, time)
        return session_id, session

    def check_run_count(self, count: int) -> None:
        if count > 1 and self.fixed_count:
            raise ValueError(
                f"one vector environment cannot serve {count} runs at once; set env to a "
                "function (num_envs, seed) that creates one"
            )


def _check_workers_keep_final_obs(env: VectorEnv) -> None:
    """Raise if a reset overwrites a step's observation in workers that have already started."""
    base = env.unwrapped
    is_same_step = get_autoreset_mode(env) is AutoresetMode.SAME_STEP
    if not (is_same_step and isinstance(base, AsyncVectorEnv)):
        return
    with base.env_fns[0]() as single:
        sample_action = create_action_sampler(single.action_space)
        obs, _ = single.reset(seed=0)
        for _ in range(TRIAL_STEPS):
            (action,) = convert_action(sample_action(obs)[None], single.action_space)
            obs, _, *flags, _ = single.step(action)
            if any(flags):
                break
        snapshot = copy.deepcopy(obs)
        single.reset()
        is_overwritten = not are_equal(obs, snapshot)
    if is_overwritten:
        raise ValueError(
            f"the sub-environments of {env} update their observation in place, so a same-step "
            "reset would overwrite the final one; set env to a function (num_envs, seed) that "
            "creates the vector environment, or use next-step resets"
        )
