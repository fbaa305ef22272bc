"""Making every float a float32, the one type that all of onnxruntime's operators take."""

from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.nodes import subgraphs, walk

OTHER_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE)
_OTHER_DTYPES = [onnx.helper.tensor_dtype_to_np_dtype(kind) for kind in OTHER_FLOATS]


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float32) if dtype in _OTHER_DTYPES else dtype


def to_float32(model: Editor) -> None:
    values = [*model.inputs, *model.outputs]
    for node in walk(model.graph):
        values += [*node.inputs, *node.outputs, *(value for body in subgraphs(node) for value in body.inputs)]
        values += [item for item in node.attrs.values() if isinstance(item, gs.Constant)]
        for key in ("to", "dtype", "stash_type", "output_datatype"):
            if not node.domain and node.attrs.get(key) in OTHER_FLOATS:
                node.attrs[key] = onnx.TensorProto.FLOAT
    for value in values:
        if value.dtype is None or value.dtype not in _OTHER_DTYPES:
            continue
        if isinstance(value, gs.Constant):
            value.values = _narrow(value.values)
        else:
            value.dtype = np.dtype(np.float32)


def _narrow(array: Any) -> Any:
    """The lowest float64, as masks use it, must not become an infinity."""
    wide = array.astype(np.float64)
    largest = float(np.finfo(np.float32).max)
    return np.where(np.isinf(wide), wide, wide.clip(-largest, largest)).astype(np.float32)
