"""The timing of a Cortex-M4, as its reference manual gives it for memory with no wait states."""

from collections.abc import Sequence

from qonnx_tools.codegen.asm.instructions import Instruction, Mem, Reg, Value
from qonnx_tools.codegen.asm.thumb import Thumb
from qonnx_tools.fixedpoint import Encoding

FAMILY = "armv7em"


class CortexM4(Thumb):
    def cycles_of(self, code: Sequence[Instruction]) -> float:
        cycles, loaded = 0, None
        for name, operands in code:
            last, previous, loaded = operands[-1] if operands else None, loaded, None
            if isinstance(last, list):
                cycles += 1 + len(last)
            elif not isinstance(last, Mem):
                cycles += 1
            elif name in ("ldrd", "strd"):
                cycles += 3
            elif name.startswith("ldr"):
                cycles += 1 if previous and previous not in (last.base, last.offset) else 2
                loaded = operands[0]
            else:
                cycles += 2 if isinstance(last.offset, Reg) and not previous else 1
        return cycles

    def charge_unaligned(self, words: float, alignment: int) -> None:
        """A word at an even address takes two bus cycles, and at an odd one three."""
        self.charge(words * {4: 0, 2: 0.5, 1: 1.25}[alignment])


def word(base: Reg, offset: int, tag: object = None) -> Value:
    return Value("ldr", Mem(base, offset), tag)


def load_of(encoding: Encoding) -> str:
    return f"ldr{'s' * encoding.signed}{'b' if encoding.bits == 8 else 'h'}" if encoding.bits < 32 else "ldr"


def widening_of(encoding: Encoding, adds: bool = False) -> str:
    """The instruction that makes halfwords of bytes 0 and 2."""
    return f"{'us'[encoding.signed]}xt{'a' * adds}b16"


def store_of(bits: int) -> str:
    return {8: "strb", 16: "strh", 32: "str"}[bits]
