"""A run that stops learning is reported, on every path that can raise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import UNREACHABLE_STEP, Params, assert_trees_close, create_small_config

import purejaxppo as ppo

KEY = jax.random.key(0)
CONFIG = create_small_config(updates=2)
FAILING_CONFIG = CONFIG.replace(env_params=Params(step_reward=np.inf))


def test_train_raises_with_the_result():
    with pytest.raises(FloatingPointError, match=r"the rewards became NaN .* update 1") as raised:
        ppo.train(rng=KEY, config=FAILING_CONFIG)
    assert raised.value.result.diverged
    assert raised.value.result.metrics.episodes.shape == (2,)


def test_train_sets_the_flag_inside_a_trace():
    assert jax.jit(ppo.train)(KEY, FAILING_CONFIG).diverged


@pytest.fixture(scope="module")
def states():
    """A [1, 2] batch of states, after 0 and 2 of the run's 2 updates."""
    states = (ppo.init(KEY, CONFIG), ppo.train(KEY, CONFIG).state)
    return jax.tree.map(lambda *leaves: np.stack(leaves)[None], *states)


def advance_once(state):
    return ppo.advance(state, CONFIG, 1)


def test_a_vmapped_advance_past_num_updates_raises(states):
    with pytest.raises(ValueError, match="2 updates are done and 1 more"):
        jax.vmap(advance_once)(states[0])
    with pytest.raises(ValueError, match="2 updates are done and 1 more"):
        jax.vmap(jax.vmap(advance_once))(states)
    with pytest.raises(ValueError, match="3 more would pass the run's 2"):
        jax.eval_shape(lambda state: ppo.advance(state, CONFIG, 3), states[0, 0])


def test_a_jitted_advance_past_num_updates_is_a_failed_update(states):
    results = jax.jit(jax.vmap(advance_once))(states[0])
    assert results.diverged.tolist() == [False, True]
    assert "exceeded config.num_updates" in results[1].state.divergence.describe()
    assert_trees_close(results[1].policy.obs_stats, states[0, 1].policy.obs_stats)


def test_a_nan_reward_fails_only_its_own_update():
    params = Params(max_steps_in_episode=UNREACHABLE_STEP)
    state = ppo.init(KEY, CONFIG.replace(env_params=params))
    # Each reward is inf + inf * 0, which is NaN; a NaN in env_params itself would be refused.
    for step_params in (params.replace(terminal_reward=np.inf, step_reward=np.inf), params):
        with pytest.raises(FloatingPointError) as raised:
            ppo.advance(state, CONFIG.replace(env_params=step_params), 1)
        state = raised.value.result.state
    assert state.policy.return_stats.count.value == CONFIG.rollout_size


@pytest.fixture(scope="module")
def batch():
    """Three runs, of which the second has diverged."""
    passed = ppo.train(KEY, CONFIG)
    with pytest.raises(FloatingPointError) as raised:
        ppo.train(KEY, FAILING_CONFIG)
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), passed, raised.value.result, passed)


def test_saving_a_batch_keeps_all_runs_and_names_the_failed_ones(batch, tmp_path):
    path = tmp_path / "batch.safetensors"
    with pytest.warns(RuntimeWarning, match="1 of 3 runs diverged.* in run 1, the rewards"):
        ppo.save(path, batch)
    assert ppo.load(path).diverged.tolist() == [False, True, False]
    with pytest.warns(RuntimeWarning, match="in run 1, the rewards"):
        ppo.save(path, batch.policy)
    with pytest.raises(FloatingPointError, match="training diverged"):
        ppo.export(tmp_path / "policy.jaxexport", ppo.load(path)[1])


def evaluate_returns(policy):
    return ppo.evaluate(KEY, policy, CONFIG, 2).returns


def test_evaluating_a_batch_names_the_failed_runs(batch):
    with pytest.raises(FloatingPointError, match="1 of 3 runs diverged, at batch indices 1:"):
        jax.vmap(evaluate_returns)(batch.policy)
    with pytest.raises(FloatingPointError, match=r"at batch indices \(0, 1\):"):
        jax.vmap(jax.vmap(evaluate_returns))(batch[None].policy)
    with pytest.raises(FloatingPointError, match="training diverged"):
        evaluate_returns(batch[1].policy)
    assert (jax.vmap(evaluate_returns)(batch[~batch.diverged].policy) == 5).all()
    assert (evaluate_returns(batch[1].policy.clear_divergence()) == 5).all()


def test_a_jitted_evaluation_gives_nan_for_the_failed_runs(batch):
    returns = jax.jit(jax.vmap(evaluate_returns))(batch.policy)
    np.testing.assert_array_equal(returns[:, 0], [5, np.nan, 5])
