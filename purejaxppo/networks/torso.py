"""The first part of a network: from encoded observations [B, ...] to features [B, F]."""

import jax
import jax.numpy as jnp

from purejaxppo.networks import cnn
from purejaxppo.networks.architecture import Architecture, Role
from purejaxppo.networks.dense import Params, apply_mlp, init_mlp
from purejaxppo.networks.inputs import concatenate_features
from purejaxppo.support.trees import PyTree
from purejaxppo.xla.matmul import Matmul

type Intermediates = dict[str, PyTree]
"""What a Flax module sows, by path."""


def init_torso(rng: jax.Array, architecture: Architecture, role: Role, inputs: PyTree) -> Params:
    module = getattr(architecture, role)
    if not isinstance(module, str):
        from purejaxppo.networks import flax_modules

        return flax_modules.init(module, rng, inputs)
    params = {}
    if module == "cnn":
        rng, key = jax.random.split(rng)
        params["cnn"] = cnn.init_convolutions(key, inputs, architecture.inputs)
        inputs = cnn.convolve(params["cnn"], inputs, architecture.inputs, Matmul())
    if architecture.hidden_sizes:
        params["mlp"] = init_mlp(
            rng, concatenate_features(inputs).shape[1], architecture.hidden_sizes
        )
    return params


def apply_torso(
    architecture: Architecture, role: Role, params: Params, inputs: PyTree, matmul: Matmul
) -> tuple[jax.Array, Intermediates]:
    module = getattr(architecture, role)
    if isinstance(module, str):
        if module == "cnn":
            inputs = cnn.convolve(params["cnn"], inputs, architecture.inputs, matmul)
        layers = params.get("mlp", {})
        return apply_mlp(layers, concatenate_features(inputs), architecture.activation, matmul), {}

    from purejaxppo.networks import flax_modules

    x, intermediates = flax_modules.apply(module, params, inputs)
    batch = jax.tree.leaves(inputs)[0].shape[0]
    if not isinstance(x, jax.Array) or x.shape[:1] != (batch,):
        raise ValueError(
            f"the {role} module must map a batch of {batch} observations to one array of "
            f"features [{batch}, ...], but gave {jax.tree.map(jnp.shape, x)}"
        )
    return concatenate_features(x).astype(jnp.float32), intermediates
