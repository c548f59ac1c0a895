"""Gives the host's environments of a training state to an owner, and takes them back."""

from collections.abc import Callable

from purejaxppo.algorithm.state import State
from purejaxppo.envs.base import Env
from purejaxppo.envs.host.lifetime import Owner, call_program, release_envs


def claim_envs(owner: Owner, state: State) -> State:
    episode = state.workers.episode
    episode = episode.replace(state=owner.claim(episode.state))
    return state.replace(workers=state.workers.replace(episode=episode))


def call_with_envs[T](
    env: Env,
    program: Callable[[State], tuple[State, T]],
    state: State,
    final_update: int | None = None,
) -> tuple[State, T]:
    """Return `program(state)`. The new state owns the host's environments.

    They are closed if `program` raises, or if the state has made `final_update` updates.
    """
    if not env.runs_on_host:
        return program(state)

    def run_and_release(state: State) -> tuple[State, T]:
        state, outputs = program(state)
        is_finished = final_update is not None and state.update >= final_update
        return release_envs(env, state.workers.episode.state, (state, outputs), is_finished)

    with Owner() as owner:
        return call_program(env, run_and_release, claim_envs(owner, state))
