"""Narrowing weights until a model fits its flash, together with the widths of its tensors and the choice of kernels."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

import numpy as np

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.ops import Layer
from qonnx_tools.passes.base import Cost, Thrift
from qonnx_tools.passes.flash_design import Design
from qonnx_tools.passes.quantizing import dataset_of
from qonnx_tools.passes.round_weights import fitted_weights
from qonnx_tools.passes.width_search import WidthSearch
from qonnx_tools.progress import activity
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.allocation import WIDTHS, LayerOptions, StoredWeights, TradeOff
from qonnx_tools.quantizer.overrides import weight_format
from qonnx_tools.quantizer.weight_noise import PROBED_BITS, weight_noise, with_width
from qonnx_tools.quantizer.widths import Candidate
from qonnx_tools.quantizer.writer import quantized_copy

FITTED_KEY = "qonnx_tools.fitted_for"
"""Metadata that spares the back end a search for the build that the weights were fitted to."""
_LAYERS_LISTED = 3
_NO_LIMIT = 2**40


def fitted_for(limit: int | None, priority: float | None) -> str:
    return f"flash {limit}, priority {priority}"


def fit_flash(search: WidthSearch, limit: int) -> None:
    """Leaves the plan as it is if the model fits with about the kernels that it would have had anyway."""
    if search.cost().flash * tuning.SURELY_FITS + tuning.SURELY_FITS_BYTES > limit:
        with activity("Fitting the flash"):
            FlashFit(search, limit).run()


class FlashFit:
    def __init__(self, search: WidthSearch, limit: int) -> None:
        self._search = search
        self._context = search.context
        self._limit = limit
        self._unlimited = search.cost()
        self._chosen = search.chosen
        self._designs: list[Design] = []
        self._links: dict[Hashable, Cost] = {}

    def run(self) -> None:
        nearly_unlimited = self._thrift(tuning.FIT_PRIORITIES[0])._replace(is_linked=True)
        if self._unlimited.flash <= self._limit and self._measure(nearly_unlimited).flash <= self._limit:
            return
        if not self._noise:  # Only the choice of kernels is left, which is the back end's.
            return
        self._explore()
        design = self._settled()
        if design.flash > tuning.FIT_ROOM_FOR_SPEED * self._limit:
            self._search.network.model.metadata[FITTED_KEY] = fitted_for(self._limit, design.thrift.priority)
        widths = self._search.plan.weight_bits
        self._search.choose([each for each in design.chosen if not each.weights or widths[each.weights] > 8])
        self._describe(design)

    def _explore(self) -> None:
        """Each design takes a build, so only those are tried that the ones before speak for."""
        cheap, moderate, below_usual, usual, above_usual, dear, dearest = tuning.FIT_PRIORITIES
        first = self._design(self._chosen, usual)
        if self._context.flash != self._limit:
            return
        self._design(self._chosen, moderate)
        if self._is_slow(first):
            self._design(self._chosen, below_usual)
        elif first.allocation.noise > first.activation_noise and self._is_slow(self._design(self._chosen, dear)):
            self._design(self._chosen, above_usual)
        if self._best.thrift.priority == moderate:
            self._design(self._chosen, cheap)
        if self._best.allocation.bits < tuning.FIT_FEW_BITS:
            self._design(self._chosen, dearest)
        best = self._best
        gain_little = best.activation_noise < tuning.FIT_QUIET_ACTIVATIONS * best.noise
        if self._chosen and (gain_little or best.flash > self._limit):  # Wide tensors take code.
            self._design([], best.thrift.priority)

    @property
    def _best(self) -> Design:
        return min(self._designs, key=self._rank)

    def _rank(self, design: Design) -> tuple[float, float]:
        """Half the noise is worth twice the cycles, and a design that is slow has to gain much more."""
        delay = math.log(max(self._slowdown(design) / tuning.FIT_MOST_SLOWDOWN, 1))
        loss = math.log(design.noise * design.cycles) + tuning.FIT_SLOW_PENALTY * delay
        if not self._context.ram:
            loss += tuning.FIT_RAM_WEIGHT * math.log(design.probed.ram + tuning.FIT_SPARE_RAM)
        return max(design.flash - self._limit, 0), loss

    def _slowdown(self, design: Design) -> float:
        """Without stalls, which packed weights have fewer of, but only in flash that waits."""
        return (design.cycles - design.probed.stalls) / max(self._unlimited.cycles - self._unlimited.stalls, 1)

    def _is_slow(self, design: Design) -> bool:
        return self._slowdown(design) > tuning.FIT_MOST_SLOWDOWN

    def _thrift(self, priority: float | None) -> Thrift:
        """A budget that is only the pass's own is not known to the final build."""
        return Thrift(priority if self._context.flash == self._limit else None)

    def _design(self, chosen: list[Candidate], priority: float | None) -> Design:
        search = self._search
        noise = self._noise
        search.choose(chosen)
        search.narrow({layer.head.name: (PROBED_BITS,) for layer in noise})
        thrift = self._thrift(priority)
        cost = self._measure(thrift)
        layers = {}
        weight_bytes = 0.0
        for layer, own in noise.items():
            if stored := cost.node_weights.get(layer.head.name):
                stored = self._with_lost_speed(stored, layer.head.name, cost)
                layers[layer.head.name] = LayerOptions(own, stored, not weight_format(layer, search.plan).per_channel)
                weight_bytes += stored.size * (1 if stored.unpacking is None else PROBED_BITS / 8)
        activation_noise = search.candidates().activation_noise(search.statistics)
        cycles = cost.cycles - sum(layer.stored.unpacking or 0 for layer in layers.values())
        design = Design(chosen, thrift, layers, cost, cost.flash - weight_bytes, cycles, activation_noise, self._limit)
        self._designs.append(design)
        self._add_reluctant(design)
        return design

    def _with_lost_speed(self, stored: StoredWeights, name: str, cost: Cost) -> StoredWeights:
        """A packed layer also does without the fastest formats. Up to a point, what it lost is put down to that."""
        if stored.unpacking is None:
            return stored
        lost = cost.node_cycles[name] - self._unlimited.node_cycles.get(name, 0)
        return stored._replace(
            unpacking=round(np.clip(lost, stored.unpacking, tuning.FIT_LOST_SPEED * stored.unpacking))
        )

    @cached_property
    def _noise(self) -> dict[Layer, Array]:
        """Of the layers that no format or override makes narrow, for the widths up to those that they have."""
        search = self._search
        network, plan = search.network, search.plan
        dataset = None if self._context.samples is None else dataset_of(network, self._context)
        found = {}
        for layer, noise in weight_noise(network, plan, search.encodings(), search.statistics, dataset).items():
            widths = {weight_format(layer, with_width(network, plan, bits)).weight_bits for bits in WIDTHS[:2]}
            widest = weight_format(layer, plan).weight_bits
            if len(widths) > 1 and widest >= 8:
                found[layer] = np.where(np.array(WIDTHS) > widest, np.inf, noise)
        return found

    def _settled(self) -> Design:
        """Corrects the best design by what its allocation really takes, until the rounded weights link in the limit."""
        margin = self._margin(self._limit)
        design = self._best
        for attempt in range(tuning.FIT_ATTEMPTS):
            is_early = attempt < tuning.FIT_ATTEMPTS // 2
            built = design.as_built(self._linked(design))
            has_faster_kernels = built.cycles < tuning.FIT_OTHER_KERNELS * design.cycles
            if is_early and built.flash > self._limit and has_faster_kernels and not self._is_slow(design):
                design = self._with_dearer_flash(design)
                built = design.as_built(self._linked(design))
            is_too_slow = self._is_slow(built) and not self._is_slow(design) and attempt < tuning.FIT_ATTEMPTS - 1
            has_room = is_early and built.flash < (1 - tuning.FIT_WORTH_FILLING) * self._limit
            if built.flash <= self._limit and not has_room and not is_too_slow:
                built = design.as_built(self._linked(design, is_fitted=True))
                if built.flash <= self._limit:
                    return built
            if built.flash > self._limit and attempt:
                margin *= 2
            self._correct(design, built, margin)
            design = self._after(design)
        raise QonnxError(self._refusal(design))

    def _after(self, tried: Design) -> Design:
        """The one to build next. Another one would need corrections of its own, so it takes a reason to change."""
        corrected = next(each for each in self._designs if each.is_like(tried))
        if not self._is_slow(corrected) and corrected.flash <= self._limit:
            return corrected
        self._add_reluctant(corrected)
        if self._best.flash > self._limit and all(each.chosen for each in self._designs):
            self._design([], tried.thrift.priority)  # Only a link shows the library that float steps need.
        return self._best

    def _add_reluctant(self, design: Design) -> None:
        """If it is slow, the same with fewer layers packed."""
        if self._is_slow(design) and sum(each.probed is design.probed for each in self._designs) == 1:
            self._designs += [replace(design, reluctance=factor) for factor in tuning.FIT_RELUCTANCES]

    def _with_dearer_flash(self, design: Design) -> Design:
        """For when the back end was torn between two kernels, and took the larger one this time."""
        priority = design.thrift.priority or math.inf
        dearer = next((each for each in tuning.FIT_PRIORITIES[:-1] if each > priority), design.thrift.priority)
        changed = replace(design, thrift=Thrift(dearer))
        self._designs[self._designs.index(design)] = changed
        return changed

    @staticmethod
    def _margin(limit: int) -> float:
        return tuning.FIT_MARGIN * limit + tuning.FIT_MARGIN_BYTES

    def _linked(self, design: Design, is_fitted: bool = False) -> Cost:
        """It leaves the plan with the design's widths."""
        self._search.choose(design.chosen)
        self._search.narrow(design.allocation.channel_bits)
        key = design.thrift, tuple(design.chosen), tuple(design.allocation.channel_bits.items()), is_fitted
        if key not in self._links:
            self._links[key] = self._measure(design.thrift._replace(is_linked=True), is_fitted)
        return self._links[key]

    def _correct(self, design: Design, built: Design, margin: float) -> None:
        """Designs with the same wide tensors miss about the same flash, and those of one build the same cycles."""
        missed_flash = built.fixed_flash - design.fixed_flash + margin
        missed_cycles = built.fixed_cycles - design.fixed_cycles
        self._designs = [
            replace(
                each,
                fixed_flash=each.fixed_flash + missed_flash * (each.chosen == design.chosen),
                fixed_cycles=each.fixed_cycles + missed_cycles * (each.probed is design.probed),
            )
            for each in self._designs
        ]

    def _measure(self, thrift: Thrift, is_fitted: bool = False) -> Cost:
        search = self._search
        encodings = search.encodings()
        fitted = fitted_weights(search.network, encodings, self._context) if is_fitted else {}
        assert self._context.measure
        return self._context.measure(quantized_copy(search.network, search.plan, encodings, fitted), thrift)

    def _refusal(self, design: Design) -> str:
        least = self._linked(replace(design, limit=0)).flash
        needed = math.ceil(max(least, self._limit) + tuning.FIT_REFUSAL_MARGINS * self._margin(least))
        sizes = Counter({name: layer.stored.size for name, layer in design.layers.items()})
        largest = ", ".join(f'"{name}" ({size:,})' for name, size in sizes.most_common(_LAYERS_LISTED))
        place = f" The most weights are in {largest}." if largest else ""
        return (
            f"the model needs about {needed} bytes of flash with its narrowest weights, {needed - self._limit} more"
            f" than `flash: {self._limit}`.{place} From `flash: {self._ample}` on, no weight is narrowed."
        )

    @property
    def _ample(self) -> int:
        return math.ceil(self._unlimited.flash * tuning.SURELY_FITS + tuning.SURELY_FITS_BYTES)

    def _describe(self, design: Design) -> None:
        context = self._context
        narrowed = {name: bits for name, bits in design.allocation.channel_bits.items() if min(bits) < 8}
        for name, bits in narrowed.items():
            span = f"{min(bits)} to {max(bits)}" if min(bits) < max(bits) else max(bits)
            context.log.changed(f'"{name}"', f"has weights of {span} bits")
        if narrowed or design.chosen != self._chosen:
            context.shortfall["flash"] = self._ample
        if narrowed:
            context.narrowed = f"weights to {design.allocation.bits:.1f} bits on average, for `flash: {self._limit}`"
        context.trade_offs = self._trade_offs(design)

    def _trade_offs(self, design: Design) -> list[TradeOff]:
        """Other limits with the same kernels, kernels of another speed in the same limit, and no limit at all."""
        others = [replace(design, limit=round(design.flash * share), built=None) for share in tuning.FIT_SHOWN_SHARES]
        shown = [design]
        for rival in sorted(self._designs, key=self._rank):
            if all(abs(math.log(rival.cycles / each.cycles)) > tuning.FIT_SHOWN_SPEEDUP for each in shown):
                shown.append(rival)
        fitting = [each for each in (*others, *shown[1:]) if each.flash <= each.limit < self._unlimited.flash]
        widest = replace(self._designs[0], limit=_NO_LIMIT).gain_over(design)
        unlimited = widest._replace(flash=self._unlimited.flash, cycles=self._unlimited.cycles)
        points = {*(each.gain_over(design) for each in fitting), unlimited} - {design.gain_over(design)}
        return sorted([*points, design.gain_over(design)._replace(is_chosen=True)])
