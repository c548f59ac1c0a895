"""EnvPool and ale-py, whose vector environments are not Gymnasium's own."""

import jax
import numpy as np
import pytest
from runs import create_tiny_config

import purejaxppo as ppo
from purejaxppo import envs
from purejaxppo.runtime.host_tasks import describe_host_task, list_task_changes

KEY = jax.random.key(0)


def collect_steps(key, config):
    return jax.device_get(jax.jit(ppo.collect)(key, ppo.init(key, config), config)[1])


@pytest.mark.filterwarnings("error:EnvPool seeds")
def test_envpool_is_seeded_and_its_reset_steps_are_inactive():
    envpool = pytest.importorskip("envpool")

    def create_envs(num_envs, seed):
        return envpool.make_gymnasium(
            "Pendulum-v1", num_envs=num_envs, seed=seed, max_episode_steps=3
        )

    config = create_tiny_config(create_envs)
    steps, repeated, other = (collect_steps(jax.random.key(seed), config) for seed in (0, 0, 1))
    assert (steps.active.T == [0, 1, 1, 1, 0, 1, 1, 1]).all()
    assert (steps.truncated.T == [0, 0, 0, 1, 0, 0, 0, 1]).all()
    assert (steps.reward < 0)[steps.active].all()
    np.testing.assert_array_equal(steps.next_obs, repeated.next_obs)
    assert (steps.next_obs != other.next_obs).any(-1).all()


def test_atari_gives_stacked_frames_to_a_cnn():
    pytest.importorskip("ale_py")
    config = create_tiny_config("gymnasium/ALE/Pong-v5", num_envs=2, actor="cnn", critic="shared")
    steps = collect_steps(KEY, config)
    assert (steps.obs.shape, steps.obs.dtype) == ((8, 2, 4, 84, 84), np.uint8)
    assert steps.input_specs[0].image_axes == (1, 2)
    np.testing.assert_array_equal(steps.next_obs[1:, :, :-1], steps.obs[1:, :, 1:])


def test_a_directory_resumes_only_as_the_same_envpool_task():
    envpool = pytest.importorskip("envpool")

    def describe_task(name, num_threads=1):
        env = envs.resolve(
            lambda n, seed: envpool.make_gymnasium(
                name, num_envs=n, seed=seed, num_threads=num_threads
            )
        )
        return describe_host_task(env), env.probe

    pong, _ = describe_task("Pong-v5")
    assert set(pong["probe"]["series"]) == {"observation", "reward", "episode end"}
    assert list_task_changes(pong, *describe_task("Pong-v5", num_threads=2)) == []
    assert list_task_changes(pong, *describe_task("SpaceInvaders-v5")) == [
        "the task of env was 'pong' and is now 'space_invaders'"
    ]
