"""What stays in float when the model is for onnxruntime. Quantizers round a float kernel would only add noise."""

from collections import defaultdict
from collections.abc import Sequence

from qonnx_tools.graph import Model
from qonnx_tools.ops import Layer, Role
from qonnx_tools.ops.runtime_kernels import is_cheap_in_float, lacks_integer_kernel

FALLBACK_KEY = "qonnx_tools.float_fallback"
"""In the metadata of a model whose layers may stay in float."""


def leave_in_float(model: Model, layers: Sequence[Layer]) -> None:
    """Marks the layers without an integer kernel as unsupported, and the cheap ones that only lead to those."""
    readers: dict[str, list[Layer]] = defaultdict(list)
    for layer in reversed(layers):
        after = [reader for value in layer.outputs for reader in readers[value.name]]
        only_floats = all(reader.role is Role.UNSUPPORTED for reader in after)
        if lacks_integer_kernel(layer):
            layer.role = Role.UNSUPPORTED
            layer.reason = "onnxruntime has no integer kernel for it"
        elif is_cheap_in_float(layer) and only_floats and not any(map(model.is_output, layer.outputs)):
            layer.role = Role.UNSUPPORTED
            layer.reason = "only layers in float read it"
        for value in layer.inputs:
            readers[value.name].append(layer)
