"""MuJoCo Playground environments, on MJX's JAX implementation."""

from mujoco_playground import MjxEnv, State, registry, wrapper

from purejaxppo.envs.base import Env
from purejaxppo.envs.physics import PhysicsEnv, Randomizer, describe_incompatibility
from purejaxppo.support.trees import PyTree


def names() -> list[str]:
    return [name for name in registry.ALL_ENVS if not refusal(name)]


def refusal(name: str) -> str | None:
    return describe_incompatibility(f"playground/{name}")


def make(name: str) -> Env:
    env = registry.load(name, config_overrides={"impl": "jax"})
    return PlaygroundEnv(env, f"playground/{name}")


def adapt(env: MjxEnv) -> Env:
    return PlaygroundEnv(env, type(env.unwrapped).__name__)


class PlaygroundEnv(PhysicsEnv):
    model_attribute = "_mjx_model"
    training_wrappers = (*PhysicsEnv.training_wrappers, wrapper.BraxAutoResetWrapper)
    randomization_wrapper = wrapper.BraxDomainRandomizationVmapWrapper

    def __init__(self, env: MjxEnv, name: str) -> None:
        if (impl := env.mjx_model.impl.value) != "jax":
            raise ValueError(
                f"{name} was made with impl={impl!r}, whose state is shared by a whole batch and "
                "cannot be reset one environment at a time; load it with "
                "config_overrides={'impl': 'jax'}"
            )
        config = env.unwrapped._config
        length, repeat = config.get("episode_length", 1000), config.get("action_repeat", 1)
        super().__init__(env, name, length, repeat)

    def get_velocities(self, state: State) -> PyTree:
        return state.data.qvel

    def get_default_randomizer(self) -> Randomizer | None:
        return registry.get_domain_randomizer(self.name.removeprefix("playground/"))
