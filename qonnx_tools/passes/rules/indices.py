"""What exporters do to the indices of an embedding: casts, and wrapping negative ones round, which Gather does too."""

import numpy as np
import onnx

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, producer, shape_of
from qonnx_tools.ops.elementwise import evaluate_elementwise, is_elementwise
from qonnx_tools.ops.embedding import is_embedding
from qonnx_tools.ops.operator import activations, is_float
from qonnx_tools.passes.rules.axes import MAX_DISTANCE
from qonnx_tools.passes.rules.driver import for_any_size
from qonnx_tools.passes.rules.revisions import KNOWS_INTEGERS

_PROBE_FRACTION = 0.25
"""Float indices are also tried this far below each whole number, which tells rounding from the truncation of a Cast."""
_LARGEST_PROBE = 1 << 24
_LARGE_PROBES = 1024


@for_any_size
def plain_indices(model: Model, node: Node, revision: int) -> str | None:
    """Skips the element-wise nodes before an embedding, if every valid index picks the same row without them."""
    if not is_embedding(node):
        return None
    table, indices = node.inputs
    rows = shape_of(table)[0]
    source = _start_of_chain(indices)
    if source is indices or shape_of(source) != shape_of(indices):
        return None
    needs_cast = np.dtype(source.dtype).name not in ("int32", "int64")
    last = producer(indices)
    is_one_cast = last is not None and last.op == "Cast" and last.inputs[0] is source
    if needs_cast and is_one_cast:
        return None
    probes = np.arange(-rows, rows).astype(source.dtype)
    if is_float(source):
        probes = np.concatenate([probes, probes[1:] - _PROBE_FRACTION])
    found = _follow(indices, {source.name: probes})
    if found is None or ((found - probes.astype(np.int64)) % rows).any():
        return None
    if revision >= KNOWS_INTEGERS and _takes_larger_indices(source, indices, rows):
        return None
    if needs_cast:
        source = model.add("Cast", [source], f"{node.name}_indices", to=onnx.TensorProto.INT32)
    model.rewire(node, [table, source])
    return "reads its indices as they are given"


def _takes_larger_indices(source: Value, indices: Value, rows: int) -> bool:
    """Whether the nodes bring some numbers beyond the table into it, as the Mod of a hash does."""
    far = np.geomspace(rows, max(rows, _LARGEST_PROBE), _LARGE_PROBES)
    larger = np.append(np.arange(rows, 2 * rows + 1), np.ceil(far).astype(np.int64))
    probes = larger[larger.astype(source.dtype) == larger].astype(source.dtype)
    found = _follow(indices, {source.name: probes}) if probes.size else None
    return found is not None and bool(((found >= -rows) & (found < rows)).any())


def _start_of_chain(value: Value) -> Value:
    """What the element-wise nodes before a value start from."""
    for _ in range(MAX_DISTANCE):
        maker = producer(value)
        if maker is None or not is_elementwise(maker) or not activations(maker):
            break
        value = activations(maker)[0]
    return value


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
