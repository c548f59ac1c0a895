"""Compares host environments, whose code cannot be traced, by what they do.

An environment that is not deterministic must resume, so only what it repeats is compared.
"""

import functools
import importlib.metadata
import importlib.util
import math
import platform
import time
from collections.abc import Callable
from typing import TypedDict

import numpy as np

from purejaxppo.envs.base import Env, Probe

TOLERANCE = 1e-5  # relative to a series' largest magnitude; each platform rounds differently
# A difference must repeat in this many probes, or for this long, to rule out chance.
MAX_PROBE_COUNT, MAX_PROBE_SECONDS = 16, 10.0
CLOCK_SEED_SECONDS = 1.0  # an environment that is seeded with the time repeats for this long
_SIMULATORS = ("gymnasium", "ale_py", "envpool", "mujoco")


class HostTask(TypedDict):
    probe: Probe  # with only the series that two probes had in common
    versions: dict[str, str]
    platform: str  # what determines rounding


def describe_host_task(env: Env) -> HostTask:
    features = np.show_config("dicts").get("SIMD Extensions", {}).get("found")
    return {
        "probe": _intersect(env.probe(), env.probe()),
        "versions": _get_versions(),
        "platform": f"{platform.platform()}, numpy {np.__version__}, {features}",
    }


def have_same_simulators(saved: HostTask, given: HostTask) -> bool:
    """Whether their rollouts can be compared, since an upgrade may change the dynamics."""
    return all(given["versions"].get(name, x) == x for name, x in saved["versions"].items())


def list_task_changes(saved: HostTask, given: HostTask, probe: Callable[[], Probe]) -> list[str]:
    """Describe how `given` differs from `saved`. `probe` samples its environment again."""
    before, after = saved["probe"], given["probe"]
    changes = [
        f"the {name} of env was {value} and is now {after['settings'][name]}"
        for name, value in before["settings"].items()
        if after["settings"].get(name, value) != value
    ]
    if changes or not have_same_simulators(saved, given):
        return changes
    find_change = functools.partial(_find_change, before, saved["platform"] != given["platform"])
    started_at = time.monotonic()
    for _ in range(MAX_PROBE_COUNT):
        if not find_change(after) or time.monotonic() - started_at > MAX_PROBE_SECONDS:
            break
        after = _intersect(after, probe())
    if find_change(after):
        time.sleep(max(0, started_at + CLOCK_SEED_SECONDS - time.monotonic()))
        after = _intersect(after, probe())
    return [change] if (change := find_change(after)) else []


def _find_change(saved: Probe, rounds_differently: bool, given: Probe) -> str | None:
    names = [name for name in saved["series"] if name in given["series"]]
    pairs = [zip(saved["series"][name], given["series"][name], strict=False) for name in names]
    scales = {name: max(map(abs, saved["series"][name])) for name in names}
    for index, row in enumerate(zip(*pairs, strict=False)):
        step = dict(zip(names, row, strict=True))
        for name, (before, after) in step.items():
            if not math.isclose(before, after, rel_tol=TOLERANCE, abs_tol=TOLERANCE * scales[name]):
                values = f", {after:g} instead of {before:g}," if name == "reward" else ""
                return f"env gives another {name}{values} in step {index + 1} of a seeded rollout"
        # Chaotic dynamics amplify a rounding error, so the later steps prove nothing.
        if rounds_differently and len(set(step.get("observation", ()))) > 1:
            break
    return None


def _intersect(one: Probe, other: Probe) -> Probe:
    """Keep the series that are equal for as long as both probes ran."""
    series = {}
    for name, values in one["series"].items():
        length = min(len(values), len(repeated := other["series"].get(name, [])))
        if length and values[:length] == repeated[:length]:
            series[name] = values[:length]
    return {"settings": one["settings"], "series": series}


@functools.cache
def _get_versions() -> dict[str, str]:
    installed = filter(importlib.util.find_spec, _SIMULATORS)
    return {name: importlib.metadata.version(name) for name in installed}
