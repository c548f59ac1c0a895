"""What a custom loss can read."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from toys import Toy, create_toy_config, trace_init

import purejaxppo as ppo

KEY = jax.random.key(0)
CLOCK = Toy(
    show=lambda state, _: jnp.stack([1.0 * state.time, state.cue[0], 1.0]),
    pay=lambda state, *_: 10 * state.cue[0],
)


class LinenDecoder(nn.Module):
    @nn.compact
    def __call__(self, features):
        self.sow("losses", "guess", nn.Dense(1, name="layer")(features))


class LinenSower(nn.Module):
    sows: bool = True

    @nn.compact
    def __call__(self, obs):
        features = nn.tanh(nn.Dense(8)(obs))
        if self.sows:
            self.sow("intermediates", "hidden", features)
        LinenDecoder(name="decoder")(features)
        return features


class NNXDecoder(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, features):
        self.sow(nnx.Intermediate, "guess", self.layer(features))


class NNXSower(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.Dict(only=nnx.Linear(3, 8, rngs=rngs))
        self.decoder = NNXDecoder(rngs)

    def __call__(self, obs):
        (layer,) = self.layers.values()
        features = jnp.tanh(layer(obs))
        self.sow(nnx.Intermediate, "hidden", features)
        self.decoder(features)
        return features


def predict_reward(outputs, batch, config):
    """Report, as errors that must be 0, how each input differs from what it should be."""
    (guess,), (hidden,) = (outputs.intermediates["actor"][x] for x in ("decoder/guess", "hidden"))
    time, head = batch.obs[:, 0], outputs.params["critic"]["head"]
    differences = {
        "next_obs": batch.next_obs[:, 0] - time - 1,
        "reward": batch.reward - 10 * batch.obs[:, 1],
        "truncated": batch.truncated != (time == 2),
        "terminated": batch.terminated,
        "value": (outputs.features["critic"] @ head["kernel"] + head["bias"])[:, 0] - outputs.value,
    }
    if config.memory is None:
        differences["features"] = hidden - outputs.features["actor"]
        differences["policy"] = outputs.policy.value(batch.obs) - outputs.value
    loss = jnp.square(guess[:, 0] - batch.reward / 10).mean()
    penalty = jnp.square(head["bias"] - 1).sum()
    errors = {name: jnp.abs(1.0 * x).max() for name, x in differences.items()}
    return loss + penalty, errors | {"guess": loss, "penalty": penalty}


@pytest.mark.usefixtures("float32_matmuls")
@pytest.mark.parametrize(
    "fields",
    [
        {"actor": LinenSower(), "memory": "gru", "critic": "shared"},
        {"actor": NNXSower, "num_devices": 2},
    ],
    ids=["linen", "nnx"],
)
def test_a_loss_reads_and_trains_all_of_its_inputs(fields):
    settings = {"total_timesteps": 60 * 32, "learning_rate": 0.03, "normalize_reward": False}
    result = ppo.train(KEY, create_toy_config(CLOCK, loss=predict_reward, **settings | fields))
    extras = result.metrics.extras
    for name in ("guess", "penalty"):
        losses = extras.pop(name)
        assert losses[-1] < losses[0] / 10, name
    assert {name: x.max() for name, x in extras.items() if x.max() > 1e-5} == {}


def test_inputs_that_a_loss_does_not_read_cost_nothing():
    def measure_program(config):
        advance = jax.jit(lambda state: ppo.advance(state, config, 1))
        compiled = advance.lower(trace_init(config)).compile()
        return compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes

    plain = create_toy_config(CLOCK, actor=LinenSower(sows=False))
    custom = plain.replace(actor=LinenSower(), loss=lambda *arguments: ppo.ppo_loss(*arguments))
    assert measure_program(custom) == measure_program(plain)


def test_a_name_that_is_sown_into_two_collections_is_refused():
    class Ambiguous(nn.Module):
        def __call__(self, obs):
            self.sow("intermediates", "x", obs)
            self.sow("losses", "x", obs)
            return obs

    with pytest.raises(ValueError, match="sows 'x' into two collections"):
        trace_init(create_toy_config(CLOCK, actor=Ambiguous()))
