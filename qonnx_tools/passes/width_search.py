"""Trying wider formats against the back end's estimates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from qonnx_tools.calibrate.network import Network
from qonnx_tools.calibrate.statistics import Statistics
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model
from qonnx_tools.passes.base import Context, Cost
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.encodings import WIDE_BITS, Encodings, choose_encodings
from qonnx_tools.quantizer.width_queue import Spare, WidthQueue, worth_dropping
from qonnx_tools.quantizer.widths import Candidate, Candidates
from qonnx_tools.quantizer.writer import quantized_copy

_NOMINAL_CYCLES = 1e6
"""Stands for those of the 8-bit model where there is no back end. Only ratios to it matter."""


@dataclass(frozen=True)
class Limits:
    flash: float = math.inf
    ram: float = math.inf
    cycles: float = math.inf
    stall_weight: float = 1
    """What a stall counts for among those cycles."""
    code_reserve: float = 0
    """The part of `flash` that is only for the code that wide tensors may need, and not for wide weights."""

    def cycles_of(self, cost: Cost) -> float:
        return max(cost.cycles - (1 - self.stall_weight) * cost.stalls, 1)

    def allow(self, cost: Cost) -> bool:
        return cost.flash <= self.flash and cost.ram <= self.ram and self.cycles_of(cost) <= self.cycles

    def exceeded_by(self, cost: Cost) -> dict[str, int]:
        """The keys of the config that rule it out, with the values that it needs."""
        needs = {"flash": (cost.flash, self.flash), "ram": (cost.ram, self.ram)}
        return {key: needed for key, (needed, limit) in needs.items() if needed > limit}


class WidthSearch:
    """Changes the widths in the context's plan."""

    def __init__(
        self,
        network: Network,
        statistics: Statistics,
        context: Context,
        *,
        in_float: bool = False,
    ) -> None:
        """With `in_float`, what is chosen stays in float instead, which in onnxruntime is faster than 16 bits."""
        self.network = network
        self.statistics = statistics
        self.context = context
        self.plan = context.plan
        self.in_float = in_float
        self.chosen: list[Candidate] = []
        self.refused: Cost | None = None
        """What the last choice that broke the limits would have taken."""
        self._narrow_weights: dict[str, tuple[int, ...]] = {}
        self._costs: dict[frozenset[Candidate], Cost] = {}
        self.choose([])

    def encodings(self) -> Encodings:
        return choose_encodings(self.network, self.plan, self.statistics)

    def quantized(self) -> Model:
        return quantized_copy(self.network, self.plan, self.encodings(), {})

    def narrow(self, channel_bits: dict[str, tuple[int, ...]]) -> None:
        """Sets the width of each output channel of some nodes, whatever was chosen for them."""
        self._narrow_weights = channel_bits
        self._costs = {}
        self.choose(self.chosen)

    def choose(self, candidates: Sequence[Candidate]) -> None:
        self.chosen = list(candidates)
        names = [name for candidate in candidates for name in candidate.names]
        layers = [candidate.weights for candidate in candidates if candidate.weights]
        self.plan.activation_bits = {} if self.in_float else dict.fromkeys(names, WIDE_BITS)
        self.plan.float_tensors = set(names) if self.in_float else set()
        self.plan.float_layers = {name for candidate in candidates for name in candidate.float_layers}
        narrow = self._narrow_weights
        self.plan.weight_bits = dict.fromkeys(layers, WIDE_BITS) | {name: max(bits) for name, bits in narrow.items()}
        self.plan.channel_bits = {name: bits for name, bits in narrow.items() if min(bits) < max(bits)}

    def cost(self) -> Cost:
        """As if flash had no limit. Without a back end there are only cycles, guessed from what 16 bits double."""
        if self.context.measure is None or self.in_float:
            return Cost(flash=0, ram=0, cycles=round(_NOMINAL_CYCLES * (1 + sum(each.work for each in self.chosen))))
        key = frozenset(self.chosen)
        if key not in self._costs:
            self._costs[key] = self.context.measure(self.quantized())
        return self._costs[key]

    def candidates(self) -> Candidates:
        return Candidates(self.network, self.plan, self.encodings(), self._growth)

    @cached_property
    def _growth(self) -> dict[str, float] | None:
        """From a build with no wide tensor and one with all, as kernels differ too much in this to guess it."""
        is_too_large = len(self.network.all_layers) > tuning.FREE_MEASURED_LAYERS
        if self.context.measure is None or self.in_float or is_too_large:
            return None
        chosen = self.chosen
        self.choose([])
        narrow = self.cost()
        self.choose([Candidate(tuple(self.network.tensors))])
        wide = self._cost_if_it_compiles()
        self.choose(chosen)
        if wide is None:
            return None
        added = {name: cycles - narrow.node_cycles.get(name, 0) for name, cycles in wide.node_cycles.items()}
        return {name: cycles / max(narrow.cycles - narrow.stalls, 1) for name, cycles in added.items()}

    def by_sensitivity(self, least_noise: float, with_weights: bool = False) -> list[Candidate]:
        """What is still narrow, best first, down to this share of the noise that those before them leave."""
        found = []
        left = 1.0
        for candidate in self.candidates().by_sensitivity(self.statistics, with_weights):
            if candidate.noise >= least_noise * max(left, tuning.MIN_NOISE_LEFT):
                found.append(candidate)
                left -= candidate.noise
        return found

    def widen(
        self, candidates: Sequence[Candidate], limits: Limits, measurements: int, least_noise: float = 0
    ) -> list[Candidate]:
        """Takes as many of the candidates as keep the limits. Returns those that were found not to.

        After the first success, a measurement must promise to remove `least_noise`.
        """
        kept = self.chosen
        cost = self.cost()
        queue = WidthQueue(candidates, least_noise)
        for left in reversed(range(measurements)):
            for_weights = max((limits.flash - limits.code_reserve) / max(cost.flash, 1) - 1, 0)
            spare = Spare(work=limits.cycles / limits.cycles_of(cost) - 1, flash=for_weights)
            step = queue.next_step(spare, is_last=left == 0)
            if not step:
                break
            self.choose([*kept, *step])
            tried = self._cost_if_it_compiles()
            if tried and len(step) == 1 and replace(limits, cycles=math.inf).allow(tried) and not limits.allow(tried):
                excess = (limits.cycles_of(tried) - limits.cycles) / limits.cycles_of(cost)
                if dropped := worth_dropping([each for each in kept if each in candidates], step[0], excess):
                    self.choose([each for each in self.chosen if each not in dropped])
                    tried = self._cost_if_it_compiles()
            if tried and limits.allow(tried):
                queue.taken(step)
                kept = self.chosen
                cost = tried
                continue
            self.refused = tried or self.refused
            if tried is None or len(step) == 1 or tried.flash > limits.flash:
                queue.halve(step)
            elif tried.ram > limits.ram:
                queue.defer_largest(step)
            else:
                queue.learn_work(step, added=limits.cycles_of(tried) / limits.cycles_of(cost) - 1)
        self.choose(kept)
        return queue.too_dear

    def _cost_if_it_compiles(self) -> Cost | None:
        """A user's operator may have no 16-bit form."""
        try:
            return self.cost()
        except QonnxError:
            return None
