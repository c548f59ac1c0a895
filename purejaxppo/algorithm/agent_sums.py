"""Each agent's totals in its current episode: its return, its length and the `log_info` entries.

The totals are [N, A, 2 + K], with the K entries in sorted order. An agent's totals stop changing
when it finishes, except for an entry that is one scalar for the whole environment.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from purejaxppo.algorithm.metrics import format_agent_return_name
from purejaxppo.envs.task import Task
from purejaxppo.support.trees import PyTree, select_tree


def create_agent_sums(task: Task, num_envs: int) -> jax.Array:
    return jnp.zeros((num_envs, task.env.rows_per_env, 2 + len(task.log_info)), jnp.float32)


def list_info_names(task: Task) -> list[str]:
    """The keys of `info_sums`: those of `log_info`, and each agent's return."""
    return [*task.log_info, *map(format_agent_return_name, range(task.env.agent_count))]


def add_step(
    task: Task,
    sums: jax.Array,
    reward: jax.Array,
    info: Mapping[str, jax.Array],
    active: jax.Array | None,
) -> jax.Array:
    """Add one step, whose arrays hold N * A values. `active` is None if every agent acted."""
    shape = sums.shape[:2]
    is_active = True if active is None else active.reshape(shape)
    columns = [sums[..., 0] + reward.reshape(shape), sums[..., 1] + is_active]
    for index, (name, reduction) in enumerate(sorted(task.log_info.items()), start=2):
        total, value = sums[..., index], info[name].reshape(shape)
        updated = value if reduction == "final" else total + value
        columns.append(jnp.where(name in task.shared_info_names or is_active, updated, total))
    return jnp.stack(columns, -1)


def summarize_episodes(
    task: Task, sums: jax.Array
) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
    """Return each episode's return, length and `info_sums` [N]: means over its agents."""
    returns, lengths = sums[..., 0], sums[..., 1]
    episode_length, info_sums = lengths.max(1), {}
    for index, (name, reduction) in enumerate(sorted(task.log_info.items()), start=2):
        values = sums[..., index]
        if reduction == "mean":
            counts = episode_length[:, None] if name in task.shared_info_names else lengths
            values = values / jnp.maximum(counts, 1)
        info_sums[name] = values.mean(1)
    for agent in range(task.env.agent_count):
        info_sums[format_agent_return_name(agent)] = returns[:, agent]
    return returns.mean(1), episode_length, info_sums


def sum_agent_episodes(
    task: Task,
    initial: jax.Array,
    reward: jax.Array,
    info: dict[str, jax.Array],
    done: jax.Array,
    active: jax.Array | None,
) -> tuple[jax.Array, dict[str, PyTree]]:
    """Do as `metrics.sum_episodes` does, for steps [T, N * A]."""

    def run_step(sums: jax.Array, inputs: PyTree) -> tuple[jax.Array, jax.Array]:
        *step, has_ended = inputs
        sums, zeros = add_step(task, sums, *step), jnp.zeros_like(sums)
        return select_tree(has_ended, zeros, sums), select_tree(has_ended, sums, zeros)

    has_ended = task.reduce_agents(jnp.all, done)
    sums, ended = jax.lax.scan(run_step, initial, (reward, info, active, has_ended))
    returns, lengths, info_sums = summarize_episodes(task, jax.lax.collapse(ended, 0, 2))
    metrics = {"return_sum": returns, "length_sum": lengths, "info_sums": info_sums}
    return sums, jax.tree.map(jnp.sum, metrics) | {"episodes": has_ended.sum(dtype=jnp.int32)}
