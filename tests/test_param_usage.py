"""A changed field of `env_params` must be one that the environment reads."""

import gymnax
import jax
import jax.numpy as jnp
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers import FlattenObservationWrapper

import purejaxppo as ppo
from purejaxppo.loop.evaluation import run_evaluation
from purejaxppo.loop.input_checks import (
    check_params_are_numbers,
    check_params_are_read,
    check_training_inputs,
)

KEY = jax.random.key(0)
CARTPOLE, DEFAULTS = gymnax.make("CartPole-v1")


@struct.dataclass
class Params:
    max_steps_in_episode: int = 5
    in_reset: float = 0.0
    in_step: float = 0.0
    in_action_space: float = 1.0
    in_observation_space: float = 1.0
    in_dead_code: float = 0.0
    unread: float = 0.1


class Reader(environment.Environment):
    default_params = Params()

    def reset_env(self, key, params):
        return {"x": jnp.ones(1) * params.in_reset}, environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        reward, _ = jax.jit(lambda p: (p.in_step * 2, p.in_dead_code * 2))(params)
        return {"x": jnp.ones(1)}, state.replace(time=state.time + 1), reward, False, {}

    def action_space(self, params):
        return spaces.Box(-1.0, params.in_action_space, (1,))

    def observation_space(self, params):
        return spaces.Dict({"x": spaces.Box(-1.0, params.in_observation_space, (1,))})


READER = Reader()


def check_config(env, env_params, **fields):
    check_params_are_read(ppo.Config(env, env_params=env_params, **fields))


@pytest.mark.parametrize("as_params", [dict, Params])
def test_only_the_unread_fields_are_named(as_params):
    changes = dict.fromkeys(vars(Params()), 7)
    with pytest.raises(ValueError, match="changes in_dead_code, unread, which Reader never reads"):
        check_config(READER, as_params(**changes))
    check_config(READER, as_params(**changes | {"in_dead_code": 0, "unread": jnp.float32(0.1)}))


def test_randomize_reads_and_overwrites_fields():
    def randomize(rng, params):
        return params.replace(total_mass=params.masscart + params.masspole)

    check_config("CartPole-v1", {"masscart": 2.0}, randomize=randomize)
    with pytest.raises(ValueError, match="changes total_mass,"):
        check_config("CartPole-v1", {"total_mass": 2.0}, randomize=randomize)


def draw_mass(rng):
    return jax.random.uniform(rng, minval=1, maxval=9)


def randomize_both_masses(rng, params):
    mass = draw_mass(rng)
    return params.replace(masscart=mass, total_mass=mass + params.masspole)


def select_params(rng, params):
    return jax.lax.cond(draw_mass(rng) > 5, lambda: params, lambda: params.replace(gravity=5.0))


def randomize_masscart(rng, params):
    return params.replace(masscart=draw_mass(rng), gravity=draw_mass(rng))


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("randomize", [randomize_both_masses, select_params])
def test_randomize_may_copy_an_unread_field_or_derive_another_from_it(randomize, transform):
    config = ppo.Config("CartPole-v1", randomize=transform(randomize))
    assert check_training_inputs(config) is jax.eval_shape(check_training_inputs, config) is None


@pytest.mark.parametrize(
    "randomize",
    [randomize_masscart, jax.jit(randomize_masscart), lambda _, x: x.replace(masscart=2.0)],
    ids=["plain", "jit", "constant"],
)
def test_an_unread_field_that_randomize_changes_is_refused(randomize, policy):
    config = CONFIG.replace(randomize=randomize)
    for start in (
        *(ppo.train, jax.jit(ppo.train), ppo.run),
        lambda key, config: ppo.sweep(key, config, {"env_params.length": [1, 2]}),
        lambda key, config: ppo.evaluate(key, policy, config),
    ):
        with pytest.raises(ValueError, match="randomize changes masscart, which CartPole-v1 never"):
            start(KEY, config)


def test_a_wrapped_environment_is_checked():
    with pytest.raises(ValueError, match="changes masscart,"):
        check_config(FlattenObservationWrapper(CARTPOLE), {"masscart": 2, "gravity": 5})


@pytest.mark.parametrize("as_params", [dict, DEFAULTS.replace])
def test_a_vmapped_field_is_checked(as_params):
    def check_field(name):
        jax.vmap(lambda x: check_config(CARTPOLE, as_params(**{name: x})))(jnp.arange(1.0, 3))

    check_field("gravity")
    with pytest.raises(ValueError, match="changes masscart,"):
        check_field("masscart")


@pytest.mark.parametrize("as_params", [dict, DEFAULTS.replace])
def test_nan_in_a_vmapped_field_is_refused(as_params):
    def train(gravity):
        return ppo.train(KEY, ppo.Config(CARTPOLE, env_params=as_params(gravity=gravity)))

    with pytest.raises(ValueError, match="sets gravity to NaN"):
        jax.vmap(jax.vmap(train))(jnp.array([[9.8, 9.8], [9.8, jnp.nan]]))


def test_a_vmapped_field_at_its_default_is_not_a_change():
    jax.vmap(lambda x: check_config(CARTPOLE, {"masscart": x}))(jnp.full(2, DEFAULTS.masscart))


def test_a_whole_traced_object_is_accepted():
    config = ppo.Config(CARTPOLE, env_params=DEFAULTS)
    assert jax.eval_shape(check_params_are_read, config) is None


def test_nan_is_refused_unless_it_is_the_default():
    env = Reader()
    env.default_params = Params(unread=jnp.nan)
    config = ppo.Config(env, env_params=Params(unread=jnp.nan, in_step=jnp.inf))
    check_params_are_numbers(config)
    check_params_are_read(config)
    with pytest.raises(ValueError, match="sets in_step to NaN"):
        check_params_are_numbers(config.replace(env_params=Params(in_step=jnp.nan)))


def advance_once(key, config):
    return ppo.advance(jax.eval_shape(ppo.init, key, config), config, 1)


@pytest.mark.parametrize("start", [ppo.train, ppo.run, ppo.sweep, advance_once])
def test_a_new_run_is_checked(start):
    for params, message in (({"masscart": 2}, "never reads"), ({"gravity": jnp.nan}, "to NaN")):
        with pytest.raises(ValueError, match=message):
            start(KEY, ppo.Config("CartPole-v1", env_params=params))


CONFIG = ppo.Config("CartPole-v1", hidden_sizes=())


@pytest.fixture(scope="module")
def policy():
    return ppo.init(KEY, CONFIG).policy


@pytest.mark.parametrize("run_episodes", [ppo.evaluate, ppo.demonstrate])
def test_an_unread_field_is_refused_for_a_fixed_policy(policy, run_episodes):
    with pytest.raises(ValueError, match="changes masscart,"):
        run_episodes(KEY, policy, CONFIG.replace(env_params={"masscart": 2.0}))


def test_a_saved_run_with_an_unread_field_is_still_evaluated(policy):
    config = CONFIG.replace(env_params={"masscart": 2.0})
    during_training = jax.jit(lambda config: ppo.evaluate(KEY, policy, config, 2))(config)
    on_the_command_line = run_evaluation(KEY, policy, config, 2, True)
    assert during_training.finished.all() and on_the_command_line.finished.all()


def test_an_episode_with_nan_observations_has_no_return(policy):
    def evaluate_gravity(gravity):
        return ppo.evaluate(KEY, policy, CONFIG.replace(env_params={"gravity": gravity}), 2).returns

    gravities = jnp.array([9.8, jnp.nan])
    with pytest.raises(ValueError, match="to NaN"):
        evaluate_gravity(jnp.nan)
    with pytest.raises(ValueError, match="to NaN"):
        jax.vmap(evaluate_gravity)(gravities)
    returns = jax.jit(jax.vmap(evaluate_gravity))(gravities)
    assert jnp.isnan(returns).tolist() == [[False, False], [True, True]]
