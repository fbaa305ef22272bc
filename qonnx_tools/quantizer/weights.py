"""Rounding the weights of a layer for its encodings."""

from qonnx_tools.ops import Layer
from qonnx_tools.quantizer.encodings import Encodings
from qonnx_tools.quantizer.overrides import weight_format
from qonnx_tools.quantizer.plan import Plan
from qonnx_tools.quantizer.rounding import RoundedWeights, Rounder


def rounder_of(layer: Layer, plan: Plan, encodings: Encodings) -> Rounder:
    target = encodings.tensors[layer.outputs[0].name]
    return Rounder(weight_format(layer, plan), encodings.read_by(layer), target, layer.weights.repeats)


def round_to_nearest(layer: Layer, plan: Plan, encodings: Encodings) -> RoundedWeights:
    weights = layer.weights
    return rounder_of(layer, plan, encodings).round(weights.rows, weights.bias)
