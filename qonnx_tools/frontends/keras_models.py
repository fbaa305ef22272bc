"""Exporting a Keras 2 or Keras 3 model."""

import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends.comparison import Step, check_export, probe_sets, probes_for
from qonnx_tools.frontends.explicit_state import declare_state, state_names
from qonnx_tools.frontends.exported import tidy
from qonnx_tools.frontends.frameworks import EXPORT_FAILURE, REPLACE_LAYER, Layers, explained, require
from qonnx_tools.frontends.keras_categories import plain_categories
from qonnx_tools.frontends.keras_layers import plain_layer_normalization, whole_tracebacks
from qonnx_tools.frontends.keras_state import StatefulLayers
from qonnx_tools.frontends.tensorflow_freezing import freeze
from qonnx_tools.frontends.tensorflow_graphs import export_graph, trace, variables_restored
from qonnx_tools.frontends.usage import Usage
from qonnx_tools.graph.reader import metadata_of
from qonnx_tools.graph.sample_rate import SAMPLE_RATE_KEY


def export_keras(model: Any, place: str, usage: Usage) -> onnx.ModelProto:
    if not getattr(model, "inputs", None):
        raise QonnxError(
            f"{place}: does not declare its inputs. Wrap it: x = keras.Input(shape); keras.Model(x, model(x))."
        )
    keras = sys.modules.get("keras")
    with explained(place, EXPORT_FAILURE, REPLACE_LAYER, _layers(model)), whole_tracebacks(keras):
        if keras and isinstance(model, keras.Model) and keras.backend.backend() != "tensorflow":
            return _export_from_other_backend(keras, model, place, usage)
        require(place, "keras", "tensorflow", "tf2onnx")
        proto = _export_from_tensorflow(model, place, usage)
        return _export_in_float16(model, place, usage) or proto


def _export_in_float16(model: Any, place: str, usage: Usage) -> onnx.ModelProto | None:
    """tf2onnx picks other nodes for float16, and stored statistics name those. So it is kept where it is accurate.

    The data has no say in that, as a run that loads statistics may have none.
    """
    if any(layer.compute_dtype == "float16" for layer in model._flatten_layers()):
        with suppress(QonnxError), explained(place, EXPORT_FAILURE, REPLACE_LAYER):
            return _export_from_tensorflow(model, place, Usage(shapes=usage.shapes), widens=False)
    return None


def _export_from_tensorflow(model: Any, place: str, usage: Usage, widens: bool = True) -> onnx.ModelProto:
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
        traced = trace(call_with_state, signature)
    frozen = freeze(traced, place, widens)
    proto = export_graph(frozen)
    state_inputs, state_outputs = state_names([*stateful.names, *frozen.state])
    tidy(proto, [*_input_names(model), *state_inputs], [*_output_names(model), *state_outputs], place)
    zeros = [np.zeros(spec.shape, np.float32) for spec in signature[len(model.inputs) :]]
    declare_state(proto, [*zeros, *frozen.state.values()])
    onnx.helper.set_model_props(proto, metadata_of(proto) | _sample_rate(model))

    def run_step(step: Step) -> Step:
        if streams == 1:
            return [output.numpy() for output in call([tf.constant(array) for array in step])]
        return [output.numpy()[:1] for output in call([tf.repeat(array, streams, axis=0) for array in step])]

    def run(steps: Sequence[Step]) -> list[Step]:
        if frozen.is_widened:
            return frozen.run(steps, zeros)
        with variables_restored([*traced.graph.variables, *stateful.variables]):
            stateful.clear()
            return [run_step(step) for step in steps]

    check_export(proto, run, _suited(model, probes_for(proto, usage)), usage, place, _layers(model))
    return proto


def _export_from_other_backend(keras: Any, model: Any, place: str, usage: Usage) -> onnx.ModelProto:
    if any(getattr(layer, "stateful", False) for layer in model._flatten_layers()):
        raise QonnxError(f"{place}: stateful layers need the TensorFlow backend. Set KERAS_BACKEND=tensorflow.")

    def run(step: Step) -> Step:
        packed = keras.tree.pack_sequence_as(model.input, step) if len(step) > 1 else step[0]
        return [keras.ops.convert_to_numpy(output) for output in keras.tree.flatten(model(packed, training=False))]

    dtypes = [np.dtype(tensor.dtype) for tensor in model.inputs]
    made_up = _suited(model, probe_sets([tensor.shape for tensor in model.inputs], dtypes))
    run(made_up[-1][-1])  # Only a model that has been called can be exported.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        model.export(str(path), format="onnx", verbose=False)
        proto = onnx.load(path)
    tidy(proto, _input_names(model), _output_names(model), place)
    check_export(proto, lambda steps: [run(step) for step in steps], made_up, usage, place, _layers(model))
    return proto


def _sample_rate(model: Any) -> dict[str, str]:
    """As metadata, if the model's MelSpectrogram layers agree on one."""
    rates = {
        int(layer.sampling_rate)
        for layer in model._flatten_layers()
        if type(layer).__name__ == "MelSpectrogram" and hasattr(layer, "sampling_rate")
    }
    return {SAMPLE_RATE_KEY: str(*rates)} if len(rates) == 1 else {}


def _layers(model: Any) -> Layers:
    return {id(layer): layer.name for layer in model._flatten_layers(include_self=False)}


def _suited(model: Any, probes: list[list[Step]]) -> list[list[Step]]:
    """Inputs are floats unless they are declared otherwise, and not every layer objects to an index that it lacks."""
    kinds = {kind.__name__ for layer in model._flatten_layers() for kind in type(layer).__mro__}
    return probes if kinds.isdisjoint(("CategoryEncoding", "Embedding")) else probes[::-1]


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
