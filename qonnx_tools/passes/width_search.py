"""Trying wider formats against the back end's estimates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from qonnx_tools.calibrate.network import Network
from qonnx_tools.calibrate.statistics import Statistics
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model
from qonnx_tools.passes.base import Context, Cost
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.encodings import WIDE_BITS, Encodings, choose_encodings
from qonnx_tools.quantizer.widths import Candidate, Candidates
from qonnx_tools.quantizer.writer import quantized_copy

_NOMINAL_CYCLES = 1e6
"""Stands for those of the 8-bit model where there is no back end. Only ratios to it matter."""


@dataclass(frozen=True)
class Limits:
    flash: float = math.inf
    ram: float = math.inf
    cycles: float = math.inf

    def allow(self, cost: Cost) -> bool:
        return cost.flash <= self.flash and cost.ram <= self.ram and cost.cycles <= self.cycles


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
        self._narrow_weights: dict[str, int] = {}
        self._costs: dict[frozenset[Candidate], Cost] = {}
        self.choose([])

    def encodings(self) -> Encodings:
        return choose_encodings(self.network, self.plan, self.statistics)

    def quantized(self) -> Model:
        return quantized_copy(self.network, self.plan, self.encodings(), {})

    def narrow(self, weight_bits: dict[str, int]) -> None:
        self._narrow_weights = weight_bits
        self._costs = {}
        self.choose(self.chosen)

    def choose(self, candidates: Sequence[Candidate]) -> None:
        self.chosen = list(candidates)
        names = [name for candidate in candidates for name in candidate.names]
        layers = [candidate.weights for candidate in candidates if candidate.weights]
        self.plan.activation_bits = {} if self.in_float else dict.fromkeys(names, WIDE_BITS)
        self.plan.float_tensors = set(names) if self.in_float else set()
        self.plan.weight_bits = self._narrow_weights | dict.fromkeys(layers, WIDE_BITS)

    def cost(self) -> Cost:
        """Without a back end there are only cycles, guessed from the work that 16 bits would double."""
        if self.context.measure is None or self.in_float:
            return Cost(flash=0, ram=0, cycles=round(_NOMINAL_CYCLES * (1 + _work(self.chosen))))
        key = frozenset(self.chosen)
        if key not in self._costs:
            self._costs[key] = self.context.measure(self.quantized())
        return self._costs[key]

    def candidates(self) -> Candidates:
        return Candidates(self.network, self.plan, self.encodings(), self._growth)

    @cached_property
    def _growth(self) -> dict[str, float] | None:
        """From a build with no wide tensor and one with all, as kernels differ too much in this to guess it."""
        if self.context.measure is None or self.in_float:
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
        return {name: cycles / max(narrow.cycles, 1) for name, cycles in added.items()}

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
        queue = _Queue(candidates, cycles_of_all_work=max(cost.cycles, 1), least_noise=least_noise)
        for left in reversed(range(measurements)):
            step = queue.next_step(spare_cycles=limits.cycles - cost.cycles, is_last=left == 0)
            if not step:
                break
            self.choose([*kept, *step])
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
                queue.learn_cycles(step, added=tried.cycles - cost.cycles)
        self.choose(kept)
        return queue.too_dear

    def _cost_if_it_compiles(self) -> Cost | None:
        """A user's operator may have no 16-bit form."""
        try:
            return self.cost()
        except QonnxError:
            return None


class _Queue:
    """What to try next. Each try compiles the model, so it takes together all that are expected to fit."""

    def __init__(self, candidates: Sequence[Candidate], cycles_of_all_work: float, least_noise: float) -> None:
        self._least_noise = least_noise
        self._waiting = list(candidates)
        self._deferred: list[Candidate] = []
        """Too large to fit all together. Whether one fits depends on the memory plan, so each is tried alone."""
        self._refused: list[Candidate] = []
        self._cycles_of_all_work = cycles_of_all_work
        self._most = len(candidates)
        self._has_taken_many = False
        self._alone: list[Candidate] = []

    @property
    def too_dear(self) -> list[Candidate]:
        return [*self._refused, *self._deferred]

    def next_step(self, spare_cycles: float, is_last: bool) -> list[Candidate]:
        spare_work = spare_cycles / self._cycles_of_all_work
        together = _within(self._waiting, spare_work)[: self._most]
        others = (each for each in (*self._deferred, *self._waiting) if each not in together)
        doubtful = [each for each in others if each.work <= tuning.WORK_DOUBT * spare_work]
        alone = self._alone = sorted(doubtful, key=lambda each: -each.noise)[:1]
        if (
            together
            and not self._has_taken_many
            and (is_last or _noise(alone) < max(_noise(together), self._least_noise))
        ):
            return together
        best = max(together, alone, key=_noise)
        return best if _noise(best) >= self._least_noise else []

    def taken(self, step: Sequence[Candidate]) -> None:
        self._remove(step)
        self._most *= 2
        self._has_taken_many |= step != self._alone

    def halve(self, step: Sequence[Candidate]) -> None:
        if len(step) > 1:
            self._most = len(step) // 2
        else:
            self._remove(step)
            self._refused += step

    def defer_largest(self, step: Sequence[Candidate]) -> None:
        largest = max(each.size for each in step)
        large = [each for each in self._waiting if each.size > largest * tuning.LIKE_SIZE]
        self._remove(large)
        self._deferred += large

    def learn_cycles(self, step: Sequence[Candidate], added: float) -> None:
        self._cycles_of_all_work = tuning.CYCLES_MARGIN * max(added / _work(step), self._cycles_of_all_work)
        self._most = len(step) - 1

    def _remove(self, step: Sequence[Candidate]) -> None:
        self._waiting = [each for each in self._waiting if each not in step]
        self._deferred = [each for each in self._deferred if each not in step]


def _noise(candidates: Sequence[Candidate]) -> float:
    return sum(candidate.noise for candidate in candidates)


def _work(candidates: Sequence[Candidate]) -> float:
    return sum(candidate.work for candidate in candidates)


def _within(candidates: Sequence[Candidate], work: float) -> list[Candidate]:
    found = []
    for candidate in candidates:
        if candidate.work <= work:
            found.append(candidate)
            work -= candidate.work
    return found
