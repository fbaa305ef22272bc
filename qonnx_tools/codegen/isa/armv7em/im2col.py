"""Widening windows to the pairs of halfwords that SMLAD takes."""

from functools import lru_cache

import numpy as np

from qonnx_tools.codegen.asm.routine import Routine
from qonnx_tools.codegen.asm.thumb import MOST_OFFSET, R
from qonnx_tools.codegen.drivers.gemm import IM2COL
from qonnx_tools.codegen.drivers.patches import PatchSource
from qonnx_tools.codegen.isa.armv7em.assembler import Armv7em, word
from qonnx_tools.fixedpoint import Integers, round_up
from qonnx_tools.targets.instructions import Mem, Shift, Value, op

_X, _PATCH, _PIXELS = R[:3]
_DATA = R[3:8]
_ROWS, _COLUMNS, _CHUNKS, _SINGLES = R[8], R[9], R[13], R[12]
_UNROLLED = 16
"""Loads. A longer window is gathered in loops."""
_CHUNK = 8


def patch_order(source: PatchSource) -> Integers:
    """The tap in each halfword of a patch: whole words first, then what each piece has left, then -1 to fill a word."""
    taps = np.arange(source.size).reshape(-1, source.length)
    whole = _words(source) * 4 // source.dtype.itemsize
    pairs = taps[:, :whole].reshape(-1, 2, 2).swapaxes(1, 2) if source.dtype.itemsize == 1 else taps[:, :whole]
    return np.concatenate([pairs.ravel(), taps[:, whole:].ravel(), np.full(source.size % 2, -1)])


def origin_of(dtype: np.dtype[np.generic]) -> int:
    """The code that a patch holds as zero."""
    return 0x8000 if dtype == np.uint16 else 0


def _words(source: PatchSource) -> int:
    return source.length * source.dtype.itemsize // 4


@lru_cache(maxsize=256)
def gather(source: PatchSource) -> Routine:
    return _Gather(source).finish("gather", IM2COL)


class _Gather(Armv7em):
    def __init__(self, source: PatchSource) -> None:
        super().__init__()
        self._source, self._words = source, _words(source)
        self._singles = source.length - self._words * 4 // source.dtype.itemsize
        self._word_bytes = 8 // source.dtype.itemsize
        self._pieces, self._patch_bytes = source.rows * source.columns, round_up(2 * source.size, 4)
        reach = source.rows * source.row_step * (source.rows > 1) + source.columns * source.column_step
        with self.count_down(_PIXELS):
            self.charge_unaligned(self._pieces * self._words, source.alignment)
            if self._pieces * (self._words + self._singles) <= _UNROLLED and reach <= MOST_OFFSET:
                self._straight()
            else:
                self._looped()

    def _straight(self) -> None:
        source = self._source
        places = [r * source.row_step + c * source.column_step for r, c in np.ndindex(source.rows, source.columns)]
        words = [at + 4 * number for at in places for number in range(self._words)]
        singles = [at + offset for at in places for offset in self._single_offsets(self._words)]
        self._copy(words, singles, Mem(_PATCH, len(words) * self._word_bytes))
        self.add(_X, source.pixel_step)
        self.add(_PATCH, self._patch_bytes)

    def _looped(self) -> None:
        source = self._source
        chunks, rest = divmod(self._words, _CHUNK) if self._words > _UNROLLED else (0, self._words)
        word_bytes = self._pieces * self._words * self._word_bytes
        if self._singles:
            self.add(_SINGLES, word_bytes, _PATCH)
        moved = 4 * chunks * _CHUNK
        with self.repeat(source.rows, _ROWS):
            with self.repeat(source.columns, _COLUMNS):
                if chunks:
                    with self.repeat(chunks, _CHUNKS):
                        self._copy(list(range(0, 4 * _CHUNK, 4)), [], Mem(_SINGLES))
                        self.add(_X, 4 * _CHUNK)
                        self.add(_PATCH, _CHUNK * self._word_bytes)
                self._copy(list(range(0, 4 * rest, 4)), self._single_offsets(rest), Mem(_SINGLES))
                self.add(_PATCH, rest * self._word_bytes)
                self.add(_SINGLES, 2 * self._singles)
                if source.columns > 1:
                    self.add(_X, source.column_step - moved)
                    moved = source.columns * source.column_step
            if source.rows > 1:
                self.add(_X, source.row_step - moved)
                moved = source.rows * source.row_step
        self.add(_X, source.pixel_step - moved)
        self.add(_PATCH, self._patch_bytes - word_bytes)

    def _single_offsets(self, words: int) -> list[int]:
        return [4 * words + number * self._source.dtype.itemsize for number in range(self._singles)]

    def _copy(self, words: list[int], singles: list[int], first_single: Mem) -> None:
        dtype, code = self._source.dtype, []
        widen = "sxtb16" if dtype.kind == "i" else "uxtb16"
        spare, *free = _DATA
        for number, offset in enumerate(words):
            value, at = word(_X, offset), number * self._word_bytes
            if dtype.itemsize == 1:
                code += [op(widen, spare, value), op("str", spare, Mem(_PATCH, at))]
                code += [op(widen, value, value, Shift("ror", 8)), op("str", value, Mem(_PATCH, at + 4))]
            else:
                code += [op("eor", value, value, 0x80008000)] * bool(origin_of(dtype))
                code.append(op("str", value, Mem(_PATCH, at)))
        load = {"int8": "ldrsb", "uint8": "ldrb"}.get(dtype.name, "ldrh")
        for number, offset in enumerate(singles):
            value = Value(load, Mem(_X, offset))
            code += [op("eor", value, value, 0x8000)] * bool(origin_of(dtype))
            code.append(op("strh", value, first_single.moved(2 * number)))
        self.extend_allocated(code, free)
