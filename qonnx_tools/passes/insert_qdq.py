"""Carrying out the plan."""

from collections import Counter

from qonnx_tools.calibrate.fallback import FALLBACK_KEY
from qonnx_tools.graph import Model
from qonnx_tools.ops import Role
from qonnx_tools.passes.base import Context
from qonnx_tools.passes.quantizing import QuantizingPass, network_of, statistics_of
from qonnx_tools.passes.round_weights import fitted_weights
from qonnx_tools.quantizer.encodings import choose_encodings
from qonnx_tools.quantizer.floats import has_quantizer, integer_layers
from qonnx_tools.quantizer.formats import Format, FormatOverride
from qonnx_tools.quantizer.overrides import require_matches
from qonnx_tools.quantizer.writer import write_qdq


class InsertQdq(QuantizingPass, Format):
    """Quantize the weights, and put QuantizeLinear and DequantizeLinear round every layer."""

    overrides: tuple[FormatOverride, ...] = ()
    """Other formats for some layers."""

    def announce(self, context: Context) -> None:
        settings = {key: getattr(self, key) for key in Format.model_fields}
        if self.signed is None:
            # With its default settings, onnxruntime runs only unsigned activations on integer kernels throughout.
            settings["signed"] = not context.float_fallback or self.power_of_two or bool(self.symmetric)
        context.plan.format = Format(**settings)
        context.plan.format_overrides = self.overrides

    def apply(self, model: Model, context: Context) -> None:
        network = network_of(model, context)
        plan = context.plan
        log = context.log
        require_matches(network, self.overrides)
        encodings = choose_encodings(network, plan, statistics_of(network, context))
        fitted = fitted_weights(network, encodings, context)
        context.float_model = model.copy()
        write_qdq(network, plan, encodings, fitted)
        in_float = [layer for layer in network.all_layers if layer.role is Role.UNSUPPORTED]
        for layer in in_float:
            log.kept(layer.head, f"stays in float: {layer.reason}")
        if in_float:
            counts = sorted(Counter(layer.head.op for layer in in_float).items())
            listed = ", ".join(f"{count} {op}" for op, count in counts)
            log.warn(f"these layers stay in float: {listed}.")
        elif not plan.float_tensors:
            model.metadata.pop(FALLBACK_KEY, None)
        quantized = [name for name in network.tensors if has_quantizer(name, network, plan)]
        for name in (name for name in quantized if name in encodings.dead):
            log.warn(f'"{name}" is zero on all the calibration data, so its range is a guess. Add data that drives it.')
        groups = [group for group in encodings.groups if has_quantizer(group[0], network, plan)]
        log.changed(f"{len(quantized)} tensors", f"quantized, with {len(groups)} encodings")
        log.changed(f"{len(integer_layers(network, plan))} layers", "have integer weights")
