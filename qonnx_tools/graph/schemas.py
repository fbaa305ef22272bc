"""The type of a tensor, and what onnx's schemas infer about it."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qonnx_tools.graph.nodes import Node, Value
from qonnx_tools.graph.windows import WindowAttributes
from qonnx_tools.graph.writer import IR_VERSION, OPSET, element_type, schema_of

SCHEMA_ERRORS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    AssertionError,
    TypeError,
    ValueError,
)
"""What onnx raises for a node that breaks its schema."""


class TensorType(NamedTuple):
    dtype: Any = None
    shape: tuple[int | None, ...] | None = None


class KnownInput(NamedTuple):
    """What a schema is told of one input. It can be hashed, so that nodes which are alike are inferred once."""

    name: str
    type: TensorType
    content: bytes | None
    """That of a constant which may decide a shape."""


def type_of(value: Value) -> TensorType:
    dtype = None if value.dtype is None else np.dtype(value.dtype)
    if value.shape is None:
        return TensorType(dtype)
    return TensorType(dtype, tuple(size if isinstance(size, int) else None for size in value.shape))


def _read_type(proto: onnx.TypeProto) -> TensorType:
    tensor = proto.tensor_type
    if not tensor.elem_type:
        return TensorType()
    sizes = tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else None for size in tensor.shape.dim
    )
    return TensorType(helper.tensor_dtype_to_np_dtype(tensor.elem_type), sizes if tensor.HasField("shape") else None)


def set_type(value: Value, kind: TensorType) -> None:
    value.dtype = kind.dtype
    value.shape = None if kind.shape is None else list(kind.shape)


def schema_is_unreliable(node: Node) -> bool:
    """onnx and onnxruntime disagree on windows that start in the padding, and some operators have no inference."""
    schema = schema_of(node.op)
    if schema is None or not schema.has_type_and_shape_inference_function:
        return True
    if node.attrs.get("ceil_mode"):
        return True
    return WindowAttributes(node).has_auto_pad and node.op != "Conv"


@lru_cache(maxsize=4096)
def infer_by_schema(serialized: bytes, inputs: tuple[KnownInput, ...]) -> list[TensorType]:
    node = onnx.NodeProto.FromString(serialized)
    types = {}
    data = {}
    for name, kind, content in inputs:
        types[name] = helper.make_tensor_type_proto(element_type(kind.dtype), kind.shape)
        if content is not None:
            array = np.frombuffer(content, kind.dtype).reshape(kind.shape)  # type: ignore[arg-type]
            data[name] = numpy_helper.from_array(array)
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    imports = [helper.make_opsetid("", OPSET)]
    found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, imports, IR_VERSION)
    if any(size.dim_value < 0 for kind in found.values() for size in kind.tensor_type.shape.dim):
        raise ValueError("its output would have a negative size")
    results = [_read_type(found[name]) if name in found else TensorType() for name in node.output]
    if node.op_type == "Reshape":
        before = _size(inputs[0].type)
        after = _size(results[0])
        if before is not None and after is not None and before != after:
            raise ValueError(f"they do not fill the shape {list(results[0].shape or ())}")
    return results


def _size(kind: TensorType) -> int | None:
    return None if kind.shape is None or None in kind.shape else math.prod(size or 0 for size in kind.shape)
