"""Short forms of benchmarks/presets.py."""

import jax
import numpy as np
import pytest
from simulated_gpu.targets import H100, use_target

import purejaxppo as ppo
from purejaxppo.envs import GYMNAX_NAMES
from purejaxppo.envs.gpu_presets import GPU_PRESETS
from purejaxppo.envs.gymnax_presets import GYMNAX_PRESETS
from purejaxppo.loop.training import describe_backend

pytestmark = pytest.mark.optimized

CLASSIC_CONTROL = [name for name in GYMNAX_NAMES if name.endswith(("-v0", "-v1"))]
MINATAR = [name for name in GYMNAX_NAMES if name.endswith("-MinAtar")]


def test_every_task_that_needs_no_download_has_a_preset():
    assert set(GYMNAX_NAMES) ^ set(GYMNAX_PRESETS) == {"MNISTBandit-bsuite", "SimpleBandit-bsuite"}


@pytest.mark.parametrize("name", GYMNAX_PRESETS)
def test_a_preset_fits_its_task_and_two_devices(name):
    config = ppo.preset(name, num_devices=2)
    state = ppo.init.eval_shape(jax.random.key(0), config)
    assert state.workers.episode_start.shape == (config.num_envs,)


def test_overrides_win_and_other_environments_get_the_defaults():
    tuned = ppo.preset("CartPole-v1")
    assert tuned != ppo.Config("CartPole-v1")
    assert ppo.preset("CartPole-v1", learning_rate=1e-5) == tuned.replace(learning_rate=1e-5)
    assert ppo.preset("SimpleBandit-bsuite") == ppo.Config("SimpleBandit-bsuite")


def test_a_larger_rollout_keeps_the_number_of_updates():
    assert ppo.preset("CartPole-v1", num_envs=4096).num_updates == 195
    assert ppo.preset("CartPole-v1", num_envs=4).total_timesteps == 100_000
    assert ppo.preset("CartPole-v1", num_envs=64, total_timesteps=4096).num_updates == 2


def test_classic_control_and_minatar_have_gpu_presets():
    assert set(GPU_PRESETS) == {*CLASSIC_CONTROL, *MINATAR}


@pytest.mark.parametrize("name", GPU_PRESETS)
def test_a_gpu_preset_has_thousands_of_environments_and_fits_eight_devices(name):
    config = ppo.preset(name, scale="gpu", num_devices=8)
    assert config.num_envs >= (1024 if name in MINATAR else 2048)


@pytest.mark.parametrize("name", [name for name in GPU_PRESETS if "actor" not in GPU_PRESETS[name]])
def test_the_kernels_cover_a_gpu_preset_without_a_cnn(name):
    with use_target(H100, "trace"):
        backend = describe_backend(ppo.preset(name, scale="gpu"))
    assert backend.endswith("fused epochs") if name in MINATAR else backend == "fused"


@pytest.mark.parametrize("name", ["Catch-bsuite", "SimpleBandit-bsuite"])
def test_an_environment_without_a_gpu_preset_gets_the_cpu_config(name):
    assert ppo.preset(name, scale="gpu") == ppo.preset(name)


def test_overrides_apply_to_a_gpu_preset():
    tuned = ppo.preset("CartPole-v1", scale="gpu")
    assert ppo.preset("CartPole-v1", scale="gpu", gamma=0.5) == tuned.replace(gamma=0.5)
    assert ppo.preset("CartPole-v1", scale="gpu", num_envs=8192).num_updates == tuned.num_updates


@pytest.mark.parametrize("scale", ["GPU", "tpu", None, 4096])
def test_an_unknown_scale_is_refused(scale):
    with pytest.raises(ValueError, match=r"scale.*gpu"):
        ppo.preset("CartPole-v1", scale=scale)


@pytest.mark.parametrize(
    ("name", "scale", "target_return"),
    [("CartPole-v1", "cpu", 500), ("CartPole-v1", "gpu", 500), ("Catch-bsuite", "cpu", 0.98)],
)
def test_a_preset_reaches_its_target(name, scale, target_return):
    config = ppo.preset(name, scale=scale)
    sweep_result = ppo.sweep(jax.random.key(1), config, num_seeds=3, progress=False)
    assert np.median(sweep_result.scores) >= target_return
