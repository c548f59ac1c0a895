"""Peak memory of a sweep over 1,024 CartPole seeds, and its growth with the length of the runs.

python benchmarks/sweep_memory.py
"""

import multiprocessing
import resource
import sys
from typing import Any

TINY_ROLLOUTS = {"num_envs": 2, "num_steps": 8, "num_epochs": 1, "num_minibatches": 1}
CASES: list[tuple[int, int, dict[str, Any]]] = [
    (1024, 2, {}),
    (128, 1024, TINY_ROLLOUTS),
    (128, 8192, TINY_ROLLOUTS),
]


def measure_peak_memory(seed_count: int, update_count: int, fields: dict[str, Any]) -> None:
    import jax

    import purejaxppo as ppo
    from purejaxppo.sweeps.layout import count_bytes

    ppo.tune_cpu()
    config = ppo.Config("CartPole-v1", **fields)
    config = config.replace(total_timesteps=update_count * config.rollout_size)
    sweep = ppo.sweep(jax.random.key(0), config, num_seeds=seed_count, progress=False)
    rss_unit_bytes = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * rss_unit_bytes
    metric_bytes = count_bytes(sweep.results[0].metrics)
    print(
        f"{seed_count} seeds, {update_count} updates of "
        f"{config.num_envs} x {config.num_steps} steps: "
        f"peak {peak_bytes / 1e6:.0f} MB, metrics {metric_bytes / 1e6:.0f} MB"
    )


if __name__ == "__main__":
    for case in CASES:  # each in a new process, which has a peak of its own
        process = multiprocessing.get_context("spawn").Process(
            target=measure_peak_memory, args=case
        )
        process.start()
        process.join()
