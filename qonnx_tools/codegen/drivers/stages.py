"""Cutting a layer's output channels into stages, whose weights each fit the data cache or a little scratch.

A driver runs one stage on many pixels before it takes the next. So weights leave flash once for all those pixels, and
not again for each tile. Weights that are bit-packed in flash are unpacked a stage at a time.
"""

import textwrap
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.drivers.base import Tuned, byte_pointer, offset_pointer
from qonnx_tools.codegen.drivers.bit_packing import Packing, parts_of
from qonnx_tools.codegen.drivers.gemm import GemmKernel, GemmMicrokernel, roomy_block
from qonnx_tools.codegen.drivers.packing import Words
from qonnx_tools.codegen.drivers.staging import LEAST_STAGED_BYTES, fits_cache, stage_routine
from qonnx_tools.codegen.drivers.unpacking import Unpacker, may_unroll, title_of
from qonnx_tools.codegen.emit.unit import TranslationUnit
from qonnx_tools.codegen.kernel import Call, Kernel, Method
from qonnx_tools.fixedpoint import Array, divide_up, round_up
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core, Reads, Work

_SCRATCH_BUDGETS = 4 * 1024, 10 * 1024
"""For a stage that serves all the pixels of a layer. Smaller stages run im2col more often."""
_STAGED_BLOCK_BYTES = 1536, 3 * 1024, 6 * 1024, 10 * 1024, 20 * 1024
"""That a block of pixels takes, for each pass through the stages."""
_STAGE_BYTES = 640, 2560, 10 * 1024
"""Smaller stages save RAM, and larger ones the work that a microkernel does once a tile."""
_PACKED_STAGE_BYTES = 1024, 5 * 1024
"""Every size of stage is packed before it can be priced, so these are fewer."""
_LEAST_STAGED_TILES = 3
"""In a block. With fewer, copying the weights takes longer than waiting for them."""
_EACH_STAGE = Work(operations=6, jumps=1)
_LOOP_BYTES = 40


class Stage(NamedTuple):
    microkernel: GemmMicrokernel
    channels: int
    repeats: int
    """How many there are in a row."""
    unpacker: Unpacker | None = None

    @property
    def nbytes(self) -> int:
        """Of all of them, in flash."""
        return self.unpacker.packing.nbytes if self.unpacker else self.repeats * self.microkernel.weights.nbytes


@dataclass(frozen=True)
class Stages:
    """Equal stages, and then perhaps one for the channels that are left."""

    op: Conv
    core: Core
    kinds: tuple[Stage, ...]

    @classmethod
    def within(cls, budget: int, op: Conv, microkernel: GemmMicrokernel, core: Core) -> Self | None:
        """The fewest whose tables have about so many bytes, or one panel each. None if one would hold the layer."""
        channels = len(op.weights)
        panels = divide_up(channels, microkernel.nr)
        most = max(budget * panels // microkernel.weights.nbytes, 1)
        if op.groups > 1 or most >= panels:
            return None
        size = _stage_channels(channels, microkernel.nr, most)
        count, rest = divmod(channels, size)
        usual = microkernel.for_channels(size)
        last = usual.for_channels(rest) if usual and rest else usual
        if not usual or not last:
            return None
        kinds = [Stage(usual, size, count), Stage(last, rest, 1)] if rest else [Stage(usual, size, count)]
        cut = cls(op, core, tuple(kinds))
        is_too_small = any(stage.microkernel.weights.nbytes < LEAST_STAGED_BYTES for stage in kinds)
        return None if cut.is_copied and is_too_small else cut

    def packed(self) -> Iterator[Self]:
        """The same with bit-packed weights, if that saves any flash."""
        packings = [
            Packing(parts_of(table, stage.microkernel.panel_shapes, stage.repeats))
            for stage, table in zip(self.kinds, self._tables(), strict=True)
        ]
        if sum(packing.nbytes for packing in packings) < self.nbytes:
            for is_unrolled in may_unroll(packings[0]):
                pairs = zip(self.kinds, packings, strict=True)
                yield replace(
                    self, kinds=tuple(stage._replace(unpacker=Unpacker(own, is_unrolled)) for stage, own in pairs)
                )

    @property
    def unpackers(self) -> list[Unpacker]:
        return [stage.unpacker for stage in self.kinds if stage.unpacker]

    @property
    def is_copied(self) -> bool:
        """Otherwise each is read where it lies, and stays in the cache."""
        return bool(self.unpackers) or not fits_cache(self._largest, self.core)

    @property
    def scratch(self) -> int:
        return self._largest if self.is_copied else 0

    @property
    def nbytes(self) -> int:
        return sum(stage.nbytes for stage in self.kinds)

    @property
    def code_bytes(self) -> int:
        """Of the C round the routines."""
        return _LOOP_BYTES * len(self.kinds)

    @property
    def routines(self) -> list[Routine]:
        return self.common_routines or ([stage_routine()] if self.is_copied else [])

    @property
    def common_routines(self) -> list[Routine]:
        return [unpacker.routine for unpacker in self.unpackers[:1]]

    @property
    def unpacking_cycles(self) -> float:
        """Of going through them once."""
        return sum(
            stage.repeats * self.core.timing.cycles(stage.unpacker.work) for stage in self.kinds if stage.unpacker
        )

    @property
    def slowest(self) -> Self | None:
        kinds = [(stage, stage.microkernel.slowest) for stage in self.kinds]
        slowest = tuple(stage._replace(microkernel=microkernel) for stage, microkernel in kinds if microkernel)
        return replace(self, kinds=slowest) if slowest else None

    def method(self, whole: Method) -> Method:
        packing = title_of(self.unpackers) if self.unpackers else ""
        return replace(whole, stage=self.kinds[0].channels, is_staged=self.is_copied, packing=packing)

    def pack(self) -> Words:
        return np.concatenate([unpacker.packing.words for unpacker in self.unpackers] or list(self._tables()))

    def _tables(self) -> Iterator[Words]:
        """For each kind, those of its stages as the microkernel reads them."""
        first = 0
        for microkernel, channels, count, _ in self.kinds:
            yield microkernel.pack_parts(self.op, first, count, channels)
            first += count * channels

    def work(self, stage_work: Callable[[GemmMicrokernel], Work]) -> Work:
        """Of going through them once."""
        work = Work()
        for microkernel, _, count, unpacker in self.kinds:
            words = microkernel.weights.nbytes // 4
            copying = unpacker.work if unpacker else Work.total(routine.work(words) for routine in self.routines)
            work += (_EACH_STAGE + copying + stage_work(microkernel)).in_loop(count, _LOOP_BYTES)
        return work

    def table_reads(self, pixels: int, passes: int = 1) -> list[Reads]:
        """Of going through them so many times, each time for so many pixels."""
        first = 0.0
        again = []
        for stage in self.kinds:
            if self.is_copied:
                first += stage.nbytes
                continue
            own_first, own_again = stage.microkernel.table_reads(pixels, self.core.memory.read_width)
            first += stage.repeats * own_first.nbytes
            again.append(Reads(passes * stage.repeats * own_again.nbytes, own_again.distance))
        return [Reads(first), Reads((passes - 1) * first, distance=self.nbytes), *again]

    def statements(
        self,
        unit: TranslationUnit,
        table: str,
        y: str,
        scratch: str,
        body: Callable[[GemmMicrokernel, str, str], str],
    ) -> str:
        """`body` takes a stage's microkernel, its table and its first output. All pointers are to bytes."""
        itemsize = self.op.output.dtype.itemsize
        loops = []
        for stage in self.kinds:
            microkernel, channels, count, unpacker = stage
            nbytes = microkernel.weights.nbytes
            own_table = f"{table} + stage * {nbytes}"
            layout = f"(const uint32_t *)(const void *)({table})"
            lines = []
            if unpacker:
                lines.append(f"packed = {unpacker.call(unit, 'packed', layout, scratch)};")
            elif self.is_copied:
                lines.append(f"{stage_routine().add_to(unit)}({own_table}, {scratch}, {nbytes // 4});")
            own_y = f"{y} + stage * {channels * itemsize}"
            lines.append(body(microkernel, scratch if self.is_copied else own_table, own_y))
            loop = _block(f"for (int32_t stage = 0; stage < {count}; stage++) ", lines)
            if unpacker:
                loop = _block("", [f"const uint32_t *packed = {layout} + {len(unpacker.packing.layout)};", loop])
            loops.append(loop)
            table = offset_pointer(table, stage.nbytes)
            y = offset_pointer(y, count * channels * itemsize)
        return "\n".join(loops)

    @property
    def _largest(self) -> int:
        return max(stage.microkernel.weights.nbytes for stage in self.kinds)


def _block(head: str, lines: Sequence[str]) -> str:
    indented = textwrap.indent("\n".join(lines), "    ")
    return f"{head}{{\n{indented}\n}}"


def _stage_channels(channels: int, nr: int, most_panels: int) -> int:
    """Somewhat smaller stages are better if they leave no last one, which is code of its own, or at least a panel."""
    sizes = [nr * panels for panels in range(most_panels, most_panels // 2, -1)]
    return min(sizes, key=lambda size: (channels % size > 0, 0 < channels % size < nr, divide_up(channels, size), size))


def has_weights_to_stage(kernel: GemmKernel) -> bool:
    """Whether the kernel reads its weights again and again from flash that makes it wait."""
    core = kernel.core
    if not core.memory.wait_states or not kernel.microkernel.is_fastest:
        return False
    return kernel.table_passes > 1 and not fits_cache(kernel.table_bytes, core)


@dataclass(frozen=True, eq=False)
class StageByStage(Tuned[Conv]):
    """A GEMM driver that is run over the whole image for each stage. The input has to last until the end."""

    whole: "StageableGemm"
    stages: Stages

    @classmethod
    def of(cls, whole: "StageableGemm", is_packed: bool = False) -> Iterator[Self]:
        for stages in _packed_stages(whole) if is_packed else _stages_within((0, *_SCRATCH_BUDGETS), whole):
            yield cls(whole.op, whole.core, whole, stages)

    @property
    def common_routines(self) -> Sequence[Routine]:
        return self.stages.common_routines

    @property
    def unpacking_cycles(self) -> float:
        return self.stages.unpacking_cycles

    @property
    def method(self) -> Method:
        return self.stages.method(self.whole.method)

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return [*self.stages.routines, *(routine for part in self._parts.values() for routine in part.routines)]

    @property
    def driver_bytes(self) -> int:
        return self.stages.code_bytes + self.whole.driver_bytes * len(self._parts)

    @property
    def driver_stack(self) -> int:
        return self.whole.driver_stack

    @cached_property
    def tables(self) -> Sequence[Array]:
        fill = self.whole.fill
        return [self.stages.pack()] if fill is None else [self.stages.pack(), fill]

    @property
    def table_bytes(self) -> int:
        return self.whole.table_bytes - self.whole.microkernel.weights.nbytes + self.stages.nbytes

    @property
    def table_reads(self) -> Sequence[Reads]:
        return self.stages.table_reads(self.whole.image.pixels)

    @property
    def scratch(self) -> int:
        return self._stage_offset + self.stages.scratch

    @property
    def work(self) -> Work:
        def stage_work(microkernel: GemmMicrokernel) -> Work:
            # The driver's own loops may fit the cache, though the one over the stages does not.
            return self._parts[microkernel].work.in_loop(1, self.whole.driver_bytes // 2)

        return self.stages.work(stage_work)

    @cached_property
    def slowest(self) -> Self | None:
        slowest = self.stages.slowest
        return replace(self, stages=slowest) if slowest else None

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        def body(microkernel: GemmMicrokernel, table: str, y: str) -> str:
            return self._parts[microkernel].statement(unit, replace(call, output=y), table)

        table = byte_pointer(unit.constant("weights", self.tables[0]))
        y = byte_pointer(call.output, is_output=True)
        scratch = byte_pointer(call.scratch, self._stage_offset, is_output=True)
        return self.stages.statements(unit, table, y, scratch, body)

    @property
    def _stage_offset(self) -> int:
        """In scratch."""
        return round_up(self.whole.scratch, 4)

    @cached_property
    def _parts(self) -> dict[GemmMicrokernel, "StageableGemm"]:
        return {stage.microkernel: replace(self.whole, microkernel=stage.microkernel) for stage in self.stages.kinds}


class StageableGemm(GemmKernel):
    """A driver that can be run for a part of the channels, with a table that is anywhere."""

    @abstractmethod
    def statement(self, unit: TranslationUnit, call: Call, table: str) -> str:
        """Like `emit`, for a pointer to the bytes of its microkernel's table."""

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        return self.statement(unit, call, byte_pointer(unit.constant("weights", self.weights)))

    def staged(self) -> Iterator[Kernel[Conv]]:
        yield from super().staged()
        if has_weights_to_stage(self):
            yield from StageByStage.of(self)

    def _packed(self) -> Iterator[Kernel[Conv]]:
        yield from super()._packed()
        yield from StageByStage.of(self, is_packed=True)


@dataclass(frozen=True, eq=False)
class BlockByBlock(StageableGemm):
    """For a driver that takes each block of pixels through all the stages, so that the output can overlap the input.

    It comes first among the bases, before that driver. Its microkernel is that of the first stage.
    """

    block: int
    stages: Stages = field(kw_only=True)

    @staticmethod
    def cuts(whole: GemmKernel, pixel_bytes: int, is_packed: bool) -> Iterator[tuple[Stages, int]]:
        """Each with the pixels of a block, each of which takes so many bytes of RAM."""
        pixels = whole.image.pixels
        mr = whole.microkernel.mr[0]
        # For each budget, the smallest block that takes no more passes than the largest that fits.
        passes = (divide_up(pixels, roomy_block(pixel_bytes, mr, budget)) for budget in _STAGED_BLOCK_BYTES)
        blocks = dict.fromkeys(min(round_up(divide_up(pixels, count), mr), pixels) for count in passes)
        for stages in _packed_stages(whole) if is_packed else _stages_within(_STAGE_BYTES, whole):
            yield from ((stages, block) for block in blocks if block > (_LEAST_STAGED_TILES - 1) * mr)

    def staged(self) -> Iterator[Kernel[Conv]]:
        yield from ()

    def packed(self) -> Iterator[Kernel[Conv]]:
        yield from ()

    @property
    def common_routines(self) -> Sequence[Routine]:
        return self.stages.common_routines

    @property
    def unpacking_cycles(self) -> float:
        return self.stages.unpacking_cycles * divide_up(self.image.pixels, self.block)

    @property
    def method(self) -> Method:
        return self.stages.method(super().method)

    @property
    def driver_bytes(self) -> int:
        return super().driver_bytes + self.stages.code_bytes

    @cached_property
    def weights(self) -> Words:
        return self.stages.pack()

    @property
    def table_bytes(self) -> int:
        return super().table_bytes - self.microkernel.weights.nbytes + self.stages.nbytes

    @property
    def table_reads(self) -> Sequence[Reads]:
        return self.stages.table_reads(self.block, passes=divide_up(self.image.pixels, self.block))

    @property
    def stage_offset(self) -> int:
        """In scratch."""
        return round_up(super().scratch, 4)

    @property
    def scratch(self) -> int:
        return self.stage_offset + self.stages.scratch

    @cached_property
    def slowest(self) -> Self | None:
        slowest = self.stages.slowest
        return replace(self, microkernel=slowest.kinds[0].microkernel, stages=slowest) if slowest else None

    def block_work(self, pixels: int) -> Work:
        return self.stages.work(lambda microkernel: microkernel.work_for(pixels))


def _packed_stages(whole: GemmKernel) -> Iterator[Stages]:
    cuts = (Stages.within(budget, whole.op, whole.microkernel, whole.core) for budget in _PACKED_STAGE_BYTES)
    for stages in {stages.kinds[0].channels: stages for stages in cuts if stages}.values():
        yield from stages.packed()


def _stages_within(budgets: Sequence[int], whole: GemmKernel) -> list[Stages]:
    """The distinct ways. A stage that the cache holds needs no scratch, so none is smaller than that."""
    cached = whole.core.memory.table_bytes
    cuts = (Stages.within(max(budget, cached), whole.op, whole.microkernel, whole.core) for budget in budgets)
    return list({stages.kinds[0].channels: stages for stages in cuts if stages}.values())
