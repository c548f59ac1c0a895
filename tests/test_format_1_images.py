"""A format 1 policy keeps the uint8 scaling and the image layouts that it was trained with."""

import json

import jax
import numpy as np
import pytest
from format_1_images import CONFIG, SAMPLE, compute_outputs

import purejaxppo as ppo


@pytest.fixture(scope="module")
def result():
    return ppo.load(SAMPLE, CONFIG)


def assert_acts_as_saved(policy):
    actual = compute_outputs(policy)
    for name, expected in json.loads(SAMPLE.with_suffix(".json").read_text()).items():
        np.testing.assert_allclose(actual[name], expected, rtol=1e-4, atol=1e-7)


def test_a_policy_acts_as_saved_also_after_it_is_saved_again(result, tmp_path):
    assert_acts_as_saved(result.policy)
    ppo.save(tmp_path / "policy.safetensors", result.policy)
    assert_acts_as_saved(ppo.load(tmp_path / "policy.safetensors"))


def test_a_policy_keeps_its_encoding_as_an_initial_policy(result):
    config = CONFIG.replace(initial_policy=result.policy)
    policy = jax.eval_shape(ppo.init, jax.random.key(0), config).policy
    assert policy.architecture == result.policy.architecture
    assert all(spec.crop_image for spec in policy.architecture.inputs)


def test_a_policy_resumes_with_its_encoding(result):
    resumed = ppo.advance(result.state, CONFIG, 1)
    assert resumed.state.update == 3
    assert resumed.policy.architecture.inputs == result.policy.architecture.inputs
    assert "binary" not in resumed.policy.obs_stats
