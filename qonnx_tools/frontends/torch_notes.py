"""What PyTorch's ONNX exporter dropped from a model, by the notes that it leaves in the file.

It keeps no write to a buffer, and its nodes do not show that a normalization was in training mode.
"""

import re

import onnx

from qonnx_tools.errors import QonnxError, some_of
from qonnx_tools.frontends.usage import WARNING_KEY
from qonnx_tools.graph.reader import all_graphs, metadata_of

_SIGNATURE_KEY = "pkg.torch.export.ExportedProgram.graph_signature"
_SOURCE_LINE_KEY = "pkg.torch.onnx.fx_node"
_PLACEHOLDER = re.compile(r"(\w+): (?:BUFFER|PARAMETER) target='(.*?)'")
_UPDATED = re.compile(r"(?:BUFFER|PARAMETER)_MUTATION target='(.*?)'")
_TRAINING_STATISTIC = re.compile(r"%(\w+running_var), True\b")
"""The argument after the running variance says whether a normalization uses that of its input instead."""
_KEEP_STATE = "Give the model as a .pt2 file, from torch.export.save(): then what it updates becomes state."


def with_notes_heeded(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Refuses a file that is not the model it was exported from. The argument is never changed."""
    signature = "".join(entry.value for entry in proto.graph.metadata_props if entry.key == _SIGNATURE_KEY)
    buffers = dict(_PLACEHOLDER.findall(signature))
    source = _source_lines(proto)
    if statistics := [buffers[name] for name in _TRAINING_STATISTIC.findall(source) if name in buffers]:
        layer = statistics[0].rpartition(".")[0]
        raise QonnxError(
            f'the layer "{layer}" was exported in training mode. Call model.eval() before torch.onnx.export().'
        )
    updated = _UPDATED.findall(signature)
    if not updated:
        return proto
    # Equal constants are merged under one name, so the inputs of the nodes do not tell what is read.
    read = {buffers.get(name) for name in re.findall(r"%(\w+)", source)}
    if frozen := [name for name in updated if name in read]:
        raise QonnxError(f"forward updates {some_of(frozen)}, which torch.onnx.export() made constant. {_KEEP_STATE}")
    # The exporter's optimizer may have folded a read away, with its note.
    warning = (
        f"forward updates {some_of(updated)}, which torch.onnx.export() dropped. If an output depends on that, this"
        f" file is wrong. {_KEEP_STATE}"
    )
    warned = onnx.ModelProto()
    warned.CopyFrom(proto)
    onnx.helper.set_model_props(warned, metadata_of(proto) | {WARNING_KEY: warning})
    return warned


def _source_lines(proto: onnx.ModelProto) -> str:
    """Those of the traced program that the nodes were made from."""
    nodes = [node for graph in all_graphs(proto.graph) for node in graph.node]
    return "\n".join(entry.value for node in nodes for entry in node.metadata_props if entry.key == _SOURCE_LINE_KEY)
