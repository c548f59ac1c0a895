"""Pgx's games, against the suite's own `step`."""

import jax
import numpy as np
import pytest

import purejaxppo as ppo
from purejaxppo import cli
from purejaxppo.envs.adapting import raw_key
from purejaxppo.envs.task import Task

pgx = pytest.importorskip("pgx")
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("moves", "reward"),
    [([0, 3, 1, 4, 2], 1), ([0, 3, 1, 4, 8, 5], -1), ([0, 1, 2, 4, 3, 5, 7, 6, 8], 0)],
)
def test_the_reward_is_that_of_whoever_moved_first(moves, reward):
    task = Task("pgx/tic_tac_toe", {"max_steps_in_episode": 6})
    keys = jax.random.split(KEY, 8)
    episode, step_all = jax.vmap(task.start)(keys), jax.jit(jax.vmap(task.step, (0, 0, None)))
    assert set(episode.state.inner.first_player.tolist()) == {0, 1}
    for time, move in enumerate(moves, 1):
        assert (episode.obs["player"] == (time + 1) % 2).all()
        step = step_all(keys, episode, move)
        is_last = time == len(moves)
        assert (step.terminated == is_last).all() and (step.truncated == (time >= 6)).all()
        assert (step.reward == reward * is_last).all()
        episode = episode.apply_step(step)


@pytest.mark.parametrize("name", ["connect_four", "backgammon", "kuhn_poker", "2048"])
def test_a_game_matches_the_suite(name):
    task, random = Task(f"pgx/{name}"), np.random.default_rng(0)
    suite_step, adapter_step = jax.jit(pgx.make(name).step), jax.jit(task.step)
    episode, repeat_count = jax.jit(task.start)(KEY), 0
    state = episode.state.inner.state
    first_player = int(state.current_player)
    for key in jax.random.split(KEY, 2000):
        action = np.int32(random.choice(np.flatnonzero(state.legal_action_mask)))
        mover, state = state.current_player, suite_step(state, action, raw_key(key))
        step = adapter_step(key, episode, action)
        np.testing.assert_array_equal(step.obs["obs"], state.observation)
        np.testing.assert_array_equal(step.obs["action_mask"], state.legal_action_mask)
        assert (step.reward, step.terminated) == (state.rewards[first_player], state.terminated)
        if name != "2048":
            assert step.obs["player"] == (state.current_player != first_player)
        repeat_count += int(mover == state.current_player)
        episode = episode.apply_step(step)
        if step.terminated:
            break
    assert step.terminated and task.env.is_turn_based == (name != "2048")
    assert name != "backgammon" or repeat_count, "a player moves once for each die"


def test_only_the_critic_sees_the_other_hand():
    state = ppo.init(KEY, ppo.Config("pgx/kuhn_poker"))
    assert state.policy.architecture.actor_inputs == ("action_mask", "obs")
    own, other = (state.workers.episode.obs[key][:, :3].argmax(1) for key in ("obs", "other_obs"))
    assert (own != other).all()


def test_more_than_two_players_are_refused():
    with pytest.raises(ValueError, match="has 3 players"):
        ppo.Config("pgx/sparrow_mahjong")


def test_the_command_line_plays_against_random_and_saved_opponents(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli, "configure_jax", lambda: None)

    def run_command(line):
        assert cli.main(line.split()) == 0
        return float(capsys.readouterr().out.split("evaluated return: ")[1].split()[0])

    assert run_command(f"train pgx/tic_tac_toe --total-timesteps 200000 --out {tmp_path}") > 0.4
    assert run_command(f"evaluate {tmp_path} --opponent {tmp_path}") == 0


def skip_to_move(name, state, count):
    """Set the suite's own counter as if `count` moves had been made."""
    if name == "minatar-freeway":
        return state.replace(_terminate_timer=state._terminate_timer - count)
    state = state.replace(_step_count=np.int32(count))
    if hasattr(state, "_x"):
        return state.replace(_x=state._x._replace(step_count=np.int32(count)))
    return state


@pytest.mark.parametrize(
    ("name", "limit"),
    [("minatar-freeway", 2501), ("gardner_chess", 256), ("chess", 512)],
)
def test_the_suites_own_time_limit_is_a_truncation(name, limit):
    task, env = Task(f"pgx/{name}"), pgx.make(name)
    episode = jax.jit(task.start)(KEY)
    game = episode.state.inner
    state = skip_to_move(name, game.state, limit - 1)
    timed = episode.state.replace(inner=game.replace(state=state), time=np.int32(limit - 1))
    action = np.int32(np.argmax(state.legal_action_mask))
    step = jax.jit(task.step)(KEY, episode.replace(state=timed), action)
    expected = jax.jit(env.step)(state, action, raw_key(KEY))
    assert task.params.max_steps_in_episode == limit and expected.terminated
    assert step.truncated and not step.terminated
    np.testing.assert_array_equal(step.obs["obs"], expected.observation)
    assert name == "minatar-freeway" or not step.obs["action_mask"].all()
