"""Depthwise convolution of an image so low that much of the window is padding.

Each run of output rows whose windows are cut alike becomes a layer of its own, with the window cropped to the image.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import Tuned
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.indirection import indirect_overlap_offset
from qonnx_tools.codegen.drivers.rows import OutputRun, first_input, runs_along, sees_image
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.isa.helium.assembler import ISA
from qonnx_tools.codegen.isa.helium.dwconv import Depthwise
from qonnx_tools.codegen.kernel import Call, implements
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import Tensor
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core, Work

_MOST_SHARE_INSIDE = 0.8
"""Of the taps, those in rows of the image. At or below this, leaving out the others may be worth further tables."""


@implements(Conv, ISA)
@dataclass(frozen=True, eq=False)
class CroppedDepthwise(Tuned[Conv]):
    parts: tuple[Depthwise, ...]

    algorithm = "depthwise convolution"

    @classmethod
    def candidates(cls, op: Conv, core: Core) -> Iterator[Self]:
        image = Image.of(op, op.window)
        is_transposed = image.window != op.window
        if not op.is_depthwise or is_transposed or not sees_image(image):
            return
        output_rows = image.result[0]
        runs = runs_along(image, axis=0, longest=output_rows)
        rows_inside = sum(run.length * len(run.taps) for run in runs)
        if rows_inside > _MOST_SHARE_INSIDE * output_rows * op.window.size[0]:
            return
        choices = [list(Depthwise.candidates(_cropped(op, run), core)) for run in runs]
        if all(choices):
            fastest = (min(kernels, key=lambda kernel: kernel.cost.cycles) for kernels in choices)
            yield cls(op, core, tuple(fastest))

    @property
    def variant(self) -> str:
        return f"{self.parts[0].variant}, without padding rows"

    @property
    def driver_bytes(self) -> int:
        return self.parts[0].driver_bytes * len({part.spec for part in self.parts})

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
        return indirect_overlap_offset(self.op, max(part.mr for part in self.parts))

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        statements = []
        for part in self.parts:
            x = _pointer_to(part.op.inputs[0], self.op.inputs[0], call.inputs[0])
            y = _pointer_to(part.op.output, self.op.output, call.output)
            statements.append(part.emit(unit, Call((x,), y, call.scratch)))
        return "\n".join(statements)


def _pointer_to(part: Tensor, whole: Tensor, pointer_to_whole: str) -> str:
    return f"({pointer_to_whole} + {(part.offset - whole.offset) // whole.dtype.itemsize})"


def _cropped(op: Conv, run: OutputRun) -> Conv:
    """The layer for the rows of a run. What the padding above and below would add is in its bias."""
    window = replace(op.window, size=(len(run.taps), op.window.size[1]), padding=(0, op.window.padding[1]))
    first = first_input(Image.of(op, op.window), 0, run)
    x = _rows_of(op.inputs[0], first, (run.length - 1) * window.stride[0] + window.span(0))
    y = _rows_of(op.output, run.first, run.length)

    weights = op.weights[:, run.taps.start : run.taps.stop]
    dropped_weights = op.weights.sum((1, 2, 3)) - weights.sum((1, 2, 3))
    fill = op.fill.repeat(len(weights) // op.groups)
    return replace(op, inputs=(x,), output=y, window=window, weights=weights, bias=op.bias + dropped_weights * fill)


def _rows_of(tensor: Tensor, first: int, count: int) -> Tensor:
    row_size = tensor.size // tensor.shape[0]
    return tensor.part(first * row_size, (count, *tensor.shape[1:]))
