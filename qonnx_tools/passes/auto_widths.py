"""The widths of the default recipe: more bits where they are nearly free, and then where they are needed."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qonnx_tools.calibrate.network import Network
from qonnx_tools.calibrate.statistics import Detail
from qonnx_tools.graph import Model
from qonnx_tools.graph.state import state_pairs
from qonnx_tools.passes.base import Context, Cost
from qonnx_tools.passes.flash_fit import fit_flash
from qonnx_tools.passes.quantizing import QuantizingPass, network_of, statistics_of
from qonnx_tools.passes.rescue import Rescue
from qonnx_tools.passes.width_search import Limits, WidthSearch
from qonnx_tools.progress import activity
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.unbounded import room_for
from qonnx_tools.quantizer.widths import Candidate, Candidates

_KINDS = {
    "input": "inputs",
    "output": "outputs",
    "state tensor": "state tensors",
    "inner tensor": "inner tensors",
    "layer's weights": "layers' weights",
}


class AutoWidths(QuantizingPass):
    """Give 16 bits to what that is nearly free for, and then to whatever it takes to bring every output to `aim`.

    Under `flash:`, it then gives weights as few bits as that takes.
    """

    aim: float = 30
    """In dB, on held-out samples. It is given up where more bits cost much and gain little, or break a limit."""
    float_steps: bool = True
    """Whether layers may compute in float32, where 16 bits leave an output far from the aim."""

    def apply(self, model: Model, context: Context) -> None:
        if not (context.float_fallback or context.holds_wide_types):
            context.log.kept("8 bits", f"opset {context.opset} has no wider quantizers")
            if context.flash and context.measure:
                context.plan.has_int4 = False
                fit_flash(_search_for(model, context), context.flash)
            return
        search = _search_for(model, context)
        network = search.network
        room = room_for(network)
        context.plan.spare_ranges = room.factors
        context.plan.least_ranges = room.ranges
        limits = Limits(ram=context.ram or math.inf)
        with activity("Choosing widths"):
            plain = search.cost()
            if not limits.allow(plain):
                context.shortfall = limits.exceeded_by(plain)
                context.log.kept("8 bits", "the model does not fit its RAM as it is")
                return
            candidates = search.candidates()
            needed = dict.fromkeys(candidates.for_tensor(name, any_width=search.in_float) for name in room.needed)
            search.widen([each for each in needed if each], limits, tuning.RESCUE_MEASUREMENTS)
            if not search.in_float:
                free = _nearly_free(search.cost(), limits, context)
                ranked = _small_outputs_first(search, candidates)
                search.widen(ranked, free, _free_measurements(network), tuning.MIN_NOISE_FOR_A_TRY)
        search.refused = None
        if context.samples is not None and context.meanings(model):
            self._rescue(search, plain, limits)
        if context.flash and context.measure and not search.in_float:
            fit_flash(search, context.flash)
        _describe(search, plain)

    def _rescue(self, search: WidthSearch, plain: Cost, limits: Limits) -> None:
        rescue = Rescue(search, self.aim)
        moderate = _moderate(search.cost(), plain, limits, search.context)
        if not rescue.is_within(2 * tuning.FAR_FROM_AIM_DB):
            moderate = limits
        rescue.run(moderate)
        if search.refused and moderate != limits and not rescue.is_within(tuning.FAR_FROM_AIM_DB):
            search.refused = None
            rescue.run(limits)
        if not rescue.is_within(tuning.FAR_FROM_AIM_DB):
            rescue.give_up_spare_ranges()
        if self.float_steps and not search.in_float and not rescue.is_within(tuning.FAR_FROM_AIM_DB):
            rescue.run_with_floats(limits)
        if not rescue.is_within(tuning.NEAR_AIM_DB):
            _explain_shortfall(search, limits, rescue.sqnr, is_far=not rescue.is_within(tuning.FAR_FROM_AIM_DB))


def _search_for(model: Model, context: Context) -> WidthSearch:
    network = network_of(model, context)
    statistics = statistics_of(network, context, Detail.SENSITIVITY)
    return WidthSearch(network, statistics, context, in_float=context.float_fallback)


def _nearly_free(cost: Cost, limits: Limits, context: Context) -> Limits:
    """What the run is told to save is not free. What it has a limit for is, up to that limit."""
    flash = cost.flash * tuning.FREE_FLASH_GROWTH + tuning.FREE_FLASH
    code_reserve = 0.0
    lean = cost.ram - cost.scratch
    added = max(lean * (tuning.FREE_RAM_GROWTH - 1), float(np.clip(lean / 2, *tuning.FREE_RAM)))
    ram = max(lean + added, cost.ram * tuning.LEAST_RAM_GROWTH)
    if context.optimize == "size":
        flash = cost.flash * tuning.FREE_GROWTH
    elif context.flash and context.flash > cost.flash + tuning.FREE_CODE:
        flash = context.flash
    else:
        code_reserve = max(cost.flash + tuning.FREE_CODE - flash, 0)
    if context.optimize == "ram":
        ram = cost.ram * tuning.FREE_GROWTH
    elif context.ram:
        ram = context.ram
    free = Limits(
        flash=flash + code_reserve,
        ram=min(ram, limits.ram),
        stall_weight=tuning.FREE_STALL_WEIGHT,
        code_reserve=code_reserve,
    )
    return replace(free, cycles=free.cycles_of(cost) * tuning.FREE_CYCLES_GROWTH + tuning.FREE_CYCLES)


def _free_measurements(network: Network) -> int:
    """Each builds the whole model, so a model of many layers gets few."""
    return int(np.clip(tuning.FREE_MEASURED_LAYERS / max(len(network.all_layers), 1), *tuning.FREE_MEASUREMENTS))


def _moderate(cost: Cost, plain: Cost, limits: Limits, context: Context) -> Limits:
    lean = plain.ram - plain.scratch
    ram = max(lean * tuning.MODERATE_RAM_GROWTH, lean + tuning.MODERATE_RAM, cost.ram)
    return limits if context.ram else replace(limits, ram=ram)


def _small_outputs_first(search: WidthSearch, candidates: Candidates) -> list[Candidate]:
    """With 16 bits they have range to spare, however little noise they make."""
    outputs = (candidates.for_tensor(name) for name in search.plan.spare_ranges)
    small = [each for each in outputs if each and each.size <= tuning.SMALL_OUTPUT and each not in search.chosen]
    ranked = search.by_sensitivity(tuning.MIN_WIDENING_NOISE, with_weights=True)
    unranked = [each for each in dict.fromkeys(small) if each not in ranked]
    return [*unranked, *sorted(ranked, key=lambda each: each not in small)]


def _explain_shortfall(search: WidthSearch, limits: Limits, reached: float, is_far: bool) -> None:
    context = search.context
    if search.refused:
        context.shortfall = limits.exceeded_by(search.refused)
    reason = "more bits would gain too little for their cost"
    if context.shortfall:
        reason = "more bits need " + " and ".join(f"`{key}: {needed}`" for key, needed in context.shortfall.items())
    if is_far and context.dataset and context.dataset.outlier_notes:
        context.log.warn(f"{context.dataset.outlier_notes[0]} That costs accuracy; if it is a fault, remove it.")
    context.log.kept(f"{reached:.1f} dB", reason)


def _describe(search: WidthSearch, plain: Cost) -> None:
    context = search.context
    form = "stays in float" if search.in_float else "has 16 bits"
    for candidate in search.chosen:
        if candidate.float_layers:
            context.log.changed(", ".join(f'"{name}"' for name in candidate.float_layers), "in float32")
        elif candidate.weights:
            context.log.changed(f'"{candidate.weights}"', "has 16-bit weights")
        else:
            context.log.changed(f'"{candidate.names[0]}"', form)
    if not search.chosen:
        return
    if search.in_float:
        context.widened = f"{_listed(search.network, search.chosen)} to float"
        return
    floats = search.encodings().floats
    wide = [
        each
        for each in search.chosen
        if each.weights not in floats.layers and (each.weights or set(each.names) - floats.tensors)
    ]
    changes = [f"{_listed(search.network, wide)} to 16 bits"] if wide else []
    if count := len(floats.layers & search.plan.float_layers):
        changes.append(f"{count} layer{'s' * (count > 1)} to float")
    context.widened = " and ".join(changes)
    if not context.trade_offs:  # Else the limit on flash decides what the model costs.
        context.widened += f", for about {_growth(search.cost(), plain)}"


def _growth(cost: Cost, plain: Cost) -> str:
    pairs = {"cycles": (cost.cycles, plain.cycles), "RAM": (cost.ram, plain.ram), "flash": (cost.flash, plain.flash)}
    return ", ".join(f"{after / before - 1:+.0%} {what}" for what, (after, before) in pairs.items() if before)


def _listed(network: Network, chosen: Sequence[Candidate]) -> str:
    counts = Counter(_kind(network, candidate) for candidate in chosen)
    parts = [
        f"{counts[kind]} {plural if counts[kind] > 1 else kind}" for kind, plural in _KINDS.items() if counts[kind]
    ]
    return " and ".join([", ".join(parts[:-1]), parts[-1]]) if len(parts) > 1 else parts[0]


def _kind(network: Network, candidate: Candidate) -> str:
    if candidate.weights:
        return "layer's weights"
    state = state_pairs(network.model.metadata)
    for name in candidate.names:
        if name in state.values():
            return "state tensor"
        if network.is_entry(name):
            prelude = network.makers.get(name)
            return "state tensor" if (prelude.inputs[0].name if prelude else name) in state else "input"
    return "output" if any(value.name in candidate.names for value in network.outputs) else "inner tensor"
