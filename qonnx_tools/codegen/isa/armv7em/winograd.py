"""Exact Winograd F(2x2, 3x3): 16 multiplications for a tile of four outputs, in place of 36.

The weights' transform is scaled to integers, so every sum comes out exactly four times too large.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import Tuned, driver_call
from qonnx_tools.codegen.drivers.border import copy_border_window, fill_table
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.packing import Words, fill_codes, folded_bias, packed, result_bounds, words
from qonnx_tools.codegen.emit.unit import TranslationUnit, render
from qonnx_tools.codegen.isa.armv7em.assembler import ISA, widening_of
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.codegen.isa.armv7em.winograd_routines import (
    POSITIONS,
    TILES,
    Layout,
    products,
    transform_input,
    transform_weights,
)
from qonnx_tools.codegen.kernel import Call, implements
from qonnx_tools.fixedpoint import Array, Integers
from qonnx_tools.program import Window
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core, Work

_SPREAD = np.array([[1, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 1]])
_FEWEST_CHANNELS = 8
_MOST_SCRATCH = 48 * 1024

_DRIVER = """
    void NAME(const uint8_t *x, uint8_t *y, const uint8_t *weights, uint8_t *scratch, const uint8_t *fill,
              int32_t top, int32_t rows, int32_t height) {
        typedef uint8_t *pointer __attribute__((may_alias));
        uint8_t *const spare = scratch + {{kernel.batches * layout.batch_bytes}};
        int32_t held = 0;
        /* A last tile that would overhang the output overlaps the one before it. */
        for (int32_t next_row = 0; next_row < rows; next_row += 2) {
            const int32_t out_row = next_row + 2 > rows ? rows - 2 : next_row, row = out_row - top;
            for (int32_t next = 0; next < {{columns}}; next += 2) {
                const int32_t pixel = next + 2 > {{columns}} ? {{columns - 2}} : next;
                const int32_t column = pixel - {{image.window.padding[1]}};
                uint8_t *const tile = scratch + (held >> 2) * {{layout.batch_bytes}} + (held & 3) * 4;
                if (row < 0 || row > height - 4 || column < 0 || column > {{image.source[1] - 4}}) {
                    {{stage}}(x, spare, fill, row, column, height);
                    {{transform_staged}}(spare, tile + {{layout.inputs_at}});
                } else {
                    const int32_t first = row * {{image.source[1]}} + column;
                    {{transform}}(x + first * {{image.pixel_bytes}}, tile + {{layout.inputs_at}});
                }
                pointer *const outputs = (void *)tile;
                outputs[0] = y + (out_row * {{columns}} + pixel) * {{image.out_bytes}}, outputs[1] = 0;
                if (++held < {{4 * kernel.batches}} && (next_row + 2 < rows || next + 2 < {{columns}})) continue;
    % if expand
                for (int32_t pair = 0; pair < {{pairs}}; pair++) {
                    const int32_t channel = 2 * pair + 2 > {{channels}} ? {{channels - 2}} : 2 * pair;
                    {{expand}}(weights + pair * {{pair_bytes}}, spare);
                    for (int32_t batch = 0; 4 * batch < held; batch++)
                        {{products}}(scratch + batch * {{layout.batch_bytes}}, spare, channel * {{size}}, 1);
                }
    % else
                {{products}}(scratch, weights, 0, {{channels // 2}});
    % if channels % 2
                {{products}}(scratch, weights + {{channels // 2 * pair_bytes}}, {{(channels - 2) * size}}, 1);
    % endif
    % endif
                held = 0;
            }
        }
    }
"""


@implements(Conv, ISA)
@dataclass(frozen=True, eq=False)
class Winograd(Tuned[Conv]):
    """Transformed weights take 3.6 times the flash. Transforming them at run time takes scratch and cycles instead."""

    image: Image
    layout: Layout
    addend: int
    is_stored: bool
    batches: int
    """The scratch holds this many times `TILES` tiles."""

    driver_bytes = 280
    driver_stack = 64

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        (channels, *size, depth), x, window = op.weights.shape, op.inputs[0].encoding, op.window
        is_plain = size == [3, 3] and window.stride == window.dilation == (1, 1) and op.groups == 1
        is_narrow = x.bits == 8 and op.weight_bits <= 8 and fill_codes(op) is not None
        if not (is_plain and is_narrow) or min(channels, depth) < _FEWEST_CHANNELS or min(op.output.shape[:2]) < 2:
            return
        bound = int(result_bounds(op).max())
        if 4 * bound < 1 << 31 and (output := RequantizeEpilogue.of(op.multipliers, bound, op.output.encoding)):
            image = Image.of(op, window)
            layout = Layout(depth, widening_of(x), output.for_any_addend(), image.out_bytes, image.out_row_bytes)
            kernels = [cls(op, core, image, layout, output.addend, not n, n or 1) for n in (0, 1, 2, 4)]
            for kernel in kernels:
                if kernel.scratch <= _MOST_SCRATCH and TILES * kernel.batches < 2 * max(kernel._tiles, TILES):
                    yield kernel

    algorithm = "Winograd"

    @property
    def variant(self) -> str:
        return "weights stored" if self.is_stored else "weights transformed at run time"

    @property
    def _tiles(self) -> int:
        return len(self._starts(0)) * len(self._starts(1))

    def _starts(self, axis: int) -> Integers:
        """The first output of each tile."""
        return np.arange(0, self.image.result[axis], 2).clip(0, self.image.result[axis] - 2)

    @property
    def _pairs(self) -> Integers:
        channels = len(self.op.weights)
        return np.asarray(np.arange(0, channels, 2).clip(0, channels - 2)[:, None] + [0, 1])

    @cached_property
    def _named(self) -> dict[str, Routine]:
        image, layout, depth = self.image, self.layout, self.layout.depth
        alignment = 1 if depth % 4 else 4
        return {
            "stage": copy_border_window(replace(image, window=Window((4, 4))), depth, depth, 4 * depth),
            "transform_staged": transform_input(layout, 4 * depth, alignment),
            "transform": transform_input(layout, image.row_bytes, min(alignment, image.alignment)),
            "products": products(layout),
        } | ({} if self.is_stored else {"expand": transform_weights(layout)})

    @property
    def routines(self) -> Sequence[Routine]:
        return list(self._named.values())

    @property
    def scratch(self) -> int:
        spare = POSITIONS * self.layout.depth if self.is_stored else self.layout.pair_bytes
        return self.batches * self.layout.batch_bytes + spare

    @cached_property
    def tables(self) -> Sequence[Array]:
        return [self._weights, fill_table(self.op)]

    @property
    def _weights(self) -> Words:
        """For each pair of channels: their taps, then their constants."""
        op, order, output = self.op, self.layout.order, self.layout.output
        filters = np.where(order < 0, 0, op.weights[..., order])[self._pairs].reshape(-1, 2, 3, 3, len(order) // 2, 2)
        if self.is_stored:
            taps = packed(np.einsum("ai,bj,phijsk->pabshk", _SPREAD, _SPREAD, filters, optimize=True), 16)
        else:
            taps = packed(filters.transpose(0, 4, 2, 3, 5, 1).reshape(len(filters), -1, 4), 8)
        constants = np.column_stack([4 * folded_bias(op), output.constants(op.multipliers) >> output.absorbs(2)])
        parts = taps, constants[self._pairs], np.full(len(filters), self.addend)
        return words([np.hstack([part.reshape(len(filters), -1) for part in parts])])

    @property
    def work(self) -> Work:
        named, image, pairs = self._named, self.image, len(self._pairs)
        firsts = (self._starts(axis) - image.window.padding[axis] for axis in (0, 1))
        inner = np.prod([((at >= 0) & (at <= size - 4)).sum() for at, size in zip(firsts, image.source, strict=True)])
        work = Work(operations=40) + self._tiles * (Work(operations=45) + named["transform"].work())
        work += (self._tiles - int(inner)) * named["stage"].work()
        work += -(-self._tiles // TILES) * named["products"].work(pairs, 1 if self.is_stored else pairs)
        if not self.is_stored:
            work += -(-self._tiles // (TILES * self.batches)) * pairs * (named["expand"].work() + Work(operations=20))
        return work

    def overlap_offset(self, index: int) -> int | None:
        """All tiles of a pass are read before any is written."""
        image, (rows, columns), each = self.image, map(self._starts, (0, 1)), TILES * self.batches
        top, left = image.window.padding
        first = (rows[:, None] - top).clip(0) * image.row_bytes + (columns - left).clip(0) * image.pixel_bytes
        written = (rows[:, None] + 1) * image.out_row_bytes + (columns + 2) * image.out_bytes
        needed = np.minimum.accumulate(first.ravel()[::-1])[::-1][each::each]
        ends = np.maximum.accumulate(written.ravel())[each - 1 :: each][: len(needed)]
        return int((ends - needed).max(initial=-self.op.inputs[0].nbytes))

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        image, (weights, fill) = self.image, self.tables
        text = render(
            _DRIVER,
            kernel=self,
            image=image,
            layout=self.layout,
            columns=image.result[1],
            channels=len(self.op.weights),
            size=self.op.output.dtype.itemsize,
            pairs=len(self._pairs),
            pair_bytes=weights.nbytes // len(self._pairs),
            **{"expand": ""} | {name: routine.add_to(unit) for name, routine in self._named.items()},
        )
        driver = unit.function("winograd", text)
        return driver_call(unit, call, driver, weights, unit.constant("fill", fill), *image.heights)
