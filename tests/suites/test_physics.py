"""Brax and Playground: broken physics, wrappers, privileged inputs and randomisers."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("mujoco_playground")

import brax.envs
import mujoco
from brax.envs.wrappers import training
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground import MjxEnv, registry, wrapper

import purejaxppo as ppo
from purejaxppo import envs
from purejaxppo.envs.physics import DomainRandomizer
from purejaxppo.envs.task import Task
from purejaxppo.loop.input_checks import check_training_inputs
from purejaxppo.support.trees import Struct

KEY = jax.random.key(0)
CARTPOLE = "playground/CartpoleBalance"


class Body(Struct):
    qd: jax.Array


class Toy(brax.envs.Env):
    """Gives a reward of 1 for each step. A fault, if it has one, occurs in 1/4 of episodes."""

    observation_size, action_size, backend = None, 1, "none"

    def __init__(self, fault=None):
        self.fault = fault

    def reset(self, rng):
        noise = jax.random.uniform(rng, (1,))
        body = Body(jnp.where((noise < 0.25) & (self.fault == "start"), jnp.nan, 0.0))
        obs = {"state": body.qd, "privileged_state": noise}
        return brax.envs.State(body, obs, 0.0, 0.0, {"time": 0}, {"noise": noise})

    def step(self, state, action):
        state.metrics["time"] += 0.5  # mutated, and no longer an integer
        is_faulty = (state.info["noise"] < 0.25) & (state.metrics["time"] == 1)
        qd = state.pipeline_state.qd + 1
        qd = jnp.where(is_faulty, {"nan": jnp.nan, "huge": 1e9}.get(self.fault, qd), qd)
        reward = jnp.where(is_faulty[0] & (self.fault == "reward"), jnp.inf, 1.0)
        obs, done = state.obs | {"state": qd}, jnp.isnan(qd[0]).astype(float)
        return state.replace(pipeline_state=Body(qd), obs=obs, reward=reward, done=done)


def take_steps(env, count, **options):
    task = Task(env, **options)
    episode, steps = task.start(KEY), []
    for _ in range(count):
        steps.append(task.step(KEY, episode, task.action_spec.create_placeholder()))
        episode = episode.replace(obs=steps[-1].obs, state=steps[-1].state)
    return steps


@pytest.mark.parametrize("fault", ["nan", "huge", "reward", "start"])
def test_broken_physics_truncates_at_the_last_valid_observation(fault):
    task = Task(Toy(fault), log_info={"time": "final"})
    keys = jax.random.split(KEY, 64)

    @jax.jit
    @jax.vmap
    def take_step(key):
        episode = task.start(key)
        if fault != "start":
            step = task.step(key, episode, jnp.zeros(1))
            episode = episode.replace(obs=step.obs, state=step.state)
        return episode.obs, task.step(key, episode, jnp.zeros(1))

    before, step = take_step(keys)
    is_faulty = np.asarray(before["privileged_state"][:, 0] < 0.25)
    assert 0 < is_faulty.sum() < 64
    np.testing.assert_array_equal(step.truncated, is_faulty)
    np.testing.assert_array_equal(step.info["broken_physics"], is_faulty)
    np.testing.assert_array_equal(step.reward, ~is_faulty)
    np.testing.assert_array_equal(step.obs["state"] - before["state"], ~is_faulty[:, None])
    assert not step.terminated.any()


def test_a_run_counts_broken_physics_and_hides_privileged_inputs_from_the_actor():
    config = ppo.Config(
        env=Toy("nan"), env_params={"max_steps_in_episode": 4}, total_timesteps=4096
    )
    result = ppo.train(KEY, config)
    fraction = result.metrics.extras["broken_physics"]
    assert not result.diverged
    np.testing.assert_allclose(fraction, 0.25, atol=0.1)
    np.testing.assert_allclose(
        result.metrics.episode_return, fraction + 4 * (1 - fraction), rtol=1e-5
    )

    actor_obs = {"state": jnp.ones((2, 1))}
    full_obs = actor_obs | {"privileged_state": jnp.array([[0.1], [0.9]])}
    np.testing.assert_array_equal(result.policy.act(actor_obs), result.policy.act(full_obs))
    assert np.ptp(result.policy.value(full_obs)) > 0


def test_training_wrappers_are_removed_and_their_length_and_repeat_kept():
    toy = Toy()
    wrapped = training.wrap(toy, episode_length=6, action_repeat=2)
    assert envs.resolve(wrapped).env is toy
    steps = take_steps(wrapped, 3, log_info={"time": "final"})
    assert [(s.reward, s.info["time"], s.truncated) for s in steps] == [
        (2, 1, False),
        (2, 2, False),
        (2, 3, True),
    ]


def test_a_users_wrapper_is_kept_unless_it_wraps_a_training_wrapper():
    class Doubled(brax.envs.Wrapper):
        def step(self, state, action):
            state = self.env.step(state, action)
            return state.replace(reward=2 * state.reward)

    assert take_steps(training.wrap(Doubled(Toy())), 1)[0].reward == 2
    with pytest.raises(TypeError, match="Doubled is built on AutoResetWrapper"):
        envs.resolve(Doubled(training.wrap(Toy())))


def test_playground_objects_are_unwrapped_or_refused_with_a_remedy():
    env = registry.load("CartpoleBalance", config_overrides={"impl": "jax", "episode_length": 7})
    assert Task(env).params.max_steps_in_episode == 7
    for wrapped in (wrapper.wrap_for_brax_training(env), training.wrap(env)):
        assert envs.resolve(wrapped).env is env
        assert envs.resolve(wrapped).model_attribute == "_mjx_model"
    with pytest.raises(TypeError, match="DomainRandomizer"):
        envs.resolve(wrapper.wrap_for_brax_training(env, randomization_fn=lambda m: (m, None)))
    with pytest.raises(ValueError, match="'impl': 'jax'"):
        envs.resolve(registry.load("CartpoleBalance", config_overrides={"impl": "warp"}))


def randomize_masses(model, keys):
    factors = jax.vmap(lambda key: jax.random.uniform(key, minval=1, maxval=9))(keys)
    in_axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": factors[:, None] * model.body_mass}), in_axes


def test_a_randomiser_gives_each_episode_its_own_physics():
    task = Task(CARTPOLE, randomize=DomainRandomizer(CARTPOLE, randomize_masses))
    masses = task.env.get_model().body_mass

    @jax.jit
    @jax.vmap
    def push(key):
        episode = task.start(key)
        step = task.step(key, episode, jnp.ones(1))
        return episode.params.model["body_mass"][1] / masses[1], (step.obs - episode.obs)[3]

    factors, speed_gains = push(jax.random.split(KEY, 8))
    assert len(np.unique(factors)) == 8
    # A force of 10 N for 0.01 s on a cart of about 1 kg times the factor.
    np.testing.assert_allclose(speed_gains * factors, 0.097, rtol=0.05)
    assert task.env.get_model().body_mass is masses


class Quadruped(MjxEnv):
    """Has the joints that Go1's randomiser expects, and needs no download."""

    reset = step = xml_path = action_size = mj_model = None
    mjx_model = property(lambda self: self._mjx_model)

    def __init__(self):
        super().__init__(config_dict.create(ctrl_dt=0.02, sim_dt=0.02))
        legs = "<body><joint/><geom size='1'/></body>" * 12
        body = f"<body><freejoint/><geom size='1'/>{legs}</body>"
        xml = f"<mujoco><worldbody>{body}</worldbody></mujoco>"
        self._mjx_model = mjx.put_model(mujoco.MjModel.from_xml_string(xml), impl="jax")


def test_a_tasks_own_randomiser_is_found_by_its_name(monkeypatch):
    env, name = Quadruped(), "Go1JoystickFlatTerrain"
    monkeypatch.setattr(registry, "load", lambda *_, **__: env)
    randomize = DomainRandomizer(f"playground/{name}")
    sampled = jax.jit(randomize)(KEY, Task(f"playground/{name}").params).model
    assert {"geom_friction", "body_mass", "qpos0", "dof_armature"} <= sampled.keys()
    assert sampled["body_mass"].shape == env.mjx_model.body_mass.shape
    assert 0.4 < sampled["geom_friction"][0, 0] < 1
    assert randomize == DomainRandomizer(f"playground/{name}"), "or it would compile again"
    assert randomize.is_from_suite and not DomainRandomizer(env, randomize_masses).is_from_suite


def test_bad_randomisers_and_model_changes_are_named():
    with pytest.raises(ValueError, match="no randomiser of its own"):
        DomainRandomizer(CARTPOLE)
    with pytest.raises(TypeError, match="for Brax and Playground"):
        DomainRandomizer("CartPole-v1")
    for name, value, message in [
        ("opt.gravty", jnp.zeros(3), r"did you mean 'opt\.gravity'"),
        ("opt.gravity", 1.0, r"has shape \(3,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            Task(CARTPOLE, {"model": {name: value}}).start(KEY)


def test_a_brax_model_can_be_changed():
    gravity = jnp.array([0.0, 0.0, -1.0])
    np.testing.assert_array_equal(
        envs.resolve("brax/inverted_pendulum").get_model({"gravity": gravity}).gravity, gravity
    )
    model = envs.resolve("brax/inverted_pendulum").get_model({"dof.limit.1": jnp.array([2, 3])})
    assert model.dof.limit[1].tolist() == [2, 3]


PENDULUM = "brax/inverted_pendulum"


def scale_array(name):
    """Return a randomiser of the suites' form, which multiplies one array of the model."""

    def randomize(model, keys):
        factors = jax.vmap(lambda key: jax.random.uniform(key, minval=1, maxval=100))(keys)
        values = jax.vmap(lambda factor: factor * operator.attrgetter(name)(model))(factors)
        in_axes = jax.tree.map(lambda _: None, model).tree_replace({name: 0})
        return model.tree_replace({name: values}), in_axes

    return randomize


def check_randomizer(name, function):
    check_training_inputs(ppo.Config(name, randomize=DomainRandomizer(name, function)))


def test_a_randomiser_of_an_array_that_the_simulator_does_not_read_is_refused():
    with pytest.raises(ValueError, match=rf"changes model/body_mass, which {PENDULUM} never reads"):
        check_randomizer(PENDULUM, scale_array("body_mass"))
    check_randomizer(PENDULUM, scale_array("link.inertia.mass"))
    check_randomizer(CARTPOLE, scale_array("body_mass"))


def test_a_randomisers_unbatched_change_takes_effect_and_a_static_one_is_refused():
    def sample_model(changes):
        def randomize(model, keys):
            models, in_axes = scale_array("link.inertia.mass")(model, keys)
            return models.tree_replace(changes), in_axes

        return DomainRandomizer(PENDULUM, randomize)(KEY, Task(PENDULUM).params).model

    sampled = sample_model({"gravity": jnp.array([0.0, 0.0, -1.0])})
    assert sampled.keys() == {"gravity", "link.inertia.mass"}
    assert sampled["gravity"].tolist() == [0, 0, -1]
    with pytest.raises(ValueError, match="changes a static field"):
        sample_model({"solver_iterations": 1})


def test_swimmer_is_listed_only_if_it_runs():
    if "brax/swimmer" in envs.list_installed_names():
        jax.eval_shape(lambda: take_steps("brax/swimmer", 1))
    else:
        with pytest.raises(ValueError, match=r"brax 0\.14\.2 calls jnp\.clip"):
            ppo.Config(env="brax/swimmer")
