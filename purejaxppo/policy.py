"""`Policy`: the networks' weights with their normalisers, from raw observation to valid action."""

import dataclasses
import math
import reprlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from purejaxppo.divergence import Divergence
from purejaxppo.envs.specs import InputSpec, get_batch_axes
from purejaxppo.maths.normalize import compute_reward_unit
from purejaxppo.networks.actor_critic import ActorCritic, Memory
from purejaxppo.networks.architecture import Role
from purejaxppo.support.trees import (
    Batchable,
    PyTree,
    flatten_with_names,
    format_leaf_path,
    merge_axes,
    select_tree,
    split_axis,
)
from purejaxppo.xla.prng import check_key


class Policy(Batchable, ActorCritic):
    """An actor and its critic. `act`, `step` and `value` take any leading batch axes."""

    # A copy of `State.divergence`, for the functions that receive only the policy.
    divergence: Divergence = dataclasses.field(default_factory=Divergence.create_empty)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.return_stats.mean)

    def act(self, obs: PyTree, rng: jax.Array | None = None) -> jax.Array:
        """Return actions [..., *action_shape] for raw observations.

        Args:
            obs: Observations [..., *obs_shape].
            rng: Key for sampling; None gives the most probable action.

        Raises:
            ValueError: If the policy has memory, or the shape of `obs` does not match.
        """
        if self.architecture.memory is not None:
            raise ValueError(
                "this policy has memory, which act would lose; start from memory = "
                "policy.initial_memory() and call action, memory = policy.step(memory, obs)"
            )
        return _act(self, self._convert_lists(obs), rng)

    def initial_memory(self, batch_shape: int | tuple[int, ...] = ()) -> Memory:
        """The memory at the start of an episode, for `step`."""
        self._check_single()
        shape = tuple(batch_shape) if isinstance(batch_shape, Sequence) else (batch_shape,)
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (*shape, *x.shape)), self.initial_carry)

    def step(
        self,
        memory: Memory,
        obs: PyTree,
        rng: jax.Array | None = None,
        *,
        episode_start: ArrayLike = False,
    ) -> tuple[jax.Array, Memory]:
        """Do as `act` does, and also return the next memory.

        Args:
            memory: From `initial_memory` or the previous step. The critic's part advances only
                if `obs` holds the critic's inputs.
            obs: Observations [..., *obs_shape].
            rng: Key for sampling; None gives the most probable action.
            episode_start: Flags [...] that reset the memory before this step.
        """
        if not isinstance(memory, dict) or memory.keys() != self.initial_carry.keys():
            raise TypeError(
                "call step(memory, obs), with a memory from policy.initial_memory() or from "
                f"the last step; this memory is {reprlib.repr(memory)}"
            )
        return _step(self, memory, self._convert_lists(obs), rng, episode_start)

    def value(self, obs: PyTree, memory: Memory | None = None) -> jax.Array:
        """Return the expected discounted return [...], in raw reward units.

        Args:
            obs: Observations [..., *obs_shape].
            memory: The one that `step` receives with `obs`; None is an episode's start.
        """
        return _compute_value(self, self._convert_lists(obs), memory)

    def clear_divergence(self) -> "Policy":
        """Return this policy without its run's divergence, so that `evaluate` accepts it."""
        return self.replace(divergence=jax.tree.map(jnp.zeros_like, self.divergence))

    def __repr__(self) -> str:
        runs = f", batch_shape={self.batch_shape}" if self.batch_shape else ""
        inputs = {spec.name or "obs": spec.shape for spec in self.architecture.inputs}
        return f"Policy(inputs={inputs}, action_shape={self.architecture.action.shape}{runs})"

    def _convert_lists(self, obs: PyTree) -> PyTree:
        """Read a list of numbers as an array, where JAX would see a tree."""
        if self.architecture.actor_inputs == ("obs",) and isinstance(obs, np.ndarray | jax.Array):
            return {"obs": obs}  # `centralized_critic` made a dict of it
        if isinstance(obs, np.ndarray | jax.Array):
            return obs
        names = {spec.name for spec in self.architecture.inputs}

        def is_array(path: jax.tree_util.KeyPath, node: PyTree) -> bool:
            return isinstance(node, list | tuple) and format_leaf_path(path) in names

        def convert(path: jax.tree_util.KeyPath, node: PyTree) -> PyTree:
            return jnp.asarray(node) if is_array(path, node) else node

        return jax.tree.map_with_path(convert, obs, is_leaf=is_array, is_leaf_takes_path=True)

    def _check_single(self) -> None:
        if self.batch_shape:
            raise ValueError(
                f"this is a batch of {self.batch_shape} policies; pick one with policy[i], "
                "or use them all with jax.vmap(lambda policy: policy.act(obs))(policy)"
            )


def _merge_batch_axes(
    policy: Policy, specs: tuple[InputSpec, ...], obs: PyTree, memory: Memory
) -> tuple[tuple[int, ...], PyTree, Memory]:
    """Return the batch axes, and the needed observation and the memory with those merged."""
    policy._check_single()
    axes = get_batch_axes(obs, specs)
    expected = jax.tree.map(lambda x: (*axes, *x.shape), policy.initial_carry)
    if jax.tree.map(jnp.shape, memory) != expected:
        raise ValueError(
            f"the memory does not fit observations with batch axes {axes}; "
            f"start from policy.initial_memory({axes})"
        )
    names, rows = {spec.name for spec in specs}, math.prod(axes)
    obs = jax.tree.map_with_path(
        lambda path, x: x if format_leaf_path(path) in names else None, obs
    )
    obs, memory = jax.tree.map(lambda x: x.reshape(rows, *x.shape[len(axes) :]), (obs, memory))
    return axes, obs, memory


@jax.jit
def _act(policy: Policy, obs: PyTree, rng: jax.Array | None) -> jax.Array:
    return _step(policy, {}, obs, rng, False)[0]


@jax.jit
def _step(
    policy: Policy, memory: Memory, obs: PyTree, rng: jax.Array | None, episode_start: ArrayLike
) -> tuple[jax.Array, Memory]:
    architecture = policy.architecture
    given = flatten_with_names(obs)
    roles: list[Role] = ["actor"]
    if "critic" in memory and all(
        spec.name in given for spec in architecture.get_input_specs("critic")
    ):
        roles.append("critic")
    specs = [spec for role in roles for spec in architecture.get_input_specs(role)]
    specs += [architecture.mask] if architecture.mask else []
    axes, obs, memory = _merge_batch_axes(policy, tuple(specs), obs, memory)
    if jnp.shape(episode_start) not in ((), axes):
        raise ValueError(
            f"episode_start has shape {jnp.shape(episode_start)}; it must be one flag, or one "
            f"for each observation, {axes}"
        )
    start = jnp.broadcast_to(jnp.asarray(episode_start, bool), axes).ravel()
    outputs = {role: policy.compute_features(role, obs, memory, start[None]) for role in roles}
    memory = select_tree(start, policy.initial_carry, memory)  # for a critic that is not run
    for _, carries in outputs.values():
        memory = memory | merge_axes(carries)
    distribution = policy.create_distribution(policy.apply_actor_head(outputs["actor"][0]), obs)
    if rng is None:
        sample = distribution.mode()
    else:
        sample = distribution.sample_from(policy.draw_noise(check_key(rng), start.shape))
    return split_axis((policy.to_env_action(sample), memory), axes)


@jax.jit
def _compute_value(policy: Policy, obs: PyTree, memory: Memory | None) -> jax.Array:
    specs = policy.architecture.get_input_specs("critic")
    if memory is None:
        memory = policy.initial_memory(get_batch_axes(obs, specs))
    axes, obs, memory = _merge_batch_axes(policy, specs, obs, memory)
    unit = compute_reward_unit(policy.return_stats) if policy.architecture.normalize_reward else 1.0
    return (policy.compute_values(obs, memory) * unit).reshape(axes)
