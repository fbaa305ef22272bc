"""The loop that looks for the few positions whose value exceeds a bar. It takes most of a selection's time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from qonnx_tools.codegen.emit.unit import c_type
from qonnx_tools.codegen.portable.counts import CALL
from qonnx_tools.codegen.portable.expressions import plus
from qonnx_tools.codegen.portable.writer import BRANCH, Span, Writer
from qonnx_tools.program.expressions import integers
from qonnx_tools.program.expressions.nodes import Expression, Kind
from qonnx_tools.program.ops.selection import Range
from qonnx_tools.targets import Work

_UNROLLED = 8
_LEAST_SKIPPED = 64
"""Fewer positions are not worth the code."""

_SKIP = """int32_t NAME(const {code} *x, int32_t at, int32_t end, int32_t bar) {{
    for (; at <= end - {unrolled}; at += {unrolled}) {{
        const {code} *const next = x + at * {stride};
        if ({any_above}) break;
    }}
    while (at < end && x[at * {stride}] <= bar) at++;
    return at;
}}"""
_EACH_SKIPPED = Work(loads=0.5, spills=0.4) + Work(operations=4, jumps=1) * (1 / _UNROLLED)
_EACH_STOP = CALL + Work(loads=1, operations=4, jumps=1) * (_UNROLLED / 2)
_TESTS_AT_A_STOP = 2 * _UNROLLED
"""These three are fitted to what gcc makes of it, for the four families of cores."""


@contextmanager
def scan(
    c: Writer, over: Range, needed: Iterable[Expression], value: Expression, bar: str, passing: float, span: Span | None
) -> Iterator[str]:
    """Its body runs for the positions that pass, of which `passing` are expected. It may raise the bar."""
    positions = max(span.trips if span else c.trips(over.size), 1)
    stride = _stride(value, over.counter)
    if stride is None or over.size.high < _LEAST_SKIPPED:
        with c.loop(over, needed, span) as position:
            c.line("", BRANCH + Work(operations=1))
            with c.block(f"if ({c(value)} > {bar})", runs=passing / positions):
                yield position
        return
    name, x = c.input_of(value)
    start = c(integers.linear([(value.operands[0], 1), (over.counter, -stride)]))
    any_above = " || ".join(f"next[{step * stride}] > bar" for step in range(_UNROLLED))
    text = _SKIP.format(code=c_type(x.dtype), unrolled=_UNROLLED, stride=stride, any_above=any_above)
    first, end, _ = span or c.whole(over)
    c.hoist(needed)
    call = f"{c.unit.function('skip', text)}({name} + {start}, at, {end}, {bar}{plus(x.encoding.zero_point)})"
    test = Work(operations=1 if "rv32" in c.core.isas else 2)  # RISC-V compares and branches in one instruction.
    c.line("", (_EACH_SKIPPED + test) * _UNROLLED, positions / _UNROLLED)
    with c.block(f"for (int32_t at = {first}; (at = {call}) < {end}; at++)", runs=passing):
        c.line("", _EACH_STOP + test * _TESTS_AT_A_STOP)
        c.bind(over.counter, "at")
        yield "at"


def _stride(value: Expression, counter: Expression) -> int | None:
    """If the value is an element of a tensor, at an address that moves evenly with the counter."""
    if value.kind is not Kind.LOAD:
        return None
    (address,) = value.operands
    stride = integers.terms_of(address)[0].get(counter)
    return stride if stride and counter not in integers.linear([(address, 1), (counter, -stride)]).indices else None
