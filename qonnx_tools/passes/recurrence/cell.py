"""A Scan under construction."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qonnx_tools.graph import Model, Value, shape_of
from qonnx_tools.graph.bodies import end_body, new_body


class _Input(NamedTuple):
    outer: Value
    inner: Value
    backwards: bool = False


class ScanResults(NamedTuple):
    final_states: list[Value]
    sequences: list[Value]


class Cell:
    """Sequences have their steps on axis 0. Nodes are added to `body`."""

    def __init__(self, model: Model, name: str, steps: int) -> None:
        self.body = new_body(model, name)
        self._model = model
        self._name = name
        self._steps = steps
        self._states: list[_Input] = []
        self._scanned: list[_Input] = []

    def state(self, initial: Value, hint: str) -> Value:
        """The value that the step before left."""
        inner = self.body.variable(hint, shape_of(initial), initial.dtype)
        self._states.append(_Input(initial, inner))
        return inner

    def scanned(self, sequence: Value, hint: str, backwards: bool = False) -> Value:
        """The sequence's element for this step."""
        inner = self.body.variable(hint, shape_of(sequence)[1:], sequence.dtype)
        self._scanned.append(_Input(sequence, inner, backwards))
        return inner

    def finish(self, updates: Sequence[Value], results: Sequence[Value], backwards: Sequence[bool] = ()) -> ScanResults:
        """Adds the Scan. `updates` holds each state's next value, and `results` what to collect from each step."""
        model = self._model
        name = self._name
        if not self._scanned:  # A Scan counts its steps by its inputs.
            self.scanned(model.constant(np.zeros((self._steps, 1), np.float32), f"{name}_steps"), f"{name}_step")
        inputs = [*self._states, *self._scanned]
        self.body.graph.inputs = [entry.inner for entry in inputs]
        states = [entry.inner for entry in self._states]
        finals = [model.variable(f"{value.name}_final", value.shape, value.dtype) for value in states]
        sequences = [self._sequence_of(value) for value in results]
        directions: dict[str, Any] = {}
        if any(entry.backwards for entry in self._scanned):
            directions["scan_input_directions"] = [int(entry.backwards) for entry in self._scanned]
        if any(backwards):
            directions["scan_output_directions"] = list(map(int, backwards))
        node = model.add_node(
            "Scan",
            [entry.outer for entry in inputs],
            [*finals, *sequences],
            name,
            body=end_body(self.body, [*updates, *results]),
            num_scan_inputs=len(self._scanned),
            **directions,
        )
        node.name = name
        return ScanResults(finals, sequences)

    def _sequence_of(self, result: Value) -> Value:
        shape = [self._steps, *result.shape] if result.shape else result.shape
        return self._model.variable(f"{self._name}_sequence", shape, result.dtype)
