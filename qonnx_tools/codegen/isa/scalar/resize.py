"""Resizing by blending: C lists the pixels that an output blends, and assembly goes through the channels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.cursor import Cursor
from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import Tuned
from qonnx_tools.codegen.drivers.resize import tap_tables
from qonnx_tools.codegen.emit.unit import TranslationUnit, render
from qonnx_tools.codegen.isa.scalar.assembler import ISA, assembler_for
from qonnx_tools.codegen.isa.scalar.epilogue import RequantizeEpilogue, scaling_for
from qonnx_tools.codegen.kernel import Call, implements
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Resize
from qonnx_tools.targets import Core, Work

_CHANNELS = 4
_BLEND = ("const void *x", "void *y", "const uint32_t *taps", "uint32_t weight")
_DRIVER = """
    void NAME(const void *x, uint8_t *y, const uint32_t *rows, const uint32_t *columns, uint32_t *taps, int32_t count) {
        for (; count--; rows += {{2 * down}}) {
            for (int32_t column = 0; column < {{2 * across * width}}; column += {{2 * across}}, y += {{out_bytes}}) {
                uint32_t *tap = taps, total = 0;
                for (int32_t i = 0; i < {{2 * down}}; i += 2) {
                    for (int32_t j = column; j < column + {{2 * across}}; j += 2) {
                        *tap++ = rows[i] + columns[j];
                        total += *tap++ = rows[i + 1] * columns[j + 1];
                    }
                }
                {{blend}}(x, y, taps, total);
            }
        }
    }
"""


@implements(Resize, ISA)
@dataclass(frozen=True, eq=False)
class Blend(Tuned[Resize]):
    """A tap is an offset in bytes and a weight."""

    algorithm = "resize"
    driver_bytes = 140
    driver_stack = 48
    scaling: RequantizeEpilogue

    @classmethod
    def candidates(cls, op: Resize, core: Core) -> Iterator[Self]:
        if scaling := scaling_for(assembler_for(core), op.multipliers, op.bound, op.output.encoding):
            yield cls(op, core, scaling)

    @property
    def _taps(self) -> int:
        return int(self.op.rows.weights.shape[1] * self.op.columns.weights.shape[1])

    @property
    def scratch(self) -> int:
        return 8 * self._taps

    @cached_property
    def tables(self) -> Sequence[Array]:
        return tap_tables(self.op, np.uint32)

    @property
    def work(self) -> Work:
        return (
            (self.routines[0].work() + Work(operations=16 * self._taps + 20))
            * self.op.output.shape[0]
            * self.op.output.shape[1]
        )

    @cached_property
    def routines(self) -> Sequence[Routine]:
        asm, source, result = assembler_for(self.core)(), self.op.inputs[0].encoding, self.op.output.dtype
        x, y, taps, start = asm.arguments
        value, *rest = *asm.take(4), taps
        sums, (pixel, weight, *_) = asm.accumulators(_CHANNELS), rest
        asm.combine("mul", start, start, -source.zero_point, value)
        asm.add(start, start, -int(self.scaling.origins(self.op.multipliers)[0]), value)
        end, first, tiles, out = asm.keep(), asm.keep(taps), asm.keep(), Cursor(asm, y)
        whole, left = divmod(self.op.output.shape[2], _CHANNELS)
        for times, totals in ((whole, sums), (1, sums[:left])):
            if times and totals:
                with asm.repeat(times, tiles, value):
                    for total in totals:
                        asm.move(total, start)
                    asm.move(taps, first)
                    with asm.sweep(taps, 8, self._taps, end, value):
                        asm.load_words([pixel, weight], listed := Cursor(asm, taps), 0)
                        listed.restart(8)
                        asm.add(pixel, pixel, x)
                        for channel, total in enumerate(totals):
                            Cursor(asm, pixel).load(value, channel * source.dtype.itemsize, source.dtype)
                            asm.combine("mul", value, value, weight)
                            asm.add(total, total, value)
                    constants = self.scaling.fetch(asm, self.op.multipliers, rest)
                    for channel, total in enumerate(totals):
                        self.scaling.form.emit(asm, code := asm.fetch(total, value), constants, rest[len(constants) :])
                        out.store(code, channel * result.itemsize, result)
                    out.restart(len(totals) * result.itemsize)
                    asm.add(x, x, len(totals) * source.dtype.itemsize)
        return [asm.finish("blend", _BLEND)]

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        op, y = self.op, self.op.output
        text = render(
            _DRIVER,
            down=op.rows.weights.shape[1],
            across=op.columns.weights.shape[1],
            width=y.shape[1],
            out_bytes=y.shape[2] * y.dtype.itemsize,
            blend=self.routines[0].add_to(unit),
        )
        tables = ", ".join(unit.constant("taps", table) for table in self.tables)
        arguments = f"{call.inputs[0]}, (void *){call.output}, {tables}, {call.scratch}, {y.shape[0]}"
        return f"{unit.function('resample', text)}({arguments});"
