"""Copying a graph. Every name stays, and constants share their arrays."""

import onnx_graphsurgeon as gs

from qonnx_tools.graph.nodes import GraphNode, Value


def copy_graph(graph: gs.Graph, twins: dict[int, Value] | None = None) -> gs.Graph:
    """`twins` is filled with the copy of each value, by the `id` of the original."""
    known = {} if twins is None else twins

    def twin(value: Value) -> Value:
        if id(value) not in known:
            known[id(value)] = _copy_value(value)
        return known[id(value)]

    copied = gs.Graph(
        inputs=map(twin, graph.inputs), outputs=map(twin, graph.outputs), name=graph.name, doc_string=graph.doc_string
    )
    for node in graph.nodes:
        attributes = {
            key: copy_graph(item, known) if isinstance(item, gs.Graph) else item for key, item in node.attrs.items()
        }
        inputs = list(map(twin, node.inputs))
        outputs = list(map(twin, node.outputs))
        new = GraphNode(node.op, node.name, attributes, inputs, outputs, domain=node.domain)
        copied.nodes.append(new)
        new.owner = copied
        new.notes = getattr(node, "notes", None)
    return copied


def _copy_value(value: Value) -> Value:
    if isinstance(value, gs.Constant):
        return gs.Constant(value.name, value.values)
    return gs.Variable(value.name, value.dtype, None if value.shape is None else list(value.shape))
