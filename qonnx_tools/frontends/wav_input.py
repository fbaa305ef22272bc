"""Making samples the input of a TensorFlow graph that starts by decoding a WAV file."""

from typing import Any

import numpy as np
import onnx

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends.graph_defs import StoredGraph, become, constant, placeholder
from qonnx_tools.frontends.usage import WARNING_KEY, Usage
from qonnx_tools.graph.sample_rate import SAMPLE_RATE_KEY

_USUAL_RATE = 16000
"""That of the Speech Commands data, and the default of the scripts that write these graphs."""


def replace_decoder(stored: StoredGraph, usage: Usage, place: str) -> dict[str, str]:
    """Returns the export's metadata. The graph takes the sample rate from each file, so only the data can tell it."""
    decoders = [node for node in stored.graph.node if node.op == "DecodeWav"]
    if not decoders:
        return {}
    if len(decoders) > 1:
        raise QonnxError(f'{place}: "{decoders[1].name}" decodes a second file. Save the model with samples as inputs.')
    (decoder,) = decoders
    name = decoder.name
    length, channels = (
        decoder.attr[key].i if key in decoder.attr else -1 for key in ("desired_samples", "desired_channels")
    )
    channels = max(channels, 1)
    shape = [1, length] if channels == 1 else [1, length, channels]

    rate = usage.read_data(_taking(name, shape)).sample_rate
    rate_readers = [node for node in stored.graph.node if f"{name}:1" in node.input]
    _take_samples(stored, decoder, shape, channels)
    constant(stored.graph.node.add(name=f"{name}/sample_rate"), np.int32(rate or _USUAL_RATE))
    for node in rate_readers:
        node.input[:] = [f"{name}/sample_rate" if tensor == f"{name}:1" else tensor for tensor in node.input]
    if not rate_readers:
        return {}
    metadata = {SAMPLE_RATE_KEY: str(rate or _USUAL_RATE)}
    if not rate:
        metadata[WARNING_KEY] = (
            f'"{name}" reads the sample rate from a sound file, so the model is converted for {_USUAL_RATE} Hz. For'
            " another rate, give sound files as `calibration:`."
        )
    return metadata


def _take_samples(stored: StoredGraph, decoder: Any, shape: list[int], channels: int) -> None:
    """The decoder gives [samples, channels], with no batch."""
    import tensorflow as tf

    name = decoder.name
    placeholder(stored.graph.node.add(name=f"{name}/samples"), tf.float32.as_datatype_enum, shape)
    constant(stored.graph.node.add(name=f"{name}/shape"), np.array([shape[1], channels], np.int32))
    become(decoder, "Reshape", [f"{name}/samples", f"{name}/shape"], tf.float32.as_datatype_enum)
    stored.inputs = {name: f"{name}/samples:0"} | stored.inputs


def _taking(name: str, shape: list[int]) -> onnx.ModelProto:
    """A model with that input, to read the data for."""
    value = onnx.helper.make_tensor_value_info(
        name, onnx.TensorProto.FLOAT, [size if size > 0 else None for size in shape]
    )
    return onnx.helper.make_model(onnx.helper.make_graph([], "sound", [value], [onnx.ValueInfoProto(name=name)]))
