"""Depthwise convolution of any size, eight channels at a time.

A record has the sums' starting values, the weights of each tap, the multipliers and, for scattering, the offsets.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import Tuned
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.indirection import indirect_overlap_offset
from qonnx_tools.codegen.drivers.packing import fill_codes, filters, folded_bias, packed, result_bounds, words
from qonnx_tools.codegen.drivers.rows import OutputRun, first_input, runs_along, sees_image
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.isa.helium.assembler import ISA, VECTOR_BYTES, load_of
from qonnx_tools.codegen.isa.helium.epilogue import LANES, RequantizeEpilogue, even_then_odd
from qonnx_tools.codegen.isa.helium.window_loops import (
    CONSTANTS,
    RECORD,
    TOTALS,
    Part,
    Sweep,
    SweepKernel,
    Tap,
    WindowReducer,
    scattered,
)
from qonnx_tools.codegen.kernel import Call, implements
from qonnx_tools.fixedpoint import Array, Integers
from qonnx_tools.program import Tensor
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core, Work
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, op, temporary

_ZERO_POINT, _LIFT, _HALF, _CARRIES = CONSTANTS
_LOW_SHARE = 0.8
"""Of the taps, those in rows of the image. At or below this, leaving out the others may be worth further tables."""
_LIFTED = 0x3FFF
"""Added to any product of two bytes, this gives a positive int16. A tap without a partner needs that."""


@dataclass(frozen=True)
class _Products(WindowReducer):
    output: RequantizeEpilogue
    weight_type: np.dtype[np.generic]
    scatters: bool

    @property
    def constants(self) -> Mapping[Reg, int]:
        return {_ZERO_POINT: self.output.encoding.zero_point}

    @abstractmethod
    def arrange(self, weights: Integers, bias: Integers, taps: Sequence[int]) -> tuple[Integers, Integers]:
        """The weights and the starting values to store. `taps` counts those of each call of `take`."""

    def start(self, pixels: int) -> Part:
        totals = (pair for totals in TOTALS[:pixels] for pair in enumerate(totals))
        return Part([op("vldrw.u32", total, Mem(RECORD, VECTOR_BYTES * n)) for n, total in totals], 2 * VECTOR_BYTES)

    def finish(self, places: Sequence[Mem], at: int) -> Part:
        *multipliers, offsets = vectors = [temporary(("finish", n)) for n in range(3)]
        vectors = vectors[: 2 + self.scatters]
        code = [op("vldrw.u32", vector, Mem(RECORD, at + VECTOR_BYTES * n)) for n, vector in enumerate(vectors)]
        for totals, place in zip(TOTALS, places, strict=False):
            code += [*self._separated(*totals), *self.output.code(totals, multipliers, _ZERO_POINT)]
            plain = [op(self.output.store, totals[0], place)]
            code += scattered(self.output.store, totals[0], place, offsets) if self.scatters else plain
        return Part(code, VECTOR_BYTES * len(vectors))

    def _separated(self, even: Reg, odd: Reg) -> list[Instruction]:
        return []

    @property
    def _tap_bytes(self) -> int:
        return LANES * self.weight_type.itemsize

    def _weight(self, vector: Operand, offset: int) -> Instruction:
        return op(load_of(self.weight_type, 16), vector, Mem(RECORD, offset))


@dataclass(frozen=True)
class _Widening(_Products):
    """Products of 32 bits, for any codes and weights that fit an int16."""

    def arrange(self, weights: Integers, bias: Integers, taps: Sequence[int]) -> tuple[Integers, Integers]:
        return weights, bias

    def take(self, taps: Sequence[Sequence[Tap]], at: int) -> Part:
        code = []
        for number, tap in enumerate(taps):
            weight = temporary(number)
            code.append(self._weight(weight, at + number * self._tap_bytes))
            for seen, totals in zip(tap, TOTALS, strict=False):
                code += seen.fetch
                for half, total in zip("bt", totals, strict=True):
                    product = temporary(("product", number, total))
                    code += [
                        op(f"vmull{half}.s16", product, seen.vector, weight),
                        op("vadd.i32", total, total, product),
                    ]
        return Part(code, len(taps) * self._tap_bytes)


@dataclass(frozen=True)
class _Paired(_Products):
    """Products of 16 bits, for int8 codes and weights, which take half the multiplications.

    The products of two taps are made positive and subtracted as words, the second tap's weights being negated.
    Each word is then exactly `65536 * odd + even` for two neighbouring channels, with `|even| < 32768`.
    One total sums these words, and the other their rounded upper halves, which are the odd channels.
    """

    @staticmethod
    def holds(op: Conv) -> bool:
        """Two neighbouring taps have to fit an int16. The odd channels' total saturates, so it must not wrap."""
        sizes = np.abs(filters(op))
        pairs_fit = op.weight_bits <= 8 and (sizes[:, 1:] + sizes[:, :-1] < 256).all()
        return bool(op.inputs[0].dtype == np.int8 and pairs_fit and op.bound < 1 << 29)

    @property
    def constants(self) -> Mapping[Reg, int]:
        return {**super().constants, _LIFT: _LIFTED, _HALF: 1 << 15, _CARRIES: -(1 << 16)}

    def arrange(self, weights: Integers, bias: Integers, taps: Sequence[int]) -> tuple[Integers, Integers]:
        signs = np.concatenate([np.resize([1, -1], count) for count in taps])
        starts = bias - _LIFTED * sum(count % 2 for count in taps)
        starts[0::2] += starts[1::2] << 16
        return weights * signs, starts

    def take(self, taps: Sequence[Sequence[Tap]], at: int) -> Part:
        code, firsts = list[Instruction](), list[Operand]()
        for number, tap in enumerate(taps):
            weight = temporary(number)
            code.append(self._weight(weight, at + number * self._tap_bytes))
            is_alone = number == len(taps) - 1 and not number % 2
            for pixel, (seen, (both, odd)) in enumerate(zip(tap, TOTALS, strict=False)):
                product, other = (weight, seen.vector) if seen.is_kept else (seen.vector, weight)
                code += [*seen.fetch, op("vmlas.s16", product, other, _LIFT if is_alone else _HALF)]
                if number % 2:
                    code.append(op("vsub.i32", firsts[pixel], firsts[pixel], product))
                    product = firsts[pixel]
                elif not is_alone:
                    firsts[pixel:] = [product]
                    continue
                code += [op("vqrdmlah.s32", odd, product, _HALF), op("vadd.i32", both, both, product)]
        return Part(code, len(taps) * self._tap_bytes)

    def _separated(self, even: Reg, odd: Reg) -> list[Instruction]:
        return [op("vmla.s32", even, odd, _CARRIES)]


@implements(Conv, ISA)
@dataclass(frozen=True, eq=False)
class Depthwise(SweepKernel[Conv]):
    products: _Products

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        source, multiplier = op.inputs[0].dtype, len(op.weights) // op.groups
        if not op.is_depthwise or source not in (np.int8, np.uint8, np.int16) or op.weight_bits > 16 or multiplier > 16:
            return
        fill, output = fill_codes(op), RequantizeEpilogue.of(op.multipliers, result_bounds(op), op.output.encoding)
        if fill is None or (fill != fill[0]).any() or not output:
            return
        largest = int(np.abs(op.weights).max())
        kind = _Paired if _Paired.holds(op) else _Widening
        products = kind(source, int(fill[0]), output, np.dtype(np.int8 if largest < 128 else np.int16), multiplier > 1)
        for image, sweep in Sweep.variants(Image.of(op, op.window), products):
            yield cls(op, core, image, sweep, products)

    algorithm = "depthwise convolution"

    @property
    def variant(self) -> str:
        return "16-bit products" if isinstance(self.products, _Paired) else "32-bit products"

    @cached_property
    def tables(self) -> Sequence[Array]:
        op, sweep, products = self.op, self.sweep, self.products
        lanes = np.add.outer(sweep.groups, np.arange(LANES)).clip(0, sweep.channels - 1)
        channels = np.add.outer(np.arange(self.multiplier), lanes * self.multiplier).ravel()
        taps = [rows * sweep.window.size[1] for rows, trips in sweep.segments for _ in range(trips)]
        weights, starts = products.arrange(filters(op)[channels], folded_bias(op)[channels], taps)
        bits, records = 8 * products.weight_type.itemsize, len(channels) // LANES
        by_tap = weights.reshape(records, LANES, -1).swapaxes(1, 2).reshape(records, -1, 32 // bits)
        multipliers = products.output.constants(op.multipliers)[channels]
        offsets = packed(np.arange(LANES).reshape(-1, 2) * self.multiplier * op.output.dtype.itemsize, 16)
        fields = [even_then_odd(starts), packed(by_tap, bits), even_then_odd(multipliers)]
        return [words([np.hstack(fields + [np.tile(offsets, (records, 1))] * products.scatters)])]


@implements(Conv, ISA)
@dataclass(frozen=True, eq=False)
class LowDepthwise(Tuned[Conv]):
    """For an image so low that much of the window is padding. Each run of rows is a layer with a window cut to size."""

    parts: tuple[Depthwise, ...]

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        image = Image.of(op, op.window)
        if not (op.is_depthwise and image.window == op.window and sees_image(image)):
            return
        runs = runs_along(image, 0, image.result[0])
        if sum(run.length * len(run.taps) for run in runs) <= _LOW_SHARE * image.result[0] * op.window.size[0]:
            choices = [list(Depthwise.candidates(_cut(op, run), core)) for run in runs]
            if all(choices):
                yield cls(op, core, tuple(min(each, key=lambda kernel: kernel.cost.cycles) for each in choices))

    algorithm = "depthwise convolution"

    @property
    def variant(self) -> str:
        return f"{self.parts[0].variant}, without padding rows"

    @property
    def driver_bytes(self) -> int:
        return self.parts[0].driver_bytes * len({part.sweep for part in self.parts})

    @property
    def driver_stack(self) -> int:
        return self.parts[0].driver_stack

    @property
    def routines(self) -> Sequence[Routine]:
        return [routine for part in self.parts for routine in part.routines]

    @property
    def tables(self) -> Sequence[Array]:
        return [table for part in self.parts for table in part.tables]

    @property
    def scratch(self) -> int:
        return max(part.scratch for part in self.parts)

    @property
    def work(self) -> Work:
        return Work.total(part.work for part in self.parts)

    def overlap_offset(self, index: int) -> int | None:
        return indirect_overlap_offset(self.op, max(part.sweep.tile for part in self.parts))

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        def moved(pointer: str, whole: Tensor, part: Tensor) -> str:
            return f"({pointer} + {(part.offset - whole.offset) // whole.dtype.itemsize})"

        statements = []
        for part in self.parts:
            x, y = (
                moved(call.inputs[0], *self.op.inputs, *part.op.inputs),
                moved(call.output, self.op.output, part.op.output),
            )
            statements.append(part.emit(unit, Call((x,), y, call.scratch)))
        return "\n".join(statements)


def _cut(op: Conv, run: OutputRun) -> Conv:
    """The rows of a run. What the padding above and below would add is in the bias."""
    (x,), y, window, kept = op.inputs, op.output, op.window, op.weights[:, run.taps.start : run.taps.stop]
    first = first_input(Image.of(op, window), 0, run)
    window = replace(window, size=(len(run.taps), window.size[1]), padding=(0, window.padding[1]))
    seen = x.part(first * x.size // x.shape[0], ((run.length - 1) * window.stride[0] + window.span(0), *x.shape[1:]))
    result = y.part(run.first * y.size // y.shape[0], (run.length, *y.shape[1:]))
    dropped = (op.weights.sum((1, 2, 3)) - kept.sum((1, 2, 3))) * op.fill.repeat(len(kept) // op.groups)
    return replace(op, inputs=(seen,), output=result, window=window, weights=kept, bias=op.bias + dropped)
