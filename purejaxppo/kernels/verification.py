"""A check at first use that the kernels agree with XLA, for GPUs that the tests have not run on."""

import contextlib
import functools
import hashlib
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
from jax.extend.backend import get_default_device

from purejaxppo import __version__
from purejaxppo.algorithm import epochs as plain_epochs
from purejaxppo.algorithm import rollout as plain_rollout
from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.optimizer import init_optimizer
from purejaxppo.algorithm.rollout import Stepper
from purejaxppo.algorithm.state import EnvBatchState
from purejaxppo.kernels.fused import epochs, rollout
from purejaxppo.kernels.fused.scan import scan_environments
from purejaxppo.kernels.probe import NUM_ENVS, Probe, create_probe
from purejaxppo.kernels.target import Target
from purejaxppo.kernels.wide import epochs as wide_epochs
from purejaxppo.kernels.wide.policy_step import create_policy_step
from purejaxppo.maths.advantages import accumulate_in_episodes, scan_time
from purejaxppo.support.trees import PyTree, flatten_with_names, merge_axes

TOLERANCE = 0.02  # float16 rounding gives about 0.002; a wrong register layout gives about 1

type Part = Callable[[Target | None, Probe], PyTree]
"""Computes with the kernels for a target, or with XLA for None."""


@functools.cache
def verify_once(target: Target) -> str | None:
    """As `find_disagreement`. A pass is recorded on disk, so a machine pays for it once."""
    device, driver = get_default_device(), _get_driver_version()
    system = (device.device_kind, target, driver, jax.__version__, __version__)
    directory = platformdirs.user_cache_path("purejaxppo") / "verified"
    record = directory / hashlib.sha256(repr(system).encode()).hexdigest()
    with contextlib.suppress(OSError):  # a cache that cannot be used only costs time
        if record.exists():
            return None
    cause = find_disagreement(target)
    if cause is None and driver:
        with contextlib.suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            record.touch()
    return cause


def find_disagreement(target: Target) -> str | None:
    """Return which kernel's results differ from XLA's, or None if all agree."""
    device, parts = get_default_device(), _list_parts(target)

    def run(part: Part, is_discrete: bool, target: Target | None) -> PyTree:
        jitted = jax.jit(part, static_argnums=0, compiler_options={"xla_gpu_autotune_level": 0})
        with jax.default_device(device), jax.default_matmul_precision("highest"):
            return jax.device_get(jitted(target, probes[is_discrete]))

    # Other threads are outside the caller's trace, and they compile in parallel.
    with ThreadPoolExecutor(2 * len(parts)) as pool:
        probes = list(pool.map(create_probe, (False, True)))
        futures = [
            {name: pool.submit(run, *part, x) for name, part in parts.items()}
            for x in (target, None)
        ]
    try:
        actual, expected = map(flatten_with_names, jax.tree.map(lambda x: x.result(), futures))
    except Exception as error:
        return f"the kernels failed on this GPU: {error}"
    for name, reference in expected.items():
        values, reference = np.float32(actual[name]), np.float32(reference)
        if not np.linalg.norm(values - reference) <= TOLERANCE * np.linalg.norm(reference):
            return f"the kernels disagree with XLA on this GPU, in {name}"
    return None


def _list_parts(target: Target) -> dict[str, tuple[Part, bool]]:
    """Each part by name, with whether its probe has discrete actions."""
    run_spread = functools.partial(epochs.run_epochs, is_spread=True)
    parts: dict[str, tuple[Part, bool]] = {
        "discrete rollout": (_step_environments, True),
        "continuous rollout": (_step_environments, False),
        "values": (_accumulate_values, True),
        "epochs": (functools.partial(_take_gradient_step, epochs.run_epochs), True),
        "spread epochs": (functools.partial(_take_gradient_step, run_spread), False),
    }
    if target.has_tf32:
        parts["policy step"] = _step_policy, True
        parts["wide epochs"] = functools.partial(_take_gradient_step, wide_epochs.run_epochs), False
    return parts


def _take_gradient_step(
    run_fused: Callable[..., PyTree], target: Target | None, probe: Probe
) -> PyTree:
    config, policy, batch, _ = probe
    data = plain_epochs.Sequences.from_batch(batch, batch.value > 0, {})
    arguments = (policy, init_optimizer(policy.params, config), data, Context.from_config(config))
    run = functools.partial(run_fused, target) if target else plain_epochs.run_epochs
    trained, adam, report = run(jax.random.key(0), *arguments)
    change = jax.tree.map(lambda *x: jnp.abs(x[0] - x[1]).mean(), trained.params, policy.params)
    gradient = {role: adam[role].mu for role in adam}
    return {"gradient": gradient, "change": change, "norm": report["grad_norm"]}


def _step_environments(target: Target | None, probe: Probe) -> PyTree:
    context, key, zeros = Context.from_config(probe.config), jax.random.key(0), jnp.zeros(NUM_ENVS)
    episode = jax.vmap(context.task.start)(jax.random.split(key, NUM_ENVS))
    stepper, draws = Stepper.create(key, probe.policy, episode, context)
    run_steps = rollout.scan_env_steps if target else plain_rollout.scan_env_steps
    workers = EnvBatchState(episode, zeros > 0, {}, {}, zeros, zeros)
    return run_steps(stepper, workers, draws._replace(noise=probe.noise))


def _step_policy(target: Target | None, probe: Probe) -> PyTree:
    policy, (obs, final_obs), noise = probe.policy, probe.batch.obs[:2], probe.noise[0]
    if target:
        outputs, final_value = create_policy_step(policy)(obs, final_obs, noise)
        return *outputs, final_value
    features, _ = policy.compute_features("actor", obs, {}, jnp.zeros((1, NUM_ENVS), bool))
    head = policy.apply_actor_head(features)
    sample = policy.create_distribution(head, obs).sample_from(noise)
    return head, sample, policy.compute_values(obs, {}), policy.compute_values(final_obs, {})


def _accumulate_values(target: Target | None, probe: Probe) -> PyTree:
    policy, batch = probe.policy, probe.batch
    if target:
        values = rollout.compute_value_pairs(policy, batch.obs, probe.noise)[0]
    else:
        values = policy.compute_values(merge_axes(batch.obs), {}).reshape(batch.value.shape)
    return accumulate_in_episodes(
        values[0], values, batch.value > 0, 0.9, scan_environments if target else scan_time
    )


def _get_driver_version() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
