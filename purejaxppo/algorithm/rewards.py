"""The rewards [T, N] that an update learns from."""

import jax
import jax.numpy as jnp

from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.metrics import reduce_extras
from purejaxppo.algorithm.rollout import Rollout
from purejaxppo.algorithm.state import State
from purejaxppo.maths.advantages import TimeScan, accumulate_in_episodes
from purejaxppo.maths.normalize import scale_rewards


def apply_reward_model(
    rng: jax.Array, state: State, rollout: Rollout, context: Context
) -> tuple[State, jax.Array, dict[str, jax.Array]]:
    """Train `config.reward_model`, if any; return the state, the rewards and the model's extras."""
    if (model := context.config.reward_model) is None:
        return state, rollout.reward, {}
    # Every device trains the model on all transitions, so the hook need not know of devices.
    transitions = context.devices.gather(rollout.to_transitions())
    returned = model.update(state.reward_state, transitions, rng)
    if not isinstance(returned, tuple) or len(returned) != 3:
        raise TypeError("reward_model.update must return (state, rewards, extras)")
    reward_state, reward, extras = returned
    if jnp.shape(reward) != transitions.reward.shape:
        raise ValueError(
            f"reward_model.update gave rewards of shape {jnp.shape(reward)}; they must be "
            f"[num_steps, num_envs] = {transitions.reward.shape}, like transitions.reward"
        )
    reward = context.devices.get_local_shard(jnp.asarray(reward, jnp.float32))
    return state.replace(reward_state=reward_state), reward, reduce_extras("reward_model", extras)


def normalize_rewards(
    state: State, reward: jax.Array, done: jax.Array, context: Context, scan: TimeScan
) -> tuple[State, jax.Array]:
    """Update the statistics of the discounted return, and divide `reward` by its scale."""
    config, policy, workers = context.config, state.policy, state.workers
    if not config.normalize_reward:
        return state, reward
    last, returns = accumulate_in_episodes(
        workers.discounted_return, reward, done, config.gamma, scan
    )
    stats = policy.return_stats.add_samples(
        returns.ravel(), config.rollout_size, context.devices.average
    )
    # Otherwise one non-finite reward would fail every update until its episode ends.
    workers = workers.replace(discounted_return=jnp.where(jnp.isfinite(last), last, 0.0))
    state = state.replace(policy=policy.replace(return_stats=stats), workers=workers)
    return state, scale_rewards(reward, stats)
