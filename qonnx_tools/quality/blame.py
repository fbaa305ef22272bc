"""Which quantizer causes the noise at the outputs, found by running the model with that one alone.

Gradients are cheaper, but they miss what is far from linear, such as a root of values that were rounded to zero, and
what piles up in state.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qonnx_tools.calibrate.batches import loop_steps
from qonnx_tools.calibrate.network import Network, total_size
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Session, Value, constant_of, is_op, producer, shape_of
from qonnx_tools.graph.editor import redirect
from qonnx_tools.graph.state import state_pairs
from qonnx_tools.ops import Layer, Role
from qonnx_tools.progress import with_progress
from qonnx_tools.quality.engines import OnnxEngine, Rows, rare
from qonnx_tools.quality.meaning import Meaning
from qonnx_tools.quality.probe import Call, Use
from qonnx_tools.quality.tally import Tally

_BRANCHES = 6
"""Sources are tried in this many runs of neighbours, and those that matter in as many again."""
_NEGLIGIBLE_SHARE = 0.01
"""A run of sources with less of the noise is not taken apart."""
_USUAL_RUNS = 100
_MIN_SAMPLES = 4
_MIN_FRAMES = 32
# The work of a call, in the time that onnxruntime takes for one value of a tensor. Measured on a desktop processor.
_WORK_OF_A_LAYER = 4000
_MACS_FOR_A_VALUE = 60


class Source(NamedTuple):
    """Of noise."""

    tensor: str
    """In the float model."""
    is_weights: bool
    """Whether it is the rounding of the weights that make the tensor, or that of the tensor itself."""


class Blame:
    """Every figure is an array of all `Views` of all the `meanings`, end to end."""

    def __init__(self, network: Network, quantized: Model, meanings: Sequence[Meaning], calls: Sequence[Call]) -> None:
        """`network` is the model just before its quantizers went in."""
        self.network = network
        self._meanings = meanings
        self._calls = calls
        switched = quantized.copy()
        self._switches = _add_switches(network, switched)
        names = [meaning.scores for meaning in meanings]
        outputs = list(dict.fromkeys([*names, *state_pairs(switched.metadata).values()]))
        self._engine = OnnxEngine(switched, names, Session(switched.to_proto(), outputs))
        self._wanted = self._run([])
        self.total = self._noise(list(self._switches))

    def _run(self, sources: Sequence[Source]) -> Rows:
        on = set(sources)
        return self._engine(self._calls, {name: np.array(source in on) for source, name in self._switches.items()})

    def _noise(self, sources: Sequence[Source]) -> Array:
        return all_views(self._meanings, self._wanted, self._run(sources), self._calls)

    def by_source(self, weights: Array) -> dict[Source, Array]:
        """`weights` say how much each view matters."""
        found = {}
        negligible = _NEGLIGIBLE_SHARE * float(weights @ self.total)
        waiting = _split(list(self._switches))
        while waiting:
            runs, waiting = waiting, []
            for sources in with_progress(runs, "Tracing the noise", len(runs)):
                noise = self._noise(sources)
                if len(sources) > 1 and weights @ noise > negligible:
                    waiting += _split(sources)
                else:
                    found.update(dict.fromkeys(sources, noise / len(sources)))
        return found


def all_views(meanings: Sequence[Meaning], wanted: Rows, got: Rows, calls: Sequence[Call]) -> Array:
    views = []
    for meaning in meanings:
        tally = Tally(meaning)
        tally.add(wanted[meaning.scores], got[meaning.scores], rare(calls))
        views.append(tally.views().flat())
    return np.concatenate(views)


def _split(sources: list[Source]) -> list[list[Source]]:
    length = max(math.ceil(len(sources) / _BRANCHES), 1)
    return [sources[start : start + length] for start in range(0, len(sources), length)]


def work_of_tracing(network: Network) -> float:
    """For one call: roughly, how many values onnxruntime could round in that time."""
    steps = max((loop_steps(layer.head) for layer in network.layers), default=1)
    work = 0.0
    for layer in network.all_layers:
        made = total_size(layer.outputs)
        own = float(_WORK_OF_A_LAYER + made)
        if layer.role is Role.LINEAR:
            rows = layer.weights.rows
            own += rows.size + made * rows.shape[1] / _MACS_FOR_A_VALUE
        work += own * steps if network.in_loop(layer.outputs[0].name) else own
    return work * min(2 * len(network.tensors), _USUAL_RUNS)


def affordable_calls(network: Network, calls: Iterator[Call], work: float) -> list[Call]:
    """The first that tracing can take in so much work, or the least that says anything.

    With state every frame of those is scored, as the fit matters little to where the noise comes from.
    """
    count = int(work / max(work_of_tracing(network), 1))
    if state_pairs(network.model.metadata):
        frames = zip(range(max(count, _MIN_FRAMES)), calls, strict=False)
        return [call._replace(use=Use.USUAL) if call.use is Use.UNSCORED else call for _, call in frames]
    count = max(count, _MIN_SAMPLES)
    kept: dict[Use, list[Call]] = {Use.USUAL: [], Use.RARE: []}
    for call in calls:
        if len(kept[call.use]) < count:
            kept[call.use].append(call)
    return [*kept[Use.USUAL], *kept[Use.RARE]]


def _add_switches(network: Network, model: Model) -> dict[Source, str]:
    """Makes each quantizer of the model optional. Returns the input that turns each source on, in running order."""
    switches: dict[Source, Value] = {}

    def switch(source: Source) -> Value:
        if source not in switches:
            switches[source] = model.variable("is_quantized", (), np.dtype(bool))
        return switches[source]

    layers = {layer.head.name: layer for layer in network.linear_layers}
    origins: dict[str, Source] = {}
    for scope, node in model.walk():
        if layer := layers.get(node.name):
            _switch_weights(scope, node, layer, switch(Source(layer.outputs[0].name, is_weights=True)))
        elif unrounded := _unrounded(node):
            names = (node.outputs[0].name, unrounded.name)
            tensor = names[0] if names[0] in network.tensors else names[1]
            origins[tensor] = origins.get(tensor) or _origin(network, tensor, origins)
            _switch_values(scope, node, unrounded, switch(origins[tensor]))
    model.graph.inputs += switches.values()
    model.tidy()
    return {source: value.name for source, value in switches.items()}


def _origin(network: Network, tensor: str, origins: dict[str, Source]) -> Source:
    """Values that were only moved, or fed back as state, are not rounded a second time. They are one source."""
    maker = network.makers.get(tensor)
    pairs = state_pairs(network.model.metadata)
    if maker and maker.role is Role.MOVE and len(maker.inputs) == 1 and maker.inputs[0].name in origins:
        return origins[maker.inputs[0].name]
    return Source(pairs[tensor] if pairs.get(tensor) in network.tensors else tensor, is_weights=False)


def _unrounded(node: Node) -> Value | None:
    """For the dequantizer of an activation, the value before its quantizer."""
    quantizer = producer(node.inputs[0]) if is_op(node, "DequantizeLinear") else None
    if quantizer and is_op(quantizer, "Clip"):
        quantizer = producer(quantizer.inputs[0])
    if quantizer is None or not is_op(quantizer, "QuantizeLinear"):
        return None
    value = quantizer.inputs[0]
    clip = producer(value)
    # A format of 9 to 15 bits clips just before its quantizer.
    is_own_clip = clip is not None and clip.name == quantizer.name.removesuffix("QuantizeLinear") + "Clip"
    return clip.inputs[0] if clip and is_own_clip else value


def _switch_values(scope: Model, dequantizer: Node, unrounded: Value, is_on: Value) -> None:
    result = dequantizer.outputs[0]
    rounded = scope.variable(f"{result.name}_rounded", result.shape, result.dtype)
    dequantizer.outputs[0] = rounded
    scope.add_node("Where", [is_on, rounded, unrounded], [result], f"{result.name}_switch")


def _switch_weights(scope: Model, node: Node, layer: Layer, is_on: Value) -> None:
    for exact, rounded in zip(layer.head.inputs, list(node.inputs), strict=False):
        values = constant_of(exact)
        if values is not None and constant_of(rounded) is None and shape_of(rounded) == values.shape:
            either = scope.add("Where", [is_on, rounded, scope.constant(values, exact.name)], f"{node.name}_switch")
            redirect([node], rounded, either)
