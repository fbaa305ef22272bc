"""Convolution as a matrix product: gather the windows of a block of pixels into scratch, then multiply them."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import Tuned, driver_call
from qonnx_tools.codegen.drivers.border import fill_table, stage
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.packing import fill_codes
from qonnx_tools.codegen.emit.unit import TranslationUnit, render
from qonnx_tools.codegen.kernel import Call, _kernels
from qonnx_tools.codegen.overlap import window_overlap_offset
from qonnx_tools.fixedpoint import Array, round_up
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core, Work

IM2COL = ("const void *x", "void *patches", "int32_t pixels")
GEMM = ("const void *patches", "void *y", "const void *weights", "int32_t tiles")
_BLOCK_BYTES = 512


@dataclass(frozen=True)
class PatchSource:
    """Where a window lies: `rows` x `columns` pieces of `length` adjacent elements, in the order of the weights.

    Steps are in bytes.
    """

    dtype: np.dtype[np.generic]
    length: int
    rows: int
    columns: int
    row_step: int
    column_step: int
    pixel_step: int
    alignment: int
    """Every piece starts on a multiple of this, which is 1, 2 or 4."""

    @property
    def size(self) -> int:
        return self.rows * self.columns * self.length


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
            {{gather}}(x + done * {{source.pixel_step}}, scratch, held);
    {{multiply|indent(8, true)}}
        }
    % else
        int32_t held = 0;
        for (int32_t row = -top, left = rows; left--; row += {{window.stride[0]}}) {
            for (int32_t pixel = 0, run; pixel < {{image.result[1]}}; pixel += run) {
                const int32_t column = pixel * {{window.stride[1]}} - {{window.padding[1]}};
                uint8_t *const patch = scratch + held * {{patch_bytes}};
    % if stage
                if (row < 0 || row > height - {{window.span(0)}} ||
                    pixel < {{inner.start}} || pixel >= {{inner.stop}}) {
                    {{stage}}(x, scratch + {{block * patch_bytes}}, fill, row, column, height);
                    {{gather_staged}}(scratch + {{block * patch_bytes}}, patch, run = 1);
                } else
    % endif
                {
                    run = {{inner.stop}} - pixel < {{block}} - held ? {{inner.stop}} - pixel : {{block}} - held;
                    const int32_t first = row * {{image.source[1]}} + column;
                    {{gather}}(x + first * {{image.pixel_bytes}}, patch, run);
                }
                held += run;
                if (held < {{block}} && (left || pixel + run < {{image.result[1]}})) continue;
    {{multiply|indent(12, true)}}
                out += {{block * out_step}}, held = 0;
            }
        }
    % endif
    % endfilter
    % if groups > 1
            x += {{image.pixel_bytes // groups}}, y += {{out_step // groups}}, weights += {{weight_bytes // groups}};
    % if stage
            fill += {{image.pixel_bytes // groups}};
    % endif
        }
    % endif
    }
"""


@dataclass(frozen=True, eq=False)
class PatchKernel(Tuned[Conv]):
    """A core supplies `gather`, `tiles` and `weights`. Padding, strides, dilation, groups and tails are handled here.

    A window that overhangs the image is first staged: copied with its padding to the end of the scratch.
    Heights are arguments of the driver, so bands of one layer share all code and tables.
    """

    block: int
    """The pixels that the scratch holds: a multiple of the largest tile, or all of them."""

    driver_stack = 56

    @property
    @abstractmethod
    def patch_bytes(self) -> int:
        """The scratch for one pixel. A multiple of four."""

    @abstractmethod
    def gather(self, source: PatchSource) -> Routine:
        """Takes IM2COL. Every source of one op has the same pieces, and must give the same patch."""

    @property
    @abstractmethod
    def tiles(self) -> Sequence[tuple[int, Routine]]:
        """Routines that take GEMM and compute one group, with the pixels of each one's tile, largest first.

        Each takes as many of the remaining pixels as it can, so the last tile has to divide what the others leave.
        """

    @property
    @abstractmethod
    def weights(self) -> Array:
        """Weights, biases and multipliers, in equal parts for the groups."""

    @cached_property
    def image(self) -> Image:
        return Image.of(self.op, self.op.window)

    @cached_property
    def source(self) -> PatchSource:
        return source_of(self.op)

    @cached_property
    def staged(self) -> PatchSource:
        source = self.source
        piece = round_up(source.length * source.dtype.itemsize, 4)
        return replace(source, row_step=piece * source.columns, column_step=piece, pixel_step=0, alignment=4)

    @property
    def driver_bytes(self) -> int:
        return 80 if self.image.is_pointwise else 200

    @cached_property
    def routines(self) -> Sequence[Routine]:
        border = [self._stage, self.gather(self.staged)] if self.image.is_padded else []
        return [self.gather(self.source), *border, *(routine for _, routine in self._used_tiles)]

    @property
    def tables(self) -> Sequence[Array]:
        return [self.weights, *([fill_table(self.op)] if self.image.is_padded else [])]

    @property
    def scratch(self) -> int:
        return (
            round_up(self.block * self.patch_bytes, 4) + self.staged.rows * self.staged.row_step * self.image.is_padded
        )

    @property
    def work(self) -> Work:
        image, gather = self.image, self.routines[0]
        inner_rows, inner_columns = len(image.inner(0)), len(image.inner(1))
        border = image.pixels - inner_rows * inner_columns
        blocks, rest = divmod(image.pixels, self.block)
        runs = blocks + bool(rest) if image.is_pointwise else min(inner_rows + blocks, image.pixels - border)
        work = gather.work(image.pixels - border, runs) + Work(operations=25 * (runs + border) + 15 * blocks)
        if border:
            work += border * Work.total(routine.work(1) for routine in self.routines[1:3])
        for held, times in ((self.block, blocks), (rest, 1)):
            for pixels, routine in self._used_tiles:
                count, held = divmod(held, pixels)
                if count:
                    work += times * routine.work(count)
        return Work(operations=40) + self.op.groups * work

    def overlap_offset(self, index: int) -> int | None:
        if self.op.groups > 1:
            return None
        # A block is gathered before any of it is written. The last one may therefore overwrite all of the input.
        return window_overlap_offset(self.op, self.op.window, self.block, reads_first=True)

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        op, image = self.op, self.image
        names = {"gather": self.routines[0].add_to(unit), "stage": ""}
        arguments = {"pixels": image.pixels} if image.is_pointwise else image.band_arguments
        parameters, values = [f"int32_t {name}" for name in arguments], list(map(str, arguments.values()))
        if image.is_padded:
            names |= {"stage": self.routines[1].add_to(unit), "gather_staged": self.routines[2].add_to(unit)}
            parameters.append("const uint8_t *fill")
            values.append(unit.constant("fill", fill_table(self.op)))
        text = render(
            _DRIVER,
            parameters=", ".join(parameters),
            image=image,
            window=image.window,
            source=self.source,
            inner=image.inner(1),
            groups=op.groups,
            block=self.block,
            patch_bytes=self.patch_bytes,
            out_step=image.out_bytes,
            weight_bytes=self.weights.nbytes,
            multiply=self._multiply(unit),
            **names,
        )
        return driver_call(unit, call, unit.function("convolution", text), self.weights, *values)

    @cached_property
    def _used_tiles(self) -> list[tuple[int, Routine]]:
        used, left = [], {min(self.block, self.image.pixels), self.image.pixels % self.block}
        for pixels, routine in self.tiles:
            used += [(pixels, routine)] if max(left) >= pixels else []
            left = {count % pixels for count in left}
        return used

    def _multiply(self, unit: TranslationUnit) -> str:
        """Statements that multiply the `held` patches into `out`."""
        lines, rest = list[str](), "held"
        for pixels, routine in self._used_tiles:
            done = f"(held - {rest})"
            places = f"scratch + {done} * {self.patch_bytes}, out + {done} * {self.image.out_bytes}"
            count = f"{rest} / {pixels}" if pixels > 1 else rest
            call = f"{routine.add_to(unit)}({places if lines else 'scratch, out'}, weights, {count});"
            lines.append(f"if ({rest} >= {pixels}) {call}" if len(self._used_tiles) > 1 else call)
            rest += f" % {pixels}"
        return "\n".join(lines)

    @cached_property
    def _stage(self) -> Routine:
        tap_bytes = self.image.pixel_bytes // self.op.groups
        tap_step = self.staged.column_step if self.source.columns > 1 else tap_bytes
        return stage(self.image, tap_bytes, tap_step, self.staged.row_step)


def source_of(op: Conv) -> PatchSource:
    image = Image.of(op, op.window)
    window, dtype, depth = image.window, op.inputs[0].dtype, op.weights.shape[3]
    (rows, columns), length = window.size, depth
    row_step = window.dilation[0] * image.source[1] * image.pixel_bytes
    column_step, pixel_step = window.dilation[1] * image.pixel_bytes, window.stride[1] * image.pixel_bytes
    if column_step == depth * dtype.itemsize:
        columns, length = 1, depth * columns
    steps = [image.alignment, depth * dtype.itemsize * (op.groups > 1), column_step * (columns > 1)]
    if image.pixels > 1 or rows > 1:
        steps += [pixel_step, window.padding[1] * image.pixel_bytes]
        steps += [image.source[1] * image.pixel_bytes * (image.source[0] > 1 and not image.is_pointwise)]
    return PatchSource(dtype, length, rows, columns, row_step, column_step, pixel_step, math.gcd(*steps))


def roomy_block(patch_bytes: int, tile: int, budget: int = _BLOCK_BYTES) -> int:
    """The pixels of as many whole tiles as fit a scratch budget, and of at least one."""
    return max(budget // (patch_bytes * tile), 1) * tile


def can_gather(op: Conv) -> bool:
    """Whether the input's type holds any padding that the patches need."""
    return not Image.of(op, op.window).is_padded or fill_codes(op) is not None


def is_better_depthwise(op: Conv, core: Core) -> bool:
    """With few outputs for each input channel, a GEMM's tile is mostly empty."""
    if not op.is_depthwise or len(op.weights) >= 4 * op.groups:
        return False
    return any(
        not issubclass(kind, PatchKernel) and any(kind.candidates(op, core))
        for isa in core.isas
        for kind in _kernels[isa, Conv]
    )
