import pytest

pytest.importorskip("craftax")

from craftax.craftax_classic.envs.craftax_symbolic_env import CraftaxClassicSymbolicEnv

import purejaxppo as ppo
from purejaxppo import envs
from purejaxppo.envs.task import Task


def test_an_object_takes_its_own_params_or_the_common_name_for_the_limit():
    env = CraftaxClassicSymbolicEnv()
    own = env.default_params.replace(max_timesteps=7, day_length=9)
    for given in (own, {"max_steps_in_episode": 7, "day_length": 9}):
        task = Task.from_config(ppo.Config(env=env, env_params=given))
        assert task.params == own
        assert task.env.costly_reset and not task.resets_itself


def test_an_override_that_would_be_skipped_is_refused():
    class Shaped(CraftaxClassicSymbolicEnv):
        def step(self, *args):
            return super().step(*args)

    with pytest.raises(TypeError, match="override step_env"):
        envs.resolve(Shaped())
