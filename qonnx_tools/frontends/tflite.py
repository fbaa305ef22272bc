"""Converting a float or quantized .tflite file."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.comparison import Step, confirm_export, mismatch, probes, run_export
from qonnx_tools.frontends.exported import tidy
from qonnx_tools.frontends.frameworks import explained, require
from qonnx_tools.frontends.tensorflow_graphs import MISSING_OPS, OPSET
from qonnx_tools.frontends.weight_only import expand_quantized_weights

_FROM_SOURCE = "Start from the Keras or PyTorch model instead."
_KEEPING_STATE = re.compile(r"VAR_HANDLE|SVDF|(\w+_)?(LSTM|RNN)")

_QUANTIZED_TOLERANCE = 0.2
"""Relative RMS error. TFLite's kernels round twice where ONNX rounds once, and a deep model amplifies that."""
_DAMPING_FACTORS = (1, 2, 4, 8, 16)
"""Quantized models get noise of several strengths, as saturated layers hide faults."""


def convert_tflite(path: Path) -> onnx.ModelProto:
    place = str(path)
    require(place, "tflite", "tensorflow", "tf2onnx")
    import tensorflow as tf
    import tf2onnx

    with explained(place, "TensorFlow Lite cannot load it", "Convert it again, with built-in operators only."):
        interpreter = tf.lite.Interpreter(
            model_content=path.read_bytes(),
            experimental_op_resolver_type=tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )
        interpreter.allocate_tensors()
    with explained(place, "cannot be converted to ONNX", _FROM_SOURCE):
        _refuse_unconvertible(interpreter, place)
        proto: onnx.ModelProto = tf2onnx.convert.from_tflite(place, opset=OPSET, custom_op_handlers=MISSING_OPS)[0]
        expand_quantized_weights(proto)
        inputs = _names(interpreter, interpreter.get_input_details())
        outputs = _names(interpreter, interpreter.get_output_details())
        tidy(proto, inputs, outputs, place)
        _confirm(proto, interpreter, place)
    return proto


def _refuse_unconvertible(interpreter: Any, place: str) -> None:
    for op in interpreter._get_ops_details():
        if _KEEPING_STATE.fullmatch(op["op_name"]):
            raise QonnxError(
                f"{place}: operator {op['index']} ({op['op_name']}) keeps state, and the file does not say when that "
                f"is reset. {_FROM_SOURCE}"
            )
    for tensor in interpreter.get_tensor_details():
        if tensor["dtype"] == np.int16 and _scale(tensor):
            raise QonnxError(f'{place}: "{tensor["name"]}" is int16, which tf2onnx cannot convert. {_FROM_SOURCE}')


def _names(interpreter: Any, tensors: list[dict[str, Any]]) -> list[str]:
    """The signature has the names from the source model; the tensors' own are like `serving_default_x:0`."""
    known = {}
    if len(interpreter.get_signature_list()) == 1:
        runner = interpreter.get_signature_runner()
        details = [*runner.get_input_details().items(), *runner.get_output_details().items()]
        known = {tensor["index"]: name for name, tensor in details}
    return [known.get(tensor["index"], tensor["name"]) for tensor in tensors]


def _confirm(proto: onnx.ModelProto, interpreter: Any, place: str) -> None:
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()

    def run(step: Step) -> Step:
        for tensor, array in zip(inputs, step, strict=True):
            interpreter.set_tensor(tensor["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(tensor["index"]) for tensor in outputs]

    steps = probes([tensor["shape"].tolist() for tensor in inputs], [tensor["dtype"] for tensor in inputs])
    if not any(tensor["quantization_parameters"]["scales"].size for tensor in interpreter.get_tensor_details()):
        confirm_export(proto, steps, [run(step) for step in steps], place)
        return
    steps = [[_damped(array, factor) for array in step] for step in steps for factor in _DAMPING_FACTORS]
    wanted = [run(step) for step in steps]
    got = run_export(proto, steps, place)
    for index, (value, tensor) in enumerate(zip(proto.graph.output, outputs, strict=True)):
        source, export = (np.stack([step[index] for step in side]).astype(np.float64) for side in (wanted, got))
        if source.shape != export.shape:
            raise mismatch(place, value.name, "has another shape")
        _, zero_point = tensor["quantization"]
        error = _rms(export - source)
        size = _rms(source - zero_point)
        if not error <= _QUANTIZED_TOLERANCE * size + _step(interpreter, tensor):
            raise mismatch(place, value.name, f"is off by {error:.3g} in the RMS, where values are about {size:.3g}")


def _step(interpreter: Any, output: dict[str, Any]) -> float:
    """The distance between two values of an output, which may be codes or dequantized ones."""
    if _scale(output):
        return 1
    tensors = {tensor["index"]: tensor for tensor in interpreter.get_tensor_details()}
    for op in interpreter._get_ops_details():
        if op["op_name"] == "DEQUANTIZE" and output["index"] in op["outputs"]:
            return _scale(tensors[op["inputs"][0]])
    return 0


def _scale(tensor: dict[str, Any]) -> float:
    """0 for a tensor that is not quantized."""
    scale, _ = tensor["quantization"]
    return float(scale)


def _damped(array: Array, factor: int) -> Array:
    middle = array.mean()
    return np.asarray(middle + (array - middle) / factor).astype(array.dtype)


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2)))
