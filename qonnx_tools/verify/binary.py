"""What binutils can tell about a linked program."""

import bisect
import re
from collections.abc import Sequence
from pathlib import Path

from qonnx_tools.targets.instructions import Instruction
from qonnx_tools.verify.disassembly import parse_instruction
from qonnx_tools.verify.machines import Emulator, call

_LISTED = re.compile(r"^ *([0-9a-f]+):\t([a-z]\S*)[ \t]*([^;@\n]*)", re.MULTILINE)


class Binary:
    """`program.elf` in a folder."""

    def __init__(self, emulator: Emulator, folder: Path) -> None:
        self._emulator, self._folder = emulator, folder
        listed = _LISTED.findall(self._ask("objdump", "-dz", "--no-show-raw-insn", *emulator.toolchain.objdump_flags))
        self._addresses = [int(address, 16) for address, _, _ in listed]
        self._instructions = [parse_instruction(mnemonic, operands.strip()) for _, mnemonic, operands in listed]

    def section(self, name: str) -> range:
        """Its addresses."""
        found = re.search(rf"^{re.escape(name)} +(\d+) +(\d+)$", self._ask("size", "-A"), re.MULTILINE)
        return range(int(found[2]), int(found[2]) + int(found[1])) if found else range(0)

    def function(self, name: str) -> range:
        found = re.search(rf"^(\w+) (\w+) T {name}$", self._ask("nm", "-S"), re.MULTILINE)
        assert found
        return range(int(found[1], 16), int(found[1], 16) + int(found[2], 16))

    def instructions(self, addresses: range) -> dict[int, Instruction]:
        start, stop = (bisect.bisect_left(self._addresses, bound) for bound in (addresses.start, addresses.stop))
        return dict(zip(self._addresses[start:stop], self._instructions[start:stop], strict=True))

    def lines(self, addresses: Sequence[int]) -> list[int]:
        """The source line of each instruction. For inlined code, that is the line of the outermost call."""
        (self._folder / "addresses.txt").write_text("\n".join(map(hex, addresses)), "ascii")
        answers = re.split(r"^0x\w+\n", self._ask("addr2line", "-ai", "@addresses.txt", "-e"), flags=re.MULTILINE)
        return [int(["0", *re.findall(r"\.c:(\d+)", answer)][-1]) for answer in answers[1:]]

    def _ask(self, tool: str, *options: str) -> str:
        return call([self._emulator.tool(tool), *options, "program.elf"], self._folder)
