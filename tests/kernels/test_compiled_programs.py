"""Whole programs, as XLA compiles them for a GPU: their launches, loops and collectives."""

import re

import jax
import numpy as np
import pytest
from fused_cases import KEY
from simulated_gpu.compiler import compile_for_gpu, requires_compiler
from simulated_gpu.launches import list_loops
from simulated_gpu.targets import H100, use_target

import purejaxppo as ppo
from purejaxppo.kernels.fused.spread import UNROLLED_STEPS
from purejaxppo.loop.training import advance_up_to
from purejaxppo.runtime.blocks import get_block_length

pytestmark = [
    requires_compiler,
    pytest.mark.simulator,
    pytest.mark.optimized,
    pytest.mark.usefixtures("accelerator"),
]
TARGET = H100._replace(multiprocessor_count=132)


def compile_to_hlo(function, *arguments, **options):
    return compile_for_gpu(TARGET.capability, function, *arguments, **options).as_text()


def test_minatar_takes_few_launches():
    sizes = {"num_envs": 64, "num_steps": 128, "num_epochs": 4, "num_minibatches": 8}
    config = ppo.Config("Breakout-MinAtar", activation="relu", **sizes)
    with use_target(TARGET, "trace"):
        state = jax.eval_shape(ppo.init, KEY, config)
        hlo = compile_to_hlo(lambda state: ppo.advance(state, config, 5), state)
    loops = list_loops(hlo)
    assert [loop.trip_count for loop in loops] == [5, 32, 32 // UNROLLED_STEPS]
    assert loops[0].launch_count <= 1800
    assert loops[2].launch_count <= 8 * UNROLLED_STEPS


@pytest.mark.parametrize("run_count", [1, 4])
def test_the_program_of_run_and_sweep_has_no_loop_of_unknown_length(run_count):
    config = ppo.Config("CartPole-v1", num_evals=0 if run_count == 1 else 5)
    length = get_block_length(config, run_count)
    assert length > 1

    def advance_runs(states, count):
        return jax.vmap(lambda state: advance_up_to(state, config, count, length))(states)

    with use_target(TARGET, "trace"):
        states = jax.eval_shape(
            jax.vmap(ppo.init, (0, None)), jax.random.split(KEY, run_count), config
        )
        hlo = compile_to_hlo(advance_runs, states, np.int32(0))
    assert "mosaic_gpu" in hlo and " conditional(" not in hlo
    assert [loop.trip_count for loop in list_loops(hlo)] == [length]


def test_each_device_trains_only_its_own_runs():
    config = ppo.Config("CartPole-v1")
    with use_target(TARGET, "trace"):
        train_runs = jax.vmap(lambda key: ppo.train(key, config))
        hlo = compile_to_hlo(train_runs, jax.random.split(KEY, 46), device_count=2)
    assert not re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)", hlo)
    results = re.findall(r'= \(?\w+\[(\d+).*custom_call_target="mosaic_gpu', hlo)
    assert results and set(results) == {"23"}
