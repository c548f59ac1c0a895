import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import format_1_images
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx
from jax import lax
from synthetic_data import BOUNDS, make_policy
from test_exporting import NamedTupleTorso, Observation

import purejaxppo as ppo
from purejaxppo import cli
from purejaxppo.envs.specs import ActionSpec, InputSpec, infer_input_specs
from purejaxppo.networks.architecture import Architecture
from purejaxppo.runtime.onnx_export.converter import convert_to_onnx
from purejaxppo.support.trees import flatten_with_names

pytestmark = pytest.mark.usefixtures("float32_matmuls")

TOLERANCE = 1e-4
ROW_COUNT = 16
DISCRETE, CONTINUOUS = ActionSpec((), (6,)), ActionSpec((2,))
DATA_DIRECTORY = Path(__file__).parent / "data"


def draw_numbers(*shape):
    return np.random.default_rng(shape).normal(5, 3, (ROW_COUNT, *shape)).astype(np.float32)


def draw_integers(high, *shape, dtype=np.int32):
    return np.random.default_rng(shape).integers(0, high, (ROW_COUNT, *shape)).astype(dtype)


VECTORS, IMAGES = draw_numbers(3), draw_integers(256, 6, 5, 2, dtype=np.uint8)
NESTED = {
    "arm": {"joints": VECTORS, "grips": draw_integers(2, 2, dtype=bool)},
    "memory": draw_numbers(2),  # also the name of the recurrent state's input
}


def create_policy(obs, action, **fields):
    """Its continuous actions are seldom clipped, and in units where 1e-4 is a few roundings."""
    policy = make_policy(obs, action, **fields)
    head = jax.tree.map(lambda x: x / 4, policy.params["actor"]["head"])
    head["bias"] *= 0  # or one discrete action would always win
    bounds = None if action.choices else (jnp.array([0.0, -1.0]), jnp.array([10.0, 1.0]))
    params = policy.params | {"actor": policy.params["actor"] | {"head": head}}
    stats = {
        name: old.replace(mean=old.mean + 120, std=old.std * 70, absolute_deviation=old.std * 60)
        if flatten_with_names(obs)[name].dtype == np.uint8
        else old
        for name, old in policy.obs_stats.items()
    }
    return policy.replace(params=params, action_bounds=bounds, obs_stats=stats)


def create_steps(policy, obs):
    """Return the inputs by name and the expected actions of 3 steps, each [3, ROW_COUNT, ...]."""
    memory, steps = policy.initial_memory(ROW_COUNT), []
    for index in range(3):
        obs = jax.tree.map(lambda x: np.roll(x, 1, axis=0), obs)
        start = np.arange(ROW_COUNT) % 3 == 0 if index else np.ones(ROW_COUNT, bool)
        action, memory = policy.step(memory, obs, episode_start=start)
        steps.append(flatten_with_names({"obs": obs, "episode_start": start, "action": action}))
    inputs = jax.tree.map(lambda *rows: np.stack(rows), *steps)
    expected = inputs.pop("action")
    assert len(np.unique(expected)) > 1
    return inputs, expected


# The same source runs in this process, and in one that cannot import JAX.
RUNNER_SOURCE = """
import numpy as np
import onnxruntime

def run_steps(path, inputs, rows):
    session = onnxruntime.InferenceSession(path)
    shapes = {tensor.name: tensor.shape for tensor in session.get_inputs()}
    feed, actions = {}, []
    if "memory" in shapes:
        feed["memory"] = np.ones((rows.stop - rows.start, shapes["memory"][1]), np.float32)
    for index in range(3):
        feed |= {name: inputs[name][index, rows] for name in shapes if name != "memory"}
        actions += session.run(["action"], feed)
        if "memory" in shapes:
            (feed["memory"],) = session.run(["next_memory"], feed)
    return np.stack(actions)

def run_batches(path, inputs):
    batches = slice(0, 1), slice(1, len(inputs["episode_start"][0]))
    return np.concatenate([run_steps(path, inputs, rows) for rows in batches], 1)
"""


def assert_exports(policy, obs, directory, **options):
    """Return the operators of the exported model."""
    path, runner = directory / "policy.onnx", {}
    ppo.export(path, policy, **options)
    inputs, expected = create_steps(policy, obs)
    exec(RUNNER_SOURCE, runner)
    actual = runner["run_batches"](path, inputs)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE, strict=True)
    return {node.op_type for node in onnx.load(path).graph.node}


def test_onnx_runtime_acts_as_the_policy_in_a_process_without_jax(tmp_path):
    networks = {
        "mlp": (VECTORS, {}),
        "cnn": (IMAGES, {"actor": "cnn"}),
        "gru": (VECTORS, {"memory": "gru"}),
        "dict": (NESTED, {}),
    }
    expected = {}
    for network, (obs, fields) in networks.items():
        for kind, action in {"discrete": DISCRETE, "continuous": CONTINUOUS}.items():
            name, policy = f"{network}-{kind}", create_policy(obs, action, **fields)
            ppo.export(tmp_path / f"{name}.onnx", policy)
            inputs, expected[name] = create_steps(policy, obs)
            np.savez(tmp_path / f"{name}.npz", **inputs)
    script = f"""
import sys
sys.modules.update(jax=None, jaxlib=None, purejaxppo=None, onnx=None)
{RUNNER_SOURCE}
for name in sys.argv[1:]:
    np.save(name + ".npy", run_batches(name + ".onnx", np.load(name + ".npz")))
"""
    subprocess.run([sys.executable, "-c", script, *expected], cwd=tmp_path, check=True)
    for name, actions in expected.items():
        actual = np.load(tmp_path / f"{name}.npy")
        np.testing.assert_allclose(actual, actions, 0, TOLERANCE, err_msg=name, strict=True)


class LinenTorso(nn.Module):
    @nn.compact
    def __call__(self, image):
        x = nn.Conv(4, (3, 3), feature_group_count=2)(image)
        x = nn.max_pool(nn.GroupNorm(2)(x), (2, 2), (2, 2), "SAME")
        x = nn.avg_pool(x, (2, 1)).reshape(x.shape[0], -1, 4)
        x += nn.remat(nn.MultiHeadDotProductAttention)(2)(nn.LayerNorm()(x))
        self.sow("intermediates", "order", lax.sort(x))  # not converted, and not needed
        return nn.tanh(nn.RNN(nn.GRUCell(5))(x)[:, -1])


class NNXTorso(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.Linear(3, 8, kernel_init=nnx.initializers.orthogonal(), rngs=rngs)
        self.projection = nnx.Variable(jax.random.normal(jax.random.key(1), (8, 4)))

    def __call__(self, obs):
        return jnp.sin(self.layer(obs) @ self.projection[...])


class Mixture(NamedTuple):
    """A user's distribution, with only the members that acting needs."""

    logits: jax.Array  # [B, 3]
    means: jax.Array  # [B, 3, d]

    count_outputs = staticmethod(lambda action: 3 + 3 * action.shape[0])
    draw_noise = staticmethod(jax.random.normal)

    @classmethod
    def create_distribution(cls, head, context):
        return cls(head[:, :3], head[:, 3:].reshape(head.shape[0], 3, -1))

    def mode(self):
        return jnp.take_along_axis(self.means, self.logits.argmax(1)[:, None, None], 1)[:, 0]


def create_masked_obs(*shape):
    mask = draw_integers(2, *shape, dtype=bool)
    mask[0] = False
    return {"x": VECTORS, "action_mask": mask}


POLICY_CASES = {
    "lstm": (NESTED, CONTINUOUS, {"memory": "lstm", "critic": "shared", "activation": "elu"}),
    "mask": (create_masked_obs(4), ActionSpec((), (4,), (-2,)), {"activation": "relu"}),
    "multi_discrete": (
        create_masked_obs(7),
        ActionSpec((2,), (2, 5), (3, -1)),
        {"activation": "gelu"},
    ),
    "squashed": (VECTORS, CONTINUOUS, {"squash_actions": True, "activation": "swish"}),
    "unscaled_image": (IMAGES, DISCRETE, {"normalize_obs": False}),
    "beta": (VECTORS, CONTINUOUS, {"distribution": "beta", "value_head": "hl_gauss"}),
    "state_dependent": (VECTORS, CONTINUOUS, {"distribution": "state_dependent_gaussian"}),
    "user_distribution": (VECTORS, CONTINUOUS, {"distribution": Mixture}),
    "linen": (IMAGES, CONTINUOUS, {"actor": LinenTorso()}),
    "linen_cell": (VECTORS, CONTINUOUS, {"memory": nn.OptimizedLSTMCell(3)}),
    "nnx": (VECTORS, CONTINUOUS, {"actor": lambda rngs: NNXTorso(rngs)}),
}


@pytest.mark.parametrize("name", POLICY_CASES)
def test_a_policy_exports(name, tmp_path):
    obs, action, fields = POLICY_CASES[name]
    assert_exports(create_policy(obs, action, **fields), obs, tmp_path)


def test_actions_are_clipped_to_finite_bounds_only(tmp_path):
    bounds = (jnp.array([0.0, -jnp.inf]), jnp.array([1.0, jnp.inf]))
    policy = make_policy(VECTORS, CONTINUOUS).replace(action_bounds=bounds)
    policy.params["actor"]["head"]["kernel"] *= 5
    assert_exports(policy, VECTORS, tmp_path)
    assert {0.0, 1.0} <= set(policy.act(VECTORS)[:, 0].tolist())


def test_a_discrete_observation_is_an_integer_input(tmp_path):
    config = ppo.Config("CartPole-v1", hidden_sizes=(8,))
    obs = np.stack([draw_integers(2) + 1, draw_integers(5, 1)[:, 0] - 1], 1)
    spec = InputSpec("", (2,), "choice", choices=(2, 5), starts=(1, -1))
    architecture = Architecture.from_config(config, (spec,), CONTINUOUS)
    create = jax.jit(ppo.Policy.create, static_argnums=1)
    assert_exports(create(jax.random.key(0), architecture, obs, 0.0, BOUNDS), obs, tmp_path)


class PixelSum(nn.Module):
    def __call__(self, image):
        return image.astype(jnp.uint8).sum(1).reshape(image.shape[0], -1) / 10


def test_a_module_that_sums_uint8_exports(tmp_path):
    obs = draw_integers(2, 3, 4, dtype=bool)
    assert_exports(create_policy(obs, CONTINUOUS, actor=PixelSum()), obs, tmp_path)


def test_a_multi_binary_observation_is_a_boolean_input(tmp_path):
    obs = draw_integers(2, 5, dtype=np.int8)
    specs = infer_input_specs(obs[0], gymnasium.spaces.MultiBinary(5))
    architecture = Architecture.from_config(ppo.Config("CartPole-v1"), specs, CONTINUOUS)
    create = jax.jit(ppo.Policy.create, static_argnums=1)
    policy = create(jax.random.key(0), architecture, obs, 0.0, BOUNDS)
    ppo.export(tmp_path / "policy.onnx", policy)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (actions,) = session.run(None, {"obs": obs.astype(bool)})
    np.testing.assert_allclose(actions, policy.act(obs), rtol=0, atol=1e-6)


def test_a_module_that_reads_a_named_tuple_exports(tmp_path):
    obs = Observation(VECTORS, VECTORS[::-1])
    assert_exports(create_policy(obs, CONTINUOUS, actor=NamedTupleTorso()), obs, tmp_path, like=obs)


def test_bfloat16_operands_are_rounded_as_in_training(tmp_path):
    policy = create_policy(VECTORS, CONTINUOUS, matmul_dtype="bfloat16")
    assert_exports(policy, VECTORS, tmp_path)


def test_the_convolutions_of_an_accelerator_export(accelerator, tmp_path):
    obs = draw_integers(256, 37, 40, 1, dtype=np.uint8)
    policy = create_policy(obs, CONTINUOUS, actor="cnn")
    # Keeps the sums over 512 inputs near 1.
    torso = jax.tree.map(lambda x: x / 6, policy.params["actor"]["torso"])
    policy.params["actor"]["torso"] = torso
    assert "Conv" in assert_exports(policy, obs, tmp_path)


@pytest.mark.parametrize(
    ("name", "config"), [("format-1", None), ("format-1-images", format_1_images.CONFIG)]
)
def test_a_format_1_policy_exports(name, config, tmp_path):
    policy = ppo.load(DATA_DIRECTORY / f"{name}.safetensors", config).policy
    obs = {}
    for spec in (*policy.architecture.inputs, *filter(None, [policy.architecture.mask])):
        dtype = {"number": np.float32, "flag": bool, "choice": np.int32, "pixels": np.uint8}
        obs[spec.name] = draw_integers(3, *spec.shape, dtype=dtype[spec.kind])
    assert_exports(policy, obs.get("", obs), tmp_path)


def test_the_file_names_its_tensors_and_holds_no_critic(tmp_path):
    policy = create_policy(NESTED, DISCRETE, memory="gru")
    ppo.export(tmp_path / "policy.ONNX", policy)
    session = onnxruntime.InferenceSession(tmp_path / "policy.ONNX")
    assert [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())] == [
        ("obs/arm/grips", "tensor(bool)", ["batch", 2]),
        ("obs/arm/joints", "tensor(float)", ["batch", 3]),
        ("obs/memory", "tensor(float)", ["batch", 2]),
        ("memory", "tensor(float)", ["batch", 4]),
        ("episode_start", "tensor(bool)", ["batch"]),
        ("action", "tensor(int32)", ["batch"]),
        ("next_memory", "tensor(float)", ["batch", 4]),
    ]
    content = (tmp_path / "policy.ONNX").read_bytes()
    kernels = [policy.params[role]["head"]["kernel"] for role in ("actor", "critic")]
    assert [kernel.tobytes() in content for kernel in kernels] == [True, False]


def test_the_command_line_selects_onnx_by_the_suffix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "configure_jax", lambda: None)  # it would outlast this test
    policy = create_policy(VECTORS, CONTINUOUS)
    ppo.save("policy.safetensors", policy)
    assert cli.main(["export", "policy.safetensors", "--out", "policy.onnx"]) == 0
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": VECTORS})
    np.testing.assert_allclose(actions, policy.act(VECTORS), rtol=0, atol=TOLERANCE)


class SortingTorso(nn.Module):
    def __call__(self, obs):
        return lax.sort(obs)


def test_a_failed_export_names_the_cause_and_keeps_the_earlier_file(tmp_path, monkeypatch):
    path, policy = tmp_path / "policy.onnx", create_policy(VECTORS, DISCRETE, actor=SortingTorso())
    path.write_bytes(b"earlier model")
    with pytest.raises(ValueError, match=r"JAX's sort, at .*test_onnx\.py:\d+.*\.jaxexport"):
        ppo.export(path, policy)
    with pytest.raises(ValueError, match=r"must be deterministic.*policy\.jaxexport"):
        ppo.export(path, policy, deterministic=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    for module in ("converter", "decompositions", "dtypes", "graph", "operators"):
        monkeypatch.delitem(sys.modules, f"purejaxppo.runtime.onnx_export.{module}")
    with pytest.raises(ModuleNotFoundError, match="onnx extra: pip install onnx"):
        ppo.export(path, policy)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier model"]


def convert_function(function):
    """`function` maps float32 [batch, 4, 6] to a list of arrays."""
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 4, 6"), np.float32)
    names = [f"output_{index}" for index in range(len(jax.eval_shape(function, shape)))]
    return convert_to_onnx(function, {"x": shape}, names)


def to_indices(x):
    return (x * 4).astype(jnp.int32)  # from -3 to 3


def scan_rows(x, reverse):
    def step(total, row):
        return total * x[:, 0] + row, total - row

    return lax.scan(step, x[:, 1], x.swapaxes(0, 1), reverse=reverse)


UNARY_FUNCTIONS = (
    "abs acos asin asinh atan atanh ceil cos cosh exp exp2 expm1 floor log1p negative sign sin "
    "sinh square tan tanh"
)
PRIMITIVE_CASES = {
    "unary": lambda x: [getattr(jnp, name)(x) for name in UNARY_FUNCTIONS.split()],
    "positive": lambda x: [f(x + 2) for f in (jnp.acosh, jnp.log2, jnp.sqrt, lax.rsqrt)],
    "activations": lambda x: [
        *(f(5 * x) for f in (nn.softplus, nn.softmax, nn.log_softmax, nn.leaky_relu, nn.selu)),
        *(nn.gelu(x, approximate=False), jax.nn.mish(x), nn.hard_tanh(2 * x), nn.glu(x)),
    ],
    "arithmetic": lambda x: [
        *(x**3, (x + 2) ** -2, (x + 2) ** x, x % 0.3, jnp.round(5 * x), lax.clamp(-0.2, x, 0.4)),
        *(jnp.atan2(x, x[:, ::-1]), jnp.atan2(x, 0 * abs(x)), lax.stop_gradient(x) / x.shape[0]),
    ],
    "integers": lambda x: [
        *(to_indices(x) // 2, to_indices(x) % 3, to_indices(x) & 5, ~to_indices(x)),
        *(jnp.clip(to_indices(x), -1, 2), nn.one_hot(to_indices(x), 3), to_indices(x).sum(1)),
    ],
    "booleans": lambda x: [
        *(jnp.where(x > 0, x > 0.5, x <= -0.5), (x > 0.5).any(1), (x >= -0.8).all(2)),
        *((x > 0) ^ (x < 0.5), jnp.isfinite(1 / jnp.floor(x)), jnp.isnan(jnp.log(x))),
        jnp.pad(x > 0, [(0, 0), (1, 0), (0, 0)]),
    ],
    "reductions": lambda x: [
        *(x.prod(1), x.min((1, 2)), x.var(2), x.argmin(1), jnp.floor(x).argmax(2), x.sum()),
        *(x.cumsum(1), lax.cumsum(x, 2, reverse=True)),
    ],
    "layout": lambda x: [
        *(x[:, 1::2, ::-1], jnp.roll(x, 2, 2), jnp.tile(x, (1, 2, 3)), jnp.repeat(x, 2, 1)),
        *(jnp.stack(jnp.unstack(x, axis=1), 2), jnp.split(x, [1, 4], 2)[1], jnp.tril(x)),
        *(lax.pad(x, 7.0, [(0, 0, 0), (2, -1, 0), (0, 1, 0)]), x.reshape(-1, 6).T),
        lax.reshape(x, (x.shape[0], 24), (0, 2, 1)),
    ],
    "indexing": lambda x: [
        *(x[:, np.array([3, 0])], x[:, 1:3, np.array([5, 5, 2])], x[:, to_indices(x[0, 0, 0])]),
        *(jnp.take_along_axis(x, to_indices(x), 2), jnp.take(x[0], 2 * to_indices(x), axis=0)),
        x[jnp.arange(x.shape[0]), to_indices(x[:, 0, 0])],
        jax.vmap(lambda row: lax.dynamic_slice(row, to_indices(row[0, :2]), (2, 3)))(x),
    ],
    "products": lambda x: [
        *(jnp.einsum("bij,bkj->bki", x, x), x @ x[0, 0], jnp.einsum("bij,ik->kbj", x, x[0])),
        lax.conv_general_dilated(x, x[0].reshape(2, 4, 3), (2,), [(3, 1)], rhs_dilation=(2,)),
        nn.pooling.min_pool(x, (2,), padding="SAME"),
    ],
    "control_flow": lambda x: [
        *scan_rows(x, reverse=False),
        *scan_rows(x, reverse=True),
        *(lax.switch(to_indices(x[0, 0, i]), [jnp.sin, jnp.cos, jnp.exp], x) for i in range(4)),
        lax.fori_loop(0, 3, lambda index, total: total * x + index, x),
    ],
}


@pytest.mark.parametrize("name", PRIMITIVE_CASES)
def test_primitives_agree_with_jax(name):
    function = PRIMITIVE_CASES[name]
    x = np.random.default_rng(1).uniform(-0.95, 0.95, (3, 4, 6)).astype(np.float32)
    outputs = onnxruntime.InferenceSession(convert_function(function)).run(None, {"x": x})
    for index, pair in enumerate(zip(outputs, jax.jit(function)(x), strict=True)):
        np.testing.assert_allclose(*pair, 1e-5, 1e-5, err_msg=f"output {index}", strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: lax.while_loop(lambda x: x.sum() < 9, jnp.exp, x), "JAX's while, at"),
        (lambda x: lax.map(jnp.sin, x), "scan with a loop over the batch axis"),
        (lambda x: jnp.pad(x, 1)[:, 0].sum(1) + jnp.arange(x.shape[0] + 2), "dimension of size"),
        (lambda x: x[::2], "with a dimension of size"),
        (lambda x: lax.pad(x, 0.0, [(0, 0, 0), (0, 0, 1), (0, 0, 0)]), "interior padding"),
        (lambda x: lax.conv_transpose(x, np.ones((2, 6, 1), "f"), (2,), "SAME"), "input dilation"),
        (lambda x: x.astype(jnp.float8_e4m3fn), "with the dtype float8_e4m3fn"),
        (lambda x: abs(x.astype(jnp.complex64)), "with the dtype complex64"),
        (lambda x: jnp.bitwise_or.reduce(to_indices(x), 1), "reduce_or with the dtype int32"),
    ],
)
def test_an_operation_that_is_not_converted_is_named(function, message):
    with pytest.raises(ValueError, match=message):
        convert_function(lambda x: [function(x)])
