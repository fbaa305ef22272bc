"""Reading ONNX files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph.limits import MAX_MODEL_BYTES
from qonnx_tools.graph.readable import check_readable
from qonnx_tools.graph.reader import all_graphs


def load_onnx(path: Path) -> onnx.ModelProto:
    """The model with its external data, which must lie in its own folder or below."""
    check_readable(path)
    size = path.stat().st_size
    _check_model_size(path, size)
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise QonnxError(f"{path}: not an ONNX model, or a truncated one. Export it again.") from error
    # A file that is cut off between two fields still parses.
    if not (proto.graph.output and proto.opset_import):
        raise QonnxError(
            f"{path}: not an ONNX model, or a truncated one: it has no graph or no opset. Export it again."
        )
    _repair_text(proto)
    for tensor in _tensors(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            size += _load_external(path, tensor, size)
    return proto


def _repair_text(message: Any) -> None:
    """protobuf hands over bytes where a name or a doc string is not UTF-8, and then refuses to take them back."""
    for field in message.DESCRIPTOR.fields:
        if field.type == field.TYPE_MESSAGE:
            content = getattr(message, field.name)
            is_repeated = not hasattr(content, "DESCRIPTOR")
            if is_repeated:
                for child in content:
                    _repair_text(child)
            elif message.HasField(field.name):
                _repair_text(content)
        elif field.type == field.TYPE_STRING:
            content = getattr(message, field.name)
            if isinstance(content, bytes):
                setattr(message, field.name, content.decode(errors="backslashreplace"))
            elif not isinstance(content, str) and any(isinstance(item, bytes) for item in content):
                content[:] = [
                    item.decode(errors="backslashreplace") if isinstance(item, bytes) else item for item in content
                ]


def _check_model_size(path: Path, size: int) -> None:
    if size > MAX_MODEL_BYTES:
        raise QonnxError(f"{path}: the model is larger than {MAX_MODEL_BYTES // 2**20:,} MiB, which is the limit.")


def _tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    graphs = list(all_graphs(proto.graph))
    yield from (tensor for graph in graphs for tensor in graph.initializer)
    nodes = [node for graph in graphs for node in graph.node]
    nodes += [node for function in proto.functions for node in function.node]
    yield from (attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t"))


def _load_external(path: Path, tensor: onnx.TensorProto, bytes_so_far: int) -> int:
    """Returns how many bytes it has added to the model."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    subject = f'{path}: the data of "{tensor.name}"'
    file = None if "\0" in location else (path.parent / location).resolve()
    if file is None or not file.is_relative_to(path.parent.resolve()):
        raise QonnxError(
            f'{subject} is in "{location}", outside the model\'s folder. Save the model with its data beside it.'
        )
    if not file.is_file():
        raise QonnxError(f'{subject} is in "{location}", which is missing. Copy that file next to the model.')
    check_readable(file)
    size = file.stat().st_size
    start = entries.get("offset", "0")
    length = entries.get("length")
    if not (start.isdecimal() and (length or "0").isdecimal()) or int(start) + int(length or 0) > size:
        raise QonnxError(f'{subject} does not lie within "{location}", which may be truncated. Copy that file again.')
    count = int(length) if length else size - int(start)
    _check_model_size(path, bytes_so_far + count)
    with file.open("rb") as stream:
        stream.seek(int(start))
        tensor.raw_data = stream.read(count)
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")
    return count
