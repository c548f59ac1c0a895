"""Format 2 checkpoints with several agents, and with a pool of opponents."""

import shutil

import jax
import numpy as np
from runs import assert_same_run
from write_agent_samples import CONFIGS, KEY, SAVED_UPDATES, get_sample_path

import purejaxppo as ppo


def load_and_resume(name, directory):
    sample, config = get_sample_path(name, 2), CONFIGS[name]
    saved = ppo.load(sample, config)
    ppo.save(directory / "copy.safetensors", saved)
    assert_same_run(ppo.load(directory / "copy.safetensors", config), saved)
    shutil.copyfile(sample, directory / "checkpoint.safetensors")
    result = ppo.run(KEY, config, directory=directory, progress=False)
    assert result.state.update == 12
    np.testing.assert_array_equal(
        result.metrics.value_loss[:SAVED_UPDATES], saved.metrics.value_loss
    )
    return saved, result


def test_several_agents_resume_with_exact_means(tmp_path):
    saved, result = load_and_resume("agents", tmp_path)
    metrics, curve, expected = result.metrics, result.evaluations, [35, -35, 0, 6, 12]
    assert saved.state.workers.episode_sums[..., 1].all(), "episodes were in progress"
    np.testing.assert_allclose(metrics.episode_return, np.mean(expected), rtol=1e-5)
    assert (metrics.episode_length == 6).all() and (metrics.extras["team_cost"] == 6).all()
    assert np.isnan(metrics.agent_returns[:SAVED_UPDATES]).all()
    assert (metrics.agent_returns[SAVED_UPDATES + 1 :] == expected).all()
    assert (metrics.extras["success"][SAVED_UPDATES + 1 :] == 1).all()
    assert np.isnan(curve.agent_returns[0]).all() and (curve.agent_returns[1:] == expected).all()
    assert np.isfinite(curve.returns).all()


def test_a_pool_of_opponents_resumes_on_its_schedule(tmp_path):
    saved, result = load_and_resume("opponents", tmp_path)
    for history, expected in ((saved.state.pool_history, 2), (result.state.pool_history, 6)):
        assert (history.snapshot_count, history.last_update) == (expected, 2 * expected)
    newest = jax.tree.map(lambda x: x[0], result.state.opponents[0])
    jax.tree.map(np.testing.assert_array_equal, newest, result.policy.params["actor"])
