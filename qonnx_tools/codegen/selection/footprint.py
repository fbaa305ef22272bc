"""The flash that kernels take together, when the functions and tables that they share count once."""

from collections.abc import Hashable, Iterable
from typing import Any
from weakref import WeakKeyDictionary
from zlib import crc32

from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.kernel import Call, Kernel
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import MemorySpace

CALL_BYTES = 20
_pieces: WeakKeyDictionary[Kernel[Any], dict[Hashable, int]] = WeakKeyDictionary()


class _Tally(TranslationUnit):
    """Notes what a kernel asks for, and spells out no table."""

    def __init__(self) -> None:
        super().__init__("")
        self.sizes: dict[Hashable, int] = {}
        self.texts: set[str] = set()
        self.weights: Hashable = None

    def function(self, hint: str, text: str, inline: bool = False, condition: str = "") -> str:
        name = f"{hint}_{crc32(text.encode())}"  # A caller's text then differs whenever what it calls does.
        if not inline:
            self.texts.add(text)
        return name

    def constant(self, hint: str, values: Array, alignment: int | None = None) -> str:
        key = values.dtype, values.tobytes()
        self.sizes[key] = values.nbytes
        if hint in ("weights", "packed"):
            self.weights = self.weights or key
        return hint


def flash_of(kernels: Iterable[Kernel[Any]]) -> int:
    pieces: dict[Hashable, int] = {}
    calls = 0
    for kernel in kernels:
        pieces |= pieces_of(kernel)
        calls += 1
    return sum(pieces.values()) + calls * CALL_BYTES


def pieces_of(kernel: Kernel[Any]) -> dict[Hashable, int]:
    """The size of each function and constant, under a key that is equal for those that a build shares.

    A function's key is its text. Their order is the same in every process, as estimates depend on it.
    """
    if kernel not in _pieces:
        _pieces[kernel] = _tallied_pieces(kernel)
    return _pieces[kernel]


def weights_of(kernel: Kernel[Any]) -> Hashable:
    """The key of the table that holds its weights, or None if it has none."""
    return _tally_of(kernel).weights


def _tally_of(kernel: Kernel[Any]) -> _Tally:
    tally = _Tally()
    kernel.emit(tally, Call(inputs=("x",) * len(kernel.op.inputs), output="y", scratch="scratch"))
    return tally


def _shared_out(code: int, texts: set[str]) -> dict[str, int]:
    """A kernel knows only the sum of its functions' sizes, which is shared out by the lengths of their texts."""
    total_length = sum(map(len, texts))
    return {text: code * len(text) // total_length for text in sorted(texts)}


def _tallied_pieces(kernel: Kernel[Any]) -> dict[Hashable, int]:
    op = kernel.op
    tally = _tally_of(kernel)
    common: dict[str, int] = {}
    for routine in kernel.common_routines:
        alone = _Tally()
        routine.add_to(alone)
        common |= _shared_out(routine.size, alone.texts)
    code = max(kernel.cost.flash - sum(tally.sizes.values()) - sum(common.values()) - CALL_BYTES, 0)
    functions = _shared_out(code, tally.texts - common.keys()) | common
    constants = {x.buffer: x.buffer.size for x in op.inputs if x.buffer.space is MemorySpace.FLASH}
    return dict([*tally.sizes.items(), *constants.items(), *functions.items()])
