"""`Config.distribution` and `Config.value_head`. docs/extending.md checks that they learn."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import spaces
from runs import assert_same_run, stop_after
from scipy import stats
from toys import Toy, create_toy_config, trace_init

import purejaxppo as ppo
from purejaxppo.cli.arguments import parse_arguments
from purejaxppo.maths.distributions import Gaussian

KEY = jax.random.key(0)
OBS = np.float32([[0.1, -0.5, 0.9], [0.7, 0.2, -0.3]])
BOX = Toy(spaces.Box(-2.0, 4.0, (2,)))
MASKED = Toy(
    show=lambda state, _: {"cue": state.cue, "action_mask": state.cue < state.cue.max()},
    pay=lambda state, action, _: 1.0 * (action == state.cue.argmax()),
)


class Softmax(NamedTuple):
    log_probs: jax.Array

    def sample_from(self, noise):
        return (self.log_probs + noise).argmax(-1)

    def mode(self):
        return self.log_probs.argmax(-1)

    def log_prob(self, action):
        return jnp.take_along_axis(self.log_probs, action[..., None], -1)[..., 0]

    def entropy(self):
        return -(jnp.exp(self.log_probs) * self.log_probs).sum(-1)

    def kl(self, other):
        return (jnp.exp(self.log_probs) * (self.log_probs - other.log_probs)).sum(-1)


def create_softmax_head(temperature=2.0, uses_mask=True, family=Softmax, **members):
    """Only tracing can see `temperature`."""

    class SoftmaxHead:
        count_outputs = staticmethod(lambda action: action.choices[0])
        draw_noise = staticmethod(jax.random.gumbel)

        @staticmethod
        def create_distribution(head, context):
            return family(jax.nn.log_softmax(jnp.where(context.mask, head / temperature, -1e9)))

    return type("SoftmaxHead", (SoftmaxHead,), members | {"uses_mask": uses_mask})


@struct.dataclass
class Ensemble:
    weights: jax.Array
    power: int = struct.field(pytree_node=False, default=2)
    num_outputs = 2

    def compute_value(self, head):
        return head @ self.weights

    def compute_loss(self, head, target):
        return ((head - target[:, None]) ** self.power).mean(-1)


ENSEMBLE = Ensemble(np.float32([0.25, 0.75]))
CUSTOM = create_toy_config(
    MASKED, distribution=create_softmax_head(), value_head=ENSEMBLE, kl_coef=0.1
)


@pytest.fixture(scope="module")
def custom_result():
    return ppo.run(KEY, CUSTOM)


def test_a_custom_distribution_obeys_the_mask_and_the_kl_penalty(custom_result):
    assert custom_result.metrics.episode_return.tolist() == [0, 0, 0]  # only masked actions pay
    assert custom_result.metrics.extras["kl"].max() > 0


def test_a_run_with_custom_heads_resumes_unless_their_code_changes(custom_result, tmp_path):
    ppo.run(KEY, CUSTOM, directory=tmp_path, **stop_after(1))
    for changes, message in [
        ({"distribution": create_softmax_head(3.0)}, "program of distribution has changed"),
        ({"distribution": "auto"}, "distribution was SoftmaxHead and is now 'auto'"),
        ({"value_head": ENSEMBLE.replace(power=4)}, "program of value_head has changed"),
    ]:
        with pytest.raises(ValueError, match=message):
            ppo.run(KEY, CUSTOM.replace(**changes), directory=tmp_path)
    assert_same_run(ppo.run(KEY, CUSTOM, directory=tmp_path), custom_result)


def test_custom_heads_load_with_their_config_and_export(custom_result, tmp_path):
    path, policy = tmp_path / "run.safetensors", custom_result.policy
    obs = {"cue": OBS, "action_mask": np.array([[False, True, True], [True, False, True]])}
    ppo.save(path, custom_result)
    with pytest.raises(ValueError, match=r"cannot hold SoftmaxHead.*load\(path, config\)"):
        ppo.load(path).policy.act(obs)
    with pytest.raises(ValueError, match="the run used value_head=<Ensemble"):
        ppo.load(path, CUSTOM.replace(value_head=ppo.HLGauss()))
    with pytest.raises(ValueError, match="value_head had weights="):
        ppo.load(path, CUSTOM.replace(value_head=Ensemble(np.float32([1, 0]))))
    loaded = ppo.load(path, CUSTOM)
    assert loaded.config == CUSTOM
    assert loaded.policy.architecture == policy.architecture
    np.testing.assert_array_equal(loaded.policy.value(obs), policy.value(obs))
    ppo.export(tmp_path / "policy", loaded.policy, deterministic=False)
    program = jax.export.deserialize(bytearray((tmp_path / "policy").read_bytes()))
    np.testing.assert_array_equal(program.call(obs, KEY), policy.act(obs, KEY))


def test_built_in_heads_load_without_a_config_and_train_on_a_device_each(tmp_path):
    config = create_toy_config(
        BOX, distribution="beta", value_head=ppo.HLGauss(-0.5, 0.5, 11), kl_target=0.1
    )
    result, split = (
        ppo.train(KEY, config.replace(num_devices=n, split="networks")) for n in (1, 2)
    )
    for name, expected in result.metrics.columns().items():
        np.testing.assert_allclose(split.metrics.columns()[name], expected, 1e-3, 1e-5)
    assert 0 < result.metrics.extras["clipped_targets"].mean() < 1
    assert result.metrics.value_loss.min() > 1  # the cross-entropy, near log(11)

    ppo.save(tmp_path / "policy.safetensors", result.policy)
    policy = ppo.load(tmp_path / "policy.safetensors")
    np.testing.assert_array_equal(policy.value(OBS), result.policy.value(OBS))
    ppo.export(tmp_path / "policy", policy, deterministic=False)
    program = jax.export.deserialize(bytearray((tmp_path / "policy").read_bytes()))
    obs = np.tile(OBS, (200, 1))
    actions = program.call(obs, KEY)
    np.testing.assert_allclose(actions, result.policy.act(obs, KEY), atol=1e-4)
    assert -2 < actions.min() < -1.5 and 3.5 < actions.max() < 4


@pytest.mark.usefixtures("accelerator")
def test_the_accelerator_program_uses_the_value_head():
    """Its batched form of two similar MLPs supports only one output of the critic."""
    env = Toy(BOX.actions, show=lambda state, _: state.cue.repeat(24))
    config = create_toy_config(env, value_head=ppo.HLGauss(-100, 100, 11), distribution="beta")
    metrics = ppo.train(KEY, config).metrics
    assert 2 < metrics.value_loss[0] < 3  # the cross-entropy, near log(11)


def test_a_state_dependent_gaussian_keeps_its_actions_under_other_bounds():
    policy = trace_init(create_toy_config(BOX, distribution="state_dependent_gaussian")).policy
    random = np.random.default_rng(0)
    policy = jax.tree.map(lambda x: np.float32(random.uniform(-1, 1, x.shape)), policy)
    policy = policy.replace(obs_stats={}, action_bounds=(np.full(2, -40.0), np.full(2, 50.0)))
    policy.params["actor"]["log_std"] -= 3
    policy.params["actor"]["head"]["kernel"] /= 4

    @jax.jit
    def act(policy):
        converted = policy.convert_action_bounds((np.full(2, -200.0), np.full(2, 100.0)))
        features, _ = policy.compute_features("actor", OBS, {}, None)
        log_std = policy.create_distribution(policy.apply_actor_head(features), OBS).log_std
        return policy.act(OBS, KEY), converted.act(OBS, KEY), log_std

    actions, converted, log_std = act(policy)
    np.testing.assert_allclose(np.clip(converted, -40, 50), actions, atol=1e-3)
    assert ((actions > -40) & (actions < 50)).any()
    assert (abs(log_std[0] - log_std[1]) > 1e-4).all()


@pytest.mark.parametrize("target", [-7.0, -1.0, 0.123, 2.9, 3.0, 1e9])
def test_hl_gauss_is_the_cross_entropy_from_an_unbiased_histogram(target):
    value_head, clipped = ppo.HLGauss(-1, 3, num_bins=14, sigma=1), np.clip(target, -1, 3)
    masses = np.diff(stats.norm.cdf(np.linspace(-2.5, 4.5, 15), clipped, 0.5))
    masses /= masses.sum()
    logits = np.float32(np.log(np.stack([masses + 1e-12, np.arange(1, 15) / 105])))
    loss = value_head.compute_loss(logits, np.float32([target] * 2))
    np.testing.assert_allclose(loss, -(masses * logits).sum(-1), rtol=1e-4)
    np.testing.assert_allclose(value_head.compute_value(logits)[0], clipped, atol=5e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"low": 10}, "low must be below high"),
        ({"high": np.inf}, "finite"),
        ({"sigma": 0}, "above 0"),
        ({"sigma": 20}, r"num_bins above 6 \* sigma"),
        ({"num_bins": 50.5}, "num_bins must be one concrete integer"),
    ],
)
def test_invalid_hl_gauss_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ppo.HLGauss(**arguments)


def create_faulty_config(**methods):
    """`Softmax` with these methods replaced, or removed where they are None."""
    names = ("sample_from", "mode", "log_prob", "entropy", "kl")
    members = {name: methods.get(name, getattr(Softmax, name)) for name in names}
    members = {name: method for name, method in members.items() if method}
    family = jax.tree_util.register_dataclass(
        dataclasses.make_dataclass("Faulty", ["log_probs"], namespace=members)
    )
    return CUSTOM.replace(distribution=create_softmax_head(family=family))


class NoPytree:
    sample_from = mode = log_prob = entropy = abs

    def __init__(self, log_probs):
        self.log_probs = log_probs


class ColumnValue(NamedTuple):
    num_outputs: int
    compute_value = staticmethod(lambda head: head[:, :1])
    compute_loss = staticmethod(lambda head, target: target)


def create_config_with_head(**options):
    return CUSTOM.replace(distribution=create_softmax_head(**options))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (create_toy_config(Toy(), distribution="beta"), "'beta' is for continuous actions"),
        (create_toy_config(BOX, distribution="categorical"), "is for discrete actions"),
        (create_toy_config(BOX, distribution="beta", squash_actions=True), "built-in Gaussians"),
        (
            create_toy_config(Toy(spaces.Box(0, np.inf, (1,))), distribution="beta"),
            "finite action bounds",
        ),
        (create_config_with_head(uses_mask=False), "action_mask, which .* would ignore"),
        (create_config_with_head(count_outputs=lambda _: (3,)), r"positive int, not \(3,\)"),
        (create_config_with_head(draw_noise=lambda *_: jnp.ones(3)), "must keep the batch axes"),
        (create_config_with_head(draw_noise=lambda *_: (1, 2)), "one array, not tuple"),
        (create_config_with_head(family=NoPytree), "must be a pytree"),
        (create_faulty_config(kl=None), "kl_coef needs a method kl"),
        (create_faulty_config(mode=None), "no method mode"),
        (create_faulty_config(mode=lambda self: self.log_probs[:, 0]), "mode gave float32"),
        (create_faulty_config(entropy=lambda self: self.log_probs), r"entropy must give shape"),
        (
            create_toy_config(Toy(), value_head=ColumnValue(3)),
            r"compute_value must give shape \(7,\)",
        ),
    ],
)
def test_a_head_that_does_not_fit_is_refused(config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace_init(config)


@pytest.mark.parametrize("field", ["initial_policy", "reference_policy"])
def test_a_policy_with_another_distribution_is_refused(field):
    policy = jax.tree.map(
        lambda x: np.ones(x.shape, x.dtype), trace_init(create_toy_config(BOX)).policy
    )
    fields = {field: policy, "reference_kl_coef": 1.0 if field == "reference_policy" else None}
    assert trace_init(create_toy_config(BOX, distribution="gaussian", **fields))
    with pytest.raises(ValueError, match=f"{field} has distribution='gaussian'"):
        trace_init(create_toy_config(BOX, distribution="beta", **fields))


def test_named_tuples_of_two_classes_are_different_heads():
    class OtherValue(ColumnValue):
        pass

    assert CUSTOM.replace(value_head=ColumnValue(3)) != CUSTOM.replace(value_head=OtherValue(3))


def test_a_custom_distribution_gets_a_key_that_every_sampler_accepts():
    class PoissonNoise:
        count_outputs = staticmethod(lambda action: action.shape[0])
        draw_noise = staticmethod(lambda rng, shape: jax.random.poisson(rng, 1.0, shape))
        create_distribution = staticmethod(lambda head, context: Gaussian(head, 0 * head))

    config = create_toy_config(BOX, distribution=PoissonNoise)
    assert jax.eval_shape(ppo.collect, KEY, trace_init(config), config)[1].action.shape == (8, 4, 2)


def test_the_built_in_options_are_flags():
    expected = {
        "distribution": "beta",
        "value_head": "hl_gauss",
        "advantage_scope": "minibatch",
        "grad_norm_scope": "global",
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in expected.items()]
    assert parse_arguments(["train", *flags])[1].overrides == expected
