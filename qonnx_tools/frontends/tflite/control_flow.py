"""Branches, and operators that a subgraph defines."""

from qonnx_tools.frontends.rewriter import Operand, integers
from qonnx_tools.frontends.tflite.codes import dequantized, quantized, real_type
from qonnx_tools.frontends.tflite.flatbuffer import Tensor
from qonnx_tools.frontends.tflite.graph import as_array, is_constant
from qonnx_tools.frontends.tflite.layer import Layer, Stored, translates


@translates("STABLEHLO_COMPOSITE")
def composite(layer: Layer) -> list[Stored]:
    definition = layer.scope.file.subgraphs[layer.option("decompositionSubgraphIndex")]
    return [*map(Stored, layer.scope.inner().call(definition, map(layer.stored, layer.indices)))]


@translates("IF")
def branch(layer: Layer) -> list[Stored]:
    """Both branches are computed, and the condition chooses among their results and among what they assign."""
    scope = layer.scope
    graph = layer.graph
    condition = layer.add("Reshape", layer.stored(0), integers([]))
    arguments = [layer.stored(index) for index in layer.indices[1:]]
    taken, other = (scope.file.subgraphs[layer.option(f"{key}SubgraphIndex")] for key in ("then", "else"))
    if is_constant(condition):
        return [*map(Stored, scope.inner().call(taken if as_array(condition) else other, arguments))]

    def choose(first: Operand, second: Operand, tensor: Tensor) -> Operand:
        graph.layer = layer.operator.name
        first, second = (dequantized(graph, each, tensor) for each in (first, second))
        return quantized(graph, graph.select(condition, first, second, real_type(tensor)), tensor)

    if_taken, if_other = scope.state.branch(), scope.state.branch()
    first = scope.inner(state=if_taken).call(taken, arguments)
    second = scope.inner(state=if_other).call(other, arguments)
    for key in if_taken.current | if_other.current:
        like = scope.state.tensors[key]
        values = if_taken.read(key, like), if_other.read(key, like)
        scope.state.write(key, values[0] if values[0] is values[1] else choose(*values, like), like)
    return [Stored(choose(*each)) for each in zip(first, second, layer.operator.outputs, strict=True)]
