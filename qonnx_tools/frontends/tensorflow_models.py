"""Exporting a SavedModel, a frozen graph or a concrete function."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends.comparison import Step, check_export, probes_for
from qonnx_tools.frontends.explicit_state import declare_state, state_names
from qonnx_tools.frontends.exported import tidy
from qonnx_tools.frontends.frameworks import EXPORT_FAILURE, REPLACE_LAYER, explained, require
from qonnx_tools.frontends.graph_defs import ends_of, node_name
from qonnx_tools.frontends.tensorflow_files import SAVED_MODEL, read_frozen_graph, read_saved_model
from qonnx_tools.frontends.tensorflow_freezing import freeze
from qonnx_tools.frontends.tensorflow_graphs import export_graph, variables_restored
from qonnx_tools.frontends.usage import Usage
from qonnx_tools.frontends.wav_input import replace_decoder
from qonnx_tools.graph.readable import check_readable
from qonnx_tools.graph.reader import all_graphs, metadata_of

_CALLS = re.compile(r"\b(Stateful)?PartitionedCall(_\d+)?/")
"""What inlining puts before the names of the user's layers."""


def export_tensorflow_file(path: Path, usage: Usage) -> onnx.ModelProto:
    """Of a SavedModel's folder, the graph in that, or a frozen graph."""
    place = str(path)
    file = path / SAVED_MODEL if path.is_dir() else path
    if path.is_dir() and not file.exists():
        inner = sorted(each.parent.name for each in path.glob(f"*/{SAVED_MODEL}"))
        advice = f"Give {path / inner[-1]}." if inner else "Give the file of the model."
        raise QonnxError(f"{place}: a folder, but no SavedModel, as it has no {SAVED_MODEL}. {advice}")
    check_readable(file)
    require(place, "keras", "tensorflow", "tf2onnx")
    stored = read_saved_model(file.parent, usage) if file.name == SAVED_MODEL else read_frozen_graph(file, usage)
    metadata = replace_decoder(stored, usage, place)
    with explained(place, "TensorFlow cannot load it", "Save it again with a current TensorFlow."):
        function = stored.function()
    return _export(function, list(stored.inputs), list(stored.outputs), metadata, place, usage)


def export_concrete_function(function: Any, place: str, usage: Usage) -> onnx.ModelProto:
    require(place, "keras", "tf2onnx")
    inputs = [node_name(tensor) for tensor in ends_of(function)[0]]
    results = function.structured_outputs
    count = len(function.outputs)
    if isinstance(results, dict) and len(results) == count:
        outputs = sorted(results)
    else:
        outputs = ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
    return _export(function, inputs, outputs, {}, place, usage)


def _export(
    function: Any, inputs: list[str], outputs: list[str], metadata: dict[str, str], place: str, usage: Usage
) -> onnx.ModelProto:
    import tensorflow as tf

    def run(steps: Sequence[Step]) -> list[Step]:
        results = []
        with variables_restored(function.graph.variables):
            for step in steps:
                given = function._call_flat([tf.constant(array) for array in step], function.captured_inputs)
                results.append([output.numpy() for output in tf.nest.flatten(given) if output is not None])
        return results

    with explained(place, EXPORT_FAILURE, REPLACE_LAYER):
        frozen = freeze(function, place)
        proto = export_graph(frozen)
        for graph in all_graphs(proto.graph):
            for node in graph.node:
                node.name = _CALLS.sub("", node.name)
        state_inputs, state_outputs = state_names(list(frozen.state))
        tidy(proto, [*inputs, *state_inputs], [*outputs, *state_outputs], place)
        onnx.helper.set_model_props(proto, metadata_of(proto) | metadata)
        declare_state(proto, list(frozen.state.values()))
        check_export(proto, frozen.run if frozen.is_widened else run, probes_for(proto, usage), usage, place)
    return proto
