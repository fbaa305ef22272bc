"""RNN, GRU and LSTM nodes, written out as the ONNX standard defines them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from qonnx_tools.errors import QonnxError, did_you_mean
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, constant_of, describe, input_at, shape_of
from qonnx_tools.ops.scan import DEFAULT_ACTIVATIONS, why_not_cell
from qonnx_tools.passes.recurrence.cell import Cell
from qonnx_tools.passes.rules.axes import reshape
from qonnx_tools.passes.rules.driver import Kept

_PLAIN = ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")
_PARAMETERS: dict[str, dict[str, float]] = {
    **{name: {} for name in _PLAIN},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "ThresholdedRelu": {"alpha": 1.0},
}
_BY_LOWER_CASE = {name.lower(): name for name in _PARAMETERS}


@dataclass(frozen=True)
class _Activation:
    op: str
    parameters: dict[str, Any]

    def build(self, body: Model, x: Value, hint: str) -> Value:
        def by(op: str, value: Value, parameter: str) -> Value:
            return body.add(op, [value, body.constant(np.float32(self.parameters[parameter]), parameter)], hint)

        if self.op == "Affine":
            return by("Add", by("Mul", x, "alpha"), "beta")
        if self.op == "ScaledTanh":
            return by("Mul", body.add("Tanh", [by("Mul", x, "beta")], hint), "alpha")
        return body.add(self.op, [x], hint, **self.parameters)


def _activations(node: Node, directions: int) -> Iterator[_Activation]:
    """Each takes the next alpha and beta only if it has such a parameter."""
    given = {key: iter(node.attrs.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    for name in node.attrs.get("activations") or DEFAULT_ACTIVATIONS[node.op] * directions:
        op = _BY_LOWER_CASE[name.lower()]
        yield _Activation(op, {key: next(given[key], default) for key, default in _PARAMETERS[op].items()})


class _Gates:
    """The parameters of one direction, and the nodes that apply them."""

    def __init__(self, body: Model, node: Node, direction: int, x: Value, activations: list[_Activation]) -> None:
        self.node = node
        self._body = body
        self._x = x
        self._activations = activations
        size = shape_of(node.inputs[2])[2]

        def parameter(index: int, *shape: int) -> Array:
            array = constant_of(input_at(node, index))
            return np.zeros(shape, np.float32) if array is None else array[direction].reshape(shape)

        count = shape_of(node.inputs[2])[1] // size
        self._weights = parameter(1, count, size, -1), parameter(2, count, size, size)
        self._biases = parameter(3, 2, count, size)
        self._peepholes = parameter(7, 3, size)

    def add(self, op: str, name: str, *inputs: Value) -> Value:
        return self._body.add(op, inputs, f"{self.node.name}/{name}")

    def product(self, gate: int, name: str, hidden: Value | None = None) -> Value:
        """With the hidden state, or else with the input."""
        side = int(hidden is not None)
        hint = f"{self.node.name}/{name}"
        weights = self._body.constant(self._weights[side][gate], f"{hint}_weights")
        bias = self._body.constant(self._biases[side, gate], f"{hint}_bias")
        return self._body.add("Gemm", [self._x if hidden is None else hidden, weights, bias], hint, transB=1)

    def sum(self, gate: int, name: str, hidden: Value, cell: Value | None = None) -> Value:
        total = self.add("Add", f"{name}_sum", self.product(gate, name), self.product(gate, f"{name}_hidden", hidden))
        if cell is not None and self._peepholes[gate].any():
            seen = self.add("Mul", f"{name}_peephole", cell, self._body.constant(self._peepholes[gate], "peephole"))
            total = self.add("Add", f"{name}_with_peephole", total, seen)
        return total

    def activate(self, which: int, name: str, value: Value, clips: bool = True) -> Value:
        if clips and (limit := self.node.attrs.get("clip")) is not None:
            ends = (self._body.constant(np.float32(end), "clip") for end in (-limit, limit))
            value = self.add("Clip", f"{name}_clip", value, *ends)
        return self._activations[which].build(self._body, value, f"{self.node.name}/{name}_activation")

    def gate(self, gate: int, name: str, hidden: Value, cell: Value | None = None, activation: int = 0) -> Value:
        return self.activate(activation, name, self.sum(gate, name, hidden, cell))

    def mix(self, name: str, share: Value, first: Value, second: Value) -> Value:
        """`share * first + (1 - share) * second`."""
        rest = self.add("Sub", f"{name}_rest", self._body.constant(np.float32(1), "one"), share)
        return self.add("Add", name, self.add("Mul", name, share, first), self.add("Mul", name, rest, second))


def _rnn(gates: _Gates, hidden: Value) -> list[Value]:
    return [gates.gate(0, "hidden", hidden)]


def _gru(gates: _Gates, hidden: Value) -> list[Value]:
    update, reset = gates.gate(0, "update", hidden), gates.gate(1, "reset", hidden)
    if gates.node.attrs.get("linear_before_reset"):
        passed = gates.add("Mul", "passed", reset, gates.product(2, "candidate_hidden", hidden))
        total = gates.add("Add", "candidate_sum", gates.product(2, "candidate"), passed)
    else:
        total = gates.sum(2, "candidate", gates.add("Mul", "passed", reset, hidden))
    return [gates.mix("hidden", update, hidden, gates.activate(1, "candidate", total))]


def _lstm(gates: _Gates, hidden: Value, cell: Value) -> list[Value]:
    taken = gates.gate(0, "input", hidden, cell)
    candidate = gates.gate(3, "candidate", hidden, activation=1)
    if gates.node.attrs.get("input_forget"):
        cell = gates.mix("cell", taken, candidate, cell)
    else:
        kept = gates.add("Mul", "kept", gates.gate(2, "forget", hidden, cell), cell)
        cell = gates.add("Add", "cell", kept, gates.add("Mul", "taken", taken, candidate))
    shown = gates.activate(2, "cell", cell, clips=False)
    return [gates.add("Mul", "hidden", gates.gate(1, "output", hidden, cell), shown), cell]


_CELLS: dict[str, Callable[..., list[Value]]] = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}


def layer_to_scan(model: Model, node: Node) -> str | Kept | None:
    if node.op not in _CELLS:
        return None
    if reason := why_not_cell(node):
        return Kept(reason)
    if unknown := [name for name in node.attrs.get("activations", ()) if name.lower() not in _BY_LOWER_CASE]:
        raise QonnxError(f'{describe(node)} has no activation "{unknown[0]}". {did_you_mean(unknown[0], _PARAMETERS)}')
    x = node.inputs[0]
    name = node.name
    directions = shape_of(node.inputs[1])[0]
    lengths = constant_of(input_at(node, 4))
    unused = 0 if lengths is None else shape_of(x)[0] - int(lengths[0])
    if unused:
        x = model.add("Slice", [x, *(model.integers([end], f"{name}_length") for end in (0, -unused))], name)
    activations = list(_activations(node, directions))
    passes = [_one_direction(model, node, x, direction, activations) for direction in range(directions)]
    for index, (result, parts) in enumerate(zip(list(node.outputs), zip(*passes, strict=True), strict=False)):
        axis = model.integers([0 if index else 1], f"{name}_axis")
        parts = tuple(model.add("Unsqueeze", [part, axis], f"{name}_direction") for part in parts)
        joined = model.add("Concat", parts, f"{name}_directions", axis=0 if index else 1)
        if unused and not index:
            joined = model.add("Pad", [joined, model.integers([0, 0, 0, 0, unused, 0, 0, 0], f"{name}_pads")], name)
        if result.name:
            model.replace(result, joined)
    return "written as a Scan for each direction" if directions > 1 else "written as a Scan"


def _one_direction(model: Model, node: Node, x: Value, direction: int, activations: list[_Activation]) -> list[Value]:
    """The sequence of hidden states, and then each final state."""
    backwards = bool(direction) or node.attrs.get("direction") == "reverse"
    name = f"{node.name}/backwards" if direction else node.name
    steps, batch, _ = shape_of(x)
    cell = Cell(model, name, steps)
    shape = batch, shape_of(node.inputs[2])[2]
    kinds = ["hidden", "cell"] if node.op == "LSTM" else ["hidden"]
    states = []
    for index, kind in enumerate(kinds, start=5):
        if (given := input_at(node, index)) is None:
            initial = model.constant(np.zeros(shape, np.float32), f"{name}/initial_{kind}")
        elif shape_of(given)[0] == 1:
            initial = reshape(model, given, shape, f"{name}/initial_{kind}")
        else:
            initial = model.add("Gather", [given, model.integers(direction, "direction")], f"{name}/initial_{kind}")
        states.append(cell.state(initial, f"{name}/previous_{kind}"))
    count = len(DEFAULT_ACTIVATIONS[node.op])
    own = activations[direction * count : (direction + 1) * count]
    gates = _Gates(cell.body, node, direction, cell.scanned(x, f"{name}/step_input", backwards), own)
    updates = _CELLS[node.op](gates, *states)
    finals, sequences = cell.finish(updates, updates[:1], [backwards])
    return [*sequences, *finals]
