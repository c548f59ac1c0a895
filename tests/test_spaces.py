import collections
import math

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import spaces
from toys import Toy, create_toy_config, jit_unoptimized, trace_init

import purejaxppo as ppo
from purejaxppo.envs.specs import ActionSpec, infer_input_specs
from purejaxppo.networks.architecture import Architecture
from purejaxppo.networks.heads import create_categorical, create_gaussian, map_to_bounds
from purejaxppo.networks.inputs import concatenate_features, encode_observation, select_keys

KEY = jax.random.key(0)
THREE, TWO_AND_THREE = ActionSpec((), (3,)), ActionSpec((2,), (2, 3))


@jax.jit(static_argnums=0)
def compute_statistics(action, mask):
    """The entropy, 500 samples and every derivative that PPO takes, at equal logits."""
    head = jnp.zeros((500, math.prod(action.head_shape)))
    mask = None if mask is None else jnp.broadcast_to(mask, (500, *mask.shape))
    old = create_categorical(action, head, mask)
    samples = old.sample(KEY)

    def sum_terms(head):
        new = create_categorical(action, head, mask)
        return (new.entropy() + new.log_prob(samples) + new.kl(old) + old.kl(new)).sum()

    return (
        old.entropy()[0],
        samples,
        jax.value_and_grad(sum_terms)(head + jnp.arange(head.shape[1])),
    )


@pytest.mark.parametrize(
    ("action", "mask", "expected_actions"),
    [
        (THREE, [1, 0, 1], {(0,), (2,)}),
        (THREE, [0, 0, 0], {(0,), (1,), (2,)}),
        (TWO_AND_THREE, None, {(a, b) for a in range(2) for b in range(3)}),
        (TWO_AND_THREE, [0, 1, 1, 0, 1], {(1, 0), (1, 2)}),
        (TWO_AND_THREE, [0, 0, 0, 1, 0], {(0, 1), (1, 1)}),
        (TWO_AND_THREE, [[0, 1, 1], [1, 0, 1]], {(1, 0), (1, 2)}),
    ],
)
def test_equal_logits_are_uniform_over_the_legal_actions(action, mask, expected_actions):
    entropy, samples, derivatives = compute_statistics(action, mask and np.array(mask, bool))
    assert entropy == pytest.approx(math.log(len(expected_actions)), abs=1e-6)
    assert set(map(tuple, np.reshape(samples, (500, -1)).tolist())) == expected_actions
    assert all(np.isfinite(x).all() for x in derivatives)


LARGEST = np.finfo(np.float32).max
BOUNDS = (
    np.float32([0, -0.1, -np.inf, -LARGEST, 5, -np.inf, 2]),
    np.float32([100, 0.1, np.inf, LARGEST, np.inf, 3, 2]),
)


def test_samples_map_to_finite_infinite_and_one_sided_bounds():
    actions = map_to_bounds(np.float32([[0], [0.5], [-7], [7]]), BOUNDS, squash=False)
    expected = [
        [50, 0, 0, 0, 6, 0, 2],
        [75, 0.05, 0.5, 0.5, 6.5, 0.5, 2],
        [0, -0.1, -7, -7, 5, -7, 2],
        [100, 0.1, 7, 7, 13, 3, 2],
    ]
    np.testing.assert_allclose(actions, expected, rtol=1e-6)


def test_a_squashed_density_is_that_of_the_action_in_units_of_its_bounds():
    bounds = (np.float32([-1, -np.inf]), np.float32([1, np.inf]))

    @jax.jit
    def compute_densities(sample):
        slopes = jax.grad(lambda x: map_to_bounds(x, bounds, squash=True).sum())(sample)
        head, log_std = jnp.full_like(sample, 0.3), jnp.float32([-0.5, 0.2])
        plain = jax.scipy.stats.norm.logpdf(sample, head, jnp.exp(log_std))
        actual = create_gaussian(head, log_std, bounds, squash=True).log_prob(sample)
        return actual, (plain - jnp.log(slopes)).sum(-1), map_to_bounds(sample, bounds, True)

    sample = np.float32([[0, 0], [1.5, 1.5], [-2, 4]])
    actual, expected, actions = compute_densities(sample)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    np.testing.assert_allclose(actions, np.c_[np.tanh(sample[:, 0]), sample[:, 1]], rtol=1e-6)


def test_each_kind_of_observation_gets_its_coding():
    obs = {
        "cell": np.int32(2),
        "count": np.int32(2),
        "dice": np.int32([1, 0]),
        "flag": np.bool_(True),
        "pair": (np.int32([1, 0]), np.full((1, 1), 51, np.uint8)),
    }
    space = spaces.Dict(
        {
            "cell": spaces.Discrete(3),
            "count": spaces.Box(0, 9, (), jnp.int32),
            "dice": ppo.MultiDiscrete([2, 3]),
            "pair": spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 255, (1, 1), jnp.uint8)]),
        }
    )
    specs = infer_input_specs(obs, space)
    assert [spec.name for spec in specs if spec.kind == "number"] == ["count", "pair/1"]
    row = jax.jit(lambda obs: concatenate_features(encode_observation(obs, specs, {})))(
        jax.tree.map(lambda x: x[None], obs)
    )
    np.testing.assert_allclose(row[0], [0, 0, 1, 2, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0, 0.2], rtol=1e-6)


@struct.dataclass
class Observation:
    arm: dict
    goal: tuple


def test_parts_are_selected_by_key_field_or_path():
    obs = Observation(arm={"joints": 1, "touch": 2}, goal=(3, 4))
    assert select_keys(obs, ("goal",)) == {"goal": (3, 4)}
    assert select_keys(obs, ("arm/touch", "goal/1")) == {"arm": {"touch": 2}, "goal": {"1": 4}}
    flat = {"view/0": 1, "view/1": 2, "viewer": 3}
    assert select_keys(flat, ("view",)) == {"view/0": 1, "view/1": 2}
    assert select_keys(flat, ("view/1",)) == {"view/1": 2}


def test_a_privileged_key_with_a_slash_hides_only_itself():
    specs = infer_input_specs(dict.fromkeys(["state/own", "state/true", "goal"], np.zeros(1)), None)
    architecture = Architecture.from_config(
        create_toy_config(Toy()), specs, THREE, privileged=("state/true",)
    )
    assert [spec.name for spec in architecture.get_input_specs("actor")] == ["goal", "state/own"]


def get_puzzle_obs(state, params):
    """The first choice should follow the sign; the second the card, though 2 would pay more."""
    return collections.OrderedDict(
        secret=state.cue[2:],
        clues={"sign/x": state.cue[:1], "card": jnp.int32(state.cue[1] > 0)},
        action_mask=jnp.array([1, 1, 1, 1, 0], bool) & (state.time < params.max_steps_in_episode),
    )


def get_puzzle_reward(state, action, params):
    return (action == (state.cue[:2] > 0)).mean() + 100 * (action[1] == 2) + state.cue[2]


@pytest.fixture(scope="module")
def puzzle():
    observations = spaces.Dict({"clues": spaces.Dict({"card": spaces.Discrete(2)})})
    env = Toy(ppo.MultiDiscrete([2, 3]), get_puzzle_obs, get_puzzle_reward, observations)
    return jit_unoptimized(ppo.train)(
        KEY,
        create_toy_config(
            env,
            actor_inputs=["clues"],
            num_envs=64,
            total_timesteps=20_480,
            num_epochs=2,
            learning_rate=2e-2,
            gamma=0.0,
            kl_coef=0.01,
            ent_coef=0.01,
        ),
    )


CLUES = {"sign/x": np.float32([[-0.7], [0.7], [-0.7], [0.7]]), "card": np.int32([0, 0, 1, 1])}
MASK = np.tile(np.array([1, 1, 1, 1, 0], bool), (4, 1))


def test_masked_multi_discrete_actions_are_learnt_from_nested_and_discrete_observations(puzzle):
    actions = puzzle.policy.act({"clues": CLUES, "action_mask": MASK})
    assert actions.dtype == jnp.int32
    assert actions.tolist() == [[0, 0], [1, 0], [0, 1], [1, 1]]


def test_a_masked_action_is_never_taken_and_an_empty_final_mask_gives_no_nan(puzzle):
    assert puzzle.metrics.episode_return.max() < 4
    assert not puzzle.diverged
    assert all(np.isfinite(column).all() for column in puzzle.metrics.columns().values())


def test_acting_obeys_the_mask_it_is_given(puzzle):
    mask = np.tile(np.array([0, 1, 0, 0, 1], bool), (4, 1))
    for rng in (None, KEY):
        assert (
            puzzle.policy.act({"clues": CLUES, "action_mask": mask}, rng).tolist() == [[1, 2]] * 4
        )


def test_only_the_critic_depends_on_a_key_that_actor_inputs_leaves_out(puzzle):
    policy, obs = puzzle.policy, {"clues": CLUES, "action_mask": MASK}
    low, high = ({**obs, "secret": np.full((4, 1), x, np.float32)} for x in (-0.5, 0.5))
    assert policy.act(low, KEY).tolist() == policy.act(high, KEY).tolist()
    assert policy.act(low, KEY).tolist() == policy.act(obs, KEY).tolist()
    np.testing.assert_allclose(policy.value(high) - policy.value(low), 1, atol=0.3)
    with pytest.raises(ValueError, match="'secret'"):
        policy.value(obs)


def test_one_observation_may_be_lists_and_have_extra_keys(puzzle):
    clues = {"sign/x": [0.7], "card": 0, "note": 3.0}
    obs = {"clues": clues, "action_mask": [True, True, True, True, False], "time": 5}
    assert puzzle.policy.act(obs).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ({"clues": CLUES}, "action_mask"),
        (np.zeros(3), "one array"),
        ({"clues": CLUES, "action_mask": MASK[:, :4]}, r"must end in \(5,\)"),
        ({"clues": CLUES, "action_mask": MASK[0]}, "different batch axes"),
    ],
)
def test_an_observation_that_does_not_fit_is_refused(puzzle, obs, message):
    with pytest.raises(ValueError, match=message):
        puzzle.policy.act(obs)


def test_a_squashed_box_with_two_axes_and_mixed_bounds_is_learnt():
    low, high = np.float32([[0, -np.inf], [-0.1, 5]]), np.float32([[100, np.inf], [0.1, np.inf]])
    best, unit = np.float32([[80, -1.5], [-0.05, 7]]), np.float32([[50, 1], [0.1, 1]])
    env = Toy(
        spaces.Box(low, high, (2, 2)),
        show=lambda state, params: Observation({"joints": state.cue}, (state.cue[0],)),
        pay=lambda state, action, params: -jnp.square((action - best) / unit).sum(),
    )
    sizes = {"num_envs": 64, "num_epochs": 4, "total_timesteps": 30_720}
    config = create_toy_config(env, squash_actions=True, learning_rate=1e-2, gamma=0.0, **sizes)
    obs = Observation({"joints": np.zeros((5, 6, 3))}, (np.zeros((5, 6)),))
    actions = jit_unoptimized(ppo.train)(KEY, config).policy.act(obs)
    assert actions.shape == (5, 6, 2, 2)
    assert np.abs((actions - best) / unit).max() < 0.15


def test_a_multi_discrete_space_with_two_axes_keeps_its_shape():
    def pay(state, action, params):
        return action[1, 1]

    env = Toy(gymnasium.spaces.MultiDiscrete([[2, 3], [4, 2]]), pay=pay)
    config = create_toy_config(env)
    assert jax.eval_shape(ppo.collect, KEY, trace_init(config), config)[1].action.shape == (
        8,
        4,
        2,
        2,
    )


def test_multi_discrete_samples_what_it_contains():
    space = ppo.MultiDiscrete([2, 3])
    samples = jax.jit(jax.vmap(space.sample))(jax.random.split(KEY, 200))
    assert set(map(tuple, samples.tolist())) == {(a, b) for a in range(2) for b in range(3)}
    assert space.contains(np.array([1, 2]))
    assert not space.contains(np.array([2, 2]))
    for sizes in ([], [2, 0], [2.5], 3):
        with pytest.raises(ValueError, match="positive integers"):
            ppo.MultiDiscrete(sizes)


def create_masked_env(shape, actions):
    return Toy(actions, lambda state, params: {"action_mask": jnp.ones(shape, bool)})


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        (create_masked_env(4, spaces.Discrete(3)), {}, r"need shape \(3,\)"),
        (create_masked_env((3, 2), ppo.MultiDiscrete([3, 2])), {}, r"\(2, 3\) or \(5,\)"),
        (
            create_masked_env(3, spaces.Discrete(3)),
            {"actor_inputs": ["action_msk"]},
            "did you mean",
        ),
        (Toy(), {"critic_inputs": ["state"]}, "needs a dict observation"),
        (Toy(), {"squash_actions": True}, "continuous"),
        (Toy(spaces.Box(0, 10**6, (2,), jnp.int32)), {}, "1 to 4096 values"),
        (Toy(spaces.Box(0, np.inf, (2,), jnp.int32)), {}, "1 to 4096 values"),
        (Toy(spaces.Box(5, 0, (2,), jnp.int32)), {}, "low is not below high"),
        (Toy(spaces.Box(np.zeros(3), 1, (2,))), {}, r"low has shape \(3,\)"),
        (Toy(spaces.Box(0, 1, (0,))), {}, "holds no action"),
        (Toy(spaces.Discrete(0)), {}, "has no values"),
        (Toy(spaces.Tuple([spaces.Discrete(2)])), {}, "MultiBinary or Box"),
        (Toy(show=lambda state, params: {}), {}, "at least one array"),
    ],
)
def test_spaces_and_options_that_do_not_fit_are_refused(env, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace_init(create_toy_config(env, **changes))
