"""From objdump's text to the instructions that timing tables price."""

import re
from collections.abc import Iterator

from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg

_OPERAND = re.compile(
    r"""
      \{(?P<list>[^}]*)\}                                                      # {r4-r7, lr}
    | (?P<lane>[qd]\d+\[\d+\])                                                 # q0[1]
    | \[(?P<base>\w+)(?:,\ *(?P<offset>\#?[-\w]+))?[^\]]*\](?P<update>!|,.*)?  # [r0, r1] or [r0], #4 on Arm
    | (?P<displacement>-?\d+)\((?P<pointer>\w+)\)                              # 4(a0) on RISC-V
    | (?P<other>[^,\ ][^,]*)
    """,
    re.VERBOSE,
)


def parse_instruction(mnemonic: str, operands: str) -> Instruction:
    """Registers, register lists and addresses get their types. Constants count as zero, and labels stay text."""
    typed = [operand for found in _OPERAND.finditer(operands) for operand in _typed(found)]
    return Instruction(mnemonic, tuple(typed))


def _typed(found: re.Match[str]) -> Iterator[Operand]:
    if found["list"] is not None:
        registers = list(_register_list(found["list"]))
        if any(register.name.startswith("q") for register in registers):
            yield from registers  # Those of an interleaving load or store, which moves one vector's worth.
        else:
            yield registers
    elif found["base"]:
        index = found["offset"] or "#0"
        offset = 0 if index.startswith("#") else Reg(index)
        yield Mem(Reg(found["base"]), offset, "after" if found["update"] else "")
    elif found["pointer"]:
        yield Mem(Reg(found["pointer"]))
    elif name := re.fullmatch(r"([a-z]\w*)!?", found[0].strip()):
        yield Reg(name[1])
    else:
        yield found[0]


def _register_list(text: str) -> Iterator[Reg]:
    """Such as `r4-r7, lr`."""
    for entry in text.split(","):
        if span := re.fullmatch(r"(?P<bank>[a-z])(?P<first>\d+)-[a-z](?P<last>\d+)", entry.strip()):
            for number in range(int(span["first"]), int(span["last"]) + 1):
                yield Reg(f"{span['bank']}{number}")
        else:
            yield Reg(entry.strip())
