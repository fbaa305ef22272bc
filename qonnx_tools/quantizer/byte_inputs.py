"""Inputs whose samples are bytes, as pixels are. Their codes are those bytes, so firmware copies them in."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qonnx_tools.calibrate.fallback import FALLBACK_KEY
from qonnx_tools.calibrate.grid import SMALLEST_SCALE, Range
from qonnx_tools.calibrate.levels import Levels
from qonnx_tools.calibrate.network import Network
from qonnx_tools.calibrate.statistics import Statistics
from qonnx_tools.calibrate.thresholds import Threshold
from qonnx_tools.fixedpoint import BYTE_MAX, Encoding
from qonnx_tools.graph import Value, shape_of
from qonnx_tools.graph.state import state_pairs
from qonnx_tools.ops import Layer, Role, is_constant
from qonnx_tools.ops.affine import constant_terms, is_affine
from qonnx_tools.ops.operator import evaluate_constant, is_float
from qonnx_tools.program.program import IMAGE_RANK
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.float_steps import find_float_part
from qonnx_tools.quantizer.overrides import overrides_activations
from qonnx_tools.quantizer.plan import Plan


class _Bytes(NamedTuple):
    encoding: Encoding
    span: float
    """In steps, from the least value that was seen to the greatest."""


class ByteInputs:
    def __init__(
        self,
        network: Network,
        plan: Plan,
        statistics: Statistics,
        thresholds: Mapping[str, Sequence[Threshold]],
        groups: Sequence[Sequence[str]],
        wider: set[str],
    ) -> None:
        """`groups` share their encodings. The model shows that the tensors in `wider` may hold more than bytes."""
        self._network = network
        self._plan = plan
        self._thresholds = thresholds
        self._wider = wider
        self._state = state_pairs(network.model.metadata)
        self._entries: dict[str, _Bytes] = {}
        self.ports: dict[str, Encoding] = {}
        """The inputs of whole numbers. They get this quantizer, even if it takes another one behind it."""
        if not plan.byte_inputs or FALLBACK_KEY in network.model.metadata:
            return
        group_of = {name: group for group in groups for name in group}
        for value in network.model.inputs:
            levels = statistics.levels_of(value.name)
            prelude = next((layer for layer in network.readers[value.name] if layer.role is Role.PRELUDE), None)
            entry = prelude.outputs[0].name if prelude else value.name
            if not (levels and levels.byte_step) or entry not in group_of or value.name in self._state:
                continue
            encoding = Encoding.of(levels.byte_step, 0, np.uint8)
            if not self._is_free(group_of[entry]) or self._goes_beyond(value, group_of[entry], encoding, levels):
                continue
            if levels.are_whole:
                self.ports[value.name] = encoding
            if at_entry := (_behind(prelude, encoding) if prelude else encoding):
                self._entries[entry] = _Bytes(at_entry, (levels.high - levels.low) / encoding.scale)

    def encoding_of(self, group: Sequence[str], seen: Range) -> Encoding | None:
        """For a group that holds nothing but the bytes of inputs, and constants that those codes are fine for."""
        entries = [self._entries[name] for name in group if name in self._entries]
        if len({each.encoding for each in entries}) != 1 or self._plan.format.activation_bits < 8:
            return None
        encoding, span = max(entries, key=lambda each: each.span)
        is_plain = encoding.scale == 1 and encoding.zero_point == 0
        if span < tuning.FEWEST_BYTE_STEPS or (self._plan.format.power_of_two and not is_plain):
            return None
        low, high = encoding.span
        fits = low <= round(seen.low / encoding.scale) and round(seen.high / encoding.scale) <= high
        is_coarse = span < tuning.COARSE_INPUT_LEVELS
        for name in set(group) - self._entries.keys() - self._state.keys():
            maker = self._network.makers.get(name)
            if maker is None and not self._network.in_loop(name):
                return None
            if maker and not (_only_copies(maker, group) and (not is_coarse or _adds_only_codes(maker, encoding))):
                return None
        return encoding if fits else None

    def _is_free(self, group: Sequence[str]) -> bool:
        """Whether neither the user nor an operator with only a float form has decided its format."""
        floats = find_float_part(self._network, replace(self._plan, float_layers=set()))
        return floats.tensors.isdisjoint(group) and not overrides_activations(self._plan, self._network, group)

    def _goes_beyond(self, value: Value, group: Sequence[str], encoding: Encoding, levels: Levels) -> bool:
        """Whether the model expects values that are no bytes, though calibration saw none."""
        if not self._wider.isdisjoint(group):
            return True
        top = BYTE_MAX * encoding.scale
        tested = [each.values for name in group for each in self._thresholds[name]] if value.name in group else []
        if any(np.round(values, 4).min() < 0 or np.round(values, 4).max() > top for values in tested):
            return True
        # An anomaly score is there for readings far beyond the usual ones, which only pixels cannot be.
        are_pixels = len(shape_of(value)) >= IMAGE_RANK or np.isclose(levels.high, top)
        return not are_pixels and any(name in self._plan.spare_ranges for name in group if name not in self._state)


def _behind(prelude: Layer, encoding: Encoding) -> Encoding | None:
    """What the same codes stand for behind an input's rescaling, if one scale and a zero point can say that."""
    scale = encoding.scale
    offset = 0.0
    for node in filter(is_affine, prelude.nodes):
        terms = constant_terms(node)
        if terms is None or np.ptp(terms.gain) or np.ptp(terms.offset):
            return None
        scale *= float(terms.gain.flat[0])
        offset = offset * float(terms.gain.flat[0]) + float(terms.offset.flat[0])
    if scale < SMALLEST_SCALE:
        return None
    zero_point = round(-offset / scale)
    is_code = 0 <= zero_point <= BYTE_MAX and abs(zero_point + offset / scale) <= tuning.LEVEL_TOLERANCE
    return Encoding.of(float(np.float32(scale)), zero_point, np.uint8) if is_code else None


def _only_copies(layer: Layer, group: Sequence[str]) -> bool:
    """Whether all that it gives comes from the group or is constant. What a loop gives is tied to its body's."""
    sources = layer.inputs if layer.role is Role.MOVE else layer.copied
    stays_within = all(value.name in group or is_constant(value) for value in sources)
    return layer.role is Role.LOOP or (bool(sources) and stays_within)


def _adds_only_codes(layer: Layer, encoding: Encoding) -> bool:
    """Whether codes stand for its constants, such as the value that it pads with."""
    constants = [value for value in layer.head.inputs if value.name and is_constant(value) and is_float(value)]
    steps = [evaluate_constant(value) / encoding.scale for value in constants]
    return all((np.abs(each - np.rint(each)) <= tuning.LEVEL_TOLERANCE).all() for each in steps)
