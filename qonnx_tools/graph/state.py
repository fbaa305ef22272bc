"""How a model says which of its inputs and outputs are state, and running it on that state."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
import onnx

from qonnx_tools.errors import QonnxError, did_you_mean
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.model import Model
from qonnx_tools.graph.nodes import shape_of
from qonnx_tools.graph.reader import metadata_of
from qonnx_tools.graph.runtime import Session

STATE_KEY = "qonnx_tools.state"
"""Metadata: a JSON object. State is all zeros after a reset."""


def state_pairs(metadata: Mapping[str, str]) -> dict[str, str]:
    """Each input that holds state, and the output that holds its next value."""
    return dict(json.loads(metadata.get(STATE_KEY, "{}")))


def recorded_state(proto: onnx.ModelProto) -> dict[str, str]:
    return state_pairs(metadata_of(proto))


def record_state(metadata: dict[str, str], pairs: Mapping[str, str]) -> None:
    if pairs:
        metadata[STATE_KEY] = json.dumps(pairs)


def require_state_names(pairs: Mapping[str, str], inputs: Collection[str], outputs: Collection[str]) -> None:
    for kind, names, known in (("input", pairs.keys(), inputs), ("output", pairs.values(), outputs)):
        for name in names:
            if name not in known:
                raise QonnxError(f'state: the model has no {kind} "{name}". {did_you_mean(name, known)}')


def run_with_state(
    model: Model, feeds: Iterable[Mapping[str, Array]], pairs: Mapping[str, str], recordings: Array | None = None
) -> Iterator[tuple[dict[str, Array], dict[str, Array]]]:
    """The complete feed and the outputs of each call. State is reset where the recording changes."""
    session = Session(model.to_proto())
    zeros = {value.name: np.zeros(shape_of(value), value.dtype) for value in model.inputs if value.name in pairs}
    state = zeros
    for index, given in enumerate(feeds):
        if recordings is not None and index > 0 and recordings[index] != recordings[index - 1]:
            state = zeros
        feed = {**state, **given}
        outputs = session.run(feed)
        yield feed, outputs
        state = {name: outputs[source].reshape(zeros[name].shape) for name, source in pairs.items()}
