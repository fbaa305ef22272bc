"""What binutils can tell about a linked program."""

import bisect
import re
from collections.abc import Sequence
from pathlib import Path

from qonnx_tools.targets.instructions import Instruction
from qonnx_tools.verify.disassembly import parse_instruction
from qonnx_tools.verify.machines import Emulator, call

_OBJDUMP_LINE = re.compile(
    r"^ *(?P<address>[0-9a-f]+):\t(?P<mnemonic>[a-z]\S*)[ \t]*(?P<operands>[^;@\n]*)", re.MULTILINE
)


class Binary:
    """`program.elf` in a folder."""

    def __init__(self, emulator: Emulator, folder: Path) -> None:
        self._emulator = emulator
        self._folder = folder
        disassembly = self._run_tool("objdump", "-dz", "--no-show-raw-insn", *emulator.toolchain.objdump_flags)
        lines = list(_OBJDUMP_LINE.finditer(disassembly))
        self._addresses = [int(line["address"], 16) for line in lines]
        self._instructions = [parse_instruction(line["mnemonic"], line["operands"].strip()) for line in lines]

    def section(self, name: str) -> range:
        """Its addresses, which are none if the program has no such section."""
        pattern = rf"^{re.escape(name)} +(?P<size>\d+) +(?P<address>\d+)$"
        found = re.search(pattern, self._run_tool("size", "-A"), re.MULTILINE)
        if not found:
            return range(0)
        start = int(found["address"])
        return range(start, start + int(found["size"]))

    def function(self, name: str) -> range:
        """Its addresses. gcc adds to the name of a static function whose parameters it has changed."""
        symbols = self._run_tool("nm", "-S")
        found = re.search(rf"^(?P<address>\w+) (?P<size>\w+) [Tt] {name}(\.\S+)?$", symbols, re.MULTILINE)
        assert found
        start = int(found["address"], 16)
        return range(start, start + int(found["size"], 16))

    def instructions(self, addresses: range) -> dict[int, Instruction]:
        start = bisect.bisect_left(self._addresses, addresses.start)
        stop = bisect.bisect_left(self._addresses, addresses.stop)
        return dict(zip(self._addresses[start:stop], self._instructions[start:stop], strict=True))

    def lines(self, addresses: Sequence[int]) -> list[int]:
        """The source line of each instruction, or 0. For inlined code, that is the line of the outermost call."""
        (self._folder / "addresses.txt").write_text("\n".join(map(hex, addresses)), "ascii")
        # addr2line prints each address, and below it the places that it was inlined through, innermost first.
        output = self._run_tool("addr2line", "-ai", "@addresses.txt", "-e")
        lines = []
        for places in re.split(r"^0x\w+\n", output, flags=re.MULTILINE)[1:]:
            numbers = re.findall(r"\.c:(\d+)", places)
            lines.append(int(numbers[-1]) if numbers else 0)
        return lines

    def _run_tool(self, tool: str, *options: str) -> str:
        return call([self._emulator.tool(tool), *options, "program.elf"], self._folder)
