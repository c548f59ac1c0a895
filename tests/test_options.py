"""The options work with one another, and cost nothing when they are off."""

import itertools
import subprocess
import sys
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from gymnax.environments import spaces
from precision import get_tolerance
from toys import LinenNet, NNXNet, Toy, create_toy_config, jit_unoptimized, trace_init

import purejaxppo as ppo

KEY = jax.random.key(0)
NETWORKS = {"mlp": "mlp", "cnn": "cnn", "flax/linen": LinenNet(), "flax/nnx": NNXNet}
MEMORIES = {
    "none": None,
    "own/gru": "gru",
    "own/lstm": "lstm",
    "flax/linen": nn.OptimizedLSTMCell(4),
    "flax/nnx": lambda rngs: nnx.GRUCell(8, 4, rngs=rngs),
}
ACTIONS = {
    "discrete": spaces.Discrete(5),
    "multi": ppo.MultiDiscrete([2, 3]),
    "box": spaces.Box(np.float32([0, -np.inf]), np.float32([0.1, np.inf]), (2,)),
}
# "limited" is a mask on discrete actions, and squashing of continuous ones.
FEATURES = (
    *("shared", "limited", "scaled", "gail", "randomize"),
    *("initial", "reference", "optimizer", "devices"),
)
# Every row also has a structured observation, actor_inputs, time limits and vmap.
ROWS = [
    ("mlp", "none", "discrete", "011010010"),
    ("mlp", "own/gru", "multi", "110001111"),
    ("mlp", "flax/nnx", "box", "000111100"),
    ("cnn", "none", "multi", "001101100"),
    ("cnn", "own/lstm", "box", "101010010"),
    ("cnn", "flax/linen", "discrete", "110100111"),
    ("flax/linen", "none", "box", "110000101"),
    ("flax/nnx", "own/lstm", "discrete", "000101000"),
    ("flax/nnx", "flax/linen", "multi", "001010011"),
]
# Further fields of some rows, by network and memory.
ROW_FIELDS = {
    ("mlp", "own/gru"): {"advantage_scope": "minibatch", "grad_norm_scope": "global"},
    ("cnn", "own/lstm"): {"distribution": "beta", "value_head": "hl_gauss"},
    ("flax/linen", "none"): {"distribution": "state_dependent_gaussian"},
    ("flax/nnx", "flax/linen"): {"value_head": ppo.HLGauss(-5, 5, 11)},
}


def test_the_rows_hold_every_pair_of_options():
    columns = zip(*([*(n.split("/")[0] for n in row[:3]), *row[3]] for row in ROWS), strict=True)
    for a, b in itertools.combinations(columns, 2):
        assert set(zip(a, b, strict=True)) == set(itertools.product(a, b))


class Observation(NamedTuple):
    image: jax.Array
    numbers: jax.Array
    secret: jax.Array
    action_mask: jax.Array | None


def create_random_policy(shapes):
    """A policy with weights far from their start, at which every ratio would be near 1 anyway."""
    random = np.random.default_rng(0)
    policy = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)
    params = jax.tree.map(lambda x: x * random.uniform(-0.5, 0.5, x.shape), policy.params)
    return policy.replace(params=params)


def compare_with_rollout(outputs, batch, config):
    loss, _ = ppo.ppo_loss(outputs, batch, config)
    return loss, {
        "ratio_error": jnp.abs(jnp.exp(outputs.log_prob - batch.log_prob) - 1).max(),
        "value_error": jnp.abs(outputs.value - batch.value).max(),
    }


def create_mixed_config(network, memory, actions, feature_bits):
    enabled = {name for name, flag in zip(FEATURES, feature_bits, strict=True) if flag == "1"}
    masked = "limited" in enabled and actions != "box"

    def observe(state, params):
        image = (jnp.outer(state.cue, state.cue) * 127 + 128).astype(jnp.uint8)
        mask = jnp.append(state.cue > 0, jnp.ones(2, bool)) if masked else None
        observation = Observation(image, 5 + params.gain * state.cue, state.time, mask)
        return observation._asdict() if "scaled" in enabled else observation

    fields = ROW_FIELDS.get((network, memory), {})
    is_beta = fields.get("distribution") == "beta"  # which needs finite bounds
    config = create_toy_config(
        Toy(spaces.Box(0, 0.1, (2,)) if is_beta else ACTIONS[actions], observe),
        loss=compare_with_rollout,
        actor=NETWORKS[network],
        critic="shared" if "shared" in enabled else NETWORKS[network],
        actor_inputs=["image", "numbers"],
        memory=MEMORIES[memory],
        squash_actions="limited" in enabled and actions == "box",
        normalize_obs="scaled" in enabled,
        normalize_reward="scaled" in enabled,
        num_devices=2 if "devices" in enabled else 1,
        **fields,
    )
    shapes = trace_init(config)
    policy = create_random_policy(shapes.policy)
    obs = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes.workers.episode.obs)
    changes = {
        "gail": {"reward_model": ppo.GAIL((obs, np.ones((4, *ACTIONS[actions].shape))), 0.01)},
        "randomize": {"randomize": lambda rng, p: p.replace(gain=jax.random.uniform(rng))},
        "initial": {"initial_policy": policy},
        "reference": {"reference_policy": policy, "reference_kl_coef": 0.1},
        "optimizer": {"optimizer": optax.inject_hyperparams(optax.rmsprop)},
    }
    for name in enabled & changes.keys():
        config = config.replace(**changes[name])
    return config, policy.params


@pytest.mark.parametrize("row", ROWS, ids="-".join)
def test_the_ratio_is_one_until_the_weights_move(row):
    config, params = create_mixed_config(*row)

    def train(learning_rate, config, params):
        config = config.replace(learning_rate=learning_rate)
        state = ppo.init(KEY, config)
        if config.initial_policy is None:
            state = state.replace(policy=state.policy.replace(params=params))
        result = ppo.advance(state, config, 3)
        return result.metrics.extras, result.policy.params, result.diverged

    # At a rate of 0 every minibatch is a first one, while statistics and memory move on.
    rates = np.float32([0, 0.01])
    train_each_rate = jit_unoptimized(jax.vmap(train, (0, None, None)))
    extras, trained_params, diverged = train_each_rate(rates, config, params)
    assert not np.any(diverged)
    for name in ("ratio_error", "value_error"):
        frozen_error, trained_error = np.asarray(extras[name])
        assert frozen_error.max() < get_tolerance(1e-5)
        assert trained_error.min() > max(1e-5, frozen_error.max())
    for path, weights in jax.tree.leaves_with_path(trained_params):
        assert (np.diff(weights, axis=0) != 0).any(), path


def test_options_that_are_off_leave_nothing_in_the_state_or_the_rollout():
    config = create_toy_config(Toy())
    state, rollout = jax.eval_shape(ppo.collect, KEY, trace_init(config), config)
    workers = state.workers
    unused = (state.reward_state, workers.memory, workers.reference_memory, workers.episode.params)
    assert jax.tree.leaves((unused, rollout.reference, state.policy.initial_carry)) == []


def test_built_in_networks_need_no_flax():
    code = "import sys, purejaxppo.loop.training; sys.exit('flax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=900).returncode == 0
