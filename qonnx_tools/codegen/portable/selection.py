"""Kernels that select. Each scans the ranks in integers, and does more only for a position that passes."""

from abc import abstractmethod
from functools import cached_property
from typing import ClassVar, TypeVar

from qonnx_tools.codegen.emit.unit import TranslationUnit, c_type
from qonnx_tools.codegen.kernel import Call, Cost, Kernel, Method, c_hint, implements
from qonnx_tools.codegen.portable import heap
from qonnx_tools.codegen.portable.counts import CALL, ITERATION
from qonnx_tools.codegen.portable.expressions import float_product, plus
from qonnx_tools.codegen.portable.formulas import code_bytes_of
from qonnx_tools.codegen.portable.heap import Heap
from qonnx_tools.codegen.portable.scan import scan
from qonnx_tools.codegen.portable.writer import BRANCH, Span, Writer, c_type_of
from qonnx_tools.fixedpoint import Encoding
from qonnx_tools.program import Float
from qonnx_tools.program.expressions.nodes import Expression, Kind, integer
from qonnx_tools.program.ops.selection import (
    COUNT,
    HEADER,
    IS_TRUNCATED,
    ExpressionOp,
    Filter,
    Store,
    Suppress,
    Tabulate,
    TopK,
)
from qonnx_tools.targets import Traffic, Work, passes_over

OpType = TypeVar("OpType", bound=ExpressionOp)

TYPICAL_CANDIDATES = 32
"""What the estimate of cycles takes to pass a threshold."""
TYPICAL_DETECTIONS = 8
"""Likewise, to survive suppression."""
_CANDIDATES_AT_ONCE = (64, 256)
"""The least and the most that suppression sorts after one scan. It scans again if those do not settle the result."""
_CLEARED_AT_ONCE = 8
_STORE = Work(stores=1)


class ExpressionKernel(Kernel[OpType]):
    tensor_types = (Encoding, Float)
    title: ClassVar[str]
    typical_length: ClassVar[int] = TYPICAL_CANDIDATES

    @abstractmethod
    def write(self, c: Writer, is_worst: bool) -> None:
        """The body of the function, which sees `y` and `scratch`. `is_worst` affects only the count of its work."""

    @property
    def scratch(self) -> int:
        return 0

    @property
    def method(self) -> Method:
        return Method(self.title, variant="float32" if self.op.has_floats else "")

    @cached_property
    def cost(self) -> Cost:
        typical, worst = (self._written(TranslationUnit("net"), is_worst) for is_worst in (False, True))
        code = self.code_bytes(typical)
        traffic = Traffic(code=passes_over(code, 1), constants=passes_over(0, 1))
        cost = Cost.of(self.core, typical.work + CALL, traffic, flash=code, scratch=self.scratch, stack=128)
        most = Cost.of(self.core, worst.work + CALL, traffic, flash=code).cycles
        return Cost(cost.cycles, cost.flash, cost.scratch, cost.stack, max(most, cost.cycles), cost.stalls)

    def code_bytes(self, written: Writer) -> int:
        code = 24 + round(written.once.compiled_bytes) + (heap.CODE_BYTES if self.scratch else 0)
        return code + sum(code_bytes_of(formula, self.core) for formula in written.formulas)

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        parameters, arguments = self.operands(call)
        body = "\n".join(self._written(unit, is_worst=False).lines)
        function = unit.function(c_hint(self.title), f"void NAME({parameters}) {{\n{body}\n}}")
        return f"{function}({arguments});"

    def operands(self, call: Call) -> tuple[str, str]:
        """The parameters of its function, and the arguments for those."""
        op = self.op
        parameters = [f"const {c_type(x.dtype)} *x{number}" for number, x in enumerate(op.inputs)]
        parameters.append(f"{c_type(op.output.dtype)} *y")
        arguments = [*call.inputs, call.output]
        if self.scratch:
            parameters.append("void *scratch")
            arguments.append(call.scratch)
        return ", ".join(parameters), ", ".join(arguments)

    def _written(self, unit: TranslationUnit, is_worst: bool) -> Writer:
        c = Writer(unit, self.core, self.op, None if is_worst else self.typical_length)
        self.write(c, is_worst)
        return c

    def element(self, value: str) -> str:
        """A centred value as the output stores it."""
        y = self.op.output
        if y.is_float:
            return value
        offset = plus(y.encoding.zero_point)
        return f"({c_type(y.dtype)})(({value}){offset})" if offset else f"({c_type(y.dtype)})({value})"

    def clear(self, c: Writer) -> None:
        """The hint keeps a compiler from calling `memset`, which small C libraries do a byte at a time."""
        blocks, rest = divmod(self.op.output.size, _CLEARED_AT_ONCE)
        zero = self.element("0")
        if blocks:
            each = " = ".join(f"y[i + {step}]" for step in range(_CLEARED_AT_ONCE))
            with c.block(f"for (int32_t i = 0; i < {blocks * _CLEARED_AT_ONCE}; i += {_CLEARED_AT_ONCE})", blocks):
                c.line(f"QONNX_KEEP(i);\n{each} = {zero};", _STORE * _CLEARED_AT_ONCE + Work(operations=3, jumps=1))
        if rest:
            last = " = ".join(f"y[{self.op.output.size - 1 - step}]" for step in range(rest))
            c.line(f"{last} = {zero};", _STORE * rest)

    def end_list(self, c: Writer, count: str, is_truncated: str) -> None:
        c.line(f"y[{COUNT}] = {self.element(count)};", _STORE)
        c.line(f"y[{IS_TRUNCATED}] = {self.element(is_truncated)};", _STORE)


@implements(Tabulate)
class PortableTabulate(ExpressionKernel[Tabulate]):
    title = "selected values"
    typical_length = TYPICAL_DETECTIONS

    def write(self, c: Writer, is_worst: bool) -> None:
        for store in self.op.stores:
            self._write_store(c, store, depth=0)

    def _write_store(self, c: Writer, store: Store, depth: int) -> None:
        if depth < len(store.ranges):
            with c.loop(store.ranges[depth], [*store.addresses, *store.values]):
                self._write_store(c, store, depth + 1)
            return
        for address, value in zip(store.addresses, store.values, strict=True):
            c.line(f"y[{c(address)}] = {self.element(c(value))};", _STORE)


def _as_threshold(condition: Expression) -> tuple[Expression, Expression]:
    """An integer that is the same for all positions, and one that exceeds it where the condition holds."""
    if condition.kind is Kind.LESS:
        least, value = condition.operands
        if not least.indices and c_type_of(least) == "int32_t":
            return least, value
    return integer(0), condition


@implements(Filter)
class PortableFilter(ExpressionKernel[Filter]):
    title = "threshold"

    @property
    def heap(self) -> Heap | None:
        op = self.op
        return Heap(op.capacity, op.rank, op.positions.counter.high.bit_length()) if op.rank else None

    @property
    def scratch(self) -> int:
        return self.heap.scratch if self.heap else 0

    def write(self, c: Writer, is_worst: bool) -> None:
        op = self.op
        best = self.heap
        positions = max(c.trips(op.positions.size), 1)
        passing = positions if is_worst else min(positions, TYPICAL_CANDIDATES)
        self.clear(c)
        c.line("int32_t found = 0;")
        if best:
            best.declare(c)
            best.empty(c)
        self.write_scan(c, passing)
        self.write_list(c, min(passing, op.capacity))

    def write_scan(self, c: Writer, passing: float, span: Span | None = None) -> None:
        op = self.op
        best = self.heap
        least, value = _as_threshold(op.condition)
        needed = [value, *([op.rank] if op.rank else [])]
        with scan(c, op.positions, needed, value, c(least), passing, span) as position:
            if best:
                c.line("found++;")
                with c.block(f"if ({c(best.rank)} > bar)", runs=1 if span else best.admissions(passing) / passing):
                    best.admit(c, position)
            else:
                c.line(f"y[{HEADER} + found++] = {self.element(position)};", _STORE + Work(operations=2))

    def write_list(self, c: Writer, size: float) -> None:
        """`size` is the expected one."""
        if best := self.heap:
            best.rerank(c)
            best.sort(c, size)
            c.line(f"for (int32_t i = 0; i < size; i++) y[{HEADER} + i] = {self.element(best.position('heap[i]'))};")
        self.end_list(c, "size" if best else "found", "found > size" if best else "0")


@implements(TopK)
class PortableTopK(ExpressionKernel[TopK]):
    title = "top k"

    @property
    def heap(self) -> Heap:
        return Heap(self.op.output.shape[1], self.op.rank, self.op.positions.counter.high.bit_length())

    @property
    def scratch(self) -> int:
        return self.heap.scratch

    def write(self, c: Writer, is_worst: bool) -> None:
        op = self.op
        best = self.heap
        positions = max(c.trips(op.positions.size), 1)
        best.declare(c)
        with c.loop(op.rows, op.expressions):
            best.empty(c)
            self.write_scan(c, positions if is_worst else best.admissions(positions))
            self.write_row(c, min(positions, best.capacity))

    def write_scan(self, c: Writer, passing: float, span: Span | None = None) -> None:
        op = self.op
        with scan(c, op.positions, [op.rank], op.rank, "bar", passing, span) as position:
            self.heap.admit(c, position)

    def write_row(self, c: Writer, size: float) -> None:
        """`size` is the expected one."""
        best = self.heap
        best.sort(c, size)
        taken = self.element(f"i < size ? {best.position('heap[i]')} : 0")
        work = Work(loads=1, operations=3, stores=1) + ITERATION
        c.line(f"for (int32_t i = 0; i < {best.capacity}; i++) *y++ = {taken};", work, best.capacity)


_IS_SUPPRESSED = """int32_t NAME(const float *box, const float *kept, float most) {{
    const float left = box[0] < kept[0] ? kept[0] : box[0], right = kept[2] < box[2] ? kept[2] : box[2];
    if (!(left < right)) return 0;
    const float top = box[1] < kept[1] ? kept[1] : box[1], bottom = kept[3] < box[3] ? kept[3] : box[3];
    if (!(top < bottom)) return 0;
    const float shared = {shared};
    const float both = qonnx_rounded(qonnx_rounded(kept[4] + box[4]) - shared);
    return both > 0.0f && qonnx_rounded(shared / both) > most;
}}"""
_PAIR = Work(loads=6, float_comparisons=4, operations=4, selects=2, jumps=1, iterations=1)
"""Most pairs of boxes are apart along the first axis."""
_OVERLAP = Work(loads=6, float_operations=4, float_multiplies=1, float_comparisons=4, float_divisions=1, operations=4)
CROWDED_PAIR = _PAIR + _OVERLAP


@implements(Suppress)
class PortableSuppress(ExpressionKernel[Suppress]):
    """It takes the candidates of all groups together, best first, so what does not fit the output is the worst.

    Scratch holds the heap, the corners and area of each box kept, its group and position, and each group's count.
    """

    title = "non-maximum suppression"

    @property
    def position_bits(self) -> int:
        return self.op.positions.counter.high.bit_length()

    @property
    def heap(self) -> Heap:
        op = self.op
        pairs = op.groups.size.high * op.positions.size.high
        least, most = _CANDIDATES_AT_ONCE
        capacity = min(max(least, min(pairs // 16, most)), pairs + 1)
        return Heap(capacity, op.rank, op.groups.counter.high.bit_length() + self.position_bits)

    @property
    def scratch(self) -> int:
        return self.heap.scratch + 24 * self.op.capacity + 4 * self.op.groups.size.high

    def write(self, c: Writer, is_worst: bool) -> None:
        op = self.op
        best = self.heap
        groups = op.groups.size.high
        pairs = max(groups * c.trips(op.positions.size), 1)
        candidates = pairs if is_worst else min(pairs, TYPICAL_CANDIDATES)
        at_once = min(candidates, best.capacity)
        self.declare(c)
        self.clear_counts(c)
        c.line(f"{best.entry_type} ceiling = ~({best.entry_type})0; /* Better entries have had their turn. */")
        c.line("int32_t count = 0, is_truncated = 0;")
        c.hoist(op.expressions)
        with c.block("while (ceiling && !is_truncated)", runs=-(-candidates // best.capacity)):
            best.empty(c, c(op.floor))
            with c.loop(op.groups, [op.rank]) as group:
                self.write_scan(c, group, best.admissions(candidates) / groups)
            best.sort(c, at_once)
            c.line(f"ceiling = size == {best.capacity} ? heap[size - 1] - 1 : 0;")
            with c.block("for (int32_t next = 0; next < size; next++)", runs=at_once):
                self.write_candidate(c, op.capacity if is_worst else min(op.capacity, TYPICAL_DETECTIONS) / 2)
        self.write_list(c, min(op.capacity, TYPICAL_DETECTIONS))

    def declare(self, c: Writer) -> None:
        op = self.op
        best = self.heap
        best.declare(c)
        c.line(f"float (*const boxes)[5] = (float (*)[5])(void *)(heap + {best.capacity});")
        c.line(f"int32_t *const places = (int32_t *)(void *)(boxes + {op.capacity});")
        c.line(f"int32_t *const taken = places + {op.capacity};")

    def clear_counts(self, c: Writer) -> None:
        groups = self.op.groups.size.high
        c.line(f"for (int32_t i = 0; i < {groups}; i++) taken[i] = 0;", _STORE + ITERATION, groups)

    def write_scan(self, c: Writer, group: str, passing: float, span: Span | None = None) -> None:
        op = self.op
        with (
            c.block(f"if (taken[{group}] < {c(op.most_in_group)})"),
            scan(c, op.positions, [op.rank], op.rank, "bar", passing, span) as position,
        ):
            place = f"{group} << {self.position_bits} | {position}" if op.groups.size.high > 1 else position
            self.heap.admit(c, place, "ceiling")

    def write_candidate(self, c: Writer, kept: float, pair: Work = _PAIR) -> None:
        op = self.op
        bits = self.position_bits
        c.line(f"const int32_t place = {self.heap.position('heap[next]')}, group = place >> {bits};")
        c.line(f"if (taken[group] >= {c(op.most_in_group)}) continue;", Work(loads=2, operations=8) + ITERATION)
        c.bind(op.groups.counter, "group")
        c.bind(op.positions.counter, f"(place & {(1 << bits) - 1})")
        left, top, right, bottom = map(c, op.corners)
        area = float_product(f"{right} - {left}", f"{bottom} - {top}")
        work = Work(float_operations=2, float_multiplies=1)
        c.line(f"const float box[5] = {{{left}, {top}, {right}, {bottom}, {area}}};", work)
        text = _IS_SUPPRESSED.format(shared=float_product("right - left", "bottom - top"))
        overlaps = f"{c.unit.function('is_suppressed', text, inline=True)}(box, boxes[rival], {c(op.most_overlap)})"
        c.line("int32_t rival = 0;", _OVERLAP)
        c.line(f"while (rival < count && !(places[rival] >> {bits} == group && {overlaps})) rival++;", pair, kept)
        c.line("if (rival < count) continue;", BRANCH)
        with c.block(f"if (count == {op.capacity})"):
            c.line("is_truncated = 1;\nbreak;")
        c.line("for (int32_t i = 0; i < 5; i++) boxes[count][i] = box[i];")
        c.line("places[count++] = place;\ntaken[group]++;", Work(loads=2, stores=7, operations=5), share=0.25)

    def write_list(self, c: Writer, count: float) -> None:
        bits = self.position_bits
        groups = self.op.groups.size.high
        self.clear(c)
        self.end_list(c, "count", "is_truncated")
        c.line("/* Each group's count becomes the end of its pairs, which are then filled from the back. */")
        work = Work(loads=1, operations=1, stores=1) + ITERATION
        c.line(f"for (int32_t i = 1; i < {groups}; i++) taken[i] += taken[i - 1];", work, groups)
        with c.block("while (count--)", runs=count):
            c.line(f"const int32_t group = places[count] >> {bits}, at = {HEADER} + 2 * --taken[group];")
            c.line(f"y[at] = {self.element('group')};", Work(loads=2, operations=5, stores=3) + ITERATION)
            c.line(f"y[at + 1] = {self.element(f'places[count] & {(1 << bits) - 1}')};")
