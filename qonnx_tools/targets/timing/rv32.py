"""The timing of a plain in-order RV32 pipeline, with a one-cycle multiplier and a serial divider."""

from collections.abc import Sequence

from qonnx_tools.targets.instructions import Instruction
from qonnx_tools.targets.timing.base import Timing
from qonnx_tools.targets.work import Counts

_LOAD = 2
_DIVISION = 32


class InOrderRiscV(Timing):
    def instruction_cycles(self, code: Sequence[Instruction]) -> list[int]:
        return [_cycles(line) for line in code]


def _cycles(line: Instruction) -> int:
    if line.name.startswith(("div", "rem")):
        return _DIVISION
    return _LOAD if line.name.startswith(("lb", "lh", "lw")) else 1


RV32 = InOrderRiscV("rv32", Counts(operations=1, jumps=2))
