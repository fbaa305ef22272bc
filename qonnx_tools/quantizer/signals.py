"""Signals and spectra. Their loudness varies by far more than 8 bits hold, so they get 16 whatever the recipe."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from qonnx_tools.calibrate.grid import Range
from qonnx_tools.calibrate.network import Network
from qonnx_tools.calibrate.statistics import Statistics
from qonnx_tools.fixedpoint import Encoding
from qonnx_tools.graph import Value
from qonnx_tools.ops import Layer, Role, traits
from qonnx_tools.ops.affine import is_affine
from qonnx_tools.ops.spectra import analysis_of, is_inverse_spectrogram, is_spectrogram
from qonnx_tools.program.program import PCM_FULL_SCALE

_ON_STEP = 0.01
"""In steps. float32 holds any 16-bit sample to a fifth of this."""
_LEAST_WHOLE_PEAK = 256
"""Smaller whole numbers at the extremes may be the limits of a signal that has fractions between them."""
_QUIETEST_SOUND = 1 / 32
"""A peak between this and 1 is taken for that of sound, which firmware has as 16-bit samples."""


class Signals:
    def __init__(self, network: Network) -> None:
        self._network = network
        forward = [layer for layer in network.all_layers if is_spectrogram(layer.head)]
        inverse = [layer for layer in network.all_layers if is_inverse_spectrogram(layer.head)]
        self.transformed = {layer.inputs[0].name for layer in (*forward, *inverse)}
        """What a transform reads. Its kernels are fastest with a zero point of 0."""
        self.sounds = self._reached((layer.inputs[0] for layer in forward), self._earlier)
        """The signals of the front ends, back to the inputs or to the layers that mix channels."""
        self.wide = set(self.sounds)
        self.wide |= self._reached((layer.inputs[0] for layer in inverse), self._earlier)
        self.wide |= self._reached((layer.outputs[0] for layer in inverse), self._later)
        self.wide |= {layer.outputs[0].name for layer in forward if self._spans_much(layer)}

    def filtered(self) -> list[Layer]:
        """The layers from a filter, such as a pre-emphasis, to its front end. Their results get no quantizer.

        Rounding them would fill the bands that the filter weakens with noise. C holds them in 32 bits.
        """
        network = self._network
        exact = {layer for layer in network.layers if is_spectrogram(layer.head)}
        path = []
        for layer in reversed(network.layers):
            names = [value.name for value in layer.outputs]
            is_private = all(not network.is_output(name) and exact.issuperset(network.readers[name]) for name in names)
            is_linear = traits.motion(layer.head) or all(map(is_affine, layer.nodes)) or _is_filter(layer)
            if self.sounds.issuperset(names) and is_private and is_linear and layer.role is not Role.PRELUDE:
                path.append(layer)
                if layer.role is not Role.LINEAR:
                    exact.add(layer)
        found: list[Layer] = []
        for layer in reversed(path if any(map(_is_filter, path)) else []):
            if not traits.motion(layer.head) or any(network.makers.get(x.name) in found for x in layer.inputs):
                found.append(layer)
        return found

    def _spans_much(self, layer: Layer) -> bool:
        """A logarithm does not, unless a function undoes it."""
        readers = self._network.readers[layer.outputs[0].name]
        return not analysis_of(layer.head).log_guard or any(each.role is Role.TABLE for each in readers)

    def _reached(self, starts: Iterable[Value], neighbours: Callable[[str], list[Value]]) -> set[str]:
        found: set[str] = set()
        waiting = list(starts)
        while waiting:
            name = waiting.pop().name
            if name in self._network.tensors and name not in found:
                found.add(name)
                waiting += neighbours(name)
        return found

    def _earlier(self, name: str) -> list[Value]:
        maker = self._network.makers.get(name)
        return maker.inputs if maker and _keeps_signal(maker) else []

    def _later(self, name: str) -> list[Value]:
        return [value for layer in self._network.readers[name] if _keeps_signal(layer) for value in layer.outputs]

    def silence(self, name: str) -> Range:
        """What a front end's result is for digital silence, which calibration may not have had. Else nothing."""
        maker = self._network.makers.get(name)
        if maker is None or not is_spectrogram(maker.head):
            return Range(0, 0)
        analysis = analysis_of(maker.head)
        values = analysis.compute(np.zeros(analysis.framing.length))
        values = values[np.isfinite(values)]
        return Range(float(values.min(initial=0)), float(values.max(initial=0))).within(Range(*maker.clamp))

    def pcm_encoding(self, group: Sequence[str], statistics: Statistics) -> Encoding | None:
        """For sound, the encoding whose codes are its 16-bit samples."""
        seen = statistics.of(group)
        if self.sounds.isdisjoint(group) or not seen:
            return None
        extremes = np.concatenate([ends for each in seen for ends in (each.extremes.lows, each.extremes.highs)])
        peak = float(np.abs(extremes).max())
        steps = [1.0] if peak >= _LEAST_WHOLE_PEAK else [1 / PCM_FULL_SCALE, 1 / (PCM_FULL_SCALE - 1)]
        for step in steps:
            samples = np.rint(extremes / np.float64(step))
            fits = samples.min() >= -PCM_FULL_SCALE and samples.max() < PCM_FULL_SCALE
            if fits and samples.any() and np.abs(extremes / np.float64(step) - samples).max() <= _ON_STEP:
                return Encoding.of(float(np.float32(step)), 0, np.int16)
        is_sound = any(map(self._network.is_entry, group)) and _QUIETEST_SOUND <= peak <= 1
        return Encoding.of(1 / PCM_FULL_SCALE, 0, np.int16) if is_sound else None


def _is_filter(layer: Layer) -> bool:
    """Whether it adds up samples from different times."""
    if layer.role is Role.LINEAR:
        return _keeps_signal(layer)
    is_sum = len(layer.inputs) == 2 and traits.signs_of_sum(layer.head) is not None
    return is_sum and layer.inputs[0].shape == layer.inputs[1].shape


def _keeps_signal(layer: Layer) -> bool:
    """A filter does, and so does arithmetic. A layer that mixes channels makes features."""
    if layer.role is Role.LINEAR:
        return layer.weights.channels == layer.weights.groups
    return layer.role is not Role.LOOP
