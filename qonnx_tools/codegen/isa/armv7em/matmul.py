"""The matmul microkernel for two 8-bit tensors, as in attention: 2 rows by 2 columns of the output at a time.

The right tensor is stored transposed, so both operands run along the depth `kc`. There is no table in flash.

Registers:

    r0, r1       the left and the right tensor
    r2-r7        the data; in the epilogue, the outputs, the multiplier and the addend
    r8, r9       the negated zero point of each tensor, in both halves
    r10-r12, lr  the accumulators, row by row
    stack        the outputs and the counters

Four elements of both rows, by the first column:

    ldr      r3, [r0]
    ldr      r5, [r0, #32]
    ldr      r7, [r1]
    sxtab16  r2, r8, r3             @ widen elements 0 and 2 of row 0, and take off the zero point
    sxtab16  r3, r8, r3, ror #8     @ elements 1 and 3
    sxtab16  r4, r8, r5             @ row 1
    sxtab16  r5, r8, r5, ror #8
    sxtab16  r6, r9, r7             @ the column
    sxtab16  r7, r9, r7, ror #8
    smlad    r10, r2, r6, r10
    smlad    r10, r3, r7, r10
    smlad    r12, r4, r6, r12
    smlad    r12, r5, r7, r12
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from qonnx_tools.codegen.asm.loops import split_loop
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import MOST_OFFSET, R, load_mnemonic
from qonnx_tools.codegen.drivers.geometry import alignment_of
from qonnx_tools.codegen.drivers.matmul import MATMUL, MatMulKernel
from qonnx_tools.codegen.isa.armv7em.assembler import (
    ISA,
    Armv7em,
    byte_rotation,
    in_both_halves,
    widen_mnemonic,
    word,
)
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.program import Tensor
from qonnx_tools.program.ops import MatMul
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, Value, op, temporary

_LEFT, _RIGHT = R[:2]
_DATA = R[2:8]
_SPARE = R[2]
_LEFT_ZERO, _RIGHT_ZERO = R[8:10]
_ACCUMULATORS = R[10:12], R[12:14]
"""By row and column."""

_BODY_WORDS = 8


@implements(MatMul, ISA)
@dataclass(frozen=True, eq=False)
class SmladMatMul(MatMulKernel):
    epilogue: RequantizeEpilogue

    @classmethod
    def candidates(cls, op: MatMul, core: Core) -> Iterator[Self]:
        is_narrow = all(x.encoding.bits == 8 for x in op.inputs)
        # A tile's second row and second column have no pointers of their own.
        extent = max(op.inputs[0].shape[2], 2 * op.output.shape[2]) + 8 * _BODY_WORDS
        if not is_narrow or op.multipliers.values.size != 1 or extent > MOST_OFFSET:
            return
        if epilogue := RequantizeEpilogue.of(op.multipliers, op.bound, op.output.encoding):
            yield cls(op, core, epilogue)

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return [_MatMulWriter(self.op, self.epilogue).write()]


class _Input(NamedTuple):
    tensor: Tensor
    pointer: Reg
    negated_zero: Reg


class _Widened(NamedTuple):
    """The even and the odd elements of a word as centred halfwords, and the code that makes them."""

    halves: tuple[Value, Value]
    code: list[Instruction]


class _MatMulWriter:
    def __init__(self, matmul: MatMul, epilogue: RequantizeEpilogue) -> None:
        self._epilogue = epilogue
        self._multiplier = epilogue.constants(matmul.multipliers).item()
        self._left = _Input(matmul.inputs[0], _LEFT, _LEFT_ZERO)
        self._right = _Input(matmul.inputs[1], _RIGHT, _RIGHT_ZERO)
        _, self._rows, self._columns = matmul.output.shape
        self._kc = matmul.inputs[0].shape[2]
        self._asm = Armv7em()
        self._asm.reserve(_LEFT, _RIGHT, _LEFT_ZERO, _RIGHT_ZERO, *_ACCUMULATORS[0], *_ACCUMULATORS[1])
        self._outputs = self._asm.local(R[2])

    def write(self) -> Routine:
        asm = self._asm
        for x in (self._left, self._right):
            asm.set(x.negated_zero, in_both_halves(-x.tensor.encoding.zero_point))
        for mr in self._loop_over_tiles(self._rows):
            for nr in self._loop_over_tiles(self._columns):
                self._tile(mr, nr)
            asm.add(_LEFT, mr * self._kc)
            asm.add(_RIGHT, -self._columns * self._kc)
            # The tiles have moved the output pointer along their first row.
            asm.add_to_local(self._outputs, (mr - 1) * self._columns * self._epilogue.itemsize, _SPARE)
        return asm.finish("matmul", MATMUL)

    def _loop_over_tiles(self, count: int) -> Iterator[int]:
        """Yields each size of tile. What the caller emits meanwhile is inside the loop that repeats that size."""
        for tiles in split_loop(count, 2):
            with self._asm.repeat(tiles.iterations, self._asm.local(), _SPARE):
                yield tiles.size

    def _tile(self, mr: int, nr: int) -> None:
        """Leaves the pointers at the next tile of the same rows."""
        asm = self._asm
        words, tail_bytes = divmod(self._kc, 4)
        for x, vectors in ((self._left, mr), (self._right, nr)):
            asm.charge_unaligned(vectors * words, 1 if tail_bytes else alignment_of(x.tensor))
        asm.extend(op("mov", _ACCUMULATORS[row][column], 0) for row, column in np.ndindex(mr, nr))

        iterations = words // _BODY_WORDS if words > _BODY_WORDS else 0
        if iterations:
            with asm.repeat(iterations, asm.local(), _SPARE):
                asm.extend_allocated(self._accumulate_words(mr, nr, _BODY_WORDS), _DATA)
                asm.add(_LEFT, 4 * _BODY_WORDS)
                asm.add(_RIGHT, 4 * _BODY_WORDS)
        moved = 4 * _BODY_WORDS * iterations
        rest = words - _BODY_WORDS * iterations
        tail = range(4 * rest, 4 * rest + tail_bytes)
        asm.extend_allocated([*self._accumulate_words(mr, nr, rest), *self._accumulate_bytes(mr, nr, tail)], _DATA)

        self._store(mr, nr)
        asm.add(_LEFT, -moved)
        asm.add(_RIGHT, nr * self._kc - moved)

    def _accumulate_words(self, mr: int, nr: int, count: int) -> Iterator[Instruction]:
        """Both rows stay in registers while the columns pass, one at a time."""
        for offset in range(0, 4 * count, 4):
            lefts = [_widen(self._left, row * self._kc + offset) for row in range(mr)]
            for left in lefts:
                yield from left.code
            for column in range(nr):
                right = _widen(self._right, column * self._kc + offset)
                yield from right.code
                for row, left in enumerate(lefts):
                    total = _ACCUMULATORS[row][column]
                    for left_half, right_half in zip(left.halves, right.halves, strict=True):
                        yield op("smlad", total, left_half, right_half, total)

    def _accumulate_bytes(self, mr: int, nr: int, offsets: range) -> Iterator[Instruction]:
        """SMLABB reads only lower halves, so it does no harm that the zero point is also added to the upper."""
        for offset in offsets:
            lefts = [_byte(self._left, row * self._kc + offset) for row in range(mr)]
            rights = [_byte(self._right, column * self._kc + offset) for column in range(nr)]
            yield from (op("add", value, value, _LEFT_ZERO) for value in lefts)
            yield from (op("add", value, value, _RIGHT_ZERO) for value in rights)
            for row, column in np.ndindex(mr, nr):
                total = _ACCUMULATORS[row][column]
                yield op("smlabb", total, lefts[row], rights[column], total)

    def _store(self, mr: int, nr: int) -> None:
        asm = self._asm
        epilogue = self._epilogue
        outputs, multiplier, addend = _DATA[:3]
        asm.emit("ldr", outputs, self._outputs)
        asm.set(multiplier, self._multiplier)
        asm.set(addend, epilogue.addend)
        for row, column in np.ndindex(mr, nr):
            total = _ACCUMULATORS[row][column]
            asm.extend(epilogue.requantize(total, multiplier, addend))
            asm.emit(epilogue.store_mnemonic, total, Mem(outputs, (row * self._columns + column) * epilogue.itemsize))
        asm.add(outputs, nr * epilogue.itemsize)
        asm.emit("str", outputs, self._outputs)


def _widen(x: _Input, offset: int) -> _Widened:
    loaded = word(x.pointer, offset)
    even = temporary(loaded)
    widen = widen_mnemonic(x.tensor.dtype, adds=True)
    code = [op(widen, even, x.negated_zero, loaded), op(widen, loaded, x.negated_zero, loaded, byte_rotation(1))]
    return _Widened((even, loaded), code)


def _byte(x: _Input, offset: int) -> Value:
    return Value(load_mnemonic(x.tensor.dtype), Mem(x.pointer, offset))
