"""The deepest stack of a linked program, over every path through its call graph.

gcc states the frames of the functions that it compiles. Those of our routines in assembly and of libraries are
read from their instructions, which are Thumb or RISC-V.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

_FUNCTION = re.compile(r"^(\w+) <(.+)>:\n((?:.+\n)*)", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ *\w+:\t([a-z][^\s.]*)\S*[ \t]*(.*)", re.MULTILINE)
_SYMBOL = re.compile(r"^(\w+) .{6}F .* (\S+)$", re.MULTILINE)
_BRANCH = re.compile(r"b.*|cbn?z|j.*|call.*")
_TARGET = re.compile(r"\b([0-9a-f]+) <[^>]+>")
_PUSHED = re.compile(r"(?:v?push\w* |v?stmdb\w* sp!, )\{(.*)\}")
_LOWERED = re.compile(r"(?:sub\w* sp, (?:sp, )?#|str\w* .*\[sp, #-(?=\d+\]!)|addi? sp,sp,-)(\d+)")
_CALL_BY_POINTER = re.compile(r"(blx|jalr) \w+")
_JUMP_BY_POINTER = re.compile(r"(bx|jr) (?!lr|t0)\w+")
_LEAVES = re.compile(r"(b|bx|j|jr|ret) .*|(pop|ldmia) .*pc\}|(ldr|mov) pc,.*")
_PADDING = ("nop", "unimp")
_SAVES_REGISTERS = "__riscv_save_"
"""These routines of libgcc return with the stack pointer lowered."""


@dataclass(eq=False)
class _Function:
    name: str
    address: int
    instructions: list[str]
    is_compiled: bool
    frame: int
    callees: set["_Function"] = field(default_factory=set)
    tail_callees: set["_Function"] = field(default_factory=set)
    """They run once its frame is gone."""


def deepest_stack(disassembly: str, stack_usage: str, entries: Iterable[str]) -> int:
    """In bytes, from the output of `objdump -dt --no-show-raw-insn` and the file of `-fstack-usage`."""
    addresses = {name: int(address, 16) for address, name in _SYMBOL.findall(disassembly)}
    functions = _functions(disassembly, _stated_frames(stack_usage, addresses))
    _connect(functions)
    starts = {addresses.get(name) for name in entries}
    roots = [function for function in functions if function.address in starts]
    _connect_pointers(functions, roots)
    return max(_depth(root, frozenset()) for root in roots)


def _stated_frames(stack_usage: str, addresses: Mapping[str, int]) -> dict[int, int]:
    """By address, as gcc folds equal functions into one that has several names."""
    frames: dict[str, int] = {}
    for name, size in re.findall(r":([^:\t]+)\t(\d+)\t", stack_usage):
        frames[_unnumbered(name)] = max(int(size), frames.get(_unnumbered(name), 0))
    return {address: frames[_unnumbered(name)] for name, address in addresses.items() if _unnumbered(name) in frames}


def _unnumbered(name: str) -> str:
    """gcc numbers the copies that it makes of a function, but not in every file."""
    return re.sub(r"\.\d+", "", name)


def _functions(disassembly: str, stated_frames: Mapping[int, int]) -> list[_Function]:
    functions = []
    for start, name, body in _FUNCTION.findall(disassembly):
        address = int(start, 16)
        instructions = [" ".join(parts) for parts in _INSTRUCTION.findall(body) if parts[0] not in _PADDING]
        frame = stated_frames.get(address) or sum(map(_bytes_taken, instructions))
        functions.append(_Function(name, address, instructions, address in stated_frames, frame))
    return functions


def _bytes_taken(instruction: str) -> int:
    """By how much it lowers the stack pointer."""
    if lowered := _LOWERED.match(instruction):
        return int(lowered[1])
    pushed = _PUSHED.match(instruction)
    return sum(map(_register_bytes, pushed[1].split(", "))) if pushed else 0


def _register_bytes(registers: str) -> int:
    """Of one, such as `lr`, or of a run, such as `d8-d15`."""
    run = re.fullmatch(r"[a-z](\d+)-[a-z](\d+)", registers)
    count = int(run[2]) - int(run[1]) + 1 if run else 1
    return count * (8 if registers.startswith("d") else 4)


def _connect(functions: list[_Function]) -> None:
    """They are in the order of their addresses."""
    for function, following in zip(functions, [*functions[1:], None], strict=True):
        for instruction in function.instructions:
            mnemonic = instruction.split()[0]
            target = _TARGET.search(instruction)
            if not target or not _BRANCH.fullmatch(mnemonic):
                continue
            callee = next(each for each in reversed(functions) if each.address <= int(target[1], 16))
            if callee.name.startswith(_SAVES_REGISTERS) and not function.name.startswith(_SAVES_REGISTERS):
                function.frame += callee.frame
            elif function.is_compiled and mnemonic in ("b", "j"):
                function.tail_callees.add(callee)
            else:
                function.callees.add(callee)
        runs_on = function.instructions and not _LEAVES.fullmatch(function.instructions[-1])
        if following and runs_on and not function.is_compiled:  # Routines in assembly may have several entries.
            function.callees.add(following)


def _connect_pointers(functions: list[_Function], roots: list[_Function]) -> None:
    """A call through a pointer may reach any compiled function that nothing calls by name."""
    named = {callee for each in functions for callee in each.callees | each.tail_callees if callee is not each}
    pointed_at = {each for each in functions if each.is_compiled} - named - set(roots)
    for function in functions:
        if function.is_compiled and any(map(_goes_by_pointer, function.instructions)):
            function.callees |= pointed_at


def _goes_by_pointer(instruction: str) -> bool:
    return bool(_CALL_BY_POINTER.fullmatch(instruction) or _JUMP_BY_POINTER.fullmatch(instruction))


def _depth(function: _Function, callers: frozenset[_Function]) -> int:
    """Nothing recurses, so a way back to a caller is a jump within a routine."""
    path = callers | {function}
    below = max((_depth(callee, path) for callee in function.callees - path), default=0)
    after = max((_depth(callee, path) for callee in function.tail_callees - path), default=0)
    return max(function.frame + below, after)
