"""Edits of a graph, and the repairs that follow them."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import ArrayLike

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.names import Names
from qonnx_tools.graph.nodes import (
    GraphNode,
    Node,
    Value,
    constant_of,
    dependencies,
    describe,
    has_shape,
    position_of,
    present,
    producer,
    producers,
    readers,
    shape_of,
    subgraphs,
    walk,
)
from qonnx_tools.graph.shapes import Inference

FUSED_DOMAIN = "qonnx_tools"
_QUANTIZED_OPS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "ConvInteger", "MatMulInteger")


class Editor:
    """Edits leave dead nodes, an unsorted order and values without shapes behind; `refresh` repairs all three."""

    has_open_sizes = False
    """Whether shapes are only an example, so that an edit may rely on ranks but on no size."""

    def __init__(self, graph: gs.Graph, names: Names) -> None:
        self.graph = graph
        self.names = names

    @property
    def nodes(self) -> list[Node]:
        """A snapshot, so the graph may be edited while it is walked."""
        return list(self.graph.nodes)

    @property
    def inputs(self) -> list[Value]:
        return list(self.graph.inputs)

    @property
    def outputs(self) -> list[Value]:
        return list(self.graph.outputs)

    @property
    def is_quantized(self) -> bool:
        return any(node.op in _QUANTIZED_OPS for node in walk(self.graph))

    def bodies(self, node: Node) -> list[Self]:
        """The graphs inside a node, as models that share this one's names."""
        found = []
        for graph in subgraphs(node):
            body = copy.copy(self)
            body.graph = graph
            found.append(body)
        return found

    def walk(self) -> list[tuple[Self, Node]]:
        """A snapshot of every node with the graph that it is in. The nodes of a body follow the node that holds it."""
        found = []
        for node in self.graph.nodes:
            found.append((self, node))
            for body in self.bodies(node):
                found += body.walk()
        return found

    def owns(self, node: Node) -> bool:
        """Whether the node is in this very graph, not in a body within it or in a graph around it."""
        # A node that a user made with GraphSurgeon has no owner until the next `tidy`.
        return getattr(node, "owner", self.graph) is self.graph

    def is_output(self, value: Value) -> bool:
        return any(value is output for output in self.graph.outputs)

    def is_used(self, value: Value) -> bool:
        """Whether a node reads the value, or it is an output."""
        return bool(value.outputs) or self.is_output(value)

    def only_reader(self, value: Value) -> Node | None:
        """The node that reads the value, if nothing else does and it is no output. Never across the edge of a body."""
        found = value.outputs
        if not found or any(node is not found[0] for node in found) or self.is_output(value):
            return None
        reader = found[0]
        source = producer(value)
        if not self.owns(reader) or (source is not None and not self.owns(source)):
            return None
        return reader

    def constant(self, values: ArrayLike, hint: str) -> Value:
        return gs.Constant(self.names.fresh(hint), np.array(values, order="C"))

    def integers(self, values: ArrayLike, hint: str) -> Value:
        """A constant of the type that sizes, axes and pads must have."""
        return self.constant(np.array(values, np.int64), hint)

    def variable(self, hint: str, shape: Sequence[int] | None = None, dtype: Any = None) -> Value:
        return gs.Variable(self.names.fresh(hint), dtype, None if shape is None else list(shape))

    def add_node(
        self, op: str, inputs: Sequence[Value | None], outputs: Sequence[Value], hint: str, **attributes: Any
    ) -> Node:
        given = [gs.Variable.empty() if value is None else value for value in inputs]
        node = GraphNode(op, self.names.fresh_node(hint), attributes, given, list(outputs))
        node.owner = self.graph
        self.graph.nodes.append(node)
        return node

    def add(
        self,
        op: str,
        inputs: Sequence[Value | None],
        hint: str,
        *,
        node_name: str | None = None,
        output_name: str | None = None,
        **attributes: Any,
    ) -> Value:
        """Appends a node with one output, and returns that output, which has a shape if the inputs have.

        Names are made from `hint`. `node_name` is taken as it is, for a node that replaces the one of that name.
        `output_name` gets a number if it is in use.
        """
        output = self.variable(output_name or f"{hint}_output")
        node = self.add_node(op, inputs, [output], hint, **attributes)
        node.name = node_name or node.name
        _infer_early(node)
        return output

    def add_like(self, original: Node, inputs: Sequence[Value | None], attributes: Mapping[str, Any]) -> Value:
        """Like `add`, for a node that replaces `original` and has its operator, domain and name."""
        output = self.variable(f"{original.name}_output")
        node = self.add_node(original.op, inputs, [output], original.name)
        node.name = original.name
        node.domain = original.domain
        node.attrs = dict(attributes)
        _infer_early(node)
        return output

    def add_fused(self, op: str, inputs: Sequence[Value], hint: str, **attributes: Any) -> Value:
        """Like `add`, for a node that `graph.fused` expands."""
        output = self.variable(f"{hint}_output")
        node = self.add_node(op, inputs, [output], hint, **attributes)
        node.domain = FUSED_DOMAIN
        _infer_early(node)
        return output

    def reshape(self, value: Value, shape: Sequence[int], hint: str) -> Value:
        """The value itself, if it has that shape."""
        if shape_of(value) == tuple(shape):
            return value
        sizes = self.integers(shape, f"{hint}_sizes")
        if 0 in shape:
            return self.add("Reshape", [value, sizes], hint, allowzero=1)
        return self.add("Reshape", [value, sizes], hint)

    def compute_as(self, old: Value, new: Value) -> None:
        """The node that writes `new` writes `old` instead, which so keeps its name and its readers."""
        former = old.inputs[0]
        former.outputs[position_of(old, former.outputs)] = self.variable(old.name, old.shape, old.dtype)
        redirect(readers(new), new, old)
        writer = new.inputs[0]
        writer.outputs[position_of(new, writer.outputs)] = old

    def replace(self, old: Value, new: Value) -> None:
        """Makes every reader of `old` read `new`, which must not depend on `old`. Outputs keep their names."""
        redirect(readers(old), old, new)
        if self.is_output(old):
            if source := producer(old):
                source.outputs[position_of(old, source.outputs)] = self.variable(old.name, old.shape, old.dtype)
            self.add_node("Identity", [new], [old], "Identity")

    def bypass(self, node: Node) -> None:
        """Replaces a node by its first input."""
        self.replace(node.outputs[0], node.inputs[0])

    def remove(self, node: Node, source: Value) -> bool:
        """Drops a node whose result equals `source`. False if an Identity must stay, to carry an output's name."""
        result = node.outputs[0]
        writer = producer(source)
        if not self.is_output(result):
            self.substitute(result, source)
            return True
        if writer is None or self.is_output(source) or not self.owns(writer):
            if node.op == "Identity":
                return False
            self.substitute(result, source)
            return True
        # The output must keep its name, so the node that wrote `source` writes the output instead.
        node.outputs.clear()
        self.replace(source, result)
        writer.outputs = [result if value is source else value for value in writer.outputs]
        self.prune(node)
        return True

    def substitute(self, old: Value, new: Value) -> None:
        """Like `replace`, but drops at once whatever only `old` needed, so that counts of readers stay true."""
        source = producer(old)
        self.replace(old, new)
        self.prune(source)

    def rewire(self, node: Node, inputs: Sequence[Value | None]) -> None:
        """Gives a node other inputs, and drops at once whatever only the old ones needed."""
        sources = [producer(value) for value in node.inputs]
        node.inputs = [gs.Variable.empty() if value is None else value for value in inputs]
        self.prune(*sources)

    def prune(self, *nodes: Node | None) -> None:
        """Disconnects those of the nodes that nothing reads, then their sources likewise."""
        stack = list(nodes)
        while stack:
            node = stack.pop()
            if node and self.owns(node) and not any(map(self.is_used, node.outputs)):
                stack += [producer(value) for value in node.inputs]
                node.inputs.clear()
                node.outputs.clear()

    def tidy(self) -> None:
        """Drops the nodes that no output needs, and sorts the rest topologically."""
        self.graph.has_open_sizes = self.has_open_sizes  # For code that has only a node.
        for node in self.graph.nodes:
            node.owner = self.graph
            for body in self.bodies(node):
                body.tidy()
        needed = self._needed_nodes()
        for node in self.graph.nodes:
            if id(node) not in needed:
                _stop_reading(node)
        self.graph.nodes = list(needed.values())

    def _needed_nodes(self) -> dict[int, Node]:
        """By `id`, in running order. The depth-first search has its own stack, as graphs outgrow Python's."""
        local = {id(node) for node in self.graph.nodes}
        done: dict[int, Node] = {}
        entered: set[int] = set()
        stack = [(node, False) for node in reversed(producers(self.graph.outputs))]
        while stack:
            node, leaving = stack.pop()
            if leaving:
                done[id(node)] = node
            elif id(node) in local and id(node) not in done:
                if id(node) in entered:
                    raise QonnxError(f"{describe(node)} depends on its own output. The graph must have no cycle.")
                entered.add(id(node))
                stack.append((node, True))
                stack += [(source, False) for source in reversed(producers(dependencies(node)))]
        return done

    def refresh(self) -> None:
        """Tidies the graph, works out every shape and type anew, and computes whatever no data affects."""
        self.tidy()
        inference = Inference()
        inference.visit_graph(self.graph)
        if inference.known:
            self._make_constant(inference.known)
            self.tidy()

    def _make_constant(self, known: Mapping[int, Array]) -> None:
        for node in self.nodes:
            for body in self.bodies(node):
                body._make_constant(known)
            # Such an Identity gives a constant output its name. Replacing it would only make another.
            names_a_constant = node.op == "Identity" and constant_of(node.inputs[0]) is not None
            for value in present(node.outputs):
                if id(value) in known and (value.outputs or not names_a_constant):
                    self.replace(value, self.constant(known[id(value)], value.name))


def _stop_reading(node: Node) -> None:
    """Takes a dead node, and the nodes of its bodies, off the readers of every value."""
    node.inputs.clear()
    for body in subgraphs(node):
        for inner in walk(body):
            inner.inputs.clear()


def _infer_early(node: Node) -> None:
    # The caller may still be wiring the node up; `refresh` reports what stays wrong.
    with suppress(QonnxError):
        if not subgraphs(node) and all(map(has_shape, present(node.inputs))):
            Inference().visit(node)


def redirect(nodes: Iterable[Node], old: Value, new: Value) -> None:
    """Makes only these nodes read `new` in place of `old`, so `new` may be a function of `old`."""
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value is old:
                node.inputs[index] = new
