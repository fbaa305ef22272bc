"""Pools, a word of channels at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from qonnx_tools.codegen.asm.thumb import R, constant
from qonnx_tools.codegen.drivers.pool import keeps_codes, keeps_sums
from qonnx_tools.codegen.drivers.rows import OutputRun
from qonnx_tools.codegen.isa.armv7em.assembler import ISA, Armv7em, store_of, widening_of
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.isa.armv7em.window_loops import WordWindow, X, Y
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.program.ops import MaxPool, SumPool
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, Shift, Value, op


@implements(MaxPool, ISA)
@dataclass(frozen=True, eq=False)
class Extreme(WordWindow[MaxPool]):
    algorithm = "max pool"

    def applies(self) -> bool:
        return super().applies() and keeps_codes(self.op)

    def _word(self, asm: Armv7em, rows: range, columns: OutputRun) -> None:
        x, (best, spare) = self.op.inputs[0].encoding, R[4:6]
        asm.emit("ldr", best, Mem(X))
        for taps in self._taps(asm, len(rows), len(columns.taps)):
            code = []
            for tap in taps[len(taps) == len(rows) * len(columns.taps) :]:
                order = (best, tap) if self.op.least else (tap, best)
                code += [op(f"{'us'[x.signed]}sub{x.bits}", spare, *order), op("sel", best, tap, best)]
            asm.extend_allocated(code, R[6:13])
        asm.emit("str", best, Mem(Y))


@implements(SumPool, ISA)
@dataclass(frozen=True, eq=False)
class Sum(WordWindow[SumPool]):
    algorithm = "average pool"

    @cached_property
    def _output(self) -> RequantizeEpilogue | None:
        return RequantizeEpilogue.of(self.op.multipliers, self.op.bound, self.op.output.encoding)

    def applies(self) -> bool:
        has_output = self.op.bound < 1 << 31 and (keeps_sums(self.op) or self._output is not None)
        return super().applies() and has_output and self.is_regional(self.op.multipliers.values)

    def _word(self, asm: Armv7em, rows: range, columns: OutputRun) -> None:
        x, count = self.op.inputs[0].encoding, len(rows) * len(columns.taps)
        sums, halves = R[4 : 4 + 32 // x.bits], R[8:10]
        if x.bits == 16:
            self._start(asm, sums, -count * x.zero_point)
            for taps in self._taps(asm, len(rows), len(columns.taps)):
                asm.extend_allocated([line for tap in taps for line in self._spread(sums, tap)], R[6:13])
        elif count * max(x.reach, -x.low, x.high) < 1 << 15:
            self._start(asm, halves, (-count * x.zero_point & 0xFFFF) * 0x10001)
            for taps in self._taps(asm, len(rows), len(columns.taps)):
                asm.extend_allocated(self._in_halves(halves, taps), (*sums, *R[10:13]))
            asm.extend(op("sxth", total, halves[n % 2], Shift("ror", 16 * (n // 2))) for n, total in enumerate(sums))
        else:
            self._start(asm, sums, -count * x.zero_point)
            for taps in self._taps(asm, len(rows), len(columns.taps)):
                asm.extend_allocated(self._in_halves(halves, taps, restarts=True), R[10:13])
                asm.extend(line for n, half in enumerate(halves) for line in self._spread(sums[n::2], half))
        self._store(asm, sums, self.in_region(self.op.multipliers.values, rows, columns)[0])

    def _start(self, asm: Armv7em, registers: Sequence[Reg], value: int) -> None:
        asm.set(registers[0], value)
        asm.extend(op("mov", register, registers[0]) for register in registers[1:])

    def _in_halves(self, halves: Sequence[Reg], taps: list[Value], restarts: bool = False) -> list[Instruction]:
        x, code = self.op.inputs[0].encoding, []
        for number, tap in enumerate(taps):
            adds = bool(number) or not restarts
            for odd, half in enumerate(halves):
                code.append(op(widening_of(x, adds), half, *[half] * adds, tap, Shift("ror", 8 * odd)))
        return code

    def _spread(self, sums: Sequence[Reg], halves: Reg | Value) -> list[Instruction]:
        name = "sxtah" if self.op.inputs[0].encoding.signed else "uxtah"
        return [op(name, total, total, halves, Shift("ror", 16 * number)) for number, total in enumerate(sums)]

    def _store(self, asm: Armv7em, sums: Sequence[Reg], multiplier: int) -> None:
        output, y = self._output, self.op.output.encoding
        if output:
            asm.set(R[8], multiplier << output.form.widen)
            asm.extend(constant(R[9], output.addend) if output.addend else [])
        for number, total in enumerate(sums):
            asm.extend(output.code(total, R[8], R[9]) if output else [])
            asm.emit(store_of(y.bits), total, Mem(Y, number * y.dtype.itemsize))
