"""Counted Loops and other tools' Scans, without their counters and without what they carry unchanged."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, constant_of, evaluate_node, has_shape, is_op, present, producer
from qonnx_tools.graph.bodies import captured, copy_node, without_identities
from qonnx_tools.graph.folding import is_pure
from qonnx_tools.graph.nodes import is_recurrent, shape_of, subgraphs
from qonnx_tools.graph.positions import index_map, positions
from qonnx_tools.graph.trip_count import trip_count
from qonnx_tools.ops.scan import ScanForm
from qonnx_tools.passes.recurrence.cell import Cell
from qonnx_tools.passes.rules.driver import Kept
from qonnx_tools.passes.rules.selections import Selection


@dataclass(frozen=True)
class _Carried:
    initial: Value
    previous: Value
    following: Value
    final: Value


def loop_to_scan(model: Model, node: Node) -> str | Kept | None:
    if not is_op(node, "Loop", "Scan") or not all(map(has_shape, present(node.inputs))):
        return None
    (body,) = model.bodies(node)
    if any(subgraphs(inner) or is_recurrent(inner) for inner in body.nodes):
        return Kept("it holds another loop or a branch")
    steps = trip_count(node) if node.op == "Loop" else ScanForm(node).steps
    if not steps:
        return Kept("the number of its steps depends on the data, or is zero")
    loop = _Loop(model, node, body, steps)
    if loop.is_plain:
        return None
    loop.rebuild()
    return f"written as a plain Scan of {steps} steps"


class _Loop:
    def __init__(self, model: Model, node: Node, body: Model, steps: int) -> None:
        self._model = model
        self._node = node
        self._body = body
        self._steps = steps
        self._counted: dict[str, list[Array]] = {}
        """For the values that no data affects but the step does: what they are at each step."""
        if node.op == "Loop":
            count = len(node.inputs) - 2
            initial, previous, results = node.inputs[2:], body.inputs[2:], body.outputs[1:]
            counter, condition = body.inputs[:2]
            self._counted[counter.name] = [np.full(counter.shape, step, np.int64) for step in range(steps)]
            self._counted[condition.name] = [np.ones(condition.shape, bool)] * steps
        else:
            count = ScanForm(node).states
            initial, previous, results = node.inputs, body.inputs, body.outputs
        carried = [_Carried(initial[i], previous[i], results[i], node.outputs[i]) for i in range(count)]
        self._collected = list(zip(results[count:], node.outputs[count:], strict=False))
        self._unchanged = [entry for entry in carried if without_identities(entry.following) is entry.previous]
        self._mapped = {entry.previous.name: entry.initial for entry in self._unchanged}
        """What stands for each value of the old body in the new one."""
        self._counters = self._count([entry for entry in carried if constant_of(entry.initial) is not None])
        settled = {entry.previous.name for entry in (*self._unchanged, *self._counters)}
        self._states, self._needed = self._live([entry for entry in carried if entry.previous.name not in settled])
        self.is_plain = (
            node.op == "Scan"
            and len(self._states) == count
            and all(self._is_used(outer) for _, outer in self._collected)
            and not any([*ScanForm(node).input_axes, *ScanForm(node).output_axes])
        )

    def _is_used(self, value: Value) -> bool:
        return bool(value.name and value.outputs) or self._model.is_output(value)

    def _fixed(self, value: Value) -> Array | None:
        return constant_of(self._mapped.get(value.name, value))

    def _count(self, candidates: list[_Carried]) -> list[_Carried]:
        """Finds the carried values that no data affects, and runs them through all steps."""
        counters = [entry for entry in candidates if entry.previous.name not in self._mapped]
        while True:
            known = {*self._counted, *(entry.previous.name for entry in counters)}
            nodes = []
            for node in self._body.nodes:
                unknown = [value for value in present(node.inputs) if self._fixed(value) is None]
                if is_pure(node) and all(value.name in known for value in unknown):
                    known.update(value.name for value in node.outputs)
                    nodes.append(node)
            staying = [entry for entry in counters if entry.following.name in known]
            if len(staying) == len(counters):
                break
            counters = staying
        given = dict(self._counted)
        state = {entry.previous.name: np.asarray(entry.initial.values) for entry in counters}
        for step in range(self._steps):
            for name, array in state.items():
                self._counted.setdefault(name, []).append(array)
            state |= {name: arrays[step] for name, arrays in given.items()}
            for node in list(nodes):
                arguments = [state.get(value.name, self._fixed(value)) for value in node.inputs]
                varies = any(value.name in state for value in node.inputs)
                for value, array in zip(node.outputs, evaluate_node(node, arguments), strict=True):
                    if varies:
                        self._counted.setdefault(value.name, []).append(state.setdefault(value.name, array))
                    else:
                        self._mapped[value.name] = self._model.constant(array, value.name)
                if not varies:
                    nodes.remove(node)
            state = {entry.previous.name: self._at(entry.following, step) for entry in counters}
        return counters

    def _at(self, value: Value, step: int) -> Array:
        return self._counted[value.name][step] if value.name in self._counted else np.asarray(self._fixed(value))

    def _live(self, states: list[_Carried]) -> tuple[list[_Carried], set[str]]:
        """The states, and the names of all values, that some result depends on."""
        following = {entry.previous.name: entry.following for entry in states}
        waiting = [entry.previous for entry in states if self._is_used(entry.final)]
        waiting += [inner for inner, outer in self._collected if self._is_used(outer)]
        needed: set[str] = set()
        while waiting:
            if (value := waiting.pop()).name in needed:
                continue
            needed.add(value.name)
            if value.name in following:
                waiting.append(following[value.name])
            elif (source := producer(value)) and self._body.owns(source):
                waiting += present(source.inputs)
        return [entry for entry in states if entry.previous.name in needed], needed

    def rebuild(self) -> None:
        model = self._model
        node = self._node
        cell = Cell(model, node.name, self._steps)
        self._mapped |= {entry.previous.name: cell.state(entry.initial, entry.previous.name) for entry in self._states}
        axes = [0] * len(self._collected)
        backwards = [False] * len(self._collected)
        if node.op == "Scan":
            form = ScanForm(node)
            axes = form.output_axes
            backwards = form.outputs_backwards
            scanned = node.inputs[form.states :], self._body.inputs[form.states :]
            for outer, inner, axis, reverse in zip(*scanned, form.input_axes, form.inputs_backwards, strict=True):
                self._mapped[inner.name] = cell.scanned(_move_axis(model, outer, axis, 0), inner.name, reverse)
        for inner in self._body.nodes:
            made = [value.name for value in inner.outputs]
            if self._needed.intersection(made) and made[0] not in self._counted and made[0] not in self._mapped:
                self._mapped.update(zip(made, self._copy(cell, inner), strict=True))
        used = [index for index, (_, outer) in enumerate(self._collected) if self._is_used(outer)]
        finals, sequences = cell.finish(
            [self._inner(cell, entry.following) for entry in self._states],
            [self._inner(cell, self._collected[index][0]) for index in used],
            [backwards[index] for index in used],
        )
        for index, sequence in zip(used, sequences, strict=True):
            model.replace(self._collected[index][1], _move_axis(model, sequence, 0, axes[index]))
        finals += [entry.initial for entry in self._unchanged]
        finals += [model.constant(self._at(entry.following, -1), entry.final.name) for entry in self._counters]
        for entry, final in zip((*self._states, *self._unchanged, *self._counters), finals, strict=True):
            if self._is_used(entry.final):
                model.replace(entry.final, final)

    def _inner(self, cell: Cell, value: Value) -> Value:
        if value.name in self._counted and value.name not in self._mapped:
            sequence = self._model.constant(np.stack(self._counted[value.name]), f"{value.name}_steps")
            self._mapped[value.name] = cell.scanned(sequence, value.name)
        return self._mapped.get(value.name, value)

    def _copy(self, cell: Cell, node: Node) -> list[Value]:
        if selection := self._walk_through(node):
            return [cell.scanned(selection.build(self._model, f"{node.name}_steps"), node.outputs[0].name)]
        return copy_node(cell.body, node, [self._inner(cell, value) for value in node.inputs])

    def _walk_through(self, node: Node) -> Selection | None:
        """What a node takes, step by step, from a tensor outside the loop."""
        if not is_op(node, "Gather", "Slice") or not any(value.name in self._counted for value in node.inputs[1:]):
            return None
        source = self._mapped.get(node.inputs[0].name, node.inputs[0])
        is_outside = (
            any(source is x for x in (*self._node.inputs, *captured(self._node))) or constant_of(source) is not None
        )
        steered = all(x.name in self._counted or self._fixed(x) is not None for x in present(node.inputs[1:]))
        if not (is_outside and steered):
            return None
        whole = {0: positions(shape_of(source))}
        taken = [index_map(node, whole, partial(self._at, step=step))[0] for step in range(self._steps)]
        return Selection(source, np.stack(taken)) if len({index.shape for index in taken}) == 1 else None


def _move_axis(model: Model, value: Value, source: int, destination: int) -> Value:
    if source == destination:
        return value
    order = [axis for axis in range(len(shape_of(value))) if axis != source]
    order.insert(destination, source)
    return model.add("Transpose", [value], f"{value.name}_steps", perm=order)
