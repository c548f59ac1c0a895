"""Image layouts for "cnn", and the scaling of uint8 arrays."""

import flax.linen as nn
import gymnasium.spaces as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from toys import Toy, create_toy_config, jit_unoptimized, trace_init

import purejaxppo as ppo
from purejaxppo.envs.images import infer_image_axes
from purejaxppo.envs.specs import infer_input_specs
from purejaxppo.networks import cnn
from purejaxppo.xla.matmul import Matmul

KEY = jax.random.key(0)
LAYOUTS = {
    (0, 1): [
        *[(6, 5), (48, 64, 3), (210, 160, 3), (84, 84, 1), (10, 10, 7), (7, 7, 20), (4, 4, 16)],
        *[(3, 3, 3), (6, 7, 3), (20, 10, 7), (64, 48, 12), (84, 84, 3, 4)],
    ],
    (1, 2): [
        *[(3, 48, 64), (3, 64, 48), (1, 48, 64), (2, 5, 7), (4, 84, 84), (12, 84, 84)],
        *[(3, 6, 7), (8, 48, 64), (17, 19, 19), (3, 16, 128), (4, 84, 84, 3), (1, 6, 7, 2)],
    ],
    (2, 3): [(4, 3, 48, 64)],
    (): [(), (9,), (2, 7), (5, 1, 5)],
    None: [(3, 4, 5), (4, 5, 26), (3, 64, 3), (119, 8, 8), (4, 4, 4, 4)],
}


@pytest.mark.parametrize("expected", LAYOUTS, ids=str)
def test_height_and_width_are_inferred_from_the_shape(expected):
    actual = {shape: infer_image_axes(shape) for shape in LAYOUTS[expected]}
    assert actual == dict.fromkeys(LAYOUTS[expected], expected)


def make_image_env(shape, channels_first=None, space=None, dtype=jnp.float32):
    env = Toy(show=lambda state, params: jnp.zeros(shape, dtype), observations=space)
    env.channels_first = channels_first
    return env


def get_channel_count(env):
    params = trace_init(create_toy_config(env, actor="cnn")).policy.params
    return params["actor"]["torso"]["cnn"]["image_0_conv_0"]["kernel"].shape[0] // 9


def test_an_ambiguous_shape_is_refused_for_a_cnn_until_its_layout_is_declared():
    with pytest.raises(ValueError, match=r"\(4, 5, 26\) is ambiguous.*channels_first"):
        get_channel_count(make_image_env((4, 5, 26)))
    assert get_channel_count(make_image_env((4, 5, 26), channels_first=True)) == 4
    assert get_channel_count(make_image_env((4, 5, 26), channels_first=False)) == 26
    mlp = trace_init(create_toy_config(make_image_env((4, 5, 26)))).policy.params["actor"]["torso"][
        "mlp"
    ]
    assert mlp["dense_0"]["kernel"].shape == (4 * 5 * 26, 8)


@pytest.mark.parametrize(
    ("shape", "space", "expected"),
    [
        ((4, 8, 8, 3), None, 12),
        ((3, 8), spaces.Discrete(8), 8),
        ((2, 6, 7), spaces.Discrete(3), 6),
        ((5, 6), gym.MultiDiscrete(np.full((5, 6), 3)), 3),
        ((7, 7, 3), gym.MultiDiscrete(np.tile([11, 6, 3], (7, 7, 1))), 20),
    ],
)
def test_frames_and_one_hot_codes_become_channels(shape, space, expected):
    assert get_channel_count(make_image_env(shape, space=space, dtype=jnp.int32)) == expected


def test_both_layouts_give_the_same_feature_maps_and_every_pixel_counts():
    def sum_feature_maps(image):
        specs = infer_input_specs(image[0], None)
        shapes = jax.eval_shape(lambda: cnn.init_convolutions(KEY, image, specs))
        random = np.random.default_rng(0)
        params = jax.tree.map(lambda x: np.float32(random.uniform(0, 0.01, x.shape)), shapes)
        return cnn.convolve(params, image, specs, Matmul()).sum()

    image = np.random.default_rng(1).random((1, 3, 48, 64), np.float32)
    total, gradient = jit_unoptimized(jax.value_and_grad(sum_feature_maps))(image)
    np.testing.assert_allclose(
        total, jit_unoptimized(sum_feature_maps)(np.moveaxis(image, 1, -1)), 1e-5
    )
    assert (gradient > 0).all()


@pytest.mark.parametrize(
    ("shape", "high", "space", "actor"),
    [
        ((3, 3), 1, None, "mlp"),
        ((7, 7, 3), 2, spaces.Box(0, 255, (7, 7, 3), jnp.uint8), "cnn"),
        ((3, 8, 12), 255, None, "cnn"),
    ],
)
def test_uint8_arrays_are_learnt_whatever_their_range(shape, high, space, actor):
    patterns = np.random.default_rng(0).integers(0, high + 1, (2, *shape)).astype(np.uint8)
    env = Toy(
        spaces.Discrete(2),
        show=lambda state, params: jnp.asarray(patterns)[jnp.int32(state.cue[0] > 0)],
        pay=lambda state, action, params: action == (state.cue[0] > 0),
        observations=space,
    )
    sizes = {"num_envs": 16, "num_epochs": 2, "total_timesteps": 4096}
    config = create_toy_config(
        env, actor=actor, learning_rate=2e-2 if actor == "mlp" else 3e-3, gamma=0.0, **sizes
    )
    assert jit_unoptimized(ppo.train)(KEY, config).metrics.episode_return[-4:].mean() > 0.9 * 3


def test_a_users_module_gets_a_uint8_image_standardised_by_channel():
    # Only the top half of channel 0 varies, and channel 1 is 100 times larger.
    images = np.zeros((2, 4, 4, 2), np.uint8)
    images[1, :2, :, 0], images[1, :, :, 1] = 1, 100
    env = Toy(show=lambda state, params: jnp.asarray(images)[jnp.int32(state.cue[0] > 0)])
    config = create_toy_config(
        env, actor=nn.Sequential([lambda x: x]), num_envs=256, total_timesteps=2048
    )
    policy = jit_unoptimized(ppo.train)(KEY, config).policy
    features, _ = policy.compute_features("actor", images, {}, np.zeros((1, 2), bool))
    expected = (images - images.mean((0, 1, 2))) / images.std((0, 1, 2))
    np.testing.assert_allclose(features.reshape(images.shape), expected, atol=0.1)
