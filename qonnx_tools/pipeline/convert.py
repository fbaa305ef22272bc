"""From the user's model and data to the model that the passes leave."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx

from qonnx_tools.calibrate.dataset import Dataset
from qonnx_tools.calibrate.network import Network
from qonnx_tools.config import Job, Settings
from qonnx_tools.data import Data, Samples, scale_mismatches
from qonnx_tools.data.pixels import require_known_scales
from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends.usage import WARNING_KEY
from qonnx_tools.graph import Model, has_shape, shape_of
from qonnx_tools.graph.checks import check_structure
from qonnx_tools.graph.classes import NAMES_KEY, record_classes
from qonnx_tools.graph.functions import inline_functions
from qonnx_tools.graph.limits import MAX_ACTIVATION
from qonnx_tools.graph.postprocessing import MAX_DETECTIONS_KEY
from qonnx_tools.graph.single_batch import KEPT_BATCH_KEY
from qonnx_tools.graph.state import recorded_state, require_state_names, state_pairs
from qonnx_tools.graph.training import require_inference_mode
from qonnx_tools.lower import lower
from qonnx_tools.ops.operator import has_c_type, is_constant, is_float
from qonnx_tools.passes.base import Context, Cost, Pass, Thrift, run_passes
from qonnx_tools.passes.calibrate import saved_shapes, saved_statistics
from qonnx_tools.passes.postprocessing import set_postprocessing_aside
from qonnx_tools.passes.rules.revisions import LATEST_REVISION
from qonnx_tools.pipeline.compiled import Compiled, compile_qdq
from qonnx_tools.pipeline.constants import with_constants
from qonnx_tools.pipeline.dynamic_sizes import DynamicLoader, sizes_lost_before_loading
from qonnx_tools.pipeline.exporting import exported
from qonnx_tools.pipeline.fixed_batch import BatchChooser
from qonnx_tools.pipeline.input_forms import record_input_forms
from qonnx_tools.pipeline.measuring import measure
from qonnx_tools.pipeline.postprocessing import confirm_postprocessing
from qonnx_tools.pipeline.size_check import check_dynamic_sizes
from qonnx_tools.pipeline.source import load_source
from qonnx_tools.pipeline.start import Start
from qonnx_tools.pipeline.subject import Subject, with_sample
from qonnx_tools.pipeline.ways_out import Advisor
from qonnx_tools.program import Program
from qonnx_tools.program.cadence import Cadence
from qonnx_tools.quality.meaning import shown_outputs
from qonnx_tools.quality.probe import Probe, calibration_probe
from qonnx_tools.report.answers import check_answers
from qonnx_tools.report.classes import named_classes
from qonnx_tools.verify.streaming import compare_streamed


@dataclass
class Conversion:
    settings: Settings
    original: Model
    """Before any pass."""
    model: Model
    context: Context
    advisor: Advisor
    evaluation: Samples | None = None
    evaluation_path: str | None = None
    """As the config has it."""
    warnings: list[str] = field(default_factory=list)
    inexact_passes: list[str] = field(default_factory=list)
    """The user's own passes that ran, and may have changed what the model computes."""

    def run(self, passes: Sequence[Pass]) -> None:
        self.inexact_passes += [step.name() for step in passes if not step.exact and not step.is_builtin()]
        self.context.measure = partial(self._cost_after, [step for step in passes if step.runs_last])
        with self.advisor.advising():
            run_passes(self.model, passes, self.context)
        self.warnings += [warning for log in self.context.logs for warning in log.warnings]
        if self.ships_c and self.settings.compare_rewrites:
            self._verify_streaming()
            confirm_postprocessing(self.comparable, self.samples or ())
        if not self.settings.writes_c:
            self.warnings += check_dynamic_sizes(self.reference, self.model, self.reloaded(), self.samples)

    def compile(self) -> Compiled:
        with self.advisor.advising():
            return compile_qdq(self.reloaded(), self.settings)

    def lowered(self) -> Program:
        """The result up to where it is compared value by value, which is before any post-processing."""
        with self.advisor.advising():
            return lower(self.reloaded() if self.model.postprocessing is None else self.model.to_proto())

    def _cost_after(self, last_passes: Sequence[Pass], model: Model, thrift: Thrift | None = None) -> Cost:
        """That of what would ship: a streamed model takes far less than its windowed form."""
        run_passes(model, last_passes, Context(compare_rewrites=False))
        return measure(model, self.settings, thrift)

    def _verify_streaming(self) -> None:
        """This is what lets the report measure the windowed model in place of the streamed one."""
        windowed = self.context.windowed
        if not windowed:
            return
        if cadence := Cadence.of(self.model.metadata):
            compare_streamed(lower(windowed.to_proto()), self.lowered(), cadence, self.samples or ())

    def require_for_c(self) -> None:
        if not self.model.is_for_c:
            raise QonnxError("the passes only rewrite the model. Choose a recipe such as auto, int8 or float.")

    @cached_property
    def serialized(self) -> bytes:
        return bytes(exported(self.model, self.settings).SerializeToString())

    def reloaded(self) -> onnx.ModelProto:
        """The back end sees the bytes of the file and nothing else, as it does for anyone's model."""
        return onnx.load_model_from_string(self.serialized)

    @property
    def comparable(self) -> Model:
        """The result, with the inputs of the original. For a streamed one, the model that takes a whole window."""
        return self.context.windowed or self.model

    @property
    def samples(self) -> Samples | None:
        return self.evaluation or self.context.samples

    @property
    def ships_c(self) -> bool:
        return self.settings.writes_c and self.model.is_for_c

    @property
    def reference(self) -> Model:
        """What the result is compared with: the original, unless a user's pass gave the model other ports."""
        if _ports(self.original) == _ports(self.comparable):
            return self.original
        return self.context.float_model or self.comparable

    @cached_property
    def probe(self) -> Probe | None:
        """The evaluation data, or else the calibration samples that nothing was fitted to. Ask after the passes."""
        context = self.context
        state = state_pairs(self.reference.metadata)
        if self.evaluation:
            return Probe.of_all(self.evaluation, state)
        if context.samples is None or not self.model.is_for_c or not shown_outputs(self.reference):
            return None
        model = context.float_model or self.reference
        network = Network(model)
        dataset = context.dataset or Dataset(network, context.samples, keep_outliers=True)
        return calibration_probe(network, dataset, context.meanings(model))


def _ports(model: Model) -> dict[str, tuple[int, ...]]:
    return {value.name: shape_of(value) for value in (*model.inputs, *shown_outputs(model))}


def prepare(
    proto: onnx.ModelProto,
    settings: Settings,
    calibration: Data | None = None,
    evaluation: Data | None = None,
    folder: Path = Path(),
    passes: Sequence[Pass] = (),
) -> Conversion:
    """Reads and checks everything, so that a fault shows before the work starts."""
    state = recorded_state(proto) | settings.state
    _check_state(proto, state, settings.outputs)
    check_structure(proto)
    proto = inline_functions(with_constants(proto, settings.constants, settings.inputs, state, folder))
    stated = {name: shape for name, shape in settings.inputs.items() if name not in settings.constants}
    saved = saved_statistics(passes, folder)
    revision = min((each.revision for each in saved), default=LATEST_REVISION)
    subject = Subject(proto, stated, state, settings.outputs, revision, folder)
    calibration, calibration_start = with_sample(calibration, "calibration")
    evaluation, evaluation_start = with_sample(evaluation, "evaluation")
    starts = {"calibration": calibration_start, "evaluation": evaluation_start}
    batch = BatchChooser(
        subject, settings, {role: data for role, data in starts.items() if data is not None}, saved
    ).choose()
    subject = batch.subject
    start = Start(subject, settings.start) if settings.start else None
    open_data = (start or subject).open
    calibration_samples = None if calibration is None else open_data(calibration, "calibration")
    evaluation_samples = None if evaluation is None else open_data(evaluation, "evaluation", calibration_samples)
    if start:
        subject = start.tail
        state = dict(subject.state)
    given = [samples for samples in (calibration_samples, evaluation_samples) if samples is not None]
    warnings = [*batch.warnings, *(warning for samples in given for warning in samples.warnings)]
    if calibration_samples and evaluation_samples:
        _require_same_shapes(calibration_samples, evaluation_samples)
        warnings += scale_mismatches(calibration_samples, evaluation_samples)

    data_shapes = given[0].shapes if given else {}
    shapes = saved_shapes(saved, subject.inputs) | data_shapes
    if settings.writes_c:
        model = subject.load(shapes)
    else:
        model = DynamicLoader(subject, calibration_samples or evaluation_samples, warnings).load(shapes, passes, saved)
        warnings += sizes_lost_before_loading(proto, subject, settings)
    require_inference_mode(model)
    if settings.writes_c:
        _require_small_activations(model)
        warnings += _rename_passthrough_outputs(model, state.values())
    model.interface.keep_state(state)
    if assumption := model.metadata.pop(WARNING_KEY, None):
        warnings.append(assumption)
    if batch.is_kept:
        model.metadata[KEPT_BATCH_KEY] = "true"
    if settings.max_detections:
        model.metadata[MAX_DETECTIONS_KEY] = str(settings.max_detections)
    nameable = {name for node in (subject.proto if start else proto).graph.node for name in node.output}
    advisor = Advisor(model.copy(), nameable, settings.start)
    if settings.writes_c and (model.is_for_c or any(step.leads_to_c() for step in passes)):
        with advisor.advising():
            set_postprocessing_aside(model)
    if given:
        _require_measurable_ports(model)
    for samples in given:
        require_known_scales(model, samples)
    if settings.writes_c:
        record_input_forms(model, settings.interleaved, given[0] if given else None, saved)
    results = [value for value in model.outputs if value.name not in state.values()]
    if evaluation_samples:
        warnings += check_answers(results, evaluation_samples, calibration_samples)
    for samples in given:  # Those of the evaluation data come last.
        if names := named_classes(results, samples):
            record_classes(model.metadata, names, NAMES_KEY)

    original = model.copy()
    context = Context(
        samples=calibration_samples,
        float_fallback=not settings.writes_c,
        compare_rewrites=settings.compare_rewrites,
        folder=folder,
        flash=settings.flash,
        ram=settings.ram,
        optimize=settings.optimize,
        opset=settings.opset,
        original=original,
    )
    return Conversion(settings, original, model, context, advisor, evaluation=evaluation_samples, warnings=warnings)


def prepare_job(job: Job) -> Conversion:
    config = job.config
    proto, calibration = load_source(job.path(config.model), config, config.calibration, job.folder)
    conversion = prepare(proto, config, calibration, config.evaluation, job.folder, job.passes)
    if config.evaluation and config.evaluation.path:
        conversion.evaluation_path = str(config.evaluation.path)
    return conversion


def _require_small_activations(model: Model) -> None:
    computed = [value for _, node in model.walk() for value in node.outputs]
    for value in (*model.inputs, *computed):
        if has_shape(value) and math.prod(value.shape) > MAX_ACTIVATION and not is_constant(value):
            raise QonnxError(
                f'"{value.name}" has the shape {list(value.shape)}: in C a tensor may hold at most {MAX_ACTIVATION:,}'
                " elements. Use a smaller input, or `target: onnx`."
            )


def _require_measurable_ports(model: Model) -> None:
    """onnxruntime neither takes nor gives arrays of 8-bit floats or 4-bit integers."""
    for kind, values in (("input", model.inputs), ("output", model.outputs)):
        for value in values:
            if value.dtype is not None and value.dtype != np.object_ and not has_c_type(value):
                raise QonnxError(
                    f'the {kind} "{value.name}" has the type {value.dtype}. Use float, bool or an integer type of 8'
                    " bits or more, or cut it off with `start:` or `outputs:`."
                )


def _rename_passthrough_outputs(model: Model, state_outputs: Collection[str]) -> list[str]:
    """A float input that is also an output comes out rounded, so it is another tensor and needs another name."""
    warnings = []
    for index, value in enumerate(model.outputs):
        is_input = any(value is given for given in model.inputs)
        if is_input and is_float(value) and value.name not in state_outputs:
            renamed = model.add("Identity", [value], value.name)
            model.graph.outputs[index] = renamed
            warnings.append(f'the input "{value.name}" is also an output, which is now called "{renamed.name}".')
    return warnings


def _check_state(proto: onnx.ModelProto, state: Mapping[str, str], cut_at: Sequence[str]) -> None:
    inputs = [value.name for value in proto.graph.input]
    outputs = [value.name for value in proto.graph.output]
    require_state_names(state, inputs, [*outputs, *cut_at])


def _require_same_shapes(calibration: Samples, evaluation: Samples) -> None:
    for name, shape in calibration.shapes.items():
        other = evaluation.shapes.get(name, shape)
        if other != shape:
            raise QonnxError(
                f'{evaluation.source}: input "{name}" has the shape {list(other)}, but {list(shape)} in'
                f" {calibration.source}. A model is converted for one shape."
            )
