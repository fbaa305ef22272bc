"""Convolution a row of outputs at a time, on a strip: a copy of the rows under the window, with their padding."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import Tuned
from qonnx_tools.codegen.drivers.border import fill_table
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.im2col import PatchSource
from qonnx_tools.codegen.drivers.packing import fill_codes
from qonnx_tools.codegen.drivers.planes import plane_width
from qonnx_tools.codegen.emit.unit import TranslationUnit, render
from qonnx_tools.codegen.isa.helium.assembler import ISA, VECTOR_BYTES
from qonnx_tools.codegen.isa.helium.copy_loops import Run, Stride, move
from qonnx_tools.codegen.isa.helium.gemm import Product, Tiles
from qonnx_tools.codegen.isa.helium.im2col import Blocks, gathered
from qonnx_tools.codegen.isa.helium.packing import Packed
from qonnx_tools.codegen.kernel import Call, implements
from qonnx_tools.codegen.overlap import window_overlap_offset
from qonnx_tools.fixedpoint import Array, round_up
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core, Work

_DRIVER = """
    void NAME(const uint8_t *x, uint8_t *y, const uint8_t *weights, uint8_t *strip, const uint8_t *fill,
              int32_t top, int32_t rows, int32_t height) {
    % set size, dilation = image.window.size[0], image.window.dilation[0]
    % for offset, columns in sides
        for (int32_t r = 0; r < {{size}}; r++) {{pad}}(fill, strip + {{offset}} + r * {{row_step}}, {{columns}});
    % endfor
        for (int32_t row = -top; rows--; row += {{image.window.stride[0]}}, y += {{image.out_row_bytes}}) {
            for (int32_t r = 0, run; r < {{size}}; r += run) {
                const int32_t at = row + r * {{dilation}};
                uint8_t *const to = strip + {{inside}} + r * {{row_step}};
                if (at < 0 || at >= height) {
                    {{pad}}(fill, to, {{columns}});
                    run = 1;
                } else {
                    const int32_t below = (height - at + {{dilation - 1}}) / {{dilation}};
                    {{put}}(x + at * {{image.row_bytes}}, to, run = below < {{size}} - r ? below : {{size}} - r);
                }
            }
    {{multiply|indent(8, true)}}
        }
    }
"""


@dataclass(frozen=True, eq=False)
class _Strips(Tuned[Conv]):
    image: Image
    packed: Packed
    product: Product

    driver_bytes = 200
    driver_stack = 56

    @staticmethod
    def applies(op: Conv, image: Image) -> bool:
        has_window = math.prod(image.window.size) > 1 and image.result[1] > 1
        is_reached = plane_width(image) > image.window.padding[1]
        return op.groups == 1 and has_window and is_reached and fill_codes(op) is not None

    @property
    @abstractmethod
    def steps(self) -> tuple[int, int]:
        """The bytes from one row of the strip to the next, and from one column to the next."""

    @property
    @abstractmethod
    def put(self) -> Routine:
        """Copies rows of the image into the strip."""

    @property
    @abstractmethod
    def row_routines(self) -> Sequence[Routine]: ...

    @property
    @abstractmethod
    def row_work(self) -> Work: ...

    @abstractmethod
    def row_statements(self, unit: TranslationUnit) -> list[str]:
        """They compute a row of `y` from `strip` and `weights`."""

    @property
    def columns(self) -> int:
        """Those of the image that are in the strip."""
        return min(self.image.source[1], plane_width(self.image) - self.image.window.padding[1])

    def run(self, pixels: int, *steps: int) -> Run:
        """For copying so many pixels at a time into the strip, with these steps on either side."""
        x, alignment = self.op.inputs[0], math.gcd(self.image.alignment, self.image.row_bytes, *steps)
        return Run(pixels * x.shape[2], x.dtype, self.packed.filters.lane_bits, alignment, self.packed.origin)

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return [self.put, move("pad", self.run(1, *self.steps), (0, self.steps[1])), *self.row_routines]

    @property
    def tables(self) -> Sequence[Array]:
        return [self.packed.table, fill_table(self.op)]

    @property
    def work(self) -> Work:
        image, (put, pad, *_) = self.image, self.routines
        positions = image.window.positions(0, image.result[0])
        blank = int(((positions < 0) | (positions >= image.source[0])).sum())
        copying = put.work(positions.size - blank, image.result[0]) + blank * (
            pad.work(self.columns) + Work(operations=12)
        )
        sides = image.window.size[0] * Work.total(pad.work(columns) + Work(operations=5) for _, columns in self._sides)
        return Work(operations=50) + sides + copying + image.result[0] * (self.row_work + Work(operations=30))

    def overlap_offset(self, index: int) -> int | None:
        return window_overlap_offset(self.op, self.op.window, self.image.result[1], reads_first=True)

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        image, (put, pad, *_) = self.image, self.routines
        text = render(
            _DRIVER,
            image=image,
            sides=self._sides,
            row_step=self.steps[0],
            inside=image.window.padding[1] * self.steps[1],
            columns=self.columns,
            put=put.add_to(unit),
            pad=pad.add_to(unit),
            multiply="\n".join(self.row_statements(unit)),
        )
        weights, fill = (unit.constant(*named) for named in zip(("weights", "fill"), self.tables, strict=True))
        pointers = f"(const void *){call.inputs[0]}, (void *){call.output}, (const void *){weights}, {call.scratch}"
        heights = f"{image.window.padding[0]}, {image.result[0]}, {image.source[0]}"
        return f"{unit.function('convolution', text)}({pointers}, {fill}, {heights});"

    @property
    def _sides(self) -> list[tuple[int, int]]:
        """The padding to the left and to the right: where it starts, and its columns."""
        left = self.image.window.padding[1]
        sides = (0, left), ((left + self.columns) * self.steps[1], plane_width(self.image) - left - self.columns)
        return [side for side in sides if side[1]]


@implements(Conv, ISA)
@dataclass(frozen=True, eq=False)
class ColumnStrips(_Strips):
    """The strip is stored column by column, so that each window is a patch there, which overlaps its neighbours."""

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        image, depth = Image.of(op, op.window), op.weights.shape[3]
        order = np.arange(op.weights[0].size).reshape(*image.window.size, depth).swapaxes(0, 1).ravel()
        if cls.applies(op, image) and image.window.dilation[1] == 1 and (packed := Packed.in_scratch(op, order)):
            patches = gathered(packed.filters)
            step = image.window.stride[1] * image.window.size[0] * depth * patches.dtype.itemsize
            patches = replace(patches, pixel_step=step, alignment=math.gcd(step, 4))
            yield from (
                cls(op, core, image, packed, each)
                for each in Product.variants(packed.filters, packed.output, patches, image.out_bytes)
            )

    algorithm = "strip GEMM"

    @property
    def variant(self) -> str:
        return self.packed.title

    @property
    def steps(self) -> tuple[int, int]:
        pixel = self.op.weights.shape[3] * self.product.element_bytes
        return pixel, pixel * self.image.window.size[0]

    @property
    def put(self) -> Routine:
        image, (row, column) = self.image, self.steps
        along = Stride(self.columns, image.pixel_bytes, column)
        run = self.run(1, image.pixel_bytes, row)
        return move("strip", run, (image.window.dilation[0] * image.row_bytes, row), (along,))

    @property
    def scratch(self) -> int:
        return round_up(plane_width(self.image) * self.steps[1], 4) + VECTOR_BYTES

    @cached_property
    def _calls(self) -> list[Tiles]:
        return self.product.calls(self.image.result[1])

    @property
    def row_routines(self) -> Sequence[Routine]:
        return [tiles.routine for tiles in self._calls]

    @property
    def row_work(self) -> Work:
        return Work.total(tiles.work for tiles in self._calls)

    def row_statements(self, unit: TranslationUnit) -> list[str]:
        return [tiles.statement(unit, "strip", "y", "weights") for tiles in self._calls]


@implements(Conv, ISA)
@dataclass(frozen=True, eq=False)
class RowStrips(_Strips):
    """For pixels of less than a vector. Rows are copied whole, and patches are gathered from the strip."""

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        image = Image.of(op, op.window)
        is_worth = image.is_padded and (image.pixel_bytes < VECTOR_BYTES or image.window.dilation[1] > 1)
        if is_worth and cls.applies(op, image) and (packed := Packed.in_scratch(op)):
            products = Product.variants(packed.filters, packed.output, gathered(packed.filters), image.out_bytes)
            yield from (cls(op, core, image, packed, product) for product in products)

    algorithm = "strip im2col GEMM"

    @property
    def variant(self) -> str:
        return self.packed.title

    @property
    def steps(self) -> tuple[int, int]:
        pixel = self.op.weights.shape[3] * self.product.element_bytes
        return round_up(plane_width(self.image) * pixel, 4), pixel

    @property
    def put(self) -> Routine:
        image, (row, column) = self.image, self.steps
        run = self.run(self.columns, image.window.padding[1] * column)
        return move("strip", run, (image.window.dilation[0] * image.row_bytes, row))

    @property
    def scratch(self) -> int:
        return self._strip_bytes + self._blocks.scratch

    @property
    def row_routines(self) -> Sequence[Routine]:
        return self._blocks.routines

    @property
    def row_work(self) -> Work:
        return self._blocks.work

    def row_statements(self, unit: TranslationUnit) -> list[str]:
        return self._blocks.statements(unit, "strip", "y", "weights", f"strip + {self._strip_bytes}")

    @property
    def _strip_bytes(self) -> int:
        return self.image.window.size[0] * self.steps[0]

    @cached_property
    def _blocks(self) -> Blocks:
        window, depth, (row, pixel) = self.image.window, self.op.weights.shape[3], self.steps
        columns = window.size[1] if window.dilation[1] > 1 else 1
        steps = row, window.dilation[1] * pixel, window.stride[1] * pixel
        alignment = math.gcd(4, steps[2], steps[1] * (columns > 1))
        length, dtype = depth * window.size[1] // columns, gathered(self.packed.filters).dtype
        source = PatchSource(dtype, length, window.size[0], columns, *steps, alignment)
        return Blocks(self.product, source, 0, self.image.result[1])
