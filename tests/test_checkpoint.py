import dataclasses
import json
import shutil
from pathlib import Path

import flax.linen as nn
import flax.struct
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from gymnax.environments import spaces
from runs import CONFIG, assert_same_run, create_tiny_config, get_raw_arrays, stop_after

import purejaxppo as ppo
from purejaxppo.loop.training import advance_up_to
from purejaxppo.runtime.checkpoint import FORMAT_VERSION

KEY = jax.random.key(3)
OBS = jnp.linspace(-1, 1, 12).reshape(3, 4)


@pytest.fixture(scope="module")
def trained():
    return ppo.run(KEY, CONFIG, **stop_after(2))


def run_remaining_updates(state, config):
    """The remaining updates, by the program that `run` has compiled."""
    return advance_up_to(state, config, np.int32(10), config.num_updates)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "saved.safetensors"


def save_and_load(file, value, config=None):
    ppo.save(file, value)
    return ppo.load(file, config)


def test_a_policy_round_trips(file, trained):
    policy = save_and_load(file, trained.policy)
    assert jax.tree.structure(policy) == jax.tree.structure(trained.policy)
    assert get_raw_arrays(policy) == get_raw_arrays(trained.policy)
    np.testing.assert_array_equal(policy.value(OBS), trained.policy.value(OBS))


def test_a_result_round_trips_and_resumes(file, trained):
    result = save_and_load(str(file), trained)
    assert jax.tree.structure(result) == jax.tree.structure(trained)
    assert_same_run(result, trained)
    assert repr(result.config) == repr(CONFIG)
    assert_same_run(
        run_remaining_updates(result.state, result.config),
        run_remaining_updates(trained.state, CONFIG),
    )


def test_a_batch_and_one_of_its_runs_round_trip(file, trained):
    other = ppo.run(KEY, CONFIG.replace(learning_rate=0.01), **stop_after(2))
    batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), trained, other)
    loaded = save_and_load(file, batch)
    assert len(loaded) == 2
    assert jax.tree.structure(loaded) == jax.tree.structure(batch)
    np.testing.assert_allclose(loaded.config.learning_rate, [3e-4, 0.01])
    assert get_raw_arrays(save_and_load(file, batch.policy)[1]) == get_raw_arrays(other.policy)
    indexed = save_and_load(file, batch[1])
    assert_same_run(indexed, other)
    assert indexed.config.learning_rate == 0.01
    np.testing.assert_array_equal(indexed.policy.act(OBS, KEY), other.policy.act(OBS, KEY))


def test_any_safetensors_reader_sees_named_arrays(file, trained):
    ppo.save(file, trained)
    arrays = safetensors.numpy.load_file(file)
    np.testing.assert_array_equal(
        arrays["state/policy/params/actor/head/kernel"],
        trained.policy.params["actor"]["head"]["kernel"],
    )
    assert arrays["metrics/value_loss"].shape == (2,)


def test_arrays_that_are_not_contiguous_keep_their_values(file, trained):
    policy = jax.tree.map(lambda x: np.asfortranarray(x) if x.ndim else x, trained.policy)
    assert get_raw_arrays(save_and_load(file, policy)) == get_raw_arrays(trained.policy)


def test_a_gymnax_params_object_needs_no_config(file, trained):
    params = gymnax.make("CartPole-v1")[1].replace(gravity=3.0)
    result = save_and_load(
        file, trained.replace(config=jax.jit(lambda c: c)(CONFIG.replace(env_params=params)))
    )
    assert (type(result.config.env_params), result.config.env_params.gravity) == (type(params), 3)
    assert_same_run(result, trained)


def test_every_flipped_byte_is_detected_or_harmless(file, trained):
    ppo.save(file, trained.policy)
    content, detected_count = file.read_bytes(), 0
    positions = range(0, len(content), 13)
    for position in positions:
        damaged = bytearray(content)
        damaged[position] ^= 0x10
        file.write_bytes(damaged)
        try:
            assert get_raw_arrays(ppo.load(file)) == get_raw_arrays(trained.policy)
        except ValueError as error:
            assert "saved.safetensors is damaged" in str(error)
            detected_count += 1
    assert detected_count > 0.95 * len(positions)


@pytest.mark.parametrize(
    "content", [b"", b"hello", b"\x80\x04pickle" * 9, safetensors.numpy.save({"a": np.ones(2)})]
)
def test_other_files_are_refused(file, content):
    file.write_bytes(content)
    with pytest.raises(ValueError, match="not a file that purejaxppo saved"):
        ppo.load(file)


def test_a_newer_format_asks_for_an_upgrade(file):
    safetensors.numpy.save_file({}, file, {"purejaxppo_format": str(FORMAT_VERSION + 1)})
    with pytest.raises(ValueError, match=f"has format {FORMAT_VERSION + 1}.*upgrade"):
        ppo.load(file)


def test_invalid_arguments_are_refused(file, tmp_path, trained):
    with pytest.raises(TypeError, match="path comes first"):
        ppo.save(trained, file)
    with pytest.raises(TypeError, match="not State"):
        ppo.save(file, trained.state)
    with pytest.raises(TypeError, match="inside jit"):
        jax.jit(lambda policy: ppo.save(file, policy))(trained.policy)
    with pytest.raises(IsADirectoryError, match="name a file"):
        ppo.save(tmp_path, trained)
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        ppo.load(tmp_path)
    with pytest.raises(FileNotFoundError, match=file.name):
        ppo.load(file)
    assert list(tmp_path.iterdir()) == []
    ppo.save(tmp_path / "new" / "directory" / "policy", trained.policy)


@dataclasses.dataclass(frozen=True)
class UnusualEnv:
    """A dict observation, and a state with a typed key, bfloat16 and an empty array."""

    width: int = 2

    def reset(self, key, params):
        state = {
            "key": key,
            "a/b": jnp.zeros(self.width, jnp.bfloat16),
            "rest": (jnp.zeros((), jnp.bfloat16), jnp.zeros(0), None),
        }
        return self.observe(state), state

    def observe(self, state):
        return {"x": jax.random.normal(state["key"], (3,)), "flag": state["a/b"][:1] > 1}

    def step(self, key, state, action, params):
        state = state | {"key": jax.random.split(state["key"])[0], "a/b": state["a/b"] + 0.5}
        obs = self.observe(state)
        return obs, state, action[0], False, obs["x"][0] > 1, {"final_observation": obs}

    def action_space(self, params):
        return spaces.Box(-2.0, 2.0, (1,))


class Torso(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.tanh(nn.Dense(4)(obs["x"]))


@flax.struct.dataclass
class WeightedLoss:
    weight: float

    def __call__(self, outputs, batch, config):
        return self.weight * ppo.ppo_loss(outputs, batch, config)[0], {"weight": self.weight}


CUSTOM = create_tiny_config(
    UnusualEnv(),
    updates=4,
    actor=Torso(),
    memory="lstm",
    memory_size=4,
    loss=WeightedLoss(2.0),
    optimizer=optax.rmsprop,
    schedules={"gamma": optax.linear_schedule(1.0, 0.5, 1)},
)
DICT_OBS = {"x": jnp.ones(3), "flag": jnp.ones(1, bool)}


@pytest.fixture(scope="module")
def custom(tmp_path_factory):
    directory = tmp_path_factory.mktemp("custom")
    return directory, ppo.run(KEY, CUSTOM, directory=directory, **stop_after(2))


def test_a_run_of_the_user_s_classes_loads_without_them(custom, file):
    directory, result = custom
    loaded = ppo.load(directory)
    assert_same_run(loaded, result)
    assert (loaded.config.memory, loaded.config.gamma) == ("lstm", 0.99)
    assert "<UnusualEnv, which needs load(path, config)>" in repr(loaded)
    advice = r"load\(path, config\)"
    with pytest.raises(ValueError, match=f"cannot hold Torso.*{advice}"):
        loaded.policy.step(loaded.policy.initial_memory(), DICT_OBS)
    with pytest.raises(ValueError, match=f"cannot hold UnusualEnv.*{advice}"):
        ppo.evaluate(KEY, result.policy, loaded.config)
    with pytest.raises(ValueError, match=advice):
        ppo.advance(loaded.state, loaded.config, 1)
    with pytest.raises(ValueError, match=advice):
        ppo.advance(loaded.state, CUSTOM, 1)
    assert_same_run(save_and_load(file, loaded, CUSTOM), result)


def test_load_restores_objects_from_the_config(custom, file):
    directory, result = custom
    loaded = ppo.load(directory, CUSTOM)
    assert jax.tree.structure(loaded) == jax.tree.structure(result)
    assert loaded.config.loss.weight == 2
    policy = save_and_load(file, result.policy, CUSTOM)
    memory = policy.initial_memory()
    assert get_raw_arrays(policy.step(memory, DICT_OBS)) == get_raw_arrays(
        result.policy.step(memory, DICT_OBS)
    )
    with pytest.raises(ValueError, match=r"the run used actor=.*Torso.*has 'mlp'"):
        ppo.load(file, CUSTOM.replace(actor="mlp"))


def test_a_run_with_custom_objects_resumes_bitwise(custom, tmp_path):
    (tmp_path / "checkpoint.safetensors").write_bytes(
        (custom[0] / "checkpoint.safetensors").read_bytes()
    )
    with pytest.raises(ValueError, match="loss/weight was 2 and is now 3"):
        ppo.run(KEY, CUSTOM.replace(loss=WeightedLoss(3.0)), directory=tmp_path)
    assert_same_run(ppo.run(KEY, CUSTOM, directory=tmp_path), ppo.run(KEY, CUSTOM))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"env": UnusualEnv(3)}, r"environment's state has changed: .*a/b.*\[4, 2\].*\[4, 3\]"),
        ({"optimizer": optax.adam}, "optimiser's state has changed"),
    ],
)
def test_a_state_of_another_shape_loads_but_does_not_train(custom, changes, cause):
    directory, result = custom
    config = CUSTOM.replace(**changes)
    loaded = ppo.load(directory, config)
    assert get_raw_arrays((loaded.policy, loaded.metrics)) == get_raw_arrays(
        (result.policy, result.metrics)
    )
    with pytest.raises(ValueError, match=cause):
        ppo.advance(loaded.state, config, 1)


def test_policies_inside_a_config_are_kept(file, trained):
    config = CONFIG.replace(reference_policy=trained.policy, reference_kl_coef=0.1)
    loaded = save_and_load(file, trained.replace(config=config))
    assert get_raw_arrays(loaded.config.reference_policy) == get_raw_arrays(trained.policy)
    assert loaded.config == config


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_file_of_each_format_acts_and_resumes(tmp_path, version):
    sample = Path(__file__).parent / "data" / f"format-{version}.safetensors"
    expected = json.loads(sample.with_suffix(".json").read_text())
    old, obs = ppo.load(sample), np.array(expected["obs"])
    assert old.config == CONFIG
    assert old.policy.act(obs).tolist() == expected["actions"]
    np.testing.assert_allclose(old.policy.value(obs), expected["values"], 1e-4, 1e-5)
    shutil.copyfile(sample, tmp_path / "checkpoint.safetensors")
    result = ppo.run(KEY, CONFIG, directory=tmp_path)
    assert result.metrics.value_loss[:6].tolist() == expected["value_loss"]
    assert result.state.update == 12
