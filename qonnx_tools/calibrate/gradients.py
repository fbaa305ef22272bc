"""The sensitivity of the outputs to each value: the gradient of a random projection of the outputs.

The square of such a gradient is, on average, the output noise that an error of unit size in that value causes.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from qonnx_tools.calibrate import tuning
from qonnx_tools.calibrate.batches import Batch, Runner
from qonnx_tools.calibrate.network import Network, is_activation, only_clamps
from qonnx_tools.calibrate.statistics import require_finite
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Node, Value, constant_of, shape_of
from qonnx_tools.graph.writer import OPSET
from qonnx_tools.ops import Layer, Role
from qonnx_tools.ops.pool import reduced_axes

Rule = Callable[[Batch, list[Array]], list[tuple[Value, Array]]]
"""A vector-Jacobian product: from all values and the gradients of a layer's outputs, to those of its inputs."""

PARTIALS: dict[str, Callable[[Array, Array, Array], tuple[Array, Array]]] = {
    "Add": lambda a, b, g: (g, g),
    "Sub": lambda a, b, g: (g, -g),
    "Mul": lambda a, b, g: (g * b, g * a),
    "Div": lambda a, b, g: (g / b, -g * a / b / b),
    "Max": lambda a, b, g: (g * (a >= b), g * (a < b)),
    "Min": lambda a, b, g: (g * (a <= b), g * (a > b)),
    "PRelu": lambda a, b, g: (np.where(a > 0, g, g * b), g * np.minimum(a, 0)),
    "MatMul": lambda a, b, g: (g @ b.swapaxes(-1, -2), a.swapaxes(-1, -2) @ g),
}
REDUCTIONS = ("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")


class Gradients:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._random = np.random.default_rng(0)
        self._rules: dict[Layer, Rule] = {}
        self._moments: dict[str, Array] = {}
        self._weights: dict[str, float] = {}
        self._layers = [
            layer
            for layer in network.layers
            if layer.role not in (Role.PRELUDE, Role.INDEX) and any(map(is_activation, layer.inputs))
        ]
        self.needs = [value.name for layer in self._layers for value in (*layer.inputs, *layer.outputs)]
        self.needs += [value.name for value in network.scored]
        """The tensors that `of` must be given."""

    def of(self, values: Batch) -> Batch:
        found = {value.name: self._probe(value.name, values) for value in self._network.scored}
        for layer in reversed(self._layers):
            if not any(value.name in found for value in layer.outputs):
                continue
            given = [found[v.name] if v.name in found else np.zeros_like(values[v.name]) for v in layer.outputs]
            if layer not in self._rules:
                self._rules[layer] = self._rule(layer)
            with np.errstate(all="ignore"):
                for value, gradient in self._rules[layer](values, given):
                    found[value.name] = found[value.name] + gradient if value.name in found else gradient
        return found

    def _signs(self, shape: tuple[int, ...]) -> Array:
        return self._random.integers(0, 2, shape, np.int8).astype(np.float32) * 2 - 1

    def _probe(self, name: str, values: Batch) -> Array:
        """Each output counts against its own size, whatever its unit."""
        rows = values[name].reshape(len(values[name]), -1)
        require_finite(name, rows)
        weight = self._weights.setdefault(name, 1 / self._network.size_of(name, rows))
        signs = self._signs(rows.shape) * np.float32(weight)
        if rows.shape[1] <= tuning.MAX_ROTATED_OUTPUTS:
            # Any orthonormal basis is unbiased. In that of the signal no sample's probe misses the main direction.
            self._moments[name] = self._moments.get(name, 0) + rows.T.astype(np.float64) @ rows
            signs = signs @ np.linalg.eigh(self._moments[name])[1].T.astype(np.float32)
        return signs.reshape(values[name].shape)

    def _rule(self, layer: Layer) -> Rule:
        if layer.role is Role.TABLE:
            return partial(_table, self._network.parts.runner(layer.inputs, layer.outputs), layer)
        if layer.nodes[-1].op == "Softmax" and layer.role is Role.COMPUTE:
            return partial(_softmax, layer)
        if only_clamps(layer) and layer.role is not Role.UNSUPPORTED and (exact := self._exact_rule(layer)):
            return partial(_clamped, layer, exact) if len(layer.nodes) > 1 else exact
        return partial(self._measured, self._network.parts.runner(layer.inputs, layer.outputs), layer)

    def _exact_rule(self, layer: Layer) -> Rule | None:
        node = layer.head
        explicit_pads = node.attrs.get("auto_pad", "NOTSET") == "NOTSET"
        if node.op == "Conv" and layer.role is Role.LINEAR and explicit_pads:
            return _convolution(node, np.asarray(node.inputs[1].values), node.attrs.get("group", 1))
        if node.op == "Gemm" and layer.role is Role.LINEAR and not node.attrs.get("transA"):
            weights = np.asarray(node.inputs[1].values) * np.float32(node.attrs.get("alpha", 1))
            matrix = weights if node.attrs.get("transB") else weights.T
            return lambda _, given: [(node.inputs[0], np.tensordot(given[0], matrix, 1))]
        if node.op in REDUCTIONS or (node.op == "AveragePool" and max(shape_of(node.outputs[0])[2:]) == 1):
            return _reduction(node)
        if node.op == "AveragePool" and explicit_pads:
            channels = shape_of(node.inputs[0])[1]
            kernel = node.attrs["kernel_shape"]
            return _convolution(node, np.full((channels, 1, *kernel), 1 / np.prod(kernel), np.float32), channels)
        if node.op == "MaxPool":
            return _max_pool(node)
        ranks = [len(shape_of(value)) for value in node.inputs if value.name]
        plain = all(is_activation(value) or constant_of(value) is not None for value in node.inputs)
        if node.op in PARTIALS and plain and len(ranks) == 2 and (node.op != "MatMul" or min(ranks) > 1):
            return partial(_binary, node)
        if layer.role is Role.MOVE and all(map(is_activation, layer.inputs)):
            return _movement(layer, trace_movement(self._network, layer))
        return None

    def _measured(self, runner: Runner, layer: Layer, values: Batch, given: list[Array]) -> list[tuple[Value, Array]]:
        """For any operator: random signs, of the size that a finite difference shows the gradient to have."""
        found = []
        for value in {value.name: value for value in layer.inputs if is_activation(value)}.values():
            clean = values[value.name]
            step = np.float32(tuning.FINITE_DIFFERENCE_STEP * (np.abs(clean).max(initial=0) or 1))
            nudged = runner.run(values | {value.name: clean + step * self._signs(clean.shape)})
            power = np.zeros(len(clean))
            for output, gradient in zip(layer.outputs, given, strict=True):
                if is_activation(output):
                    change = np.nan_to_num((nudged[output.name] - values[output.name]) * gradient / step)
                    power += np.square(change, dtype=np.float64).reshape(len(clean), -1).sum(1)
            size = np.sqrt(power / max(clean[0].size, 1)).astype(np.float32)
            found.append((value, self._signs(clean.shape) * size.reshape(-1, *[1] * (clean.ndim - 1))))
        return found


def trace_movement(network: Network, layer: Layer) -> list[Array]:
    """For each value of each output, its position in the inputs laid end to end, or -1 if it is a constant."""
    sizes = [int(np.prod(shape_of(value))) for value in layer.inputs]
    positions = np.arange(sum(sizes))
    # The first sample tells copies from constants. The digits of the other two are exact in float32.
    marks = np.stack([positions % 4096 + 1, positions % 4096, positions // 4096]).astype(np.float32)
    pieces = np.split(marks, np.cumsum(sizes)[:-1], axis=1)
    batch = {value.name: piece.reshape(3, *shape_of(value)) for value, piece in zip(layer.inputs, pieces, strict=True)}
    moved = network.parts.runner(layer.inputs, layer.outputs).run(batch).values()
    with np.errstate(invalid="ignore"):
        return [np.where(mark != low, low.astype(int) + 4096 * high.astype(int), -1) for mark, low, high in moved]


def _movement(layer: Layer, traces: list[Array]) -> Rule:
    sources = np.concatenate([trace.ravel() for trace in traces])
    sizes = [int(np.prod(shape_of(value))) for value in layer.inputs]
    in_order = np.array_equal(sources, np.arange(sum(sizes)))

    def rule(_: Batch, given: list[Array]) -> list[tuple[Value, Array]]:
        flat = np.concatenate([gradient.reshape(len(gradient), -1) for gradient in given], axis=1)
        if not in_order:
            flat = np.stack([np.bincount(sources + 1, row, sum(sizes) + 1)[1:] for row in flat], dtype=np.float32)
        pieces = zip(layer.inputs, np.split(flat, np.cumsum(sizes)[:-1], axis=1), strict=True)
        return [(value, piece.reshape(len(flat), *shape_of(value))) for value, piece in pieces]

    return rule


def _table(runner: Runner, layer: Layer, values: Batch, given: list[Array]) -> list[tuple[Value, Array]]:
    source = layer.inputs[0]
    result = layer.outputs[0].name
    step = np.float32(tuning.FINITE_DIFFERENCE_STEP * (np.ptp(values[source.name]) or 1))
    slope = runner.run({source.name: values[source.name] + step})[result]
    slope -= values[result]
    slope *= given[0]
    slope *= 1 / step
    return [(source, slope if np.isfinite(slope.sum()) else np.nan_to_num(slope, posinf=0, neginf=0))]


def _clamped(layer: Layer, rule: Rule, values: Batch, given: list[Array]) -> list[tuple[Value, Array]]:
    result = values[layer.outputs[0].name]
    low, high = layer.clamp
    unclamped = result > low
    if high != np.inf:
        unclamped &= result < high
    return rule(values, [given[0] * unclamped])


def _convolution(node: Node, weights: Array, groups: int) -> Rule:
    """The gradient, spread out by the strides, is convolved with the mirrored weights."""
    source = node.inputs[0]
    axes = weights.ndim - 2
    strides, dilations = (np.array(node.attrs.get(key, [1] * axes)) for key in ("strides", "dilations"))
    before = np.array(node.attrs.get("pads", [0] * axes)[:axes])
    rows, channels, *results = shape_of(node.outputs[0])
    sizes = np.array(shape_of(source)[2:])
    extent = (np.array(weights.shape[2:]) - 1) * dilations
    spread = (np.array(results) - 1) * strides + 1
    pads = np.array([extent - before, sizes + before - spread])
    grouped = np.flip(weights, tuple(range(2, weights.ndim))).reshape(groups, -1, *weights.shape[1:])
    mirrored = grouped.swapaxes(1, 2).reshape(-1, channels // groups, *weights.shape[2:])
    settings = {"group": groups, "dilations": dilations.tolist(), "pads": np.maximum(pads, 0).ravel().tolist()}
    back = helper.make_node("Conv", ["x", "w"], ["y"], **settings)
    runner = _runner_of(back, [rows, channels, *spread.tolist()], "y", w=mirrored)
    leading = [slice(None)] * 3
    kept = [slice(start, start + size) for start, size in zip(np.maximum(-pads[0], 0), sizes, strict=True)]

    def rule(_: Batch, given: list[Array]) -> list[tuple[Value, Array]]:
        gradient = given[0]
        if (strides > 1).any():
            gradient = np.zeros((len(gradient), rows, channels, *spread), np.float32)
            gradient[(*leading, *(slice(None, None, stride) for stride in strides))] = given[0]
        return [(source, runner.run({"x": gradient})["y"][(*leading, *kept)])]

    return rule


def _reduction(node: Node) -> Rule:
    source, result = node.inputs[0], node.outputs[0]
    shape = shape_of(source)
    axes = reduced_axes(node)
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    share = np.float32(1 if node.op == "ReduceSum" else np.prod(kept) / np.prod(shape))

    def rule(values: Batch, given: list[Array]) -> list[tuple[Value, Array]]:
        gradient = given[0].reshape(-1, *kept)
        taken = values[source.name]
        if "Max" in node.op or "Min" in node.op:
            extreme = values.get(result.name, taken.max(tuple(axis + 1 for axis in axes))).reshape(-1, *kept)
            return [(source, gradient * (taken == extreme))]
        return [(source, np.broadcast_to(gradient * share, taken.shape))]

    return rule


def _max_pool(node: Node) -> Rule:
    source = node.inputs[0]
    finder = helper.make_node("MaxPool", ["x"], ["y", "winners"], **{**node.attrs, "storage_order": 0})
    runner = _runner_of(finder, shape_of(source), "winners")

    def rule(values: Batch, given: list[Array]) -> list[tuple[Value, Array]]:
        taken = values[source.name]
        winners = runner.run({"x": taken})["winners"].reshape(len(taken), -1)
        gradient = np.zeros(taken.size, np.float32)
        sample_starts = taken[0].size * np.arange(len(taken))[:, None]
        np.add.at(gradient, (winners + sample_starts).ravel(), given[0].ravel())
        return [(source, gradient.reshape(taken.shape))]

    return rule


def _runner_of(node: NodeProto, shape: Sequence[int], output: str, **constants: Array) -> Runner:
    """For one node whose input is called x."""
    declared = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    tensors = [numpy_helper.from_array(np.ascontiguousarray(array), name) for name, array in constants.items()]
    graph = helper.make_graph([node], "gradient", [declared], [], tensors)
    return Runner(helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)]), [output], optimize=True)


def _softmax(layer: Layer, values: Batch, given: list[Array]) -> list[tuple[Value, Array]]:
    """With or without a mask before it."""
    shares = values[layer.outputs[0].name]
    axis = layer.nodes[-1].attrs.get("axis", -1) % (shares.ndim - 1) + 1
    gradient = shares * (given[0] - (given[0] * shares).sum(axis, keepdims=True))
    return [(value, _summed_to(gradient, values[value.name])) for value in layer.inputs if is_activation(value)]


def _aligned(array: Array, rank: int) -> Array:
    """With the axes that broadcasting adds, behind that of the samples."""
    return array.reshape(len(array), *[1] * (rank - array.ndim), *array.shape[1:])


def _summed_to(gradient: Array, operand: Array) -> Array:
    """The gradient of an operand that was broadcast."""
    sizes = _aligned(operand, gradient.ndim).shape
    spread = tuple(axis for axis in range(1, gradient.ndim) if sizes[axis] < gradient.shape[axis])
    return np.asarray(gradient.sum(spread) if spread else gradient).reshape(operand.shape)


def _binary(node: Node, values: Batch, given: list[Array]) -> list[tuple[Value, Array]]:
    def batch_of(operand: Value) -> Array:
        constant = constant_of(operand)
        return values[operand.name] if constant is None else constant[None]

    first, second = map(batch_of, node.inputs)
    parts = PARTIALS[node.op](_aligned(first, given[0].ndim), _aligned(second, given[0].ndim), given[0])
    pairs = zip(node.inputs, parts, strict=True)
    return [(value, _summed_to(part, values[value.name])) for value, part in pairs if constant_of(value) is None]
