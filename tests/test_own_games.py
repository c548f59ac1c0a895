"""A gymnax class that declares `is_turn_based`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers.purerl import GymnaxWrapper
from multi_agent_toys import Duel, Nim
from runs import create_tiny_config
from toys import trace_init

import purejaxppo as ppo
from purejaxppo.envs.task import Task
from purejaxppo.runtime.identity import compare_identities, identify_runs

KEY = jax.random.key(0)


def create_variant(**attributes):
    return type("Variant", (Duel,), attributes)()


def replace_obs(**functions):
    """A `Duel` in which each function maps the state to an entry of the observation."""

    def observe_state(self, state):
        return Duel.observe_state(self, state) | {key: f(state) for key, f in functions.items()}

    return create_variant(observe_state=observe_state)


def test_both_players_learn_to_win():
    config = create_tiny_config(Duel(), updates=30, learning_rate=0.03)
    policy = ppo.train(KEY, config).policy
    for player in (0, 1):
        assert policy.act({"obs": [1.0], "player": player, "action_mask": [True, True]}) == 1
    # The random opponent scores in half of the games, which are then drawn.
    returns = ppo.evaluate(KEY, policy, config, 400).returns.reshape(-1, 2)
    assert set(returns.ravel()) == {0, 1}
    np.testing.assert_allclose(returns.mean(0), 0.5, atol=0.1)


def test_a_class_declares_what_an_adapter_can_also_through_a_wrapper():
    game = create_variant(privileged_inputs=("player",), limit_is_end=True)
    env = Task(GymnaxWrapper(game)).env
    assert env.is_turn_based and env.limit_is_end
    architecture = trace_init(create_tiny_config(game)).policy.architecture
    assert architecture.actor_inputs == ("action_mask", "obs")


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            create_variant(observe_state=lambda self, state: jnp.ones(2)),
            "dict with a scalar 'player'",
        ),
        (replace_obs(player=lambda state: jnp.ones(2)), r"scalar 'player'.*float32\[2\]"),
        (create_variant(compute_reward=lambda *_: jnp.ones(2)), "The reward is player 0's"),
        (create_variant(is_turn_based=lambda self: True), "is_turn_based is a method"),
    ],
)
def test_a_game_of_the_wrong_form_is_refused(env, message):
    with pytest.raises((ValueError, TypeError), match=message):
        config = create_tiny_config(env)
        jax.eval_shape(ppo.collect, KEY, trace_init(config), config)


@pytest.mark.parametrize("env", [Duel(), Nim(bonus_turn=True)], ids=["gymnax", "adapter"])
def test_check_env_accepts_a_valid_game(env):
    assert ppo.check_env(env) is None


class RewardsTheMover(Nim):
    def step(self, key, state, action, params):
        step = super().step(key, state, action, params)
        return step.replace(reward=abs(step.reward))


@pytest.mark.parametrize(
    ("env", "messages"),
    [
        (RewardsTheMover(), ["seems to be the mover's"]),
        (
            replace_obs(player=lambda s: 1 + s.time % 2, action_mask=lambda s: jnp.zeros(2, bool)),
            [
                "is 1 after a reset",
                "other than 0 and 1",
                "only one player ever moves",
                "no legal action",
            ],
        ),
    ],
)
def test_check_env_reports_a_broken_contract(env, messages):
    with pytest.raises(ValueError) as raised:
        ppo.check_env(env)
    assert str(raised.value).count("\n- ") == len(messages)
    assert all(message in str(raised.value) for message in messages)


@pytest.mark.parametrize("players", [(1, 0), (1, 2), (1, -1)])
def test_training_refuses_a_game_that_player_0_does_not_start(players):
    game = replace_obs(player=lambda state: jnp.array(players)[state.time % 2])
    with pytest.raises(ValueError, match="is 1 after a reset"):
        ppo.train(KEY, create_tiny_config(game))


def test_a_directory_of_a_game_does_not_resume_with_one_player():
    configs = [create_tiny_config(create_variant(is_turn_based=x)) for x in (True, False, True)]
    game, solitaire, same_game = (identify_runs(KEY, [config])[0] for config in configs)
    assert compare_identities(game, solitaire).changes
    assert not compare_identities(game, same_game).changes
