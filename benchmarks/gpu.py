"""Steps per second on a GPU: the default backend and the XLA backend beside Rejax.

python benchmarks/gpu.py                 every workload, 2,048 whole CartPole runs, and Brax Ant
python benchmarks/gpu.py classic wide    any of GPU_WORKLOADS by name

Every side has a process of its own. All compile first, in parallel; then they run in rotation.
"""

import argparse
import importlib.util
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
from common import print_header, print_row, select_names
from speed import Worker
from suites import compare_speeds
from workloads import GPU_WORKLOADS

COLUMNS = {"rejax": "Rejax", "xla": "xla", "plain": "auto", "plain-bfloat16": "bfloat16"}
WHOLE_RUNS = "sweep2048-500k"  # without the other sides, which take half a minute per call
BFLOAT16_WORKLOADS = ("bignet", "cnn", "gru")
BRAX_TASK = "brax/ant"


def list_sides(name: str) -> list[str]:
    if name == WHOLE_RUNS:
        return ["plain"]
    sides = list(COLUMNS) if name in BFLOAT16_WORKLOADS else ["rejax", "xla", "plain"]
    return sides[1:] if GPU_WORKLOADS[name].network == "gru" else sides  # Rejax has no recurrence


def print_workload(name: str, figures: dict[str, dict[str, float]]) -> None:
    rates = {side: GPU_WORKLOADS[name].steps / x["seconds"] / 1e6 for side, x in figures.items()}
    print_row(
        name,
        *(f"{rates[side]:.3g}" if side in rates else "" for side in COLUMNS),
        f"{rates['plain'] / rates['rejax']:.2f}" if "rejax" in rates else "",
        *(", ".join(f"{x[key]:.0f}" for x in figures.values()) for key in ("return", "compile")),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="workload")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    names = select_names(options.workloads, [*GPU_WORKLOADS, BRAX_TASK])
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if jax.default_backend() != "gpu":
        print(f"skipped: JAX's default backend is {jax.default_backend()}", file=sys.stderr)
        return
    workloads = [name for name in names if name != BRAX_TASK]
    jobs = [(name, side) for name in workloads for side in list_sides(name)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        started = pool.map(lambda job: Worker(f"gpu/{job[0]}", job[1]), jobs)
        workers = dict(zip(jobs, started, strict=True))
        for _ in range(options.repeats):
            for worker in workers.values():
                worker.times.append(worker.ask("run"))
        figures = dict(zip(jobs, pool.map(Worker.finish, workers.values()), strict=True))

    print_header("workload", *COLUMNS.values(), "auto / Rejax", "returns", "first call")
    for name in workloads:
        print_workload(name, {side: figures[name, side] for side in list_sides(name)})
    print(f"\nMillions of steps per second on {jax.devices()[0].device_kind}")
    if whole := figures.get((WHOLE_RUNS, "plain")):
        print(f"2,048 runs of 500k steps: {whole['seconds']:.2f} s, return {whole['return']:.0f}")
    if BRAX_TASK in names:
        if importlib.util.find_spec("brax"):
            compare_speeds(BRAX_TASK)
        else:
            print(f"skipped {BRAX_TASK}: it needs the extra 'brax'", file=sys.stderr)


if __name__ == "__main__":
    main()
