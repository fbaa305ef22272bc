"""What `window_loops` asks of a depthwise convolution or a pool, and the registers that it leaves to them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qonnx_tools.codegen.asm.thumb import R, added
from qonnx_tools.codegen.isa.helium.assembler import Q
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg


class Accumulators(NamedTuple):
    """Of one pixel: a word for each of eight channels."""

    even: Reg
    odd: Reg


TABLE = R[2]
SPARE = R[7]
"""A reducer may use it in `finish`."""
CONSTANTS = R[8:12]
ACCUMULATORS = Accumulators(Q[0], Q[1]), Accumulators(Q[2], Q[3])
"""For each pixel of a tile."""
TEMPORARIES = Q[4:]


class Tap(NamedTuple):
    """The input of one pixel at one place in its window."""

    vector: Operand
    fetch: list[Instruction]
    """Loads the vector, or sets it to the padding. It is empty if the vector is there from the tap before."""
    is_padding: bool
    is_reused: bool
    """Whether the next tap needs the vector too. Only the last pixel of a tile ever has this."""


class Fragment(NamedTuple):
    code: list[Instruction]
    table_bytes: int = 0
    """How many of the table's bytes it consumes."""


@dataclass(frozen=True, kw_only=True)
class WindowReducer(ABC):
    """Turns the vectors under the windows of a tile into outputs. Each `table` is the address of its next constants."""

    dtype: np.dtype[Any]
    """Of the input."""
    fill: int
    """The code of the padding."""

    hint: ClassVar[str]

    @property
    def lane_bits(self) -> int:
        """Of a tap's vector."""
        return 16

    @property
    def constants(self) -> Mapping[Reg, int]:
        """What it needs in registers among CONSTANTS."""
        return {}

    @abstractmethod
    def start(self, pixels: int, table: Mem) -> Fragment:
        """Sets the accumulators."""

    @abstractmethod
    def accumulate(self, taps: Sequence[Sequence[Tap]], table: Mem) -> Fragment:
        """Takes in whole rows of the window, indexed by tap and then by pixel."""

    @abstractmethod
    def finish(self, outputs: Sequence[Mem], table: Mem) -> Fragment:
        """Stores each pixel."""


def point_spare_at(address: Mem) -> list[Instruction]:
    """For scatters and interleaving stores, which take no constant offset."""
    assert isinstance(address.offset, int)
    return added(SPARE, address.base, address.offset)
