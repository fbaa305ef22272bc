"""Working out shapes and types node by node, so that weights are never copied and errors name their node."""

import math
import re
from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.custom import custom_operator
from qonnx_tools.graph.folding import is_foldable
from qonnx_tools.graph.limits import MAX_ELEMENTS, MAX_MODEL_BYTES
from qonnx_tools.graph.nodes import (
    Node,
    Value,
    constant_of,
    describe,
    has_shape,
    input_at,
    is_op,
    present,
    subgraphs,
)
from qonnx_tools.graph.runtime import RUNTIME_DOMAINS, evaluate_node
from qonnx_tools.graph.schemas import (
    SCHEMA_ERRORS,
    KnownInput,
    TensorType,
    infer_by_schema,
    schema_is_unreliable,
    set_type,
    type_of,
)
from qonnx_tools.graph.trip_count import trip_count
from qonnx_tools.graph.windows import is_same_and_dilated, pads_beyond_kernel
from qonnx_tools.graph.writer import OPSET, schema_of, write_node

SMALL_TENSOR = 1024
"""Tensors up to this many elements are cheap to hash, and may be sizes or axes."""

_READ_OTHER_TYPES = ("DFT", "OneHot", "Range", "Resize", "Slice", "STFT")
"""Operators whose shapes depend on inputs that are not int64."""


class Inference:
    """One walk over a sorted graph. `known` ends up with every result that no data affects."""

    def __init__(self) -> None:
        self.known: dict[int, Array] = {}
        self._bytes_made = 0

    def value_of(self, value: Value | None) -> Array | None:
        return constant_of(value) if isinstance(value, gs.Constant) else self.known.get(id(value))

    def visit_graph(self, graph: gs.Graph) -> None:
        for node in graph.nodes:
            self.visit(node)
            self._evaluate(node)

    def visit(self, node: Node) -> None:
        for value, kind in zip(node.outputs, self._output_types(node), strict=False):
            set_type(value, kind)
            check_size(value)

    def _output_types(self, node: Node) -> list[TensorType]:
        if is_op(node, "Scan", "Loop", "If"):
            try:
                return self._control_flow(node)
            except (LookupError, ValueError) as error:
                raise QonnxError(f"{describe(node)} does not fit its body. Export the model again.") from error
        can_probe = all(has_shape(value) and value.dtype is not None for value in present(node.inputs))
        if node.domain or not schema_of(node.op) or custom_operator(node):
            can_run = custom_operator(node) or node.domain in RUNTIME_DOMAINS
            return self._probe(node) if can_run and can_probe else _declared_types(node)
        if subgraphs(node) or any(value.dtype is None for value in present(node.inputs)):
            return _declared_types(node)
        if node.op == "GroupNormalization":
            return [type_of(node.inputs[0])]
        types = self._by_schema(node)  # Even where a probe has the last word, this finds invalid nodes.
        if can_probe and not _is_misread(node) and (schema_is_unreliable(node) or self._is_sized_by_values(node)):
            return self._probe(node)
        return types

    def _control_flow(self, node: Node) -> list[TensorType]:
        if node.op == "Scan":
            return self._scan(node)
        if node.op == "Loop":
            return self._loop(node)
        return self._branches(node)

    def _is_sized_by_values(self, node: Node) -> bool:
        """onnx does not read the condition of a Compress, and rounds the fractional scales of a Resize its own way."""
        if is_op(node, "MaxUnpool"):  # Nor does it read this one's output_shape.
            return self.value_of(input_at(node, 2)) is not None
        if not is_op(node, "Compress", "Resize") or any(self.value_of(x) is None for x in present(node.inputs[1:])):
            return False
        scales = self.value_of(input_at(node, 2))
        return node.op == "Compress" or (scales is not None and bool((scales % 1).any()))

    def _by_schema(self, node: Node) -> list[TensorType]:
        inputs = [f"x{index}" if value.name else "" for index, value in enumerate(node.inputs)]
        outputs = [f"y{index}" if value.name else "" for index, value in enumerate(node.outputs)]
        known = tuple(
            KnownInput(name, type_of(value), self._bytes_of(node, value))
            for name, value in zip(inputs, node.inputs, strict=True)
            if name
        )
        try:
            return infer_by_schema(write_node(node, inputs, outputs).SerializeToString(), known)
        except SCHEMA_ERRORS as error:
            # onnxruntime is more lenient, and a node that is folded away need not please onnx.
            if node.op == "Range" and all(self.value_of(value) is not None for value in node.inputs):
                return self._probe(node)
            if node.op == "STFT" and has_shape(node.inputs[0]) and len(node.inputs[0].shape) == 2:
                return self._probe(node)
            shapes = ", ".join(str(list(value.shape or [])) for value in present(node.inputs))
            message = str(error).strip() or "an attribute has the wrong type"
            cause = re.sub(r"^\[\w+Error\] ", "", message.splitlines()[0]).rstrip(".")
            if "unsupported type" in cause:
                way_out = f"Cast its inputs to a type that it takes in opset {OPSET}."
            else:
                way_out = "Give the model's inputs the sizes that it was exported for, or export it again."
            fault = f"{describe(node)} is not valid for inputs of shape {shapes}: {cause}."
            raise QonnxError(f"{fault} {way_out}") from error

    def _bytes_of(self, node: Node, value: Value) -> bytes | None:
        """The content of an input that may decide the shape of the node's results."""
        array = self.value_of(value)
        if array is None or array.size > SMALL_TENSOR or not (array.dtype == np.int64 or node.op in _READ_OTHER_TYPES):
            return None
        return array.tobytes()

    def _probe(self, node: Node) -> list[TensorType]:
        """Runs the node on stand-in inputs. A sequence or a map has no type of ours."""
        arguments = [self.value_of(value) for value in node.inputs]
        for index, value in enumerate(node.inputs):
            if value.name and arguments[index] is None:
                arguments[index] = np.ones(value.shape, value.dtype)
        results = evaluate_node(node, arguments)
        return [TensorType(y.dtype, y.shape) if isinstance(y, np.ndarray) else TensorType() for y in results]

    def _evaluate(self, node: Node) -> None:
        """Constant folding: adds the node's results to `known`, if no data affects them."""
        for value in node.outputs:
            self.known.pop(id(value), None)
        if is_op(node, "Shape", "Size") and has_shape(node.inputs[0]):
            sizes = np.array(node.inputs[0].shape, np.int64)[node.attrs.get("start", 0) : node.attrs.get("end")]
            self.known[id(node.outputs[0])] = sizes if node.op == "Shape" else np.array(sizes.prod())
            return
        if any(self.value_of(value) is None for value in present(node.inputs)) or node.op == "QuantizeLinear":
            return
        if is_foldable(node) and not _is_misread(node):
            arguments = [self.value_of(value) for value in node.inputs]
            results = [np.asarray(arguments[0])] if node.op == "Identity" else evaluate_node(node, arguments)
            self.known.update(zip(map(id, node.outputs), results, strict=True))
            self._bytes_made += sum(array.nbytes for array in results)
            if self._bytes_made > MAX_MODEL_BYTES:
                raise QonnxError(
                    f"{describe(node)}: the model's constants outgrow the limit of {MAX_MODEL_BYTES // 2**20:,} MiB."
                )

    def _visit_body(self, node: Node, body: gs.Graph, inputs: Sequence[TensorType]) -> list[TensorType]:
        if len(inputs) != len(body.inputs):
            raise QonnxError(f"{describe(node)} gives {len(inputs)} inputs to a body that takes {len(body.inputs)}.")
        for value, kind in zip(body.inputs, inputs, strict=True):
            set_type(value, kind)
        self.visit_graph(body)
        return [type_of(value) for value in body.outputs]

    def _scan(self, node: Node) -> list[TensorType]:
        states = len(node.inputs) - node.attrs["num_scan_inputs"]
        inputs = [type_of(value) for value in node.inputs]
        steps = None
        input_axes = node.attrs.get("scan_input_axes") or [0] * (len(inputs) - states)
        for index, axis in enumerate(input_axes, start=states):
            shape = inputs[index].shape
            if shape is not None:
                sizes = list(shape)
                steps = sizes.pop(axis)
                inputs[index] = TensorType(inputs[index].dtype, tuple(sizes))
        results = self._visit_body(node, node.attrs["body"], inputs)
        output_axes = node.attrs.get("scan_output_axes") or [0] * (len(results) - states)
        sequences = [_stacked(kind, steps, axis) for kind, axis in zip(results[states:], output_axes, strict=True)]
        return inputs[:states] + sequences

    def _loop(self, node: Node) -> list[TensorType]:
        body = node.attrs["body"]
        carried = [type_of(value) for value in node.inputs[2:]]
        counter = TensorType(np.dtype(np.int64), type_of(body.inputs[0]).shape or ())
        given = input_at(node, 1)
        condition = type_of(given) if given else TensorType(np.dtype(bool), ())
        # A carried value whose shape changes has none, and neither has what is made from it.
        while True:
            results = self._visit_body(node, body, [counter, condition, *carried])[1:]
            stable = [old if old == new else TensorType(old.dtype) for old, new in zip(carried, results, strict=False)]
            if stable == carried:
                break
            carried = stable
        collected = results[len(carried) :]
        if not collected:
            return carried
        iterations = trip_count(node, self.value_of)
        return carried + [_stacked(kind, iterations, axis=0) for kind in collected]

    def _branches(self, node: Node) -> list[TensorType]:
        condition = self.value_of(node.inputs[0])
        if condition is not None:
            # The branch that is never taken need not be valid for these shapes.
            taken = node.attrs["then_branch" if condition.item() else "else_branch"]
            return self._visit_body(node, taken, [])
        first = self._visit_body(node, node.attrs["then_branch"], [])
        second = self._visit_body(node, node.attrs["else_branch"], [])
        return [one if one == other else TensorType(one.dtype) for one, other in zip(first, second, strict=True)]


def check_size(value: Value) -> None:
    if has_shape(value) and math.prod(value.shape) > MAX_ELEMENTS:
        raise QonnxError(
            f'"{value.name}" has the shape {list(value.shape)}: a tensor may hold at most {MAX_ELEMENTS:,} elements.'
        )


def _is_misread(node: Node) -> bool:
    """By onnxruntime, until loading has written the node in another form."""
    return is_same_and_dilated(node) or pads_beyond_kernel(node)


def _declared_types(node: Node) -> list[TensorType]:
    return [type_of(value) for value in node.outputs]


def _stacked(kind: TensorType, steps: int | None, axis: int) -> TensorType:
    if kind.shape is None:
        return kind
    axis %= len(kind.shape) + 1
    return TensorType(kind.dtype, (*kind.shape[:axis], steps, *kind.shape[axis:]))
