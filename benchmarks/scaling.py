"""One process against two, each pinned to one core; and the cost of `run` over `train`.

    python benchmarks/scaling.py wide sweep overhead

Linux only. Timings are interleaved and exclude compilation, so drift affects both groups equally.
"""

import argparse
import contextlib
import dataclasses
import functools
import io
import os
import socket
import subprocess
import sys
import tempfile
from typing import Any

import jax
import numpy as np
from common import time_call, time_interleaved
from workloads import WORKLOADS, Workload

import purejaxppo as ppo
from purejaxppo import distributed


def get_workload(name: str) -> Workload:
    """A workload of some seconds, so that starting and ending a `run` do not dominate it."""
    workload = WORKLOADS[name]
    return workload if workload.seeds > 1 else dataclasses.replace(workload, updates=40)


def serve_timings(name: str, port: int, process_count: int, process_index: int) -> None:
    """Run the workload once for each line of input, and print the seconds it took."""
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[process_index]})
    ppo.tune_cpu(num_devices=1)
    if process_count > 1:
        distributed.initialize(f"127.0.0.1:{port}", process_count, process_index)
    workload, key = get_workload(name), jax.random.key(0)

    def run_workload() -> Any:
        if workload.seeds == 1:
            return ppo.run(key, workload.config(num_devices=process_count), progress=False)
        options = {"num_seeds": workload.seeds, "eval_episodes": 0, "progress": False}
        return ppo.sweep(key, workload.config(), **options).results[0]

    for _ in sys.stdin:
        seconds, result = time_call(run_workload)
        episode_count = result.metrics.episodes[..., -3:].sum()
        print(
            "timing", seconds, result.metrics.return_sum[..., -3:].sum() / episode_count, flush=True
        )


def request_timing(group: list[Any]) -> tuple[float, float]:
    """The seconds of the slowest process, and the last episodes' mean return."""
    for process in group:
        print(file=process.stdin, flush=True)
    replies = [
        next(x for x in process.stdout if x.startswith("timing")).split() for process in group
    ]
    return max(float(reply[1]) for reply in replies), float(replies[0][2])


def compare_processes(name: str, repeats: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with contextlib.ExitStack() as stack:

        def start_process(process_count: int, process_index: int) -> Any:
            command = [
                sys.executable,
                __file__,
                name,
                "--serve",
                *map(str, (port, process_count, process_index)),
            ]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            return stack.enter_context(subprocess.Popen(command, text=True, **pipes))

        groups = [
            [start_process(process_count, process_index) for process_index in range(process_count)]
            for process_count in (1, 2)
        ]
        for group in groups:  # close every stdin before waiting for any process
            for process in group:
                stack.callback(process.stdin.close)
        rounds = [[request_timing(group) for group in groups] for _ in range(1 + repeats)][1:]
    single, dual = (np.median([timings[i][0] for timings in rounds]) for i in (0, 1))
    ratios, steps = [timings[0][0] / timings[1][0] for timings in rounds], get_workload(name).steps
    print(
        f"{name}: one process {steps / single:,.0f} steps/s, two {steps / dual:,.0f}: "
        f"{single / dual:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"final return {rounds[0][0][1]:.0f} and {rounds[0][1][1]:.0f}"
    )


def compare_run_with_train(repeats: int) -> None:
    """On the workload with the shortest updates, where the host's overhead is largest."""
    config = dataclasses.replace(WORKLOADS["classic"], updates=4000).config()
    key = jax.random.key(0)

    def run_with_files() -> Any:
        with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stderr(io.StringIO()):
            return ppo.run(key, config, directory=directory)

    functions = (functools.partial(ppo.train, key, config), run_with_files)
    train_seconds, run_seconds = time_interleaved(functions, repeats)[1:].T
    percentages = 100 * (run_seconds / train_seconds - 1)
    print(
        f"overhead: train takes {np.median(train_seconds):.2f} s; run, with "
        f"progress, CSV and checkpoints, {np.median(percentages):+.1f}% "
        f"({percentages.min():+.1f} to {percentages.max():+.1f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*WORKLOADS, "overhead"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--serve", nargs=3, type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for name in arguments.names:
        if arguments.serve:
            serve_timings(name, *arguments.serve)
        elif name == "overhead":
            compare_run_with_train(arguments.repeats)
        else:
            compare_processes(name, arguments.repeats)


if __name__ == "__main__":
    main()
