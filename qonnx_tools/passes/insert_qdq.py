"""Carrying out the plan."""

from collections import Counter

from qonnx_tools.calibrate.fallback import FASTER_IN_FLOAT, USES_SIZES
from qonnx_tools.graph import Model
from qonnx_tools.graph.float_steps import FloatSteps
from qonnx_tools.ops import Layer, Role
from qonnx_tools.passes.base import Context
from qonnx_tools.passes.log import PassLog
from qonnx_tools.passes.quantizing import QuantizingPass, network_of, statistics_of
from qonnx_tools.passes.round_weights import fitted_weights
from qonnx_tools.quantizer.encodings import choose_encodings
from qonnx_tools.quantizer.floats import has_quantizer, integer_layers
from qonnx_tools.quantizer.formats import Format, FormatOverride
from qonnx_tools.quantizer.overrides import require_matches
from qonnx_tools.quantizer.unbounded import room_for
from qonnx_tools.quantizer.writer import write_qdq


class InsertQdq(QuantizingPass, Format):
    """Quantize the weights, and put QuantizeLinear and DequantizeLinear round every layer."""

    overrides: tuple[FormatOverride, ...] = ()
    """Other formats for some layers."""
    keep_energies: bool = True
    """Squares and what leads from them to a root or a logarithm get no quantizer. Turn it off to quantize all."""
    byte_inputs: bool = True
    """An input whose samples are bytes, or bytes over 255, is `uint8_t` in C, and its codes are those bytes."""
    only_faster: bool | None = None
    """For `target: onnx`: leave in float whatever onnxruntime runs faster so. On unless other formats are asked for."""

    def announce(self, context: Context) -> None:
        if (kind := _wide_type(self)) and not self.overrides:
            context.require_wide_types(f"the type {kind} that insert_qdq is asked for", "`passes: int8`")
        for override in self.overrides:
            if kind := _wide_type(override):
                other_way = "leave that override out"
                context.require_wide_types(f'the type {kind} of "{override.name or override.op}"', other_way)
        settings = {key: getattr(self, key) for key in Format.model_fields}
        if self.signed is None:
            # With its default settings, onnxruntime runs only unsigned activations on integer kernels throughout.
            settings["signed"] = not context.float_fallback or self.power_of_two or bool(self.symmetric)
        context.plan.format = Format(**settings)
        context.plan.format_overrides = self.overrides
        context.plan.keep_energies = self.keep_energies
        context.plan.byte_inputs = self.byte_inputs
        is_plain = context.plan.format.grid == Format(signed=False).grid and 4 < self.weight_bits <= 8
        by_default = is_plain and not self.overrides and not context.widens
        context.only_faster = context.float_fallback and (by_default if self.only_faster is None else self.only_faster)

    def apply(self, model: Model, context: Context) -> None:
        network = network_of(model, context)
        plan = context.plan
        log = context.log
        require_matches(network, plan.format_overrides)
        encodings = choose_encodings(network, plan, statistics_of(network, context))
        fitted = fitted_weights(network, encodings, context)
        for name in room_for(network).scores if not plan.spare_ranges else ():
            log.warn(f'"{name}" is a score, and cannot rise much above what calibration saw. `passes: auto` lets it.')
        context.float_model = model.copy()
        write_qdq(network, plan, encodings, fitted)
        in_float = [layer for layer in network.all_layers if layer.role is Role.UNSUPPORTED]
        _report_floats(in_float, model.is_quantized, log)
        model.has_passed_quantizer = True
        if not network.tensors and not context.float_fallback:  # It is all integers, and its file is for C as it is.
            FloatSteps(is_all=True).record(model.metadata)
        quantized = [name for name in network.tensors if has_quantizer(name, network, plan, encodings)]
        for name in (name for name in quantized if name in encodings.dead):
            log.warn(f'"{name}" is zero on all the calibration data, so its range is a guess. Add data that drives it.')
        groups = [group for group in encodings.groups if has_quantizer(group[0], network, plan, encodings)]
        log.changed(f"{len(quantized)} tensors", f"quantized, with {len(groups)} encodings")
        log.changed(f"{len(integer_layers(network, plan, encodings))} layers", "have integer weights")


def _wide_type(asked: Format) -> str | None:
    if max(asked.activation_bits, asked.weight_bits) > 8:
        return "int16"
    return "int4" if asked.weight_bits <= 4 else None


def _report_floats(layers: list[Layer], has_quantizers: bool, log: PassLog) -> None:
    for layer in layers:
        log.kept(layer.head, f"stays in float: {layer.reason}")
    unable = [layer for layer in layers if layer.reason not in (FASTER_IN_FLOAT, USES_SIZES)]
    if not has_quantizers and any(layer.reason == FASTER_IN_FLOAT for layer in layers):
        log.warn(
            "the whole model stays in float, as onnxruntime would run no part of it faster in integers. To quantize it"
            " all the same, write `passes: [int8, insert_qdq: {only_faster: false}]`."
        )
    if unable:
        counts = sorted(Counter(layer.head.op for layer in unable).items())
        listed = ", ".join(f"{count} {op}" for op, count in counts)
        log.warn(f"these layers stay in float: {listed}.")
