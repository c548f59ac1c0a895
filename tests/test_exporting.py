import subprocess
import sys
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import pytest
from precision import get_tolerance
from synthetic_data import RNG, make_policy, numbers

import purejaxppo as ppo
from purejaxppo.envs.specs import ActionSpec
from purejaxppo.support.trees import flatten_with_names


def create_nested_obs(count):
    return {
        "arm": {"joints": numbers(count, 3), "grips": RNG.random((count, 2)) < 0.5},
        "camera": RNG.integers(0, 256, (count, 4, 4, 1), np.uint8),
        "action_mask": np.array([[True, False, True, True]] * count),
        "secret": numbers(count, 2),
    }


def export_and_load(policy, directory, **options):
    ppo.export(directory / "new" / "policy.jax", policy, **options)
    return jax.export.deserialize(bytearray((directory / "new" / "policy.jax").read_bytes()))


@pytest.fixture(scope="module")
def continuous():
    return make_policy(numbers(2, 3), ActionSpec((2,)))


def test_a_process_without_this_package_acts_on_any_batch_size(continuous, tmp_path):
    assert export_and_load(continuous, tmp_path).platforms == ("cpu", "cuda", "tpu")
    obs = numbers(7, 3)
    np.save(tmp_path / "obs.npy", obs)
    script = """
import sys
sys.modules.update(purejaxppo=None, flax=None, gymnax=None)
import jax, numpy as np
act = jax.export.deserialize(bytearray(open("new/policy.jax", "rb").read())).call
obs = np.load("obs.npy")
np.save("actions.npy", np.concatenate([act(obs[:1]), act(obs[1:])]))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = continuous.act(obs)
    assert np.ptp(expected[:, 0]) > 1
    np.testing.assert_allclose(
        np.load(tmp_path / "actions.npy"), expected, atol=get_tolerance(1e-4)
    )


def test_a_sampling_export_takes_a_key(continuous, tmp_path):
    act, obs, key = (
        export_and_load(continuous, tmp_path, deterministic=False).call,
        numbers(7, 3),
        jax.random.key(3),
    )
    np.testing.assert_allclose(act(obs, key), continuous.act(obs, key), atol=get_tolerance(1e-4))
    assert not np.allclose(act(obs, key), continuous.act(obs), atol=1e-2)


def test_a_dict_observation_needs_only_the_actors_keys_and_the_mask(tmp_path):
    policy = make_policy(
        create_nested_obs(2), ActionSpec((), (4,)), actor="cnn", actor_inputs=("arm", "camera")
    )
    obs = create_nested_obs(64)
    public = {key: value for key, value in obs.items() if key != "secret"}
    actions = export_and_load(policy, tmp_path).call(public)
    np.testing.assert_array_equal(actions, policy.act(obs))
    assert set(actions.tolist()) <= {0, 2, 3}


class Observation(NamedTuple):
    near: np.ndarray
    far: np.ndarray


class NamedTupleTorso(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(4)(obs.near - obs.far)


def test_a_module_that_reads_a_named_tuple_is_exported_to_take_a_dict(tmp_path):
    obs = Observation(numbers(5, 3), numbers(5, 3))
    policy = make_policy(obs, ActionSpec((2,)), actor=NamedTupleTorso())
    actions = export_and_load(policy, tmp_path, like=obs).call(obs._asdict())
    np.testing.assert_allclose(actions, policy.act(obs), atol=get_tolerance(1e-4))


def test_multi_discrete_actions_are_exported(tmp_path):
    policy, obs = make_policy(numbers(2, 3), ActionSpec((2,), (2, 3))), numbers(16, 3)
    act, key = export_and_load(policy, tmp_path, deterministic=False).call, jax.random.key(1)
    np.testing.assert_array_equal(act(obs, key), policy.act(obs, key))


def test_memory_is_one_array_that_is_reset_where_an_episode_starts(tmp_path):
    policy = make_policy(numbers(2, 3), ActionSpec((2,)), memory="lstm")
    program = export_and_load(policy, tmp_path)
    memory = policy.initial_memory(3)
    flat_memory = np.ones((3, program.in_avals[-2].shape[1]), np.float32)
    assert flat_memory.size == sum(x.size for x in flatten_with_names(memory["actor"]).values())
    for start in np.array([[1, 1, 1], [0, 0, 0], [0, 1, 0], [0, 0, 0]], bool):
        obs = numbers(3, 3)
        expected, memory = policy.step(memory, obs, episode_start=start)
        action, flat_memory = program.call(obs, flat_memory, start)
        np.testing.assert_allclose(action, expected, atol=get_tolerance(1e-4))


def test_only_one_policy_is_exported(continuous, tmp_path):
    with pytest.raises(ValueError, match=r"policy\[i\]"):
        ppo.export(tmp_path / "p", jax.tree.map(lambda x: np.stack([x, x]), continuous))
    with pytest.raises(TypeError, match=r"result\.policy"):
        ppo.export(tmp_path / "p", continuous.params)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name",
    ["p.onnx.gz", "p.pt", "p.PT", "p.tflite", "p.h5", "p.npz", "p.pkl", "p.mlir", "p.jax.gz"],
)
def test_the_suffix_of_another_format_is_refused(continuous, tmp_path, name):
    (tmp_path / name).write_bytes(b"earlier model")
    with pytest.raises(ValueError, match=r"ONNX or the jax\.export format.*\.jaxexport"):
        ppo.export(tmp_path / name, continuous)
    assert (tmp_path / name).read_bytes() == b"earlier model"


def test_a_version_number_is_not_a_suffix_and_a_directory_is_refused(continuous, tmp_path):
    ppo.export(tmp_path / "policy-1.2", continuous)
    assert jax.export.deserialize(bytearray((tmp_path / "policy-1.2").read_bytes())).platforms
    with pytest.raises(IsADirectoryError, match="name a file"):
        ppo.export(tmp_path, continuous)
