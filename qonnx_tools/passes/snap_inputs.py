"""Quantizing inputs that are already integers in disguise without any error."""

from typing import NamedTuple

import numpy as np

from qonnx_tools.calibrate.network import Network
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model
from qonnx_tools.passes.base import Context
from qonnx_tools.passes.channel_rescaling import rescale
from qonnx_tools.passes.quantizing import QuantizingPass, dataset_of, network_of
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.channels import Channels
from qonnx_tools.quantizer.offsets import Offsets


class _Spacing(NamedTuple):
    """Of evenly spaced levels."""

    step: float
    offset: float
    """How far each level is from the nearest multiple of the step."""


class SnapInputs(QuantizingPass):
    """Where an input's values are evenly spaced, as pixels are, make its codes those values."""

    def apply(self, model: Model, context: Context) -> None:
        if context.samples is None:
            context.log.kept("the inputs", "finding their steps needs calibration data")
            return
        network = network_of(model, context)
        for name, levels in _few_levels(network, context).items():
            spacing = _spacing(levels)
            if spacing is None:
                continue
            holds_zero = abs(spacing.offset) <= tuning.LEVEL_TOLERANCE * spacing.step
            snapped = name if holds_zero else _shifted(model, name, spacing.offset)
            if snapped:
                context.plan.input_steps[snapped] = spacing.step
                context.log.changed(f'"{snapped}"', f"is quantized without error, in steps of {spacing.step:.6g}")


def _few_levels(network: Network, context: Context) -> dict[str, Array]:
    """The distinct values of each input that has few enough."""
    runner = network.parts.runner(network.model.inputs, network.entries)
    levels = {value.name: np.zeros(0, np.float32) for value in network.entries}
    for batch in dataset_of(network, context).batches("Reading inputs"):
        found = runner.run(batch)
        merged = {name: np.union1d(known, found[name]) for name, known in levels.items()}
        levels = {name: known for name, known in merged.items() if len(known) <= tuning.MAX_INPUT_LEVELS}
        if not levels:
            break
    return levels


def _spacing(levels: Array) -> _Spacing | None:
    if len(levels) < 2:
        return None
    above = levels.astype(np.float64) - levels[0]
    step = float(above[-1] / np.rint(above[-1] / np.diff(above).min()))
    in_steps = above / step
    if in_steps[-1] > tuning.MAX_INPUT_LEVELS or np.abs(in_steps - np.rint(in_steps)).max() > tuning.LEVEL_TOLERANCE:
        return None
    return _Spacing(step, float(levels[0] - step * np.rint(levels[0] / step)))


def _shifted(model: Model, name: str, offset: float) -> str | None:
    """Moves an input by at most half a step, so that zero is a level. Returns its new name, if its readers allow it.

    Their biases make up for it. Only padding is then off by that much, as it would be by rounding.
    """
    network = Network(model)
    offsets = Offsets(Channels(network), through_padding=True)
    value = network.tensors[name]
    if not offsets.is_free(value):
        return None
    return rescale(network, offsets.spread({name: np.full([1] * len(value.shape), offset)}))[name]
