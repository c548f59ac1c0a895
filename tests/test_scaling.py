"""Learning does not depend on the scale or offset of observations, or on the scale of rewards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment
from probes import (
    CONTINUOUS_PROBE,
    UNREACHABLE_STEP,
    Probe,
    State,
    assert_trees_close,
    create_small_config,
)

import purejaxppo as ppo
from purejaxppo.maths.normalize import (
    Moments,
    scale_observation,
    scale_rewards,
    standardize_advantages,
    standardize_minibatch,
)

KEY = jax.random.key(0)
assert_close = np.testing.assert_allclose


@struct.dataclass
class CueParams(environment.EnvParams):
    max_steps_in_episode: int = UNREACHABLE_STEP
    episode_length: int = 1
    obs_scale: float = 1.0
    obs_offset: float = 0.0  # in units of obs_scale
    reward_scale: float = 1.0
    cue_scale: float = 1.0


class CueEnv(Probe):
    """Only the last step has a reward: 2 for the action that equals the cue, otherwise 1.

    The features are 1 + cue on the last step and 0 before it, and a constant. With `cue_scale=0`
    the cue is always 0.
    """

    default_params = CueParams()

    def reset_env(self, key, params):
        state = State(time=jnp.int32(0), cue=jax.random.bernoulli(key) * params.cue_scale)
        return self.get_obs(state, params), state

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        terminated = state.time >= params.episode_length
        reward = params.reward_scale * terminated * (1.0 + (action == state.cue))
        return self.get_obs(state, params), state, reward, terminated, {}

    def get_obs(self, state, params):
        is_last_step = state.time == params.episode_length - 1
        features = jnp.array([is_last_step * (1 + state.cue), 3.0])
        return (features + params.obs_offset) * params.obs_scale


CUE_ENV = CueEnv()
CONFIG = create_small_config(CUE_ENV, updates=20, env_params=CueParams(), learning_rate=1e-2)


def train_with_params(config=CONFIG, **params):
    return ppo.train(KEY, config.replace(env_params=CueParams(**params)))


def draw_log_uniform(rng, low_exponent, high_exponent):
    return float(10 ** rng.uniform(low_exponent, high_exponent))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("episode_length", [1, 4])
def test_training_is_invariant_to_scales_and_offsets(seed, episode_length):
    rng = np.random.default_rng(seed)
    obs_scale, reward_scale = draw_log_uniform(rng, -28, 24), draw_log_uniform(rng, -28, 28)
    obs_offset = float(rng.choice([-1, 1]) * draw_log_uniform(rng, -1, 6))
    expected = train_with_params(episode_length=episode_length)
    actual = train_with_params(
        episode_length=episode_length,
        obs_scale=obs_scale,
        obs_offset=obs_offset,
        reward_scale=reward_scale,
    )
    # The observations themselves are rounded in proportion to the offset.
    tolerance = 1e-4 + 1e-6 * abs(obs_offset)
    for name in ("value_loss", "entropy", "grad_norm"):
        first_updates = (getattr(result.metrics, name)[:2] for result in (actual, expected))
        assert_close(*first_updates, rtol=tolerance, err_msg=name)
    assert actual.metrics.episode_return[-1] / reward_scale > 1.9
    obs = (np.array([[1.0, 3.0], [2.0, 3.0]]) + obs_offset) * obs_scale
    assert actual.policy.act(obs).tolist() == [0, 1]
    assert_close(actual.policy.value(obs) / reward_scale, 2, rtol=0.1)


@pytest.mark.parametrize(("obs_scale", "reward_scale"), [(1e-8, 1.0), (1.0, 1e20), (1e20, 1e-8)])
def test_extreme_scales_learn(obs_scale, reward_scale):
    result = train_with_params(obs_scale=obs_scale, reward_scale=reward_scale)
    assert result.metrics.episode_return[-1] / reward_scale > 1.9
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result.metrics))


@pytest.mark.parametrize("cue_scale", [0.0, 1.0])
def test_a_sparse_reward_and_a_sparse_feature_are_learnt(cue_scale):
    result = train_with_params(ppo.Config(CUE_ENV), episode_length=500, cue_scale=cue_scale)
    assert np.nanmean(result.metrics.episode_return[-40:]) > 1.9


def accumulate_moments(samples, batch_count):
    stats, add_samples = (
        Moments.create_empty(samples.shape[1:]),
        jax.jit(Moments.add_samples, static_argnums=2),
    )
    for batch in np.split(samples.astype(np.float32), batch_count):
        stats = add_samples(stats, batch, len(batch))
    return stats


@pytest.mark.parametrize("period", [500, 20_000])
def test_rare_values_keep_their_ratio(period):
    samples = np.zeros(200_000)
    samples[period - 1 :: period] = np.resize([1, 2], len(samples) // period)
    stats, values = accumulate_moments(samples, 100), jnp.array([1.0, 2.0])
    for low, high in (scale_rewards(values, stats), scale_observation(values, stats)):
        assert_close(high / low, 2, rtol=0.01)
        assert 5 < high < 10


@pytest.mark.parametrize("constant", [0.0, 0.1, -3e-25, 7e25])
def test_a_constant_feature_maps_to_zero(constant):
    stats = accumulate_moments(np.full(3000, constant), 3)
    assert (stats.mean, stats.std) == (np.float32(constant), 0)
    assert scale_observation(jnp.array([constant, 1.0]), stats).tolist() == [0, 0]


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
def test_pooled_statistics_are_those_of_all_elements(scale):
    samples = np.random.default_rng(0).normal(np.arange(6).reshape(3, 2), 1, (400, 3, 2)) * scale
    pooled = accumulate_moments(samples, 2).pool_axes((0,))
    assert_close(pooled.mean[0], samples.mean((0, 1)), rtol=1e-5)
    assert_close(pooled.scale[0], samples.std((0, 1)), rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-25, 1e-6, 1e25])
def test_advantages_are_standardised_at_any_scale(scale):
    advantages = scale * jnp.array([1.0, 3.0])
    stats = Moments.from_samples(advantages)
    assert_close(standardize_advantages(advantages, stats, stats), [-1, 1], rtol=1e-5)
    # Next to much larger targets, the same advantages are rounding errors.
    target_stats = Moments.from_samples(1e9 * advantages)
    assert abs(standardize_advantages(advantages, stats, target_stats)).max() < 1e-3


def test_fine_tuning_does_not_depend_on_the_reward_scale_of_the_source_task():
    source = train_with_params().policy
    config = CONFIG.replace(initial_policy=source)
    expected, actual = train_with_params(config), train_with_params(config, reward_scale=0.01)
    assert_close(actual.metrics.value_loss[:2], expected.metrics.value_loss[:2], rtol=1e-3)
    assert_close(actual.policy.value([2.0, 3.0]), 0.02, rtol=0.05)
    assert ppo.init(KEY, config).policy.value([2.0, 3.0]) == source.value([2.0, 3.0])


def test_log_std_init_replaces_that_of_the_initial_policy_unless_it_is_the_default():
    source = ppo.init(KEY, create_small_config(CONTINUOUS_PROBE, log_std_init=-2.0)).policy
    config = create_small_config(CONTINUOUS_PROBE, initial_policy=source)
    assert_trees_close(ppo.init(KEY, config).policy.params, source.params)
    actor = ppo.init(KEY, config.replace(log_std_init=0.25)).policy.params["actor"]
    assert (actor["log_std"], source.params["actor"]["log_std"]) == (0.25, -2)


def test_a_non_finite_reset_observation_leaves_the_statistics_finite():
    state = ppo.init(KEY, CONFIG.replace(env_params=CueParams(obs_scale=np.inf)))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.policy.obs_stats))


@pytest.mark.parametrize(
    ("advantages", "expected"),
    [([1, 2, 3], [-1, 0, 1]), ([0, 1e-8, 2e-8], [-0.5, 0, 0.5]), ([4, 4], [0, 0]), ([5], [5])],
)
def test_a_minibatch_is_standardized_as_in_stable_baselines3(advantages, expected):
    actual = standardize_minibatch(jnp.float32(advantages), len(advantages), lambda tree: tree)
    assert_close(actual, expected, atol=1e-6)
