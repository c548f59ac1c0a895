"""Agent steps per second with several agents, beside one agent at the same batch size.

python benchmarks/agents.py

Each task's twin is a single-agent environment with the same observation and actions, whose step
costs almost nothing; it has one environment for each of the task's agents.
"""

import functools
import statistics

import jax
import jax.numpy as jnp
from common import print_header, print_row, time_interleaved

import purejaxppo as ppo
from purejaxppo.envs.base import Env, Step
from purejaxppo.envs.spaces import Space
from purejaxppo.envs.task import Task
from purejaxppo.support.trees import PyTree

NAMES = ("jaxmarl/MPE_simple_spread_v3", "jaxmarl/SMAX/3m", "jaxmarl/overcooked")
ROW_COUNT, NUM_STEPS, UPDATE_COUNT, REPEATS = 192, 64, 8, 5


class Twin(Env):
    name, default_params = "twin", None

    def __init__(self, task: Task) -> None:
        self.task, self.obs = task, jax.tree.map(lambda x: x[0], task.start(jax.random.key(0)).obs)

    def reset(self, key: jax.Array, params: None) -> tuple[PyTree, PyTree]:
        return self.obs, jnp.int32(0)

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array, params: None) -> Step:
        obs = self.obs | {"obs": self.obs["obs"] + action.astype(self.obs["obs"].dtype)}
        return Step(obs, state + 1, action, False, state == 25, {})

    def action_space(self, params: None) -> Space:
        return self.task.env.action_space(self.task.params)

    def observation_space(self, params: None) -> Space:
        return self.task.env.observation_space(self.task.params)


def main() -> None:
    print_header("task", "IPPO", "one agent", "ratio")
    for name in NAMES:
        task, calls = Task(name), []
        for env, num_envs in ((name, ROW_COUNT // task.env.agent_count), (Twin(task), ROW_COUNT)):
            steps = num_envs * NUM_STEPS * UPDATE_COUNT
            config = ppo.Config(env, total_timesteps=steps, num_envs=num_envs, num_steps=NUM_STEPS)
            calls.append(functools.partial(ppo.train, jax.random.key(0), config))
        several, one = (
            ROW_COUNT * NUM_STEPS * UPDATE_COUNT / statistics.median(seconds)
            for seconds in time_interleaved(calls, REPEATS)[1:].T
        )
        print_row(name, f"{several:,.0f}", f"{one:,.0f}", f"{several / one:.2f}")


if __name__ == "__main__":
    main()
