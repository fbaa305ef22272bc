"""Scalers, encoders and the other operators that prepare features or look up labels."""

import numpy as np
from onnx import TensorProto

from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.classical import scores
from qonnx_tools.frontends.classical.columns import ARITHMETIC, imputation, keeps_order
from qonnx_tools.frontends.classical.graph import TypedGraph
from qonnx_tools.frontends.rewriter import CannotRepairError, floats, integers
from qonnx_tools.graph import constant_of
from qonnx_tools.graph.writer import element_type

NO_TEXT = "the C takes no text. Encode that column as integers before you train, and export the model again"
_DEFAULT_NUMBER = -1
_MATCHES_NAN_SINCE = 4
"""The opset from which a LabelEncoder finds a NaN among its keys."""


def scaler(graph: TypedGraph) -> list[str]:
    x = graph.node.input[0]
    dtype = np.float64 if graph.dtype(x) == np.float64 else np.float32  # Doubles are rounded only at the end.
    shifted = _rescaled(graph, "Sub", graph.cast(x, dtype), np.array(graph.attribute("offset", [0]), dtype))
    return [graph.cast(_rescaled(graph, "Mul", shifted, np.array(graph.attribute("scale", [1]), dtype)), np.float32)]


def arithmetic(graph: TypedGraph) -> list[str] | None:
    """Some scalers are exported as standard nodes."""
    x, operand = graph.node.input
    constant = graph.constant(operand)
    if constant is None or imputation(graph, x) is None:
        return None
    return [_rescaled(graph, graph.node.op_type, x, constant)]


def _rescaled(graph: TypedGraph, op: str, x: str, constant: Array) -> str:
    """Ahead of an imputer, or its result would be quantized while the features are still in unlike units."""
    found = imputation(graph, x)
    if found is None or not keeps_order(op, constant):
        return graph.add(op, x, constant)
    rescaled = graph.add(op, found.source, constant)
    return graph.add("Where", graph.add("IsNaN", rescaled), ARITHMETIC[op](found.fills, constant), rescaled)


def normalizer(graph: TypedGraph) -> list[str]:
    """A row whose norm is zero stays as it is."""
    x = graph.cast(graph.node.input[0], np.float32)
    norm = graph.attribute("norm", "MAX")
    if norm == "L1" and (maker := graph.maker(x)) and maker.op_type == "Softmax":
        return [x]
    if norm in ("L1", "L2"):
        return [graph.add("LpNormalization", x, axis=-1, p=int(norm[1]))]
    largest = graph.along("ReduceMax", x, -1)
    return [graph.add("Div", x, graph.add("Where", graph.add("Equal", largest, floats(0)), floats(1), largest))]


def binarizer(graph: TypedGraph) -> list[str]:
    x = graph.node.input[0]
    is_above = graph.add("Greater", graph.cast(x, np.float32), floats(graph.attribute("threshold", 0)))
    return [graph.cast(is_above, graph.dtype(x))]


def imputer(graph: TypedGraph) -> list[str]:
    x = graph.node.input[0]
    dtype = graph.dtype(x)
    kind = "float" if dtype.kind == "f" else "int64"
    marker = np.array(graph.attribute(f"replaced_value_{kind}", 0), dtype)
    is_missing = graph.add("IsNaN", x) if np.isnan(marker) else graph.add("Equal", x, marker)
    fills = np.array(graph.attribute(f"imputed_value_{kind}s", []), dtype)
    if not np.isfinite(fills).all():
        raise CannotRepairError("it has no value for a column. Drop the columns that are always missing")
    return [graph.add("Where", is_missing, fills, x)]


def array_feature_extractor(graph: TypedGraph) -> list[str]:
    """Some columns of a matrix, or the labels at some positions. From a vector it makes one row."""
    table, indices = graph.node.input
    chosen = graph.constant(indices)
    labels = graph.constant(table)
    shape = graph.shape(table)
    if shape is None or len(shape) > 1:
        flat = graph.add("Reshape", indices, integers([-1])) if chosen is None else integers(chosen).ravel()
        return [graph.add("Gather", table, flat, axis=1 if graph.width(table) else -1)]
    maker = graph.maker(indices)
    is_choice = maker is not None and maker.op_type == "ArgMax"
    if labels is not None and (labels.dtype.hasobject or (is_choice and labels.dtype.kind in "iu")):
        dtype = np.int64 if labels.dtype.hasobject else labels.dtype
        found = graph.cast(scores.label_at(graph, indices, labels), dtype)
    else:
        found = graph.add("Gather", table, indices)
    return [graph.add("Reshape", found, integers([1, -1]))]


def feature_vectorizer(graph: TypedGraph) -> list[str]:
    parts = []
    for name, wanted in zip(graph.node.input, graph.attribute("inputdimensions", []), strict=True):
        part = graph.add("Flatten", graph.cast(graph.as_rows(name), np.float32), axis=1)
        width = graph.width(part) or wanted
        if width != wanted:  # It is cut short, or filled up with zeros.
            part = graph.add("MatMul", part, floats(np.eye(width, wanted)))
        parts.append(part)
    return [graph.add("Concat", *parts, axis=1)]


def one_hot_encoder(graph: TypedGraph) -> list[str]:
    """An unknown category sets nothing, even where onnxruntime is told to raise an error."""
    categories = graph.attribute("cats_int64s")
    if not categories:
        raise CannotRepairError(f"its categories are strings, and {NO_TEXT}")
    x = _unrounded(graph, category_input(graph), _unknown_category(np.array(categories)))
    if graph.dtype(x).kind == "f":  # Its fraction is dropped in float, since a cast would follow a quantizer.
        x = graph.add("Mul", graph.add("Floor", graph.add("Abs", x)), graph.add("Sign", x))
    return [graph.cast(_matches(graph, x, np.array(categories)), np.float32)]


def label_encoder(graph: TypedGraph) -> list[str]:
    keys = encoder_list(graph, "keys")
    values = encoder_list(graph, "values")
    if keys is None or values is None or keys.dtype.hasobject:
        raise CannotRepairError(f"its keys are strings, and {NO_TEXT}")
    if len(keys) != len(values):
        raise CannotRepairError("its keys and values differ in number. Export the model again")
    if values.dtype.hasobject:
        if graph.classes and set(keys.tolist()) != set(graph.classes):
            raise CannotRepairError("it gives strings that are no class labels. Export the model without decision_path")
        values = scores.as_numbers(graph, values)
        default = np.array([_DEFAULT_NUMBER])
    else:
        default = _encoder_default(graph, values)

    x = graph.node.input[0]
    is_nan = np.isnan(keys)
    stand_in = _unknown_category(keys[~is_nan])
    if graph.ml_opset >= _MATCHES_NAN_SINCE:
        keys = np.where(is_nan, stand_in, keys)
    elif is_nan.any():
        keys, values = keys[~is_nan], values[~is_nan]
    matches = _matches(graph, _unrounded(graph, x, stand_in), keys)
    numbers = np.arange(1, len(keys) + 1, dtype=np.int32)
    place = graph.along("ReduceMax", graph.add("Mul", graph.cast(matches, np.int32), numbers), -1, keepdims=0)
    return [graph.add("Gather", np.concatenate([default, values]).astype(values.dtype), place)]


def category_input(graph: TypedGraph) -> str:
    """What an encoder reads, from before the cast to integers that skl2onnx puts ahead of a OneHotEncoder."""
    x = graph.node.input[0]
    maker = graph.maker(x)
    if graph.node.op_type == "OneHotEncoder" and maker and maker.op_type == "Cast" and graph.dtype(x) == np.int64:
        x = maker.input[0]
    return str(x)


def _unrounded(graph: TypedGraph, x: str, stand_in: int) -> str:
    """With a stand-in for a missing one. That test also keeps every quantizer away, which would change categories."""
    dtype = graph.dtype(x)
    return graph.add("Where", graph.add("IsNaN", x), np.array(stand_in, dtype), x) if dtype.kind == "f" else x


def _matches(graph: TypedGraph, x: str, categories: Array) -> str:
    """With a new last axis, which says for each category whether the value is that."""
    return graph.add("Equal", graph.along("Unsqueeze", x, -1), categories.astype(graph.dtype(x)))


def _unknown_category(categories: Array) -> int:
    """One below all of them, also as a float."""
    return 2 * int(categories.min(initial=0)) - 2


def encoder_list(graph: TypedGraph, name: str) -> Array | None:
    """The keys or the values of a LabelEncoder."""
    for suffix, dtype in (("floats", np.float32), ("int64s", np.int64), ("strings", object)):
        if listed := graph.attribute(f"{name}_{suffix}"):
            return np.array(listed, dtype)
    return constant_of(graph.attribute(f"{name}_tensor"))


def _encoder_default(graph: TypedGraph, values: Array) -> Array:
    if (tensor := constant_of(graph.attribute("default_tensor"))) is not None:
        return tensor.ravel()
    if values.dtype.kind == "f":
        return floats([graph.attribute("default_float", 0)])
    return integers([graph.attribute("default_int64", _DEFAULT_NUMBER)])


def zip_map(graph: TypedGraph) -> list[str]:
    """The scores stay a matrix, whose columns are in the order of the classes."""
    scores.as_numbers(graph, scores.labels_of(graph))
    return [graph.node.input[0]]


def needless_cast(graph: TypedGraph) -> list[str] | None:
    """A string is its position already. Nor need a label pass through floats, where a quantizer would round it."""
    (x,) = graph.node.input
    wanted = graph.attribute("to")
    if graph.shape(x) is not None and wanted == element_type(graph.dtype(x)):
        return [x]
    if wanted == TensorProto.STRING:
        return [x] if any(isinstance(label, str) for label in graph.classes) else None
    if wanted in (TensorProto.FLOAT, TensorProto.DOUBLE) and graph.dtype(x).kind == "i":
        return [x] if _is_only_cast_back(graph, graph.node.output[0]) else None
    return None


def _is_only_cast_back(graph: TypedGraph, name: str) -> bool:
    readers = [node for node in graph.graph.node if name in node.input]
    if len(readers) != 1 or any(value.name == name for value in graph.graph.output):
        return False
    (reader,) = readers
    if reader.op_type == "Reshape":
        return _is_only_cast_back(graph, reader.output[0])
    return reader.op_type == "Cast" and any(
        each.name == "to" and each.i == TensorProto.INT64 for each in reader.attribute
    )
