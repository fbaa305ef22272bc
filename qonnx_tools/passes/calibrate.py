"""Gathering statistics, and saying how ranges follow from them."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path

from qonnx_tools.calibrate.collect import Collector
from qonnx_tools.calibrate.dataset import KeepOutliers
from qonnx_tools.calibrate.extents import Extent
from qonnx_tools.calibrate.network import Network
from qonnx_tools.calibrate.statistics import Statistics
from qonnx_tools.data.inputs import Input
from qonnx_tools.data.samples import Shape
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model, describe
from qonnx_tools.graph.input_ports import SAMPLES_KEY
from qonnx_tools.ops import Role
from qonnx_tools.passes.base import Context, Pass
from qonnx_tools.passes.quantizing import QuantizingPass, dataset_of, network_of
from qonnx_tools.passes.rules.revisions import LATEST_REVISION
from qonnx_tools.quantizer.encodings import choose_encodings
from qonnx_tools.quantizer.formats import RangeOptions, RangeOverride
from qonnx_tools.quantizer.overrides import require_matches
from qonnx_tools.quantizer.trial import Trial, comparison, shows_loss


class Calibrate(QuantizingPass, RangeOptions):
    """Run the model on the calibration data, to choose the range of each tensor."""

    overrides: tuple[RangeOverride, ...] = ()
    """Other methods for some layers."""
    keep_outliers: KeepOutliers = False
    """Use every sample, also one far beyond all others. With `ranges`, such a one sets ranges and nothing else."""
    save: Path | None = None
    """A file to write the statistics to."""
    load: Path | tuple[Path, ...] = ()
    """Saved statistics to use in place of the data. Several files are merged."""

    def announce(self, context: Context) -> None:
        context.plan.keep_outliers = self.keep_outliers
        for statistics in self.saved(context.folder):
            context.revision = min(context.revision, statistics.revision)
            context.extents = context.extents or statistics.inputs
        if self.save and not context.extents:
            context.extents = Extent.measure(context.samples)

    def saved(self, folder: Path) -> Iterator[Statistics]:
        """Those of `load` that can be read. An earlier pass may yet write the others, and else `apply` reports them."""
        for path in self._files:
            with suppress(QonnxError):
                yield Statistics.load(folder / path)

    def apply(self, model: Model, context: Context) -> None:
        network = network_of(model, context)
        plan = context.plan
        require_matches(network, self.overrides)
        loops = [layer.head for layer in network.layers if layer.role is Role.LOOP]
        if loops and not plan.format_overrides:
            context.require_wide_types(f"the type int16 inside {describe(loops[0])}", "`passes: float`")
        plan.ranges = RangeOptions(method=self.method, percentile=self.percentile)
        plan.range_overrides = self.overrides
        if self.load and not self._is_outdated(network, context):
            shards = (_loaded(path, network, context, index > 0) for index, path in enumerate(self._files))
            plan.statistics = reduce(operator.add, shards)
        else:
            plan.statistics = replace(self._gathered(network, context), revision=context.revision)
        if self.save:
            stored = replace(
                plan.statistics,
                inputs=context.extents,
                open_sizes=model.has_open_sizes,
                integer_samples=model.metadata.get(SAMPLES_KEY),
            )
            stored.save(context.folder / self.save)
        count = plan.statistics.samples
        context.log.changed(f"{len(network.tensors)} tensors", f"{plan.ranges.method} ranges from {count} samples")

    @property
    def _files(self) -> tuple[Path, ...]:
        return (self.load,) if isinstance(self.load, Path) else self.load

    def _is_outdated(self, network: Network, context: Context) -> bool:
        """Whether the one file is an earlier revision's, from this very data, and the model now comes out otherwise.

        A pass such as align_scales decides by a trial of the quantizer, so any change of that can tip it. TFLite files
        went through another converter. The file then holds nothing that the data does not.
        """
        if context.samples is None or len(self._files) != 1:
            return False
        saved = list(self.saved(context.folder))
        if not saved:
            return False
        (statistics,) = saved
        is_of_this_data = statistics.samples <= len(context.samples)  # It may lack the outliers.
        if statistics.model == network.fingerprint or statistics.revision == LATEST_REVISION or not is_of_this_data:
            return False
        context.log.warn(f"{self._files[0]}: an earlier release rewrote the model otherwise, so it is calibrated anew.")
        return True

    def _gathered(self, network: Network, context: Context) -> Statistics:
        plan = context.plan
        dataset = dataset_of(network, context)
        collector = Collector(network, plan.detail, context.log.warn)
        if self.method != "output":
            return collector.collect(dataset.for_ranges())
        plain = replace(plan, ranges=RangeOptions())
        fitted = collector.collect(dataset.for_ranges(held_out=False))
        if not dataset.held_out_count:
            plan.ranges = plain.ranges
            context.log.kept("min/max ranges", "there are too few samples to try others")
            return fitted
        trial = Trial(network, dataset)
        before, after = (trial.noise(network, each, choose_encodings(network, each, fitted)) for each in (plain, plan))
        if shows_loss(before, after):
            plan.ranges = plain.ranges
            context.log.kept("min/max ranges", f"output-aware ones would take {comparison(before, after)}")
        else:
            context.log.changed("output-aware ranges", comparison(before, after))
        return fitted + collector.collect(dataset.for_ranges(held_out=True))


def saved_statistics(passes: Iterable[Pass], folder: Path) -> list[Statistics]:
    """Those that the passes will load."""
    return [each for step in passes if isinstance(step, Calibrate) for each in step.saved(folder)]


def saved_shapes(saved: Iterable[Statistics], inputs: Iterable[Input]) -> dict[str, Shape]:
    """For the inputs with dynamic sizes, the shapes of the data behind the statistics."""
    dynamic = {each.name for each in inputs if each.sizes is None or None in each.sizes}
    return {name: extent.low.shape for each in saved for name, extent in each.inputs.items() if name in dynamic}


def _loaded(path: Path, network: Network, context: Context, is_later_shard: bool) -> Statistics:
    shard = Statistics.load(context.folder / path)
    if shard.model != network.fingerprint:
        message = (
            f"{path}: these statistics are of another model, or of this one after other passes. Passes that"
            " rewrite the model to suit the data, such as align_scales, must have seen the same data."
        )
        if shard.open_sizes and not network.model.has_open_sizes:
            message += " These were gathered with dynamic sizes. Gather them with this run's `target:` and `inputs:`."
        if is_later_shard:
            message += (
                " For fold_rescaling it is enough to gather each later shard behind a `calibrate` that loads the first."
            )
        if context.revision < LATEST_REVISION:
            message += (
                f" Some of the files date from revision {context.revision} of the rewrites. Where the model was"
                f" simplified or calibrated in another run, give that run `simplify: {{revision: {context.revision}}}`."
                " For a TFLite file, give the calibration data too, or the ONNX model that the earlier release's"
                " `load_model` makes of it."
            )
        raise QonnxError(message)
    if missing := [name for name in network.observed if name not in shard.tensors]:
        raise QonnxError(
            f'{path}: these statistics lack "{missing[0]}", which stayed in float in the run that gathered them.'
            " Calibrate again with this run's `target:` and passes."
        )
    if context.plan.detail not in shard.detail:
        raise QonnxError(f"{path}: these statistics were gathered for another method. Calibrate again.")
    return replace(shard, tensors={name: shard.tensors[name] for name in network.observed})
