"""The keys of `passes.yaml`. These classes are also its JSON schema and its documentation."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    StrictBool,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from qonnx_tools.codegen.selection.options import Goal
from qonnx_tools.config.memory import MemorySettings
from qonnx_tools.config.values import Decibels, Identifier, ListOrSingle, c_name, one_of
from qonnx_tools.data import DataSource
from qonnx_tools.data.paths import FilePath, name_text
from qonnx_tools.errors import QonnxError, did_you_mean
from qonnx_tools.sizes import Size
from qonnx_tools.targets import CORES, Core
from qonnx_tools.targets.parts import bare_name, target_of

ONNX_TARGET = "onnx"
DEFAULT_RECIPE = "auto"
DEFAULT_MIN_SQNR = 10.0
Extra = Literal["cmake", "arduino", "example", "self_test", "test_data"]


def target_names() -> list[str]:
    """With the cores that plugins have registered so far."""
    return [*CORES, ONNX_TARGET]


def _target(value: Any) -> str:
    names = target_names()
    if value in names:
        return str(value)
    if name := {bare_name(name): name for name in names}.get(bare_name(str(value))):
        return name
    if name := target_of(str(value)):
        raise ValueError(f'"{value}" is a part or a board. Its target is "{name}"')
    advice = "For a chip that has no target, name its core, such as cortex-m4, or use portable."
    raise ValueError(f'unknown value "{value}". {did_you_mean(str(value), names)} {advice}')


def _all_or_names(value: Any) -> Any:
    if not isinstance(value, bool | str | list | tuple | None):
        raise ValueError("give true, false, or the names of inputs")
    return [value] if isinstance(value, str) else value


def _whole(value: Any) -> Any:
    """YAML reads 1e6 as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Target = Annotated[str, BeforeValidator(_target), WithJsonSchema({"enum": [*target_names()]})]
Cycles = Annotated[int, Field(gt=0, lt=2**31, strict=True), BeforeValidator(_whole)]
Constant = Annotated[Any, WithJsonSchema({"type": ["number", "boolean", "array", "string"]})]
Plugins = Annotated[tuple[str, ...], ListOrSingle]


class Settings(BaseModel):
    """How to convert a model, wherever it and its data come from."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True, defer_build=True
    )

    target: Target = "portable"
    """The chip or core to write C for. `onnx` writes no C, and lets operators without an integer form stay in float."""
    memory: MemorySettings | None = None
    """The wait states and caches of your chip's flash, where they differ from the target's."""
    opset: Annotated[int, Field(ge=13, le=21, strict=True)] | None = None
    """The opset of the ONNX file that is written. By default, the lowest that holds the model."""
    name: Identifier | None = None
    """The name of the files, and the prefix in C. By default, from the model's file name."""
    passes: Any = DEFAULT_RECIPE
    """The name of a recipe, or a list of passes."""
    min_sqnr: Decibels = DEFAULT_MIN_SQNR
    """A result under this many dB stops the run. So do changed choices of a classifier, unless this is 0 or less."""
    optimize: Annotated[Goal, one_of(get_args(Goal))] = "speed"
    """What the choice of kernels favours."""
    flash: Size | None = None
    """A limit on linked code and weights, in bytes or as `256 KB`. A KB is 1024 bytes."""
    ram: Size | None = None
    """A limit on the arena, the state and the stack together, written likewise."""
    skip_zeros: bool = True
    """Let kernels skip zero activations where that is faster. Their time then depends on the data."""
    portable_twin: bool = True
    """Beside the tuned code, the C file holds portable C for a PC, with its own copy of the weights."""
    keep_inputs: bool = False
    """Add `net_run_from`, which reads inputs from your own buffers and never writes them. `ram` leaves them out."""
    step_cycles: Cycles | None = None
    """Also write `net_step`, which runs an inference in steps of at most so many cycles."""
    interleaved: Annotated[StrictBool | tuple[str, ...] | None, BeforeValidator(_all_or_names)] = None
    """Store inputs with their channels last, as cameras give pixels: `true` for all that have channels, or names."""
    inputs: dict[str, tuple[NonNegativeInt, ...]] = {}
    """The shape of each input with dynamic sizes, batch axis included. By default, from the calibration data."""
    constants: dict[str, Constant] = {}
    """Inputs to fix, each to a number, a list, or a .npy or .npz file. The result no longer has them."""
    start: Annotated[tuple[str, ...], ListOrSingle] = ()
    """Tensors to start the model at. They become its inputs, and what computes them is left out."""
    outputs: Annotated[tuple[str, ...], ListOrSingle] = ()
    """Tensors to end the model at, in place of its own outputs."""
    state: dict[str, str] = {}
    """Inputs to keep between calls, each with the output that gives its next value."""
    max_detections: Annotated[int, Field(gt=0, lt=10**9, strict=True)] | None = None
    """The most rows that non-maximum suppression or a threshold gives in C. By default, what the model states."""
    self_check: bool = True
    """Compare the C with the simulator byte for byte: the tuned C under QEMU, and the portable C on this machine."""
    compare_rewrites: bool = True
    """Stop if an exact rewrite, or the translation of a TFLite file, changes what the model gives."""

    @property
    def writes_c(self) -> bool:
        return self.target != ONNX_TARGET

    @property
    def prefix(self) -> str:
        return self.name or "net"

    @property
    def core(self) -> Core:
        """The target's, with the memory that the user states."""
        self.require_c()
        core = CORES[self.target]
        return replace(core, memory=self.memory.applied_to(core.memory)) if self.memory else core

    def require_c(self) -> None:
        if not self.writes_c:
            raise QonnxError("this needs C, which `target: onnx` does not write. Choose a processor as the target.")

    @field_validator("memory")
    @classmethod
    def _suit_target(cls, memory: MemorySettings, info: ValidationInfo) -> MemorySettings:
        if core := CORES.get(info.data.get("target", "")):
            memory.applied_to(core.memory)
        return memory

    @model_validator(mode="after")
    def _refuse_c_keys_without_c(self) -> Self:
        if self.writes_c:
            return self
        for key in (
            "flash",
            "ram",
            "memory",
            "firmware",
            "max_detections",
            "interleaved",
            "keep_inputs",
            "step_cycles",
        ):
            if getattr(self, key, None):
                raise ValueError(f'"{key}" is about C, which `target: onnx` does not write')
        return self


class Config(Settings):
    """One run of qonnx_tools. Paths are relative to the file that holds them."""

    model: FilePath
    """A float or quantized ONNX model, a .keras, .h5, .pb, .tflite or .pt2 file, or a SavedModel folder."""
    calibration: DataSource | None = None
    """Samples to choose the ranges from. A quantized model needs none."""
    evaluation: DataSource | None = None
    """Samples to compare the result with the original on. Labels add accuracy, and targets the RMSE and MAE."""
    output: FilePath = Path("build")
    """The folder to write to."""
    firmware: Annotated[tuple[Annotated[Extra, one_of(get_args(Extra))], ...], ListOrSingle] = ()
    """What to write besides the C file and its header."""
    plots: Annotated[tuple[str, ...], ListOrSingle] = ()
    """Patterns, such as `conv*`, for the layers that the report plots. By default, those that add the most noise."""
    plugins: Plugins = ()
    """Python files or modules to import first, which define passes, operators and cores of your own."""

    @property
    def model_name(self) -> str:
        """That of its file, less the suffixes. A model keeps it when it is exported or quantized."""
        return name_text(self.model.stem).removesuffix(".qdq").removesuffix(".opt")

    @property
    def prefix(self) -> str:
        return self.name or c_name(self.model_name)
