"""Rounding the weights of a layer for its encodings."""

from qonnx_tools.calibrate.fallback import FALLBACK_KEY
from qonnx_tools.calibrate.network import Network
from qonnx_tools.ops import Layer
from qonnx_tools.quantizer.encodings import Encodings
from qonnx_tools.quantizer.floats import has_quantizer
from qonnx_tools.quantizer.overrides import weight_format
from qonnx_tools.quantizer.plan import Plan
from qonnx_tools.quantizer.rounding import RoundedWeights, Rounder


def rounder_of(layer: Layer, network: Network, plan: Plan, encodings: Encodings) -> Rounder:
    name = layer.outputs[0].name
    target = encodings.tensors[name] if has_quantizer(name, network, plan, encodings) else None
    chosen = weight_format(layer, plan)
    source = encodings.read_by(layer)
    multiplies_bytes = source.bits == 8 and chosen.weight_bits <= 8 and not layer.weights.is_transposed
    bounds_pairs = multiplies_bytes and FALLBACK_KEY in network.model.metadata
    channel_bits = plan.channel_bits.get(layer.head.name, ())
    is_current = len(channel_bits) == len(layer.weights.rows) and max(channel_bits) == chosen.weight_bits
    return Rounder(chosen, source, target, bounds_pairs, channel_bits if is_current else ())


def round_to_nearest(layer: Layer, network: Network, plan: Plan, encodings: Encodings) -> RoundedWeights:
    weights = layer.weights
    return rounder_of(layer, network, plan, encodings).round(weights.rows, weights.bias)
