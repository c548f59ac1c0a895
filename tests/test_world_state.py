"""MAPPO's default world state, which is gathered in chunks if there are many agents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from multi_agent_toys import Staggered
from runs import create_tiny_config
from simulated_gpu.targets import H100, use_target
from toys import trace_init

import purejaxppo as ppo
from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.update import UpdateKeys, update
from purejaxppo.envs import world_state
from purejaxppo.kernels.xla_backend import create_xla_backend
from purejaxppo.loop.training import describe_backend

KEY = jax.random.key(0)


def create_config(agent_count, obs_size=2, **fields):
    lengths = (1, 2, *[99] * (agent_count - 2))
    env = ppo.MultiAgent(Staggered(lengths, tuple(range(agent_count)), obs_size))
    return create_tiny_config(env, **{"centralized_critic": True} | fields)


def create_update_function(config):
    context, backend = Context.from_config(config), create_xla_backend(config)
    return jax.jit(lambda state: update(UpdateKeys.from_state(state), state, context, backend))


def add_world_state_penalty(outputs, batch, config):
    loss, _ = ppo.ppo_loss(outputs, batch, config)
    penalty = jnp.square(outputs.policy.value(batch.next_obs)).mean()
    return loss + penalty, {"world_mean": batch.obs["world_state"]["obs"].mean()}


@pytest.mark.parametrize("fields", [{}, {"memory": "gru", "loss": add_world_state_penalty}])
def test_gathering_in_chunks_equals_storing_a_copy_for_each_agent(fields, monkeypatch):
    results = []
    for max_stored in (4, 5):
        monkeypatch.setattr(world_state, "MAX_STORED_AGENTS", max_stored)
        ppo.init.clear_cache()
        env_params = {"max_steps_in_episode": 3, "finished_value": np.inf}
        config = create_config(5, env_params=env_params, memory_size=4, **fields)
        state = ppo.init(KEY, config)
        assert ("world_state" in state.workers.episode.obs) == (max_stored == 5)
        state, metrics = create_update_function(config)(state)
        assert state.divergence.update == 0
        results.append((state.policy, state.optimizer_state, metrics))
    ppo.init.clear_cache()
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, 1e-4, 1e-6), *results)


def test_rollouts_and_demonstrations_have_the_other_agents_observations():
    config = create_config(5, env_params={"max_steps_in_episode": 1})
    state = ppo.init(KEY, config)
    rollout = jax.jit(ppo.collect)(KEY, state, config)[1]
    demonstrations = ppo.demonstrate(KEY, state.policy, config, 2)
    for obs in jax.device_get((rollout.obs, rollout.next_obs, demonstrations.obs)):
        own, world = obs["obs"].reshape(-1, 5, 2), obs["world_state"]["obs"].reshape(-1, 5, 4, 2)
        np.testing.assert_array_equal(world[:, 3], own[:, [4, 0, 1, 2]])
    stats = state.policy.obs_stats
    np.testing.assert_allclose(stats["world_state/obs"].mean, np.tile(stats["obs"].mean, 4))


@pytest.mark.parametrize("platform", ["cpu", "accelerator"])
def test_memory_with_100_agents_is_close_to_ippos(platform, request):
    if platform == "accelerator":
        request.getfixturevalue("accelerator")

    def measure_bytes(centralized_critic):
        config = create_config(
            100, 80, updates=16, num_envs=16, num_steps=32, centralized_critic=centralized_critic
        )
        stats = create_update_function(config).lower(trace_init(config)).compile().memory_analysis()
        return stats.temp_size_in_bytes + stats.argument_size_in_bytes

    assert measure_bytes(True) < 2 * measure_bytes(False)


def test_an_actor_may_name_the_world_state():
    config = create_config(5, actor_inputs=("obs", "world_state"))
    state = trace_init(config)
    assert state.policy.params["actor"]["torso"]["mlp"]["dense_0"]["kernel"].shape[0] == 10
    assert jax.eval_shape(ppo.collect, KEY, state, config)[1].action.shape == (8, 20)


def test_the_kernels_take_a_stored_world_state_but_not_a_deferred_one():
    with use_target(H100, "trace"):
        assert describe_backend(create_config(4)).endswith("fused policy, fused epochs")
        assert describe_backend(create_config(5)).startswith("xla (the world state")
