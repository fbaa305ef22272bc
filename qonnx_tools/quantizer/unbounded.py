"""Outputs that nothing bounds. In use they go beyond what calibration saw, and an anomaly score is meant to."""

from typing import NamedTuple

from qonnx_tools.calibrate.network import Network, total_size
from qonnx_tools.graph import Value, is_op
from qonnx_tools.graph.state import state_pairs
from qonnx_tools.ops import Layer, Role, traits
from qonnx_tools.ops.description import OutputKind
from qonnx_tools.quantizer import tuning


class SpareRanges(NamedTuple):
    factors: dict[str, float]
    """For some tensors, how many times their usual peak their range is to hold, if they get 16 bits."""
    scores: list[str]
    """Those that need it: scores, and the tensors that feed them."""


def spare_ranges(network: Network) -> SpareRanges:
    state = state_pairs(network.model.metadata).values()
    factors = {}
    scores = {}
    for output in network.outputs:
        if output.name not in network.tensors:
            continue
        tail = _tail(network, output)
        if output.name not in state and _is_score(network, output, tail):
            scores.update(dict.fromkeys(tail, tuning.SCORE_SPARE_RANGE))
        elif _is_unbounded(network, output):
            factors[output.name] = tuning.STATE_SPARE_RANGE if output.name in state else tuning.OUTPUT_SPARE_RANGE
    return SpareRanges(factors | scores, list(scores))


def _bounds(layer: Layer) -> bool:
    last = layer.nodes[-1]
    is_squashed = traits.output_kind(last) in (OutputKind.PROBABILITY, OutputKind.DISTRIBUTION)
    is_clamped = layer.clamp[1] < float("inf")
    return is_squashed or is_clamped or is_op(last, "Clip", "HardSigmoid", "Tanh") or layer.role is Role.LOOP


def _is_unbounded(network: Network, value: Value) -> bool:
    waiting = [value]
    while waiting:
        maker = network.makers.get(waiting.pop().name)
        if maker and maker.role is Role.MOVE:
            waiting += maker.inputs
        elif maker is None or not _bounds(maker):
            return True
    return False


def _tail(network: Network, output: Value) -> list[str]:
    """The tensors from the last linear layers, or the inputs, to the output. What is bounded ends it."""
    found: dict[str, None] = {}
    waiting = [output]
    while waiting:
        name = waiting.pop().name
        maker = network.makers.get(name)
        if name in found or name not in network.tensors or (maker and _bounds(maker)):
            continue
        found[name] = None
        if maker and (maker.role is not Role.LINEAR or _weighs_squares(network, maker)):
            waiting += maker.inputs
    return list(found)


def _weighs_squares(network: Network, layer: Layer) -> bool:
    """A weighted sum of squares is a linear layer too."""
    source = network.makers.get(layer.inputs[0].name)
    return total_size(layer.outputs) == 1 and source is not None and _takes_size(source)


def _takes_size(layer: Layer) -> bool:
    """Whether it squares values, or takes their magnitudes."""
    is_square = any(is_op(node, "Mul") and node.inputs[0] is node.inputs[1] for node in layer.nodes)
    norms = ("Abs", "Pow", "ReduceL1", "ReduceL2", "ReduceSumSquare")
    return is_square or any(is_op(node, *norms) for node in layer.nodes)


def _is_score(network: Network, output: Value, tail: list[str]) -> bool:
    """A distance or an error: it grows with the size of a difference, and nothing learned follows."""
    makers = [network.makers[name] for name in tail if name in network.makers]
    is_product = any(is_op(layer.head, "Mul", "MatMul") and len(layer.inputs) == 2 for layer in makers)
    return any(map(_takes_size, makers)) or (is_product and total_size([output]) == 1)
