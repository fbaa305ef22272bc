"""The whole ONNX model round the translated operators: its inputs, outputs, state and names."""

import onnx
from onnx import helper

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends.exported import TFLITE_DOMAIN, tidy
from qonnx_tools.frontends.tflite.flatbuffer import CannotReadError, File, Tensor
from qonnx_tools.frontends.tflite.graph import Graph
from qonnx_tools.frontends.tflite.scope import Scope
from qonnx_tools.frontends.tflite.state import State
from qonnx_tools.frontends.tflite.unknown import declare_results
from qonnx_tools.graph.reader import names_read
from qonnx_tools.graph.single_batch import KEPT_BATCH_KEY
from qonnx_tools.graph.state import record_state
from qonnx_tools.graph.writer import IR_VERSION, OPSET


class OnnxModel:
    """Translate operators in `scope`, and then call `finish`."""

    def __init__(self, file: File, place: str) -> None:
        self._graph = Graph()
        self.scope = Scope(file, place, self._graph, State(self._graph))
        self.fed: dict[str, Tensor] = {}
        """The inputs other than state, in order."""
        self._shown: list[Tensor] = []
        for tensor in file.main.inputs:
            self.feed(tensor)

    def feed(self, tensor: Tensor, is_any_shape: bool = False) -> None:
        """From now on, the tensor is an input."""
        self._require_numbers(tensor, "input")
        name = self._graph.input(tensor.dtype, None if is_any_shape else self._sizes(tensor))
        self.fed[name] = tensor
        self.scope.bind(tensor, name)

    def show(self, tensor: Tensor) -> None:
        """Makes the tensor an output."""
        self._require_numbers(tensor, "output")
        self._graph.layer = tensor.name
        try:
            self._graph.output(self.scope.read(tensor), tensor.dtype, self._sizes(tensor) or None)
        except CannotReadError as error:
            raise QonnxError(f"{self.scope.place}: {error}.") from error
        self._shown.append(tensor)

    def finish(self) -> onnx.ModelProto:
        """State comes after the other inputs and outputs."""
        variables = self.scope.state.finish()
        graph = self._graph.proto
        graph.input.sort(key=lambda value: value.name not in self.fed)
        graph.initializer.extend(self._graph.constants.values())
        imports = [helper.make_opsetid("", OPSET), helper.make_opsetid(TFLITE_DOMAIN, 1)]
        proto = helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION)
        input_names = [*map(self._port_name, self.fed.values()), *(f"{name}_in" for name in variables)]
        output_names = [*map(self._port_name, self._shown), *(f"{name}_out" for name in variables)]
        tidy(proto, input_names, output_names, self.scope.place)
        _drop_unread_constants(proto.graph)
        declare_results(proto.graph)
        pairs = zip(proto.graph.input[len(self.fed) :], proto.graph.output[len(self._shown) :], strict=True)
        metadata: dict[str, str] = {}
        record_state(metadata, {given.name: following.name for given, following in pairs})
        has_batch = any(tensor.rank > 1 and tensor.shape[0] > 1 for tensor in self.fed.values())
        if has_batch and (variables or self.scope.file.is_quantized):  # Firmware feeds such a file as it is.
            metadata[KEPT_BATCH_KEY] = "true"
        helper.set_model_props(proto, metadata)
        _infer_missing_shapes(proto)
        return proto

    def _port_name(self, tensor: Tensor) -> str:
        return self.scope.file.port_names.get(tensor, tensor.name) or "tensor"

    def _sizes(self, tensor: Tensor) -> list[int | str]:
        name = self._port_name(tensor)
        return [f"{name}_axis{axis}" if size is None else size for axis, size in enumerate(tensor.sizes)]

    def _require_numbers(self, tensor: Tensor, role: str) -> None:
        if tensor.dtype.kind in "Oc":
            raise QonnxError(
                f'{self.scope.place}: the {role} "{self._port_name(tensor)}" holds no real numbers. Convert a model'
                " that takes and gives only those."
            )


def translate(file: File, place: str) -> onnx.ModelProto:
    model = OnnxModel(file, place)
    model.scope.translate(file.main.operators)
    for tensor in file.main.outputs:
        model.show(tensor)
    return model.finish()


def _drop_unread_constants(graph: onnx.GraphProto) -> None:
    read = names_read(graph.node)
    kept = [tensor for tensor in graph.initializer if tensor.name in read]
    del graph.initializer[:]
    graph.initializer.extend(kept)


def _infer_missing_shapes(proto: onnx.ModelProto) -> None:
    """A file says the same of a scalar and of an output whose shape its operator sets."""
    if not all(value.type.tensor_type.HasField("shape") for value in proto.graph.output):
        inferred = onnx.shape_inference.infer_shapes(proto).graph.output
        del proto.graph.output[:]
        proto.graph.output.extend(inferred)
