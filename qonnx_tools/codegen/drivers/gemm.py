"""GEMM microkernels, which multiply patches by weights, and what the drivers round them have in common.

An instruction set registers microkernels with `offers_gemm`. The im2col, pointwise and strip drivers each combine
themselves with all that a core has.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import Tuned, offset_pointer
from qonnx_tools.codegen.drivers.bit_packing import Shape
from qonnx_tools.codegen.drivers.epilogue import Epilogue
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.packing import Words, filters, folded_bias
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.drivers.weights import WeightFormat
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.kernel import Kernel, Method, declare_isa
from qonnx_tools.fixedpoint import Array, Integers, divide_up
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core, Reads, Work

IM2COL = ("const void *x", "void *patches", "int32_t pixels")
GEMM = ("const void *patches", "void *y", "const void *weights", "int32_t tiles")
_BLOCK_BYTES = 512
"""Of patches. With fewer, the calls for each block begin to show."""
_TABLES_KEPT = 64
_MOST_CHANNEL_BYTES = 24
"""For a channel's constants, and the padding of its weights."""


class TileRun(NamedTuple):
    """One call of a microkernel: `tiles` tiles of `mr` pixels, from pixel number `first` on."""

    routine: Routine
    mr: int
    first: int
    tiles: int


@dataclass(frozen=True, eq=False, kw_only=True)
class GemmMicrokernel(ABC):
    """Computes all the channels of one group for tiles of `mr` adjacent pixels, `nr` channels at a time."""

    mr: tuple[int, ...]
    """The sizes of tile that it has routines for, largest first. The last is 1."""
    nr: int
    weights: WeightFormat
    epilogue: Epilogue
    patch_bytes: int
    """From one patch to the next. After im2col, it is a multiple of four."""
    out_bytes: int
    """From one output pixel to the next."""
    origin: int = 0
    """It multiplies `code - origin`."""
    tap_order: Integers | None = None
    """Which tap each element of a patch holds, or -1 for none. By default they are in the order of the weights."""
    variant: str = ""
    is_fastest: bool = True
    """False for a variant that only has less code than another. Drivers then try fewer things with it."""

    driver_stack: ClassVar[int] = 56
    """What a compiler gives the im2col driver on this instruction set."""

    @classmethod
    @abstractmethod
    def after_im2col(cls, op: Conv, core: Core) -> Iterator[Self]:
        """The variants that can compute the layer from patches that their own `im2col` writes."""

    @classmethod
    def in_place(cls, op: Conv, patches: PatchSource, core: Core) -> Iterator[Self]:
        """Those that can read patches where they lie in the input, each in one piece and with no padding."""
        yield from ()

    @abstractmethod
    def im2col(self, source: PatchSource) -> Routine:
        """Takes IM2COL. Every source of one op has the same pieces, and must give the same patch."""

    @abstractmethod
    def routine(self, mr: int) -> Routine:
        """Takes GEMM."""

    @property
    def slowest(self) -> Self | None:
        """If its time depends on the data: the same microkernel, with its work stated for the slowest."""
        return None

    def for_channels(self, count: int) -> Self | None:
        """The same for only so many adjacent channels, from any multiple of `nr` on. None if it cannot be cut.

        If that is cut once more, both must take the same patches.
        """
        return None

    @property
    def panel_shapes(self) -> Sequence[Shape]:
        """The records of its table, for bit packing: whole panels, and then what is left. Empty if they are unknown."""
        panel = self.for_channels(self.nr)
        if panel is None:
            return ()
        size = panel.weights.nbytes // 4
        count, rest = divmod(self.weights.nbytes // 4, size)
        return [(count, size), (1, rest)] if rest else [(count, size)]

    def is_worth_packing(self, op: Conv) -> bool:
        """Formats that spend more than a halfword on a weight are there for speed, and do not keep weights in lanes."""
        return op.groups * self.weights.nbytes <= 2 * op.weights.size + _MOST_CHANNEL_BYTES * len(op.weights)

    def with_lookup(self, table: bytes) -> Self | None:
        """For an output of uint8: the same, but it stores the table's byte at each code. None if it cannot."""
        return None

    def share_read(self, read_width: int) -> float:
        """What a tile reads of the table, as a share of its size, from flash that gives so many bytes at a time."""
        return 1

    @property
    def block_sizes(self) -> Sequence[int]:
        """How many patches the scratch might hold: more save calls, and fewer save RAM."""
        return roomy_block(self.patch_bytes, self.mr[0]), self.mr[0]

    def tiles_for(self, counts: Collection[int]) -> dict[int, Routine]:
        """Routines by `mr`, which cover each of these counts of pixels if each takes as many as it can in turn."""
        tiles = {}
        for mr in self.mr:
            if max(counts) >= mr:
                tiles[mr] = self.routine(mr)
            counts = {count % mr for count in counts}
        return tiles

    def work_for(self, pixels: int) -> Work:
        return runs_work(self.runs_for(pixels))

    def table_reads(self, pixels: int, read_width: int) -> tuple[Reads, Reads]:
        """Of one group's table, for so many pixels in a row."""
        passes = divide_up(pixels, self.mr[0])
        share = self.share_read(read_width)
        first = self.weights.nbytes * (1 - (1 - min(share, 1)) ** passes)
        return Reads(first), Reads(self.weights.nbytes * share * passes - first, distance=self.weights.nbytes)

    def runs_for(self, pixels: int) -> list[TileRun]:
        """The calls for a count of pixels that is known beforehand."""
        runs = []
        first = 0
        for mr in self.mr:
            if tiles := (pixels - first) // mr:
                runs.append(TileRun(self.routine(mr), mr, first, tiles))
                first += tiles * mr
        return runs

    def statement(self, unit: TranslationUnit, run: TileRun, patches: str, y: str, table: str) -> str:
        """The call in C. `patches` and `y` point to the bytes of pixel number 0."""
        patches = offset_pointer(patches, run.first * self.patch_bytes)
        y = offset_pointer(y, run.first * self.out_bytes)
        return f"{run.routine.add_to(unit)}({patches}, {y}, {table}, {run.tiles});"

    def pack(self, op: Conv) -> Words:
        """The layer's table, which has an equal part for each group."""
        return self.pack_parts(op, 0, op.groups, len(op.weights) // op.groups)

    def pack_parts(self, op: Conv, first: int, count: int, channels: int) -> Words:
        """A table for each of so many equal parts of the channels, end to end."""
        constants = (values[first : first + count * channels] for values in self.constants(op))
        return _tables(_TableContent(self.weights, count, tuple(constants)))

    def constants(self, op: Conv) -> tuple[Integers, Integers, Integers]:
        """What `WeightFormat.pack` takes, for all channels of the layer."""
        bias = folded_bias(op, self.origin) - self.epilogue.origins(op.multipliers)
        return filters(op, self.tap_order), bias, self.epilogue.constants(op.multipliers)


@dataclass(frozen=True, eq=False)
class _TableContent:
    """Compares by content, as the variants of a layer's kernel and its row tiles all ask for the same tables."""

    weights: WeightFormat
    count: int
    constants: tuple[Integers, ...]

    def __hash__(self) -> int:
        return hash((self.weights.nbytes, self.count, *(values[:1].tobytes() for values in self.constants)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _TableContent) or (self.weights, self.count) != (other.weights, other.count):
            return False
        return all(map(np.array_equal, self.constants, other.constants))


@lru_cache(_TABLES_KEPT)
def _tables(given: _TableContent) -> Words:
    parts = zip(*(np.split(values, given.count) for values in given.constants), strict=True)
    return np.concatenate([given.weights.pack(*part) for part in parts])


def roomy_block(patch_bytes: int, mr: int, budget: int = _BLOCK_BYTES) -> int:
    """The pixels of as many whole tiles as fit a scratch budget, and of at least one."""
    return max(budget // (patch_bytes * mr), 1) * mr


def share_of_reads(density: float, taps_in_read: float) -> float:
    """Of the reads of flash, those with a tap that is not skipped."""
    return float(1 - (1 - density) ** max(taps_in_read, 1))


def runs_work(runs: Sequence[TileRun]) -> Work:
    return Work.total(run.routine.work(run.tiles) for run in runs)


MicrokernelType = TypeVar("MicrokernelType", bound=type[GemmMicrokernel])
_microkernels: defaultdict[str | None, list[type[GemmMicrokernel]]] = defaultdict(list)


def offers_gemm(isa: str | None = None) -> Callable[[MicrokernelType], MicrokernelType]:
    """Class decorator that offers a microkernel to the cores with this instruction set, or with none named, to all."""

    def offer(microkernel: MicrokernelType) -> MicrokernelType:
        if isa:
            declare_isa(isa)
        _microkernels[isa].append(microkernel)
        return microkernel

    return offer


def microkernels_of(core: Core) -> list[type[GemmMicrokernel]]:
    return [microkernel for isa in (*core.isas, None) for microkernel in _microkernels[isa]]


@dataclass(frozen=True, eq=False)
class GemmKernel(Tuned[Conv]):
    """A driver with one microkernel."""

    microkernel: GemmMicrokernel

    @cached_property
    def image(self) -> Image:
        return Image.of(self.op, self.op.window)

    @cached_property
    def weights(self) -> Words:
        return self.microkernel.pack(self.op)

    @property
    def fill(self) -> Array | None:
        """A pixel of padding, if the driver copies any."""
        return None

    @property
    def tables(self) -> Sequence[Array]:
        return [self.weights] if self.fill is None else [self.weights, self.fill]

    @property
    def table_bytes(self) -> int:
        return self.op.groups * self.microkernel.weights.nbytes + (0 if self.fill is None else self.fill.nbytes)

    @property
    def table_passes(self) -> float:
        return divide_up(self.image.pixels, self.microkernel.mr[0])

    @property
    def table_reads(self) -> Sequence[Reads]:
        reads = self.microkernel.table_reads(self.image.pixels, self.core.memory.read_width)
        return [Reads(self.op.groups * nbytes, distance) for nbytes, distance in reads]

    @property
    def panel_shapes(self) -> Sequence[Shape]:
        shapes = self.microkernel.panel_shapes
        if len(shapes) == 1:
            return [(self.op.groups * count, size) for count, size in shapes]
        return [*shapes] * self.op.groups

    def packed(self) -> Iterator[Kernel[Conv]]:
        if self.microkernel.is_worth_packing(self.op):
            yield from self._packed()

    def _packed(self) -> Iterator[Kernel[Conv]]:
        return super().packed()

    @cached_property
    def slowest(self) -> Self | None:
        slowest = self.microkernel.slowest
        return replace(self, microkernel=slowest) if slowest else None

    @property
    def method(self) -> Method:
        microkernel = self.microkernel
        tile = min(microkernel.mr[0], self.image.pixels), microkernel.nr
        return replace(super().method, variant=microkernel.variant, weights=microkernel.weights.title, tile=tile)
