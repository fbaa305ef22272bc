"""Running the rewritten model beside the user's own, in onnxruntime."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.classical.probes import Landmarks
from qonnx_tools.frontends.usage import Usage
from qonnx_tools.graph import Model, Session
from qonnx_tools.graph.classes import recorded_classes
from qonnx_tools.graph.reader import all_graphs

_PROBES = 128
_TOLERANCE = 1e-4
"""Of an output's largest value."""
_PLATT_TOLERANCE = 5e-3
"""onnxruntime approaches the probabilities of an SVC by an iteration, which it ends this near to them."""
_LEAST_AGREEING = 0.95
"""Of the probes, where rounding may tip a sum over a threshold. Elsewhere it is all of them."""
_SUMS = ("Gemm", "LpNormalization", "MatMul", "ReduceSumSquare", "Scan")


def confirm_rewrite(original: onnx.ModelProto, rewritten: onnx.ModelProto, landmarks: Landmarks, usage: Usage) -> None:
    excerpt = usage.read_data(rewritten)
    shapes = {name: array.shape for feed in excerpt.feeds[:1] for name, array in feed.items()}
    names = {value.name for value in rewritten.graph.input}
    # The config also has shapes for the tensors of `start`, and an empty one for an input that it fills with a number.
    shapes |= {name: tuple(shape) for name, shape in usage.shapes.items() if name in names and shape}
    model = Model.from_proto(rewritten, shapes, unused=())
    classes = recorded_classes(model.metadata)
    oracle, is_narrowed = _open(original)
    batch = landmarks.probes(model.inputs, _PROBES, at_thresholds=not is_narrowed)
    feeds = [{name: samples[index] for name, samples in batch.items()} for index in range(_PROBES)]
    feeds += [{**feeds[0], **feed} for feed in excerpt.feeds]  # The data has nothing for unused and fixed inputs.
    session = Session(model.to_proto())
    results = [(wanted, session.run(feed)) for feed, wanted in _runs(oracle, feeds)]

    has_platt = any(each.name == "prob_a" for node in original.graph.node for each in node.attribute)
    has_doubles = any(value.type.tensor_type.elem_type == TensorProto.DOUBLE for value in original.graph.input)
    is_exact = not (has_doubles or any(node.op in _SUMS for node in model.nodes))
    for name in session.outputs:
        wanted = np.array([_as_numbers(result[name], classes) for result, _ in results])
        got = np.array([_as_numbers(result[name], classes) for _, result in results])
        is_label = results[0][1][name].dtype.kind != "f"
        tolerance = 0 if is_label else _PLATT_TOLERANCE if has_platt else _TOLERANCE
        agreeing = _count_agreeing(wanted, got, tolerance)
        if agreeing < len(results) * (1 if is_exact else _LEAST_AGREEING):
            raise QonnxError(
                f'the output "{name}": for {len(results) - agreeing} of {len(results)} inputs, onnxruntime does not'
                " compute what the model's ai.onnx.ml nodes say, so what it should give is in doubt. Export it again"
                " with the latest skl2onnx or onnxmltools, for float32 inputs."
            )


def _open(original: onnx.ModelProto) -> tuple[Session, bool]:
    """And whether it computes in floats what the original has in doubles, for which onnxruntime lacks some kernels."""
    proto = onnx.ModelProto()
    proto.CopyFrom(original)
    for node in proto.graph.node:
        if node.op_type == "ZipMap":  # It takes no doubles, and changes no value.
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
    del proto.graph.value_info[:]
    outputs = [value.name for value in proto.graph.output]  # Named anew, they lose the types that exporters misstate.
    with suppress(QonnxError):
        return Session(proto, outputs), False
    _narrow(proto)
    return Session(proto, outputs), True


def _narrow(proto: onnx.ModelProto) -> None:
    for graph in all_graphs(proto.graph):
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type == TensorProto.DOUBLE:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
            if tensor.data_type == TensorProto.DOUBLE:
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
        for attribute in attributes:
            if attribute.name == "to" and attribute.i == TensorProto.DOUBLE:
                attribute.i = TensorProto.FLOAT


def _runs(
    oracle: Session, feeds: Sequence[Mapping[str, Array]]
) -> Iterator[tuple[Mapping[str, Array], Mapping[str, Array]]]:
    """Less the feeds that it refuses, as it may an unknown category. It must take some."""
    refusals = []
    for feed in feeds:
        try:
            yield feed, oracle.run(feed)
        except QonnxError as error:
            refusals.append(error)
    if len(refusals) == len(feeds):
        raise refusals[0]


def _as_numbers(result: Array, classes: tuple[str, ...]) -> Array:
    if result.dtype.hasobject:
        return np.array([classes.index(label) if label in classes else -1 for label in result.ravel()], np.float64)
    return result.ravel().astype(np.float64)


def _count_agreeing(wanted: Array, got: Array, tolerance: float) -> int:
    """Each has a row for each feed. Where the original is not finite, anything will do."""
    if wanted.shape != got.shape:
        return 0
    is_defined = np.isfinite(wanted)
    allowed = tolerance * np.abs(wanted[is_defined]).max(initial=0)
    is_near = np.abs(got - np.where(is_defined, wanted, 0)) <= allowed
    return int((is_near | ~is_defined).all(axis=1).sum())
