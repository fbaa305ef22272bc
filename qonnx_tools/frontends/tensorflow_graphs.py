"""A TensorFlow function as ONNX, with tf2onnx's faults worked round."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

from qonnx_tools.frontends.tensorflow_freezing import Frozen

OPSET = 15
"""tf2onnx's default, and so its best tested."""


def trace(function: Callable[..., list[Any]], signature: Sequence[Any]) -> Any:
    """As a concrete function."""
    import tensorflow as tf

    # Keras wraps grouped and channels-first convolutions in XLA functions, which tf2onnx cannot see into.
    # With this setting, functions called while tracing are traced in line.
    eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        return tf.function(function).get_concrete_function(*signature)
    finally:
        tf.config.run_functions_eagerly(eager)


def export_graph(frozen: Frozen) -> onnx.ModelProto:
    import tf2onnx

    proto: onnx.ModelProto = tf2onnx.convert.from_graph_def(
        frozen.graph,
        input_names=frozen.inputs,
        output_names=frozen.outputs,
        opset=OPSET,
        custom_op_handlers=_MISSING_OPS,
    )[0]
    return proto


@contextmanager
def variables_restored(variables: Sequence[Any]) -> Iterator[None]:
    """Running a model may assign its variables, and the user's model is to stay as it was."""
    saved = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for variable, values in zip(variables, saved, strict=True):
            variable.assign(values)


def _erfc(graph: Any, node: Any, _name: str, _arguments: Any) -> None:
    """Keras writes exact GELU with Erfc, which ONNX lacks."""
    _become(graph, node, "Sub", 1.0, _apply(graph, "Erf", node.input[0]))


def _rfft(graph: Any, node: Any, _name: str, _arguments: Any) -> None:
    """tf2onnx writes the magnitudes of a transform as a matrix product, which is valid where it knows the shapes."""
    from tf2onnx.onnx_opset.signal import RFFTOp

    shape = graph.get_shape(node.input[0])
    readers = {reader.type for reader in graph.find_output_consumers(node.output[0])}
    if readers == {"ComplexAbs"} and shape is not None and (len(shape) <= 2 or min(shape) > 0):
        RFFTOp.version_13(graph, node)


def _complex_abs(graph: Any, node: Any, _name: str, _arguments: Any) -> None:
    """tf2onnx takes a first axis of two for the parts of the numbers, even where it is the batch."""
    from tf2onnx.onnx_opset.signal import ComplexAbsOp

    if graph.get_dtype(node.input[0]) != onnx.TensorProto.COMPLEX64:
        ComplexAbsOp.version_13(graph, node)


def _keep(*_: Any) -> None:
    """The node stays in the file, for `repairs` to write anew."""


def _apply(graph: Any, op: str, *operands: str | float) -> str:
    return str(graph.make_node(op, _values(graph, operands)).output[0])


def _become(graph: Any, node: Any, op: str, *operands: str | float) -> None:
    node.type = op
    graph.replace_inputs(node, _values(graph, operands))


def _values(graph: Any, operands: Sequence[str | float]) -> list[str]:
    from tf2onnx.utils import make_name

    return [
        operand if isinstance(operand, str) else graph.make_const(make_name("number"), np.float32(operand)).output[0]
        for operand in operands
    ]


_MISSING_OPS: dict[str, Any] = {
    "ComplexAbs": (_complex_abs, []),
    "Erfc": (_erfc, []),
    "FFT": (_keep, []),
    "RFFT": (_rfft, []),
}
"""Handlers for the operators that tf2onnx lacks, or gets wrong."""
