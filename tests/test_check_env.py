import gymnax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import GymnaxWrapper
from probes import PROBE, UNREACHABLE_STEP, ContinuousProbe, CounterEnv, Probe

import purejaxppo as ppo


def list_problems(env, env_params=None):
    with pytest.raises(ValueError, match="has problems") as raised:
        ppo.check_env(env, env_params)
    return str(raised.value).split("\n- ")[1:]


def assert_problems(found, *texts):
    assert len(found) == len(texts), found
    for text in texts:
        assert any(text in problem for problem in found), (text, found)


class Masked(Probe):
    def get_obs(self, state, params):
        return {"action_mask": jnp.array([False, True])}

    def compute_action_reward(self, action, state, params):
        return jnp.where(action == 0, jnp.nan, 0.0)

    def observation_space(self, params):
        return spaces.Dict({"action_mask": spaces.Box(0, 1, (2,))})


# DeepSea always ends with both flags set, and GaussianBandit leaves its declared bounds.
@pytest.mark.parametrize("env", [CounterEnv(), Masked(), "DeepSea-bsuite", "GaussianBandit-misc"])
def test_a_valid_environment_passes_without_output(env, capsys):
    assert ppo.check_env(env) is None
    assert capsys.readouterr() == ("", "")


def test_every_problem_is_listed():
    class Broken(ContinuousProbe):
        def step_env(self, key, state, action, params):
            obs, state, _, _, info = super().step_env(key, state, action, params)
            terminated = state.time >= params.max_steps_in_episode
            return obs + 2 * next(draws), state, jnp.log(action[0]), terminated, info

        def observation_space(self, params):
            return spaces.Box(-1, 1, (2,))

    draws = iter(range(1, 100))
    found = list_problems(Broken())
    assert_problems(
        found, "reward is NaN", "folded into terminated", "leaves the range", "same key"
    )


def test_unfinished_episodes_and_infinite_observations_are_reported():
    class NeverEnding(Probe):
        def step_env(self, key, state, action, params):
            return jnp.full(2, jnp.inf), state, 1.0, False, {}

    assert_problems(
        list_problems(NeverEnding()), "16 of 16 episodes had not ended", "observation is NaN"
    )


def test_a_folded_limit_is_found_though_no_episode_reaches_it():
    class LegacyCartPole(type(gymnax.make("CartPole-v1")[0])):
        def step_env(self, key, state, action, params):
            obs, state, reward, terminated, info = super().step_env(key, state, action, params)
            return (
                obs,
                state,
                reward,
                terminated | (state.time >= params.max_steps_in_episode),
                info,
            )

    assert_problems(
        list_problems(LegacyCartPole(), {"max_steps_in_episode": UNREACHABLE_STEP}),
        "folded into terminated",
    )


def test_a_folded_limit_is_found_without_params():
    class Folded(CounterEnv):
        def step(self, *args):
            obs, count, reward, _, truncated, info = super().step(*args)
            return obs, count, reward, truncated, truncated, info

    assert_problems(list_problems(Folded()), "folded into terminated")


def test_five_values_and_a_missing_reset_are_reported():
    class FiveValueStep(CounterEnv):
        def step(self, key, count, action, params):
            return jnp.ones(1) + count, count + 1, 1.0, count >= 2, {}

    assert_problems(list_problems(FiveValueStep()), "five values", "must start a new episode")


def test_a_final_observation_taken_after_the_reset_is_reported():
    class LateFinalObs(CounterEnv):
        def step(self, *args):
            obs, *rest, _ = super().step(*args)
            return obs, *rest, {"final_observation": obs}

    assert_problems(list_problems(LateFinalObs()), "always info['final_observation']")


def test_a_stale_final_observation_from_a_wrapper_is_reported():
    class Shifted(GymnaxWrapper):
        def step(self, *args):
            obs, *rest = self._env.step(*args)
            return obs + 1, *rest

    assert_problems(list_problems(Shifted(PROBE)), "A wrapper that changes observations")


def test_an_unset_limit_and_a_choice_out_of_range_are_reported():
    class DefaultLimit(CounterEnv):
        default_params = environment.EnvParams()

        def reset(self, key, params):
            return jnp.int32(3), jnp.int32(0)

        def step(self, key, count, action, params):
            truncated = count + 1 >= params.max_steps_in_episode
            return jnp.int32(3), count, 1.0, False, truncated, {"final_observation": jnp.int32(1)}

        def observation_space(self, params):
            return spaces.Discrete(3)

    assert_problems(list_problems(DefaultLimit()), "after one step", "leaves the range")


@pytest.mark.parametrize(
    "reward", [lambda action: 1.0 if action[0] > 0 else 0.0, lambda action: np.sin(action[0])]
)
def test_code_that_cannot_compile_is_listed_with_wrong_spaces(reward):
    class Untraceable(ContinuousProbe):
        def compute_action_reward(self, action, state, params):
            return reward(action)

        def observation_space(self, params):
            return spaces.Box(0, 1, (3,))

    found = list_problems(Untraceable(), {"low": 2.0})
    assert_problems(found, "cannot be compiled", "shape (2,), but its space says (3,)", "not below")


def test_an_error_in_the_environment_keeps_its_traceback():
    class Typo(Probe):
        def get_obs(self, state, params):
            return state.position

    with pytest.raises(ValueError, match=r"AttributeError: .*position") as raised:
        ppo.check_env(Typo())
    assert isinstance(raised.value.__cause__, AttributeError)
