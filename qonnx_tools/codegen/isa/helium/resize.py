"""Linear resizing of 8-bit images: C finds each output's taps, and assembly blends their channels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.base import Tuned
from qonnx_tools.codegen.drivers.epilogue import HighWord
from qonnx_tools.codegen.drivers.resize import tap_tables
from qonnx_tools.codegen.emit.unit import TranslationUnit, render
from qonnx_tools.codegen.isa.helium.assembler import ISA, Helium, load_of, store_of
from qonnx_tools.codegen.isa.helium.epilogue import high_word, scaled
from qonnx_tools.codegen.isa.helium.formula import Formula
from qonnx_tools.codegen.kernel import Call, implements
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Resize
from qonnx_tools.targets import Core, Work
from qonnx_tools.targets.instructions import Mem, Operand, op

_TAPS, _Y, _POINTERS, _WEIGHTS = R[0], R[1], R[2:6], R[6:10]
_DRIVER = """
    void NAME(const uint8_t *x, uint8_t *y, const int32_t *rows, const int32_t *columns, int32_t height) {
        struct { const uint8_t *x; int32_t weight; } taps[{{down * across}}];
        for (; height--; rows += {{2 * down}}) {
            const int32_t *column = columns;
            for (int32_t left = {{width}}; left--; column += {{2 * across}}, y += {{out_step}}) {
    % for i in range(down)
    % for j in range(across)
                taps[{{i * across + j}}].x = x + rows[{{2 * i}}] + column[{{2 * j}}];
                taps[{{i * across + j}}].weight = rows[{{2 * i + 1}}] * column[{{2 * j + 1}}];
    % endfor
    % endfor
                {{blend}}(taps, y);
            }
        }
    }
"""


@implements(Resize, ISA)
@dataclass(frozen=True, eq=False)
class Blend(Tuned[Resize]):
    form: HighWord

    algorithm = "resize"
    driver_bytes = 160
    driver_stack = 80

    @classmethod
    def candidates(cls, op: Resize, core: Core) -> Iterator[Self]:
        axes = op.rows.weights, op.columns.weights
        is_linear = axes[0].shape[1] * axes[1].shape[1] <= len(_POINTERS)
        is_even = not any(np.ptp(weights.sum(axis=1)) for weights in axes)  # Then the zero point is one constant.
        is_narrow = op.inputs[0].encoding.bits == 8 and op.output.encoding.bits <= 16
        if is_linear and is_even and is_narrow and (form := high_word(op.multipliers, op.bound)):
            yield cls(op, core, form)

    @cached_property
    def tables(self) -> Sequence[Array]:
        return tap_tables(self.op, np.int32)

    @cached_property
    def routines(self) -> Sequence[Routine]:
        layer, asm, formula = self.op, Helium(), Formula(R[10:13])
        x, y, (rows, columns) = layer.inputs[0].encoding, layer.output.encoding, self.tables
        taps = list(zip(_POINTERS, _WEIGHTS, strict=True))[: rows.shape[1] * columns.shape[1]]
        total: Operand = formula.vector(-x.zero_point * int(rows[0, :, 1].sum()) * int(columns[0, :, 1].sum()))
        for number, (pointer, weight) in enumerate(taps):
            asm.emit("ldrd", pointer, weight, Mem(_TAPS, 8 * number))
            total = formula.update(
                "vmla.s32", total, formula.new(load_of(x.dtype, 32), Mem(pointer, 4, "after")), weight
            )
        formula.code += scaled(self.form, total, formula.vector(self.form.words(layer.multipliers).item()))
        codes = formula.finished(total, y)
        formula.code.append(op(store_of(y.bits, 32), codes, Mem(_Y, 4 * y.dtype.itemsize, "after")))
        asm.extend(formula.constants(_TAPS))
        asm.set(_TAPS, layer.output.shape[2])
        with asm.over_lanes(_TAPS, layer.output.shape[2], 32):
            asm.block(formula.code, formula.free[:2])
        return [asm.finish("blend", ("const void *taps", "void *y"))]

    @property
    def work(self) -> Work:
        return Work(operations=30) + self.op.output.shape[0] * self.op.output.shape[1] * (
            self.routines[0].work() + Work(operations=30)
        )

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        (height, width, _), (rows, columns) = self.op.output.shape, self.tables
        sizes = {
            "down": rows.shape[1],
            "across": columns.shape[1],
            "out_step": self.op.output.nbytes // height // width,
        }
        text = render(_DRIVER, width=width, blend=self.routines[0].add_to(unit), **sizes)
        pointers = f"(const void *){call.inputs[0]}, (void *){call.output}"
        tables = ", ".join(unit.constant("taps", table) for table in self.tables)
        return f"{unit.function('resample', text)}({pointers}, {tables}, {height});"
