"""From objdump's text to the instructions that timing tables price."""

import re
from collections.abc import Iterator

from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg

_OPERAND = re.compile(
    r"""
      \{(?P<list>[^}]*)\}
    | (?P<lane>[qd]\d+\[\d+\])
    | \[(?P<base>\w+)(?:,\ *(?P<offset>\#?[-\w]+))?[^\]]*\](?P<update>!|,.*)?
    | (?P<displacement>-?\d+)\((?P<pointer>\w+)\)
    | (?P<other>[^,\ ][^,]*)
    """,
    re.VERBOSE,
)


def parse_instruction(mnemonic: str, operands: str) -> Instruction:
    """Registers, register lists and addresses get their types. Constants count as zero, and labels stay text."""
    return Instruction(mnemonic, tuple(operand for found in _OPERAND.finditer(operands) for operand in _typed(found)))


def _typed(found: re.Match[str]) -> Iterator[Operand]:
    if found["list"] is not None:
        registers = list(_listed(found["list"]))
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


def _listed(text: str) -> Iterator[Reg]:
    """Such as `r4-r7, lr`."""
    for entry in text.split(","):
        if span := re.fullmatch(r"([a-z])(\d+)-[a-z](\d+)", entry.strip()):
            yield from (Reg(f"{span[1]}{number}") for number in range(int(span[2]), int(span[3]) + 1))
        else:
            yield Reg(entry.strip())
