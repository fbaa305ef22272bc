"""What the quantizing passes share: the network, the data, and statistics that are never stale."""

from dataclasses import replace
from typing import ClassVar

from qonnx_tools.calibrate.collect import Collector
from qonnx_tools.calibrate.dataset import Dataset
from qonnx_tools.calibrate.fallback import FALLBACK_KEY, ONLY_FASTER
from qonnx_tools.calibrate.network import Network
from qonnx_tools.calibrate.size_dependence import find_size_dependent
from qonnx_tools.calibrate.statistics import Detail, Statistics
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model, constant_of, is_op
from qonnx_tools.graph.lowest_opset import require_opset
from qonnx_tools.graph.nodes import is_recurrent
from qonnx_tools.graph.open_sizes import OpenModel
from qonnx_tools.ops import Role, is_constant, unsupported_error
from qonnx_tools.passes.base import Context, Pass
from qonnx_tools.passes.rules.cleanup import fold_constants
from qonnx_tools.passes.rules.driver import rewrite
from qonnx_tools.passes.unify_recurrence import UnifyRecurrence, keeps_recurrent_layers


class QuantizingPass(Pass):
    exact: ClassVar[bool] = False
    quantizes: ClassVar[bool] = True


def network_of(model: Model, context: Context) -> Network:
    has_layers = any(map(is_recurrent, model.nodes)) and not keeps_recurrent_layers(context)
    if has_layers or any(is_op(node, "Loop") for node in model.nodes):
        UnifyRecurrence().apply(model, context)
        model.refresh()
    if context.float_fallback:
        model.metadata[FALLBACK_KEY] = ONLY_FASTER if context.only_faster else "true"
    else:
        model.metadata.pop(FALLBACK_KEY, None)
    if isinstance(model, OpenModel) and model.has_open_sizes:
        model.size_dependent = find_size_dependent(model)
    network = Network(model)
    parameters = (value for layer in network.linear_layers for value in layer.head.inputs[1:] if value.name)
    if any(constant_of(value) is None and is_constant(value) for value in parameters):
        rewrite(model, [fold_constants], context.log)
        network = Network(model)
    unsupported = [(layer.head, layer.reason) for layer in network.all_layers if layer.role is Role.UNSUPPORTED]
    if unsupported and not context.float_fallback:
        raise unsupported_error(unsupported)
    if context.opset:  # So that no time is spent on a model that cannot be written.
        require_opset(model.whole(), context.opset)
    return network


def dataset_of(network: Network, context: Context) -> Dataset:
    if context.samples is None:
        raise QonnxError(f'the pass "{context.log.name}" needs calibration data. Name it with `calibration:`.')
    if context.dataset is None or context.dataset.samples is not context.samples:
        context.dataset = Dataset(network, context.samples, context.plan.keep_outliers)
        for warning in context.dataset.warnings:
            context.log.warn(warning)
    return context.dataset


def statistics_of(network: Network, context: Context, detail: Detail = Detail.NONE) -> Statistics:
    """Those of the plan. They are gathered anew if the model has changed since, or if they lack some detail."""
    plan = context.plan
    detail |= plan.detail
    if plan.statistics and plan.statistics.model == network.fingerprint and detail in plan.statistics.detail:
        return plan.statistics
    if plan.statistics and context.samples is None:
        raise QonnxError(
            f'the statistics do not suit the pass "{context.log.name}": the model has changed since `calibrate`, or'
            " they were gathered for another method. Give the calibration data, so that they can be gathered again."
        )
    collector = Collector(network, detail, context.log.warn)
    gathered = collector.collect(dataset_of(network, context).for_ranges())
    plan.statistics = replace(gathered, revision=context.revision)
    return plan.statistics
