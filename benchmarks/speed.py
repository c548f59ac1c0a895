"""Steps per second, compile time and peak memory beside Rejax, on whatever device JAX finds.

python benchmarks/speed.py                    the four workloads
python benchmarks/speed.py pendulum catch     any of workloads.py by name
python benchmarks/speed.py --sides rejax tuned bfloat16

Every side has its own process. They compile one after another, then run in rotation.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from typing import Any

import jax
from common import print_header, print_row
from workloads import GPU_WORKLOADS, OTHER_WORKLOADS, WORKLOADS

import purejaxppo as ppo

ALL_WORKLOADS = WORKLOADS | OTHER_WORKLOADS | {f"gpu/{n}": w for n, w in GPU_WORKLOADS.items()}
SIDES = {
    "rejax": "Rejax",
    "rejax-tuned": "Rejax, tune_cpu()",
    "plain": "no set-up",
    "tuned": "tune_cpu(), all cores",
    "bfloat16": "the same, bfloat16",
    "one-device": "tune_cpu(), one device",
    "xla": "no set-up, backend='xla'",
    "plain-bfloat16": "no set-up, bfloat16",
}


def serve(name: str, side: str) -> None:
    """Answer each line of input, "run" or "report", with a line of JSON."""
    if side not in ("rejax", "plain", "xla", "plain-bfloat16"):
        ppo.tune_cpu()
    import gymnax  # noqa: F401  (so that neither side counts importing it as compiling)
    import trainers

    workload = ALL_WORKLOADS[name]
    if side.startswith("rejax"):
        train, score = trainers.create_rejax_trainer(workload)
    else:
        changes = {"matmul_dtype": "bfloat16"} if side.endswith("bfloat16") else {}
        changes |= {"backend": "xla"} if side == "xla" else {}
        all_cores = side in ("tuned", "bfloat16")
        train, score = trainers.create_purejaxppo_trainer(workload, all_cores, **changes)
    key, outcome = jax.random.key(0), None
    for line in sys.stdin:
        if line.strip() == "run":
            outcome, start = None, time.perf_counter()
            outcome = jax.block_until_ready(train(key))
            answer: Any = time.perf_counter() - start
        else:
            device = jax.devices()[0]
            on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            peak = (device.memory_stats() or {}).get("peak_bytes_in_use", on_host)
            answer = {"peak": peak, "device": device.device_kind, "return": score(outcome)}
        print(json.dumps(answer), flush=True)


class Worker:
    def __init__(self, name: str, side: str) -> None:
        # The sides share one accelerator, and none may find its program in a cache.
        env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_ENABLE_COMPILATION_CACHE": "false"}
        self.process = subprocess.Popen(
            [sys.executable, __file__, name, "--serve", side],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | env,
        )
        self.first_call = self.ask("run")
        self.times: list[float] = []

    def ask(self, what: str) -> Any:
        print(what, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def finish(self) -> dict[str, Any]:
        report, seconds = self.ask("report"), statistics.median(self.times)
        self.process.communicate()
        return report | {"seconds": seconds, "compile": self.first_call - seconds}


def measure(name: str, sides: list[str], repeats: int) -> dict[str, dict[str, Any]]:
    workers = {side: Worker(name, side) for side in sides}
    for _ in range(repeats):
        for worker in workers.values():
            worker.times.append(worker.ask("run"))
    return {side: worker.finish() for side, worker in workers.items()}


def print_rows(name: str, figures: dict[str, dict[str, Any]]) -> None:
    """Show the peer at its better setting, and each of ours with its ratio to that."""
    peers = [side for side in figures if side.startswith("rejax")]
    best = min(peers, key=lambda side: figures[side]["seconds"])
    peer = figures[best]
    for side, own in figures.items():
        if side == best or side not in peers:
            rate = ALL_WORKLOADS[name].steps / own["seconds"]
            speed = f"{rate / 1e3:,.0f}k", f"{peer['seconds'] / own['seconds']:.2f}"
            compiling = f"{own['compile']:.1f} s", f"{own['compile'] / peer['compile']:.2f}"
            memory = f"{own['peak'] / 2**20:,.0f} MB"
            print_row(name, SIDES[side], *speed, *compiling, memory, f"{own['return']:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), metavar="workload")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES)[:4])
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.workloads[0], options.serve)
    if not set(options.workloads) <= set(ALL_WORKLOADS):
        parser.error(f"choose workloads from: {', '.join(ALL_WORKLOADS)}")
    if not any(side.startswith("rejax") for side in options.sides):
        parser.error("--sides needs rejax or rejax-tuned, which the ratios refer to")
    print_header(
        "workload", "trainer", "steps/s", "ratio", "compile", "ratio", "peak memory", "return"
    )
    for name in options.workloads:
        figures = measure(name, options.sides, options.repeats)
        print_rows(name, figures)
    print(f"\nDevice: {figures[options.sides[0]]['device']}")


if __name__ == "__main__":
    main()
