"""Tidying what an exporter wrote."""

import re
from collections.abc import Iterator, Sequence

import onnx

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends.repairs import repaired
from qonnx_tools.frontends.rewriter import CannotRepairError
from qonnx_tools.graph.names import Names
from qonnx_tools.graph.nodes import ORIGIN_KEY
from qonnx_tools.graph.reader import all_graphs, bodies_of

TFLITE_DOMAIN = "tflite"
"""That of the operators of a TFLite file that have no translation. They are refused later, unless they are cut off."""
_PLUMBING = re.compile(
    "Cast|Concat|DequantizeLinear|Expand|Gather|Identity|QuantizeLinear|Reshape|Shape|Slice|Squeeze|Transpose|Unsqueeze"
)
"""tf2onnx merges equal nodes of these kinds, and keeps the name of any one of them."""


def tidy(proto: onnx.ModelProto, inputs: Sequence[str], outputs: Sequence[str], place: str) -> None:
    """Name the inputs and outputs as the user knows them, and make the rest the same in every run.

    tf2onnx walks sets, so its order of nodes and its names for them vary. PyTorch's notes hold local paths.
    """
    _repair(proto, place)
    _refuse_unconverted(proto, place)
    names = Names()
    ends = zip((*proto.graph.input, *proto.graph.output), (*inputs, *outputs), strict=True)
    wanted = {value.name: name for value, name in ends}
    renamed = {old: names.fresh(new) for old, new in wanted.items()}
    _tidy_graph(proto.graph, renamed, names, "model")
    _name_dynamic_sizes(proto.graph)
    used = {node.domain for node in _nodes(proto.graph)}
    imports = sorted((each for each in proto.opset_import if each.domain in used | {""}), key=lambda each: each.domain)
    del proto.opset_import[:]
    proto.opset_import.extend(imports)


def describe_exported(node: onnx.NodeProto) -> str:
    origins = "".join(f" in {entry.value}" for entry in node.metadata_props if entry.key == ORIGIN_KEY)
    return f'{node.op_type} "{_plain_name(node)}"{origins}'


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for body in bodies_of(node):
            yield from _nodes(body)


def _repair(proto: onnx.ModelProto, place: str) -> None:
    try:
        valid = repaired(proto, is_export=True)
    except CannotRepairError as error:
        raise QonnxError(
            f"{place}: ONNX has no form for {error}. Replace it, or compute it outside the model."
        ) from error
    if valid is not proto:
        proto.CopyFrom(valid)


def _refuse_unconverted(proto: onnx.ModelProto, place: str) -> None:
    """tf2onnx copies an operator that it does not know into the graph, and only logs that."""
    unknown = [node for node in _nodes(proto.graph) if node.domain != TFLITE_DOMAIN and not onnx.defs.has(node.op_type)]
    if unknown:
        raise QonnxError(
            f"{place}: the exporter has no ONNX form for these. Replace them, or compute them outside the model:"
            + "".join(f'\n  "{_plain_name(node)}" ({node.op_type})' for node in unknown)
        )


def _plain_name(node: onnx.NodeProto) -> str:
    """Without the exporter's counters, and without all but the first of the layers that TFLite fused."""
    return re.sub(r";.*|__\d+.*", "", node.name) or node.op_type


def _tidy_graph(graph: onnx.GraphProto, renamed: dict[str, str], names: Names, title: str) -> None:
    def rename(name: str, hint: str) -> str:
        if name and name not in renamed:
            renamed[name] = names.fresh(hint)
        return renamed.get(name, "")

    graph.name = title
    for index, value in enumerate(graph.input):
        value.name = rename(value.name, f"{title}/input{index}")
    nodes = _in_order_of_use(graph)
    for node in nodes:
        node.name = names.fresh(node.op_type if _PLUMBING.fullmatch(node.op_type) else _plain_name(node))
        node.input[:] = [rename(name, f"{node.name}/constant{index}") for index, name in enumerate(node.input)]
        node.output[:] = [rename(name, f"{node.name}:{index}") for index, name in enumerate(node.output)]
        node.attribute.sort(key=lambda attribute: attribute.name)
        for body in bodies_of(node):
            _tidy_graph(body, renamed, names, f"{node.name}/body")
    del graph.node[:]
    graph.node.extend(nodes)
    for named in (*graph.output, *graph.initializer):
        named.name = rename(named.name, f"{title}/constant")
    graph.initializer.sort(key=lambda tensor: tensor.name)
    del graph.value_info[:]
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        origins = [entry for entry in part.metadata_props if entry.key == ORIGIN_KEY]
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
        part.metadata_props.extend(origins)


def _in_order_of_use(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Depth first from the outputs, which depends on nothing but the structure."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    order: list[onnx.NodeProto] = []
    seen = set()
    stack = [(value.name, False) for value in reversed(graph.output)]
    while stack:
        name, inputs_are_placed = stack.pop()
        if inputs_are_placed:
            order.append(graph.node[producers[name]])
        elif name in producers and producers[name] not in seen:
            seen.add(producers[name])
            stack.append((name, True))
            stack.extend((needed, False) for needed in reversed(_reads(graph.node[producers[name]])))
    return order


def _reads(node: onnx.NodeProto) -> list[str]:
    """By the node and by its bodies."""
    names = list(node.input)
    for body in bodies_of(node):
        for inner in _in_order_of_use(body):
            names += _reads(inner)
    return names


def _name_dynamic_sizes(graph: onnx.GraphProto) -> None:
    """tf2onnx numbers them with a counter that runs on from one export to the next."""
    for each in all_graphs(graph):
        for value in (*each.input, *each.output):
            for axis, size in enumerate(value.type.tensor_type.shape.dim):
                if size.dim_param.startswith("unk__"):
                    size.dim_param = f"{value.name}_axis{axis}"
