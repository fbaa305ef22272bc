"""The pass protocol."""

import re
import time
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

import onnx
from pydantic import BaseModel, ConfigDict

from qonnx_tools.calibrate.dataset import Dataset
from qonnx_tools.calibrate.extents import Extent
from qonnx_tools.data import Data, Samples, open_samples
from qonnx_tools.data.pixels import require_known_scales
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model
from qonnx_tools.graph.float_steps import FloatSteps
from qonnx_tools.graph.lowest_opset import WIDE_OPSET
from qonnx_tools.graph.state import recorded_state, state_pairs
from qonnx_tools.ops.spectra import fuse_spectra
from qonnx_tools.ops.traits import mixes_axis
from qonnx_tools.ops.trees import has_trees
from qonnx_tools.passes.changes import strict_fingerprint, unshare_constants
from qonnx_tools.passes.equivalence import Reference
from qonnx_tools.passes.handing_on import export_unchanged
from qonnx_tools.passes.log import PassLog
from qonnx_tools.passes.other_sizes import Checkpoint, describe_shapes
from qonnx_tools.passes.postprocessing import set_postprocessing_aside
from qonnx_tools.passes.rules.revisions import FUSES_FRONT_ENDS, LATEST_REVISION
from qonnx_tools.passes.surgery import Surgery
from qonnx_tools.quality.meaning import Meaning, meanings_of
from qonnx_tools.quantizer.allocation import StoredWeights, TradeOff
from qonnx_tools.quantizer.check import Finding
from qonnx_tools.quantizer.plan import PLAN_KEY, Plan


@dataclass(frozen=True)
class Cost:
    """What a quantized model takes on the target: bytes, and modelled cycles for one inference."""

    flash: int
    ram: int
    cycles: int
    node_cycles: Mapping[str, int] = field(default_factory=dict, compare=False, repr=False)
    """Those of the instructions of the ops that each node became."""
    stalls: int = 0
    """The part of `cycles` that is spent waiting for flash."""
    scratch: int = 0
    """The part of `ram` that kernels take to be faster."""
    node_weights: Mapping[str, StoredWeights] = field(default_factory=dict, compare=False, repr=False)
    flash_price: float = 0
    """The cycles that the back end gave for a byte of flash."""


class Thrift(NamedTuple):
    """How a measurement treats flash. The run's limit plays no part in it."""

    priority: float | None = None
    """What a percent of flash is worth in percent of cycles. By default, what it is worth where there is no limit."""
    is_linked: bool = False
    """Whether the flash is the figure that a limit is held against, which takes longer than an estimate."""


class Measure(Protocol):
    def __call__(self, model: Model, thrift: Thrift | None = None, /) -> Cost: ...


@dataclass
class Context:
    """What the passes of one run share."""

    samples: Samples | None = None
    """The calibration data."""
    float_fallback: bool = False
    """Whether operators without an integer form may stay in float, as they may when no C is written."""
    only_faster: bool = False
    """Whether layers also stay in float wherever onnxruntime runs them faster so."""
    widens: bool = False
    """Whether a pass is asked to give tensors 16 bits."""
    compare_rewrites: bool = True
    logs: list[PassLog] = field(default_factory=list)
    folder: Path = field(default_factory=Path)
    """What paths in the options of passes are relative to."""
    measure: Measure | None = None
    """The back end's estimate for a QDQ model, which it may change. Budgets need it."""
    flash: int | None = None
    """The run's limits in bytes, for a `choose_widths` that names none of its own."""
    ram: int | None = None
    optimize: str = "speed"
    """What the run favours."""
    opset: int | None = None
    """That of the file, if the run asks for one."""
    original: Model | None = None
    """The model before any pass. Rewrites can hide what its outputs mean."""
    revision: int = LATEST_REVISION
    """That of the float rewrites. Stored statistics need the one that they were gathered after."""
    extents: dict[str, Extent] = field(default_factory=dict)
    """Those of the inputs, as statistics are saved or were saved with. Rewrites go by them, and not by the data."""
    plan: Plan = field(default_factory=Plan)
    dataset: Dataset | None = None
    """The samples as the quantizing passes last prepared them."""
    float_model: Model | None = None
    """The model as it was just before `insert_qdq`. Its tensors have the names of the dequantized ones."""
    windowed: Model | None = None
    """The model as it was just before `stream`. The samples suit this one."""
    findings: list[Finding] | None = None
    """What the `check` pass found, if it ran."""
    saturated_state: set[str] = field(default_factory=set)
    """Outputs that evidently are state, though nobody said so, and that `limit_state` made differ on purpose."""
    widened: str | None = None
    """What `auto_widths` gave more bits, and at what cost, for the summary."""
    shortfall: dict[str, int] = field(default_factory=dict)
    """The limits that kept it from giving more, each with the bytes that it would have needed."""
    narrowed: str | None = None
    """What was narrowed to fit `flash:`, for the summary."""
    trade_offs: list[TradeOff] = field(default_factory=list)
    """Other ways to fit, round the one that was chosen."""

    @property
    def log(self) -> PassLog:
        """The log of the running pass."""
        return self.logs[-1]

    @property
    def holds_wide_types(self) -> bool:
        """Whether the file may have quantizers of 16 and 4 bits."""
        return self.opset is None or self.opset >= WIDE_OPSET

    def require_wide_types(self, what: str, other_way: str) -> None:
        if not self.holds_wide_types:
            raise QonnxError(
                f"`opset: {self.opset}` cannot hold {what}, which came with opset {WIDE_OPSET}. Set"
                f" `opset: {WIDE_OPSET}`, or {other_way}."
            )

    def meanings(self, model: Model) -> list[Meaning]:
        """Those of the model's outputs."""
        earlier = {(each.scores, each.shape): each for each in meanings_of(self.original)} if self.original else {}
        own = [each for each in meanings_of(model) if each.output not in self.saturated_state]
        return [earlier.get((each.output, each.shape), each) for each in own]


class Pass(BaseModel):
    """A pass is its options and one method. The class is the YAML schema, the Python API and the documentation."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    exact: ClassVar[bool] = True
    """Whether the outputs stay the same to float rounding. If so, that is checked in onnxruntime."""
    quantizes: ClassVar[bool] = False
    """Whether the pass is skipped for a model that arrives quantized."""
    runs_last: ClassVar[bool] = False
    """Whether the pass waits for all others, wherever it is listed."""
    for_any_size: ClassVar[bool] = False
    """Whether a user's pass also holds where shapes are only an example. If not, the run fixes the dynamic sizes."""

    @classmethod
    def is_builtin(cls) -> bool:
        return cls.__module__.rpartition(".")[0] == __package__

    @classmethod
    def name(cls) -> str:
        """The name in `passes.yaml`: that of its file for our own passes, else the class name in snake case."""
        if cls.is_builtin():
            return cls.__module__.rpartition(".")[2]
        return re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()

    @classmethod
    def leads_to_c(cls) -> bool:
        """Whether the pass cuts the model into layers, which it does without the post-processing."""
        return cls.quantizes

    def announce(self, context: Context) -> None:
        """Called before any pass runs, for options that earlier passes must know, such as the formats."""

    @abstractmethod
    def apply(self, model: Model, context: Context) -> None:
        """Rewrites the model in place, and records each change in `context.log`."""

    def __call__(self, proto: onnx.ModelProto, data: Data | None = None) -> onnx.ModelProto:
        """Returns the rewritten model, and leaves the argument as it was. `data` is for calibration."""
        samples = None if data is None else open_samples(data, proto, state=recorded_state(proto))
        model = Model.from_proto(proto, samples.shapes if samples else None)
        if samples:
            require_known_scales(model, samples)
        run_passes(model, [self], Context(samples))
        return model.export(mixes_axis) if model.is_for_c else export_unchanged(model)


def run_passes(model: Model, passes: Iterable[Pass], context: Context) -> None:
    """A plan that no pass carries out stays in the model's metadata, for a later call."""
    steps = sorted(passes, key=lambda step: step.runs_last)
    if any(step.leads_to_c() for step in steps) and not context.float_fallback:
        set_postprocessing_aside(model)
    if PLAN_KEY in model.metadata:
        context.plan = Plan.take(model.metadata)
    if context.plan.statistics:
        context.revision = min(context.revision, context.plan.statistics.revision)
    for step in steps:
        step.announce(context)
    reference = None
    for step in steps:
        started = time.perf_counter()
        context.logs.append(PassLog(step.name()))
        if step.quantizes and model.is_quantized:
            context.log.kept("the model", "it is already quantized")
            continue
        if step.quantizes and has_trees(model):
            context.log.kept("the model", "it stays in float32, as rounding would change the choices of its trees")
            FloatSteps(is_all=not context.float_fallback).record(model.metadata)
            continue
        if _fuse_front_ends(step, model, context) or not step.exact:
            reference = None
        if step.exact and reference is None and context.compare_rewrites:
            reference = Reference(model, context.samples)
        checkpoint = Checkpoint.of(model, context.plan) if step.exact or not step.is_builtin() else None
        if _apply(step, model, context):
            if reference:
                reference.confirm(model, step.name())
            if checkpoint:
                _confirm_other_sizes(checkpoint, step, context)
        context.log.seconds = time.perf_counter() - started
    if not model.is_quantized:
        context.plan.store(model.metadata)


def _confirm_other_sizes(checkpoint: Checkpoint, step: Pass, context: Context) -> None:
    """Our own exact passes can be done without, but a user's pass is wanted."""
    shapes = checkpoint.broken_shapes(step.exact, context.samples)
    if shapes is None:
        return
    if not step.is_builtin():
        raise QonnxError(
            f'the pass "{step.name()}" does not hold for {describe_shapes(shapes)}. Take out its `for_any_size`, or fix'
            " the sizes with `inputs:`."
        )
    context.plan = checkpoint.undo()
    context.log.changes.clear()
    context.log.kept("the model", f"the changes would not hold for {describe_shapes(shapes)}")


def _fuse_front_ends(step: Pass, model: Model, context: Context) -> bool:
    """Whether that changed the model. It is no exact rewrite, as a basis that was rounded gives way to a true one."""
    if not (step.quantizes or step.runs_last) or context.float_fallback or context.revision < FUSES_FRONT_ENDS:
        return False
    changes = fuse_spectra(model)
    for subject, what in changes:
        context.log.changed(subject, what)
    return bool(changes)


def _apply(step: Pass, model: Model, context: Context) -> bool:
    """Whether the pass changed the model, which is then refreshed."""
    unshare_constants(model)
    before = strict_fingerprint(model)
    if step.is_builtin():
        step.apply(model, context)
    else:
        _apply_users_pass(step, model, context)
    if not context.log.changes and strict_fingerprint(model) == before:
        return False
    model.refresh()
    return True


def _apply_users_pass(step: Pass, model: Model, context: Context) -> None:
    old_inputs = {value.name for value in model.inputs}
    surgery = Surgery(model)
    step.apply(model, context)
    try:
        surgery.finish()
        model.refresh()
    except QonnxError as error:
        raise QonnxError(f'the pass "{step.name()}" broke the model: {error}') from error
    fed = old_inputs | state_pairs(model.metadata).keys()
    for value in model.inputs:
        if context.samples is not None and value.name not in fed:
            raise QonnxError(
                f'the pass "{step.name()}" made the input "{value.name}", which the calibration data does not feed.'
                " Run that pass on its own first, and quantize its result."
            )
