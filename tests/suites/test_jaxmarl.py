"""JaxMARL's adapter, checked against the suite's own `step_env` and against known answers."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purejaxppo as ppo
from purejaxppo import envs
from purejaxppo.envs.adapting import Limit, raw_key
from purejaxppo.envs.task import Task

# The adapter first, because importing jaxmarl directly replaces the streams that pytest captures.
pytest.importorskip("purejaxppo.envs.jaxmarl_suite")
jaxmarl = pytest.importorskip("jaxmarl")
baselines = pytest.importorskip("jaxmarl.wrappers.baselines")
smax = pytest.importorskip("jaxmarl.environments.smax")
spaces = pytest.importorskip("jaxmarl.environments.spaces")
MultiAgentEnv = jaxmarl.environments.MultiAgentEnv

pytestmark = pytest.mark.filterwarnings("ignore:OvercookedV2:DeprecationWarning")

KEY = jax.random.key(0)
OVERCOOKED, SPREAD = "jaxmarl/overcooked", "jaxmarl/MPE_simple_spread_v3"
SPEAKER, SMAX = "jaxmarl/MPE_simple_speaker_listener_v4", "jaxmarl/SMAX/3m"
SMAX_STOP = 4


class Race(MultiAgentEnv):
    """Each agent moves by its action, observes the remaining steps, and finishes at position 2."""

    def __init__(self, max_steps=5, extra_steps=0):
        super().__init__(num_agents=2)
        self.max_steps, self.extra_steps = max_steps, extra_steps
        self.action_spaces = {agent: spaces.Discrete(2) for agent in self.agents}

    def reset(self, key):
        state = jnp.zeros(2), jnp.int32(0)
        return self.get_obs(state), state

    def get_obs(self, state):
        rows = [jnp.array([position, self.max_steps - state[1]]) for position in state[0]]
        return dict(zip(self.agents, rows, strict=True))

    def is_over_limit(self, time):
        return time >= self.max_steps + self.extra_steps

    @functools.partial(jax.jit, static_argnums=0)
    def step_env(self, key, state, actions):
        moves = jnp.stack([actions[agent].sum() for agent in self.agents])
        state = state[0] + moves, state[1] + 1
        is_done = (state[0] >= 2) | self.is_over_limit(state[1])
        dones = dict(zip(self.agents, is_done, strict=True)) | {"__all__": is_done.all()}
        rewards = dict(zip(self.agents, moves, strict=True))
        return self.get_obs(state), state, rewards, dones, {"move": rewards}


def get_adapter(env):
    """The adapter inside `MultiAgent`."""
    return envs.resolve(env).env


@functools.cache
def compile_adapter(env):
    adapter = get_adapter(env)
    return jax.jit(adapter.reset), jax.jit(adapter.step)


def run_actions(env, actions, limit=None):
    """Return the steps that `actions` [T, A] give, stacked as [T, ...]."""
    reset, step = compile_adapter(env)
    params = get_adapter(env).default_params if limit is None else Limit(limit)
    state, steps = reset(KEY, params)[1], []
    for action in np.asarray(actions):
        steps.append(jax.device_get(step(KEY, state, action, params)))
        state = steps[-1].state
    return jax.tree.map(lambda *leaves: np.stack(leaves), *steps)


def create_suite_env(name):
    if name == SMAX:
        return jaxmarl.make("HeuristicEnemySMAX", scenario=smax.map_name_to_scenario("3m"))
    return jaxmarl.make(name.removeprefix("jaxmarl/"))


@pytest.mark.parametrize(
    ("name", "length"), [(OVERCOOKED, 400), (SPREAD, 26), (SPEAKER, 26), (SMAX, None)]
)
def test_an_episode_matches_the_suite(name, length):
    env, params = create_suite_env(name), get_adapter(name).default_params
    (reset, step), suite_step = compile_adapter(name), jax.jit(env.step_env)
    obs, state = reset(KEY, params)
    suite_state, random = jax.jit(env.reset)(raw_key(KEY))[1], np.random.default_rng(0)
    action_count, has_dead_ally = get_adapter(name).action_space(params).n, False
    for key in jax.random.split(KEY, 400):
        masks = np.asarray(obs.get("action_mask", np.ones((env.num_agents, action_count))))
        action = np.int32([random.choice(np.flatnonzero(mask)) for mask in masks])
        expected_obs, suite_state, rewards, dones, _ = jax.device_get(
            suite_step(raw_key(key), suite_state, dict(zip(env.agents, action, strict=True)))
        )
        result = jax.device_get(step(key, state, action, params))
        obs, state = result.obs, result.state
        for index, agent in enumerate(env.agents):
            expected, row = expected_obs[agent], obs["obs"][index]
            np.testing.assert_allclose(row[: len(expected)], expected, atol=1e-4)
            assert not row[len(expected) :].any()
            np.testing.assert_allclose(result.reward[index], rewards[agent], atol=1e-4)
            if name == SMAX:
                world_state = obs["world_state"][index]
                np.testing.assert_allclose(world_state, expected_obs["world_state"], atol=1e-4)
                if dones[agent] and not dones["__all__"]:
                    has_dead_ally = True
                    assert np.flatnonzero(obs["action_mask"][index]).tolist() == [SMAX_STOP]
        np.testing.assert_array_equal(result.terminated, dones["__all__"] and length is None)
        np.testing.assert_array_equal(result.truncated, dones["__all__"] and length is not None)
        if dones["__all__"]:
            break
    assert dones["__all__"]
    assert has_dead_ally if name == SMAX else state.time == length


@pytest.mark.parametrize("limit", [3, 30])
def test_env_params_set_a_shorter_or_longer_limit(limit):
    steps = run_actions(SPREAD, np.zeros((limit, 3), np.int32), limit)
    assert not steps.terminated.any()
    assert not steps.truncated[:-1].any()
    assert steps.truncated[-1].all()


@pytest.mark.parametrize("limit", [50, 410])
def test_the_urgency_layer_of_overcooked_follows_the_limit(limit):
    steps = run_actions(OVERCOOKED, np.zeros((limit, 2), np.int32), limit)
    assert steps.obs["obs"][:, 0, 0, 0, 25].tolist() == [0] * (limit - 40) + [1] * 40
    assert np.flatnonzero((steps.terminated | steps.truncated).any(1)).tolist() == [limit - 1]


def test_overcooked_is_an_unscaled_channels_last_image():
    task = Task("jaxmarl/overcooked/asymm_advantages")
    obs = jax.eval_shape(task.start, KEY).obs
    row = jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), obs)
    specs = {spec.name: spec for spec in task.input_specs(row)}
    grid = specs["obs"]
    assert (grid.shape, grid.image_axes, grid.uint8_max) == ((5, 9, 26), (0, 1), None)
    assert specs["agent_id"].choices == (2,)
    assert task.env.limit_is_end


@pytest.mark.parametrize(
    ("health", "time", "terminated", "truncated", "won"),
    [
        ([0, 0, 45, 0, 0, 0], 0, True, False, True),
        ([0, 0, 0, 0, 0, 45], 0, True, False, False),
        ([0, 0, 0, 0, 0, 0], 0, True, False, False),
        ([0, 45, 45, 45, 45, 45], 99, False, False, False),
        ([0, 45, 45, 45, 45, 45], 100, False, True, False),
    ],
)
def test_smax_ends_with_a_team_or_after_101_steps(health, time, terminated, truncated, won):
    (reset, step), params = compile_adapter(SMAX), get_adapter(SMAX).default_params
    state, time = reset(KEY, params)[1], np.int32(time)
    health = np.float32(health)
    battle = state.inner.state.replace(unit_health=health, unit_alive=health > 0, step=time)
    state = state.replace(inner=state.inner.replace(state=battle), time=time)
    result = step(KEY, state, np.full(3, SMAX_STOP, np.int32), params)
    assert result.terminated.tolist() == [terminated] * 3
    assert result.truncated.tolist() == [truncated] * 3
    assert result.info["won"] == won


def test_agents_with_fewer_actions_are_masked():
    obs, _ = compile_adapter(SPEAKER)[0](KEY, get_adapter(SPEAKER).default_params)
    assert obs["action_mask"].tolist() == [[True] * 3 + [False] * 2, [True] * 5]
    assert obs["agent_id"].tolist() == [0, 1]


@pytest.mark.parametrize("extra_steps", [0, 1])
def test_a_subclass_has_early_termination_and_its_own_episode_length(extra_steps):
    env, length = Race(extra_steps=extra_steps), 5 + extra_steps
    steps = run_actions(env, [[1, 0]] * length)
    assert steps.terminated.T.tolist() == [[False] + [True] * (length - 1), [False] * length]
    assert steps.truncated[:, 1].tolist() == [False] * (length - 1) + [True]
    assert steps.info["move"].tolist() == [[1, 0]] * length
    longer = run_actions(env, [[0, 0]] * 8, limit=8 + extra_steps)
    assert longer.obs["obs"][:, 0, 1].tolist() == [7, 6, 5, 4, 3, 2, 1, 0]
    assert not longer.terminated.any()
    assert env.max_steps == 5


class FixedLimitRace(Race):
    def is_over_limit(self, time):
        return time >= 3


class PythonLimitRace(Race):
    def is_over_limit(self, time):
        return time >= int(self.max_steps)


@pytest.mark.parametrize("env", [FixedLimitRace(), PythonLimitRace(max_steps=3)])
def test_a_limit_that_cannot_be_removed_terminates_and_is_not_bootstrapped(env):
    assert run_actions(env, [[0, 0]] * 3).terminated.all(1).tolist() == [False, False, True]
    config = ppo.Config(env=env, total_timesteps=64, num_envs=2, num_steps=4)
    with pytest.raises(ValueError, match="bootstrap_truncation=False"):
        ppo.train(KEY, config)


class DoubleReward(baselines.JaxMARLWrapper):
    def step(self, key, state, actions):
        obs, state, rewards, dones, info = self._env.step(key, state, actions)
        return obs, state, {agent: 2 * x for agent, x in rewards.items()}, dones, info


def test_a_wrappers_step_runs_and_keeps_the_final_observation():
    steps = run_actions(baselines.LogWrapper(DoubleReward(Race())), [[1, 1]] * 2)
    assert steps.reward.tolist() == [[2, 2]] * 2
    assert steps.terminated.tolist() == [[False, False], [True, True]]
    assert steps.obs["obs"][-1].tolist() == [[2, 3]] * 2


def test_an_override_of_step_is_refused():
    class OwnStep(Race):
        def step(self, key, state, actions):
            return super().step(key, state, actions)

    with pytest.raises(TypeError, match="OwnStep overrides step"):
        envs.resolve(OwnStep())


def test_box_actions_are_padded_and_clipped_to_each_agents_bounds():
    env = Race()
    env.action_spaces = {"agent_0": spaces.Box(0, 0.25, (1,)), "agent_1": spaces.Box(-1, 1, (2,))}
    assert Task(env).action_spec.shape == (2,)
    assert run_actions(env, np.full((1, 2, 2), 0.5, np.float32)).reward.tolist() == [[0.25, 1]]


def test_mixed_action_spaces_are_refused():
    env = Race()
    env.action_spaces["agent_1"] = spaces.Box(-1, 1, (2,))
    with pytest.raises(TypeError, match=r"not Discrete\(\), Box\(2,\)"):
        envs.resolve(env)


@pytest.mark.parametrize(
    ("name", "length", "has_mask"),
    [
        ("MPE_simple_world_comm_v3", 26, False),
        ("switch_riddle", 6, False),
        ("coin_game", 100, False),
        ("hanabi", 100_000, True),
        ("overcooked_v2", 400, False),
        ("jaxnav", 500, False),
        ("SMAX", 101, True),
    ],
)
def test_other_families_keep_their_types_across_a_step(name, length, has_mask):
    task = Task(f"jaxmarl/{name}")
    episode = jax.eval_shape(task.start, KEY)
    action = jnp.stack([task.action_spec.create_placeholder()] * task.env.agent_count)
    assert jax.eval_shape(task.step, KEY, episode, action).reward.shape == action.shape[:1]
    assert (task.params.max_steps_in_episode, "action_mask" in episode.obs) == (length, has_mask)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("storm", "dicts by agent"),
        ("LearnedPolicyEnemySMAX", "enemy's policy"),
        ("SMAX/3s5zz", "did you mean 'jaxmarl/SMAX/3s5z'"),
    ],
)
def test_unusable_names_are_explained(name, message):
    with pytest.raises(ValueError, match=message):
        ppo.Config(env=f"jaxmarl/{name}")


def test_the_import_prints_nothing():
    command = [sys.executable, "-c", "import purejaxppo.envs.jaxmarl_suite"]
    assert subprocess.run(command, capture_output=True, check=True).stdout == b""


def test_recurrent_training_with_a_centralized_critic_reports_the_win_rate():
    config = ppo.Config(
        env=SMAX,
        env_params={"max_steps_in_episode": 3},
        memory="gru",
        centralized_critic=True,
        total_timesteps=2 * 2 * 6,
        num_envs=2,
        num_steps=6,
        num_minibatches=1,
        num_epochs=1,
        hidden_sizes=(8,),
    )
    result = ppo.train(KEY, config)
    assert not result.diverged
    np.testing.assert_array_equal(result.metrics.episode_length, 3)
    np.testing.assert_array_equal(result.metrics.extras["won"], 0)
