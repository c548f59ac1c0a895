"""Whole updates against `reference_ppo`. The two share only the rollouts and the shuffles.

The comparison holds for any key. Each update starts from the trainer's own parameters, a weight's
tolerance follows Adam's gain for that weight, and either side of a kink that is within rounding
error is accepted. REFERENCE_KEY_COUNT=30 runs more keys, with no further compilation.
"""

import contextlib
import dataclasses
import functools
import heapq
import math
import os
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference_ppo
from gymnax.environments import spaces
from toys import Toy, ToyState

import purejaxppo as ppo
from purejaxppo.algorithm.update import UpdateKeys
from purejaxppo.kernels import cpu
from purejaxppo.xla import platform
from purejaxppo.xla.prng import draw_permutations

# Adam amplifies rounding errors, so no tolerance for TF32 would still find a fault.
pytestmark = [pytest.mark.optimized, pytest.mark.usefixtures("float32_matmuls")]

KEY_COUNT = int(os.environ.get("REFERENCE_KEY_COUNT", 5))
UPDATE_COUNT = 2
MAX_ATTEMPTS = 32
WEIGHT_ROUNDING = 1e-6  # of storing a weight near 1 in float32 at each of an update's steps

# The next two functions are this module's only use of the package's internals.


@jax.jit
def draw_rollout_and_shuffles(state, config):
    """Return the random draws of the state's next update, keyed as the trainer keys them."""
    keys = UpdateKeys.from_state(state)
    count = config.num_envs if config.memory else config.rollout_size
    rollout = ppo.collect(keys.rollout, state, config)[1]
    return rollout, draw_permutations(keys.shuffle, config.num_epochs, count)


@contextlib.contextmanager
def use_backend(backend):
    """Trace the trainer with small gradient chunks ("cpu"), or as for an "accelerator"."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "CHUNK_SIZE_ON_ALL_CORES", 128)
        if backend == "accelerator":
            patch.setattr(platform, "get_default_device", lambda: SimpleNamespace(platform="gpu"))
            jax.clear_caches()
        yield
    if backend == "accelerator":
        jax.clear_caches()


@dataclasses.dataclass(eq=False)
class NoiseEnv(Toy):
    """Random observations of any shape. Episodes terminate at random, or reach the time limit."""

    obs_shape: tuple[int, ...] = (5,)
    channels_first = False

    def reset_env(self, key, params):
        noise = jax.random.uniform(key, (math.prod(self.obs_shape),), minval=-1)
        obs = (noise + 0.5).reshape(self.obs_shape) * jnp.linspace(0.5, 1.5, self.obs_shape[-1])
        return obs, ToyState(time=0, cue=noise[:3])

    def step_env(self, key, state, action, params):
        obs, next_state = self.reset_env(key, params)
        reward, terminated = 0.5 + self.pay(state, action, params), next_state.cue[1] > 0.7
        return obs, next_state.replace(time=state.time + 1), reward, terminated, {}


def create_config(*, continuous=False, obs_shape=(5,), **changes):
    actions = spaces.Box(-1.0, 1.0, (2,)) if continuous else spaces.Discrete(3)
    fields = dict(num_envs=4, num_steps=32, num_minibatches=4, num_epochs=3, hidden_sizes=(16, 8))
    fields |= dict(learning_rate=1e-2, gamma=0.9, gae_lambda=0.8, ent_coef=0.05, clip_eps=0.05)
    fields |= changes
    return ppo.Config(
        NoiseEnv(actions, obs_shape=obs_shape),
        env_params={"max_steps_in_episode": 5},
        total_timesteps=4 * fields["num_envs"] * fields["num_steps"],
        **fields,
    )


UNSCALED = dict(normalize_obs=False, normalize_reward=False, normalize_advantage=False)
RECURRENT = dict(num_steps=12, num_minibatches=2, hidden_sizes=(8,), memory_size=6)
CONVOLUTIONAL = dict(actor="cnn", clip_eps=None, num_minibatches=2, num_epochs=2, hidden_sizes=(8,))
CASES = {
    "mlp": {},
    "kl_penalty": dict(
        continuous=True, clip_eps=None, kl_coef=2.0, vf_clip=0.05, critic_learning_rate=2e-2
    ),
    "chunked_relu": dict(
        continuous=True, activation="relu", max_grad_norm=None, num_envs=18, num_minibatches=2
    ),
    # Its minibatches would be chunked, as those of "chunked_relu" are.
    "cleanrl": dict(
        advantage_scope="minibatch", grad_norm_scope="global", num_envs=18, num_minibatches=2
    ),
    "shared_unscaled": dict(critic="shared", kl_coef=0.5, vf_clip=0.1, **UNSCALED),
    "gru": dict(memory="gru", **RECURRENT),
    "lstm_shared": dict(memory="lstm", critic="shared", continuous=True, **RECURRENT),
    "large_obs": dict(obs_shape=(70,), continuous=True, num_steps=14, num_minibatches=2),
    "small_cnn": dict(
        obs_shape=(5, 6, 2), critic="cnn", num_steps=8, learning_rate=3e-3, **CONVOLUTIONAL
    ),
    # The first side needs padding, and the second does not.
    "large_cnn_shared": dict(
        obs_shape=(38, 36, 2), critic="shared", num_steps=4, learning_rate=3e-4, **CONVOLUTIONAL
    ),
}
ACCELERATOR_CASES = ["chunked_relu", "gru", "large_obs", "small_cnn", "large_cnn_shared"]


class RecordedUpdate(NamedTuple):
    params: dict
    rollout: ppo.Transitions
    permutations: np.ndarray
    result: ppo.Result


@functools.cache
def create_initial_states(case):
    config = create_config(**CASES[case])
    return config, [ppo.init(jax.random.key(seed), config) for seed in range(KEY_COUNT)]


@functools.cache
def record_runs(case, backend):
    """Return the config and, for each key, the trainer's updates."""
    config, states = create_initial_states(case)
    runs = [[] for _ in states]
    with use_backend(backend):
        for state, updates in zip(states, runs, strict=True):
            for _ in range(UPDATE_COUNT):
                inputs = (state.policy.params, *draw_rollout_and_shuffles(state, config))
                result = ppo.advance(state, config, 1)
                updates.append(RecordedUpdate(*jax.device_get(inputs), result))
                state = result.state
    return config, runs


def list_differences(result, expected):
    """Describe each parameter and metric of `result` that is outside its tolerance."""
    differences, config = [], result.config

    def compare(name, actual, expected, tolerance):
        if not (excess := np.max(abs(np.asarray(actual) - expected) / tolerance)) <= 1:
            differences.append(f"{name} differs by {excess:.3g} times its tolerance")

    def compare_weights(path, actual, expected, tolerance):
        compare(jax.tree_util.keystr(path), actual, expected, tolerance + WEIGHT_ROUNDING)

    jax.tree.map_with_path(
        compare_weights, result.policy.params, expected.params, expected.tolerances
    )
    for name, value in expected.metrics.items():
        tolerance = 1e-5 + 1e-4 * abs(value)
        if name == "clip_fraction":  # the metric and the loss may take different sides of a kink
            tolerance += len(expected.kinks) / (config.num_epochs * config.rollout_size)
        compare(name, getattr(result.metrics, name), value, tolerance)
    return differences


def match_update(reference, history, update):
    """Return the reference's outcome that equals the trainer's, flipping nearest kinks first."""
    candidates, first_differences = [(0.0, ())], None
    for _ in range(MAX_ATTEMPTS):
        distance, flips = heapq.heappop(candidates)
        outcome = reference.update(
            history, update.params, update.rollout, update.permutations, flips
        )
        if not (differences := list_differences(update.result, outcome)):
            return outcome
        first_differences = first_differences or differences
        for kink in outcome.kinks if len(flips) < reference_ppo.MAX_FLIPS else ():
            if not flips or kink[:2] > flips[-1][:2]:
                heapq.heappush(candidates, (distance + kink.distance, (*flips, kink)))
        if not candidates:
            break
    raise AssertionError("\n".join(first_differences))


def match_run(reference, updates):
    """Assert that every update matches; return the reference's last history."""
    history = reference.create_history()
    for update in updates:
        history = match_update(reference, history, update).history
    return history


@pytest.mark.parametrize(
    ("case", "backend"),
    [(case, "cpu") for case in CASES] + [(case, "accelerator") for case in ACCELERATOR_CASES],
)
def test_updates_match_the_reference(case, backend, subtests):
    config, runs = record_runs(case, backend)
    reference = reference_ppo.ReferencePPO(config)
    for seed, updates in enumerate(runs):
        with subtests.test(seed=seed):
            match_run(reference, updates)

    updates = [update for run in runs for update in run]
    assert any(update.rollout.terminated.any() for update in updates)
    assert any(update.rollout.truncated.any() for update in updates)
    assert config.clip_eps is None or any(u.result.metrics.clip_fraction > 0 for u in updates)


def test_policy_values_are_in_raw_reward_units():
    config, (updates, *_) = record_runs("mlp", "cpu")
    reference = reference_ppo.ReferencePPO(config)
    history = match_run(reference, updates)
    policy, obs = updates[-1].result.policy, updates[-1].rollout.obs
    scaled_obs = reference.scale_observations(obs, history, reset_obs=None)
    no_start = np.zeros(obs.shape[:2], bool)
    _, values, _ = reference.apply_networks(policy.params, scaled_obs, history.memory, no_start)
    expected = values * reference.compute_reward_unit(history)
    np.testing.assert_allclose(policy.value(obs), expected, atol=1e-4)


def test_the_other_side_of_a_kink_is_accepted():
    config, runs = record_runs("chunked_relu", "cpu")
    reference, flip_count = reference_ppo.ReferencePPO(config), 0
    history = reference.create_history()
    for update, *_ in runs:
        inputs = (history, update.params, update.rollout, update.permutations)
        outcome = reference.update(*inputs)
        for kink in sorted(outcome.kinks, key=lambda kink: kink.distance)[:2]:
            flipped = reference.update(*inputs, flips=[kink])
            policy, metrics = SimpleNamespace(params=flipped.params), flipped.metrics
            result = SimpleNamespace(
                config=config, policy=policy, metrics=SimpleNamespace(**metrics)
            )
            flip_count += bool(list_differences(result, outcome))
            match_update(reference, history, update._replace(result=result))
    assert flip_count > 0


# A difference is symmetric, so faults are planted in the reference, where they need no new
# compilation of the trainer. Each is (case, attribute, function from it to its replacement).
FAULTS = {
    "gae_across_episodes": (
        "mlp",
        "compute_advantages",
        lambda original: lambda delta, done, discount: original(delta, done & False, discount),
    ),
    "no_bootstrap_at_time_limit": (
        "mlp",
        "compute_delta",
        lambda original: (
            lambda reward, value, next_value, rollout, gamma: original(
                reward, value, next_value * ~rollout.truncated, rollout, gamma
            )
        ),
    ),
    "wrong_clip_side": (
        "mlp",
        "compute_surrogate",
        lambda original: lambda ratio, advantage, *rest: -original(ratio, -advantage, *rest),
    ),
    "wrong_adam_epsilon": ("mlp", "ADAM_EPSILON", lambda _: 1e-8),
    "gradient_norm_per_network": ("cleanrl", "has_one_gradient_norm", lambda _: lambda _: False),
    "memory_not_reset": (
        "gru",
        "find_episode_starts",
        lambda _: lambda previous_done, done: np.zeros_like(done),
    ),
    "transposed_window": (
        "small_cnn",
        "reshape_kernel",
        lambda original: lambda *arguments: original(*arguments).swapaxes(0, 1),
    ),
    "dropped_chunk": (
        "chunked_relu",
        "split_minibatches",
        lambda original: lambda *arguments: [rows[:192] for rows in original(*arguments)],
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_detected(fault, monkeypatch):
    case, attribute, plant_fault = FAULTS[fault]
    config, runs = record_runs(case, "cpu")
    monkeypatch.setattr(reference_ppo, attribute, plant_fault(getattr(reference_ppo, attribute)))
    reference = reference_ppo.ReferencePPO(config)
    for updates in runs:
        with pytest.raises(AssertionError, match=r"\['kernel'\] differs"):
            match_run(reference, updates)
