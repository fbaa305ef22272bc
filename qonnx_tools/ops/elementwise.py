"""Functions of one value. However many nodes an exporter wrote for one, their whole chain becomes one table."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import (
    Node,
    Value,
    constant_of,
    evaluate_node,
    has_shape,
    input_at,
    is_op,
    present,
    producer,
    readers,
    shape_of,
)
from qonnx_tools.ops import traits
from qonnx_tools.ops.description import Broadcasting, OutputKind
from qonnx_tools.ops.formulas import FloatFunction
from qonnx_tools.ops.lowering import Lowering, Mapped, RefusalError, Scaled, Source, Stored, View
from qonnx_tools.ops.lowering.whole import whole_range
from qonnx_tools.ops.operator import Operator, Role, activations, has_c_type, is_constant, is_float, why_not_constant
from qonnx_tools.ops.registry import families_of, operator_for, register
from qonnx_tools.ops.tracing import Traced, operand_of
from qonnx_tools.program.formula import Formula, Operand, Term


def scalar_of(value: Value | None) -> Array | None:
    """The one number that a constant holds, however often. It may be behind a DequantizeLinear."""
    source = None if value is None else producer(value)
    if source and source.op == "DequantizeLinear":
        parts = [scalar_of(part) for part in source.inputs if part.name]
        numbers = [float(part) for part in parts if part is not None]
        if len(numbers) < len(parts):
            return None
        codes, scale = numbers[:2]
        zero_point = numbers[2] if len(numbers) > 2 else 0.0
        return np.asarray(np.float32(codes - zero_point) * np.float32(scale))
    array = constant_of(value)
    if array is None or not array.size or (array != array.flat[0]).any():
        return None
    return np.asarray(array.flat[0])


def is_elementwise(node: Node) -> bool:
    """Whether the node applies the same function at every position, and can be part of a table."""
    if not _may_join_table(node):
        return False
    size = math.prod(shape_of(node.outputs[0]))
    for value in present(node.inputs):
        is_uniform = scalar_of(value) is not None if is_constant(value) else math.prod(shape_of(value)) == size
        if not is_uniform:
            return False
    return True


def _may_join_table(node: Node) -> bool:
    if is_op(node, "Cast") and not (has_c_type(node.inputs[0]) and has_c_type(node.outputs[0])):
        return False
    if any(isinstance(family, Function) for family in families_of(node)):
        # A user's operator in the place of one of our functions has a kernel of its own.
        return isinstance(operator_for(node), Pointwise)
    return bool(traits.broadcast_inputs(node))


class Clamp(NamedTuple):
    source: Value
    low: float
    high: float


def match_clamp(node: Node | None) -> Clamp | None:
    """For a node that does nothing but cut the values of one tensor off."""
    if node is None or not is_op(node, "Relu", "Clip", "Max", "Min") or len(activations(node)) != 1:
        return None
    (source,) = activations(node)
    scalars = [scalar_of(value) for value in present(node.inputs) if value is not source]
    limits = [float(scalar) for scalar in scalars if scalar is not None]
    if len(limits) < len(scalars):
        return None
    match node.op:
        case "Relu":
            return Clamp(source, 0.0, math.inf)
        case "Max":
            return Clamp(source, max(limits, default=-math.inf), math.inf)
        case "Min":
            return Clamp(source, -math.inf, min(limits, default=math.inf))
    if source is not node.inputs[0]:
        return None
    low = -math.inf if input_at(node, 1) is None else limits[0]
    high = math.inf if input_at(node, 2) is None else limits[-1]
    # Where min is above max, ONNX gives max throughout.
    return Clamp(source, min(low, high), high)


def clamp_of(node: Node) -> tuple[float, float] | None:
    """The limits of a clamp that the layer before it can take in."""
    clamp = match_clamp(node)
    return (clamp.low, clamp.high) if clamp and is_elementwise(node) else None


def cast_from_integers(node: Node | None) -> np.dtype[Any] | None:
    """The integer type that a node casts from."""
    if node is None or not is_op(node, "Cast"):
        return None
    dtype = np.dtype(node.inputs[0].dtype)
    return dtype if dtype.kind in "iu" else None


def is_wide_integer(value: Value) -> bool:
    """Whether its type has too many values for a table."""
    dtype = np.dtype(value.dtype)
    return bool(dtype.kind in "iu" and dtype.itemsize > 2)


def evaluate_elementwise(node: Node, arguments: Sequence[Array | None]) -> Array:
    """The node's results for flat arrays. Constant inputs are None in `arguments`."""
    given = [scalar_of(value) if x is None else x for value, x in zip(node.inputs, arguments, strict=True)]
    return evaluate_node(node, given)[0]


def lower_elementwise(node: Node, lowering: Lowering) -> View | None:
    """Extends the chain that the node's inputs belong to. None, if they are not functions of the same elements."""
    shape = shape_of(node.outputs[0])
    views = [lowering.view(value).reshape(*shape) for value in activations(node)]
    if limits := clamp_of(node):
        clamped = tuple(filter(None, (_as_line(node, source).clamped(limits) for source in views[0].sources)))
        if len(clamped) == len(views[0].sources):
            return View(clamped, views[0].index)
    if is_op(node, "Cast") and is_float(node.outputs[0]) and isinstance(views[0].source, Stored):
        return views[0]
    if is_op(node, "Cast") and is_wide_integer(node.outputs[0]) and _holds_integers(views[0]):
        return None  # It costs nothing.
    if not all(map(partial(_suits_table, node), activations(node), views)):
        return None
    views = [view if isinstance(view.source, Mapped) else lowering.narrowed(view) for view in views]
    sources = [view.source for view in views if isinstance(view.source, Stored | Mapped)]
    if len(sources) < len(views):
        return None
    if any(x.tensor != sources[0].tensor for x in sources) or any((x.index != views[0].index).any() for x in views):
        return None
    if sources[0].tensor.encoding.bits > 16:
        if not isinstance(operator_for(node), Function):
            return None
        raise RefusalError("its input is not quantized. Put a QuantizeLinear and a DequantizeLinear before it")
    tables = {
        id(value): (source.values if isinstance(source, Mapped) else source.levels()).astype(value.dtype)
        for value, source in zip(activations(node), sources, strict=True)
    }
    arguments = [tables.get(id(value)) for value in node.inputs]
    values = evaluate_elementwise(node, arguments)
    first = sources[0]
    return views[0].with_source(
        replace(first, values=values) if isinstance(first, Mapped) else Mapped(first.tensor, values)
    )


def _as_line(node: Node, source: Source) -> Source:
    """Real values of 32 bits are too many for a table, but the op that requantizes them can clamp them."""
    if is_float(node.outputs[0]) and type(source) is Stored and source.tensor.dtype == np.int32:
        return Scaled(source.tensor, gain=np.ones(()), offset=np.zeros(()))
    return source


def _holds_integers(view: View) -> bool:
    return isinstance(view.source, Stored) and whole_range(view) is not None


def _suits_table(node: Node, value: Value, view: View) -> bool:
    """Integers of more than 8 bits are computed with directly, unless they are codes on their way to being floats."""
    if is_float(value) or isinstance(view.source, Mapped):
        return True
    is_byte = isinstance(view.source, Stored) and view.source.tensor.encoding.bits == 8
    return is_byte or (not is_wide_integer(value) and _ends_in_floats(node.outputs[0]))


def _ends_in_floats(value: Value) -> bool:
    following = readers(value)
    goes_on = bool(following) and all(is_elementwise(node) for node in following)
    return is_float(value) or (goes_on and all(_ends_in_floats(node.outputs[0]) for node in following))


class Pointwise(Broadcasting, Operator):
    """A family whose nodes become part of a table wherever they are functions of one tensor and scalars."""


@register
class Function(Pointwise):
    """Any chain of these, with scalar constants, is one table: exact for 8 bits and interpolated for 16."""

    types: ClassVar[tuple[str, ...]] = (
        *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cast", "Ceil", "Celu", "Clip", "Cos", "Cosh"),
        *("Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Log", "Mish", "Neg"),
        *("Reciprocal", "Relu", "Round", "Selu", "Shrink", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign"),
        *("Sqrt", "Tan", "Tanh", "ThresholdedRelu"),
    )
    role = Role.TABLE

    def why_not(self, node: Node) -> str | None:
        return why_not_constant(node, 1) or "it is not a function of one tensor and scalars. Rewrite it as one"

    def why_not_float(self, node: Node) -> str | None:
        if not node.domain:
            return super().why_not_float(node)
        if not is_elementwise(node) or why_not_constant(node, 1):
            return self.why_not(node)
        try:
            Formula.of(partial(self._traced, node), 1)
        except Exception as error:  # It is the user's code, run on what is no array.
            return (
                f"its `compute` cannot be written as float C: {error}. Use only the functions that docs/float.md lists,"
                " or leave it quantized"
            )
        return None

    def float_function(self, node: Node) -> FloatFunction | None:
        if not node.domain:
            return super().float_function(node)
        return None if self.why_not_float(node) else partial(self._traced, node)

    def _traced(self, node: Node, x: Term, *_: Operand) -> Operand:
        """A plugin's `compute`, on a term."""
        inputs: list[Any] = [Traced(x), *map(scalar_of, node.inputs[1:])]
        return operand_of(self.compute(inputs, node.attrs)[0])

    def broadcast_inputs(self, node: Node) -> list[int]:
        """Further inputs are parameters. How one that is no scalar meets the tensor, only `compute` knows."""
        has_scalars = all(has_shape(value) and math.prod(value.shape) == 1 for value in present(node.inputs[1:]))
        return [0] if has_scalars else []

    def commutes_with_scale(self, node: Node, inputs: set[int], positive: bool) -> bool:
        return positive and is_op(node, "Relu", "LeakyRelu")

    def is_discontinuous(self, node: Node) -> bool:
        return is_op(node, "Cast", "Ceil", "Floor", "Round", "Shrink", "Sign", "ThresholdedRelu")

    def output_kind(self, node: Node) -> OutputKind:
        return OutputKind.PROBABILITY if is_op(node, "Sigmoid") else OutputKind.PLAIN

    def lower(self, node: Node, lowering: Lowering) -> list[View]:
        raise RefusalError(self.why_not(node))


@register
class BinaryFunction(Function):
    """As part of such a chain: each operand is a scalar constant, or a function of the same tensor."""

    types = ("Mod", "Pow")

    def broadcast_inputs(self, node: Node) -> list[int]:
        return [0, 1]

    def is_discontinuous(self, node: Node) -> bool:
        return is_op(node, "Mod")
