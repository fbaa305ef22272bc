"""The matrix product of two tensors, as in attention: a row by four columns at a time.

Neither operand is packed, and there is no table. The right one is transposed, so a column's elements are adjacent.
Registers:

    left, right     the next elements of the row, and of the tile's first column
    value, spare    temporaries
    held            four elements of the row, less their zero point, which all the tile's columns use
    accumulators    one for each of four columns; for long sums, a low word and a coarse sum for each of two

The end of the inner loop and the output take the registers that are left, and then the stack. After loading the held
elements, the inner loop has this for each column and each of them:

    ldrb  value, [right, #offset]
    subs  value, #zero_point
    muls  value, held, value
    add   accumulator, value
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from qonnx_tools.codegen.asm.cursor import Cursor
from qonnx_tools.codegen.asm.loops import split_loop
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.matmul import MATMUL, MatMulKernel
from qonnx_tools.codegen.isa.scalar.assembler import ISA, assembler_for
from qonnx_tools.codegen.isa.scalar.epilogue import INT32_LIMIT, HighWordEpilogue, RequantizeEpilogue, epilogue_for
from qonnx_tools.codegen.isa.scalar.epilogue_long import COARSE_SHIFT, long_epilogue, requantize_long
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.program.ops import MatMul
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Reg

_ACCUMULATORS = 4
_UNROLL = 4
"""The elements of the row that an iteration of the inner loop holds."""


@implements(MatMul, ISA)
@dataclass(frozen=True, eq=False)
class ScalarMatMul(MatMulKernel):
    epilogue: RequantizeEpilogue
    is_long: bool
    """Whether the sums are kept as `epilogue_long` says."""

    @classmethod
    def candidates(cls, op: MatMul, core: Core) -> Iterator[Self]:
        kc = op.inputs[0].shape[2]
        y = op.output.encoding
        if epilogue := epilogue_for(assembler_for(core), op.multipliers, op.bound, y):
            yield cls(op, core, epilogue, is_long=False)
            return
        each_product_fits = op.bound // kc < INT32_LIMIT
        if each_product_fits and (epilogue := long_epilogue(op.multipliers, op.bound, kc, y)):
            yield cls(op, core, epilogue, is_long=True)

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return [_MatMulWriter(self).write()]


class _Sum(NamedTuple):
    """The accumulators of one column."""

    low: Reg
    coarse: Reg | None = None


class _MatMulWriter:
    def __init__(self, kernel: ScalarMatMul) -> None:
        asm = assembler_for(kernel.core)()
        self._asm = asm
        self._op = kernel.op
        self._epilogue = kernel.epilogue
        self._kc = kernel.op.inputs[0].shape[2]

        self._left, self._right, y, self._spare = asm.arguments
        self._value = y
        self._held = asm.reserve_general(_UNROLL)
        accumulators = asm.reserve_accumulators(_ACCUMULATORS)
        if kernel.is_long:
            self._sums = [_Sum(low, coarse) for low, coarse in zip(accumulators[::2], accumulators[1::2], strict=True)]
        else:
            self._sums = [_Sum(low) for low in accumulators]
        self._row_end = asm.variable()
        self._y = asm.variable(y)

    def write(self) -> Routine:
        asm = self._asm
        _, rows, columns = self._op.output.shape
        left, right = self._op.inputs
        with asm.repeat(rows, asm.local(), self._spare):
            for tiles in split_loop(columns, len(self._sums)):
                sums = self._sums[: tiles.size]
                with asm.repeat(tiles.iterations, asm.local(), self._spare):
                    self._start(sums)
                    self._accumulate(sums)
                    self._requantize_and_store(sums)
            # On to the next row, and back to the first column.
            asm.add(self._left, self._left, self._kc * left.dtype.itemsize, self._spare)
            asm.add(self._right, self._right, -columns * self._kc * right.dtype.itemsize, self._spare)
        return asm.finish("matmul", MATMUL)

    def _start(self, sums: Sequence[_Sum]) -> None:
        """The epilogue of long sums has an origin of zero, so the same value starts a coarse sum too."""
        asm = self._asm
        initial = asm.in_register(-self._epilogue.per_tensor_origin(self._op.multipliers), self._value)
        for total in sums:
            asm.move(total.low, initial)
            if total.coarse:
                asm.move(total.coarse, initial)

    def _accumulate(self, sums: Sequence[_Sum]) -> None:
        """Leaves `left` at the start of the same row, and `right` at the next tile's first column."""
        asm = self._asm
        left_size, right_size = (x.dtype.itemsize for x in self._op.inputs)
        row = Cursor(asm, self._left, self._spare)
        columns = Cursor(asm, self._right, self._spare)
        iterations, remainder = divmod(self._kc, _UNROLL)
        if iterations:
            with asm.pointer_loop(self._left, _UNROLL * left_size, iterations, self._row_end, self._spare):
                self._multiply(row, columns, self._held, sums)
                row.restart(_UNROLL * left_size)
                columns.restart(_UNROLL * right_size)
        self._multiply(row, columns, self._held[:remainder], sums)
        looped = iterations * _UNROLL
        row.restart(-looped * left_size)
        columns.restart((len(sums) * self._kc - looped) * right_size)

    def _multiply(self, row: Cursor, columns: Cursor, held: Sequence[Reg], sums: Sequence[_Sum]) -> None:
        """Straight code for as many elements of the row as `held` has registers."""
        asm = self._asm
        value = self._value
        left, right = (x.encoding for x in self._op.inputs)
        for k, element in enumerate(held):
            row.load(element, k * left.dtype.itemsize, left.dtype)
            asm.add(element, element, -left.zero_point, self._spare)
        for column, total in enumerate(sums):
            for k, element in enumerate(held):
                columns.load(value, (column * self._kc + k) * right.dtype.itemsize, right.dtype)
                asm.add(value, value, -right.zero_point, self._spare)
                asm.multiply(value, value, element)
                asm.add(total.low, total.low, value)
                if total.coarse:
                    asm.shift("asr", value, value, COARSE_SHIFT)
                    asm.add(total.coarse, total.coarse, value)

    def _requantize_and_store(self, sums: Sequence[_Sum]) -> None:
        asm = self._asm
        epilogue = self._epilogue
        dtype = self._op.output.dtype
        constants = epilogue.load_per_tensor_constants(asm, self._op.multipliers, self._held)
        spares = self._held[len(constants) :]
        y = Cursor(asm, asm.in_register(self._y, self._value))
        for column, total in enumerate(sums):
            code = asm.in_register(total.low, self._spare)
            if total.coarse:
                assert isinstance(epilogue, HighWordEpilogue)
                requantize_long(asm, epilogue, low=code, coarse=total.coarse, multiplier=constants[0], spares=spares)
            else:
                epilogue.emit(asm, code, constants, spares)
            y.store(code, column * dtype.itemsize, dtype)
        y.restart(len(sums) * dtype.itemsize)
        asm.move(self._y, y.register)
