"""Exporting a Keras 2 or Keras 3 model."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends.comparison import Step, confirm_export, dynamic_size_for, probes
from qonnx_tools.frontends.exported import tidy
from qonnx_tools.frontends.frameworks import explained, require
from qonnx_tools.frontends.keras_categories import plain_categories
from qonnx_tools.frontends.keras_layers import plain_layer_normalization
from qonnx_tools.frontends.keras_state import StatefulLayers
from qonnx_tools.frontends.tensorflow_graphs import export_function
from qonnx_tools.frontends.usage import Usage
from qonnx_tools.graph.reader import metadata_of
from qonnx_tools.graph.sample_rate import SAMPLE_RATE_KEY
from qonnx_tools.graph.state import record_state

_REMEDY = "Replace the layer at fault, or compute it outside the model."


def export_keras(model: Any, place: str, usage: Usage) -> onnx.ModelProto:
    if not getattr(model, "inputs", None):
        raise QonnxError(
            f"{place}: does not declare its inputs. Wrap it: x = keras.Input(shape); keras.Model(x, model(x))."
        )
    keras = sys.modules.get("keras")
    with explained(place, "cannot be exported to ONNX", _REMEDY):
        if keras and isinstance(model, keras.Model) and keras.backend.backend() != "tensorflow":
            return _export_from_other_backend(keras, model, place)
        require(place, "keras", "tensorflow", "tf2onnx")
        return _export_from_tensorflow(model, place)


def _export_from_tensorflow(model: Any, place: str) -> onnx.ModelProto:
    import tensorflow as tf

    def call(inputs: Any) -> list[Any]:
        packed = tf.nest.pack_sequence_as(model.input, list(inputs)) if len(inputs) > 1 else inputs[0]
        return list(tf.nest.flatten(model(packed, training=False)))

    def call_with_state(*tensors: Any) -> list[Any]:
        with stateful.explicit(tensors[len(model.inputs) :]) as state:
            return call(tensors[: len(model.inputs)]) + state

    stateful = StatefulLayers(model)
    # A stateful model is built for its training batch, but a device follows one stream.
    streams = stateful.variables[0].shape[0] if stateful.variables else 1
    signature = [
        tf.TensorSpec((1, *tensor.shape[1:]) if stateful.variables else tuple(tensor.shape), tensor.dtype)
        for tensor in (*model.inputs, *stateful.variables)
    ]
    with plain_layer_normalization(model), plain_categories(model):
        proto = export_function(call_with_state, signature)
    inputs = [*_input_names(model), *(f"{name}_in" for name in stateful.names)]
    outputs = [*_output_names(model), *(f"{name}_out" for name in stateful.names)]
    tidy(proto, inputs, outputs, place)
    pairs = zip(proto.graph.input[len(model.inputs) :], proto.graph.output[len(model.outputs) :], strict=True)
    metadata = metadata_of(proto)
    record_state(metadata, {before.name: after.name for before, after in pairs})
    onnx.helper.set_model_props(proto, metadata | _sample_rate(model))

    def run(step: Step) -> Step:
        if streams == 1:
            return [output.numpy() for output in call([tf.constant(array) for array in step])]
        return [output.numpy()[:1] for output in call([tf.repeat(array, streams, axis=0) for array in step])]

    given = signature[: len(model.inputs)]
    dtypes = [spec.dtype.name for spec in given]
    steps = probes([spec.shape for spec in given], dtypes, dynamic_size_for(proto), _looks_up_indices(model))
    with stateful.cleared():
        confirm_export(proto, steps, [run(step) for step in steps], place)
    return proto


def _export_from_other_backend(keras: Any, model: Any, place: str) -> onnx.ModelProto:
    if any(getattr(layer, "stateful", False) for layer in model._flatten_layers()):
        raise QonnxError(f"{place}: stateful layers need the TensorFlow backend. Set KERAS_BACKEND=tensorflow.")

    def run(step: Step) -> Step:
        packed = keras.tree.pack_sequence_as(model.input, step) if len(step) > 1 else step[0]
        return [keras.ops.convert_to_numpy(output) for output in keras.tree.flatten(model(packed, training=False))]

    dtypes = [np.dtype(tensor.dtype) for tensor in model.inputs]
    steps = probes([tensor.shape for tensor in model.inputs], dtypes, may_be_indices=_looks_up_indices(model))
    wanted = [run(step) for step in steps]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        model.export(str(path), format="onnx", verbose=False)
        proto = onnx.load(path)
    tidy(proto, _input_names(model), _output_names(model), place)
    confirm_export(proto, steps, wanted, place)
    return proto


def _sample_rate(model: Any) -> dict[str, str]:
    """As metadata, if the model's MelSpectrogram layers agree on one."""
    rates = {
        int(layer.sampling_rate)
        for layer in model._flatten_layers()
        if type(layer).__name__ == "MelSpectrogram" and hasattr(layer, "sampling_rate")
    }
    return {SAMPLE_RATE_KEY: str(*rates)} if len(rates) == 1 else {}


def _looks_up_indices(model: Any) -> bool:
    """Inputs are floats unless they are declared otherwise, even those of an embedding."""
    kinds = {kind.__name__ for layer in model._flatten_layers() for kind in type(layer).__mro__}
    return not kinds.isdisjoint(("CategoryEncoding", "Embedding"))


def _input_names(model: Any) -> list[str]:
    return _names(getattr(model, "input", None), model.inputs)


def _output_names(model: Any) -> list[str]:
    return _names(getattr(model, "output", None), model.outputs)


def _names(structure: Any, tensors: list[Any]) -> list[str]:
    """The keys of a dict of tensors, in the order in which Keras flattens it, or else the names of their layers."""
    if isinstance(structure, dict) and len(structure) == len(tensors):
        keys = {id(tensor): key for key, tensor in structure.items()}
        return [str(keys.get(id(tensor), tensor.name)) for tensor in tensors]
    return [tensor._keras_history[0].name for tensor in tensors]
