"""Two-player, turn-based games."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from multi_agent_toys import Nim
from runs import assert_same_run, stop_after
from toys import Toy, create_toy_config, trace_init

import purejaxppo as ppo
from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.update import _estimate_advantages
from purejaxppo.maths.advantages import scan_time

KEY = jax.random.key(0)
CONFIG = ppo.Config(
    Nim(),
    total_timesteps=64 * 8 * 40,
    num_envs=64,
    num_steps=8,
    num_minibatches=2,
    learning_rate=0.01,
    hidden_sizes=(16,),
    gamma=1.0,
    ent_coef=0.01,
)
POOL_CONFIG = CONFIG.replace(num_opponents=3, opponent_interval=2)


def observe(counts, player=0):
    counts = np.array(counts)
    mask = np.stack([counts > 0, counts > 1], -1)
    return {"count": counts, "player": np.full_like(counts, player), "action_mask": mask}


def force_action(policy, action):
    """Return the policy that takes `action` wherever it is legal."""
    head = {"kernel": 0 * policy.params["actor"]["head"]["kernel"], "bias": 99 * jnp.eye(2)[action]}
    return policy.replace(params=policy.params | {"actor": policy.params["actor"] | {"head": head}})


def estimate_batch(state, config):
    _, rollout = jax.jit(ppo.collect)(KEY, state, config)
    context = Context.from_config(config)
    return jax.device_get(
        (rollout, _estimate_advantages(rollout, rollout.reward, context, scan_time)[0])
    )


@pytest.mark.parametrize("limit", [100, 2])
def test_targets_have_the_sign_of_whoever_moves_also_after_two_moves_in_a_row(limit):
    config = CONFIG.replace(
        env=Nim(bonus_turn=True),
        env_params={"max_steps_in_episode": limit},
        gamma=0.9,
        gae_lambda=1.0,
        normalize_reward=False,
    )
    state = ppo.init(KEY, config)
    rollout, batch = estimate_batch(state, config)
    player, next_player = rollout.obs["player"], rollout.next_obs["player"]
    assert (player == next_player).any() and rollout.truncated.any() == (limit == 2)
    next_value = np.asarray(state.policy.value(rollout.next_obs))
    for time, env in np.ndindex(player.shape):
        end = time + np.argmax(np.append(rollout.done[time:-1, env], True))
        if rollout.terminated[end, env]:  # the last mover wins
            value, owner = 1.0, player[end, env]
        else:
            value, owner = 0.9 * next_value[end, env], next_player[end, env]
        expected = 0.9 ** (end - time) * (value if owner == player[time, env] else -value)
        assert batch.target[time, env] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("config", [CONFIG, POOL_CONFIG], ids=["alone", "pool"])
def test_self_play_finds_the_winning_moves_and_their_values(config):
    policy = ppo.train(KEY, config).policy
    assert policy.act(observe([1, 2, 4, 5, 7])).tolist() == [0, 1, 0, 1, 0]
    values = policy.value(observe([1, 2, 3, 4, 5, 6]) | {"player": np.array([0, 0, 1, 0, 0, 0])})
    np.testing.assert_allclose(values, [1, 1, -1, 1, 1, -1], atol=0.35)


def test_the_opponent_moves_in_half_of_the_games_and_its_moves_have_no_weight():
    state = ppo.init(KEY, POOL_CONFIG)
    pool = jax.tree.map(
        lambda x: jnp.stack([x] * 3), (force_action(state.policy, 0).params["actor"], {})
    )
    state = state.replace(policy=force_action(state.policy, 1), opponents=pool)
    rollout, batch = estimate_batch(state, POOL_CONFIG)
    has_choice, is_opponent = rollout.obs["count"] > 1, batch.weight == 0
    np.testing.assert_array_equal((rollout.action == 0)[has_choice], is_opponent[has_choice])
    assert not is_opponent[:, 2::4].any() and not is_opponent[:, 3::4].any()
    for player in (0, 1):
        assert (is_opponent == (rollout.obs["player"] == player))[:, player::4].all()


def test_the_pool_keeps_the_latest_snapshots_and_resumes(tmp_path):
    biases = []

    def record_bias(result):
        biases.append(np.asarray(result.policy.params["actor"]["head"]["bias"]))

    whole = ppo.run(KEY, POOL_CONFIG, callbacks=record_bias, callback_every=2, progress=False)
    pooled = np.asarray(whole.state.opponents[0]["head"]["bias"])
    assert sorted(map(tuple, pooled)) == sorted(map(tuple, biases[-3:]))
    ppo.run(KEY, POOL_CONFIG, directory=tmp_path, progress=False, **stop_after(5))
    assert_same_run(ppo.run(KEY, POOL_CONFIG, directory=tmp_path, progress=False), whole)
    with pytest.raises(ValueError, match="differ in num_opponents"):
        ppo.advance(ppo.init(KEY, POOL_CONFIG), CONFIG, 1)


def test_evaluate_alternates_the_first_move_and_returns_the_policys_result():
    initial = ppo.init(KEY, CONFIG).policy
    takes_one, takes_two = force_action(initial, 0), force_action(initial, 1)
    games = ppo.evaluate(KEY, takes_one, CONFIG, 200, opponent=takes_two)
    # (moves, the policy's result) from 4, 5, 6 and 7 tokens.
    outcomes = list(zip(games.lengths.tolist(), games.returns.tolist(), strict=True))
    assert set(outcomes[0::2]) == {(3, 1), (4, -1), (5, 1)}
    assert set(outcomes[1::2]) == {(3, -1), (4, 1), (5, -1)}
    # A policy that always takes one token wins against itself when the count is odd.
    games = ppo.evaluate(KEY, takes_one, CONFIG, 200, opponent=takes_one)
    np.testing.assert_array_equal(games.returns > 0, (games.lengths + np.arange(200)) % 2)


def test_the_default_opponent_is_uniformly_random():
    def compute_win_rate(count, is_own_turn):
        if count == 0:
            return float(not is_own_turn)
        moves = [1] if is_own_turn or count == 1 else [1, 2]
        return np.mean([compute_win_rate(count - move, not is_own_turn) for move in moves])

    policy = force_action(ppo.init(KEY, CONFIG).policy, 0)
    games = ppo.evaluate(KEY, policy, CONFIG, 20_000)
    for player in (0, 1):
        expected = np.mean([compute_win_rate(count, player == 0) for count in range(4, 8)])
        assert (games.returns[player::2] > 0).mean() == pytest.approx(expected, abs=0.02)


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="share one memory"):
        ppo.train(KEY, CONFIG.replace(memory="gru"))
    with pytest.raises(ValueError, match="self-play, so they cannot rank"):
        ppo.sweep(KEY, CONFIG, {"gamma": [0.9, 1.0]}, scheduler=ppo.PBT())
    with pytest.raises(ValueError, match="GAIL rewards one player"):
        ppo.train(KEY, CONFIG.replace(reward_model=ppo.GAIL((observe([1]), np.zeros(1, int)))))
    config = create_toy_config(Toy())
    policy = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), trace_init(config).policy)
    with pytest.raises(ValueError, match="opponent is for two-player games"):
        ppo.evaluate(KEY, policy, config, opponent=policy)
    with pytest.raises(ValueError, match="the opponent gives"):
        ppo.evaluate(KEY, ppo.init(KEY, CONFIG).policy, CONFIG, opponent=policy)
