"""The update's loops in plain XLA, scheduled for the device."""

import functools
import operator
from collections.abc import Callable

import jax

from purejaxppo.algorithm import epochs, rollout
from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.optimizer import FlatOptimizer, OptimizerState
from purejaxppo.algorithm.sharding import AXIS
from purejaxppo.algorithm.update import Backend
from purejaxppo.config.pytree import Config
from purejaxppo.kernels import accelerator, cpu
from purejaxppo.networks.architecture import ROLES
from purejaxppo.support.trees import PyTree
from purejaxppo.xla.platform import is_cpu
from purejaxppo.xla.sharding import dispatch_jobs


def create_xla_backend(config: Config) -> Backend:
    collect: Callable[..., PyTree]
    if is_cpu():
        collect = functools.partial(rollout.collect_rollout, estimate_values=cpu.estimate_values)
        run_steps, create_gradient_function = (
            cpu.run_gradient_steps,
            epochs.create_gradient_function,
        )
    else:
        collect, run_steps = accelerator.collect_rollout, epochs.run_gradient_steps
        create_gradient_function = accelerator.create_gradient_function
    if config.env_shares < config.num_devices:
        run_steps = functools.partial(_run_one_network_per_device, run_steps)
    run_epochs = functools.partial(
        epochs.run_epochs, run_steps=run_steps, create_gradient_function=create_gradient_function
    )
    return Backend(collect, run_epochs=run_epochs)


def _run_one_network_per_device(
    run_steps: Callable[..., epochs.StepsResult],
    optimizer: FlatOptimizer,
    state: OptimizerState,
    gradient_function: epochs.GradientFunction,
    minibatches: jax.Array,
    context: Context,
) -> epochs.StepsResult:
    def train_network(role: str) -> epochs.StepsResult:
        network = OptimizerState({role: state.params[role]}, {role: state.inner[role]})
        return run_steps(optimizer, network, gradient_function, minibatches, context)

    actor, critic = dispatch_jobs([functools.partial(train_network, role) for role in ROLES], AXIS)
    return actor._replace(
        state=OptimizerState(*map(operator.or_, actor.state, critic.state)),
        report=actor.report | {"value_loss": critic.report["value_loss"]},
        squared_norms=actor.squared_norms + critic.squared_norms,
    )
