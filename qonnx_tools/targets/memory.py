"""What a kernel reads from flash, and how long a chip makes it wait for that. RAM has no wait states."""

from dataclasses import dataclass
from typing import NamedTuple


class WorkingSet(NamedTuple):
    """Bytes of flash that a kernel goes through again and again: a loop's code, or a layer's weights."""

    size: float
    bytes_read: float
    """In one call of the kernel."""


@dataclass(frozen=True)
class Traffic:
    code: tuple[WorkingSet, ...] = ()
    constants: tuple[WorkingSet, ...] = ()


@dataclass(frozen=True, kw_only=True)
class MemoryModel:
    """Flash behind two caches. Sizes are in bytes. The default never waits.

    A working set that fits its cache leaves flash once. One that does not misses on every read, as it does in a cache
    that drops the least recently used line.
    """

    wait_states: int = 0
    read_width: int = 4
    code_cache: int = 0
    data_cache: int = 0

    def stall_cycles(self, traffic: Traffic) -> float:
        missed = _missed_bytes(traffic.code, self.code_cache) + _missed_bytes(traffic.constants, self.data_cache)
        return self.wait_states * missed / self.read_width


def _missed_bytes(working_sets: tuple[WorkingSet, ...], cache: int) -> float:
    return sum(min(size, bytes_read) if size <= cache else bytes_read for size, bytes_read in working_sets)
