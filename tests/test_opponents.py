"""Each game of self-play draws one opponent from the pool, and keeps it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, spaces

import purejaxppo as ppo
from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.opponents import _group_equal_values, add_opponent_if_due

KEY = jax.random.key(0)
ACTION_COUNT, POOL_SIZE, NUM_ENVS, NUM_STEPS = 64, 3, 64, 3


class LongGame(environment.Environment):
    """The players alternate. A game ends at random, or at the time limit."""

    is_turn_based = True
    default_params = environment.EnvParams(max_steps_in_episode=12)

    def reset_env(self, key, params):
        return {"player": jnp.int32(0)}, environment.EnvState(time=jnp.int32(0))

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        return {"player": state.time % 2}, state, 0.0, jax.random.bernoulli(key, 1 / 16), {}

    def action_space(self, params):
        return spaces.Discrete(ACTION_COUNT)


CONFIG = ppo.Config(
    LongGame(),
    num_envs=NUM_ENVS,
    num_steps=NUM_STEPS,
    hidden_sizes=(),
    num_opponents=POOL_SIZE,
    opponent_interval=1,
)


@jax.jit
def play_rollout(state):
    """An update after which the policy always takes the action that equals the update count."""
    state, rollout = ppo.collect(jax.random.fold_in(KEY, state.update), state, CONFIG)
    params, update = state.policy.params, state.update + 1
    head = params["actor"]["head"] | {"bias": 99 * jax.nn.one_hot(update, ACTION_COUNT)}
    policy = state.policy.replace(params=params | {"actor": params["actor"] | {"head": head}})
    state = state.replace(policy=policy, update=update)
    return add_opponent_if_due(state, Context.from_config(CONFIG)), rollout


def list_pool_actions(state):
    return np.argmax(state.opponents[0]["head"]["bias"], -1).tolist()


def test_a_game_keeps_its_opponent_across_rollouts_and_replacements_in_the_pool():
    state = ppo.init(KEY, CONFIG)
    state.opponents[0]["head"]["bias"] = 99 * jnp.eye(ACTION_COUNT)[-POOL_SIZE:]
    rollouts, pools = [], []
    for _ in range(40):
        pools.append(list_pool_actions(state))
        state, rollout = play_rollout(state)
        rollouts.append(jax.device_get((rollout.action, rollout.obs["player"], rollout.done)))
    actions, players, done = map(np.concatenate, zip(*rollouts, strict=True))

    draws, outlasting_count = [], 0
    for env in np.flatnonzero(np.arange(NUM_ENVS) % 4 < 2):
        for times in np.split(np.arange(len(done)), np.flatnonzero(done[:, env]) + 1):
            if moves := set(actions[times, env][players[times, env] == env % 4]):
                (opponent,) = moves
                draws.append((times[0] // NUM_STEPS, pools[times[0] // NUM_STEPS].index(opponent)))
                outlasting_count += opponent not in pools[times[-1] // NUM_STEPS]
    assert outlasting_count > 20, "some games continue after their opponent has left the pool"
    np.testing.assert_allclose(np.bincount([i for _, i in draws]) / len(draws), 1 / 3, atol=0.08)
    assert len({index for update, index in draws if update == 0}) == POOL_SIZE
    # A game spans at most 4 rollouts, and so delays a replacement by at most that many updates.
    assert min(pools[-1]) >= 39 - 4 * POOL_SIZE and max(pools[-1]) <= 39


@pytest.mark.parametrize(("count", "max_distinct"), [(1, 2), (7, 3), (16, 100)])
def test_groups_hold_every_index_with_others_of_its_value(count, max_distinct):
    values = np.random.default_rng(0).integers(max_distinct, size=(200, count), dtype=np.int32)
    values[0] = 1
    group = jax.jit(jax.vmap(lambda row: _group_equal_values(row, max_distinct)))
    for row, groups, group_indices, columns in zip(
        values, *jax.tree.leaves(jax.device_get(group(values))), strict=True
    ):
        assert groups[group_indices, columns].tolist() == list(range(count))
        np.testing.assert_array_equal(row[groups[group_indices, 0]], row)
