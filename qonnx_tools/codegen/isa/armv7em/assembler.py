"""The assembler for Armv7E-M, and the mnemonics that depend on a tensor's type."""

from qonnx_tools.codegen.asm.thumb import Thumb
from qonnx_tools.fixedpoint import Encoding
from qonnx_tools.targets import Work
from qonnx_tools.targets.instructions import Mem, Reg, Value

ISA = "armv7em"


class Armv7em(Thumb):
    isa = ISA

    def charge_unaligned(self, words: float, alignment: int) -> None:
        """A word at an even address takes two bus cycles, and at an odd one three."""
        self.charge(Work(unaligned=words * {4: 0, 2: 0.5, 1: 1.25}[alignment]))


def word(base: Reg, offset: int, tag: object = None) -> Value:
    return Value("ldr", Mem(base, offset), tag)


def load_of(encoding: Encoding) -> str:
    return f"ldr{'s' * encoding.signed}{'b' if encoding.bits == 8 else 'h'}" if encoding.bits < 32 else "ldr"


def widening_of(encoding: Encoding, adds: bool = False) -> str:
    """The instruction that makes halfwords of bytes 0 and 2."""
    return f"{'us'[encoding.signed]}xt{'a' * adds}b16"


def store_of(bits: int) -> str:
    return {8: "strb", 16: "strh", 32: "str"}[bits]
