"""What the quantizing passes have decided so far. `insert_qdq` carries it out."""

import operator
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Annotated

from pydantic import Field, PlainSerializer, TypeAdapter, ValidationError

from qonnx_tools.calibrate.dataset import KeepOutliers
from qonnx_tools.calibrate.grid import Range
from qonnx_tools.calibrate.ranges import RangeRule
from qonnx_tools.calibrate.statistics import Detail, Statistics
from qonnx_tools.errors import QonnxError
from qonnx_tools.quantizer.formats import Format, FormatOverride, RangeOptions, RangeOverride
from qonnx_tools.quantizer.rounding import RoundedWeights

PLAN_KEY = "qonnx_tools.plan"


@dataclass(frozen=True)
class Headroom:
    """Factors on a range. Rescaling brings every channel's extreme near its end, where new data may well pass it."""

    gained: float = 1.0
    """At this one, the rounding noise is back at what it was before the rescaling."""
    advised: float = 1.0
    """This one holds the tails of the channels. Min/max ranges are widened by it."""


@dataclass(frozen=True)
class Fit:
    """Weights that were rounded with the data's help."""

    refit: bool
    compensate: bool
    """Whether they are rounded by GPTQ."""
    basis: str = ""
    """A digest of the model and the encodings that they were rounded for. With others they are rounded anew."""
    layers: dict[str, RoundedWeights] = field(default_factory=dict)


@dataclass
class Plan:
    format: Format = field(default_factory=Format)
    format_overrides: tuple[FormatOverride, ...] = ()
    ranges: RangeOptions = field(default_factory=RangeOptions)
    range_overrides: tuple[RangeOverride, ...] = ()
    keep_outliers: KeepOutliers = False
    keep_energies: bool = True
    byte_inputs: bool = True
    statistics: Statistics | None = None
    tie_merges: bool = False
    """Whether all inputs of a Concat, and those of an Add in a power-of-two format, share one encoding."""
    input_steps: dict[str, float] = field(default_factory=dict)
    """For inputs whose values are all multiples of a step, that step."""
    headroom: Annotated[dict[str, Headroom], Field(alias="room")] = field(default_factory=dict)
    """For the tensors whose channels were rescaled."""
    spare_ranges: dict[str, float] = field(default_factory=dict)
    """For tensors that nothing bounds, how many times their usual peak their range holds if they are wide."""
    least_ranges: dict[str, Range] = field(default_factory=dict)
    """What the ranges of some tensors hold, whatever calibration saw."""
    activation_bits: dict[str, int] = field(default_factory=dict)
    """Widths that were chosen for single tensors."""
    weight_bits: dict[str, int] = field(default_factory=dict)
    """Widths that were chosen for the weights of single nodes."""
    channel_bits: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For those of them whose output channels differ in width: that of each. The widest is in `weight_bits`."""
    has_int4: bool = True
    """Whether the file's opset has that type. If not, narrow weights are stored as int8."""
    float_tensors: Annotated[set[str], PlainSerializer(sorted)] = field(default_factory=set)
    """Tensors that get no quantizer, in a model for onnxruntime. Those that share an encoding are all here or none."""
    float_layers: Annotated[set[str], PlainSerializer(sorted)] = field(default_factory=set)
    """The first nodes of the layers that were chosen to be float steps."""
    fit: Fit | None = None

    @property
    def detail(self) -> Detail:
        """What the range methods need of the statistics."""
        rules = (RangeRule(options.method) for options in (self.ranges, *self.range_overrides))
        return reduce(operator.or_, (rule.detail for rule in rules))

    def store(self, metadata: dict[str, str]) -> None:
        """Lets the plan travel with a model between separate calls of passes."""
        if self.statistics or self.tie_merges or self.input_steps:
            metadata[PLAN_KEY] = _adapter().dump_json(self, exclude_unset=True, by_alias=True).decode()

    @staticmethod
    def take(metadata: dict[str, str]) -> "Plan":
        try:
            return _adapter().validate_json(metadata.pop(PLAN_KEY))
        except ValidationError as error:
            raise QonnxError(f'the metadata "{PLAN_KEY}" is damaged. Remove it, and calibrate again.') from error


@cache
def _adapter() -> TypeAdapter[Plan]:
    return TypeAdapter(Plan)
