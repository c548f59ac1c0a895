import gymnax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from gymnax.environments import CartPole
from gymnax.wrappers.purerl import FlattenObservationWrapper, LogWrapper
from PIL import Image, ImageColor, ImageSequence
from probes import CounterEnv

import purejaxppo as ppo
from purejaxppo import envs
from purejaxppo.envs import gymnax_rendering
from purejaxppo.runtime.rendering import _to_frame

KEY = jax.random.key(0)
NO_FALL = {"theta_threshold_radians": 100.0, "x_threshold": 100.0, "max_steps_in_episode": 6}


class Clock(CartPole):
    """Draws the time as the index of one white pixel in a row."""

    def render(self, state, params):
        return jnp.zeros((1, 8, 3)).at[0, state.time].set(1.0)


CLOCK = ppo.Config(Clock(), env_params=NO_FALL)


@pytest.fixture(scope="module")
def policy():
    return ppo.init(KEY, ppo.Config("CartPole-v1", hidden_sizes=(8,))).policy


def read_frames(path):
    with Image.open(path) as gif:
        return [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]


def read_times(path):
    return [int(frame[0, :, 0].argmax()) * 8 // frame.shape[1] for frame in read_frames(path)]


def render_state(env, **changes):
    adapter = envs.resolve(env)
    _, state = jax.device_get(jax.jit(adapter.reset)(KEY, adapter.default_params))
    rendered = adapter.get_renderer()(state.replace(**changes), adapter.default_params)
    return np.asarray(_to_frame(rendered).convert("RGB"))


def test_a_gif_shows_one_episode_from_start_to_end(policy, tmp_path):
    path = tmp_path / "new" / "clock.gif"
    assert ppo.render(path, KEY, policy, CLOCK, fps=10) == 6
    assert read_times(path) == [0, 1, 2, 3, 4, 5, 6]
    with Image.open(path) as gif:
        assert gif.info["duration"] == 100


def test_a_long_episode_is_subsampled_not_truncated(policy, tmp_path):
    assert ppo.render(tmp_path / "a.gif", KEY, policy, CLOCK, max_frames=3) == 6
    assert read_times(tmp_path / "a.gif") == [0, 3, 6]


def test_a_wrapped_environment_never_shows_its_next_episode(policy, tmp_path):
    assert ppo.render(tmp_path / "a.gif", KEY, policy, CLOCK.replace(env=LogWrapper(Clock()))) == 6
    assert read_times(tmp_path / "a.gif") == [0, 1, 2, 3, 4, 5]


def test_an_episode_that_spans_chunks_is_rendered_with_a_key_in_its_state(policy, tmp_path):
    class Keyed(CounterEnv):
        def reset(self, key, params):
            return jnp.zeros(4), {"time": 0, "key": key}

        def step(self, key, state, action, params):
            obs, time = jnp.zeros(4), state["time"] + 1
            info = {"final_observation": obs}
            return obs, {"time": time, "key": key}, 1.0, time == 140, False, info

        def render(self, state, params):
            return np.eye(8)[None, state["time"] // 20, :, None].repeat(3, -1)

    assert ppo.render(tmp_path / "a.gif", KEY, policy, ppo.Config(Keyed()), max_frames=3) == 140
    assert read_times(tmp_path / "a.gif") == [0, 3, 6]


@pytest.mark.parametrize("name", gymnax_rendering.NAMES)
def test_every_listed_environment_renders(name):
    pixels = render_state(name)
    assert max(pixels.shape) >= 320
    assert len(np.unique(pixels.sum(-1))) > 1
    assert not plt.get_fignums()


def test_a_flattened_grid_is_still_drawn_as_a_grid():
    flat = FlattenObservationWrapper(gymnax.make("Breakout-MinAtar")[0])
    assert render_state(flat).shape == (320, 320, 3)


@pytest.mark.parametrize(
    ("name", "state", "is_right", "is_up"),
    [
        ("CartPole-v1", {"x": 0.0, "theta": 0.8}, True, True),
        ("CartPole-v1", {"x": -2.0, "theta": np.pi}, False, False),
        ("Pendulum-v1", {"theta": 0.8}, False, True),
        ("Acrobot-v1", {"joint_angle1": 0.8, "joint_angle2": 0.0}, True, False),
        ("MountainCar-v0", {"position": 0.5}, True, True),
        ("MountainCar-v0", {"position": -0.5}, False, False),
    ],
)
def test_the_body_is_drawn_at_the_position_in_the_state(name, state, is_right, is_up):
    pixels = render_state(name, **state)[..., :3].astype(int)
    rows, columns = np.nonzero(abs(pixels - ImageColor.getrgb(gymnax_rendering.BODY)).max(-1) < 16)
    assert (columns.mean() > pixels.shape[1] / 2, rows.mean() < pixels.shape[0] * 0.6) == (
        is_right,
        is_up,
    )


def test_invalid_arguments_raise_and_write_nothing(policy, tmp_path):
    path = tmp_path / "a.gif"
    with pytest.raises(ValueError, match=r"Reacher-misc cannot draw.*CartPole-v1.*render\(state"):
        ppo.render(path, KEY, policy, ppo.Config("Reacher-misc"))
    with pytest.raises(ValueError, match="another environment"):
        ppo.render(path, KEY, policy, ppo.Config("Pendulum-v1"))
    with pytest.raises(ValueError, match=r"name the file a\.gif"):
        ppo.render(tmp_path / "a.mp4", KEY, policy, CLOCK)
    with pytest.raises(ValueError, match="fps"):
        ppo.render(path, KEY, policy, CLOCK, fps=0)
    with pytest.raises(TypeError, match="RGB array"):
        _to_frame(None)
    assert not list(tmp_path.iterdir())
