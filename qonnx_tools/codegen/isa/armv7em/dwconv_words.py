"""Depthwise windows with few outputs, such as the one of a streaming step: nothing is unpacked ahead of use."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qonnx_tools.codegen.asm.thumb import R
from qonnx_tools.codegen.drivers.packing import filters, folded_bias, packed, result_bounds, words
from qonnx_tools.codegen.drivers.rows import OutputRun
from qonnx_tools.codegen.isa.armv7em.assembler import ISA, Armv7em, widening_of, word
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.isa.armv7em.window_loops import TABLE, WordWindow, Y
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, Shift, Value, op, temporary


@implements(Conv, ISA)
@dataclass(frozen=True, eq=False)
class WordDepthwise(WordWindow[Conv]):
    """In flash, for each word of channels: their biases, a word of weights for each tap, and their multipliers."""

    algorithm = "depthwise convolution"
    variant = "by words of channels"

    def applies(self) -> bool:
        op, x = self.op, self.op.inputs[0]
        is_plain = op.groups == len(op.weights) == x.shape[2] and not op.is_padded and x.dtype != np.uint16
        return super().applies() and is_plain and op.weight_bits <= x.encoding.bits and self._output is not None

    @cached_property
    def _output(self) -> RequantizeEpilogue | None:
        return RequantizeEpilogue.of(self.op.multipliers, int(result_bounds(self.op).max()), self.op.output.encoding)

    @cached_property
    def tables(self) -> Sequence[Array]:
        op, bits, output = self.op, self.op.inputs[0].encoding.bits, self._output
        assert output is not None
        lanes = np.arange(32 // bits)
        channels = np.arange(0, op.groups, len(lanes)).clip(0, op.groups - len(lanes))[:, None] + lanes
        taps = packed(filters(op)[channels].swapaxes(1, 2), bits)
        return [words([np.hstack([folded_bias(op)[channels], taps, output.constants(op.multipliers)[channels]])])]

    def _word(self, asm: Armv7em, rows: range, columns: OutputRun) -> None:
        output, lanes = self._output, 32 // self.op.inputs[0].encoding.bits
        assert output is not None
        sums, free = R[4 : 4 + lanes], R[4 + lanes : 12]
        asm.emit("ldm", f"{TABLE.name}!", list(sums))
        for taps in self._taps(asm, len(rows), len(columns.taps)):
            pairs = ((tap, word(TABLE, 4 * number)) for number, tap in enumerate(taps))
            asm.extend_allocated([line for pair in pairs for line in self._products(sums, *pair)], free)
            asm.add(TABLE, 4 * len(taps))
        if output.addend:
            asm.set(free[0], output.addend)
        multipliers = [word(TABLE, 4 * lane) for lane in range(lanes)]
        code = output.stored([sums], multipliers, [0] * lanes, free[0], [Mem(Y)], as_words=False)
        asm.extend_allocated(code, free[bool(output.addend) :])
        asm.add(TABLE, 4 * lanes)

    def _products(self, sums: Sequence[Reg], values: Value, weights: Value) -> list[Instruction]:
        def halves(totals: Sequence[Reg], *pair: Value) -> list[Instruction]:
            return [op(name, total, *pair, total) for name, total in zip(("smlabb", "smlatt"), totals, strict=True)]

        if len(sums) == 2:
            return halves(sums, values, weights)
        widen, code = widening_of(self.op.inputs[0].encoding), []
        for odd, (x, w) in enumerate(((temporary(values), temporary(weights)), (values, weights))):
            code += [op(widen, x, values, Shift("ror", 8 * odd)), op("sxtb16", w, weights, Shift("ror", 8 * odd))]
            code += halves(sums[odd::2], x, w)
        return code
