"""Pgx's board and card games, for two players or one."""

import importlib

import jax
import jax.numpy as jnp
import pgx

from purejaxppo.envs import adapting
from purejaxppo.envs.adapting import DEFAULT_LIMIT, Limit, Timed, raw_key
from purejaxppo.envs.base import PLAYER_KEY, Env, Step
from purejaxppo.envs.spaces import Discrete, Space
from purejaxppo.envs.specs import MASK_KEY
from purejaxppo.support.trees import PyTree, Struct

MANY_PLAYERS = {"sparrow_mahjong": 3, "bridge_bidding": 4}
HIDDEN_CARDS = {"kuhn_poker", "leduc_holdem"}
OTHER_OBS_KEY = "other_obs"
# These games terminate without a result at a constant of their module. Go's move limit is not
# listed: the board is then scored, so it is a termination.
LIMIT_CONSTANT = "MAX_TERMINATION_STEPS"
LIMIT_MODULES = {
    "chess": "pgx._src.games.chess",
    "shogi": "pgx._src.games.shogi",
    "gardner_chess": "pgx.gardner_chess",
    "animal_shogi": "pgx.animal_shogi",
}
FREEWAY_LENGTH = 2501  # its timer starts at 2500, and terminates below 0


class Game(Struct):
    state: PyTree
    first_player: jax.Array  # Pgx assigns its two player IDs at random


def names() -> list[str]:
    return [name for name in pgx.available_envs() if not refusal(name)]


def refusal(name: str) -> str | None:
    """Return the reason why a game cannot be trained, or None."""
    if name in MANY_PLAYERS:
        return _describe_player_count(name, MANY_PLAYERS[name])
    return None


def make(name: str) -> Env:
    return PgxEnv(pgx.make(name), f"pgx/{name}")


def adapt(env: pgx.Env) -> Env:
    return PgxEnv(env, type(env).__name__)


class PgxEnv(Env):
    default_params = Limit(DEFAULT_LIMIT)

    def __init__(self, env: pgx.Env, name: str) -> None:
        if env.num_players > 2:
            raise ValueError(_describe_player_count(name, env.num_players))
        self.env, self.name, self.is_turn_based = env, name, env.num_players == 2
        # One player's value is the negative of the other's only if the critic sees both hands.
        self.has_hidden_cards = env.id in HIDDEN_CARDS
        if self.is_turn_based:
            self.privileged_inputs = (PLAYER_KEY, OTHER_OBS_KEY)
        self._limit_module = None
        if env.id in LIMIT_MODULES:
            self._limit_module = importlib.import_module(LIMIT_MODULES[env.id])
            with adapting.PATCH_LOCK:
                self.default_params = Limit(getattr(self._limit_module, LIMIT_CONSTANT))
        elif env.id == "minatar-freeway":
            self.default_params = Limit(FREEWAY_LENGTH)
        self._action_space = Discrete(
            len(jax.eval_shape(env.init, jax.random.PRNGKey(0)).legal_action_mask)
        )

    @property
    def channels_first(self) -> bool:
        return bool(super().channels_first)  # Pgx's own boards are [H, W, C]

    def reset(self, key: jax.Array, params: Limit) -> tuple[PyTree, Timed]:
        with adapting.PATCH_LOCK:
            state = self.env.init(raw_key(key))
        game = Game(state, state.current_player)
        return self._get_obs(game), Timed(game, jnp.int32(0))

    def step(self, key: jax.Array, state: Timed, action: jax.Array, params: Limit) -> Step:
        after = self._step_without_limit(state.inner.state, action, raw_key(key))
        game, time = state.inner.replace(state=after), state.time + 1
        truncated = after.truncated | (time >= params.max_steps_in_episode)
        reward = after.rewards[game.first_player]
        return Step(self._get_obs(game), Timed(game, time), reward, after.terminated, truncated, {})

    def action_space(self, params: Limit) -> Space:
        return self._action_space

    def _step_without_limit(self, state: pgx.State, action: jax.Array, key: jax.Array) -> pgx.State:
        """Pgx reports its own time limits as termination."""
        if self.env.id == "minatar-freeway":
            state = state.replace(_terminate_timer=jnp.int32(FREEWAY_LENGTH))
        if self._limit_module is None:
            return self.env.step(state, action, key)
        with adapting.PATCH_LOCK:
            with adapting.patch_attribute(
                self._limit_module, LIMIT_CONSTANT, adapting.NO_TIME_LIMIT
            ):
                state = self.env.step(state, action, key)
            # The observation has the move count as a fraction of the real constant.
            return state.replace(observation=self.env.observe(state))

    def _get_obs(self, game: Game) -> PyTree:
        state = game.state
        obs = {"obs": state.observation, MASK_KEY: state.legal_action_mask}
        if self.is_turn_based:
            obs[PLAYER_KEY] = state.current_player != game.first_player
        if self.has_hidden_cards:
            other = state.replace(current_player=1 - state.current_player)
            obs[OTHER_OBS_KEY] = self.env.observe(other)
        return obs


def _describe_player_count(name: str, count: int) -> str:
    return f"{name} has {count} players, and self-play needs two, as in 'pgx/connect_four'"
