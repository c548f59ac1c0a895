"""A fixed sequence of legal actions, for trying an environment without a policy."""

import random
from collections.abc import Callable, Mapping

import numpy as np
from gymnasium.spaces import Space

from purejaxppo.envs import spaces
from purejaxppo.envs.specs import MASK_KEY, ActionSpec
from purejaxppo.support.trees import PyTree

MAX_MAGNITUDE = 1e6  # a larger bound stands for no bound


def create_action_sampler(space: Space) -> Callable[[PyTree], np.ndarray]:
    """Return a function from one observation to an action that its `action_mask` allows."""
    spec = ActionSpec.from_space(space)
    low, high = spaces.get_bounds(space, float)
    generator = random.Random(0)  # unlike NumPy's and Gymnasium's, its sequence never changes

    def sample_action(obs: PyTree) -> np.ndarray:
        uniform = np.reshape([generator.random() for _ in range(low.size)], low.shape)
        if not spec.choices:
            start = np.where(np.abs(low) < MAX_MAGNITUDE, low, np.clip(-1, low, high))
            end = np.where(np.abs(high) < MAX_MAGNITUDE, high, np.clip(start + 2, low, high))
            return np.asarray(start + uniform * (end - start), np.float32)
        mask = obs.get(MASK_KEY) if isinstance(obs, Mapping) else None
        legal = _list_legal_indices(spec, mask)
        indices = [x[int(u * len(x))] for x, u in zip(legal, uniform.flat, strict=True)]
        return np.asarray(low + np.reshape(indices, low.shape), np.int32)

    return sample_action


def _list_legal_indices(spec: ActionSpec, mask: PyTree) -> list[np.ndarray]:
    """`mask` has the choices of each integer in turn, with or without padding to the most."""
    flags = np.ones(sum(spec.choices), bool) if mask is None else np.ravel(mask)
    is_padded = flags.size != sum(spec.choices)
    widths = [max(spec.choices)] * len(spec.choices) if is_padded else spec.choices
    parts = np.split(flags, np.cumsum(widths)[:-1])
    parts = [part[:count] for part, count in zip(parts, spec.choices, strict=True)]
    return [np.flatnonzero(part) if part.any() else np.arange(len(part)) for part in parts]
