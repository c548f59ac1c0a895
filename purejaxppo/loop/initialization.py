"""The state of a run before its first update."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo import envs
from purejaxppo.algorithm.agent_sums import create_agent_sums
from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.host_envs import call_with_envs
from purejaxppo.algorithm.metrics import EvaluationCurve
from purejaxppo.algorithm.obs_stats import map_obs_stats
from purejaxppo.algorithm.opponents import add_pool
from purejaxppo.algorithm.optimizer import init_optimizer
from purejaxppo.algorithm.rollout import collect_rollout
from purejaxppo.algorithm.state import EnvBatchState, State
from purejaxppo.config.pytree import Config, require_config
from purejaxppo.divergence import Divergence
from purejaxppo.envs.host.lifetime import call_program, release_envs
from purejaxppo.envs.specs import InputSpec, keep_trained_encoding
from purejaxppo.envs.task import Task
from purejaxppo.loop.compatibility import check_reference
from purejaxppo.loop.evaluation import create_empty_evaluation
from purejaxppo.loop.head_checks import check_beta_bounds, check_custom_heads
from purejaxppo.loop.warm_start import describe_warm_start, warm_start_policy
from purejaxppo.maths.counting import Count
from purejaxppo.maths.normalize import estimate_observation_prior
from purejaxppo.networks.architecture import Architecture
from purejaxppo.policy import Policy
from purejaxppo.support.jit_wrapper import JitWrapper
from purejaxppo.support.trees import (
    PyTree,
    create_zeros,
    remove_weak_types,
)
from purejaxppo.xla.prng import separate_keys, split
from purejaxppo.xla.sequential_vmap import map_runs_sequentially


class _HostJit(JitWrapper[[jax.Array, Config], State]):
    def __call__(self, rng: jax.Array, config: Config) -> State:
        require_config(config)
        return call_program(envs.resolve(config.env), self._jitted, rng, config)


@_HostJit
def init(rng: jax.Array, config: Config) -> State:
    """Create the state of a run before its first update.

    Args:
        rng: The run's key; it determines all of the run's randomness.
        config: One run's config.

    Returns:
        A `State` for `advance` or `collect`.
    """
    state = create_state(rng, config)
    if config.initial_policy is not None and config.initial_layers == "matching":
        warnings.warn(describe_warm_start(config.initial_policy, state.policy), stacklevel=1)
    return state


def create_state(
    rng: jax.Array, config: Config, trained_inputs: tuple[InputSpec, ...] = ()
) -> State:
    """As `init`, with the observation encoding of a saved policy's `trained_inputs`."""
    require_config(config)
    if runs := np.shape(config.gamma):
        raise ValueError(f"this config is a batch of {runs} runs; index its Result or vmap it")
    context = Context.from_config(config)
    task = context.task
    if context.bootstraps_truncation:
        task.env.check_time_limit(task.params, task.create_placeholder_action())
    env_key, policy_key, reward_key, run_key = separate_keys(rng, 4)
    episode = jax.vmap(task.start)(split(env_key, config.num_envs))
    episode = release_envs(task.env, episode.state, episode)
    obs = task.add_world_state(task.merge_agents(episode.obs))
    policy = _create_policy(policy_key, obs, task, config, trained_inputs)
    sums = create_agent_sums(task, config.num_envs)
    count = config.num_envs * task.env.rows_per_env
    reference = config.reference_policy
    state = State(
        seed=jax.random.key_data(run_key),
        update=jnp.int32(0),
        step_count=Count.from_int(0),
        policy=policy,
        optimizer_state=init_optimizer(policy.params, config),
        kl_scale=jnp.float32(1),
        reward_state=None,
        workers=EnvBatchState(
            episode=episode.replace(state=task.env.start_training(episode.state)),
            episode_start=jnp.ones(count, bool),
            memory=policy.initial_memory(count),
            reference_memory={} if reference is None else reference.initial_memory(count),
            episode_sums=sums if task.env.agent_count else sums[:, 0],
            discounted_return=jnp.zeros(count, jnp.float32),
        ),
        divergence=Divergence.create_empty(),
        evaluations=_create_empty_curve(task, config),
    )
    state = add_pool(state, config.num_opponents)
    if config.reward_model is None:
        return state
    model_key, sample_key = separate_keys(reward_key, 2)
    collect = functools.partial(collect_rollout, sample_key, context=context)
    sample = call_with_envs(task.env, collect, state, final_update=0)[1].to_transitions()
    # The model may draw orthogonal weights, and a batched QR can deadlock jaxlib on a CPU.
    start = functools.partial(config.reward_model.init, model_key, sample)
    return state.replace(reward_state=remove_weak_types(map_runs_sequentially(start)))


def _create_policy(
    rng: jax.Array, obs: PyTree, task: Task, config: Config, trained_inputs: tuple[InputSpec, ...]
) -> Policy:
    inputs = task.input_specs(jax.tree.map(lambda x: x[0], obs))
    inputs = keep_trained_encoding(inputs, trained_inputs)
    architecture = Architecture.from_config(
        config, inputs, task.action_spec, task.env.privileged_inputs
    )
    # Two observations, so that a module that ignores the batch axis is caught.
    pair = create_zeros(jax.tree.map(lambda x: x[0], obs), 2)
    policy = Policy.create(rng, architecture, pair, config.log_std_init, task.action_bounds())
    check_beta_bounds(task, config)
    check_custom_heads(policy, jax.tree.map(lambda x: x[0], pair), config)
    if config.reference_policy is not None:
        check_reference(config.reference_policy, policy)
    priors = map_obs_stats(lambda _, x: estimate_observation_prior(x), policy.obs_stats, obs, task)
    policy, initial = policy.replace(obs_stats=priors), config.initial_policy
    return policy if initial is None else warm_start_policy(policy, initial, config)


def _create_empty_curve(task: Task, config: Config) -> EvaluationCurve | None:
    if not config.num_evals:
        return None
    empty = create_empty_evaluation(task, config.num_evals, config.episodes_per_eval)
    return EvaluationCurve(
        **vars(empty), step_count=create_zeros(Count.from_int(0), config.num_evals)
    )
