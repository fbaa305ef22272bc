"""The matrix product of two 8-bit tensors, as in attention: two rows by two columns at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import MOST_OFFSET, R, added
from qonnx_tools.codegen.drivers.geometry import alignment_of
from qonnx_tools.codegen.drivers.matmul import MATMUL, MatMulKernel
from qonnx_tools.codegen.isa.armv7em.assembler import ISA, Armv7em, load_of, widening_of, word
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.program.ops import MatMul
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Instruction, Mem, Shift, Value, op, temporary

_POINTERS, _FREE, _ZEROS, _SUMS = R[:2], R[2:8], R[8:10], R[10:]
_UNROLLED = 8
"""Words."""


@implements(MatMul, ISA)
@dataclass(frozen=True, eq=False)
class TensorMatMul(MatMulKernel):
    output: RequantizeEpilogue

    @classmethod
    def candidates(cls, op: MatMul, core: Core) -> Iterator[Self]:
        is_narrow = all(x.encoding.bits == 8 for x in op.inputs) and op.multipliers.values.size == 1
        is_near = max(op.inputs[0].shape[2], 2 * op.output.shape[2]) + 8 * _UNROLLED <= MOST_OFFSET
        if is_narrow and is_near and (output := RequantizeEpilogue.of(op.multipliers, op.bound, op.output.encoding)):
            yield cls(op, core, output)

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return [_Product(self.op, self.output).finish("multiply_tensors", MATMUL)]


class _Product(Armv7em):
    def __init__(self, layer: MatMul, output: RequantizeEpilogue) -> None:
        super().__init__()
        self._layer, self._output, self._y = layer, output, self.local(R[2])
        self._encodings = [x.encoding for x in layer.inputs]
        (_, rows, columns), depth = layer.output.shape, layer.inputs[0].shape[2]
        self._depth, self._size = depth, layer.output.encoding.dtype.itemsize
        for zero, x in zip(_ZEROS, self._encodings, strict=True):
            self.set(zero, (-x.zero_point & 0xFFFF) * 0x10001)
        for height in self._tiles(rows):
            for width in self._tiles(columns):
                self._tile(height, width)
            self.add(R[0], height * depth)
            self.add(R[1], -columns * depth)
            self.emit("ldr", R[2], self._y)
            self.add(R[2], (height - 1) * columns * self._size)
            self.emit("str", R[2], self._y)

    def _tiles(self, count: int) -> Iterator[int]:
        """Yields each size of tile, inside the loop that repeats it."""
        for trips, size in ((count // 2, 2), (count % 2, 1)):
            if trips:
                with self.repeat(trips, self.local(), R[2]):
                    yield size

    def _tile(self, height: int, width: int) -> None:
        output, (words, singles) = self._output, divmod(self._depth, 4)
        trips, rest = divmod(words, _UNROLLED) if words > _UNROLLED else (0, words)
        for x, count in zip(self._layer.inputs, (height, width), strict=True):
            self.charge_unaligned(count * words, 1 if singles else alignment_of(x))
        self.extend(op("mov", _SUMS[2 * row + column], 0) for row, column in product(range(height), range(width)))
        if trips:
            with self.repeat(trips, self.local(), R[2]):
                self.extend_allocated(self._words(height, width, _UNROLLED), _FREE)
                for pointer in _POINTERS:
                    self.add(pointer, 4 * _UNROLLED)
        code = [*self._words(height, width, rest), *self._bytes(height, width, range(4 * rest, 4 * rest + singles))]
        self.extend_allocated(code, _FREE)
        y, multiplier, addend = _FREE[:3]
        self.emit("ldr", y, self._y)
        self.set(multiplier, output.constants(self._layer.multipliers).item())
        self.set(addend, output.addend)
        for row, column in product(range(height), range(width)):
            total, offset = _SUMS[2 * row + column], (row * self._layer.output.shape[2] + column) * self._size
            self.extend([*output.code(total, multiplier, addend), op(output.clamp.store, total, Mem(y, offset))])
        self.extend([*added(y, y, width * self._size), op("str", y, self._y)])
        self.add(R[0], -4 * _UNROLLED * trips)
        self.add(R[1], width * self._depth - 4 * _UNROLLED * trips)

    def _words(self, height: int, width: int, count: int) -> Iterator[Instruction]:
        def centred(side: int, line: int, at: int) -> tuple[list[Instruction], list[Value]]:
            raw, name = word(_POINTERS[side], line * self._depth + at), widening_of(self._encodings[side], adds=True)
            halves = [temporary(raw), raw]
            return [op(name, half, _ZEROS[side], raw, Shift("ror", 8 * odd)) for odd, half in enumerate(halves)], halves

        for at in range(0, 4 * count, 4):
            rows = [centred(0, row, at) for row in range(height)]
            yield from (line for code, _ in rows for line in code)
            for column in range(width):
                code, halves = centred(1, column, at)
                yield from code
                for row, odd in product(range(height), (0, 1)):
                    yield op("smlad", _SUMS[2 * row + column], rows[row][1][odd], halves[odd], _SUMS[2 * row + column])

    def _bytes(self, height: int, width: int, places: range) -> Iterator[Instruction]:
        for at in places:
            sides = [
                [Value(load_of(x), Mem(pointer, line * self._depth + at)) for line in range(count)]
                for x, pointer, count in zip(self._encodings, _POINTERS, (height, width), strict=True)
            ]
            yield from (
                op("add", value, value, zero) for side, zero in zip(sides, _ZEROS, strict=True) for value in side
            )
            for row, column in product(range(height), range(width)):
                yield op("smlabb", _SUMS[2 * row + column], sides[0][row], sides[1][column], _SUMS[2 * row + column])
