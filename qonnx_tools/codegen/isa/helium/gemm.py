"""The matrix product. VMLADAV sums a tile of pixels and channels, and then those sums are requantized as vectors."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import LR, SP, R
from qonnx_tools.codegen.drivers.gemm import GEMM
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.isa.helium.assembler import VECTOR_BYTES, Helium, Q, load_of, predicated, reach_of, store_of
from qonnx_tools.codegen.isa.helium.epilogue import LANES, RequantizeEpilogue
from qonnx_tools.codegen.isa.helium.packing import Filters
from qonnx_tools.fixedpoint import round_up
from qonnx_tools.targets import Work
from qonnx_tools.targets.instructions import Instruction, Mem, Operand, Reg, op, temporary

_UNROLLED, COMPACT = 18, 4
"""Vectors of a patch in a loop's body. The first gives about 1 KB of code."""
_SUMS = R[0:12:2]
"""VMLADAV accumulates in even registers only."""
_TABLE, _PIXELS, _STORED, _Y, _COUNTER = R[1], R[3:9:2], R[9], R[11], R[12]


@dataclass(frozen=True)
class Product:
    """All that the code depends on. Steps are in bytes."""

    filters: Filters
    output: RequantizeEpilogue
    load: str
    """Of a patch's vector."""
    element_bytes: int
    pixel_step: int
    out_step: int
    is_tight: bool
    """Whether a patch that is shorter than a vector may be followed by memory that is not to be read."""
    unrolled: int
    """The most vectors of a patch in one loop body."""

    @classmethod
    def variants(
        cls, filters: Filters, output: RequantizeEpilogue, patches: PatchSource, out_step: int, is_tight: bool = False
    ) -> Iterator[Self]:
        size = patches.dtype.itemsize
        is_words = 8 * size == filters.lane_bits and math.gcd(patches.alignment, filters.starts[-1] * size) == 4
        is_tight = is_tight and filters.depth < filters.lanes
        load = load_of(patches.dtype, filters.lane_bits)
        load = "vldrw.u32" if is_words and not (is_tight and filters.depth * size % 4) else load
        for unrolled in (_UNROLLED, COMPACT)[: 1 + (len(filters.starts) > 3 * COMPACT)]:
            yield cls(filters, output, load, size, patches.pixel_step, out_step, is_tight, unrolled)

    @property
    def stalls(self) -> int:
        """The cycles that a patch's vector takes more, since it lies across words."""
        return int(self.load[4:] in ("b.u8", "h.u16"))


@lru_cache(maxsize=512)
def multiply(product: Product, pixels: int) -> Routine:
    return (_Thin if product.filters.is_thin else _Multiply)(product, pixels).finish("multiply", GEMM)


class _Thin(Helium):
    """Where a tile is so little work that loops within it would take a fifth of the time."""

    def __init__(self, product: Product, pixels: int) -> None:
        super().__init__()
        self._product, self._pixels, filters = product, range(pixels), product.filters
        (x, self._y, self._zero_point), self._row_bytes = _PIXELS, 4 * round_up(filters.channels, LANES)
        self.extend([op("mov", LR, R[3]), op("mov", x, R[0]), op("mov", self._y, R[1]), op("mov", _TABLE, R[2])])
        self.add(_STORED, self.slot(pixels * self._row_bytes // 4), SP)
        self.set(self._zero_point, product.output.encoding.zero_point)
        self.set(_COUNTER, filters.channels % LANES)
        self.set(_Y, filters.depth)
        code = [op(f"vctp.{filters.lane_bits}", _Y)] * product.is_tight
        for pixel, (step, start) in itertools.product(self._pixels, enumerate(filters.starts)):
            place = Mem(x, pixel * product.pixel_step + start * product.element_bytes)
            load = op(product.load, temporary((pixel, step)), place)
            code.append(predicated(load) if product.is_tight else load)
        pass_bytes = 8 + len(filters.starts) * filters.step_bytes
        for number, channel in enumerate(filters.order[::2].tolist()):
            code += self._pass(channel, number * pass_bytes)
        if filters.channels % LANES:
            code.append(op("vctp.16" if filters.interleaved == filters.channels else "vctp.32", _COUNTER))
        for group in range(0, filters.channels, LANES):
            code += self._finish(group, len(filters.order) // 2 * pass_bytes + 4 * group)
        with self.tight_count(LR, 1, is_counted=True):
            moves = {x: pixels * product.pixel_step, self._y: pixels * product.out_step, _TABLE: 0}
            self.block(code, Q, moves)

    def _pass(self, channel: int, at: int) -> Iterator[Instruction]:
        """Sums are stored as `RequantizeEpilogue` takes them: of eight channels, first the even ones."""
        filters, steps = self._product.filters, range(len(self._product.filters.starts))
        slot = channel // LANES * LANES + channel % 2 * LANES // 2 + channel % LANES // 2
        slot = slot if channel < filters.interleaved else channel
        for step in steps:
            weights = temporary((channel, step, 0)), temporary((channel, step, 1))
            yield from filters.loads(*weights, _TABLE, at + 8 + step * filters.step_bytes)
            for pixel in self._pixels:
                sums = _SUMS[2 * pixel : 2 * pixel + 2]
                yield from [op("ldrd", *sums, Mem(_TABLE, at))] * (step == 0)
                for total, row in zip(sums, weights, strict=True):
                    yield op(f"vmladava.s{filters.lane_bits}", total, temporary((pixel, step)), row)
                yield from [op("strd", *sums, Mem(_STORED, pixel * self._row_bytes + 4 * slot))] * (step == steps[-1])

    def _finish(self, group: int, at: int) -> Iterator[Instruction]:
        product, output = self._product, self._product.output
        halves = range(2 if group < product.filters.interleaved else 1)
        multipliers = [temporary(("multiplier", group, half)) for half in halves]
        for half, multiplier in enumerate(multipliers):
            yield op("vldrw.u32", multiplier, Mem(_TABLE, at + half * VECTOR_BYTES))
        for pixel in self._pixels:
            sums = temporary(("even", group, pixel)), temporary(("odd", group, pixel))
            for half, total in zip(halves, sums, strict=False):
                yield op("vldrw.u32", total, Mem(_STORED, pixel * self._row_bytes + 4 * group + half * VECTOR_BYTES))
            yield from output.code(sums, multipliers, self._zero_point)
            place = Mem(self._y, pixel * product.out_step + group * output.encoding.dtype.itemsize)
            store = op(store_of(output.encoding.bits, 32 // len(halves)), sums[0], place)
            yield predicated(store) if group + 4 * len(halves) > product.filters.channels else store


class _Multiply(Helium):
    def __init__(self, product: Product, pixels: int) -> None:
        super().__init__()
        self._product, self._filters, self._pixels = product, product.filters, pixels
        filters, self._starts = product.filters, product.filters.starts
        self._row_bytes = 4 * min(round_up(filters.channels, LANES), filters.chunk)
        self._is_chunked = filters.channels > filters.chunk
        # As many of the patches' first vectors stay in registers as leave room to load the others in time.
        vectors = [(step, pixel) for step in range(len(self._starts)) for pixel in range(pixels)]
        self._kept = dict(zip(vectors, Q[: 6 if len(vectors) <= 6 else 6 - pixels], strict=False))
        table, tiles, self._left = self.local(R[2]), self.local(R[3]), self.local()
        self._sums = self.slot(2 + pixels * self._row_bytes // 4) + 8
        self.emit("mov", _Y, R[1])
        self._point_at_patches(R[0])
        with self.count_down(tiles, R[0]):
            self.emit("ldr", _TABLE, table)
            self._chunks()
            for pointer in dict(self._patches):
                self.add(pointer, pixels * product.pixel_step)
            chunks = -(-filters.channels // filters.chunk)
            self.add(_Y, pixels * product.out_step - self._is_chunked * chunks * self._chunk_bytes)

    @property
    def _chunk_bytes(self) -> int:
        return self._filters.chunk * self._product.output.encoding.dtype.itemsize

    def _point_at_patches(self, first: Reg) -> None:
        """One pointer serves all pixels if it reaches them."""
        product, reach = self._product, reach_of(self._product.load) // 4 * 4
        last = self._starts[-1] * product.element_bytes
        span = (self._pixels - 1) * product.pixel_step + last
        is_shared = span <= 2 * reach and len(self._starts) <= product.unrolled
        origin = reach if (span if is_shared else last) > reach else 0
        self._patches = [
            (_PIXELS[0], pixel * product.pixel_step - origin) if is_shared else (_PIXELS[pixel], -origin)
            for pixel in range(self._pixels)
        ]
        for pixel, pointer in enumerate(dict(self._patches)):
            self.add(pointer, pixel * product.pixel_step + origin, first)

    def _chunks(self) -> None:
        filters = self._filters
        if not self._is_chunked:
            self._sum_chunk()
            self._finish_chunk()
            return
        self.set(R[0], filters.channels)
        self.emit("str", R[0], self._left)
        with self.loop(-(-filters.channels // filters.chunk)) as top:
            self._sum_chunk()
            self._finish_chunk()
            self.add(_Y, self._chunk_bytes)
            self.extend([op("ldr", R[0], self._left), op("subs", R[0], filters.chunk), op("str", R[0], self._left)])
            self.emit("bgt", top)

    def _count(self, register: Reg, size: int) -> float:
        """Sets it to the parts of `size` channels in this chunk, and returns their mean number."""
        filters = self._filters
        parts, most = -(-filters.channels // size), filters.chunk // size
        if not self._is_chunked or parts % most == 0:
            self.set(register, min(parts, most))
        else:
            self.extend([op("ldr", register, self._left), op("add", register, register, size - 1)])
            self.extend([op("lsr", register, register, size.bit_length() - 1), op("cmp", register, most)])
            self.extend([op("it", "gt"), op("movgt", register, most)])
        return parts / -(-filters.channels // filters.chunk)

    def _sum_chunk(self) -> None:
        """Each pass stores its last two sums in the next one, by when they are ready. The first stores rubbish."""
        filters, steps = self._filters, len(self._starts)
        loads = [self._patch_load(register, *vector) for vector, register in self._kept.items()]
        if self._product.is_tight:
            self.choose_lanes(filters.depth, filters.lane_bits, R[0])
            loads = list(map(predicated, loads))
        self.block([*loads, op("add", _STORED, SP, self._sums)], moves=dict.fromkeys(dict(self._patches), 0))
        if steps <= self._product.unrolled:
            with self.tight_count(LR, self._count(LR, filters.width)):
                self._steps(range(steps))
        else:
            with self.loop(self._count(_COUNTER, filters.width)) as top:
                self._looped_steps()
                self.extend([op("subs", _COUNTER, 1), op("bne", top)])
        self.extend([self._store_pair(self._pixels * filters.width // 2 - 1, -1)])

    def _looped_steps(self) -> None:
        steps, head, most = len(self._starts), max(self._kept)[0] + 1, self._product.unrolled
        middle = max(steps - head - 1, 0)
        body = min(range(1, most + 1), key=lambda size: 2 * (middle // size) + middle % size + size / 4)
        trips = middle // body
        self._steps(range(head))
        if trips:
            with self.tight_loop(trips):
                self._steps(range(head, head + body), moves_patches=True)
        self._steps(range(head + trips * body, steps), skipped=trips * body)

    def _steps(self, steps: range, skipped: int = 0, moves_patches: bool = False) -> None:
        """`skipped` counts the steps by which a loop has moved the pointers to the patches."""
        filters, code = self._filters, []
        vector_bytes, pairs = filters.lanes * self._product.element_bytes, filters.width // 2
        is_first, is_last = steps.start == 0, steps.stop == len(self._starts)
        for step in steps:
            weights: dict[int, tuple[Operand, Operand]] = {}
            for number, (pixel, pair) in enumerate(np.ndindex(self._pixels, pairs)):
                vector, sums = self._kept.get((step, pixel)) or temporary(("x", step, pixel)), _SUMS[2 * number :]
                is_deferred = number == self._pixels * pairs - 1
                if step == 0:
                    code += [self._store_pair(number, -1)] * is_deferred
                    code.append(op("ldrd", *sums[:2], Mem(_TABLE, 8 * pair)))
                if not pair and (step, pixel) not in self._kept:
                    code.append(self._patch_load(vector, step, pixel, skipped * vector_bytes))
                if pair not in weights:
                    weights[pair] = temporary(("w", step, pair, 0)), temporary(("w", step, pair, 1))
                    at = 4 * filters.width * is_first + (step - steps.start) * filters.step_bytes
                    code += filters.loads(*weights[pair], _TABLE, at + pair * filters.step_bytes // pairs)
                code += [
                    op(f"vmladava.s{filters.lane_bits}", total, vector, row)
                    for total, row in zip(sums, weights[pair], strict=False)
                ]
                code += [self._store_pair(number, 0)] * (step == len(self._starts) - 1 and not is_deferred)
        moves = dict.fromkeys(dict(self._patches), (len(steps) if moves_patches else -skipped) * vector_bytes)
        moves[_TABLE] = 4 * filters.width * is_first + len(steps) * filters.step_bytes
        self.charge(Work(unaligned=self._product.stalls * sum(line.name == self._product.load for line in code)))
        self.block(code, Q[len(self._kept) :], moves | {_STORED: 4 * filters.width * (is_last and bool(steps))})

    def _patch_load(self, vector: Operand, step: int, pixel: int, moved: int = 0) -> Instruction:
        pointer, origin = self._patches[pixel]
        offset = origin + self._starts[step] * self._product.element_bytes - moved
        return op(self._product.load, vector, Mem(pointer, offset))

    def _store_pair(self, number: int, passes: int) -> Instruction:
        pixel, pair = divmod(number, self._filters.width // 2)
        offset = pixel * self._row_bytes + 8 * pair + passes * 4 * self._filters.width
        return op("strd", *_SUMS[2 * number : 2 * number + 2], Mem(_STORED, offset))

    def _finish_chunk(self) -> None:
        product, filters, output = self._product, self._filters, self._product.output
        rows, zero_point, left = (R[8], R[10], R[12]), R[6], R[9]
        is_near = (self._pixels - 1) * product.out_step <= reach_of(output.store)
        places = [Mem(R[0], n * product.out_step) if is_near else Mem(R[2 * n]) for n in range(self._pixels)]
        has_tail, multipliers = filters.channels % LANES, (Q[0], Q[0] if filters.multiplier else Q[1])
        for pixel, place in enumerate(places):
            self.add(rows[pixel], self._sums + pixel * self._row_bytes, SP)
            if not place.offset:
                self.add(place.base, pixel * product.out_step, _Y)
        code = []
        if filters.multiplier:
            self.set(left, filters.multiplier)
            self.emit("vdup.32", Q[0], left)
        else:
            code += [op("vldrw.u32", register, Mem(_TABLE, VECTOR_BYTES, "after")) for register in multipliers]
        if has_tail:
            self.emit("ldr", left, self._left) if self._is_chunked else self.set(left, filters.channels)
            code += [op("vctp.16", left), op("sub", left, left, LANES)]
        self.set(zero_point, output.encoding.zero_point)
        for pixel, place in enumerate(places):
            sums = Q[2 + 2 * pixel], Q[3 + 2 * pixel]
            code += [op("vld20.32", *sums, Mem(rows[pixel])), op("vld21.32", *sums, Mem(rows[pixel], 32, "after"))]
            code += output.code(sums, multipliers, zero_point)
            code.append(predicated(op(output.store, sums[0], place)) if has_tail else op(output.store, sums[0], place))
        moves = {place.base: LANES * output.encoding.dtype.itemsize for place in places}
        if filters.channels <= LANES:
            self.block(code)
            return
        with self.tight_count(LR, self._count(LR, LANES)):
            self.block(code, moves=moves)
