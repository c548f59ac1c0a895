"""PTX's syntax and types."""

import re

import numpy as np

U32, U64, F32 = np.uint32, np.uint64, np.float32
DTYPES = {
    "pred": np.bool_,
    "f16": np.float16,
    "f32": F32,
    "f64": np.float64,
    "f16x2": U32,
    "tf32": U32,
}
DTYPES |= {
    f"{k}{n}": np.dtype(f"{'i' if k == 's' else 'u'}{n // 8}").type
    for k in "bus"
    for n in (8, 16, 32, 64)
}


class KernelError(Exception):
    """What a GPU would trap on, or hang at."""


def parse_ptx(ptx):
    """Return the instructions as (guard, opcode parts, operands), the labels and the constants."""
    ptx = re.sub(r"//.*|^\s*\.loc\s.*", "", ptx, flags=re.M)
    constants = {
        name: np.array(values.split(","), np.uint8)
        for name, values in re.findall(r"\.(?:global|const) .*?\.b8 (\S+)\[\d+\] = \{(.*?)\}", ptx)
    }
    body = ptx[ptx.index("{", ptx.index(".entry")) :].split(".section")[0].split(".file")[0]
    instructions, labels = [], {}
    for statement in body.split(";"):
        while label := re.match(r"[\s{}]*(\$\w+):", statement):
            labels[label[1]], statement = len(instructions), statement[label.end() :]
        if match := re.match(r"[\s{}]*(?:@(\S+)\s+)?([a-z][\w.:]*)\s*(.*)", statement, re.S):
            operands = [
                re.findall(r"[^\s,{}]+", x) if x[0] == "{" else x
                for x in re.findall(r"\{[^}]*\}|\[[^]]*\]|[^\s,]+", match[3])
            ]
            instructions.append((match[1], match[2].split("."), operands))
    return instructions, labels, constants
