"""Writing the operators of other quantizers and optimizers as standard ones."""

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph.custom import custom_operator
from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.integer_products import is_integer_product, write_integer_products
from qonnx_tools.graph.nodes import Node, describe, walk
from qonnx_tools.graph.qonnx_quantizers import is_qonnx_quantizer, write_qonnx_quantizers
from qonnx_tools.graph.runtime_fusions import is_runtime_fusion, write_runtime_fusions

_DIALECTS = (
    (is_qonnx_quantizer, write_qonnx_quantizers),
    (is_runtime_fusion, write_runtime_fusions),
    (is_integer_product, write_integer_products),
)


def write_as_standard(model: Editor) -> None:
    """An operator that the user has registered is theirs, whatever its name."""
    for node in walk(model.graph):
        _refuse_blocked_layout(node)
    for belongs, write in _DIALECTS:
        if any(map(belongs, walk(model.graph))):
            model.refresh()  # Parameters may be computed from constants.
            write(model, [(scope, node) for scope, node in model.walk() if belongs(node) and not custom_operator(node)])


def _refuse_blocked_layout(node: Node) -> None:
    if node.domain == "com.microsoft.nchwc" and not custom_operator(node):
        raise QonnxError(
            f"{describe(node)} is laid out for the processor that onnxruntime optimized it on, which the file does not"
            " name. Give the model from before that, or save it at the level ORT_ENABLE_EXTENDED."
        )
