"""What the values of an ONNX file depend on, before it is loaded."""

from collections.abc import Callable, Collection, Iterable

import onnx

from qonnx_tools.graph.reader import constants_in, declared_shape, names_read


def needed_names(graph: onnx.GraphProto, results: Iterable[str], stops_at: Callable[[str], bool]) -> set[str]:
    """The results and all that they are computed from, back to the inputs or to the values that the search stops at."""
    producers = {name: node for node in graph.node for name in node.output}
    found = set[str]()
    pending = list(results)
    while pending:
        name = pending.pop()
        if name in found:
            continue
        found.add(name)
        if name in producers and not stops_at(name):
            pending += names_read([producers[name]])
    return found


def unused_inputs(
    graph: onnx.GraphProto, state: Collection[str], outputs: Collection[str] = (), is_thorough: bool = True
) -> set[str]:
    """The inputs, other than state, that no output depends on. `outputs` stand in for the graph's own.

    Exporters drop an input that nothing reads, so authors keep one by adding `0 * input` to a result. That is no
    dependence, unless the input has dynamic sizes, on which the product's shape depends. Nor is reading a fixed shape.

    Unless `is_thorough`, such an input counts as used, and so does any with dynamic sizes. Statistics from before
    inputs were set aside carry a digest of those products, and of the sizes that the data had.

    A model that depends on none of its inputs keeps them all, since its data then says how often it is called.
    """
    weights = {tensor.name for tensor in graph.initializer}
    fed = {value.name: value for value in graph.input if value.name not in weights and value.name not in state}
    results = outputs or [value.name for value in graph.output]
    read = fed.keys() & needed_names(graph, results, lambda _: False)
    dynamic = {name for name, value in fed.items() if not _has_fixed_sample(value)}
    if is_thorough:
        known = _products_with_zero(graph) | _fixed_measures(graph)
        used = read & (dynamic | needed_names(graph, results, known.__contains__))
    else:
        used = read | dynamic
    return fed.keys() - used if used else set()


def _products_with_zero(graph: onnx.GraphProto) -> set[str]:
    products = [node for node in graph.node if node.op_type == "Mul" and not node.domain]
    factors = constants_in(graph, names_read(products))
    zeros = {name for name, values in factors.items() if not values.any()}
    return {name for node in products if zeros.intersection(node.input) for name in node.output}


def _fixed_measures(graph: onnx.GraphProto) -> set[str]:
    """The shapes and sizes of the inputs that have no dynamic size."""
    fixed = {
        value.name for value in graph.input if all(isinstance(size, int) for size in declared_shape(value) or [None])
    }
    measures = [node for node in graph.node if node.op_type in ("Shape", "Size") and not node.domain]
    return {name for node in measures if fixed.issuperset(node.input) for name in node.output}


def _has_fixed_sample(value: onnx.ValueInfoProto) -> bool:
    shape = declared_shape(value)
    return shape is not None and all(isinstance(size, int) for size in shape[1:])
