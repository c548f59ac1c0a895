"""`check_env`: runs an environment with random actions and reports what would break training."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo import envs
from purejaxppo.envs import spaces
from purejaxppo.envs.base import PLAYER_KEY, EnvParams, Step, use_highest_precision
from purejaxppo.envs.specs import MASK_KEY
from purejaxppo.envs.task import Episode, Task
from purejaxppo.loop.random_actions import sample_random_actions
from purejaxppo.support.trees import PyTree, flatten_with_names, is_all_finite, select_tree

NUM_ENVS = 16
CHUNK_STEPS = 64
BOUND_TOLERANCE = 1e-4

type Flags = dict[str, jax.Array]
"""Booleans about one step, by name. A name that starts with "!" is the message of a problem."""
type Carry = tuple[Episode, jax.Array]
"""An episode, and whether the previous step ended one."""

_FOLDED_LIMIT = (
    "the time limit is folded into terminated, so it is never bootstrapped. "
    "Set terminated only in the task's terminal states, and leave the limit to truncated"
)
_IMPURE = (
    "the same key gives different results. Draw all randomness from the key, not from NumPy or "
    "Python, and keep all that changes in the state"
)
_STALE_FINAL_OBS = (
    "within an episode info['final_observation'] differs from the observation. "
    "A wrapper that changes observations must change that entry too"
)


def check_env(env: object, env_params: EnvParams = None) -> None:
    """Run 16 environments with random actions until each has finished an episode.

    Args:
        env, env_params: As in `Config`.

    Raises:
        ValueError: If the environment has problems; the message lists all that were found.
    """
    task = Task(envs.check_reference(env), env_params)
    if task.env.runs_on_host:
        raise TypeError(
            f"check_env is for environments in JAX; for {task.env.name}, use "
            "gymnasium.utils.env_checker.check_env"
        )
    problems: list[str] = []
    cause: Exception | None = None
    for check in (
        _check_time_limit,
        _check_action_space,
        _check_obs_space,
        _check_start,
        _check_episodes,
    ):
        try:
            # Some checks call the adapter directly and compare it with `task.step`.
            with use_highest_precision():
                problems.extend(check(task) or ())
        except jax.errors.JAXTypeError as error:
            cause = error
            problems.append(
                "it cannot be compiled: use jnp in place of NumPy, and jnp.where in place of `if`, "
                f"on the state, action and params ({str(error).splitlines()[0]})"
            )
        except Exception as error:  # the user's code may raise anything
            cause = error
            problems.append(f"{type(error).__name__}: {error}")
    if problems:
        listed = "".join(f"\n- {problem}" for problem in dict.fromkeys(problems))
        raise ValueError(f"{task.env.name} has problems:{listed}") from cause


def _check_time_limit(task: Task) -> None:
    if not task.env.limit_is_end:
        task.env.check_time_limit(task.params, task.create_placeholder_action())


def _check_action_space(task: Task) -> None:
    task.action_bounds()


def _check_obs_space(task: Task) -> Iterator[str]:
    leaves = flatten_with_names(task.get_obs_shapes())
    for name, space in spaces.flatten_space(task.env.observation_space(task.params)).items():
        label = _describe_part(name)
        if name not in leaves:
            parts = [part or "one array" for part in leaves]
            yield f"the space declares {label}, but reset gives {parts}"
        elif not _has_shape(leaves[name], space):
            yield f"{label} has shape {leaves[name].shape}, but its space says {space.shape}"
        elif spaces.has_bounds(space) and not task.env.has_wrong_bounds:
            spaces.validate_bounds(f"the space of {label}", *spaces.get_bounds(space))


def get_first_players(task: Task) -> jax.Array:
    """Return the player to move [NUM_ENVS] after some resets of a turn-based game."""
    return jax.vmap(task.start)(jax.random.split(jax.random.key(0), NUM_ENVS)).obs[PLAYER_KEY]


def check_first_players(players: jax.Array) -> None:
    if (values := np.asarray(players)).any():
        raise ValueError(
            f"observation[{PLAYER_KEY!r}] is {values[values != 0][0]} after a reset; number the "
            "player who moves first 0, and the other one 1"
        )


def _check_start(task: Task) -> None:
    if task.env.is_turn_based:
        check_first_players(get_first_players(task))


def _check_episodes(task: Task) -> Iterator[str]:
    step_count, counts = _count_flags(task)
    total = {name: int(count.sum()) for name, count in counts.items()}
    yield from (name.removeprefix("!") for name in total if name[0] == "!" and total[name])
    if unfinished_count := int((counts["ended"] == 0).sum()):
        yield (
            f"{unfinished_count} of {NUM_ENVS} episodes had not ended after {step_count} steps. "
            "Add a time limit; gymnax's needs step_env to add 1 to state.time"
        )
    if total["truncated"] == step_count * NUM_ENVS > total["both"]:
        yield "the time limit ends every episode after one step; set params.max_steps_in_episode"
    if not _has_limit(task.params) and total["truncated"] == total["both"] == total["ended"] > 0:
        yield _FOLDED_LIMIT
    if total["changed"] and total.get("kept at end") == total["ended"] > 0:
        yield (
            "when an episode ends, step's observation is always info['final_observation']. "
            "step must return the start of a new episode, and that entry the old one's end"
        )
    elif total["ended again"] == total["after end"] > 0 and total["ended"] < step_count * NUM_ENVS:
        yield "after an episode ends, every step ends it again. step must start a new episode"
    if task.env.is_turn_based:
        yield from _check_game(total)


def _check_game(total: dict[str, int]) -> Iterator[str]:
    """`total` counts the flags of `_flag_game_step`."""
    if not total["player 0 moved"] or not total["player 1 moved"]:
        yield (
            f"only one player ever moves. observation[{PLAYER_KEY!r}] must be the player to move "
            "next, 0 or 1"
        )
    # Where rewards also come before the end, one player may rightly be paying the other throughout.
    has_one_sign = not (total["positive reward"] and total["negative reward"])
    is_decided_by_both = total["player 0 decided"] and total["player 1 decided"]
    if has_one_sign and is_decided_by_both and not total["reward before end"]:
        yield (
            "the final reward has the same sign whichever player makes the last move, so it seems "
            "to be the mover's. It must be player 0's: positive if that player wins, and negative "
            "if player 1 does"
        )


def _count_flags(task: Task) -> tuple[int, dict[str, np.ndarray]]:
    """Step until each environment is past an episode's end. Returns T, and flag counts [N]."""
    start_key, step_key = jax.random.split(jax.random.key(0))

    @jax.jit
    def run_chunk(carry: Carry, time: int) -> tuple[Carry, Flags]:
        keys = jax.random.split(jax.random.fold_in(step_key, time), (CHUNK_STEPS, NUM_ENVS))
        return jax.lax.scan(jax.vmap(functools.partial(_inspect_step, task)), carry, keys)

    episode = jax.jit(jax.vmap(task.start))(jax.random.split(start_key, NUM_ENVS))
    carry = episode, np.zeros(NUM_ENVS, bool)
    counts: dict[str, np.ndarray] = {}
    for time in range(0, int(task.get_step_limit()), CHUNK_STEPS):
        carry, flags = run_chunk(carry, time)
        counts = {name: counts.get(name, 0) + np.asarray(flags[name]).sum(0) for name in flags}
        if counts["after end"].all():
            break
    return time + CHUNK_STEPS, counts


def _inspect_step(task: Task, carry: Carry, rng: jax.Array) -> tuple[Carry, Flags]:
    """Take a random step in one environment, and reset it if the episode ends."""
    episode, was_done = carry
    action_key, key, start_key = jax.random.split(rng, 3)
    rows = task.merge_agents(jax.tree.map(lambda x: x[None], episode.obs))
    action = task.split_agents(sample_random_actions(action_key, task, rows))[0]
    step, start = task.step(key, episode, action), task.start(start_key)
    done, terminated = step.done.all(), step.terminated.all()
    truncated = done & step.truncated.any()
    # The same calls once more: only an impure function traces differently the second time.
    repeated = task.env.step(key, episode.state, action, task.params)
    obs, repeated_obs = (x.restart_obs if task.resets_itself else x.obs for x in (step, repeated))
    is_pure = _is_close(
        (obs, step.reward, start.obs), (repeated_obs, repeated.reward, task.start(start_key).obs)
    )
    flags = {
        "ended": done,
        "truncated": truncated,
        "both": terminated & truncated,
        "after end": was_done,
        "ended again": was_done & done,
        "changed": ~_is_close(step.obs, episode.obs),
        "!a reward is NaN or infinite": ~jnp.isfinite(step.reward).all(),
        "!an observation is NaN or infinite": ~is_all_finite((episode.obs, step.obs)),
        f"!{_IMPURE}": ~is_pure,
    }
    is_active = True if step.active is None else step.active
    for name, is_outside in jax.vmap(functools.partial(_flag_out_of_range, task))(rows).items():
        flags[name] = (is_outside & is_active).any()
    if task.env.is_turn_based:
        flags |= _flag_game_step(episode.obs, step)
    if _has_limit(task.params):
        # With a limit of one step, a folded limit shows even if no episode reaches the real one.
        params = dataclasses.replace(task.params, max_steps_in_episode=1)
        limited = task.env.step(key, episode.state, action, params).terminated
        flags[f"!{_FOLDED_LIMIT}"] = (jnp.asarray(limited, bool) & ~step.terminated).any()
    episode = episode.replace(obs=obs, state=step.state)
    if not task.resets_itself:
        episode = select_tree(done, start, episode)
    elif "final_observation" in repeated.info:
        is_kept = _is_close(repeated.obs, repeated.restart_obs)
        flags["kept at end"] = done & is_kept
        flags[f"!{_STALE_FINAL_OBS}"] = ~done & ~is_kept & is_pure
    return (episode, done), flags


def _flag_game_step(obs: PyTree, step: Step) -> Flags:
    player, has_reward = obs[PLAYER_KEY], step.reward != 0
    # The player of a truncated game's final observation gives the sign of the bootstrapped value.
    next_player = jnp.where(step.terminated, player, step.obs[PLAYER_KEY])
    is_valid = jnp.isin(jnp.stack([player, next_player]), np.arange(2)).all()
    flags = {
        f"!observation[{PLAYER_KEY!r}] has a value other than 0 and 1": ~is_valid,
        "positive reward": step.reward > 0,
        "negative reward": step.reward < 0,
        "reward before end": has_reward & ~step.done,
    }
    for index in range(2):
        flags[f"player {index} moved"] = player == index
        flags[f"player {index} decided"] = (player == index) & step.terminated & has_reward
    if MASK_KEY in obs:
        message = (
            f"the player to move has no legal action in {MASK_KEY}; end the game or add a pass"
        )
        flags[f"!{message}"] = ~jnp.any(obs[MASK_KEY])
    return flags


def _has_limit(params: EnvParams) -> bool:
    return dataclasses.is_dataclass(params) and hasattr(params, "max_steps_in_episode")


def _has_shape(leaf: jax.Array, space: spaces.Space) -> bool:
    if spaces.is_categorical(space) or not hasattr(space, "shape"):
        return True  # the trainer one-hot codes an array of any shape
    return leaf.shape == spaces.get_shape(space)


def _flag_out_of_range(task: Task, obs: PyTree) -> Flags:
    flags, space_by_name = {}, spaces.flatten_space(task.env.observation_space(task.params))
    for name, leaf in flatten_with_names(obs).items():
        space = space_by_name.get(name)
        if task.env.has_wrong_bounds or not spaces.has_bounds(space) or not _has_shape(leaf, space):
            continue
        x, low, high = (a.astype("float32").ravel() for a in (leaf, *spaces.get_bounds(space)))
        if low.size in (1, x.size):
            tolerance = 0 if spaces.is_categorical(space) else BOUND_TOLERANCE * (1 + abs(x))
            is_outside = (x < low - tolerance) | (x > high + tolerance)
            flags[f"!{_describe_part(name)} leaves the range of its space"] = jnp.any(is_outside)
    return flags


def _is_close(a: PyTree, b: PyTree) -> jax.Array:
    a, b = flatten_with_names(a), flatten_with_names(b)
    return jnp.stack([jnp.allclose(a[name], b[name], equal_nan=True) for name in a]).all()


def _describe_part(name: str) -> str:
    return f"observation[{name!r}]" if name else "the observation"
