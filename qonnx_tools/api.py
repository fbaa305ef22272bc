"""The pipeline from Python. Keywords are the keys of `passes.yaml`, and no function changes its arguments."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import ArrayLike

from qonnx_tools.codegen.selection.options import Goal
from qonnx_tools.config import load_job, make_settings
from qonnx_tools.config.schema import DEFAULT_MIN_SQNR, DEFAULT_RECIPE
from qonnx_tools.data import Data
from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends import ModelSource, load_model
from qonnx_tools.passes.registry import PassEntry
from qonnx_tools.pipeline.assess import compare_models, evaluator_for
from qonnx_tools.pipeline.compiled import Compiled
from qonnx_tools.pipeline.convert import prepare
from qonnx_tools.pipeline.fixed_batch import kept_shapes
from qonnx_tools.pipeline.gate import require_quality
from qonnx_tools.pipeline.job import Outcome, run_job
from qonnx_tools.pipeline.self_check import check_alone
from qonnx_tools.pipeline.source import load_source
from qonnx_tools.report.accuracy import Evaluation

__all__ = ["Compiled", "compile", "convert", "evaluate", "quantize"]

Shapes = Mapping[str, Sequence[int]]
Constants = Mapping[str, ArrayLike | PathLike[str]]
Memory = Mapping[str, int | str]


def quantize(
    model: ModelSource,
    calibration: Data | None = None,
    *,
    passes: str | Sequence[PassEntry] = DEFAULT_RECIPE,
    min_sqnr: float = DEFAULT_MIN_SQNR,
    target: str = "portable",
    memory: Memory | None = None,
    opset: int | None = None,
    inputs: Shapes | None = None,
    constants: Constants | None = None,
    start: Sequence[str] = (),
    outputs: Sequence[str] = (),
    state: Mapping[str, str] | None = None,
    flash: int | str | None = None,
    ram: int | str | None = None,
    max_detections: int | None = None,
    keep_inputs: bool = False,
    interleaved: bool | Sequence[str] | None = None,
    step_cycles: int | None = None,
    example_inputs: Any = None,
) -> onnx.ModelProto:
    """The model after the passes: standard QDQ ONNX, if they quantize it.

    `model` is an ONNX, Keras or PyTorch model, or the path of one. A `torch.nn.Module` needs `example_inputs`.
    Raises if the result is poor on the held-out calibration samples.
    """
    keys = {
        "passes": passes,
        "min_sqnr": min_sqnr,
        "target": target,
        "memory": memory,
        "opset": opset,
        "inputs": inputs,
        "constants": constants,
        "start": start,
        "outputs": outputs,
        "state": state,
        "flash": flash,
        "ram": ram,
        "max_detections": max_detections,
        "keep_inputs": keep_inputs,
        "interleaved": interleaved,
        "step_cycles": step_cycles,
    }
    settings, steps = make_settings(keys)
    proto, calibration = load_source(model, settings, calibration, example_inputs=example_inputs)
    conversion = prepare(proto, settings, calibration, passes=steps)
    conversion.run(steps)
    if conversion.probe:
        with evaluator_for(conversion) as evaluator:
            require_quality(conversion, evaluator.evaluate(conversion.probe))
    _warn(conversion.warnings)
    return conversion.reloaded()


def compile(
    model: onnx.ModelProto | str | PathLike[str],
    *,
    target: str = "portable",
    memory: Memory | None = None,
    name: str = "net",
    optimize: Goal = "speed",
    flash: int | str | None = None,
    ram: int | str | None = None,
    inputs: Shapes | None = None,
    constants: Constants | None = None,
    start: Sequence[str] = (),
    outputs: Sequence[str] = (),
    state: Mapping[str, str] | None = None,
    max_detections: int | None = None,
    interleaved: bool | Sequence[str] | None = None,
    skip_zeros: bool = True,
    portable_twin: bool = True,
    keep_inputs: bool = False,
    step_cycles: int | None = None,
    self_check: bool = True,
) -> Compiled:
    """The C for a quantized model, ours or another tool's, or for what `passes: float` leaves."""
    keys = {
        "target": target,
        "memory": memory,
        "name": name,
        "optimize": optimize,
        "flash": flash,
        "ram": ram,
        "max_detections": max_detections,
        "interleaved": interleaved,
        "skip_zeros": skip_zeros,
        "portable_twin": portable_twin,
        "keep_inputs": keep_inputs,
        "step_cycles": step_cycles,
        "inputs": inputs,
        "constants": constants,
        "start": start,
        "outputs": outputs,
        "state": state,
    }
    settings, steps = make_settings(keys)
    conversion = prepare(load_model(model), settings)
    if not conversion.model.is_for_c:
        raise QonnxError(
            'the model is not quantized. Call quantize(model, calibration) first, or quantize(model, passes="float").'
        )
    conversion.run(steps if conversion.model.is_quantized else [])
    compiled = conversion.compile()
    if self_check:
        _warn(check.omission for check in check_alone(compiled) if not check.passed)
    return compiled


def evaluate(
    original: ModelSource,
    quantized: onnx.ModelProto | str | PathLike[str] | Compiled,
    data: Data,
    *,
    top_k: int = 5,
    constants: Constants | None = None,
    start: Sequence[str] = (),
    outputs: Sequence[str] = (),
) -> Evaluation:
    """Compares the two on the data. Labels in it add accuracy and a confusion matrix.

    `constants`, `start` and `outputs` are for the original, as they were when it was quantized.
    """
    result = quantized if isinstance(quantized, Compiled) else load_model(quantized)
    inputs = kept_shapes(result.qdq if isinstance(result, Compiled) else result)
    keys = {"passes": [], "inputs": inputs, "constants": constants, "start": start, "outputs": outputs}
    settings, _ = make_settings(keys)
    conversion = prepare(load_model(original), settings, evaluation=data)
    assert conversion.probe
    _warn(conversion.warnings)
    with compare_models(conversion, result) as evaluator:
        return evaluator.evaluate(conversion.probe, top_k)


def convert(config: str | PathLike[str], **overrides: Any) -> Outcome:
    """Does what `python -m qonnx_tools.run` does. Paths among the overrides are relative to the config too."""
    outcome = run_job(load_job(Path(config), overrides))
    _warn(outcome.report.warnings)
    return outcome


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)  # At the user's call.
