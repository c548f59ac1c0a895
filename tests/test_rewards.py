"""Reward models, GAIL, fine-tuning and randomised environments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import spaces
from toys import Toy, create_toy_config, jit_unoptimized, trace_init

import purejaxppo as ppo

pytestmark = pytest.mark.optimized

KEY = jax.random.key(0)
LEARNING = {"num_envs": 32, "total_timesteps": 10_240, "learning_rate": 2e-2, "gamma": 0.0}


@struct.dataclass
class Prices:
    """Pays a price for each action, and counts its own updates."""

    prices: jax.Array

    def init(self, rng, sample):
        return 0

    def update(self, count, transitions, rng):
        extras = {"count": count + 1, "obs": transitions.obs, "reward": transitions.reward}
        return count + 1, self.prices[transitions.action], extras


@pytest.fixture(scope="module")
def population():
    env = Toy(show=lambda state, params: state.cue + 50, pay=lambda state, action, params: action)
    config = create_toy_config(env, **LEARNING)
    train = jax.vmap(lambda prices: ppo.train(KEY, config.replace(reward_model=Prices(prices))))
    return jit_unoptimized(train)(np.float32([[100, 0, 0], [0, 100, 0]]))


def test_each_run_learns_its_own_reward_and_reports_the_environments(population):
    np.testing.assert_allclose(population.metrics.episode_return[:, -1], [0, 3], atol=0.3)


def test_a_reward_model_keeps_state_sees_raw_transitions_and_comes_before_scaling(population):
    extras = population.metrics.extras
    assert population.state.reward_state.tolist() == [40, 40]
    assert extras["count"].tolist() == [list(range(1, 41))] * 2
    np.testing.assert_allclose(extras["obs"], 50, atol=0.2)
    np.testing.assert_allclose(extras["reward"][:, -1], [0, 1], atol=0.1)
    assert np.min(population.policy.return_stats.mean) > 50


def test_rewards_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match=r"\[num_steps, num_envs\]"):
        jax.eval_shape(
            ppo.train, KEY, create_toy_config(Toy(), reward_model=Prices(np.ones((3, 1))))
        )


def test_gail_imitates_each_expert_with_a_fixed_episode_length():
    obs = np.random.default_rng(0).uniform(-1, 1, (500, 3))
    experts = np.stack([50 + 30 * obs[:, :1], 50 - 30 * obs[:, :1]])
    # The environment's reward, which GAIL never reads, measures the distance to the first expert.
    env = Toy(spaces.Box(0, 100, (1,)), pay=lambda s, a, _: jnp.abs(a - 50 - 30 * s.cue[0]) / 3)
    config = create_toy_config(env, **LEARNING | {"total_timesteps": 25_600, "num_epochs": 2})

    def imitate(actions, rate, bias):
        gail = ppo.GAIL((obs, actions), rate, bias, hidden_sizes=[16], batch_size=64)
        return ppo.train(KEY, config.replace(reward_model=gail)).metrics

    rates, biases = np.float32([1e-2, 1e-2, 0]), np.float32([1, -1, 0])
    metrics = jax.jit(jax.vmap(imitate))(experts[[0, 1, 0]], rates, biases)
    same, opposite, _ = metrics.episode_return[:, -1]
    assert same < 10
    assert opposite == pytest.approx(30, abs=8)
    rewards, loss = (np.asarray(metrics.extras[n]) for n in ("gail_reward", "discriminator_loss"))
    assert rewards[0].min() > 0 > rewards[1].max()
    assert loss[0].min() < 0.6
    np.testing.assert_allclose(loss[2], np.log(2), atol=0.01)


def test_gail_ignores_the_reward_and_without_demonstrated_actions_the_action():
    config = create_toy_config(Toy())
    shapes = jax.eval_shape(ppo.collect, KEY, trace_init(config), config)[1]
    rollout = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)
    gail = ppo.GAIL((np.zeros((5, 3)), None), hidden_sizes=())
    score = jit_unoptimized(lambda rollout: gail.update(gail.init(KEY, rollout), rollout, KEY)[1])
    other = rollout.replace(reward=rollout.reward * np.nan, action=rollout.action * 0)
    assert score(rollout).tolist() == score(other).tolist()
    assert score(rollout).tolist() != score(rollout.replace(obs=rollout.obs * 0)).tolist()


@pytest.mark.parametrize(
    ("demonstrations", "options", "message"),
    [
        (np.zeros((5, 3)), {}, "must be a pair"),
        ((np.zeros((5, 4)), np.zeros(5)), {}, r"must end in \(3,\)"),
        ((np.zeros((5, 3)), np.zeros(4)), {}, "different batch axes"),
        ((np.zeros((2, 5, 3)), np.zeros((2, 5))), {}, "exactly one"),
        ((np.zeros((0, 3)), np.zeros(0)), {}, "at least one step"),
        (None, {"survival_bias": 2.0}, "between -1 and 1"),
        (None, {"batch_size": 0}, "batch_size"),
        (None, {"learning_rate": -0.1}, "learning_rate"),
    ],
)
def test_gail_refuses_invalid_arguments(demonstrations, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace_init(create_toy_config(PLAIN, reward_model=ppo.GAIL(demonstrations, **options)))


PLAIN = Toy()
CARTPOLE = ppo.Config(
    "CartPole-v1",
    total_timesteps=102_400,
    learning_rate=3e-3,
    hidden_sizes=(32,),
    num_minibatches=4,
)


@pytest.fixture(scope="module")
def expert():
    return ppo.train(KEY, CARTPOLE).policy


def test_gail_balances_cartpole_from_ten_episodes(expert):
    gail = ppo.GAIL(ppo.demonstrate(KEY, expert, CARTPOLE, 10))
    config = ppo.Config("CartPole-v1", total_timesteps=200_000, learning_rate=1e-3)
    policy = ppo.train(KEY, config.replace(reward_model=gail)).policy
    assert ppo.evaluate(KEY, policy, config, 32).returns.mean() >= 450


def test_a_warm_start_is_the_policy_and_a_larger_coefficient_stays_nearer_to_it(expert):
    config = CARTPOLE.replace(
        initial_policy=expert,
        ent_coef=1.0,  # moves the policy away from the expert
        total_timesteps=20_480,
    )

    def tune(coef, rate):
        changes = {"reference_policy": expert, "reference_kl_coef": coef, "learning_rate": rate}
        result = ppo.train(KEY, config.replace(**changes))
        return result.metrics.extras["reference_kl"], result.policy

    coefs, rates = np.float32([0, 1, 10, 0]), np.float32([3e-3, 3e-3, 3e-3, 0])
    kl, policies = jax.jit(jax.vmap(tune))(coefs, rates)
    unconstrained, weak, strong, frozen = np.asarray(kl)
    assert unconstrained[-1] > 2 * weak[-1] > 4 * strong[-1] > 0
    # Only the normaliser of the run that has rate 0 changes, and the reference's does not.
    assert abs(frozen[0]) < 1e-6 < frozen[-1]
    jax.tree.map(np.testing.assert_array_equal, policies[3].params, expert.params)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_sizes": (8,)}, "hidden_sizes"),
        ({"memory": "gru"}, "networks that it was trained with"),
        ({"env": "Acrobot-v1"}, "action=<2 choices>, but .* have <3 choices>; they must match"),
    ],
)
def test_a_warm_start_that_does_not_fit_is_refused(expert, changes, message):
    with pytest.raises(ValueError, match=message):
        trace_init(CARTPOLE.replace(initial_policy=expert, **changes))


def sample_params(rng, params):
    gain, limit = jax.random.uniform(rng, (2,))
    return params.replace(gain=gain, max_steps_in_episode=jnp.where(limit < 0.5, 3, 140))


@pytest.fixture(scope="module")
def randomized():
    """Shows its gain and the time, and pays its gain. An episode has 3 steps or 140."""
    env = Toy(
        show=lambda state, params: jnp.array([params.gain, state.time]),
        pay=lambda state, action, params: params.gain,
    )
    config = create_toy_config(env, randomize=sample_params, num_envs=16, total_timesteps=128)
    return jit_unoptimized(ppo.init)(KEY, config), config


def test_every_training_episode_has_params_of_its_own(randomized):
    _, rollout = jit_unoptimized(ppo.collect)(KEY, *randomized)
    gains, done = np.asarray(rollout.obs)[..., 0], np.asarray(rollout.done)
    assert done.any()
    assert ((gains[1:] != gains[:-1]) == done[:-1]).all()
    assert len(np.unique(gains)) == 16 + done[:-1].sum()
    np.testing.assert_array_equal(rollout.reward, gains)


def test_every_evaluated_episode_has_params_of_its_own(randomized):
    state, config = randomized
    evaluation = ppo.evaluate(KEY, state.policy, config, 16)
    assert set(evaluation.lengths.tolist()) == {3, 140}
    assert len(np.unique(evaluation.returns)) == 16


def test_demonstrations_are_whole_episodes_with_the_policys_actions(randomized):
    state, config = randomized
    obs, action = map(np.asarray, ppo.demonstrate(KEY, state.policy, config, 16))
    episodes = np.split(obs[:, 1], np.flatnonzero(obs[:, 1] == 0)[1:])
    assert len(episodes) == 16
    assert {tuple(times) for times in episodes} == {tuple(range(3)), tuple(range(140))}
    np.testing.assert_array_equal(action, state.policy.act(obs))
