"""What the values of an output mean: which belong to one channel, and whether they choose a class."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, constant_of, has_shape, is_op, producer, shape_of
from qonnx_tools.graph.state import state_pairs
from qonnx_tools.ops import traits
from qonnx_tools.ops.affine import affine_input, constant_terms
from qonnx_tools.ops.description import Motion, OutputKind, axis_of
from qonnx_tools.ops.elementwise import is_elementwise
from qonnx_tools.ops.gradients import trace_movement
from qonnx_tools.ops.masks import is_filled, masking_of
from qonnx_tools.ops.operator import activations, is_float
from qonnx_tools.quality import tuning

_MAX_DEPTH = 64
"""How many nodes an output is traced back through."""
_CONVERSIONS = ("Cast", "Clip", "DequantizeLinear", "QuantizeLinear")
SQUASHING = ("HardSigmoid", "Sigmoid", "Tanh")
_DISTRIBUTIONS = (OutputKind.DISTRIBUTION, OutputKind.LOG_DISTRIBUTION)


class Choice(Enum):
    NONE = auto()
    HIGHEST = auto()
    """The output is a list of scores, and the highest wins."""
    THRESHOLD = auto()
    """Some of its values are probabilities, and each says yes above a half."""
    INDEX = auto()
    """It is the position of the highest score, or of the lowest."""


@dataclass(frozen=True)
class Meaning:
    output: str
    scores: str
    """The tensor whose noise matters: the output, or what a final ArgMax chooses from."""
    shape: tuple[int, ...]
    """That of the scores."""
    channels: Array
    """For each of their values, in row-major order, the number of its channel."""
    layers: Array
    """For each channel, a number that it shares with those which the same layer made."""
    has_own_unit: Array
    """For each channel."""
    may_have_own_unit: Array
    """For each channel, whether it has one if it is off centre, and far smaller than the others."""
    least_spread: Array
    """For each channel: errors well under this do not matter, however little it varies."""
    choice: Choice = Choice.NONE
    class_axis: int = 0
    """For `Choice.INDEX`."""
    lowest_wins: bool = False
    """For `Choice.INDEX`."""
    probabilities: Array | None = None
    """For `Choice.THRESHOLD`, which values."""
    fill: float | None = None
    """For `Choice.INDEX`, the huge value with which a mask rules out some classes. Its size does not matter."""
    labels: Array | None = None
    """For `Choice.INDEX`, what the output gives for each position, if not the position itself."""

    def positions(self, values: Array) -> Array:
        """Those that values of the output stand for."""
        if self.labels is None:
            return values
        return np.asarray(np.abs(values[..., None] - self.labels.astype(np.float64)).argmin(axis=-1))

    def is_masked(self, scores: Array) -> Array:
        return np.zeros(scores.shape, bool) if self.fill is None else is_filled(scores, self.fill)

    def as_classifier(self) -> "Meaning":
        """For an output that labels speak of."""
        if self.choice is Choice.INDEX or len(self.channels) == 1:
            return self
        none = np.zeros_like(self.has_own_unit)
        return replace(self, choice=Choice.HIGHEST, has_own_unit=none, may_have_own_unit=none)

    def place_of(self, channels: Array) -> str:
        """Where the marked channels lie in the output, in numpy's notation."""
        places = np.argwhere(channels[self.channels].reshape(self.shape)).T
        return f"[{', '.join(_as_slice(along, size) for along, size in zip(places, self.shape, strict=True))}]"


def _as_slice(places: Array, size: int) -> str:
    first = int(places.min())
    last = int(places.max())
    if first == last:
        return str(first)
    return ":" if last - first + 1 == size else f"{first}:{last + 1}"


def shown_outputs(model: Model) -> list[Value]:
    """Those that firmware reads. State is not among them, unless there is nothing else.

    Left out are those that cannot be compared value by value, as the data sets their size, or they hold no numbers.
    """
    fed = state_pairs(model.metadata).values()
    shown = [value for value in model.outputs if value.name not in fed] or model.outputs
    return [value for value in shown if has_shape(value) and _size(value) and np.dtype(value.dtype).kind in "biuf"]


def meanings_of(model: Model) -> list[Meaning]:
    return [_meaning(value, model.is_quantized) for value in shown_outputs(model)]


def _meaning(output: Value, is_quantized: bool) -> Meaning:
    last = _last_computation(output)
    labels = None
    if last and (table := label_table(last)) is not None:
        labels = table
        last = _last_computation(last.inputs[1])
    if last and is_op(last, "ArgMax", "ArgMin") and _size(last.outputs[0]) == _size(output):
        scores = _of_one_channel(output.name, last.inputs[0], least_spread=0)
        if masking := masking_of(last.inputs[0]):
            scores = replace(scores, fill=masking.fill)
        lowest_wins = last.op == "ArgMin"
        return replace(scores, choice=Choice.INDEX, class_axis=axis_of(last, 0), lowest_wins=lowest_wins, labels=labels)
    if is_quantized:
        found = _of_one_channel(output.name, output, tuning.REQUANTIZED_STEPS * _last_step(output))
    else:
        found = _Tracer().meaning(output)
    if last and is_vector(output) and _size(output) > 1 and traits.output_kind(last) in _DISTRIBUTIONS:
        return replace(found, choice=Choice.HIGHEST)
    return found


def label_table(node: Node) -> Array | None:
    """For a Gather that gives the label of the class that an ArgMax has chosen, the integer labels of all."""
    table = constant_of(node.inputs[0]) if is_op(node, "Gather") else None
    if table is None or table.dtype.kind not in "iu" or np.unique(table).shape != table.shape:
        return None
    return table if is_op(_last_computation(node.inputs[1]), "ArgMax") else None


def is_vector(value: Value) -> bool:
    """Whether at most one axis is longer than 1."""
    return _size(value) == max(shape_of(value), default=1)


def _size(value: Value) -> int:
    return math.prod(shape_of(value))


def _last_computation(value: Value) -> Node | None:
    """Behind the nodes that only convert or reshape its result."""
    node = producer(value)
    while node and (is_op(node, *_CONVERSIONS) or traits.moves(node, Motion.COPY, Motion.RESHAPE)):
        node = producer(node.inputs[0])
    return node


def _last_step(value: Value) -> float:
    """Of the last quantizer before a value, in the value's own unit."""
    if not is_float(value):
        return 1
    node = producer(value)
    while node and not is_op(node, "DequantizeLinear") and activations(node):
        node = producer(activations(node)[0])
    scale = constant_of(node.inputs[1]) if node and is_op(node, "DequantizeLinear") else None
    return 0 if scale is None else float(np.max(scale))


def _of_one_channel(output: str, scores: Value, least_spread: float) -> Meaning:
    return Meaning(
        output,
        scores.name,
        shape_of(scores),
        channels=np.zeros(_size(scores), int),
        layers=np.zeros(1, int),
        has_own_unit=np.zeros(1, bool),
        may_have_own_unit=np.zeros(1, bool),
        least_spread=np.array([least_spread]),
    )


class _Channel(NamedTuple):
    layer: int
    has_own_unit: bool
    least_spread: float = 0
    may_have_own_unit: bool = False
    is_probability: bool = False
    is_distribution: bool = False
    """Whether it stands for all the scores of a Softmax, of which some may never rise above zero."""


class _Tracer:
    """Follows an output back through movement and constant scaling, to the layers that make its values."""

    def __init__(self) -> None:
        self._channels = [_Channel(layer=0, has_own_unit=False)]
        """The first is that of constants."""
        self._known: dict[str, Array] = {}

    def meaning(self, output: Value) -> Meaning:
        used, numbers = np.unique(self._labels(output, _MAX_DEPTH).ravel(), return_inverse=True)
        channels = [self._channels[label] for label in used]
        probabilities = np.array([channel.is_probability for channel in channels])[numbers]
        return Meaning(
            output.name,
            output.name,
            shape_of(output),
            channels=numbers,
            layers=np.unique([channel.layer for channel in channels], return_inverse=True)[1],
            has_own_unit=np.array([channel.has_own_unit for channel in channels]),
            may_have_own_unit=np.array([channel.may_have_own_unit for channel in channels]),
            least_spread=np.array([channel.least_spread for channel in channels], np.float64),
            choice=Choice.THRESHOLD if probabilities.any() else Choice.NONE,
            probabilities=probabilities,
        )

    def _labels(self, value: Value, depth: int) -> Array:
        """For each element, the place of its channel in the list."""
        if value.name not in self._known:
            self._known[value.name] = np.broadcast_to(self._traced(value, depth), shape_of(value))
        return self._known[value.name]

    def _traced(self, value: Value, depth: int) -> Array:
        node = producer(value)
        if node is None or depth == 0:
            return self._made(value, node)
        if (source := affine_input(node)) and (terms := constant_terms(node)):
            return self._scaled(self._labels(source, depth - 1), terms.gain, node)
        if _only_copies(node) and activations(node):
            given = [self._labels(each, depth - 1).ravel() for each in activations(node)]
            places = trace_movement(node)[[each.name for each in node.outputs].index(value.name)]
            return np.asarray(np.concatenate([*given, [0]])[places])
        tensors = activations(node)
        if is_elementwise(node) and tensors and shape_of(tensors[0]) == shape_of(value):
            return self._mapped(self._labels(tensors[0], depth - 1), node)
        return self._made(value, node)

    def _mapped(self, labels: Array, node: Node) -> Array:
        """A function of each value leaves the channels where they are."""
        used, numbers = np.unique(labels, return_inverse=True)
        first = len(self._channels)
        keeps_units = _keeps_units(node)
        is_squashing = is_op(node, *SQUASHING)
        is_few = len(used) <= tuning.FEW_CHANNELS
        stays_alone = (keeps_units and (is_few or len(activations(node)) == 1)) or (is_squashing and is_few)
        for label in used:
            before = self._channels[label]
            least_spread = before.least_spread if keeps_units or is_op(node, "Clip", "Max", "Min") else 0
            self._channels.append(
                _Channel(
                    layer=before.layer if keeps_units else first,
                    has_own_unit=before.has_own_unit and stays_alone,
                    least_spread=tuning.SATURATED_SPREAD if is_squashing else least_spread,
                    may_have_own_unit=before.may_have_own_unit and keeps_units,
                    is_probability=traits.output_kind(node) is OutputKind.PROBABILITY,
                )
            )
        return np.asarray(first + numbers.reshape(labels.shape))

    def _scaled(self, labels: Array, gain: Array, node: Node) -> Array:
        """A gain for each channel is how models give their results units, unless it belongs to a normalization."""
        sizes = np.abs(np.broadcast_to(gain, labels.shape))
        gives_units = 1 < len(np.unique(sizes)) <= tuning.MAX_OWN_UNITS and not _ends_normalization(node)
        if not gives_units:
            sizes = np.full(labels.shape, sizes.max())
        pairs, numbers = np.unique(np.stack([labels.ravel(), sizes.ravel()]), axis=1, return_inverse=True)
        first = len(self._channels)
        for label, size in pairs.T:
            before = self._channels[int(label)]
            has_own_unit = before.has_own_unit or (gives_units and not before.is_distribution)
            self._channels.append(
                _Channel(before.layer, has_own_unit, before.least_spread * size, before.may_have_own_unit)
            )
        return np.asarray(first + numbers.reshape(labels.shape))

    def _made(self, value: Value, node: Node | None) -> Array:
        first = len(self._channels)
        shape = shape_of(value)
        kind = traits.output_kind(node) if node else OutputKind.PLAIN
        if kind in _DISTRIBUTIONS:
            self._channels.append(_Channel(layer=first, has_own_unit=False, is_distribution=True))
            return np.array(first)
        axis = _channel_axis(shape, node)
        count = shape[axis] if shape else 1
        is_linear = node is not None and traits.weights(node) is not None
        has_own_unit = _keeps_units(node) and count <= (tuning.MAX_OWN_UNITS if is_linear else tuning.FEW_CHANNELS)
        self._channels += [_Channel(first, has_own_unit, may_have_own_unit=is_linear)] * count
        return first + np.arange(count).reshape([count if place == axis else 1 for place in range(len(shape))])


def _ends_normalization(scaling: Node) -> bool:
    """Spelled out, a normalization divides one tensor by another, or multiplies it by a reciprocal."""
    source = producer(activations(scaling)[0])
    is_quotient = source is not None and is_op(source, "Div", "Mul") and len(activations(source)) == 2
    return is_quotient or is_op(scaling, "BatchNormalization")


def _only_copies(node: Node) -> bool:
    """Whether it moves values by a pattern that the data has no say in."""
    has_fixed_pattern = all(map(is_float, activations(node))) and traits.motion(node) is not None
    return has_fixed_pattern and not traits.reduces(node) and traits.sliding_window(node) is None


def _channel_axis(shape: tuple[int, ...], node: Node | None) -> int:
    """Where nothing says, the shorter of the two usual ones: unlike quantities are few."""
    last = max(len(shape) - 1, 0)
    if is_op(node, "Conv", "ConvTranspose"):
        return 1
    if is_op(node, "Gemm", "MatMul") or len(shape) < 3:
        return last
    return min((1, last), key=lambda axis: (shape[axis] == 1, shape[axis]))


def _keeps_units(node: Node | None) -> bool:
    """Whether the channels of its result may be of any size. Those of a gate or a squashing function share one."""
    if node is None or traits.weights(node) is not None or is_op(node, "Exp", "Softplus"):
        return True
    tensors = {value.name for value in activations(node)}
    inputs = {index for index, value in enumerate(node.inputs) if value.name in tensors}
    return traits.commutes_with_scale(node, inputs, positive=True)
