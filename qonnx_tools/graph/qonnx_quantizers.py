"""Writing the quantizers of QONNX, which Brevitas and QKeras export, as QuantizeLinear and DequantizeLinear."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qonnx_tools.errors import QonnxError, some_of
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.nodes import Node, Value, constant_of, describe, has_shape, shape_of
from qonnx_tools.graph.runtime import evaluate_node

_DOMAINS = ("qonnx.custom_op", "finn.custom_op", "onnx.brevitas")
"""With whatever follows, such as ".general"."""
_INPUT_COUNTS = {"Quant": (4,), "IntQuant": (4,), "BipolarQuant": (2,), "Trunc": (5, 6)}
_WAYS_OUT = {
    "FloatQuant": "rounds to small floats, which have no form here. Export the model with integer quantizers",
    "MultiThreshold": "is FINN's form of a quantizer. Give the QONNX file from before FINN converted it",
}
_CODE_TYPES = (np.int8, np.uint8, np.int16, np.uint16)

Apply = Callable[..., Value]
"""Applies an operator to operands."""

_ROUNDINGS: dict[str, Callable[[Apply, Value], Value]] = {
    "ROUND": lambda apply, x: apply("Round", x),
    "FLOOR": lambda apply, x: apply("Floor", x),
    "CEIL": lambda apply, x: apply("Ceil", x),
    "UP": lambda apply, x: _by_magnitude(apply, x, "Ceil", 0),
    "DOWN": lambda apply, x: _by_magnitude(apply, x, "Floor", 0),
    "HALF_UP": lambda apply, x: _by_magnitude(apply, x, "Floor", 0.5),
    "HALF_DOWN": lambda apply, x: _by_magnitude(apply, x, "Ceil", -0.5),
    "BIPOLAR": lambda apply, x: apply("Where", apply("GreaterOrEqual", x, 0), 1, -1),
}
_SYNONYMS = {"HALF_EVEN": "ROUND", "ROUND_TO_ZERO": "DOWN"}


def _by_magnitude(apply: Apply, x: Value, op: str, shift: float) -> Value:
    magnitude = apply("Abs", x)
    return apply("Mul", apply("Sign", x), apply(op, apply("Add", magnitude, shift) if shift else magnitude))


@dataclass(frozen=True)
class _Grid:
    """Codes from `low` to `high`, which stand for `(code - zero_point) * scale`."""

    scale: Array
    zero_point: Array
    low: int
    high: int

    @property
    def axes(self) -> list[int]:
        """Those along which it varies, counted from the last."""
        shape = np.broadcast_shapes(self.scale.shape, self.zero_point.shape)
        return [axis - len(shape) for axis, size in enumerate(shape) if size > 1]

    def code_type(self, types: Sequence[Any]) -> Any:
        """The first of the types with which DequantizeLinear can state the grid, if any."""
        if len(self.axes) > 1 or (self.zero_point % 1).any():
            return None
        low = min(self.low, int(self.zero_point.min()))
        high = max(self.high, int(self.zero_point.max()))
        return next((kind for kind in types if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max), None)


def is_qonnx_quantizer(node: Node) -> bool:
    return (node.domain or "").startswith(_DOMAINS) and node.op in (*_INPUT_COUNTS, *_WAYS_OUT)


def write_qonnx_quantizers(model: Editor, found: Sequence[tuple[Editor, Node]]) -> None:
    """A model that rounds only its weights is a float model, whose activations are still to be calibrated."""
    is_quantized = model.is_quantized or any(constant_of(node.inputs[0]) is None for _, node in found if node.inputs)
    for scope, node in found:
        result = _Quantizer(scope, node, is_quantized).result()
        if constant_of(result) is None:
            result.inputs[0].name = node.name
            scope.compute_as(node.outputs[0], result)
        else:
            scope.replace(node.outputs[0], result)


class _Quantizer:
    def __init__(self, scope: Editor, node: Node, keeps_codes: bool) -> None:
        self._scope = scope
        self._node = node
        self._keeps_codes = keeps_codes

    def result(self) -> Value:
        node = self._node
        if node.op in _WAYS_OUT:
            raise QonnxError(f"{describe(node)} {_WAYS_OUT[node.op]}.")
        scale, *others = _parameters(node)
        source = node.inputs[0]
        if node.op == "BipolarQuant":
            return self._rounded(source, _Grid(scale, np.zeros((), np.float32), -1, 1), "BIPOLAR")
        bits = _bits(node, others[-1])
        is_signed = bool(node.attrs.get("signed", 1))
        narrow = int(bool(node.attrs.get("narrow", 0)))
        low = -(2 ** (bits - 1)) + narrow if is_signed else 0
        high = 2 ** (bits - 1) - 1 if is_signed else 2**bits - 1 - narrow
        grid = _Grid(scale, others[0], low, high)
        if node.op == "Trunc":
            return self._truncated(source, grid, others[1:-1], bits)
        if is_signed and bits == 1:
            return self._rounded(source, replace(grid, low=-1, high=1), "BIPOLAR")
        return self._rounded(source, grid, _rounding(node, "ROUND"))

    def _truncated(self, source: Value, grid: _Grid, parameters: Sequence[Array], bits: int) -> Value:
        """Rounds to the grid, and then drops the low bits of the codes.

        The first version keeps the scale, and does not clamp. The second states the scale of its result.
        """
        source_bits = _bits(self._node, parameters[0])
        # The sign of the input is not stated, and the node does not clamp it: leave it room.
        limit = 2 ** max(source_bits, 15)
        source = self._rounded(source, replace(grid, low=-limit, high=limit - 1), "ROUND")
        if len(parameters) == 1:
            divisor = np.asarray(2.0 ** (source_bits - bits), np.float32)
            result = replace(grid, low=-(2**bits), high=2**bits)
        else:
            divisor = np.asarray(2 ** np.rint(np.log2(parameters[1] / grid.scale)), np.float32)
            result = replace(grid, scale=parameters[1], zero_point=np.asarray(grid.zero_point / divisor))
        steps = self._apply("Div", self._apply("Round", self._in_steps(source, grid)), divisor)
        return self._on_grid(_ROUNDINGS[_rounding(self._node, "FLOOR")](self._apply, steps), result)

    def _rounded(self, source: Value, grid: _Grid, rounding: str) -> Value:
        if rounding == "ROUND" and constant_of(source) is None and grid.code_type(_CODE_TYPES):
            return self._through_quantizer(source, grid)
        return self._on_grid(_ROUNDINGS[rounding](self._apply, self._in_steps(source, grid)), grid)

    def _in_steps(self, source: Value, grid: _Grid) -> Value:
        steps = self._apply("Div", source, grid.scale)
        return self._apply("Add", steps, grid.zero_point) if grid.zero_point.any() else steps

    def _on_grid(self, whole: Value, grid: _Grid) -> Value:
        """What whole numbers stand for, once they are clamped. A quantizer after them tells lowering the grid."""
        is_constant = constant_of(whole) is not None
        has_quantizer = not is_constant and grid.code_type(_CODE_TYPES)
        codes = whole if has_quantizer else self._apply("Clip", whole, grid.low, grid.high)
        if (values := constant_of(codes)) is not None and self._keeps_codes:
            types = _CODE_TYPES if grid.zero_point.any() else (*_CODE_TYPES, np.int32)
            if kind := grid.code_type(types):
                limits = np.iinfo(kind)  # The greatest int32 is no float32.
                stored = values.astype(np.float64).clip(limits.min, limits.max).astype(kind)
                return self._convert("DequantizeLinear", self._constant(stored, "codes"), grid, kind)
        centred = self._apply("Sub", codes, grid.zero_point) if grid.zero_point.any() else codes
        result = self._apply("Mul", centred, grid.scale)
        return self._through_quantizer(result, grid) if has_quantizer else result

    def _through_quantizer(self, source: Value, grid: _Grid) -> Value:
        kind = grid.code_type(_CODE_TYPES)
        is_narrow = (grid.low, grid.high) != (np.iinfo(kind).min, np.iinfo(kind).max)
        clips_codes = is_narrow and np.iinfo(kind).bits == 8  # onnxruntime cannot clip 16-bit integers.
        if is_narrow and not clips_codes:
            low, high = ((limit - grid.zero_point) * grid.scale for limit in (grid.low, grid.high))
            if grid.axes:
                source = self._apply("Min", self._apply("Max", source, low), high)
            else:
                source = self._apply("Clip", source, low, high)
        codes = self._convert("QuantizeLinear", source, grid, kind)
        if clips_codes:
            limits = [self._constant(kind(limit), "limit") for limit in (grid.low, grid.high)]
            codes = self._scope.add("Clip", [codes, *limits], f"{self._node.name}_clip")
        return self._convert("DequantizeLinear", codes, grid, kind)

    def _convert(self, op: str, source: Value, grid: _Grid, kind: Any) -> Value:
        scale, zero_point = (np.squeeze(each) for each in np.broadcast_arrays(grid.scale, grid.zero_point))
        inputs = [source, self._constant(scale, "scale"), self._constant(zero_point.astype(kind), "zero_point")]
        rank = len(source.shape or ())
        attributes: dict[str, Any] = {"axis": grid.axes[0] + rank} if grid.axes else {}
        return self._scope.add(op, inputs, f"{self._node.name}_{op}", **attributes)

    def _apply(self, op: str, *operands: Value | Array | float) -> Value:
        """A constant, if all operands are."""
        inputs = [
            self._constant(np.asarray(each, np.float32), "constant")
            if isinstance(each, np.ndarray | np.generic | int | float)
            else each
            for each in operands
        ]
        result = self._scope.add(op, inputs, f"{self._node.name}_{op}")
        arrays = [constant_of(value) for value in inputs]
        if any(array is None for array in arrays):
            return result
        return self._constant(evaluate_node(result.inputs[0], arrays)[0], "rounded")

    def _constant(self, values: Any, role: str) -> Value:
        return self._scope.constant(values, f"{self._node.name}_{role}")


def _parameters(node: Node) -> list[Array]:
    if len(node.inputs) not in _INPUT_COUNTS[node.op]:
        raise QonnxError(
            f"{describe(node)} has {len(node.inputs)} inputs, which QONNX does not define. Export it again."
        )
    parameters = []
    for value in node.inputs[1:]:
        array = constant_of(value)
        if array is None:
            raise QonnxError(
                f'{describe(node)}: "{value.name}" is computed from the data. Export the model after eval(), and with'
                " static quantizers."
            )
        is_uniform = array.size and (array == array.flat[0]).all()
        parameters.append(np.asarray(array.flat[0] if is_uniform else array, np.float32))
    if not (parameters[0] > 0).all():
        raise QonnxError(f"{describe(node)}: its scale is not a positive number. Quantize the model again.")
    if not all(np.isfinite(array).all() for array in parameters):
        raise QonnxError(f"{describe(node)}: its zero point or bit width is not finite. Quantize the model again.")
    shapes = [array.shape for array in parameters]
    source = node.inputs[0]
    try:
        whole = np.broadcast_shapes(*shapes, shape_of(source) if has_shape(source) else ())
    except ValueError:
        whole = None
    if whole is None or (has_shape(source) and whole != shape_of(source)):
        raise QonnxError(
            f"{describe(node)}: the shapes of its scale and zero point do not fit its input. Export it again."
        )
    return parameters


def _bits(node: Node, given: Array) -> int:
    if given.ndim or given % 1 or not 1 <= given <= 64:
        raise QonnxError(f"{describe(node)}: its bit width is not one whole number from 1 to 64. Export it with one.")
    return int(given)


def _rounding(node: Node, default: str) -> str:
    mode = str(node.attrs.get("rounding_mode", default)).upper()
    mode = _SYNONYMS.get(mode, mode)
    known = [name for name in _ROUNDINGS if name != "BIPOLAR"]
    if mode not in known:
        raise QonnxError(f'{describe(node)} has the rounding mode "{mode}". Export it with one of {some_of(known, 7)}.')
    return mode
