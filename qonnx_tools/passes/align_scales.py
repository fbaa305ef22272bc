"""Making scales agree: between the inputs of a merge, and between the channels of a tensor."""

from collections.abc import Mapping
from typing import ClassVar

from qonnx_tools.calibrate.batches import in_batches
from qonnx_tools.calibrate.statistics import Extremes
from qonnx_tools.graph import Model
from qonnx_tools.passes.base import Context
from qonnx_tools.passes.channel_rescaling import rescale_if_better, uneven_entries
from qonnx_tools.passes.quantizing import QuantizingPass, dataset_of, network_of
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.channel_statistics import Profiler
from qonnx_tools.quantizer.channels import Channels, Rescaling
from qonnx_tools.quantizer.equalize import equalizing_factors, scalings


class AlignScales(QuantizingPass):
    """Cross-layer equalization, which gives each channel its own range, and one scale for the inputs of a merge."""

    exact: ClassVar[bool] = True

    equalize: bool = True
    """Equalize the channels of each tensor between linear layers, by moving factors into the weights on both sides."""
    merges: bool = True
    """Give one encoding to the inputs of a Concat, and in power-of-two formats to those of an Add."""

    def apply(self, model: Model, context: Context) -> None:
        context.plan.tie_merges = self.merges
        if not self.equalize:
            return
        if context.samples is None:
            context.log.kept("all channels", "equalizing them needs calibration data")
            return
        network = network_of(model, context)
        channels = Channels(network, uneven_entries(network, context))
        if channels.count == 1:
            return
        profiler = Profiler(channels)
        feeds = dataset_of(network, context).fitting(tuning.SENSITIVITY_SAMPLES)
        profiler.measure_sensitivities(in_batches(feeds, network.batch_size))

        def choose(ranges: Mapping[str, Extremes]) -> dict[str, Rescaling]:
            factors = equalizing_factors(channels.count, profiler.layouts, ranges, profiler.sensitivities)
            return scalings(channels, factors)

        rescale_if_better(profiler, choose, context, "have their channels equalized")
