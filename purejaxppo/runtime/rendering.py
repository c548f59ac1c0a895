"""Records one episode and writes it as a GIF."""

import io
import math
import operator
import os

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from purejaxppo.config.pytree import CHECKS, Config
from purejaxppo.envs import gymnax_rendering
from purejaxppo.envs.base import Step
from purejaxppo.envs.task import Episode, Task
from purejaxppo.loop.demonstrations import record_episodes
from purejaxppo.loop.input_checks import check_evaluation_inputs
from purejaxppo.policy import Policy
from purejaxppo.runtime.files import parse_local_path, write_atomically
from purejaxppo.support.trees import PyTree

MIN_FRAME_SIZE = 320  # pixels along the longer side
MAX_FPS = 50  # viewers play a faster GIF at a much lower rate


def render(
    path: str | os.PathLike[str],
    rng: jax.Array,
    policy: Policy,
    config: Config,
    *,
    deterministic: bool = True,
    fps: float = 25,
    max_frames: int = 600,
) -> float:
    """Write one whole episode as a GIF.

    Args:
        path: A local file whose name ends in ".gif".
        rng, policy, config, deterministic: As in `evaluate`.
        fps: Frames per second, at most 50.
        max_frames: Each step is a frame; a longer episode is subsampled evenly.

    Returns:
        The episode's raw, undiscounted return.

    Raises:
        ValueError: If the environment has no renderer, or an argument is invalid.
    """
    path = parse_local_path(path)
    if path.suffix.lower() != ".gif":
        raise ValueError(f"render writes a GIF, so name the file {path.stem}.gif, not {path.name}")
    if not 0 < fps <= MAX_FPS:
        raise ValueError(f"fps must be above 0 and at most {MAX_FPS} in a GIF, not {fps}")
    max_frames = CHECKS["num_steps"]("max_frames", max_frames)
    check_evaluation_inputs(policy, config, fields=())  # the renderer may read any field
    task = Task.from_config(config)
    if (renderer := task.env.get_renderer()) is None:
        raise ValueError(
            f"{task.env.name} cannot draw itself. These can: {', '.join(gymnax_rendering.NAMES)}, "
            "Craftax, Navix, XLand-MiniGrid, and your own JAX one if its render(state, params) "
            "gives an RGB array or a figure"
        )
    steps, _ = record_episodes(rng, policy, config, 1, deterministic, _select_states)
    episodes, next_states, rewards = steps
    # An environment that resets itself has replaced its final state by the next episode's first.
    frame_count = len(rewards) + (not task.env.resets_itself)
    times = np.linspace(frame_count - 1, 0, min(frame_count, max_frames)).round().astype(int)
    frames = []
    for time in times[::-1]:
        get_row = operator.itemgetter(min(time, len(rewards) - 1))
        episode, next_state = jax.tree.map(get_row, (episodes, next_states))
        state = episode.state if time < len(rewards) else next_state
        params = task.params if episode.params is None else episode.params
        frames.append(_to_frame(renderer(state, params)))
    gif = io.BytesIO()
    frames[0].save(gif, "GIF", save_all=True, append_images=frames[1:], duration=1000 / fps, loop=0)
    write_atomically(path, gif.getvalue())
    return float(rewards.sum(0, dtype=float).mean())


def _select_states(episode: Episode, step: Step) -> PyTree:
    return episode.replace(obs=None), step.state, step.reward


def _to_frame(rendered: object) -> Image.Image:
    """Convert a figure, `(figure, axes)`, or RGB [H, W, 3] as bytes or from 0 to 1."""
    rendered = rendered[0] if isinstance(rendered, tuple) else rendered
    if isinstance(rendered, Figure):
        plt.close(rendered)
        canvas = FigureCanvasAgg(rendered)
        canvas.draw()
        rendered = canvas.buffer_rgba()
    pixels = np.asarray(rendered)
    if pixels.ndim != 3 or pixels.shape[2] not in (3, 4):
        raise TypeError(
            "the environment's render must give a figure or an RGB array [height, width, 3], "
            f"not {type(rendered).__name__} of shape {pixels.shape}"
        )
    if np.issubdtype(pixels.dtype, np.floating):
        pixels = (255 * pixels.clip(0, 1)).round()
    image = Image.fromarray(pixels[..., :3].astype(np.uint8))
    image = image.quantize(method=Image.Quantize.FASTOCTREE)
    zoom = math.ceil(MIN_FRAME_SIZE / max(image.size))
    return image.resize((zoom * image.width, zoom * image.height), Image.Resampling.NEAREST)
