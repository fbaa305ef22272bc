"""Which quantizer causes the noise at the outputs, found by running the model with that one alone.

Gradients are cheaper, but they miss what is far from linear, such as a root of values that were rounded to zero, and
what piles up in state.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qonnx_tools.calibrate.network import Network
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, constant_of, is_op, producer, shape_of
from qonnx_tools.graph.editor import redirect
from qonnx_tools.graph.state import state_pairs
from qonnx_tools.ops import Layer, Role
from qonnx_tools.progress import with_progress
from qonnx_tools.quality.engines import OnnxEngine, Rows, rare
from qonnx_tools.quality.meaning import Meaning
from qonnx_tools.quality.probe import Call
from qonnx_tools.quality.tally import Tally

_BRANCHES = 6
"""Sources are tried in this many runs of neighbours, and those that matter in as many again."""
_NEGLIGIBLE_SHARE = 0.01
"""A run of sources with less of the noise is not taken apart."""


class Source(NamedTuple):
    """Of noise."""

    tensor: str
    """In the float model."""
    is_weights: bool
    """Whether it is the rounding of the weights that make the tensor, or that of the tensor itself."""


class Blame:
    """Every figure is an array of all `Views` of all the `meanings`, end to end."""

    def __init__(
        self,
        network: Network,
        quantized: Model,
        meanings: Sequence[Meaning],
        calls: Sequence[Call],
        in_loops: bool = False,
    ) -> None:
        """`network` is the model just before its quantizers went in.

        The 16-bit tensors inside loops take most of the time and are seldom at fault, so only `in_loops` rounds them.
        """
        self.network = network
        self._meanings = meanings
        self._calls = calls
        switched = quantized.copy()
        self._switches = _add_switches(network, switched, in_loops)
        self._engine = OnnxEngine(switched, [meaning.scores for meaning in meanings])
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


def _add_switches(network: Network, model: Model, in_loops: bool) -> dict[Source, str]:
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
            if in_loops or not network.in_loop(tensor):
                _switch_values(scope, node, unrounded, switch(origins[tensor]))
            else:
                scope.replace(node.outputs[0], unrounded)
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
