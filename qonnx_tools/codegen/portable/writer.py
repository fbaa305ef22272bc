"""The C of expressions. Writing it also counts its operations, so the estimate cannot drift from the code."""

from collections import ChainMap, Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from qonnx_tools.codegen.emit.unit import TranslationUnit, float_literal
from qonnx_tools.codegen.portable.counts import ITERATION
from qonnx_tools.codegen.portable.expressions import float_product, plus
from qonnx_tools.codegen.portable.formulas import COMPARISON, PRODUCT, applied, literal, work_of
from qonnx_tools.program import Tensor
from qonnx_tools.program.expressions.evaluate import HIGHEST_RANK, LOWEST_RANK
from qonnx_tools.program.expressions.nodes import LOOPS, Expression, Kind, floating, parts_of
from qonnx_tools.program.formula import Formula, Primitive, equal
from qonnx_tools.program.ops.selection import ExpressionOp, Range
from qonnx_tools.targets import Core, Work

_RANK = f"""int32_t NAME(float value) {{
    const uint32_t bits = qonnx_to_bits(value);
    const int32_t size = (int32_t)(bits & 0x7fffffff);
    return size > {HIGHEST_RANK:#x} ? {LOWEST_RANK:#x} : bits >> 31 ? -size : size;
}}"""

_TRUNCATE = """int32_t NAME(float value, int32_t low, int32_t high) {
    if (value >= (float)high) return high;
    if (value > (float)low) return (int32_t)value;
    return value <= (float)low ? low : 0;
}"""

_SYMBOLS = {
    Kind.PRODUCT: "*",
    Kind.QUOTIENT: "/",
    Kind.REMAINDER: "%",
    Kind.LESS: "<",
    Kind.AT_MOST: "<=",
    Kind.EQUAL: "==",
}
_READS_ONCE = (Kind.LOAD, Kind.REAL, Kind.LESS, Kind.EQUAL)
_CONVERSION = Work(float_conversions=1)
BRANCH = Work(operations=1, jumps=0.5)
"""Beyond the comparison that it tests."""


class Span(NamedTuple):
    """A part of a loop: C for its first index and for the one past its last, and the most trips between those."""

    first: str
    end: str
    trips: int


class Writer:
    """Collects the statements of one function. An expression is computed where it is first needed, once in a scope."""

    def __init__(self, unit: TranslationUnit, core: Core, op: ExpressionOp, typical: int | None) -> None:
        """A loop whose length the data sets is counted with `typical` trips, or without that with all it can have."""
        self.unit = unit
        self.core = core
        self.lines: list[str] = []
        self.work = Work()
        self.once = Work()
        """With each statement counted once, which tells the size of the code."""
        self.formulas: set[Formula] = set()
        self._op = op
        self._uses = Counter(op.expressions)
        self._uses.update(operand for part in parts_of(op.expressions) for operand in part.operands)
        self._typical = typical
        self._known = ChainMap[Expression, str]()
        self._runs = 1.0
        self._variables = 0

    def line(self, text: str, work: Work | None = None, share: float = 1) -> None:
        """`share` is how often it runs, for each time that the statements round it do."""
        self.lines += ["    " * len(self._known.maps) + line for line in text.splitlines()]
        if work:
            self.work += work * (self._runs * share)
            self.once += work

    @contextmanager
    def block(self, header: str, runs: float = 1, footer: str = "}") -> Iterator[None]:
        self.line(f"{header} {{")
        outer = self._known, self._runs
        self._known = self._known.new_child()
        self._runs *= runs
        yield
        self._known, self._runs = outer
        self.line(footer)

    @contextmanager
    def loop(self, over: Range, needed: Iterable[Expression], span: Span | None = None) -> Iterator[str]:
        """Gives the name of the counter. Those parts of `needed` that do not change in the loop come before it."""
        if over.size.limits == (1, 1):
            yield "0"
            return
        first, end, trips = span or self.whole(over)
        self.hoist(needed)
        name = self._variable("i")
        with self.block(f"for (int32_t {name} = {first}; {name} < {end}; {name}++)", trips):
            self.bind(over.counter, name)
            self.line("", ITERATION)
            yield name

    def whole(self, over: Range) -> Span:
        return Span("0", self(over.size), self.trips(over.size))

    def trips(self, size: Expression) -> int:
        return size.high if self._typical is None else min(max(size.low, self._typical), size.high)

    def bind(self, index: Expression, name: str) -> None:
        if not index.is_constant:
            self._known[index] = name

    def hoist(self, expressions: Iterable[Expression], among: Container[Expression] | None = None) -> None:
        """Computes the largest parts that are sure to be needed, and whose indices are all known here."""

        def is_ready(part: Expression) -> bool:
            is_wanted = among is None or part in among
            return part in self._known or (is_wanted and all(index in self._known for index in part.indices))

        for part in parts_of(expressions, lambda part: () if is_ready(part) else _unconditional(part)):
            if is_ready(part):
                self(part)

    def __call__(self, expression: Expression) -> str:
        """A variable or a literal that holds its value."""
        if expression.is_constant:
            return _literal(expression)
        if expression not in self._known:
            self._known[expression] = self._compute(expression)
        return self._known[expression]

    def _compute(self, expression: Expression) -> str:
        if expression.kind is Kind.WITHIN:
            (operand,) = expression.operands
            return self._define(expression, self(operand), Work()) if _is_long(operand) else self(operand)
        if expression.kind is Kind.CHOICE:
            return self._choose(expression)
        if expression.kind in LOOPS:
            return self._reduce(expression)
        return self._define(expression, *self._text(expression))

    def _text(self, expression: Expression) -> tuple[str, Work]:
        """Operands that nothing else uses are written in place, as far as a line stays short."""
        given = []
        work = Work()
        for operand in expression.operands:
            is_private = self._uses[operand] == 1 and operand not in self._known
            if is_private and expression.kind in _READS_ONCE and _is_short(operand):
                text, own = self._text(operand)
                given.append(text if expression.kind is Kind.LOAD else f"({text})")
                work += own
            else:
                given.append(self(operand))
        if expression.kind is Kind.LINEAR:
            text, own = _linear(expression, given)
        elif expression.kind is Kind.LOAD:
            text, own = self._load(expression, given[0])
        elif expression.kind is Kind.FORMULA:
            text, own = self._formula(expression.detail, given), work_of(expression.detail)
        elif len(given) == 1:
            text, own = self._of_one(expression, given[0])
        else:
            text, own = self._of_two(expression, *given)
        return text, work + own

    def _formula(self, formula: Formula, given: list[str]) -> str:
        result = formula.result
        if isinstance(result.origin, Primitive) and [x.origin for x in result.operands] == list(range(len(given))):
            return result.origin.text.format(*given)
        self.formulas.add(formula)
        return applied(formula, self.unit, *given)

    def _define(self, expression: Expression, text: str, work: Work) -> str:
        name = self._variable("v")
        is_wide = "(int64_t)" in text or any(c_type_of(operand) == "int64_t" for operand in expression.operands)
        if is_wide and c_type_of(expression) == "int32_t":
            text = f"(int32_t)({text})"
        self.line(f"const {c_type_of(expression)} {name} = {text};", work)
        return name

    def _variable(self, letter: str) -> str:
        self._variables += 1
        return f"{letter}{self._variables}"

    def input_of(self, load: Expression) -> tuple[str, Tensor]:
        """The C name of what it reads, and that tensor as it is stored now."""
        number = self._op.sources.index(load.detail)
        return f"x{number}", self._op.inputs[number]

    def _load(self, expression: Expression, address: str) -> tuple[str, Work]:
        name, tensor = self.input_of(expression)
        zero_point = 0 if tensor.is_float else tensor.encoding.zero_point
        return f"{name}[{address}]{plus(-zero_point)}", Work(loads=1, operations=bool(zero_point))

    def _of_one(self, expression: Expression, x: str) -> tuple[str, Work]:
        if expression.kind is Kind.RANK:
            return f"{self.unit.function('rank', _RANK, inline=True)}({x})", Work(operations=3, selects=2)
        if expression.kind is Kind.TRUNCATED:
            function = self.unit.function("truncate", _TRUNCATE, inline=True)
            return f"{function}({x}, {expression.low}, {expression.high})", 2 * (COMPARISON + BRANCH) + _CONVERSION
        if expression.detail == 1:
            return f"(float){x}", _CONVERSION
        return float_product(f"(float){x}", float_literal(expression.detail)), _CONVERSION + PRODUCT

    def _of_two(self, expression: Expression, a: str, b: str) -> tuple[str, Work]:
        kind = expression.kind
        is_float = expression.operands[0].is_float
        if kind in (Kind.MINIMUM, Kind.MAXIMUM):
            work = Work(selects=1, float_comparisons=is_float)
            return f"{a} {'>' if kind is Kind.MINIMUM else '<'} {b} ? {b} : {a}", work
        if kind is Kind.EQUAL and is_float:
            return equal.text.format(a, b), COMPARISON
        text = f"{a} {_SYMBOLS[kind]} {b}"
        if kind in (Kind.LESS, Kind.AT_MOST, Kind.EQUAL):
            return text, COMPARISON if is_float else Work(operations=1)
        if kind is Kind.PRODUCT:
            return f"({c_type_of(expression)}){text}", Work(multiplies=1)
        # Unsigned, a power of two takes one shift or mask.
        unsigned = "uint64_t" if any(map(_is_long, expression.operands)) else "uint32_t"
        divisor = expression.operands[1]
        work = Work(operations=1) if divisor.is_constant and divisor.low.bit_count() == 1 else Work(divisions=1)
        return f"({c_type_of(expression)})(({unsigned}){a} {_SYMBOLS[kind]} ({unsigned}){b})", work

    def _choose(self, expression: Expression) -> str:
        condition, *results = expression.operands
        test = self(condition)
        self.hoist(results[1:], among=set(parts_of(results[:1], _unconditional)))
        if all(result.is_constant or result in self._known for result in results):
            return self._define(expression, f"{test} ? {self(results[0])} : {self(results[1])}", Work(selects=1))
        name = self._variable("v")
        self.line(f"{c_type_of(expression)} {name};", BRANCH)
        with self.block(f"if ({test})", runs=0.5, footer=""):
            self.line(f"{name} = {self(results[0])};")
        with self.block("} else", runs=0.5):
            self.line(f"{name} = {self(results[1])};")
        return name

    def _reduce(self, expression: Expression) -> str:
        counter, size, term = expression.operands
        name = self._variable("v")
        least = _literal(floating(-np.inf)) if term.is_float else str(term.low)
        start = "0" if expression.kind is Kind.TOTAL else least
        kept = f"{name}_value" if expression.kind is Kind.PLACE_OF_GREATEST else name
        self.line(f"{c_type_of(term if kept != name else expression)} {kept} = {start};")
        if kept != name:
            self.line(f"int32_t {name} = 0;")
        step = Work(float_operations=1) if term.is_float else Work(operations=1)
        with self.loop(Range(counter, size), [term]) as index:
            value = self(term)
            if expression.kind is Kind.TOTAL:
                self.line(f"{name} += {value};", step)
            else:
                place = f", {name} = {index}" if kept != name else ""
                self.line(f"if ({value} > {kept}) {kept} = {value}{place};", step + Work(selects=1))
        return name


def c_type_of(expression: Expression) -> str:
    if expression.is_float:
        return "float"
    return "int64_t" if _is_long(expression) else "int32_t"


def _is_long(expression: Expression) -> bool:
    return max(-expression.low, expression.high) >= 1 << 31


def _literal(constant: Expression) -> str:
    if constant.is_float:
        return literal(np.float32(constant.detail))
    text = str(constant.low)
    return f"({text})" if text.startswith("-") else text


def _linear(expression: Expression, given: list[str]) -> tuple[str, Work]:
    *factors, constant = expression.detail
    terms = list(zip(expression.operands, factors, strict=True))
    sizes = [abs(factor) * max(-term.low, term.high) for term, factor in terms]
    cast = "(int64_t)" if sum(sizes) + abs(constant) >= 1 << 31 else ""
    text = ""
    for name, factor in zip(given, factors, strict=True):
        text += f" {'-' if factor < 0 else '+'} {cast}{name}" + (f" * {abs(factor)}" if abs(factor) > 1 else "")
    # Compilers step the addresses of a loop, and fold a constant term into the load.
    products = sum(abs(factor) > 1 and term.kind is not Kind.INDEX for term, factor in terms)
    work = Work(operations=len(factors) - 1, multiplies=products)
    return text.removeprefix(" +").strip() + plus(constant), work


def _unconditional(expression: Expression) -> tuple[Expression, ...]:
    """The operands that are computed whatever the data, which leaves out the results of a choice."""
    return expression.operands[:1] if expression.kind is Kind.CHOICE else expression.operands


def _is_short(expression: Expression) -> bool:
    return expression.kind in (Kind.LINEAR, Kind.LOAD) and len(expression.operands) <= 2
