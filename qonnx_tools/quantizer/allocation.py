"""Bit allocation: the width of each group of channels that gives the least noise in so many bytes.

With a price in noise for each byte, every group takes its own cheapest width. The price is bisected until all fit.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qonnx_tools.fixedpoint import Array

WIDTHS = (2, 3, 4, 5, 6, 7, 8, 16)
_NIBBLE = WIDTHS.index(4)
_BYTE = WIDTHS.index(8)
_LEAST_GROUP = 4
"""Channels. Most panels have a multiple of it."""
_LOG_PRICES = -60.0, 20.0
_BISECTIONS = 18


class StoredWeights(NamedTuple):
    """What the back end makes of one node's weights."""

    size: int
    """Without those of dead channels."""
    channels: int
    panel: int
    """The adjacent channels that are packed at one width."""
    unpacking: int | None
    """The cycles that that takes, or None if they are not packed."""
    has_nibbles: bool
    """Whether kernels read 4-bit weights as they are."""


class TradeOff(NamedTuple):
    """An estimate for another limit, or for other kernels."""

    flash: int
    cycles: int
    gain_db: float
    """Over what was chosen."""
    bits: float
    """For each weight, on average."""
    is_chosen: bool = False


@dataclass(frozen=True, eq=False)
class LayerOptions:
    noise: Array
    """[channel, width]. It is infinite for the widths that the layer may not have."""
    stored: StoredWeights
    shares_a_scale: bool

    @cached_property
    def groups(self) -> list[Array]:
        """The channels of each. Those that the back end removes make no noise, and are in none."""
        loudest = np.argsort(-self.noise[:, np.isfinite(self.noise[0]).argmax()], kind="stable")
        live = np.sort(loudest[: self.stored.channels])
        size = len(live) if self.shares_a_scale else np.lcm(self.stored.panel, _LEAST_GROUP)
        return np.split(live, range(size, len(live), size))

    @cached_property
    def group_noise(self) -> Array:
        return np.array([self.noise[group].sum(0) for group in self.groups])

    @cached_property
    def group_bytes(self) -> Array:
        sizes = np.array([len(group) for group in self.groups])
        return np.outer(sizes / sizes.sum() * self.stored.size, WIDTHS) / 8

    def choice(self, price: float, is_packed: bool) -> Array:
        """For each group. Weights that are not packed have one width, of those that kernels read as they are."""
        costs = self.group_noise + price * self.group_bytes
        if is_packed:
            return np.asarray(costs[:, : _BYTE + 1].argmin(1))
        widths = [_BYTE, _BYTE + 1, *[_NIBBLE] * self.stored.has_nibbles]
        return np.full(len(costs), widths[int(costs[:, widths].sum(0).argmin())])

    def totals(self, choice: Array) -> tuple[float, float]:
        """The noise and the bytes."""
        groups = np.arange(len(choice))
        return float(self.group_noise[groups, choice].sum()), float(self.group_bytes[groups, choice].sum())

    def is_worth_packing(self, price: float, cycles_a_byte: float) -> bool:
        """The back end unpacks only where the bytes that it saves are worth the cycles."""
        if self.stored.unpacking is None:
            return False
        packed_noise, packed_bytes = self.totals(self.choice(price, True))
        noise, nbytes = self.totals(self.choice(price, False))
        return packed_noise + price * (packed_bytes + self.stored.unpacking / cycles_a_byte) < noise + price * nbytes

    def channel_bits(self, choice: Array) -> tuple[int, ...]:
        """A dead channel may yet fill up a panel, so it is as narrow as any."""
        bits = np.full(len(self.noise), WIDTHS[choice.min()])
        for group, index in zip(self.groups, choice, strict=True):
            bits[group] = WIDTHS[index]
        return tuple(bits.tolist())


class Allocation(NamedTuple):
    channel_bits: dict[str, tuple[int, ...]]
    noise: float
    nbytes: float
    unpacking: int
    """Cycles."""
    bits: float
    """For each weight, on average."""


def allocate(layers: Mapping[str, LayerOptions], budget: float, cycles_a_byte: float) -> Allocation:
    """The smallest, if none fits. Which layers are packed is settled first, and those then fill the budget."""
    options = list(layers.values())

    def packed_at(price: float) -> list[bool]:
        return [layer.is_worth_packing(price, cycles_a_byte) for layer in options]

    def choices_at(price: float, packed: Sequence[bool]) -> list[Array]:
        return [layer.choice(price, is_packed) for layer, is_packed in zip(options, packed, strict=True)]

    def totals(choices: Sequence[Array]) -> Array:
        return np.asarray(
            np.reshape([layer.totals(each) for layer, each in zip(options, choices, strict=True)], (-1, 2)).sum(0)
        )

    price = _lowest_price(lambda price: totals(choices_at(price, packed_at(price)))[1] <= budget)
    packed = packed_at(price)
    settled = choices_at(price, packed)

    def refilled(price: float) -> list[Array]:
        trios = zip(choices_at(price, packed), settled, packed, strict=True)
        return [new if is_packed else old for new, old, is_packed in trios]

    choices = refilled(_lowest_price(lambda price: totals(refilled(price))[1] <= budget))
    spare = budget - totals(choices)[1]
    _use_up(
        spare, [(layer, each) for layer, each, is_packed in zip(options, choices, packed, strict=True) if is_packed]
    )
    noise, nbytes = totals(choices).tolist()
    return Allocation(
        {name: layer.channel_bits(each) for (name, layer), each in zip(layers.items(), choices, strict=True)},
        noise,
        nbytes,
        unpacking=sum(
            layer.stored.unpacking or 0 for layer, is_packed in zip(options, packed, strict=True) if is_packed
        ),
        bits=8 * nbytes / max(sum(layer.stored.size for layer in options), 1),
    )


def _use_up(spare: float, choices: Sequence[tuple[LayerOptions, Array]]) -> None:
    """The best next step did not fit, but smaller ones may. Each gives a group one more bit, in place."""
    steps = []
    for number, (layer, choice) in enumerate(choices):
        for group in np.flatnonzero(choice < _BYTE).tolist():
            pair = np.s_[group, choice[group] : choice[group] + 2]
            (removed,), (added,) = -np.diff(layer.group_noise[pair]), np.diff(layer.group_bytes[pair])
            if removed > 0:
                steps.append((removed / added, added, number, group))
    for _, added, number, group in sorted(steps, reverse=True):
        if added <= spare:
            choices[number][1][group] += 1
            spare -= added


def _lowest_price(fits: Callable[[float], bool]) -> float:
    low, high = _LOG_PRICES
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if fits(np.exp(middle)) else (middle, high)
    return float(np.exp(high))
