"""Operators that have no translation stay nodes, so that `start:` and `outputs:` can leave them out."""

from collections.abc import Sequence

import onnx

from qonnx_tools.frontends.exported import TFLITE_DOMAIN
from qonnx_tools.frontends.tflite.codes import real_type
from qonnx_tools.frontends.tflite.flatbuffer import CannotReadError
from qonnx_tools.frontends.tflite.layer import FROM_SOURCE, Layer, Result
from qonnx_tools.graph.writer import element_type

_COMPILERS = {"ethos-u": "Vela", "edgetpu-custom-op": "the Edge TPU compiler"}


def keep_as_node(layer: Layer) -> Sequence[Result]:
    if compiler := _COMPILERS.get(layer.kind):
        raise CannotReadError(f"it is code for an accelerator. Give the file that {compiler} started from")
    operator = layer.operator
    if not operator.outputs or any(each and each.dtype.kind in "Oc" for each in (*operator.inputs, *operator.outputs)):
        raise CannotReadError(f"it is not supported. {FROM_SOURCE}")
    operands = [layer.real(index) if layer.has(index) else None for index in layer.indices]
    # Nothing could infer the types of its results, so the node carries them until `declare_results`.
    types = [
        onnx.helper.make_tensor_type_proto(element_type(real_type(tensor)), tensor.sizes) for tensor in operator.outputs
    ]
    position = len(layer.graph.proto.node)  # Its options are not kept, so equal operands do not make equal nodes.
    return layer.graph.add_node(layer.kind, len(types), *operands, domain=TFLITE_DOMAIN, types=types, position=position)


def declare_results(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        if node.domain == TFLITE_DOMAIN:
            (types,) = (attribute.type_protos for attribute in node.attribute if attribute.name == "types")
            graph.value_info.extend(map(onnx.helper.make_value_info, node.output, types))
            del node.attribute[:]
