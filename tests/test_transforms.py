"""`train` under jit and vmap, what makes it trace again, and what it lowers to."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import CONTINUOUS_PROBE, Params, assert_trees_close, create_small_config

import purejaxppo as ppo
from purejaxppo.config.pytree import FLOAT_FIELDS

KEYS = jax.random.split(jax.random.key(0), 2)
FLOATS = dict(
    learning_rate=1e-2,
    critic_learning_rate=2e-2,
    gamma=0.9,
    gae_lambda=0.8,
    clip_eps=0.1,
    kl_coef=0.5,
    kl_target=0.1,
    kl_stop=10.0,
    vf_coef=0.5,
    vf_clip=0.2,
    ent_coef=0.1,
    max_grad_norm=0.5,
    log_std_init=-0.5,
    reference_kl_coef=0.3,
)
PARAMS = dict(cue_scale=1.0, cue_reward=1.0, high=2.0)
# Each lane but the first changes one value, by enough that the outcome changes.
CHANGES = [{}, *({name: value / 2} for name, value in (FLOATS | PARAMS).items())]
CHANGES[1 + list(FLOATS).index("kl_stop")] = {"kl_stop": 1e-6}
CHANGES[1 + list(FLOATS).index("kl_target")] = {"kl_target": 1e-6}
LANES = [FLOATS | PARAMS | change for change in CHANGES]
BROKEN_LANE = LANES[0] | {"cue_reward": np.nan}
traces = []


def counting_loss(outputs, batch, config):
    traces.append(None)
    return ppo.ppo_loss(outputs, batch, config)


def config_of(run_index, reference):
    return create_small_config(
        CONTINUOUS_PROBE,
        env_params={name: run_index[name] for name in PARAMS},
        reference_policy=reference,
        loss=counting_loss,
        anneal_lr=False,
        **{name: run_index[name] for name in FLOATS},
    )


def alone(key, config):
    return ppo.advance(ppo.init(key, config), config, 1)


@pytest.fixture(scope="module")
def reference():
    return ppo.init(
        KEYS[1], create_small_config(CONTINUOUS_PROBE, env_params=Params(high=2.0))
    ).policy


@pytest.fixture(scope="module")
def grid(reference):
    """Every lane by two seeds, from nested vmaps inside an outer jit."""

    def seeds(run_index):
        return jax.vmap(ppo.train, in_axes=(0, None))(KEYS, config_of(run_index, reference))

    return jax.jit(jax.vmap(seeds))(jax.tree.map(lambda *x: jnp.array(x), *LANES, BROKEN_LANE))


def test_every_float_and_env_param_vmaps_and_each_lane_matches_its_run_alone(grid, reference):
    assert set(FLOATS) == set(FLOAT_FIELDS)
    grid = jax.device_get(grid)

    def outcome(result):
        return result.policy, result.metrics, result.state.kl_scale

    for index, run_index in enumerate(LANES):
        for seed in range(2):
            expected = alone(KEYS[seed], config_of(run_index, reference))
            assert_trees_close(outcome(grid[index, seed]), outcome(expected), 1e-4)
            assert grid[index, seed].config == expected.config
        if index:
            with pytest.raises(AssertionError):
                assert_trees_close(outcome(grid[index]), outcome(grid[0]), 1e-4)


def test_one_run_of_a_batch_diverges_alone(grid):
    assert grid.diverged.tolist() == [[False, False]] * len(LANES) + [[True, True]]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grid.policy))


def test_new_floats_equal_configs_and_later_calls_do_not_trace_again(reference):
    first = alone(KEYS[0], config_of(LANES[0], reference))
    before = len(traces)
    assert before
    config = config_of(LANES[0] | {"gamma": np.float64(0.5), "ent_coef": 0, "high": 3.0}, reference)
    second = ppo.advance(first.state, config, 1)
    ppo.advance(second.state, second.config, 1)
    alone(KEYS[1], config.replace(reference_policy=second.policy))
    assert len(traces) == before
    jax.eval_shape(alone, KEYS[0], config.replace(num_epochs=1))
    assert len(traces) > before


def test_a_batch_of_results_indexes_like_an_array(grid):
    grid, last = jax.device_get(grid), len(LANES)
    assert (len(grid), len(grid[0]), len(list(grid[0].policy))) == (last + 1, 2, 2)
    assert_trees_close(grid[-1][1], grid[last, np.int32(1)])
    assert grid[[0, 2]].batch_shape == grid[1:3].batch_shape == (2, 2)
    assert grid[..., 0].batch_shape == (last + 1,)
    assert grid[~grid.diverged].batch_shape == (2 * last,)
    for index in (last + 1, -last - 2, (0, 7), (0, 0, 0), [0, 99], jnp.int32(99), 0.5, "policy"):
        with pytest.raises(IndexError):
            grid[index]
    with pytest.raises(IndexError):
        grid[0].policy[7]
    with pytest.raises(IndexError, match="single run"):
        grid[0, 0][0]
    with pytest.raises(ValueError, match="vmap"):
        grid.policy.act(np.zeros(2))
    picked = jax.jit(lambda policies, i: (policies[1, 0], policies[i][0]))(grid.policy, 1)
    assert_trees_close(picked, (grid.policy[1, 0],) * 2)


def test_kl_stop_leaves_parameters_and_optimiser_as_they_were_before_that_step(reference):
    config = config_of(LANES[0], reference)
    start = ppo.init(KEYS[0], config)
    assert ppo.advance(start, config, 1).metrics.extras["gradient_steps"] == 8
    stopped = ppo.advance(start, config.replace(kl_stop=1e-6), 1)
    assert stopped.metrics.extras["gradient_steps"] == 1
    # Adam's first step moves each weight by the learning rate at most.
    moves = jax.tree.map(np.subtract, stopped.policy.params["actor"], start.policy.params["actor"])
    np.testing.assert_allclose(max(abs(x).max() for x in jax.tree.leaves(moves)), 1e-2, 0.01)
    counts = [x for x in jax.tree.leaves(stopped.state.optimizer_state) if x.dtype == np.int32]
    assert counts and all(count == 1 for count in counts)


def test_the_kl_coefficient_follows_the_exact_kl(reference):
    # With a constant observation, the KL over the rollout is that of one Gaussian.
    config = config_of(LANES[0] | {"cue_scale": 0.0, "cue_reward": 0.0}, reference)
    start = ppo.init(KEYS[0], config)
    after = ppo.advance(start, config, 1).policy
    (old_mean, old_std), (mean, std) = (
        ((p.act(np.zeros(2))[0] - 0.5) / 1.5, np.exp(p.params["actor"]["log_std"][0]))
        for p in (start.policy, after)
    )
    kl = np.log(std / old_std) + (old_std**2 + (old_mean - mean) ** 2) / (2 * std**2) - 0.5
    for excess, factor in {1.55: 2, 1.45: 1, 1 / 1.45: 1, 1 / 1.55: 0.5}.items():
        aimed = config.replace(kl_target=kl / excess)
        first = ppo.advance(start, aimed, 1)
        second = ppo.advance(first.state, aimed, 1)
        assert (first.metrics.kl_coef, second.metrics.kl_coef) == (0.5, 0.5 * factor)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_65536_environments_lower_for_gpu_and_tpu_with_no_host_callback(env):
    config = ppo.Config(env, num_envs=65_536, num_evals=2, kl_target=0.01, kl_stop=0.1)
    traced = ppo.train.trace(KEYS[0], config)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.while" in text
        assert not re.findall(r"callback|infeed|outfeed|stablehlo\.(?:send|recv)|lapack", text)
    assert {leaf.shape for leaf in jax.tree.leaves(traced.out_info.metrics)} == {(500,)}


class OrthogonalNet(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(8, kernel_init=nn.initializers.orthogonal())(obs)


class OrthogonalReward:
    def init(self, rng, sample):
        return OrthogonalNet().init(rng, sample.obs)

    def update(self, state, transitions, rng):
        return state, transitions.reward, {}


@pytest.mark.parametrize(
    ("fields", "ranks"),
    [
        (dict(memory="lstm"), set()),
        (dict(actor=OrthogonalNet(), memory=nn.GRUCell(8)), {2}),
        (dict(reward_model=OrthogonalReward()), {2}),
    ],
)
def test_vmapped_runs_never_batch_a_qr_on_a_cpu_where_that_can_deadlock(fields, ranks):
    config = ppo.Config("CartPole-v1", **fields)
    nested = jax.vmap(jax.vmap(lambda key: ppo.init(key, config)))
    traced = jax.jit(nested).trace(jax.random.split(KEYS[0], (2, 3)))
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    shapes = re.findall(r"@lapack_.* : \(tensor<(\S+)xf32>", text)
    assert {len(shape.split("x")) for shape in shapes} == ranks


def test_tracing_a_vmapped_train_keeps_the_batch_axis():
    train_seeds, config = jax.vmap(ppo.train, (0, None)), ppo.Config("CartPole-v1", hidden_sizes=())
    keys = jax.random.split(jax.random.key(0), 3)
    assert jax.eval_shape(train_seeds, keys, config).batch_shape == (3,)
    assert not hasattr(train_seeds, "lower")
