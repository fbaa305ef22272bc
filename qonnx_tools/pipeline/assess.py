"""Measuring what a conversion has made."""

import onnx

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model, shape_of
from qonnx_tools.graph.state import state_pairs
from qonnx_tools.lower import lower
from qonnx_tools.pipeline.convert import Conversion
from qonnx_tools.program import Program
from qonnx_tools.quantizer.check import Finding, check
from qonnx_tools.report.accuracy import Evaluator
from qonnx_tools.report.noise import Noise, trace_noise


def evaluator_for(conversion: Conversion, program: Program | None = None) -> Evaluator:
    """`program` is the result's, if the caller has it already."""
    if not (conversion.settings.writes_c and conversion.model.is_quantized):
        return Evaluator(conversion.original, conversion.comparable)
    if windowed := conversion.context.windowed:
        return Evaluator(conversion.original, lower(windowed.to_proto()))
    return Evaluator(conversion.original, program or lower(conversion.reloaded()))


def compare_models(conversion: Conversion, other: onnx.ModelProto | Program) -> Evaluator:
    """For a result that was made elsewhere, and so may not match the original."""
    original = conversion.original
    state = state_pairs(original.metadata)
    input_shapes = {value.name: shape_of(value) for value in original.inputs}
    output_shapes = {value.name: shape_of(value) for value in original.outputs if value.name not in state.values()}
    result: Model | Program
    if isinstance(other, Program):
        result = other
        result_shapes = {port.name: port.tensor.shape for port in (*other.inputs, *other.outputs)}
    else:
        names = {value.name for value in other.graph.input}
        result = Model.from_proto(other, {name: shape for name, shape in input_shapes.items() if name in names})
        result_shapes = {value.name: shape_of(value) for value in (*result.inputs, *result.outputs)}
    for name, shape in (output_shapes | input_shapes).items():
        if name not in state and result_shapes.get(name) != shape:
            raise QonnxError(
                f'the quantized model has no input or output "{name}" of the shape {list(shape)}, as the original has.'
            )
    return Evaluator(original, result)


def noise_of(conversion: Conversion) -> Noise | None:
    """None for a model that arrived quantized, as there is no float one to compare it with."""
    context = conversion.context
    samples = conversion.samples
    if context.float_model is None or samples is None:
        return None
    if context.dataset and context.dataset.samples is samples:  # Calibration has prepared these already.
        return trace_noise(context.float_model, conversion.comparable, context.dataset)
    return trace_noise(context.float_model, conversion.comparable, samples)


def findings_of(conversion: Conversion) -> list[Finding]:
    """Those of the `check` pass if it ran, and otherwise for the widths that the passes were told of."""
    context = conversion.context
    if context.findings is not None:
        return context.findings
    if not conversion.model.is_quantized:
        return []
    widths = context.plan.format
    return check(
        conversion.comparable, conversion.samples, scale_bits=widths.scale_bits, buffer_bitwidth=widths.buffer_bitwidth
    )
