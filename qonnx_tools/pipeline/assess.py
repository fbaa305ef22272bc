"""Measuring what a conversion has made."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress

import onnx

from qonnx_tools.calibrate.fallback import FALLBACK_KEY
from qonnx_tools.codegen import Generated
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model, shape_of
from qonnx_tools.graph.postprocessing import MAX_DETECTIONS_KEY
from qonnx_tools.graph.reader import metadata_of
from qonnx_tools.graph.state import record_state, require_state_names, state_pairs
from qonnx_tools.lower import lower
from qonnx_tools.ops.traits import mixes_axis
from qonnx_tools.passes.postprocessing import set_postprocessing_aside
from qonnx_tools.pipeline import engines
from qonnx_tools.pipeline.compiled import Compiled, portable_c
from qonnx_tools.pipeline.constants import with_constants
from qonnx_tools.pipeline.convert import Conversion
from qonnx_tools.pipeline.fixed_batch import with_batch_like
from qonnx_tools.program import MemorySpace, Program
from qonnx_tools.quality.engines import Engine
from qonnx_tools.quality.meaning import shown_outputs
from qonnx_tools.quantizer.check import Finding, check
from qonnx_tools.report.accuracy import Evaluator
from qonnx_tools.report.noise import Noise, trace_noise
from qonnx_tools.verify import MissingToolError
from qonnx_tools.verify.hosted import HostedModel, hosted

_MOST_SIMULATED_CALLS = 128
"""Of a model without state. For so few, writing and building C that nobody asked for takes longer."""


@contextmanager
def evaluator_for(conversion: Conversion) -> Iterator[Evaluator]:
    """For a result that has not been compiled."""
    if not conversion.ships_c or conversion.context.windowed:
        yield evaluator(conversion, engine_for(conversion))
        return
    with _evaluator_of(conversion, conversion.lowered()) as found:
        yield found


@contextmanager
def _evaluator_of(conversion: Conversion, program: Program) -> Iterator[Evaluator]:
    assert conversion.probe
    calls = len(conversion.probe)
    if program.buffers(MemorySpace.STATE) or calls > _MOST_SIMULATED_CALLS:
        with _hosted_if_possible(portable_c(program), calls) as model:
            yield evaluator(conversion, engines.in_c(model, program))
    else:
        yield evaluator(conversion, engines.in_simulator(program))


def evaluator(conversion: Conversion, result: Engine) -> Evaluator:
    reference = conversion.reference
    return Evaluator(reference, result, conversion.context.meanings(reference))


def engine_for(conversion: Conversion, compiled: Compiled | None = None, model: HostedModel | None = None) -> Engine:
    """`compiled` and `model` are the result's, if there is C, and if it could be built."""
    windowed = conversion.context.windowed
    if not conversion.ships_c:
        exported = windowed.export(mixes_axis, conversion.settings.opset) if windowed else conversion.reloaded()
        return engines.in_default_session(conversion.comparable, exported)
    if windowed:
        return engines.in_simulator(lower(windowed.to_proto()))
    assert compiled
    return engines.in_c(model, compiled.program)


@contextmanager
def _hosted_if_possible(generated: Generated, calls: int) -> Iterator[HostedModel | None]:
    with ExitStack() as stack:
        model = None
        with suppress(MissingToolError):
            model = stack.enter_context(hosted(generated, calls))
        yield model


@contextmanager
def compare_models(conversion: Conversion, other: onnx.ModelProto | Compiled) -> Iterator[Evaluator]:
    """For a result that was made elsewhere, and so may not match the original."""
    if not isinstance(other, Compiled):
        other = with_batch_like(_with_same_constants(other, conversion), conversion.original)
    cut = _before_postprocessing(conversion, other.qdq if isinstance(other, Compiled) else other)
    original = conversion.original
    if cut and isinstance(other, Compiled):
        with _evaluator_of(conversion, lower(cut)) as found:
            yield found
        return
    if isinstance(other, Compiled):
        assert conversion.probe
        program = other.program
        _require_interface(
            original,
            {port.name: port.shape for port in (*program.inputs, *program.outputs)},
            [port.name for port in program.inputs],
        )
        with _hosted_if_possible(other.for_host, len(conversion.probe)) as model:
            yield evaluator(conversion, engines.in_c(model, program))
        return
    other = cut or other
    names = {value.name for value in other.graph.input}
    result = Model.from_proto(other, {value.name: shape_of(value) for value in original.inputs if value.name in names})
    _require_interface(
        original,
        {value.name: shape_of(value) for value in (*result.inputs, *shown_outputs(result))},
        [value.name for value in result.inputs],
    )
    state = state_pairs(original.metadata)
    require_state_names(state, names, [value.name for value in other.graph.output])
    record_state(result.metadata, state)
    is_for_runtime = not conversion.settings.writes_c
    yield evaluator(
        conversion, engines.in_default_session(result, other) if is_for_runtime else engines.as_written(result)
    )


def _with_same_constants(other: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    """For the inputs that it still has."""
    settings = conversion.settings
    fed = {value.name for value in other.graph.input}
    constants = {name: value for name, value in settings.constants.items() if name in fed}
    return with_constants(other, constants, settings.inputs, (), conversion.context.folder)


def _before_postprocessing(conversion: Conversion, other: onnx.ModelProto) -> onnx.ModelProto | None:
    """The other model up to the original's boxes and scores, if it has those. The original then ends there too."""
    original = conversion.original.copy()
    if conversion.settings.writes_c and FALLBACK_KEY not in metadata_of(other):
        with suppress(QonnxError):
            set_postprocessing_aside(original)
    if original.postprocessing is None:
        return None
    names = [value.name for value in original.outputs]
    has_them = set(names) <= {name for node in other.graph.node for name in node.output}
    conversion.original = conversion.model = conversion.context.original = original if has_them else original.whole()
    if not has_them:
        return None
    original.metadata.update(item for item in metadata_of(other).items() if item[0] == MAX_DETECTIONS_KEY)
    fed = {value.name for value in other.graph.input}
    shapes = {value.name: shape_of(value) for value in original.inputs if value.name in fed}
    return Model.from_proto(other, shapes, names).to_proto()


def _require_interface(original: Model, shapes: dict[str, tuple[int, ...]], inputs: Collection[str]) -> None:
    """The result may lack an input that the rewrites showed to be unused, but then has no other in its place."""
    state = state_pairs(original.metadata)
    has_no_other = set(inputs) <= {value.name for value in original.inputs}
    kept = [value for value in original.inputs if value.name in inputs or not has_no_other]
    for value in (*shown_outputs(original), *kept):
        if value.name not in state and shapes.get(value.name) != shape_of(value):
            raise QonnxError(
                f'the quantized model has no input or output "{value.name}" of the shape {list(shape_of(value))}, as'
                " the original has."
            )


def noise_of(conversion: Conversion, *, thorough: bool = False) -> Noise | None:
    """None for a model that arrived quantized, as there is no float one to compare it with."""
    context = conversion.context
    probe = conversion.probe
    if context.float_model is None or probe is None:
        return None
    meanings = context.meanings(context.float_model)
    if not meanings:
        return None
    return trace_noise(context.float_model, conversion.comparable, meanings, probe, thorough=thorough)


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
