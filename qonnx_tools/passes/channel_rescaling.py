"""Rescaling the channels of tensors by changing the weights on both sides, if held-out samples approve."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from qonnx_tools.calibrate.fills import Fills
from qonnx_tools.calibrate.network import Network
from qonnx_tools.calibrate.statistics import Extremes, Statistics
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Value, readers, shape_of
from qonnx_tools.graph.editor import redirect
from qonnx_tools.graph.state import state_pairs
from qonnx_tools.ops.energies import feeds_steep_function
from qonnx_tools.ops.lowering import compress
from qonnx_tools.passes.base import Context
from qonnx_tools.passes.quantizing import dataset_of
from qonnx_tools.passes.rules.layers import LinearLayer
from qonnx_tools.passes.rules.revisions import KEEPS_ENERGIES
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.channel_statistics import Layout, Profiler, channel_extremes
from qonnx_tools.quantizer.channels import Channels, Rescaling, is_adjustable
from qonnx_tools.quantizer.encodings import choose_encodings
from qonnx_tools.quantizer.formats import RangeOptions
from qonnx_tools.quantizer.plan import Headroom, Plan
from qonnx_tools.quantizer.trial import Trial, comparison, shows_loss

Item = TypeVar("Item")
Choice = Callable[[Mapping[str, Extremes]], Mapping[str, Rescaling]]


def uneven_entries(network: Network, context: Context) -> list[Value]:
    """The inputs most of whose channels cover little of the whole range, as features in unrelated units do.

    Other inputs keep one scale, which is simpler for firmware.
    """
    taken = {*context.plan.input_steps, *state_pairs(network.model.metadata)}
    entries = [value for value in network.entries if value.name not in taken]
    if context.revision >= KEEPS_ENERGIES:  # As logarithms, channels lose nothing to each other.
        entries = [value for value in entries if not feeds_steep_function(value)]
    channels = Channels(network, entries)
    layouts = {value.name: Layout(channels.of(value)) for value in entries if channels.of(value).all()}
    if not layouts:
        return []
    runner = network.parts.runner(network.model.inputs, [network.tensors[name] for name in layouts])
    batches = dataset_of(network, context).batches("Reading inputs")
    found = []
    for name, seen in channel_extremes(runner, layouts, batches, Fills(network).finite).items():
        widths = seen.highs[0] - seen.lows[0]
        whole = max(seen.highs.max(), 0) - min(seen.lows.min(), 0)
        if widths.any() and np.median(widths[widths > 0]) < tuning.UNEVEN_INPUT_SHARE * whole:
            found.append(network.tensors[name])
    return found


def rescale_if_better(profiler: Profiler, choose: Choice, context: Context, what: str) -> None:
    """Tries a choice on samples that it has not seen. If it holds, makes it again from all samples, and applies it."""
    network = profiler.network
    dataset = dataset_of(network, context)
    if not dataset.held_out_count:
        context.log.kept("all channels", "there are too few samples to try a change")
        return
    ranges = profiler.ranges(dataset.batches("Measuring channels", held_out=False))
    rescalings = choose(ranges)
    if not rescalings:
        return
    candidate = network.model.copy()
    renamed = rescale(Network(candidate), rescalings)
    minmax = replace(context.plan, ranges=RangeOptions(), range_overrides=())
    trial = Trial(network, dataset)

    def noise(tried: Network, changes: Mapping[str, Rescaling], new_names: Mapping[str, str]) -> Array:
        plan = replace(minmax, headroom=_renamed(_headroom(profiler, ranges, changes, minmax), new_names))
        statistics = Statistics(model="", tensors=_renamed(profiler.statistics(ranges, changes), new_names))
        return trial.noise(tried, plan, choose_encodings(tried, plan, statistics))

    before = noise(network, changes={}, new_names={})
    after = noise(Network(candidate), rescalings, renamed)
    if shows_loss(before, after, tuning.TOLERATED_RESCALING_RISE):
        context.log.kept("all channels", f"changing them would take {comparison(before, after)}")
        return

    held_out = profiler.ranges(dataset.batches("Measuring channels", held_out=True))
    ranges = {name: seen + held_out[name] for name, seen in ranges.items()}
    rescalings = choose(ranges)
    headroom = _headroom(profiler, ranges, rescalings, context.plan)
    renamed = rescale(network, rescalings)
    context.plan.headroom = _renamed(headroom, renamed)
    context.log.changed(f"{len(rescalings)} tensors", f"{what}, which takes {comparison(before, after)}")


def _headroom(
    profiler: Profiler, ranges: Mapping[str, Extremes], rescalings: Mapping[str, Rescaling], plan: Plan
) -> dict[str, Headroom]:
    found = dict(plan.headroom)
    for name in profiler.network.observed:
        if name in rescalings:
            found[name] = profiler.headroom(name, ranges[name], rescalings, earlier=found.get(name, Headroom()))
    return found


def _renamed(figures: Mapping[str, Item], new_names: Mapping[str, str]) -> dict[str, Item]:
    return {new_names.get(name, name): item for name, item in figures.items()}


def rescale(network: Network, rescalings: Mapping[str, Rescaling]) -> dict[str, str]:
    """Changes the network's model. Tensors keep their names, except for inputs, whose new names are returned."""
    model = network.model
    for layer in filter(is_adjustable, network.layers):
        source = layer.inputs[0]
        result = layer.outputs[0]
        if (change := rescalings.get(source.name)) and (weights := LinearLayer.of(layer.head)):
            change = _by_channel(change, source)
            weights.scale_inputs(model, change.scale, change.offset)
        if (change := rescalings.get(result.name)) and (weights := LinearLayer.of(layer.head)):
            change = _by_channel(change, result)
            weights.scale_outputs(model, 1 / change.scale, -change.offset / change.scale)
    entries = [value for value in network.entries if value.name in rescalings]
    renamed = {value.name: _rescale_entry(model, value, rescalings[value.name]).name for value in entries}
    model.refresh()
    return renamed


def _by_channel(change: Rescaling, value: Value) -> Rescaling:
    shape = shape_of(value)
    first = tuple(slice(None) if axis == 1 else 0 for axis in range(len(shape)))
    return Rescaling(np.broadcast_to(change.scale, shape)[first], np.broadcast_to(change.offset, shape)[first])


def _rescale_entry(model: Model, value: Value, change: Rescaling) -> Value:
    """In float, before the first quantizer."""
    old_readers = readers(value)
    result = value
    for op, figures, neutral in (("Sub", change.offset, 0), ("Mul", 1 / change.scale, 1)):
        if (figures != neutral).any():
            constant = model.constant(compress(np.asarray(figures)).astype(np.float32), f"{value.name}_{op}")
            result = model.add(op, [result, constant], f"{value.name}_rescale")
    redirect(old_readers, value, result)
    return result
