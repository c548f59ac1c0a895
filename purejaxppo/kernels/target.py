"""The properties of a GPU that the kernels depend on."""

from typing import NamedTuple


class Target(NamedTuple):
    capability: str  # such as "9.0"
    multiprocessor_count: int
    shared_memory_bytes: int  # available to one block

    @property
    def has_wgmma(self) -> bool:
        return self.capability == "9.0"

    @property
    def has_tf32(self) -> bool:
        return self.capability != "7.5"
