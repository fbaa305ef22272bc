"""The last frames of a signal, kept in order or in a ring."""

import math
from functools import cached_property
from typing import Any

from qonnx_tools.codegen.drivers.geometry import alignment_of
from qonnx_tools.codegen.kernel import OpType, implements
from qonnx_tools.codegen.portable.base import Portable
from qonnx_tools.codegen.portable.counts import ITERATION, OUTER_ITERATION
from qonnx_tools.codegen.portable.expressions import copied, narrowest
from qonnx_tools.codegen.portable.runs import Run
from qonnx_tools.fixedpoint import Array, Encoding
from qonnx_tools.program import Float, Tensor
from qonnx_tools.program.ops import Advance, RingRead, RingWrite, Shift
from qonnx_tools.targets import Work


def _run(count: int, given: Tensor, wanted: Tensor) -> Run:
    """Of whole rows."""
    width = wanted.dtype.itemsize
    return Run(count * width, math.gcd(alignment_of(given), alignment_of(wanted), wanted.shape[-1] * width))


def _copy(target: str, source: str, count: int, given: Tensor, wanted: Tensor) -> str:
    """Copies elements in rising order."""
    if given.stores_like(wanted):
        return _run(count, given, wanted).statement(target, source)
    return f"for (int32_t i = 0; i < {count}; i++) ({target})[i] = {copied(f'({source})[i]', given, wanted)};"


class _Copying(Portable[OpType]):
    tensor_types = (Encoding, Float)
    code_bytes = 80

    def _copy_work(self, count: int, given: Tensor) -> Work:
        y = self.op.output
        if given.stores_like(y):
            return _run(count, given, y).work(self.core)
        return (Work(loads=1, stores=1, operations=1) + ITERATION) * count

    def values(self) -> dict[str, Any]:
        return {"copy": _copy}


class _InPlace(_Copying[OpType]):
    def overlap_offset(self, index: int) -> int | None:
        return None if index else 0


@implements(Shift)
class PortableShift(_InPlace[Shift]):
    title = "shift"
    template = """
        % set depth, size = y.shape
        (void)x0;
        % if depth > 1
        {{copy("y", "y + %d" % size, (depth - 1) * size, y, y)}}
        % endif
        {{copy("y + %d" % ((depth - 1) * size), "x1", size, op.inputs[1], y)}}
    """

    @property
    def work(self) -> Work:
        rows, frame = self.op.inputs
        y = self.op.output
        return self._copy_work(y.size - frame.size, rows) + self._copy_work(frame.size, frame)


@implements(RingWrite)
class PortableRingWrite(_InPlace[RingWrite]):
    title = "ring write"
    code_bytes = 64
    template = """
        (void)x0;
        y += *x1 * {{y.shape[1]}};
        {{copy("y", "x2", y.shape[1], op.inputs[2], y)}}
    """

    @property
    def work(self) -> Work:
        frame = self.op.inputs[2]
        return Work(loads=1, multiply_adds=1) + self._copy_work(frame.size, frame)


@implements(RingRead)
class PortableRingRead(_Copying[RingRead]):
    title = "ring read"
    code_bytes = 124
    template = """
        % set depth, size = x.shape
        for (int32_t n = 0; n < {{y.shape[0]}}; n++, y += {{size}}) {
            const int32_t row = *x1 + rows[n] - (*x1 + rows[n] < {{depth}} ? 0 : {{depth}});
            {{copy("y", "x0 + row * %d" % size, size, x, y) | indent(4)}}
        }
    """

    @property
    def work(self) -> Work:
        row = Work(loads=2, selects=1, multiply_adds=1) + OUTER_ITERATION
        y = self.op.output
        return (row + self._copy_work(y.shape[1], self.op.inputs[0])) * len(self.op.rows)

    @cached_property
    def tables(self) -> dict[str, Array]:
        return {"rows": narrowest(self.op.rows)}


@implements(Advance)
class PortableAdvance(_InPlace[Advance]):
    title = "ring position"
    code_bytes = 32
    template = "*y = *x < {{op.depth - 1}} ? *x + 1 : 0;"

    @property
    def work(self) -> Work:
        return Work(loads=1, selects=1, stores=1)
