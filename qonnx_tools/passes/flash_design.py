"""One way to fit a limit on flash, and what it is expected to give."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from qonnx_tools.calibrate.statistics import TINY
from qonnx_tools.passes.base import Cost, Thrift
from qonnx_tools.quantizer.allocation import Allocation, LayerOptions, TradeOff, allocate
from qonnx_tools.quantizer.widths import Candidate


@dataclass(frozen=True, eq=False)
class Design:
    """Wide tensors and a kind of kernels, with what a build of them says of any allocation of bits."""

    chosen: list[Candidate]
    thrift: Thrift
    layers: dict[str, LayerOptions]
    probed: Cost
    fixed_flash: float
    """What is not weights."""
    fixed_cycles: int
    """What is not unpacking."""
    activation_noise: float
    limit: int
    reluctance: float = 1
    """Above 1, fewer layers are packed than the back end would pack, which saves their cycles."""
    built: Allocation | None = None
    """If it stands for one build, the allocation of that."""

    @cached_property
    def allocation(self) -> Allocation:
        return self.built or allocate(
            self.layers, self.limit - self.fixed_flash, self.probed.flash_price / self.reluctance
        )

    @property
    def flash(self) -> int:
        return round(self.fixed_flash + self.allocation.nbytes)

    @property
    def noise(self) -> float:
        return self.activation_noise + self.allocation.noise + TINY

    @property
    def cycles(self) -> int:
        return max(self.fixed_cycles + self.allocation.unpacking, 1)

    def is_like(self, other: Self) -> bool:
        return self.probed is other.probed and self.reluctance == other.reluctance

    def as_built(self, cost: Cost) -> Self:
        """With the same allocation, and the figures of its build."""
        flash = cost.flash - self.allocation.nbytes
        cycles = cost.cycles - cost.stalls + self.probed.stalls - self.allocation.unpacking
        return replace(self, fixed_flash=flash, fixed_cycles=cycles, built=self.allocation)

    def gain_over(self, other: Self) -> TradeOff:
        return TradeOff(self.flash, self.cycles, 10 * math.log10(other.noise / self.noise), self.allocation.bits)
