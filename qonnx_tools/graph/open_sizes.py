"""Models whose dynamic sizes stay open while they are worked on.

Every value still has a fixed shape, but only as an example. Whatever is computed from sizes stays a node, so the graph
holds for every size as long as no rewrite leans on the example.
"""

from collections.abc import Mapping
from typing import Self

import onnx
import onnx_graphsurgeon as gs

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.batch import MixesAxis
from qonnx_tools.graph.export import write_for_users
from qonnx_tools.graph.interface import Interface
from qonnx_tools.graph.model import Model
from qonnx_tools.graph.names import Names
from qonnx_tools.graph.nodes import Node, Value, constant_of, is_op, present, producer, shape_of, subgraphs, walk
from qonnx_tools.graph.older_forms import older_form
from qonnx_tools.graph.reader import all_graphs, bodies_of

Shapes = dict[str, tuple[int, ...]]
"""One for each input."""


class OpenModel(Model):
    def __init__(self, graph: gs.Graph, names: Names, interface: Interface) -> None:
        super().__init__(graph, names, interface)
        self.open_axes: dict[str, set[int]] = {}
        """Those of each input and output."""
        self.other_shapes: list[Shapes] = []
        """Shapes other than the example that the model is known to take."""
        self.size_dependent: frozenset[str] = frozenset()
        """The float values whose range changes with the sizes, which calibration at one size cannot tell."""
        self.has_open_sizes = True

    def copy(self) -> Self:
        twin = super().copy()
        twin.open_axes = self.open_axes
        twin.other_shapes = self.other_shapes
        twin.size_dependent = self.size_dependent
        twin.has_open_sizes = self.has_open_sizes
        twin.tidy()
        return twin

    def at(self, shapes: Shapes) -> Self:
        """A copy for these shapes alone. Raises if the graph is not valid for them."""
        twin = self.copy()
        for value in twin.inputs:
            value.shape = list(shapes.get(value.name, value.shape))
        twin.has_open_sizes = False
        twin.size_dependent = frozenset()
        twin.refresh()
        return twin

    def _make_constant(self, known: Mapping[int, Array]) -> None:
        if self.has_open_sizes:
            from_sizes = {id(value) for value in computed_from_sizes(self)}
            known = {key: array for key, array in known.items() if key not in from_sizes}
        super()._make_constant(known)

    def export(self, mixes_axis: MixesAxis | None = None, opset: int | None = None) -> onnx.ModelProto:
        if not self.has_open_sizes:
            return super().export(mixes_axis, opset)
        model = self.for_any_size()
        for scope, node in model.walk():
            _suit_runtimes(scope, node)
        proto = write_for_users(model, opset)
        # A branch may give another rank at other sizes, so inner values state only their type.
        for graph in all_graphs(proto.graph):
            results = [value for node in graph.node for body in bodies_of(node) for value in body.output]
            for value in (*graph.value_info, *results):
                if value.type.HasField("tensor_type"):
                    value.type.tensor_type.ClearField("shape")
        return proto

    def for_any_size(self) -> Self:
        """A copy without the example, which is only fit to be written."""
        twin = self._expanded()
        twin.refresh()
        edges = [(value, twin._declared_shape(value)) for value in (*twin.inputs, *twin.outputs)]
        for node in walk(twin.graph):
            for value in (*present(node.outputs), *(value for body in subgraphs(node) for value in body.inputs)):
                if value.shape is not None:
                    value.shape = [None] * len(value.shape)
        for value, shape in edges:
            value.shape = shape
        return twin

    def _declared_shape(self, value: Value) -> list[int | str | None] | None:
        """Open axes have the names that they came with. Of a port that a pass added, only the rank is known."""
        if value.shape is None:
            return None
        open_axes = self.open_axes.get(value.name, range(len(value.shape)))
        names = {axis: size for axis, size in enumerate(self.interface.shape(value.name)) if isinstance(size, str)}
        return [names.get(axis) if axis in open_axes else size for axis, size in enumerate(value.shape)]


def _suit_runtimes(scope: Model, node: Node) -> None:
    if is_op(node, "Shape", "Size"):  # Nothing need be dequantized only to be measured.
        if (source := producer(node.inputs[0])) and is_op(source, "DequantizeLinear"):
            node.inputs[0] = source.inputs[0]
    elif is_op(node, "Resize") and (form := older_form(node)):  # onnxruntime fails on `axes` between integer layers.
        form.rewrite(scope, node)


def input_shapes(model: Model) -> Shapes:
    return {value.name: shape_of(value) for value in model.inputs}


def computed_from_sizes(model: Model) -> list[Value]:
    """The values that follow from the sizes of tensors, and not from what any tensor holds."""
    found: dict[int, Value] = {}
    from_constants = set[int]()
    for node in walk(model.graph):
        if subgraphs(node):
            continue
        results = present(node.outputs)
        read = {id(value) for value in present(node.inputs) if constant_of(value) is None} - from_constants
        if not read:
            from_constants.update(map(id, results))
        elif is_op(node, "Shape", "Size") or read <= found.keys():
            found.update((id(value), value) for value in results)
    return list(found.values())
