"""Configs on which the fused backend must agree with XLA, in the simulator and on a GPU."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnax.environments import spaces
from gymnax.wrappers import FlattenObservationWrapper
from multi_agent_toys import Relay
from simulated_gpu.targets import A100, H100, L4, use_target
from toys import Toy

import purejaxppo as ppo
from purejaxppo.kernels.target import Target
from purejaxppo.loop.training import describe_backend
from purejaxppo.support.trees import flatten_with_names

KEY = jax.random.key(0)
# Relative errors. A product of 10-bit mantissas is off by about 5e-4. Gradient steps also move a
# few samples across a clip boundary, and with relu a few activations across zero.
ROLLOUT_TOLERANCE, LEARNING_TOLERANCE = 4e-3, 5e-2
RATIO_ERROR = 2e-4  # of a probability ratio


def get_masked_observation(state, params):
    mask = jnp.stack([state.cue[0] > -0.5, True, True, state.cue[1] > 0, True])
    return {"cue": state.cue, "time": state.time, "action_mask": mask}


def get_grid_observation(state, params):
    waves = jnp.sin(np.arange(512).reshape(16, 32) * state.cue[0] + state.cue[1])
    return {"bytes": (127 * waves + 128).astype(jnp.uint8), "flags": waves > state.cue[2]}


def compute_linear_reward(state, action, params):
    return params.gain * state.cue[0] * jnp.sum(action)


def add_value_penalty(outputs, batch, config):
    """A per-sample loss that couples both networks and reads the observation."""
    loss, extras = ppo.ppo_loss(outputs, batch, config)
    penalty = jnp.mean(
        jnp.square(outputs.value * outputs.distribution.mean[:, 0] - batch.obs[:, 1])
    )
    return loss + 0.3 * penalty, extras | {"penalty": penalty}


def add_transition_penalty(outputs, batch, config):
    loss, extras = ppo.ppo_loss(outputs, batch, config)
    target = jnp.where(batch.truncated, batch.reward, batch.next_obs[:, 0])
    penalty = jnp.mean(jnp.square(outputs.distribution.mode()[:, 0] - target))
    return loss + 0.3 * penalty, extras | {"penalty": penalty}


def randomize_gain(rng, params):
    return params.replace(gain=jax.random.uniform(rng, minval=0.5, maxval=2.0))


def compute_reward_in_loop(state, action, params):
    return jax.lax.while_loop(lambda x: x < 1, lambda x: x + 0.4, state.cue[0]) * action


@dataclasses.dataclass(frozen=True)
class Case:
    config: ppo.Config
    target: Target = H100
    backend: str = "fused"


def create_config(env, num_envs, num_steps, num_minibatches, **fields):
    sizes = dict(num_envs=num_envs, num_steps=num_steps, num_minibatches=num_minibatches)
    return ppo.Config(env, **{"num_epochs": 2} | sizes | fields)


def describe_xla_environment(cause):
    return f"xla environment ({cause}), fused policy, fused epochs"


BOX = spaces.Box(-2.0, 1.0, (2,))
CASES = {
    "default": Case(ppo.Config("CartPole-v1")),
    "CartPole": Case(ppo.preset("CartPole-v1"), L4),
    "Acrobot": Case(ppo.preset("Acrobot-v1", num_epochs=1, env_params={"torque_noise_max": 0.3})),
    "MountainCar": Case(ppo.preset("MountainCar-v0", num_epochs=1), A100),
    "Pendulum": Case(ppo.preset("Pendulum-v1", num_epochs=2)),
    "MountainCarContinuous": Case(ppo.preset("MountainCarContinuous-v0", num_epochs=1), A100),
    "masks and penalty": Case(
        create_config(
            Toy(ppo.MultiDiscrete([2, 3]), get_masked_observation, compute_linear_reward),
            *(5, 13, 5),
            activation="elu",
            actor_inputs=("cue",),
            clip_eps=None,
            kl_coef=3.0,
            kl_target=1e-5,
            vf_clip=0.02,
            ent_coef=0.1,
            learning_rate=3e-3,
            schedules={"ent_coef": lambda progress: 3 - progress},
            log_info={"truncated": "sum"},
        )
    ),
    "agents that finish early": Case(
        create_config(ppo.MultiAgent(Relay()), 6, 8, 2),
        backend=describe_xla_environment("the rollout has several agents or a pool of opponents"),
    ),
    "spread with kl_stop": Case(
        create_config(
            Toy(BOX),
            *(37, 31, 1),
            num_epochs=19,
            activation="gelu",
            squash_actions=True,
            kl_stop=1e-3,
            learning_rate=1e-3,
            critic_learning_rate=3e-4,
            loss=add_value_penalty,
        ),
        L4,
    ),
    "three layers with kl_stop": Case(
        create_config(
            FlattenObservationWrapper(
                Toy(BOX, observations=spaces.Box(-1, 1, (3,)), pay=compute_linear_reward)
            ),
            *(9, 21, 3),
            num_epochs=4,
            hidden_sizes=(48, 64, 20),
            activation="swish",
            kl_stop=1e-3,
            learning_rate=2e-3,
            max_grad_norm=None,
            normalize_advantage=False,
            randomize=randomize_gain,
        )
    ),
    "beta with next_obs": Case(
        create_config(
            Toy(BOX),
            *(9, 14, 2),
            distribution="beta",
            kl_coef=1.0,
            ent_coef=0.1,
            learning_rate=3e-3,
            loss=add_transition_penalty,
        )
    ),
    "wide inputs on an XLA rollout": Case(
        create_config(
            Toy(
                spaces.Discrete(11),
                lambda state, _: jnp.sin(np.arange(1, 15)[:, None] * state.cue),
                compute_reward_in_loop,
            ),
            *(65, 9, 1),
            hidden_sizes=(64,),
        ),
        backend=describe_xla_environment(
            "the environment's step does not fuse: it uses the primitive while"
        ),
    ),
    "128 units": Case(
        create_config(
            "Pendulum-v1",
            7,
            20,
            2,
            hidden_sizes=(128, 100),
            kl_stop=1e-3,
            num_epochs=9,
            learning_rate=1e-3,
        ),
        A100,
        describe_xla_environment("hidden_sizes=(128, 100) is not 1 to 3 layers of up to 64 units"),
    ),
    "shared trunk on 1,024 bytes and flags": Case(
        create_config(
            Toy(spaces.Discrete(17), get_grid_observation, compute_linear_reward),
            *(5, 13, 1),
            critic="shared",
            hidden_sizes=(72,),
            activation="gelu",
            ent_coef=0.1,
        ),
        backend=describe_xla_environment("the trunk is shared"),
    ),
    "own inputs and optimizer on two devices": Case(
        create_config(
            Toy(ppo.MultiDiscrete([2, 3]), get_masked_observation, compute_linear_reward),
            *(6, 13, 1),
            actor_inputs=("cue",),
            hidden_sizes=(20, 33, 8),
            activation="swish",
            optimizer=optax.sgd,
            learning_rate=0.1,
            num_devices=2,
        )
    ),
    "Breakout": Case(
        create_config("Breakout-MinAtar", 9, 10, 2, activation="relu", num_epochs=1),
        backend=describe_xla_environment("400 network inputs exceed the kernels' limit of 64"),
    ),
    "masks in a fused policy": Case(
        create_config(
            Toy(ppo.MultiDiscrete([2, 3]), get_masked_observation, compute_linear_reward),
            *(70, 3, 1),
            actor_inputs=("cue",),
            hidden_sizes=(65, 17, 40),
        ),
        A100,
        describe_xla_environment(
            "hidden_sizes=(65, 17, 40) is not 1 to 3 layers of up to 64 units"
        ),
    ),
    "two devices": Case(
        create_config(
            "CartPole-v1", 8, 16, 1, num_devices=2, hidden_sizes=(16,), grad_norm_scope="global"
        )
    ),
}


@jax.jit
def create_state(key, config):
    """A first state whose biases are not zero."""
    state = ppo.init(key, config)
    leaves, structure = jax.tree.flatten(state.policy.params)
    leaves = [
        x + 0.1 * jnp.sin(index + np.arange(x.size)) if x.ndim == 1 else x
        for index, x in enumerate(leaves)
    ]
    return state.replace(policy=state.policy.replace(params=jax.tree.unflatten(structure, leaves)))


@functools.partial(jax.jit, static_argnums=2)
def run_update(state, config, backend):
    with jax.default_matmul_precision("highest" if backend == "xla" else None):
        return ppo.advance(state, config.replace(backend=backend), 1)


def find_errors(state, actual, expected):
    """The arrays in which two results of one update from `state` differ, with relative errors."""

    def collect_arrays(result):
        change = jax.tree.map(np.subtract, result.policy.params, state.policy.params)
        metrics = result.metrics.columns()
        # Both are near 0, so they are compared on the scale of what they are computed from.
        metrics |= {name: 1 + metrics[name] for name in ("policy_loss", "explained_variance")}
        metrics["clip_fraction"] = 0.1 + metrics["clip_fraction"]
        learnt = {"change": change, "optimizer": result.state.optimizer_state, "metrics": metrics}
        rest = result.state.replace(optimizer_state=None, policy=result.policy.replace(params=None))
        return flatten_with_names({"learnt": learnt, "state": rest})

    actual, expected, errors = collect_arrays(actual), collect_arrays(expected), {}
    assert actual.keys() == expected.keys()
    for name in expected:
        values, reference = np.float64(actual[name]), np.float64(expected[name])
        if not np.array_equal(values, reference, equal_nan=True):
            error = np.linalg.norm(values - reference) / (np.linalg.norm(reference) + 1e-300)
            is_learnt = name.startswith("learnt") and np.asarray(expected[name]).dtype.kind == "f"
            if not error < (LEARNING_TOLERANCE if is_learnt else ROLLOUT_TOLERANCE):
                errors[name] = float(error)
    return errors


def is_clipping_stable(state, config):
    """Whether XLA's own result survives a shift of the clip boundary by the kernels' rounding.

    A sample's gradient jumps to 0 at that boundary, so one that is on it has no right value.
    """
    if config.clip_eps is None:
        return True
    expected, *shifted = (
        run_update(state, config.replace(clip_eps=config.clip_eps + shift), "xla")
        for shift in (0, -RATIO_ERROR, RATIO_ERROR)
    )
    return not any(find_errors(state, result, expected) for result in shifted)


def compare_backends(config):
    """Compare on the first seed whose reference is stable, which the kernels cannot influence."""
    states = (create_state(jax.random.key(seed), config) for seed in range(8))
    state = next(state for state in states if is_clipping_stable(state, config))
    actual, expected = (run_update(state, config, backend) for backend in ("fused", "xla"))
    return find_errors(state, actual, expected), actual


def check_case(name, mode, target=None):
    case = CASES[name]
    if mode == "gpu" and case.config.num_devices > jax.device_count("gpu"):
        pytest.skip(f"needs {case.config.num_devices} GPUs")
    with use_target(target or case.target, mode):
        assert describe_backend(case.config.replace(backend="fused")) == case.backend
        errors, result = compare_backends(case.config)
    assert errors == {}
    assert not result.diverged
    if case.config.kl_stop is not None:
        steps = case.config.num_epochs * case.config.num_minibatches
        assert 1 < result.metrics.extras["gradient_steps"][0] < steps


@dataclasses.dataclass(eq=False)
class Scaled(Toy):
    """`gain` [4] multiplies each observed value and the reward."""

    show: object = lambda state, params: state.cue * params.gain[:3]
    pay: object = lambda state, action, params: params.gain[3] * (state.cue[0] + action)

    @property
    def default_params(self):
        return super().default_params.replace(gain=np.ones(4, np.float32))


SCALED_CONFIG = create_config(
    Scaled(),
    *(16, 8, 1),
    num_epochs=1,
    activation="relu",
    normalize_obs=False,
    normalize_reward=False,
    normalize_advantage=False,
    max_grad_norm=None,
)
SCALES = [
    (1e6, 1e6, 1e6, 1),
    (1e-6, 1e-6, 1e-6, 1),
    (1, 1, 1, 1e6),
    (1e-6,) * 4,
    (1e6,) * 4,
    (1e6, 1, 1e-6, 1),
]


def find_gradient_errors(scales, **changes):
    """Compare one step's gradients, read from Adam's first moment, input by input."""
    config = SCALED_CONFIG.replace(env_params={"gain": np.float32(scales)}, **changes)
    state, gradients = ppo.init(KEY, config), []
    # Logits of 1e4 would leave no gradient but that of rounding errors.
    state.policy.params["actor"]["head"]["kernel"] /= max(*scales[:3], 1)
    for backend in ("fused", "xla"):
        adam = run_update(state, config, backend).state.optimizer_state
        arrays = flatten_with_names({role: adam[role].mu for role in adam})
        for name in [name for name in arrays if name.endswith("dense_0/kernel")]:
            arrays |= {f"{name}/{index}": row for index, row in enumerate(arrays[name])}
        gradients.append({name: np.float64(x) for name, x in arrays.items()})
    actual, expected = gradients
    assert all(np.isfinite(x).all() for x in expected.values())
    errors = {
        name: np.linalg.norm(actual[name] - x) - LEARNING_TOLERANCE * np.linalg.norm(x)
        for name, x in expected.items()
    }
    return [name for name, excess in errors.items() if not excess <= 0]


def check_scales(mode):
    with use_target(H100, mode):
        for sizes in ((64, 64), (65,)):  # for both kinds of epochs
            errors = {scales: find_gradient_errors(scales, hidden_sizes=sizes) for scales in SCALES}
            assert errors == {scales: [] for scales in SCALES}


def check_divergence(mode):
    with use_target(H100, mode):
        finite = SCALED_CONFIG.replace(env_params={"gain": np.ones(4, np.float32)})
        state = ppo.init(KEY, finite)
        for scales in ((1, 1, 1, np.nan), (np.inf, 1, 1, 1)):
            config = finite.replace(env_params={"gain": np.float32(scales)})
            actual, expected = (run_update(state, config, backend) for backend in ("fused", "xla"))
            assert actual.diverged
            assert actual.state.divergence.describe() == expected.state.divergence.describe()
            jax.tree.map(np.testing.assert_array_equal, actual.policy.params, state.policy.params)


def check_vmap(mode, num_envs, **fields):
    """Seeds on one axis, and a learning rate and a parameter of the environment on another."""
    config = create_config("CartPole-v1", num_envs, 16, 1, **fields)
    states = jax.vmap(create_state, (0, None))(jax.random.split(KEY, 2), config)

    def run_grid(backend):
        def run_setting(rate, length):
            setting = config.replace(learning_rate=rate, env_params={"length": length})
            return jax.vmap(lambda state: run_update(state, setting, backend))(states)

        return jax.vmap(run_setting)(np.float32([1e-4, 1e-3, 3e-3]), np.float32([0.3, 0.5, 0.9]))

    with use_target(H100, mode):
        actual, expected = run_grid("fused"), run_grid("xla")
    for setting, seed in np.ndindex(3, 2):
        assert find_errors(states[seed], actual[setting, seed], expected[setting, seed]) == {}


def check_resuming(mode, directory):
    """Two updates on each backend in turn equal four on XLA."""
    config = create_config("CartPole-v1", 4, 16, 1, total_timesteps=4 * 64)
    stop = {"callbacks": lambda result: True, "callback_every": 2}
    with use_target(H100, mode):
        expected = ppo.run(KEY, config.replace(backend="xla"))
        for first, second in (("fused", "xla"), ("xla", "fused")):
            stopped = ppo.run(
                KEY, config.replace(backend=first), directory=directory / first, **stop
            )
            assert stopped.state.update == 2
            actual = ppo.run(KEY, config.replace(backend=second), directory=directory / first)
            assert find_errors(ppo.init(KEY, config), actual, expected) == {}
