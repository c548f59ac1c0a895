"""What the benchmarks share: Markdown tables, selection by name, timing and evaluation."""

import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import purejaxppo as ppo


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row("---", *["--:"] * (len(cells) - 1))


def select_names(names: Sequence[str], known_names: Collection[str]) -> list[str]:
    """Return `names`, or all `known_names` if it is empty. Exit if one is unknown."""
    if unknown_names := sorted(set(names) - set(known_names)):
        sys.exit(f"unknown names {unknown_names}; choose from: {', '.join(known_names)}")
    return list(names or known_names)


def run_sections(sections: Mapping[str, Callable[[], None]]) -> None:
    """Run the sections that the command line names, or all, each under its docstring."""
    for name in select_names(sys.argv[1:], sections):
        print(f"\n{sections[name].__doc__}", flush=True)
        sections[name]()


def time_call[T](function: Callable[[], T]) -> tuple[float, T]:
    """Return the seconds until the function's result is ready, and the result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def time_interleaved(functions: Sequence[Callable[[], object]], repeats: int) -> np.ndarray:
    """Return seconds [1 + repeats, functions]; row 0 includes compilation.

    The calls are interleaved, so that drift in the machine's speed affects all of them equally.
    """
    return np.array([[time_call(f)[0] for f in functions] for _ in range(1 + repeats)])


def evaluate_random_policy(
    seed: int, policy: "ppo.Policy", config: "ppo.Config", episode_count: int
) -> np.ndarray:
    """Return the returns with zero weights: uniform over legal actions, or a unit Gaussian."""
    policy = policy.replace(params=jax.tree.map(jnp.zeros_like, policy.params))
    evaluation = ppo.evaluate(
        jax.random.key(seed), policy, config, episode_count, deterministic=False
    )
    return np.asarray(evaluation.returns)
