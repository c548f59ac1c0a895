"""Format 1 statistics scale as they did when they were saved."""

import json
import shutil

import numpy as np
import pytest
from runs import get_raw_arrays
from write_statistics_samples import (
    IMAGES,
    KEY,
    SAMPLE_DIRECTORY,
    VECTORS,
    compute_gail_rewards,
    create_gail_config,
)

import purejaxppo as ppo

EXPECTED = json.loads((SAMPLE_DIRECTORY / "expected.json").read_text())


def assert_outputs_match(policy, obs, expected):
    assert policy.act(obs).tolist() == expected["actions"]
    np.testing.assert_allclose(policy.value(obs), expected["values"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("network", ["mlp", "cnn"])
def test_a_policy_with_constant_and_sparse_features_acts_as_saved(network, tmp_path):
    policy = ppo.load(SAMPLE_DIRECTORY / f"{network}.safetensors")
    assert_outputs_match(policy, IMAGES, EXPECTED[network])
    ppo.save(tmp_path / "format-2.safetensors", policy)
    assert_outputs_match(ppo.load(tmp_path / "format-2.safetensors"), IMAGES, EXPECTED[network])


def test_a_batch_acts_as_saved_and_resumes():
    batch = ppo.load(SAMPLE_DIRECTORY / "batch.safetensors")
    assert batch.diverged.tolist() == [False, True]
    assert batch.policy.divergence.update.tolist() == [0, 1]
    assert batch.config.backend == "auto"
    assert_outputs_match(batch[0].policy, VECTORS, EXPECTED["batch"])
    config = batch[0].config.replace(anneal_lr=False)
    assert ppo.advance(batch[0].state, config, 1).state.update == 3


def test_a_gail_run_resumes_with_the_same_discriminator_inputs(tmp_path):
    shutil.copyfile(SAMPLE_DIRECTORY / "gail.safetensors", tmp_path / "checkpoint.safetensors")
    config = create_gail_config()
    saved = ppo.load(tmp_path, config)
    np.testing.assert_allclose(compute_gail_rewards(saved), EXPECTED["gail"], rtol=1e-5)
    resumed = ppo.run(KEY, config, directory=tmp_path)
    assert resumed.state.update == 3
    before, after = (get_raw_arrays(x.state.reward_state.stats) for x in (saved, resumed))
    assert before == after
