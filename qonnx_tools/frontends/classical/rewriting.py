"""Writing the operators of `ai.onnx.ml` as standard ones, apart from the walk through the trees."""

from collections.abc import Callable

import onnx
from onnx import helper

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends.classical import features, linear, trees
from qonnx_tools.frontends.classical.columns import ARITHMETIC
from qonnx_tools.frontends.classical.confirmation import confirm_rewrite
from qonnx_tools.frontends.classical.graph import TypedGraph
from qonnx_tools.frontends.classical.probes import Landmarks
from qonnx_tools.frontends.rewriter import CannotRepairError
from qonnx_tools.frontends.usage import Usage
from qonnx_tools.graph.classes import record_classes
from qonnx_tools.graph.custom import CUSTOM_OPERATORS
from qonnx_tools.graph.float_steps import FLOAT_STEPS_KEY
from qonnx_tools.graph.missing import record_missing
from qonnx_tools.graph.opsets import opset_of
from qonnx_tools.graph.reader import ONNX_DOMAINS, declared_dtype, metadata_of, names_read
from qonnx_tools.graph.runtime import RUNTIME_DOMAINS
from qonnx_tools.graph.writer import element_type
from qonnx_tools.ops.ensembles import ML_DOMAIN, InvalidEnsembleError

Rule = Callable[[TypedGraph], list[str] | None]
"""Adds the nodes that compute the outputs of the one that the pass is at, and returns those. None keeps the node."""

RULES: dict[str, Rule] = {
    "ArrayFeatureExtractor": features.array_feature_extractor,
    "Binarizer": features.binarizer,
    "FeatureVectorizer": features.feature_vectorizer,
    "Imputer": features.imputer,
    "LabelEncoder": features.label_encoder,
    "LinearClassifier": linear.linear_classifier,
    "LinearRegressor": linear.linear_regressor,
    "Normalizer": features.normalizer,
    "OneHotEncoder": features.one_hot_encoder,
    "SVMClassifier": linear.svm_classifier,
    "SVMRegressor": linear.svm_regressor,
    "Scaler": features.scaler,
    "TreeEnsemble": trees.tree_ensemble,
    "TreeEnsembleClassifier": trees.tree_classifier,
    "TreeEnsembleRegressor": trees.tree_regressor,
    "ZipMap": features.zip_map,
}
_STANDARD_RULES: dict[str, Rule] = {"Cast": features.needless_cast, **dict.fromkeys(ARITHMETIC, features.arithmetic)}

_LOWEST_OPSET = 11
"""The first that compares floats for equality, and counts axes from the end."""
_CHANGED_BY_THEN = ("Clip", "Dropout", "Pad", "Resize", "Scan", "Scatter", "Slice", "TopK", "Upsample")


def without_classical_operators(proto: onnx.ModelProto, usage: Usage) -> onnx.ModelProto:
    """The argument is never changed. The result is run beside it, and refused if it computes something else."""
    is_our_result = FLOAT_STEPS_KEY in metadata_of(proto)
    if is_our_result or not any(map(_has_rule, proto.graph.node)):
        return proto
    proto = _without_text_inputs(proto)
    result = onnx.ModelProto()
    result.CopyFrom(proto)
    _set_opset(result)
    graph = TypedGraph(result)
    landmarks = Landmarks()
    for node in graph.nodes():
        if _has_rule(node):
            _apply(RULES[node.op_type], graph)
            landmarks.note(graph)
        elif node.op_type in _STANDARD_RULES and not node.domain:
            _apply(_STANDARD_RULES[node.op_type], graph)
    graph.finish()
    _set_interface(result, graph)
    landmarks.note_thresholds(graph)
    _set_metadata(result, graph, landmarks)
    confirm_rewrite(proto, result, landmarks, usage)
    return result


def _has_rule(node: onnx.NodeProto) -> bool:
    """A plugin's operator takes precedence."""
    return node.domain == ML_DOMAIN and node.op_type in RULES and (ML_DOMAIN, node.op_type) not in CUSTOM_OPERATORS


def _without_text_inputs(proto: onnx.ModelProto) -> onnx.ModelProto:
    """A table is exported with all its columns, even those that the pipeline drops."""
    texts = [value for value in proto.graph.input if value.type.tensor_type.elem_type == onnx.TensorProto.STRING]
    if not texts:
        return proto
    read = names_read(proto.graph.node)
    result = onnx.ModelProto()
    result.CopyFrom(proto)
    for value in texts:
        if value.name in read:
            raise QonnxError(f'the input "{value.name}" holds strings, and {features.NO_TEXT}.')
        result.graph.input.remove(value)
    return result


def _apply(rule: Rule, graph: TypedGraph) -> None:
    place = f'{graph.node.op_type} "{graph.node.name or ", ".join(graph.node.output)}"'
    try:
        if results := rule(graph):
            graph.replace(*results)
    except CannotRepairError as error:
        raise QonnxError(f"{place}: {error}.") from error
    except InvalidEnsembleError as error:
        raise QonnxError(f"{place}: {error}. Export the model again.") from error
    except (ValueError, LookupError, TypeError) as error:  # numpy's, for lists that are too short or of another type.
        raise QonnxError(f"{place}: its attributes do not fit each other. Export the model again.") from error


def _set_opset(proto: onnx.ModelProto) -> None:
    """Exporters state the lowest that their own nodes need, or none."""
    opset = opset_of(proto)
    is_unchanged = not any(node.op_type in _CHANGED_BY_THEN for node in proto.graph.node)
    others = {entry.domain: entry.version for entry in proto.opset_import if entry.domain not in ONNX_DOMAINS}
    del proto.opset_import[:]
    versions = {"": max(opset, _LOWEST_OPSET) if is_unchanged else opset, **others}
    proto.opset_import.extend(helper.make_opsetid(*entry) for entry in versions.items())


def _set_interface(proto: onnx.ModelProto, graph: TypedGraph) -> None:
    """Maps and strings are gone, and exporters misstate the types and the shapes of other outputs."""
    for value in proto.graph.output:
        is_number = declared_dtype(value) is not None and not declared_dtype(value).hasobject
        if graph.shape(value.name) is not None or not is_number:
            kind = element_type(graph.dtype(value.name))
            value.type.CopyFrom(helper.make_tensor_type_proto(kind, graph.shape(value.name)))
    for entry in proto.opset_import:
        if entry.domain == ML_DOMAIN:  # Opset 5 has no TreeEnsembleRegressor.
            entry.version = min(entry.version, RUNTIME_DOMAINS[ML_DOMAIN])


def _set_metadata(proto: onnx.ModelProto, graph: TypedGraph, landmarks: Landmarks) -> None:
    metadata = metadata_of(proto)
    if graph.classes:
        record_classes(metadata, graph.classes)
    float_inputs = {value.name for value in proto.graph.input if graph.dtype(value.name).kind == "f"}
    record_missing(metadata, landmarks.missing_in(float_inputs))
    helper.set_model_props(proto, metadata)
