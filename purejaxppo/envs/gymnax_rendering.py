"""Renderers for gymnax environments.

gymnax's own visualiser needs pygame and a new Gymnasium environment for every frame of the
classic control tasks, so those are drawn here. A point (x, y) is the complex number x + iy.
"""

import functools
from collections.abc import Sequence

import jax
import matplotlib
import numpy as np
from gymnax.environments.environment import Environment
from PIL import Image, ImageDraw

from purejaxppo.envs.adapting import list_layers
from purejaxppo.envs.base import EnvParams, Renderer
from purejaxppo.support.trees import PyTree

GRID_GAMES = (
    *(f"{n}-MinAtar" for n in ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")),
    *("Pong-misc", "Snake-misc"),
)
WITH_RENDER = ("Catch-bsuite", "FourRooms-misc", "MetaMaze-misc", "PointRobot-misc")
BODY, JOINT, GROUND, GOAL = "#1f77b4", "#222222", "#888888", "#2ca02c"
WIDTH, HEIGHT = 480, 320

type Stroke = tuple[Sequence[complex], str, int]
"""The points of a polyline, or the one point of a dot; its colour; and its width in pixels."""


def _draw_scene(center: complex, width: float, *strokes: Stroke) -> np.ndarray:
    """Draw the region of `width` around `center`, in the environment's units, with y upwards."""
    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    draw = ImageDraw.Draw(image)
    for points, color, stroke_width in strokes:
        offsets = (np.array(points) - complex(center)) * WIDTH / float(width)
        pixels = [(WIDTH / 2 + z.real, HEIGHT / 2 - z.imag) for z in offsets.tolist()]
        if len(pixels) == 1:
            draw.circle(pixels[0], stroke_width / 2, color)
        else:
            draw.line(pixels, color, stroke_width)
    return np.asarray(image)


def _create_arm(*joints: complex) -> list[Stroke]:
    return [(joints, BODY, 10), *(([joint], JOINT, 12) for joint in joints)]


def _render_cart_pole(state: PyTree, params: EnvParams) -> np.ndarray:
    edge, length = params.x_threshold, 2 * params.length
    track, cart = ([-edge, edge], GROUND, 2), ([state.x - 0.25, state.x + 0.25], GROUND, 24)
    pole = _create_arm(state.x, state.x + 1j * length * np.exp(-1j * state.theta))
    return _draw_scene(0.5j * length, 2.3 * max(edge, length), track, cart, *pole)


def _render_pendulum(state: PyTree, params: EnvParams) -> np.ndarray:
    return _draw_scene(0, 3.6 * params.l, *_create_arm(0, 1j * params.l * np.exp(1j * state.theta)))


def _render_acrobot(state: PyTree, params: EnvParams) -> np.ndarray:
    reach = params.link_length_1 + params.link_length_2
    direction = -1j * np.exp(1j * state.joint_angle1)
    elbow = params.link_length_1 * direction
    tip = elbow + params.link_length_2 * direction * np.exp(1j * state.joint_angle2)
    goal = ([(0.5j - 1) * reach, (0.5j + 1) * reach], GOAL, 2)
    return _draw_scene(0, 3.4 * reach, goal, *_create_arm(0, elbow, tip))


def _render_mountain_car(state: PyTree, params: EnvParams) -> np.ndarray:
    left, right = params.min_position, params.max_position
    positions = np.array([*np.linspace(left, right, 60), params.goal_position, state.position])
    *road, goal, car = positions + 0.45j * np.sin(3 * positions)
    strokes = (road, GROUND, 3), ([goal, goal + 0.15j], GOAL, 4), ([car + 0.05j], BODY, 24)
    return _draw_scene((left + right) / 2 + 0.05j, 1.1 * (right - left), *strokes)


def _render_grid(env: Environment, state: PyTree, params: EnvParams) -> np.ndarray:
    """Colour each cell by the last of its channels that is set."""
    # Not the policy's observation, which a wrapper may have flattened.
    cells = np.asarray(env.observe(jax.random.key(0), jax.device_put(state), None, params))
    colors = np.array([(0, 0, 0), *matplotlib.color_sequences["tab10"]])
    return colors[((cells > 0) * np.arange(1, cells.shape[-1] + 1)).max(-1)]


SCENES: dict[str, Renderer] = {
    "CartPole-v1": _render_cart_pole,
    "Pendulum-v1": _render_pendulum,
    "Acrobot-v1": _render_acrobot,
    "MountainCar-v0": _render_mountain_car,
    "MountainCarContinuous-v0": _render_mountain_car,
}
NAMES = (*SCENES, *GRID_GAMES, *WITH_RENDER)


def find_renderer(env: Environment, name: str) -> Renderer | None:
    # A wrapper forwards `render` to the inner environment, but does not unwrap the state.
    layers = list_layers(env, "_env")
    inner = next((layer for layer in layers if hasattr(type(layer), "render")), layers[-1])
    render = getattr(inner, "render", SCENES.get(name))
    if name in GRID_GAMES and (render is None or type(inner).__module__.startswith("gymnax.")):
        render = functools.partial(_render_grid, inner)
    if render is None or inner is env:
        return render
    return lambda state, params: render(_unwrap_state(state), params)


def _unwrap_state(state: PyTree) -> PyTree:
    return _unwrap_state(state.env_state) if hasattr(state, "env_state") else state
