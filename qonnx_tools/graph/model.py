"""An editable model in which every value has a fixed shape."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Self

import onnx
import onnx_graphsurgeon as gs

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import dilations, opsets, precision, quirks
from qonnx_tools.graph.batch import MixesAxis
from qonnx_tools.graph.checks import check_constants, check_structure
from qonnx_tools.graph.copying import copy_graph
from qonnx_tools.graph.dependence import unused_inputs
from qonnx_tools.graph.dialects import write_as_standard
from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.empty import empty_inputs, remove_empty_values
from qonnx_tools.graph.export import export_model
from qonnx_tools.graph.float_steps import FLOAT_STEPS_KEY
from qonnx_tools.graph.functions import inline_functions
from qonnx_tools.graph.fused import expansion_of
from qonnx_tools.graph.interface import Interface, cut, fix_inputs
from qonnx_tools.graph.names import Names
from qonnx_tools.graph.nodes import has_open_sizes, has_shape, is_op, walk
from qonnx_tools.graph.postprocessing import attach
from qonnx_tools.graph.qoperator import standardize_quantizers, write_as_qdq
from qonnx_tools.graph.reader import read_graph
from qonnx_tools.graph.sequences import remove_sequence
from qonnx_tools.graph.state import state_pairs


class Model(Editor):
    """A float32 or QDQ graph at opset 21, with unique names, constants as initializers, and a batch of one."""

    def __init__(self, graph: gs.Graph, names: Names, interface: Interface) -> None:
        super().__init__(graph, names)
        self.interface = interface
        self.has_passed_quantizer = False
        """A model for onnxruntime may come out with no quantizer at all, and is the quantized result even so."""
        self.postprocessing: gs.Graph | None = None
        """The end of the model, while it is set aside. Its inputs are outputs or inputs of this one. Never edit it."""

    @classmethod
    def from_proto(
        cls,
        proto: onnx.ModelProto,
        shapes: Mapping[str, Sequence[int]] | None = None,
        outputs: Sequence[str] | None = None,
        unused: Collection[str] | None = None,
        is_thorough: bool = True,
    ) -> Self:
        """`shapes` fixes the dynamic sizes of inputs, and a dynamic batch becomes 1. `outputs` cuts the graph there.

        The `unused` inputs are set aside: by default, those that no output depends on. So are empty ones.
        Unless `is_thorough`, the model keeps what the digest of older statistics has, such as its empty values.
        """
        check_structure(proto)
        proto = inline_functions(proto)
        opset = opsets.opset_of(proto)
        outermost, names = read_graph(proto.graph)
        model = cls(outermost, names, Interface.of(proto))
        if outputs:
            cut(model, outputs)
        model.tidy()
        if unused is None:
            unused = unused_inputs(proto.graph, state_pairs(model.metadata), outputs or ())
        shapes = {**empty_inputs(proto.graph), **(shapes or {})}
        empty = {value.name for value in model.inputs if 0 in shapes.get(value.name, ())}
        if empty and not {value.name for value in model.inputs} - {*unused, *empty}:
            raise QonnxError(f'the input "{min(empty)}" has no elements, nor has any other. Give it some in `inputs:`.')
        model.interface.set_aside(model, {*unused, *empty}, shapes)
        model.interface.batch_axes = fix_inputs(model, proto, shapes)
        precision.to_float32(model)
        check_constants(model)

        # First the conversions that shape inference depends on, and then those that depend on it.
        for graph, node in model.walk():
            standardize_quantizers(node)
            remove_sequence(graph, node)
            opsets.convert(graph, node, opset)
            quirks.put_time_first(graph, node)
            dilations.drop_ceil_mode(node)
        if is_thorough:
            write_as_standard(model)
        model.refresh()
        if is_thorough:
            model.interface.unpack_outputs(model)
        for graph, node in model.walk():
            opsets.convert_by_shape(graph, node, opset)
            dilations.write_out_padding(graph, node)
            if not model.has_open_sizes:
                quirks.drop_windows_in_padding(node)
                quirks.resize_by_sizes(graph, node)
            quirks.add_axis_for_parts(graph, node)
            write_as_qdq(graph, node)
            if is_thorough:
                quirks.compute_statistics_apart(graph, node)
            # What `export` adds for its users goes again, so that a reloaded model is the one that was exported.
            if is_op(node, "Cast", "Expand") and _is_no_op(node):
                graph.remove(node, node.inputs[0])
        model.refresh()
        if is_thorough:
            if not model.has_open_sizes:
                remove_empty_values(model)
            model.interface.set_empty_outputs_aside(model)
            model.interface.keep_state(state_pairs(model.metadata))
        return model

    @property
    def metadata(self) -> dict[str, str]:
        return self.interface.metadata

    @property
    def is_quantized(self) -> bool:
        return self.has_passed_quantizer or super().is_quantized

    @property
    def is_for_c(self) -> bool:
        """Whether the back end takes it: it is quantized, or says which nodes are float steps."""
        return self.is_quantized or FLOAT_STEPS_KEY in self.metadata

    def to_proto(self) -> onnx.ModelProto:
        """The model as it is worked on, with a batch of one."""
        model = self._expanded() if any(map(expansion_of, walk(self.graph))) else self
        return model.interface.write(model)

    def _expanded(self) -> Self:
        """A copy with standard nodes in the place of each fused one."""
        twin = self.copy()
        for scope, node in twin.walk():
            if expand := expansion_of(node):
                scope.compute_as(node.outputs[0], expand(scope, node))
        return twin

    def whole(self) -> Self:
        """With its post-processing back in place."""
        if self.postprocessing is None:
            return self
        twin = self.copy()
        twin.postprocessing = None
        attach(twin, self.postprocessing)
        return twin

    def postprocessing_alone(self) -> Self | None:
        if self.postprocessing is None:
            return None
        return type(self)(copy_graph(self.postprocessing), self.names.copy(), copy.deepcopy(self.interface))

    def export(self, mixes_axis: MixesAxis | None = None, opset: int | None = None) -> onnx.ModelProto:
        """The model as users get it: with the types that it came with, and its dynamic batch where the graph allows.

        `mixes_axis` is `qonnx_tools.ops.traits.mixes_axis`. Without it, only shapes and a trial run tell.
        `opset` is by default the lowest that holds the model.
        """
        return export_model(self.whole()._expanded(), mixes_axis, opset)

    def copy(self) -> Self:
        """Keeps every name, and shares the arrays of constants, which nothing may change in place."""
        self.tidy()
        twin = type(self)(copy_graph(self.graph), self.names.copy(), copy.deepcopy(self.interface))
        twin.has_passed_quantizer = self.has_passed_quantizer
        twin.postprocessing = self.postprocessing
        return twin


def _is_no_op(node: gs.Node) -> bool:
    source = node.inputs[0]
    result = node.outputs[0]
    if is_op(node, "Expand") and has_open_sizes(node):
        return False
    return has_shape(source) and source.dtype == result.dtype and list(source.shape) == result.shape
