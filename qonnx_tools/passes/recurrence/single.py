"""One step of a cell in primitive operators, between inputs and outputs that are named as state."""

from qonnx_tools.graph import Model, Node, Value, constant_of, is_op, present, producer, readers, shape_of
from qonnx_tools.graph.bodies import copy_node
from qonnx_tools.graph.folding import is_pure
from qonnx_tools.graph.state import state_pairs
from qonnx_tools.passes.log import PassLog
from qonnx_tools.passes.recurrence.cell import Cell
from qonnx_tools.passes.rules.axes import reshape


def wrap_single_step(model: Model, log: PassLog) -> None:
    """Makes it a Scan of one step, so that its gates and its state get the precision that they have in any other."""
    ends = {value.name: value for value in (*model.inputs, *model.outputs)}
    pairs = [(ends[a], ends[b]) for a, b in state_pairs(model.metadata).items() if a in ends and b in ends]
    nodes = _between(model, pairs)
    ops = {node.op for node in nodes}
    is_cell = "Gemm" in ops and ops & {"HardSigmoid", "Sigmoid", "Tanh"} and "Conv" not in ops
    if not is_cell or not all(map(is_pure, nodes)) or any(shape_of(a) != shape_of(b) for a, b in pairs):
        return
    inside = set(map(id, nodes))
    name = model.names.fresh_node("step")
    cell = Cell(model, name, 1)
    inner = {given.name: cell.state(given, given.name) for given, _ in pairs}
    for node in nodes:
        for value in present(node.inputs):
            if value.name not in inner and constant_of(value) is None:
                inner[value.name] = cell.scanned(reshape(model, value, (1, *shape_of(value)), name), value.name)
        results = copy_node(cell.body, node, [inner.get(value.name, value) for value in node.inputs])
        inner.update((old.name, new) for old, new in zip(node.outputs, results, strict=True))
    states = {source.name for _, source in pairs}
    shown = [
        value
        for node in nodes
        for value in present(node.outputs)
        if value.name not in states and (model.is_output(value) or any(id(x) not in inside for x in readers(value)))
    ]
    finals, sequences = cell.finish([inner.get(b.name, b) for _, b in pairs], [inner[value.name] for value in shown])
    for value, result in zip([*(source for _, source in pairs), *shown], [*finals, *sequences], strict=True):
        model.replace(value, reshape(model, result, shape_of(value), name))
    model.refresh()
    log.changed(f"the {len(nodes)} nodes that update the state", "written as a Scan of one step")


def _between(model: Model, pairs: list[tuple[Value, Value]]) -> list[Node]:
    """The nodes on the way from old state to new, and the products of the input that are added on that way."""
    after = {given.name for given, _ in pairs}
    before = {source.name for _, source in pairs}
    for node in model.nodes:
        if any(value.name in after for value in node.inputs):
            after.update(value.name for value in present(node.outputs))
    for node in reversed(model.nodes):
        if any(value.name in before for value in node.outputs):
            before.update(value.name for value in present(node.inputs))
    on_the_way = after & before
    found = {id(node): node for node in model.nodes if any(value.name in on_the_way for value in node.outputs)}
    added = [producer(x) for node in found.values() if node.op == "Add" for x in node.inputs if model.only_reader(x)]
    chosen = {*found, *(id(node) for node in added if is_op(node, "Gemm"))}
    return [node for node in model.nodes if id(node) in chosen] if all(b.name in after for _, b in pairs) else []
