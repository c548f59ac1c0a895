"""What counts as the same environment, module, hook or schedule when a run resumes."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runs import CONFIG, count_updates, read_files, start_python, stop_after
from sweep_problem import Wage
from toys import create_toy_config

import purejaxppo as ppo
from purejaxppo.runtime import identity
from purejaxppo.runtime.fingerprints import get_name
from purejaxppo.runtime.identity import Identity, compare_identities, identify_runs
from purejaxppo.runtime.programs import find_changed_constant, trace_program

KEY = jax.random.key(3)
PRELUDE = """
import dataclasses, functools, logging, types
import flax.linen as nn, gymnax, jax, jax.numpy as jnp, numpy as np, optax
import purejaxppo as ppo
from flax import nnx, struct
from gymnax.environments import spaces
from sweep_problem import Wage
from toys import Toy, create_toy_config, trace_init

def create_config(reward):
    return create_toy_config(Toy(pay=lambda state, action, params: reward(state.cue[0] * action)))
"""
ENV_WITH_OPTIONS = """
class Env(Wage):
    def step_env(self, key, state, action, params):
        obs, state, reward, done, info = super().step_env(key, state, action, params)
        return obs, state, reward + self._options['bonus'], done, info
env = Env()
env._options = ?
config = create_toy_config(env)
"""
LINEN_MODULE = """
class Net(nn.Module):
    @nn.compact
    def __call__(self, x): return ?
config = create_toy_config(Toy(), critic=Net())
"""
REWARD_MODEL = """
@struct.dataclass
class Model:
    scale: float
    def init(self, rng, sample): return jnp.zeros(())
    def update(self, state, transitions, rng): return state, transitions.reward * self.scale, {}
?
config = create_toy_config(Toy(), reward_model=model)
"""
LOSS = """
def loss(outputs, batch, config):
    value, extras = ppo.ppo_loss(outputs, batch, config)
    return value + ?, extras
config = create_toy_config(Toy(), loss=loss, kl_target=0.01)
"""

# Each is a script that defines `config`, and two texts to substitute for its "?".
CHANGED = {
    "private attribute": (ENV_WITH_OPTIONS, "{'bonus': 1.0}", "{'bonus': 2.0}"),
    "function in a module": (
        "m = types.ModuleType('m')\nm.f = lambda x: x ? 2\n"
        "config = create_config(lambda x: m.f(x))",
        "+",
        "*",
    ),
    "action space": ("config = create_toy_config(Toy(spaces.Box(-1, ?, (1,))))", "1", "2"),
    "image layout": (
        "env = Toy(show=lambda s, p: jnp.ones((8, 8, 8)))\nenv.channels_first = ?\n"
        "config = create_toy_config(env, actor='cnn')",
        "True",
        "False",
    ),
    "reference policy": (
        LINEN_MODULE.replace("critic", "actor")
        + "policy = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), trace_init(config).policy)\n"
        "config = create_toy_config(Toy(), reference_policy=policy, reference_kl_coef=0.1)",
        "x * 2",
        "x * 3",
    ),
    "library environment": (
        "config = create_toy_config(gymnax.make('DeepSea-bsuite', size=?)[0])",
        "4",
        "5",
    ),
    "randomize": (
        "config = create_toy_config(Toy(), randomize=lambda k, p: p.replace(gain=?))",
        "2.",
        "3.",
    ),
    "schedule": (
        "config = create_toy_config(Toy(), schedules={'gamma': optax.linear_schedule(1.0, ?, 1)})",
        "0.1",
        "0.2",
    ),
    "optimizer": (
        "optimizer = functools.partial(optax.adamw, weight_decay=?)\n"
        "config = create_toy_config(Toy(), optimizer=optimizer)",
        "1e-9",
        "2e-9",
    ),
    "module body": (LINEN_MODULE, "nn.relu(nn.Dense(3)(x))", "nn.tanh(nn.Dense(3)(x))"),
    "initializer": (
        LINEN_MODULE,
        "nn.Dense(3)(x)",
        "nn.Dense(3, bias_init=nn.initializers.ones)(x)",
    ),
    "cell": (
        "cell = lambda rngs: nnx.GRUCell(8, 4, gate_fn=nn.?, rngs=rngs)\n"
        "config = create_toy_config(Toy(), memory=cell)",
        "sigmoid",
        "hard_sigmoid",
    ),
    "loss": (LOSS, "outputs.value.mean()", "jax.lax.stop_gradient(outputs.value.mean())"),
    "leaf of a reward model": (REWARD_MODEL, "model = Model(1.0)", "model = Model(2.0)"),
    "method of a reward model": (
        REWARD_MODEL,
        "model = Model(1.0)",
        "model = Model(1.0)\nModel.update = lambda self, s, t, rng: (s, -t.reward, {})",
    ),
}
UNCHANGED = {
    "unread option": (ENV_WITH_OPTIONS, "{'bonus': 1, 'log': 'a'}", "{'bonus': 1, 'log': 'b'}"),
    "comments and names": (
        "?\nconfig = create_toy_config(Toy(), schedules={'gamma': f})",
        "f = lambda x: 1 - x",
        "def renamed(progress):\n 'Doc.'\n return 1 - progress  # linear\nf = jax.jit(renamed)",
    ),
    "integer for a float": (
        "env = Toy(pay=lambda s, a, p: p.gain * s.cue[0])\n"
        "config = create_toy_config(env, env_params={'gain': ?})",
        "10",
        "jnp.float32(10)",
    ),
    "devices and split": (
        "config = create_toy_config(Toy(), schedules={'gamma': abs}, ?)",
        "",
        "num_devices=2, split='networks'",
    ),
    "resumable fields": (
        LOSS.replace("?", "1 / config.num_updates") + "config = config.replace(?)",
        "",
        "total_timesteps=960, num_devices=2, backend='xla'",
    ),
}


def identify_script(script, text):
    names = {"__name__": "__main__"}
    exec(PRELUDE + script.replace("?", text), names)
    notes = identify_runs(KEY, [names["config"]])[0].to_notes()
    return Identity.from_notes(json.loads(json.dumps(notes)))


@functools.cache
def identify_case(case):
    script, before, after = (CHANGED | UNCHANGED)[case]
    return identify_script(script, before), identify_script(script, after)


@pytest.mark.parametrize("case", CHANGED)
def test_a_change_is_detected(case):
    assert compare_identities(*identify_case(case)).changes


@pytest.mark.parametrize("case", UNCHANGED)
def test_an_edit_without_effect_is_no_change(case):
    assert compare_identities(*identify_case(case)) == ([], [])


OTHER_PROCESS = """
import json, jax
jax.config.update("jax_default_matmul_precision", "bfloat16")
from test_identity import CHANGED, identify_script
print(json.dumps({case: identify_script(*texts[:2]).to_notes() for case, texts in CHANGED.items()}))
"""


def test_another_process_with_other_devices_and_precision_finds_no_change(tmp_path):
    with start_python(OTHER_PROCESS, cache=tmp_path) as other:
        notes = json.load(other.stdout)
    for case in CHANGED:
        saved = Identity.from_notes(notes[case])
        assert compare_identities(saved, identify_case(case)[0]) == ([], []), case


def test_after_an_upgrade_only_constants_and_attributes_are_compared():
    def compare(case, **fields):
        saved, given = identify_case(case)
        return compare_identities(dataclasses.replace(saved, versions="older", **fields), given)

    assert compare("function in a module") == ([], ["env"])
    assert "a constant was 2.0 and is now 3.0" in compare("randomize").changes[0]
    assert compare("private attribute", programs={}).changes == [
        "env._options.bonus was 1 and is now 2"
    ]


def has_same_program(first, second):
    saved, given = (trace_program(function, jnp.zeros(3)) for function in (first, second))
    return saved["structure"] == given["structure"] and not find_changed_constant(saved, given)


def write_ref(x, value):
    ref = jax.new_ref(x)
    jax.jit(lambda ref: ref.set(x + value))(ref)
    return ref[...]


def print_and_add(x):
    jax.debug.print("{}", x * 7.5)
    return x + 1


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (lambda x: x - x * x, lambda x: x * x - x, False),
        (lambda x: x[:2], lambda x: x[1:], False),
        (lambda x: x * 2 + 3, lambda x: x * 3 + 2, False),
        (lambda x: x + np.inf, lambda x: x - np.float32(0), False),
        (lambda x: x + np.array([1e9, 1, 1]), lambda x: x + np.array([1e9, 1, 1.01]), False),
        (lambda x: x.astype(int) + 2**24, lambda x: x.astype(int) + (2**24 + 1), False),
        (lambda x: x.astype(int) + 0.0, lambda x: x + 0.0, False),
        (lambda x: write_ref(x, 1), lambda x: write_ref(x, 2), False),
        (lambda x: jax.lax.map(jnp.sin, x), lambda x: jax.lax.map(jnp.cos, x), False),
        (
            lambda x: jax.lax.fori_loop(0, 3, lambda _, y: y * y, x),
            lambda x: jax.lax.fori_loop(0, 4, lambda _, y: y * y, x),
            False,
        ),
        (lambda x: x + 1, print_and_add, True),
        (lambda x: x + 1, jax.checkpoint(lambda x: x + 1), True),
        (lambda x: x @ x, lambda x: jnp.matmul(x, x, precision="highest"), True),
    ],
)
def test_programs_compare_by_what_they_compute(first, second, expected):
    assert has_same_program(first, second) == expected


@pytest.mark.parametrize("size", [1, 5, 64, 65, 100_000])
@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_constants_may_round_differently_but_not_change(size, scale):
    generator = np.random.default_rng(size)
    table = (scale * generator.uniform(0.5, 2, size)).astype(np.float32)
    rounded = table + generator.integers(-2, 3, size).astype(np.float32) * np.spacing(table)
    edited = table.copy()
    edited[size // 2] *= 1.5

    def add(constant):
        return lambda x: x[0] + constant

    assert has_same_program(add(table), add(rounded))
    assert not has_same_program(add(table), add(edited))


@pytest.mark.parametrize("jit", [False, True])
def test_a_mutated_environment_is_refused_and_then_trains_its_new_behaviour(tmp_path, jit):
    class Env(Wage):
        def step_env(self, key, state, action, params):
            return super().step_env(key, state, action, params.replace(reward=get_reward()))

    env = Env()
    env._options = {"reward": 1.0}
    get_reward = (jax.jit if jit else lambda f: f)(lambda: env._options["reward"])
    config = create_toy_config(env)
    assert ppo.run(KEY, config, directory=tmp_path / "a").metrics.episode_return[-1] == 6
    before = read_files(tmp_path / "a")
    env._options["reward"] = 2.0
    with pytest.raises(ValueError, match=r"env\._options\.reward was 1 and is now 2"):
        ppo.run(KEY, config, directory=tmp_path / "a")
    assert read_files(tmp_path / "a") == before
    if jit:
        assert ppo.run(KEY, config, directory=tmp_path / "b").metrics.episode_return[-1] == 12


def test_a_run_resumes_under_another_backend_and_version(tmp_path, monkeypatch):
    ppo.run(KEY, CONFIG.replace(backend="xla"), directory=tmp_path, **stop_after(2))
    monkeypatch.setattr(identity, "get_versions", lambda: "newer")
    assert count_updates(ppo.run(KEY, CONFIG, directory=tmp_path)) == 12


def test_a_partial_is_saved_by_name():
    assert get_name(functools.partial(max, 1)) == "partial"
