"""Max and average pools. Their loops and registers are those of `window_loops`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qonnx_tools.codegen.drivers.pool import keeps_codes, keeps_sums
from qonnx_tools.codegen.drivers.rows import OutputRun
from qonnx_tools.codegen.isa.scalar.assembler import ISA, Condition, Scalar, assembler_for
from qonnx_tools.codegen.isa.scalar.epilogue import RequantizeEpilogue, epilogue_for
from qonnx_tools.codegen.isa.scalar.window_loops import Tap, WindowKernel, WindowReducer
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Multipliers
from qonnx_tools.program.ops import MaxPool, SumPool
from qonnx_tools.targets.instructions import Reg

_WINNING_SHARE = 0.3
"""Of the taps of a max pool, those that estimates take to beat all before them."""


@dataclass(frozen=True)
class _MinMaxReducer(WindowReducer):
    """Keeps the best code.

    One tap of one channel, for the maximum:

        ldrb  code, [x, #offset]
        cmp   code, best
        ble   1f
        mov   best, code
    1:
    """

    loses_if: Condition
    """How a code compares with the best so far, if it is no better."""
    worst_code: int

    def start(self, asm: Scalar, accumulators: Sequence[Reg], temporaries: Sequence[Reg], is_looped: bool) -> None:
        if is_looped:
            _set_all(asm, accumulators, self.worst_code, temporaries[0])

    def reduce(self, asm: Scalar, tap: Tap) -> None:
        if tap.is_first:
            asm.move(tap.accumulator, tap.code)
            return
        with asm.skip_if(tap.code, self.loses_if, tap.accumulator, run_share=_WINNING_SHARE):
            asm.move(tap.accumulator, tap.code)

    def outputs(self, asm: Scalar, accumulators: Sequence[Reg], temporaries: Sequence[Reg]) -> Iterator[Reg]:
        for best in accumulators:
            yield asm.in_register(best, temporaries[0])


@implements(MaxPool, ISA)
@dataclass(frozen=True, eq=False)
class ScalarMaxPool(WindowKernel[MaxPool]):
    algorithm = "max pool"

    def applies(self) -> bool:
        return keeps_codes(self.op) and self.op.output.encoding.bits <= 16

    def reducer(self, rows: range, columns: OutputRun) -> WindowReducer:
        x = self.op.inputs[0].encoding
        if self.op.least:
            return _MinMaxReducer(loses_if=">=", worst_code=x.high)
        return _MinMaxReducer(loses_if="<=", worst_code=x.low)


@dataclass(frozen=True, eq=False)
class _SumReducer(WindowReducer):
    """Adds up the codes, and requantizes each sum.

    One tap of one channel:

        ldrb  code, [x, #offset]
        add   sum, code
    """

    initial: int
    multipliers: Multipliers
    """The region's one."""
    epilogue: RequantizeEpilogue | None
    """None if the output holds the sums as they are."""

    def start(self, asm: Scalar, accumulators: Sequence[Reg], temporaries: Sequence[Reg], is_looped: bool) -> None:
        _set_all(asm, accumulators, self.initial, temporaries[0])

    def reduce(self, asm: Scalar, tap: Tap) -> None:
        asm.add(tap.accumulator, tap.accumulator, tap.code)

    def outputs(self, asm: Scalar, accumulators: Sequence[Reg], temporaries: Sequence[Reg]) -> Iterator[Reg]:
        spare, *others = temporaries
        constants = self.epilogue.load_per_tensor_constants(asm, self.multipliers, others) if self.epilogue else []
        for accumulator in accumulators:
            value = asm.in_register(accumulator, spare)
            if self.epilogue:
                self.epilogue.emit(asm, value, constants, spares=others[len(constants) :])
            yield value


@implements(SumPool, ISA)
@dataclass(frozen=True, eq=False)
class ScalarSumPool(WindowKernel[SumPool]):
    algorithm = "average pool"

    def applies(self) -> bool:
        op = self.op
        if keeps_sums(op):
            return op.inputs[0].encoding.bits <= 16
        distinct = np.unique(op.multipliers.values).tolist()
        has_epilogues = all(self._epilogue(self._alone(multiplier)) for multiplier in distinct)
        return has_epilogues and self.is_regional(op.multipliers.values)

    def reducer(self, rows: range, columns: OutputRun) -> WindowReducer:
        multipliers = self._alone(self.in_region(self.op.multipliers.values, rows, columns)[0])
        epilogue = self._epilogue(multipliers)
        # Codes are added as they are, so the sums start without the zero point of every tap.
        initial = -len(rows) * len(columns.taps) * self.op.inputs[0].encoding.zero_point
        if epilogue:
            initial -= epilogue.per_tensor_origin(multipliers)
        return _SumReducer(initial, multipliers, epilogue)

    def _alone(self, multiplier: int) -> Multipliers:
        return Multipliers(np.array([multiplier]), self.op.multipliers.shift)

    def _epilogue(self, multipliers: Multipliers) -> RequantizeEpilogue | None:
        return epilogue_for(assembler_for(self.core), multipliers, self.op.bound, self.op.output.encoding)


def _set_all(asm: Scalar, accumulators: Sequence[Reg], value: int, spare: Reg) -> None:
    source = asm.in_register(asm.hoist(value), spare)
    for accumulator in accumulators:
        asm.move(accumulator, source)
