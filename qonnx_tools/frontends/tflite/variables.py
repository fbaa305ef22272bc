"""Resource variables, in which streaming models keep their past frames."""

import numpy as np

from qonnx_tools.frontends.tflite.flatbuffer import CannotReadError, File, Operator
from qonnx_tools.frontends.tflite.graph import Graph, as_array, is_constant
from qonnx_tools.frontends.tflite.layer import FROM_SOURCE, Layer, Result, Stored, translates
from qonnx_tools.frontends.tflite.state import State


def _variable_name(handle: Operator) -> str:
    parts = (handle.options.get(key) for key in ("container", "sharedName"))
    return "/".join(part.decode(errors="replace") for part in parts if part)


@translates("VAR_HANDLE")
def handle(layer: Layer) -> Stored:
    return Stored(np.array(_variable_name(layer.operator), object))


@translates("READ_VARIABLE")
def read(layer: Layer) -> Stored:
    name = layer.constant(0).item()
    state = layer.scope.state
    if name in state.initial and not _may_change(name, layer.scope.file):
        return Stored(state.initial[name])
    return Stored(state.read(name, layer.output))


@translates("ASSIGN_VARIABLE")
def assign(layer: Layer) -> list[Result]:
    layer.scope.state.write(layer.constant(0).item(), layer.stored(1), layer.input(1))
    return []


@translates("CALL_ONCE")
def initialize(layer: Layer) -> list[Result]:
    graph = Graph()
    first = State(graph)
    layer.scope.inner(graph, first).call(layer.scope.file.subgraphs[layer.option("initSubgraphIndex")], [])
    for name, value in first.current.items():
        if not is_constant(value):
            raise CannotReadError(f'the first value of the variable "{name}" is no constant. {FROM_SOURCE}')
        layer.scope.state.initial[name] = as_array(value)
    return []


def _may_change(name: str, file: File) -> bool:
    """Whether anything but an initialization assigns to it. A handle that a body is given may be that of any."""
    operators = [operator for subgraph in file.subgraphs for operator in subgraph.operators]
    initializing = {each.options["initSubgraphIndex"] for each in operators if each.kind == "CALL_ONCE"}
    names = {each.outputs[0]: _variable_name(each) for each in operators if each.kind == "VAR_HANDLE"}
    for index, subgraph in enumerate(file.subgraphs):
        targets = [each.inputs[0] for each in subgraph.operators if each.kind == "ASSIGN_VARIABLE"]
        if index not in initializing and any(target and names.get(target, name) == name for target in targets):
            return True
    return False
