"""What the host reads from a Gymnasium environment and sends to it. Nothing here compiles."""

import contextlib
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

import purejaxppo as ppo
from purejaxppo import envs
from purejaxppo.envs.host.conversion import convert_action, convert_obs, get_obs_shapes
from purejaxppo.envs.host.info import InfoReader
from purejaxppo.envs.host.source import Source
from purejaxppo.envs.task import Task

SAME_STEP = AutoresetMode.SAME_STEP
# Forked workers need not import this module and JAX. They run no JAX code, so cannot deadlock.
ForkedVectorEnv = functools.partial(AsyncVectorEnv, context="fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class InPlaceEnv(gymnasium.Env):
    """Reuses its observation and its info. The reward is 5 for each of its `length` steps."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3):
        self.length, self.obs, self.info = length, np.zeros(1, np.float32), {}

    def reset(self, *, seed=None, options=None):
        self.obs[:] = 0
        self.info.clear()
        self.info.update(time=0, reset_only=7)
        return self.obs, self.info

    def step(self, action):
        self.obs += 1
        time = int(self.obs[0])
        self.info.clear()
        # Environments differ in the type of "mixed", and Gymnasium stores np.bool_ as objects.
        self.info.update(time=time, mixed=1 if self.length == 2 else 0.5)
        if time == self.length:
            self.info.update(success=np.True_, stats={"deep": {"x": np.array([2.0])}})
        return self.obs, 5.0, False, time == self.length, self.info


def record_steps(factory, step_count, info_names=(), num_envs=2):
    """Return a dict of arrays [active steps] for each environment."""
    rows = []
    with contextlib.closing(Source(factory).create_session(num_envs, 0, ())) as session:
        for _ in range(step_count):
            step = session.step(np.zeros(num_envs, np.int32), info_names)
            row = dict(final_obs=step.final_obs[:, 0], reward=step.reward, active=step.active)
            rows.append({k: x.copy() for k, x in (row | dict(zip(info_names, step.info))).items()})  # noqa: B905
    table = {name: np.stack([row[name] for row in rows], 1) for name in rows[0]}
    return [
        {name: column[i][table["active"][i]].tolist() for name, column in table.items()}
        for i in range(num_envs)
    ]


@pytest.mark.filterwarnings("ignore:unknown log_info key 'reset_only'")
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("vector_type", [SyncVectorEnv, ForkedVectorEnv])
def test_final_observations_and_every_form_of_info_are_read(vector_type, mode):
    def create_env(length):
        recorded = wrappers.RecordEpisodeStatistics(InPlaceEnv(length), stats_key="inner")
        return wrappers.ClipReward(recorded, 0, 1)

    def create_envs(num_envs, seed):
        constructors = [functools.partial(create_env, length) for length in (2, 3)]
        return vector_type(constructors, autoreset_mode=mode, copy=False)

    names = ("time", "mixed", "success", "stats/deep/x", "inner/r", "reset_only")
    short, long = record_steps(create_envs, 8, names)
    assert short["final_obs"][:6] == short["time"][:6] == [1, 2] * 3
    assert long["final_obs"][:6] == long["time"][:6] == [1, 2, 3] * 2
    assert long["reward"][:6] == [1] * 6
    assert long["inner/r"][:6] == [0, 0, 15] * 2 and short["inner/r"][:6] == [0, 10] * 3
    assert long["success"][:6] == [0, 0, 1] * 2 and long["stats/deep/x"][:6] == [0, 0, 2] * 2
    assert set(long["mixed"]) == {0.5} and set(short["mixed"]) == {1}
    assert set(long["reset_only"] + short["reset_only"]) == {0}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_wrapper_records_whole_episodes(mode):
    def create_envs(num_envs, seed):
        env = SyncVectorEnv([lambda: InPlaceEnv(2), InPlaceEnv], autoreset_mode=mode)
        return wrappers.vector.ClipReward(wrappers.vector.RecordEpisodeStatistics(env), 0, 1)

    short, long = record_steps(create_envs, 8, ("episode/r", "episode/l"))
    assert short["episode/r"][:6] == [0, 10] * 3 and long["episode/r"][:6] == [0, 0, 15] * 2
    assert long["episode/l"][:6] == [0, 0, 3] * 2


def test_started_workers_that_would_overwrite_a_final_observation_are_refused():
    env = ForkedVectorEnv([InPlaceEnv], autoreset_mode=SAME_STEP)
    with contextlib.closing(env), pytest.raises(ValueError, match="in place"):
        envs.resolve(env)


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        ({"a": {"b": np.array([1.0, 9.0])}, "_a": np.array([True, False])}, [1, 0]),
        ({"a": {"b": np.array([9.0, 1.0]), "_b": np.array([False, True])}}, [0, 1]),
        ({"a": np.array([{"b": 3}, None])}, [3, 0]),
        ({"a/b": 4}, [4, 4]),
        ({"a": {"b": np.array([[1], [2]])}}, [1, 2]),
        ({"a": {"b": np.array([1, 2])}, "final_info": np.array([None, {"a": {"b": 6}}])}, [1, 6]),
    ],
)
def test_masks_and_containers_of_a_custom_info(info, expected):
    assert InfoReader({}, 2).read("a/b", info, np.array([False, True])).tolist() == expected


@pytest.mark.parametrize(
    ("entry", "message"),
    [({"r": np.zeros(2)}, r"\['a/r'\]"), (np.zeros((2, 3)), "one number"), ("text", "one number")],
)
def test_an_info_entry_that_is_not_a_number_is_refused(entry, message):
    with pytest.raises(TypeError, match=message):
        InfoReader({}, 2).read("a", {"a": entry}, np.zeros(2, bool))


class UndeclaredEnv(VectorEnv):
    """Resets in the same step, after the rewards 10, 1 and 1."""

    single_observation_space = spaces.Box(0, 9, (1,))
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, key="final_obs"):
        self.num_envs, self.key = num_envs, key

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((self.num_envs, 1)), {}

    def step(self, action):
        self.time += 1
        ones, info = np.ones(self.num_envs), {}
        obs, reward, done = self.time * ones[:, None], 10 if self.time == 1 else 1, self.time == 3
        if done:
            info, (obs, _) = {self.key: obs}, self.reset()
        return obs, reward * ones, 0 * ones, done * ones, info


@pytest.mark.parametrize("metadata", [{}, {"autoreset_mode": AutoresetMode.NEXT_STEP}])
@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
def test_a_final_observation_shows_a_same_step_reset(key, metadata, monkeypatch):
    monkeypatch.setattr(UndeclaredEnv, "metadata", metadata)
    (steps,) = record_steps(lambda n, seed: UndeclaredEnv(n, key), 6, num_envs=1)
    assert steps["reward"] == [10, 1, 1] * 2 and steps["final_obs"] == [1, 2, 3] * 2


@pytest.mark.filterwarnings("ignore:.*autoreset_mode")
def test_a_same_step_reset_without_usable_final_observations_is_refused(monkeypatch):
    def transform(num_envs, seed):
        return wrappers.vector.TransformObservation(UndeclaredEnv(num_envs), np.negative)

    monkeypatch.setattr(UndeclaredEnv, "observation_space", spaces.Box(0, 9, (2, 1)), False)
    with pytest.raises(ValueError, match="TransformObservation does not transform"):
        record_steps(transform, 3)
    monkeypatch.setattr(UndeclaredEnv, "metadata", {"autoreset_mode": SAME_STEP})
    with pytest.raises(ValueError, match="must hold 'final_obs'"):
        record_steps(lambda n, seed: UndeclaredEnv(n, "other"), 3)


DTYPES = [bool, *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)), "f2", "f4", "f8"]


@pytest.mark.parametrize("dtype", list(map(np.dtype, DTYPES)))
def test_an_observation_keeps_its_value_or_raises(dtype):
    shapes = get_obs_shapes(spaces.Box(0, 1, (1,), dtype))
    get_limits = np.finfo if dtype.kind == "f" else np.iinfo
    largest = True if dtype.kind == "b" else get_limits(shapes.dtype).max
    assert convert_obs(np.array([[largest]], dtype), shapes, (1,)).item() == largest
    if dtype.itemsize == 8:
        with pytest.raises(ValueError, match=f"does not fit {shapes.dtype}"):
            convert_obs(np.array([[get_limits(dtype).max]], dtype), shapes, (1,))


def test_an_observation_that_contradicts_its_space_raises():
    shapes = get_obs_shapes(spaces.Dict(x=spaces.Box(0, 255, (2,), np.uint8)))
    for values, message in [([0.5, 1], r"\['x'\] holds 0.5"), ([-1, 1], "-1"), ([1], "shape")]:
        with pytest.raises(ValueError, match=message):
            convert_obs({"x": np.array([values])}, shapes, (1,))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_continuous_action_is_in_its_space(dtype):
    space = spaces.Box(dtype(-0.1), dtype(0.1), (1,), dtype)
    actions = convert_action(np.array([[-0.1], [0.1], [np.nan], [0.0625]], np.float32), space)
    assert all(map(space.contains, actions)) and actions[-1] == 0.0625


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1, dtype=np.int8),
        spaces.MultiDiscrete([2, 200], np.uint8),
        spaces.MultiBinary(2),
        spaces.Box(0, 1, (2,), bool),
        spaces.Box(2**31 - 3, 2**31 - 1, (2,), np.int64),
    ],
)
def test_an_integer_action_is_in_its_space(space):
    env = type("Custom", (InPlaceEnv,), {"action_space": space})
    spec = Task(env).action_spec
    highest = np.reshape(np.array(spec.choices, np.int32) - 1, spec.shape)
    (action,) = convert_action(np.asarray(spec.add_starts(highest))[None], space)
    assert space.contains(action) and action.dtype == space.dtype
    assert np.all(action == envs.spaces.get_bounds(space, float)[1])


def test_integer_actions_beyond_32_bits_are_refused():
    env = type("Custom", (InPlaceEnv,), {"action_space": spaces.Discrete(2, start=2**40)})
    with pytest.raises(ValueError, match="do not fit int32"):
        envs.resolve(env)


@pytest.mark.parametrize("vector_type", [SyncVectorEnv, ForkedVectorEnv, None])
@pytest.mark.parametrize(
    ("name", "field"),
    [("NormalizeObservation", "normalize_obs"), ("NormalizeReward", "normalize_reward")],
)
def test_a_wrapper_that_learns_statistics_is_refused(name, field, vector_type):
    def create_envs(num_envs, seed, is_frozen=False):
        if vector_type:
            env = vector_type([lambda: getattr(wrappers, name)(InPlaceEnv())] * num_envs)
            env.set_attr("update_running_mean", not is_frozen)
        else:
            env = getattr(wrappers.vector, name)(SyncVectorEnv([InPlaceEnv] * num_envs))
            env.update_running_mean = not is_frozen
        return env

    with pytest.raises(ValueError, match=f"{name}.*{field}"):
        envs.resolve(create_envs)
    assert envs.resolve(functools.partial(create_envs, is_frozen=True)).runs_on_host


@pytest.mark.parametrize(("channels_first", "axes"), [(True, (1, 2)), (False, (0, 1))])
def test_an_environment_or_its_vector_declares_channels_first(channels_first, axes):
    attributes = {"observation_space": spaces.Box(0, 1, (4, 5, 26))}
    plain = type("Plain", (InPlaceEnv,), attributes)
    declared = type("Declared", (plain,), {"channels_first": channels_first})
    vector = SyncVectorEnv([plain])
    vector.channels_first = channels_first

    def get_axes(env):
        return Task(env).input_specs(np.zeros((4, 5, 26), np.float32))[0].image_axes

    assert get_axes(plain) is None
    for env in (declared, vector, lambda n, seed: ForkedVectorEnv([declared] * n)):
        assert get_axes(env) == axes


def test_a_class_is_accepted_unless_it_needs_arguments():
    assert envs.resolve(ppo.Config(UndeclaredEnv).env).name == "UndeclaredEnv"
    needs_size = type("NeedsSize", (InPlaceEnv,), {"__init__": lambda self, size: None})
    with pytest.raises(TypeError, match=r"'size'.*function \(num_envs, seed\)"):
        envs.resolve(needs_size)
    with pytest.raises(TypeError, match="use its class"):
        ppo.Config(InPlaceEnv())


def test_names_that_gymnasium_cannot_create_are_not_listed():
    listed = envs._list_names("gymnasium")
    removed = [name for name, spec in gymnasium.registry.items() if callable(spec.entry_point)]
    assert len(removed) >= 17 and "gymnasium/Hopper-v5" in listed
    assert not {f"gymnasium/{name}" for name in [*removed, "Pusher-v4"]} & set(listed)
    for name in ("gymnasium/Hopper-v3", "Hopper-v3"):
        with pytest.raises(ValueError, match="use 'gymnasium/Hopper-v5'"):
            ppo.Config(name)


@pytest.mark.parametrize("vector_type", [SyncVectorEnv, ForkedVectorEnv])
@pytest.mark.parametrize(("dtype", "value"), [("int8", 301), ("int32", 2**32 + 1), ("uint8", 1.5)])
@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_a_sub_environments_integers_are_checked_before_they_are_stacked(vector_type, dtype, value):
    class OverflowingEnv(InPlaceEnv):
        observation_space = spaces.Box(0, 9, (1,), np.dtype(dtype))

        def reset(self, **_):
            return np.zeros(1, dtype), {}

        def step(self, action):
            return np.array([value]), 0.0, False, False, {}

    with pytest.raises(ValueError, match=f"holds {value}, which does not fit {dtype}"):
        record_steps(lambda num_envs, seed: vector_type([OverflowingEnv] * num_envs), 1)


class ScaledObservations(gymnasium.vector.VectorWrapper):
    def __init__(self, env, scales_final_obs):
        super().__init__(env)
        self.scales_final_obs = scales_final_obs

    def step(self, action):
        obs, *rest, info = self.env.step(action)
        if self.scales_final_obs and "final_obs" in info:
            info["final_obs"] = [None if x is None else 10 * x + 1 for x in info["final_obs"]]
        return 10 * obs + 1, *rest, info


def test_a_vector_wrapper_must_transform_final_observations_too():
    def record_scaled_steps(scales_final_obs):
        base = SyncVectorEnv([InPlaceEnv] * 2, autoreset_mode=SAME_STEP)
        return record_steps(lambda *_: ScaledObservations(base, scales_final_obs), 3)[0]

    assert record_scaled_steps(True)["final_obs"] == [11, 21, 31]
    with pytest.raises(ValueError, match=r"does not transform the info\['final_obs'\]"):
        record_scaled_steps(False)


class UndeclaredVectorEnv(VectorEnv):
    """Resets in the same step, after the rewards 7, 2 and 1."""

    single_observation_space, single_action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self, final_obs_key):
        self.num_envs, self.final_obs_key, self.time = 2, final_obs_key, 0

    def reset(self, **_):
        return np.zeros((2, 1), np.float32), {}

    def step(self, action):
        reward, obs = [7.0, 2.0, 1.0][self.time], np.full((2, 1), self.time + 1, np.float32)
        self.time = (self.time + 1) % 3
        info = {self.final_obs_key: obs} if self.time == 0 else {}
        return obs % 3, np.full(2, reward), np.full(2, self.time == 0), np.zeros(2, bool), info


def test_a_same_step_reset_is_recognized_or_refused():
    steps = record_steps(lambda *_: UndeclaredVectorEnv("terminal_observation"), 4)[0]
    assert (steps["reward"], steps["final_obs"]) == ([7, 2, 1, 7], [1, 2, 3, 1])
    with pytest.raises(ValueError, match="declares no autoreset mode"):
        record_steps(lambda *_: UndeclaredVectorEnv("other"), 4)
