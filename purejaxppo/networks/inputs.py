"""Turns raw observations into the float32 arrays that a network reads."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.envs.specs import InputSpec, is_within
from purejaxppo.maths.normalize import Moments, scale_observation
from purejaxppo.support.trees import PyTree, format_leaf_path


def encode_observation(
    obs: PyTree, specs: tuple[InputSpec, ...], stats: Mapping[str, Moments]
) -> PyTree:
    """Encode every array [B, ...] of `obs`, keeping its structure.

    Numbers are standardised if `stats` has their name; otherwise a uint8 grid is scaled to [0, 1].
    Choices are one-hot.
    """
    by_name = {spec.name: spec for spec in specs}

    def encode_leaf(path: tuple[object, ...], x: jax.Array) -> jax.Array:
        spec = by_name[format_leaf_path(path)]
        if spec.kind == "choice":
            return encode_one_hot(x, spec.choices, spec.starts or (0,) * len(spec.choices))
        x = x.astype(jnp.float32)
        if spec.name in stats:
            return scale_observation(x, stats[spec.name])
        return x / spec.uint8_max if spec.uint8_max else x

    return jax.tree.map_with_path(encode_leaf, obs)


def encode_one_hot(x: jax.Array, choices: tuple[int, ...], starts: tuple[int, ...]) -> jax.Array:
    """Code integers [B, ...] as [B, ..., n], or [B, k] with k ranges as [B, sum(choices)]."""
    if len(choices) == 1:
        return (x[..., None] == starts[0] + np.arange(choices[0])).astype(jnp.float32)
    columns = x.reshape(x.shape[0], -1)
    if len(set(zip(choices, starts, strict=True))) == 1:  # a large grid compiles as one operation
        return jax.lax.collapse(encode_one_hot(columns, choices[:1], starts[:1]), 1)
    codes = [encode_one_hot(columns[:, i], (n,), (starts[i],)) for i, n in enumerate(choices)]
    return jnp.concatenate(codes, -1)


def select_keys(obs: PyTree, keys: tuple[str, ...] | None) -> PyTree:
    """Keep these keys, fields or paths of an observation, as a dict; None keeps it whole."""
    if keys is None:
        return obs
    picked = {}
    for path, child in jax.tree.leaves_with_path(obs, is_leaf=lambda node: node is not obs):
        name = format_leaf_path(path)
        if any(is_within(name, key) for key in keys):
            picked[name] = child
        elif deeper := tuple(key[len(name) + 1 :] for key in keys if is_within(key, name)):
            picked[name] = select_keys(child, deeper)
    return picked


def concatenate_features(arrays: PyTree) -> jax.Array:
    """Join a tree of arrays [B, ...] into [B, F], in the order of their names."""
    named = sorted(jax.tree.leaves_with_path(arrays), key=lambda item: format_leaf_path(item[0]))
    return jnp.concatenate([jax.lax.collapse(x[..., None], 1) for _, x in named], -1)
