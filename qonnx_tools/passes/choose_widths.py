"""Mixed precision: spending bits where they pay, within budgets."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field

from qonnx_tools.calibrate.network import Network
from qonnx_tools.calibrate.statistics import Detail, Statistics
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model, describe, shape_of
from qonnx_tools.ops import Layer
from qonnx_tools.passes.base import Context, Cost
from qonnx_tools.passes.quantizing import QuantizingPass, dataset_of, network_of, statistics_of
from qonnx_tools.passes.round_weights import fitted_weights
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.encodings import WIDE_BITS, Encodings, choose_encodings
from qonnx_tools.quantizer.trial import Trial, decibels
from qonnx_tools.quantizer.widths import NARROW_WEIGHT_BITS, Candidate, layers_worth_narrowing, tensors_worth_widening
from qonnx_tools.quantizer.writer import quantized_copy
from qonnx_tools.sizes import Size

_NOMINAL_CYCLES = 1e6
"""Stands for those of the 8-bit model where there is no back end. Only ratios to it matter."""


class ChooseWidths(QuantizingPass):
    """Mixed precision: 16 bits for the most sensitive tensors, and 4-bit weights for the least sensitive layers."""

    flash: Size | None = None
    """The most flash, in bytes or as `48 KB`; by default the run's. Layers get 4-bit weights until the model fits."""
    ram: Size | None = None
    """The most RAM. It takes the place of `ram_growth`."""
    sqnr: float | None = None
    """A floor in dB, on held-out samples. Just enough tensors get 16 bits, whatever they add to the cycles."""
    cycles_growth: float = Field(default=1.25, ge=1)
    """Without `sqnr`: by what factor 16-bit tensors may raise the modelled cycles. With 1, none is chosen."""
    ram_growth: float = Field(default=1.5, ge=1)
    """The same for RAM."""

    def announce(self, context: Context) -> None:
        context.widens = True

    def apply(self, model: Model, context: Context) -> None:
        flash = self.flash or context.flash or math.inf
        ram = self.ram or context.ram or math.inf
        if context.measure is None and min(flash, ram) < math.inf:
            raise QonnxError("budgets for flash and RAM need a target that compiles to C. Choose one with `target:`.")
        network = network_of(model, context)
        search = _Search(network, statistics_of(network, context, Detail.SENSITIVITY), context)
        context.plan.activation_bits = {}
        context.plan.weight_bits = {}
        if flash < math.inf:
            search.narrow_weights(int(flash))
        cost = search.cost()
        if cost.ram > ram:
            raise QonnxError(_missed("RAM", cost.ram, int(ram), _largest_tensors(network)))
        if self.sqnr is not None:
            affordable = search.widen(_Limits(flash, ram, cycles=math.inf), least_noise=0)
            search.keep_enough_for(self.sqnr, affordable)
        elif self.cycles_growth > 1:
            if ram == math.inf:
                ram = self.ram_growth * cost.ram
            search.widen(_Limits(flash, ram, self.cycles_growth * cost.cycles))
        for name, bits in context.plan.weight_bits.items():
            context.log.changed(f'"{name}"', f"has {bits}-bit weights")
        for candidate in search.widened:
            context.log.changed(f'"{candidate.names[0]}"', f"has 16 bits; it made {candidate.noise:.1%} of the noise")


@dataclass(frozen=True)
class _Limits:
    flash: float
    ram: float
    cycles: float

    def allow(self, cost: Cost) -> bool:
        return cost.flash <= self.flash and cost.ram <= self.ram and cost.cycles <= self.cycles


class _Search:
    """Changes the widths in the context's plan."""

    def __init__(self, network: Network, statistics: Statistics, context: Context) -> None:
        self.network = network
        self.statistics = statistics
        self.context = context
        self.plan = context.plan
        self.widened: list[Candidate] = []

    def encodings(self) -> Encodings:
        return choose_encodings(self.network, self.plan, self.statistics)

    def cost(self) -> Cost:
        """Without a back end there are only cycles, guessed from the work that 16 bits would double."""
        if self.context.measure is None:
            growth = 1 + sum(candidate.work for candidate in self.widened)
            return Cost(flash=0, ram=0, cycles=round(_NOMINAL_CYCLES * growth))
        return self.context.measure(quantized_copy(self.network, self.plan, self.encodings(), {}))

    def narrow_weights(self, flash: int) -> None:
        layers = layers_worth_narrowing(self.network, self.plan, self.encodings(), self.statistics)

        def flash_with(count: int) -> int:
            self._set_narrow(layers[:count])
            return self.cost().flash

        if flash_with(0) <= flash:
            return
        least = flash_with(len(layers))
        if least > flash:
            raise QonnxError(_missed("flash with 4-bit weights", least, flash, _largest_weights(self.network)))
        count = bisect.bisect_left(range(len(layers)), True, lo=1, key=lambda count: flash_with(count) <= flash)
        self._set_narrow(layers[:count])

    def _set_narrow(self, layers: Sequence[Layer]) -> None:
        self.plan.weight_bits = {layer.head.name: NARROW_WEIGHT_BITS for layer in layers}

    def _set_wide(self, candidates: Sequence[Candidate]) -> None:
        self.widened = list(candidates)
        self.plan.activation_bits = {name: WIDE_BITS for candidate in candidates for name in candidate.names}

    def widen(self, limits: _Limits, least_noise: float = tuning.MIN_WIDENING_NOISE) -> list[Candidate]:
        """Takes candidates in order while the limits hold, more at a time after each success."""
        waiting = tensors_worth_widening(self.network, self.plan, self.encodings(), self.statistics)
        chosen: list[Candidate] = []
        step = 2 if least_noise else len(waiting)
        for _ in range(tuning.MAX_WIDTH_MEASUREMENTS):
            left = max(1 - sum(candidate.noise for candidate in chosen), tuning.MIN_NOISE_LEFT)
            waiting = [each for each in waiting if each.noise >= least_noise * left]
            if not waiting:
                break
            self._set_wide([*chosen, *waiting[:step]])
            cost = self.cost()
            if limits.allow(cost):
                chosen = self.widened
                waiting = waiting[step:]
                step *= 2
            elif min(step, len(waiting)) > 1:
                step = min(step, len(waiting)) // 2
            elif cost.cycles > limits.cycles:
                # Each measurement compiles the model, so what is surely too dear is not tried.
                waiting = [each for each in waiting[1:] if each.work < waiting[0].work]
            else:
                waiting = [each for each in waiting[1:] if each.size < waiting[0].size]
        self._set_wide(chosen)
        return chosen

    def keep_enough_for(self, floor: float, allowed: Sequence[Candidate]) -> None:
        """Keeps as few of the allowed candidates as give this SQNR."""
        dataset = dataset_of(self.network, self.context)
        if not dataset.held_out_count:
            raise QonnxError("an SQNR floor is measured on held-out samples. Give at least 4 calibration samples.")
        trial = Trial(self.network, dataset)

        def sqnr_with(count: int) -> float:
            self._set_wide(allowed[:count])
            encodings = self.encodings()
            fitted = fitted_weights(self.network, encodings, self.context)
            return decibels(trial.noise(self.network, self.plan, encodings, fitted))

        best = sqnr_with(len(allowed))
        if best < floor:
            left = tensors_worth_widening(self.network, self.plan, self.encodings(), self.statistics)
            noisiest = max(left, key=lambda candidate: candidate.noise, default=None)
            place = f'the budgets leave "{noisiest.names[0]}" narrow' if noisiest else "the rest is the weights' noise"
            raise QonnxError(f"the model misses {floor:g} dB by {floor - best:.1f} at its widest: {place}.")
        count = bisect.bisect_left(range(len(allowed)), True, key=lambda count: sqnr_with(count) >= floor)
        self._set_wide(allowed[:count])


def _missed(what: str, needed: int, limit: int, largest: str) -> str:
    return f"the model needs {needed:,} bytes of {what}, {needed - limit:,} over the budget of {limit:,}. {largest}."


def _largest_weights(network: Network) -> str:
    sizes = [(layer.weights.rows.size, describe(layer.head)) for layer in network.linear_layers]
    sizes.sort(reverse=True)
    return "The most weights are in " + ", ".join(f"{name} ({size:,})" for size, name in sizes[:3])


def _largest_tensors(network: Network) -> str:
    sizes = sorted(((math.prod(shape_of(value)), name) for name, value in network.tensors.items()), reverse=True)
    return "The largest tensors are " + ", ".join(f'"{name}" ({size:,} values)' for size, name in sizes[:3])
