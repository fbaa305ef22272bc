"""What stays in float when the model is for onnxruntime. Quantizers round a float kernel would only add noise."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from qonnx_tools.calibrate.min_cut import source_side
from qonnx_tools.graph import Model, Value, has_shape, is_op, shape_of
from qonnx_tools.graph.nodes import is_recurrent
from qonnx_tools.graph.open_sizes import OpenModel, computed_from_sizes
from qonnx_tools.ops import Layer, Role, is_constant
from qonnx_tools.ops.affine import is_affine
from qonnx_tools.ops.movement import is_permutation
from qonnx_tools.ops.runtime_costs import conversion_time, integer_saving, layout_time
from qonnx_tools.ops.runtime_kernels import (
    can_give_floats,
    has_integer_kernel,
    is_cheap_in_float,
    lacks_integer_kernel,
)

FALLBACK_KEY = "qonnx_tools.float_fallback"
"""In the metadata of a model for onnxruntime, whose layers may stay in float."""
ONLY_FASTER = "only_faster"
"""Its value if layers stay in float wherever that is faster."""
FASTER_IN_FLOAT = "onnxruntime runs it faster in float"
USES_SIZES = "it computes with the dynamic sizes"

_INTEGERS = "integers"
_FLOATS = "floats"
_Edge = tuple[Layer | str, Layer | str, float]
"""What it costs if the first is in integers and the second in float."""


def leave_in_float(model: Model, layers: Sequence[Layer]) -> None:
    """Marks the layers without an integer kernel as unsupported, and the cheap ones that only lead to those."""
    if isinstance(model, OpenModel) and model.has_open_sizes:
        _leave_sizes_in_float(model, layers)
    readers: dict[str, list[Layer]] = defaultdict(list)
    for layer in reversed(layers):
        after = [reader for value in layer.outputs for reader in readers[value.name]]
        only_floats = all(reader.role is Role.UNSUPPORTED for reader in after)
        if lacks_integer_kernel(layer) or layer.is_float_only:
            _mark(layer, "onnxruntime has no integer kernel for it")
        elif is_cheap_in_float(layer) and only_floats and not any(map(model.is_output, layer.outputs)):
            _mark(layer, "only layers in float read it")
        for value in layer.inputs:
            readers[value.name].append(layer)
    if model.metadata[FALLBACK_KEY] == ONLY_FASTER:
        choice = _FastestChoice(model, layers)
        in_integers = source_side(choice.edges(), _INTEGERS, _FLOATS)
        for layer in choice.candidates:
            if layer not in in_integers:
                _mark(layer, FASTER_IN_FLOAT)


def _leave_sizes_in_float(model: OpenModel, layers: Sequence[Layer]) -> None:
    from_sizes = {value.name for value in computed_from_sizes(model)}
    for layer in layers:
        names = {value.name for node in layer.nodes for value in (*node.inputs, *node.outputs)}
        if is_recurrent(layer.head) or is_op(layer.head, "Loop"):
            _mark(layer, "it has no integer form for dynamic sizes")
        elif names & from_sizes:
            _mark(layer, USES_SIZES)
        elif names & model.size_dependent:
            _mark(layer, "its range changes with the dynamic sizes")


def _mark(layer: Layer, reason: str) -> None:
    layer.role = Role.UNSUPPORTED
    layer.reason = reason


class _FastestChoice:
    """The model's time as a graph, whose least cut parts the layers in integers from those in float.

    Layers cannot be judged one by one: a slow one may be worth its place between fast ones, which saves two
    conversions, and a fast one may not pay for its own.
    """

    def __init__(self, model: Model, layers: Sequence[Layer]) -> None:
        self._model = model
        self._layers = layers
        self._makers = {value.name: layer for layer in layers for value in layer.outputs}
        self.candidates = [layer for layer in layers if layer.role not in (Role.PRELUDE, Role.UNSUPPORTED)]
        self._sides: dict[Layer | None, Layer] = {layer: layer for layer in self.candidates if _may_be_integer(layer)}
        self._channels_last = self._find_channels_last()

    def edges(self) -> Iterator[_Edge]:
        for layer in self._sides.values():
            saving = integer_saving(layer)
            yield (_INTEGERS, layer, saving) if saving > 0 else (layer, _FLOATS, -saving)
            yield from self._ties(layer)
        for layer in self._layers:
            for value in layer.inputs:
                yield from self._conversions(value, layer)
            if _needs_positive_input(layer):
                yield from self._unrounded(layer.inputs[-1])
        for value in self._model.outputs:
            yield from self._conversions(value, None)

    def _side(self, layer: Layer | None) -> Layer | str:
        return self._sides.get(layer, _FLOATS)

    def _conversions(self, value: Value, reader: Layer | None) -> Iterator[_Edge]:
        maker = self._makers.get(value.name)
        if maker not in self._sides and reader not in self._sides:
            return
        time = conversion_time(value)
        if value.name in self._channels_last or (reader is not None and is_op(reader.head, "Conv")):
            time += layout_time(value)
        yield self._side(reader), self._side(maker), time
        if maker is not None and not can_give_floats(maker):
            yield self._side(maker), self._side(reader), time

    def _ties(self, layer: Layer) -> Iterator[_Edge]:
        """The choices that are not free."""
        maker = self._makers.get(layer.inputs[0].name)
        if is_op(layer.head, "AveragePool", "MaxPool"):
            # With their channels first, the integer pools take a hundred times as long.
            follows_convolution = layer.inputs[0].name in self._channels_last
            yield layer, self._side(maker) if follows_convolution else _FLOATS, math.inf
        if layer.only_moves and maker in self._sides:
            # So the tensors that are calibrated are among those that any other target needs.
            yield layer, self._side(maker), math.inf
            yield self._side(maker), layer, math.inf

    def _unrounded(self, value: Value) -> Iterator[_Edge]:
        """Keeps in float the layer that makes a value, and those before it as long as they only move or scale it."""
        while maker := self._makers.get(value.name):
            yield self._side(maker), _FLOATS, math.inf
            only_scales = all(is_affine(node) or is_permutation(node) for node in maker.nodes)
            if not (only_scales or maker.only_moves):
                return
            value = maker.inputs[0]

    def _find_channels_last(self) -> set[str]:
        """The tensors that have their channels last if the convolutions before them are in integers."""
        found: set[str] = set()
        for layer in self._sides.values():
            passes_on = not is_op(layer.head, "Gemm", "MatMul", "Reshape", "Transpose") and has_integer_kernel(layer)
            if is_op(layer.head, "Conv") or (passes_on and any(value.name in found for value in layer.inputs)):
                found.update(value.name for value in layer.outputs if len(shape_of(value)) > 2)
        return found


def _may_be_integer(layer: Layer) -> bool:
    has_sizes = all(map(has_shape, (*layer.inputs, *layer.outputs)))
    return has_sizes and (has_integer_kernel(layer) or layer.only_moves)


def _needs_positive_input(layer: Layer) -> bool:
    """Whether it would give an infinity or a NaN in float, if rounding took its last input to zero or below."""
    divides = any(is_op(node, "Div") and not is_constant(node.inputs[1]) for node in layer.nodes)
    return bool(layer.inputs) and (divides or any(is_op(node, "Log", "Reciprocal", "Sqrt") for node in layer.nodes))
