"""The scale and offset that turn the codes of an output into its real values, in float after the last quantizer."""

import json
from collections.abc import Iterable

from qonnx_tools.graph import Model, Node, Value, producer
from qonnx_tools.ops.affine import affine_input

SCALED_OUTPUTS_KEY = "qonnx_tools.scaled_outputs"
"""Metadata: a JSON list of the outputs whose last Mul and Add are no layer."""


def scaled_outputs(model: Model) -> list[str]:
    return list(json.loads(model.metadata.get(SCALED_OUTPUTS_KEY, "[]")))


def record_scaled_outputs(model: Model, names: Iterable[str]) -> None:
    model.metadata[SCALED_OUTPUTS_KEY] = json.dumps(sorted({*scaled_outputs(model), *names}))


def postlude(model: Model, output: Value) -> list[Node]:
    """In running order. Empty for an ordinary output."""
    nodes: list[Node] = []
    if output.name not in scaled_outputs(model):
        return nodes
    value = output
    for op in ("Add", "Mul"):
        node = producer(value)
        if node and node.op == op and (source := affine_input(node)):
            nodes.insert(0, node)
            value = source
    return nodes


def before_postlude(model: Model, output: Value) -> Value:
    """The tensor that gets the output's quantizer."""
    nodes = postlude(model, output)
    source = affine_input(nodes[0]) if nodes else None
    return output if source is None else source
