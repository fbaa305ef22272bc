"""Choosing kernels for the pieces of a layer, so that each fits a step and all read one copy of the weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qonnx_tools.codegen.kernel import Kernel
from qonnx_tools.codegen.selection.footprint import pieces_of, weights_of
from qonnx_tools.codegen.slices import Charges
from qonnx_tools.program import Op, Window
from qonnx_tools.program.ops import Conv, FloatConv, Rearrange


@dataclass(frozen=True, eq=False)
class Offer:
    kernel: Kernel[Any]

    @cached_property
    def least_bound(self) -> int:
        return Charges(self.kernel.core).least_bound(self.kernel)

    @cached_property
    def weights(self) -> Hashable:
        """Equal for the kernels that share their table of weights."""
        return weights_of(self.kernel) if isinstance(self.kernel.op, Conv | FloatConv) else None

    @cached_property
    def weight_bytes(self) -> int:
        return pieces_of(self.kernel).get(self.weights, 0) if self.weights else 0

    @cached_property
    def working_bytes(self) -> int:
        """What it needs beyond the larger of its input and its output: scratch, and what cannot overlap."""
        op: Op = self.kernel.op
        needs = self.kernel.needs
        if not op.inputs:
            return needs.scratch
        apart = op.output.nbytes
        if (overlap_offset := needs.overlap_offsets[0]) is not None:
            apart = min(overlap_offset, apart)
        growth = max(op.output.nbytes - op.inputs[0].nbytes, 0)
        return needs.scratch + max(apart - growth, 0)


class Prices(NamedTuple):
    """The cycles that a byte is worth."""

    flash: float
    ram: float
    room: int
    """The working bytes that raise no peak, and so are free."""


class Demand(NamedTuple):
    """Pieces that are alike."""

    offers: Sequence[Offer]
    runs: int
    """Of all of them, in an inference."""


class Deal(NamedTuple):
    price: float
    offers: list[Offer]
    """One for each demand."""


_Family: TypeAlias = list[list[Offer]]
"""For each demand, the offers that have one table of weights."""


def best_deal(demands: Sequence[Demand], bound: float, prices: Prices, copies: int = 1) -> Deal | None:
    """For pieces with the same weights, or for one without any. `copies` are the groups that those stand for."""

    def price(offer: Offer, runs: int) -> float:
        cost = offer.kernel.cost
        beyond = max(offer.working_bytes - prices.room, 0)
        share = runs / sum(demand.runs for demand in demands)
        return runs * cost.cycles + prices.flash * (cost.flash - offer.weight_bytes) + share * prices.ram * beyond

    deals = []
    for family in _families(demands, lambda offer: offer.least_bound <= bound):
        priced = [
            min(((price(offer, demand.runs), offer) for offer in offers), key=lambda pair: pair[0])
            for offers, demand in zip(family, demands, strict=True)
        ]
        weights = copies * prices.flash * family[0][0].weight_bytes
        deals.append(Deal(weights + sum(each for each, _ in priced), [offer for _, offer in priced]))
    return min(deals, key=lambda deal: deal.price, default=None)


def least_bound(demands: Sequence[Demand]) -> float:
    """The least at which there is a deal."""
    families = _families(demands, lambda offer: True)
    slowest = (max(min(offer.least_bound for offer in offers) for offers in family) for family in families)
    return min(slowest, default=math.inf)


def _families(demands: Sequence[Demand], is_fit: Callable[[Offer], bool]) -> list[_Family]:
    families: defaultdict[Hashable, _Family] = defaultdict(lambda: [[] for _ in demands])
    for number, demand in enumerate(demands):
        for offer in filter(is_fit, demand.offers):
            families[offer.weights][number].append(offer)
    return [family for family in families.values() if all(family)]


def likeness(op: Op) -> Hashable:
    """Equal for those pieces of one layer that will take about the same time with the same kernels."""
    operands = tuple((x.shape, x.type, x.is_word_aligned, x.buffer is op.output.buffer) for x in op.operands)
    windows = tuple(value for each in fields(op) if isinstance(value := getattr(op, each.name), Window))
    index = np.asarray(op.index).tobytes() if isinstance(op, Rearrange) else None
    return type(op), operands, windows, index


def by_weights(ops: Iterable[Op], key: Callable[[Conv | FloatConv], Hashable]) -> list[list[Op]]:
    """Those with weights by their key, and each of the others alone."""
    groups: defaultdict[Hashable, list[Op]] = defaultdict(list)
    for op in ops:
        groups[key(op) if isinstance(op, Conv | FloatConv) else op].append(op)
    return list(groups.values())
