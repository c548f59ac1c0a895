"""One PPO update (Schulman et al., 2017, algorithm 1): collect, estimate advantages, optimise.

T is `config.num_steps`, and N the number of environments on this device.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.algorithm import epochs, opponents, rewards, schedules, self_play
from purejaxppo.algorithm.agent_sums import sum_agent_episodes
from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.metrics import Metrics, join_hook_metrics, sum_episodes
from purejaxppo.algorithm.obs_stats import map_obs_stats
from purejaxppo.algorithm.rollout import Rollout, collect_rollout
from purejaxppo.algorithm.state import State
from purejaxppo.divergence import Divergence
from purejaxppo.maths.advantages import TimeScan, gae, scan_time
from purejaxppo.maths.losses import Batch
from purejaxppo.maths.normalize import Moments, standardize_advantages
from purejaxppo.policy import Policy
from purejaxppo.support.trees import (
    PyTree,
    is_all_finite,
    merge_axes,
    select_tree,
)
from purejaxppo.xla.prng import fold_in, from_seed, separate_keys


class UpdateKeys(NamedTuple):
    """One update's keys. They depend on its index alone, so chunking a run changes nothing."""

    rollout: jax.Array
    rewards: jax.Array
    shuffle: jax.Array
    evaluation: jax.Array

    @classmethod
    def from_state(cls, state: State) -> "UpdateKeys":
        return cls(*separate_keys(fold_in(from_seed(state.seed), state.update), len(cls._fields)))


class Backend(NamedTuple):
    """The loops of an update. `kernels/` has faster equivalents of these defaults."""

    collect_rollout: Callable[[jax.Array, State, Context], tuple[State, Rollout]] = collect_rollout
    scan: TimeScan = scan_time
    run_epochs: Callable[..., tuple[Policy, PyTree, epochs.Report]] = epochs.run_epochs
    packs_state: bool = False  # carry small arrays between updates in one buffer


def update(
    keys: UpdateKeys, previous: State, context: Context, backend: Backend
) -> tuple[State, Metrics]:
    """Run one update on this device's environments; return the new state and one row of metrics."""
    config, devices = schedules.apply_schedules(context.config, previous), context.devices
    context = context._replace(config=config)

    # 1. Run the policy for T steps in N environments.
    state, rollout = backend.collect_rollout(devices.get_local_key(keys.rollout), previous, context)

    # 2. Estimate the advantages.
    state, reward, reward_metrics = rewards.apply_reward_model(
        keys.rewards, state, rollout, context
    )
    state, scaled = rewards.normalize_rewards(state, reward, rollout.done, context, backend.scan)
    batch, advantage_std, target_std = _estimate_advantages(rollout, scaled, context, backend.scan)

    # 3. Optimise the loss for some epochs, on minibatches.
    data = epochs.Sequences.from_batch(batch, rollout.episode_start, previous.workers.memory)
    policy, optimizer_state, report = backend.run_epochs(
        devices.get_local_key(keys.shuffle), state.policy, state.optimizer_state, data, context
    )

    state, episode_metrics = _update_episode_sums(state, rollout, context)
    state = state.replace(
        update=state.update + 1,
        step_count=state.step_count.add(config.rollout_size),
        policy=_update_obs_stats(policy, rollout, context),
        optimizer_state=optimizer_state,
        kl_scale=schedules.adapt_kl_scale(state.kl_scale, policy, data, context),
    )
    state = _revert_failed_update(
        previous,
        state,
        context,
        rewards=(devices.average(reward.mean()), state.policy.return_stats, state.reward_state),
        values=(advantage_std, target_std, state.policy.obs_stats),
        gradients=(report["grad_norm"], policy.params),
    )
    state = opponents.add_opponent_if_due(state, context)
    info_names = episode_metrics["info_sums"].keys()
    hook_metrics = join_hook_metrics(info_names, report.pop("extras"), reward_metrics)
    return state, Metrics(
        step_count=state.step_count,
        learning_rate=jnp.float32(config.learning_rate),
        kl_coef=jnp.float32(0.0 if config.kl_coef is None else config.kl_coef),
        advantage_variance=jnp.square(advantage_std),
        target_variance=jnp.square(target_std),
        hook_metrics=hook_metrics,
        **episode_metrics,
        **report,
    )


def _estimate_advantages(
    rollout: Rollout, reward: jax.Array, context: Context, scan: TimeScan
) -> tuple[Batch, jax.Array, jax.Array]:
    """Return the samples [T, N], and the standard deviations of advantages and of targets."""
    config, average = context.config, context.devices.average
    terminated = rollout.terminated if context.bootstraps_truncation else rollout.done
    estimate: self_play.Estimator
    estimate = functools.partial(gae, gamma=config.gamma, gae_lambda=config.gae_lambda, scan=scan)
    if context.task.env.is_turn_based:
        estimate = self_play.alternate_signs(estimate, rollout.obs, rollout.next_obs)
    advantage, target = estimate(
        reward, rollout.value, rollout.next_value, terminated, rollout.truncated
    )
    weight = _compute_sample_weights(rollout, context)
    samples = jnp.stack([advantage.ravel(), target.ravel()])  # together, they take half the kernels
    both = jax.vmap(lambda x: Moments.from_samples(x, average, weight))(samples)
    stats, target_stats = (jax.tree.map(operator.itemgetter(index), both) for index in (0, 1))
    if config.normalize_advantage and config.advantage_scope == "rollout":
        advantage = standardize_advantages(advantage, stats, target_stats)
    batch = rollout.to_batch(advantage, target, config).replace(weight=weight)
    obs, next_obs = (context.task.defer_world_state(x, 2) for x in (batch.obs, batch.next_obs))
    return batch.replace(obs=obs, next_obs=next_obs), stats.std, target_stats.std


def _compute_sample_weights(rollout: Rollout, context: Context) -> jax.Array | None:
    """Return 0 for the steps [T, N] that the policy did not take; the weights average 1."""
    is_sample = rollout.active
    if context.config.num_opponents:
        is_sample = ~opponents.find_opponent_turns(rollout.obs)
    if is_sample is None:
        return None
    fraction = context.devices.average(is_sample.mean(dtype=jnp.float32))
    return is_sample / jnp.where(fraction > 0, fraction, 1.0)


def _update_obs_stats(policy: Policy, rollout: Rollout, context: Context) -> Policy:
    """Add the rollout to the observation statistics, which were frozen during the update."""

    def add_samples(moments: Moments, samples: jax.Array) -> Moments:
        if rollout.active is not None:  # a finished agent may observe anything
            samples = select_tree(~rollout.active.ravel(), moments.mean, samples)
        return moments.add_samples(samples, context.config.rollout_size, context.devices.average)

    stats = map_obs_stats(add_samples, policy.obs_stats, merge_axes(rollout.obs), context.task)
    return policy.replace(obs_stats=stats)


def _update_episode_sums(
    state: State, rollout: Rollout, context: Context
) -> tuple[State, dict[str, PyTree]]:
    steps = (state.workers.episode_sums, rollout.reward, rollout.info, rollout.done, rollout.active)
    if context.task.env.agent_count:
        sums, metrics = sum_agent_episodes(context.task, *steps)
    else:
        sums, metrics = sum_episodes(*steps, context.task.log_info)
    workers = state.workers.replace(episode_sums=sums)
    return state.replace(workers=workers), context.devices.sum(metrics)


def _revert_failed_update(
    previous: State,
    state: State,
    context: Context,
    rewards: PyTree,
    values: PyTree,
    gradients: PyTree,
) -> State:
    """Keep what was learnt only if the three trees are finite and annealing has not ended."""
    config = context.config
    is_in_schedule = previous.update < config.num_updates if config.anneal_lr else True
    # In the order of DIVERGENCE_CAUSES.
    passed = jnp.stack([*map(is_all_finite, (rewards, values, gradients)), is_in_schedule])
    names = ("policy", "optimizer_state", "kl_scale", "reward_state")
    new, old = ({name: getattr(each, name) for name in names} for each in (state, previous))
    is_first_failure = ~passed.all() & (previous.divergence.update == 0)
    failure = Divergence(state.update, jax.lax.argmin(passed, 0, jnp.int32))
    divergence = select_tree(is_first_failure, failure, previous.divergence)
    return state.replace(divergence=divergence, **select_tree(passed.all(), new, old))
