"""The Navix and XLand-MiniGrid adapters, checked against each suite's own `step`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purejaxppo as ppo
from purejaxppo import envs
from purejaxppo.envs.task import Task
from purejaxppo.support.trees import flatten_with_names

KEY = jax.random.key(0)
NAVIX_EMPTY, XMINIGRID_EMPTY = "navix/Navix-Empty-5x5-v0", "xminigrid/MiniGrid-Empty-5x5"
XLAND = "xminigrid/XLand-MiniGrid-R1-9x9"
# Forward twice, turn right and forward twice: from (1, 1), facing east, to the goal at (3, 3).
PATHS = {NAVIX_EMPTY: (2, 2, 1, 2, 2), XMINIGRID_EMPTY: (0, 0, 1, 0, 0)}
TURN_RIGHT = 1
# Hold (goal 1) the red (1) ball (3). The only rule is the empty one.
HOLD_BALL = {"goal": [1, 3, 1, 0, 0], "rules": [[0] * 7], "init_tiles": [[3, 1]]}


@pytest.fixture
def navix():
    return pytest.importorskip("navix")


@pytest.fixture
def xminigrid():
    return pytest.importorskip("xminigrid")


@pytest.fixture(params=PATHS)
def name(request):
    pytest.importorskip(request.param.partition("/")[0])
    envs.resolve(request.param)  # imports the suite's modules outside `jit`
    return request.param


def scan_steps(task, actions):
    def take_step(episode, action):
        step = task.step(KEY, episode, action)
        return episode.replace(obs=step.obs, state=step.state), step

    return jax.lax.scan(take_step, task.start(KEY), jnp.asarray(actions))[1]


@functools.partial(jax.jit, static_argnums=0)
def run_adapter(name, limit, actions):
    return scan_steps(Task(name, {"max_steps_in_episode": limit}), actions)


def run_suite(name, limit, actions):
    """Return the suite's own timesteps. The start of an Empty task does not depend on the key."""
    suite, task = name.split("/")
    env = pytest.importorskip(suite).make(task, max_steps=limit)
    if suite == "navix":
        reset, step = env.reset, env.step
    else:
        reset, step = (functools.partial(f, env[1]) for f in (env[0].reset, env[0].step))

    def take_step(timestep, action):
        return (step(timestep, action),) * 2

    return jax.jit(lambda: jax.lax.scan(take_step, reset(KEY), jnp.asarray(actions))[1])()


def trace_inputs(env, env_params=None):
    """Trace a step, and return the number of one-hot values of each part of the observation."""
    task = Task(env, env_params)
    episode = jax.eval_shape(task.start, KEY)
    jax.eval_shape(task.step, KEY, episode, jnp.int32(0))
    return {spec.name: spec.choices for spec in task.input_specs(episode.obs)}


@pytest.mark.parametrize(
    ("reaches_goal", "limit"), [(True, 6), (True, 5), (False, 5), (False, 6)], ids=str
)
def test_the_goal_terminates_and_the_limit_truncates(name, reaches_goal, limit):
    actions = (*PATHS[name][:-1], PATHS[name][-1] if reaches_goal else TURN_RIGHT)
    steps = run_adapter(name, limit, actions)
    assert steps.terminated.tolist() == [False] * 4 + [reaches_goal]
    assert steps.truncated.tolist() == [False] * 4 + [limit == 5]
    assert steps.info["success"].tolist() == [0] * 4 + [reaches_goal]
    goal_reward = 1 if name == NAVIX_EMPTY else 1 - 0.9 * 5 / limit
    np.testing.assert_allclose(steps.reward, [0] * 4 + [reaches_goal * goal_reward], atol=1e-6)


def test_a_limit_above_the_default_matches_the_suite_to_the_final_observation(name):
    # Both default to 100 steps. After 26 full turns, the agent faces east again.
    actions = np.array([TURN_RIGHT] * 104 + [*PATHS[name]], np.int32)
    steps, expected = run_adapter(name, 109, actions), run_suite(name, 109, actions)
    np.testing.assert_array_equal(steps.obs, expected.observation)
    np.testing.assert_allclose(steps.reward, expected.reward, atol=1e-6)
    assert np.flatnonzero(steps.terminated).tolist() == [108]
    assert np.flatnonzero(steps.truncated).tolist() == [108]


def test_the_adapter_does_not_reset_after_a_truncation(name):
    assert run_adapter(name, 2, PATHS[name]).terminated[-1]


def test_the_renderer_draws_the_goal_until_the_agent_covers_it(name):
    task, states = Task(name), run_adapter(name, 6, PATHS[name]).state
    goal_colors = []
    for index in (0, -1):
        state = jax.tree.map(lambda x, index=index: np.asarray(x[index]), states)
        frame = np.asarray(task.env.get_renderer()(state, task.params))
        center = len(frame) * 7 // 10  # of cell (3, 3)
        goal_colors.append("RGB"[frame[center, center].argmax()])
    assert goal_colors == ["G", "R"]


def test_a_saved_run_loads_by_name_and_logs_success(name, tmp_path):
    config = ppo.Config(
        env=name,
        env_params={"max_steps_in_episode": 4},  # one step fewer than the shortest path
        total_timesteps=32,
        num_envs=2,
        num_steps=8,
        num_minibatches=1,
        num_epochs=1,
        hidden_sizes=(8,),
    )
    result = ppo.train(KEY, config)
    assert result.metrics.episode_length.tolist() == [4, 4]
    assert result.metrics.extras["success"].tolist() == [0, 0]
    ppo.save(tmp_path / "run", result)
    loaded = ppo.load(tmp_path / "run").state.workers
    assert type(loaded) is type(result.state.workers)
    np.testing.assert_equal(
        *map(flatten_with_names, jax.device_get((loaded, result.state.workers)))
    )


@pytest.mark.parametrize("task", ["navix/Navix-Playground-v0", "xminigrid/MiniGrid-Playground"])
def test_a_task_without_a_goal_is_refused(task):
    pytest.importorskip(task.partition("/")[0])
    with pytest.raises(ValueError, match="has no goal"):
        ppo.Config(env=task)


def test_navix_shows_the_direction_in_the_agents_cell(navix):
    envs.resolve(NAVIX_EMPTY)
    obs = run_adapter(NAVIX_EMPTY, 6, (TURN_RIGHT,) * 5).obs
    assert obs[:, 1, 1, 2].tolist() == [1, 2, 3, 0, 1]


def test_navix_lava_terminates_without_success(navix):
    # In DistShift, lava starts two cells east of the agent.
    env = navix.make("Navix-DistShift1-v0", termination_fn=navix.terminations.on_lava_fall)
    task = Task(env)
    steps = jax.jit(lambda: scan_steps(task, (2, 2)))()
    assert (steps.terminated.tolist(), steps.info["success"].tolist()) == ([False, True], [0, 0])


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("DoorKey-5x5", {"": (11,)}),
        ("MemoryS7", {"": (11,)}),  # its mission is the answer
        ("GoToDoor-6x6", {"image": (11,), "mission": (6, 6, 6)}),
        ("PutNear-8x8-N3", {"image": (11,), "mission": (8, 8, 6) * 2}),
    ],
)
def test_navix_symbols_are_one_hot_coded_and_random_targets_are_observed(navix, task, expected):
    assert trace_inputs(f"navix/Navix-{task}-v0") == expected


def test_a_navix_mission_names_the_cell_and_colour_of_an_object(navix):
    task = Task("navix/Navix-Fetch-5x5-N2-v0")
    obs = jax.jit(jax.vmap(task.start))(jax.random.split(KEY, 8)).obs
    for image, (row, column, colour) in zip(*jax.device_get(list(obs.values())), strict=True):
        assert image[row, column, :2].tolist() in ([5, colour], [6, colour])  # a key or a ball


@pytest.mark.parametrize(
    ("view", "choices"), [("symbolic_first_person", (11,)), ("categorical", (11,)), ("rgb", ())]
)
def test_a_navix_object_keeps_its_view_and_limit(navix, view, choices):
    from navix.environments.wrappers import ToGymnax

    view = getattr(navix.observations, view)
    env = ToGymnax(navix.make("Navix-Empty-5x5-v0", observation_fn=view, max_steps=7))
    assert trace_inputs(env) == {"": choices}
    assert Task(env).params.max_steps_in_episode == 7


def test_a_navix_object_without_an_observation_is_refused(navix):
    env = navix.make("Navix-Empty-5x5-v0", observation_fn=navix.observations.none)
    with pytest.raises(ValueError, match="empty observation"):
        envs.resolve(env)


def test_xminigrid_accepts_its_own_params_and_removes_the_reset_wrapper(xminigrid):
    from xminigrid.wrappers import GymAutoResetWrapper

    env, params = xminigrid.make("MiniGrid-Empty-5x5", max_steps=5, view_size=3)
    task = Task(GymAutoResetWrapper(env), params)
    steps = jax.jit(lambda: scan_steps(task, PATHS[XMINIGRID_EMPTY]))()
    assert (steps.terminated[-1], steps.truncated[-1]) == (True, True)
    assert steps.obs.shape == (5, 3, 3, 2)
    assert steps.obs[-1, 2, 1].tolist() == [6, 2]  # the agent's cell is the green goal


def test_xminigrid_codes_are_one_hot_coded_under_wrappers(xminigrid):
    from xminigrid import wrappers

    assert trace_inputs("xminigrid/MiniGrid-MemoryS8") == {"": (13,)}
    env = xminigrid.make("XLand-MiniGrid-R1-9x9")[0]
    env = wrappers.RulesAndGoalsObservationWrapper(wrappers.DirectionObservationWrapper(env))
    expected = {"img": (13,), "direction": (), "goal_encoding": (25,), "rule_encoding": (13,)}
    assert trace_inputs(env, {"ruleset": HOLD_BALL}) == expected


def test_an_xland_ruleset_sets_the_objects_and_the_goal(xminigrid):
    from xminigrid.types import RuleSet

    ruleset = RuleSet(**{field: np.array(value) for field, value in HOLD_BALL.items()})
    task = Task(XLAND, {"ruleset": ruleset})

    @jax.jit
    def pick_up_ball():
        episode = task.start(KEY)
        state = episode.state.state
        ball = jnp.argwhere(state.grid[..., 0] == 3, size=1)[0]
        # Below the ball, facing up.
        agent = state.agent.replace(position=ball + jnp.array([1, 0]), direction=jnp.int32(0))
        episode = episode.replace(state=episode.state.replace(state=state.replace(agent=agent)))
        return task.step(KEY, episode, jnp.int32(3))

    step = pick_up_ball()
    assert (step.terminated, step.info["success"]) == (True, 1)


def test_randomize_can_supply_the_xland_ruleset(xminigrid):
    task = Task(XLAND, randomize=lambda key, params: params.replace(ruleset=HOLD_BALL))
    assert jax.eval_shape(task.start, KEY).state.state.rule_encoding.shape == (1, 7)


def test_xland_without_a_ruleset_is_refused(xminigrid):
    env, params = xminigrid.make("XLand-MiniGrid-R1-9x9")
    for config in (ppo.Config(env=XLAND), ppo.Config(env=env, env_params=params)):
        with pytest.raises(ValueError, match="no goal without a ruleset"):
            ppo.train(KEY, config)


@pytest.mark.parametrize(
    ("ruleset", "message"),
    [
        (3, "must be an xminigrid.types.RuleSet"),
        ({"goal": HOLD_BALL["goal"]}, r"not \['goal'\]"),
        (HOLD_BALL | {"init_tiles": [3, 1]}, r"init_tiles must have shape \(count, 2\)"),
    ],
)
def test_a_malformed_ruleset_is_refused(xminigrid, ruleset, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace_inputs(XLAND, {"ruleset": ruleset})
