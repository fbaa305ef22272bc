"""From the user's model and data to the model that the passes leave."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import onnx

from qonnx_tools.config import Job, Settings
from qonnx_tools.data import Data, Samples, open_samples, scale_mismatches
from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends import load_model
from qonnx_tools.graph import Model, has_shape
from qonnx_tools.graph.limits import MAX_ACTIVATION
from qonnx_tools.graph.state import record_state, recorded_state, require_state_names
from qonnx_tools.lower import lower
from qonnx_tools.ops.operator import is_constant, is_float
from qonnx_tools.ops.traits import mixes_axis
from qonnx_tools.passes.base import Context, Pass, run_passes
from qonnx_tools.pipeline.compiled import measure
from qonnx_tools.program.cadence import Cadence
from qonnx_tools.verify.streaming import compare_streamed


@dataclass
class Conversion:
    settings: Settings
    original: Model
    """Before any pass."""
    model: Model
    context: Context
    evaluation: Samples | None = None
    warnings: list[str] = field(default_factory=list)

    def run(self, passes: Sequence[Pass]) -> None:
        run_passes(self.model, passes, self.context)
        self.warnings += [warning for log in self.context.logs for warning in log.warnings]
        if self.settings.writes_c and self.settings.compare_rewrites and self.model.is_quantized:
            self._confirm_stream()

    def _confirm_stream(self) -> None:
        """This is what lets the report measure the windowed model in place of the streamed one."""
        if (windowed := self.context.windowed) and (cadence := Cadence.of(self.model.metadata)):
            compare_streamed(lower(windowed.to_proto()), lower(self.reloaded()), cadence, self.samples or ())

    def require_quantized(self) -> None:
        if not self.model.is_quantized:
            raise QonnxError("the passes leave the model in float. Choose a recipe such as int8, or add insert_qdq.")

    @cached_property
    def serialized(self) -> bytes:
        return bytes(self.model.export(mixes_axis).SerializeToString())

    def reloaded(self) -> onnx.ModelProto:
        """The back end sees the bytes of the file and nothing else, as it does for anyone's model."""
        return onnx.load_model_from_string(self.serialized)

    @property
    def comparable(self) -> Model:
        """The result, with the inputs of the original. For a streamed one, its twin that takes a whole window."""
        return self.context.windowed or self.model

    @property
    def samples(self) -> Samples | None:
        return self.evaluation or self.context.samples


def prepare(
    proto: onnx.ModelProto,
    settings: Settings,
    calibration: Data | None = None,
    evaluation: Data | None = None,
    folder: Path = Path(),
) -> Conversion:
    """Reads and checks everything, so that a fault shows before the work starts."""
    state = recorded_state(proto) | settings.state
    _check_state(proto, state, settings.outputs)
    opened = partial(open_samples, proto=proto, base=folder, inputs=settings.inputs, state=state)
    samples = None if calibration is None else opened(calibration, role="calibration")
    held_back = None if evaluation is None else opened(evaluation, role="evaluation")
    given = [each for each in (samples, held_back) if each is not None]
    warnings = [warning for each in given for warning in each.warnings]
    if samples and held_back:
        _require_same_shapes(samples, held_back)
        warnings += scale_mismatches(samples, held_back)
    outputs = list(dict.fromkeys([*settings.outputs, *state.values()])) if settings.outputs else None
    model = Model.from_proto(proto, (given[0].shapes if given else {}) | settings.inputs, outputs)
    if settings.writes_c:
        _require_small_activations(model)
        warnings += _separate_echoes(model, state.values())
    record_state(model.metadata, state)
    context = Context(samples, not settings.writes_c, settings.compare_rewrites, folder=folder)
    context.flash, context.ram = settings.flash, settings.ram
    context.measure = partial(measure, settings=settings)
    return Conversion(settings, model.copy(), model, context, held_back, warnings)


def prepare_job(job: Job) -> Conversion:
    config = job.config
    return prepare(load_model(job.path(config.model)), config, config.calibration, config.evaluation, job.folder)


def _require_small_activations(model: Model) -> None:
    for value in (*model.inputs, *(value for _, node in model.walk() for value in node.outputs)):
        if has_shape(value) and math.prod(value.shape) > MAX_ACTIVATION and not is_constant(value):
            raise QonnxError(
                f'"{value.name}" has the shape {list(value.shape)}: in C a tensor may hold at most {MAX_ACTIVATION:,}'
                " elements. Use a smaller input, or `target: onnx`."
            )


def _separate_echoes(model: Model, held: Collection[str]) -> list[str]:
    """A float input that is also an output comes out rounded, so it is another tensor and needs another name."""
    warnings = []
    for index, value in enumerate(model.outputs):
        if any(value is given for given in model.inputs) and is_float(value) and value.name not in held:
            model.graph.outputs[index] = echo = model.add("Identity", [value], value.name)
            warnings.append(f'the input "{value.name}" is also an output, which is now called "{echo.name}".')
    return warnings


def _check_state(proto: onnx.ModelProto, state: Mapping[str, str], cut_at: Sequence[str]) -> None:
    inputs, outputs = ([value.name for value in side] for side in (proto.graph.input, proto.graph.output))
    require_state_names(state, inputs, [*outputs, *cut_at])


def _require_same_shapes(calibration: Samples, evaluation: Samples) -> None:
    for name, shape in calibration.shapes.items():
        if (other := evaluation.shapes.get(name, shape)) != shape:
            raise QonnxError(
                f'{evaluation.source}: input "{name}" has the shape {list(other)}, but {list(shape)} in'
                f" {calibration.source}. A model is converted for one shape."
            )
