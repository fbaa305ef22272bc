"""Recurrent models in each of the ways that they arrive."""

import numpy as np
import onnx
from onnx import helper

from tests.builder import Builder

STATE_COUNTS = {"RNN": 1, "GRU": 1, "LSTM": 2}
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FEATURES = 3
UNITS = 4


def layer(b, op, x, *rest, features=FEATURES, outputs=None, **attributes):
    """Its outputs, for a sequence shaped (steps, batch, features). `rest` are the inputs after the bias."""
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    rows = GATES[op] * UNITS
    shapes = (count, rows, features), (count, rows, UNITS), (count, 2 * rows)
    parameters = [np.float32(b.random.normal(size=shape) / 2) for shape in shapes]
    return b.node(op, x, *parameters, *rest, outputs=outputs or 1 + STATE_COUNTS[op], hidden_size=UNITS, **attributes)


def sequence_model(op="LSTM", steps=5, batch=1, **attributes):
    b = Builder()
    return b.model(*layer(b, op, b.Transpose(b.input(batch, steps, FEATURES), perm=[1, 0, 2]), **attributes))


def one_step_model(op="GRU"):
    """Takes a frame and its state. The outputs are a score and the next state."""
    b = Builder()
    frame = b.input(1, 1, FEATURES, name="frame")
    states = [b.input(1, 1, UNITS) for _ in range(STATE_COUNTS[op])]
    _, *ends = layer(b, op, frame, None, *states)
    return b.model(b.MatMul(ends[0], b.weights(UNITS, 2)), *ends), dict(zip(states, ends, strict=True))


class Cell:
    """An LSTM step in primitive operators, with one wide product for each operand."""

    def __init__(self, b, features=FEATURES):
        self.parameters = [b.constant(b.weights(*shape) * 2) for shape in ((features, 4 * UNITS), (UNITS, 4 * UNITS))]
        self.bias = b.constant(b.weights(4 * UNITS))

    def __call__(self, b, x, hidden, cell):
        total = b.Add(b.Add(b.MatMul(x, self.parameters[0]), b.MatMul(hidden, self.parameters[1])), self.bias)
        taken, kept, candidate, shown = b.Split(total, axis=1, num_outputs=4, outputs=4)
        cell = b.Add(b.Mul(b.Sigmoid(kept), cell), b.Mul(b.Sigmoid(taken), b.Tanh(candidate)))
        return b.Mul(b.Sigmoid(shown), b.Tanh(cell)), cell


def zeros(b):
    return b.constant(np.zeros((1, UNITS), np.float32))


def body_of(b, inputs, build):
    """A graph of the nodes that `build` adds. `inputs` gives each input's type and shape."""
    first = len(b.nodes)
    outputs = [b.Identity(value) for value in build(*inputs)]
    nodes = b.nodes[first:]
    for node in nodes:  # The builder numbers values by its nodes, which are about to be fewer.
        for side in (node.input, node.output):
            side[:] = [f"inner_{x}" if x.startswith("value") and int(x[5:].split("_")[0]) >= first else x for x in side]
    del b.nodes[first:]
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        for name, (dtype, shape) in inputs.items()
    ]
    return helper.make_graph(nodes, "body", declared, [onnx.ValueInfoProto(name=f"inner_{x}") for x in outputs])


STATES = {"hidden": (np.float32, (1, UNITS)), "cell": (np.float32, (1, UNITS))}


def unrolled(steps=6, backwards=False, layers=1, every_step=False):
    b = Builder()
    x = b.input(1, steps, FEATURES)
    values = [b.Gather(x, step, axis=1) for step in range(steps)]
    for number in range(layers):
        cell = Cell(b, UNITS if number else FEATURES)
        state = (zeros(b), zeros(b))
        for step in range(steps)[:: -1 if backwards else 1]:
            state = cell(b, values[step], *state)
            values[step] = state[0]
    head = b.constant(b.weights(UNITS, 2))
    if every_step:
        return b.model(b.Concat(*(b.Unsqueeze(b.MatMul(value, head), [1]) for value in values), axis=1))
    return b.model(b.MatMul(state[0], head))


def looped(steps=6, by_slice=False, backwards=False, until=None):
    """A Loop with a counter of its own, as TensorFlow writes it. `until` makes its condition from the hidden state."""
    b = Builder()
    x = b.input(1, steps, FEATURES)
    cell = Cell(b)

    def step(trip, going, count, hidden, state):
        place = b.Sub(steps - 1, count) if backwards else count
        if by_slice:
            start = b.Reshape(place, [1])
            frame = b.Reshape(b.Slice(x, start, b.Add(start, 1), [1]), [1, FEATURES])
        else:
            frame = b.Gather(x, place, axis=1)
        hidden, state = cell(b, frame, hidden, state)
        count = b.Add(count, 1)
        return until(b, hidden) if until else b.Less(count, steps), count, hidden, state, hidden

    counters = {"trip": (np.int64, ()), "going": (bool, ()), "count": (np.int64, ())}
    body = body_of(b, counters | STATES, step)
    *_, sequence = b.Loop(steps if until else None, True, 0, zeros(b), zeros(b), body=body, outputs=4)
    return b.model(b.MatMul(b.Gather(sequence, -1), b.constant(unrolled_head())))


def unrolled_head():
    b = Builder()
    Cell(b)
    return b.weights(UNITS, 2)


def scanned(steps=6, **attributes):
    """A Scan along axis 1."""
    b = Builder()
    x = b.input(1, steps, FEATURES)
    cell = Cell(b)

    def step(hidden, state, frame):
        hidden, state = cell(b, frame, hidden, state)
        return hidden, state, b.Neg(state)

    body = body_of(b, STATES | {"frame": (np.float32, (1, FEATURES))}, step)
    hidden, _, sequence = b.Scan(
        zeros(b), zeros(b), x, body=body, num_scan_inputs=1, scan_input_axes=[1], outputs=3, **attributes
    )
    return b.model(b.MatMul(hidden, b.constant(unrolled_head())), sequence)
