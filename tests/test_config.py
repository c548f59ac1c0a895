import copy
import dataclasses
import pickle
import re
from pathlib import Path

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from probes import Probe

import purejaxppo as ppo
from purejaxppo.cli.arguments import parse_arguments
from purejaxppo.cli.values import UsageError, to_flag
from purejaxppo.config.hints import HINTS, NAMES_WITHOUT_FIELD, describe_unknown_field
from purejaxppo.config.pytree import CHECKS, FLOAT_FIELDS

CARTPOLE = ppo.Config("CartPole-v1")

BAD_VALUES = [
    (dict(num_envs=2, num_steps=5, num_minibatches=3), ["10 samples", "=3", "such as 2"]),
    (dict(total_timesteps=1000), ["total_timesteps=1000", "2048", "raise it"]),
    (dict(gamma=1.5), ["gamma", "1.5", "between 0 and 1"]),
    (dict(gae_lambda=-0.1), ["gae_lambda", "-0.1"]),
    (dict(learning_rate=float("nan")), ["learning_rate", "nan", "finite"]),
    (dict(max_grad_norm=float("inf")), ["max_grad_norm", "None turns it off"]),
    (dict(clip_eps=0), ["clip_eps", "above 0", "None turns it off"]),
    (dict(num_envs=0), ["num_envs", "at least 1"]),
    (dict(hidden_sizes=[64, 0]), ["hidden_sizes", "at least 1"]),
    (dict(env="Cartpole-v0"), ["'Cartpole-v0'", "did you mean 'CartPole-v1'"]),
    (dict(activation="rellu"), ["did you mean 'relu'"]),
    (dict(num_evals=501), ["num_evals=501", "500 updates"]),
    (dict(num_devices=3), ["num_envs=16", "multiple of 3"]),
    (dict(memory="gru", num_minibatches=32), ["16 environments", "such as 16"]),
    (dict(schedules={"entcoef": abs}), ["did you mean 'ent_coef'"]),
    (dict(schedules={"kl_coef": abs}), ["give kl_coef a value"]),
    (dict(schedules={"log_std_init": abs}), ["cannot be scheduled"]),
    (dict(log_info={"x": "max"}), ["log_info['x']", "final, sum, mean"]),
    (dict(reference_kl_coef=0.1), ["reference_policy", "both or neither"]),
    (dict(distribution="betta"), ["did you mean 'beta'"]),
    (dict(value_head="hl_gauss", vf_clip=0.2), ["vf_clip=None"]),
    (dict(value_head="hl_gauss", normalize_reward=False), ["HLGauss(low, high)"]),
    (dict(grad_norm_scope="global", num_devices=2, split="networks"), ["grad_norm_scope"]),
]
BAD_TYPES = [
    (dict(learning_rat=1e-3), ["'learning_rat'", "did you mean 'learning_rate'"]),
    (dict(lr=1e-3), ["use learning_rate"]),
    (dict(seed=0), ["jax.random.key"]),
    (dict(target_kl=0.01), ["kl_stop", "kl_target"]),
    (dict(gamma="0.9"), ["gamma", "a number", "'0.9'"]),
    (dict(gamma=True), ["gamma", "a number"]),
    (dict(gamma=None), ["gamma", "a number"]),
    (dict(learning_rate=[1e-3, 1e-4]), ["one number", "sweep", "jax.vmap"]),
    (dict(learning_rate=optax.linear_schedule(1, 0, 9)), ["schedules="]),
    (dict(num_envs=2.5), ["num_envs", "an integer", "2.5"]),
    (dict(total_timesteps=float("inf")), ["an integer"]),
    (dict(anneal_lr="false"), ["True or False"]),
    (dict(hidden_sizes=64), ["(64, 64)"]),
    (dict(log_info=["score"]), ["{'success': 'final'}"]),
    (dict(optimizer=optax.adam(1e-3)), ["from a learning rate"]),
    (dict(loss="ppo"), ["(outputs, batch, config)"]),
    (dict(distribution=abs), ["no count_outputs, draw_noise, create_distribution"]),
    (dict(value_head=51), ["no num_outputs, compute_value, compute_loss"]),
    (dict(value_head=ppo.HLGauss), ["pass an instance"]),
    (dict(env_params=3), ["env_params", "dict"]),
    (dict(initial_policy="policy.safetensors"), ["result.policy"]),
    (dict(env=None), ["reset, step and action_space"]),
    (dict(env=Probe), ["pass an instance"]),
    (dict(env=gymnax.make("CartPole-v1")), ["env and env_params"]),
    (dict(env=gymnasium.make("CartPole-v1")), ["not a Gymnasium vector", "gymnasium/"]),
]


@pytest.mark.parametrize(
    ("error_type", "fields", "texts"),
    [(ValueError, *case) for case in BAD_VALUES] + [(TypeError, *case) for case in BAD_TYPES],
)
def test_an_invalid_field_error_names_the_value_and_the_fix(error_type, fields, texts):
    for create_config in (
        lambda: ppo.Config(**{"env": "CartPole-v1"} | fields),
        lambda: CARTPOLE.replace(**fields),
    ):
        with pytest.raises(error_type) as raised:
            create_config()
        assert [text for text in texts if text not in str(raised.value)] == []


def test_every_field_is_checked():
    assert set(CHECKS) == {field.name for field in dataclasses.fields(ppo.Config)}


def test_equivalent_values_give_equal_configs():
    plain = ppo.Config("CartPole-v1", total_timesteps=10**6, hidden_sizes=(32, 8), ent_coef=0.0)
    for equivalent in (
        plain.replace(total_timesteps=1e6, hidden_sizes=[32, 8], ent_coef=0),
        plain.replace(hidden_sizes=np.array([32, 8]), ent_coef=np.float64(0), env_params={}),
        plain.replace(num_envs=jnp.int32(16), ent_coef=jnp.zeros(()), anneal_lr=np.True_),
    ):
        assert equivalent == plain and hash(equivalent) == hash(plain)
        assert list(map(type, vars(equivalent).values())) == list(map(type, vars(plain).values()))
    assert plain != plain.replace(gamma=0.9) and plain != plain.replace(num_epochs=1)
    assert plain.num_updates == 488 and CARTPOLE.num_updates == 500


def test_a_config_is_frozen_and_keeps_no_reference_to_the_dicts_given():
    logged, params = {"score": "sum"}, {"gravity": 5.0}
    config = CARTPOLE.replace(log_info=logged, env_params=params)
    logged["score"], params["gravity"] = "mean", 6.0
    assert config.log_info == {"score": "sum"} and config.env_params == {"gravity": 5.0}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.gamma = 0.5


def test_a_config_survives_copying_pickling_and_jit():
    config = CARTPOLE.replace(gamma=0.9, log_info={"score": "sum"}, env_params={"gravity": 9.1})
    through_jit = jax.jit(lambda config: config)(config)
    for other in (copy.deepcopy(config), pickle.loads(pickle.dumps(config)), through_jit):
        assert other == config
    text = repr(through_jit.replace(env_params=None))
    assert text == "Config(env='CartPole-v1', gamma=0.9, log_info={'score': 'sum'})"


def test_the_leaves_are_the_floats_that_are_not_none():
    names = {path[0].name for path, _ in jax.tree.leaves_with_path(CARTPOLE)}
    assert names == {name for name in FLOAT_FIELDS if getattr(CARTPOLE, name) is not None}
    assert jax.tree.map(lambda _: -1, CARTPOLE).gamma == -1  # unflattening does not validate


def test_a_size_cannot_be_vmapped():
    with pytest.raises(TypeError, match=re.escape("num_envs sets the shape")):
        jax.vmap(lambda n: CARTPOLE.replace(num_envs=n))(jnp.array([8, 16]))


@pytest.mark.parametrize("limit", [0, 0.5, None])
def test_an_invalid_episode_limit_is_refused(limit):
    with pytest.raises((TypeError, ValueError), match="max_steps_in_episode"):
        ppo.Config("CartPole-v1", env_params={"max_steps_in_episode": limit})


@pytest.mark.parametrize("name", ["target_kl", "--target-kl"])
def test_another_librarys_name_gets_the_equivalent_field_not_the_nearest_spelling(name):
    assert "kl_stop" in describe_unknown_field("flag", name, ["kl_target", "--kl-target"])


def read_porting_table():
    """Map each name in the first column of docs/porting.md to its fields in the second."""
    page = (Path(__file__).parents[1] / "docs" / "porting.md").read_text(encoding="utf-8")
    table = {}
    for names, second_column in re.findall(r"^\| (`.*?) \| (.*?) \|", page, re.M):
        fields = [name for name in re.findall(r"`(\w+)`", second_column) if name in CHECKS]
        table |= dict.fromkeys(re.findall(r"`(\w+)`", names), fields)
    return table


def test_the_porting_page_lists_every_name_that_has_a_hint():
    hinted = {name for names in (*HINTS, NAMES_WITHOUT_FIELD) for name in names}
    assert hinted == {name.lower() for name in read_porting_table()} - CHECKS.keys()


def test_each_name_on_the_porting_page_gets_the_pages_fields_as_its_hint():
    for name, fields in read_porting_table().items():
        if name in CHECKS:
            assert fields == [name]
        elif name != "seed":  # a flag, and a case of BAD_TYPES
            with pytest.raises(TypeError) as field_error:
                ppo.Config("CartPole-v1", **{name: 1})
            with pytest.raises(UsageError) as flag_error:
                parse_arguments(["train", "CartPole-v1", f"{to_flag(name)}=1"])
            for error in (field_error, flag_error):
                hint = str(error.value).partition("; ")[2].replace("-", "_")
                assert all(field in hint for field in fields or ["porting.md"]), error.value
