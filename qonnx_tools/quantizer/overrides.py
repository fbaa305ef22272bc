"""Applying the options that users gave for some layers only."""

from collections.abc import Sequence
from typing import TypeVar

from qonnx_tools.calibrate.network import Network
from qonnx_tools.ops import Layer
from qonnx_tools.quantizer.formats import Format, Options, Selector
from qonnx_tools.quantizer.plan import Plan

Settings = TypeVar("Settings", bound=Options)
_ACTIVATION_SETTINGS = {"activation_bits", "signed", "symmetric", "power_of_two"}


def weight_format(layer: Layer, plan: Plan) -> Format:
    chosen = plan.format
    if bits := plan.weight_bits.get(layer.head.name):
        chosen = chosen.model_copy(update={"weight_bits": bits})
    matching = [each for each in plan.format_overrides if each.matches(layer.nodes, [layer.outputs[0].name])]
    return _applied(chosen, matching)


def overridden(base: Settings, overrides: Sequence[Selector], network: Network, tensors: Sequence[str]) -> Settings:
    """With every override that selects one of the tensors."""
    matching = [each for each in overrides if any(_selects(each, network, name) for name in tensors)]
    return _applied(base, matching)


def overrides_activations(plan: Plan, network: Network, tensors: Sequence[str]) -> bool:
    """Whether an override says how one of the tensors is to be stored."""
    stating = [each for each in plan.format_overrides if not _ACTIVATION_SETTINGS.isdisjoint(each.settings)]
    return any(_selects(each, network, name) for each in stating for name in tensors)


def _applied(base: Settings, overrides: Sequence[Selector]) -> Settings:
    """Later ones win."""
    for override in overrides:
        base = base.model_copy(update=override.settings)
    return base


def require_matches(network: Network, overrides: Sequence[Selector]) -> None:
    """An override that matches nothing is a typing mistake."""
    for override in overrides:
        if not any(_selects(override, network, name) for name in network.tensors):
            raise override.unmatched([node for layer in network.all_layers for node in layer.nodes])


def _selects(override: Selector, network: Network, tensor: str) -> bool:
    maker = network.makers.get(tensor)
    return override.matches(maker.nodes if maker else (), [tensor])
