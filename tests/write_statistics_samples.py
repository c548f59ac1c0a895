"""Writes the format 1 samples of test_statistics_migration.py. It needs the code of release 0.1.0.

PYTHONPATH=RELEASE_CHECKOUT python tests/write_statistics_samples.py
"""

import json
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
from runs import create_tiny_config, stop_after

import purejaxppo as ppo

SAMPLE_DIRECTORY = Path(__file__).parent / "data" / "format-1-statistics"
KEY = jax.random.key(3)
RNG = np.random.default_rng(0)
# Some of these are past the observation clip.
VECTORS = (RNG.normal(0, 1, (16, 4)) * np.logspace(-2, 1, 16)[:, None]).astype(np.float32)
IMAGES = (RNG.random((16, 10, 10, 4)) < 0.1).astype(np.float32)


def create_gail_config():
    """A run with statistics in its policy, in its config's policy and in its reward state."""
    initial_policy = ppo.load(SAMPLE_DIRECTORY.parent / "format-1.safetensors").policy
    gail = ppo.GAIL((VECTORS / 100, np.zeros(16, np.int32)), hidden_sizes=(4,), batch_size=8)
    return create_tiny_config(updates=3, reward_model=gail, initial_policy=initial_policy)


def compute_gail_rewards(result):
    """The discriminator's rewards for fixed steps. No random stream affects them."""
    architecture = result.policy.architecture
    transitions = SimpleNamespace(
        active=None,
        obs=VECTORS[None] / 10,
        action=np.arange(16, dtype=np.int32)[None] % 2,
        done=np.zeros((1, 16), bool),
        input_specs=architecture.inputs,
        action_spec=architecture.action,
    )
    frozen = result.config.reward_model.replace(learning_rate=np.float32(0))
    return frozen.update(result.state.reward_state, transitions, KEY)[1].tolist()


def record_outputs(policy, obs):
    return {"actions": policy.act(obs).tolist(), "values": policy.value(obs).tolist()}


def write_samples():
    assert ppo.__version__ == "0.1.0"
    SAMPLE_DIRECTORY.mkdir(exist_ok=True)
    expected = {}

    with tempfile.TemporaryDirectory() as directory:
        ppo.run(KEY, create_gail_config(), directory=directory, **stop_after(2))
        shutil.copyfile(
            Path(directory) / "checkpoint.safetensors", SAMPLE_DIRECTORY / "gail.safetensors"
        )
    expected["gail"] = compute_gail_rewards(
        ppo.load(SAMPLE_DIRECTORY / "gail.safetensors", create_gail_config())
    )

    def train_with_gravity(gravity):
        return ppo.train(KEY, create_tiny_config(updates=2, env_params={"gravity": gravity}))

    batch = jax.vmap(train_with_gravity)(np.float32([9.8, np.nan]))
    ppo.save(SAMPLE_DIRECTORY / "batch.safetensors", batch)
    expected["batch"] = record_outputs(batch[0].policy, VECTORS)

    # Most of its pixels are constant, and the others are sparse.
    for network in ("mlp", "cnn"):
        fields = dict(actor=network, critic="shared", hidden_sizes=(2,), updates=2)
        policy = ppo.train(KEY, create_tiny_config("Breakout-MinAtar", **fields)).policy
        ppo.save(SAMPLE_DIRECTORY / f"{network}.safetensors", policy)
        expected[network] = record_outputs(policy, IMAGES)
    (SAMPLE_DIRECTORY / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write_samples()
