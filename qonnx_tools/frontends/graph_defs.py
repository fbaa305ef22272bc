"""Walking a TensorFlow GraphDef, and keeping what runs of it from touching anything but tensors."""

import re
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array

_HARMLESS_STATEFUL = re.compile(
    r"Assert|CheckNumerics(V2)?|Empty|DeviceIndex|GuaranteeConst|DisableCopyOnRead|If|Case|While|StatefulPartitionedCall"
    r"|VarHandleOp|VarIsInitializedOp|Variable(V2|Shape)?|(Read|Assign|AssignAdd|AssignSub)VariableOp"
    r"|Resource(Gather|Scatter|StridedSlice)\w*|TensorArray\w*|Stack\w*V2|(Mutable(Dense)?)?HashTable\w*|LookupTable\w+"
    r"|Random(Uniform|StandardNormal|Shuffle)\w*|TruncatedNormal|Multinomial|RngReadAndSkip|CudnnRNN(V\d)?"
)
"""TensorFlow marks as stateful all that has an effect. These affect only the graph's own memory."""
_HARMFUL_STATELESS = re.compile(
    r".*(File(?!name)|PyFunc|Dataset|Debug|Reader|Remap|Xla|DecodeProto).*|Abort|ImmutableConst"
)
"""These read files or run code, though they have no such mark."""


@dataclass
class StoredGraph:
    graph: Any
    inputs: dict[str, str]
    outputs: dict[Any, str]
    """Tensors, by the names that the user knows."""
    variables: dict[str, Array] = field(default_factory=dict)
    """By node."""

    def function(self) -> Any:
        """As a concrete function, with variables of its own."""
        import tensorflow as tf

        nodes = {node.name: node for node in self.graph.node}
        held = {
            name: tf.Variable(values, name=re.sub(r"[^\w/.-]", "_", nodes[name].attr["shared_name"].s.decode() or name))
            for name, values in self.variables.items()
        }

        def call(*tensors: Any) -> Any:
            given = dict(zip(self.inputs.values(), tensors, strict=True))
            for name, variable in held.items():
                tf.compat.v1.get_default_graph().watch_variable(variable)
                given[name] = tf.compat.v1.get_default_graph().capture(variable.handle)
            return tf.import_graph_def(self.graph, given, list(self.outputs.values()), name="")

        attributes = [nodes[node_name(tensor)].attr for tensor in self.inputs.values()]
        signature = [tf.TensorSpec(tf.TensorShape(each["shape"].shape), each["dtype"].type) for each in attributes]
        function = tf.compat.v1.wrap_function(call, signature)
        function.held_variables = held  # The function refers to them only weakly.
        return function


def ends_of(function: Any) -> tuple[list[str], list[str]]:
    """The tensors that a concrete function takes and gives. Its last inputs are what it has captured."""
    count = len(function.inputs) - len(function.captured_inputs)
    return [tensor.name for tensor in function.inputs[:count]], [tensor.name for tensor in function.outputs]


def node_name(tensor: str) -> str:
    """Of "name", "name:1" or the control input "^name"."""
    return tensor.removeprefix("^").partition(":")[0]


def all_nodes(graph: Any) -> Iterator[Any]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def in_running_order(graph: Any, results: Iterable[str]) -> list[Any]:
    """The nodes that the results need. Only the loops of TensorFlow 1 have a node before one of its inputs."""
    nodes = {node.name: node for node in graph.node}
    order = []
    seen = set()
    stack = [(node_name(tensor), False) for tensor in results]
    while stack:
        name, inputs_are_placed = stack.pop()
        if inputs_are_placed:
            order.append(nodes[name])
        elif name not in seen:
            seen.add(name)
            stack.append((name, True))
            stack.extend((node_name(tensor), False) for tensor in nodes[name].input)
    return order


def pruned(graph: Any, results: Iterable[str]) -> Any:
    """A copy with only the nodes and functions that the results need, free of the devices it was trained on."""
    needed = {node.name for node in in_running_order(graph, results)}
    kept = type(graph)(node=[node for node in graph.node if node.name in needed], versions=graph.versions)
    functions = {function.signature.name: function for function in graph.library.function}
    pending = list(kept.node)
    while pending:
        node = pending.pop()
        node.device = ""
        # tf2onnx cannot see into a function that XLA is to compile.
        for key in ("_class", "_XlaMustCompile", "_noinline", "_gradient_op_type"):
            node.attr.pop(key, None)
        if _called(node):  # Freezing does not update the shapes of the variables that a loop hands on.
            node.attr.pop("_output_shapes", None)
        for name in (node.op, *(each.name for each in _called(node))):
            if name in functions:
                function = kept.library.function.add()
                function.CopyFrom(functions.pop(name))
                for key in ("_XlaMustCompile", "_noinline", "api_implements", "api_preferred_device"):
                    function.attr.pop(key, None)
                pending += function.node_def
    return kept


def _called(node: Any) -> list[Any]:
    return [each for value in node.attr.values() for each in (value.func, *value.list.func) if each.name]


def rename_functions(graph: Any) -> None:
    """A process has one table of functions, in which other models have used the same names. No output shows these."""
    suffix = uuid.uuid4().hex
    names = {function.signature.name: f"{function.signature.name}_{suffix}" for function in graph.library.function}
    for node in all_nodes(graph):
        node.op = names.get(node.op, node.op)
        for each in _called(node):
            each.name = names.get(each.name, each.name)
    for function in graph.library.function:
        function.signature.name = names[function.signature.name]


def require_harmless(graph: Any, place: str, also: Iterable[str] = ()) -> None:
    """Before TensorFlow gets the graph: even its optimizer runs nodes."""
    from tensorflow.python.framework import op_def_registry

    functions = {function.signature.name for function in graph.library.function}
    for node in all_nodes(graph):
        definition = op_def_registry.get(node.op)
        if node.op in also or (definition is None and node.op in functions):
            continue
        if definition is None:
            raise QonnxError(
                f'{place}: "{node.name}" is a {node.op}, which this TensorFlow does not have. Save the model with'
                " standard operators in its place, or without it."
            )
        if _HARMFUL_STATELESS.fullmatch(node.op) or (
            definition.is_stateful and not _HARMLESS_STATEFUL.fullmatch(node.op)
        ):
            raise QonnxError(
                f'{place}: loading could run code from the file or touch other files, in "{node.name}" ({node.op}).'
                " No microcontroller can do that: save the model without it."
            )


def become(node: Any, op: str, inputs: list[str], dtype: int | None = None) -> None:
    """The node keeps its name, and so its readers."""
    node.op = op
    node.input[:] = inputs
    node.attr.clear()
    if dtype:
        node.attr["T"].type = dtype


def placeholder(node: Any, dtype: int, shape: Iterable[int]) -> None:
    """Makes the node an input."""
    become(node, "Placeholder", [])
    node.attr["dtype"].type = dtype
    node.attr["shape"].shape.SetInParent()
    for size in shape:
        node.attr["shape"].shape.dim.add(size=size)


def constant(node: Any, values: Any) -> None:
    """Makes the node a constant."""
    import tensorflow as tf

    become(node, "Const", [])
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(values))
    node.attr["dtype"].type = node.attr["value"].tensor.dtype
