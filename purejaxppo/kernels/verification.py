"""A check at first use that the kernels agree with XLA, for GPUs that the tests have not run on."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import get_default_device

from purejaxppo.algorithm import rollout as plain_rollout
from purejaxppo.algorithm.autoreset import AutoResetStrategy
from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.epochs import Sequences, run_epochs
from purejaxppo.algorithm.optimizer import init_optimizer
from purejaxppo.algorithm.rollout import Draws, Stepper
from purejaxppo.algorithm.state import EnvBatchState
from purejaxppo.config.pytree import Config
from purejaxppo.envs.base import Env, Step
from purejaxppo.envs.spaces import Box
from purejaxppo.envs.task import Episode, Task
from purejaxppo.kernels.fused import epochs, rollout
from purejaxppo.kernels.fused.scan import scan_environments
from purejaxppo.kernels.target import Target
from purejaxppo.kernels.wide import gradients as wide
from purejaxppo.maths.advantages import accumulate_in_episodes, scan_time
from purejaxppo.maths.distributions import Gaussian
from purejaxppo.maths.losses import Batch
from purejaxppo.networks.architecture import Architecture
from purejaxppo.policy import Policy
from purejaxppo.support.trees import PyTree, flatten_with_names, merge_axes

TOLERANCE = 0.02  # float16 rounding gives about 0.002; a wrong register layout gives about 1
NUM_STEPS, NUM_ENVS, OBS_SIZE = 3, 40, 3


class _ProbeEnv(Env):
    """Its observation decays towards the action, and its episodes do not end."""

    name, default_params, resets_itself = "probe", None, True

    def reset(self, key: jax.Array, params: None) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros(OBS_SIZE), jnp.zeros(OBS_SIZE)

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array, params: None) -> Step:
        state, never = 0.5 * state + action, jnp.asarray(False)
        return Step(state, state, state.sum(), never, never, {}, restart_obs=state)

    def action_space(self, params: None) -> Box:
        return Box(-1.0, 1.0, (OBS_SIZE,))


class _Inputs(NamedTuple):
    """Random inputs of every kernel; the arrays are [T, N, ...]."""

    config: Config
    policy: Policy
    batch: Batch


def _create_inputs() -> _Inputs:
    """NumPy draws the values, since compiling `init` would take longer than the check."""
    random = np.random.default_rng(0)

    def draw(*shape: int) -> PyTree:
        return 0.2 * random.standard_normal(shape, np.float32)

    sizes = {"num_envs": NUM_ENVS, "num_steps": NUM_STEPS, "num_epochs": 1, "num_minibatches": 1}
    config = Config(_ProbeEnv(), normalize_obs=False).replace(**sizes)
    task, obs = Task.from_config(config), draw(NUM_STEPS, NUM_ENVS, OBS_SIZE)
    architecture = Architecture.from_config(config, task.input_specs(obs[0, 0]), task.action_spec)
    shapes = jax.eval_shape(
        lambda: Policy.create(jax.random.key(0), architecture, obs[0], 0.0, None)
    )
    policy = jax.tree.map(lambda x: draw(*x.shape).astype(x.dtype), shapes)
    policy = policy.replace(action_bounds=(np.full(OBS_SIZE, -1, "f"), np.full(OBS_SIZE, 1, "f")))
    log_prob, *scalars = draw(4, NUM_STEPS, NUM_ENVS)
    distribution = Gaussian(*draw(2, *obs.shape))
    return _Inputs(
        config, policy, Batch(obs, draw(*obs.shape), distribution, log_prob - OBS_SIZE, *scalars)
    )


def _take_gradient_step(
    run_fused: Callable[..., PyTree], target: Target | None, inputs: _Inputs
) -> PyTree:
    config, policy, batch = inputs
    data = Sequences.from_batch(batch, batch.value > 0, {})
    arguments = (policy, init_optimizer(policy.params, config), data, Context.from_config(config))
    run = functools.partial(run_fused, target) if target else run_epochs
    _, adam, report = run(jax.random.key(0), *arguments)
    return {"gradient": {role: adam[role].mu for role in adam}, "norm": report["grad_norm"]}


def _step_environments(target: Target | None, inputs: _Inputs) -> PyTree:
    config, policy, batch = inputs
    obs, zeros = batch.obs[0], jnp.zeros(NUM_ENVS)
    workers = EnvBatchState(Episode(obs, obs, None), zeros > 0, {}, {}, zeros, zeros)
    draws = Draws(batch.action, jnp.zeros(batch.value.shape), None)  # the probe reads no key
    run_steps = rollout.scan_env_steps if target else plain_rollout.scan_env_steps
    return run_steps(
        Stepper(policy, Task.from_config(config), AutoResetStrategy()), workers, draws
    )[1]


def _accumulate_values(target: Target | None, inputs: _Inputs) -> PyTree:
    _, policy, batch = inputs
    if target:
        values = rollout.compute_value_pairs(policy, batch.obs, batch.action)[0]
    else:
        values = policy.compute_values(merge_axes(batch.obs), {}).reshape(batch.value.shape)
    return accumulate_in_episodes(
        values[0], values, batch.value > 0, 0.9, scan_environments if target else scan_time
    )


@functools.cache
def find_disagreement(target: Target) -> str | None:
    """Return how a rollout, its values or a gradient step differ from XLA's; None if they agree."""
    device = get_default_device()
    parts: dict[str, Callable[[Target | None, _Inputs], PyTree]] = {
        "epochs": functools.partial(_take_gradient_step, epochs.run_epochs),
        "spread epochs": functools.partial(
            _take_gradient_step, functools.partial(epochs.run_epochs, is_spread=True)
        ),
        "wide epochs": functools.partial(_take_gradient_step, lambda _, *xs: wide.run_epochs(*xs)),
        "rollout": _step_environments,
        "values": _accumulate_values,
    }

    def run(part: Callable[[Target | None, _Inputs], PyTree], target: Target | None) -> PyTree:
        jitted = jax.jit(part, static_argnums=0, compiler_options={"xla_gpu_autotune_level": 0})
        with jax.default_device(device), jax.default_matmul_precision("highest"):
            return jax.device_get(jitted(target, inputs))

    # Other threads are outside the caller's trace, and they compile in parallel.
    with ThreadPoolExecutor(2 * len(parts)) as pool:
        inputs = pool.submit(_create_inputs).result()
        fused = {name: pool.submit(run, part, target) for name, part in parts.items()}
        # The three kinds of epochs share one reference.
        plain = {name: pool.submit(run, parts[name], None) for name in parts if " " not in name}
    futures = fused, {name: plain[name.split()[-1]] for name in parts}
    try:
        actual, expected = (
            flatten_with_names(jax.tree.map(lambda x: x.result(), side)) for side in futures
        )
    except Exception as error:
        return f"the kernels failed on this GPU: {error}"
    for name, reference in expected.items():
        difference = np.subtract(actual[name], reference, dtype=np.float32)
        if not np.linalg.norm(difference) <= TOLERANCE * np.linalg.norm(reference):
            return f"the kernels disagree with XLA on this GPU, in {name}"
    return None
