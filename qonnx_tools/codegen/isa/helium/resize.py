"""Interpolating the channels of one pixel of a linear Resize of an 8-bit image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.epilogue import HighWord
from qonnx_tools.codegen.drivers.resize import INTERPOLATE, TAP_BYTES, ResizeKernel, common_total_weight
from qonnx_tools.codegen.isa.helium.assembler import ISA, Helium, load_of, store_of
from qonnx_tools.codegen.isa.helium.epilogue import high_word, scaled
from qonnx_tools.codegen.isa.helium.formula import Formula
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.program.ops import Resize
from qonnx_tools.targets import Core
from qonnx_tools.targets.instructions import Mem, Operand, op

_TAPS, _Y, _POINTERS, _WEIGHTS = R[0], R[1], R[2:6], R[6:10]


@implements(Resize, ISA)
@dataclass(frozen=True, eq=False)
class HeliumResize(ResizeKernel):
    form: HighWord
    total_weight: int
    """Of each pixel's taps. Since it is the same for all, the zero point is one constant."""

    @classmethod
    def candidates(cls, op: Resize, core: Core) -> Iterator[Self]:
        axes = op.rows.weights, op.columns.weights
        is_linear = axes[0].shape[1] * axes[1].shape[1] <= len(_POINTERS)
        total_weight = common_total_weight(op)
        is_narrow = op.inputs[0].encoding.bits == 8 and op.output.encoding.bits <= 16
        if is_linear and total_weight and is_narrow and (form := high_word(op.multipliers, op.bound)):
            yield cls(op, core, form, total_weight)

    @cached_property
    def routines(self) -> Sequence[Routine]:
        layer, asm, formula = self.op, Helium(), Formula(R[10:13])
        x = layer.inputs[0].encoding
        y = layer.output.encoding
        taps = list(zip(_POINTERS, _WEIGHTS, strict=True))[: self.tap_count]
        total: Operand = formula.vector(-x.zero_point * self.total_weight)
        for number, (pointer, weight) in enumerate(taps):
            asm.emit("ldrd", pointer, weight, Mem(_TAPS, TAP_BYTES * number))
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
        return [asm.finish("interpolate", INTERPOLATE)]
