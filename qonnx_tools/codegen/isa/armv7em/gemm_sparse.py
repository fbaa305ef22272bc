"""A matrix product that skips the zeros after a ReLU. Its time depends on the data.

A patch is a list of the values that are not zero. Each multiplies a word of four unsigned weights into 64 bits, and
again with only the middle two, moved 24 bits apart. That second sum gives those two channels, and then the first
gives the others. Values are listed times 256, which puts the boundary between channels at that between words.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import PC, R
from qonnx_tools.codegen.drivers.gemm import GEMM, IM2COL, GemmMicrokernel, offers_gemm, roomy_block
from qonnx_tools.codegen.drivers.geometry import Image
from qonnx_tools.codegen.drivers.packing import Words, fill_codes, packed, result_bounds, words
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.drivers.sparsity import expected_density
from qonnx_tools.codegen.drivers.weights import WeightFormat
from qonnx_tools.codegen.isa.armv7em.assembler import ISA, Armv7em, word
from qonnx_tools.codegen.isa.armv7em.epilogue import RequantizeEpilogue
from qonnx_tools.fixedpoint import Integers
from qonnx_tools.program.ops import Conv
from qonnx_tools.targets import Core, Work
from qonnx_tools.targets.instructions import Instruction, Mem, Reg, Shift, op

_WIDTH = 8
_UNROLLED, _ENTRY_CODE_BYTES = 16, 40
_HEADER = 8
"""A patch starts with the address of its end, and what makes up for the weights' offset: -512 times its sum."""
_SCALES = (8, 0) * 4
_BLOCK_BYTES = 1024


@dataclass(frozen=True)
class _Shape(WeightFormat):
    """An entry of a list is an offset and a value. A group's words for it lie one and two offsets past its base.

    The bases are an odd number of words apart, so that the second words of neighbouring groups interleave.
    """

    taps: int
    channels: int
    output: RequantizeEpilogue
    out_step: int
    stores_words: bool
    is_uniform: bool

    @property
    def slots(self) -> list[int]:
        return self.output.multiplier_slots(_SCALES, self.is_uniform)

    @property
    def constants(self) -> int:
        """The words for a group: its first sums, its multipliers, and the step to the next one's outputs, or zero."""
        return _WIDTH + len(set(self.slots)) + 1

    @property
    def groups(self) -> int:
        return -(-self.channels // _WIDTH)

    @property
    def spacing(self) -> int:
        return self.taps | 1

    @property
    def first_offset(self) -> int:
        return 4 * self.groups * self.spacing

    @property
    def title(self) -> str:
        return "8-bit weights"

    @property
    def nbytes(self) -> int:
        return 4 * (self.groups * self.constants + self._weight_words)

    @property
    def _weight_words(self) -> int:
        return self.first_offset // 2 + 2 * self.taps - 1 - self.spacing

    def pack(self, weights: Integers, bias: Integers, constants: Integers) -> Words:
        """The groups' constants, then the weights. A last group that is not full overlaps the one before it."""
        firsts = np.arange(0, self.channels, _WIDTH).clip(0, self.channels - _WIDTH)
        channels = (firsts[:, None] + np.arange(_WIDTH)).reshape(-1, 2, 4)
        bias = bias[channels]
        sums = np.stack([bias @ (1 << 8 * np.arange(4)), bias[..., 2] + (bias[..., 1] << 24)], axis=-1) << 8
        multipliers = self.output.multiplier_words(constants[channels.reshape(-1, _WIDTH)], _SCALES, self.is_uniform)
        steps = np.diff(firsts, append=firsts[-1]) * (self.output.clamp.bits // 8)
        parts = np.stack([sums, sums >> 32], axis=-1), multipliers, steps
        start, taps = self.first_offset // 4, np.arange(self.taps)
        table = np.zeros(self._weight_words, np.int64)
        for half in (0, 1):
            places = self.spacing * np.arange(self.groups)[:, None] + (half + 1) * (start + taps) - start
            table[places] = packed(weights[channels[:, half]].swapaxes(1, 2) + 128, 8)
        return words([np.hstack([part.reshape(self.groups, -1) for part in parts]), table])


@offers_gemm(ISA)
@dataclass(frozen=True, eq=False, kw_only=True)
class SparseMicrokernel(GemmMicrokernel):
    shape: _Shape
    density: float

    @classmethod
    def after_im2col(cls, op: Conv, core: Core) -> Iterator[Self]:
        x, image, taps = op.inputs[0].encoding, Image.of(op, op.window), op.weights[0].size
        density = expected_density(op)
        is_narrow = x.bits == 8 and x.low == np.iinfo(x.dtype).min and op.weight_bits <= 8
        if not density or not is_narrow or op.groups > 1 or min(len(op.weights), taps) < 2 * _WIDTH:
            return
        bound = int(result_bounds(op).max())
        output = RequantizeEpilogue.of(op.multipliers, bound, op.output.encoding)
        if output and bound < 127 << 16 and fill_codes(op) is not None:
            traits = output.stores_words(op, bound), not np.ptp(op.multipliers.values)
            shape = _Shape(taps, len(op.weights), output, image.out_bytes, *traits)
            if shape.first_offset + 4 * taps + 8 < 1 << 16:
                yield cls(
                    mr=(1,),
                    nr=_WIDTH,
                    weights=shape,
                    epilogue=output,
                    patch_bytes=_HEADER + 4 * taps,
                    out_bytes=image.out_bytes,
                    origin=x.low,
                    variant="zeros skipped",
                    shape=shape,
                    density=density,
                )

    def im2col(self, source: PatchSource) -> Routine:
        return _listing(source, self.shape.first_offset)

    def routine(self, mr: int) -> Routine:
        return _multiply(self.shape, self.density)

    @property
    def slowest(self) -> Self:
        return replace(self, density=1)

    @property
    def block_sizes(self) -> Sequence[int]:
        return roomy_block(4 * self.shape.taps, 1, _BLOCK_BYTES), 1


@lru_cache(maxsize=64)
def _listing(source: PatchSource, first_offset: int) -> Routine:
    asm, (x, end, offsets, total, zero, fours, steps, spare), data = Armv7em(), R[:8], R[8:12]
    patch, pixels = asm.local(R[1]), asm.local(R[2])
    whole, singles = divmod(source.length, 4)
    column_step = source.column_step if source.columns > 1 else source.length
    row_step = source.row_step if source.rows > 1 else source.columns * column_step

    def write(byte: int, entry: Instruction, taps: int) -> None:
        """Every entry is written, and the end moves on if its value is not zero. Then `offsets` moves by `taps`."""
        asm.extend([entry, op("str", spare, Mem(end)), op("uxtab", end, end, steps, Shift("ror", 8 * byte))])
        asm.extend([op("add" if taps > 0 else "sub", offsets, offsets, abs(taps) * 0x40004)] if taps else [])

    def append(count: int, load: str, size: int) -> None:
        """The halves of `offsets` are those of a tap and of the next but one."""
        for first in range(0, count, len(data)):
            held = data[: count - first]
            asm.extend(op(load, value, Mem(x, size * (first + number))) for number, value in enumerate(held))
            for value in held:
                asm.extend([op("eor", value, value, 0x80808080 >> 32 - 8 * size)] * (source.dtype.kind == "i"))
                asm.emit("usada8", total, value, zero, total)
                asm.extend([op("usub8", steps, zero, value), op("sel", steps, zero, fours)])
                write(0, op("pkhbt", spare, offsets, value, Shift("lsl", 24)), 1 if size == 1 else 2)
                if size > 1:
                    asm.emit("uxtb16", spare, value)
                    write(2, op("pkhbt", spare, offsets, spare, Shift("lsl", 8)), -1)
                    asm.emit("and", value, value, 0xFF00FF00)
                    write(1, op("pkhbt", spare, offsets, value, Shift("lsl", 16)), 0)
                    write(3, op("pkhtb", spare, value, offsets, Shift("asr", 16)), 3)
        asm.add(x, count * size)

    asm.set(zero, 0)
    asm.set(fours, 0x04040404)
    with asm.count_down(pixels, spare):
        asm.charge_unaligned(source.rows * source.columns * whole, source.alignment)
        asm.emit("ldr", end, patch)
        asm.add(end, _HEADER)
        asm.set(offsets, first_offset * 0x10001 + (8 << 16))
        asm.set(total, 0)
        with asm.repeat(source.rows, asm.local(), spare):
            with asm.repeat(source.columns, R[12]):
                if whole >= len(data):
                    with asm.repeat(whole // len(data), R[13]):
                        append(len(data), "ldr", 4)
                append(whole % len(data), "ldr", 4)
                append(singles, "ldrb", 1)
                asm.add(x, column_step - source.length)
            asm.add(x, row_step - source.columns * column_step)
        asm.add(x, source.pixel_step - source.rows * row_step)
        asm.emit("sub", total, zero, total, Shift("lsl", 9))
        asm.extend([op("ldr", spare, patch), op("str", end, Mem(spare)), op("str", total, Mem(spare, 4))])
        asm.add(spare, _HEADER + 4 * source.size)
        asm.emit("str", spare, patch)
    return asm.finish("list", IM2COL)


@lru_cache(maxsize=64)
def _multiply(shape: _Shape, density: float) -> Routine:
    return _Multiply(shape, density).finish("multiply_list", GEMM)


_OFFSET, _VALUE, _WORD, _LIST, _MASK, _BASE = R[:6]
_SUMS = R[6:]


class _Multiply(Armv7em):
    def __init__(self, shape: _Shape, density: float) -> None:
        super().__init__()
        self._shape = shape
        patch, pixel, weights, pixels = (self.local(register) for register in R[:4])
        self.set(R[0], 0xFF0000FF)
        mask = self.local(R[0])
        self._y, self._constants, start, end, jump, correction = (self.local() for _ in range(6))
        with self.count_down(pixels, R[0]):
            self.extend(op("ldr", *pair) for pair in ((R[0], patch), (R[1], pixel), (_LIST, weights)))
            self.extend([op("ldr", R[2], Mem(R[0])), op("ldr", R[4], Mem(R[0], 4))])
            self.extend(op("str", *pair) for pair in ((R[1], self._y), (R[2], end), (R[4], correction)))
            for register, step, place in ((R[0], _HEADER + 4 * shape.taps, patch), (R[1], shape.out_step, pixel)):
                self.add(R[4], step, register)
                self.emit("str", R[4], place)
            self._enter(start, jump)
            self.add(_BASE, 4 * shape.constants * shape.groups - shape.first_offset, _LIST)
            with self.loop(shape.groups) as next_group:
                self.extend([op("ldm", f"{_LIST.name}!", list(_SUMS)), op("str", _LIST, self._constants)])
                self.extend(op("ldr", *pair) for pair in ((_VALUE, correction), (_MASK, mask), (_LIST, start)))
                self.extend([op("ldr", _OFFSET, jump), op("mov", _WORD, 0x40404040)])
                self._accumulate("smlal", _WORD, _WORD)
                self._entries(shape.taps * density, end)
                self._store()
                self.emit("bne", next_group)

    def _enter(self, start: Mem, jump: Mem) -> None:
        """The first trip skips as many entries as make the last one end with the list. An empty list skips them all."""
        first, skipped = R[0], R[2]
        self.add(first, _HEADER)
        self.extend([op("subs", skipped, first, skipped), op("and", skipped, skipped, 4 * _UNROLLED - 1)])
        self.extend([op("it", "eq"), op("moveq", skipped, 4 * _UNROLLED)])
        self.extend(
            [op("sub", first, first, skipped), op("str", first, start), op("mov", first, _ENTRY_CODE_BYTES // 4)]
        )
        self.extend([op("mul", skipped, skipped, first), op("str", skipped, jump)])

    def _accumulate(self, name: str, first: Reg, second: Reg) -> None:
        for middle in (0, 2):
            for weights in dict.fromkeys((first, second)) if middle else ():
                self.emit("and", weights, _MASK, weights, Shift("ror", 16))
            for at, weights in ((middle, first), (middle + 4, second)):
                self.emit(name, *_SUMS[at : at + 2], weights, _VALUE)

    def _entries(self, count: float, end: Mem) -> None:
        """Every entry's code has the same size. Reading the program counter gives the address after the `nop`."""
        self.align()
        self.extend([op("add", PC, _OFFSET), op("nop")])
        self.charge(Work(jumps=2))
        with self.loop(count / _UNROLLED) as top:
            for entry in range(_UNROLLED):
                self.emit("ldrh.w", _OFFSET, Mem(_LIST, 4 * entry))
                self.emit("ldrh.w", _VALUE, Mem(_LIST, 4 * entry + 2))
                self.emit("ldr.w", _WORD, Mem(_BASE, _OFFSET))
                self.emit("ldr.w", _OFFSET, Mem(_BASE, _OFFSET, shift=1))
                self._accumulate("umlal", _WORD, _OFFSET)
            self.emit("ldr", _OFFSET, end)
            self.add(_LIST, 4 * _UNROLLED)
            self.extend([op("cmp", _LIST, _OFFSET), op("bne", top)])

    def _store(self) -> None:
        """Leaves the next group's constants in `_LIST`, and the zero flag set after the last group."""
        shape, output, (addend, spare, *_), y = self._shape, self._shape.output, R, _MASK

        def repay(low: Reg, high: Reg) -> None:
            """A negative lower word has borrowed one from the upper."""
            self.emit("add", high, high, low, Shift("lsr", 31))

        results = []
        self.set(addend, -1 << 16)
        for first, fourth, third, second in (_SUMS[:4], _SUMS[4:]):
            repay(third, second)
            self.extend([op("add", spare, second, third), op("smlal", first, fourth, spare, addend)])
            repay(first, fourth)
            results += [first, second, third, fourth]
        if output.addend:
            self.set(addend, output.addend)
        self.extend([op("ldr", _LIST, self._constants), op("ldr", y, self._y)])
        multipliers = [word(_LIST, 4 * slot) for slot in shape.slots]
        code = output.stored([results], multipliers, _SCALES, addend, [Mem(y)], shape.stores_words)
        step = word(_LIST, 4 * (shape.constants - _WIDTH - 1))
        self.extend_allocated([*code, op("add", y, y, step), op("cmp", step, 0)], R[bool(output.addend) : 3])
        self.emit("str", y, self._y)
        self.add(_LIST, 4 * (shape.constants - _WIDTH))
        self.add(_BASE, 4 * shape.spacing)
