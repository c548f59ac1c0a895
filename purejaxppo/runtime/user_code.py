"""Traces a config's environment, modules, hooks and schedules, each without the training loop."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from purejaxppo.algorithm.loss_inputs import create_example_minibatch
from purejaxppo.algorithm.rollout import collect
from purejaxppo.algorithm.schedules import apply_schedules
from purejaxppo.config.pytree import Config, replace_unchecked
from purejaxppo.envs.task import Episode, Task
from purejaxppo.loop.gail import GAIL
from purejaxppo.loop.initialization import init
from purejaxppo.maths.losses import Batch, Outputs, ppo_loss
from purejaxppo.maths.value_heads import HLGauss
from purejaxppo.networks.architecture import Role
from purejaxppo.networks.torso import apply_torso
from purejaxppo.policy import Policy
from purejaxppo.runtime.programs import Program, trace_program
from purejaxppo.support.trees import PyTree, create_zeros

type Programs = dict[str, Program]
"""By the path of the value in the config, such as "env" or "schedules.gamma"."""

# The fields that may change when a run resumes, with the values that a traced loss reads for them.
RESUMABLE_FIELDS = {"total_timesteps": 2**30, "num_devices": 1, "split": "envs", "backend": "xla"}


def trace_user_code(config: Config) -> Programs:
    """The leaves of `config` are arguments of the programs, so their values do not count."""
    key = jax.eval_shape(jax.random.key, 0)
    episode = jax.eval_shape(lambda key, config: Task.from_config(config).start(key), key, config)
    action = jax.eval_shape(lambda c: Task.from_config(c).create_placeholder_action(), config)
    programs = {"env": trace_program(_step_env, key, episode, action, config)}
    if config.randomize is not None:
        programs["randomize"] = trace_program(_randomize_params, key, config)
    for name, schedule in (config.schedules or {}).items():
        programs[f"schedules.{name}"] = trace_program(schedule, jax.ShapeDtypeStruct((), "float32"))

    obs = jax.eval_shape(lambda c: create_zeros(Task.from_config(c).get_obs_shapes(), 1), config)
    if config.reference_policy is not None:
        for name, program in _trace_modules(key, config.reference_policy, obs):
            programs[f"reference_policy.architecture.{name}"] = program

    # Only on demand: a saved run may have an observation encoding that `init` no longer builds.
    get_state = functools.cache(lambda: jax.eval_shape(init, key, config))
    if not all(isinstance(x, str | None) for x in (config.actor, config.critic, config.memory)):
        programs.update(_trace_modules(key, get_state().policy, obs))
    if not isinstance(config.distribution, str):
        policy = get_state().policy
        head = _get_head_shape(policy, "actor")
        programs["distribution"] = trace_program(_use_distribution, key, policy, (head, head), obs)
    if not isinstance(config.value_head, str | HLGauss):
        policy, target = get_state().policy, jax.ShapeDtypeStruct((1,), "float32")
        head = _get_head_shape(policy, "critic")
        programs["value_head"] = trace_program(_use_value_head, policy, head, target)
    if config.optimizer is not None:
        programs["optimizer"] = trace_program(_step_optimizer, get_state().policy.params, config)

    if config.reward_model is not None and type(config.reward_model) is not GAIL:
        state = get_state()
        _, rollout = jax.eval_shape(collect, key, state, config)
        arguments = (key, state.reward_state, rollout.to_transitions(), config)
        programs["reward_model"] = trace_program(_update_reward_model, *arguments)
    if config.loss is not ppo_loss:
        scheduled = jax.eval_shape(apply_schedules, config, get_state())
        scheduled = replace_unchecked(scheduled, **RESUMABLE_FIELDS)
        outputs, batch = jax.eval_shape(create_example_minibatch, get_state(), config)
        programs["loss"] = trace_program(_compute_loss, outputs, batch, scheduled)
    return programs


def _step_env(key: jax.Array, episode: Episode, action: jax.Array, config: Config) -> PyTree:
    task = Task.from_config(config)
    # An output's name is part of the program, so this adds what is static.
    specs = [vars(spec) for spec in (task.action_spec, *task.input_specs(task.get_obs_shapes()))]
    name = repr((specs, task.env.limit_is_end)) + (task.env.name if task.env.runs_on_host else "")
    name += ", turn-based" if task.env.is_turn_based else ""
    return {name: (task.start(key), task.step(key, episode, action), task.action_bounds())}


def _randomize_params(key: jax.Array, config: Config) -> PyTree:
    assert config.randomize is not None
    return config.randomize(key, Task.from_config(config).params)


def _get_head_shape(policy: Policy, role: Role) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1, *policy.params[role]["head"]["bias"].shape), "float32")


def _use_distribution(key: jax.Array, policy: Policy, heads: PyTree, obs: PyTree) -> PyTree:
    first, second = (policy.create_distribution(head, obs) for head in heads)
    sample = first.sample_from(policy.draw_noise(key, (1,)))
    kl = first.kl(second) if hasattr(first, "kl") else None
    return sample, first.mode(), second.log_prob(sample), first.entropy(), kl


def _use_value_head(policy: Policy, head: jax.Array, target: jax.Array) -> PyTree:
    value_head = policy.architecture.critic_head
    assert value_head is not None
    return value_head.compute_value(head), value_head.compute_loss(head, target)


def _step_optimizer(params: PyTree, config: Config) -> PyTree:
    assert config.optimizer is not None
    transform = config.optimizer(config.learning_rate)
    return transform.update(jax.tree.map(jnp.negative, params), transform.init(params), params)


def _trace_modules(key: jax.Array, policy: Policy, obs: PyTree) -> Iterator[tuple[str, Program]]:
    """Trace the initialisation and the forward pass of each Flax module, given `obs` [1, ...]."""
    architecture = policy.architecture

    def encode_inputs(role: Role, policy: Policy, obs: PyTree) -> PyTree:
        return policy.encode_inputs(role, obs)

    def compute_features(policy: Policy, inputs: PyTree) -> jax.Array:
        params = policy.params["actor"].get("torso", {})
        return apply_torso(architecture, "actor", params, inputs, policy.matmul)[0]

    for role in architecture.networks:
        inputs = jax.eval_shape(functools.partial(encode_inputs, role), policy, obs)
        if not isinstance(module := getattr(architecture, role), str):
            yield role, trace_program(functools.partial(_apply_module, module), key, inputs)
        if role == "actor" and not isinstance(cell := architecture.memory, str | None):
            features = jax.eval_shape(compute_features, policy, inputs)
            yield "memory", trace_program(functools.partial(_apply_cell, cell), key, features)


def _apply_module(module: Callable[..., object], key: jax.Array, *inputs: PyTree) -> PyTree:
    from purejaxppo.networks import flax_modules

    params = flax_modules.init(module, key, *inputs)
    return params, flax_modules.apply(module, params, *inputs)


def _apply_cell(cell: Callable[..., object], key: jax.Array, features: jax.Array) -> PyTree:
    from purejaxppo.networks import flax_modules

    return _apply_module(cell, key, flax_modules.initial_carry(cell, features.shape), features)


def _update_reward_model(
    key: jax.Array, state: PyTree, transitions: PyTree, config: Config
) -> PyTree:
    model = config.reward_model
    assert model is not None
    return model.init(key, transitions), model.update(state, transitions, key)


def _compute_loss(outputs: Outputs, batch: Batch, config: Config) -> PyTree:
    return config.loss(outputs, batch, config)
