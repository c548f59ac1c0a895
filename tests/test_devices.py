"""One run over several devices: what must be global is, and what must differ does."""

import re

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec
from probes import assert_trees_close
from runs import (
    CONFIG,
    ROLLOUT_SIZE,
    assert_logged,
    assert_same_run,
    count_compilations,
    count_updates,
    create_tiny_config,
    get_raw_arrays,
    stop_after,
)

import purejaxppo as ppo
from purejaxppo.algorithm.epochs import Sequences, create_gradient_function
from purejaxppo.algorithm.sharding import AXIS, Devices
from purejaxppo.loop.training import advance_up_to
from purejaxppo.maths.normalize import Moments
from purejaxppo.support.trees import flatten_with_names

KEY = jax.random.key(3)
TWO = Devices(device_count=2, shard_count=2)
COLLECTIVES = ("psum", "pmax", "pmin", "all_gather", "all_to_all", "ppermute", "reduce_scatter")


def on_each_of_two(function, argument, axis=0):
    """Each device's own answer, stacked, given its half of `argument`."""

    def stacked(half):
        return jax.tree.map(lambda x: x[None], function(half))

    halves, each = PartitionSpec(*[None] * axis, AXIS), PartitionSpec(AXIS)
    spread = jax.shard_map(
        stacked, mesh=TWO.create_mesh(), in_specs=halves, out_specs=each, check_vma=False
    )
    return jax.jit(spread)(argument)


def test_two_devices_pool_their_statistics():
    seen = jnp.array([0.0, 0.0, 2.0, 2.0])
    stats = on_each_of_two(lambda x: Moments.from_samples(x, TWO.average), seen)
    assert (stats.mean.tolist(), stats.std.tolist()) == ([1, 1], [1, 1])


@pytest.mark.parametrize("advantage_scope", ["rollout", "minibatch"])
def test_two_devices_get_the_raw_gradient_of_one(advantage_scope):
    state = ppo.init(KEY, CONFIG)
    _, rollout = jax.jit(ppo.collect)(KEY, state, CONFIG)
    advantage, target = np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32)
    same = {name: getattr(rollout, name) for name in ("obs", "distribution", "log_prob", "value")}
    batch = ppo.Batch(
        action=rollout.sample, advantage=advantage, target=target, reference=None, **same
    )
    data = Sequences.from_batch(batch, rollout.episode_start, {})

    def gradient(data, num_devices=1):
        config = CONFIG.replace(advantage_scope=advantage_scope, num_devices=num_devices)
        policy, rows = state.policy, jnp.arange(data.episode_start.size)
        return create_gradient_function(policy, data, config)(policy.params, rows)[0]

    alone = flatten_with_names(jax.jit(gradient)(data))
    shared = flatten_with_names(
        on_each_of_two(lambda half: TWO.average(gradient(half, 2)), data, axis=1)
    )
    for name, expected in alone.items():
        assert np.abs(expected).max() > 1e-5, name
        np.testing.assert_allclose(shared[name], [expected, expected], 1e-4, 1e-7, err_msg=name)


class Witness:
    """A reward model that pays the pole's angle, and notes what the whole rollout held."""

    def init(self, rng, sample):
        return {"seen": jnp.zeros((4, *sample.obs.shape)), "next": jnp.int32(0)}

    def update(self, state, transitions, rng):
        state = {
            "seen": state["seen"].at[state["next"]].set(transitions.obs),
            "next": state["next"] + 1,
        }
        extras = {"ends": transitions.done.sum(), "draw": jax.random.uniform(rng)}
        return state, transitions.obs[..., 2], extras


def reporting_loss(outputs, batch, config):
    return ppo.ppo_loss(outputs, batch, config)[0], {
        "advantage": batch.advantage.mean(),
        "advantage_squared": jnp.square(batch.advantage).mean(),
        "ratio_error": jnp.abs(outputs.log_prob - batch.log_prob).max(),
    }


EVERYTHING = ppo.Config(
    "CartPole-v1",
    num_devices=4,
    num_envs=8,
    num_steps=16,
    total_timesteps=4 * 128,
    num_epochs=3,
    num_minibatches=1,
    hidden_sizes=(8,),
    memory="gru",
    memory_size=4,
    learning_rate=0.03,
    gamma=0.0,
    kl_stop=1e-3,
    kl_target=1e-3,
    loss=reporting_loss,
    reward_model=Witness(),
)
SEEDS = jax.random.split(KEY, 2)


@pytest.fixture(scope="module")
def everything():
    """Two seeds on four devices, with memory, a reward model and both KL decisions."""
    return ppo.run(SEEDS, EVERYTHING)


def assert_replicas_equal(result):
    for name, leaf in flatten_with_names(result.state.replace(workers=None)).items():
        copies = [np.asarray(shard.data).tobytes() for shard in leaf.addressable_shards]
        assert len(copies) == result.config.num_devices and len(set(copies)) == 1, name


def test_replicas_stay_equal(everything):
    assert_replicas_equal(everything)
    assert not everything.diverged.any()
    assert (everything.metrics.extras["gradient_steps"] < 3).any()
    assert get_raw_arrays(everything[0].policy.params) != get_raw_arrays(
        everything[1].policy.params
    )


def test_statistics_and_metrics_are_of_all_environments(everything):
    for result in jax.device_get(everything):
        seen, extras = result.state.reward_state["seen"].reshape(-1, 4), result.metrics.extras
        stats = result.policy.obs_stats[""]
        assert stats.count.value == len(seen) == result.metrics.timesteps[-1]
        np.testing.assert_allclose(stats.mean, seen.mean(0), atol=1e-5)
        np.testing.assert_allclose(stats.std, seen.std(0), rtol=1e-3)
        # With gamma 0 the return is the model's reward, of which each device took its own part.
        np.testing.assert_allclose(result.policy.return_stats.std, seen[:, 2].std(), rtol=1e-3)
        np.testing.assert_array_equal(result.metrics.episodes, extras["ends"])
        np.testing.assert_allclose(extras["advantage"], 0, atol=1e-5)
        np.testing.assert_allclose(extras["advantage_squared"], 1, atol=1e-3)


def test_each_device_learns_from_the_rewards_of_its_own_environments(everything):
    workers, seen = jax.device_get(
        (everything.state.workers, everything.state.reward_state["seen"])
    )
    going_on = ~workers.episode_start
    assert going_on.sum() > 8
    np.testing.assert_allclose(workers.discounted_return[going_on], seen[:, -1, -1, :, 2][going_on])


def test_the_first_ratio_is_one():
    still = ppo.run(SEEDS, EVERYTHING.replace(learning_rate=0))
    assert still.metrics.extras["ratio_error"].max() < 1e-5


def test_a_sharded_batch_resumes_exactly_without_compiling_again(everything, tmp_path, caplog):
    with jax.log_compiles():
        ppo.run(SEEDS, EVERYTHING, directory=tmp_path, **stop_after(2))
        assert_same_run(ppo.run(SEEDS, EVERYTHING, directory=tmp_path), everything)
    assert count_compilations(caplog) == 0


def loops_with_collectives(jaxpr):
    """Return this level's count of collectives, and that of each loop inside that has any."""
    own, loops = 0, []
    for equation in jaxpr.eqns:
        own += equation.primitive.name.startswith(COLLECTIVES)
        inner = list(map(loops_with_collectives, jax.extend.core.jaxprs_in_params(equation.params)))
        count = sum(count for count, _ in inner)
        loops += [loop for _, found in inner for loop in found]
        if equation.primitive.name not in ("while", "scan"):
            own += count
        elif count:
            loops.append(count)
    return own, loops


@pytest.fixture(scope="module")
def traced():
    return ppo.train.trace(KEY, EVERYTHING)


def test_a_minibatch_makes_one_collective(traced):
    outside, (per_minibatch, per_update) = loops_with_collectives(traced.jaxpr.jaxpr)
    assert (outside, per_minibatch) == (0, 1)
    assert per_update < 30


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_sharded_program_lowers_for_accelerators(traced, platform):
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "all_reduce" in text
    assert "lapack" not in text and "callback" not in text


ON_TWO = CONFIG.replace(num_devices=2)


def test_a_checkpoint_moves_between_device_counts(tmp_path, caplog):
    with jax.log_compiles():
        on_two = ppo.run(KEY, ON_TWO, directory=tmp_path, **stop_after(4))
    assert count_compilations(caplog) <= 1
    assert_replicas_equal(on_two)
    loaded = ppo.load(tmp_path)
    assert_same_run(loaded, on_two)
    assert ppo.evaluate(KEY, loaded.policy, loaded.config, 2).returns.min() > 0
    on_one = ppo.run(KEY, CONFIG, directory=tmp_path, **stop_after(8))
    result = ppo.run(KEY, ON_TWO, directory=tmp_path)
    assert (count_updates(on_one), count_updates(result), result.state.timesteps) == (
        8,
        12,
        12 * ROLLOUT_SIZE,
    )
    assert get_raw_arrays(jax.tree.map(lambda x: x[:4], result.metrics)) == get_raw_arrays(
        on_two.metrics
    )
    assert_logged(tmp_path, result)
    assert_replicas_equal(result)


def advance_once(state):
    return advance_up_to(TWO.shard_state(state), ON_TWO, np.int32(1), ON_TWO.num_updates)


def test_devices_draw_their_own_random_numbers():
    state = ppo.init(KEY, ON_TWO)
    twins = jax.tree.map(lambda x: jnp.concatenate([x[:2], x[:2]]), state.workers)
    obs = np.asarray(advance_once(state.replace(workers=twins)).state.workers.episode.obs)
    assert not np.array_equal(obs[:2], obs[2:])


def test_a_nan_on_one_device_stops_the_update_on_all():
    state = ppo.init(KEY, ON_TWO)
    episode = state.workers.episode
    poisoned = state.workers.replace(episode=episode.replace(obs=episode.obs.at[3].set(jnp.nan)))
    result = advance_once(state.replace(workers=poisoned))
    assert result.diverged
    assert_replicas_equal(result)
    assert get_raw_arrays(result.policy.clear_divergence()) == get_raw_arrays(state.policy)


@pytest.mark.parametrize("fields", [dict(kl_target=0.01), dict(env="Pendulum-v1", memory="gru")])
def test_a_device_for_each_network_gives_the_run_of_one_device(fields):
    config = create_tiny_config(updates=2, num_envs=3, num_minibatches=3, memory_size=4, **fields)
    split = ppo.train(KEY, config.replace(num_devices=2, split="networks"))
    assert_replicas_equal(split)
    alone = ppo.train(KEY, config)
    assert_trees_close((split.state, split.metrics), (alone.state, alone.metrics), 1e-5)


def test_a_device_for_each_network_takes_one_collective_and_resumes_seeds(tmp_path):
    config = ON_TWO.replace(split="networks")
    assert loops_with_collectives(ppo.train.trace(KEY, config).jaxpr.jaxpr) == (0, [1])
    ppo.run(SEEDS, CONFIG, directory=tmp_path, **stop_after(4))
    result = ppo.run(SEEDS, config, directory=tmp_path)
    assert count_updates(result) == 12 and not result.diverged.any()
    assert_replicas_equal(result)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(num_devices=4), "cannot use num_devices=4"),
        (dict(critic="shared"), "critic='shared' ties them"),
        (dict(kl_stop=0.1), "kl_stop ties them"),
        (dict(loss=reporting_loss), "loss ties them"),
        (dict(optimizer=optax.sgd), "optimizer ties them"),
    ],
)
def test_networks_that_cannot_be_split_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        ON_TWO.replace(split="networks", **fields)


def test_an_environment_with_empty_constants_compiles_on_two_devices():
    config = create_tiny_config("SpaceInvaders-MinAtar", num_devices=2)
    text = ppo.train.lower(KEY, config).as_text()
    assert "tensor<0x" not in re.search(r"sdy.manual_computation.*", text)[0]
    assert ppo.train(KEY, config).state.update == 12


def test_sizes_that_do_not_fit_are_named(tmp_path):
    eight = create_tiny_config(num_envs=8, num_steps=4, num_devices=8)
    with pytest.raises(ValueError, match="num_devices=8, but JAX has only 4"):
        ppo.run(KEY, eight, directory=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(ValueError, match="num_envs=4 does not divide over num_devices=3"):
        create_tiny_config(num_devices=3)
    with pytest.raises(ValueError, match=r"num_devices=4.*num_minibatches=16"):
        create_tiny_config(num_devices=4, num_minibatches=16)


def final_pendulum_return(num_devices):
    config = ppo.Config(
        "Pendulum-v1",
        total_timesteps=80 * 32 * 100,
        num_envs=32,
        num_steps=100,
        hidden_sizes=(32, 32),
        learning_rate=5e-3,
        gamma=0.95,
        num_devices=num_devices,
    )
    runs = [ppo.train(key, config).metrics for key in jax.random.split(KEY, 3)]
    return np.mean([np.nanmean(metrics.episode_return[-10:]) for metrics in runs])


def test_pendulum_learns_as_well_on_four_devices_as_on_one():
    one, four = final_pendulum_return(1), final_pendulum_return(4)
    # Random actions get about -1200, and seeds end between -180 and -300.
    assert min(one, four) > -350
    assert abs(one - four) < 130
