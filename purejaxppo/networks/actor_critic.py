"""The two networks as the training loop sees them: torso, then memory if any, then a linear head.

The loop reads sequences of L steps in each of S environments: `obs` is [L * S, ...], `memory`
[S, ...] is from before the first step, and `episode_start` [L, S] marks where it is reset.
"""

from typing import Self

import jax
import jax.numpy as jnp

from purejaxppo.envs.spaces import Bounds
from purejaxppo.envs.specs import MASK_KEY
from purejaxppo.envs.world_state import WORLD_STATE_KEY, is_deferred, map_chunks
from purejaxppo.maths.distributions import Distribution
from purejaxppo.maths.normalize import Moments
from purejaxppo.networks.architecture import ROLES, Architecture, Role
from purejaxppo.networks.dense import Params, apply_dense, init_dense
from purejaxppo.networks.heads import HeadContext, convert_actor, map_to_bounds
from purejaxppo.networks.inputs import concatenate_features, encode_observation, select_keys
from purejaxppo.networks.recurrent import apply_recurrent_cell, init_recurrent_cell
from purejaxppo.networks.torso import Intermediates, apply_torso, init_torso
from purejaxppo.support.trees import PyTree, Struct, flatten_with_names, static_field
from purejaxppo.xla.matmul import Matmul
from purejaxppo.xla.prng import separate_keys

HEAD_GAINS = {"actor": 0.01, "critic": 1.0}

type Memory = dict[Role, PyTree]
"""Each network's recurrent state; empty for a policy without memory."""


class ActorCritic(Struct):
    params: Params  # {role: {"torso", "memory", "head"}}, less any part that has no weights
    obs_stats: dict[str, Moments]  # by the name of each scaled array of the observation
    return_stats: Moments  # of the discounted return
    action_bounds: Bounds | None
    initial_carry: Memory  # of one environment at the start of an episode
    architecture: Architecture = static_field()

    @classmethod
    def create(
        cls,
        rng: jax.Array,
        architecture: Architecture,
        obs: PyTree,
        log_std: float,
        bounds: Bounds | None,
    ) -> Self:
        """Draw untrained networks, given some observations [B, ...]."""
        scaled = [s for s in architecture.inputs if s.kind == "number"]
        obs_stats = {
            s.name: Moments.create_empty(s.shape) for s in scaled if architecture.normalize_obs
        }
        empty = cls({}, obs_stats, Moments.create_empty(), bounds, {}, architecture)
        params: Params = {}
        initial_carry, value_head = {}, architecture.critic_head
        output_counts = {
            "actor": int(architecture.actor_head.count_outputs(architecture.action)),
            "critic": 1 if value_head is None else int(value_head.num_outputs),
        }
        for role, key in zip(ROLES, separate_keys(rng, 2), strict=True):
            torso_key, memory_key, head_key = separate_keys(key, 3)
            parts = {}
            if role in architecture.networks:
                inputs = empty.encode_inputs(role, obs)
                parts["torso"] = init_torso(torso_key, architecture, role, inputs)
                x, _ = apply_torso(architecture, role, parts["torso"], inputs, empty.matmul)
            if role in architecture.networks and (cell := architecture.memory) is not None:
                parts["memory"], first = init_recurrent_cell(
                    memory_key, cell, architecture.memory_size, x
                )
                carry, start = jax.tree.map(lambda x: x[None], first), jnp.ones((len(x), 1), bool)
                x, _ = apply_recurrent_cell(
                    cell, empty.matmul, parts["memory"], first, carry, x, start
                )
                initial_carry[role] = first
            parts["head"] = init_dense(head_key, x.shape[1], output_counts[role], HEAD_GAINS[role])
            params[role] = {name: part for name, part in parts.items() if part}
        if architecture.has_log_std:
            params["actor"]["log_std"] = jnp.full(
                architecture.action.head_shape, log_std, jnp.float32
            )
        return empty.replace(params=params, initial_carry=initial_carry)

    @property
    def matmul(self) -> Matmul:
        return Matmul(self.architecture.matmul_dtype)

    def compute_features(
        self, role: Role, obs: PyTree, memory: Memory, episode_start: jax.Array
    ) -> tuple[jax.Array, Memory]:
        """Return what a head reads [L * S, F], and that network's memory after each step."""
        return self.apply_trunk(role, obs, memory, episode_start)[:2]

    def apply_trunk(
        self, role: Role, obs: PyTree, memory: Memory, episode_start: jax.Array
    ) -> tuple[jax.Array, Memory, Intermediates]:
        """Do as `compute_features` does, and also return what the torso sows."""
        architecture = self.architecture
        role = "actor" if architecture.shared else role
        params = self.params[role]

        def run_torso(obs: PyTree) -> tuple[jax.Array, Intermediates]:
            inputs = self.encode_inputs(role, obs)
            return apply_torso(architecture, role, params.get("torso", {}), inputs, self.matmul)

        keys = {spec.key for spec in architecture.get_input_specs(role)}
        is_chunked = WORLD_STATE_KEY in keys and is_deferred(obs)
        x, intermediates = map_chunks(run_torso, obs) if is_chunked else run_torso(obs)
        if (cell := architecture.memory) is None:
            return x, {}, intermediates
        weights, first = params.get("memory", {}), self.initial_carry[role]
        x, carries = apply_recurrent_cell(
            cell, self.matmul, weights, first, memory[role], x, episode_start
        )
        return x, {role: carries}, intermediates

    def apply_actor_head(self, features: jax.Array) -> jax.Array:
        """The distribution's inputs [B, F], such as logits or means."""
        return apply_dense(self.params["actor"]["head"], features, self.matmul)

    def apply_critic_head(self, features: jax.Array) -> jax.Array:
        """Values [B], in scaled reward units."""
        head, value_head = self.compute_critic_outputs(features), self.architecture.critic_head
        return head[:, 0] if value_head is None else value_head.compute_value(head)

    def compute_critic_outputs(self, features: jax.Array) -> jax.Array:
        """The value head's inputs [B, num_outputs]."""
        return apply_dense(self.params["critic"]["head"], features, self.matmul)

    def compute_values(self, obs: PyTree, memory: Memory) -> jax.Array:
        """Run the critic for one step on `obs` [B, ...], from `memory` [B, ...]."""
        no_start = jnp.zeros((1, len(jax.tree.leaves(obs)[0])), bool)
        return self.apply_critic_head(self.compute_features("critic", obs, memory, no_start)[0])

    def create_distribution(self, head: jax.Array, obs: PyTree) -> Distribution:
        """Read the actor's head [B, F] as a distribution, masked as `obs` [B, ...] asks."""
        architecture, log_std = self.architecture, None
        mask = flatten_with_names(obs)[MASK_KEY] if architecture.mask else None
        if architecture.has_log_std:
            shape = (head.shape[0], *architecture.action.head_shape)
            log_std = jnp.broadcast_to(self.params["actor"]["log_std"], shape)
        context = HeadContext(
            architecture.action, mask, log_std, self.action_bounds, architecture.squash_actions
        )
        return architecture.actor_head.create_distribution(head, context)

    def draw_noise(self, rng: jax.Array, batch_shape: tuple[int, ...]) -> jax.Array:
        """Return the argument [*batch_shape, ...] of a distribution's `sample_from`."""
        shape = (*batch_shape, *self.architecture.action.head_shape)
        noise = self.architecture.actor_head.draw_noise(rng, shape)
        if not isinstance(noise, jax.Array):
            raise TypeError(f"draw_noise must give one array, not {type(noise).__name__}")
        # With jax_enable_x64, JAX's samplers default to float64.
        return noise.astype(jnp.float32) if noise.dtype == jnp.float64 else noise

    def to_env_action(self, sample: jax.Array) -> jax.Array:
        """Map samples of the distribution [B, ...] to the environment's shape and units."""
        sample = sample.reshape(sample.shape[0], *self.architecture.action.shape)
        if self.action_bounds is None:
            return self.architecture.action.add_starts(sample)
        return map_to_bounds(sample, self.action_bounds, self.architecture.squash_actions)

    def convert_action_bounds(self, bounds: Bounds | None) -> Self:
        """Return the policy that takes the same actions, clipped to `bounds` and not to its own.

        Only a Gaussian can be converted. Another distribution is rescaled to the new bounds.
        """
        if bounds is None or self.action_bounds is None:
            return self
        if not self.architecture.is_gaussian:
            return self.replace(action_bounds=bounds)
        actor = convert_actor(self.params["actor"], self.action_bounds, bounds)
        return self.replace(params=self.params | {"actor": actor}, action_bounds=bounds)

    def for_gradients(self, params: Params) -> "ActorCritic":
        """Return these networks with `params`, and a faster backward pass but no forward mode."""
        fields = {name: getattr(self, name) for name in ActorCritic.__annotations__}
        return _CustomVjpActorCritic(**fields).replace(params=params)

    def encode_flat(self, role: Role, obs: PyTree) -> jax.Array:
        """The inputs [B, F] of a built-in MLP."""
        return concatenate_features(self.encode_inputs(role, obs))

    def encode_inputs(self, role: Role, obs: PyTree) -> PyTree:
        """Select and encode the arrays [B, ...] of `obs` that a network reads."""
        keys = self.architecture.get_keys(role)
        if keys is None and isinstance(obs, dict):
            keys = tuple(spec.key for spec in self.architecture.inputs)
        module, stats = getattr(self.architecture, role), dict(self.obs_stats)
        for spec in self.architecture.inputs:
            # Statistics by channel keep a convolution translation-equivariant. A user's module
            # is assumed to convolve uint8 images.
            is_convolved = module == "cnn" or (spec.uint8_max and not isinstance(module, str))
            if is_convolved and spec.image_axes and spec.name in stats:
                stats[spec.name] = stats[spec.name].pool_axes(spec.image_axes)
        return encode_observation(select_keys(obs, keys), self.architecture.inputs, stats)


class _CustomVjpActorCritic(ActorCritic):
    @property
    def matmul(self) -> Matmul:
        return super().matmul._replace(custom_backward=True)
