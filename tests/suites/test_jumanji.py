import jax
import jax.numpy as jnp
import numpy as np
import pytest

jumanji = pytest.importorskip("jumanji")

from jumanji import wrappers  # noqa: E402

import purejaxppo as ppo  # noqa: E402
from purejaxppo import envs  # noqa: E402
from purejaxppo.envs.task import Task  # noqa: E402

KEY = jax.random.key(0)


@pytest.mark.parametrize("name", ["Cleaner-v0", "MultiCVRP-v0", "LevelBasedForaging-v0"])
def test_a_multi_agent_task_is_refused(name):
    assert f"jumanji/{name}" not in envs.list_installed_names()
    with pytest.raises(ValueError, match="multi-agent"):
        ppo.Config(env=f"jumanji/{name}")
    with pytest.raises(ValueError, match="multi-agent"):
        envs.resolve(wrappers.MultiToSingleWrapper(jumanji.make(name)))


@pytest.mark.parametrize(("env_params", "limit"), [(None, 3), ({"max_steps_in_episode": 5}, 5)])
def test_a_tasks_own_limit_is_a_truncation_and_can_be_raised(env_params, limit):
    env = jumanji.make("Snake-v1", num_rows=30, num_cols=30, time_limit=3)
    task = Task(wrappers.VmapAutoResetWrapper(env), env_params)

    def take_step(episode, _):
        step = task.step(KEY, episode, episode.obs.action_mask.argmax())
        return episode.replace(obs=step.obs, state=step.state), step

    _, steps = jax.jit(lambda: jax.lax.scan(take_step, task.start(KEY), length=limit))()
    assert not steps.terminated.any()
    assert steps.truncated.tolist() == [False] * (limit - 1) + [True]
    assert (steps.obs.step_count[-1], env.time_limit) == (limit, 3)


def test_a_last_step_with_a_discount_is_a_truncation():
    class Truncating(wrappers.Wrapper):
        def step(self, state, action):
            state, timestep = self._env.step(state, action)
            return state, jumanji.types.truncation(timestep.reward, timestep.observation)

    task = Task(Truncating(jumanji.make("Knapsack-v1")))
    step = jax.jit(lambda: task.step(KEY, task.start(KEY), jnp.int32(0)))()
    assert (step.terminated, step.truncated) == (False, True)


@pytest.mark.parametrize(
    ("name", "choices", "one_hot"),
    [
        ("Minesweeper-v0", (100,), {"board": (9,)}),  # one mask over all pairs
        ("JobShop-v0", (21,) * 10, {"ops_machine_ids": (10,), "ops_durations": (7,)}),
        ("RubiksCube-partly-scrambled-v0", (6, 1, 3), {"cube": (6,)}),
        ("TSP-v1", (20,), {"position": (20,)}),
        ("Snake-v1", (4,), {}),  # not its step count
    ],
)
def test_spaces_are_read_from_the_specs(name, choices, one_hot):
    config = ppo.Config(env=f"jumanji/{name}")
    architecture = jax.eval_shape(ppo.init, KEY, config).policy.architecture
    assert architecture.action.choices == choices
    assert {spec.name: spec.choices for spec in architecture.inputs if spec.choices} == one_hot


def test_a_policy_acts_on_the_suites_own_observation_and_resumes_from_a_file(tmp_path):
    config = ppo.Config(env="jumanji/Knapsack-v1", total_timesteps=4096, hidden_sizes=(8,))
    first = ppo.advance(ppo.init(KEY, config), config, 1)
    ppo.save(tmp_path / "run", first)
    resumed = ppo.advance(ppo.load(tmp_path / "run").state, config, 1)
    direct = ppo.advance(first.state, config, 1)
    np.testing.assert_array_equal(resumed.metrics.return_sum, direct.metrics.return_sum)

    _, timestep = jumanji.make("Knapsack-v1").reset(KEY)
    only_seven = timestep.observation._replace(action_mask=jnp.arange(50) == 7)
    assert resumed.policy.act(only_seven) == 7
