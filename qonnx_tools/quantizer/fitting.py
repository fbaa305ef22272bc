"""Rounding weights layer by layer, each to suit what the quantized layers before it really give.

Each layer is refitted, then rounded by GPTQ, and last gets bias correction. The float model and the quantized one run
side by side on the same samples.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qonnx_tools.calibrate.batches import in_batches, loop_steps
from qonnx_tools.calibrate.dataset import Dataset
from qonnx_tools.calibrate.network import Network, total_size
from qonnx_tools.fixedpoint import Array, Encoding
from qonnx_tools.graph.runner import Batch
from qonnx_tools.ops import Layer, Role
from qonnx_tools.progress import with_progress
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.encodings import Encodings
from qonnx_tools.quantizer.floats import has_quantizer, integer_layers
from qonnx_tools.quantizer.gptq import Gptq
from qonnx_tools.quantizer.patches import half_hessians, mean_patch
from qonnx_tools.quantizer.plan import Plan
from qonnx_tools.quantizer.refit import refit
from qonnx_tools.quantizer.rounding import Codes, RoundedWeights
from qonnx_tools.quantizer.weights import round_to_nearest, rounder_of

LIVE_VALUES = 10 << 20
"""Bounds the samples used: this many values of each of the two models are in memory at once."""
MIN_SAMPLES = 2
MAX_SAMPLES = 2048


@dataclass
class Fitter:
    network: Network
    plan: Plan
    encodings: Encodings
    refit: bool
    gptq: bool
    in_isolation: bool = False
    """Whether each layer is fitted to the float model's values, as if no other were quantized."""

    def fit(self, dataset: Dataset) -> dict[str, RoundedWeights]:
        layers = self.network.layers
        last_use = {value.name: index for index, layer in enumerate(layers) for value in layer.inputs}
        count = int(np.clip(LIVE_VALUES // self._most_live(last_use), MIN_SAMPLES, MAX_SAMPLES))
        (float_values,) = in_batches(dataset.for_weights(count), count)
        quantized_values = float_values
        if not self.in_isolation:
            quantized_values = self._quantized({name: array.copy() for name, array in float_values.items()})
        fitted: dict[str, RoundedWeights] = {}
        for index, layer in enumerate(with_progress(layers, "Rounding weights", len(layers))):
            constants = self._fit_within(layer, float_values, quantized_values, fitted)
            runner = self.network.parts.runner(layer.inputs, layer.outputs)
            float_values |= runner.run(float_values)
            if not self.in_isolation:
                if constants:
                    runner = self.network.parts.runner(layer.inputs, layer.outputs, constants)
                quantized_values |= self._quantized(runner.run(quantized_values))
            for name in [name for name in float_values if last_use.get(name, -1) <= index]:
                del float_values[name]
                quantized_values.pop(name, None)
        return fitted

    def _most_live(self, last_use: dict[str, int]) -> int:
        """The most values of one sample that are held at once."""
        live = most = total_size(self.network.model.inputs)
        for index, layer in enumerate(self.network.layers):
            live += total_size(layer.outputs)
            inner = loop_steps(layer.head) * total_size(each.inputs[0] for each in self._inside(layer))
            most = max(most, live + inner)
            finished = {value.name: value for value in layer.inputs if last_use[value.name] == index}
            live -= total_size(finished.values())
        return most

    @cached_property
    def _integer_layers(self) -> list[Layer]:
        return integer_layers(self.network, self.plan, self.encodings)

    def linear_within(self, layer: Layer) -> list[Layer]:
        """The layers with integer weights among one of the network's own and those in its body."""
        return [layer] if layer in self._integer_layers else self._inside(layer)

    def _inside(self, layer: Layer) -> list[Layer]:
        """The layers with integer weights in the body of a loop."""
        if layer.role is not Role.LOOP:
            return []
        (body,) = self.network.model.bodies(layer.head)
        scopes = self.network.scopes
        return [each for each in self._integer_layers if scopes[each.outputs[0].name].graph is body.graph]

    def _quantized(self, values: Batch) -> Batch:
        """Rounds, in place, the tensors that get a quantizer."""
        for name, array in values.items():
            if has_quantizer(name, self.network, self.plan, self.encodings):
                _fake_quantize(array, self.encodings.tensors[name])
        return values

    def _fit_within(
        self, layer: Layer, float_values: Batch, quantized_values: Batch, fitted: dict[str, RoundedWeights]
    ) -> Batch:
        """Adds the weights of a layer, or of those in a loop, to `fitted`. Returns the constants that they replace."""
        linear = self.linear_within(layer)
        if linear and layer.role is Role.LOOP:
            # Each step counts as a sample. A loop is not run quantized, so its layers see rounded float values.
            names = [each.inputs[0].name for each in linear]
            steps = self.network.parts.runner(layer.inputs, layer.outputs, inner=names).run(float_values)
            float_values = quantized_values = {name: steps[name].reshape(-1, *steps[name].shape[2:]) for name in names}
        constants: Batch = {}
        for each in linear:
            name = each.inputs[0].name
            quantized_inputs = quantized_values[name]
            if layer.role is Role.LOOP or name in self.encodings.narrowed:
                quantized_inputs = quantized_inputs.copy()
                _fake_quantize(quantized_inputs, self.encodings.read_by(each))
            rounded = self._fit(each, float_values[name], quantized_inputs)
            fitted[each.head.name] = rounded
            constants |= constants_of(each, rounded)
        return constants

    def _keeps_silence(self, layer: Layer) -> bool:
        """Whether silence passes it on its way to a logarithm, which would show any bias that it were given."""
        made = layer.outputs[0].name
        has_no_bias = np.abs(layer.weights.bias).max() < self.encodings.tensors[made].scale
        return bool(has_no_bias and self.network.floors and made in self.encodings.energies.needs)

    def _fit(self, layer: Layer, float_inputs: Array, quantized_inputs: Array) -> RoundedWeights:
        weights = layer.weights
        if not weights.is_canonical:
            return round_to_nearest(layer, self.network, self.plan, self.encodings)
        rounder = rounder_of(layer, self.network, self.plan, self.encodings)
        groups = weights.groups
        matrix = weights.rows.reshape(groups, -1, weights.rows.shape[1]).astype(np.float64)
        depth = matrix.shape[2]
        float_mean = mean_patch(weights, float_inputs).reshape(groups, -1, 1)
        quantized_mean = mean_patch(weights, quantized_inputs).reshape(groups, -1, 1)
        float_output_mean = weights.bias + (matrix @ float_mean).ravel()

        keeps_silence = self._keeps_silence(layer)
        gptq = None
        damped_hessian = None
        if (self.refit or self.gptq) and depth <= tuning.MAX_HESSIAN_INPUTS and len(float_inputs) > 1:
            first, second = half_hessians(weights, float_inputs, quantized_inputs, matrix, rounder.source.scale)
            hessian = first + second
            damped_hessian = hessian.damped(tuning.GPTQ_DAMPING).astype(np.float32)
            if self.refit and not keeps_silence:
                matrix = refit(matrix, first, second)
            if self.gptq:
                gptq = Gptq(hessian)

        def round_rows(rows: Array, scales: Array) -> Codes:
            if gptq:
                steps = rows / scales[:, None]
                by_group = (each.reshape(matrix.shape) for each in (steps, *rounder.limits_of(steps)))
                codes = gptq.round(*by_group).reshape(rows.shape)
            else:
                codes = rounder.nearest(rows, scales)
            if keeps_silence:
                return Codes(codes, bias=weights.bias)
            # Bias correction: each output keeps the mean that it has in the float model.
            mean_product = (codes.reshape(matrix.shape) @ quantized_mean).ravel() * scales
            return Codes(codes, bias=float_output_mean - mean_product)

        def output_errors(rows: Array, scales: Array) -> Array:
            dequantized = round_rows(rows, scales).weights * scales[:, None]
            errors = (dequantized - rows).reshape(matrix.shape).astype(np.float32)
            return np.asarray(np.vecdot(errors @ damped_hessian, errors).ravel())

        # In isolation the fit only estimates noise, and does without a pass of GPTQ for each scale.
        loss = None if damped_hessian is None or self.in_isolation else output_errors
        return rounder.round(matrix.reshape(-1, depth), weights.bias, round_rows, loss)


def constants_of(layer: Layer, rounded: RoundedWeights) -> Batch:
    """What takes the place of the float model's constants, by their names."""
    weights = layer.weights
    constants = {layer.head.inputs[weights.index].name: weights.from_rows(rounded.rows)}
    if weights.has_plain_bias:
        constants[layer.head.inputs[weights.bias_index].name] = rounded.bias
    return constants


def fitting_basis(network: Network, plan: Plan, encodings: Encodings) -> str:
    """A digest of all that rounded weights are made for."""
    lines = [*plan.float_tensors, *encodings.floats.layers]
    for layer in integer_layers(network, plan, encodings):
        rounder = rounder_of(layer, network, plan, encodings)
        settings = rounder.format.model_dump(exclude={"signed"})
        lines.append(f"{layer.outputs[0].name} {rounder.source} {rounder.target} {settings}")
        if rounder.channel_bits:
            lines.append(f"{layer.outputs[0].name} {rounder.channel_bits}")
        if rounder.bounds_pairs:
            lines.append(f"{layer.outputs[0].name} has bounded pairs")
    return hashlib.sha256(f"{network.fingerprint} {sorted(lines)}".encode()).hexdigest()


def _fake_quantize(values: Array, encoding: Encoding) -> None:
    """Quantizes and dequantizes in place."""
    values[np.isnan(values)] = 0  # Rounded values can make 0 / 0 where the float ones do not.
    with np.errstate(over="ignore"):  # A mask may hold the lowest float.
        values /= np.float32(encoding.scale)
    np.rint(values, out=values)
    np.clip(values, *encoding.span, out=values)
    values *= np.float32(encoding.scale)
