"""The im2col driver: copy the windows of a block of pixels into scratch as patches, then run the GEMM on them.

It handles padding with a fill for each channel, strides, dilation, groups and the last pixels. A window that overhangs
the image is first copied, with its padding, to the end of the scratch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import byte_pointer, driver_call_on
from qonnx_tools.codegen.drivers.border import copy_border_window, fill_table
from qonnx_tools.codegen.drivers.gemm import GemmMicrokernel, microkernels_of
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.packing import fill_codes
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.drivers.stages import BlockByBlock, StageableGemm, has_weights_to_stage
from qonnx_tools.codegen.emit.unit import TranslationUnit, render
from qonnx_tools.codegen.kernel import Call, Kernel, implements, isa_kernels_for
from qonnx_tools.codegen.overlap import window_overlap_offset
from qonnx_tools.fixedpoint import Array, divide_up, round_up
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core, Work

_LEAST_MULTIPLIER = 4
"""Of a depthwise layer. With fewer outputs for each input channel, a GEMM's tile is mostly empty."""
_LARGER_BLOCKS = 2, 4
"""Times the usual one, where the code of im2col and of the GEMM may push each other out of the cache."""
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
class Im2colGemm(StageableGemm):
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
                sizes = list(microkernel.block_sizes)
                if core.memory.wait_states and microkernel.is_fastest:
                    sizes += [factor * sizes[0] for factor in _LARGER_BLOCKS]
                for block in dict.fromkeys(min(size, image.pixels) for size in sizes):
                    yield cls(op, core, microkernel, block)

    def staged(self) -> Iterator[Kernel[Conv]]:
        yield from super().staged()
        if self._has_usual_block and has_weights_to_stage(self):  # It chooses blocks of its own.
            yield from StagedIm2colGemm.of(self)

    def _packed(self) -> Iterator[Kernel[Conv]]:
        if self.block <= self.microkernel.block_sizes[0]:  # Larger ones gain too little to be priced again.
            yield from super()._packed()
        if self._has_usual_block:
            yield from StagedIm2colGemm.of(self, is_packed=True)

    @property
    def _has_usual_block(self) -> bool:
        return self.block == min(self.microkernel.block_sizes[0], self.image.pixels)

    @property
    def driver_bytes(self) -> int:
        return 80 if self.image.is_pointwise else 200

    @property
    def driver_stack(self) -> int:
        return self.microkernel.driver_stack

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return [self._im2col, *self._border_routines.values(), *self._tiles(self.microkernel).values()]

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
        # The windows of a block are all copied before the GEMM pushes that code out of the cache.
        passes = divide_up(image.pixels, self.block)
        windows = (runs + image.pixels - inner) / passes
        im2col = passes * (im2col * (1 / passes / windows)).in_loop(windows, self.driver_bytes // 2)
        gemm = blocks * (self.block_work(self.block) + _EACH_BLOCK)
        if rest:
            gemm += self.block_work(rest)
        return _STARTING + self.op.groups * (im2col + gemm)

    def block_work(self, pixels: int) -> Work:
        return self.microkernel.work_for(pixels)

    def block_statements(self, unit: TranslationUnit) -> str:
        """They multiply the `held` patches into `out`."""
        return self._gemm_statements(unit, self.microkernel, "weights", "out")

    def overlap_offset(self, index: int) -> int | None:
        if self.op.groups > 1:
            return None
        return window_overlap_offset(self.op, self.op.window, self.block, reads_first=True)

    def statement(self, unit: TranslationUnit, call: Call, table: str) -> str:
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
            arguments["const uint8_t *fill"] = byte_pointer(unit.constant("fill", self.fill))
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
            weight_bytes=self.op.groups * self.microkernel.weights.nbytes,
            gemm=self.block_statements(unit),
            **names,
        )
        return driver_call_on(table, call, unit.function(self.hint, text), *arguments.values())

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

    def _tiles(self, microkernel: GemmMicrokernel) -> dict[int, Routine]:
        return microkernel.tiles_for({self.block, self.image.pixels % self.block})

    def _gemm_statements(self, unit: TranslationUnit, microkernel: GemmMicrokernel, table: str, y: str) -> str:
        """Each size of tile takes as many of the `held` patches as it can."""
        tiles_by_mr = self._tiles(microkernel)
        lines: list[str] = []
        left = "held"
        for mr, routine in tiles_by_mr.items():
            patches, out = "scratch", y
            if lines:
                patches += f" + (held - {left}) * {microkernel.patch_bytes}"
                out += f" + (held - {left}) * {self.image.out_bytes}"
            tiles = f"{left} / {mr}" if mr > 1 else left
            call = f"{routine.add_to(unit)}({patches}, {out}, {table}, {tiles});"
            lines.append(f"if ({left} >= {mr}) {call}" if len(tiles_by_mr) > 1 else call)
            left += f" % {mr}"
        return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class StagedIm2colGemm(BlockByBlock, Im2colGemm):
    @classmethod
    def of(cls, whole: Im2colGemm, is_packed: bool = False) -> Iterator[Self]:
        for stages, block in cls.cuts(whole, whole.microkernel.patch_bytes, is_packed):
            yield cls(whole.op, whole.core, stages.kinds[0].microkernel, block, stages=stages)

    @cached_property
    def routines(self) -> Sequence[Routine]:
        gemms = [routine for stage in self.stages.kinds for routine in self._tiles(stage.microkernel).values()]
        return [self._im2col, *self._border_routines.values(), *self.stages.routines, *gemms]

    def block_statements(self, unit: TranslationUnit) -> str:
        body = partial(self._gemm_statements, unit)
        return self.stages.statements(unit, "weights", "out", f"scratch + {self.stage_offset}", body)
