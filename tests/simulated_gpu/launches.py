"""Counts the kernel launches in optimised HLO. A sort or a library call counts as one."""

import re
from typing import NamedTuple

LAUNCH = re.compile(r" (fusion|custom-call|copy|sort|scatter|rng-bit-generator)\(")
CALLED = re.compile(r"(?:to_apply|calls|true_computation|false_computation)=%?([\w.-]+)")


class Loop(NamedTuple):
    trip_count: int | None  # None if the device computes it, and the host waits for that
    launch_count: int  # of one iteration, with those of inner loops


def list_loops(hlo):
    """Return every loop of a program, each before those inside it."""
    blocks = re.findall(r"^(ENTRY )?%?([\w.-]+) \([^\n]*\{\n(.*?)^\}", hlo, re.M | re.S)
    bodies = {name: body for _, name, body in blocks}

    def visit_computation(name):
        total, loops = 0, []
        for line in bodies[name].splitlines():
            if " while(" in line:
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                each, inner = visit_computation(re.search(r"body=%?([\w.-]+)", line)[1])
                total += each * (int(known[1]) if known else 1)
                loops += [Loop(known and int(known[1]), each), *inner]
            elif " call(" in line or " conditional(" in line:
                listed = "".join(re.findall(r"branch_computations=\{([^}]*)\}", line))
                names = CALLED.findall(line) + re.findall(r"[\w.-]+", listed)
                counts, inner = zip(*map(visit_computation, names), strict=True)
                total += max(counts)
                loops += [loop for branch in inner for loop in branch]
            elif LAUNCH.search(line):
                total += 1
        return total, loops

    return visit_computation(next(name for entry, name, _ in blocks if entry))[1]
