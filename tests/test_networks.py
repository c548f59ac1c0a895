import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from toys import LinenNet, NNXNet, Toy, create_toy_config, jit_unoptimized, trace_init

import purejaxppo as ppo
from purejaxppo.envs.specs import infer_input_specs
from purejaxppo.maths.normalize import Moments
from purejaxppo.networks import cnn, flax_modules
from purejaxppo.xla.matmul import Matmul

KEY = jax.random.key(0)
X = np.float32([[1, 2, 3], [-1, 0, 2]])


@pytest.mark.parametrize(
    ("shape", "layers", "crop_image", "padding"),
    [
        ((5, 7, 2), cnn.SMALL_LAYERS, False, (0, 0)),
        ((38, 47, 1), cnn.LARGE_LAYERS, False, (6, 5)),
        ((38, 47, 1), cnn.LARGE_LAYERS, True, (0, 0)),
    ],
    ids=["small", "large", "format 1"],
)
def test_the_cnn_is_a_stack_of_convolutions(shape, layers, crop_image, padding):
    random = np.random.default_rng(0)
    image = np.float32(random.normal(size=(2, *shape)))
    specs = (dataclasses.replace(infer_input_specs(image[0], None)[0], crop_image=crop_image),)
    params = jax.eval_shape(lambda: cnn.init_convolutions(KEY, image, specs))
    params = jax.tree.map(lambda w: np.float32(random.normal(0, 0.1, w.shape)), params)

    def convolutions(params, x):
        x = jnp.pad(x, [(0, 0), (0, padding[0]), (0, padding[1]), (0, 0)])
        for layer, (channels, window, stride) in zip(params.values(), layers, strict=True):
            layer = {**layer, "kernel": layer["kernel"].reshape(window, window, -1, channels)}
            x = nn.Conv(channels, (window, window), stride, "VALID").apply({"params": layer}, x)
            x = nn.relu(x)
        return x, cnn.convolve(params, image, specs, Matmul())

    with jax.default_matmul_precision("float32"):
        expected, found = jit_unoptimized(convolutions)(params, image)
    assert found.any()
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_cnn_finds_the_images_among_the_inputs():
    shapes = {"grey": (6, 5), "frames": (4, 9, 9), "deep": (5, 5, 20), "row": (7,), "thin": (2, 7)}

    def convolve(inputs):
        specs = infer_input_specs({name: x[0] for name, x in inputs.items()}, None)
        return cnn.convolve(cnn.init_convolutions(KEY, inputs, specs), inputs, specs, Matmul())

    maps = jax.eval_shape(convolve, {name: np.zeros((1, *s)) for name, s in shapes.items()})
    convolved = {"grey": (4, 3, 16), "frames": (7, 7, 16), "deep": (3, 3, 16)}
    assert {name: x.shape[1:] for name, x in maps.items()} == shapes | convolved
    with pytest.raises(ValueError, match="needs an image"):
        trace_init(create_toy_config(Toy(), actor="cnn"))


def test_images_keep_their_small_types_in_the_rollout_and_booleans_are_not_standardised():
    images = {"grid": np.ones((4, 4, 2), bool), "photo": np.ones((4, 4), np.uint8)}
    config = create_toy_config(Toy(show=lambda state, params: images), actor="cnn")
    state, rollout = jax.eval_shape(ppo.collect, KEY, trace_init(config), config)
    for obs in (rollout.obs, rollout.next_obs):
        assert (obs["grid"].dtype, obs["photo"].dtype) == (bool, np.uint8)
    assert state.policy.obs_stats.keys() == {"photo"}


def test_a_cnn_with_a_shared_trunk_learns_to_tell_stripes_apart():
    def show(state, params):
        stripe = (jnp.arange(5) == jnp.floor(2.5 * (state.cue[1] + 1)))[:, None] & np.ones(5, bool)
        return jnp.where(state.cue[0] > 0, stripe, stripe.T)

    env = Toy(show=show, pay=lambda state, action, params: action == (state.cue[0] > 0))
    sizes = {"num_envs": 32, "total_timesteps": 10_240}
    config = create_toy_config(
        env, actor="cnn", critic="shared", learning_rate=2e-2, gamma=0.0, **sizes
    )
    result = jit_unoptimized(ppo.train)(KEY, config)
    assert list(result.policy.params["critic"]) == ["head"]
    assert result.metrics.episode_return[-1] > 2.7


@pytest.mark.parametrize("module", [LinenNet(), NNXNet], ids=["linen", "nnx"])
def test_each_run_and_each_role_draws_its_own_weights(module):
    config = create_toy_config(Toy(), actor=module, critic=module)
    draw = jit_unoptimized(jax.vmap(lambda key: ppo.init(key, config).policy.params))
    params = draw(jax.random.split(KEY))
    actor, critic = (max(jax.tree.leaves(params[r]["torso"]), key=np.size) for r in params)
    assert len({w.tobytes() for w in np.concatenate([actor, critic])}) == 4


class Tied(nnx.Module):
    """Has a shared layer, a constant, and dropout and random streams that are not in use."""

    def __init__(self, rngs):
        self.first = self.second = nnx.Linear(3, 3, rngs=rngs)
        self.offset = nnx.Variable(jnp.arange(3.0))
        self.dropout = nnx.Dropout(0.0, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.second(self.first(x))) + self.offset


class Lifted(nnx.Module):
    """Calls its layers under NNX's transforms."""

    def __init__(self, rngs):
        create_layers = nnx.vmap(lambda key: nnx.Linear(3, 3, rngs=nnx.Rngs(key)))
        self.stack = create_layers(jax.random.split(rngs(), 2))
        self.last = nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.tanh)

    def __call__(self, x):
        x = nnx.vmap(lambda layer, x: layer(x), in_axes=(0, None))(self.stack, x).sum(0)
        scan = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return nnx.jit(nnx.remat(lambda layer, x: layer(x)))(self.last, scan(x, self.stack))


@pytest.mark.parametrize("factory", [Tied, Lifted])
def test_an_nnx_module_gives_what_it_would_by_itself(factory):
    def both(key):
        params = flax_modules.init(factory, key, X)
        return flax_modules.apply(factory, params, X)[0], factory(nnx.Rngs(key))(X)

    np.testing.assert_allclose(*jit_unoptimized(both)(jax.random.key(1)), rtol=1e-6)


class Noisy(nnx.Module):
    def __init__(self, rngs):
        self.rngs = rngs

    def __call__(self, x):
        return x + jax.random.normal(self.rngs(), x.shape)


@pytest.mark.parametrize(
    "module",
    [
        nn.BatchNorm(use_running_average=False),
        nn.Dropout(0.1, deterministic=False),
        lambda rngs: nnx.BatchNorm(3, rngs=rngs),
        lambda rngs: nnx.Dropout(0.1, rngs=rngs),
        lambda rngs: nnx.Dropout(0.1),
        Noisy,
    ],
)
def test_a_module_with_state_or_noise_is_refused(module):
    with pytest.raises(ValueError, match="same output when it acts and when it learns"):
        trace_init(create_toy_config(Toy(), actor=module))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LinenNet, "pass an instance"),
        (lambda: nnx.eval_shape(lambda: NNXNet(nnx.Rngs(0))), "lambda rngs: NNXNet"),
        (lambda: lambda rngs: LinenNet(), "must return an NNX module"),
        (lambda: nn.Sequential([jnp.ravel]), "batch of 2"),
        (lambda: nn.Sequential([lambda x: {"logits": x}]), "one array of features"),
    ],
)
def test_what_is_no_network_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace_init(create_toy_config(Toy(), critic=make()))


def injected(rate):
    return optax.chain(optax.zero_nans(), optax.inject_hyperparams(optax.sgd)(rate))


@pytest.mark.parametrize(("optimizer", "critic_share"), [(optax.sgd, None), (injected, 0.5)])
def test_any_optimiser_follows_a_swept_and_annealed_rate(optimizer, critic_share):
    config = create_toy_config(
        Toy(),
        optimizer=optimizer,
        loss=lambda outputs, batch, config: (outputs.value.mean(), {}),
        max_grad_norm=None,
        total_timesteps=4 * 32,
    )

    def bias_after_training(rate):
        rates = {
            "learning_rate": rate,
            "critic_learning_rate": critic_share and critic_share * rate,
        }
        return ppo.train(KEY, config.replace(**rates)).policy.params["critic"]["head"]["bias"][0]

    # The bias has gradient 1 in both minibatches of the four updates.
    rates = np.float32([0.01, 0.03])
    expected = -2 * (1 + 0.75 + 0.5 + 0.25) * rates * (critic_share or 1)
    np.testing.assert_allclose(
        jit_unoptimized(jax.vmap(bias_after_training))(rates), expected, rtol=1e-5
    )


def test_an_optimiser_sees_weights_by_name_and_shape():
    seen = set()

    def only_kernels(params):
        seen.update(
            (jax.tree_util.keystr(p), w.shape) for p, w in jax.tree.leaves_with_path(params)
        )
        return jax.tree.map(lambda w: w.ndim == 2, params)

    config = create_toy_config(Toy(), optimizer=lambda rate: optax.adamw(rate, mask=only_kernels))
    jax.eval_shape(ppo.train, KEY, config)
    assert ("['actor']['head']['kernel']", (8, 3)) in seen


def test_a_cnn_scales_images_by_channel():
    images = np.random.default_rng(0).normal(np.arange(32.0).reshape(4, 4, 2), 2, (500, 4, 4, 2))
    pooled = Moments.from_samples(images).pool_axes((0, 1))
    np.testing.assert_allclose(pooled.mean.ravel(), images.mean((0, 1, 2)), 1e-4)
    np.testing.assert_allclose(pooled.std.ravel(), images.std((0, 1, 2)), 1e-4)


def test_bfloat16_rounds_the_products_and_keeps_float32_weights():
    config = create_toy_config(Toy(), learning_rate=1e-3)
    exact, rounded = (
        ppo.train(KEY, config.replace(matmul_dtype=dtype)).policy
        for dtype in ("float32", "bfloat16")
    )
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(rounded.params)} == {"float32"}
    assert 1e-6 < np.abs(rounded.value(X) - exact.value(X)).max() < 0.05
