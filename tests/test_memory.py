import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from precision import get_tolerance
from synthetic_data import make_policy
from toys import Toy, create_toy_config, jit_unoptimized, trace_init

import purejaxppo as ppo
from purejaxppo.envs.specs import ActionSpec
from purejaxppo.networks import cells
from purejaxppo.xla.matmul import Matmul

KEY = jax.random.key(0)
PARTS = ("input", "hidden")


class Counter(nn.RNNCellBase):
    """Gives the number of steps in this episode so far, this one included."""

    def __call__(self, carry, inputs):
        return carry + 1, carry + 1

    @nn.nowrap
    def initialize_carry(self, rng, input_shape):
        return jnp.zeros((*input_shape[:-1], 1))


def check_counts(outputs, batch, config):
    """The observation is the time, so the count must be one more than it."""
    loss, _ = ppo.ppo_loss(outputs, batch, config)
    count = batch.obs[:, 0] + 1
    logits = outputs.distribution.log_probs
    return loss, {
        "critic_error": jnp.abs(outputs.value - count).max(),
        "actor_error": jnp.abs(logits[:, 1] - logits[:, 0] - count).max(),
    }


@pytest.fixture(scope="module")
def counting():
    """Episodes of 3 in rollouts of 4. The value, and the gap between two logits, is the count."""
    config = create_toy_config(
        Toy(show=lambda state, params: jnp.full(1, state.time, jnp.float32)),
        num_steps=4,
        memory=Counter(),
        loss=check_counts,
        learning_rate=0.0,
        normalize_reward=False,
    )
    state = jit_unoptimized(ppo.init)(KEY, config)
    params = state.policy.params
    params["actor"]["head"]["kernel"] = jnp.array([[0.0, 1.0, 0.0]])
    params["critic"]["head"]["kernel"] = jnp.ones((1, 1))
    return state.replace(policy=state.policy.replace(params=params)), config


@pytest.fixture(scope="module")
def counted(counting):
    """Two rollouts in a row, joined, of the first environment."""
    state, config = counting
    collect = jit_unoptimized(ppo.collect)
    state, first = collect(KEY, state, config)
    _, second = collect(KEY, state, config)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:, 0], first, second)


def test_memory_restarts_with_each_episode_and_crosses_the_edge_of_a_rollout(counted):
    logits = counted.distribution.log_probs
    np.testing.assert_allclose(logits[:, 1] - logits[:, 0], [1, 2, 3, 1, 2, 3, 1, 2], atol=1e-5)
    assert counted.value.tolist() == [1, 2, 3, 1, 2, 3, 1, 2]


def test_a_final_observation_is_valued_with_the_finished_episodes_memory(counted):
    assert counted.truncated.nonzero()[0].tolist() == [2, 5]
    assert counted.next_value.tolist() == [2, 3, 4, 2, 3, 4, 2, 3]


def test_the_loss_sees_the_same_counts(counting):
    extras = jit_unoptimized(lambda *start: ppo.advance(*start, 3))(*counting).metrics.extras
    assert extras["critic_error"].max() == 0
    assert extras["actor_error"].max() < get_tolerance(1e-5)


def test_step_carries_the_memory_and_resets_it_where_told(counting):
    policy, obs = counting[0].policy, np.zeros((2, 1))
    memory = policy.initial_memory(2)
    for start in (False, False, np.array([True, False])):
        _, memory = policy.step(memory, obs, episode_start=start)
    assert memory["actor"].tolist() == memory["critic"].tolist() == [[1], [3]]
    assert policy.value(obs, memory).tolist() == [2, 4]
    assert policy.value(obs).tolist() == [1, 1]


def test_calls_that_would_lose_or_mix_up_memory_are_refused(counting):
    policy = counting[0].policy
    with pytest.raises(ValueError, match=r"policy\.step"):
        policy.act(np.zeros(1))
    with pytest.raises(ValueError, match=r"initial_memory\(\(5,\)\)"):
        policy.step(policy.initial_memory(), np.zeros((5, 1)))
    with pytest.raises(ValueError, match="episode_start"):
        policy.step(policy.initial_memory(5), np.zeros((5, 1)), episode_start=np.zeros(2, bool))


@pytest.mark.parametrize("module", [nn.Dense(4), lambda rngs: nnx.Linear(8, 4, rngs=rngs)])
def test_a_module_that_is_no_cell_is_refused(module):
    with pytest.raises(TypeError, match="initialize_carry"):
        trace_init(create_toy_config(Toy(), memory=module))


def flax_gru(params, carry, x):
    inputs, hidden = (jax.tree.map(lambda w: jnp.split(w, 3, -1), params[n]) for n in PARTS)
    weights = {}
    for i, gate in enumerate("rzn"):
        weights["i" + gate] = {"kernel": inputs["kernel"][i], "bias": inputs["bias"][i]}
        weights["h" + gate] = {"kernel": hidden["kernel"][i]}
        if gate == "n":
            weights["hn"]["bias"] = hidden["bias"][i]
        else:
            weights["i" + gate]["bias"] += hidden["bias"][i]
    return {"hidden": nn.GRUCell(4).apply({"params": weights}, carry["hidden"], x)[0]}


def flax_lstm(params, carry, x):
    inputs, hidden = (jax.tree.map(lambda w: jnp.split(w, 4, -1), params[n]) for n in PARTS)
    weights = {}
    for i, gate in enumerate("ifgo"):
        bias = inputs["bias"][i] + hidden["bias"][i]
        weights["i" + gate] = {"kernel": inputs["kernel"][i]}
        weights["h" + gate] = {"kernel": hidden["kernel"][i], "bias": bias}
    carry, _ = nn.LSTMCell(4).apply({"params": weights}, (carry["cell"], carry["hidden"]), x)
    return {"cell": carry[0], "hidden": carry[1]}


@pytest.mark.parametrize(("name", "flax_cell"), [("gru", flax_gru), ("lstm", flax_lstm)])
def test_built_in_cells_have_the_outputs_and_gradients_of_flaxs(name, flax_cell):
    random = np.random.default_rng(0)
    params, first = jax.eval_shape(lambda: cells.init_cell(KEY, name, 3, 4))
    params = jax.tree.map(lambda w: random.normal(size=w.shape), params)
    carry = {part: random.normal(size=(2, 4)) for part in first}
    x, weights = random.normal(size=(5, 2, 3)), random.normal(size=(5, 2, 4))
    start = np.array([[0, 1], [0, 0], [1, 0], [0, 0], [0, 1]], bool)

    def actual(params, carry, x):
        matmul = Matmul(custom_backward=True)
        return cells.run_cell(name, params, carry, x.reshape(10, 3), start, matmul)[1]

    def reference(params, carry, x):
        def step(carry, now):
            carry = flax_cell(params, {n: c * ~now[1][:, None] for n, c in carry.items()}, now[0])
            return carry, carry

        return jax.lax.scan(step, carry, (x, start))[1]

    def with_gradients(run):
        carries, pull_back = jax.vjp(run, params, carry, x)
        return carries, pull_back(dict.fromkeys(carries, jnp.float32(weights)))

    with jax.default_matmul_precision("float32"):
        found, expected = jit_unoptimized(
            lambda: (with_gradients(actual), with_gradients(reference))
        )()
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=get_tolerance(2e-5, abs(b).max())),
        found,
        expected,
    )


@pytest.mark.parametrize(
    ("memory", "low", "high"), [("gru", 0.95, 1), ("lstm", 0.95, 1), (None, -0.2, 0.2)]
)
def test_memory_chain_is_solved_with_memory_and_not_without(memory, low, high):
    config = ppo.Config(
        "MemoryChain-bsuite",
        total_timesteps=40_960,
        num_envs=64,
        num_steps=16,
        num_minibatches=4,
        learning_rate=5e-3,
        hidden_sizes=(16,),
        memory=memory,
        memory_size=16,
    )
    policy = ppo.train(KEY, config).policy
    assert low <= ppo.evaluate(KEY, policy, config, 1024).returns.mean() <= high


def test_step_names_a_missing_or_misplaced_memory():
    obs = np.zeros((3, 2), np.float32)
    policy = make_policy(obs, ActionSpec((2,)), memory="gru")
    memory = policy.initial_memory(np.int64(3))
    assert policy.step(memory, obs)[0].shape == (3, 2)
    for arguments in [(obs, memory), (None, obs), ({"position": obs}, memory)]:
        with pytest.raises(TypeError, match=r"call step\(memory, obs\)"):
            policy.step(*arguments)
