"""The im2col driver: copy the windows of a block of pixels into scratch as patches, then run the GEMM on them.

It handles padding with a fill for each channel, strides, dilation, groups and the last pixels. A window that overhangs
the image is first copied, with its padding, to the end of the scratch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import driver_call
from qonnx_tools.codegen.drivers.border import copy_border_window, fill_table
from qonnx_tools.codegen.drivers.gemm import GemmKernel, microkernels_of
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.packing import fill_codes
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.emit.unit import TranslationUnit, render
from qonnx_tools.codegen.kernel import Call, implements, isa_kernels_for
from qonnx_tools.codegen.overlap import window_overlap_offset
from qonnx_tools.fixedpoint import Array, divide_up, round_up
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core, Work

_LEAST_MULTIPLIER = 4
"""Of a depthwise layer. With fewer outputs for each input channel, a GEMM's tile is mostly empty."""
_STARTING = Work(operations=40)
_EACH_RUN = Work(operations=25)
_EACH_BLOCK = Work(operations=15)

_DRIVER = """
    void NAME(const uint8_t *x, uint8_t *y, const uint8_t *weights, uint8_t *scratch, {{parameters}}) {
    % if groups > 1
        for (int32_t group = 0; group < {{groups}}; group++) {
    % endif
    % filter indent(4 * (groups > 1), true)
        uint8_t *out = y;
    % if image.is_pointwise
        for (int32_t done = 0, held; done < pixels; done += held, out += {{block * out_step}}) {
            held = pixels - done < {{block}} ? pixels - done : {{block}};
            {{im2col}}(x + done * {{source.pixel_step}}, scratch, held);
    {{gemm|indent(8, true)}}
        }
    % else
        int32_t held = 0;
        for (int32_t row = -top, left = rows; left--; row += {{window.stride[0]}}) {
            for (int32_t pixel = 0, run; pixel < {{image.result[1]}}; pixel += run) {
                const int32_t column = pixel * {{window.stride[1]}} - {{window.padding[1]}};
                uint8_t *const patch = scratch + held * {{patch_bytes}};
    % if image.is_padded
                if (row < 0 || row > height - {{window.span(0)}} ||
                    pixel < {{inner.start}} || pixel >= {{inner.stop}}) {
                    {{copy_border}}(x, scratch + {{block * patch_bytes}}, fill, row, column, height);
                    {{im2col_border}}(scratch + {{block * patch_bytes}}, patch, run = 1);
                } else
    % endif
                {
                    run = {{inner.stop}} - pixel < {{block}} - held ? {{inner.stop}} - pixel : {{block}} - held;
                    const int32_t first = row * {{image.source[1]}} + column;
                    {{im2col}}(x + first * {{image.pixel_bytes}}, patch, run);
                }
                held += run;
                if (held < {{block}} && (left || pixel + run < {{image.result[1]}})) continue;
    {{gemm|indent(12, true)}}
                out += {{block * out_step}}, held = 0;
            }
        }
    % endif
    % endfilter
    % if groups > 1
            x += {{image.pixel_bytes // groups}}, y += {{out_step // groups}}, weights += {{weight_bytes // groups}};
    % if image.is_padded
            fill += {{image.pixel_bytes // groups}};
    % endif
        }
    % endif
    }
"""


@implements(Conv)
@dataclass(frozen=True, eq=False)
class Im2colGemm(GemmKernel):
    """Heights are arguments of the driver, so the row tiles of one layer share all code and tables."""

    block: int
    """The patches that the scratch holds: a multiple of the largest tile, or all of them."""

    algorithm = "im2col GEMM"

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        image = Image.of(op, op.window)
        if image.is_padded and fill_codes(op) is None:
            return
        if op.is_depthwise and len(op.weights) < _LEAST_MULTIPLIER * op.groups and any(isa_kernels_for(op, core)):
            return
        for kind in microkernels_of(core):
            for microkernel in kind.after_im2col(op, core):
                for block in dict.fromkeys(min(size, image.pixels) for size in microkernel.block_sizes):
                    yield cls(op, core, microkernel, block)

    @property
    def driver_bytes(self) -> int:
        return 80 if self.image.is_pointwise else 200

    @property
    def driver_stack(self) -> int:
        return self.microkernel.driver_stack

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return [self._im2col, *self._border_routines.values(), *self._tiles.values()]

    @property
    def fill(self) -> Array | None:
        return fill_table(self.op) if self.image.is_padded else None

    @property
    def scratch(self) -> int:
        patches = round_up(self.block * self.microkernel.patch_bytes, 4)
        border = self._border_copy
        return patches + border.rows * border.row_step if self.image.is_padded else patches

    @property
    def work(self) -> Work:
        image = self.image
        inner_rows = len(image.inner(0))
        inner = inner_rows * len(image.inner(1))
        blocks, rest = divmod(image.pixels, self.block)
        # A run of windows inside the image ends with its row or with its block.
        runs = divide_up(image.pixels, self.block) if image.is_pointwise else min(inner_rows + blocks, inner)
        each_border = _EACH_RUN + Work.total(routine.work(1) for routine in self._border_routines.values())
        im2col = self._im2col.work(inner, runs) + runs * _EACH_RUN + (image.pixels - inner) * each_border
        gemm = blocks * (self._block_work(self.block) + _EACH_BLOCK) + self._block_work(rest)
        return _STARTING + self.op.groups * (im2col + gemm)

    def overlap_offset(self, index: int) -> int | None:
        if self.op.groups > 1:
            return None
        return window_overlap_offset(self.op, self.op.window, self.block, reads_first=True)

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        image = self.image
        names = {"im2col": self._im2col.add_to(unit)}
        names |= {name: routine.add_to(unit) for name, routine in self._border_routines.items()}
        arguments: dict[str, int | str] = {}
        if image.is_pointwise:
            arguments["int32_t pixels"] = image.pixels
        else:
            arguments["int32_t top"] = image.heights.top
            arguments["int32_t rows"] = image.heights.output
        if self.fill is not None:
            arguments["int32_t height"] = image.heights.input
            arguments["const uint8_t *fill"] = unit.constant("fill", self.fill)
        text = render(
            _DRIVER,
            parameters=", ".join(arguments),
            image=image,
            window=image.window,
            source=self._source,
            inner=image.inner(1),
            groups=self.op.groups,
            block=self.block,
            patch_bytes=self.microkernel.patch_bytes,
            out_step=image.out_bytes,
            weight_bytes=self.weights.nbytes,
            gemm=self._gemm_statements(unit),
            **names,
        )
        return driver_call(unit, call, unit.function(self.hint, text), self.weights, *arguments.values())

    @cached_property
    def _source(self) -> PatchSource:
        return PatchSource.of(self.op)

    @cached_property
    def _im2col(self) -> Routine:
        return self.microkernel.im2col(self._source)

    @cached_property
    def _border_copy(self) -> PatchSource:
        """A window as `copy_border_window` leaves it."""
        source = self._source
        piece = round_up(source.length * source.dtype.itemsize, 4)
        return replace(source, row_step=piece * source.columns, column_step=piece, pixel_step=0, alignment=4)

    @cached_property
    def _border_routines(self) -> dict[str, Routine]:
        """By their names in the driver."""
        if not self.image.is_padded:
            return {}
        copy = self._border_copy
        tap_bytes = self.image.pixel_bytes // self.op.groups
        tap_step = copy.column_step if copy.columns > 1 else tap_bytes
        return {
            "copy_border": copy_border_window(self.image, tap_bytes, tap_step, copy.row_step),
            "im2col_border": self.microkernel.im2col(copy),
        }

    @cached_property
    def _tiles(self) -> dict[int, Routine]:
        return self.microkernel.tiles_for({self.block, self.image.pixels % self.block})

    def _block_work(self, pixels: int) -> Work:
        work = Work()
        for mr, routine in self._tiles.items():
            tiles, pixels = divmod(pixels, mr)
            if tiles:
                work += routine.work(tiles)
        return work

    def _gemm_statements(self, unit: TranslationUnit) -> str:
        """They multiply the `held` patches into `out`. Each size of tile takes as many as it can."""
        lines: list[str] = []
        left = "held"
        for mr, routine in self._tiles.items():
            patches, out = "scratch", "out"
            if lines:
                patches += f" + (held - {left}) * {self.microkernel.patch_bytes}"
                out += f" + (held - {left}) * {self.image.out_bytes}"
            tiles = f"{left} / {mr}" if mr > 1 else left
            call = f"{routine.add_to(unit)}({patches}, {out}, weights, {tiles});"
            lines.append(f"if ({left} >= {mr}) {call}" if len(self._tiles) > 1 else call)
            left += f" % {mr}"
        return "\n".join(lines)
