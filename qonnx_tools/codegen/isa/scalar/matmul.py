"""The matrix product of two tensors, as in attention: a row by a few columns at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from qonnx_tools.codegen.asm.cursor import Cursor
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.matmul import MATMUL, MatMulKernel
from qonnx_tools.codegen.isa.scalar.assembler import ISA, assembler_for
from qonnx_tools.codegen.isa.scalar.epilogue import HighProduct, RequantizeEpilogue, scaling_for
from qonnx_tools.codegen.isa.scalar.gemm_long import ROUGH_SHIFT, emit_long, long_scaling
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.program.ops import MatMul
from qonnx_tools.targets import Core

_SUMS = 4


@implements(MatMul, ISA)
@dataclass(frozen=True, eq=False)
class TensorMatMul(MatMulKernel):
    scaling: RequantizeEpilogue
    is_long: bool

    @classmethod
    def candidates(cls, op: MatMul, core: Core) -> Iterator[Self]:
        depth, y = op.inputs[0].shape[2], op.output.encoding
        if scaling := scaling_for(assembler_for(core), op.multipliers, op.bound, y):
            yield cls(op, core, scaling, False)
        elif op.bound // depth < 1 << 31 and (scaling := long_scaling(op.multipliers, op.bound, depth, y)):
            yield cls(op, core, scaling, True)

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return [_Writer(self).asm.finish("multiply_tensors", MATMUL)]


class _Writer:
    """A few values of the row are held while the same few of each column go by."""

    def __init__(self, kernel: TensorMatMul) -> None:
        self._kernel, self.asm = kernel, (asm := assembler_for(kernel.core)())
        self._left, self._right, y, spare = asm.arguments
        self._data = [y, spare, *asm.take(4)]
        sums = asm.accumulators(_SUMS)
        self._sums = [sums[at : at + 1 + kernel.is_long] for at in range(0, _SUMS, 1 + kernel.is_long)]
        self._end, self._y = asm.keep(), asm.keep(y)
        (_, rows, columns), (left, right) = kernel.op.output.shape, kernel.op.inputs
        tiles, rest = divmod(columns, len(self._sums))
        with asm.repeat(rows, asm.local(), spare):
            for times, width in ((tiles, len(self._sums)), (1, rest)):
                if times and width:
                    with asm.repeat(times, asm.local(), spare):
                        self._tile(width)
                        self._store(width)
            asm.add(self._left, self._left, left.nbytes // (left.shape[0] * rows), spare)
            asm.add(self._right, self._right, -right.nbytes // right.shape[0], spare)

    def _tile(self, width: int) -> None:
        asm, (value, spare, *held) = self.asm, self._data
        depth, (left, right) = self._kernel.op.inputs[0].shape[2], (x.encoding for x in self._kernel.op.inputs)
        row, columns = Cursor(asm, self._left, spare), Cursor(asm, self._right, spare)
        start = asm.fetch(-int(self._kernel.scaling.origins(self._kernel.op.multipliers)[0]), value)
        for total in (total for sums in self._sums[:width] for total in sums):
            asm.move(total, start)

        def steps(count: int) -> None:
            for step, register in enumerate(held[:count]):
                row.load(register, step * left.dtype.itemsize, left.dtype)
                asm.add(register, register, -left.zero_point, spare)
            for column, sums in enumerate(self._sums[:width]):
                for step, register in enumerate(held[:count]):
                    columns.load(value, (column * depth + step) * right.dtype.itemsize, right.dtype)
                    asm.add(value, value, -right.zero_point, spare)
                    asm.combine("mul", value, value, register)
                    for total, shift in zip(sums, (0, ROUGH_SHIFT), strict=False):
                        asm.shift("signed", value, value, shift)
                        asm.add(total, total, value)

        trips, rest = divmod(depth, len(held))
        if trips:
            with asm.sweep(self._left, len(held) * left.dtype.itemsize, trips, self._end, spare):
                steps(len(held))
                row.restart(len(held) * left.dtype.itemsize)
                columns.restart(len(held) * right.dtype.itemsize)
        steps(rest)
        row.restart((rest - depth) * left.dtype.itemsize)
        columns.restart((rest + (width - 1) * depth) * right.dtype.itemsize)

    def _store(self, width: int) -> None:
        asm, scaling, dtype = self.asm, self._kernel.scaling, self._kernel.op.output.dtype
        pointer, spare, *rest = self._data
        constants = scaling.fetch(asm, self._kernel.op.multipliers, rest)
        spares, y = rest[len(constants) :], Cursor(asm, asm.fetch(self._y, pointer))
        for column, (total, *rough) in enumerate(self._sums[:width]):
            value = asm.fetch(total, spare)
            if rough and isinstance(scaling.form, HighProduct):
                emit_long(asm, scaling.form, value, rough[0], constants[0], spares)
            else:
                scaling.form.emit(asm, value, constants, spares)
            y.store(value, column * dtype.itemsize, dtype)
        y.restart(width * dtype.itemsize)
        asm.move(self._y, y.register)
