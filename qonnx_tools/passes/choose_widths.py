"""Mixed precision: spending bits where they pay, within budgets."""

import bisect
import math

from pydantic import Field

from qonnx_tools.calibrate.network import Network
from qonnx_tools.calibrate.statistics import Detail
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model, shape_of
from qonnx_tools.passes.base import Context
from qonnx_tools.passes.flash_fit import fit_flash
from qonnx_tools.passes.quantizing import QuantizingPass, dataset_of, network_of, statistics_of
from qonnx_tools.passes.round_weights import fitted_weights
from qonnx_tools.passes.width_search import Limits, WidthSearch
from qonnx_tools.quality.sqnr import decibels
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.trial import Trial
from qonnx_tools.sizes import Size


class ChooseWidths(QuantizingPass):
    """Mixed precision: 16 bits for the most sensitive tensors, and narrow weights where the flash needs them."""

    flash: Size | None = None
    """The most flash, in bytes or as `48 KB`; by default the run's. Weights get as few bits as that takes."""
    ram: Size | None = None
    """The most RAM. It takes the place of `ram_growth`."""
    sqnr: float | None = None
    """A floor in dB, on held-out samples. Just enough tensors get 16 bits, whatever they add to the cycles."""
    cycles_growth: float = Field(default=1.25, ge=1)
    """Without `sqnr`: by what factor 16-bit tensors may raise the modelled cycles. With 1, none is chosen."""
    ram_growth: float = Field(default=1.5, ge=1)
    """The same for RAM."""

    def announce(self, context: Context) -> None:
        context.require_wide_types("the int16 and int4 of choose_widths", "`passes: int8`")
        context.widens = True

    def apply(self, model: Model, context: Context) -> None:
        flash = self.flash or context.flash or math.inf
        ram = self.ram or context.ram or math.inf
        if context.measure is None and min(flash, ram) < math.inf:
            raise QonnxError("budgets for flash and RAM need a target that compiles to C. Choose one with `target:`.")
        network = network_of(model, context)
        search = WidthSearch(network, statistics_of(network, context, Detail.SENSITIVITY), context)
        cost = search.cost()
        if cost.ram > ram:
            raise QonnxError(
                f"the model needs {cost.ram:,} bytes of RAM, {cost.ram - int(ram):,} over the budget of {int(ram):,}."
                f" {_largest_tensors(network)}."
            )
        if self.sqnr is not None:
            search.widen(search.by_sensitivity(least_noise=0), Limits(ram=ram), tuning.MAX_WIDTH_MEASUREMENTS)
        elif self.cycles_growth > 1:
            if ram == math.inf:
                ram = self.ram_growth * cost.ram
            limits = Limits(ram=ram, cycles=self.cycles_growth * cost.cycles)
            search.widen(search.by_sensitivity(tuning.MIN_WIDENING_NOISE), limits, tuning.MAX_WIDTH_MEASUREMENTS)
        if flash < math.inf:
            fit_flash(search, int(flash))
        if self.sqnr is not None:
            _keep_enough_for(self.sqnr, search)
        for candidate in search.chosen:
            context.log.changed(f'"{candidate.names[0]}"', f"has 16 bits; it made {candidate.noise:.1%} of the noise")


def _keep_enough_for(floor: float, search: WidthSearch) -> None:
    """Keeps as few of the chosen candidates as give this SQNR."""
    network = search.network
    allowed = search.chosen
    dataset = dataset_of(network, search.context)
    if not dataset.held_out_count:
        raise QonnxError("an SQNR floor is measured on held-out samples. Give at least 4 calibration samples.")
    trial = Trial(network, dataset)

    def sqnr_with(count: int) -> float:
        search.choose(allowed[:count])
        encodings = search.encodings()
        fitted = fitted_weights(network, encodings, search.context)
        return decibels(float(trial.noise(network, search.plan, encodings, fitted).mean()))

    best = sqnr_with(len(allowed))
    if best < floor:
        noisiest = max(search.by_sensitivity(least_noise=0), key=lambda candidate: candidate.noise, default=None)
        place = f'the budgets leave "{noisiest.names[0]}" narrow' if noisiest else "the rest is the weights' noise"
        raise QonnxError(f"the model misses {floor:g} dB by {floor - best:.1f} at its widest: {place}.")
    search.choose(allowed[: bisect.bisect_left(range(len(allowed)), True, key=lambda count: sqnr_with(count) >= floor)])


def _largest_tensors(network: Network) -> str:
    sizes = sorted(((math.prod(shape_of(value)), name) for name, value in network.tensors.items()), reverse=True)
    return "The largest tensors are " + ", ".join(f'"{name}" ({size:,} values)' for size, name in sizes[:3])
