"""`initial_layers="matching"`."""

import jax
import numpy as np
import pytest
from gymnax.environments import spaces
from toys import LinenNet, NNXNet, Toy, create_toy_config, trace_init

import purejaxppo as ppo
from purejaxppo.support.trees import flatten_with_names

KEY = jax.random.key(0)
BOX = Toy(spaces.Box(-1.0, 1.0, (2,)))
WIDER_OBS = Toy(BOX.actions, show=lambda state, _: state.cue.repeat(2))
SOURCE = create_toy_config(BOX, hidden_sizes=(8, 6), critic=NNXNet)
STATISTICS = "the statistics of the observation"


def create_config(**changes):
    """The initial policy's arrays are all 7, except for its bounds."""
    policy = jax.tree.map(lambda x: np.full(x.shape, 7, x.dtype), trace_init(SOURCE).policy)
    policy = policy.replace(action_bounds=(np.full(2, -1, "f"), np.full(2, 1, "f")))
    return SOURCE.replace(initial_policy=policy, initial_layers="matching", **changes)


def test_matching_layers_are_loaded_and_the_others_are_as_in_a_new_run():
    changes = {"env": WIDER_OBS, "hidden_sizes": (8, 6), "value_head": "hl_gauss"}
    with pytest.warns(UserWarning, match="critic/torso/layers.1; not loaded"):
        actual = ppo.init(KEY, create_config(**changes)).policy
    expected = flatten_with_names(ppo.init(KEY, SOURCE.replace(**changes)).policy)
    for name, array in flatten_with_names(actual).items():
        is_new = any(part in name for part in ("dense_0", "critic/head", "obs_stats"))
        if is_new or name.startswith("params"):
            np.testing.assert_allclose(array, expected[name] if is_new else 7, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["none"]),
        ({"env": WIDER_OBS}, ["actor/torso/mlp/dense_0", STATISTICS]),
        ({"hidden_sizes": (8, 4)}, ["actor/head", "actor/torso/mlp/dense_1"]),
        ({"critic": LinenNet()}, ["critic/torso/Dense_0", "critic/torso/LayerNorm_0"]),
        # These heads have the old shapes, but another meaning.
        ({"env": Toy(spaces.Discrete(2))}, ["actor/head"]),
        ({"squash_actions": True}, ["actor/head"]),
    ],
)
def test_the_report_names_what_is_not_loaded(changes, expected):
    with pytest.warns(UserWarning, match="loaded from initial_policy: ") as records:
        trace_init(create_config(**changes))
    assert str(records[0].message).partition("not loaded: ")[2].split(", ") == expected


def test_partial_loading_must_be_requested_and_must_load_something():
    with pytest.raises(ValueError, match=r"hidden_sizes.*initial_layers='matching'"):
        trace_init(create_config(hidden_sizes=(8, 4)).replace(initial_layers="all"))
    with pytest.raises(ValueError, match="no layer of initial_policy"):
        trace_init(create_config(hidden_sizes=(5,), critic="mlp"))
