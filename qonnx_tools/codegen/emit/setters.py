"""The functions that set an input from floats and from integers: their loops, and what they cost."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from qonnx_tools.codegen.emit.unit import c_type
from qonnx_tools.codegen.portable.expressions import Loops, plus
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import Port
from qonnx_tools.program.program import IMAGE_RANK, MOST_COLOURS
from qonnx_tools.program.sample_codes import Lines, Offset, SampleCodes, Table, sample_codes
from qonnx_tools.targets import Work

_MOVING = Work(loads=1, stores=1, iterations=1)
_ROUNDING = Work(operations=24, jumps=4, spills=2)
_ON_LINE = Work(operations=10, multiplies=2, jumps=2, spills=4)
_NEAR_TIE_TEST = Work(operations=4, spills=1)
_LINE_FIELDS = 5
"""Those that are read for a sample which does not saturate."""


@dataclass(frozen=True)
class Walk:
    """Loops over a port in the order in which it is stored, and the element of `values` that each trip takes."""

    loops: Loops
    value: str

    @classmethod
    def of(cls, port: Port, is_interleaved: bool, *operands: tuple[int, ...]) -> "Walk":
        """`is_interleaved` is true of `values`. Else they are in the ONNX shape."""
        shape = port.tensor.shape
        axis = channel_axis(port)
        if axis is None or is_interleaved == (port.interleaved_axis is not None):
            return cls(Loops(shape, *operands), "*values++")
        # `values` has the same leading axes, and the two parts behind them in the other order.
        split = axis + 1 if is_interleaved else len(shape) - 1
        ends = (0, axis), (split, len(shape)), (axis, split)
        parts = [tuple(size if start <= at < stop else 1 for at, size in enumerate(shape)) for start, stop in ends]
        loops = Loops(shape, *operands, *parts)
        terms = []
        for number, part in enumerate(parts):
            stride = math.prod(map(math.prod, parts[number + 1 :]))
            index = loops.index(part)
            if math.prod(part) > 1:
                grouped = index if index.isalnum() else f"({index})"
                terms.append(f"{grouped} * {stride}" if stride > 1 else index)
        return cls(loops, f"values[{' + '.join(terms)}]")


@dataclass(frozen=True)
class IntegerSetter:
    port: Port
    codes: SampleCodes
    is_interleaved: bool

    @property
    def suffix(self) -> str:
        return self.codes.dtype.name + "_interleaved" * self.is_interleaved

    @property
    def type(self) -> str:
        return c_type(self.codes.dtype)

    @property
    def kind(self) -> str:
        return type(self.codes.form).__name__

    @cached_property
    def walk(self) -> Walk:
        return Walk.of(self.port, self.is_interleaved, self.codes.channels)

    @property
    def channel(self) -> str:
        return self.walk.loops.index(self.codes.channels)

    @property
    def clamped(self) -> str:
        """For an `Offset`: the code of `sample`."""
        assert isinstance(self.codes.form, Offset)
        first, last, addend = self.codes.form
        limits = np.iinfo(self.codes.dtype)
        text = "sample"
        if last < limits.max:
            text = f"sample > {last} ? {last} : {text}"
        if first > limits.min:
            text = f"sample < {first} ? {first} : {text}"
        return f"({text}){plus(addend)}" if addend and text != "sample" else text + plus(addend)

    @property
    def exceptions(self) -> tuple[Array, Array]:
        """For `Lines`: the keys, and the codes."""
        assert isinstance(self.codes.form, Lines)
        exceptions = self.codes.form.exceptions
        return np.array(list(exceptions), np.uint32), np.array(list(exceptions.values()))

    @property
    def meaning(self) -> str:
        """The value of the ONNX model that a sample stands for."""
        samples = self.codes.samples
        gain = f" * {_numbers(samples.gain)}" if (samples.gain != 1).any() else ""
        offset = f" + {_numbers(samples.offset)}" if samples.offset.any() else ""
        by_channel = ", by channel" if np.ptp(samples.gain) or np.ptp(samples.offset) else ""
        return f"values[i]{gain}{offset}{by_channel}".replace("+ -", "- ")

    @property
    def work(self) -> Work:
        match self.codes.form:
            case Offset():
                each = Work(operations=1, selects=self.clamped.count("?"))
            case Table():
                each = Work(operations=1, loads=1)
            case Lines(lines, exceptions):
                each = _ON_LINE + _NEAR_TIE_TEST * bool(exceptions) + Work(loads=_LINE_FIELDS * (len(lines) > 1))
        return (_MOVING + each) * self.port.tensor.size


def channel_axis(port: Port) -> int | None:
    """That of an input's ONNX shape, where it is known and interleaving would change the order."""
    shape = port.shape
    axis = port.interleaved_axis
    if axis is None and len(shape) == IMAGE_RANK and shape[1] <= MOST_COLOURS < shape[-1]:
        axis = 1
    return axis if axis is not None and shape[axis] > 1 and math.prod(shape[axis + 1 :]) > 1 else None


@lru_cache(maxsize=8)
def integer_setters(port: Port) -> list[IntegerSetter]:
    orders = (False,) if channel_axis(port) is None else (False, True)
    return [IntegerSetter(port, codes, is_interleaved) for codes in sample_codes(port) for is_interleaved in orders]


def float_setter_work(port: Port) -> Work:
    each = _MOVING
    if not port.tensor.is_float:
        scale = port.conversion.scale
        is_power_of_two = math.frexp(scale)[0] == 0.5  # Compilers then multiply, or for 1 do nothing.
        each += _ROUNDING + Work(float_divisions=not is_power_of_two, float_multiplies=is_power_of_two and scale != 1)
        if port.is_scaled:
            each += Work(float_multiplies=1, float_operations=1, loads=3, stores=1)
        if port.truncates:
            each += Work(float_comparisons=2, float_conversions=2)
    return each * port.tensor.size


def _numbers(array: Array) -> str:
    words = [f"{number:.9g}" for number in array.ravel()]
    if len(set(words)) == 1:
        return words[0]
    return "{" + ", ".join(words[:MOST_COLOURS] + ["..."] * (len(words) > MOST_COLOURS)) + "}"
