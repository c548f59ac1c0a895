"""The built-in convolutions, which come before the MLP when a network is "cnn"."""

import jax
import jax.numpy as jnp

from purejaxppo.envs.specs import InputSpec
from purejaxppo.networks.dense import HIDDEN_GAIN, Params, init_dense
from purejaxppo.support.trees import (
    PyTree,
    flatten_with_names,
    format_leaf_path,
)
from purejaxppo.xla.matmul import Matmul

# Channels, window and stride of each layer: MinAtar's network, and Nature DQN's for large images.
SMALL_LAYERS = ((16, 3, 1),)
LARGE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
MIN_LARGE_SIDE = 36
# The large layers cover every pixel of a side of 4 + 8k, such as 84.
LARGE_SIDE_PERIOD = 8


def init_convolutions(rng: jax.Array, inputs: PyTree, specs: tuple[InputSpec, ...]) -> Params:
    """Make a stack of layers for each image [B, ...] among the encoded `inputs`."""
    params = {}
    for index, image in enumerate(_extract_images(inputs, specs).values()):
        depth = image.shape[3]
        for i, (channels, window, _) in enumerate(_select_layers(image)):
            rng, key = jax.random.split(rng)
            layer = init_dense(key, window * window * depth, channels, HIDDEN_GAIN)
            params[f"image_{index}_conv_{i}"] = layer
            depth = channels
    return params


def convolve(
    params: Params, inputs: PyTree, specs: tuple[InputSpec, ...], matmul: Matmul
) -> PyTree:
    """Replace each image among `inputs` by its feature maps."""
    maps = {}
    for index, (name, x) in enumerate(_extract_images(inputs, specs).items()):
        for i, (_, window, stride) in enumerate(_select_layers(x)):
            layer = params[f"image_{index}_conv_{i}"]
            x = jax.nn.relu(matmul.convolve(x, layer["kernel"], window, stride) + layer["bias"])
        maps[name] = x
    return jax.tree.map_with_path(lambda path, x: maps.get(format_leaf_path(path), x), inputs)


def _extract_images(inputs: PyTree, specs: tuple[InputSpec, ...]) -> dict[str, jax.Array]:
    """The images among `inputs` by name, as [B, H, W, C], padded to a size that is covered."""
    images, specs_by_name = {}, {spec.name: spec for spec in specs}
    for name, x in sorted(flatten_with_names(inputs).items()):
        spec = specs_by_name[name]
        if not spec.image_axes:
            continue
        x = x.reshape(x.shape[0], *spec.grid_shape, 1)
        x = jax.lax.collapse(jnp.moveaxis(x, [axis + 1 for axis in spec.image_axes], (1, 2)), 3)
        if _select_layers(x) is LARGE_LAYERS and not spec.crop_image:
            padding = [(0, (MIN_LARGE_SIDE - n) % LARGE_SIDE_PERIOD) for n in x.shape[1:3]]
            x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
        images[name] = x
    return images


def _select_layers(image: jax.Array) -> tuple[tuple[int, int, int], ...]:
    return LARGE_LAYERS if min(image.shape[1:3]) >= MIN_LARGE_SIDE else SMALL_LAYERS
