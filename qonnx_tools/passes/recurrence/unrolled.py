"""Rolling up a cell that the exporter repeated for every step."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, constant_of, evaluate_node, is_op, producer, readers, shape_of
from qonnx_tools.graph.bodies import copy_node
from qonnx_tools.graph.folding import is_pure
from qonnx_tools.graph.nodes import dependencies
from qonnx_tools.passes.log import PassLog
from qonnx_tools.passes.recurrence.cell import Cell
from qonnx_tools.passes.recurrence.columns import Column, Key, Steps, alike, inputs_of, key_of, outputs_of
from qonnx_tools.passes.rules.axes import reshape
from qonnx_tools.passes.rules.selections import Selection, Tracer, selects

_FEWEST_STEPS = 2
_DEEPEST_STEP = 64


def roll_cells(model: Model, log: PassLog) -> None:
    while found := _first_cell(model):
        anchor, steps, extra = found
        subject = f'{anchor.op} "{anchor.name}"'
        count = _roll(model, steps, _FirstStep.of(steps, extra), anchor.name)
        model.refresh()
        _collapse_stacks(model)
        model.refresh()
        log.changed(subject, f"the {count} steps that repeat it are one Scan")


def _first_cell(model: Model) -> tuple[Node, Steps, dict[Key, Value]] | None:
    for chain, depth in _chains(model):
        if found := _match(model, chain, depth):
            return found
    return None


def _chains(model: Model) -> Iterator[tuple[list[Node], dict[str, int]]]:
    """Products with the same weights that each depend on the one before, and how many of them each value follows."""
    groups = defaultdict(list)
    for node in model.nodes:
        if is_op(node, "Gemm", "MatMul") and (weights := constant_of(node.inputs[1])) is not None:
            groups[weights.shape, weights.tobytes()].append(node)
    order = _order(model)
    # A layer's last step comes before the last step of whatever reads it.
    for group in sorted((x for x in groups.values() if len(x) >= _FEWEST_STEPS), key=lambda x: order[id(x[-1])]):
        members = set(map(id, group))
        depth = defaultdict[str, int](int)
        for node in model.nodes:
            level = max((depth[value.name] for value in dependencies(node)), default=0)
            if id(node) in members:
                level += 1
            depth.update((value.name, level) for value in node.outputs if value.name)
        if depth[group[-1].outputs[0].name] == len(group):
            yield group, depth


def _order(model: Model) -> dict[int, int]:
    return {id(node): position for position, node in enumerate(model.nodes)}


def _match(model: Model, chain: list[Node], depth: dict[str, int]) -> tuple[Node, Steps, dict[Key, Value]] | None:
    """Each product shows the state that the step before it left. The last state has to be looked for."""
    states = [_state_behind(node.inputs[0], depth) for node in chain[1:]]
    order = _order(model)
    if (sample := producer(states[-1])) is None:
        return None
    ends = [x.outputs[0] for x in model.nodes if depth[x.outputs[0].name] == len(chain) and alike([sample, x])]
    for skipped in range(min(3, len(states))):
        for end in ends[:8]:
            roots = [(*states[skipped:], end)]
            steps = Steps.behind(roots, order)
            if steps and _is_cell(steps, chain[-1]) and steps.is_closed(model):
                return chain[0], *_with_stacked_results(model, steps, roots, depth)
    return None


def _state_behind(value: Value, depth: dict[str, int]) -> Value:
    while (node := producer(value)) and selects(node):
        value = max(node.inputs, key=lambda given: depth[given.name])
    return value


def _is_cell(steps: Steps, last_product: Node) -> bool:
    """Layers that merely share their weights have no sequence to read, and no gates."""
    is_gated = any(is_op(nodes[0], "Sigmoid", "Tanh") for nodes in steps.nodes)
    return any(nodes[-1] is last_product for nodes in steps.nodes) and bool(steps.scanned or is_gated)


def _with_stacked_results(
    model: Model, steps: Steps, roots: list[Column], depth: dict[str, int]
) -> tuple[Steps, dict[Key, Value]]:
    """Takes in what follows each step before the results are joined. Also returns those of a step before the first."""
    count = len(roots[0])
    earlier: dict[Key, Value] = {}
    for node in model.nodes:
        if is_op(node, "Concat") and len(node.inputs) - count in (0, 1) and depth[node.outputs[0].name]:
            rising = sorted(node.inputs, key=lambda value: depth[value.name])
            column = tuple(rising[-count:])
            wider = Steps.behind([*roots, column], _order(model))
            if wider and len(wider.carried) == len(steps.carried) and wider.is_closed(model):
                steps = wider
                roots = [*roots, column]
                if len(rising) > count:
                    earlier[key_of(column)] = rising[0]
    return steps, earlier


@dataclass(frozen=True)
class _FirstStep:
    """A step from a state of zeros looks unlike the others once its constants are folded. Its results give it away."""

    inputs: list[Selection]
    """The sequences, longer by this step."""
    results: dict[Key, Value]

    @classmethod
    def of(cls, steps: Steps, extra: dict[Key, Value]) -> "_FirstStep | None":
        inputs = list(filter(None, (_one_earlier(_sequence(column)) for column in steps.scanned)))
        if not inputs or len(inputs) < len(steps.scanned):
            return None
        random = np.random.default_rng(0)
        known = {x.source.name: random.normal(size=shape_of(x.source)).astype(x.source.dtype) for x in inputs}
        last = {before[-1].name: np.zeros(shape_of(before[-1]), before[-1].dtype) for before, _ in steps.carried}
        last |= {
            y[-1].name: known[x.source.name].ravel()[x.index[0]] for x, y in zip(inputs, steps.scanned, strict=True)
        }
        made = {key_of(column): column[-1] for nodes in steps.nodes for column in outputs_of(nodes)}

        def agrees(key: Key, value: Value) -> bool:
            wanted = _evaluate(value, known)
            got = _evaluate(made[key], last) if key in made else None
            return wanted is not None and got is not None and np.allclose(got, wanted, rtol=1e-4, atol=1e-6)

        states = {key_of(after): before[0] for before, after in steps.carried}
        results = {key: value for key, value in (extra | states).items() if agrees(key, value)}
        return cls(inputs, results) if states.keys() <= results.keys() else None


def _sequence(column: Column) -> Selection | None:
    """The one tensor that the values are cut from. It may itself be joined from several."""
    for tracer in (Tracer(), Tracer(stop=lambda value: is_op(producer(value), "Concat"))):
        if selection := Selection.stacked(list(map(tracer.trace, column))):
            return selection
    return None


def _one_earlier(sequence: Selection | None) -> Selection | None:
    if sequence is None:
        return None
    first = 2 * sequence.index[:1] - sequence.index[1:2]
    is_inside = first.min() >= 0 and first.max() < np.prod(shape_of(sequence.source))
    return Selection(sequence.source, np.concatenate([first, sequence.index])) if is_inside else None


def _evaluate(value: Value, known: dict[str, Array], depth: int = _DEEPEST_STEP) -> Array | None:
    if value.name not in known and depth and (node := producer(value)) and is_pure(node):
        arguments = [_evaluate(given, known, depth - 1) for given in node.inputs]
        if all(array is not None or not given.name for array, given in zip(arguments, node.inputs, strict=True)):
            known.update(zip(key_of(node.outputs), evaluate_node(node, arguments), strict=True))
    return known.get(value.name, constant_of(value))


def _roll(model: Model, steps: Steps, first: _FirstStep | None, name: str) -> int:
    start = 1 if first else 0
    count = start + len(steps.nodes[0])
    inside = {id(node) for nodes in steps.nodes for node in nodes}
    wanted = {
        key_of(column): dict(enumerate(column, start))
        for nodes in steps.recurrent
        for column in outputs_of(nodes)
        if (first and key_of(column) in first.results)
        or any(model.is_output(x) or any(id(node) not in inside for node in readers(x)) for x in column)
    }
    cell = Cell(model, f"{name}_steps", count)
    inner = {}
    for before, _ in steps.carried:
        zeros = np.zeros(shape_of(before[0]), before[0].dtype)
        inner[key_of(before)] = cell.state(model.constant(zeros, name) if first else before[0], before[-1].name)
    for index, column in enumerate(steps.scanned):
        sequence = first.inputs[index] if first else _sequence(column)
        given = sequence.build(model, f"{name}_inputs") if sequence else _stack(model, column, f"{name}_inputs")
        inner[key_of(column)] = cell.scanned(given, column[-1].name)
    for nodes in steps.nodes:
        results = copy_node(cell.body, nodes[0], [inner.get(key_of(column), column[0]) for column in inputs_of(nodes)])
        cell.body.graph.nodes[-1].name = model.names.fresh_node(nodes[0].name)
        inner.update(zip(map(key_of, outputs_of(nodes)), results, strict=True))
    _, sequences = cell.finish([inner[key_of(after)] for _, after in steps.carried], [inner[key] for key in wanted])
    for (key, values), result in zip(wanted.items(), sequences, strict=True):
        if first and key in first.results:
            values[0] = first.results[key]
        for step, value in values.items():
            model.replace(value, model.add("Gather", [result, model.integers(step, f"{name}_step")], f"{name}_step"))
    return count


def _stack(model: Model, column: Column, hint: str) -> Value:
    return model.add("Concat", [reshape(model, value, (1, *shape_of(value)), hint) for value in column], hint, axis=0)


def _collapse_stacks(model: Model) -> None:
    """Where the steps of a sequence are joined again, that sequence itself will do."""
    tracer = Tracer()
    found = [(node, tracer.trace(node.outputs[0])) for node in model.nodes if is_op(node, "Concat") and selects(node)]
    for node, selection in found:
        if selection and is_op(producer(selection.source), "Scan"):
            model.replace(node.outputs[0], selection.build(model, node.name))
