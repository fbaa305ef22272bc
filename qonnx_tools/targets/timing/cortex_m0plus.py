"""The timing of a Cortex-M0+ with the one-cycle multiplier."""

from collections.abc import Sequence

from qonnx_tools.targets.instructions import Instruction, Reg
from qonnx_tools.targets.timing.base import Timing, listed_words
from qonnx_tools.targets.work import Counts


class CortexM0Plus(Timing):
    def instruction_cycles(self, code: Sequence[Instruction]) -> list[int]:
        return [_cycles(line) for line in code]


def _cycles(line: Instruction) -> int:
    if words := listed_words(line):
        returns = Reg("pc") in line.registers
        return words + (2 if returns else 1)
    return 2 if line.name.startswith(("ldr", "str")) else 1


CORTEX_M0PLUS = CortexM0Plus("cortex-m0plus", Counts(operations=1, jumps=1))
