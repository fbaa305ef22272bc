"""Finding layer normalization that an exporter wrote in primitive operators.

There are too many forms to list, so the nodes round a square root are run on probes and judged by what they give.
"""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, constant_of, evaluate_node, has_shape, is_op, present
from qonnx_tools.graph.nodes import producer, readers, shape_of
from qonnx_tools.ops import traits
from qonnx_tools.ops.affine import AffineTerms
from qonnx_tools.ops.elementwise import clamp_of
from qonnx_tools.ops.lowering import compress
from qonnx_tools.ops.pool import reduced_axes
from qonnx_tools.passes.rules.driver import for_any_size

_MOST_NODES = 32
"""How many nodes are searched before a square root, and behind the tensor that may be normalized."""

_HIGHEST_FLOOR = 1e-6
_LOWEST_CEILING = 1e5
"""A clamp with limits outside these only guards against zero and infinity."""

_PROBE_SIZES = (1.0, 3.0, 10.0, 0.3)
"""The deviations of the probes. Two more lie near the root of epsilon, where a wrong epsilon shows."""
_PROBE_SIZES_WITHOUT_EPSILON = (1e-5, 1.0)
_PROBES_OF_EACH_SIZE = 2
_PROBE_MEAN = 0.5
"""In deviations. With a mean of zero, subtracting it would hardly show."""

_FIT_TOLERANCE = 2e-4
"""How far a result may lie from the fitted normalization, as a share of its gain and offset."""
_NEGLIGIBLE_OFFSET = 1e-6
"""A fitted offset below this share of the same is zero."""
_UNIT_GAIN_TOLERANCE = 1e-5
"""A fitted gain this near to 1 needs no Mul."""


@for_any_size
def fuse_normalization(model: Model, node: Node) -> str | None:
    if not _is_square_root(node):
        return None
    epsilon = _added_constant(node.inputs[0])
    before = _upstream(node)
    reductions = [other for other in before if _is_sum(other)]
    tensors = {id(value): value for other in before for value in _variables(other)}
    # The input is the farthest tensor that a reduction reads, directly or squared.
    for x in reversed(tensors.values()):
        fitting = [other for other in reductions if other.inputs[0].shape == x.shape]
        axes = _axes(fitting[0]) if fitting else []
        if not axes:
            continue
        if found := _last_normalization(model, x, node, axes, epsilon):
            if model.has_open_sizes and not _holds_for_any_size(found, x):
                return None
            normalized = found.norm.build(model, x, node.name)
            model.substitute(found.result, model.reshape(normalized, shape_of(found.result), node.name))
            kind = "layer" if found.norm.subtracts_mean else "root-mean-square"
            return f"the nodes round it are one {kind} normalization"
    return None


def _holds_for_any_size(found: "_Match", x: Value) -> bool:
    """A gain for each element of a row shows that its length is fixed."""
    *others, length = shape_of(x)
    norm = found.norm
    is_of_rows = norm.axes == [len(others)] and norm.gain.size == norm.gain.shape[-1] == length
    return is_of_rows and norm.offset.size in (1, length) and shape_of(found.result) == shape_of(x)


def _is_square_root(node: Node) -> bool:
    """Or its reciprocal."""
    if node.op == "Pow":
        exponent = constant_of(node.inputs[1])
        return exponent is not None and bool((np.abs(exponent) == 0.5).all())
    return bool(node.op == "Sqrt")


def _variables(node: Node) -> list[Value]:
    return [value for value in present(node.inputs) if constant_of(value) is None]


def _added_constant(value: Value) -> float:
    source = producer(value)
    if source is None or not is_op(source, "Add"):
        return 0.0
    found = [array for array in map(constant_of, source.inputs) if array is not None]
    return found[0].item() if len(found) == 1 and found[0].size == 1 else 0.0


def _is_algebra(node: Node, size: float) -> bool:
    """A clamp may keep a variance, which is smaller than the input, off zero and its reciprocal off infinity."""
    if not node.outputs or not has_shape(node.outputs[0]) or np.dtype(node.outputs[0].dtype) != np.float32:
        return False
    if limits := clamp_of(node):
        low, high = limits
        return low <= _HIGHEST_FLOOR and high > _LOWEST_CEILING and math.prod(shape_of(node.outputs[0])) < size
    is_arithmetic = is_op(node, "Add", "Div", "Expand", "Mul", "Neg", "Pow", "Reciprocal", "Sqrt", "Sub")
    return is_arithmetic or _is_sum(node) or traits.is_reshape(node)


def _is_sum(node: Node) -> bool:
    """Or a mean: a reduction that is linear."""
    return traits.reduces(node) and traits.commutes_with_scale(node, {0}, positive=False)


def _upstream(root: Node) -> list[Node]:
    """The node and the algebra that leads to it, the nearest first."""
    found = [root]
    for node in found:
        for source in map(producer, _variables(node)):
            if source and len(found) < _MOST_NODES and _is_algebra(source, math.inf) and not _among(source, found):
                found.append(source)
    return found


def _among(node: Node, nodes: list[Node]) -> bool:
    return any(node is other for other in nodes)


def _axes(reduction: Node) -> list[int]:
    return [axis for axis in reduced_axes(reduction) if shape_of(reduction.inputs[0])[axis] > 1]


def _functions_of(model: Model, x: Value) -> list[Node]:
    """In running order, the nearby nodes that read nothing but `x`, each other and constants."""
    known = [x]
    found: list[Node] = []
    for value in known:
        for node in readers(value):
            is_new = len(found) < _MOST_NODES and model.owns(node) and not _among(node, found)
            is_ready = all(any(given is other for other in known) for given in _variables(node))
            if is_new and is_ready and _is_algebra(node, math.prod(shape_of(x))):
                found.append(node)
                known += node.outputs
    return found


@dataclass(frozen=True)
class _Norm:
    axes: list[int]
    epsilon: float
    subtracts_mean: bool
    gain: Array
    offset: Array

    def build(self, model: Model, x: Value, name: str) -> Value:
        sizes = np.broadcast_shapes(self.gain.shape, self.offset.shape)
        if any(size > 1 and axis not in self.axes for axis, size in enumerate(sizes)):
            # The node's own scale and bias may vary only along the normalized axes.
            one = np.ones([1] * len(sizes), np.float32)
            unit = replace(self, gain=one, offset=np.zeros_like(one)).build(model, x, name)
            scaled = model.add("Mul", [unit, model.constant(self.gain, f"{name}_scale")], name)
            return model.add("Add", [scaled, model.constant(self.offset, f"{name}_bias")], name)

        others = [axis for axis in range(len(shape_of(x))) if axis not in self.axes]
        order = [*others, *self.axes]
        is_last = order == sorted(order)
        if not is_last:
            x = model.add("Transpose", [x], f"{name}_layout", perm=order)

        def of_one_row(array: Array) -> Array:
            first_row = (0,) * len(others)
            return np.asarray(np.broadcast_to(array.transpose(order), shape_of(x))[first_row])

        gain = model.constant(of_one_row(self.gain), f"{name}_scale")
        offset = model.constant(of_one_row(self.offset), f"{name}_bias")
        if self.subtracts_mean:
            y = model.add("LayerNormalization", [x, gain, offset], name, axis=-len(self.axes), epsilon=self.epsilon)
        else:
            y = self._root_mean_square(model, x, gain, offset, name)
        return y if is_last else model.add("Transpose", [y], f"{name}_layout", perm=np.argsort(order).tolist())

    def _root_mean_square(self, model: Model, x: Value, gain: Value, offset: Value, name: str) -> Value:
        """This opset has no node for it. Epsilon becomes one more element of the vector that is brought to length 1."""
        count = shape_of(x)[-1]
        last = model.integers([-1], f"{name}_axis")
        if self.epsilon:
            extra = model.constant(np.float32(math.sqrt(count * self.epsilon)), f"{name}_epsilon")
            x = model.add("Pad", [x, model.integers([0, 1], f"{name}_pads"), extra, last], f"{name}_epsilon")
        unit = model.add("LpNormalization", [x], name, axis=-1)
        if self.epsilon:
            unit = model.add("Slice", [unit, model.integers([0], f"{name}_start"), last, last], f"{name}_cut")
        factors = gain.values * np.float32(math.sqrt(count))
        is_plain = np.allclose(factors, 1, rtol=0, atol=_UNIT_GAIN_TOLERANCE)
        y = unit if is_plain else model.add("Mul", [unit, model.constant(factors, gain.name)], name)
        return model.add("Add", [y, offset], name) if offset.values.any() else y


class _Match(NamedTuple):
    result: Value
    norm: _Norm


def _last_normalization(model: Model, x: Value, root: Node, axes: list[int], epsilon: float) -> _Match | None:
    """The last value that is a normalization of `x`."""
    nodes = _functions_of(model, x)
    if not _among(root, nodes) or epsilon < 0:
        return None
    shape = shape_of(x)
    probes = _probes(shape, epsilon)
    results = [_run(nodes, x, probe) for probe in probes]
    along = tuple(axis + 1 for axis in axes)  # Axis 0 counts the probes.
    values = [node.outputs[0] for node in reversed(nodes) if math.prod(shape_of(node.outputs[0])) == math.prod(shape)]
    # Failing all else, gain and offset may differ along one more axis, as they do between the groups of a group norm.
    spans = [along, *((*along, axis + 1) for axis, size in enumerate(shape) if size > 1 and axis not in axes)]
    for span, value in product(spans, values):
        got = np.array([result[value.name].reshape(shape) for result in results], np.float64)
        for subtracts_mean in (True, False):
            if not _can_be_written(subtracts_mean, axes, epsilon):
                continue
            unit = _normalized(probes, along, epsilon, subtracts_mean)
            if line := _fit_line(unit, got, span):
                return _Match(value, _Norm(axes, epsilon, subtracts_mean, line.gain, line.offset))
    return None


def _can_be_written(subtracts_mean: bool, axes: list[int], epsilon: float) -> bool:
    if subtracts_mean:
        return epsilon > 0  # Without an epsilon, only scaling to unit length has a result for a constant input.
    return len(axes) == 1


def _probes(shape: tuple[int, ...], epsilon: float) -> Array:
    if epsilon:
        sizes = [*_PROBE_SIZES, math.sqrt(epsilon), 2 * math.sqrt(epsilon)]
    else:
        sizes = [*_PROBE_SIZES, *_PROBE_SIZES_WITHOUT_EPSILON]
    random = np.random.default_rng(0)
    return np.array([size * random.normal(_PROBE_MEAN, 1, shape) for size in sizes * _PROBES_OF_EACH_SIZE], np.float32)


def _normalized(probes: Array, along: tuple[int, ...], epsilon: float, subtracts_mean: bool) -> Array:
    centred = probes.astype(np.float64)
    if subtracts_mean:
        centred -= probes.mean(along, np.float64, keepdims=True)
    return np.asarray(centred / np.sqrt(np.square(centred).mean(along, keepdims=True) + epsilon))


def _run(nodes: list[Node], x: Value, probe: Array) -> dict[str, Array]:
    known = {x.name: probe}
    for node in nodes:
        arguments = [known.get(value.name, constant_of(value)) for value in node.inputs]
        known[node.outputs[0].name] = evaluate_node(node, arguments)[0]
    return known


def _fit_line(unit: Array, got: Array, along: tuple[int, ...]) -> AffineTerms | None:
    """The gain and offset, which vary only along those axes, that turn `unit` into `got`."""
    others = tuple(axis for axis in range(unit.ndim) if axis not in along)
    with np.errstate(all="ignore"):
        centred = unit - unit.mean(others, keepdims=True)
        gain = (centred * got).sum(others, keepdims=True) / np.square(centred).sum(others, keepdims=True)
        offset = (got - gain * unit).mean(others, keepdims=True)
        size = np.abs(gain) + np.abs(offset)
        # Both are false where anything is NaN.
        has_gain = np.abs(gain).max() > 0
        fits = (np.abs(gain * unit + offset - got) <= _FIT_TOLERANCE * size).all()
    if not (has_gain and fits):
        return None
    offset = np.where(np.abs(offset) < _NEGLIGIBLE_OFFSET * size, 0, offset)
    return AffineTerms(compress(gain[0].astype(np.float32)), compress(offset[0].astype(np.float32)))
