"""What the two GEMM generators share: the description of a routine, the accumulators, and the loads of weights."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.isa.helium.assembler import HALFWORD_LANES, VECTOR_BYTES
from qonnx_tools.codegen.isa.helium.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.isa.helium.packing import ChunkedWeights, Int4Panel, Panel, UnrolledWeights
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, op, temporary

ACCUMULATOR_PAIRS = (R[0], R[2]), (R[4], R[6]), (R[8], R[10])
"""Each is two channels of one pixel. VMLADAV accumulates in even registers only, which limits a tile to six sums."""


@dataclass(frozen=True, kw_only=True)
class GemmSpec:
    """All that a routine's code depends on, apart from `mr`."""

    weights: ChunkedWeights | UnrolledWeights
    epilogue: RequantizeEpilogue
    shared_multiplier: int | None
    """The multiplier of all channels, if the table has none."""
    patch_load: str
    """The mnemonic that loads a vector of a patch."""
    patch_addend: int
    """What makes its unsigned bytes signed, if no copy has. Only for a tile of one pixel."""
    element_bytes: int
    """Of a patch in memory."""
    patch_bytes: int
    out_bytes: int
    predicates_patches: bool
    """Whether a patch is shorter than a vector, and may be followed by memory that is not to be read."""
    unroll: int
    """The most steps in the body of a loop."""

    def step_offset(self, step: int) -> int:
        """Of a step's vector within its patch."""
        return self.weights.panel.first_tap(step) * self.element_bytes


class WeightPair(NamedTuple):
    """The vectors of two channels at one step."""

    first: Operand
    second: Operand

    @classmethod
    def temporary(cls, tag: Hashable) -> "WeightPair":
        return cls(temporary(("first weights", tag)), temporary(("second weights", tag)))

    def load(self, panel: Panel, address: Mem) -> list[Instruction]:
        bits = panel.lane_bits
        if bits == 16 and panel.weight_bits < 16:
            load = "vldrb.s16"
            loaded_bytes = HALFWORD_LANES
        else:
            load = "vldrw.u32"  # Whatever the lanes are, since it takes the largest offsets.
            loaded_bytes = VECTOR_BYTES
        if not isinstance(panel, Int4Panel):
            return [op(load, self.first, address), op(load, self.second, address.moved(loaded_bytes))]
        # Arithmetic shifts extend the sign of each half of a byte.
        return [
            op(load, self.second, address),
            op(f"vshl.i{bits}", self.first, self.second, bits - 4),
            op(f"vshr.s{bits}", self.first, self.first, bits - 4),
            op(f"vshr.s{bits}", self.second, self.second, 4),
        ]

    def accumulate(self, panel: Panel, accumulators: tuple[Reg, Reg], patch: Operand) -> list[Instruction]:
        """Adds each channel's dot product with a vector of a patch to its accumulator."""
        return [
            op(f"vmladava.s{panel.lane_bits}", accumulator, patch, weights)
            for accumulator, weights in zip(accumulators, self, strict=True)
        ]
