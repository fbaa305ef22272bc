"""What exporters do to the indices of an embedding: casts, and wrapping negative ones round, which Gather does too."""

import numpy as np
import onnx

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, producer, shape_of
from qonnx_tools.ops.elementwise import evaluate_elementwise, is_elementwise
from qonnx_tools.ops.embedding import is_embedding
from qonnx_tools.ops.operator import activations, is_float
from qonnx_tools.passes.rules.axes import MAX_DISTANCE


def plain_indices(model: Model, node: Node) -> str | None:
    if not is_embedding(node):
        return None
    table, indices = node.inputs
    rows = shape_of(table)[0]
    source = indices
    for _ in range(MAX_DISTANCE):
        if not (maker := producer(source)) or not is_elementwise(maker) or not activations(maker):
            break
        source = activations(maker)[0]
    if source is indices or shape_of(source) != shape_of(indices):
        return None
    needs_cast = np.dtype(source.dtype).name not in ("int32", "int64")
    if needs_cast and (cast := producer(indices)) and cast.op == "Cast" and cast.inputs[0] is source:
        return None
    valid = np.arange(-rows, rows).astype(source.dtype)
    probes = np.concatenate([valid, valid[1:] - 0.25]) if is_float(source) else valid
    found = _follow(indices, {source.name: probes})
    if found is None or ((found - probes.astype(np.int64)) % rows).any():
        return None
    if needs_cast:
        source = model.add("Cast", [source], f"{node.name}_indices", to=onnx.TensorProto.INT32)
    model.rewire(node, [table, source])
    return "reads its indices as they are given"


def _follow(value: Value, known: dict[str, Array], depth: int = MAX_DISTANCE) -> Array | None:
    """The value, if it is an element-wise function of those that are known."""
    if value.name not in known:
        node = producer(value)
        if not (depth and node and is_elementwise(node)):
            return None
        if any(_follow(given, known, depth - 1) is None for given in activations(node)):
            return None
        known[value.name] = evaluate_elementwise(node, [known.get(given.name) for given in node.inputs])
    return known[value.name]
