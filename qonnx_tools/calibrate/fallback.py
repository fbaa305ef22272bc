"""What stays in float when the model is for onnxruntime. Quantizers round a float kernel would only add noise."""

from collections import defaultdict
from collections.abc import Sequence

from qonnx_tools.graph import Model
from qonnx_tools.ops import Layer, Role

FALLBACK_KEY = "qonnx_tools.float_fallback"
"""In the metadata of a model whose layers may stay in float."""

_INTEGER_TABLES = {"Add", "Clip", "LeakyRelu", "Mul", "Relu", "Sigmoid"}
_CHEAP = (Role.COMPUTE, Role.MOVE)
_ADAPTABLE = {"Add", "Div", "Flatten", "Mul", "Reshape", "Squeeze", "Sub", "Transpose", "Unsqueeze"}


def leave_in_float(model: Model, layers: Sequence[Layer]) -> None:
    """Marks the layers without an integer kernel as unsupported, and the cheap ones that only lead to those."""
    readers: dict[str, list[Layer]] = defaultdict(list)
    for layer in reversed(layers):
        after = [reader for value in layer.outputs for reader in readers[value.name]]
        only_floats = all(reader.role is Role.UNSUPPORTED for reader in after)
        adaptable = layer.role is Role.TABLE or (layer.role in _CHEAP and layer.head.op in _ADAPTABLE)
        if _lacks_kernel(layer):
            layer.role = Role.UNSUPPORTED
            layer.reason = "onnxruntime has no integer kernel for it"
        elif adaptable and only_floats and not any(map(model.is_output, layer.outputs)):
            layer.role = Role.UNSUPPORTED
            layer.reason = "only layers in float read it"
        for value in layer.inputs:
            readers[value.name].append(layer)


def _lacks_kernel(layer: Layer) -> bool:
    ops = [node.op for node in layer.nodes]
    if layer.role is Role.TABLE:
        return ops[0] != "Cast" and (len(ops) > 1 or ops[0] not in _INTEGER_TABLES)
    return layer.role is Role.COMPUTE and ("Softmax" in ops[1:] or ops[0] in ("LayerNormalization", "LogSoftmax"))
